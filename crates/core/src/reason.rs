//! Why something waits, or why it ended. Every interface shows these same reasons.

use std::{fmt::Display, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use strum::IntoStaticStr;

use crate::{
    names::{BudgetName, ClaimId, DaemonSetRef, NodeName, PlanName},
    position::Mismatch,
};

/// A variant's name is its stable code, its fields are the details, and its text is for people.
#[allow(missing_docs, reason = "the text of each variant documents it")]
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error, IntoStaticStr)]
#[serde(tag = "code", rename_all_fields = "camelCase")]
pub enum Reason {
    // The cluster.
    #[error("Lockstep has not yet read the cluster's nodes, DaemonSets and pods in full")]
    NotSynced,
    #[error("nothing is decided while the database is unavailable: {error}")]
    DatabaseUnavailable { error: String },
    #[error(
        "the database {cause}, so nothing is decided and each node keeps what it runs. Give \
         Lockstep the right database, or run `lockstep recover`"
    )]
    DatabaseMismatch { cause: Mismatch },
    #[error("nothing is decided while the cluster can't be used: {error}")]
    ClusterUnreachable { error: String },
    #[error("the cluster's copy of the plans is out of date, and is being written again: {error}")]
    CopyFailing { error: String },
    #[error("the API server has not yet been seen to call Lockstep's webhook")]
    WebhookPending,
    #[error("a request to Kubernetes failed, and is being retried: {error}")]
    RequestFailed { error: String },

    // A plan.
    #[error("the DaemonSet {daemon_set} does not exist")]
    DaemonSetAbsent { daemon_set: DaemonSetRef },
    #[error("the template of {daemon_set} is being read")]
    ReadingTemplate { daemon_set: DaemonSetRef },
    #[error("the rollout was paused by {by}; `lockstep resume` lifts that")]
    Paused { by: String },
    #[error(
        "a failure has stopped the rollout; mend it and `lockstep resume`, or use `retry`, `set-aside` or `rollback`"
    )]
    Halted,
    #[error("a node is failing on the hotfix, so no other gets it; change the hotfix or delete it")]
    HotfixFailing,
    #[error("{by} froze the cluster: {reason}")]
    Frozen { by: String, reason: String },
    #[error("the next window of {of} opens at {opens}")]
    OutsideWindow { of: String, opens: Timestamp },
    #[error("the phase {phase} of {plan} has {given} of the {needed} approvals that open it")]
    NeedsApproval { plan: PlanName, phase: String, given: u32, needed: u32, rollout: u32 },
    #[error("this change of {plan} has to finish in {cluster} first: {cause}")]
    WaitingForCluster { plan: PlanName, cluster: String, cause: String },
    #[error("this change of {daemon_set} was rolled back in {cluster}")]
    RolledBackInCluster { daemon_set: DaemonSetRef, cluster: String },
    #[error("it comes after the phase {phase} of {plan}")]
    LaterPhase { plan: PlanName, phase: String },
    #[error("the phase {phase} soaks until {until:.0}")]
    Soaking { phase: String, until: Timestamp },
    #[error("the check {check} is being made")]
    Checking { check: String },
    #[error("the check {check} has not passed: {cause}")]
    CheckBlocked { check: String, cause: String },
    #[error("the check {check} failed: {cause}")]
    CheckFailed { check: String, cause: String },
    #[error("{daemon_set} was rolled back, and stays so until it changes or `lockstep retry`")]
    HeldBack { daemon_set: DaemonSetRef },
    #[error(
        "the ConfigMap {config_map}, which the pinned revision {revision} uses, has changed since it was pinned"
    )]
    ConfigMapChanged { config_map: String, revision: String },
    #[error(
        "the ConfigMap {config_map}, which the pinned revision {revision} needs, does not exist"
    )]
    ConfigMapMissing { config_map: String, revision: String },

    // A node in a plan.
    #[error("all {limit} of the rollout's slots (maxUnavailable) are in use")]
    NoSlot { limit: u32 },
    #[error("{daemon_set} is being updated: {cause}")]
    Updating { daemon_set: DaemonSetRef, cause: String },
    #[error("{daemon_set} is not available: {cause}")]
    DaemonUnavailable { daemon_set: DaemonSetRef, cause: String },
    #[error("pod {pod} of {daemon_set} is failing on {node}: {cause}")]
    PodFailing { daemon_set: DaemonSetRef, node: NodeName, pod: Arc<str>, cause: Arc<str> },
    #[error("{daemon_set} was not available on {node} within the progress deadline: {cause}")]
    DeadlineExceeded { daemon_set: DaemonSetRef, node: NodeName, cause: String },
    #[error("no pod of {daemon_set} can be created on {node}: {cause}")]
    FailedCreate { daemon_set: DaemonSetRef, node: NodeName, cause: String },
    #[error("the node is pulling the new images of {daemon_set}: {images}")]
    Pulling { daemon_set: DaemonSetRef, images: String },
    #[error("{node} can't pull the new images of {daemon_set}, and keeps its pod: {cause}")]
    PullFailed { daemon_set: DaemonSetRef, node: NodeName, cause: Arc<str> },
    #[error(
        "a second pod of {daemon_set} can't start beside the first, since both use the host port {port}; use the strategy Recreate"
    )]
    HostPortShared { daemon_set: DaemonSetRef, port: String },
    #[error("the node is being drained for a daemon that needs it empty (claim {claim})")]
    Emptying { claim: ClaimId },
    #[error("{node} could not be drained for a daemon that needs it empty: {cause}")]
    DrainFailed { node: NodeName, cause: String },
    #[error("{daemon_set} is off while the node is held (claim {claim})")]
    Stopped { daemon_set: DaemonSetRef, claim: ClaimId },
    #[error("{daemon_set} has to be off while the node is held, and is being stopped")]
    Stopping { daemon_set: DaemonSetRef },
    #[error("{node} keeps the taint {taint} until its daemons are available: {cause}")]
    Gated { node: NodeName, taint: String, cause: String },
    #[error("{node} went NotReady after it was updated")]
    NodeFailed { node: NodeName },
    #[error("the upgrade of {node} failed: {cause}")]
    UpgradeFailed { node: NodeName, cause: String },
    #[error("the node failed, and was set aside by {by}")]
    SetAside { by: String },
    #[error("{daemon_set} is replaced once {after} is available")]
    WaitingForDaemon { daemon_set: DaemonSetRef, after: DaemonSetRef },
    #[error("the node has its turn in {plan}, and no tool has claimed it yet")]
    Unclaimed { plan: PlanName },
    #[error("the node is in someone else's maintenance ({sign})")]
    InMaintenance { sign: String },
    #[error("the node is shutting down")]
    ShuttingDown,
    #[error(
        "claim {claim} was abandoned, and left the node cordoned; `kubectl uncordon` lifts that"
    )]
    LeftCordoned { claim: String },
    #[error("the node is claimed by {holder} (claim {claim})")]
    Claimed { claim: ClaimId, holder: String },
    #[error("the node is not Ready")]
    NodeNotReady,
    #[error("{daemon_set} would get no new pod while the node has the taint {taint}")]
    Tainted { daemon_set: DaemonSetRef, taint: String },
    #[error("no rule for {daemon_set} matches the node; add one to the plan {plan}")]
    Unplanned { plan: PlanName, daemon_set: DaemonSetRef },
    #[error("the labels of revision {revision} don't fit the selector that {daemon_set} has now")]
    LabelsDontFit { daemon_set: DaemonSetRef, revision: String },
    #[error("revision {revision} of {daemon_set} can't be scheduled on the node: {cause}")]
    RevisionDoesntFit { daemon_set: DaemonSetRef, revision: String, cause: String },
    #[error("checking that a pod of {daemon_set} can be made from revision {revision}")]
    CheckingReplacement { daemon_set: DaemonSetRef, revision: String },
    #[error(
        "no pod of {daemon_set} can be made for revision {revision}, or from the present template that it starts as: {cause}"
    )]
    ReplacementImpossible { daemon_set: DaemonSetRef, revision: String, cause: String },

    // A queued claim.
    #[error("the budget {budget} allows {limit} claimed at once; claimed now: {nodes}")]
    BudgetFull { budget: BudgetName, limit: u32, nodes: String },
    #[error("the budget {budget} allows {limit} down at once; down now: {nodes}")]
    TooManyDown { budget: BudgetName, limit: u32, nodes: String },
    #[error(
        "the budget {budget} allows {limit} claimed at once in {domain:?}; claimed now: {nodes}"
    )]
    DomainFull { budget: BudgetName, domain: String, limit: u32, nodes: String },
    #[error(
        "the budget {budget} allows claims in {limit} of its domains at once; in use now: {domains}"
    )]
    TooManyDomains { budget: BudgetName, limit: u32, domains: String },
    #[error(
        "the next free slot is kept for claim {claim}, which later ones have overtaken for too long"
    )]
    Yielding { claim: ClaimId },
    #[error("{holder} has the node (claim {claim})")]
    NodeClaimed { claim: ClaimId, holder: String },
    #[error(
        "the node runs {pod}, and Lockstep has no other replica that is ready on a node in service"
    )]
    LastReplica { pod: String },
    #[error("the plan {plan} is updating the node's daemons")]
    BeingUpdated { plan: PlanName },
    #[error(
        "no rule for {daemon_set} would match the node at its target; add one to the plan {plan}"
    )]
    TargetUnplanned { plan: PlanName, daemon_set: DaemonSetRef },
    #[error(
        "the node follows version {followed} of the plan {plan}, which disagrees with version \
         {newest} about {daemon_set} at the target; the rollout has to reach the node first"
    )]
    VersionsDisagree { plan: PlanName, daemon_set: DaemonSetRef, followed: u32, newest: u32 },

    // A claim that is draining.
    #[error("the node is being cordoned")]
    Cordoning,
    #[error("waiting for pods to leave the node: {pods}")]
    Evicting { pods: String },
    #[error("pod {pod} may not be evicted yet: {cause}")]
    EvictionRefused { pod: String, cause: String },
    #[error("pod {pod} can't be evicted: {cause}")]
    EvictionImpossible { pod: String, cause: String },
    #[error("pod {pod} {cause}; remove it, or set drain.{setting} in the node's budgets")]
    NeedsConsent { pod: String, cause: String, setting: String },

    // A claim that is settling.
    #[error("the node {node} does not exist; release the claim with --replacement or --abandon")]
    NodeGone { node: NodeName },
    #[error("the node has not reached its target ({target}); --failed releases it without")]
    TargetNotReached { target: String },
    #[error("the kubelet has sent no heartbeat since the release")]
    NoHeartbeat,
    #[error("the node's state is being confirmed with the API server")]
    Confirming,
    #[error("Lockstep's marks are being taken off the node")]
    Uncordoning,

    // Why a claim ended, or began to settle.
    #[error("the lease ran out")]
    Expired,
    #[error("the holder said that the work failed")]
    WorkFailed,
    #[error("the holder gave the node back before it began any work")]
    Unused,
    #[error("it was released before it was held")]
    Withdrawn,
    #[error("the node was deleted before the claim was held")]
    NodeDeleted,
    #[error("the node upgrade {plan} was deleted before the claim was granted")]
    UpgradeDeleted { plan: PlanName },
    #[error("no daemon needs the node empty any more")]
    NoLongerNeeded,
    #[error("the drain did not finish within {timeout}")]
    DrainTimedOut { timeout: String },
    #[error("{by} abandoned it: {reason}")]
    Abandoned { by: String, reason: String },
    #[error("its holder claimed the node again (claim {claim})")]
    Reclaimed { claim: ClaimId },
}

