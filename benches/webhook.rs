//! Creating a pod through the webhook, and the same pod without it.
//!
//! Two namespaces have the same DaemonSet. One is under a plan that pins every node to the revision
//! before, so each of its pods is swapped, which is the most that the webhook does. No webhook or
//! match condition sees the other. With the controllers stopped, one client creates pods as the
//! DaemonSet controller would, for the two in turn. A few more are created while PostgreSQL hangs.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Pod;
use kube::config::Kubeconfig;
use kube::{Api, Client};
use lockstep_sandbox::{ControlPlaneOptions, Kubelets};
use serde_json::Value;

use crate::common::{self, median, percentile};
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::*;
use crate::report::{Report, Target, time};

const TWIN: &str = "kube-system/agent";
const NODES: usize = 20;

pub async fn run(report: &mut Report) {
    let (warm_up, count) = report.size((200, 5000), (2, 20));
    let cluster = Cluster::start(ControlPlaneOptions::default()).await;
    let kubelets = Kubelets::start(cluster.client()).await.unwrap();
    kubelets.add_all((0..NODES).map(|n| old_node(&format!("n{n}")))).await.unwrap();
    cluster.install(&agent(V1)).await;
    common::await_available(&cluster, AGENT, NODES).await;
    let (service, mut postgres) = common::serve(&cluster).await;
    service.apply(&split_plan()).await;
    service.finished(PLAN).await;
    for set in [AGENT, TWIN] {
        cluster.install(&daemon_set(set, V2)).await;
        common::await_available(&cluster, set, NODES).await;
    }
    service.finished(PLAN).await;

    let file = tempfile::NamedTempFile::new().unwrap();
    cluster.sign_in("kube-system", "daemon-set-controller", file.path()).await;
    let client = Client::try_from(Kubeconfig::read_from(&file).unwrap()).unwrap();
    let mut sides = Vec::new();
    for (set, image) in [(TWIN, V2), (AGENT, V1)] {
        let pods = Api::<Pod>::namespaced(client.clone(), set.split_once('/').unwrap().0);
        let pod_for = common::daemon_pod(&cluster, set).await;
        sides.push(Side { pods, pod_for, image, times: Vec::new() });
    }
    cluster.plane().await.stop_controllers().await;

    for round in 0..warm_up + count {
        for side in &mut sides {
            let time = side.create(round).await;
            side.times.extend((round >= warm_up).then_some(time));
        }
    }
    let [without, with] = &mut sides[..] else { unreachable!() };
    let usual = median(&mut without.times);
    report.longer("Creating a pod, median", usual, median(&mut with.times), Target::None);
    let [plain, swapped] = [&mut without.times, &mut with.times].map(|it| percentile(it, 0.99));
    report.longer("Creating a pod, p99", plain, swapped, Target::AtMost(2.0));

    postgres.pause();
    let mut slowest = Duration::ZERO;
    for round in 0..report.size(NODES, 2) {
        slowest = slowest.max(with.create(round).await);
    }
    postgres.resume();
    let (what, times) = ("The slowest while PostgreSQL hangs", [usual, slowest].map(time));
    report.add(what, times, (slowest.as_secs_f64(), " s"), Target::AtMost(2.0));
}

/// One of the two DaemonSets.
struct Side<F> {
    pods: Api<Pod>,
    pod_for: F,
    /// What its pods have to come out with.
    image: &'static str,
    times: Vec<Duration>,
}

impl<F: Fn(&str) -> Value> Side<F> {
    async fn create(&self, round: usize) -> Duration {
        let pod = serde_json::from_value((self.pod_for)(&format!("n{}", round % NODES))).unwrap();
        let start = Instant::now();
        let created = self.pods.create(&Default::default(), &pod).await.unwrap();
        let elapsed = start.elapsed();
        assert_eq!(created.spec.unwrap().containers[0].image.as_deref(), Some(self.image));
        elapsed
    }
}
