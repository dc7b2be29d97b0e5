//! `startupTaint`: daemons before workloads.

use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1 as core;
use kube::Api;
use kube::runtime::{WatchStreamExt, watcher};
use lockstep_proto::v1::Reason;
use lockstep_sandbox::NodeSpec;

use super::*;
use crate::harness::objects::Node;
use crate::harness::wait::DEADLINE;

pub(super) const KEY: &str = "startup-taint.cluster-autoscaler.kubernetes.io/lockstep";

pub(super) fn gating(plan: &str, fields: &str) -> String {
    format!("{plan}startupTaint: {{{fields}}}\n")
}

fn tainted(node: NodeSpec) -> NodeSpec {
    node.taint(KEY, "", "NoSchedule")
}

pub(super) fn is_gated(node: &Node) -> bool {
    node.taints.iter().any(|key| key == KEY)
}

pub(super) async fn opens(s: &Scenario, node: &str) {
    until("the taint to go", async || s.cluster.node(node).await, |node| !is_gated(node)).await;
}

#[test]
fn switching_it_on_and_off_restarts_nothing_and_leaves_the_installer_in_charge() {
    scenario(async |s| {
        let tolerations = json!({"tolerations": [{"key": "gpu", "operator": "Exists"}]});
        let manifest = |image| agent_with_pod(image, tolerations.clone());
        s.add_nodes(nodes(2)).await;
        s.install_agent(&manifest(V1)).await;
        let (before, found) = (containers(s).await, s.cluster.daemon_set(AGENT).await.spec);
        let plan = gating(&latest_plan("1"), "");
        s.lockstep.apply(&plan).await;
        assert_eq!(s.lockstep.finished(PLAN).await.version, 1);

        // The installer owns the list of tolerations, and meets no conflict.
        let applied = s.cluster.install(&manifest(V1)).await;
        assert_eq!(applied.data["spec"]["template"]["spec"]["tolerations"][1]["key"], KEY);
        assert_eq!(s.lockstep.finished(PLAN).await.version, 1);
        assert_eq!(containers(s).await, before);

        s.lockstep.cli("delete plan agent").await.exits(0, &["RollingUpdate"]);
        s.cluster.observed(AGENT).await;
        let set = s.cluster.daemon_set(AGENT).await;
        assert_eq!(set.spec, found);
        let mut annotations = set.metadata.annotations.iter().flatten();
        assert!(annotations.all(|(key, _)| !key.starts_with("lockstep.dev/")), "{set:?}");
        s.cluster.install(&manifest(V1)).await;
        assert_eq!(containers(s).await, before);

        // A new release tolerates it too.
        s.lockstep.apply(&plan).await;
        s.lockstep.finished(PLAN).await;
        s.expect(Planned::all(V2)).await;
        s.cluster.install(&manifest(V2)).await;
        s.finish(Planned::all(V2)).await;
        s.kubelets.set_node_behaviour("n3", Outcome::NeverReady);
        s.add_nodes([tainted(new_node("n3"))]).await;
        s.cluster.daemon(AGENT, "n3", |pod| pod.scheduled).await;

        // Nothing would lift the taint after Lockstep, so it goes with it.
        let before = s.cluster.uids(AGENT).await;
        s.lockstep.stop().await;
        s.lockstep.cli("uninstall").await.exits(0, &["RollingUpdate"]);
        assert!(!is_gated(&s.cluster.node("n3").await));
        let set = s.cluster.get(&agent(V2)).await.unwrap();
        assert_eq!(set["spec"]["template"]["spec"]["tolerations"], tolerations["tolerations"]);
        assert_eq!(set["spec"]["updateStrategy"]["type"], "RollingUpdate");
        s.cluster.install(&manifest(V2)).await;
        s.cluster.observed(AGENT).await;
        assert_eq!(s.cluster.uids(AGENT).await, before);
    });
}

