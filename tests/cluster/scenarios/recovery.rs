//! The cluster's copy of the plans: starting from it, and rebuilding a database from it.

use k8s_openapi::api::core::v1::Secret;
use kube::api::{Api, ListParams};
use sqlx::{AssertSqlSafe, Connection, PgConnection};

use super::outages::deepen_back_off;
use super::prelude::*;
use crate::harness::scenario_breaking;

/// The agent with a variable that can't be compressed to much under 250 kB.
fn bulky_agent() -> Value {
    let noise: String = (0..16_000).map(|_| uuid::Uuid::new_v4().simple().to_string()).collect();
    let mut manifest = agent(V3);
    manifest["spec"]["template"]["spec"]["containers"][0]["env"] =
        json!([{"name": "NOISE", "value": noise}]);
    manifest
}

#[test]
fn after_everything_has_restarted_daemons_return_while_postgres_is_down_or_hangs() {
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        // Revisions that one object can't hold. The last is the template, and no node has it yet.
        s.lockstep.pause(PLAN).await;
        for version in 3..=6 {
            s.cluster.install(&bulky_agent()).await;
            s.lockstep.rollout_is(PLAN, |rollout| rollout.version == version).await;
        }
        s.copied().await;
        let parts = ListParams::default().labels("lockstep.dev/holds=plans");
        let parts = Api::<Secret>::all(s.cluster.client()).list_metadata(&parts).await.unwrap();
        assert!(parts.items.len() > 1);

        s.expect_outage(&[]).await;
        s.lockstep.kill().await;
        s.postgres.crash().await;
        s.expect_deletions(AGENT).await;
        for node in ["old", "new"] {
            s.kubelets.power_off(node).await.unwrap();
            s.kubelets.boot(node).await.unwrap();
        }
        until("the pods to go", async || s.cluster.daemons(AGENT).await, Vec::is_empty).await;
        deepen_back_off(s).await;
        s.lockstep.start().await;
        s.runs("old", V1).await;
        s.runs("new", V2).await;
        s.lockstep.cli("get clusters").await.exits(0, &["DatabaseUnavailable"]);

        s.postgres.restart().await.unwrap();
        s.postgres.pause();
        s.lockstep.crash_and_restart().await;
        assert!(s.restart_pod(AGENT, "old").await.runs(V1));

        s.expect_recovery().await;
        s.postgres.resume();
        until("the database", async || s.lockstep.cluster_reasons().await, Vec::is_empty).await;
        let claim = s.lockstep.hold(on("old")).await;
        s.lockstep.settle(&claim).await;
    });
}

/// Makes another database beside the scenario's, and returns its URL.
async fn database(s: &Scenario, name: &str, template: &str) -> String {
    let url_of = |name: &str| s.postgres.url().replace("/postgres?", &format!("/{name}?"));
    let mut sql = PgConnection::connect(&url_of("template1")).await.unwrap();
    let create = format!("CREATE DATABASE {name} TEMPLATE {template}");
    sqlx::raw_sql(AssertSqlSafe(create)).execute(&mut sql).await.unwrap();
    url_of(name)
}

async fn restart_on(s: &mut Scenario, url: &str) {
    s.lockstep.stop().await;
    s.lockstep.database_url = Some(url.into());
    s.lockstep.start().await;
}

/// Nothing is rewound, released or changed, and pods still get their revisions.
async fn is_held_still(s: &mut Scenario, claim: &str, cause: &str) {
    assert_eq!(s.lockstep.cluster_reasons().await, ["DatabaseMismatch"]);
    let status = s.lockstep.cli("status").await.ok();
    assert!(status.matches(cause).count() == 1 && !status.contains("rollout/"), "{status}");
    s.lockstep.cli("claim new --no-queue").await.exits(3, &["not now"]);
    s.lockstep.cli("pause agent").await.exits(3, &[cause, "lockstep recover"]);
    s.lockstep.cli(&format!("release {claim}")).await.exits(3, &[cause]);
    assert!(s.restart_pod(AGENT, "old").await.runs(V1));
    assert!(s.restart_pod(AGENT, "new").await.runs(V3));
    assert!(s.cluster.node("old").await.cordoned);
    assert_eq!(s.cluster.strategy(AGENT).await, "OnDelete");
}

