//! `lockstep run`, with real processes, and the lease guard under it.

use std::future::pending;
use std::process::Stdio;
use std::time::Duration;
use std::{
    assert_matches,
    fs::{self, File},
};

use lockstep_proto::v1::{Claim, ReleaseClaimRequest, ReleaseMode};
use lockstep_proto::{Ending, Lease};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use tokio::process::Child;
use tokio::time::timeout;

use super::prelude::*;
use crate::harness::process;
use crate::harness::wait::DEADLINE;

/// Says that it has begun, and exits with the status that the test then gives it.
const OBEDIENT: &str = r#"
    echo "working on $1"
    echo "$LOCKSTEP_CLAIM" > "$1.claim"
    until [ -s "$1.status" ]; do sleep 0.05; done
    exit "$(cat "$1.status")""#;

/// Only SIGKILL ends it and its child. Both hold a pipe, whose closing shows that they are gone.
const STUBBORN: &str = r#"
    exec 3> alive
    (trap '' TERM; exec sleep 300) &
    trap 'echo > "$1.term"' TERM
    echo "$LOCKSTEP_CLAIM" > "$1.claim"
    until wait; do :; done"#;

/// A `lockstep run` in the background, in a folder through which the test talks to its commands.
struct Run {
    process: Child,
    dir: TempDir,
}

impl Run {
    fn script(s: &Scenario, flags: &str, script: &str) -> Self {
        Self::start(s, flags, &["sh", "-c", script, "sh", "{node}"])
    }

    fn start(s: &Scenario, flags: &str, command: &[&str]) -> Self {
        let dir = tempfile::tempdir().unwrap();
        let made = std::process::Command::new("mkfifo").arg(dir.path().join("alive")).status();
        assert!(made.unwrap().success());
        let log = File::options().create(true).append(true).open(dir.path().join("log")).unwrap();
        let mut run = process::lockstep();
        run.arg("run").args(flags.split(' ')).arg("--").args(command).current_dir(&dir);
        run.env("LOCKSTEP_SERVER", s.lockstep.url()).env("LOCKSTEP_TOKEN", s.lockstep.token());
        run.stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        Self { process: run.spawn().unwrap(), dir }
    }

    fn read(&self, file: &str) -> String {
        fs::read_to_string(self.dir.path().join(file)).unwrap_or_default()
    }

    /// The nodes whose commands have begun.
    fn begun(&self) -> Vec<String> {
        let nodes = (1..=5).map(|n| format!("n{n}"));
        nodes.filter(|node| self.read(&format!("{node}.claim")).ends_with('\n')).collect()
    }

    async fn begins(&self, count: usize) -> Vec<String> {
        let read = async || (self.begun(), self.read("log"));
        pick("commands to begin", read, |(all, _)| (all.len() >= count).then(|| all.clone())).await
    }

    fn claim(&self, node: &str) -> String {
        self.read(&format!("{node}.claim")).trim().into()
    }

    fn end_command(&self, node: &str, status: u8) {
        fs::write(self.dir.path().join(format!("{node}.status")), status.to_string()).unwrap();
    }

    async fn upgrade(&self, s: &Scenario, node: &str) {
        s.kubelets.upgrade(node, NEW_KUBELET).await.unwrap();
        self.end_command(node, 0);
    }

    /// Lets a [`STUBBORN`] command begin. The future ends when all of its processes have.
    async fn stubborn(&self) -> impl Future<Output = ()> + use<> {
        let pipe = self.dir.path().join("alive");
        let (closed, gone) = tokio::sync::oneshot::channel();
        std::thread::spawn(move || closed.send(fs::read(pipe)));
        self.begins(1).await;
        async { drop(timeout(DEADLINE, gone).await.expect("the processes end").unwrap().unwrap()) }
    }

    async fn says(&self, phrase: &str) {
        until(phrase, async || self.read("log"), |log| log.contains(phrase)).await;
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.process.id().unwrap().cast_signed()), signal).unwrap();
    }

    async fn exits(&mut self, status: i32, phrases: &[&str]) {
        let ended = timeout(DEADLINE, self.process.wait()).await;
        let log = self.read("log");
        assert_eq!(ended.ok().and_then(|ended| ended.unwrap().code()), Some(status), "{log}");
        for phrase in phrases {
            assert!(log.contains(phrase), "it didn't say {phrase:?}:\n{log}");
        }
    }
}

async fn ended_by(s: &Scenario, claim: &str, code: &str) -> Claim {
    let claim = s.lockstep.claim_reaches(claim, Done).await;
    assert_eq!(cause(&claim), code);
    claim
}

