//! Nodes that someone else has taken out of service, and how Lockstep says that it has.

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{Patch, PatchParams};
use lockstep_proto::v1::UnavailableCause as Cause;

use super::prelude::*;

const MAINTENANCE: &str = "MaintenanceInProgress";
const DRAIN: &str = "DrainInProgress";
const SHUTDOWN: &str = "GracefulNodeShutdownInProgress";

/// Sets a condition as another party would.
async fn set_condition(s: &Scenario, node: &str, kind: &str, status: &str) {
    let condition = json!({"type": kind, "status": status, "reason": "Firmware"});
    let patch = Patch::Strategic(json!({"status": {"conditions": [condition]}}));
    let nodes = Api::<Node>::all(s.cluster.client());
    nodes.patch_status(node, &PatchParams::default(), &patch).await.unwrap();
}

/// Waits until a node's true conditions of maintenance and drain are just these, as `TYPE/REASON`.
async fn has_conditions(s: &Scenario, node: &str, wanted: &[&str]) {
    let read = async || {
        let node = Api::<Node>::all(s.cluster.client()).get(node).await.unwrap();
        let mut all = node.status.unwrap().conditions.unwrap();
        all.retain(|c| [MAINTENANCE, DRAIN].contains(&&*c.type_) && c.status == "True");
        all.sort_by(|a, b| a.type_.cmp(&b.type_));
        let text = all.into_iter().map(|c| format!("{}/{}", c.type_, c.reason.unwrap()));
        text.collect::<Vec<_>>()
    };
    until(&format!("the conditions of {node}"), read, |found| found == wanted).await;
}

#[test]
fn nodes_in_another_partys_maintenance_are_deferred_and_catch_up() {
    scenario(async |s| {
        let signs = "deferWhen: {labels: [repair=due], taints: [spot], conditions: [Rebooting]}";
        s.manage(nodes(7), &latest_with(signs)).await;
        let conditions =
            [("n1", MAINTENANCE), ("n2", DRAIN), ("n3", SHUTDOWN), ("n4", "Rebooting")];
        for (node, kind) in conditions {
            set_condition(s, node, kind, "True").await;
        }
        s.kubelets.update("n5", |node| node.label("repair", "due")).await.unwrap();
        s.kubelets.update("n6", |node| node.taint("spot", "", "PreferNoSchedule")).await.unwrap();
        // The watch is in order, so a service that has seen this has seen the rest.
        s.kubelets.update("n7", |node| node.label("repair", "done")).await.unwrap();
        s.add_nodes([new_node("n8")]).await;
        s.runs("n8", V1).await;

        s.expect(Planned::all(V2).or(V1)).await;
        s.cluster.install(&agent(V2)).await;
        s.lockstep.finished(PLAN).await;
        assert_eq!(s.nodes_on(V2).await, ["n7", "n8"]);
        s.lockstep.node_waits("n3", "ShuttingDown").await;
        for (node, sign) in [
            ("n1", MAINTENANCE),
            ("n2", DRAIN),
            ("n4", "Rebooting"),
            ("n5", "repair"),
            ("n6", "spot"),
        ] {
            says(&s.lockstep.node_waits(node, "InMaintenance").await, &[sign]);
        }

        for (node, kind) in conditions {
            set_condition(s, node, kind, "False").await;
        }
        s.kubelets.update("n5", |node| node.without_label("repair")).await.unwrap();
        s.kubelets.update("n6", |node| node.without_taint("spot")).await.unwrap();
        s.finish(Planned::all(V2)).await;
    });
}

#[test]
fn a_claim_sets_and_clears_its_own_conditions_and_no_others() {
    const OURS: [&str; 2] =
        ["DrainInProgress/LockstepClaim", "MaintenanceInProgress/LockstepClaim"];
    const THEIRS: &str = "MaintenanceInProgress/Firmware";
    scenario(async |s| {
        s.add_nodes(nodes(4)).await;
        s.lockstep.apply("kind: Budget\nname: all\ndrain: {force: true}\n").await;
        let mut pod = object("v1", "Pod", "default/web", pod_template("web", "web:1"));
        pod["spec"]["nodeName"] = json!("n1");
        s.kubelets.set_image_behaviour("web:1", never_terminating());
        s.cluster.install(&pod).await;
        until("the pod", async || s.cluster.pods().await, |p| p.iter().any(Pod::is_ready)).await;

        let claim = s.lockstep.ask(on("n1")).await;
        has_conditions(s, "n1", &OURS).await;
        s.kubelets.clear_image_behaviour("web:1");
        s.lockstep.claim_reaches(&claim, Held).await;
        has_conditions(s, "n1", &OURS[1..]).await;
        s.lockstep.settle(&claim).await;
        has_conditions(s, "n1", &[]).await;

        // One that was there before the claim, and one that another party takes over during it.
        set_condition(s, "n2", MAINTENANCE, "True").await;
        let claim = s.lockstep.hold(on("n2")).await;
        has_conditions(s, "n2", &[THEIRS]).await;
        s.lockstep.settle(&claim).await;
        has_conditions(s, "n2", &[THEIRS]).await;
        set_condition(s, "n2", MAINTENANCE, "False").await;

        let claim = s.lockstep.hold(on("n3")).await;
        set_condition(s, "n3", MAINTENANCE, "True").await;
        s.lockstep.settle(&claim).await;
        has_conditions(s, "n3", &[THEIRS]).await;
    });
}

