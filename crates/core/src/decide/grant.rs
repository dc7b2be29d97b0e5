//! The queue of claims.

use std::{collections::BTreeSet, sync::Arc};

use jiff::{SignedDuration, Timestamp};

use super::{NEXT_PASS, Pass, upgrade::UpgradeRun};
use crate::{
    Reason, State,
    claim::{Claim, End, Grant, Progress, Stage, Target},
    daemon::belongs,
    ledger::Ledger,
    names::ClaimId,
    observed::Node,
    plan::{Charge, Planned},
};

/// How long later claims may overtake one before a slot is kept for it in each of its budgets.
const PATIENCE: SignedDuration = SignedDuration::from_mins(10);

impl State {
    /// Why the plans don't allow `node` to be taken to `target` now.
    pub fn target_obstacles(&self, node: &Node, target: &Target) -> Vec<Reason> {
        if !target.has_facts() || self.stored.plans.is_empty() {
            return vec![];
        }
        let future = Node { facts: target.project(&node.facts), ..node.clone() };
        let mut reasons = Vec::new();
        for plan in self.stored.plans.values() {
            let (followed, newest) = (plan.followed(&node.name), plan.number());
            for set in plan.members.keys().filter_map(|name| self.daemon_sets.get(name)) {
                if !belongs(set.placement.fit(&future), self.pods(&set.name, &node.name)) {
                    continue;
                }
                let planned = |version| plan.planned(&set.name, &node.name, &future.facts, version);
                let (plan, daemon_set, next) =
                    (plan.name().clone(), set.name.clone(), planned(newest));
                if next == Planned::Unplanned {
                    reasons.push(Reason::TargetUnplanned { plan, daemon_set });
                } else if followed != newest && planned(followed).revision() != next.revision() {
                    reasons.push(Reason::VersionsDisagree { plan, daemon_set, followed, newest });
                }
            }
        }
        reasons
    }

    /// Why a claim on `node`, which `holder` has, can't be granted now, node upgrades apart.
    pub fn claim_obstacles(
        &self,
        node: &Node,
        target: &Target,
        holder: Option<&Claim>,
        ledger: &Ledger,
        now: Timestamp,
    ) -> Vec<Reason> {
        let mut reasons = self.node_obstacles(node, holder, ledger, now);
        if holder.is_none() {
            reasons.extend(self.target_obstacles(node, target));
        }
        reasons
    }

    /// Those that hold for any target.
    pub(super) fn node_obstacles(
        &self,
        node: &Node,
        holder: Option<&Claim>,
        ledger: &Ledger,
        now: Timestamp,
    ) -> Vec<Reason> {
        let mut reasons: Vec<_> = self.stored.frozen().into_iter().collect();
        if let Some(present) = holder {
            reasons.push(Reason::NodeClaimed { claim: present.id, holder: present.holder.clone() });
            return reasons;
        }
        let budgets = self.stored.budgets.of(node);
        reasons.extend(budgets.iter().filter_map(|budget| ledger.refusal(budget, node, now)));
        reasons.extend(self.last_replica(node, ledger));
        for plan in self.stored.plans.values() {
            // A node on which the update has gone wrong must be open to repair.
            let Some(slot) = plan.slots.get(&node.name) else { continue };
            let mut daemons = self.daemons(plan, node, plan.followed(&node.name));
            let deadline = plan.newest.spec.rollout.progress_deadline;
            let going_well = node.ready
                && slot.charge == Charge::Budget
                && slot.since.is_some_and(|since| now < self.blindness.deadline(since, deadline))
                && daemons.all(|d| d.failure(Some(slot)).is_none() && !d.is_given_up(slot));
            // A surge is resolved before a drain, and a node that we are to drain ourselves waits.
            let is_surging =
                || plan.members.keys().flat_map(|set| self.pods(set, &node.name)).any(|p| p.lent);
            let is_ours_to_drain = || self.emptying(node).is_some_and(|p| p.name() == plan.name());
            if going_well || node.ready && (is_surging() || is_ours_to_drain()) {
                reasons.push(Reason::BeingUpdated { plan: plan.name().clone() });
            }
        }
        reasons
    }
}

/// The budgets as the queue is served.
struct Seating {
    ledger: Ledger,
    /// The same with the slots that are kept for starving claims, and the first of those.
    reserved: Option<(Ledger, ClaimId)>,
}

impl<'a> Pass<'a> {
    /// Goes through the queue in order. A claim that has to wait does not hold up a later one.
    pub(super) fn grant_claims(&mut self) {
        let stored = &self.state.stored;
        if stored.claims.is_empty() && stored.upgrades.is_empty() {
            return;
        }
        let mut upgrades: Vec<_> =
            stored.upgrades.values().map(|u| UpgradeRun::open(self, u)).collect();
        let mut seating = Seating { ledger: Ledger::count(self.state), reserved: None };
        let mut queue: Vec<_> =
            stored.claims.values().filter(|c| c.progress.stage == Stage::Queued).collect();
        queue.sort_by_key(|claim| claim.rank());
        for claim in queue {
            let node = match self.still_wanted(claim) {
                Ok(node) => node,
                Err(cause) => {
                    self.move_to(claim, Stage::Ended(End::Cancelled), vec![cause]);
                    continue;
                }
            };
            let mut reasons = self.obstacles(claim, node, &seating);
            let governing = upgrades.iter().filter(|upgrade| upgrade.governs(claim, node));
            reasons.extend(governing.filter_map(|upgrade| upgrade.admits(node).err()));
            if reasons.is_empty() {
                let governing = upgrades.iter_mut().filter(|upgrade| upgrade.governs(claim, node));
                governing.for_each(|upgrade| upgrade.admit(self, node));
                self.grant(claim, node, &mut seating);
            } else if claim.queue || reasons.contains(&NEXT_PASS) {
                self.wake_for(node, &reasons);
                if self.is_starving(claim, &reasons, &seating.ledger) {
                    let reserved =
                        seating.reserved.get_or_insert_with(|| (seating.ledger.clone(), claim.id));
                    reserved.0.charge(&node.name, &stored.budgets.seats(node));
                }
                self.out.status.claims.insert(claim.id, reasons);
            } else {
                self.move_to(claim, Stage::Ended(End::Cancelled), reasons);
            }
        }
        let for_newcomers = seating.reserved.as_ref().map_or(&seating.ledger, |(ledger, _)| ledger);
        upgrades.into_iter().for_each(|upgrade| upgrade.close(self, for_newcomers));
        self.out.status.ledger = Some(seating.ledger);
    }

