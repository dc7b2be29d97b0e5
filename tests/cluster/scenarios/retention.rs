//! What is old is deleted, and nothing that is still needed goes with it.

use k8s_openapi::api::apps::v1::ControllerRevision;
use sqlx::{Connection, PgConnection};

use super::prelude::*;

/// Moves what has happened into the past. The service's own defaults then apply.
const AGE: &str = "
    UPDATE claims SET ended_at = now() - interval '31 days' WHERE request = 'old';
    UPDATE claims SET ended_at = now() - interval '29 days' WHERE request = 'recent';
    UPDATE requests SET at = now() - interval '8 days';
    UPDATE plan_versions SET created_at = now() - interval '181 days';
    UPDATE revisions SET created_at = now() - interval '181 days';
    INSERT INTO events (cluster, id, at, actor, action, subject, message) OVERRIDING SYSTEM VALUE
    SELECT id, -n, now() - interval '401 days', 'sre-1', 'Ancient', 'budget/all', ''
    FROM clusters, generate_series(1, 2500) n";

fn asked(request_id: &str) -> CreateClaimRequest {
    CreateClaimRequest { request_id: request_id.into(), ..on("n1") }
}

/// Makes versions 2 to 16, each with a revision of its own. Only the second has [`V2`].
async fn make_history(s: &mut Scenario) {
    s.lockstep.pause(PLAN).await;
    s.expect(Planned::all(V3).or(V1)).await;
    for version in 2..=16 {
        let template = json!({"metadata": {"annotations": {"release": version.to_string()}}});
        let spec = json!({"revisionHistoryLimit": 100, "template": template});
        s.cluster.install(&agent_with(if version == 2 { V2 } else { V3 }, spec)).await;
        s.lockstep.rollout_is(PLAN, |rollout| rollout.version == version).await;
        if version == 15 {
            s.lockstep.resume(PLAN).await;
        }
        if version >= 15 {
            s.lockstep.finished(PLAN).await;
        }
    }
    let recorded = kube::Api::<ControllerRevision>::default_namespaced(s.cluster.client());
    for entry in recorded.list(&Default::default()).await.unwrap() {
        if entry.revision <= 5 {
            recorded.delete(&entry.metadata.name.unwrap(), &Default::default()).await.unwrap();
        }
    }
}

#[test]
fn old_records_go_and_what_is_needed_stays() {
    scenario(async |s| {
        s.manage(nodes(1), &latest_plan("1")).await;
        make_history(s).await;
        for round in 1..=12 {
            let target = format!("{{kubeletVersion: 1.{round}.0}}");
            let selector = "{matchLabels: {pool: absent}}";
            let upgrade = format!(
                "{{kind: NodeUpgrade, name: k8s, nodeSelector: {selector}, target: {target}}}"
            );
            s.lockstep.apply(&upgrade).await;
            s.lockstep.finished("k8s").await;
        }
        let old = s.lockstep.hold(asked("old")).await;
        s.lockstep.settle(&old).await;
        // The checker is not to ask for what is about to be deleted.
        s.lockstep.receipts.take();
        let recent = s.lockstep.hold(asked("recent")).await;
        s.lockstep.settle(&recent).await;
        let (pods, events) = (s.cluster.uids(AGENT).await, s.lockstep.events().await);

        s.lockstep.stop().await;
        let mut sql = PgConnection::connect(&s.postgres.url()).await.unwrap();
        sqlx::raw_sql(AGE).execute(&mut sql).await.unwrap();
        s.lockstep.flags = vec!["--keep-requests=5m".into()];
        s.lockstep.fail_to_start().await.exits(2, &["--keep-requests", "an hour or more"]);
        s.lockstep.flags.clear();
        s.lockstep.start().await;

        let mut list = async |query: &'static str| -> Vec<String> {
            sqlx::query_scalar(query).fetch_all(&mut sql).await.unwrap()
        };
        // The first is pinned, `image=` names the second, and Kubernetes still has the sixth.
        let revisions = "SELECT serial::text FROM revisions WHERE serial < 8 ORDER BY 1";
        until("a sweep", async || list(revisions).await, |left| left == &["1", "2", "6", "7"])
            .await;
        let versions = "SELECT plan || number FROM plan_versions
            WHERE number < CASE plan WHEN 'k8s' THEN 4 ELSE 9 END ORDER BY 1";
        assert_eq!(list(versions).await, ["agent1", "agent7", "agent8", "k8s3"]);
        assert_eq!(list("SELECT id FROM requests").await, ["recent"]);
        assert_eq!(s.lockstep.events().await[..events.len()], events);
        assert_eq!(s.lockstep.audited("RevisionPruned").await.len(), 3);
        s.lockstep.dry_run(&plan(&[rest(&image(V2))])).await.ok();
        assert_eq!(s.cluster.uids(AGENT).await, pods);

        // A request is remembered for as long as its claim is. Then it is a new one.
        assert_eq!(s.lockstep.ask(asked("recent")).await, recent);
        let again = s.lockstep.hold(asked("old")).await;
        assert_eq!(s.lockstep.renew(&old).await.unwrap_err().code(), Code::NotFound);
        let refusal = s.lockstep.try_release(releasing(&old)).await.unwrap_err();
        assert_eq!(refusal.code(), Code::NotFound);
        assert_eq!(s.lockstep.claim(&again).await.unwrap().state(), Held);
        s.lockstep.settle(&again).await;

        s.lockstep.roll_back(PLAN).await.unwrap();
        s.lockstep.rolled_back(PLAN).await;
        let pod = s.cluster.get(&manifest_of(&s.runs("n1", V3).await)).await.unwrap();
        assert_eq!(pod["metadata"]["annotations"]["release"], "15");
    });
}