#[test]
fn a_command_runs_under_a_claim_with_its_arguments_untouched() {
    scenario(async |s| {
        s.manage(nodes(2), &latest_plan("1")).await;

        let hostile = "$(touch pwned); `touch pwned` | {node} > pwned * 'a\"";
        let mut run = Run::start(s, "n1", &["printf", "<%s>\\n", hostile, "\x1b[2J"]);
        let echoed = format!("[n1] <{}>", hostile.replace("{node}", "n1"));
        run.exits(0, &[&echoed, r"[n1] <\u001b[2J>", "n1: done"]).await;
        assert!(!run.dir.path().join("pwned").exists());
        assert!(!s.cluster.node("n1").await.cordoned);

        let huge_pages = "! grep 'THP_enabled:.0' /proc/self/status";
        Run::script(s, "n1", huge_pages).exits(0, &["n1: done"]).await;

        let failing = "echo $LOCKSTEP_NODE is broken >&2; echo $LOCKSTEP_CLAIM > $1.claim; exit 7";
        let mut run = Run::script(s, "n2", failing);
        let said = ["[n2] n2 is broken", "exit status: 7", "lockstep run n2 -- sh -c 'echo"];
        run.exits(1, &said).await;
        ended_by(s, &run.claim("n2"), "WorkFailed").await;

        let events = s.lockstep.events().await.len();
        s.lockstep.cli("run n1 -- no-such-program").await.exits(2, &["nothing was claimed"]);
        s.lockstep.cli("run -- true").await.exits(2, &[]);
        s.lockstep.cli("run --upgrade absent -- true").await.exits(1, &["absent"]);
        assert_eq!(s.lockstep.events().await.len(), events);

        // The first Ctrl-C lets the command finish, and withdraws a claim that is queued.
        let mut run = Run::script(s, "n1", OBEDIENT);
        run.begins(1).await;
        s.lockstep.cli("run n2 --no-queue -- true").await.exits(3, &["BudgetFull"]);
        let mut queued = Run::script(s, "n2", OBEDIENT);
        queued.says("BudgetFull").await;
        queued.signal(Signal::SIGINT);
        queued.exits(1, &["n2: withdrawn"]).await;
        assert!(queued.begun().is_empty());
        run.signal(Signal::SIGINT);
        run.says("Ctrl-C again").await;
        run.end_command("n1", 0);
        run.exits(0, &[]).await;
        ended_by(s, &run.claim("n1"), "").await;

        // The second stops it.
        let mut run = Run::script(s, "n1", OBEDIENT);
        run.begins(1).await;
        run.signal(Signal::SIGINT);
        run.says("Ctrl-C again").await;
        run.signal(Signal::SIGINT);
        run.exits(1, &["stopped by a signal"]).await;
        ended_by(s, &run.claim("n1"), "WorkFailed").await;
    });
}

#[test]
fn a_command_does_not_outlive_its_lease() {
    scenario(async |s| {
        s.add_nodes(nodes(1)).await;

        // While the service is there, the lease is renewed. Without it, the whole group is stopped.
        let mut run = Run::script(s, "n1 --ttl 15s", STUBBORN);
        let gone = run.stubborn().await;
        let claim = run.claim("n1");
        let expiry = async || s.lockstep.claim(&claim).await.unwrap().expire_time.unwrap().seconds;
        let first = expiry().await;
        until("a renewal", expiry, |later| *later > first).await;
        s.lockstep.kill().await;
        gone.await;
        assert_eq!(run.read("n1.term"), "\n", "SIGTERM comes first");
        let release = format!("lockstep release {claim} --failed");
        run.exits(1, &["could not be renewed", &release]).await;
        s.lockstep.start().await;
        s.lockstep.claim_reaches(&claim, Done).await;

        // If `run` itself is killed, nobody renews.
        let run = Run::script(s, "n1 --ttl 15s", STUBBORN);
        let gone = run.stubborn().await;
        run.signal(Signal::SIGKILL);
        gone.await;
        s.lockstep.settle(&run.claim("n1")).await;

        // It learns that the claim was taken away long before the next renewal.
        let mut run = Run::script(s, "n1 --ttl 1d", OBEDIENT);
        run.begins(1).await;
        s.lockstep.cli(&format!("release {} --failed", run.claim("n1"))).await.ok();
        run.exits(1, &["no longer held"]).await;
    });
}