impl Reason {
    /// Whether it passes within moments, with no help.
    pub fn is_momentary(&self) -> bool {
        matches!(
            self,
            Self::NotSynced
                | Self::WebhookPending
                | Self::ReadingTemplate { .. }
                | Self::CheckingReplacement { .. }
        )
    }

    /// Whether it says that the cluster may not be as it was last seen.
    pub fn is_lack_of_sync(&self) -> bool {
        matches!(self, Self::NotSynced | Self::ClusterUnreachable { .. })
    }

    /// Whether it tells of a node or a check that failed.
    pub fn is_failure(&self) -> bool {
        matches!(
            self,
            Self::PodFailing { .. }
                | Self::DeadlineExceeded { .. }
                | Self::FailedCreate { .. }
                | Self::PullFailed { .. }
                | Self::HostPortShared { .. }
                | Self::DrainFailed { .. }
                | Self::NodeFailed { .. }
                | Self::UpgradeFailed { .. }
                | Self::CheckFailed { .. }
                | Self::RolledBackInCluster { .. }
        )
    }

    /// Whether it defers a node: the rollout neither spends a slot on it nor waits for it.
    pub fn defers(&self) -> bool {
        matches!(
            self,
            Self::NodeNotReady
                | Self::InMaintenance { .. }
                | Self::ShuttingDown
                | Self::Tainted { .. }
        )
    }
}

/// Several reasons on one line.
pub fn sentence(reasons: &[Reason]) -> String {
    reasons.iter().map(ToString::to_string).collect::<Vec<_>>().join("; ")
}

/// The first few of a list, and how many more there are.
pub fn some_of<I>(items: I) -> String
where
    I: IntoIterator<Item: Display, IntoIter: ExactSizeIterator>,
{
    const SHOWN: usize = 5;
    let items = items.into_iter();
    let more = items.len().saturating_sub(SHOWN);
    let shown = items.take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match more {
        0 if shown.is_empty() => "none".into(),
        0 => shown,
        _ => format!("{shown} and {more} more"),
    }
}
