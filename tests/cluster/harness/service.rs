//! `lockstep serve` as a child process, and the CLI pointed at it.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};

use lockstep_proto::{Client, Options};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::timeout;

use super::chart::uninstaller_beside;
use super::process::{self, Address, Output};
use super::receipts::Receipts;
use super::wait::{DEADLINE, until};

const TOKEN: &str = "the-admin-token-of-a-test";
const LOG_TAIL: usize = 60;

pub struct Service {
    /// More flags for `serve`, from its next start on.
    pub flags: Vec<String>,
    /// Its `RUST_LOG`, from its next start on.
    pub log_filter: Option<&'static str>,
    pub receipts: Receipts,
    /// More of its environment, from its next start on.
    pub env: Vec<(&'static str, String)>,
    /// What clients trust, if `flags` give it TLS.
    pub ca_file: Option<PathBuf>,
    child: Option<Child>,
    /// New at each start, so that no call lands on a connection to the last process.
    client: Option<Client>,
    pub kubeconfig: PathBuf,
    /// Absent when the service makes its own database and token.
    pub database_url: Option<String>,
    listen: Address,
    webhook_listen: Address,
    dir: TempDir,
}

impl Service {
    /// A service that is not yet started.
    pub fn new(kubeconfig: &Path, database_url: &str) -> Self {
        let mut service = Self::self_contained(kubeconfig);
        service.database_url = Some(database_url.into());
        service
    }

    pub fn self_contained(kubeconfig: &Path) -> Self {
        Self {
            flags: Vec::new(),
            log_filter: None,
            receipts: Receipts::default(),
            env: Vec::new(),
            ca_file: None,
            child: None,
            client: None,
            kubeconfig: kubeconfig.into(),
            database_url: None,
            listen: Address::reserve(),
            webhook_listen: Address::reserve(),
            dir: tempfile::tempdir().unwrap(),
        }
    }

    /// Another process like this one, not yet started.
    pub fn replica(&self) -> Self {
        let mut replica = Self::self_contained(&self.kubeconfig);
        (replica.flags, replica.database_url) = (self.flags.clone(), self.database_url.clone());
        replica.env = self.env.clone();
        replica.receipts = self.receipts.clone();
        replica
    }

    pub fn webhook_address(&self) -> String {
        self.webhook_listen.to_string()
    }

