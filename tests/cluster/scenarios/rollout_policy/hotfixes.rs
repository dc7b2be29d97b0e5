//! A rule that comes before those of every plan version.

use std::assert_matches;

use sqlx::{Connection, PgConnection};

use super::prelude::*;

const PATCHED: &str = "agent:1.1";
const BROKEN: &str = "agent:1.2";

fn hotfix(image: &str) -> String {
    let revision = image.replace([':', '.'], "-");
    format!(
        "kind: Revision\nname: {revision}\ndaemonSet: {AGENT}\nfrom: image={V1}\n\
         images: {{agent: '{image}'}}\n---\n\
         kind: Hotfix\nname: overflow\ndaemonSet: {AGENT}\nrevision: {revision}\n\
         nodeSelector: {{matchLabels: {{pool: edge}}}}\nreason: parser overflow\n"
    )
}

/// Takes the agent from its plan into another, in one file with its hotfix.
fn moved_with(image: &str) -> String {
    let plan = |name: &str, set: &str| {
        format!(
            "kind: Plan\nname: {name}\ndaemonSets:\n\
             - {{namespace: default, name: {set}, rules: [{{name: all, revision: latest}}]}}\n"
        )
    };
    [plan(PLAN, "other"), plan("next", "agent"), hotfix(image)].join("---\n")
}

fn on_the_edge(image: &'static str) -> Planned {
    Planned::by(move |node| Some(if node.labels.contains_key("pool") { image } else { V1 }))
}

#[test]
fn a_hotfix_skips_phases_keeps_to_the_budget_and_leaves_a_paused_rollout_paused() {
    scenario(async |s| {
        let edge = |name| new_node(name).label("pool", "edge");
        s.manage([edge("e1"), edge("e2"), new_node("n1")], &latest_plan("1")).await;
        let approver = s.lockstep.approver("sre-1").await;
        let gate = s.gate(Work::Release(V2), "all", 0, 1).await;
        s.release_under(V2, "phases: [{name: all, approvals: 1}]").await;
        let rollout = s.lockstep.awaits_approval(PLAN, "all").await;
        s.lockstep.pause(PLAN).await;

        for (good, bad, field) in [
            ("reason: parser overflow", "", "reason"),
            ("revision: agent-1-1", "revision: latest", "revision"),
        ] {
            s.lockstep.try_apply(&hotfix(PATCHED).replace(good, bad)).await.exits(1, &[field]);
        }

        // Beside a plan, a dry run gives its pods to it alone.
        let both = format!("{}---\n{}", hotfix(PATCHED), latest_plan("2"));
        s.lockstep.dry_run(&both).await.exits(0, &["3 pods on 3 nodes", "hotfix/overflow"]);

        // One that fails gets no further than its first node, and deleting it mends that.
        s.expect(on_the_edge(BROKEN).or(V1)).await;
        s.kubelets.set_image_behaviour(BROKEN, Outcome::CrashLoop);
        s.lockstep.apply(&hotfix(BROKEN)).await;
        s.lockstep.failed(PLAN).await;
        s.lockstep.node_waits("e2", "HotfixFailing").await;
        assert_eq!(s.nodes_on(BROKEN).await, ["e1"]);
        s.lockstep.try_apply(&moved_with(BROKEN)).await.exits(1, &["can't move", "e1"]);
        let mut sql = PgConnection::connect(&s.postgres.url()).await.unwrap();
        let notices =
            sqlx::query_scalar("SELECT message FROM outbox WHERE action = 'HotfixFailed'");
        let notices: Vec<String> = notices.fetch_all(&mut sql).await.unwrap();
        assert_matches!(&notices[..], [only] if only.contains("e1"));
        s.lockstep.cli("delete hotfix overflow").await.ok();
        s.reach(Planned::all(V1)).await;

        s.expect(on_the_edge(PATCHED).or(V1)).await;
        s.lockstep.apply(&hotfix(PATCHED)).await;
        s.reach(on_the_edge(PATCHED)).await;
        s.add_nodes([edge("e3")]).await;
        s.runs("e3", PATCHED).await;
        s.lockstep.node_waits("n1", "Paused").await;
        let paused = s.lockstep.rollout(PLAN).await.unwrap();
        assert_eq!((paused.state(), paused.version), (RolloutState::Paused, rollout.version));

        // It outlasts the rollout, and its nodes join the others once it is deleted.
        s.expect(on_the_edge(PATCHED).or(V2)).await;
        s.approve(&approver, &rollout, gate).await;
        s.lockstep.resume(PLAN).await;
        s.lockstep.finished(PLAN).await;
        assert_eq!(s.nodes_on(V2).await, ["n1"]);
        let status = async |of: &str| {
            let printed = s.lockstep.cli(&format!("get {of} -o json")).await.ok();
            serde_json::from_str::<serde_json::Value>(&printed).unwrap()["status"].take()
        };
        let (fix, revision) = (status("hotfix overflow").await, status("revision agent-1-1").await);
        assert_eq!([&fix["nodes"], &fix["done"], &revision["pods"]], [&json!(3); 3]);
        s.lockstep.cli("delete hotfix overflow").await.ok();
        s.finish(Planned::all(V2)).await;
    });
}

#[test]
fn a_daemon_set_that_moves_to_another_plan_keeps_its_hotfix() {
    scenario(async |s| {
        let nodes = (1..=6).map(|n| new_node(&format!("e{n}")).label("pool", "edge"));
        s.manage(nodes, &latest_plan("1")).await;
        let listed = s.lockstep.dry_run(&hotfix(PATCHED)).await.ok();
        assert!((1..=6).all(|n| listed.contains(&format!("\ne{n} "))), "{listed}");
        s.expect(on_the_edge(PATCHED).or(V1)).await;
        s.lockstep.apply(&hotfix(PATCHED)).await;
        s.finish(on_the_edge(PATCHED)).await;
        let pods = s.cluster.uids(AGENT).await;
        let narrower = hotfix(PATCHED).replace("pool: edge", "kubernetes.io/hostname: e1");
        s.lockstep.dry_run(&narrower).await.exits(0, &["5 pods on 5 nodes", V1]);

        let output = s.lockstep.try_apply(&moved_with(PATCHED)).await;
        assert!(!output.stderr.contains("leaves"), "{}", output.stderr);
        output.exits(0, &["hotfix/overflow unchanged"]);
        s.lockstep.finished("next").await;
        s.lockstep.cli("get hotfix overflow").await.ok();
        assert_eq!(s.cluster.uids(AGENT).await, pods);
    });
}
