//! Which versions and revisions nothing can need any more. When in doubt, one is needed.

use std::collections::BTreeSet;

use jiff::Timestamp;

use crate::{
    State,
    names::{DaemonSetRef, RevisionId},
    plan::{HeldBack, Plan, Version},
    revision::Revision,
    rollout::History,
    upgrade::Upgrade,
};

/// So many of the newest versions of a plan, and revisions of a DaemonSet, stay at any age.
pub const ALWAYS_KEPT: usize = 10;
/// Bounds the work of one call. The next finds more.
const BATCH: usize = 100;

/// Versions that were superseded before `cutoff`, and that no decision depends on, oldest first.
pub fn spent_versions(plan: &Plan, cutoff: Timestamp) -> Vec<u32> {
    let (history, number) = (plan.history(), |version: &Version| version.rollout.number);
    let mut needed: BTreeSet<_> = (first_kept(&history, cutoff)..=plan.number())
        .chain(plan.follows.versions())
        .chain(plan.slots.values().flat_map(|slot| slot.came_from.values().copied()))
        .chain(plan.members.values().copied())
        .collect();
    // Newest first, since a version refers only to earlier ones.
    for version in plan.versions() {
        if needed.contains(&number(version)) {
            let sources = version.meaning.held_back.values().filter_map(|source| match source {
                HeldBack::Version(number) => Some(*number),
                HeldBack::Pins { .. } => None,
            });
            needed.extend(sources.chain(version.meaning.rollback_to));
        }
    }
    idle(history, |number| needed.contains(&number))
}

/// The same for a node upgrade, whose nodes need no earlier version.
pub fn spent_upgrade_versions(upgrade: &Upgrade, cutoff: Timestamp) -> Vec<u32> {
    let history = upgrade.history();
    let first_kept = first_kept(&history, cutoff);
    idle(history, |number| number >= first_kept)
}

/// The version from which on all are kept.
fn first_kept(history: &History<'_>, cutoff: Timestamp) -> u32 {
    let earlier = || history.earlier.iter().rev().map(|entry| entry.rollout);
    let all = || [history.newest.rollout].into_iter().chain(earlier());
    let limits = [
        // A rollback goes to it or to a later one, and an approval looks at all since.
        earlier().find(|rollout| rollout.finished_at.is_some()),
        // Of those made before the cutoff, the newest was still in force after it.
        all().find(|rollout| rollout.created_at < cutoff),
        all().take(ALWAYS_KEPT).last(),
    ];
    limits.into_iter().map(|limit| limit.map_or(0, |rollout| rollout.number)).min().unwrap_or(0)
}

/// A batch of the earlier versions that are not needed. Whether a version may weaken approvals
/// depends on those before it, and a gap must not change that.
fn idle(mut history: History<'_>, is_needed: impl Fn(u32) -> bool) -> Vec<u32> {
    let numbers: Vec<_> = history.earlier.iter().map(|entry| entry.rollout.number).collect();
    let in_force = history.policy_before_newest();
    let mut is_idle = |number: &u32| {
        let mut without = history.clone();
        without.earlier.retain(|entry| entry.rollout.number != *number);
        let is_idle = without.policy_before_newest() == in_force;
        if is_idle {
            history = without;
        }
        is_idle
    };
    let unneeded = numbers.into_iter().filter(|&number| !is_needed(number));
    unneeded.filter(|number| is_idle(number)).take(BATCH).collect()
}

