//! Taking a DaemonSet under a plan, living beside its installer, and giving it back.

use super::prelude::*;
use crate::harness::{process, wait::DEADLINE};

async fn assert_given_back(s: &Scenario, daemon_set: &str, strategy: &str) {
    assert_eq!(s.cluster.strategy(daemon_set).await, strategy);
    let annotations = s.cluster.daemon_set(daemon_set).await.metadata.annotations;
    let ours = annotations.iter().flatten().any(|(key, _)| key.starts_with("lockstep.dev/"));
    assert!(!ours, "{annotations:?}");
}

#[test]
fn enrolling_reapplying_and_deleting_restart_nothing() {
    scenario(async |s| {
        let manifest = |image| {
            agent_with(image, json!({"updateStrategy": {"rollingUpdate": {"maxUnavailable": 2}}}))
        };
        s.add_nodes(nodes(3)).await;
        s.install_agent(&manifest(V1)).await;
        let (pods, found) = (s.cluster.uids(AGENT).await, s.cluster.daemon_set(AGENT).await.spec);

        s.lockstep.cli("enroll default/agent").await.ok();
        assert_eq!(s.cluster.strategy(AGENT).await, "OnDelete");
        assert_eq!(s.lockstep.finished(PLAN).await.slot_limit, 2);

        // The installer still says RollingUpdate, and meets no conflict.
        s.cluster.install(&manifest(V1)).await;
        assert_eq!(s.cluster.strategy(AGENT).await, "OnDelete");

        // Applying what is already stored makes no version and no event.
        let events = s.lockstep.events().await;
        s.lockstep.apply(&s.lockstep.cli("get plans -o yaml").await.ok()).await;
        assert_eq!(s.lockstep.events().await, events);

        s.lockstep.cli("delete plan agent").await.ok();
        assert_given_back(s, AGENT, "RollingUpdate").await;
        assert_eq!(s.cluster.daemon_set(AGENT).await.spec, found);
        s.cluster.observed(AGENT).await;
        assert_eq!(s.cluster.uids(AGENT).await, pods);

        // From here on the native controller is in charge, and needs no service.
        s.expect_unmanaged(AGENT).await;
        s.lockstep.stop().await;
        s.cluster.install(&manifest(V2)).await;
        s.await_pods(&Planned::all(V2)).await;
    });
}

#[test]
fn enrolling_a_daemon_set_with_old_pods_keeps_them_until_resumed() {
    scenario(async |s| {
        let on_delete = json!({"updateStrategy": {"type": "OnDelete", "rollingUpdate": null}});
        s.add_nodes(nodes(2)).await;
        s.install_agent(&agent_with(V1, on_delete.clone())).await;
        s.cluster.install(&agent_with(V2, on_delete)).await;
        s.cluster.observed(AGENT).await;
        let pods = s.cluster.uids(AGENT).await;

        s.lockstep.cli("enroll default/agent").await.ok();
        s.lockstep.node_waits("n1", "Paused").await;
        assert_eq!(s.lockstep.rollout(PLAN).await.unwrap().state(), RolloutState::Paused);
        assert_eq!(s.cluster.uids(AGENT).await, pods);
        assert!(s.restart_pod(AGENT, "n1").await.runs(V1));

        s.expect(Planned::all(V2)).await;
        s.lockstep.cli("resume agent").await.ok();
        s.finish(Planned::all(V2)).await;
        s.lockstep.cli("delete plan agent").await.ok();
        assert_given_back(s, AGENT, "OnDelete").await;
    });
}

