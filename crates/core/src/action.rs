//! What the executor does in Kubernetes.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;

use crate::{
    guard::Guard,
    hand_over::Patch,
    names::{ClaimId, DaemonSetRef, NodeName, PlanName, ResourceVersion, RevisionId, Uid},
    observed::{DaemonSet, Node, Pod},
    revision::Revision,
};

/// The exact versions of a node and of its managed pods that a decision was made from.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Witness {
    node: ResourceVersion,
    /// The pods.
    pub pods: Vec<PodVersion>,
}

impl Witness {
    /// Of a node and those of `pods` that are bound to it.
    pub fn new<'a>(node: &Node, pods: impl Iterator<Item = &'a Pod>) -> Self {
        let bound = pods.filter(|pod| pod.scheduled);
        let mut pods: Vec<_> = bound.map(PodVersion::from).collect();
        pods.sort();
        Self { node: node.resource_version.clone(), pods }
    }
}

/// One version of a DaemonSet's pod. A request for it does nothing to any other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PodVersion {
    /// The DaemonSet, which has its namespace.
    pub set: DaemonSetRef,
    /// Its name.
    pub name: Arc<str>,
    /// Its UID.
    pub uid: Uid,
    /// The version.
    pub resource_version: ResourceVersion,
}

impl From<&Pod> for PodVersion {
    fn from(pod: &Pod) -> Self {
        let (set, name) = (pod.daemon_set.clone(), pod.name.clone());
        Self { set, name, uid: pod.uid.clone(), resource_version: pod.resource_version.clone() }
    }
}

/// One soak of one rollout, between two resumes. What a check said in another does not count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Round {
    /// When the soak began.
    pub since: Timestamp,
    /// How often the rollout had been resumed.
    pub resumes: u32,
    /// Whether the soak was over when the check was made.
    pub after_soak: bool,
}

/// Something to do. Each decision lists all that should be under way: the executor starts what is
/// new, retries what fails, stops what is no longer listed, and does not repeat what has succeeded.
#[allow(missing_docs, reason = "the fields are those that each variant's comment names")]
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    /// Register the webhooks, report once a dry run shows them in force, and again if someone
    /// else changes them.
    Guard { serial: u64, guard: Guard },
    /// Annotate a DaemonSet with its plan, upon which the webhook turns it to `OnDelete`.
    Enroll {
        set: DaemonSetRef,
        uid: Uid,
        generation: i64,
        plan: PlanName,
        startup_taint: Option<String>,
    },
    /// Give a DaemonSet back as it was found.
    GiveBack { set: DaemonSetRef },
    /// Store the DaemonSet's revisions, and report which one the template with this key is.
    ReadTemplate { set: DaemonSetRef, key: Arc<str> },
    /// Report whether a pod of this revision could be made. `last` is when that was last asked.
    Rehearse { set: DaemonSetRef, key: Arc<str>, revision: RevisionId, last: Option<Timestamp> },
    /// A pod is missing: after a pause, and then ever more rarely, wake the controller from its
    /// back-off. `created` counts the pods seen so far, so that progress restarts the pause.
    Nudge { set: DaemonSetRef, created: u64 },
    /// Delete exactly this version of a daemon's pod.
    DeletePod(PodVersion),
    /// Turn exactly this version of a pod into one of another revision, which has this hash.
    PatchPod { pod: PodVersion, revision: RevisionId, hash: String, patch: Patch },
    /// Give exactly this version of a pod to the stand-in of the DaemonSet with this UID.
    LendPod { pod: PodVersion, owner: Uid },
    /// Keep exactly this version of a pod after all: give it back if it is lent, and set its count
    /// of patches. That shows it to be alive, and voids any request for it that is still under way.
    SparePod { pod: PodVersion, patches: u32 },
    /// Create a pod that pulls some of a revision's images onto a node, and runs nothing.
    PrePull {
        set: DaemonSetRef,
        uid: Uid,
        node: NodeName,
        revision: RevisionId,
        images: Vec<String>,
    },
    /// Remove the taint at this position, if it has this key.
    Untaint { node: NodeName, uid: Uid, index: usize, key: String },
    /// Remove the taint with this key from every node that a fresh list has, and report that.
    LiftTaint { key: String },
    /// Set the cordon and some annotations of exactly this version of a node.
    MarkNode {
        node: NodeName,
        uid: Uid,
        resource_version: ResourceVersion,
        cordoned: bool,
        annotations: BTreeMap<&'static str, Option<String>>,
    },
    /// Add (true) and remove (false) conditions of exactly this version of a node.
    SetConditions {
        node: NodeName,
        uid: Uid,
        resource_version: ResourceVersion,
        conditions: BTreeMap<&'static str, bool>,
    },
    /// Annotate a DaemonSet with how its rollout stands, and tell of that in a Kubernetes Event.
    Publish {
        set: DaemonSetRef,
        uid: Uid,
        json: String,
        state: String,
        message: String,
        warning: bool,
    },
    /// Report the digest of a ConfigMap, and each change to it.
    WatchConfigMap { namespace: String, name: String },
    /// Make a check of a rollout's phase, by position. `last` is when that was last answered.
    Check { plan: PlanName, phase: usize, check: usize, round: Round, last: Option<Timestamp> },
    /// Report what Postgres has of this plan in another cluster. `last` is when that was last read.
    AskCluster { plan: PlanName, cluster: String, last: Option<Timestamp> },
    /// Report the pods on a node, and each change to them.
    WatchWorkloads { claim: ClaimId, node: NodeName },
    /// Evict a pod, and report if that can never be done.
    Evict { claim: ClaimId, namespace: String, name: String, uid: Uid },
    /// Report the kubelet's next heartbeat.
    AwaitHeartbeat { claim: ClaimId, node: NodeName },
    /// Read a node and the witnessed pods afresh, look for any other pod of `sets` there, and report
    /// if all is as witnessed. That counts only for the stage that the claim has been in `since`.
    Confirm {
        claim: ClaimId,
        since: Timestamp,
        node: NodeName,
        sets: Vec<DaemonSetRef>,
        witness: Witness,
    },
}

impl Action {
    pub(crate) fn delete(pod: &Pod) -> Self {
        Self::DeletePod(pod.into())
    }

    pub(crate) fn patch(pod: &Pod, to: &Revision, patch: Patch) -> Self {
        Self::PatchPod {
            pod: pod.into(),
            revision: to.id.clone(),
            hash: to.hash_label().into(),
            patch,
        }
    }

    pub(crate) fn lend(pod: &Pod, set: &DaemonSet) -> Self {
        Self::LendPod { pod: pod.into(), owner: set.uid.clone() }
    }

    pub(crate) fn spare(pod: &Pod) -> Self {
        Self::SparePod { pod: pod.into(), patches: pod.patches + 1 }
    }
}
