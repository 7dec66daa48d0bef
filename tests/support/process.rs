//! Child processes that cannot outlive their parent.

use std::fs::{self, File};
use std::net::TcpListener;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tempfile::TempDir;

use super::in_time;

/// Blocks until its input closes, which the kernel does however the parent ends. The second `rm`
/// takes what the child wrote while it was dying.
const WATCHER: &str = r#"read -r _; kill -KILL "$1"; rm -rf "$2" || { sleep 1; rm -rf "$2"; }"#;

/// A child and its scratch directory. Both go when this is dropped, and also when it never is:
/// in a static, or because the parent was killed.
pub struct Process {
    child: Child,
    watcher: Child,
    dir: PathBuf,
}

impl Process {
    /// Runs `command` in `dir`, with its output in files there.
    pub fn spawn(command: &mut Command, dir: TempDir) -> Self {
        let output = |name| File::create(dir.path().join(name)).expect("create an output file");
        let child = command
            .current_dir(dir.path())
            .stdin(Stdio::null())
            .stdout(output("stdout"))
            .stderr(output("stderr"))
            .spawn()
            .unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let dir = dir.keep();
        let watcher = Command::new("sh")
            .args(["-c", WATCHER, "watcher", &child.id().to_string()])
            .arg(&dir)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            // Out of reach of the terminal's Ctrl-C, so that it lives to clean up.
            .process_group(0)
            .spawn()
            .expect("start the watcher");
        Self { child, watcher, dir }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("signal the child");
    }

    /// Does not reap the child: its id must stay its own until the watcher has used it.
    pub fn has_exited(&self) -> bool {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = waitid(WaitId::Pid(Pid::from_child(&self.child)), options);
        status.expect("poll the child").is_some()
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    /// The end of both outputs, for failure messages.
    pub fn last_words(&self) -> String {
        let output = self.stdout() + &self.stderr();
        let lines: Vec<_> = output.lines().collect();
        lines[lines.len().saturating_sub(30)..].join("\n")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.dir.join(name)).unwrap_or_default()).into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // `wait` closes the watcher's input first.
        let _ = self.watcher.wait();
        let _ = self.child.wait();
    }
}

/// Runs `command` to its end. One that does not end is killed, and fails the test.
pub async fn output_of(command: Command) -> Output {
    let name = format!("{:?} {:?}", command.get_program(), command.get_args());
    let mut command = tokio::process::Command::from(command);
    let output = in_time(&name, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    output.unwrap_or_else(|error| panic!("cannot run {name}: {error}"))
}

/// A loopback port that is free now and below the ephemeral range, so that no outgoing connection
/// takes it before the server binds it.
pub fn free_port() -> u16 {
    const FIRST: u32 = 10_000;
    const COUNT: u32 = 16_000;
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| rand::random_range(0..COUNT).into());
    (0..COUNT)
        .map(|_| (FIRST + NEXT.fetch_add(1, Ordering::Relaxed) % COUNT) as u16)
        .find(|&port| TcpListener::bind(("127.0.0.1", port)).is_ok())
        .expect("a free port")
}

/// The path of a MongoDB program, by `deploy/find-tool`.
pub fn find_tool(name: &str, version: Option<&str>) -> PathBuf {
    let found = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/find-tool"))
        .arg(name)
        .args(version)
        .output()
        .expect("run deploy/find-tool");
    assert!(found.status.success(), "{}", String::from_utf8_lossy(&found.stderr));
    std::path::absolute(String::from_utf8_lossy(&found.stdout).trim_end()).expect("a path")
}
