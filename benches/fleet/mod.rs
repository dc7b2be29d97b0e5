//! Questions about a large fleet beside kubectl, and what open watches cost a rollout.
//!
//! One DaemonSet runs on each of 5,000 nodes, in two revisions. The controllers' rate limits are
//! lifted, and kubelets send no heartbeats. `questions.rs`, `watches.rs` and `../growth/` say what
//! is timed.

mod questions;
mod watches;

use lockstep_proto::v1::RolloutState;
use lockstep_sandbox::{Kubelets, Postgres};

use crate::common;
use crate::growth;
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::*;
use crate::harness::service::Service;
use crate::report::Report;

struct Bench {
    service: Service,
    postgres: Postgres,
    _kubelets: Kubelets,
    cluster: Cluster,
    nodes: usize,
}

pub async fn run(report: &mut Report) {
    let small = growth::measure_small(report.size(50, 5)).await;
    let bench = Bench::start(report).await;
    bench.roll_out(V2).await;
    questions::measure(&bench, report).await;
    bench.roll_out(V1).await;
    let large = growth::measure(&bench.cluster, &bench.service, &bench.postgres, bench.nodes).await;
    growth::print(&small, &large);
}

pub async fn under_watches(report: &mut Report) {
    watches::measure(&Bench::start(report).await, report).await;
}

impl Bench {
    async fn start(report: &Report) -> Self {
        let nodes = report.size(5000, 20);
        let (cluster, _kubelets) = common::agent_cluster(nodes).await;
        let (service, postgres) = common::serve(&cluster).await;
        let bench = Self { service, postgres, _kubelets, cluster, nodes };
        bench.await_idle_controller().await;
        let plan = with_field("strategy: InPlace", &split_plan());
        bench.service.apply(&format!("{plan}rollout: {{maxUnavailable: 10%}}")).await;
        bench.await_rollout().await;
        println!("{nodes} nodes");
        bench
    }

    async fn roll_out(&self, image: &str) {
        self.cluster.install(&agent(image)).await;
        self.await_rollout().await;
        self.await_idle_controller().await;
    }

    async fn await_rollout(&self) {
        let rollout = common::await_rest(&self.service, RolloutState::Finished).await;
        assert_eq!(rollout.done as usize, self.nodes);
    }

    async fn await_idle_controller(&self) {
        common::await_available(&self.cluster, AGENT, self.nodes).await;
    }
}
