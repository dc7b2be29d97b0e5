//! What Lockstep costs a large cluster: memory, time to start, and CPU and writes at rest.

use std::process::Stdio;
use std::time::{Duration, Instant};

use kube::ResourceExt;
use lockstep_core::names::ROLLOUT_ANNOTATION;
use lockstep_proto::v1::GetSummaryRequest;
use tokio::time::{interval, sleep};

use super::{Bench, DAEMON_SETS, set_name};
use crate::common::{self, NEVER, node_name};
use crate::harness::fixtures::PLAN;
use crate::harness::proxy::{self, Proxy};
use crate::harness::wait::until;
use crate::probe::{self, Requests};
use crate::report::{Report, Target};

/// A kubelet's own intervals, when nothing has changed.
const HEARTBEAT: Duration = Duration::from_secs(10);
const STATUS_REPORT: Duration = Duration::from_mins(5);
const RELISTS: usize = 5;

fn megabytes(megabytes: f64) -> String {
    format!("{megabytes:.0} MB")
}

/// Resident memory once the plan has been applied and has finished.
pub async fn memory(bench: &Bench, report: &mut Report) {
    let theirs = probe::memory(bench.cluster.plane().await.controller_manager_id());
    let (ours, peak) = (probe::memory(bench.service.id()), probe::peak_memory(bench.service.id()));
    let what = format!("Memory with {} pods", bench.nodes * DAEMON_SETS);
    let both = [theirs, ours].map(megabytes);
    report.add(&what, both, (ours / theirs, "x the controller manager's"), Target::AtMost(0.25));
    let alone = [String::new(), megabytes(peak)];
    report.add("Memory at its peak until then", alone, (peak, " MB"), Target::AtMost(200.0));
}

/// From starting the process until it has read the cluster and takes calls.
pub async fn start_up(bench: &mut Bench, report: &mut Report) {
    bench.service.stop().await;
    let mut kubectl = common::kubectl(&bench.cluster, "get pods -A -o json").await;
    let start = Instant::now();
    assert!(kubectl.stdout(Stdio::null()).status().await.unwrap().success());
    let (listing, start) = (start.elapsed(), Instant::now());
    bench.service.start().await;
    let ours = start.elapsed();
    assert_eq!(bench.service.finished(PLAN).await.done as usize, bench.nodes);
    report.faster("Start to ready, against listing pods", listing, ours, Target::AtLeast(2.0));
}

/// A minute in which kubelets renew their Leases and report their status, and nothing else happens.
pub async fn idle(bench: &Bench, report: &mut Report) {
    let period = Duration::from_secs(report.size(60, 3));
    // The end of the rollout is still being published, and the controller answers that.
    for set in (0..DAEMON_SETS).map(set_name) {
        let rollout = async || {
            bench
                .cluster
                .daemon_set(&set)
                .await
                .annotations()
                .get(ROLLOUT_ANNOTATION)
                .cloned()
                .unwrap_or_default()
        };
        until("the last annotation", rollout, |rollout| rollout.contains("Finished")).await;
        common::await_available(&bench.cluster, &set, bench.nodes).await;
    }
    sleep(period / 6).await;
    bench.kubelets.set_heartbeat_interval(HEARTBEAT);
    let (before, start) = (Requests::count(&bench.cluster).await, Instant::now());
    let used = probe::cpu_time(bench.service.id());
    let (mut reports, mut ticks) = (0, interval((STATUS_REPORT / bench.nodes as u32).min(period)));
    while ticks.tick().await.into_std() < start + period && start.elapsed() < period {
        bench.kubelets.revive(&node_name(reports % bench.nodes)).await.unwrap();
        reports += 1;
    }
    let share = (probe::cpu_time(bench.service.id()) - used).div_duration_f64(start.elapsed());
    bench.kubelets.set_heartbeat_interval(NEVER);
    println!("{reports} status reports");
    let writes = other_writes(bench, &before).await - reports as f64;
    report.add(
        "At rest: CPU",
        Default::default(),
        (share * 100.0, "% of a core"),
        Target::AtMost(1.0),
    );
    report.add("At rest: writes", Default::default(), (writes, " requests"), Target::AtMost(0.0));
}

/// Everyone's writes, but for Leases that kubelets and the API server renew.
async fn other_writes(bench: &Bench, before: &Requests) -> f64 {
    let mut requests = before.since(&bench.cluster).await;
    requests.retain(|request, _| {
        let is_renewal = request.resource == "leases" && ["PATCH", "PUT"].contains(&&*request.verb);
        request.is_write() && !is_renewal
    });
    println!("writes: {requests:?}");
    requests.values().sum()
}

/// Every connection to the API server is cut, so that all is listed again, five times over.
pub async fn relists(bench: &mut Bench, report: &mut Report) {
    let proxy = Proxy::to([proxy::Target::api_server(bench.cluster.kubeconfig())]).await;
    let kubeconfig = proxy.kubeconfig(bench.cluster.kubeconfig());
    let service = &mut bench.service;
    service.stop().await;
    let direct = std::mem::replace(&mut service.kubeconfig, kubeconfig.path().into());
    service.start().await;
    service.finished(PLAN).await;
    // What the start freed has time to go back, or it would count as usual.
    sleep(Duration::from_secs(2)).await;
    let (usual, events) = (probe::memory(service.id()), service.events().await.len());
    probe::forget_peak(service.id());
    let before = Requests::count(&bench.cluster).await;
    let is_listing = async || {
        let summary =
            service.client().fleet().get_summary(GetSummaryRequest::default()).await.unwrap();
        let reasons = summary.into_inner().summary.unwrap().reasons;
        reasons.iter().any(|reason| reason.code == "NotSynced")
    };
    for _ in 0..RELISTS {
        // Refused for a moment, so that even the shortest list is seen to begin.
        let targets = proxy.retarget([]);
        proxy.cut();
        until("the watches to be lost", is_listing, |is_listing| *is_listing).await;
        proxy.retarget(targets);
        until("the lists to be whole", is_listing, |is_listing| !is_listing).await;
    }
    let peak = probe::peak_memory(service.id());
    assert_eq!(service.finished(PLAN).await.done as usize, bench.nodes);
    assert_eq!(service.events().await.len(), events, "something was decided from a partial list");
    let touched = before.since(&bench.cluster).await.into_keys().find(|request| {
        request.is_write()
            && ["pods", "nodes"].iter().any(|kind| request.resource.starts_with(kind))
    });
    assert_eq!(touched, None, "something was done from a partial list");
    let both = [usual, peak].map(megabytes);
    report.add("Memory in five relists", both, (peak / usual, "x the usual"), Target::AtMost(2.0));

    service.stop().await;
    service.kubeconfig = direct;
    service.start().await;
    service.finished(PLAN).await;
}
