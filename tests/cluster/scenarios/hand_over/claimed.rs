//! `duringClaim: Stop` and `drainNode: true`.

use lockstep_proto::v1::{Claim, ListClaimsRequest};

use super::*;

fn draining_plan(max_unavailable: &str) -> String {
    with_field("drainNode: true", &latest_plan(max_unavailable))
}

/// Forbids the eviction of every workload.
fn guard() -> Value {
    let spec = json!({"selector": {"matchLabels": {"app": "web"}}, "minAvailable": 100});
    object("policy/v1", "PodDisruptionBudget", "default/web-guard", json!({"spec": spec}))
}

async fn open_claims(s: &Scenario) -> Vec<Claim> {
    let mut claims = s.lockstep.client().claims();
    claims.list_claims(ListClaimsRequest::default()).await.unwrap().into_inner().claims
}

/// Waits for a claim of Lockstep's own in `state`.
async fn own_claim(s: &Scenario, state: lockstep_proto::v1::ClaimState) -> Claim {
    let fits = |claim: &&Claim| claim.holder == "lockstep" && claim.state() == state;
    let find = |claims: &Vec<Claim>| claims.iter().find(fits).cloned();
    pick(&format!("a claim of Lockstep that is {state:?}"), async || open_claims(s).await, find)
        .await
}

async fn is_all_given_back(s: &Scenario) {
    until("the claims to end", async || open_claims(s).await, Vec::is_empty).await;
    assert!(s.cluster.nodes().await.iter().all(|node| !node.cordoned));
}

async fn is_off(s: &Scenario, node: &str) {
    s.cluster.daemon(AGENT, node, |pod| pod.gated).await;
    let pods = s.cluster.daemons(AGENT).await;
    assert!(pods.iter().all(|pod| pod.node != node || pod.gated), "{pods:#?}");
}

#[test]
fn a_daemon_stops_after_the_drain_and_starts_for_the_new_facts_on_release() {
    scenario(async |s| {
        s.split([old_node("n1"), old_node("n2")]).await;
        s.lockstep.apply(&with_field("duringClaim: Stop", &split_plan())).await;
        s.lockstep.finished(PLAN).await;
        let before = containers(s).await;
        workload_on(s, "n1").await;
        s.cluster.install(&guard()).await;

        // The workloads may need it until they have gone.
        let claim = s.lockstep.ask(to_upgrade("n1")).await;
        s.lockstep.claim_waits(&claim, Draining, "EvictionRefused").await;
        assert_eq!(containers(s).await, before);

        s.kubelets
            .set_image_behaviour(V1, Behaviour { never_terminates: true, ..Default::default() });
        s.cluster.delete(&guard()).await;
        s.lockstep.claim_waits(&claim, Draining, "Stopping").await;
        s.kubelets.clear_image_behaviour(V1);
        s.lockstep.claim_reaches(&claim, Held).await;
        is_off(s, "n1").await;

        // It stays off through an upgrade, a restart of Lockstep, and the loss of its gated pod.
        s.kubelets.upgrade("n1", NEW_KUBELET).await.unwrap();
        s.lockstep.crash_and_restart().await;
        s.kill_pod(AGENT, "n1").await;
        is_off(s, "n1").await;
        s.lockstep.cli("why n1").await.exits(0, &["is off while the node is held"]);

        s.lockstep.settle(&claim).await;
        s.runs("n1", V2).await;
        assert!(before.contains_key(&s.runs("n2", V1).await.uid));
    });
}

#[test]
fn a_settled_daemon_stops_too_and_returns_when_its_claim_is_withdrawn() {
    scenario(async |s| {
        s.manage(nodes(2), &with_field("duringClaim: Stop", &latest_plan("1"))).await;
        let claim = s.lockstep.hold(CreateClaimRequest { no_drain: true, ..on("n1") }).await;
        is_off(s, "n1").await;
        s.lockstep.settle(&claim).await;

        s.kubelets
            .set_image_behaviour(V1, Behaviour { never_terminates: true, ..Default::default() });
        let claim = s.lockstep.ask(on("n2")).await;
        let old = some_pod(s, |pod| pod.node == "n2" && pod.deleted_at.is_some()).await;
        s.lockstep.release(&claim).await;
        s.lockstep.claim_reaches(&claim, Cancelled).await;
        s.kubelets.clear_image_behaviour(V1);
        assert_ne!(s.runs("n2", V1).await.uid, old.uid);
    });
}

#[test]
fn a_daemon_that_needs_an_empty_node_is_replaced_in_claims_under_the_budget() {
    scenario(async |s| {
        s.manage(nodes(3), &draining_plan("3")).await;
        s.allow_claims(1, 3).await;
        let before = containers(s).await;
        for node in ["n1", "n2"] {
            workload_on(s, node).await;
        }
        s.cluster.install(&guard()).await;

        // Another tool has the budget's one place.
        let theirs = s.lockstep.hold(on("n3")).await;
        s.expect(Planned::all(V2).or(V1).max_unavailable(0)).await;
        s.cluster.install(&agent(V2)).await;
        s.lockstep.node_waits("n1", "BudgetFull").await;
        assert_eq!(containers(s).await, before);
        s.lockstep.settle(&theirs).await;

        let own = own_claim(s, Draining).await;
        s.lockstep.crash_and_restart().await;
        s.lockstep.claim_waits(&own.id, Draining, "EvictionRefused").await;
        s.lockstep.node_waits(&own.node, "Emptying").await;
        assert!(before.contains_key(&s.runs(&own.node, V1).await.uid));

        s.cluster.delete(&guard()).await;
        s.finish(Planned::all(V2).max_unavailable(0)).await;
        is_all_given_back(s).await;
        assert_eq!(s.cluster.pods().await.len(), 3);
    });
}

