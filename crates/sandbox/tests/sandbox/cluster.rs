//! A cluster with kubelets, and short ways to look at it.

use std::time::Duration;

use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use lockstep_sandbox::{ControlPlane, ControlPlaneOptions, Kubelets};
use serde_json::{Value, json};

use crate::eventually;

pub struct Cluster {
    pub kubelets: Kubelets,
    pub pods: Api<Pod>,
    pub nodes: Api<Node>,
    pub plane: ControlPlane,
}

impl Cluster {
    pub async fn start(node_monitor_grace_period: Option<Duration>) -> Self {
        let options =
            ControlPlaneOptions { lift_rate_limits: true, node_monitor_grace_period, frugal: true };
        let plane = ControlPlane::start(options).await.unwrap();
        Self {
            kubelets: Kubelets::start(plane.client()).await.unwrap(),
            pods: Api::default_namespaced(plane.client()),
            nodes: Api::all(plane.client()),
            plane,
        }
    }

    /// Runs a privileged daemon with an init container on every node.
    pub async fn create_daemon_set(&self) {
        let daemon_set = json!({
            "metadata": {"name": "agent"},
            "spec": {
                "selector": {"matchLabels": {"app": "agent"}},
                "template": {
                    "metadata": {"labels": {"app": "agent"}},
                    "spec": {
                        "initContainers": [{"name": "setup", "image": "setup:1"}],
                        "containers": [
                            {"name": "agent", "image": "agent:1", "securityContext": {"privileged": true}},
                        ],
                    },
                },
            },
        });
        let api = Api::<DaemonSet>::default_namespaced(self.plane.client());
        api.create(&PostParams::default(), &serde_json::from_value(daemon_set).unwrap())
            .await
            .unwrap();
    }

    /// Binds a bare pod, which no controller will clear away, to a node.
    pub async fn create_pod(&self, name: &str, node: &str) {
        let pod = json!({
            "metadata": {"name": name},
            "spec": {"nodeName": node, "containers": [{"name": "app", "image": "app:1"}]},
        });
        self.pods
            .create(&PostParams::default(), &serde_json::from_value(pod).unwrap())
            .await
            .unwrap();
    }

    pub async fn patch_image(&self, pod: &Value, image: &str) {
        let container = json!({"name": pod["spec"]["containers"][0]["name"], "image": image});
        let patch = Patch::Strategic(json!({"spec": {"containers": [container]}}));
        self.pods.patch(name(pod), &PatchParams::default(), &patch).await.unwrap();
    }

    /// Waits for a pod on `node` that passes `check`.
    pub async fn pod(&self, node: &str, what: &str, check: impl Fn(&Value) -> bool) -> Value {
        let on_node = ListParams::default().fields(&format!("spec.nodeName={node}"));
        eventually(what, async || {
            self.pods.list(&on_node).await.ok()?.iter().map(|pod| json!(pod)).find(&check)
        })
        .await
    }

    /// Waits for a node's Ready condition to have this status.
    pub async fn node(&self, name: &str, status: &str) -> Value {
        eventually(&format!("{name} with Ready={status}"), async || {
            let node = json!(self.nodes.get(name).await.ok()?);
            (condition(&node, "Ready")["status"] == status).then_some(node)
        })
        .await
    }
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut conditions = object["status"]["conditions"].as_array().into_iter().flatten();
    conditions.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

pub fn is_ready(object: &Value) -> bool {
    condition(object, "Ready")["status"] == "True"
}

pub fn container(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}
