//! For how long a node has no running daemon under each strategy, on a real kubelet.
//!
//! It needs root, containerd, runc and busybox-static, and is left out for any other
//! user. The daemon's processes note the time as they start and as they end. Each
//! hand-over is to an image of 2 MB that the node has to pull, from a registry on loopback.

use std::time::Duration;

use lockstep_sandbox::{ControlPlaneOptions, Image, Registry};

use crate::common;
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::{AGENT, PLAN, latest_plan, with_field};
use crate::harness::real_agent::{Host, RELEASES, real_agent, registry};
use crate::report::Report;

const NODE: &str = "real";
const WAYS: [(&str, bool); 5] = [
    ("Recreate", false),
    ("Recreate", true),
    ("InPlace", false),
    ("InPlace", true),
    ("Surge", false),
];

pub async fn run(report: &mut Report) {
    if !nix::unistd::geteuid().is_root() {
        return println!("left out, since a real kubelet needs root");
    }
    let count = report.size(5, 1);
    let cluster = Cluster::start(ControlPlaneOptions::default()).await;
    let registry = registry().await;
    let host = Host::start(&cluster, &registry, NODE, &[]).await;
    let (service, _postgres) = common::serve(&cluster).await;
    cluster.install(&real_agent(RELEASES[0])).await;
    cluster.daemon(AGENT, NODE, |pod| pod.is_ready()).await;

    println!("Time with no running daemon, in {count} hand-overs each");
    println!("{:10}{:9}{:>10}{:>10}{:>10}", "strategy", "prePull", "least", "median", "most");
    for (way, (strategy, pre_pull)) in WAYS.into_iter().enumerate() {
        let plan = with_field(&format!("strategy: {strategy}"), &latest_plan("1"));
        service.apply(&with_field(&format!("prePull: {pre_pull}"), &plan)).await;
        service.finished(PLAN).await;
        let mut gaps = Vec::new();
        for round in 0..count {
            let release = format!("{way}.{round}");
            let image = format!("{}/agent:{release}", Registry::NAME);
            registry.push(&image, &Image::with_shell(&release)).unwrap();
            host.clear_journal();
            cluster.install(&real_agent(&image)).await;
            service.finished(PLAN).await;
            assert!(host.notes().contains(&format!("start {release}")), "{:?}", host.notes());
            gaps.push(host.time_with_no_daemon());
        }
        gaps.sort();
        let cell = |gap: Duration| format!("{:7} ms", gap.as_millis());
        let cells = [0, count / 2, count - 1].map(|at| cell(gaps[at])).concat();
        println!("{strategy:10}{pre_pull:<9}{cells}");
    }
}
