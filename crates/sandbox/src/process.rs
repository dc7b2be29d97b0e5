//! Child processes that log to a file and never outlive their owner.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::confine;
use crate::error::{Error, Result};

/// Generous, because a busy machine is no reason to fail. An exit is noticed at once.
const START_TIMEOUT: Duration = Duration::from_secs(120);
const STOP_TIMEOUT: Duration = Duration::from_secs(15);
const POLL: Duration = Duration::from_millis(20);

/// A command that inherits no settings: a stray `PGPORT` or `ETCD_NAME` would change the program.
pub(crate) fn command(program: PathBuf) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", "/usr/bin:/bin").stdin(Stdio::null());
    command
}

/// A running program.
#[derive(Debug)]
pub(crate) struct Process {
    name: String,
    child: Child,
    log: PathBuf,
    abort: Signal,
}

impl Process {
    /// Starts `command` in `dir`, logging to a file there. It gets `abort` on drop, or if we die.
    pub fn spawn(mut command: Command, dir: &Path, abort: Signal) -> Result<Self> {
        let program = PathBuf::from(command.get_program());
        let name = program.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let log = dir.join(format!("{name}.log"));
        // Keeps the previous run's log, if any, without growing across restarts.
        let _ = fs::rename(&log, log.with_extension("log.1"));
        let stdout = File::create(&log).map_err(Error::file("create", &log))?;
        let stderr = stdout.try_clone().map_err(Error::file("open", &log))?;
        // In a group of its own, the child misses Ctrl-C, and we choose the order of shutdown.
        command.current_dir(dir).stdout(stdout).stderr(stderr).process_group(0);
        confine::die_with_parent(&mut command, abort);
        let child = spawn_from_lasting_thread(command)
            .map_err(|source| Error::Spawn { program, source })?;
        tracing::debug!(pid = child.id(), log = %log.display(), "started {name}");
        Ok(Self { name, child, log, abort })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Waits until `probe` passes. Fails if the process ends first.
    pub async fn ready<F: Future<Output = bool>>(&mut self, probe: impl Fn() -> F) -> Result<()> {
        let wait = async {
            loop {
                if let Some(status) = self.status() {
                    return Err(self.exited(status));
                }
                if probe().await {
                    return Ok(());
                }
                tokio::time::sleep(POLL).await;
            }
        };
        let result = tokio::time::timeout(START_TIMEOUT, wait).await;
        result.unwrap_or_else(|_| Err(self.timed_out()))
    }

    /// Waits for the process to end with success.
    pub async fn finish(mut self) -> Result<()> {
        match self.wait(START_TIMEOUT).await {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(self.exited(status)),
            None => Err(self.timed_out()),
        }
    }

    /// Sends `signal` and waits for the process to end, killing it if it won't.
    pub async fn stop(&mut self, signal: Signal) {
        for signal in [signal, Signal::SIGKILL] {
            self.signal(signal);
            self.wait(STOP_TIMEOUT).await;
        }
    }

    /// Signals the process, then its children, which may have left its process group.
    pub fn signal_with_children(&mut self, signal: Signal) {
        if self.status().is_none() {
            self.signal(signal);
            for child in children_of(self.child.id()) {
                let _ = kill(child, signal);
            }
        }
    }

    fn signal(&mut self, signal: Signal) {
        // Once it has been reaped, its ID may be someone else's.
        if self.status().is_none() {
            let _ = kill(Pid::from_raw(self.child.id().cast_signed()), signal);
        }
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }

    async fn wait(&mut self, timeout: Duration) -> Option<ExitStatus> {
        let deadline = Instant::now() + timeout;
        while self.status().is_none() && Instant::now() < deadline {
            tokio::time::sleep(POLL).await;
        }
        self.status()
    }

    fn exited(&self, status: ExitStatus) -> Error {
        Error::Exited { name: self.name.clone(), status, log: self.log_tail() }
    }

    fn timed_out(&self) -> Error {
        Error::AwaitReady { name: self.name.clone(), waited: START_TIMEOUT, log: self.log_tail() }
    }

    pub fn log_tail(&self) -> String {
        tail(&self.log).unwrap_or_else(|error| format!("({}: {error})", self.log.display()))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(self.abort);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self.status().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(2));
        }
        self.signal(Signal::SIGKILL);
        let _ = self.child.wait();
    }
}

/// The parent-death signal follows the spawning thread, and a runtime's threads come and go.
fn spawn_from_lasting_thread(command: Command) -> io::Result<Child> {
    type Job = (Command, mpsc::Sender<io::Result<Child>>);
    static SPAWNER: LazyLock<mpsc::Sender<Job>> = LazyLock::new(|| {
        let (sender, jobs) = mpsc::channel::<Job>();
        std::thread::spawn(move || {
            for (mut command, reply) in jobs {
                let _ = reply.send(command.spawn());
            }
        });
        sender
    });
    let (reply, child) = mpsc::channel();
    SPAWNER.send((command, reply)).map_err(io::Error::other)?;
    child.recv().map_err(io::Error::other)?
}

fn children_of(parent: u32) -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(move |entry| {
        let pid = entry.file_name().to_str()?.parse().ok()?;
        let status = fs::read_to_string(entry.path().join("status")).ok()?;
        let ppid = status.lines().find_map(|line| line.strip_prefix("PPid:"))?;
        (ppid.trim().parse() == Ok(parent)).then(|| Pid::from_raw(pid))
    })
}

fn tail(log: &Path) -> io::Result<String> {
    const BYTES: u64 = 8192;
    const LINES: usize = 15;
    let mut file = File::open(log)?;
    file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(BYTES)))?;
    let mut bytes = Vec::new();
    file.read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    Ok(lines[lines.len().saturating_sub(LINES)..].join("\n"))
}
