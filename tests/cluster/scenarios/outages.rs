//! The service or its database is down.

use std::time::Duration;

use k8s_openapi::api::core::v1::Event;
use kube::api::{Api, ListParams};
use sqlx::{Connection, PgConnection};
use tokio::time::{Instant, sleep_until};

use super::prelude::*;

async fn failures(s: &Scenario) -> Vec<Event> {
    let failures = ListParams::default().fields("reason=FailedCreate,involvedObject.name=agent");
    Api::<Event>::all(s.cluster.client()).list(&failures).await.unwrap().items
}

async fn failed_creates(s: &Scenario) -> i32 {
    failures(s).await.iter().filter_map(|event| event.count).sum()
}

pub(super) async fn failure_messages(s: &Scenario) -> Vec<String> {
    failures(s).await.into_iter().filter_map(|event| event.message).collect()
}

/// Puts a controller that fails to make a pod into the back-off of a long outage: many minutes.
pub(super) async fn deepen_back_off(s: &Scenario) {
    // Its delay starts at 5 ms and doubles with each failure.
    let failures = async || failed_creates(s).await;
    let so_far = pick("some failures", failures, |n| (*n >= 9).then_some(*n)).await;
    let next_retry = Instant::now() + Duration::from_millis(5 << so_far);

    // Each edit makes it try at once, and fail again.
    let fail_again = async || {
        let count = failures().await;
        let edit = json!({"metadata": {"annotations": {"failures": count.to_string()}}});
        s.cluster.patch(&object("apps/v1", "DaemonSet", AGENT, edit)).await;
        count
    };
    until("many failures", fail_again, |count| *count >= 18).await;

    // The retry that was already scheduled has to fail too, or it would bring the pod back unaided.
    sleep_until(next_retry).await;
}

#[test]
fn an_outage_delays_only_new_pods_of_split_daemon_sets() {
    const SETTLED: &str = "default/settled";
    const UNMANAGED: &str = "default/unmanaged";
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        for set in [SETTLED, UNMANAGED] {
            s.cluster.install(&daemon_set(set, V1)).await;
            s.await_pods(&Planned::all(V1).of(set)).await;
        }
        s.expect(Planned::all(V1).of(SETTLED)).await;
        s.lockstep.cli("enroll default/settled").await.ok();
        s.lockstep.finished("settled").await;
        let running = s.runs("new", V2).await;
        s.expect_outage(&[SETTLED]).await;
        s.lockstep.kill().await;

        s.restart_pod(SETTLED, "old").await;
        assert!(!s.restart_pod(UNMANAGED, "old").await.swapped);
        s.expect_deletions(UNMANAGED).await;
        s.cluster.install(&daemon_set(UNMANAGED, V2)).await;
        s.await_pods(&Planned::all(V2).of(UNMANAGED)).await;

        s.kill_pod(AGENT, "old").await;
        deepen_back_off(s).await;
        assert!(!s.cluster.uids(AGENT).await.contains_key("old"));
        assert_eq!(s.runs("new", V2).await.uid, running.uid);

        s.expect_recovery().await;
        s.lockstep.start().await;
        s.runs("old", V1).await;
    });
}

#[test]
fn pods_get_their_revision_while_postgres_hangs_or_is_down() {
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;

        s.expect_outage(&[]).await;
        s.postgres.pause();
        assert!(s.restart_pod(AGENT, "old").await.runs(V1));
        assert!(s.restart_pod(AGENT, "new").await.runs(V2));
        s.postgres.resume();

        s.postgres.crash().await;
        assert!(s.restart_pod(AGENT, "old").await.runs(V1));
        s.kubelets.add(old_node("late")).await.unwrap();
        s.runs("late", V1).await;
        assert_eq!(s.lockstep.try_ask(on("old")).await.unwrap_err().code(), Code::Unavailable);

        // No pod had to be tried twice, so admission answered within the API server's timeout.
        assert_eq!(failed_creates(s).await, 0);

        // The same process carries on when the database returns.
        s.expect_recovery().await;
        s.postgres.restart().await.unwrap();
        until("the database", async || s.lockstep.cluster_reasons().await, Vec::is_empty).await;
        s.upgrade("old").await;
        s.runs("old", V2).await;
    });
}