#[test]
fn a_restored_or_empty_database_changes_nothing_until_it_is_recovered() {
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        s.lockstep.cli("recover").await.exits(1, &["nothing to recover"]);
        let original = s.postgres.url();
        s.lockstep.stop().await;
        let backup = database(s, "backup", "postgres").await;
        let empty = database(s, "empty", "template0").await;
        s.lockstep.start().await;

        // What the backup lacks: a rollout, a budget and a claim.
        s.expect(Planned::split(V1, V3).or(V2)).await;
        s.cluster.install(&agent(V3)).await;
        s.finish(Planned::split(V1, V3)).await;
        s.allow_claims(2, 2).await;
        let claim = s.lockstep.hold(on("old")).await;
        let documents = async |s: &Scenario| {
            let plan = s.lockstep.cli("get plan agent -o yaml").await.ok();
            (plan, s.lockstep.cli("get revisions").await.ok().lines().count())
        };
        let before = documents(s).await;

        for (url, cause) in [(&backup, "older than"), (&empty, "is empty")] {
            restart_on(s, url).await;
            is_held_still(s, &claim, cause).await;
            s.lockstep.cli("recover --dry-run").await.exits(0, &["agent", "open claims: 1"]);
            assert_eq!(s.lockstep.cluster_reasons().await, ["DatabaseMismatch"]);

            let pods = s.cluster.uids(AGENT).await;
            s.lockstep.cli("recover").await.exits(0, &["recovered", "unfreeze"]);
            until("the freeze", async || s.lockstep.cluster_reasons().await, |r| r == &["Frozen"])
                .await;
            s.lockstep.cli("unfreeze").await.ok();
            s.lockstep.finished(PLAN).await;
            assert_eq!(documents(s).await, before);
            s.lockstep.cli(&format!("renew {claim}")).await.ok();
            assert_eq!(s.lockstep.claim(&claim).await.unwrap().state(), Held);
            assert_eq!(s.cluster.uids(AGENT).await, pods);
            assert_eq!(s.lockstep.audited("ClusterRecovered").await.len(), 1);
        }

        // The first database is now another installation's. The checkers need its audit log.
        restart_on(s, &original).await;
        is_held_still(s, &claim, "another installation's").await;
        s.lockstep.cli("recover").await.ok();
        s.lockstep.settle(&claim).await;
        assert!(!s.cluster.node("old").await.cordoned);
    });
}

#[test]
fn a_grant_that_only_a_running_replica_remembers_keeps_its_cordon() {
    scenario_breaking(&["Durable"], async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        s.copied().await;
        let copy = object("v1", "Secret", "kube-system/lockstep-plans", json!({}));
        let mut stale = s.cluster.get(&copy).await.unwrap();
        let mut sql = PgConnection::connect(&s.postgres.url()).await.unwrap();
        let count = sqlx::query_scalar("SELECT decisions FROM clusters");
        let decisions: i64 = count.fetch_one(&mut sql).await.unwrap();
        s.lockstep.hold(on("old")).await;
        s.copied().await;

        // As if Postgres had failed over to a standby, before either it or the copy had the grant.
        stale["metadata"]["resourceVersion"].take();
        s.cluster.patch(&stale).await;
        let lose = "WITH lost AS (DELETE FROM claims) UPDATE clusters SET decisions = $1";
        sqlx::query(lose).bind(decisions).execute(&mut sql).await.unwrap();
        let reasons = async || s.lockstep.cluster_reasons().await;
        until("the loss to be seen", reasons, |reasons| reasons == &["DatabaseMismatch"]).await;

        s.lockstep.crash_and_restart().await;
        assert_eq!(s.lockstep.cluster_reasons().await, ["DatabaseMismatch"]);
        s.lockstep.cli("recover").await.exits(0, &["old stays cordoned"]);
        s.lockstep.cli("unfreeze").await.ok();
        s.lockstep.finished(PLAN).await;
        assert!(s.cluster.node("old").await.cordoned);
    });
}
