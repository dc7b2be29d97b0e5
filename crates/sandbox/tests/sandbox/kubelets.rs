//! The simulated kubelets, against the real controllers.

use std::{
    assert_matches,
    time::{Duration, Instant},
};

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::wait::await_condition;
use lockstep_sandbox::{Behaviour, Error, NodeSpec, Outcome};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::cluster::{Cluster, condition, container, is_ready, name};
use crate::eventually;

fn waits_in(reason: &str) -> impl Fn(&Value) -> bool {
    move |pod| container(pod)["state"]["waiting"]["reason"] == reason
}

#[tokio::test]
async fn pods_follow_their_behaviour() {
    let mut cluster = Cluster::start(None).await;
    let kubelets = cluster.kubelets.clone();
    kubelets.add_all(["n1", "n2"].map(NodeSpec::new)).await.unwrap();
    cluster.create_daemon_set().await;
    let first = cluster.pod("n1", "a ready daemon", is_ready).await;
    assert_eq!(first["status"]["phase"], "Running");
    assert_eq!(first["status"]["initContainerStatuses"][0]["state"]["terminated"]["exitCode"], 0);
    assert_eq!(container(&first)["restartCount"], 0);

    // An image patch is acknowledged while the old container still runs.
    kubelets.set_image_behaviour(
        "agent:2",
        Behaviour { start_delay: Duration::MAX, ..Behaviour::default() },
    );
    cluster.patch_image(&first, "agent:2").await;
    let seen =
        cluster.pod("n1", "the patch seen", |p| p["status"]["observedGeneration"] == 2).await;
    assert_eq!(container(&seen), container(&first));
    kubelets.clear_image_behaviour("agent:2");
    let patched = cluster.pod("n1", "the new image", |p| container(p)["image"] == "agent:2").await;
    assert_ne!(container(&patched)["containerID"], container(&first)["containerID"]);
    assert_eq!(container(&patched)["restartCount"], 1);
    assert_eq!(condition(&patched, "Ready"), condition(&first, "Ready"));

    // A missing image leaves the old one in the status, and patching back recovers.
    kubelets.set_image_behaviour("agent:3", Outcome::ImagePullError);
    cluster.patch_image(&first, "agent:3").await;
    let broken = cluster.pod("n1", "a pull error", waits_in("ImagePullBackOff")).await;
    assert!(!is_ready(&broken));
    assert_eq!(container(&broken)["image"], "agent:2");
    cluster.patch_image(&first, "agent:2").await;
    cluster.pod("n1", "recovery", is_ready).await;

    // A running daemon can be broken and healed.
    kubelets.set_node_behaviour("n1", Outcome::CrashLoop);
    assert!(!is_ready(&cluster.pod("n1", "a crash loop", waits_in("CrashLoopBackOff")).await));
    kubelets.set_node_behaviour("n1", Outcome::NeverReady);
    assert!(!is_ready(&cluster.pod("n1", "a start", |p| container(p)["started"] == true).await));
    kubelets.clear_node_behaviour("n1");
    cluster.pod("n1", "healing", is_ready).await;

    // One pod is stuck terminating while another stops and is replaced, each after its delay.
    let delay = Duration::from_millis(300);
    let other = cluster.pod("n2", "a ready daemon", is_ready).await;
    kubelets.set_node_behaviour("n1", Behaviour { never_terminates: true, ..Behaviour::default() });
    kubelets.set_default_behaviour(Behaviour {
        start_delay: delay,
        stop_delay: delay,
        ..Behaviour::default()
    });
    let deleted = Instant::now();
    for pod in [&first, &other] {
        cluster.pods.delete(name(pod), &DeleteParams::default()).await.unwrap();
    }
    cluster.pod("n2", "a successor", |p| name(p) != name(&other) && is_ready(p)).await;
    assert!(deleted.elapsed() >= 2 * delay);
    assert!(cluster.pods.get_opt(name(&first)).await.unwrap().is_some());

    // The kubelets carry on after an outage.
    cluster.plane.stop_api_server().await;
    kubelets.clear_node_behaviour("n1");
    cluster.plane.restart_api_server().await.unwrap();
    cluster.create_pod("late", "n1").await;
    cluster.pod("n1", "a pod after the outage", |p| name(p) == "late" && is_ready(p)).await;
    let gone = async || cluster.pods.get_opt(name(&first)).await.unwrap().is_none().then_some(());
    eventually("the stuck pod go", gone).await;
}

