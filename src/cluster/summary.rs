//! From Kubernetes objects to core's summaries.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{
    api::core::v1 as k8s,
    apimachinery::pkg::apis::meta::v1::{ObjectMeta, OwnerReference},
};
use kube::{ResourceExt, api::DynamicObject};
use lockstep_core::{
    hand_over::PatchNote,
    marks,
    names::{
        DaemonSetRef, GATE, HASH_LABEL, PATCH_ANNOTATION, PLAN_ANNOTATION, PULL_ANNOTATION,
        REVISION_ANNOTATION, ROLLOUT_ANNOTATION, STARTUP_ANNOTATION,
    },
    observed::{Condition, Container, DaemonSet, Health, Node, Pod, Workload},
    placement::{Placement, Taint, label_selector},
    range::Version,
    selector::Facts,
    template,
};

use super::hand_over::STAND_IN_PREFIX;

/// The reasons for which a container waits that are failures, and not steps of starting: before
/// its image is there, and after.
const PULL_FAILURES: [&str; 4] =
    ["ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName"];
const START_FAILURES: [&str; 4] =
    ["CrashLoopBackOff", "CreateContainerConfigError", "CreateContainerError", "RunContainerError"];

/// An object's controller.
pub fn controller(metadata: &ObjectMeta) -> Option<&OwnerReference> {
    metadata.owner_references.iter().flatten().find(|owner| owner.controller == Some(true))
}

fn or_empty<T: for<'a> From<&'a str>>(text: &Option<String>) -> T {
    text.as_deref().unwrap_or_default().into()
}

/// A Node.
pub fn node(node: k8s::Node) -> Node {
    let mut annotations = node.metadata.annotations.unwrap_or_default();
    annotations.retain(|key, _| marks::ANNOTATIONS.contains(&key.as_str()));
    let (spec, status) = (node.spec.unwrap_or_default(), node.status.unwrap_or_default());
    let info = status.node_info.unwrap_or_default();
    let (ready, others): (Vec<_>, Vec<_>) =
        status.conditions.into_iter().flatten().partition(|condition| condition.type_ == "Ready");
    let condition = |condition: k8s::NodeCondition| Condition {
        holds: condition.status == "True",
        ours: condition.reason.as_deref() == Some(marks::CONDITION_REASON),
        kind: condition.type_,
    };
    let matters =
        |c: &Condition| c.holds || [marks::MAINTENANCE, marks::DRAINING].contains(&&*c.kind);
    let taint = |taint: k8s::Taint| Taint {
        key: taint.key,
        value: taint.value.unwrap_or_default(),
        effect: taint.effect,
    };
    Node {
        name: or_empty(&node.metadata.name),
        uid: or_empty(&node.metadata.uid),
        resource_version: or_empty(&node.metadata.resource_version),
        facts: Facts {
            labels: node.metadata.labels.unwrap_or_default(),
            kubelet_version: Version::reported(&info.kubelet_version),
            kernel_version: Version::reported(&info.kernel_version),
            container_runtime_version: Version::reported(&info.container_runtime_version),
            os_image: info.os_image,
        },
        machine_id: info.machine_id.parse().ok(),
        created_at: node.metadata.creation_timestamp.map_or_default(|time| time.0),
        boot_id: info.boot_id,
        ready: ready.iter().any(|ready| ready.status == "True"),
        // Most kubelets say so only here.
        shutting_down: ready
            .iter()
            .any(|r| r.message.iter().any(|m| m.contains("node is shutting down"))),
        deleted: node.metadata.deletion_timestamp.is_some(),
        conditions: others.into_iter().map(condition).filter(matters).collect(),
        cordoned: spec.unschedulable == Some(true),
        annotations,
        taints: spec.taints.into_iter().flatten().map(taint).collect(),
    }
}

/// The name of the DaemonSet that a pod is of: one that controls it, has lent it to its stand-in,
/// or has it pull images.
fn daemon_set_of(pod: &k8s::Pod) -> Option<&str> {
    let is_set =
        |owner: &&OwnerReference| owner.kind == "DaemonSet" && owner.api_version == "apps/v1";
    match controller(&pod.metadata) {
        Some(owner) if owner.kind == "Lease" => owner.name.strip_prefix(STAND_IN_PREFIX),
        Some(owner) => Some(owner).filter(is_set).map(|owner| &*owner.name),
        // If its DaemonSet was deleted and left it behind, it still has to be found and removed.
        None if pod.annotations().contains_key(PULL_ANNOTATION) => pod
            .owner_references()
            .iter()
            .find(is_set)
            .map_or(pod.metadata.name.as_deref(), |o| Some(&o.name)),
        None => None,
    }
}

