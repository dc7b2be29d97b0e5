//! The record of one rollout, of a plan's version or of a node upgrade's.

use std::{collections::BTreeMap, sync::LazyLock};

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::{
    Invalid, Reason,
    names::NodeName,
    policy::{CONSENT_PHASE, Phase, RolloutPolicy},
};

/// A person's word on a rollout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Signature {
    /// Their token's name.
    pub by: String,
    /// When.
    pub at: Timestamp,
    /// What they said.
    pub comment: String,
}

/// What people have said of a rollout. Only the API writes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Orders {
    /// By phase, each from another person.
    pub approvals: BTreeMap<String, Vec<Signature>>,
    /// The failed nodes that are not to hold it up.
    pub set_aside: BTreeMap<NodeName, Signature>,
    /// How often it has been resumed. A failure stops it only until the next time.
    pub resumes: u32,
    /// When its failed nodes were last given another try.
    pub retried_at: Option<Timestamp>,
    /// When each node that was set aside with its old pod was last given another.
    pub recalled: BTreeMap<NodeName, Timestamp>,
}

impl Orders {
    /// Has these nodes, which were set aside, tried again.
    pub fn recall(&mut self, nodes: &[NodeName], at: Timestamp) {
        self.set_aside.retain(|node, _| !nodes.contains(node));
        self.recalled.extend(nodes.iter().map(|node| (node.clone(), at)));
    }

    /// How many have approved a phase.
    pub fn approvals_of(&self, phase: &str) -> u32 {
        self.approvals.get(phase).map_or(0, |given| given.len() as u32)
    }
}

/// Where the present phase is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    /// Not yet open.
    #[default]
    Closed,
    /// Nodes are entering it, since this time.
    Open(Timestamp),
    /// Its nodes have been healthy since this time, and are being watched.
    Soaking(Timestamp),
}

/// A failure that stopped a rollout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    /// What failed.
    pub reason: Reason,
    /// [`Orders::resumes`] at the time.
    pub resumes: u32,
}

/// The digest of a ConfigMap when a revision that uses it came into use, and now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Content {
    /// Then.
    pub pinned: Option<String>,
    /// Now. It has none if it does not exist.
    pub present: Option<String>,
    /// The template whose own it was then, if nothing else used it.
    pub of_latest: Option<crate::names::RevisionId>,
}

/// How far a rollout has come. Only the reconciler writes it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Course {
    /// How many nodes it concerned when it started. Percentages are fixed by this and the next.
    pub nodes: u32,
    /// How many of them it changes.
    pub changing: u32,
    /// The position of the present phase.
    pub phase: usize,
    /// Where that is.
    pub step: Step,
    /// For how long earlier phases were open.
    pub worked: SignedDuration,
    /// The last phase for which people were asked for their approval.
    pub asked: Option<String>,
    /// The last failure that stopped it.
    pub failure: Option<Failure>,
    /// When people were last told that a hotfix fails. That covers every try made until then.
    pub hotfix_failed_at: Option<Timestamp>,
    /// The same for failures that are not blamed on it, and have brought it to a halt.
    pub stuck_at: Option<Timestamp>,
    /// The ConfigMaps of the revisions in use, by `NAMESPACE/NAME`.
    pub config_maps: BTreeMap<String, Content>,
}

/// A rollout.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Rollout {
    /// The number of its version, which is also its ID. They go on from a deleted one of its name.
    pub number: u32,
    /// What made the version.
    pub cause: String,
    /// When.
    pub created_at: Timestamp,
    /// When its last phase ended.
    pub finished_at: Option<Timestamp>,
    /// What people have said.
    pub orders: Orders,
    /// Absent until it has started.
    pub course: Option<Course>,
}

impl Rollout {
    /// The failure that stops it now.
    pub fn failure(&self) -> Option<&Reason> {
        let failure = self.course.as_ref()?.failure.as_ref()?;
        (failure.resumes == self.orders.resumes).then_some(&failure.reason)
    }

    /// Whether the phase at this position is over.
    pub fn has_passed(&self, phase: usize) -> bool {
        self.finished_at.is_some() || self.course.as_ref().is_some_and(|c| c.phase > phase)
    }
}

/// What is remembered of the last rollout of a plan or node upgrade that was deleted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deleted {
    /// Its ID.
    pub number: u32,
    /// Whether it had finished.
    pub finished: bool,
}

/// A node's place in a rollout.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    /// The version that it follows.
    pub version: u32,
    /// The position of the phase in which it was changed, if it was.
    pub phase: Option<usize>,
    /// In a node upgrade: it has been seen healthy at the target.
    pub done: bool,
}

/// One version of a plan or of a node upgrade, as the phase engine sees it.
#[derive(Clone, Copy, Debug)]
pub struct Entry<'a> {
    /// Its record.
    pub rollout: &'a Rollout,
    /// Its policy.
    pub policy: &'a RolloutPolicy,
    /// Whether it skips phases and windows.
    pub is_rollback: bool,
}

