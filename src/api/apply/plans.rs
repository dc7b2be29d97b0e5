//! A new version of a plan: what its rules stand for, and what it would do.

use std::collections::BTreeMap;

use lockstep_core::{
    Reason, State,
    hand_over::Strategy,
    names::{DaemonSetRef, RevisionId},
    observed::Pod,
    plan::{Charge, DaemonRules, Meaning, Plan, PlanSpec, Resolution, Rule},
    preview::{preview, running},
    reason::some_of,
    revision::{Catalog, Revision, RevisionRef},
};
use lockstep_proto::v1;

use super::Draft;
use crate::{api::Result, cluster::Discovery, convert::At, store::NewVersion};

impl Draft<'_> {
    /// Checks that each DaemonSet is in at most one plan once all of `specs` are applied.
    pub(super) fn check_membership(&self, specs: &[(At, &PlanSpec)]) -> Result<()> {
        let mirror = self.call.site.read();
        let stays = |plan: &&Plan| specs.iter().all(|(_, spec)| spec.name != *plan.name());
        let staying = mirror.state.stored.plans.values().filter(stays);
        let mut owners: BTreeMap<_, _> =
            staying.flat_map(|plan| plan.members.keys().map(|set| (set, plan.name()))).collect();
        for (at, spec) in specs {
            for (index, set) in spec.daemons.iter().map(|daemon| &daemon.daemon_set).enumerate() {
                // A plan that is new to it knows nothing of a hotfix that is failing, nor of the
                // approvals that guard it now.
                let leaves = mirror
                    .state
                    .plan_of(set)
                    .filter(|plan| *plan.name() != spec.name && !stays(plan));
                let is_fixed = |plan: &&Plan| plan.hotfixes.iter().any(|it| it.daemon_set == *set);
                let mut slots = leaves.filter(is_fixed).into_iter().flat_map(|plan| &plan.slots);
                if let Some((node, _)) =
                    slots.find(|(_, it)| it.hotfix && it.charge != Charge::Aside)
                {
                    let cause = format!(
                        "{set} can't move while a hotfix is being tried on {node}; wait, or delete the hotfix"
                    );
                    return Err(at.item("daemonSets", index).error(cause).into());
                }
                let needs_consent =
                    |plan: &&Plan| plan.history().policy_in_force().consent_for(&spec.rollout) > 0;
                if let Some(plan) = leaves.filter(needs_consent) {
                    let cause = format!(
                        "{set} would lose approvals that the plan {} asks for; give this plan the same",
                        plan.name()
                    );
                    return Err(at.item("daemonSets", index).error(cause).into());
                }
                if let Some(other) = owners.insert(set, &spec.name) {
                    let cause = format!(
                        "{set} is already in the plan {other}, and can be in only one; \
                         change that plan, or delete it first"
                    );
                    return Err(at.item("daemonSets", index).error(cause).into());
                }
            }
        }
        Ok(())
    }

    /// Names the DaemonSets that are in no plan any more once all of `specs` are applied.
    pub(super) fn warn_of_leaving(&mut self, specs: &[(At, &PlanSpec)]) {
        let plans = &self.call.site.read().state.stored.plans;
        for plan in specs.iter().filter_map(|(_, spec)| plans.get(&spec.name)) {
            let leaves = |set: &&DaemonSetRef| specs.iter().all(|(_, it)| it.rules(set).is_none());
            self.response.warnings.extend(plan.members.keys().filter(leaves).map(|set| {
                format!("{set} leaves the plan {}: its hotfixes go, and its new pods get its present template", plan.name())
            }));
        }
    }

    /// Works out a plan's next version, and returns the number of the newest.
    pub(super) async fn add_plan(
        &mut self,
        plan: v1::Plan,
        spec: &PlanSpec,
        is_news: bool,
        at: &At,
    ) -> Result<u32> {
        let site = self.call.site.clone();
        if !is_news {
            let newest = site.look(|state, _| state.stored.plans.get(&spec.name).map(Plan::number));
            return Ok(newest.unwrap_or_default());
        }
        if site.look(|state, _| state.stored.upgrades.contains_key(&spec.name)) {
            return Err(super::others::name_taken(at, "node upgrade").into());
        }
        self.add_wait(&spec.name, &spec.rollout, at).await?;
        let mut resolution = Resolution::new();
        for (index, (daemon, written)) in spec.daemons.iter().zip(&plan.daemon_sets).enumerate() {
            let at = at.item("daemonSets", index);
            let found = self.discover(&daemon.daemon_set).await?.clone();
            check_controller(&found, written, &at)?;
            let revisions = resolve_rules(daemon, &found, &at)?;
            self.check_surge(&site.read().state, daemon, &found.catalog, &revisions, &at)?;
            self.preview(&site.read().state, daemon, &found, &revisions, &at)?;
            self.strategies.insert(daemon.daemon_set.clone(), daemon.hand_over.strategy);
            resolution.insert(daemon.daemon_set.clone(), revisions);
        }

        let state = &site.read().state;
        let before = state.stored.plans.get(&spec.name);
        let is_new =
            |set: &&DaemonSetRef| before.is_none_or(|plan| !plan.members.contains_key(*set));
        let joining: Vec<_> = resolution.keys().filter(is_new).cloned().collect();
        let nodes = state.nodes.keys().filter(|_| !joining.is_empty());
        let mut pins: BTreeMap<_, _> = nodes.map(|node| (node.clone(), BTreeMap::new())).collect();
        for (set, (_, found)) in self.sets.iter().filter(|(set, _)| joining.contains(set)) {
            for (node, revision) in running(state, set, &found.catalog) {
                pins.entry(node).or_default().insert(set.clone(), revision);
            }
        }
        if let Some(by) = before.and_then(|plan| plan.paused_by.clone()) {
            self.response.warnings.push(format!("{}: {}", spec.name, Reason::Paused { by }));
        }
        let meaning = match before {
            Some(before) => {
                self.warn_of_weakening(
                    &spec.name,
                    before.history().policy_in_force(),
                    &spec.rollout,
                );
                before.next_meaning(spec, resolution)
            }
            None => Meaning { resolution, ..Meaning::default() },
        };
        for set in meaning.held_back.keys() {
            self.response.changes.retain(|change| change.daemon_set != **set);
            self.response.warnings.push(Reason::HeldBack { daemon_set: set.clone() }.to_string());
        }
        let default_version = before.map_or(0, Plan::version_for_new_nodes);
        let number = state.stored.next_number(&spec.name);
        self.versions.push(NewVersion {
            spec: plan,
            number,
            meaning,
            pins,
            joining,
            default_version,
        });
        Ok(number)
    }

    fn preview(
        &mut self,
        state: &State,
        daemon: &DaemonRules,
        found: &Discovery,
        revisions: &[Option<RevisionId>],
        at: &At,
    ) -> Result<()> {
        let set = &daemon.daemon_set;
        let preview = preview(state, found.set.as_ref(), &found.catalog, daemon, revisions);
        let warnings = &mut self.response.warnings;
        if found.set.is_none() {
            warnings.push(format!("{set} does not exist; the plan takes effect when it does"));
        }
        if !preview.unplanned.is_empty() {
            let nodes = some_of(&preview.unplanned);
            let cause = format!(
                "no rule for {set} matches these nodes: {nodes}. Add one for them, or a last rule \
                 with no nodeSelector"
            );
            // Until the DaemonSet exists, nobody knows whether it wants those nodes.
            if found.set.is_some() {
                return Err(at.field("rules").error(cause).into());
            }
            warnings.push(cause);
        }
        for (rule, _) in daemon.rules.iter().zip(&preview.won).filter(|(_, won)| **won == 0) {
            warnings.push(format!("the rule {} of {set} matches no node at present", rule.name));
        }
        for change in preview.changes {
            let Some(to) = revisions[change.rule].as_ref().and_then(|id| found.catalog.get(id))
            else {
                continue;
            };
            let (rule, strategy) = (&daemon.rules[change.rule].name, daemon.hand_over.strategy);
            self.note_change(change.pod, rule, strategy, &found.catalog, to);
        }
        Ok(())
    }

    pub(super) fn note_change(
        &mut self,
        pod: &Pod,
        rule: &str,
        strategy: Strategy,
        catalog: &Catalog,
        to: &Revision,
    ) {
        let (method, method_reason) = super::hand_over::method(strategy, pod, catalog, to);
        self.response.changes.push(v1::PodChange {
            method,
            method_reason,
            node: pod.node.to_string(),
            daemon_set: pod.daemon_set.to_string(),
            rule: rule.into(),
            from_revision: catalog.name_of(pod),
            to_revision: to.name().into(),
            to_images: to.template.images.clone(),
        });
    }
}