#[test]
fn a_failed_drain_keeps_the_old_pod_and_a_failed_pod_keeps_the_cordon() {
    scenario(async |s| {
        s.manage(nodes(2), &draining_plan("1")).await;
        let before = containers(s).await;
        for node in ["n1", "n2"] {
            workload_on(s, node).await;
        }
        s.cluster.install(&guard()).await;
        s.lockstep.apply("kind: Budget\nname: all\ndrain: {timeout: 2s}\n").await;
        s.cluster.install(&agent(V2)).await;
        s.lockstep.failed(PLAN).await;
        let reason = s.lockstep.rollout_waits(PLAN, "DrainFailed").await;
        assert!(reason.message.contains("did not finish"), "{reason:?}");
        is_all_given_back(s).await;
        assert_eq!(containers(s).await, before);

        s.lockstep.apply("kind: Budget\nname: all\ndrain: {timeout: 30m}\n").await;
        s.cluster.delete(&guard()).await;
        s.expect(Planned::all(V2).or(V1).max_unavailable(0)).await;
        s.kubelets.set_image_behaviour(V2, Outcome::CrashLoop);
        s.lockstep.cli("retry agent").await.ok();
        s.lockstep.rollout_waits(PLAN, "PodFailing").await;
        s.lockstep.failed(PLAN).await;
        let own = own_claim(s, Settling).await;
        s.lockstep.claim_waits(&own.id, Settling, "DaemonUnavailable").await;
        assert!(s.cluster.node(&own.node).await.cordoned);

        // The way back uses the claim that is there, and never touches the other node.
        s.lockstep.cli("rollback agent").await.ok();
        s.lockstep.claim_reaches(&own.id, Done).await;
        s.reach(Planned::all(V1)).await;
        is_all_given_back(s).await;
        assert_eq!(containers(s).await.keys().filter(|uid| before.contains_key(*uid)).count(), 1);
    });
}

#[test]
fn a_pause_holds_a_claim_of_our_own_in_the_queue_and_a_rollback_ends_it() {
    scenario(async |s| {
        s.manage(nodes(2), &draining_plan("1")).await;
        s.allow_claims(1, 2).await;
        let before = containers(s).await;
        let theirs = s.lockstep.hold(on("n2")).await;
        s.cluster.install(&agent(V2)).await;
        let own = own_claim(s, Queued).await;

        s.lockstep.cli("pause agent").await.ok();
        s.lockstep.settle(&theirs).await;
        s.lockstep.claim_waits(&own.id, Queued, "Paused").await;
        s.lockstep.cli("rollback agent").await.ok();
        let ended = s.lockstep.claim_reaches(&own.id, Cancelled).await;
        assert_eq!((cause(&ended), ended.grant_time), ("NoLongerNeeded", None));

        // So does a rollback in the middle of the drain.
        for node in ["n1", "n2"] {
            workload_on(s, node).await;
        }
        s.cluster.install(&guard()).await;
        s.lockstep.cli("retry agent").await.ok();
        let own = own_claim(s, Draining).await;
        s.lockstep.cli("rollback agent").await.ok();
        assert_eq!(cause(&s.lockstep.claim_reaches(&own.id, Cancelled).await), "NoLongerNeeded");
        is_all_given_back(s).await;
        assert_eq!(containers(s).await, before);
    });
}

#[test]
fn a_daemon_that_is_stopped_in_a_claim_of_our_own_keeps_the_cordon_until_it_is_back() {
    scenario(async |s| {
        s.manage(nodes(1), &with_field("duringClaim: Stop", &draining_plan("1"))).await;
        s.expect(Planned::all(V2).or(V1)).await;
        s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
        s.cluster.install(&agent(V2)).await;
        let own = own_claim(s, Settling).await;
        s.cluster.daemon(AGENT, "n1", |pod| pod.runs(V2) && pod.scheduled).await;
        assert!(s.cluster.node("n1").await.cordoned);

        s.kubelets.clear_image_behaviour(V2);
        s.lockstep.claim_reaches(&own.id, Done).await;
        s.finish(Planned::all(V2)).await;
        is_all_given_back(s).await;
    });
}

#[test]
fn a_drain_leaves_the_pod_that_has_pulled_the_images() {
    scenario(async |s| {
        s.manage(nodes(1), &with_field("prePull: true", &draining_plan("1"))).await;
        workload_on(s, "n1").await;
        s.cluster.install(&guard()).await;
        s.expect(Planned::all(V2).or(V1)).await;
        s.cluster.install(&agent(V2)).await;
        let puller = some_pod(s, |pod| pod.pulls).await;
        let own = own_claim(s, Draining).await;
        s.lockstep.claim_waits(&own.id, Draining, "EvictionRefused").await;
        s.lockstep.crash_and_restart().await;
        s.lockstep.claim_waits(&own.id, Draining, "EvictionRefused").await;
        let pods = s.cluster.pods().await;
        assert!(pods.iter().any(|it| it.uid == puller.uid && it.deleted_at.is_none()), "{pods:#?}");

        s.cluster.delete(&guard()).await;
        s.finish(Planned::all(V2)).await;
        has_no_helpers(s).await;
    });
}
