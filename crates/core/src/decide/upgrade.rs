//! One pass over one node upgrade: what has come of its claims, and which node is next.

use std::collections::BTreeSet;

use super::{NEXT_PASS, Pass, claimed, phases::Engine, spread::Spread};
use crate::{
    Reason,
    claim::{Claim, End, Stage},
    ledger::Ledger,
    names::NodeName,
    observed::Node,
    rollout::{Course, Place},
    status::{RolloutState, RolloutStatus},
    upgrade::Upgrade,
    upstream::Change,
    write::Write,
};

pub(super) struct UpgradeRun<'a> {
    upgrade: &'a Upgrade,
    engine: Engine<'a>,
    status: RolloutStatus,
    /// The nodes that are still under their claims for an earlier version, and keep their slots.
    left_over: BTreeSet<&'a NodeName>,
}

/// What has come of a node that entered.
enum Outcome {
    Healthy,
    Moving(Reason),
    /// Someone else has taken it out of service, which says nothing of the upgrade.
    Absent(Reason),
    Failed(Reason),
}

impl<'a> UpgradeRun<'a> {
    /// Looks at the nodes that have entered, since a failure among them keeps out all others.
    pub fn open(pass: &mut Pass<'a>, upgrade: &'a Upgrade) -> Self {
        let state = pass.state;
        let mut engine = Engine::new(pass, &upgrade.spec.name, &upgrade.history());
        engine.follow_upstream(pass, || Change::Upgrade(upgrade));
        let selected =
            state.nodes.values().filter(|node| upgrade.spec.selector.matches(&node.facts));
        let nodes = selected.count() as u32;
        engine.start(pass, || {
            let changing = state.nodes.values().filter(|node| upgrade.wants(node)).count() as u32;
            Course { nodes, changing, ..Course::default() }
        });
        let status = RolloutStatus {
            version: upgrade.rollout.number,
            nodes,
            slot_limit: upgrade.spec.rollout.max_unavailable.of(engine.base(nodes)),
            ..RolloutStatus::default()
        };
        let mut run = Self { upgrade, engine, status, left_over: BTreeSet::new() };
        for (name, place) in &upgrade.places {
            let claim = pass.holders.get(name).copied();
            run.status.slots += u32::from(claim.is_some() && !place.done);
            if place.version == upgrade.rollout.number {
                run.review(pass, name, *place, claim);
            } else {
                run.carry_over(pass, name, *place, claim);
            }
        }
        run
    }

    fn set_place(&self, pass: &mut Pass<'a>, node: &NodeName, place: Option<Place>) {
        let (plan, node) = (self.upgrade.spec.name.clone(), node.clone());
        pass.out.writes.push(Write::Follow { plan, node, place });
    }

    fn set_aside(&self, node: &NodeName) -> Option<Reason> {
        let order = self.upgrade.rollout.orders.set_aside.get(node)?;
        Some(Reason::SetAside { by: order.by.clone() })
    }

    /// Looks at a node that entered an earlier version.
    fn carry_over(
        &mut self,
        pass: &mut Pass<'a>,
        name: &'a NodeName,
        place: Place,
        claim: Option<&'a Claim>,
    ) {
        let counts = self.upgrade.counts(place);
        match claim {
            Some(claim) if !place.done => {
                self.left_over.insert(name);
                if counts {
                    self.review(pass, name, place, Some(claim));
                } else {
                    self.see_out(name, claim);
                }
            }
            _ if place.done && counts => {
                // The edit may have been made to be rid of it.
                if !self.upgrade.has_let_go(name, pass.state.nodes.get(name)) {
                    self.review(pass, name, place, claim);
                }
            }
            Some(_) => {}
            None => self.set_place(pass, name, None),
        }
    }

    /// Waits for a claim whose target is no longer the upgrade's. Its failure is not this version's.
    fn see_out(&mut self, name: &NodeName, claim: &Claim) {
        let set_aside = self.set_aside(name);
        self.status.slots -= u32::from(set_aside.is_some());
        self.engine.moving |= set_aside.is_none();
        self.wait(name, set_aside.or_else(|| Some(claimed(claim))));
    }

