//! Once the faults stop, doing what the reasons say has to bring everything to rest.

use lockstep_core::{
    Reason,
    claim::Release,
    names::{DaemonSetRef, NodeName, PlanName},
    status::RolloutState,
};

use crate::{
    Sim,
    oracle::planned,
    seconds,
    specs::{SETS, STARTUP, all_latest},
};

const MOST_STEPS: u32 = 600;

impl Sim {
    /// Ends all that is wrong with a machine, and lifts a cordon that is not a claim's.
    pub fn mend(&mut self, name: &NodeName) {
        let is_claimed =
            self.db.claims.values().any(|claim| claim.node == *name && claim.grant().is_some());
        let machine = self.cluster.machine(name);
        (machine.up, machine.protected) = (true, false);
        let mut node = machine.node.clone();
        node.shutting_down = false;
        node.taints.retain(|taint| taint.key == STARTUP);
        node.conditions.retain(|condition| condition.ours);
        let is_left = node.annotations.contains_key("lockstep.dev/left-cordoned-by");
        if !is_claimed && (machine.cordoned_by_hand || is_left) {
            (node.cordoned, machine.cordoned_by_hand) = (false, false);
        }
        if node != machine.node {
            self.cluster.edit_node(name, |present| *present = node);
        }
    }

    pub fn converge(&mut self) {
        tell!(self, "== the faults stop");
        if self.service.is_none() {
            self.start();
        }
        self.service.as_mut().unwrap().dies_after_commit = false;
        for set in SETS {
            if !self.cluster.sets[set].template_key.starts_with("good") {
                self.push(set, "good");
            }
        }
        for plan in self.db.plans.values_mut() {
            plan.hotfixes.retain(|hotfix| hotfix.revision.starts_with("good"));
        }
        self.db.freeze = None;
        self.reload();
        let mut idle = 0;
        for _ in 0..MOST_STEPS {
            let changes = |sim: &Self| (sim.cluster.version, sim.cluster.webhook.1);
            let before = changes(self);
            let names: Vec<_> = self.cluster.machines.keys().cloned().collect();
            names.iter().for_each(|name| self.mend(name));
            self.step(seconds([1, 1, 6, 31, 61].get(idle).copied().unwrap_or(601)));
            idle = if changes(self) == before { idle + 1 } else { 0 };
            if idle > 0 && self.is_at_rest() {
                return;
            }
            self.heed(idle);
        }
        panic!("convergence\n{:#?}\n{:#?}", self.status(), self.db.claims);
    }

    fn is_at_rest(&self) -> bool {
        let is_over = |state| matches!(state, RolloutState::Finished | RolloutState::RolledBack);
        let is_clean = |name: &NodeName| {
            let node = &self.cluster.machines[name].node;
            !node.cordoned
                && node.annotations.is_empty()
                && node.conditions.is_empty()
                && node.taints.is_empty()
        };
        self.db.claims.is_empty()
            && self
                .cluster
                .pods
                .values()
                .all(|daemon| !daemon.pod.lent && daemon.pod.pulls.is_none())
            && self.status().rollouts.values().all(|status| is_over(status.state))
            && self.cluster.machines.keys().all(|name| is_clean(name) && self.is_healthy(name))
            && self.db.plans.values().all(|plan| {
                plan.slots.is_empty()
                    && plan.follows.keys().eq(self.cluster.machines.keys())
                    && plan.follows.values().all(|follow| follow.place.version == plan.number())
            })
    }