#[test]
fn the_guard_warns_its_owner_while_there_is_time_to_stop() {
    scenario(async |s| {
        s.add_nodes(nodes(1)).await;
        let (client, margin) = (s.lockstep.client().clone(), Duration::from_secs(6));

        let lease = Lease::acquire(&client, on("n1")).await.unwrap();
        let state = async { s.lockstep.claim(lease.id()).await.unwrap().state() };
        assert_eq!(lease.guard(margin, state).await.unwrap(), Held);
        lease.release(ReleaseMode::Completed).await.unwrap();
        ended_by(s, lease.id(), "").await;

        let lease = Lease::acquire(&client, on("n1")).await.unwrap();
        let mode = ReleaseMode::Failed.into();
        s.lockstep
            .try_release(ReleaseClaimRequest { mode, ..releasing(lease.id()) })
            .await
            .unwrap();
        let ending = lease.guard(margin, pending::<()>()).await.unwrap_err();
        assert_matches!(&ending, Ending::Lost(claim) if cause(claim) == "WorkFailed");

        let lease = Lease::acquire(&client, lasting(margin * 2, on("n1"))).await.unwrap();
        s.lockstep.kill().await;
        let ending = lease.ending(margin).await;
        assert_matches!(ending, Ending::Unrenewed { .. });
        assert!(lease.time_left() > Duration::ZERO && lease.time_left() <= margin);
    });
}

#[test]
fn an_upgrade_is_run_through_its_phases_a_failure_and_the_recovery() {
    scenario(async |s| {
        s.split((1..=5).map(|n| old_node(&format!("n{n}")))).await;
        s.allow_claims(2, 5).await;
        let phases = "[{name: canary, upTo: 1, soak: 1s}, {name: rest, approvals: 1}]";
        let target = format!("target: {{kubeletVersion: {NEW_KUBELET}}}");
        let upgrade =
            format!("kind: NodeUpgrade\nname: k8s\n{target}\nrollout: {{phases: {phases}}}");
        s.lockstep.apply(&upgrade).await;
        let approve = "approve k8s --phase rest --rollout 1";

        // A Ctrl-C that arrives once the node is held, before the command has begun, is no failure.
        let blocker = s.lockstep.hold(on("n1")).await;
        let mut run = Run::script(s, "--upgrade k8s n1", OBEDIENT);
        run.says("NodeClaimed").await;
        run.signal(Signal::SIGSTOP);
        s.lockstep.settle(&blocker).await;
        let unused = s.lockstep.only_claim().await.id;
        s.lockstep.claim_reaches(&unused, Held).await;
        run.signal(Signal::SIGINT);
        run.signal(Signal::SIGCONT);
        run.exits(1, &["n1: withdrawn"]).await;
        assert!(run.begun().is_empty());
        ended_by(s, &unused, "Unused").await;

        // It waits through the canary's soak, and ends at the approval.
        let mut run = Run::script(s, "--upgrade k8s", OBEDIENT);
        let canary = run.begins(1).await;
        run.upgrade(s, &canary[0]).await;
        run.exits(3, &[approve]).await;
        assert_eq!(run.begun(), canary);
        s.lockstep.cli("wait k8s").await.exits(3, &[approve]);

        // With --wait it stays, and then runs as many at once as the budget allows.
        let mut run = Run::script(s, "--upgrade k8s --wait", OBEDIENT);
        run.says(approve).await;
        s.lockstep.cli(&format!("{approve} --comment fine")).await.exits(0, &["1 of 1 approval"]);
        s.lockstep.cli("describe rollout k8s").await.exits(0, &["canary", "fine"]);
        let pair = run.begins(2).await;
        let (bad, good) = (&pair[0], &pair[1]);
        run.end_command(bad, 1);
        ended_by(s, &run.claim(bad), "WorkFailed").await;
        run.upgrade(s, good).await;
        let said = [&format!("[{good}] working on {good}"), "lockstep retry k8s", "set-aside k8s"];
        run.exits(1, &said).await;
        assert_eq!(run.begun(), pair);
        ended_by(s, &run.claim(good), "").await;

        Run::script(s, "--upgrade k8s", OBEDIENT).exits(1, &["UpgradeFailed"]).await;
        s.lockstep.cli("resume k8s").await.exits(1, &["failed again at once"]);

        // The commands that it printed do recover.
        let mut repair = Run::script(s, &format!("--upgrade k8s {bad}"), OBEDIENT);
        repair.begins(1).await;
        repair.end_command(bad, 1);
        repair.exits(1, &[]).await;
        ended_by(s, &repair.claim(bad), "WorkFailed").await;
        s.lockstep.cli("retry k8s").await.ok();
        let mut run = Run::script(s, "--upgrade k8s", OBEDIENT);
        let pair = run.begins(2).await;
        for node in &pair {
            run.upgrade(s, node).await;
        }
        let last = run.begins(3).await.into_iter().find(|node| !pair.contains(node)).unwrap();
        run.upgrade(s, &last).await;
        run.exits(0, &["finished: 5 of 5"]).await;
        assert!(s.cluster.nodes().await.iter().all(|node| !node.cordoned));

        s.lockstep.cli("get upgrades").await.exits(0, &["k8s", "canary,rest"]);
        s.lockstep.cli("delete upgrade k8s").await.exits(0, &["nodeupgrade/k8s deleted"]);
    });
}
