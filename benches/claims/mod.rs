//! Claims beside a compare-and-swap lock on one Kubernetes object, on the same control plane.
//!
//! Each of 64 clients has a connection and a few
//! nodes of its own, and goes round them: take the node, set a label on it as the work, give it back.
//! The limit admits all clients at once. Neither side drains, and no DaemonSet is managed.
//!
//! **An operation** is one taking or one giving back.
//!
//! - Lockstep: from `CreateClaim` until `WaitClaim` says held, and so cordoned; from `ReleaseClaim`
//!   until it says done, and so uncordoned with the slot free. Both carry a `request_id`. The label
//!   is the claim's target, so that it is the fresh evidence. A claim with no target would wait for
//!   the kubelet's next heartbeat instead, which takes up to 10 s and no work.
//! - The lock: read it, write it back with one more holder, read the node, cordon; read the node,
//!   uncordon, read the lock, write it back. That is what kured and poseidon/fleetlock have in
//!   common. Left out are kured's further read of the lock, and fleetlock's list of all nodes in
//!   place of a read of one. The object is a Lease, as fleetlock's, and holds a list, as kured's.
//!   After a conflict kured pauses for a second, and fleetlock leaves it to its client, so the lock
//!   runs twice: with that pause, and with none.
//!
//! The rate is the operations that ended within the period, divided by it. The p99 is of all that
//! began in it, however late they ended. The work is in no latency, but takes its share of the
//! period on both sides. A warm-up of one round for each client comes first.
//!
//! **A refusal** is one answer that the limit is reached: a read of the full lock, or a
//! `CreateClaim` with `no_queue`. With a `request_id` that also reads Postgres, so it runs twice.
//!
//! Requests are the API server's own count of those for nodes, pods and the lock, whoever made
//! them: the work and the controller that taints a cordoned node are included.

mod measure;
mod sides;

use std::time::Duration;

use lockstep_sandbox::{ControlPlaneOptions, Kubelets};
pub use measure::round;
use measure::{Bench, NODES_PER_CLIENT};
pub use sides::Claims;
use sides::Lock;

use crate::common;
use crate::harness::api::on;
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::nodes;
use crate::report::{Report, Target, time};

const KURED_PAUSE: Duration = Duration::from_secs(1);

pub async fn run(report: &mut Report) {
    let (clients, seconds) = report.size((64, 10), (4, 1));
    let cluster = Cluster::start(ControlPlaneOptions::default()).await;
    let kubelets = Kubelets::start(cluster.client()).await.unwrap();
    kubelets.add_all(nodes(clients * NODES_PER_CLIENT)).await.unwrap();
    let bench = Bench { cluster: &cluster, clients, period: Duration::from_secs(seconds) };
    println!("{clients} clients, {} nodes, {seconds} s each", clients * NODES_PER_CLIENT);

    // Before Lockstep starts, so that its watches cost the lock nothing.
    let mut lock = Lock::create(&cluster, clients).await;
    let eager = bench.operations("lock, retrying at once", || lock.clone()).await;
    let pausing = bench.operations("lock, pausing 1 s", || lock.pausing(KURED_PAUSE)).await;
    lock.fill().await;
    let lock_refusals = bench.refusals("lock", || lock.clone()).await;

    let (service, _postgres) = common::serve(&cluster).await;
    let budget = |limit| format!("kind: Budget\nname: all\nmaxDisrupted: {limit}\nmaxDown: 100%\n");
    service.apply(&budget(clients)).await;
    let claims = bench.operations("Lockstep", || Claims::connect(&service, true)).await;
    service.apply(&budget(1)).await;
    service.hold(on("n1")).await;
    let plain = bench.refusals("Lockstep", || Claims::connect(&service, false)).await;
    let with_id =
        bench.refusals("Lockstep, with request_id", || Claims::connect(&service, true)).await;

    for (what, lock, ours, targets) in [
        ("Claims, against a lock that retries at once", &eager, &claims, Some((4.0, 0.2))),
        ("Claims, against one that pauses 1 s", &pausing, &claims, None),
        ("Refusals", &lock_refusals, &plain, None),
        ("Refusals with a request_id", &lock_refusals, &with_id, None),
    ] {
        let (rate, p99) = targets.map_or((Target::None, Target::None), |(rate, p99)| {
            (Target::AtLeast(rate), Target::AtMost(p99))
        });
        let rates = [lock.rate, ours.rate].map(|rate| format!("{rate:.0}/s"));
        report.add(what, rates, (ours.rate / lock.rate, "x the rate"), rate);
        let ratio = ours.p99.div_duration_f64(lock.p99);
        report.add("  and their p99", [lock.p99, ours.p99].map(time), (ratio, "x as long"), p99);
    }
}