#[test]
fn a_node_stays_gated_until_every_daemon_that_belongs_there_runs_its_planned_revision() {
    const DRIVER: &str = "default/driver";
    const DRIVER_IMAGE: &str = "driver:1";
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        let mut driver = daemon_set(DRIVER, DRIVER_IMAGE);
        driver["spec"]["template"]["spec"]["nodeSelector"] = json!({"gpu": "yes"});
        s.cluster.install(&driver).await;
        s.cluster.observed(DRIVER).await;
        let before = containers(s).await;

        // The driver would wait for the agent, until its own plan gates too.
        let plan = gating(&split_plan(), "") + "rollout: {progressDeadline: 1s}\n";
        let dry_run = async || {
            let output = s.lockstep.dry_run(&plan).await;
            output.stdout + &output.stderr
        };
        until("a warning", dry_run, |said| said.contains(DRIVER) && said.contains(KEY)).await;
        s.lockstep.apply(&plan).await;
        s.lockstep.finished(PLAN).await;
        let with_gpu = |node: &Node| node.labels.contains_key("gpu").then_some(DRIVER_IMAGE);
        s.expect(Planned::by(with_gpu).of(DRIVER)).await;
        s.lockstep.apply(&gating(&plan_for(DRIVER, &[rest("latest")]), "")).await;
        s.lockstep.finished("driver").await;
        assert_eq!(containers(s).await, before);

        // The pinned revision is from before the taint, and tolerates it all the same.
        s.kubelets.set_image_behaviour(DRIVER_IMAGE, Outcome::NeverReady);
        s.add_nodes([old_node("plain"), new_node("gpu").label("gpu", "yes")].map(tainted)).await;
        opens(s, "plain").await;
        assert!(s.runs("plain", V1).await.swapped);
        s.runs("gpu", V2).await;
        let names_it = |r: &Reason| r.code == "Gated" && r.message.contains(DRIVER);
        s.lockstep.sees("gpu", |node| node.reasons.iter().any(names_it)).await;
        assert!(is_gated(&s.cluster.node("gpu").await));
        s.kubelets.clear_image_behaviour(DRIVER_IMAGE);
        opens(s, "gpu").await;

        // Cluster API's taint keeps the daemon away for a while, and ours outlasts it.
        const THEIRS: &str = "node.cluster.x-k8s.io/uninitialized";
        s.add_nodes([tainted(new_node("fresh")).taint(THEIRS, "", "NoSchedule")]).await;
        let names_it = |r: &Reason| r.code == "Gated" && r.message.contains(THEIRS);
        s.lockstep.sees("fresh", |node| node.reasons.iter().any(names_it)).await;
        s.kubelets.update("fresh", |spec| spec.without_taint(THEIRS)).await.unwrap();
        opens(s, "fresh").await;

        // One that stays gated past the deadline is reported.
        s.kubelets.set_node_behaviour("sick", Outcome::CrashLoop);
        s.add_nodes([tainted(new_node("sick"))]).await;
        let warnings = async || s.lockstep.rollout(PLAN).await.unwrap().warnings;
        let names_it = |r: &Reason| {
            r.code == "Gated" && r.details["node"] == "sick" && r.message.contains("CrashLoop")
        };
        until("a warning", warnings, |all| all.iter().any(names_it)).await;
        s.lockstep.cli("why sick").await.exits(0, &[KEY, "CrashLoopBackOff"]);
        s.lockstep.cli("describe rollout agent").await.exits(0, &[KEY]);

        // It stays for as long as some plan gates on it.
        s.lockstep.cli("delete plan driver").await.ok();
        assert!(is_gated(&s.cluster.node("sick").await));
        s.lockstep.try_apply(&split_plan()).await.exits(0, &["nothing lifts the taint"]);
        assert!(!is_gated(&s.cluster.node("sick").await));
    });
}