#[test]
fn unavailable_pods_are_counted_and_named_by_cause() {
    scenario(async |s| {
        s.kubelets.set_heartbeat_interval(std::time::Duration::from_secs(10));
        let named = ["claimed", "down-1", "down-2", "down-3", "halting", "repair-1", "repair-2"];
        s.manage(named.map(new_node).into_iter().chain(nodes(93)), &latest_plan("2")).await;
        s.lockstep.hold(on("claimed")).await;
        for node in ["repair-1", "repair-2"] {
            set_condition(s, node, MAINTENANCE, "True").await;
        }
        s.kubelets.set_shutting_down("halting", true).await.unwrap();
        for node in named {
            s.kubelets.set_ready(node, false).await.unwrap();
            s.lockstep.sees(node, |node| !node.ready).await;
        }

        s.expect(Planned::all(V2).or(V1).max_unavailable(2)).await;
        s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
        s.cluster.install(&agent(V2)).await;
        until("two new pods", async || s.nodes_on(V2).await, |on| *on == ["n1", "n10"]).await;
        s.kubelets.set_node_behaviour("n1", Outcome::CrashLoop);
        let rollout = s.lockstep.failed(PLAN).await;
        let groups = rollout.unavailable.iter().map(|g| (g.cause(), g.count, g.nodes.join(" ")));
        let wanted = [
            (Cause::Updating, 1, "n10"),
            (Cause::Failing, 1, "n1"),
            (Cause::Claimed, 1, "claimed"),
            (Cause::Maintenance, 2, "repair-1 repair-2"),
            (Cause::Shutdown, 1, "halting"),
            (Cause::NotReady, 3, "down-1 down-2 down-3"),
        ];
        assert_eq!(groups.collect::<Vec<_>>(), wanted.map(|(cause, n, on)| (cause, n, on.into())));
    });
}

#[test]
fn a_node_that_rejects_pods_as_it_shuts_down_is_left_alone_and_blames_no_revision() {
    scenario(async |s| {
        // As node agents do. Without it, the controller would not try a node that is not Ready.
        let manifest =
            |image| agent_with_pod(image, json!({"tolerations": [{"operator": "Exists"}]}));
        s.add_nodes(nodes(3)).await;
        s.install_agent(&manifest(V1)).await;
        s.lockstep.apply(&latest_plan("2")).await;
        s.lockstep.finished(PLAN).await;

        // One shuts down before the rollout, and one between its old pod and its new.
        s.kubelets.set_shutting_down("n1", true).await.unwrap();
        s.lockstep.sees("n1", |node| !node.ready).await;
        s.kill_pod(AGENT, "n1").await;
        s.expect(Planned::all(V2).or(V1).max_unavailable(2)).await;
        s.kubelets.set_node_behaviour("n2", never_terminating());
        s.cluster.install(&manifest(V2)).await;
        s.runs("n3", V2).await;
        s.kubelets.set_shutting_down("n2", true).await.unwrap();
        s.kubelets.clear_node_behaviour("n2");

        // The controller's back-off lets each rejected pod stay longer than the last.
        for node in ["n1", "n2"] {
            let rejected = s.cluster.daemon(AGENT, node, |pod| pod.ended).await;
            s.cluster.daemon(AGENT, node, |pod| pod.ended && pod.uid != rejected.uid).await;
            s.lockstep.node_waits(node, "ShuttingDown").await;
        }
        s.lockstep.finished(PLAN).await;
        assert!(s.lockstep.audited("SlotTaken").await.iter().all(|event| event.node != "n1"));

        for node in ["n1", "n2"] {
            s.kubelets.boot(node).await.unwrap();
        }
        s.finish(Planned::all(V2).max_unavailable(2)).await;
        assert_eq!(s.lockstep.audited("RolloutFailed").await, []);
    });
}