#[test]
fn a_split_daemon_set_survives_dry_runs_edits_and_the_deletion_of_its_plan() {
    scenario(async |s| {
        s.split([
            old_node("old").label("pool", "legacy"),
            new_node("new").label("pool", "general"),
        ])
        .await;
        let (pods, events) = (s.cluster.uids(AGENT).await, s.lockstep.events().await);

        // A dry run names what would change.
        let changes = s.lockstep.dry_run(&latest_plan("1")).await.ok();
        assert!(changes.lines().any(|line| line.contains("old") && line.contains(V2)), "{changes}");
        let idle = plan(&[rule("future", "kubeletVersion: '>=2'", "latest"), rest("latest")]);
        s.lockstep.dry_run(&idle).await.exits(0, &["rule future", "matches no node"]);
        assert_eq!(s.lockstep.events().await, events);

        // Natively, RollingUpdate would now replace the old node's pod.
        s.cluster.install(&agent(V2)).await;
        assert_eq!(s.cluster.strategy(AGENT).await, "OnDelete");
        let mut kubectl = process::program(s.cluster.plane().await.kubectl());
        let rolling = json!({"spec": {"updateStrategy": {"type": "RollingUpdate"}}}).to_string();
        kubectl.arg("--kubeconfig").arg(s.cluster.admin_kubeconfig());
        kubectl.args(["patch", "daemonset/agent", "--dry-run=server", "-p", &rolling]);
        process::run(kubectl, "", DEADLINE).await.exits(0, &["Warning", "stays OnDelete"]);

        // Natively, this would delete it at once.
        let narrowed = agent_with_pod(V3, json!({"nodeSelector": {"pool": "general"}}));
        let refusal = s.cluster.try_install(&narrowed).await.unwrap_err().to_string();
        assert!(refusal.contains("denied") && refusal.contains("old"), "{refusal}");

        // A placement that strands nobody passes.
        s.lockstep.cli("pause agent").await.ok();
        let linux = json!({"nodeSelector": {"kubernetes.io/os": "linux"}});
        s.cluster.install(&agent_with_pod(V3, linux)).await;
        s.lockstep.node_waits("new", "Paused").await;

        s.lockstep.cli("delete plan agent").await.exits(0, &["OnDelete"]);
        assert_given_back(s, AGENT, "OnDelete").await;
        s.cluster.observed(AGENT).await;
        assert_eq!(s.cluster.uids(AGENT).await, pods);

        s.expect_unmanaged(AGENT).await;
        assert!(s.restart_pod(AGENT, "old").await.runs(V3));
    });
}

#[test]
fn uninstall_gives_every_daemon_set_back_and_restarts_nothing() {
    const SETTLED: &str = "default/settled";
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        s.cluster.install(&daemon_set(SETTLED, V1)).await;
        s.reach(Planned::all(V1).of(SETTLED)).await;
        s.lockstep.cli("enroll default/settled").await.ok();
        let pods = s.cluster.pods().await;

        s.lockstep.cli("uninstall").await.exits(1, &[]);
        s.lockstep.stop().await;
        s.lockstep.cli("uninstall --dry-run").await.exits(0, &[AGENT, SETTLED]);
        assert_eq!(s.cluster.strategy(SETTLED).await, "OnDelete");
        assert!(s.cluster.get(&webhooks()).await.is_some());

        s.lockstep.cli("uninstall").await.exits(0, &[AGENT, SETTLED, "OnDelete"]);
        assert_eq!(s.cluster.get(&webhooks()).await, None);
        assert_given_back(s, SETTLED, "RollingUpdate").await;
        assert_given_back(s, AGENT, "OnDelete").await;
        s.cluster.observed(SETTLED).await;
        assert_eq!(s.cluster.pods().await, pods);

        s.expect_unmanaged(AGENT).await;
        assert!(s.restart_pod(AGENT, "old").await.runs(V2));
    });
}

#[test]
fn a_plan_may_precede_its_daemon_set_and_outlives_a_reinstall() {
    scenario(async |s| {
        s.add_nodes([old_node("old"), new_node("new")]).await;
        let first = json!({
            "kind": "Revision",
            "name": "first",
            "daemonSet": AGENT,
            "template": pod_template("agent", V1),
        });
        s.expect(Planned::split(V1, V2)).await;
        s.lockstep.apply(&format!("{first}\n---\n{}", plan(&split_rules("first")))).await;
        s.lockstep.rollout_waits(PLAN, "DaemonSetAbsent").await;

        // The old node never runs the template, not even with its first pod.
        for _ in ["install", "reinstall"] {
            s.cluster.install(&agent(V2)).await;
            assert_eq!(s.cluster.strategy(AGENT).await, "OnDelete");
            s.finish(Planned::split(V1, V2)).await;
            assert!(s.restart_pod(AGENT, "old").await.runs(V1));

            s.remove_agent().await;
            s.lockstep.rollout_waits(PLAN, "DaemonSetAbsent").await;
        }
    });
}