    fn review(
        &mut self,
        pass: &mut Pass<'a>,
        name: &'a NodeName,
        place: Place,
        claim: Option<&'a Claim>,
    ) {
        let node = pass.state.nodes.get(name);
        let outcome = match (claim, node) {
            (Some(claim), _) if !place.done => self.under_claim(pass, claim, place),
            (None, Some(node)) if !place.done && self.upgrade.is_met_by(node) => {
                self.move_place(pass, name, Some(Place { done: true, ..place }))
            }
            (None, Some(_)) if !place.done => {
                let cause = "its claim ended before it reached the target".into();
                Outcome::Failed(Reason::UpgradeFailed { node: name.clone(), cause })
            }
            (_, Some(_)) if self.engine.is_finished() => Outcome::Healthy,
            (Some(claim), _) => Outcome::Absent(claimed(claim)),
            (None, Some(node)) => self.health(pass, node),
            // An autoscaler has removed it, say. Another takes its place in the phase.
            (None, None) => self.move_place(pass, name, None),
        };
        let set_aside = self.set_aside(name);
        let slot = u32::from(claim.is_some() && !place.done);
        let reason = match outcome {
            Outcome::Healthy => None,
            Outcome::Absent(reason) => Some(reason),
            Outcome::Moving(_) | Outcome::Failed(_) if set_aside.is_some() => {
                self.status.slots -= slot;
                return self.wait(name, set_aside);
            }
            Outcome::Moving(reason) => {
                self.engine.moving = true;
                Some(reason)
            }
            Outcome::Failed(_) if self.engine.tolerance > 0 => {
                self.engine.tolerance -= 1;
                self.status.slots -= slot;
                return self.wait(name, Some(Reason::SetAside { by: "toleratedFailures".into() }));
            }
            Outcome::Failed(reason) => {
                self.engine.moving = true;
                self.engine.blame(&reason);
                Some(reason)
            }
        };
        self.wait(name, reason);
        let phase = place.phase.unwrap_or_default();
        if place.version == self.upgrade.rollout.number {
            self.engine.entered[phase] += 1;
            pass.soaking.extend(self.engine.entry.is_soaking(phase).then_some(name));
        } else if let Some(node) = node {
            let mut earlier = self.upgrade.earlier.iter().map(|(_, rollout)| rollout);
            if earlier.any(|it| it.number == place.version && !it.has_passed(phase)) {
                self.engine.inherit(node);
            }
        }
    }

    fn wait(&mut self, node: &NodeName, reason: Option<Reason>) {
        self.status.waits.extend(reason.map(|reason| (node.clone(), reason)));
    }

    fn move_place(
        &mut self,
        pass: &mut Pass<'a>,
        node: &NodeName,
        place: Option<Place>,
    ) -> Outcome {
        self.set_place(pass, node, place);
        Outcome::Moving(NEXT_PASS)
    }

    fn under_claim(&mut self, pass: &mut Pass<'a>, claim: &'a Claim, place: Place) -> Outcome {
        let subject = claim.replacement.as_ref().unwrap_or(&claim.node);
        let node = pass.state.nodes.get(subject);
        let is_met = node.is_some_and(|node| self.upgrade.is_met_by(node));
        let has_rebooted = !self.upgrade.spec.target.has_facts()
            && claim.standing_target().is_some_and(|t| t.reboot);
        // A claim that took over from another also answers for that one's work.
        let is_unused = claim.progress.causes == [Reason::Unused]
            && claim.grant().is_some_and(|grant| !grant.inherited);
        let failed =
            |cause| Outcome::Failed(Reason::UpgradeFailed { node: claim.node.clone(), cause });
        match claim.progress.stage {
            Stage::Closing(End::Done) if is_met || has_rebooted => {
                if *subject != claim.node {
                    self.set_place(pass, &claim.node, None);
                }
                self.move_place(pass, subject, Some(Place { done: true, ..place }))
            }
            // The holder gave up before it had the node. A drain that can't finish is a failure.
            Stage::Closing(End::Cancelled)
                if matches!(claim.progress.causes[..], [Reason::Withdrawn | Reason::Expired]) =>
            {
                self.move_place(pass, &claim.node, None)
            }
            Stage::Closing(End::Done) if is_unused => self.move_place(pass, &claim.node, None),
            Stage::Closing(End::Cancelled | End::Abandoned) => {
                failed(crate::reason::sentence(&claim.progress.causes))
            }
            Stage::Settling | Stage::Closing(_)
                if claim.standing_target().is_none() && !is_met && !is_unused =>
            {
                failed(claim.progress.causes.first().unwrap_or(&Reason::WorkFailed).to_string())
            }
            Stage::Settling => {
                let deadline = self.upgrade.spec.rollout.progress_deadline;
                match node.and_then(|node| failing_daemon(pass, node)) {
                    Some(failure) => Outcome::Failed(failure),
                    None if pass.is_overdue(claim.progress.since, deadline) => {
                        failed("it did not settle within the progress deadline".into())
                    }
                    None => Outcome::Moving(claimed(claim)),
                }
            }
            _ => Outcome::Moving(claimed(claim)),
        }
    }

