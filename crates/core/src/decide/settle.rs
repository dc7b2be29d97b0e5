//! The evidence on which a released node returns to service.

use super::Pass;
use crate::{
    Reason,
    action::{Action, Witness},
    claim::{Claim, Grant, Stage},
    daemon::Daemon,
    observed::Node,
    plan::DaemonRules,
};

impl Pass<'_> {
    /// What a settling claim still has to see.
    pub(super) fn missing_evidence(&mut self, claim: &Claim, grant: &Grant) -> Vec<Reason> {
        let (state, name) = (self.state, claim.subject());
        let evidence = state.evidence.get(&claim.id);
        let mut reasons = self.ailments(claim, grant);
        let Some(node) = state.nodes.get(name) else { return reasons };

        // A dead node reads Ready for most of a minute. Reaching a target is news of it; failing
        // that, only a heartbeat is.
        // So is the new pod for which Lockstep claimed the node itself.
        let proven = claim.is_own() || grant.target_ahead && claim.standing_target().is_some();
        if !proven && evidence.and_then(|evidence| evidence.heartbeat.as_ref()) != Some(name) {
            reasons.push(Reason::NoHeartbeat);
            let wait = Action::AwaitHeartbeat { claim: claim.id, node: name.clone() };
            reasons.extend(self.request(wait));
        }
        if !reasons.is_empty() {
            return reasons;
        }

        // The watch of nodes can be ahead of the watch of pods, so all of that may be an illusion.
        self.confirm(claim, node)
    }

    /// Has a fresh read confirm what the watches show of `node` and its daemons.
    pub(super) fn confirm(&mut self, claim: &Claim, node: &Node) -> Vec<Reason> {
        let (state, name) = (self.state, &node.name);
        let plans = || state.stored.plans.values();
        let managed = plans().flat_map(|plan| plan.members.keys());
        let witness = Witness::new(node, managed.flat_map(|set| state.pods(set, name)));
        // The controller makes no second pod beside one that has not changed. So only a daemon that
        // has to be off needs a list, which can cost the API server a scan of every pod.
        let is_off = |it: &&DaemonRules| {
            it.hand_over.stops_during_claim && claim.progress.stage == Stage::Draining
        };
        let off = plans().flat_map(|plan| &plan.newest.spec.daemons).filter(is_off);
        let sets = off.map(|daemon| daemon.daemon_set.clone()).collect();
        let (since, evidence) = (claim.progress.since, state.evidence.get(&claim.id));
        let confirmed = evidence.and_then(|evidence| evidence.confirmed.as_ref());
        if confirmed.is_some_and(|(asked, found)| *asked == since && *found == witness) {
            return vec![];
        }
        let confirm = Action::Confirm { claim: claim.id, since, node: name.clone(), sets, witness };
        [Reason::Confirming].into_iter().chain(self.request(confirm)).collect()
    }

    /// What the watches show to be wrong with the claim's node and its daemons.
    pub(super) fn ailments(&mut self, claim: &Claim, grant: &Grant) -> Vec<Reason> {
        let (state, name) = (self.state, claim.subject());
        let Some(node) = state.nodes.get(name) else {
            return vec![Reason::NodeGone { node: name.clone() }];
        };
        let mut reasons: Vec<_> = self.about_to_change.get(name).cloned().into_iter().collect();
        if let Some(target) = claim.standing_target()
            && !target.is_reached(node, &grant.boot_id)
        {
            reasons.push(Reason::TargetNotReached { target: target.to_string() });
        }
        if !node.ready {
            reasons.push(Reason::NodeNotReady);
        }
        for plan in state.stored.plans.values() {
            let slot = plan.slots.get(name);
            let before = reasons.len();
            for daemon in state.daemons(plan, node, plan.followed(name)) {
                if let Err(reason) = daemon.revision() {
                    reasons.push(reason);
                } else if let Some(cause) =
                    self.unavailable(&daemon, slot).or_else(|| predates_reboot(&daemon, grant))
                {
                    let daemon_set = daemon.set.name.clone();
                    reasons.push(Reason::DaemonUnavailable { daemon_set, cause });
                }
            }
            // The rollout knows why a pod is not being replaced.
            let wait = self.out.status.rollouts.get(plan.name()).and_then(|r| r.waits.get(name));
            let explains = |wait: &&Reason| {
                matches!(
                    wait,
                    Reason::Tainted { .. }
                        | Reason::RevisionDoesntFit { .. }
                        | Reason::ReplacementImpossible { .. }
                        | Reason::RequestFailed { .. }
                        | Reason::Evicting { .. }
                        | Reason::EvictionRefused { .. }
                        | Reason::NeedsConsent { .. }
                )
            };
            if reasons.len() > before {
                reasons.extend(wait.filter(explains).cloned());
            }
        }
        reasons
    }
}

/// After a reboot a pod reads Ready until its kubelet gets round to it.
fn predates_reboot(daemon: &Daemon<'_>, grant: &Grant) -> Option<String> {
    let rebooted = daemon.node.boot_id != grant.boot_id;
    let is_old = |id: &_| rebooted && grant.containers.contains(id);
    let pod =
        daemon.pods.iter().find(|p| p.is_ready() && p.containers.iter().any(|c| is_old(&c.id)))?;
    Some(format!(
        "the status of pod {} is from before the reboot; if it stays so, delete the pod",
        pod.name
    ))
}
