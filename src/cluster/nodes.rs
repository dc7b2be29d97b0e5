//! Marks, heartbeats, and fresh reads of a node.

use std::pin::pin;

use futures::{TryStreamExt, future::try_join_all};
use k8s_openapi::{
    api::{coordination::v1::Lease, core::v1 as k8s},
    apimachinery::pkg::apis::meta::v1::Time,
};
use kube::{
    api::{ListParams, Patch},
    runtime::watcher::watch_object,
};
use lockstep_core::{
    action::{Action, PodVersion, Witness},
    marks::CONDITION_REASON,
    names::{DaemonSetRef, HASH_LABEL},
    observed::Node,
};
use serde_json::json;

use super::{
    Cluster, Error, Result, lean::LeanPod, list_in_pages, patch_params, pods::on_node, summary,
    unless_overtaken,
};

impl Cluster {
    /// Writes to a node until it has these marks, or is gone.
    pub async fn settle_marks(&self, node: Node, marks: lockstep_core::marks::Marks) -> Result<()> {
        let (name, mut seen) = (node.name.clone(), Some(node));
        while let Some(change) = seen.and_then(|node| marks.next_change(&node)) {
            self.mark(&change).await?;
            seen = self.node(&name).await?;
        }
        Ok(())
    }

    /// Reads a node afresh.
    pub async fn node(&self, name: &str) -> Result<Option<Node>> {
        Ok(self.all::<k8s::Node>().get_opt(name).await?.map(summary::node))
    }

    /// Reads every node afresh.
    pub async fn nodes(&self) -> Result<Vec<Node>> {
        list_in_pages(self.all(), ListParams::default(), |node| Some(summary::node(node))).await
    }

    /// Makes a change of [`lockstep_core::marks`], if the node is still as it was seen. Any other
    /// action is ignored.
    pub async fn mark(&self, change: &Action) -> Result<()> {
        let (nodes, params) = (self.all::<k8s::Node>(), patch_params());
        match change {
            Action::MarkNode { node, uid, resource_version, cordoned, annotations } => {
                let patch = json!({
                    "metadata": {"uid": uid, "resourceVersion": resource_version, "annotations": annotations},
                    "spec": {"unschedulable": cordoned.then_some(true)},
                });
                unless_overtaken(nodes.patch_metadata(node, &params, &Patch::Merge(patch)).await)
            }
            Action::SetConditions { node, uid, resource_version, conditions } => {
                let now = Time(jiff::Timestamp::now());
                let condition = |(kind, holds): (&&str, &bool)| match holds {
                    true => json!({"type": kind, "status": "True", "reason": CONDITION_REASON,
                        "message": format!("`lockstep why {node}` tells of the claim"),
                        "lastHeartbeatTime": now, "lastTransitionTime": now}),
                    false => json!({"type": kind, "$patch": "delete"}),
                };
                let patch = json!({
                    "metadata": {"uid": uid, "resourceVersion": resource_version},
                    "status": {"conditions": conditions.iter().map(condition).collect::<Vec<_>>()},
                });
                unless_overtaken(nodes.patch_status(node, &params, &Patch::Strategic(patch)).await)
            }
            _ => Ok(()),
        }
    }

    /// Removes the taint at this position, if it has this key. With no resourceVersion, other writers
    /// can't starve this, and with no list of taints, it can't undo what they did.
    pub async fn untaint(&self, node: &str, uid: &str, index: usize, key: &str) -> Result<()> {
        let patch = serde_json::from_value(json!([
            {"op": "test", "path": "/metadata/uid", "value": uid},
            {"op": "test", "path": format!("/spec/taints/{index}/key"), "value": key},
            {"op": "remove", "path": format!("/spec/taints/{index}")},
        ]));
        let patch = Patch::<()>::Json(patch.map_err(kube::Error::SerdeError)?);
        Ok(self.all::<k8s::Node>().patch(node, &patch_params(), &patch).await.map(drop)?)
    }

    /// Returns when the node's kubelet next renews its Lease. No clocks are compared.
    pub async fn next_heartbeat(&self, node: &str) -> Result<()> {
        let mut leases = pin!(watch_object(self.within::<Lease>("kube-node-lease"), node));
        let renewal = |lease: Option<Lease>| lease?.spec?.renew_time;
        let first = leases.try_next().await?.and_then(renewal);
        while let Some(lease) = leases.try_next().await? {
            if renewal(lease).is_some_and(|time| Some(time) != first) {
                return Ok(());
            }
        }
        Err(Error::NotYet("the watch of the node's Lease ended".into()))
    }

    /// Reads afresh a node, the pods that are `named`, and all of its pods of `sets`.
    pub async fn witness(
        &self,
        node: &str,
        named: &[PodVersion],
        sets: &[DaemonSetRef],
    ) -> Result<Option<Witness>> {
        let mut reads = Vec::new();
        for pod in named.iter().filter(|pod| !sets.contains(&pod.set)) {
            let pods = self.within::<LeanPod>(pod.set.namespace());
            reads.push(async move { pods.get_opt(&pod.name).await });
        }
        let found = try_join_all(reads).await?;
        let mut pods: Vec<_> = found.iter().flatten().map(|pod| summary::pod(&pod.0)).collect();
        if !sets.is_empty() {
            let params = ListParams::default().labels(HASH_LABEL).fields(&on_node(node));
            let listed = self.all::<LeanPod>().list(&params).await?;
            let listed = listed.iter().map(|pod| summary::pod(&pod.0));
            pods.extend(listed.filter(|pod| sets.contains(&pod.daemon_set) && pod.pulls.is_none()));
        }
        Ok(self.node(node).await?.map(|node| Witness::new(&node, pods.iter())))
    }
}
