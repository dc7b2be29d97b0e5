//! `strategy: Surge`. The checkers hold each of these to "never none, never more than two".

use k8s_openapi::api::apps::v1::DaemonSet;
use kube::api::{Api, DeleteParams};

use super::*;

fn surge_plan(max_unavailable: &str) -> String {
    with_field("strategy: Surge", &latest_plan(max_unavailable))
}

fn surging(image: &'static str) -> Planned {
    Planned::all(image).surge()
}

fn stand_in() -> Value {
    object("coordination.k8s.io/v1", "Lease", "default/lockstep-surge-agent", json!({}))
}

/// Waits until a pod of `image` runs beside a lent one, and returns the lent one.
async fn mid_surge(s: &Scenario, image: &str) -> Pod {
    let new = some_pod(s, |pod| pod.runs(image) && pod.scheduled && !pod.pulls).await;
    s.cluster.daemon(AGENT, &new.node, |pod| pod.lent && pod.is_ready()).await
}

/// Starts a surge from [`V1`] to a [`V2`] that does not become ready, and returns the lent pod.
async fn stick_in_a_surge(s: &mut Scenario) -> Pod {
    s.expect(surging(V2).or(V1)).await;
    s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
    s.cluster.install(&agent(V2)).await;
    mid_surge(s, V2).await
}

async fn has_no_stand_in(s: &Scenario) {
    until("the stand-in to go", async || s.cluster.get(&stand_in()).await, Option::is_none).await;
}

async fn has_no_pods(s: &Scenario) {
    until("all pods to go", async || s.cluster.pods().await, Vec::is_empty).await;
}

