//! Two clusters under one service: staging, then production.

use lockstep_proto::v1::Reason;

use super::prelude::*;
use crate::harness::orders::latest_with;
use crate::harness::pair::{PRODUCTION, Pair, STAGING, pair};

const AFTER_STAGING: &str = "after: {cluster: staging}";

async fn is_held_up(p: &Pair, name: &str, phrase: &str) -> Reason {
    p.waits(PRODUCTION, name, "WaitingForCluster", phrase).await
}

async fn refuses_waits_that_could_never_end(p: &Pair) {
    let field = "rollout.after";
    for (cluster, after, phrase) in [
        (PRODUCTION, "{cluster: stagin}", "no cluster \"stagin\""),
        (PRODUCTION, "{cluster: production}", "is this cluster"),
        (PRODUCTION, "{}", "name the cluster"),
        (PRODUCTION, "{cluster: staging, match: Labels}", "Template, Images"),
        (STAGING, "{cluster: production}", "staging after production after staging"),
    ] {
        let plan = latest_with(&format!("after: {after}"));
        p.try_apply(cluster, &plan).await.exits(1, &[field, phrase]);
    }
}

/// Production has the change first, and staging fails on it, rolls it back, and then finishes it.
async fn waits_until_staging_has_finished_the_same_change(p: &mut Pair) {
    p.production.cluster.install(&agent(V2)).await;
    let reason = is_held_up(p, PLAN, "does not have default/agent with agent:2").await;
    assert_eq!(reason.details["cluster"], STAGING);
    assert!(p.order(PRODUCTION, "why n1").await.contains("has to finish in staging first"));

    p.staging.expect(Planned::all(V2).or(V1)).await;
    p.staging.kubelets.set_image_behaviour(V2, Outcome::CrashLoop);
    p.staging.cluster.install(&agent(V2)).await;
    is_held_up(p, PLAN, "its version 2 failed").await;
    p.order(STAGING, "rollback agent").await;
    is_held_up(p, PLAN, "was rolled back there").await;
    p.staging.reach(V1).await;

    p.staging.expect(Planned::all(V2).or(V1)).await;
    p.staging.kubelets.clear_image_behaviour(V2);
    p.order(STAGING, "pause agent").await;
    p.order(STAGING, "retry agent").await;
    is_held_up(p, PLAN, "its version 4 has not finished").await;
    p.production.expect(Planned::all(V2).or(V1)).await;
    p.order(STAGING, "resume agent").await;
    p.order(PRODUCTION, "wait agent").await;
    p.production.reach(V2).await;
    p.staging.reach(V2).await;
}

/// Staging has the change first, moves on to another, and then can't be reached.
async fn goes_on_while_staging_is_down(p: &mut Pair) {
    p.staging.expect(Planned::all(V3).or(V2)).await;
    p.staging.cluster.install(&agent(V3)).await;
    p.order(STAGING, "wait agent").await;
    p.staging.reach(V3).await;
    p.staging.expect(Planned::all("agent:4").or(V3)).await;
    p.staging.cluster.install(&agent("agent:4")).await;
    p.order(STAGING, "wait agent").await;
    p.staging.reach("agent:4").await;
    p.staging.cluster.stop_api_server().await;

    let claim = p.order(PRODUCTION, "claim n1").await;
    p.lockstep.crash_and_restart().await;
    p.order(PRODUCTION, &format!("release {claim}")).await;
    p.production.expect(Planned::all(V3).or(V2)).await;
    p.production.cluster.install(&agent(V3)).await;
    p.order(PRODUCTION, "wait agent").await;
    p.production.reach(V3).await;

    // The service picks it up again by itself.
    p.staging.cluster.restart_api_server().await;
    let status = async || p.lockstep.cli("--cluster staging get rollouts").await.status;
    until("staging to be served", status, |status| *status == Some(0)).await;
}

async fn a_node_upgrade_waits_for_the_same_target(p: &Pair) {
    let upgrade = |version: &str, policy: &str| {
        format!(
            "kind: NodeUpgrade\nname: k8s\ntarget: {{kubeletVersion: {version}}}\nrollout: {{{policy}}}\n"
        )
    };
    let waiting = upgrade("1.35.0", AFTER_STAGING);
    p.try_apply(PRODUCTION, &waiting).await.exits(0, &["staging has no k8s yet"]);
    is_held_up(p, "k8s", "nothing of that name").await;
    p.try_apply(STAGING, &upgrade(NEW_KUBELET, "")).await.ok();
    p.order(STAGING, "wait k8s").await;
    is_held_up(p, "k8s", "does not have the target kubeletVersion=1.35.0").await;
    let claim = "--cluster production claim n1 --to kubeletVersion=1.35.0 --no-queue";
    p.lockstep.cli(claim).await.exits(3, &["has to finish in staging first"]);

    p.try_apply(STAGING, &upgrade("1.35.0", "")).await.ok();
    is_held_up(p, "k8s", "its version 2 has not finished").await;
    for node in ["n1", "n2"] {
        let claim = p.order(STAGING, &format!("claim {node} --upgrade k8s")).await;
        p.staging.kubelets.upgrade(node, "v1.35.0").await.unwrap();
        p.order(STAGING, &format!("release {claim}")).await;
    }
    let claim = p.order(PRODUCTION, "claim n1 --upgrade k8s").await;
    p.production.kubelets.upgrade("n1", "v1.35.0").await.unwrap();
    p.order(PRODUCTION, &format!("release {claim}")).await;
}

async fn removing_the_wait_is_audited(p: &mut Pair) {
    let tuned = agent_with_pod(V3, json!({"terminationGracePeriodSeconds": 5}));
    p.production.cluster.install(&tuned).await;
    is_held_up(p, PLAN, "in another template").await;
    p.try_apply(PRODUCTION, &latest_with("")).await.exits(0, &["no longer waits for staging"]);
    p.order(PRODUCTION, "wait agent").await;
    let events = p.lockstep.events_in(PRODUCTION).await;
    let applied = events.iter().rfind(|event| event.action == "PlanApplied").unwrap();
    assert!(applied.message.ends_with("it no longer waits for staging"), "{applied:?}");
}

#[test]
fn production_follows_staging_and_does_not_need_it_to_be_up() {
    pair(async |p| {
        // Enrolling changes no pod, so it waits for nothing.
        for (cluster, policy) in [(STAGING, ""), (PRODUCTION, AFTER_STAGING)] {
            p.try_apply(cluster, &latest_with(policy)).await.ok();
            p.order(cluster, "wait agent").await;
        }
        refuses_waits_that_could_never_end(p).await;
        waits_until_staging_has_finished_the_same_change(p).await;
        a_node_upgrade_waits_for_the_same_target(p).await;
        goes_on_while_staging_is_down(p).await;
        removing_the_wait_is_audited(p).await;
    });
}
