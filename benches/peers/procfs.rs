//! What Linux knows about a process and the machine.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::time::Duration;

use crate::support::Process;

/// Counts a process's CPU time from now on. The scheduler's figures are in nanoseconds, where
/// those of `/proc/PID/stat` are too coarse for a short round, but they are per thread.
pub struct CpuClock {
    pid: u32,
    start: HashMap<OsString, u64>,
}

impl CpuClock {
    pub fn start(process: &Process) -> Self {
        let pid = process.id();
        let start = thread_times(pid).collect();
        Self { pid, start }
    }

    pub fn elapsed(&self) -> Duration {
        let spent = thread_times(self.pid).map(|(thread, time)| time - self.start.get(&thread).unwrap_or(&0));
        Duration::from_nanos(spent.sum())
    }
}

fn thread_times(pid: u32) -> impl Iterator<Item = (OsString, u64)> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).expect("list the threads");
    // A thread may end between the listing and the reading.
    threads.flatten().filter_map(|thread| {
        let figures = fs::read_to_string(thread.path().join("schedstat")).ok()?;
        Some((thread.file_name(), figures.split(' ').next()?.parse().ok()?))
    })
}

pub fn resident_megabytes(process: &Process) -> f64 {
    megabytes(&format!("/proc/{}/status", process.id()), "VmRSS")
}

pub fn peak_resident_megabytes(process: &Process) -> f64 {
    megabytes(&format!("/proc/{}/status", process.id()), "VmHWM")
}

pub fn hardware() -> String {
    let model = field("/proc/cpuinfo", "model name").unwrap_or("an unnamed processor".into());
    let cores = std::thread::available_parallelism().expect("count the cores");
    let memory = megabytes("/proc/meminfo", "MemTotal") / 1000.0;
    format!("{cores} cores of {model}, {memory:.0} GB")
}

fn megabytes(path: &str, name: &str) -> f64 {
    let kibibytes = field(path, name).and_then(|value| value.strip_suffix(" kB")?.parse().ok());
    kibibytes.map(|size: f64| size * 1024.0 / 1e6).expect("a size")
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let line = text.lines().find(|line| line.starts_with(name))?;
    Some(line.split_once(':')?.1.trim().into())
}
