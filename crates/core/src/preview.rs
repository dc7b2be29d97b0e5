//! What a new version of a plan would do, before it is stored.

use std::collections::BTreeMap;

use crate::{
    State,
    daemon::belongs,
    names::{DaemonSetRef, NodeName, RevisionId},
    observed::{DaemonSet, Node, Pod},
    plan::{DaemonRules, Hotfix, Plan},
    revision::Catalog,
};

/// A pod that would be replaced.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Change<'a> {
    /// The pod.
    pub pod: &'a Pod,
    /// The position of the rule that wins its node.
    pub rule: usize,
}

/// What the rules of one DaemonSet make of the present nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Preview<'a> {
    /// How many nodes each rule wins.
    pub won: Vec<u32>,
    /// The nodes that no rule matches.
    pub unplanned: Vec<&'a NodeName>,
    /// The pods that differ from what their rule gives.
    pub changes: Vec<Change<'a>>,
}

/// Applies `rules`, which stand for `revisions`, to the nodes on which `set` belongs. Before the
/// DaemonSet exists, that could be any node.
pub fn preview<'a>(
    state: &'a State,
    set: Option<&DaemonSet>,
    catalog: &Catalog,
    rules: &DaemonRules,
    revisions: &[Option<RevisionId>],
) -> Preview<'a> {
    let mut preview = Preview { won: vec![0; rules.rules.len()], ..Preview::default() };
    let pods = |node: &Node| state.pods(&rules.daemon_set, &node.name);
    for node in state.nodes.values().filter(|node| could_want(state, set, node)) {
        let Some(rule) = rules.winner(&node.facts) else {
            preview.unplanned.push(&node.name);
            continue;
        };
        preview.won[rule] += 1;
        let plan = state.plan_of(&rules.daemon_set);
        if plan.is_some_and(|plan| plan.hotfix(&rules.daemon_set, &node.facts).is_some()) {
            continue;
        }
        if let Some(revision) = revisions.get(rule).and_then(|id| catalog.get(id.as_ref()?)) {
            let stale = pods(node).iter().filter(|pod| pod.is_live() && !revision.runs_in(pod));
            preview.changes.extend(stale.map(|pod| Change { pod, rule }));
        }
    }
    preview
}

fn could_want(state: &State, set: Option<&DaemonSet>, node: &Node) -> bool {
    set.is_none_or(|set| belongs(set.placement.fit(node), state.pods(&set.name, &node.name)))
}

/// [`Preview::won`] for the rules of a plan's newest version.
pub fn won(state: &State, rules: &DaemonRules) -> Vec<u32> {
    let (set, mut won) = (state.daemon_sets.get(&rules.daemon_set), vec![0; rules.rules.len()]);
    for (node, nodes) in state.cohorts() {
        if let Some(rule) = rules.winner(&node.facts).filter(|_| could_want(state, set, node)) {
            won[rule] += nodes;
        }
    }
    won
}

/// The pods that a hotfix would replace.
pub fn hotfixed<'a>(state: &'a State, hotfix: &Hotfix, catalog: &Catalog) -> Vec<&'a Pod> {
    let Some(revision) = catalog.get(&hotfix.revision) else { return vec![] };
    let nodes = state.nodes.values().filter(|node| hotfix.selector.matches(&node.facts));
    let pods = nodes.flat_map(|node| state.pods(&hotfix.daemon_set, &node.name));
    pods.filter(|pod| pod.is_live() && !revision.runs_in(pod)).collect()
}

/// What each node runs of `set`: the content of version 0.
pub fn running(
    state: &State,
    set: &DaemonSetRef,
    catalog: &Catalog,
) -> BTreeMap<NodeName, RevisionId> {
    let pin = |node: &NodeName| {
        let pod = state.pods(set, node).iter().max_by_key(|pod| (pod.is_ready(), pod.is_live()))?;
        Some((node.clone(), catalog.of(pod)?.id.clone()))
    };
    state.nodes.keys().filter_map(pin).collect()
}

/// A change from one revision of a DaemonSet to another. A new rule has none to come from.
pub type Transition<'a> = (&'a DaemonSetRef, Option<&'a RevisionId>, &'a RevisionId);

/// What the newest version of `plan` changes, with how many present nodes each change is for.
pub fn transitions<'a>(state: &'a State, plan: &'a Plan) -> BTreeMap<Transition<'a>, u32> {
    let newest = &plan.newest;
    let is_rollback = newest.meaning.rollback_to.is_some();
    let base = if is_rollback { plan.number() - 1 } else { plan.last_good() };
    let mut found = BTreeMap::<Transition<'a>, u32>::new();
    for (node, nodes) in state.cohorts() {
        let before = Some(plan.followed(&node.name)).filter(|&number| number != plan.number());
        // A rollback has nothing to do for the nodes that the version before it never reached.
        let is_untouched = is_rollback && before.is_none() && plan.entered(&node.name).is_none();
        for daemon in state.daemons(plan, node, plan.number()).filter(|_| !is_untouched) {
            let set = &daemon.set.name;
            let from =
                plan.planned(set, &node.name, &node.facts, before.unwrap_or(base)).revision();
            if let Some(to) = daemon.planned.revision().filter(|to| Some(*to) != from) {
                *found.entry((set, from, to)).or_default() += nodes;
            }
        }
    }
    // A rule that wins no node today is agreed to all the same.
    let in_effect = |d: &&DaemonRules| !newest.meaning.held_back.contains_key(&d.daemon_set);
    for daemon in newest.spec.daemons.iter().filter(in_effect) {
        let set = &daemon.daemon_set;
        for (rule, to) in daemon.rules.iter().zip(newest.revisions(set)) {
            let from = plan.version(base).and_then(|version| {
                let at =
                    version.spec.rules(set)?.rules.iter().position(|old| old.name == rule.name)?;
                version.revisions(set).get(at)?.as_ref()
            });
            let is_shown = |to| found.keys().any(|(other, _, shown)| *other == set && *shown == to);
            if let Some(to) =
                to.as_ref().filter(|to| base > 0 && Some(*to) != from && !is_shown(*to))
            {
                found.insert((set, from, to), 0);
            }
        }
    }
    found
}
