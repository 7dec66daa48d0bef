//! What Linux knows about a process and the machine.

use std::collections::HashMap;
use std::ffi::OsString;
use std::fs;
use std::time::Duration;

use rustix::param::clock_ticks_per_second;

use crate::support::Process;

/// Counts a process's CPU time from now on.
pub struct CpuClock {
    pid: u32,
    threads: HashMap<OsString, u64>,
    ticks: u64,
}

impl CpuClock {
    pub fn start(process: &Process) -> Self {
        let pid = process.id();
        Self { pid, threads: thread_times(pid).collect(), ticks: ticks(pid) }
    }

    /// The scheduler counts nanoseconds but forgets a thread that ends. The process's own count
    /// forgets nothing but is in ticks, and may be up to two ahead. Each gives a lower bound.
    pub fn elapsed(&self) -> Duration {
        let spent = |(thread, time): (_, u64)| time.saturating_sub(*self.threads.get(&thread).unwrap_or(&0));
        let by_threads = Duration::from_nanos(thread_times(self.pid).map(spent).sum());
        let whole_ticks = (ticks(self.pid) - self.ticks).saturating_sub(2);
        by_threads.max(Duration::from_secs(whole_ticks) / clock_ticks_per_second() as u32)
    }
}

/// User and system time, the 14th and 15th fields. The second, in brackets, may hold spaces.
fn ticks(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/stat")).expect("read the process's status");
    let (_, fields) = status.rsplit_once(") ").expect("a name in brackets");
    fields.split(' ').skip(11).take(2).map(|ticks| ticks.parse::<u64>().expect("a number of ticks")).sum()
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

/// What the process has sent to storage so far.
pub fn written_bytes(process: &Process) -> u64 {
    let bytes = field(&format!("/proc/{}/io", process.id()), "write_bytes");
    bytes.and_then(|bytes| bytes.parse().ok()).expect("a kernel that accounts for I/O")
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