/// Revisions of a managed DaemonSet from before `cutoff` that nothing names or runs, and that
/// `image=` would never choose. The caller leaves out those that have a ControllerRevision.
pub fn spent_revisions<'a>(
    state: &'a State,
    set: &DaemonSetRef,
    cutoff: Timestamp,
) -> Vec<&'a Revision> {
    let latest = state.daemon_sets.get(set).and_then(|set| state.latest(set));
    // During a hand-over, a pod may be outside its DaemonSet.
    let plan = state.plan_of(set).filter(|plan| state.is_synced() && plan.slots.is_empty());
    let (Some(plan), Some(latest)) = (plan, latest) else { return vec![] };
    let catalog = state.catalog(set);

    let mut needed: BTreeSet<&RevisionId> = [&latest.id].into();
    // Another plan may have had the DaemonSet before.
    for version in state.stored.plans.values().flat_map(Plan::versions) {
        needed.extend(version.revisions(set).iter().flatten());
        if let Some(HeldBack::Pins { usual }) = version.meaning.held_back.get(set) {
            needed.insert(usual);
        }
    }
    needed.extend(plan.follows.values().filter_map(|follow| follow.pins.get(set)));
    needed.extend(plan.hotfixes.iter().map(|hotfix| &hotfix.revision));

    let mut newest_first: Vec<_> = catalog.iter().collect();
    newest_first.sort_by_key(|revision| std::cmp::Reverse(revision.serial));
    let (mut images, mut spent) = (BTreeSet::new(), Vec::new());
    for (rank, revision) in newest_first.into_iter().enumerate() {
        let known = images.len();
        images.extend(&revision.template.images);
        let is_needed = rank < ALWAYS_KEPT
            || revision.created_at >= cutoff
            || images.len() > known
            || needed.contains(&revision.id)
            || revision.aliases.iter().any(|alias| alias.hash.is_none())
            || state.all_pods(set).any(|pod| revision.runs_in(pod));
        if !is_needed && spent.len() < BATCH {
            spent.push(revision);
        }
    }
    spent
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        plan::PlanSpec,
        policy::{CONSENT_PHASE, Phase, RolloutPolicy},
        rollout::{Place, Rollout, Signature},
        upgrade::UpgradeSpec,
    };

    fn at(second: u32) -> Timestamp {
        Timestamp::from_second(second.into()).unwrap()
    }

    /// Finished versions 1 to 20, each made at the second of its number, after `edit`.
    fn plan(edit: impl Fn(u32, &mut Version)) -> Plan {
        let version = |number| {
            let (name, rollout) = ("p".into(), RolloutPolicy::default());
            let spec = PlanSpec { name, daemons: vec![], rollout, startup_taint: None }.into();
            let (created_at, finished_at) = (at(number), Some(at(number)));
            let rollout = Rollout { number, created_at, finished_at, ..Default::default() };
            let mut version = Version { spec, meaning: Default::default(), rollout };
            edit(number, &mut version);
            version
        };
        let mut plan = Plan::new(version(1));
        (2..=20).for_each(|number| plan.supersede(version(number)));
        plan.members.insert("a/b".into(), 1);
        plan
    }

    #[test]
    fn the_newest_versions_and_those_lately_in_force_stay() {
        let plan = plan(|_, _| {});
        assert_eq!(spent_versions(&plan, at(99)), [2, 3, 4, 5, 6, 7, 8, 9, 10]);
        assert_eq!(spent_versions(&plan, at(5)), [2, 3]);
    }

    #[test]
    fn a_node_upgrade_keeps_its_newest_versions_and_its_last_finished_round() {
        let spent = |last_finished: u32| {
            let (name, (selector, target, rollout)) = ("k8s".into(), Default::default());
            let spec = UpgradeSpec { name, selector, target, rollout };
            let round = |number| {
                let finished_at = (number <= last_finished).then_some(at(number));
                Rollout { number, created_at: at(number), finished_at, ..Default::default() }
            };
            let earlier = (1..14).map(|number| (spec.clone(), round(number))).collect();
            let (rollout, (paused_by, places)) = (round(14), Default::default());
            spent_upgrade_versions(&Upgrade { spec, rollout, earlier, paused_by, places }, at(99))
        };
        assert_eq!((spent(14), spent(3)), (vec![1, 2, 3, 4], vec![1, 2]));
    }

    #[test]
    fn the_version_that_a_rollback_would_go_to_stays() {
        let plan = plan(|number, version| _ = version.rollout.finished_at.take_if(|_| number > 4));
        assert_eq!(spent_versions(&plan, at(99)), [2, 3]);
    }

    #[test]
    fn what_a_node_follows_stays_with_all_that_it_refers_to() {
        let mut plan = plan(|number, version| match number {
            8 => version.meaning.rollback_to = Some(6),
            6 => _ = version.meaning.held_back.insert("a/b".into(), HeldBack::Version(3)),
            15 => _ = version.meaning.held_back.insert("a/b".into(), HeldBack::Version(10)),
            _ => {}
        });
        let place = Place { version: 8, ..Default::default() };
        plan.follows.edit("away".into(), |follow| follow.place = place);
        assert_eq!(spent_versions(&plan, at(99)), [2, 4, 5, 7, 9]);
    }

    #[test]
    fn approvals_are_neither_weakened_nor_brought_back() {
        let guard = |version: &mut Version| {
            let phases = vec![Phase { approvals: 1, ..Default::default() }];
            std::sync::Arc::make_mut(&mut version.spec).rollout.phases = phases;
        };
        // Version 5 asked for an approval, and nobody has agreed to do without.
        let unagreed = plan(|number, version| _ = (number == 5).then(|| guard(version)));
        assert_eq!(spent_versions(&unagreed, at(99)), [2, 3, 4, 6, 7, 8, 9, 10]);

        let agreed = plan(|number, version| match number {
            1 => guard(version),
            7 => {
                let word = Signature { by: "sre-1".into(), at: at(7), comment: String::new() };
                version.rollout.orders.approvals.insert(CONSENT_PHASE.into(), vec![word]);
            }
            _ => {}
        });
        assert_eq!(spent_versions(&agreed, at(99)), [2, 3, 4, 5, 6, 8, 9, 10]);
    }
}
