//! What several benchmarks set up or count.

use std::time::Duration;

use k8s_openapi::api::apps::v1::ControllerRevision;
use kube::{Api, ResourceExt};
use lockstep_proto::v1::{Rollout, RolloutState, WaitRolloutRequest};
use lockstep_sandbox::{ControlPlaneOptions, Kubelets, NodeSpec, Postgres};
use serde_json::{Value, json};
use tokio::process::Command;
use tokio::time::{sleep, timeout};

use crate::harness::fixtures::{PLAN, V1, agent, new_node, old_node};
use crate::harness::{cluster::Cluster, process, service::Service};

/// Longer than any run.
pub const NEVER: Duration = Duration::from_hours(2);
/// For anything that is done to a whole large cluster.
pub const PATIENCE: Duration = Duration::from_mins(15);
/// The controller's burst of 30 requests refills at 20 a second.
pub const REFILL: Duration = Duration::from_secs(2);
/// For a cluster whose kubelets send no heartbeats, which at 5,000 nodes take half of two cores.
pub const LARGE: ControlPlaneOptions = ControlPlaneOptions {
    lift_rate_limits: true,
    node_monitor_grace_period: Some(NEVER),
    frugal: false,
};

/// Starts Lockstep on `cluster`, with a database of its own.
pub async fn serve(cluster: &Cluster) -> (Service, Postgres) {
    let postgres = Postgres::temporary().await.unwrap();
    let mut service = Service::new(cluster.kubeconfig(), &postgres.url());
    // A benchmark makes all its calls with one token.
    service.flags.push("--rate-limit=0".into());
    service.start().await;
    (service, postgres)
}

/// A cluster with no heartbeats, on whose nodes the agent is being installed.
pub async fn agent_cluster(nodes: usize) -> (Cluster, Kubelets) {
    let cluster = Cluster::start(LARGE).await;
    let kubelets = Kubelets::start(cluster.client()).await.unwrap();
    kubelets.set_heartbeat_interval(NEVER);
    kubelets.add_all(mixed_nodes(nodes)).await.unwrap();
    cluster.install(&agent(V1)).await;
    (cluster, kubelets)
}

/// kubectl with full rights, not yet started. `line` is split at spaces.
pub async fn kubectl(cluster: &Cluster, line: &str) -> Command {
    let (mut command, kubeconfig) =
        (process::program(cluster.plane().await.kubectl()), cluster.admin_kubeconfig());
    command.args(line.split(' ')).env("KUBECONFIG", kubeconfig);
    command.env("KUBECACHEDIR", kubeconfig.with_file_name("kubectl-cache"));
    command
}

/// Waits until the controller has seen the DaemonSet's present spec, and `count` available pods.
pub async fn await_available(cluster: &Cluster, daemon_set: &str, count: usize) {
    let waiting = async {
        loop {
            let set = cluster.daemon_set(daemon_set).await;
            let status = set.status.unwrap_or_default();
            if status.observed_generation == set.metadata.generation
                && status.number_available.unwrap_or_default() == i32::try_from(count).unwrap()
            {
                return;
            }
            sleep(Duration::from_millis(250)).await;
        }
    };
    timeout(PATIENCE, waiting).await.expect("every pod is available");
}

/// Waits until the plan's rollout is no longer progressing. It then has to be in `state`.
pub async fn await_rest(service: &Service, state: RolloutState) -> Rollout {
    let request = WaitRolloutRequest { name: PLAN.into(), ..Default::default() };
    let waiting = async {
        loop {
            let reply = service.client().rollouts().wait_rollout(request.clone()).await;
            let rollout = reply.unwrap().into_inner().rollout.unwrap();
            if rollout.state() != RolloutState::Progressing {
                assert_eq!(rollout.state(), state, "{rollout:#?}");
                return rollout;
            }
        }
    };
    timeout(PATIENCE, waiting).await.expect("the rollout comes to rest")
}

pub fn node_name(number: usize) -> String {
    format!("node-{number:05}")
}

/// Nodes in three zones, of which one in ten has the new kubelet.
pub fn mixed_nodes(count: usize) -> impl Iterator<Item = NodeSpec> {
    (0..count).map(|number| {
        let make = if number.is_multiple_of(10) { new_node } else { old_node };
        make(&node_name(number)).zone(format!("zone-{}", number % 3))
    })
}

/// Makes the pod that the DaemonSet's controller would create for a node.
pub async fn daemon_pod(cluster: &Cluster, daemon_set: &str) -> impl Fn(&str) -> Value + use<> {
    cluster.observed(daemon_set).await;
    let set = cluster.daemon_set(daemon_set).await;
    let history = Api::<ControllerRevision>::all(cluster.client()).list(&Default::default()).await;
    let is_own = |r: &ControllerRevision| Some(&r.owner_references()[0].uid) == set.uid().as_ref();
    let newest = history.unwrap().into_iter().filter(is_own).max_by_key(|r| r.revision).unwrap();
    let hash = &newest.labels()["controller-revision-hash"];
    let mut pod = json!(set.spec.unwrap().template);
    let metadata = set.metadata;
    let rest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {
        "namespace": metadata.namespace,
        "generateName": format!("{}-", metadata.name.as_ref().unwrap()),
        "labels": {"controller-revision-hash": hash,
            "pod-template-generation": metadata.generation.unwrap().to_string()},
        "ownerReferences": [{"apiVersion": "apps/v1", "kind": "DaemonSet", "name": metadata.name,
            "uid": metadata.uid, "controller": true, "blockOwnerDeletion": true}],
    }});
    json_patch::merge(&mut pod, &rest);
    move |node| {
        let mut pod = pod.clone();
        pod["spec"] = lockstep_core::template::pod_spec(&pod, node);
        pod
    }
}

/// The time that `share` of `times` are within.
pub fn percentile(times: &mut [Duration], share: f64) -> Duration {
    times.sort();
    times[((times.len() as f64 * share).ceil() as usize).max(1) - 1]
}

pub fn median(times: &mut [Duration]) -> Duration {
    percentile(times, 0.5)
}
