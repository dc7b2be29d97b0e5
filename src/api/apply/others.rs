//! Hotfixes, node upgrades and budgets.

use std::collections::BTreeSet;

use lockstep_core::{
    State,
    hand_over::Strategy,
    observed::Node,
    plan::{Hotfix, Planned},
    policy::{CONSENT_PHASE, RolloutPolicy},
    preview::hotfixed,
    reason::some_of,
};
use lockstep_proto::v1;

use super::{Draft, hand_over::check_ports};
use crate::{
    api::Result,
    convert::{At, parse, show},
};

impl Draft<'_> {
    pub(super) async fn add_hotfix(&mut self, written: v1::Hotfix, at: &At) -> Result<()> {
        let (hotfix, reference) = parse::hotfix(&written, at)?;
        let (site, set) = (self.call.site.clone(), &hotfix.daemon_set);
        // A plan in the same file decides, whether it takes the DaemonSet or lets it go.
        let owner = site.look(|state, _| state.plan_of(set).map(|plan| plan.name().to_string()));
        let stays = owner.is_some_and(|owner| self.versions.iter().all(|v| v.spec.name != owner));
        if !stays && !self.versions.iter().any(|v| v.meaning.resolution.contains_key(set)) {
            let cause = format!("{set} is in no plan; `lockstep enroll {set}` puts it in one");
            return Err(at.field("daemonSet").error(cause).into());
        }
        let found = self.discover(set).await?.clone();
        let revision = super::plans::resolve(set, &reference, &found, &at.field("revision"))?;
        let hotfix = Hotfix { revision: revision.id.clone(), ..hotfix };

        let state = &site.read().state;
        if !state.nodes.values().any(|node| hotfix.selector.matches(&node.facts)) {
            self.response
                .warnings
                .push(format!("the hotfix {} matches no node at present", hotfix.name));
        }
        let rule = show::rule(Planned::Hotfix(&hotfix));
        let rules =
            state.plan_of(&hotfix.daemon_set).and_then(|p| p.newest.spec.rules(&hotfix.daemon_set));
        let stored = rules.map_or_default(|rules| rules.hand_over.strategy);
        let strategy = self.strategies.get(&hotfix.daemon_set).copied().unwrap_or(stored);
        // It comes before the documents of the same file, whose changes are noted already.
        self.response.changes.retain(|change| {
            let is_selected = |node: &Node| hotfix.selector.matches(&node.facts);
            change.daemon_set != *hotfix.daemon_set
                || !state.nodes.get(&*change.node).is_some_and(is_selected)
        });
        let mut checked = BTreeSet::new();
        for pod in hotfixed(state, &hotfix, &found.catalog) {
            if strategy == Strategy::Surge
                && let Some(old) = found.catalog.of(pod).filter(|old| checked.insert(&old.id))
            {
                check_ports(&hotfix.daemon_set, old, revision, &at.field("revision"))?;
            }
            self.note_change(pod, &rule, strategy, &found.catalog, revision);
        }
        self.note_release(state, &hotfix);
        self.hotfixes.push((written, hotfix.revision));
        Ok(())
    }

    /// Notes the pods that go back to their plan, as `hotfix` takes the place of a wider one.
    fn note_release(&mut self, state: &State, hotfix: &Hotfix) {
        let is_replaced = |old: &Hotfix| old.name == hotfix.name;
        for plan in state.stored.plans.values() {
            let Some(old) = plan.hotfixes.iter().find(|old| is_replaced(old)) else { continue };
            let (set, mut without) = (&old.daemon_set, plan.clone());
            without.hotfixes.retain(|old| !is_replaced(old));
            let is_released = |node: &&Node| {
                let is_kept = *set == hotfix.daemon_set && hotfix.selector.matches(&node.facts);
                plan.hotfix(set, &node.facts).is_some_and(is_replaced) && !is_kept
            };
            let daemons = state
                .nodes
                .values()
                .filter(is_released)
                .flat_map(|node| state.daemons(&without, node, plan.followed(&node.name)));
            for daemon in daemons.filter(|daemon| daemon.set.name == *set) {
                let Some(to) = daemon.planned_revision() else { continue };
                let (rule, strategy) = (show::rule(daemon.planned), daemon.hand_over.strategy);
                daemon
                    .stale()
                    .for_each(|pod| self.note_change(pod, &rule, strategy, daemon.catalog, to));
            }
        }
    }

    /// Works out a node upgrade's next version, and returns the number of the newest.
    pub(super) async fn add_upgrade(
        &mut self,
        written: v1::NodeUpgrade,
        is_news: bool,
        at: &At,
    ) -> Result<u32> {
        let spec = parse::upgrade(&written, at)?;
        if is_news {
            self.add_wait(&spec.name, &spec.rollout, at).await?;
        }
        let site = self.call.site.clone();
        let state = &site.read().state;
        let before = state.stored.upgrades.get(&spec.name);
        if !is_news {
            return Ok(before.map_or(0, |upgrade| upgrade.rollout.number));
        }
        if state.stored.plans.contains_key(&spec.name) {
            return Err(name_taken(at, "plan").into());
        }
        let selected: Vec<_> =
            state.nodes.values().filter(|node| spec.selector.matches(&node.facts)).collect();
        if selected.is_empty() {
            self.response
                .warnings
                .push(format!("the node upgrade {} selects no node at present", spec.name));
        }
        // A plan in the same file may well be the one that plans for the target.
        let is_unplanned = |r: &_| matches!(r, lockstep_core::Reason::TargetUnplanned { .. });
        let stuck = selected
            .iter()
            .filter(|node| state.target_obstacles(node, &spec.target).iter().any(is_unplanned));
        let stuck: Vec<_> = stuck.map(|node| &node.name).collect();
        if !stuck.is_empty() && self.versions.is_empty() {
            let cause = format!(
                "no rule of some plan would match these nodes at the target: {}. Add one first",
                some_of(stuck)
            );
            return Err(at.field("target").error(cause).into());
        }
        if let Some(before) = before {
            self.warn_of_weakening(&spec.name, before.history().policy_in_force(), &spec.rollout);
            if !spec.target.has_facts() && before.rollout.finished_at.is_some() {
                let warning =
                    format!("{} had finished, so this starts a new round of reboots", spec.name);
                self.response.warnings.push(warning);
            }
        }
        let number = state.stored.next_number(&spec.name);
        self.upgrades.push((written, number));
        Ok(number)
    }

    pub(super) fn warn_of_weakening(
        &mut self,
        name: &str,
        in_force: &RolloutPolicy,
        next: &RolloutPolicy,
    ) {
        let needed = in_force.consent_for(next);
        if needed > 0 {
            self.response.warnings.push(format!(
                "this weakens the approvals of {name}, so nothing moves until {needed} approve it: \
                 `lockstep approve {name} --phase {CONSENT_PHASE}`"
            ));
        }
    }

    pub(super) fn add_budget(&mut self, budget: v1::Budget, at: &At) -> Result<()> {
        let parsed = parse::budget(&budget, at)?;
        let (name, state) = (&budget.name, &self.call.site.read().state);
        let nodes: Vec<_> =
            state.nodes.values().filter(|node| parsed.selector.matches(&node.facts)).collect();
        if nodes.is_empty() {
            self.response.warnings.push(format!("the budget {name} selects no node"));
        }
        if let Some(key) = parsed.topology.as_ref().map(|topology| &topology.key) {
            let without = nodes.iter().filter(|node| !node.facts.labels.contains_key(key));
            let without: Vec<_> = without.map(|node| &node.name).collect();
            if !without.is_empty() {
                let nodes = some_of(without);
                self.response.warnings.push(format!(
                    "the budget {name} counts the nodes with no {key} as one domain: {nodes}"
                ));
            }
        }
        self.budgets.push(budget);
        Ok(())
    }
}

pub(super) fn name_taken(at: &At, by: &str) -> crate::convert::FieldError {
    at.field("name")
        .error(format!("a {by} has this name, and plans and node upgrades share one set of names"))
}
