//! Nodes: one in full, and all of them as a map.

use std::collections::{BTreeMap, BTreeSet};

use lockstep_core::{
    State,
    daemon::Daemon,
    fleet::{NodeState, Survey},
    observed::Node,
    plan::Planned,
};
use lockstep_proto::v1;

use super::{claim, reason};

/// A label with more values than this makes no useful groups.
const MOST_GROUPS: usize = 100;

/// A node's state.
pub fn node_state(state: NodeState) -> v1::NodeState {
    match state {
        NodeState::Failing => v1::NodeState::Failing,
        NodeState::Claimed => v1::NodeState::Claimed,
        NodeState::Updating => v1::NodeState::Updating,
        NodeState::Maintenance => v1::NodeState::Maintenance,
        NodeState::NotReady => v1::NodeState::NotReady,
        NodeState::Unplanned => v1::NodeState::Unplanned,
        NodeState::Gated => v1::NodeState::Gated,
        NodeState::Degraded => v1::NodeState::Degraded,
        NodeState::Waiting => v1::NodeState::Waiting,
        NodeState::UpToDate => v1::NodeState::UpToDate,
    }
}

/// A node, with its daemons, its claims and what it waits for.
pub fn node(node: &Node, survey: &Survey<'_>) -> v1::Node {
    let (facts, daemons) = (&node.facts, survey.state.all_daemons(node).collect::<Vec<_>>());
    v1::Node {
        name: node.name.to_string(),
        ready: node.ready,
        cordoned: node.cordoned,
        labels: facts.labels.clone(),
        kubelet_version: facts.kubelet_version.to_string(),
        kernel_version: facts.kernel_version.to_string(),
        container_runtime_version: facts.container_runtime_version.to_string(),
        os_image: facts.os_image.clone(),
        daemons: daemons.iter().map(daemon).collect(),
        claims: survey.claims(node).iter().map(|open| claim(open, survey.status)).collect(),
        reasons: survey.reasons(node).map(|wait| reason(&wait)).collect(),
        state: node_state(survey.node_state_with(node, &daemons)).into(),
    }
}

fn daemon(daemon: &Daemon<'_>) -> v1::Daemon {
    let (pod, (running, revision)) = (daemon.pod(), daemon.running().unwrap_or_default());
    v1::Daemon {
        daemon_set: daemon.set.name.to_string(),
        plan: daemon.plan.name().to_string(),
        version: daemon.plan.followed(&daemon.node.name),
        rule: match daemon.planned {
            Planned::Rule { rule, .. } => rule.into(),
            Planned::Hotfix(hotfix) => format!("hotfix/{}", hotfix.name),
            _ => String::new(),
        },
        planned_revision: daemon.planned_revision().map_or("", |planned| planned.name()).into(),
        pod: pod.map_or_default(|pod| pod.name.to_string()),
        running_revision: running.into(),
        running_images: revision.map_or_default(|r| r.template.images.clone()),
        ready: pod.is_some_and(|pod| pod.is_ready()),
    }
}

/// Every node by the value of the label `group_by`, with what it runs of `daemon_set`.
pub fn node_map(survey: &Survey<'_>, group_by: &str, daemon_set: &str) -> v1::NodeMap {
    let mut groups: BTreeMap<&str, Vec<_>> = BTreeMap::new();
    for node in survey.state.nodes.values() {
        let daemons: Vec<_> = survey.state.all_daemons(node).collect();
        let chosen = daemons.iter().find(|daemon| *daemon.set.name == *daemon_set);
        let group = node.facts.labels.get(group_by).map_or("", String::as_str);
        groups.entry(group).or_default().push(v1::MapNode {
            name: node.name.to_string(),
            state: node_state(survey.node_state_with(node, &daemons)).into(),
            revision: chosen.and_then(Daemon::running).unwrap_or_default().0.into(),
        });
    }
    let groups = groups.into_iter().map(|(name, nodes)| v1::MapGroup { name: name.into(), nodes });
    v1::NodeMap {
        group_by: group_by.into(),
        daemon_set: daemon_set.into(),
        groups: groups.collect(),
        group_labels: group_labels(survey.state),
    }
}

fn group_labels(state: &State) -> Vec<String> {
    let mut labels: BTreeMap<&str, (usize, BTreeSet<&str>)> = BTreeMap::new();
    for (key, value) in state.nodes.values().flat_map(|node| &node.facts.labels) {
        let (nodes, values) = labels.entry(key).or_default();
        *nodes += 1;
        if values.len() <= MOST_GROUPS {
            values.insert(value);
        }
    }
    let all = state.nodes.len();
    labels.retain(|_, (nodes, values)| {
        let groups = values.len() + usize::from(*nodes < all);
        (2..=MOST_GROUPS).contains(&groups) && groups < all
    });
    labels.into_keys().map(Into::into).collect()
}
