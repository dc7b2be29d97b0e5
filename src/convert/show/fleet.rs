//! Nodes: one in full, and all of them as a map.

use std::collections::BTreeMap;

use lockstep_core::{
    daemon::Daemon,
    fleet::{self, NodeState, Seen, Survey},
    plan::Planned,
};
use lockstep_proto::v1;

use super::{claim, reason};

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
pub fn node(seen: &Seen<'_>, survey: &Survey<'_>) -> v1::Node {
    let (node, facts) = (seen.node, &seen.node.facts);
    v1::Node {
        name: node.name.to_string(),
        ready: node.ready,
        cordoned: node.cordoned,
        labels: facts.labels.clone(),
        kubelet_version: facts.kubelet_version.to_string(),
        kernel_version: facts.kernel_version.to_string(),
        container_runtime_version: facts.container_runtime_version.to_string(),
        os_image: facts.os_image.clone(),
        daemons: survey.state.all_daemons(node).map(daemon).collect(),
        claims: seen.claims.iter().map(|open| claim(open, survey.status)).collect(),
        reasons: seen.reasons().map(|wait| reason(&wait)).collect(),
        state: node_state(seen.state()).into(),
    }
}

/// The name of the rule or hotfix that wins a node, if one does.
pub fn rule(planned: Planned<'_>) -> String {
    match planned {
        Planned::Rule { rule, .. } => rule.into(),
        Planned::Hotfix(hotfix) => format!("hotfix/{}", hotfix.name),
        _ => String::new(),
    }
}

fn daemon(daemon: Daemon<'_>) -> v1::Daemon {
    let (pod, (running, revision)) = (daemon.pod(), daemon.running().unwrap_or_default());
    v1::Daemon {
        daemon_set: daemon.set.name.to_string(),
        plan: daemon.plan.name().to_string(),
        version: daemon.plan.followed(&daemon.node.name),
        rule: rule(daemon.planned),
        planned_revision: daemon.planned_revision().map_or("", |planned| planned.name()).into(),
        pod: pod.map_or_default(|pod| pod.name.to_string()),
        running_revision: running.into(),
        running_images: revision.map_or_default(|r| r.template.images.clone()),
        ready: pod.is_some_and(|pod| pod.is_ready()),
    }
}

/// The nodes by the value of the label `group_by`, with what they run of `daemon_set`.
pub fn node_map(
    survey: &Survey<'_>,
    group_by: &str,
    daemon_set: &str,
    lists_nodes: bool,
) -> v1::NodeMap {
    let mut groups: BTreeMap<&str, (BTreeMap<_, u32>, Vec<_>)> = BTreeMap::new();
    for seen in survey.nodes(fleet::ALL) {
        let (state, revision) = (seen.state(), seen.revision(daemon_set));
        let group = seen.node.facts.labels.get(group_by).map_or("", String::as_str);
        let (counts, nodes) = groups.entry(group).or_default();
        nodes.extend(lists_nodes.then(|| v1::MapNode {
            name: seen.node.name.to_string(),
            state: node_state(state).into(),
            revision: revision.as_deref().unwrap_or_default().into(),
        }));
        *counts.entry((state, revision)).or_default() += 1;
    }
    let groups = groups.into_iter().map(|(name, (counts, nodes))| {
        let counts = counts.into_iter().map(|((state, revision), nodes)| v1::MapCount {
            state: node_state(state).into(),
            revision: revision.as_deref().unwrap_or_default().into(),
            nodes,
        });
        v1::MapGroup { name: name.into(), nodes, counts: counts.collect() }
    });
    v1::NodeMap {
        group_by: group_by.into(),
        daemon_set: daemon_set.into(),
        groups: groups.collect(),
        group_labels: survey.state.grouping_labels().map(Into::into).collect(),
    }
}
