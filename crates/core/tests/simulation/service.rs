//! The reconcile loop as the service runs it, with the checks that every pass has to meet.

use std::collections::BTreeMap;

use jiff::{SignedDuration, Timestamp};
use lockstep_core::{
    Decision, Event, Reason, State, action::Action, decide, status::Status, write::Write,
};

use crate::{Sim, executor::Task, reports::check_reports};

/// A pass that writes for longer than this would never stop.
const MOST_ROUNDS: usize = 40;

/// One life of the process.
#[derive(Default)]
pub struct Service {
    pub state: State,
    pub tasks: BTreeMap<Action, Task>,
    /// The decision that ended the last pass.
    pub last: Decision,
    /// It is to die between a commit and the actions that follow from it.
    pub dies_after_commit: bool,
    is_due: bool,
}

impl Sim {
    /// Starts the process from what is stored. Leases don't count the time for which it was down.
    pub fn start(&mut self) {
        tell!(self, "the service starts");
        for claim in self.db.claims.values_mut() {
            let excused = claim.expires_at + self.now.duration_since(self.alive_at);
            claim.expires_at = excused.min(self.now + claim.ttl);
        }
        self.service = Some(Service::default());
        self.reload();
        (0..3).for_each(|kind| self.cluster.relist(kind));
    }

    pub fn crash(&mut self) {
        tell!(self, "the service dies");
        let Some(service) = self.service.take() else { return };
        self.alive_at = self.now;
        self.strays.extend(service.tasks.into_values().filter_map(Task::in_flight));
    }

    pub fn reload(&mut self) {
        self.report(Event::Loaded(Box::new(self.db.clone())));
    }

    pub fn report(&mut self, event: Event) {
        if let Some(service) = &mut self.service {
            service.is_due |= service.state.apply(event, self.now);
        }
    }

    /// Delivers up to `count` events of one watch.
    pub fn deliver(&mut self, kind: usize, count: usize) {
        for _ in 0..count {
            let Some(event) = self.cluster.news[kind].pop_front() else { return };
            self.report(event);
        }
    }

    /// What the service last published.
    pub fn status(&self) -> &Status {
        &self.service.as_ref().expect("the service is up").last.status
    }

    /// Moves the clock on, having checked that nothing was due before the wake-up time.
    pub fn wait(&mut self, time: SignedDuration) {
        let wake = self.service.as_ref().and_then(|service| service.last.wake);
        let just_before = wake.map(|wake| wake - SignedDuration::from_nanos(1));
        let until = self.now + time;
        let quiet_until = just_before.map_or(until, |time| time.min(until));
        if quiet_until >= self.now {
            self.check_nothing_is_due(quiet_until);
        }
        self.now = until;
    }

    fn check_nothing_is_due(&self, at: Timestamp) {
        let Some(service) = self.service.as_ref().filter(|service| !service.is_due) else { return };
        let (last, again) = (&service.last, decide(&service.state, at));
        // Nothing needs doing when a window closes.
        let has_closed = || format!("{:?}", again.status).contains("OutsideWindow");
        assert!(
            again.writes.is_empty()
                && again.actions.is_subset(&last.actions)
                && (again.actions == last.actions && again.status == last.status || has_closed()),
            "wake: the decision changed with no cause to decide again\nfrom {last:?}\nto {again:?}"
        );
    }

    /// Makes a pass, if the service would.
    pub fn pass(&mut self) {
        let is_due = |s: &Service| s.is_due || s.last.wake.is_some_and(|wake| wake <= self.now);
        if !self.service.as_ref().is_some_and(is_due) {
            return;
        }
        for _ in 0..MOST_ROUNDS {
            let is_sampled = self.chance(5);
            let state = &self.service.as_ref().unwrap().state;
            let decision = decide(state, self.now);
            if is_sampled {
                let afresh = state.with_no_node_calm();
                let thorough = decide(&afresh, self.now);
                assert_eq!(decision, thorough, "determinism, with the census and without");
                check_reports(state, &afresh, &decision.status);
            }
            if decision.writes.is_empty() && decision.notes.is_empty() {
                return self.conclude(decision);
            }
            decision.notes.into_iter().for_each(|note| self.report(note));
            self.commit(decision.writes);
            if self.service.as_ref().unwrap().dies_after_commit {
                self.reached.insert("a death in the middle of a pass");
                return self.crash();
            }
        }
        panic!("termination: a pass is still writing after {MOST_ROUNDS} rounds");
    }

    /// Commits the reconciler's writes, under the oracle's eye.
    pub fn commit(&mut self, writes: Vec<Write>) {
        // Each commit takes a moment, as the service's do.
        self.now += SignedDuration::from_micros(1);
        for write in &writes {
            let audit = write.audit();
            let node = audit.node.unwrap_or_default();
            tell!(self, "  {} {} {node}: {}", audit.action, audit.subject, audit.message);
            self.reached.insert(audit.action);
            self.check_write(write, &writes);
            let done = self.db.commit(write.clone(), self.now);
            assert!(done.is_some(), "one holder: a write to what has ended\n{write:?}");
        }
        self.check_holders();
        writes.into_iter().for_each(|write| self.report(Event::Committed(write)));
        self.observe();
    }

    fn conclude(&mut self, decision: Decision) {
        let status = &decision.status;
        let of_rollouts = status.rollouts.values().flat_map(|r| r.waits.values().chain(&r.reasons));
        let mut reasons =
            of_rollouts.chain(status.claims.values().flatten()).chain(&status.cluster);
        if self.service.as_ref().unwrap().state.is_synced() {
            assert!(
                reasons.all(|reason| *reason != Reason::NotSynced),
                "reasons: the placeholder was published\n{status:?}"
            );
        } else {
            assert!(decision.actions.is_empty(), "harmless: acting on a partial list");
        }
        assert!(decision.wake.is_none_or(|wake| wake > self.now), "wake: it is in the past");
        self.pursue(&decision.actions);
        let service = self.service.as_mut().unwrap();
        (service.last, service.is_due) = (decision, false);
    }

    /// Lets `time` pass, and then everything take its next step with no delay.
    pub fn step(&mut self, time: SignedDuration) {
        self.wait(time);
        self.run_cluster(100);
        for _ in 0..3 {
            (0..3).for_each(|kind| self.deliver(kind, usize::MAX));
            self.pass();
            self.land(100);
        }
        (0..3).for_each(|kind| self.deliver(kind, usize::MAX));
        self.pass();
    }
}
