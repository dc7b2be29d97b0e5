//! A rollout that comes after the same change in another cluster: what it changes, and whether
//! that cluster has finished it.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use jiff::Timestamp;

use crate::{
    Reason, State,
    claim::Target,
    names::{DaemonSetRef, RevisionId},
    plan::{HeldBack, Plan},
    revision::{Revision, Template},
    upgrade::Upgrade,
};

/// What makes a revision in another cluster the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Match {
    /// The whole pod template.
    #[default]
    Template,
    /// Its images.
    Images,
}

/// The cluster that has to finish each change first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct After {
    /// Its name.
    pub cluster: String,
    /// What has to be the same there.
    pub same: Match,
}

/// A version of a plan or a node upgrade in another cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Upstream {
    /// Its number there.
    pub version: u32,
    /// When it finished.
    pub finished_at: Option<Timestamp>,
    /// The failure that stops it now.
    pub failure: Option<Reason>,
    /// Of a plan: what its rules stand for.
    pub revisions: BTreeMap<DaemonSetRef, BTreeMap<RevisionId, Arc<Template>>>,
    /// The DaemonSets that were rolled back from those revisions.
    pub rolled_back: BTreeSet<DaemonSetRef>,
    /// Of a node upgrade: what its nodes become.
    pub target: Option<Target>,
    /// Of the newest: some of the versions before it, newest first.
    pub earlier: Vec<Upstream>,
}

/// What a rollout brings to its cluster.
pub(crate) enum Change<'a> {
    Revisions(Vec<(&'a DaemonSetRef, &'a Revision)>),
    Upgrade(&'a Upgrade),
}

impl<'a> Change<'a> {
    /// The revisions that the newest version gives some node, or has a rule for, and that the last
    /// good one did not. So a return to that version, by whatever means, is no change.
    pub fn of_plan(state: &'a State, plan: &'a Plan) -> Self {
        let (good, mut new) = (plan.last_good(), BTreeSet::new());
        for node in state.nodes.values() {
            for daemon in state.daemons(plan, node, plan.number()) {
                let set = &daemon.set.name;
                let given =
                    |version| plan.by_rules(set, &node.name, &node.facts, version).revision();
                new.extend(
                    given(plan.number()).filter(|id| Some(*id) != given(good)).map(|id| (set, id)),
                );
            }
        }
        // A rule that wins no node today may win many tomorrow.
        let is_in_force = |set: &&DaemonSetRef| !plan.newest.meaning.held_back.contains_key(*set);
        for (set, &joined) in plan.members.iter().filter(|(set, _)| is_in_force(set)) {
            let before = plan.version(good.max(joined));
            let before = match before.and_then(|version| version.meaning.held_back.get(set)) {
                None => before,
                Some(HeldBack::Version(source)) => plan.version(*source),
                Some(HeldBack::Pins { .. }) => None,
            };
            let known = before.map_or(&[][..], |version| version.revisions(set));
            let added = plan.newest.revisions(set).iter().filter(|id| !known.contains(id));
            new.extend(added.flatten().map(|id| (set, id)));
        }
        let found =
            new.into_iter().filter_map(|(set, id)| Some((set, state.catalog(set).get(id)?)));
        Self::Revisions(found.collect())
    }

    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Revisions(revisions) if revisions.is_empty())
    }
}

impl Upstream {
    fn has(&self, set: &DaemonSetRef, revision: &Revision, same: Match) -> bool {
        self.revisions.get(set).into_iter().flatten().any(|(id, theirs)| match same {
            Match::Template => *id == revision.id || theirs.json == revision.template.json,
            Match::Images => theirs.images == revision.template.images,
        })
    }

