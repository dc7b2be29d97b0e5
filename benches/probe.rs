//! Readings of the processes that a benchmark has started.

use std::collections::BTreeMap;
use std::fs;
use std::time::Duration;

use crate::harness::cluster::Cluster;
use crate::harness::service::{Service, http};

fn megabytes(process: u32, field: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{process}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.split_whitespace().next().unwrap().parse::<f64>().unwrap() * 1024.0 / 1e6
}

/// Resident memory, in MB.
pub fn memory(process: u32) -> f64 {
    megabytes(process, "VmRSS:")
}

/// The most that it has been since the start, or since [`forget_peak`].
pub fn peak_memory(process: u32) -> f64 {
    megabytes(process, "VmHWM:")
}

pub fn forget_peak(process: u32) {
    fs::write(format!("/proc/{process}/clear_refs"), "5").unwrap();
}

/// The time that all its threads have run.
pub fn cpu_time(process: u32) -> Duration {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(')').unwrap().1.split_whitespace().skip(11).take(2);
    Duration::from_millis(user_and_system.map(|ticks| 10 * ticks.parse::<u64>().unwrap()).sum())
}

/// One kind of request to the API server.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Request {
    pub verb: String,
    /// With its subresource, as in `nodes/status`.
    pub resource: String,
    pub is_conflict: bool,
}

impl Request {
    pub fn is_write(&self) -> bool {
        !["GET", "LIST", "WATCH"].contains(&&*self.verb)
    }
}

/// The API server's own count of requests, whoever made them.
pub struct Requests(BTreeMap<Request, f64>);

impl Requests {
    pub async fn count(cluster: &Cluster) -> Self {
        let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
        let metrics = cluster.client().request_text(request).await.unwrap();
        let mut counts = BTreeMap::new();
        for line in metrics.lines().filter(|line| line.starts_with("apiserver_request_total{")) {
            let label = |name: &str| {
                let rest = line.split_once(&format!("{name}=\"")).unwrap().1;
                rest.split_once('"').unwrap().0
            };
            let resource = [label(",resource"), label(",subresource")].join("/");
            let request = Request {
                verb: label(",verb").into(),
                resource: resource.trim_end_matches('/').into(),
                is_conflict: label("{code") == "409",
            };
            *counts.entry(request).or_default() += value(line);
        }
        Self(counts)
    }

    /// Those that have been made since this count.
    pub async fn since(&self, cluster: &Cluster) -> BTreeMap<Request, f64> {
        let mut counts = Self::count(cluster).await.0;
        counts.retain(|request, count| {
            *count -= self.0.get(request).unwrap_or(&0.0);
            *count > 0.0
        });
        counts
    }
}

/// One of Lockstep's own metrics.
pub async fn metric(service: &Service, name: &str) -> f64 {
    let request = http(None).build().unwrap().get(service.url() + "/metrics");
    let page = request.bearer_auth(service.token()).send().await.unwrap().text().await.unwrap();
    value(page.lines().find(|line| line.starts_with(name)).expect(name))
}

fn value(line: &str) -> f64 {
    line.rsplit_once(' ').unwrap().1.parse().unwrap()
}
