//! How long a claim and a pass take.
//!
//! One client takes a node and gives it back, as in the benchmark of claims, and the median round
//! counts. A pass is one call of `decide`, and its time is the mean during those claims, by the
//! service's own metric. Both are measured again while a new version waits to reach every node.

use std::time::{Duration, Instant};

use super::{Bench, set_name};
use crate::claims::{Claims, round};
use crate::common::{median, node_name};
use crate::harness::fixtures::{PLAN, V2, daemon_set};
use crate::harness::wait::until;
use crate::probe::metric;

const ROUNDS: usize = 50;

#[derive(Clone, Copy)]
pub struct Times {
    pub claim: Duration,
    pub pass: Duration,
}

pub struct Latency {
    pub settled: Times,
    pub waiting: Times,
}

pub async fn measure(bench: &Bench) -> Latency {
    let settled = claim(bench).await;
    bench.service.cli(&format!("pause {PLAN}")).await.ok();
    bench.cluster.install(&daemon_set(&set_name(0), V2)).await;
    let version = async || bench.service.rollout(PLAN).await.unwrap().version;
    until("a new version", version, |version| *version == 2).await;
    bench.service.rollout_waits(PLAN, "Paused").await;
    Latency { settled, waiting: claim(bench).await }
}

async fn claim(bench: &Bench) -> Times {
    let (service, mut times) = (&bench.service, Vec::new());
    let passes = async || {
        let read =
            async |part| metric(service, &format!("lockstep_pass_duration_seconds_{part}")).await;
        (read("sum").await, read("count").await)
    };
    let (claims, before) = (Claims::connect(service, true), passes().await);
    for number in 0..ROUNDS {
        // An old kubelet, about which the versions agree.
        let (node, start) = (node_name((number * 10 + 1) % bench.nodes), Instant::now());
        round(&claims, bench.cluster.client(), &node).await;
        times.push(start.elapsed());
    }
    let after = passes().await;
    let pass = Duration::from_secs_f64((after.0 - before.0) / (after.1 - before.1));
    Times { claim: median(&mut times), pass }
}
