//! The demo's Kubernetes objects, and what Kubernetes itself says of them.
//!
//! The demo checks its story here, and never takes Lockstep's word for it.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeSet,
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result, bail};
use futures::TryStreamExt;
use k8s_openapi::api::{
    apps::v1::{DaemonSet, Deployment},
    core::v1::{Namespace, Node, Pod},
};
use kube::{
    Api, Client, ResourceExt,
    api::{DeleteParams, ListParams, Patch, PatchParams},
    runtime::{WatchStreamExt, watcher},
};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

const NAMESPACE: &str = "logging";
const AGENT: &str = "log-agent";
const WORKLOAD: &str = "web";

/// How many pods the workload has.
pub(super) const REPLICAS: usize = 12;

/// What the demo needs to know of a pod.
#[derive(Debug, PartialEq)]
pub(super) struct PodFacts {
    pub name: String,
    pub image: String,
    pub ready: bool,
}

impl From<Pod> for PodFacts {
    fn from(pod: Pod) -> Self {
        let conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
        let ready = conditions.into_iter().any(|c| c.type_ == "Ready" && c.status == "True");
        let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
        Self {
            name: pod.name_any(),
            image: containers.filter_map(|container| container.image.clone()).collect(),
            ready: ready && pod.metadata.deletion_timestamp.is_none(),
        }
    }
}

pub(super) struct Cluster(pub Client);

impl Cluster {
    /// Installs or upgrades the log agent, as `helm upgrade --install` would.
    pub async fn install_agent(&self, image: &str) -> Result<()> {
        let namespace =
            json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": NAMESPACE}});
        Api::<Namespace>::all(self.0.clone())
            .patch(NAMESPACE, &as_demo(), &Patch::Apply(namespace))
            .await?;
        Api::<DaemonSet>::namespaced(self.0.clone(), NAMESPACE)
            .patch(AGENT, &as_demo(), &Patch::Apply(app("DaemonSet", AGENT, "agent", image)))
            .await?;
        Ok(())
    }

    /// Installs a workload, so that drains have something to evict.
    pub async fn install_workload(&self) -> Result<()> {
        let mut deployment = app("Deployment", WORKLOAD, WORKLOAD, "web:1.0");
        deployment["spec"]["replicas"] = REPLICAS.into();
        Api::<Deployment>::namespaced(self.0.clone(), "default")
            .patch(WORKLOAD, &as_demo(), &Patch::Apply(deployment))
            .await?;
        Ok(())
    }

    /// The log agent's pods by name: on one node, or on all.
    pub async fn agents(&self, node: Option<&str>) -> Result<Vec<PodFacts>> {
        self.pods(AGENT, node).await
    }

    /// The same for the workload.
    pub async fn workload(&self, node: Option<&str>) -> Result<Vec<PodFacts>> {
        self.pods(WORKLOAD, node).await
    }

    async fn pods(&self, app: &str, node: Option<&str>) -> Result<Vec<PodFacts>> {
        let mut params = ListParams::default().labels(&format!("app={app}"));
        params.field_selector = node.map(|node| format!("spec.nodeName={node}"));
        let pods = Api::<Pod>::all(self.0.clone()).list(&params).await?;
        Ok(pods.into_iter().map(PodFacts::from).collect())
    }

    pub async fn delete_agent(&self, pod: &str) -> Result<()> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), NAMESPACE);
        pods.delete(pod, &DeleteParams::default()).await?;
        Ok(())
    }

    /// The version that a node's kubelet reports.
    pub async fn kubelet_version(&self, node: &str) -> Result<String> {
        let node = Api::<Node>::all(self.0.clone()).get(node).await?;
        let info = node.status.and_then(|status| status.node_info);
        Ok(info.map_or_default(|info| info.kubelet_version))
    }

    /// From now on, the future notes each node that gets an agent pod with `image`.
    pub async fn note_nodes_with(
        &self,
        image: &str,
        nodes: &RefCell<BTreeSet<String>>,
    ) -> Result<impl Future<Output = Result<!>>> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), NAMESPACE);
        let mut events = Box::pin(watcher(pods, watcher::Config::default()));
        while !matches!(events.try_next().await?, Some(watcher::Event::InitDone) | None) {}
        Ok(async move {
            let mut pods = events.touched_objects();
            while let Some(pod) = pods.try_next().await? {
                let node = pod.spec.as_ref().and_then(|spec| spec.node_name.clone());
                nodes.borrow_mut().extend(node.filter(|_| PodFacts::from(pod).image == image));
            }
            bail!("the watch of pods ended")
        })
    }

    /// Keeps count of the cordoned nodes, until it is dropped.
    pub async fn count_cordons(&self, cordons: &Cordons) -> Result<!> {
        let nodes = watcher(Api::<Node>::all(self.0.clone()), watcher::Config::default());
        let mut nodes = pin!(nodes.applied_objects());
        let mut cordoned = BTreeSet::new();
        while let Some(node) = nodes.try_next().await? {
            if node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true)) {
                cordoned.insert(node.name_any());
            } else {
                cordoned.remove(&node.name_any());
            }
            cordons.now.set(cordoned.len());
            cordons.peak.set(cordons.peak.get().max(cordoned.len()));
        }
        bail!("the watch of nodes ended")
    }
}

/// How many nodes are cordoned, and the most that ever were.
#[derive(Default)]
pub(super) struct Cordons {
    pub now: Cell<usize>,
    pub peak: Cell<usize>,
}

fn as_demo() -> PatchParams {
    PatchParams::apply("lockstep-demo")
}

fn app(kind: &str, name: &str, container: &str, image: &str) -> Value {
    json!({
        "apiVersion": "apps/v1",
        "kind": kind,
        "metadata": {"name": name},
        "spec": {
            "selector": {"matchLabels": {"app": name}},
            "template": {
                "metadata": {"labels": {"app": name}},
                "spec": {"containers": [{"name": container, "image": image}]},
            },
        },
    })
}

/// Asks until `probe` has an answer. `goal` completes "gave up waiting for".
pub(super) async fn until<T>(goal: &str, probe: impl AsyncFn() -> Result<Option<T>>) -> Result<T> {
    let asking = async {
        loop {
            match probe().await? {
                Some(answer) => return Ok(answer),
                None => sleep(Duration::from_millis(100)).await,
            }
        }
    };
    let answer = timeout(Duration::from_secs(60), asking).await;
    answer.ok().with_context(|| format!("gave up waiting for {goal}"))?
}
