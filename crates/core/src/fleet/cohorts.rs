//! Nodes that no report can tell apart, so that one is looked at in place of all.
//!
//! Nothing is decided from this.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    hash::{BuildHasher, Hash, Hasher, RandomState},
    mem::discriminant,
};

use super::{ALL, Names};
use crate::{State, daemon::belongs, names::NodeName, observed::Node, plan::Plan, stored::Stored};

/// A digest of all that a node's own state, its planned revisions and its running ones follow from.
pub(super) type Cohort = u64;

/// The cohort of each node.
#[derive(Clone, Debug, Default)]
pub(crate) struct Cohorts {
    by_node: BTreeMap<NodeName, Cohort>,
    /// The labels that rules test, with the values that they name. `None` if they compare numbers.
    tested: BTreeMap<String, Option<BTreeSet<String>>>,
    hasher: RandomState,
}

impl Cohorts {
    /// With no node yet, for these plans.
    pub fn new(stored: &Stored) -> Self {
        let versions = stored.plans.values().flat_map(Plan::versions);
        let rules = versions.flat_map(|it| &it.spec.daemons).flat_map(|it| it.rules.iter());
        let mut cohorts = Self::default();
        for (key, values) in rules.flat_map(|it| &it.selector.labels).map(|it| it.named_values()) {
            match (cohorts.tested.entry(key.into()).or_insert(Some(BTreeSet::new())), values) {
                (Some(known), Some(values)) => known.extend(values.iter().cloned()),
                (known, _) => *known = None,
            }
        }
        cohorts
    }

    pub fn recount(&mut self, state: &State, name: &NodeName) {
        match state.nodes.get(name) {
            Some(node) => self.by_node.insert(name.clone(), self.of(state, node)),
            None => self.by_node.remove(name),
        };
    }

    /// Gives each node a cohort of its own.
    pub fn disband(&mut self) {
        self.by_node.values_mut().zip(0..).for_each(|(cohort, own)| *cohort = own);
    }

    fn of(&self, state: &State, node: &Node) -> Cohort {
        let (digest, facts) = (&mut self.hasher.build_hasher(), &node.facts);
        (node.ready, node.cordoned, node.absence().is_some(), &facts.os_image).hash(digest);
        let versions =
            [&facts.kubelet_version, &facts.kernel_version, &facts.container_runtime_version];
        versions.map(|version| version.as_str()).hash(digest);
        for (key, value) in &facts.labels {
            // A rule for one host name sets only that host apart.
            if let Some(named) = self.tested.get(key) {
                let matters = named.as_ref().is_none_or(|named| named.contains(value));
                (key, matters.then_some(value)).hash(digest);
            }
        }
        for plan in state.stored.plans.values() {
            let charge = plan.slots.get(&node.name).map(|slot| slot.charge);
            let is_away = plan.newest.spec.rollout.absence(node).is_some();
            (plan.follows.get(&node.name), charge, is_away).hash(digest);
            for name in plan.members.keys() {
                let (set, pods) = (state.daemon_sets.get(name), state.pods(name, &node.name));
                let is_wanted = set.is_some_and(|set| belongs(set.placement.fit(node), pods));
                let hotfix = plan.hotfix(name, facts).map(|hotfix| &hotfix.name);
                (is_wanted, hotfix, pods.len()).hash(digest);
                for pod in pods {
                    (&pod.hash, &pod.revision, discriminant(&pod.health)).hash(digest);
                }
            }
        }
        digest.finish()
    }
}

impl State {
    /// The nodes with these names, in order.
    pub(super) fn nodes_with_cohorts<'a>(
        &'a self,
        names: Names<'_>,
    ) -> impl Iterator<Item = (&'a Node, Cohort)> + use<'a> {
        let cohorts = self.census.cohorts.by_node.range::<str, _>(names);
        self.nodes.range::<str, _>(names).zip(cohorts).map(|((_, node), (_, of))| (node, *of))
    }

    /// One node of each cohort, with how many it stands for. They are alike in their versions, in
    /// what each version of each plan gives them, and in what their daemons run and how those are.
    pub fn cohorts(&self) -> Vec<(&Node, u32)> {
        let (mut positions, mut found) = (HashMap::new(), Vec::new());
        for (node, cohort) in self.nodes_with_cohorts(ALL) {
            let at = *positions.entry(cohort).or_insert_with(|| {
                found.push((node, 0));
                found.len() - 1
            });
            found[at].1 += 1;
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use jiff::Timestamp;

    use super::*;
    use crate::{
        Event,
        plan::{DaemonRules, PlanSpec, Rule, Version},
        revision::RevisionRef,
        selector::{Facts, NodeSelector, Requirement},
        state::Watched,
    };

    /// The sizes of the cohorts of five nodes, labelled `n=0` to `n=4`, under one rule.
    fn sizes(key: &str, operator: &str, values: &[&str]) -> Vec<u32> {
        let values: Vec<_> = values.iter().map(ToString::to_string).collect();
        let labels = vec![Requirement::new(key, operator, &values).unwrap()];
        let selector = NodeSelector { labels, ..NodeSelector::default() };
        let rules = vec![Rule { name: "one".into(), selector, revision: RevisionRef::Latest }];
        let daemons = vec![DaemonRules { rules: rules.into(), ..DaemonRules::default() }];
        let (name, rollout) = ("plan".into(), Default::default());
        let spec = Arc::new(PlanSpec { name, daemons, rollout, startup_taint: None });
        let version = Version { spec, meaning: Default::default(), rollout: Default::default() };
        let stored =
            Stored { plans: [("plan".into(), Plan::new(version))].into(), ..Stored::default() };
        let node = |n: u32| Node {
            name: format!("node-{n}").into(),
            facts: Facts { labels: [("n".into(), n.to_string())].into(), ..Facts::default() },
            ..Node::default()
        };
        let mut state = State::default();
        state.apply(Event::Loaded(stored.into()), Timestamp::MIN);
        state.apply(Event::Nodes(Watched::Listed((0..5).map(node).collect())), Timestamp::MIN);
        state.cohorts().into_iter().map(|(_, size)| size).collect()
    }

    #[test]
    fn a_label_sets_apart_only_the_nodes_that_a_rule_could() {
        assert_eq!(sizes("other", "In", &["1"]), [5]);
        assert_eq!(sizes("n", "Exists", &[]), [5]);
        assert_eq!(sizes("n", "In", &["1"]), [4, 1]);
        assert_eq!(sizes("n", "NotIn", &["0", "4"]), [1, 3, 1]);
        assert_eq!(sizes("n", "Gt", &["2"]), [1; 5]);
    }
}
