//! The record that a node is being updated.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Reason,
    names::{DaemonSetRef, RevisionId, Uid},
    observed::Pod,
};

/// What a slot costs, and what it allows. Only the last two may take down a ready pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Charge {
    /// The node failed, and was set aside.
    Aside,
    /// Its pods were not ready, so nothing is lost, and a failure is not blamed on the revision.
    Free,
    /// It had been updated, and fell ill before the rollout finished.
    Relapse,
    /// The node is claimed.
    Claim,
    /// One of `maxUnavailable`.
    Budget,
}

/// A node that is being updated. Only evidence that its pods are available ends that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Slot {
    /// What it costs.
    pub charge: Charge,
    /// The plan's newest version when pods were last chosen for replacement.
    pub rollout: u32,
    /// When pods were last chosen under it. An order to set the node aside from before is spent.
    pub taken_at: Timestamp,
    /// When the progress deadline began to run. It does not while the node is claimed or in
    /// someone else's maintenance.
    pub since: Option<Timestamp>,
    /// Whether the node was Ready then, so that losing that is a failure.
    pub was_ready: bool,
    /// Whether a hotfix was the cause.
    pub hotfix: bool,
    /// Those pods, with how often each had been patched. However healthy a late watch shows one
    /// to be, it is no evidence until it has been patched again.
    pub doomed: BTreeMap<Uid, u32>,
    /// For each daemon that is being replaced, the version whose rules gave it the pod that it had.
    /// One that has outlived its node's facts, or a hotfix, has none.
    #[serde(default)]
    pub came_from: BTreeMap<DaemonSetRef, u32>,
    /// What was given up, in time to keep the old pods.
    pub given_up: Option<GivenUp>,
}

/// Revisions that are not tried on a node again until someone says so.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GivenUp {
    /// Those revisions.
    pub revisions: BTreeSet<RevisionId>,
    /// What failed. No pod is left to show it.
    pub failure: Reason,
    /// When. Only a later retry counts.
    pub at: Timestamp,
}

impl Slot {
    /// Whether `pod` is to be replaced. One that cost nothing to replace is spared if it recovers.
    pub fn dooms(&self, pod: &Pod) -> bool {
        self.doomed.get(&pod.uid) == Some(&pod.patches)
            && (self.charge >= Charge::Claim || !pod.is_ready())
    }
}
