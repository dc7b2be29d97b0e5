//! The life of a granted claim, and the marks that go with it.

use std::collections::BTreeSet;

use super::Pass;
use crate::{
    Reason,
    claim::{Claim, End, Grant, Progress, Release, Stage},
    marks::{Cordon, Marks},
    names::PlanName,
    observed::Node,
    write::Write,
};

impl<'a> Pass<'a> {
    pub(super) fn move_claims(&mut self) {
        for claim in self.holders.clone().into_values() {
            // Its holder's next claim is taking its place.
            let Some(grant) = claim.grant().filter(|_| !self.granting.contains(&claim.node)) else {
                continue;
            };
            let reasons = self.move_claim(claim, grant);
            self.out.status.claims.insert(claim.id, reasons);
        }
        // A mark can land after its claim was cancelled, and a soak sets and ends its own.
        let state = self.state;
        let names: BTreeSet<_> = state.census.marked.iter().chain(self.soaking.clone()).collect();
        for node in names.into_iter().filter_map(|name| state.nodes.get(name)) {
            let shielded = self.soaking.contains(&node.name);
            if !self.holders.contains_key(&node.name) && !self.granting.contains(&node.name) {
                self.mark(node, Marks { shielded, ..Marks::default() }, Reason::Uncordoning);
            }
        }
    }

    /// Takes the next step of one claim, or says what it waits for.
    fn move_claim(&mut self, claim: &'a Claim, grant: &'a Grant) -> Vec<Reason> {
        let node = self.state.nodes.get(&claim.node);
        let causes = || claim.progress.causes.clone();
        match (claim.progress.stage, &claim.release) {
            (Stage::Draining, _) => match self.still_wanted(claim) {
                Ok(node) => return self.prepare(claim, grant, node),
                Err(cause) => self.give_up(claim, grant, vec![cause]),
            },
            (Stage::Held | Stage::Settling, Some(Release::Abandon { by, reason })) => {
                let cause = Reason::Abandoned { by: by.clone(), reason: reason.clone() };
                self.move_to(claim, Stage::Closing(End::Abandoned), vec![cause]);
            }
            (Stage::Held, Some(Release::Completed)) => self.move_to(claim, Stage::Settling, vec![]),
            (Stage::Held, Some(Release::Failed)) => {
                self.move_to(claim, Stage::Settling, vec![Reason::WorkFailed]);
            }
            (Stage::Held, Some(Release::Unused)) => {
                self.move_to(claim, Stage::Settling, vec![Reason::Unused]);
            }
            (Stage::Held, None) if self.has_served(claim) => {
                self.move_to(claim, Stage::Settling, vec![])
            }
            (Stage::Held, None) if self.has_run_out(claim) => {
                self.move_to(claim, Stage::Settling, vec![Reason::Expired]);
            }
            (Stage::Held, None) => {
                let stopping = node.map_or_default(|node| self.stop_daemons(node));
                return [stopping, self.keep_marked(claim, node, false)].concat();
            }
            (Stage::Settling, _) => {
                let mut reasons = self.keep_marked(claim, node, false);
                reasons.extend(self.missing_evidence(claim, grant));
                if !reasons.is_empty() {
                    return reasons;
                }
                self.move_to(claim, Stage::Closing(End::Done), causes());
            }
            (Stage::Closing(end), _) => {
                let cordon = if end == End::Abandoned { Cordon::Abandoned } else { Cordon::Lifted };
                let marks = Marks {
                    cordon,
                    shielded: self.soaking.contains(&claim.node),
                    ..Marks::default()
                };
                match node.filter(|node| marks.next_change(node).is_some()) {
                    None => self.move_to(claim, Stage::Ended(end), causes()),
                    // It has fallen ill again, in an outage perhaps, before its cordon went.
                    Some(_) if end == End::Done && !self.ailments(claim, grant).is_empty() => {
                        self.move_to(claim, Stage::Settling, causes());
                    }
                    Some(node) => return self.mark(node, marks, Reason::Uncordoning),
                }
            }
            (Stage::Queued | Stage::Ended(_), _) => {}
        }
        vec![]
    }

    fn has_run_out(&mut self, claim: &Claim) -> bool {
        !claim.is_own() && self.reached(claim.expires_at)
    }

    /// Whether it is Lockstep's own, and no pod is left to replace under it.
    fn has_served(&self, claim: &Claim) -> bool {
        let node = self.state.nodes.get(&claim.node);
        claim.is_own() && node.and_then(|node| self.state.emptying(node)).is_none()
    }

