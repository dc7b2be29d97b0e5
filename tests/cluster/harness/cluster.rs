//! What a person does to a cluster with kubectl or Helm.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use k8s_openapi::api::apps::v1::{ControllerRevision, DaemonSet};
use k8s_openapi::api::core::v1 as core;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use lockstep_sandbox::{ControlPlane, ControlPlaneOptions};
use serde_json::{Value, json};
use tokio::sync::{Mutex, MutexGuard};

use super::chart;
use super::objects::{Node, Pod};
use super::wait::{pick, until};

pub struct Cluster {
    plane: Mutex<ControlPlane>,
    client: Client,
    kubeconfig: PathBuf,
    admin_kubeconfig: PathBuf,
    has_spare: bool,
}

impl Cluster {
    pub async fn start(options: ControlPlaneOptions) -> Self {
        let (plane, permissions) =
            tokio::join!(ControlPlane::start(options), chart::default_permissions());
        let plane = plane.unwrap();
        let cluster = Self {
            client: plane.client(),
            kubeconfig: plane.kubeconfig().with_file_name(chart::SERVICE),
            admin_kubeconfig: plane.kubeconfig().into(),
            plane: plane.into(),
            has_spare: false,
        };
        cluster.grant(permissions).await;
        cluster
    }

    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// For the service: the chart's ServiceAccount, with the chart's permissions.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// For kubectl, Helm and kubelets: full rights.
    pub fn admin_kubeconfig(&self) -> &Path {
        &self.admin_kubeconfig
    }

