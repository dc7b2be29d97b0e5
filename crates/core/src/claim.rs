//! A tool's exclusive, leased right to disrupt a node.

use std::{collections::BTreeSet, fmt, sync::Arc};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    Reason,
    budget::Seat,
    names::{ClaimId, NodeName, PlanName},
    observed::Node,
    range::Version,
    selector::{Facts, Labels},
};

/// The holder and the owner of the claims that Lockstep makes for itself. No token has this name.
pub const OURSELVES: &str = "lockstep";

/// What a node will be when the work on it is done. The default asks for nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Target {
    /// Its kubelet's version.
    pub kubelet_version: Option<Version>,
    /// Its kernel's version.
    pub kernel_version: Option<Version>,
    /// Its container runtime's version.
    pub container_runtime_version: Option<Version>,
    /// Its operating system's name.
    pub os_image: Option<String>,
    /// Labels that it will have.
    pub labels: Labels,
    /// It will have booted again.
    pub reboot: bool,
}

impl Target {
    /// The facts of a node that has reached it.
    pub fn project(&self, facts: &Facts) -> Facts {
        let version = |present: &Version, target: &Option<Version>| match target {
            Some(target) if !present.is(target) => present.upgraded_to(target),
            _ => present.clone(),
        };
        Facts {
            labels: facts.labels.clone().into_iter().chain(self.labels.clone()).collect(),
            kubelet_version: version(&facts.kubelet_version, &self.kubelet_version),
            kernel_version: version(&facts.kernel_version, &self.kernel_version),
            container_runtime_version: version(
                &facts.container_runtime_version,
                &self.container_runtime_version,
            ),
            os_image: self.os_image.as_ref().unwrap_or(&facts.os_image).clone(),
        }
    }

    /// Each version that it names, after the node's present one.
    fn versions<'a>(
        &'a self,
        facts: &'a Facts,
    ) -> impl Iterator<Item = (&'a Version, &'a Version)> {
        let versions = [
            (&facts.kubelet_version, &self.kubelet_version),
            (&facts.kernel_version, &self.kernel_version),
            (&facts.container_runtime_version, &self.container_runtime_version),
        ];
        versions.into_iter().filter_map(|(present, target)| Some((present, target.as_ref()?)))
    }

    /// Whether it would take one of these versions back.
    pub(crate) fn is_behind(&self, facts: &Facts) -> bool {
        self.versions(facts).any(|(present, target)| present.is_above(target))
    }

    /// Whether it would leave these facts as they are.
    pub fn is_met(&self, facts: &Facts) -> bool {
        self.versions(facts).all(|(present, target)| present.is(target))
            && self.os_image.iter().all(|image| *image == facts.os_image)
            && self.labels.iter().all(|(key, value)| facts.labels.get(key) == Some(value))
    }

    /// Whether `node`, whose boot ID was `boot_id` before the work, has reached it.
    pub fn is_reached(&self, node: &Node, boot_id: &str) -> bool {
        self.is_met(&node.facts) && !(self.reboot && node.boot_id == boot_id)
    }

    /// Whether both ask for the same, however their versions are spelled.
    pub fn means(&self, other: &Self) -> bool {
        let implies = |a: &Self, b: &Self| b.is_met(&a.project(&Facts::default()));
        self.reboot == other.reboot && implies(self, other) && implies(other, self)
    }

    /// Whether it says anything of the node's facts.
    pub fn has_facts(&self) -> bool {
        *self != Self { reboot: self.reboot, ..Self::default() }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let versions = [
            ("kubeletVersion", &self.kubelet_version),
            ("kernelVersion", &self.kernel_version),
            ("containerRuntimeVersion", &self.container_runtime_version),
        ];
        let parts: Vec<_> = versions
            .iter()
            .filter_map(|(fact, version)| Some(format!("{fact}={}", version.as_ref()?)))
            .chain(self.os_image.iter().map(|image| format!("osImage={image}")))
            .chain(self.labels.iter().map(|(key, value)| format!("{key}={value}")))
            .chain(self.reboot.then(|| "reboot".into()))
            .collect();
        f.write_str(&parts.join(", "))
    }
}

/// How a holder gave a claim back.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "mode")]
pub enum Release {
    /// The work is done.
    Completed,
    /// The work failed, so the target no longer applies.
    Failed,
    /// No work was begun, so the target no longer applies, and nothing has failed.
    Unused,
    /// Someone decided to do without evidence.
    Abandon {
        /// Who.
        by: String,
        /// Why.
        reason: String,
    },
}

/// How a claim ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
    /// The node was seen to be healthy.
    Done,
    /// The holder never had the node.
    Cancelled,
    /// With no evidence. The node stays cordoned.
    Abandoned,
}

