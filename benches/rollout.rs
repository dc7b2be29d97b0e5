//! Rollouts by the native controller and by Lockstep, on one cluster.
//!
//! Each is timed from the template change until every new pod is ready. Unless a benchmark says
//! otherwise, `maxUnavailable` is 10%, the controllers have their default rate limits, and pods
//! start at once. Lockstep is not running while the native controller is timed.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use futures::TryStreamExt;
use k8s_openapi::api::apps::v1::DaemonSet;
use k8s_openapi::api::core::v1 as core;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use lockstep_sandbox::{Behaviour, ControlPlaneOptions, Kubelets, Postgres};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::common::{self, PATIENCE, REFILL, median};
use crate::harness::cluster::{Cluster, object};
use crate::harness::fixtures::{AGENT, PLAN, agent_with, latest_plan, nodes, with_field};
use crate::harness::objects::Pod;
use crate::harness::service::Service;
use crate::harness::wait::{DEADLINE, until};
use crate::report::{Report, Target, time};

const DEFAULT_LIMITS: ControlPlaneOptions =
    ControlPlaneOptions { lift_rate_limits: false, node_monitor_grace_period: None };
const LIFTED_LIMITS: ControlPlaneOptions =
    ControlPlaneOptions { lift_rate_limits: true, ..DEFAULT_LIMITS };

/// `Recreate`, and `InPlace` as the median of five.
pub async fn of_500(report: &mut Report) {
    let mut bench = Bench::start(report.size(500, 10), [DEFAULT_LIMITS; 2]).await;
    let native = bench.roll_out().await;
    let lockstep = bench.enroll().await;
    report.faster(&bench.name("Recreate"), native, bench.roll_out().await, Target::AtLeast(1.9));

    let service = &lockstep.0;
    service.apply(&with_field("strategy: InPlace", &latest_plan("10%"))).await;
    service.cli(&format!("wait {PLAN}")).await.ok();
    let (pods, mut times) = (bench.cluster.uids(AGENT).await, Vec::new());
    for _ in 0..5 {
        times.push(bench.roll_out().await);
    }
    assert_eq!(bench.cluster.uids(AGENT).await, pods, "InPlace recreated a pod");
    println!("InPlace: {times:.2?}");
    report.faster(&bench.name("InPlace"), native, median(&mut times), Target::AtLeast(15.0));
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
        self.release += 1;
        let (image, pods) = (self.image(), Api::<core::Pod>::all(self.cluster.client()));
        let mut events = Box::pin(watcher(pods, watcher::Config::default()).default_backoff());
        while !matches!(events.try_next().await.unwrap(), Some(watcher::Event::InitDone)) {}
        sleep(REFILL).await;

        let start = Instant::now();
        self.install().await;
        let mut updated = events.applied_objects().map_ok(Pod::from);
        let mut done = HashSet::new();
        while done.len() < self.count
            && let Ok(pod) =
                timeout(limit.saturating_sub(start.elapsed()), updated.try_next()).await
        {
            let pod = pod.unwrap().unwrap();
            // A patched pod reads Ready for its old container too.
            if pod.is_ready() && pod.containers.values().any(|c| c.reported_image == image) {
                done.insert(pod.node);
            }
        }
        (done.len(), start.elapsed())
    }
}
