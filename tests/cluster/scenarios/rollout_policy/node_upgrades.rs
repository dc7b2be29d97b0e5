//! A rollout whose steps are claims.

use lockstep_proto::v1::{ClaimNextRequest, ClaimNextResponse, ReleaseClaimRequest, ReleaseMode};

use super::prelude::*;

const UPGRADE: &str = "k8s-1-34";

fn upgrade(target: &str, policy: &str) -> String {
    format!(
        "kind: NodeUpgrade\nname: {UPGRADE}\nnodeSelector: {{matchLabels: {{pool: general}}}}\n\
         target: {{{target}}}\nrollout: {{{policy}}}\n"
    )
}

fn pool(count: usize) -> impl Iterator<Item = lockstep_sandbox::NodeSpec> {
    (1..=count).map(|n| old_node(&format!("n{n}")).label("pool", "general"))
}

fn step_on(node: &str) -> CreateClaimRequest {
    CreateClaimRequest { upgrade: UPGRADE.into(), ..on(node) }
}

async fn claim_next(s: &Scenario, seconds: i64) -> ClaimNextResponse {
    let timeout = Some(prost_types::Duration { seconds, nanos: 0 });
    let request = ClaimNextRequest { upgrade: UPGRADE.into(), timeout, ..Default::default() };
    s.lockstep.client().claims().claim_next(request).await.unwrap().into_inner()
}

/// Asks for the next node, which has to be `node`, and waits until it is held.
async fn hold_next(s: &Scenario, node: &str) -> String {
    let reply = claim_next(s, 60).await;
    let claim = reply.claim.unwrap_or_else(|| panic!("no node: {:#?}", reply.rollout));
    assert_eq!(claim.node, node);
    s.lockstep.claim_reaches(&claim.id, Held).await.id
}

async fn carry_out(s: &Scenario, claim: &str) {
    let node = s.lockstep.claim_reaches(claim, Held).await.node;
    s.kubelets.upgrade(&node, NEW_KUBELET).await.unwrap();
    s.lockstep.settle(claim).await;
}

#[test]
fn claims_wait_for_their_phase_whether_they_name_the_upgrade_or_only_its_target() {
    scenario(async |s| {
        s.split(pool(4).chain([old_node("other")])).await;
        s.allow_claims(3, 3).await;
        let approver = s.lockstep.approver("sre-1").await;
        let phases = "phases: [{name: canary, upTo: 1}, {name: rest, approvals: 1}]";
        let document = upgrade("kubeletVersion: 1.34.3", phases);
        s.lockstep.try_apply(&document.replace(UPGRADE, PLAN)).await.exits(1, &["name"]);
        let undoing = upgrade("kubeletVersion: 1.34.3", "onFailure: Rollback");
        s.lockstep.try_apply(&undoing).await.exits(1, &["onFailure"]);
        s.lockstep.apply(&document).await;
        refused(s.lockstep.try_ask(step_on("other")).await, Code::InvalidArgument, "not select");
        refused(s.lockstep.roll_back(UPGRADE).await, Code::Aborted, "node upgrade");

        // A node that it does not select is none of its business.
        s.upgrade("other").await;

        let gate = s.gate(Work::Claim, "rest", 1, 1).await;
        let canary = hold_next(s, "n1").await;
        let named = s.lockstep.ask(step_on("n2")).await;
        let declared = s.lockstep.ask(to_upgrade("n3")).await;
        for claim in [&named, &declared] {
            s.lockstep.claim_waits(claim, Queued, "LaterPhase").await;
        }
        carry_out(s, &canary).await;
        let rollout = s.lockstep.awaits_approval(UPGRADE, "rest").await;
        for claim in [&named, &declared] {
            s.lockstep.claim_waits(claim, Queued, "NeedsApproval").await;
        }
        let reply = claim_next(s, 1).await;
        assert_eq!(reply.claim, None);
        assert_eq!(reply.rollout.unwrap().state(), RolloutState::NeedsApproval);

        s.lockstep.pause(UPGRADE).await;
        s.approve(&approver, &rollout, gate).await;
        s.lockstep.claim_waits(&named, Queued, "Paused").await;
        s.lockstep.resume(UPGRADE).await;
        for claim in [named, declared, hold_next(s, "n4").await] {
            carry_out(s, &claim).await;
        }
        assert_eq!(s.lockstep.finished(UPGRADE).await.done, 4);
        assert_eq!(claim_next(s, 60).await.claim, None);
        assert_eq!(s.nodes_on(V2).await.len(), 5);

        let run =
            async |to| s.lockstep.cli(&format!("run --upgrade {UPGRADE} --to {to} -- false")).await;
        run("kubeletVersion=v1.34.3").await.ok();
        run("kubeletVersion=1.35.0").await.exits(1, &["1.34.3"]);
        s.add_nodes([lockstep_sandbox::NodeSpec::new("n5")
            .kubelet_version("v1.34.9")
            .label("pool", "general")])
            .await;
        refused(s.lockstep.try_ask(step_on("n5")).await, Code::InvalidArgument, "past its target");
    });
}

#[test]
fn a_failed_node_stops_an_upgrade_until_it_is_retried_or_set_aside() {
    scenario(async |s| {
        s.add_nodes(pool(3)).await;
        s.lockstep.apply(&upgrade("kubeletVersion: 1.34.3", "")).await;
        let fail = async |node| {
            let claim = hold_next(s, node).await;
            let failed =
                ReleaseClaimRequest { mode: ReleaseMode::Failed.into(), ..releasing(&claim) };
            s.lockstep.try_release(failed).await.unwrap();
            s.lockstep.claim_reaches(&claim, Done).await;
            s.lockstep.failed(UPGRADE).await;
            says(&s.lockstep.rollout_waits(UPGRADE, "UpgradeFailed").await, &[node]);
            assert_eq!(claim_next(s, 60).await.claim, None);
        };

        fail("n1").await;
        s.lockstep.retry(UPGRADE).await.unwrap();
        carry_out(s, &hold_next(s, "n1").await).await;

        fail("n2").await;
        let waiting = s.lockstep.ask(step_on("n3")).await;
        s.lockstep.claim_waits(&waiting, Queued, "Halted").await;
        s.lockstep.set_aside(UPGRADE, "n2", "its disk is full").await.unwrap();
        carry_out(s, &waiting).await;
        let rollout = s.lockstep.finished(UPGRADE).await;
        assert_eq!((rollout.done, &rollout.waiting[0].nodes[..]), (2, &["n2".to_owned()][..]));
    });
}

#[test]
fn a_round_of_reboots_takes_each_node_once() {
    scenario(async |s| {
        s.add_nodes(pool(2)).await;
        s.lockstep.apply(&upgrade("reboot: true", "")).await;
        for node in ["n1", "n2"] {
            let claim = hold_next(s, node).await;
            s.lockstep.release(&claim).await;
            s.lockstep.claim_waits(&claim, Settling, "TargetNotReached").await;
            s.kubelets.boot(node).await.unwrap();
            s.lockstep.claim_reaches(&claim, Done).await;
            // Nothing in a node's facts shows that it was rebooted, so that has to be stored.
            s.lockstep.crash_and_restart().await;
        }
        s.lockstep.finished(UPGRADE).await;

        s.add_nodes(pool(3).skip(2)).await;
        assert_eq!(claim_next(s, 60).await.claim, None);
        let edited = upgrade("reboot: true", "maxUnavailable: 2");
        s.lockstep.dry_run(&edited).await.exits(0, &["a new round of reboots"]);
    });
}