#[test]
fn an_upgrade_finishes_although_the_service_is_killed_at_every_step() {
    scenario(async |s| {
        s.split([old_node("n1"), old_node("n2"), old_node("n3"), new_node("n4")]).await;
        s.allow_claims(2, 2).await;

        // Killed as it grants: two are held afterwards, and the third still waits.
        let mut claims = Vec::new();
        for node in ["n1", "n2", "n3"] {
            claims.push(s.lockstep.ask(to_upgrade(node)).await);
        }
        s.lockstep.crash_and_restart().await;
        s.lockstep.claim_reaches(&claims[0], Held).await;
        s.lockstep.claim_reaches(&claims[1], Held).await;
        s.lockstep.claim_waits(&claims[2], Queued, "BudgetFull").await;

        // A kubelet changes while it is down, and it is killed again just after a release.
        s.lockstep.kill().await;
        s.kubelets.upgrade("n1", NEW_KUBELET).await.unwrap();
        // As if that took twice as long as the leases run. None of it counts.
        let age = "UPDATE clusters SET alive_at = alive_at - interval '2 hours';
            UPDATE claims SET expires_at = expires_at - interval '2 hours'";
        let mut sql = PgConnection::connect(&s.postgres.url()).await.unwrap();
        sqlx::raw_sql(age).execute(&mut sql).await.unwrap();
        s.lockstep.start().await;
        s.lockstep.release(&claims[0]).await;
        s.lockstep.crash_and_restart().await;
        s.lockstep.claim_reaches(&claims[0], Done).await;

        // Killed while a daemon is being replaced.
        s.lockstep.claim_reaches(&claims[2], Held).await;
        let old = s.runs("n2", V1).await;
        for node in ["n2", "n3"] {
            s.kubelets.upgrade(node, NEW_KUBELET).await.unwrap();
        }
        let uids = async || s.cluster.uids(AGENT).await;
        until("the old pod to go", uids, |uids| uids.get("n2") != Some(&old.uid)).await;
        s.lockstep.crash_and_restart().await;
        for claim in &claims[1..] {
            s.lockstep.settle(claim).await;
        }
        s.await_pods(&Planned::all(V2)).await;
        assert!(s.cluster.nodes().await.iter().all(|node| !node.cordoned));

        // Killed in a rollout, with its one slot in use.
        s.expect(Planned::all(V3).or(V2)).await;
        s.kubelets.set_image_behaviour(V3, Outcome::NeverReady);
        s.cluster.install(&agent(V3)).await;
        s.lockstep.rollout_waits(PLAN, "Updating").await;
        s.lockstep.crash_and_restart().await;
        s.lockstep.rollout_waits(PLAN, "NoSlot").await;
        s.kubelets.clear_image_behaviour(V3);
        s.finish(Planned::all(V3)).await;
    });
}

#[test]
fn what_changed_while_the_api_server_was_down_is_noticed() {
    scenario_with(Setup { spare_api_server: true, ..Setup::default() }, async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        let claim = s.lockstep.hold(to_upgrade("old")).await;

        s.cluster.stop_api_server().await;
        s.kubelets.upgrade("old", NEW_KUBELET).await.unwrap();
        s.lockstep.renew(&claim).await.unwrap();
        // People are told of it, and still see how the rollout last stood.
        let reasons = async || s.lockstep.cluster_reasons().await;
        until("the outage", reasons, |codes| codes.iter().any(|it| it == "ClusterUnreachable"))
            .await;
        assert_eq!(s.lockstep.rollout(PLAN).await.unwrap().nodes, 2);
        s.cluster.restart_api_server().await;

        s.runs("old", V2).await;
        s.lockstep.settle(&claim).await;
    });
}
