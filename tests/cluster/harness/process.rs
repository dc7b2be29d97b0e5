//! Running the binary under test.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::{Duration, Instant};

use lockstep_sandbox::{Port, die_with_parent};
use nix::sys::signal::Signal;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::time::timeout;

/// The binary.
pub fn lockstep() -> Command {
    program(env!("CARGO_BIN_EXE_lockstep"))
}

/// A program, with none of the developer's settings. It dies with the thread that spawns it.
pub fn program(path: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(path);
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        if text == "KUBECONFIG" || text.starts_with("LOCKSTEP_") && text != "LOCKSTEP_CACHE_DIR" {
            command.env_remove(name);
        }
    }
    command.env("NO_COLOR", "1").kill_on_drop(true);
    die_with_parent(command.as_std_mut(), Signal::SIGKILL);
    command
}

/// Runs a command to its end, with `input` on its standard input.
pub async fn run(mut command: Command, input: &str, limit: Duration) -> Output {
    let line = format!("{:?}", command.as_std().get_args().collect::<Vec<_>>());
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    // Not sooner, since a large parent is slow to fork.
    let start = Instant::now();
    // A command that exits before it reads is judged by its status.
    let _ = child.stdin.take().unwrap().write_all(input.as_bytes()).await;
    let output = timeout(limit, child.wait_with_output()).await;
    let output = output.unwrap_or_else(|_| panic!("{line} still ran after {limit:?}")).unwrap();
    Output {
        line,
        time: start.elapsed(),
        status: output.status.code(),
        stdout: String::from_utf8(output.stdout).unwrap(),
        stderr: String::from_utf8(output.stderr).unwrap(),
    }
}

#[must_use = "check how the command ended"]
pub struct Output {
    line: String,
    pub time: Duration,
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    /// Asserts the exit status, and that the output has each of `phrases`.
    #[track_caller]
    pub fn exits(self, status: i32, phrases: &[&str]) {
        let Self { line, time, stdout, stderr, .. } = &self;
        assert_eq!(
            self.status,
            Some(status),
            "{line} ran for {time:.2?}, and printed:\n{stdout}{stderr}"
        );
        for phrase in phrases {
            let said = stdout.contains(phrase) || stderr.contains(phrase);
            assert!(said, "{line} didn't say {phrase:?}:\n{stdout}{stderr}");
        }
    }

    /// Asserts success, and returns the standard output.
    #[track_caller]
    pub fn ok(self) -> String {
        let stdout = self.stdout.clone();
        self.exits(0, &[]);
        stdout
    }
}

/// A loopback address that no other test takes, even while nothing listens on it.
pub struct Address(Port);

impl Address {
    pub fn reserve() -> Self {
        Self(Port::reserve().unwrap())
    }
}

impl std::fmt::Display for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "127.0.0.1:{}", self.0.number)
    }
}
