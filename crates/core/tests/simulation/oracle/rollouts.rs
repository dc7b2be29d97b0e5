//! Which pods may be replaced, and which nodes may advance.

use lockstep_core::{
    amount::Amount,
    claim::Stage,
    names::{NodeName, PlanName},
    plan::{Charge, Slot},
    policy::Phase,
    rollout::{Place, Step},
    write::Write,
};

use super::{by_version, count, is_open, planned};
use crate::Sim;

impl Sim {
    pub(super) fn check_slot(
        &mut self,
        name: &PlanName,
        node: &NodeName,
        slot: &Slot,
        batch: &[Write],
    ) {
        let (plan, key) = (&self.db.plans[name], (name.clone(), node.clone()));
        let had = plan.slots.get(node).map(|slot| slot.charge);
        if slot.charge == Charge::Budget && had != Some(Charge::Budget) {
            let back = plan.newest.meaning.rollback_to.and_then(|number| plan.earlier.get(&number));
            let limit = back.unwrap_or(&plan.newest).spec.rollout.max_unavailable;
            self.oracle.limits.insert(key.clone(), count(limit, self.cluster.joined.len()));
        }
        let followed = plan.followed(node);
        self.oracle.followed.entry(key.clone()).or_default().insert(followed);
        let is_aside = slot.charge == Charge::Aside;
        if is_aside {
            self.oracle.taken_down.retain(|(of, on, _)| (of, on) != (name, node));
            self.oracle.entries.remove(&key);
        }
        let is_claimed = self.holder(node).is_some();
        let is_covered = is_claimed || self.waiting_for(node).is_some();
        let advances = |write: &Write| matches!(write, Write::Follow { plan, node: on, .. } if plan == name && on == node);
        for (uid, &patches) in &slot.doomed {
            let pod = (uid.clone(), patches);
            let is_new = !self.oracle.doomed.contains_key(&pod);
            let needs_drain = self
                .cluster
                .pods
                .get(uid)
                .is_some_and(|d| self.needs(&d.pod.daemon_set).drain_node);
            if is_new && needs_drain && !is_claimed {
                self.oracle.hand_overs.rolling.insert(pod.clone());
            }
            *self.oracle.doomed.entry(pod.clone()).or_insert(true) &= !is_covered && !is_aside;
            if let Some(daemon) =
                self.cluster.pods.get(uid).filter(|d| is_new && d.pod.patches == patches)
            {
                let (set, known) = (&daemon.pod.daemon_set, &self.known_nodes()[node]);
                let suits = by_version(plan, set, known, followed).as_ref() == Some(&daemon.runs);
                let mut plan = plan.clone();
                if batch.iter().any(advances) {
                    let newest = plan.number();
                    plan.follows.edit(node.clone(), |follow| follow.place.version = newest);
                }
                let wanted = planned(&plan, set, known);
                if suits && wanted.as_ref() != Some(&daemon.runs) {
                    self.oracle.hand_overs.given_by.insert(pod, followed);
                }
                let is_retried = plan.newest.rollout.orders.retried_at.is_some();
                assert!(
                    wanted.is_some_and(|wanted| wanted != daemon.runs) || is_retried,
                    "harmless: a pod that is as planned is to be replaced\n{uid}"
                );
            }
        }
    }

