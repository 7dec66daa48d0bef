//! Gives the databases half of the cores, and the clients and hops the other half, as a sidecar has it.
//! Left to the scheduler, busy processes settle in one arrangement or another, which decides their figures.

use std::fs;

use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::support::Process;

/// Lasts until it is dropped.
pub struct Separation {
    all: CpuSet,
    processes: Vec<u32>,
}

impl Separation {
    pub fn new(hops: &[&Process], databases: &[&Process]) -> Self {
        let all = sched_getaffinity(None).expect("read the cores");
        let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|core| all.is_set(*core)).collect();
        let ids = |processes: &[&Process]| processes.iter().map(|process| process.id()).collect::<Vec<_>>();
        let (near, far) = ([ids(hops), vec![std::process::id()]].concat(), ids(databases));
        for (processes, half) in [(&near, &cores[..cores.len().div_ceil(2)]), (&far, &cores[cores.len() / 2..])] {
            let mut set = CpuSet::new();
            half.iter().for_each(|core| set.set(*core));
            confine(processes, &set);
        }
        Separation { all, processes: [near, far].concat() }
    }
}

impl Drop for Separation {
    fn drop(&mut self) {
        confine(&self.processes, &self.all);
    }
}

/// A thread that starts later takes after the one that starts it.
fn confine(processes: &[u32], cores: &CpuSet) {
    for process in processes {
        for thread in fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten() {
            let id = thread.file_name().to_string_lossy().parse().expect("a thread's id");
            // It may have ended.
            sched_setaffinity(Pid::from_raw(id), cores).ok();
        }
    }
}