/// Where a claim is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// Waiting for the node and its budgets.
    #[default]
    Queued,
    /// Granted; being cordoned and drained.
    Draining,
    /// The holder may disrupt the node.
    Held,
    /// Waiting for evidence that the node and its daemons are healthy.
    Settling,
    /// Its end is decided. It keeps its slot until our cordon is seen to be gone.
    Closing(End),
    /// Over.
    Ended(End),
}

/// What was so when a claim was granted. What it says of the node is renewed when it is held.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Grant {
    /// When that was.
    pub at: Timestamp,
    /// The budgets that allowed it.
    pub seats: Vec<Seat>,
    /// The node's boot ID.
    pub boot_id: String,
    /// The daemons' containers. After a reboot, a status that still names one is out of date.
    pub containers: BTreeSet<Arc<str>>,
    /// Whether the node had yet to reach the target, so that reaching it is news.
    pub target_ahead: bool,
    /// Whether it took over from a claim that had disrupted the node and not yet settled.
    #[serde(default)]
    pub inherited: bool,
}

/// The part of a claim that only the reconciler writes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Progress {
    /// Where it is.
    pub stage: Stage,
    /// Since when.
    pub since: Timestamp,
    /// Its drain, if it asked for one, is over. While it is draining, daemons that must be off are next.
    pub drained: bool,
    /// Absent until it is granted.
    pub grant: Option<Grant>,
    /// Why it ended or began to settle, unless that was an ordinary release.
    pub causes: Vec<Reason>,
}

/// A claim.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// Its ID.
    pub id: ClaimId,
    /// Counts the claims in the order of their arrival.
    pub serial: i64,
    /// The node.
    pub node: NodeName,
    /// Who asked.
    pub holder: String,
    /// The name of the token that they asked with.
    pub owner: String,
    /// The node upgrade that it is a step of.
    pub upgrade: Option<PlanName>,
    /// For each point, it queues as if it had come an hour earlier.
    pub priority: i32,
    /// What the node will be.
    pub target: Target,
    /// How long the lease runs from each renewal.
    pub ttl: SignedDuration,
    /// Whether to evict the node's pods.
    pub drain: bool,
    /// Whether to wait if it can't be granted at once.
    pub queue: bool,
    /// When it was asked for.
    pub created_at: Timestamp,
    /// When the lease runs out.
    pub expires_at: Timestamp,
    /// When it ended.
    pub ended_at: Option<Timestamp>,
    /// How the holder gave it back.
    pub release: Option<Release>,
    /// The node that takes the place of a deleted one.
    pub replacement: Option<NodeName>,
    /// Counts the changes to the lease and the release, so that none is overlooked by a decision.
    pub intent: i64,
    /// What the reconciler has made of it.
    pub progress: Progress,
}

impl Claim {
    /// Its grant, while it has a slot.
    pub fn grant(&self) -> Option<&Grant> {
        self.progress.grant.as_ref().filter(|_| !matches!(self.progress.stage, Stage::Ended(_)))
    }

    /// Whether Lockstep made it, to replace a daemon on an empty node. It needs no lease.
    pub fn is_own(&self) -> bool {
        self.owner == OURSELVES && self.holder == OURSELVES
    }

    /// Whether it has emptied its node.
    pub fn has_drained(&self) -> bool {
        self.drain && self.progress.drained
    }

    /// Its place in the queue. A priority is a head start, so that no claim waits for ever.
    pub fn rank(&self) -> (Timestamp, i64) {
        (self.created_at - SignedDuration::from_hours(self.priority.into()), self.serial)
    }

    /// Whether this holder, with this token, may claim the node again without queueing.
    pub fn can_pass_to(&self, holder: &str, owner: &str) -> bool {
        self.progress.stage == Stage::Settling && self.holder == holder && self.owner == owner
    }

    /// Whether the holder still has it, and must renew it.
    pub fn is_leased(&self) -> bool {
        self.release.is_none()
            && matches!(self.progress.stage, Stage::Queued | Stage::Draining | Stage::Held)
    }

    /// Whether the holder may disrupt the node.
    pub fn is_held(&self) -> bool {
        self.is_leased() && self.progress.stage == Stage::Held
    }

    /// The node whose health ends it.
    pub fn subject(&self) -> &NodeName {
        self.replacement.as_ref().unwrap_or(&self.node)
    }

    /// Whether it began to settle because its lease ran out.
    pub fn has_expired(&self) -> bool {
        self.progress.causes.contains(&Reason::Expired)
    }

    /// The target, unless something other than finished work, such as expiry, has dropped it.
    pub fn standing_target(&self) -> Option<&Target> {
        let stands = self.progress.causes.is_empty()
            && !matches!(self.release, Some(Release::Failed | Release::Unused));
        stands.then_some(&self.target)
    }
}
