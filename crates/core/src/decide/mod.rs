//! One pass over a cluster's state.
//!
//! An action follows only from what is already committed. A pass that decides to replace a pod
//! writes a slot, and the pass after the commit finds the slot and asks for the deletion.

mod after;
mod checks;
mod claimed_daemons;
mod claims;
mod daemon_sets;
mod drain;
mod grant;
mod phases;
mod plan;
mod settle;
mod spread;
mod startup;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::{
    Event, Reason, State,
    action::Action,
    claim::Claim,
    daemon::Daemon,
    names::{ClaimId, NodeName, Uid},
    plan::Slot,
    status::Status,
    write::Write,
};

/// The outcome of a pass. While it has writes or notes, take them in and decide again: only the
/// actions and the status of a decision with neither count.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Decision {
    /// To commit, all or none.
    pub writes: Vec<Write>,
    /// To apply to the state with no commit.
    pub notes: Vec<Event>,
    /// All that should be under way in Kubernetes.
    pub actions: BTreeSet<Action>,
    /// When to decide again if nothing happens before.
    pub wake: Option<Timestamp>,
    /// The reasons for all that waits.
    pub status: Status,
}

/// The reason of something that waits only for this pass's writes. Nobody gets to see it.
const NEXT_PASS: Reason = Reason::NotSynced;

/// Decides what to do next.
pub fn decide(state: &State, now: Timestamp) -> Decision {
    let claims = state.stored.claims.values().filter(|claim| claim.grant().is_some());
    let own = state.stored.claims.values().filter(|claim| claim.is_own());
    let mut pass = Pass {
        state,
        now,
        out: Decision::default(),
        holders: claims.map(|claim| (&claim.node, claim)).collect(),
        granting: BTreeSet::new(),
        about_to_change: BTreeMap::new(),
        soaking: BTreeSet::new(),
        own_claims: own.map(|claim| (&claim.node, claim)).collect(),
        in_use: BTreeSet::new(),
        replaced: state.replaced().collect(),
    };
    if let Some(reason) = state.lack_of_sync() {
        let waiting = state.stored.claims.keys().map(|id| (*id, vec![reason.clone()]));
        pass.out.status.claims.extend(waiting);
        pass.out.status.cluster.push(reason);
        return pass.out;
    }
    // What the webhooks cover and which version is the newest come first: all else reads them.
    if pass.guard() && pass.follow_templates() {
        pass.give_back();
        // Grants come before rollouts, so that the two never start on one node at once, and
        // settling after them, so that a node is updated inside the claim that it already has.
        pass.grant_claims();
        state.stored.plans.values().for_each(|plan| pass.roll_out(plan));
        pass.move_claims();
        pass.clear_helpers();
        pass.lift_startup_taints();
        pass.forget_the_unused();
    }
    pass.out
}

struct Pass<'a> {
    state: &'a State,
    now: Timestamp,
    out: Decision,
    /// The committed claim that has each node.
    holders: BTreeMap<&'a NodeName, &'a Claim>,
    /// The nodes whose claims this pass grants.
    granting: BTreeSet<&'a NodeName>,
    /// The claimed nodes whose pods a rollout will replace within moments.
    about_to_change: BTreeMap<&'a NodeName, Reason>,
    /// The nodes that a phase is watching, and that an autoscaler must not take from it.
    soaking: BTreeSet<&'a NodeName>,
    /// Lockstep's own open claim on each node that has one.
    own_claims: BTreeMap<&'a NodeName, &'a Claim>,
    /// The pods that are lent or pull images for a slot that still needs them.
    in_use: BTreeSet<&'a Uid>,
    /// The settling claim whose deleted node each of these nodes replaces.
    replaced: BTreeMap<&'a NodeName, &'a Claim>,
}

impl<'a> Pass<'a> {
    /// Asks for an action, and returns the error of its last attempt.
    fn act(&mut self, action: Action) -> Option<&'a String> {
        let error = self.state.failures.get(&action);
        self.out.actions.insert(action);
        error
    }

    /// The same, with that error as a reason.
    fn request(&mut self, action: Action) -> Option<Reason> {
        self.act(action).map(|error| Reason::RequestFailed { error: error.clone() })
    }

    /// Whether `time` has come. If not, there will be a pass when it does.
    fn reached(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.out.wake = Some(self.out.wake.map_or(time, |wake| wake.min(time)));
        }
        time <= self.now
    }

    /// Whether `allowed` has passed since `since`, not counting the time for which we were blind.
    fn is_overdue(&mut self, since: Timestamp, allowed: jiff::SignedDuration) -> bool {
        self.reached(self.state.blindness.deadline(since, allowed))
    }

    /// What keeps `daemon` from counting as available.
    fn unavailable(&mut self, daemon: &Daemon<'_>, slot: Option<&Slot>) -> Option<String> {
        match daemon.serving(slot) {
            Ok(pod) if self.reached(daemon.available_at(pod)) => None,
            Ok(pod) => Some(format!("pod {} has not been ready for minReadySeconds", pod.name)),
            Err(cause) => Some(cause),
        }
    }

    /// Drops what was learned through actions that have been stopped, before it goes out of date.
    fn forget_the_unused(&mut self) {
        let actions = &self.out.actions;
        let dropped = self.state.failures.keys().filter(|action| !actions.contains(action));
        let forget = |action: &Action| Event::Attempt { action: action.clone(), error: None };
        self.out.notes.extend(dropped.map(forget));
        let is_watched = |full: &&String| {
            let (namespace, name) = full.split_once('/').unwrap_or_default();
            actions.contains(&Action::WatchConfigMap {
                namespace: namespace.into(),
                name: name.into(),
            })
        };
        let unwatched = self.state.config_maps.keys().filter(|name| !is_watched(name));
        self.out.notes.extend(unwatched.cloned().map(Event::ConfigMapUnused));
        // Only a pass with nothing to take in lists all of its actions.
        if self.out.writes.is_empty() && self.out.notes.is_empty() {
            let listed = self.state.evidence.iter().filter(|(_, seen)| seen.workloads.is_some());
            let is_watched = |id: &ClaimId| {
                actions
                    .iter()
                    .any(|a| matches!(a, Action::WatchWorkloads { claim, .. } if claim == id))
            };
            let unwatched = listed.map(|(id, _)| *id).filter(|id| !is_watched(id));
            self.out.notes.extend(unwatched.map(Event::WorkloadsUnwatched));
        }
    }
}

fn claimed(claim: &Claim) -> Reason {
    Reason::Claimed { claim: claim.id, holder: claim.holder.clone() }
}
