//! What a decision reports.

use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    Reason,
    ledger::Ledger,
    names::{ClaimId, DaemonSetRef, NodeName, PlanName, RevisionId, Uid},
};

/// How a rollout stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum RolloutState {
    /// There is more to do.
    #[default]
    Progressing,
    /// Its present phase waits for people.
    NeedsApproval,
    /// A person paused it with more to do.
    Paused,
    /// A failure has stopped it.
    Failed,
    /// Its nodes are going back to an earlier version.
    RollingBack,
    /// They have, and what failed is not being tried again.
    RolledBack,
    /// Every node that can is as planned, and ready.
    Finished,
}

/// Why a node lacks a ready pod of one of a plan's DaemonSets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Cause {
    /// Its pod is being replaced.
    Updating,
    /// Its pod is failing on the planned revision.
    Failing,
    /// A tool has claimed it.
    Claimed,
    /// It is in someone else's maintenance.
    Maintenance,
    /// It is shutting down.
    Shutdown,
    /// It is not Ready.
    NotReady,
    /// None of those: its pod is starting, gated or not scheduled.
    Other,
}

/// How one plan or node upgrade stands.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RolloutStatus {
    /// The version that this is of.
    pub version: u32,
    /// The DaemonSets as they were: UID and generation.
    pub seen: BTreeMap<DaemonSetRef, (Uid, i64)>,
    /// In a word.
    pub state: RolloutState,
    /// The nodes that it concerns.
    pub nodes: u32,
    /// Those with nothing left to do.
    pub done: u32,
    /// How many nodes each phase has changed or is changing.
    pub entered: Vec<u32>,
    /// Slots of `maxUnavailable` in use.
    pub slots: u32,
    /// How many there are.
    pub slot_limit: u32,
    /// What each other node waits for.
    pub waits: BTreeMap<NodeName, Reason>,
    /// The nodes that lack a ready pod, by cause.
    pub unavailable: BTreeMap<Cause, Vec<NodeName>>,
    /// What holds up the whole of it, or what failed.
    pub reasons: Vec<Reason>,
    /// What is amiss, and holds nothing up.
    pub warnings: Vec<Reason>,
    /// In a node upgrade, the node whose claim would be granted next.
    pub next: Option<NodeName>,
}

/// The reasons for all that waits.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Status {
    /// What keeps Lockstep from acting on the cluster.
    pub cluster: Vec<Reason>,
    /// Whether the API server is known to call the webhooks as the plans need.
    pub is_guarded: bool,
    /// Each plan and node upgrade.
    pub rollouts: BTreeMap<PlanName, RolloutStatus>,
    /// Each open claim that waits.
    pub claims: BTreeMap<ClaimId, Vec<Reason>>,
    /// Each node that still has a startup taint.
    pub gated: BTreeMap<NodeName, Reason>,
    /// The use of the budgets, if there was a claim or an upgrade to count it for.
    pub ledger: Option<Ledger>,
}

impl Status {
    /// Whether the cluster could not be seen, so that the rest is at best from before.
    pub fn is_stale(&self) -> bool {
        self.cluster.iter().any(Reason::is_lack_of_sync)
    }

    /// How a rollout stands, if that is fresh enough to act on.
    pub fn fresh_rollout(&self, name: &str) -> Option<&RolloutStatus> {
        self.rollouts.get(name).filter(|_| !self.is_stale())
    }

    /// Goes on showing how things `last` stood, but offers no node on the strength of that.
    pub fn carry_over(&mut self, last: &Self) {
        (self.rollouts, self.gated) = (last.rollouts.clone(), last.gated.clone());
        self.rollouts.values_mut().for_each(|rollout| rollout.next = None);
    }
}

/// What only a cluster's leader knows, and the other replicas need in order to answer as it does.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Bulletin {
    /// The outcome of its last pass.
    pub status: Arc<Status>,
    /// The key of each DaemonSet's template, and the revision that this is.
    pub templates: BTreeMap<DaemonSetRef, (Arc<str>, RevisionId)>,
}
