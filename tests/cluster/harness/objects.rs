//! The parts of nodes and pods that scenarios and checkers look at.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;

pub const CLAIM_ANNOTATION: &str = "lockstep.dev/claim";
const REVISION_ANNOTATION: &str = "lockstep.dev/revision";
const PULL_ANNOTATION: &str = "lockstep.dev/pulls";
const GATE: &str = "lockstep.dev/unplanned";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub kubelet: String,
    pub kernel: String,
    /// Its operating system, container runtime and boot ID.
    pub system: [String; 3],
    pub ready: bool,
    pub cordoned: bool,
    /// The claim that Lockstep cordoned it for.
    pub claim: Option<String>,
    /// The keys of its taints.
    pub taints: Vec<String>,
}

impl From<core::Node> for Node {
    fn from(node: core::Node) -> Self {
        let status = node.status.clone().unwrap_or_default();
        let info = status.node_info.unwrap_or_default();
        let mut conditions = status.conditions.iter().flatten();
        let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        Self {
            name: node.name_any(),
            labels: node.labels().clone(),
            kubelet: info.kubelet_version,
            kernel: info.kernel_version,
            system: [info.os_image, info.container_runtime_version, info.boot_id],
            ready: conditions.any(|c| c.type_ == "Ready" && c.status == "True"),
            claim: node.annotations().get(CLAIM_ANNOTATION).cloned(),
            taints: taints.map(|taint| taint.key.clone()).collect(),
            cordoned: node.spec.is_some_and(|spec| spec.unschedulable == Some(true)),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Container {
    /// The image in the pod's spec, which an in-place patch changes before the container restarts.
    pub image: String,
    /// The image in the pod's status.
    pub reported_image: String,
    pub id: String,
    /// The Unix second at which it started, if it is running.
    pub started_at: Option<i64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// `NAMESPACE/NAME`, or empty for another kind of pod.
    pub daemon_set: String,
    /// The node that it is on, or is meant for.
    pub node: String,
    /// Its images and the names of its volumes: what tells the releases of a daemon apart.
    pub marks: Vec<String>,
    /// Its `controller-revision-hash`.
    pub hash: String,
    /// By name.
    pub containers: BTreeMap<String, Container>,
    /// Its controller is a stand-in for the DaemonSet.
    pub lent: bool,
    /// It only pulls images, and so counts as no DaemonSet's.
    pub pulls: bool,
    pub swapped: bool,
    pub gated: bool,
    pub scheduled: bool,
    /// It has succeeded or failed.
    pub ended: bool,
    /// The Unix second at which it became Ready, if it is.
    pub ready_at: Option<i64>,
    /// The Unix second at which its deletion was asked for.
    pub deleted_at: Option<i64>,
    /// The Unix second at which Lockstep last patched it.
    pub patched_at: Option<i64>,
}

impl Pod {
    pub fn is_ready(&self) -> bool {
        self.ready_at.is_some() && self.deleted_at.is_none()
    }

    pub fn runs(&self, release: &str) -> bool {
        self.marks.iter().any(|mark| mark == release)
    }
}

impl From<core::Pod> for Pod {
    fn from(pod: core::Pod) -> Self {
        let namespace = pod.namespace().unwrap_or_default();
        let pulls = pod.annotations().contains_key(PULL_ANNOTATION);
        let owners = || pod.owner_references().iter();
        let owner = owners().find(|owner| owner.kind == "DaemonSet" && !pulls);
        let ours = pod.managed_fields().iter().find(|e| e.manager.as_deref() == Some("lockstep"));
        let spec = pod.spec.clone().unwrap_or_default();
        let status = pod.status.clone().unwrap_or_default();
        let images = spec.containers.iter().filter_map(|container| container.image.clone());
        let volumes = spec.volumes.iter().flatten().map(|volume| volume.name.clone());
        let mut conditions = status.conditions.into_iter().flatten();
        let ready = conditions.find(|c| c.type_ == "Ready" && c.status == "True");
        let grace = pod.metadata.deletion_grace_period_seconds.unwrap_or_default();
        Self {
            uid: pod.uid().unwrap_or_default(),
            name: pod.name_any(),
            daemon_set: owner.map_or_default(|o| format!("{namespace}/{}", o.name)),
            namespace,
            node: spec.node_name.clone().or_else(|| intended_node(&spec)).unwrap_or_default(),
            marks: images.chain(volumes).collect(),
            hash: pod.labels().get("controller-revision-hash").cloned().unwrap_or_default(),
            containers: containers(&spec, &status.container_statuses.unwrap_or_default()),
            lent: owners().any(|owner| owner.kind == "Lease" && owner.controller == Some(true)),
            pulls,
            patched_at: ours.and_then(|entry| Some(entry.time.as_ref()?.0.as_second())),
            swapped: pod.annotations().contains_key(REVISION_ANNOTATION),
            gated: spec.scheduling_gates.iter().flatten().any(|gate| gate.name == GATE),
            scheduled: spec.node_name.is_some(),
            ended: matches!(status.phase.as_deref(), Some("Succeeded" | "Failed")),
            ready_at: ready.and_then(|c| c.last_transition_time).map(|time| time.0.as_second()),
            deleted_at: pod.metadata.deletion_timestamp.map(|time| time.0.as_second() - grace),
        }
    }
}

fn containers(
    spec: &core::PodSpec,
    statuses: &[core::ContainerStatus],
) -> BTreeMap<String, Container> {
    let container = |spec: &core::Container| {
        let status = statuses.iter().find(|status| status.name == spec.name);
        let status = status.cloned().unwrap_or_default();
        let started = status.state.and_then(|state| state.running?.started_at);
        Container {
            image: spec.image.clone().unwrap_or_default(),
            reported_image: status.image,
            id: status.container_id.unwrap_or_default(),
            started_at: started.map(|time| time.0.as_second()),
        }
    };
    spec.containers.iter().map(|spec| (spec.name.clone(), container(spec))).collect()
}

/// Until a daemon's pod is scheduled, only its affinity names the node.
fn intended_node(spec: &core::PodSpec) -> Option<String> {
    let affinity = spec.affinity.as_ref()?.node_affinity.as_ref()?;
    let required = affinity.required_during_scheduling_ignored_during_execution.as_ref()?;
    let field = required.node_selector_terms.first()?.match_fields.as_ref()?.first()?;
    field.values.as_ref()?.first().cloned()
}