pub(super) fn patch_note(pod: &k8s::Pod) -> PatchNote {
    let note = pod.annotations().get(PATCH_ANNOTATION);
    note.and_then(|note| serde_json::from_str(note).ok()).unwrap_or_default()
}

fn statuses(pod: &k8s::Pod) -> &[k8s::ContainerStatus] {
    pod.status.as_ref().and_then(|status| status.container_statuses.as_deref()).unwrap_or_default()
}

/// A pod. Its `daemon_set` is empty unless it is of one. What this reads, `LeanPod` has to keep.
pub fn pod(pod: &k8s::Pod) -> Pod {
    let metadata = &pod.metadata;
    let namespace = metadata.namespace.as_deref().unwrap_or_default();
    let bound = pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref());
    let node = bound.map(Into::into).or_else(|| {
        let affinity = serde_json::to_value(&pod.spec.as_ref()?.affinity).ok()?;
        template::target_node(&affinity).map(Into::into)
    });
    let container = |spec: &k8s::Container| {
        let id = statuses(pod)
            .iter()
            .find(|status| status.name == spec.name)?
            .container_id
            .as_deref()?;
        Some(Container {
            name: spec.name.as_str().into(),
            image: or_empty(&spec.image),
            id: id.into(),
        })
    };
    let pulls = pod.annotations().get(PULL_ANNOTATION).filter(|_| controller(metadata).is_none());
    let note = patch_note(pod);
    Pod {
        daemon_set: daemon_set_of(pod).map_or_default(|name| DaemonSetRef::new(namespace, name)),
        node: node.unwrap_or_default(),
        name: or_empty(&metadata.name),
        uid: or_empty(&metadata.uid),
        resource_version: or_empty(&metadata.resource_version),
        hash: pod.labels().get(HASH_LABEL).map_or("", String::as_str).into(),
        revision: pod.annotations().get(REVISION_ANNOTATION).map(|id| id.as_str().into()),
        scheduled: bound.is_some(),
        health: if pulls.is_some() {
            pull_health(pod)
        } else {
            health(pod, bound.is_some(), &note)
        },
        containers: pod
            .spec
            .iter()
            .flat_map(|spec| &spec.containers)
            .filter_map(container)
            .collect(),
        patches: note.count,
        lent: controller(metadata).is_some_and(|owner| owner.kind == "Lease"),
        pulls: pulls.map(|id| id.as_str().into()),
        seen_since: Timestamp::UNIX_EPOCH,
    }
}

fn is_finished(pod: &k8s::Pod) -> bool {
    matches!(pod.status.as_ref().and_then(|s| s.phase.as_deref()), Some("Succeeded" | "Failed"))
}

/// A pod that only pulls has done its job when each container has got as far as failing to start.
fn pull_health(pod: &k8s::Pod) -> Health {
    let waits =
        || statuses(pod).iter().filter_map(|s| Some((s, s.state.as_ref()?.waiting.as_ref()?)));
    let reason = |waiting: &k8s::ContainerStateWaiting| waiting.reason.clone().unwrap_or_default();
    let is_pulled = |status: &k8s::ContainerStatus| {
        let waiting = status.state.as_ref().and_then(|state| state.waiting.as_ref());
        !status.image_id.is_empty()
            || waiting.is_some_and(|w| START_FAILURES.contains(&&*reason(w)))
    };
    if pod.metadata.deletion_timestamp.is_some() {
        Health::Terminating
    } else if let Some((status, waiting)) =
        waits().find(|(_, w)| PULL_FAILURES.contains(&&*reason(w)))
    {
        Health::Failing(format!("{} for {}", reason(waiting), status.image).into())
    } else if !statuses(pod).is_empty() && statuses(pod).iter().all(is_pulled) {
        Health::Ready(Timestamp::UNIX_EPOCH)
    } else if is_finished(pod) {
        let why = pod.status.as_ref().and_then(|status| status.reason.as_deref());
        Health::Failing(
            format!("the pod that pulls them ended ({})", why.unwrap_or("no reason")).into(),
        )
    } else {
        Health::Starting
    }
}