#[test]
fn an_enrolled_max_surge_counts_the_nodes_with_two_pods() {
    scenario(async |s| {
        let manifest = |image| {
            let rolling = json!({"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}});
            agent_with(image, json!({"minReadySeconds": 1, "updateStrategy": rolling}))
        };
        let planned = |image| surging(image).max_unavailable(2).min_ready_seconds(1);
        s.add_nodes(nodes(4)).await;
        s.install_agent(&manifest(V1)).await;
        s.lockstep.cli("enroll default/agent").await.ok();
        s.lockstep.cli("get plan agent -o yaml").await.exits(0, &["strategy: Surge"]);

        s.expect(planned(V2).or(V1)).await;
        s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
        s.cluster.install(&manifest(V2)).await;
        let pods = async || s.cluster.daemons(AGENT).await;
        until("two surges", pods, |pods| pods.len() == 6).await;
        s.lockstep.rollout_waits(PLAN, "NoSlot").await;

        // An old pod that is slow to stop is still one of two.
        let slow = Behaviour { stop_delay: Duration::from_millis(300), ..Behaviour::default() };
        s.kubelets.set_image_behaviour(V1, slow);
        s.kubelets.clear_image_behaviour(V2);
        s.finish(planned(V2)).await;
        let pods = s.cluster.daemons(AGENT).await;
        assert!(pods.len() == 4 && pods.iter().all(|pod| !pod.lent), "{pods:#?}");
    });
}

#[test]
fn a_failing_successor_leaves_the_old_pod_running_through_retry_and_rollback() {
    scenario(async |s| {
        s.manage(nodes(2), &surge_plan("1")).await;
        let before = containers(s).await;
        s.expect(surging(V2).or(V1)).await;
        s.kubelets.set_image_behaviour(V2, Outcome::CrashLoop);
        s.cluster.install(&agent(V2)).await;
        s.lockstep.failed(PLAN).await;
        is_back_to(s, &before).await;

        // No pod is left to show the failure, and a restart does not forget it.
        s.lockstep.crash_and_restart().await;
        let reason = s.lockstep.rollout_waits(PLAN, "PodFailing").await;
        assert!(reason.message.contains("CrashLoopBackOff"), "{reason:?}");
        assert_eq!(containers(s).await, before);

        // A retry tries again, and may fail again.
        s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
        s.lockstep.cli("retry agent").await.ok();
        mid_surge(s, V2).await;
        s.kubelets.set_image_behaviour(V2, Outcome::ImagePullError);
        s.lockstep.failed(PLAN).await;
        is_back_to(s, &before).await;

        s.lockstep.cli("rollback agent").await.ok();
        let rollout = async || s.lockstep.rollout(PLAN).await.unwrap();
        until("the rollback", rollout, |r| r.state() == RolloutState::RolledBack && r.slots == 0)
            .await;
        assert_eq!(containers(s).await, before);

        s.kubelets.clear_image_behaviour(V2);
        s.lockstep.cli("retry agent").await.ok();
        s.finish(surging(V2)).await;
    });
}

#[test]
fn a_surge_that_is_rolled_back_superseded_or_overdue_keeps_the_old_pod() {
    scenario(async |s| {
        s.manage(nodes(2), &surge_plan("1")).await;
        let before = containers(s).await;
        let old = stick_in_a_surge(s).await;

        s.expect(surging(V3).or(V2).or(V1)).await;
        s.kubelets.set_image_behaviour(V3, Outcome::NeverReady);
        s.cluster.install(&agent(V3)).await;
        assert_eq!(mid_surge(s, V3).await.uid, old.uid);

        s.lockstep.cli("rollback agent").await.ok();
        is_back_to(s, &before).await;

        s.lockstep.apply(&surge_plan("1, progressDeadline: 2s")).await;
        s.cluster.install(&agent(V2)).await;
        s.lockstep.rollout_waits(PLAN, "DeadlineExceeded").await;
        is_back_to(s, &before).await;
    });
}

#[test]
fn a_surge_finishes_although_the_service_is_killed_at_every_step() {
    scenario(async |s| {
        s.manage(nodes(2), &with_field("prePull: true", &surge_plan("1"))).await;
        s.expect(surging(V2).or(V1)).await;

        // With a slot, while the image is on its way.
        s.kubelets.set_image_behaviour(V2, STALLED);
        s.cluster.install(&agent(V2)).await;
        some_pod(s, |pod| pod.pulls).await;
        s.lockstep.crash_and_restart().await;

        // With the old pod lent. The new one fails unseen, and the old one still goes back.
        let before = containers(s).await;
        s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
        mid_surge(s, V2).await;
        s.lockstep.kill().await;
        s.kubelets.set_image_behaviour(V2, Outcome::CrashLoop);
        s.lockstep.start().await;
        s.lockstep.failed(PLAN).await;
        s.lockstep.crash_and_restart().await;
        is_back_to(s, &before).await;

        // With the new one ready, and the old one not yet deleted.
        s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
        s.lockstep.cli("retry agent").await.ok();
        let old = mid_surge(s, V2).await;
        s.lockstep.kill().await;
        s.kubelets.clear_image_behaviour(V2);
        s.runs(&old.node, V2).await;
        s.kubelets
            .set_image_behaviour(V1, Behaviour { never_terminates: true, ..Default::default() });
        s.lockstep.start().await;

        // With the old one stopping.
        some_pod(s, |pod| pod.uid == old.uid && pod.deleted_at.is_some()).await;
        s.lockstep.crash_and_restart().await;
        s.lockstep.rollout_waits(PLAN, "NoSlot").await;
        s.kubelets.clear_image_behaviour(V1);
        s.finish(surging(V2)).await;
        has_no_helpers(s).await;
        assert_eq!(s.cluster.pods().await.len(), 2);
    });
}

#[test]
fn losing_the_stand_in_the_plan_or_lockstep_in_a_surge_gives_the_old_pod_back() {
    scenario(async |s| {
        s.manage(nodes(2), &surge_plan("1")).await;
        let before = containers(s).await;
        let old = stick_in_a_surge(s).await;

        s.lockstep.kill().await;
        s.cluster.delete(&stand_in()).await;
        is_back_to(s, &before).await;
        s.lockstep.start().await;
        assert_eq!(mid_surge(s, V2).await.uid, old.uid);

        s.lockstep.cli("delete plan agent").await.exits(0, &["OnDelete"]);
        is_back_to(s, &before).await;
        has_no_stand_in(s).await;

        s.lockstep.apply(&surge_plan("1")).await;
        mid_surge(s, V2).await;
        s.lockstep.stop().await;
        s.lockstep.cli("uninstall").await.exits(0, &["OnDelete"]);
        is_back_to(s, &before).await;
        has_no_stand_in(s).await;
    });
}

#[test]
fn deleting_the_daemon_set_in_a_surge_leaves_nothing_of_ours() {
    scenario(async |s| {
        s.manage(nodes(2), &surge_plan("1")).await;
        stick_in_a_surge(s).await;

        // Kubernetes clears up by itself.
        s.lockstep.kill().await;
        s.remove_agent().await;
        has_no_stand_in(s).await;
        has_no_pods(s).await;
        s.lockstep.start().await;
        s.cluster.install(&agent(V1)).await;
        s.finish(surging(V1)).await;

        // Halfway through that, the stand-in is the pod's only owner, and has to stay so.
        let old = stick_in_a_surge(s).await;
        let held_by = |finalizers: &[&str]| {
            let mut lease = stand_in();
            lease["metadata"]["finalizers"] = json!(finalizers);
            lease
        };
        s.cluster.patch(&held_by(&["example.com/slow"])).await;
        s.lockstep.kill().await;
        s.remove_agent().await;
        some_pod(s, |pod| pod.uid == old.uid && pod.lent).await;
        s.lockstep.start().await;
        s.lockstep.rollout_waits(PLAN, "DaemonSetAbsent").await;
        s.cluster.patch(&held_by(&[])).await;
        has_no_pods(s).await;
        s.cluster.install(&agent(V1)).await;
        s.finish(surging(V1)).await;

        // With `--cascade=orphan` the pods are to stay, and a reinstall adopts them all.
        let old = stick_in_a_surge(s).await;
        let sets = Api::<DaemonSet>::namespaced(s.cluster.client(), "default");
        sets.delete("agent", &DeleteParams::orphan()).await.unwrap();
        until("it to go", async || s.cluster.get(&agent(V1)).await, Option::is_none).await;
        has_no_helpers(s).await;
        some_pod(s, |pod| pod.uid == old.uid && pod.is_ready()).await;
        s.cluster.install(&agent(V2)).await;
        s.kubelets.clear_image_behaviour(V2);
        s.finish(surging(V2)).await;
        until("one pod a node", async || s.cluster.pods().await, |pods| pods.len() == 2).await;
        s.remove_agent().await;
        has_no_stand_in(s).await;
    });
}

#[test]
fn a_claim_waits_until_a_surge_is_resolved_either_way() {
    scenario(async |s| {
        s.manage(nodes(2), &surge_plan("1")).await;
        s.allow_claims(1, 2).await;
        let old = stick_in_a_surge(s).await;
        let claim = s.lockstep.ask(on(&old.node)).await;
        s.lockstep.claim_waits(&claim, Queued, "BeingUpdated").await;
        assert!(!s.cluster.node(&old.node).await.cordoned);

        // A node on which it failed is open to repair, and the drain leaves the old pod alone.
        s.kubelets.set_image_behaviour(V2, Outcome::CrashLoop);
        s.lockstep.claim_reaches(&claim, Held).await;
        let kept = s.runs(&old.node, V1).await;
        assert!(kept.uid == old.uid && !kept.lent, "{kept:?}");
        s.kubelets.clear_image_behaviour(V2);
        s.lockstep.release(&claim).await;
        s.lockstep.cli("retry agent").await.ok();
        s.lockstep.claim_reaches(&claim, Done).await;
        s.finish(surging(V2)).await;

        s.expect(surging(V3).or(V2)).await;
        s.kubelets.set_image_behaviour(V3, Outcome::NeverReady);
        s.cluster.install(&agent(V3)).await;
        let old = mid_surge(s, V3).await;
        let claim = s.lockstep.ask(on(&old.node)).await;
        s.lockstep.claim_waits(&claim, Queued, "BeingUpdated").await;
        s.kubelets.clear_image_behaviour(V3);
        s.lockstep.claim_reaches(&claim, Held).await;
        assert_eq!(s.cluster.get(&manifest_of(&old)).await, None);
        s.lockstep.settle(&claim).await;
        s.finish(surging(V3)).await;
    });
}

#[test]
fn a_shared_host_port_is_refused_at_apply_and_stops_a_rollout_of_latest() {
    scenario(async |s| {
        let on_port = |image, port: u16| {
            let ports = json!([{"containerPort": port, "hostPort": port}]);
            agent_with_pod(
                image,
                json!({"containers": [{"name": "agent", "image": image, "ports": ports}]}),
            )
        };
        s.add_nodes(nodes(2)).await;
        s.install_agent(&on_port(V1, 9100)).await;
        let before = containers(s).await;
        s.lockstep.try_apply(&surge_plan("1")).await.exits(0, &["host port 9100/TCP"]);
        s.lockstep.finished(PLAN).await;

        s.cluster.install(&on_port(V2, 9100)).await;
        s.lockstep.failed(PLAN).await;
        let reason = s.lockstep.rollout_waits(PLAN, "HostPortShared").await;
        assert_eq!(reason.details["port"], "9100/TCP");
        s.lockstep.cli("wait agent").await.exits(1, &["9100/TCP"]);

        let pinned = with_field("strategy: Surge", &plan(&[rest(&image(V2))]));
        s.lockstep.try_apply(&pinned).await.exits(1, &["strategy", "9100/TCP"]);
        let hotfix = format!(
            "kind: Hotfix\nname: fix\nreason: leak\ndaemonSet: {AGENT}\nrevision: {}\n",
            image(V2)
        );
        s.lockstep.try_apply(&hotfix).await.exits(1, &["revision", "9100/TCP"]);
        s.lockstep
            .dry_run(&format!("{hotfix}---\n{}", latest_plan("1")))
            .await
            .exits(0, &["Recreate"]);
        assert_eq!(containers(s).await, before);

        // Another port is one way out, and the strategy that the reason names is another.
        s.expect(surging(V3)).await;
        s.cluster.install(&on_port(V3, 9101)).await;
        s.finish(surging(V3)).await;
        s.cluster.install(&on_port(V1, 9101)).await;
        s.lockstep.failed(PLAN).await;
        s.expect(Planned::all(V1)).await;
        s.lockstep.apply(&latest_plan("1")).await;
        s.finish(Planned::all(V1)).await;
    });
}

#[test]
fn nodes_that_the_new_revision_does_not_tolerate_take_no_slot() {
    scenario(async |s| {
        let tainted = ["g1", "g2", "g3"];
        let gpus = tainted.map(|name| new_node(name).taint("gpu", "", "NoSchedule"));
        s.add_nodes(nodes(3).chain(gpus)).await;
        let tolerations = json!({"tolerations": [{"key": "gpu", "operator": "Exists"}]});
        s.install_agent(&agent_with_pod(V1, tolerations)).await;
        s.lockstep.apply(&surge_plan("1")).await;
        s.lockstep.finished(PLAN).await;
        let before = s.cluster.uids(AGENT).await;

        let planned =
            Planned::by(|node| Some(if node.taints.is_empty() { V2 } else { V1 })).surge();
        s.expect(planned.clone()).await;
        s.cluster.install(&agent(V2)).await;
        s.finish(planned).await;
        assert_eq!(s.lockstep.rollout(PLAN).await.unwrap().slots, 0);
        for node in tainted {
            s.lockstep.node_waits(node, "Tainted").await;
            let pod = s.runs(node, V1).await;
            assert!(pod.uid == before[node] && !pod.lent, "{pod:?}");
        }
    });
}
