//! What people tell a rollout to do, and how they read its state.

use lockstep_proto::Client;
use lockstep_proto::v1::*;
use tonic::Result;

use super::Scenario;
use super::fixtures::*;
use super::service::Service;
use super::wait::pick;
use crate::guarantees::{Change, Gate, Work};

/// Someone with a named token.
pub struct Approver {
    pub name: &'static str,
    pub token: String,
}

/// An approval of a phase. With 0, it names no rollout.
pub fn approval(name: &str, phase: &str, rollout: u32) -> ApproveRolloutRequest {
    ApproveRolloutRequest { name: name.into(), phase: phase.into(), rollout, ..Default::default() }
}

/// The agent's plan, with one rule and this inside of a `rollout`.
pub fn latest_with(policy: &str) -> String {
    format!("{}rollout: {{{policy}}}\n", plan(&[rest("latest")]))
}

impl Service {
    pub async fn approver(&self, name: &'static str) -> Approver {
        Approver { name, token: self.token_for(name, "approver").await }
    }

    pub async fn try_approve(&self, by: &Approver, request: ApproveRolloutRequest) -> Result<()> {
        let client = Client::new(&self.url(), &by.token).unwrap();
        client.rollouts().approve_rollout(request.clone()).await?;
        self.receipts.approved(by.name, &request);
        Ok(())
    }

    pub async fn pause(&self, name: &str) {
        let request = PauseRolloutRequest { name: name.into(), ..Default::default() };
        self.client().rollouts().pause_rollout(request).await.unwrap();
    }

    pub async fn resume(&self, name: &str) {
        let request = ResumeRolloutRequest { name: name.into(), ..Default::default() };
        self.client().rollouts().resume_rollout(request).await.unwrap();
    }

    pub async fn roll_back(&self, name: &str) -> Result<()> {
        let request = RollbackRolloutRequest { name: name.into(), ..Default::default() };
        self.client().rollouts().rollback_rollout(request).await.map(drop)
    }

    pub async fn retry(&self, name: &str) -> Result<()> {
        let request = RetryRolloutRequest { name: name.into(), ..Default::default() };
        self.client().rollouts().retry_rollout(request).await.map(drop)
    }

    pub async fn set_aside(&self, name: &str, node: &str, reason: &str) -> Result<()> {
        let (name, node, reason) = (name.into(), node.into(), reason.into());
        let request = SetNodeAsideRequest { name, node, reason, ..Default::default() };
        self.client().rollouts().set_node_aside(request).await.map(drop)
    }

    /// Waits until the rollout is as `wanted`.
    pub async fn rollout_is(&self, name: &str, wanted: impl Fn(&Rollout) -> bool) -> Rollout {
        let fits = |rollout: &Result<Rollout>| rollout.clone().ok().filter(&wanted);
        pick(&format!("a state of rollout {name}"), async || self.rollout(name).await, fits).await
    }

    pub async fn rolled_back(&self, name: &str) -> Rollout {
        self.rollout_ends(name, RolloutState::RolledBack).await
    }

    /// Waits until the rollout of the present templates needs an approval of `phase`.
    pub async fn awaits_approval(&self, name: &str, phase: &str) -> Rollout {
        self.rollout_ends(name, RolloutState::NeedsApproval).await;
        let names_it = |r: &Reason| r.code == "NeedsApproval" && r.details["phase"] == phase;
        self.rollout_is(name, |rollout| rollout.reasons.iter().any(names_it)).await
    }

    /// The audit events with this action.
    pub async fn audited(&self, action: &str) -> Vec<Event> {
        self.events().await.into_iter().filter(|event| event.action == action).collect()
    }
}

impl Scenario {
    /// States that only `ahead` nodes may get `work` until a phase has its approvals.
    pub async fn gate(
        &mut self,
        work: Work,
        phase: &'static str,
        ahead: usize,
        approvals: usize,
    ) -> Gate {
        let gate = Gate { work, phase, ahead, approvals };
        self.recorder.state(&self.cluster, Change::Gate(gate)).await;
        gate
    }

    /// Tells the checkers that someone is about to approve the phase of `gate`.
    pub async fn expect_approval(&mut self, by: &str, gate: Gate) {
        self.recorder.state(&self.cluster, Change::Approval(gate, by.into())).await;
    }

    /// Approves the phase of `gate` in `rollout`, and tells the checkers so.
    pub async fn approve(&mut self, by: &Approver, rollout: &Rollout, gate: Gate) {
        self.expect_approval(by.name, gate).await;
        let request = approval(&rollout.name, gate.phase, rollout.version);
        let request = ApproveRolloutRequest { comment: "graphs are flat".into(), ..request };
        self.lockstep.try_approve(by, request).await.unwrap();
    }

    /// Changes the agent's image and its plan's `rollout` so that one rollout has both.
    pub async fn release_under(&self, image: &str, policy: &str) {
        self.lockstep.pause(PLAN).await;
        self.cluster.install(&agent(image)).await;
        self.lockstep.apply(&latest_with(policy)).await;
        self.lockstep.resume(PLAN).await;
    }

    /// The nodes whose live pod of the agent runs `image`, by name.
    pub async fn nodes_on(&self, image: &str) -> Vec<String> {
        let pods = self.cluster.daemons(AGENT).await.into_iter();
        let live = pods.filter(|pod| pod.runs(image) && pod.deleted_at.is_none());
        let mut nodes: Vec<_> = live.map(|pod| pod.node).collect();
        nodes.sort();
        nodes
    }
}