    /// Has a pass made when time alone ends one of the `reasons` for which `node` is not granted.
    pub(super) fn wake_for(&mut self, node: &Node, reasons: &[Reason]) {
        for reason in reasons {
            match reason {
                Reason::OutsideWindow { opens, .. } => _ = self.reached(*opens),
                Reason::BeingUpdated { plan } => {
                    let plan = &self.state.stored.plans[plan];
                    if let Some(since) = plan.slots.get(&node.name).and_then(|slot| slot.since) {
                        self.is_overdue(since, plan.newest.spec.rollout.progress_deadline);
                    }
                }
                _ => {}
            }
        }
    }

    /// The claim that `claim` takes over from: its own holder's, still settling.
    fn predecessor(&self, claim: &Claim) -> Option<&'a Claim> {
        let present = *self.holders.get(&claim.node)?;
        present.can_pass_to(&claim.holder, &claim.owner).then_some(present)
    }

    fn obstacles(&self, claim: &Claim, node: &Node, seating: &Seating) -> Vec<Reason> {
        let (state, holder) = (self.state, self.holders.get(&node.name).copied());
        if self.granting.contains(&node.name) {
            return vec![NEXT_PASS];
        }
        if self.predecessor(claim).is_some() {
            let frozen = state.stored.frozen().into_iter();
            return frozen.chain(state.target_obstacles(node, &claim.target)).collect();
        }
        let under = |ledger: &Ledger| {
            let mut reasons = state.claim_obstacles(node, &claim.target, holder, ledger, self.now);
            if claim.is_own() {
                reasons.retain(|reason| !matches!(reason, Reason::BeingUpdated { .. }));
                reasons.extend(self.own_obstacle(node));
            } else if !claim.drain && node.ready && reasons.is_empty() {
                reasons.extend(state.owed_drain(node));
            }
            reasons
        };
        if let Some(ledger) = self.ledger_for_replacement(claim) {
            return under(&ledger);
        }
        match (under(&seating.ledger), &seating.reserved) {
            (reasons, Some((ledger, starving)))
                if reasons.is_empty() && !under(ledger).is_empty() =>
            {
                vec![Reason::Yielding { claim: *starving }]
            }
            (reasons, _) => reasons,
        }
    }

    /// Whether only claims that came later have been in its way, for too long. A claim under two
    /// budgets, or in a zone of its own, could otherwise be passed by for ever.
    fn is_starving(&mut self, claim: &Claim, reasons: &[Reason], ledger: &Ledger) -> bool {
        let is_overtaken = |reason: &Reason| match reason {
            Reason::BudgetFull { budget, .. }
            | Reason::TooManyDown { budget, .. }
            | Reason::DomainFull { budget, .. }
            | Reason::TooManyDomains { budget, .. } => {
                let mut holders =
                    ledger.usage(budget).disrupted.iter().filter_map(|n| self.holders.get(n));
                holders.any(|other| {
                    other.rank() > claim.rank()
                        && other.grant().is_some_and(|g| g.at >= claim.created_at)
                })
            }
            _ => false,
        };
        reasons.iter().all(is_overtaken) && self.reached(claim.created_at + PATIENCE)
    }

    /// The containers of the daemons on `node`.
    pub(super) fn containers(&self, node: &Node) -> BTreeSet<Arc<str>> {
        let pods = self.state.daemon_sets.keys().flat_map(|set| self.state.pods(set, &node.name));
        pods.flat_map(|pod| &pod.containers).map(|container| container.id.clone()).collect()
    }

    fn grant(&mut self, claim: &'a Claim, node: &'a Node, seating: &mut Seating) {
        let state = self.state;
        let mut seats = state.stored.budgets.seats(node);
        if let Some(earlier) = self.predecessor(claim) {
            seats.extend(earlier.grant().into_iter().flat_map(|grant| grant.seats.clone()));
            seats.sort();
            seats.dedup();
            let cause = Reason::Reclaimed { claim: claim.id };
            self.move_to(earlier, Stage::Ended(End::Abandoned), vec![cause]);
        }
        let reserved = seating.reserved.iter_mut().map(|(ledger, _)| ledger);
        reserved.chain([&mut seating.ledger]).for_each(|ledger| ledger.charge(&node.name, &seats));
        self.granting.insert(&node.name);
        // One that takes over owes the evidence of the work that was done before it.
        let (boot_id, containers) = match self.predecessor(claim).and_then(Claim::grant) {
            Some(earlier) => (earlier.boot_id.clone(), earlier.containers.clone()),
            None => (node.boot_id.clone(), self.containers(node)),
        };
        let grant = Some(Grant {
            at: self.now,
            seats,
            boot_id,
            containers,
            target_ahead: !claim.target.is_reached(node, &node.boot_id),
            inherited: self.predecessor(claim).is_some(),
        });
        self.record(
            claim,
            Progress { stage: Stage::Draining, since: self.now, grant, ..Progress::default() },
        );
    }
}