    fn health(&self, pass: &mut Pass<'a>, node: &'a Node) -> Outcome {
        if let Some(absence) = self.upgrade.spec.rollout.absence(node) {
            return Outcome::Absent(absence.into());
        }
        let not_ready = (!node.ready).then(|| Reason::NodeFailed { node: node.name.clone() });
        if let Some(failure) = not_ready.or_else(|| failing_daemon(pass, node)) {
            return Outcome::Failed(failure);
        }
        let unavailable = pass.state.all_daemons(node).find_map(|daemon| {
            let cause = daemon
                .pods
                .iter()
                .all(|pod| !pod.is_ready())
                .then(|| daemon.serving(None).err())??;
            Some(Reason::DaemonUnavailable { daemon_set: daemon.set.name.clone(), cause })
        });
        unavailable.map_or(Outcome::Healthy, Outcome::Moving)
    }

    /// Whether `claim` would take a new node into this upgrade. The repair of one that has entered
    /// waits for no phase.
    pub fn governs(&self, claim: &Claim, node: &Node) -> bool {
        self.upgrade.wants(node)
            && self.upgrade.place(&node.name).is_none()
            && self.upgrade.is_served_by(claim, node)
    }

    pub fn admits(&self, node: &Node) -> Result<(), Reason> {
        let has_slot = self.left_over.contains(&node.name);
        let (entry, orders) = (self.engine.entry, &self.upgrade.rollout.orders);
        let is_approved =
            || entry.phases().iter().all(|it| orders.approvals_of(&it.name) >= it.approvals);
        self.engine.admits(node, has_slot && is_approved())?;
        self.engine.check_window()?;
        let limit = self.status.slot_limit;
        if has_slot || self.status.slots < limit { Ok(()) } else { Err(Reason::NoSlot { limit }) }
    }

    pub fn admit(&mut self, pass: &mut Pass<'a>, node: &Node) {
        self.status.slots += u32::from(!self.left_over.contains(&node.name));
        let (version, phase) = (self.upgrade.rollout.number, Some(self.engine.admit()));
        self.set_place(pass, &node.name, Some(Place { version, phase, done: false }));
    }

    /// The first thing that would keep a claim on `node` waiting.
    fn obstacle(&self, pass: &mut Pass<'a>, node: &Node, ledger: &Ledger) -> Option<Reason> {
        let (state, holder) = (pass.state, pass.holders.get(&node.name).copied());
        let obstacle = (self.admits(node).err())
            .or_else(|| state.node_obstacles(node, holder, ledger, pass.now).into_iter().next())
            .or_else(|| state.census.target_obstacle(self.upgrade, &node.name).cloned());
        pass.wake_for(node, obstacle.as_slice());
        obstacle
    }

    /// Finds the next node, now that the queue has been served, and moves the phases on.
    pub fn close(mut self, pass: &mut Pass<'a>, ledger: &Ledger) {
        let (state, upgrade) = (pass.state, self.upgrade);
        let queued: BTreeSet<_> = state.stored.claims.values().map(|claim| &claim.node).collect();
        let (mut free, mut waits, mut offered) = (Spread::new(), Vec::new(), false);
        for node in state.nodes.values() {
            if upgrade.place(&node.name).is_some() {
                free.count((), node);
            } else if upgrade.wants(node) {
                let absence = upgrade.spec.rollout.absence(node).map(Reason::from);
                let deferred = (self.set_aside(&node.name).or(absence))
                    .or((!node.ready).then_some(Reason::NodeNotReady));
                if deferred.is_none() {
                    offered = true;
                    self.engine.candidates |= self.engine.has_place_for(node);
                }
                let obstacle = deferred.or_else(|| self.obstacle(pass, node, ledger));
                if obstacle.is_none() && !queued.contains(&node.name) {
                    free.offer((), node, node);
                }
                let unclaimed = || Reason::Unclaimed { plan: upgrade.spec.name.clone() };
                waits.push((node.name.clone(), obstacle.unwrap_or_else(unclaimed)));
            }
        }
        self.status.next = free.next().map(|node| node.name.clone());
        self.status.waits.append(&mut waits.into_iter().collect());
        self.engine.conclude(pass, |_| None);

        let paused = upgrade.paused_by.is_some();
        self.status.state = match self.engine.state(paused) {
            RolloutState::Finished if (offered || self.engine.moving) && paused => {
                RolloutState::Paused
            }
            RolloutState::Finished if offered || self.engine.moving => RolloutState::Progressing,
            state => state,
        };
        self.status.done = self.status.nodes.saturating_sub(self.status.waits.len() as u32);
        (self.status.reasons, self.status.entered) = (self.engine.reasons, self.engine.entered);
        pass.out.status.rollouts.insert(upgrade.spec.name.clone(), self.status);
    }
}

fn failing_daemon(pass: &Pass<'_>, node: &Node) -> Option<Reason> {
    pass.state
        .all_daemons(node)
        .find_map(|daemon| daemon.failure(daemon.plan.slots.get(&node.name)))
}