    /// Tools finish their work. People look only once nothing has moved for `idle` steps.
    fn heed(&mut self, idle: usize) {
        for id in self.db.claims.keys().copied().collect::<Vec<_>>() {
            self.renew(id);
            self.finish(id);
        }
        self.claim_next(&"k8s".into());
        if idle == 0 {
            return;
        }
        let status = self.status().clone();
        for (id, reasons) in status.claims {
            for reason in reasons {
                match reason {
                    Reason::NodeGone { .. } => self.abandon(id),
                    Reason::DaemonUnavailable { cause, .. }
                        if cause.contains("delete the pod")
                            && self.oracle.unseen_boots.contains(&self.db.claims[&id].node) =>
                    {
                        let mut pods = self.cluster.pods.keys().cloned();
                        let named = pods.find(|uid| cause.contains(&format!("pod {uid} ")));
                        named.iter().for_each(|uid| self.cluster.delete_pod(uid));
                    }
                    Reason::TargetNotReached { .. } => self.release(id, Release::Failed, None),
                    Reason::TargetUnplanned { plan, .. } | Reason::Unplanned { plan, .. } => {
                        self.plan_for_all(&plan);
                    }
                    _ => {}
                }
            }
        }
        for (name, rollout) in status.rollouts {
            if rollout.state == RolloutState::Failed && idle > 1 {
                self.retry(&name);
            }
            if idle > 1 {
                self.leave_bad_revisions(&name);
                if rollout
                    .waits
                    .iter()
                    .any(|(node, wait)| wait.is_failure() && self.is_left_out(&name, node))
                {
                    self.plan_for_all(&name);
                }
            }
            if idle > 3 && !self.service.as_ref().unwrap().state.kept_aside(&name).is_empty() {
                self.retry(&name);
            }
            let is_held_back =
                rollout.warnings.iter().any(|w| matches!(w, Reason::HeldBack { .. }));
            for reason in rollout.reasons.into_iter().chain(rollout.waits.into_values()) {
                match reason {
                    Reason::NeedsApproval { plan, phase, rollout, .. } => {
                        self.approve(&plan, &phase, Some(rollout));
                    }
                    Reason::ReplacementImpossible { daemon_set, .. }
                        if idle > 3
                            && (rollout.state == RolloutState::RollingBack || is_held_back) =>
                    {
                        self.push(&daemon_set, "good");
                    }
                    Reason::Paused { .. } => self.resume(&name),
                    // Whoever looks into such a node may find that no rule matches it.
                    Reason::SetAside { .. } if self.db.plans.contains_key(&name) && idle > 2 => {
                        self.plan_for_all(&name);
                    }
                    Reason::TargetUnplanned { plan, .. } | Reason::Unplanned { plan, .. } => {
                        self.plan_for_all(&plan);
                    }
                    _ => {}
                }
            }
        }
    }

    /// Whether a plan's newest rules have nothing for a node, and so no cure.
    fn is_left_out(&self, name: &PlanName, node: &NodeName) -> bool {
        let (Some(plan), Some(machine)) =
            (self.db.plans.get(name), self.cluster.machines.get(node))
        else {
            return false;
        };
        plan.newest.spec.daemons.iter().any(|daemon| daemon.winner(&machine.node.facts).is_none())
    }

    /// A version can finish with a bad revision, if its nodes were set aside or under a hotfix. A
    /// rollback to it is cured by a new template.
    fn leave_bad_revisions(&mut self, name: &PlanName) {
        let Some(plan) = self.db.plans.get(name) else { return };
        let is_bad = |set: &&DaemonSetRef| {
            let nodes = self.cluster.machines.values();
            nodes.filter_map(|m| planned(plan, set, &m.node)).any(|id| !id.starts_with("good"))
        };
        let sets: Vec<_> = plan.newest.meaning.held_back.keys().filter(is_bad).cloned().collect();
        sets.iter().for_each(|set| _ = self.push(set, "good"));
    }

    /// Adds a last rule that matches every node, where there is none.
    fn plan_for_all(&mut self, name: &PlanName) {
        let mut spec = (*self.db.plans[name].newest.spec).clone();
        for daemon in &mut spec.daemons {
            if !daemon.rules.iter().any(|rule| rule.selector.matches_all()) {
                daemon.rules =
                    [&*daemon.rules, &all_latest(&daemon.daemon_set).rules].concat().into();
            }
        }
        if spec != *self.db.plans[name].newest.spec {
            self.apply_plan(spec);
        } else if !self.db.plans[name].newest.meaning.held_back.is_empty() {
            // The rules in force are those of the version that it was rolled back to, until the
            // template changes.
            spec.daemons.iter().for_each(|daemon| _ = self.push(&daemon.daemon_set, "good"));
        }
    }
}
