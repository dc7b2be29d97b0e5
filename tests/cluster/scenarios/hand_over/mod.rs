//! How one pod of a daemon gives way to the next, and to its node's workloads and claims.

mod claimed;
mod in_place;
mod pre_pull;
mod real_kubelet;
mod real_kubelet_parity;
mod startup;
mod surge;
mod unreachable;

use std::collections::BTreeMap;
use std::time::Duration;

use lockstep_sandbox::Behaviour;

use super::prelude::*;

/// A container that does not start, or an image that does not arrive, until this is cleared.
const STALLED: Behaviour = Behaviour {
    start_delay: Duration::from_hours(1),
    stop_delay: Duration::ZERO,
    outcome: Outcome::Ready,
    never_terminates: false,
    skips_acknowledgement: false,
};

/// The agent's pods: their containers' IDs, by UID. Equal at two times, nothing restarted between.
async fn containers(s: &Scenario) -> BTreeMap<String, Vec<String>> {
    let ids = |pod: Pod| (pod.uid, pod.containers.into_values().map(|c| c.id).collect());
    s.cluster.daemons(AGENT).await.into_iter().map(ids).collect()
}

/// Waits until no pod is lent or pulls, and the agent has just the pods and containers of `before`.
async fn is_back_to(s: &Scenario, before: &BTreeMap<String, Vec<String>>) {
    has_no_helpers(s).await;
    until("only the old containers", async || containers(s).await, |now| now == before).await;
}

async fn has_no_helpers(s: &Scenario) {
    let none = |pods: &Vec<Pod>| pods.iter().all(|pod| !pod.lent && !pod.pulls);
    until("no pod that is lent or pulls", async || s.cluster.pods().await, none).await;
}

/// Waits for any pod that is as `wanted`.
async fn some_pod(s: &Scenario, wanted: impl Fn(&Pod) -> bool) -> Pod {
    let find = |pods: &Vec<Pod>| pods.iter().find(|pod| wanted(pod)).cloned();
    pick("some pod", async || s.cluster.pods().await, find).await
}

/// A pod on `node` that a drain may evict, and that nothing replaces.
async fn workload_on(s: &Scenario, node: &str) -> Pod {
    let owner = s.cluster.install(&named("ConfigMap", "default/web")).await.metadata.uid;
    let owner = json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "web", "uid": owner, "controller": true});
    let mut pod = object("v1", "Pod", &format!("default/web-{node}"), pod_template("web", "web:1"));
    pod["metadata"]["ownerReferences"] = json!([owner]);
    pod["spec"]["nodeName"] = json!(node);
    s.cluster.install(&pod).await;
    some_pod(s, |pod| pod.name == format!("web-{node}") && pod.is_ready()).await
}

#[test]
fn a_hand_over_that_cannot_work_is_refused_by_its_field() {
    scenario(async |s| {
        let plan = latest_plan("1");
        s.manage(nodes(1), &plan).await;
        let taint = |key| format!("{plan}startupTaint: {{key: '{key}'}}\n");
        for (document, phrases) in [
            (with_field("strategy: Rolling", &plan), ["strategy", "Recreate, Surge, InPlace"]),
            (with_field("duringClaim: Pause", &plan), ["duringClaim", "Run, Stop"]),
            (
                with_field("strategy: Surge", &with_field("duringClaim: Stop", &plan)),
                ["duringClaim", "Surge"],
            ),
            (taint("node.kubernetes.io/not-ready"), ["startupTaint.key", "Kubernetes' own"]),
            (taint("no spaces"), ["startupTaint.key", "no spaces"]),
        ] {
            s.lockstep.try_apply(&document).await.exits(1, &phrases);
        }
        assert_eq!(s.lockstep.rollout(PLAN).await.unwrap().version, 1);

        // Each plan's daemons would wait for the other's taint to go.
        s.lockstep.apply(&taint("example.com/first")).await;
        let other = plan_for("default/other", &[rest("latest")]) + "startupTaint: {}\n";
        s.lockstep.try_apply(&other).await.exits(1, &["startupTaint.key", "example.com/first"]);
    });
}
