//! Rollouts by the native controller and by Lockstep, on one cluster.
//!
//! Each is timed from the template change until every new pod is ready. Unless a benchmark says
//! otherwise, `maxUnavailable` is 10%, the controllers have their default rate limits, and pods
//! start at once. Lockstep is not running while the native controller is timed.

use std::collections::HashSet;
use std::future::ready;
use std::time::{Duration, Instant};

use futures::{Stream, StreamExt, TryStreamExt};
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;
use kube::api::Patch;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lockstep_sandbox::{Behaviour, ControlPlaneOptions, Kubelets, Postgres};
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::common::{self, PATIENCE, REFILL, median};
use crate::harness::cluster::{Cluster, object};
use crate::harness::fixtures::{AGENT, PLAN, agent_with, latest_plan, nodes, with_field};
use crate::harness::objects::Pod;
use crate::harness::service::Service;
use crate::harness::wait::{DEADLINE, until};
use crate::report::{Report, Target, time};

const DEFAULT_LIMITS: ControlPlaneOptions =
    ControlPlaneOptions { lift_rate_limits: false, node_monitor_grace_period: None, frugal: false };
const LIFTED_LIMITS: ControlPlaneOptions =
    ControlPlaneOptions { lift_rate_limits: true, ..DEFAULT_LIMITS };

/// Whether kubelets skip the acknowledgement of a patch. A real one doesn't.
const KUBELETS: [(&str, bool); 2] = [("two reports a pod", false), ("one report a pod", true)];

/// `Recreate`, and `InPlace` as the median of five. The API server's CPU sets the pace of that. To
/// show whose work it is, it is also timed with one report fewer, and with a script that only patches.
pub async fn of_500(report: &mut Report) {
    let mut bench = Bench::start(report.size(500, 10), [DEFAULT_LIMITS; 2]).await;
    let native = bench.roll_out().await;
    let lockstep = bench.enroll().await;
    report.faster(&bench.name("Recreate"), native, bench.roll_out().await, Target::AtLeast(1.9));

    let service = &lockstep.0;
    service.apply(&with_field("strategy: InPlace", &latest_plan("10%"))).await;
    service.cli(&format!("wait {PLAN}")).await.ok();
    let pods = bench.cluster.uids(AGENT).await;
    for (kubelet, skips) in KUBELETS {
        let time = bench.median_in_place(skips, Bench::roll_out).await;
        let name = bench.name(&format!("InPlace, {kubelet}"));
        report.faster(&name, native, time, Target::AtLeast(15.0));
    }
    assert_eq!(bench.cluster.uids(AGENT).await, pods, "InPlace recreated a pod");

    bench.give_back(lockstep).await;
    for (kubelet, skips) in KUBELETS {
        let time = bench.median_in_place(skips, Bench::patch_by_script).await;
        let name = bench.name(&format!("A bare script in Lockstep's place, {kubelet}"));
        report.faster(&name, native, time, Target::None);
    }
}

pub async fn of_2000(report: &mut Report) {
    let mut bench = Bench::start(report.size(2000, 20), [DEFAULT_LIMITS; 2]).await;
    let (native, ours) = bench.compare(1).await;
    report.faster(&bench.name("Recreate"), native, ours, Target::AtLeast(1.9));
}

/// With the controller's limits lifted, the scheduler's set the pace. With those lifted too, the
/// cores do, and that varies. So this takes the mean of two pairs.
pub async fn with_lifted_limits(report: &mut Report) {
    for (what, scheduler, target) in [
        ("Recreate, the controller's limits lifted", DEFAULT_LIMITS, Target::AtMost(1.05)),
        ("Recreate, the scheduler's lifted too", LIFTED_LIMITS, Target::None),
    ] {
        for count in report.size(&[500, 2000][..], &[10]) {
            let mut bench = Bench::start(*count, [LIFTED_LIMITS, scheduler.clone()]).await;
            let (native, ours) = bench.compare(2).await;
            report.longer(&bench.name(what), native, ours, target);
        }
    }
}