    /// Checks that it or an earlier version has finished this change, and that none since has
    /// failed on it or gone back from it. If not, says what is lacking there.
    pub(crate) fn has_finished(&self, change: &Change<'_>, same: Match) -> Result<(), String> {
        let versions: Vec<_> = [self].into_iter().chain(&self.earlier).collect();
        let mut lacking = None;
        for (at, version) in versions.iter().enumerate() {
            let is_undone = version.undone(change, same).is_some();
            if !is_undone && version.is(change, same).is_err() {
                continue;
            }
            let Err(cause) = version.is(change, same).and_then(|()| version.has_ended_well())
            else {
                let (later, before) = (&versions[..at], &versions[at + 1..]);
                return later.iter().try_for_each(|it| it.goes_on_from(change, same, before));
            };
            lacking.get_or_insert(cause);
            if is_undone || version.failure.is_some() {
                break;
            }
        }
        let nearest = versions.iter().find(|version| version.is(change, Match::Images).is_ok());
        lacking.map_or_else(|| nearest.unwrap_or(&self).is(change, same), Err)
    }

    /// Checks that it has not dropped this change for what there was `before`, as `helm rollback`
    /// does.
    fn goes_on_from(
        &self,
        change: &Change<'_>,
        same: Match,
        before: &[&Self],
    ) -> Result<(), String> {
        let Change::Revisions(revisions) = change else { return Ok(()) };
        let is_back = |(set, revision): &&(&DaemonSetRef, &Revision)| {
            let was_there = |id| {
                before.iter().any(|old| old.revisions.get(*set).is_some_and(|r| r.contains_key(id)))
            };
            let mut present = self.revisions.get(*set).into_iter().flat_map(BTreeMap::keys);
            !self.has(set, revision, same) && present.all(was_there)
        };
        revisions.iter().find(is_back).map_or(Ok(()), |(set, _)| {
            Err(format!("its version {} took {set} back to what it had before", self.version))
        })
    }

    /// Checks that this very version has the change.
    fn is(&self, change: &Change<'_>, same: Match) -> Result<(), String> {
        match change {
            Change::Revisions(revisions) => {
                revisions.iter().try_for_each(|(set, revision)| self.is_on(set, revision, same))
            }
            Change::Upgrade(upgrade) => self.is_round_of(upgrade),
        }
    }

    fn has_ended_well(&self) -> Result<(), String> {
        match (&self.failure, self.finished_at) {
            (Some(failure), _) => Err(format!("its version {} failed: {failure}", self.version)),
            (None, None) => Err(format!("its version {} has not finished", self.version)),
            (None, Some(_)) => Ok(()),
        }
    }

    fn is_on(&self, set: &DaemonSetRef, revision: &Revision, same: Match) -> Result<(), String> {
        let (version, images) = (self.version, revision.template.images.join(", "));
        if self.rolled_back.contains(set) {
            Err(format!("{set} was rolled back there"))
        } else if self.has(set, revision, same) {
            Ok(())
        } else if self.has(set, revision, Match::Images) {
            Err(format!(
                "its version {version} has {set} with {images} in another template; if the \
                 clusters differ on purpose, set rollout.after.match to Images"
            ))
        } else {
            Err(format!("its version {version} does not have {set} with {images}"))
        }
    }

    fn is_round_of(&self, upgrade: &Upgrade) -> Result<(), String> {
        let (version, target) = (self.version, &upgrade.spec.target);
        if self.target.as_ref() != Some(target) {
            return Err(format!("its version {version} does not have the target {target}"));
        }
        // One round of reboots looks like the next, so each there clears only one here.
        let last = upgrade.earlier.iter().filter_map(|(_, rollout)| rollout.finished_at).max();
        if !target.has_facts() && self.finished_at.is_some() && self.finished_at < last {
            return Err(format!("its version {version} is from before the last round here"));
        }
        Ok(())
    }

    /// A DaemonSet whose part in this change was rolled back there.
    pub(crate) fn undone<'a>(&self, change: &Change<'a>, same: Match) -> Option<&'a DaemonSetRef> {
        let Change::Revisions(revisions) = change else { return None };
        let mut tried = revisions.iter().filter(|(set, revision)| self.has(set, revision, same));
        tried.find(|(set, _)| self.rolled_back.contains(*set)).map(|(set, _)| *set)
    }
}
