//! What is counted by cohort has to equal what is counted node by node.

use std::collections::BTreeMap;

use lockstep_core::{
    State,
    fleet::{self, Survey},
    preview::{transitions, won},
    status::Status,
};

/// `afresh` is the same state, with each node in a cohort of its own.
pub fn check_reports(state: &State, afresh: &State, status: &Status) {
    let survey = Survey::new(state, status);
    let by_cohort: Vec<_> = survey.nodes(fleet::ALL).map(|seen| seen.glance()).collect();
    let singly: Vec<_> = state.nodes.values().map(|node| survey.node(node).glance()).collect();
    assert_eq!(by_cohort, singly, "reports: each node's state");
    assert_eq!(daemons(state), daemons(afresh), "reports: what is planned, and what runs");
    assert!(state.grouping_labels().eq(afresh.grouping_labels()), "reports: labels");
    for plan in state.stored.plans.values() {
        assert_eq!(transitions(state, plan), transitions(afresh, plan), "reports: changes");
        for rules in &plan.newest.spec.daemons {
            assert_eq!(won(state, rules), won(afresh, rules), "reports: the nodes of each rule");
        }
    }
}

/// How many daemons there are of each description.
fn daemons(state: &State) -> BTreeMap<String, u32> {
    let mut counts = BTreeMap::new();
    for (node, nodes) in state.cohorts() {
        for daemon in state.all_daemons(node) {
            let (set, kubelet) = (&daemon.set.name, &node.facts.kubelet_version);
            let runs = daemon.running().map(|(name, _)| name);
            let is_ready = daemon.pod().map(|pod| pod.is_ready());
            let all = format!("{set} {kubelet} {:?} {runs:?} {is_ready:?}", daemon.planned);
            *counts.entry(all).or_default() += nodes;
        }
    }
    counts
}