#[tokio::test]
async fn nodes_upgrade_die_and_reboot() {
    let cluster = Cluster::start(Some(Duration::from_secs(2))).await;
    let kubelets = &cluster.kubelets;
    let spec = NodeSpec::new("n1").kubelet_version("v1.33.5").zone("a");
    kubelets.add_all([spec.clone(), NodeSpec::new("n2")]).await.unwrap();
    kubelets.set_heartbeat_interval(Duration::from_millis(200));
    let added = json!(cluster.nodes.get("n1").await.unwrap());
    assert!(is_ready(&added));
    assert_eq!(added["spec"]["taints"], Value::Null);
    assert_matches!(kubelets.kill("n3").await, Err(Error::UnknownNode(_)));

    let leases = Api::<Lease>::namespaced(cluster.plane.client(), "kube-node-lease");
    let lease = json!(leases.get("n1").await.unwrap());
    assert_eq!(lease["metadata"]["ownerReferences"][0]["uid"], added["metadata"]["uid"]);
    let renewed =
        async || (json!(leases.get("n1").await.ok()?)["spec"] != lease["spec"]).then_some(());
    eventually("a heartbeat", renewed).await;

    // An upgrade keeps the pods, and what others wrote on the Node.
    cluster.create_pod("app", "n1").await;
    let app = cluster.pod("n1", "a ready pod", is_ready).await;
    let mut cordon = Command::new(cluster.plane.kubectl());
    cordon.arg("--kubeconfig").arg(cluster.plane.kubeconfig()).args(["cordon", "n1"]);
    cordon.arg("--cache-dir").arg(cluster.plane.log_dir());
    assert!(cordon.output().await.unwrap().status.success());
    let drained = Patch::Strategic(
        json!({"status": {"conditions": [{"type": "Drained", "status": "True"}]}}),
    );
    cluster.nodes.patch_status("n1", &PatchParams::default(), &drained).await.unwrap();
    kubelets.upgrade("n1", "v1.34.3").await.unwrap();
    kubelets.update("n1", |spec| spec.zone("b").taint("gpu", "", "NoSchedule")).await.unwrap();
    let node = cluster.node("n1", "True").await;
    assert_eq!(node["status"]["nodeInfo"]["kubeletVersion"], "v1.34.3");
    assert_eq!(node["metadata"]["labels"]["topology.kubernetes.io/zone"], "b");
    assert!(node["spec"]["taints"].as_array().unwrap().iter().any(|taint| taint["key"] == "gpu"));
    assert_eq!(node["spec"]["unschedulable"], true);
    assert_eq!(condition(&node, "Drained")["status"], "True");

    // The control plane notices a dead kubelet. Its containers are the same when it returns.
    kubelets.kill("n1").await.unwrap();
    cluster.node("n1", "Unknown").await;
    cluster.pod("n1", "the pod marked unready", |pod| !is_ready(pod)).await;
    kubelets.revive("n1").await.unwrap();
    assert_eq!(container(&cluster.pod("n1", "the pod back", is_ready).await), container(&app));
    kubelets.set_ready("n1", false).await.unwrap();
    cluster.node("n1", "False").await;

    // A hard reboot restarts containers.
    kubelets.kill("n1").await.unwrap();
    kubelets.boot("n1").await.unwrap();
    cluster.pod("n1", "a restart", |pod| container(pod)["restartCount"] == 1).await;

    // A graceful one rejects new pods, and ends the old.
    kubelets.set_shutting_down("n1", true).await.unwrap();
    cluster.create_pod("late", "n1").await;
    let rejected = cluster.pod("n1", "a rejection", |pod| pod["status"]["phase"] == "Failed").await;
    assert_eq!(name(&rejected), "late");
    kubelets.reboot("n1", Duration::ZERO).await.unwrap();
    let node = cluster.node("n1", "True").await;
    assert_ne!(node["status"]["nodeInfo"]["bootID"], added["status"]["nodeInfo"]["bootID"]);
    let ended = json!(cluster.pods.get("app").await.unwrap());
    assert_eq!(ended["status"]["phase"], "Succeeded");
    assert!(!is_ready(&ended));

    // A name can be registered again.
    kubelets.remove("n1").await.unwrap();
    kubelets.add(spec).await.unwrap();
    assert_eq!(cluster.node("n1", "True").await["spec"]["unschedulable"], Value::Null);
    cluster.create_pod("again", "n1").await;
    cluster.pod("n1", "a pod on the new node", |p| name(p) == "again" && is_ready(p)).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute of two cores"]
async fn five_thousand_nodes_run_a_daemon() {
    const NODES: i32 = 5000;
    let cluster = Cluster::start(None).await;
    let started = Instant::now();
    cluster.kubelets.add_all((0..NODES).map(|i| NodeSpec::new(format!("n{i}")))).await.unwrap();
    println!("nodes added after {:?}", started.elapsed());

    cluster.create_daemon_set().await;
    let daemon_sets = Api::<DaemonSet>::default_namespaced(cluster.plane.client());
    let ready = await_condition(daemon_sets, "agent", |set: Option<&_>| {
        json!(set)["status"]["numberReady"] == NODES
    });
    tokio::time::timeout(Duration::from_secs(600), ready).await.unwrap().unwrap();
    println!("daemons ready after {:?}", started.elapsed());
    let nodes = cluster.nodes.list(&Default::default()).await.unwrap();
    assert!(nodes.iter().all(|node| is_ready(&json!(node))));
}