    #[allow(dead_code, reason = "benchmarks use it")]
    pub async fn plane(&self) -> MutexGuard<'_, ControlPlane> {
        self.plane.lock().await
    }

    /// Moves [`Self::client`] to an API server of its own. The kubeconfigs stay with the first.
    pub async fn use_spare_api_server(&mut self) {
        self.client = self.plane.get_mut().start_spare_api_server().await.unwrap();
        self.has_spare = true;
    }

    /// Kills the API server of the service and the controllers.
    pub async fn stop_api_server(&self) {
        assert!(self.has_spare, "the history would have a gap; set Setup::spare_api_server");
        self.plane.lock().await.stop_api_server().await;
    }

    /// Starts it again on the same port, killing it first if it runs.
    pub async fn restart_api_server(&self) {
        self.stop_api_server().await;
        self.plane.lock().await.restart_api_server().await.unwrap();
    }

    /// Objects stay raw JSON, so that they keep fields which our types don't know.
    fn api(&self, object: &Value) -> (Api<DynamicObject>, String) {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str);
        let api_version = text("/apiVersion").unwrap();
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let kind = GroupVersionKind::gvk(group, version, text("/kind").unwrap());
        let resource = ApiResource::from_gvk(&kind);
        let api = match text("/metadata/namespace") {
            Some(namespace) => Api::namespaced_with(self.client(), namespace, &resource),
            None => Api::all_with(self.client(), &resource),
        };
        (api, text("/metadata/name").unwrap().into())
    }

    /// Server-side apply without force, so that a field which Lockstep took over is a conflict.
    pub async fn try_install(&self, manifest: &Value) -> kube::Result<DynamicObject> {
        let (api, name) = self.api(manifest);
        api.patch(&name, &PatchParams::apply("installer"), &Patch::Apply(manifest)).await
    }

    pub async fn install(&self, manifest: &Value) -> DynamicObject {
        self.try_install(manifest).await.unwrap()
    }

    /// Merges `patch` into the object that it names.
    pub async fn patch(&self, patch: &Value) {
        let (api, name) = self.api(patch);
        api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    /// The stored form of the object that `manifest` names.
    pub async fn get(&self, manifest: &Value) -> Option<Value> {
        let (api, name) = self.api(manifest);
        api.get_opt(&name).await.unwrap().map(|object| json!(object))
    }

    pub async fn delete(&self, manifest: &Value) {
        let (api, name) = self.api(manifest);
        api.delete(&name, &Default::default()).await.unwrap();
    }

    pub async fn nodes(&self) -> Vec<Node> {
        let nodes = Api::<core::Node>::all(self.client()).list(&Default::default()).await;
        nodes.unwrap().into_iter().map(Node::from).collect()
    }

    pub async fn node(&self, name: &str) -> Node {
        Api::<core::Node>::all(self.client()).get(name).await.unwrap().into()
    }

    pub async fn set_cordon(&self, node: &str, cordoned: bool) {
        self.patch(&object("v1", "Node", node, json!({"spec": {"unschedulable": cordoned}}))).await;
    }

    pub async fn pods(&self) -> Vec<Pod> {
        let pods = Api::<core::Pod>::all(self.client()).list(&Default::default()).await;
        pods.unwrap().into_iter().map(Pod::from).collect()
    }

    pub async fn daemons(&self, daemon_set: &str) -> Vec<Pod> {
        let mut pods = self.pods().await;
        pods.retain(|pod| pod.daemon_set == daemon_set);
        pods
    }

    /// The UID of each node's live pod. Equal at two times, nothing restarted between them.
    pub async fn uids(&self, daemon_set: &str) -> BTreeMap<String, String> {
        let live = self.daemons(daemon_set).await.into_iter().filter(|p| p.deleted_at.is_none());
        live.map(|pod| (pod.node, pod.uid)).collect()
    }

    /// Waits for a live pod of the DaemonSet on `node` that is as `wanted`.
    pub async fn daemon(&self, daemon_set: &str, node: &str, wanted: impl Fn(&Pod) -> bool) -> Pod {
        let fits = |pod: &&Pod| pod.node == node && pod.deleted_at.is_none() && wanted(pod);
        let what = format!("a pod of {daemon_set} on {node}");
        pick(&what, async || self.daemons(daemon_set).await, |pods| pods.iter().find(fits).cloned())
            .await
    }

    pub async fn daemon_set(&self, daemon_set: &str) -> DaemonSet {
        let (namespace, name) = daemon_set.split_once('/').unwrap();
        Api::namespaced(self.client(), namespace).get(name).await.unwrap()
    }

    /// The type of the DaemonSet's update strategy.
    pub async fn strategy(&self, daemon_set: &str) -> String {
        self.daemon_set(daemon_set).await.spec.unwrap().update_strategy.unwrap().type_.unwrap()
    }

    /// Waits until the controller has acted on the DaemonSet's present spec.
    pub async fn observed(&self, daemon_set: &str) {
        let current = |set: &DaemonSet| {
            set.status.as_ref().unwrap().observed_generation == set.metadata.generation
        };
        until("the controller to catch up", async || self.daemon_set(daemon_set).await, current)
            .await;
    }

    /// The hashes of all ControllerRevisions.
    pub async fn revision_hashes(&self) -> BTreeSet<String> {
        let all = Api::<ControllerRevision>::all(self.client()).list(&Default::default()).await;
        all.unwrap().iter().map(|r| r.labels()["controller-revision-hash"].clone()).collect()
    }
}

/// A manifest. `name` is `NAME` or `NAMESPACE/NAME`, and `rest` holds any other fields.
pub fn object(api_version: &str, kind: &str, name: &str, rest: Value) -> Value {
    let metadata = match name.split_once('/') {
        Some((namespace, name)) => json!({"namespace": namespace, "name": name}),
        None => json!({"name": name}),
    };
    let mut object = json!({"apiVersion": api_version, "kind": kind, "metadata": metadata});
    json_patch::merge(&mut object, &rest);
    object
}

/// A manifest of the core group that holds only a name.
pub fn named(kind: &str, name: &str) -> Value {
    object("v1", kind, name, json!({}))
}

/// Names a pod to [`Cluster::get`] or [`Cluster::delete`].
pub fn manifest_of(pod: &Pod) -> Value {
    named("Pod", &format!("{}/{}", pod.namespace, pod.name))
}
