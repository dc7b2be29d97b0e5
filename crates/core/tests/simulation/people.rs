//! What people and their tools do, with the effect that the API gives it.

use std::sync::Arc;

use lockstep_core::{
    claim::{Claim, Release, Stage, Target},
    names::{ClaimId, DaemonSetRef, NodeName, PlanName, RevisionId},
    plan::{Meaning, Plan, PlanSpec, Resolution, Version},
    preview::running,
    revision::{Alias, RevisionRef},
    rollout::{Orders, Rollout, Signature},
    upgrade::{Upgrade, UpgradeSpec},
    write::Write,
};

use crate::{
    Sim, seconds,
    specs::{FIRST, template},
};

impl Sim {
    /// Gives a DaemonSet a new template of this kind.
    pub fn push(&mut self, set: &str, kind: &str) -> RevisionId {
        let revision = self.cluster.unique(&format!("{kind}-"));
        self.set_template(set, &revision);
        revision.into()
    }

    pub fn set_template(&mut self, set: &str, revision: &str) {
        tell!(self, "> the template of {set} becomes {revision}");
        self.cluster.edit_set(set, |set| {
            (set.template_key, set.generation) = (revision.into(), set.generation + 1);
        });
    }

    /// Stores a revision.
    pub fn learn(&mut self, set: &DaemonSetRef, revision: &str) {
        let catalog = self.db.catalogs.entry(set.clone()).or_default();
        if catalog.get(&revision.into()).is_none() {
            let alias = Alias { name: revision.into(), hash: Some(revision.into()) };
            let template = template(revision);
            catalog.learn(revision.into(), alias, template, self.now);
        }
    }

    /// Applies a plan. One that exists keeps its DaemonSets.
    pub fn apply_plan(&mut self, spec: PlanSpec) {
        tell!(self, "> apply {spec:?}");
        self.cluster.gates |= spec.startup_taint.is_some();
        let mut resolution = Resolution::new();
        for daemon in &spec.daemons {
            let set = &daemon.daemon_set;
            let latest = self.cluster.sets[set].template_key.clone();
            self.learn(set, FIRST);
            self.learn(set, &latest);
            let resolve = |revision: &RevisionRef| match revision {
                RevisionRef::Name(name) => RevisionId::from(name.as_str()),
                _ => RevisionId::from(&*latest),
            };
            let revisions = daemon.rules.iter().map(|rule| Some(resolve(&rule.revision)));
            resolution.insert(set.clone(), revisions.collect());
        }
        let (spec, name) = (Arc::new(spec.clone()), spec.name);
        if let Some(plan) = self.db.plans.get_mut(&name) {
            let meaning = plan.next_meaning(&spec, resolution);
            let number = plan.number() + 1;
            let rollout = Rollout { number, created_at: self.now, ..Rollout::default() };
            plan.supersede(Version { spec, meaning, rollout });
        } else {
            let sets: Vec<_> = resolution.keys().cloned().collect();
            let rollout = Rollout { number: 1, created_at: self.now, ..Rollout::default() };
            let meaning = Meaning { resolution, ..Meaning::default() };
            let mut plan = Plan::new(Version { spec, meaning, rollout });
            let state = &self.service.as_ref().unwrap().state;
            for set in sets {
                for (node, revision) in running(state, &set, &self.db.catalogs[&set]) {
                    plan.follows.edit(node, |follow| _ = follow.pins.insert(set.clone(), revision));
                }
                plan.members.insert(set, 1);
            }
            self.db.plans.insert(name, plan);
        }
        self.reload();
    }

    pub fn apply_upgrade(&mut self, spec: UpgradeSpec) {
        tell!(self, "> apply {spec:?}");
        let before = self.db.upgrades.remove(&spec.name);
        let number = before.as_ref().map_or(1, |upgrade| upgrade.rollout.number + 1);
        let rollout = Rollout { number, created_at: self.now, ..Rollout::default() };
        let (earlier, paused_by, places) = before.map_or_else(Default::default, |mut before| {
            before.earlier.push((before.spec, before.rollout));
            (before.earlier, before.paused_by, before.places)
        });
        let upgrade = Upgrade { spec, rollout, earlier, paused_by, places };
        self.db.upgrades.insert(upgrade.spec.name.clone(), upgrade);
        self.reload();
    }

    pub fn signature(&self, by: &str) -> Signature {
        Signature { by: by.into(), at: self.now, comment: String::new() }
    }

    /// Changes a rollout's orders and pause. `edit` is told whether a failure has stopped it.
    fn order(&mut self, name: &str, edit: impl FnOnce(&mut Orders, &mut Option<String>, bool)) {
        let (rollout, paused_by) =
            match (self.db.plans.get_mut(name), self.db.upgrades.get_mut(name)) {
                (Some(plan), _) => (&mut plan.newest.rollout, &mut plan.paused_by),
                (_, Some(upgrade)) => (&mut upgrade.rollout, &mut upgrade.paused_by),
                _ => return,
            };
        let has_failed = rollout.failure().is_some();
        edit(&mut rollout.orders, paused_by, has_failed);
        self.reload();
    }

    fn store(&mut self, writes: impl IntoIterator<Item = Write>) {
        writes.into_iter().for_each(|write| _ = self.db.commit(write, self.now));
        self.reload();
    }

    pub fn pause(&mut self, name: &str) {
        tell!(self, "> pause {name}");
        self.order(name, |_, paused_by, _| *paused_by = Some("sre-1".into()));
    }

    pub fn resume(&mut self, name: &str) {
        tell!(self, "> resume {name}");
        self.order(name, |orders, paused_by, has_failed| {
            (orders.resumes, *paused_by) = (orders.resumes + u32::from(has_failed), None);
        });
    }