impl<'a> Entry<'a> {
    /// The phases that it goes through.
    pub fn phases(&self) -> &'a [Phase] {
        static ROLLBACK: LazyLock<Phase> =
            LazyLock::new(|| Phase { name: "rollback".into(), ..Phase::default() });
        if self.is_rollback { std::slice::from_ref(&ROLLBACK) } else { &self.policy.phases }
    }

    /// An estimate of the time left, once `done` nodes have shown its pace. It leaves out waits for
    /// people and windows.
    pub fn time_left(&self, done: u32, now: Timestamp) -> Option<SignedDuration> {
        let course = self.rollout.course.as_ref().filter(|_| self.rollout.finished_at.is_none())?;
        let (open, soaked) = match course.step {
            Step::Closed => Default::default(),
            Step::Open(since) => (now.duration_since(since), SignedDuration::ZERO),
            Step::Soaking(since) => (SignedDuration::ZERO, now.duration_since(since)),
        };
        let each = (course.worked + open).checked_div(done.cast_signed())?;
        let work = each.checked_mul(course.changing.saturating_sub(done).cast_signed())?;
        let phases = &self.phases()[course.phase..];
        Some(
            work + phases.iter().map(|p| p.soak).sum::<SignedDuration>()
                - soaked.min(phases[0].soak),
        )
    }

    /// Whether the phase at this position has a soak that is not over.
    pub fn is_soaking(&self, phase: usize) -> bool {
        !self.rollout.has_passed(phase)
            && self.phases().get(phase).is_some_and(|p| !p.soak.is_zero())
    }
}

/// The versions of a plan or of a node upgrade.
#[derive(Clone, Debug)]
pub struct History<'a> {
    /// The newest.
    pub newest: Entry<'a>,
    /// The others, oldest first.
    pub earlier: Vec<Entry<'a>>,
    /// Who paused it.
    pub paused_by: Option<&'a str>,
    /// The rollout that had its name before all of these.
    pub deleted: Option<Deleted>,
}

impl<'a> History<'a> {
    /// The last of `versions` that weakened no approvals without them. A weakening that was never
    /// approved does not come into force by being superseded.
    fn in_force(versions: impl Iterator<Item = Entry<'a>>) -> Option<&'a RolloutPolicy> {
        let last = versions.reduce(|in_force, version| {
            let given = version.rollout.orders.approvals_of(CONSENT_PHASE);
            if given >= in_force.policy.consent_for(version.policy) { version } else { in_force }
        });
        last.map(|version| version.policy)
    }

    /// The policy that a next version is compared with.
    pub fn policy_in_force(&self) -> &'a RolloutPolicy {
        Self::in_force(self.earlier.iter().copied().chain([self.newest]))
            .unwrap_or(self.newest.policy)
    }

    /// The policy that the newest version is compared with.
    pub(crate) fn policy_before_newest(&self) -> Option<&'a RolloutPolicy> {
        Self::in_force(self.earlier.iter().copied())
    }

    /// How many approvals the newest version needs because it weakens those that were in force.
    pub fn consent_needed(&self) -> u32 {
        let before = self.policy_before_newest().filter(|_| !self.newest.is_rollback);
        before.map_or(0, |policy| policy.consent_for(self.newest.policy))
    }

    /// Checks that `phase` can be approved in the rollout with this ID, and returns its exact name.
    pub fn approvable(&self, phase: &str, id: Option<u32>) -> Result<&str, Invalid> {
        let (newest, number) = (self.newest, self.newest.rollout.number);
        match id {
            Some(id) if id > number => {
                return Err(Invalid(format!("there is no rollout {id}; the newest is {number}")));
            }
            Some(id) if self.deleted.is_some_and(|deleted| id <= deleted.number) => {
                return Err(Invalid(format!("rollout {id} was deleted; the newest is {number}")));
            }
            Some(id) if id < number => {
                let cause = &newest.rollout.cause;
                return Err(Invalid(format!("rollout {id} was superseded by {number} ({cause})")));
            }
            _ => {}
        }
        let position = |entry: &Entry<'_>| {
            entry.phases().iter().position(|known| known.name.eq_ignore_ascii_case(phase))
        };
        let is_consent = phase.eq_ignore_ascii_case(CONSENT_PHASE) && self.consent_needed() > 0;
        let name = match position(&newest) {
            None if is_consent => CONSENT_PHASE,
            None => {
                let known: Vec<_> = newest.phases().iter().map(|p| p.name.as_str()).collect();
                let known = known.join(", ");
                return Err(Invalid(format!(
                    "rollout {number} has no phase {phase:?}, only {known}"
                )));
            }
            Some(at) if newest.rollout.has_passed(at) => {
                return Err(Invalid(format!("the phase {phase} of rollout {number} has finished")));
            }
            Some(at) if newest.phases()[at].approvals == 0 => {
                return Err(Invalid(format!("the phase {phase} needs no approval")));
            }
            Some(at) => &newest.phases()[at].name,
        };
        // The approver may have been looking at that one.
        let mut superseded =
            self.earlier.iter().rev().take_while(|e| e.rollout.finished_at.is_none());
        let was_waiting =
            |e: &&Entry<'_>| is_consent || position(e).is_some_and(|at| !e.rollout.has_passed(at));
        let none_has_finished = self.earlier.iter().all(|e| e.rollout.finished_at.is_none());
        let cut_short = self.deleted.filter(|deleted| !deleted.finished && none_has_finished);
        let waiting = superseded.find(was_waiting).map(|entry| entry.rollout.number);
        match waiting.or(cut_short.map(|deleted| deleted.number)) {
            Some(other) if id.is_none() => Err(Invalid(format!(
                "rollout {number} ({}) superseded {other} before the phase {phase} had finished. Look at \
                 what it changes, and approve it with --rollout {number}",
                newest.rollout.cause
            ))),
            _ => Ok(name),
        }
    }
}
