//! A node that has been touched: telling health from failure.

use jiff::{SignedDuration, Timestamp};

use super::{Member, NEXT_PASS, Run, Standing};
use crate::{
    Reason,
    claim::{Claim, End, Progress, Stage},
    daemon::Daemon,
    decide::claimed,
    observed::{Health, Pod},
    placement::is_startup_key,
    plan::{Charge, GivenUp, Slot},
    reason::sentence,
    rollout::{Course, Step},
};

/// How long the scheduler may refuse a pod: it tries again within 10 s once the old pod's room is free.
const UNSCHEDULABLE_GRACE: SignedDuration = SignedDuration::from_secs(15);
/// How long a pod may be missing before we ask why.
const CREATION_GRACE: SignedDuration = SignedDuration::from_secs(3);

impl<'a> Run<'_, 'a> {
    /// Frees a slot once the node's daemons are available. Until then, says how the node stands.
    pub(super) fn tend(
        &mut self,
        member: &Member<'a>,
        slot: &Slot,
        blocked: Option<&Reason>,
    ) -> Option<Standing> {
        let node = member.node;
        let absence = self.policy.absence(node).filter(|_| member.claim.is_none());
        let obstacle = self.hand_over(member, slot, absence.is_some());
        // A sick pod that has no successor is better explained by that.
        let is_sick = |d: &&Daemon<'_>| !d.pods.is_empty() && !d.pods.iter().any(Pod::is_ready);
        let mut sick = member.daemons.iter().filter(is_sick);
        let obstacle = obstacle.or_else(|| sick.find_map(|daemon| daemon.revision().err()));
        let given_up =
            slot.given_up.as_ref().filter(|_| member.daemons.iter().any(|d| d.is_given_up(slot)));
        // A ready pod that waits for a slot of its own is not what this slot is for.
        let is_spared = |daemon: &&Daemon<'_>| match daemon.pods {
            [pod] if !pod.lent && !daemon.is_given_up(slot) => {
                pod.is_ready() && daemon.is_stale(pod) && !slot.dooms(pod)
            }
            _ => false,
        };
        let amiss = member.daemons.iter().filter(|daemon| !is_spared(daemon)).find_map(|daemon| {
            let cause = self.pass.unavailable(daemon, Some(slot));
            let cause = cause.or_else(|| (!node.ready).then(|| Reason::NodeNotReady.to_string()));
            Some((daemon.set.name.clone(), cause?))
        });
        let Some((daemon_set, cause)) = amiss else {
            // After a retry, the slot has to remember the way back until the pod is chosen again.
            let is_due =
                member.followed == self.plan.number() && blocked.is_some_and(|r| !r.defers());
            if is_due && member.daemons.iter().any(|d| is_spared(&d) && d.still_suits(slot)) {
                return None;
            }
            self.status.slots -= u32::from(slot.charge == Charge::Budget);
            self.set_slot(node, None);
            return None;
        };

        let orders = &self.engine.entry.rollout.orders;
        let set_aside = orders.set_aside.get(&node.name);
        if slot.charge == Charge::Aside {
            if blocked.is_some() && self.is_recalled(member) {
                return None;
            }
            let by = set_aside.map_or("toleratedFailures", |order| &order.by).into();
            return Some(Standing::Deferred(Reason::SetAside { by }));
        } else if set_aside.is_some_and(|order| slot.taken_at <= order.at)
            && !self.is_about_to_update(member)
        {
            return Some(self.rewrite(member, Slot { charge: Charge::Aside, ..slot.clone() }));
        }

        // Whoever has the node may keep it down for as long as they like, so the clock starts
        // afresh after them, as it does after a retry.
        let stage = self.pass.own_claim(node).map(|own| own.progress.stage);
        let is_back = |claim: &Claim| claim.progress.stage == Stage::Settling && node.ready;
        let is_excused = absence.is_some()
            || member.claim.is_some_and(|claim| !claim.is_own() && !is_back(claim))
            || stage == Some(Stage::Draining)
            || stage == Some(Stage::Queued) && member.claim.is_none();
        let tried_at = slot.since.or(slot.given_up.as_ref().map(|given_up| given_up.at));
        let is_retried = tried_at.is_some_and(|at| orders.retried_at > Some(at));
        if is_excused == slot.since.is_some() || is_retried {
            let mut slot = slot.clone();
            (slot.since, slot.was_ready) = ((!is_excused).then_some(self.pass.now), node.ready);
            let pods = member.daemons.iter().flat_map(|daemon| daemon.pods);
            let failing = pods.filter(|pod| is_retried && matches!(pod.health, Health::Failing(_)));
            slot.doomed.extend(failing.map(|pod| (pod.uid.clone(), pod.patches)));
            slot.given_up.take_if(|_| is_retried);
            return Some(self.rewrite(member, slot));
        }
        if let Some(absence) = absence {
            return Some(Standing::Deferred(absence.into()));
        }

        let known = given_up.map(|given_up| given_up.failure.clone());
        let known = known.or(obstacle.clone().filter(Reason::is_failure));
        let failure = known.or_else(|| self.failure(member, slot)).or_else(|| {
            let (daemon_set, node) = (daemon_set.clone(), node.name.clone());
            let cause = obstacle.as_ref().map_or_else(|| cause.clone(), ToString::to_string);
            (self.pass.is_overdue(slot.since?, self.policy.progress_deadline))
                .then_some(Reason::DeadlineExceeded { daemon_set, node, cause })
        });
        if let Some(slot) = failure.as_ref().and_then(|f| give_up(member, slot, f, self.pass.now)) {
            return Some(self.rewrite(member, slot));
        }
        // A later version starts afresh, and takes this node as soon as its phases allow.
        let has_news = !member.changing.is_empty();
        let is_next = |wait: &Reason| wait.is_momentary() || slot.rollout != self.plan.number();
        let awaited = blocked.filter(|wait| has_news && !wait.defers() && is_next(wait));
        Some(match (failure, awaited) {
            (Some(_), Some(reason)) => Standing::Pending(reason.clone()),
            (Some(failure), None) => self.fail(member, slot, failure),
            (None, _) => {
                self.in_motion = true;
                Standing::Pending(obstacle.unwrap_or(Reason::Updating { daemon_set, cause }))
            }
        })
    }

    /// Whether the node was set aside, and someone has since asked for it to be tried again.
    pub(super) fn is_recalled(&self, member: &Member<'a>) -> bool {
        let recalled = self.engine.entry.rollout.orders.recalled.get(&member.node.name);
        member
            .slot
            .is_some_and(|slot| slot.charge == Charge::Aside && recalled > Some(&slot.taken_at))
    }

    /// Whether all that a claimed node lacks is the deletion of its ready pods. To set it aside would
    /// spare them and free the slot, which the claim would then take again.
    fn is_about_to_update(&mut self, member: &Member<'a>) -> bool {
        member.claim.is_some()
            && member.daemons.iter().all(|daemon| match daemon.pods {
                [pod] if pod.is_ready() && daemon.is_stale(pod) => true,
                _ => member.node.ready && self.pass.unavailable(daemon, None).is_none(),
            })
    }

    fn rewrite(&mut self, member: &Member<'a>, slot: Slot) -> Standing {
        self.set_slot(member.node, Some(slot));
        // Whether it is failing is not known until the next pass, so no other may go before that.
        self.engine.stopped.get_or_insert(NEXT_PASS);
        Standing::Pending(NEXT_PASS)
    }

    /// A failure that needs no deadline to be one.
    fn failure(&mut self, member: &Member<'a>, slot: &Slot) -> Option<Reason> {
        let node = &member.node.name;
        if let Some(failure) = member.daemons.iter().find_map(|daemon| daemon.failure(Some(slot))) {
            return Some(failure);
        }
        if let Some(Progress { stage: Stage::Closing(End::Cancelled), causes, .. }) =
            self.pass.own_claim(member.node).map(|own| &own.progress)
            && *causes != [Reason::NoLongerNeeded]
        {
            return Some(Reason::DrainFailed { node: node.clone(), cause: sentence(causes) });
        }
        let since = slot.since?;
        if !member.node.ready {
            return slot.was_ready.then(|| Reason::NodeFailed { node: node.clone() });
        }
        for daemon in &member.daemons {
            for pod in daemon.planned_pods(Some(slot)) {
                if let Health::Unscheduled(Some(why)) = &pod.health
                    && self.pass.is_overdue(pod.seen_since.max(since), UNSCHEDULABLE_GRACE)
                {
                    return Some(daemon.failing(pod, format!("Unschedulable: {why}").into()));
                }
            }
            // The dry run meets what the controller meets, and unlike its Events names the revision.
            if daemon.is_missing()
                && self.pass.is_overdue(since, CREATION_GRACE)
                && let Err(Reason::ReplacementImpossible { daemon_set, cause, .. }) =
                    self.pass.check_replacement(daemon)
                && self
                    .pass
                    .was_refused_since(daemon, since.max(self.pass.state.blindness.awake_since()))
            {
                return Some(Reason::FailedCreate { daemon_set, node: node.clone(), cause });
            }
        }
        None
    }

    fn fail(&mut self, member: &Member<'a>, slot: &Slot, failure: Reason) -> Standing {
        let is_own = member.entered.is_some();
        let retried_at = self.engine.entry.rollout.orders.retried_at;
        let tried_at = slot.taken_at.max(retried_at.unwrap_or(slot.taken_at));
        if slot.hotfix {
            self.hotfix_failing = true;
            if Some(tried_at) > self.engine.course.hotfix_failed_at {
                self.untold.get_or_insert_with(|| (tried_at, failure.clone()));
            }
        } else if self.engine.tolerance > 0 {
            self.engine.tolerance -= 1;
            let slot = Slot { charge: Charge::Aside, rollout: self.plan.number(), ..slot.clone() };
            return self.rewrite(member, slot);
        } else if slot.charge != Charge::Free && (is_own || member.claim.is_none_or(Claim::is_own))
        {
            // A claim whose own change of facts went wrong keeps its slot, which is stop enough.
            self.own_failures_only &= is_own || member.is_inherited;
            self.engine.blame(&failure);
        } else if Some(tried_at) > self.engine.course.stuck_at {
            self.unblamed.get_or_insert_with(|| (tried_at, failure.clone()));
        }
        Standing::Failing(failure)
    }

    /// Records a failure on a hotfix, so that people are told: once, however many nodes share it.
    pub(super) fn tell_of_hotfix(&mut self) {
        if let Some((tried_at, failure)) = self.untold.take()
            && let Some(course) = &self.plan.newest.rollout.course
        {
            let hotfix_failed_at = Some(self.pass.now.max(tried_at));
            let course = Course { hotfix_failed_at, ..course.clone() };
            let message = format!("a hotfix goes to no more nodes: {failure}");
            self.engine.write(self.pass, course, "HotfixFailed", message);
        }
    }

    /// The same for a failure that is not blamed on the rollout, once only that holds it up.
    pub(super) fn tell_of_halt(&mut self) {
        let rollout = &self.plan.newest.rollout;
        if let Some((tried_at, failure)) = self.unblamed.take()
            && let Some(course) = &rollout.course
            && rollout.failure().is_none()
            && self.is_stuck()
            // Otherwise the next phase is yet to open, and may well get further.
            && (self.engine.moving || self.engine.is_finished() || matches!(course.step, Step::Open(_)))
        {
            let course = Course { stuck_at: Some(self.pass.now.max(tried_at)), ..course.clone() };
            self.engine.write(self.pass, course, "RolloutFailed", failure.to_string());
        }
    }

    /// The standing of a node that follows the newest version, with no pod to replace.
    pub(super) fn at_rest(&mut self, member: &Member<'a>) -> Standing {
        let (node, mut standing) = (member.node, Standing::Done);
        let absence = self.policy.absence(node);
        if let Some(own) = member.claim.filter(|claim| claim.is_own()) {
            return Standing::Pending(claimed(own));
        }
        for daemon in &member.daemons {
            let daemon_set = daemon.set.name.clone();
            let trouble = match (daemon.revision(), daemon.serving(None)) {
                (Err(reason @ (Reason::Unplanned { .. } | Reason::Stopped { .. })), _) => {
                    standing = Standing::Deferred(reason);
                    continue;
                }
                (_, Ok(_)) if node.ready => continue,
                (_, Ok(_)) => Reason::NodeNotReady,
                (Err(reason), Err(_)) => reason,
                (Ok(_), Err(cause)) => Reason::DaemonUnavailable { daemon_set, cause },
            };
            let is_watched = member.entered.is_some() && !self.engine.is_finished();
            return match (member.claim, absence) {
                (Some(claim), _) => Standing::Deferred(claimed(claim)),
                (None, Some(absence)) => Standing::Deferred(absence.into()),
                (None, None) if is_watched => self.relapse(member),
                (None, None) if !node.ready => Standing::Deferred(Reason::NodeNotReady),
                // Another party's startup taint keeps the pod away, for as long as that takes.
                (None, None) => match daemon.successor() {
                    Err(Reason::Tainted { daemon_set, taint })
                        if daemon.pods.is_empty() && is_startup_key(&taint) =>
                    {
                        Standing::Deferred(Reason::Tainted { daemon_set, taint })
                    }
                    _ => Standing::Pending(trouble),
                },
            };
        }
        standing
    }

    /// Whether a canary of an earlier version is failing while in service.
    pub(super) fn has_relapsed_since_edit(&self, member: &Member<'a>) -> bool {
        member.is_inherited
            && (member.slot.is_none() && member.claim.is_none())
            && (member.node.ready && self.policy.absence(member.node).is_none())
            && member.daemons.iter().any(|daemon| daemon.failure(None).is_some())
    }

    /// Watches a node that was updated and healthy as if it had just been touched.
    pub(super) fn relapse(&mut self, member: &Member<'a>) -> Standing {
        let slot = Slot {
            charge: Charge::Relapse,
            rollout: self.plan.number(),
            taken_at: self.pass.now,
            since: Some(self.pass.now),
            was_ready: true,
            hotfix: false,
            doomed: Default::default(),
            came_from: Default::default(),
            given_up: None,
        };
        self.rewrite(member, slot)
    }
}

/// The slot that keeps the old pods which a failure has not yet cost, if there are any.
fn give_up(member: &Member<'_>, slot: &Slot, failure: &Reason, at: Timestamp) -> Option<Slot> {
    let can_keep = |daemon: &&Daemon<'_>| {
        !daemon.is_given_up(slot)
            && daemon.stale().any(|pod| slot.dooms(pod) && (pod.is_ready() || pod.lent))
    };
    let kept =
        member.daemons.iter().filter(can_keep).filter_map(|daemon| daemon.planned.revision());
    let mut revisions: std::collections::BTreeSet<_> = kept.cloned().collect();
    revisions.first()?;
    revisions.extend(slot.given_up.iter().flat_map(|earlier| earlier.revisions.clone()));
    Some(Slot {
        given_up: Some(GivenUp { revisions, failure: failure.clone(), at }),
        ..slot.clone()
    })
}
