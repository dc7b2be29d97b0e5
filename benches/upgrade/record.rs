//! What an upgrade does to each node, as the benchmark's own watches see it.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::time::Instant;

use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1 as core;
use kube::api::{WatchEvent, WatchParams};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;

use super::{DAEMONS, Minor};
use crate::harness::objects::{Node, Pod};

/// The longest that the client lets a watch last, in seconds.
const WATCH_LIMIT: u32 = 290;

pub struct Harm {
    /// The nodes that were uncordoned without the daemons that go with their kubelet.
    pub mismatched: usize,
    /// The most periods in which one node was cordoned, or lacked a ready daemon.
    pub most_disruptions: usize,
}

#[derive(Clone)]
enum Change {
    Node(Node),
    Pod(Pod),
    PodGone(Pod),
}

#[derive(Clone, Default)]
struct Machine {
    node: Node,
    /// By UID.
    pods: BTreeMap<String, Pod>,
    was_mismatched: bool,
    disruptions: usize,
}

impl Machine {
    /// The image that a daemon is ready on. A patched pod reads Ready for its old container too.
    fn serving(&self, daemon: &str) -> Option<&str> {
        let ready = self.pods.values().filter(|pod| pod.is_ready());
        let mut containers = ready.filter_map(|pod| pod.containers.get(daemon));
        containers.find(|it| it.image == it.reported_image).map(|it| it.image.as_str())
    }

    fn is_in_service(&self) -> bool {
        !self.node.cordoned && DAEMONS.iter().all(|daemon| self.serving(daemon).is_some())
    }

    fn is_matched(&self) -> bool {
        let fits = |image: &str| image.ends_with(&self.node.kubelet);
        DAEMONS.iter().all(|daemon| self.serving(daemon).is_some_and(fits))
    }
}

#[derive(Clone, Default)]
struct Machines(BTreeMap<String, Machine>);

impl Machines {
    fn apply(&mut self, change: Change) {
        let (Change::Node(Node { name, .. })
        | Change::Pod(Pod { node: name, .. })
        | Change::PodGone(Pod { node: name, .. })) = &change;
        let machine = self.0.entry(name.clone()).or_default();
        let (was_cordoned, was_in_service) = (machine.node.cordoned, machine.is_in_service());
        match change {
            Change::Node(node) => machine.node = node,
            Change::Pod(pod) => _ = machine.pods.insert(pod.uid.clone(), pod),
            Change::PodGone(pod) => _ = machine.pods.remove(&pod.uid),
        }
        machine.was_mismatched |= was_cordoned && !machine.node.cordoned && !machine.is_matched();
        machine.disruptions += usize::from(was_in_service && !machine.is_in_service());
    }
}

/// Changes, each with its resourceVersion.
type Changes = BoxStream<'static, (u64, Change)>;

pub struct Record {
    at_start: Machines,
    changes: Changes,
}

impl Record {
    pub async fn start(client: Client) -> Self {
        let node = |node: core::Node| Change::Node(node.into());
        let pod = |pod: core::Pod| Change::Pod(pod.into());
        let mut at_start = Machines::default();
        let nodes = follow(&client, &mut at_start, node, |_| panic!("a node was deleted")).await;
        let pods = follow(&client, &mut at_start, pod, |pod| Change::PodGone(pod.into())).await;
        Self { at_start, changes: stream::select(nodes, pods).boxed() }
    }

    /// When `count` nodes were first seen in service at `to` with its daemons, and at what cost.
    pub async fn until_all_at(mut self, to: Minor, count: usize) -> (Instant, Harm) {
        let (mut now, mut history, kubelet) = (self.at_start.clone(), Vec::new(), to.kubelet());
        let is_done =
            |it: &Machine| it.node.kubelet == kubelet && !it.node.cordoned && it.is_matched();
        while now.0.len() < count || !now.0.values().all(is_done) {
            let (version, change) = self.changes.next().await.expect("the watches stay open");
            now.apply(change.clone());
            history.push((version, change));
        }
        let end = Instant::now();

        // Either watch can be ahead of the other. One etcd numbers the changes of both.
        history.sort_by_key(|(version, _)| *version);
        history.into_iter().for_each(|(_, change)| self.at_start.apply(change));
        let machines = || self.at_start.0.values();
        let harm = Harm {
            mismatched: machines().filter(|machine| machine.was_mismatched).count(),
            most_disruptions: machines().map(|machine| machine.disruptions).max().unwrap(),
        };
        (end, harm)
    }
}

/// Puts all objects of a kind into `machines`, and watches from there on. It never lists again,
/// which would hide what happened in between.
async fn follow<K>(
    client: &Client,
    machines: &mut Machines,
    changed: fn(K) -> Change,
    deleted: fn(K) -> Change,
) -> Changes
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let api = Api::<K>::all(client.clone());
    let list = api.list(&Default::default()).await.unwrap();
    let (params, from) = (WatchParams::default().timeout(WATCH_LIMIT), list.metadata.clone());
    list.into_iter().for_each(|object| machines.apply(changed(object)));
    let events = api.watch(&params, &from.resource_version.unwrap()).await.unwrap();
    let numbered = |object: K, change: fn(K) -> Change| {
        Some((object.resource_version().unwrap().parse().unwrap(), change(object)))
    };
    let change = move |event| match event {
        WatchEvent::Added(object) | WatchEvent::Modified(object) => numbered(object, changed),
        WatchEvent::Deleted(object) => numbered(object, deleted),
        WatchEvent::Bookmark(_) => None,
        WatchEvent::Error(status) => panic!("a watch failed: {status}"),
    };
    events.map_ok(change).flat_map(|change| stream::iter(change.unwrap())).boxed()
}