pub async fn with_slow_pods(report: &mut Report) {
    let start_delay = Duration::from_millis(report.size(5000, 200));
    for count in report.size(&[500, 2000][..], &[10]) {
        let mut bench = Bench::start(*count, [DEFAULT_LIMITS; 2]).await;
        bench.kubelets.set_default_behaviour(Behaviour { start_delay, ..Behaviour::default() });
        let (native, ours) = bench.compare(1).await;
        let name = bench.name(&format!("Recreate, pods that start in {start_delay:?}"));
        report.longer(&name, native, ours, Target::AtMost(1.05));
    }
}

/// `maxUnavailable` is 3, and as many nodes are dead. Lockstep is timed with and without them, and
/// the native controller gets as long as Lockstep took, and a minute at least.
pub async fn with_dead_nodes(report: &mut Report) {
    const DEAD: usize = 3;
    let mut bench = Bench::start(report.size(500, 10), [DEFAULT_LIMITS; 2]).await;
    bench.max_unavailable = json!(DEAD);
    bench.install().await;
    let lockstep = bench.enroll().await;
    let healthy = bench.roll_out().await;

    for node in nodes(DEAD) {
        bench.kubelets.kill(node.name()).await.unwrap();
    }
    // The control plane takes most of a minute to notice, and then marks their pods unready.
    bench.count -= DEAD;
    common::await_available(&bench.cluster, AGENT, bench.count).await;
    let degraded = bench.roll_out().await;
    report.longer("Recreate with 3 dead nodes, against none", healthy, degraded, Target::None);

    // It is given back on OnDelete, for the dead nodes' old pods. The next install undoes that.
    bench.give_back(lockstep).await;
    let (updated, native) = bench.attempt(degraded.max(DEADLINE)).await;
    assert_eq!(bench.cluster.strategy(AGENT).await, "RollingUpdate");
    println!("native, 3 dead: {updated} of {} updated in {}", bench.count, time(native));
}

struct Bench {
    cluster: Cluster,
    kubelets: Kubelets,
    count: usize,
    max_unavailable: Value,
    release: usize,
}

impl Bench {
    /// A cluster with the agent on every node. Only the rollouts have the `options` of the controller
    /// manager and the scheduler.
    async fn start(count: usize, options: [ControlPlaneOptions; 2]) -> Self {
        let cluster = Cluster::start(LIFTED_LIMITS).await;
        let kubelets = Kubelets::start(cluster.client()).await.unwrap();
        kubelets.add_all(nodes(count)).await.unwrap();
        let bench = Self { cluster, kubelets, count, max_unavailable: json!("10%"), release: 0 };
        bench.install().await;
        common::await_available(&bench.cluster, AGENT, count).await;
        bench.cluster.plane().await.restart_controllers(&options).await.unwrap();
        // Once they have seen a change of the spec, they are at work.
        let change = json!({"spec": {"revisionHistoryLimit": 20}});
        bench.cluster.patch(&object("apps/v1", "DaemonSet", AGENT, change)).await;
        common::await_available(&bench.cluster, AGENT, count).await;
        bench
    }

    fn name(&self, what: &str) -> String {
        format!("{what}, {} nodes", self.count)
    }

    fn image(&self) -> String {
        format!("agent:{}", self.release)
    }

    async fn install(&self) {
        let rolling = json!({"maxUnavailable": self.max_unavailable});
        let spec = json!({"updateStrategy": {"rollingUpdate": rolling}});
        self.cluster.install(&agent_with(&self.image(), spec)).await;
    }

    /// Starts Lockstep, and hands it the DaemonSet.
    async fn enroll(&self) -> (Service, Postgres) {
        let (service, postgres) = common::serve(&self.cluster).await;
        service.cli(&format!("enroll {AGENT}")).await.ok();
        service.cli(&format!("wait {PLAN}")).await.ok();
        assert_eq!(self.cluster.strategy(AGENT).await, "OnDelete");
        (service, postgres)
    }

    async fn give_back(&self, (mut service, _postgres): (Service, Postgres)) {
        service.cli(&format!("delete plan {PLAN}")).await.ok();
        let is_free = |set: &DaemonSet| !set.annotations().contains_key("lockstep.dev/plan");
        until("the plan to let go", async || self.cluster.daemon_set(AGENT).await, is_free).await;
        service.stop().await;
    }

