//! Gives each scenario a cluster, a database and a service, and checks its history afterwards.

pub mod api;
pub mod browser;
pub mod chart;
pub mod chromium;
pub mod cluster;
pub mod fixtures;
pub mod objects;
pub mod orders;
pub mod pair;
pub mod process;
pub mod proxy;
pub mod real_agent;
pub mod receipts;
pub mod recorder;
pub mod replicas;
pub mod service;
mod steps;
pub mod wait;

use std::sync::LazyLock;
use std::thread::available_parallelism;
use std::time::Duration;

use lockstep_sandbox::{ControlPlaneOptions, Kubelets, Postgres};
use tokio::sync::Semaphore;

use self::cluster::Cluster;
use self::recorder::Recorder;
use self::service::Service;
use crate::guarantees::{self, History, Violation};

/// A claim with no target settles on the next heartbeat, so this bounds that wait.
const HEARTBEAT: Duration = Duration::from_millis(500);

/// As tests have it: quick, and sparing of the cores that they share.
pub const CONTROL_PLANE: ControlPlaneOptions =
    ControlPlaneOptions { lift_rate_limits: true, node_monitor_grace_period: None, frugal: true };

/// What a script acts on. Only this module makes one, so no script escapes the checkers.
pub struct Scenario {
    pub lockstep: Service,
    pub postgres: Postgres,
    pub kubelets: Kubelets,
    pub recorder: Recorder,
    pub cluster: Cluster,
}

/// Departures from the usual start.
#[derive(Default)]
pub struct Setup {
    /// The service gets neither a database nor a token, and has to make its own.
    pub self_contained: bool,
    /// How long a node may be silent before it is unreachable, in place of 50 s.
    pub node_monitor_grace_period: Option<Duration>,
    /// The script, the kubelets and the recorder get an API server of their own, so that the
    /// service's can be stopped.
    pub spare_api_server: bool,
}

/// Runs `script` on an empty cluster with the service up. Fails if any guarantee was broken.
pub fn scenario(script: impl AsyncFnOnce(&mut Scenario)) {
    scenario_with(Setup::default(), script);
}

pub fn scenario_with(setup: Setup, script: impl AsyncFnOnce(&mut Scenario)) {
    run(setup, script, |violations| {
        let lines: Vec<_> = violations.iter().map(ToString::to_string).collect();
        assert!(lines.is_empty(), "guarantees were broken:\n{}", lines.join("\n"));
    });
}

/// Runs a script that breaks guarantees on purpose. Fails unless just those were broken.
pub fn scenario_breaking(broken: &[&str], script: impl AsyncFnOnce(&mut Scenario)) {
    run(Setup::default(), script, |violations| {
        let mut names: Vec<_> = violations.iter().map(|violation| violation.guarantee).collect();
        names.dedup();
        assert_eq!(names, broken, "{violations:#?}");
    });
}

/// Runs something that starts a control plane, once there is a core for it.
pub fn on_a_free_core(work: impl Future<Output = ()>) {
    static CORES: LazyLock<Semaphore> =
        LazyLock::new(|| Semaphore::new(available_parallelism().map_or(1, usize::from)));
    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.unwrap().block_on(async {
        let _core = CORES.acquire().await.unwrap();
        work.await;
    });
}

fn run(setup: Setup, script: impl AsyncFnOnce(&mut Scenario), judge: impl FnOnce(&[Violation])) {
    on_a_free_core(async {
        let mut scenario = Scenario::start(setup).await;
        script(&mut scenario).await;
        // Judged while the service is alive, so that a failure prints its log.
        judge(&guarantees::check(&scenario.history().await));
    });
}

impl Scenario {
    async fn start(setup: Setup) -> Self {
        let Setup { node_monitor_grace_period, .. } = setup;
        let options = ControlPlaneOptions { node_monitor_grace_period, ..CONTROL_PLANE };
        let (mut cluster, postgres) = tokio::join!(Cluster::start(options), Postgres::temporary());
        let postgres = postgres.unwrap();
        if setup.spare_api_server {
            cluster.use_spare_api_server().await;
        }
        let recorder = Recorder::start(cluster.client()).await;
        let kubelets = Kubelets::start(cluster.client()).await.unwrap();
        kubelets.set_heartbeat_interval(HEARTBEAT);
        let mut lockstep = if setup.self_contained {
            Service::self_contained(cluster.kubeconfig())
        } else {
            Service::new(cluster.kubeconfig(), &postgres.url())
        };
        lockstep.start().await;
        Self { lockstep, postgres, kubelets, recorder, cluster }
    }

    async fn history(&mut self) -> History {
        let changes = self.recorder.finish(&self.cluster).await;
        // Read last, so that it covers every claim that the changes mention.
        if !self.lockstep.is_running() {
            self.lockstep.start().await;
        }
        let (receipts, claims) = (self.lockstep.receipts.take(), self.lockstep.all_claims().await);
        History { changes, audit: self.lockstep.events().await, receipts, claims }
    }
}