fn check_controller(found: &Discovery, written: &v1::PlanDaemonSet, at: &At) -> Result<()> {
    match &found.controller {
        Some(owner) if !owner.eq_ignore_ascii_case(written.controlled_by.trim()) => {
            let cause = format!(
                "{}/{} is controlled by {owner}, whose operator may replace its pods or fight over \
                 its update strategy. If it leaves both alone, say `controlledBy: {owner}` in the plan",
                written.namespace, written.name
            );
            Err(at.field("controlledBy").error(cause).into())
        }
        _ => Ok(()),
    }
}

/// The revision that each rule stands for now.
fn resolve_rules(
    daemon: &DaemonRules,
    found: &Discovery,
    at: &At,
) -> Result<Vec<Option<RevisionId>>> {
    let of = |(index, rule): (usize, &Rule)| {
        if rule.revision == RevisionRef::Latest && found.latest.is_none() {
            return Ok(None);
        }
        let at = at.item("rules", index).field("revision");
        Ok(Some(resolve(&daemon.daemon_set, &rule.revision, found, &at)?.id.clone()))
    };
    daemon.rules.iter().enumerate().map(of).collect()
}

/// The revision that `reference` names, provided that the DaemonSet could run it.
pub(super) fn resolve<'a>(
    set: &DaemonSetRef,
    reference: &RevisionRef,
    found: &'a Discovery,
    at: &At,
) -> Result<&'a Revision> {
    let revision = at.check(found.catalog.resolve(set, reference, found.latest.as_ref()))?;
    if found.set.as_ref().is_some_and(|set| !set.selects(&revision.template.labels)) {
        let reason =
            Reason::LabelsDontFit { daemon_set: set.clone(), revision: revision.name().into() };
        return Err(at
            .error(format!("{reason}; declare a `kind: Revision` with labels that do"))
            .into());
    }
    Ok(revision)
}
