//! How a plan stands, for the API and for those who read its DaemonSets.

use serde_json::json;

use super::{Member, Run, Standing};
use crate::{
    Reason,
    action::Action,
    observed::{Absence, Pod},
    status::{Cause, RolloutState},
};

impl<'a> Run<'_, 'a> {
    pub(super) fn record(&mut self, member: &Member<'a>, standing: Standing) {
        let reason = match standing {
            Standing::Done => {
                self.status.done += u32::from(member.has_daemons);
                return;
            }
            // It takes the version with the last phase, but has no pod that waits for that.
            Standing::Pending(_) if !member.has_daemons && member.slot.is_none() => {
                self.unsettled = true;
                return;
            }
            Standing::Deferred(reason) => reason,
            Standing::Pending(reason) => {
                self.unsettled = true;
                reason
            }
            Standing::Failing(reason) => {
                self.unsettled = true;
                self.status.reasons.push(reason.clone());
                reason
            }
        };
        self.status.waits.insert(member.node.name.clone(), reason);
    }

    /// A failure that is not blamed on the rollout stops it all the same once nothing else moves.
    pub(super) fn is_stuck(&self) -> bool {
        let can_go_on = self.engine.candidates && self.status.slots < self.status.slot_limit;
        self.status.reasons.iter().any(Reason::is_failure) && !self.in_motion && !can_go_on
    }

    pub(super) fn report(mut self, members: &[Member<'a>]) {
        let (plan, paused) = (self.plan, self.plan.paused_by.is_some());
        for member in members {
            if let Some(cause) = self.unavailability(member) {
                self.status.unavailable.entry(cause).or_default().push(member.node.name.clone());
            }
        }
        let held_back = plan.newest.meaning.held_back.keys();
        self.status
            .warnings
            .extend(held_back.map(|set| Reason::HeldBack { daemon_set: set.clone() }));
        let recorded = match self.engine.state(paused) {
            _ if self.is_stuck() || self.hotfix_failing => RolloutState::Failed,
            RolloutState::Finished if !plan.newest.meaning.held_back.is_empty() => {
                RolloutState::RolledBack
            }
            state => state,
        };
        self.status.state = match recorded {
            RolloutState::Finished if self.unsettled && paused => RolloutState::Paused,
            RolloutState::Finished if self.unsettled => RolloutState::Progressing,
            RolloutState::RolledBack if self.unsettled => RolloutState::RollingBack,
            state => state,
        };
        let own =
            std::mem::replace(&mut self.status.reasons, std::mem::take(&mut self.engine.reasons));
        let known = self.status.reasons.clone();
        self.status.reasons.extend(own.into_iter().filter(|reason| !known.contains(reason)));
        self.status.entered = std::mem::take(&mut self.engine.entered);
        if self.unprepared.is_none() {
            self.publish(recorded);
        }
        self.pass.out.status.rollouts.insert(plan.name().clone(), self.status);
    }

    /// Why a node lacks a ready pod, if it does. On one that is not Ready, no status is believed.
    fn unavailability(&self, member: &Member<'_>) -> Option<Cause> {
        let (node, daemons) = (member.node, &member.daemons);
        if daemons.iter().all(|daemon| node.ready && daemon.pods.iter().any(Pod::is_ready)) {
            return None;
        }
        let has_failed = self.status.waits.get(&node.name).is_some_and(Reason::is_failure);
        let is_failing = || daemons.iter().any(|daemon| daemon.failure(member.slot).is_some());
        Some(match self.policy.absence(node) {
            _ if has_failed => Cause::Failing,
            _ if member.claim.is_some() => Cause::Claimed,
            Some(Absence::Shutdown) => Cause::Shutdown,
            Some(Absence::Maintenance(_)) => Cause::Maintenance,
            None if !node.ready => Cause::NotReady,
            None if is_failing() => Cause::Failing,
            None if member.slot.is_some() => Cause::Updating,
            None => Cause::Other,
        })
    }

    /// Annotates the DaemonSets. This leaves out what changes with each node, so that a rollout
    /// costs a few writes, and a pod that restarts in a settled cluster none.
    fn publish(&mut self, state: RolloutState) {
        let (plan, rollout) = (self.plan, &self.plan.newest.rollout);
        let phase = &self.engine.entry.phases()[self.engine.course.phase].name;
        let is_telling = |reason: &&Reason| match state {
            RolloutState::Failed => reason.is_failure(),
            RolloutState::NeedsApproval => matches!(reason, Reason::NeedsApproval { .. }),
            RolloutState::Progressing => matches!(reason, Reason::WaitingForCluster { .. }),
            RolloutState::Paused => matches!(reason, Reason::Paused { .. }),
            _ => false,
        };
        let message = match (state, rollout.failure()) {
            (RolloutState::Failed, Some(failure)) => failure.to_string(),
            (RolloutState::RollingBack | RolloutState::RolledBack, _) => rollout.cause.clone(),
            (RolloutState::Finished, _) => format!("version {} has finished", rollout.number),
            _ => self.status.reasons.iter().find(is_telling).map_or_else(
                || format!("version {} is in the phase {phase}", rollout.number),
                ToString::to_string,
            ),
        };
        let sets = plan.members.keys().filter_map(|name| self.pass.state.daemon_sets.get(name));
        for set in sets {
            let mut json = json!({"plan": plan.name(), "version": rollout.number, "phase": phase,
                "state": state, "message": message, "observedGeneration": set.generation});
            json.sort_all_objects();
            let json = json.to_string();
            if set.published.as_ref() != Some(&json) {
                use RolloutState::{Failed, RolledBack, RollingBack};
                self.pass.act(Action::Publish {
                    set: set.name.clone(),
                    uid: set.uid.clone(),
                    json,
                    state: format!("{state:?}"),
                    message: message.clone(),
                    warning: matches!(state, Failed | RollingBack | RolledBack),
                });
            }
        }
    }
}