    /// The mean times of the native controller and of Lockstep, whose runs come in the middle.
    async fn compare(&mut self, pairs: u32) -> (Duration, Duration) {
        let (mut native, mut ours) = (vec![self.roll_out().await], Vec::new());
        let lockstep = self.enroll().await;
        for _ in 0..pairs {
            ours.push(self.roll_out().await);
        }
        self.give_back(lockstep).await;
        for _ in 1..pairs {
            native.push(self.roll_out().await);
        }
        println!("native {native:.2?}, Lockstep {ours:.2?}");
        (native.iter().sum::<Duration>() / pairs, ours.iter().sum::<Duration>() / pairs)
    }

    /// Installs the next image on an idle controller, and times it until it is ready on every node.
    async fn roll_out(&mut self) -> Duration {
        let (updated, elapsed) = self.attempt(PATIENCE).await;
        assert_eq!(updated, self.count, "the rollout did not finish within {PATIENCE:?}");
        common::await_available(&self.cluster, AGENT, self.count).await;
        elapsed
    }

    /// The same, for at most `limit`. Returns on how many nodes it became ready, and the time.
    async fn attempt(&mut self, limit: Duration) -> (usize, Duration) {
        let (_, updated) = self.next_release().await;
        let start = Instant::now();
        self.install().await;
        (updated.take(self.count).take_until(sleep(limit)).count().await, start.elapsed())
    }

    async fn median_in_place(
        &mut self,
        skips_acknowledgement: bool,
        update: impl AsyncFn(&mut Self) -> Duration,
    ) -> Duration {
        let behaviour = Behaviour { skips_acknowledgement, ..Behaviour::default() };
        self.kubelets.set_default_behaviour(behaviour);
        let mut times = Vec::new();
        for _ in 0..5 {
            times.push(update(self).await);
        }
        println!("{times:.2?}");
        median(&mut times)
    }

    /// Patches the next image into a tenth of the pods, and into one more as each becomes ready.
    async fn patch_by_script(&mut self) -> Duration {
        let (pods, updated) = self.next_release().await;
        let patch = json!({"spec": {"containers": [{"name": "agent", "image": self.image()}]}});
        let (start, mut requests) = (Instant::now(), JoinSet::new());
        let mut updated = Box::pin(updated);
        for turn in 0..self.count + self.count / 10 {
            if turn >= self.count / 10 {
                timeout(DEADLINE, updated.next()).await.expect("a patched pod becomes ready");
            }
            if let Some(Pod { namespace, name, .. }) = pods.get(turn).cloned() {
                let api = Api::<core::Pod>::namespaced(self.cluster.client(), &namespace);
                let patch = Patch::Strategic(patch.clone());
                requests.spawn(async move {
                    api.patch_metadata(&name, &Default::default(), &patch).await.unwrap()
                });
            }
        }
        let elapsed = start.elapsed();
        requests.join_all().await;
        elapsed
    }

    /// Moves on to the next image, and lets the controller rest. Returns the present pods, and each
    /// node's first pod to be ready with that image.
    async fn next_release(&mut self) -> (Vec<Pod>, impl Stream<Item = Pod> + use<>) {
        self.release += 1;
        let (image, api) = (self.image(), Api::<core::Pod>::all(self.cluster.client()));
        let mut events = Box::pin(watcher(api, watcher::Config::default()).default_backoff());
        let mut present = Vec::new();
        loop {
            match events.try_next().await.unwrap().unwrap() {
                watcher::Event::InitApply(pod) => present.push(Pod::from(pod)),
                watcher::Event::InitDone => break,
                _ => {}
            }
        }
        sleep(REFILL).await;
        let mut done = HashSet::new();
        let is_first = move |pod: &Pod| {
            // A patched pod reads Ready for its old container too.
            let has_image = pod.containers.values().any(|it| it.reported_image == image);
            ready(pod.is_ready() && has_image && done.insert(pod.node.clone()))
        };
        (present, events.applied_objects().map(|pod| Pod::from(pod.unwrap())).filter(is_first))
    }
}
