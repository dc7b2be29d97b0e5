//! Compact summaries of Kubernetes objects: only what decisions depend on.

use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};

use crate::{
    Reason,
    marks::{DRAINING, MAINTENANCE},
    names::{CLAIM_ANNOTATION, DaemonSetRef, NodeName, ResourceVersion, RevisionId, Uid},
    placement::{Placement, Taint},
    selector::{Facts, Labels, Requirement},
};

/// The taints with which autoscalers announce that they are removing a node.
const REMOVAL_TAINTS: [&str; 2] = ["ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted"];

/// A condition of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Condition {
    /// Its type.
    pub kind: String,
    /// Its status is `True`.
    pub holds: bool,
    /// Lockstep set it.
    pub ours: bool,
}

/// Why a node is out of service by someone else's doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Absence {
    /// It is being worked on or removed, by this sign.
    Maintenance(String),
    /// It is shutting down.
    Shutdown,
}

impl From<Absence> for Reason {
    fn from(absence: Absence) -> Self {
        match absence {
            Absence::Maintenance(sign) => Self::InMaintenance { sign },
            Absence::Shutdown => Self::ShuttingDown,
        }
    }
}

/// A Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Its name.
    pub name: NodeName,
    /// Its UID, which changes when it registers again.
    pub uid: Uid,
    /// The version that this summary is of.
    pub resource_version: ResourceVersion,
    /// What selectors test.
    pub facts: Facts,
    /// Its `/etc/machine-id`.
    pub machine_id: Option<uuid::Uuid>,
    /// When it registered.
    pub created_at: Timestamp,
    /// Changes with every boot.
    pub boot_id: String,
    /// Its `Ready` condition is `True`.
    pub ready: bool,
    /// `spec.unschedulable`.
    pub cordoned: bool,
    /// Those of its annotations that [`crate::marks`] reads.
    pub annotations: Labels,
    /// Its other conditions: those that are `True`, and those that we might set.
    pub conditions: Vec<Condition>,
    /// Its kubelet says that it is shutting down.
    pub shutting_down: bool,
    /// It has been deleted, and a finalizer keeps it.
    pub deleted: bool,
    /// Its taints.
    pub taints: Vec<Taint>,
}

impl Node {
    /// Whether it takes no workloads, for any cause.
    pub fn is_down(&self) -> bool {
        !self.ready || self.cordoned || self.absence().is_some()
    }

    /// The claim that Lockstep cordoned it for, as annotated.
    pub fn cordoned_for(&self) -> Option<&str> {
        self.annotations.get(CLAIM_ANNOTATION).map(String::as_str)
    }

    /// Whether someone else says that it has this condition.
    pub fn has_foreign_condition(&self, kind: &str) -> bool {
        self.conditions.iter().any(|c| c.holds && !c.ours && c.kind.eq_ignore_ascii_case(kind))
    }

    /// Why it is out of service, by the signs that need no configuration.
    pub fn absence(&self) -> Option<Absence> {
        if self.shutting_down || self.has_foreign_condition("GracefulNodeShutdownInProgress") {
            return Some(Absence::Shutdown);
        }
        let condition = [MAINTENANCE, DRAINING].into_iter().find(|c| self.has_foreign_condition(c));
        let taint =
            || REMOVAL_TAINTS.into_iter().find(|key| self.taints.iter().any(|t| t.key == *key));
        let sign = condition.or_else(taint).or(self.deleted.then_some("deletionTimestamp"));
        sign.map(|sign| Absence::Maintenance(sign.into()))
    }
}

/// Where a pod is in its life.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Health {
    /// Lockstep's gate keeps it from being scheduled.
    Gated,
    /// The scheduler has not placed it, with its explanation if it has given up for now.
    Unscheduled(Option<Arc<str>>),
    /// On its node, and not ready.
    #[default]
    Starting,
    /// A container is in a state that waiting will hardly mend, such as `CrashLoopBackOff`.
    Failing(Arc<str>),
    /// Ready, since the time that its kubelet gave.
    Ready(Timestamp),
    /// Succeeded or Failed. The controller replaces it.
    Finished,
    /// It has been deleted.
    Terminating,
}