    /// The node of a claim that is not yet held, or why the claim is to be cancelled.
    pub(super) fn still_wanted(&mut self, claim: &Claim) -> Result<&'a Node, Reason> {
        // To delete an upgrade is not to let its whole queue through.
        let upgrades = &self.state.stored.upgrades;
        let is_deleted =
            |name: &_| claim.grant().is_none() && !upgrades.contains_key::<PlanName>(name);
        if claim.release.is_some() {
            Err(Reason::Withdrawn)
        } else if self.has_served(claim) && !claim.progress.drained {
            // Once it is drained, daemons are stopped for it, and it has to see them come back.
            Err(Reason::NoLongerNeeded)
        } else if self.has_run_out(claim) {
            Err(Reason::Expired)
        } else if let Some(plan) = claim.upgrade.clone().filter(is_deleted) {
            Err(Reason::UpgradeDeleted { plan })
        } else {
            self.state.nodes.get(&claim.node).ok_or(Reason::NodeDeleted)
        }
    }

    /// Cordons and drains, and then hands the node to the holder.
    fn prepare(&mut self, claim: &Claim, grant: &Grant, node: &'a Node) -> Vec<Reason> {
        let policy = self.state.stored.budgets.drain_policy(node);
        // No pod is evicted, or listed, while the scheduler could still put one in its place.
        let mut reasons =
            if node.cordoned && claim.drain { self.drain(claim, policy) } else { vec![] };
        let evidence = self.state.evidence.get(&claim.id);
        let draining = !reasons.is_empty() && evidence.is_some_and(|e| e.workloads.is_some());
        reasons.extend(self.keep_marked(claim, Some(node), draining));
        if reasons.is_empty() && !claim.progress.drained && self.has_daemons_to_stop() {
            self.record(
                claim,
                Progress { drained: true, since: self.now, ..claim.progress.clone() },
            );
            return reasons;
        }
        reasons.extend(self.stop_daemons(node));
        if reasons.is_empty() {
            reasons.extend(self.await_gated_pods(claim, node));
        }
        // A late watch may not show a pod that started just before the daemon was to be off, or
        // that someone else's cordon has been lifted.
        if reasons.is_empty() && (self.has_daemons_to_stop() || node.cordoned_for().is_none()) {
            reasons = self.confirm(claim, node);
        }
        if let Some((pod, cause)) = evidence.and_then(|evidence| evidence.unevictable.clone()) {
            let cause = Reason::EvictionImpossible { pod, cause };
            self.give_up(claim, grant, vec![cause]);
        } else if reasons.is_empty() {
            // The work starts now, so what became of the node before is no evidence of it.
            let mut grant = grant.clone();
            if grant.boot_id != node.boot_id {
                (grant.boot_id, grant.containers) = (node.boot_id.clone(), self.containers(node));
            }
            grant.target_ahead = !claim.target.is_reached(node, &node.boot_id);
            let (stage, since, grant) = (Stage::Held, self.now, Some(grant));
            self.record(claim, Progress { stage, since, grant, drained: true, causes: vec![] });
        } else if self.is_overdue(grant.at, policy.timeout) {
            reasons.insert(0, Reason::DrainTimedOut { timeout: format!("{:#}", policy.timeout) });
            self.give_up(claim, grant, reasons.clone());
        }
        reasons
    }

    /// Cancels a claim that is not yet held, unless it owes the evidence of the one it took over.
    fn give_up(&mut self, claim: &Claim, grant: &Grant, causes: Vec<Reason>) {
        let stage = if grant.inherited { Stage::Settling } else { Stage::Closing(End::Cancelled) };
        self.move_to(claim, stage, causes);
    }

    /// Marks the node as claimed, also after a tool has uncordoned it or it has registered again.
    fn keep_marked(&mut self, claim: &Claim, node: Option<&Node>, draining: bool) -> Vec<Reason> {
        let urgent = claim.progress.stage != Stage::Draining;
        let marks = Marks { cordon: Cordon::For(claim.id), shielded: true, draining, urgent };
        node.map_or_default(|node| self.mark(node, marks, Reason::Cordoning))
    }

    /// Brings a node nearer to `marks`. Until it has them, the claim waits for `reason`.
    fn mark(&mut self, node: &Node, marks: Marks, reason: Reason) -> Vec<Reason> {
        let Some(change) = marks.next_change(node) else { return vec![] };
        [reason].into_iter().chain(self.request(change)).collect()
    }

    pub(super) fn move_to(&mut self, claim: &Claim, stage: Stage, causes: Vec<Reason>) {
        let (since, grant) = (self.now, claim.progress.grant.clone());
        self.record(
            claim,
            Progress { stage, since, causes, grant, drained: claim.progress.drained },
        );
    }

    pub(super) fn record(&mut self, claim: &Claim, progress: Progress) {
        let (id, node, intent) = (claim.id, claim.node.clone(), claim.intent);
        self.out.writes.push(Write::Claim { id, node, intent, progress: progress.into() });
    }
}