    pub(super) fn check_entry(
        &mut self,
        name: &PlanName,
        node: &NodeName,
        place: Place,
        batch: &[Write],
    ) {
        let (plan, history) = (self.db.plans.get(name), self.db.history(name).unwrap());
        let (rollout, policy) = (history.newest.rollout, history.newest.policy);
        if plan.is_some_and(|plan| !plan.follows.contains_key(node)) {
            let given = plan.unwrap().version(place.version).unwrap();
            let is_good =
                given.rollout.finished_at.is_some() || given.meaning.rollback_to.is_some();
            assert!(place.version == 1 || is_good, "approved: a new node");
            return;
        }
        assert!(place.version == rollout.number, "approved: an advance to an old version");
        assert!(history.paused_by.is_none(), "approved: an advance while paused");
        assert!(self.db.freeze.is_none(), "approved: an advance while frozen");
        let failure = rollout.course.as_ref().and_then(|course| course.failure.as_ref());
        let is_halted = failure.is_some_and(|failure| failure.resumes == rollout.orders.resumes);
        assert!(!is_halted, "approved: an advance after a failure");
        let is_busy =
            self.holder(node).is_some_and(|c| c.progress.stage != Stage::Settling && !c.is_own());
        assert!(!is_busy || plan.is_none(), "one holder: a claimed node was advanced");
        if history.newest.is_rollback {
            return;
        }
        let given = |phase: &str| rollout.orders.approvals.get(phase).map_or(0, Vec::len) as u32;
        let at = place.phase.unwrap_or(policy.phases.len() - 1);
        for phase in &policy.phases[..=at] {
            assert!(given(&phase.name) >= phase.approvals, "approved: too few approvals");
            self.reached.extend((phase.approvals > 0).then_some("an approved phase"));
        }
        let most = |phases: &[Phase]| phases.iter().map(|p| p.approvals).max();
        if let Some(before) = history.earlier.last().filter(|before| !before.is_rollback)
            && before.rollout.course.as_ref().is_some_and(|course| course.step != Step::Closed)
            && most(&before.policy.phases) > most(&policy.phases)
        {
            assert!(given("weaker-approvals") > 0, "approved: weakened with no consent");
        }
        let is_there = |on: &NodeName| {
            plan.is_some()
                || self.db.upgrades[name].places.contains_key(on)
                    && !rollout.orders.set_aside.contains_key(on)
        };
        let entries = self.oracle.entries.iter();
        let entries: Vec<_> = entries
            .filter(|((of, on), entry)| of == name && entry.0 == place.version && is_there(on))
            .filter(|((_, on), _)| self.known_nodes().contains_key(on))
            .map(|(_, entry)| entry)
            .collect();
        for (_, phase, since) in entries.iter().filter(|(_, phase, _)| *phase < at) {
            let is_over = *since + policy.phases[*phase].soak <= self.now;
            assert!(is_over || plan.is_none(), "approved: a soak was cut short");
        }
        let Some(at) = place.phase else { return };
        // One that is down already may go first.
        if !plan.is_some_and(|plan| plan.slots.contains_key(node)) {
            let phase = &policy.phases[at];
            let is_selected = phase.selector.matches(&self.known_nodes()[node].facts);
            let is_forgotten = |w: &&Write| matches!(w, Write::Follow { place: None, .. });
            let present = entries.len().saturating_sub(batch.iter().filter(is_forgotten).count());
            let has_room = phase.up_to.is_none_or(|limit| present < count(limit, 0));
            let may_tolerate = plan.is_none() && policy.tolerated_failures != Amount::Count(0);
            let earlier = self.db.upgrades.get(name).and_then(|upgrade| upgrade.places.get(node));
            let is_left_over = earlier.is_some_and(|it| !it.done) && self.holder(node).is_some();
            let has_place = is_selected && (has_room || may_tolerate) || is_left_over;
            assert!(has_place, "approved: no place in the phase");
            assert!(is_open(&policy.windows, self.now), "approved: outside the window");
        }
        if let Some(upgrade) = self.db.upgrades.get(name) {
            let is_busy = |(on, place): &(&NodeName, &Place)| {
                !place.done && self.holder(on).is_some() && is_there(on) && *on != node
            };
            let limit = count(policy.max_unavailable, self.cluster.joined.len());
            let busy = upgrade.places.iter().filter(is_busy).count();
            let busy = busy.saturating_sub(count(policy.tolerated_failures, 0));
            assert!(busy < limit, "within budget: an upgrade's maxUnavailable");
        }
        self.oracle.entries.insert((name.clone(), node.clone()), (place.version, at, self.now));
    }
}