    /// Sends a signal that does not end it, such as `SIGSTOP`.
    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.id().cast_signed()), signal).unwrap();
    }

    /// The ID of its process.
    pub fn id(&self) -> u32 {
        self.child.as_ref().and_then(Child::id).expect("the service is running")
    }

    pub fn url(&self) -> String {
        format!("{}://{}", if self.ca_file.is_some() { "https" } else { "http" }, self.listen)
    }

    pub fn token_file(&self) -> PathBuf {
        self.state_dir().join("admin-token")
    }

    pub fn token(&self) -> String {
        match self.database_url {
            Some(_) => TOKEN.into(),
            None => fs::read_to_string(self.token_file()).unwrap().trim().into(),
        }
    }

    pub fn client(&self) -> &Client {
        self.client.as_ref().expect("the service was started")
    }

    pub fn is_running(&self) -> bool {
        self.child.is_some()
    }

    fn state_dir(&self) -> PathBuf {
        self.dir.path().join("state")
    }

    pub fn log(&self) -> PathBuf {
        self.dir.path().join("log")
    }

    pub fn log_text(&self) -> String {
        fs::read_to_string(self.log()).unwrap()
    }

    fn serve(&self) -> Command {
        let mut command = process::lockstep();
        // A group that is orphaned while a member is frozen gets SIGHUP, as when the shell that put
        // the tests in the background ends. This one has us as its parent.
        command.process_group(0);
        command.arg("serve").arg("--kubeconfig").arg(&self.kubeconfig);
        command.arg("--state-dir").arg(self.state_dir());
        command.args(["--listen", &self.listen.to_string()]);
        command.args(["--webhook-listen", &self.webhook_listen.to_string()]);
        command.args(&self.flags).envs(self.log_filter.map(|filter| ("RUST_LOG", filter)));
        command.envs(self.env.clone());
        if let Some(url) = &self.database_url {
            command.args(["--database-url", url]).env("LOCKSTEP_ADMIN_TOKEN", TOKEN);
        }
        command
    }

    /// Starts the service, and waits until it is ready.
    pub async fn start(&mut self) {
        self.try_start().await.expect("the service ended as it started");
    }

    /// The same, unless it ends first.
    pub async fn try_start(&mut self) -> Result<(), ExitStatus> {
        let log = File::options().create(true).append(true).open(self.log()).unwrap();
        let mut child = self.serve().stdin(Stdio::null()).stderr(log).spawn().unwrap();
        let probe = async || self.http_status("/readyz").await;
        tokio::select! {
            status = child.wait() => return Err(status.unwrap()),
            () = until("the service to be ready", probe, |status| matches!(status, Ok(200))) => {}
        }
        // All else is held back until a leader's webhooks are in force.
        self.http_status("/").await.unwrap();
        self.child = Some(child);
        let (token, ca_file) = (Some(self.token()), self.ca_file.clone());
        let options = Options { token, ca_file, ..Options::default() };
        self.client = Some(Client::with_options(&self.url(), &options).unwrap());
        Ok(())
    }

    /// Runs a service that is expected not to come up.
    pub async fn fail_to_start(&self) -> Output {
        process::run(self.serve(), "", DEADLINE).await
    }

    /// Stops it gracefully.
    pub async fn stop(&mut self) {
        let status = self.end(Signal::SIGTERM).await;
        assert!(status.success(), "the service ended with {status}");
    }

    pub async fn kill(&mut self) {
        self.end(Signal::SIGKILL).await;
    }

    pub async fn crash_and_restart(&mut self) {
        self.kill().await;
        self.start().await;
    }

    async fn end(&mut self, signal: Signal) -> ExitStatus {
        let mut child = self.child.take().expect("the service is running");
        assert_eq!(child.try_wait().unwrap(), None, "the service had ended by itself");
        kill(Pid::from_raw(child.id().unwrap().cast_signed()), signal).unwrap();
        timeout(DEADLINE, child.wait()).await.expect("the service ends").unwrap()
    }

    /// The status of a plain HTTP GET with no token.
    pub async fn http_status(&self, path: &str) -> io::Result<u16> {
        let http = http(self.ca_file.as_deref()).build().unwrap();
        let answer = http.get(self.url() + path).send().await.map_err(io::Error::other)?;
        Ok(answer.status().as_u16())
    }

    /// Runs the CLI. `line` is split at spaces.
    pub async fn cli(&self, line: &str) -> Output {
        self.cli_with_input(line, "").await
    }

    pub async fn cli_with_input(&self, line: &str, input: &str) -> Output {
        process::run(self.command(line), input, DEADLINE).await
    }

    /// The CLI as the admin, not yet started.
    pub fn command(&self, line: &str) -> Command {
        let mut command = process::lockstep();
        command.args(line.split(' ')).env("KUBECONFIG", uninstaller_beside(&self.kubeconfig));
        command.env("LOCKSTEP_SERVER", self.url()).env("LOCKSTEP_TOKEN", self.token());
        command.envs(self.ca_file.iter().map(|file| ("LOCKSTEP_CA_FILE", file)));
        command
    }

    /// Creates a token, and returns its secret.
    pub async fn token_for(&self, name: &str, role: &str) -> String {
        self.cli(&format!("token create {name} --role {role}")).await.ok().trim_end().into()
    }

    pub async fn try_apply(&self, documents: &str) -> Output {
        self.cli_with_input("apply -f -", documents).await
    }

    pub async fn apply(&self, documents: &str) {
        self.try_apply(documents).await.ok();
    }

    pub async fn dry_run(&self, documents: &str) -> Output {
        self.cli_with_input("apply --dry-run -f -", documents).await
    }
}

/// An HTTP client that follows no redirect, uses no proxy, and trusts only `ca_file`.
pub fn http(ca_file: Option<&Path>) -> reqwest::ClientBuilder {
    let ca = ca_file.map(|file| reqwest::Certificate::from_pem(&fs::read(file).unwrap()).unwrap());
    let client = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
    client.no_proxy().tls_certs_only(ca)
}

impl Drop for Service {
    fn drop(&mut self) {
        show_log_on_failure(&self.log());
    }
}

/// Prints the end of a service's log, if the test is failing.
pub fn show_log_on_failure(log: &Path) {
    if let (true, Ok(log)) = (std::thread::panicking(), fs::read_to_string(log)) {
        let lines: Vec<_> = log.lines().collect();
        let tail = &lines[lines.len().saturating_sub(LOG_TAIL)..];
        eprintln!("--- the end of the service's log ---\n{}", tail.join("\n"));
    }
}