    /// Has one more person approve a phase, and says whether that was accepted.
    pub fn approve(&mut self, name: &str, phase: &str, rollout: Option<u32>) -> bool {
        let Some(history) = self.db.history(name) else { return false };
        if history.approvable(phase, rollout).is_err() {
            return false;
        }
        let given = history.newest.rollout.orders.approvals_of(phase);
        tell!(self, "> approve {name} --phase {phase}");
        let signature = self.signature(&format!("approver-{given}"));
        self.order(name, |orders, _, _| {
            orders.approvals.entry(phase.into()).or_default().push(signature);
        });
        true
    }

    pub fn roll_back(&mut self, name: &str) {
        let Some(Ok(write)) = self.db.plans.get(name).map(|plan| plan.rollback("asked for")) else {
            return;
        };
        tell!(self, "> rollback {name}");
        self.store([write]);
        self.order(name, |_, paused_by, _| *paused_by = None);
    }

    pub fn retry(&mut self, name: &str) {
        tell!(self, "> retry {name}");
        let status = self.status().rollouts.get(name);
        if status.is_some_and(|status| status.reasons.iter().any(|reason| reason.is_failure())) {
            let now = self.now;
            self.order(name, |orders, _, _| {
                (orders.retried_at, orders.resumes) = (Some(now), orders.resumes + 1);
            });
            let writes = self.db.upgrades.get(name).map(|upgrade| upgrade.retry(&self.db.claims));
            self.store(writes.unwrap_or_default());
        } else if let Some(again) = self.db.plans.get(name).and_then(|plan| plan.retry("sre-1")) {
            self.store([again]);
        } else {
            let (kept, now) = (self.service.as_ref().unwrap().state.kept_aside(name), self.now);
            self.order(name, |orders, _, _| orders.recall(&kept, now));
        }
    }

    pub fn set_aside(&mut self, name: &str, node: &NodeName) {
        let has_slot = self.db.plans.get(name).is_some_and(|plan| plan.slots.contains_key(node));
        if has_slot || self.db.upgrades.get(name).is_some_and(|u| u.place(node).is_some()) {
            tell!(self, "> set-aside {name} {node}");
            let signature = self.signature("sre-1");
            self.order(name, |orders, _, has_failed| {
                orders.set_aside.insert(node.clone(), signature);
                orders.resumes += u32::from(has_failed);
            });
        }
    }

    /// Asks for a node, for an hour and with a drain unless `edit` says otherwise.
    pub fn claim(&mut self, node: &str, target: Target, edit: impl FnOnce(&mut Claim)) -> ClaimId {
        self.cluster.version += 1;
        let mut claim = Claim {
            id: ClaimId(uuid::Uuid::from_u128(self.cluster.version.into())),
            serial: self.cluster.version as i64,
            node: node.into(),
            holder: "tool-1".into(),
            target,
            ttl: seconds(3600),
            drain: true,
            queue: true,
            created_at: self.now,
            ..Claim::default()
        };
        edit(&mut claim);
        claim.expires_at = self.now + claim.ttl;
        tell!(self, "> {} claims {node} to [{}]: {}", claim.holder, claim.target, claim.id);
        let id = claim.id;
        self.put_claim(claim);
        id
    }

    /// Claims the node that an upgrade offers, if it offers one.
    pub fn claim_next(&mut self, name: &PlanName) {
        let next = self.status().rollouts.get(name).and_then(|status| status.next.clone());
        if let (Some(node), Some(upgrade)) = (next, self.db.upgrades.get(name)) {
            self.claim(&node, upgrade.spec.target.clone(), |c| c.upgrade = Some(name.clone()));
            self.pass();
        }
    }

    fn put_claim(&mut self, claim: Claim) {
        self.db.put_claim(claim.clone());
        self.report(lockstep_core::Event::Claim(claim.into()));
    }

    pub fn renew(&mut self, id: ClaimId) {
        if let Some(claim) =
            self.db.claims.get(&id).filter(|claim| claim.is_leased() && !claim.is_own()).cloned()
        {
            let (expires_at, intent) = (self.now + claim.ttl, claim.intent + 1);
            self.put_claim(Claim { expires_at, intent, ..claim });
        }
    }

    pub fn release(&mut self, id: ClaimId, release: Release, replacement: Option<NodeName>) {
        let claim = self.db.claims[&id].clone();
        let is_over = matches!(claim.progress.stage, Stage::Closing(_))
            || matches!(claim.release, Some(Release::Abandon { .. }));
        let is_late =
            claim.has_expired() || matches!(claim.release, Some(Release::Failed | Release::Unused));
        let is_refused = claim.is_own() && !matches!(release, Release::Abandon { .. });
        if is_over || is_refused || is_late && release == Release::Completed {
            return;
        }
        tell!(self, "> release {id} of {}: {release:?} {replacement:?}", claim.node);
        let (release, intent) = (Some(release), claim.intent + 1);
        let replacement = replacement.or(claim.replacement.clone());
        self.put_claim(Claim { release, replacement, intent, ..claim });
    }

    pub fn abandon(&mut self, id: ClaimId) {
        self.release(id, Release::Abandon { by: "sre-1".into(), reason: "lost".into() }, None);
    }

    /// Does the work of a held claim, and releases it at once: before the Node shows any of it.
    pub fn finish(&mut self, id: ClaimId) {
        let claim = &self.db.claims[&id];
        if claim.is_own() || claim.progress.stage != Stage::Held || claim.release.is_some() {
            return;
        }
        if let Some(machine) = self.cluster.machines.get_mut(&claim.node) {
            machine.boots += u32::from(claim.target.reboot);
            machine.kubelet =
                claim.target.kubelet_version.clone().unwrap_or(machine.kubelet.clone());
        }
        self.release(id, Release::Completed, None);
    }
}