fn health(pod: &k8s::Pod, bound: bool, note: &PatchNote) -> Health {
    let has_restarted = |(name, old): (&String, &String)| {
        let status = statuses(pod).iter().find(|status| status.name == *name);
        status.is_some_and(|s| s.ready && s.container_id.as_ref().is_some_and(|id| id != old))
    };
    let mut gates = pod.spec.iter().flat_map(|spec| spec.scheduling_gates.iter().flatten());
    let condition = |kind: &str| {
        pod.status.as_ref()?.conditions.as_ref()?.iter().find(|found| found.type_ == kind)
    };
    if is_finished(pod) {
        Health::Finished
    } else if pod.metadata.deletion_timestamp.is_some() {
        Health::Terminating
    } else if gates.any(|gate| gate.name == GATE) {
        Health::Gated
    } else if !bound {
        // With a nominated node, the scheduler is making room for it.
        let has_hope = pod.status.as_ref().is_some_and(|s| s.nominated_node_name.is_some());
        let refusal = condition("PodScheduled").filter(|_| !has_hope);
        Health::Unscheduled(refusal.and_then(|refusal| refusal.message.as_deref()).map(Into::into))
    } else if let Some(ready) = condition("Ready").filter(|ready| ready.status == "True")
        && note.replaced.iter().all(has_restarted)
    {
        Health::Ready(ready.last_transition_time.as_ref().map_or_default(|time| time.0))
    } else {
        failure(pod).map_or(Health::Starting, |cause| Health::Failing(cause.into()))
    }
}

fn failure(pod: &k8s::Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let containers = [&status.init_container_statuses, &status.container_statuses];
    containers.into_iter().flatten().flatten().find_map(|container| {
        let reason = container.state.as_ref()?.waiting.as_ref()?.reason.as_deref()?;
        (PULL_FAILURES.contains(&reason) || START_FAILURES.contains(&reason))
            .then(|| format!("{reason} in container {}", container.name))
    })
}

/// Any pod, as a drain sees it.
pub fn workload(pod: &k8s::Pod) -> Workload {
    let mut volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let kind = |owner: &OwnerReference| match owner.api_version.as_str() {
        "apps/v1" => owner.kind.clone(),
        other => format!("{other}/{}", owner.kind),
    };
    Workload {
        namespace: or_empty(&pod.metadata.namespace),
        name: or_empty(&pod.metadata.name),
        uid: or_empty(&pod.metadata.uid),
        controller: daemon_set_of(pod)
            .map(|name| ("DaemonSet".into(), name.into()))
            .or_else(|| controller(&pod.metadata).map(|owner| (kind(owner), owner.name.clone()))),
        mirror: pod.annotations().contains_key("kubernetes.io/config.mirror"),
        empty_dir: volumes.any(|volume| volume.empty_dir.is_some()),
        finished: is_finished(pod),
        terminating: pod.metadata.deletion_timestamp.is_some(),
    }
}

/// A DaemonSet.
pub fn daemon_set(set: &DynamicObject) -> DaemonSet {
    let spec = &set.data["spec"];
    let uid: String = or_empty(&set.metadata.uid);
    DaemonSet {
        name: DaemonSetRef::new(&set.namespace().unwrap_or_default(), &set.name_any()),
        template_key: crate::digest::sha256(format!("{uid}{}", spec["template"])).into(),
        uid: uid.into(),
        generation: set.metadata.generation.unwrap_or_default(),
        placement: Placement::of(&spec["template"]),
        selector: label_selector(&spec["selector"]),
        on_delete: spec["updateStrategy"]["type"] == "OnDelete",
        min_ready: SignedDuration::from_secs(spec["minReadySeconds"].as_i64().unwrap_or_default()),
        startup_taint: set.annotations().get(STARTUP_ANNOTATION).cloned(),
        published: set.annotations().get(ROLLOUT_ANNOTATION).cloned(),
        plan: set.annotations().get(PLAN_ANNOTATION).cloned(),
    }
}