/// A container of a pod.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Container {
    /// Its name.
    pub name: Arc<str>,
    /// The image that the pod's spec gives it.
    pub image: Arc<str>,
    /// Its ID, which changes when it restarts.
    pub id: Arc<str>,
}

/// A pod of a DaemonSet.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pod {
    /// Its controller.
    pub daemon_set: DaemonSetRef,
    /// The node that it is on, or was made for.
    pub node: NodeName,
    /// Its name.
    pub name: Arc<str>,
    /// Its UID.
    pub uid: Uid,
    /// The version that this summary is of.
    pub resource_version: ResourceVersion,
    /// Its `controller-revision-hash`.
    pub hash: Arc<str>,
    /// The revision that the webhook swapped in, if it did.
    pub revision: Option<RevisionId>,
    /// Whether it has been bound to its node.
    pub scheduled: bool,
    /// How it is.
    pub health: Health,
    /// Its regular containers that have been created.
    pub containers: Vec<Container>,
    /// How often Lockstep has patched it.
    pub patches: u32,
    /// It has a stand-in for a controller, so that the DaemonSet's own starts another beside it.
    pub lent: bool,
    /// It is no daemon, and only pulls the images of this revision. It is Ready when it has.
    pub pulls: Option<RevisionId>,
    /// When we first saw its present health. Our own clock can't be skewed against us.
    pub seen_since: Timestamp,
}

impl Pod {
    /// Whether it is serving.
    pub fn is_ready(&self) -> bool {
        matches!(self.health, Health::Ready(_))
    }

    /// Whether it runs, or will with no help.
    pub fn is_live(&self) -> bool {
        !matches!(self.health, Health::Gated | Health::Finished | Health::Terminating)
    }
}

/// A DaemonSet that is not being deleted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DaemonSet {
    /// Its namespace and name.
    pub name: DaemonSetRef,
    /// Its UID.
    pub uid: Uid,
    /// `metadata.generation`.
    pub generation: i64,
    /// Changes when the template does, or the DaemonSet is reinstalled.
    pub template_key: Arc<str>,
    /// The nodes that its present template chooses.
    pub placement: Placement,
    /// What its pods' labels must be.
    pub selector: Vec<Requirement>,
    /// Its update strategy is `OnDelete`.
    pub on_delete: bool,
    /// `minReadySeconds`.
    pub min_ready: SignedDuration,
    /// The plan that it is annotated with.
    pub plan: Option<String>,
    /// The startup taint that it is annotated with.
    pub startup_taint: Option<String>,
    /// What it is annotated with of that plan's rollout.
    pub published: Option<String>,
}

impl DaemonSet {
    /// Whether its controller would keep a pod with these labels.
    pub fn selects(&self, labels: &Labels) -> bool {
        self.selector.iter().all(|requirement| requirement.matches(labels))
    }
}

/// Any pod on a node that is being drained.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Workload {
    /// Its namespace.
    pub namespace: String,
    /// Its name.
    pub name: String,
    /// Its UID.
    pub uid: Uid,
    /// The kind and name of its controller, if it has one. Any kind outside `apps/v1` has its API
    /// version before it, since other projects have a `DaemonSet` too.
    pub controller: Option<(String, String)>,
    /// It mirrors a static pod.
    pub mirror: bool,
    /// It has an emptyDir volume.
    pub empty_dir: bool,
    /// Succeeded or Failed.
    pub finished: bool,
    /// It has been deleted or evicted.
    pub terminating: bool,
}

/// How the API server met the last of the questions that it is asked every few seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Contact {
    /// It answered.
    #[default]
    Answers,
    /// With this error. If that lasts, the watches get it too.
    Fails(String),
    /// Not at all. A watch can be as silent for long before it counts as lost.
    Silent,
}
