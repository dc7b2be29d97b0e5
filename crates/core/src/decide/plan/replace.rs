//! Advancing a node, and choosing its pods for replacement.

use std::collections::BTreeMap;

use super::{Member, NEXT_PASS, Run, Standing};
use crate::{
    Reason,
    claim::{Claim, Stage},
    daemon::Daemon,
    decide::claimed,
    names::DaemonSetRef,
    observed::Pod,
    plan::{Charge, Planned, Slot},
    rollout::Place,
};

impl<'a> Run<'_, 'a> {
    pub(super) fn step(&mut self, member: &Member<'a>) -> Standing {
        let mut blocked = None;
        if member.followed != self.plan.number() {
            match self.advance(member) {
                Ok(()) => return self.just_started(member),
                // No phase opens while the DaemonSets are being prepared.
                Err(NEXT_PASS) => blocked = self.unprepared.clone().or(Some(NEXT_PASS)),
                Err(reason) => blocked = Some(reason),
            }
        }
        // The node stays on its version for now, but its facts may have changed, or a hotfix come.
        if !blocked.as_ref().is_some_and(Reason::is_momentary) {
            match self.catch_up(member) {
                Ok(true) => return self.just_started(member),
                Ok(false) => {}
                Err(reason) => blocked = Some(reason),
            }
        }
        // No node will ever get past this, so there is no point in waiting for a deadline.
        if let Some(reason @ Reason::HostPortShared { .. }) = &blocked
            && member.claim.is_none()
        {
            self.own_failures_only = false;
            self.engine.blame(reason);
        }
        if let Some(reason) =
            blocked.as_ref().filter(|r| r.is_momentary() && member.claim.is_some())
        {
            self.pass.about_to_change.insert(&member.node.name, reason.clone());
        }
        match (member.slot.and_then(|slot| self.tend(member, slot, blocked.as_ref())), blocked) {
            (Some(standing), _) => standing,
            (None, Some(_)) if self.has_relapsed_since_edit(member) => self.relapse(member),
            (None, Some(reason)) if reason.defers() => Standing::Deferred(reason),
            (None, Some(reason)) => Standing::Pending(reason),
            (None, None) => self.at_rest(member),
        }
    }

    fn just_started(&mut self, member: &Member<'a>) -> Standing {
        self.pass.about_to_change.insert(&member.node.name, NEXT_PASS);
        Standing::Pending(NEXT_PASS)
    }

    /// Moves a node to the newest version, and takes a slot if that changes a pod.
    fn advance(&mut self, member: &Member<'a>) -> Result<(), Reason> {
        let (node, version) = (member.node, self.plan.number());
        let needs_drain = member.changing.iter().any(|daemon| daemon.hand_over.drain_node);
        // A claim that can settle without a drain is not kept waiting for one.
        let lacks_drain = needs_drain
            && member.claim.is_some_and(|c| !c.has_drained() && !self.cant_settle(member, c));
        let is_in_the_way = |c: &&Claim| c.progress.stage != Stage::Settling || lacks_drain;
        // A drain of our own is for the newest version, and not for one that has been given up.
        let serves_slot = |c: &Claim| {
            c.is_own() && member.slot.is_some() && !matches!(c.progress.stage, Stage::Closing(_))
        };
        if let Some(claim) = member.claim.filter(|c| is_in_the_way(c) && !serves_slot(c)) {
            return Err(claimed(claim));
        }
        if self.pass.granting.contains(&node.name) {
            return Err(NEXT_PASS);
        }
        let (mut phase, is_stuck) = (None, self.holds_up_our_drains(member));
        if member.changing.is_empty() && !is_stuck {
            self.unprepared.clone().map_or_else(|| self.engine.admits_unchanged(), Err)?;
        } else {
            self.check_in_service(member, &member.changing)?;
            let has_slot = member.slot.is_some_and(|slot| slot.charge != Charge::Aside);
            let is_down = has_slot || is_stuck;
            self.engine.admits(node, is_down)?;
            if let Some(reason) = self.turn_held.clone().filter(|_| !is_down) {
                return Err(reason);
            }
            self.replace(member, &member.changing).inspect_err(|reason| {
                if reason.is_momentary() {
                    self.turn_held = Some(reason.clone());
                }
            })?;
            phase = Some(self.engine.admit());
        }
        self.follow(node, Place { version, phase, done: false });
        Ok(())
    }

    /// Whether its claim can't settle on the version that it follows, while a drain of our own
    /// queues. That drain may have the phase's last place, and wait for this claim's budget.
    fn holds_up_our_drains(&mut self, member: &Member<'a>) -> bool {
        let mut claims = member.claim.into_iter().chain(member.stands_in_for);
        self.pass.has_drains_queued() && claims.any(|c| self.cant_settle(member, c))
    }

    /// Whether `claim` has waited past the deadline for the daemons of the version that it follows.
    fn cant_settle(&mut self, member: &Member<'a>, claim: &Claim) -> bool {
        let is_ailing = |d: &Daemon<'_>| d.revision().is_err() || d.serving(None).is_err();
        claim.progress.stage == Stage::Settling
            && member.daemons.iter().any(is_ailing)
            && self.pass.is_overdue(claim.progress.since, self.policy.progress_deadline)
    }

    /// Replaces the pods that differ from the version that the node follows. False if none do.
    fn catch_up(&mut self, member: &Member<'a>) -> Result<bool, Reason> {
        // What was left undone when the node was set aside stays so, or it would fail again at once.
        let covers = |slot: &Slot, pod: &Pod| {
            let is_left = slot.charge == Charge::Aside && slot.doomed.contains_key(&pod.uid);
            slot.dooms(pod) || is_left && pod.is_ready()
        };
        let slot = member.slot.filter(|_| !self.is_recalled(member));
        let undoomed = |pod: &Pod| !slot.is_some_and(|slot| covers(slot, pod));
        let mut stale = member.daemons.clone();
        let is_given_up = |daemon: &Daemon<'_>| slot.is_some_and(|slot| daemon.is_given_up(slot));
        stale.retain(|daemon| {
            daemon.stale().any(undoomed) && !is_given_up(daemon) && daemon.stopped_by.is_none()
        });
        if stale.is_empty() {
            return Ok(false);
        }
        if self.pass.granting.contains(&member.node.name) {
            return Err(NEXT_PASS);
        }
        match member.claim {
            // A claim that is closing would be gone before the pod is, and no budget would cover that.
            Some(claim) if matches!(claim.progress.stage, Stage::Draining | Stage::Closing(_)) => {
                return Err(claimed(claim));
            }
            // The node may need its new network daemon to become Ready.
            Some(_) => {}
            None => {
                self.check_in_service(member, &stale)?;
                self.pass.state.stored.frozen().map_or(Ok(()), Err)?;
                let stopped =
                    self.engine.stopped.clone().map_or_else(|| self.engine.check_window(), Err);
                // A hotfix goes on through a pause, as does the way back from one that failed.
                let undoes_hotfix = member.slot.is_some_and(|slot| slot.hotfix);
                if stopped.is_err() && !undoes_hotfix {
                    stale.retain(is_hotfixed);
                    if stale.is_empty() {
                        stopped?;
                    }
                }
                if self.hotfix_failing && member.slot.is_none() && stale.iter().any(is_hotfixed) {
                    return Err(Reason::HotfixFailing);
                }
            }
        }
        self.replace(member, &stale).map(|()| true)
    }

    /// Defers a node that is out of service by no doing of ours, or would get no new pod.
    fn check_in_service(&self, member: &Member<'a>, daemons: &[Daemon<'a>]) -> Result<(), Reason> {
        if member.claim.is_none() {
            self.policy.absence(member.node).map(Reason::from).map_or(Ok(()), Err)?;
            // One that we took down may need the new revision to come back.
            let is_ours = member.slot.is_some_and(|slot| slot.charge >= Charge::Relapse);
            if !member.node.ready && !is_ours {
                return Err(Reason::NodeNotReady);
            }
        }
        daemons.iter().try_for_each(|daemon| daemon.successor().map(drop))
    }

    /// Writes the slot under which the stale pods of `daemons` will be deleted.
    fn replace(&mut self, member: &Member<'a>, daemons: &[Daemon<'a>]) -> Result<(), Reason> {
        self.unprepared.clone().map_or(Ok(()), Err)?;
        let stale = || daemons.iter().flat_map(Daemon::stale);
        // The slots may all be taken by nodes whose drains wait for the claim that waits for this.
        let is_covered = member.claim.is_some()
            || member.stands_in_for.is_some() && self.pass.has_drains_queued();
        let charge = match stale().any(Pod::is_ready) {
            _ if is_covered => Charge::Claim,
            true => Charge::Budget,
            false => Charge::Free,
        };
        // A claim that has ended covers no more pods.
        let had = member.slot.map(|slot| match slot.charge {
            Charge::Claim if !is_covered => Charge::Relapse,
            charge => charge,
        });
        let takes_one = charge == Charge::Budget && had != Some(Charge::Budget);
        if takes_one && self.status.slots >= self.status.slot_limit {
            return Err(Reason::NoSlot { limit: self.status.slot_limit });
        }
        daemons.iter().try_for_each(|daemon| self.pass.check_replacement(daemon))?;
        self.status.slots += u32::from(takes_one);
        let mut doomed: BTreeMap<_, _> =
            stale().map(|pod| (pod.uid.clone(), pod.patches)).collect();
        if let Some(slot) = member.slot {
            let pods = member.daemons.iter().flat_map(|daemon| daemon.pods);
            doomed.extend(
                pods.filter(|pod| slot.dooms(pod)).map(|pod| (pod.uid.clone(), pod.patches)),
            );
        }
        let slot = Slot {
            charge: had.map_or(charge, |had| had.max(charge)),
            rollout: self.plan.number(),
            taken_at: self.pass.now,
            since: member.claim.is_none().then_some(self.pass.now),
            was_ready: member.node.ready,
            hotfix: daemons.iter().any(is_hotfixed),
            doomed,
            came_from: came_from(member, daemons),
            given_up: member
                .slot
                .filter(|_| member.followed == self.plan.number() && !self.is_recalled(member))
                .and_then(|slot| slot.given_up.clone()),
        };
        self.set_slot(member.node, Some(slot));
        Ok(())
    }
}

/// The versions that gave the node its pods: of `daemons`, and of those that its slot is for.
fn came_from(member: &Member<'_>, daemons: &[Daemon<'_>]) -> BTreeMap<DaemonSetRef, u32> {
    let mut versions = member.slot.map_or_default(|slot| slot.came_from.clone());
    for daemon in daemons.iter().filter(|daemon| daemon.pods.iter().any(Pod::is_live)) {
        let mut candidates = versions.remove(&daemon.set.name).into_iter().chain([member.followed]);
        let found = candidates.find(|&version| daemon.runs_as_in(version));
        versions.extend(found.map(|version| (daemon.set.name.clone(), version)));
    }
    versions
}

fn is_hotfixed(daemon: &Daemon<'_>) -> bool {
    matches!(daemon.planned, Planned::Hotfix(_))
}