#[test]
fn no_pending_workload_lands_on_a_new_node_before_its_daemon_is_ready() {
    const WORKLOADS: usize = 300;
    scenario(async |s| {
        s.manage(nodes(1), &gating(&latest_plan("1"), "addToNewNodes: true")).await;
        let pending = stream::iter(0..WORKLOADS).for_each_concurrent(16, async |n| {
            let mut pod =
                object("v1", "Pod", &format!("default/web-{n}"), pod_template("web", "web:1"));
            pod["spec"]["nodeSelector"] = json!({POOL: "web"});
            s.cluster.install(&pod).await;
        });
        pending.await;

        let pods = Api::<core::Pod>::all(s.cluster.client());
        let mut events = Box::pin(watcher(pods, watcher::Config::default()).default_backoff());
        while !matches!(events.try_next().await.unwrap(), Some(watcher::Event::InitDone)) {}
        let daemon_came_first = async {
            let mut changes = events.applied_objects().map_ok(Pod::from);
            let mut is_ready = false;
            loop {
                let pod = changes.try_next().await.unwrap().unwrap();
                is_ready |= pod.daemon_set == AGENT && pod.node == "joiner" && pod.is_ready();
                if pod.runs("web:1") && pod.scheduled {
                    return is_ready;
                }
            }
        };
        let join = async {
            s.kubelets.set_node_behaviour("joiner", Outcome::NeverReady);
            s.add_nodes([new_node("joiner").label(POOL, "web")]).await;
            s.cluster.daemon(AGENT, "joiner", |pod| pod.scheduled).await;
            s.lockstep.node_waits("joiner", "Gated").await;
            s.lockstep
                .sees("joiner", |node| node.state() == lockstep_proto::v1::NodeState::Gated)
                .await;
            s.kubelets.clear_node_behaviour("joiner");
        };
        let (came_first, ()) =
            tokio::join!(tokio::time::timeout(2 * DEADLINE, daemon_came_first), join);
        assert!(came_first.expect("a workload lands in the end"));

        // In an outage a node still registers, and gets no taint that nothing would lift.
        s.postgres.crash().await;
        let reasons = async || s.lockstep.cluster_reasons().await;
        until("the outage", reasons, |codes| codes == &["DatabaseUnavailable"]).await;
        s.kubelets.add(new_node("for-postgres")).await.unwrap();
        assert!(!is_gated(&s.cluster.node("for-postgres").await));
        s.postgres.restart().await.unwrap();
        s.lockstep.kill().await;
        s.kubelets.add(new_node("early")).await.unwrap();
        assert!(!is_gated(&s.cluster.node("early").await));
    });
}

#[test]
fn the_taint_goes_from_fifty_nodes_and_another_writer_loses_no_edit() {
    const EDITS: usize = 4;
    let soft = |node: NodeSpec, key: String| node.taint(&key, "", "PreferNoSchedule");
    scenario(async |s| {
        s.manage([new_node("first")], &gating(&latest_plan("1"), "")).await;
        s.kubelets.set_heartbeat_interval(Duration::from_secs(10));
        s.kubelets.set_default_behaviour(Outcome::NeverReady);
        let crowded = |node| tainted((0..EDITS).map(|n| format!("going-{n}")).fold(node, soft));
        s.add_nodes(nodes(50).map(crowded)).await;
        let pods = async || s.cluster.daemons(AGENT).await;
        until("all pods", pods, |pods| pods.iter().filter(|pod| pod.scheduled).count() == 51).await;

        // Each edit moves our taint up the list, while Lockstep is about to remove it.
        let edit = async |node: NodeSpec| {
            s.kubelets.set_node_behaviour(node.name(), Outcome::Ready);
            for n in 0..EDITS {
                let swap = |spec: NodeSpec| {
                    soft(spec.without_taint(&format!("going-{n}")), format!("coming-{n}"))
                };
                s.kubelets.update(node.name(), swap).await.unwrap();
            }
        };
        stream::iter(nodes(50)).for_each_concurrent(10, &edit).await;

        let all = async || s.cluster.nodes().await;
        until("the taint to go", all, |nodes| !nodes.iter().any(is_gated)).await;
        let theirs: Vec<_> = (0..EDITS).map(|n| format!("coming-{n}")).collect();
        for node in all().await.iter().filter(|node| node.name != "first") {
            assert_eq!(node.taints, theirs, "{}", node.name);
        }
    });
}
