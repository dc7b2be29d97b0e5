//! Running clients for a period, and counting what they did.

use std::time::{Duration, Instant};

use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::Patch;
use serde_json::json;
use tokio::task::JoinSet;
use tokio::time::timeout;
use uuid::Uuid;

use super::sides::{Side, WORK_LABEL};
use crate::common::percentile;
use crate::harness::cluster::Cluster;
use crate::harness::wait::until;
use crate::probe::{Request, Requests};

/// No upgrade takes the node that it has just given back.
pub const NODES_PER_CLIENT: usize = 4;
/// How long the operations that are under way at the end of a period may take.
const OVERTIME: Duration = Duration::from_mins(5);

pub struct Bench<'a> {
    pub cluster: &'a Cluster,
    pub clients: usize,
    pub period: Duration,
}

pub struct Figures {
    pub rate: f64,
    pub p99: Duration,
}

/// When an operation began and ended.
type Span = (Instant, Instant);

async fn timed<T>(spans: &mut Vec<Span>, operation: impl Future<Output = T>) -> T {
    let start = Instant::now();
    let outcome = operation.await;
    spans.push((start, Instant::now()));
    outcome
}

/// Takes a node, works on it and gives it back. Returns the taking and the giving back.
pub async fn round(side: &impl Side, client: kube::Client, node: &str) -> Vec<Span> {
    let (mut spans, work) = (Vec::new(), Uuid::new_v4().to_string());
    let held = timed(&mut spans, side.take(node, &work)).await;
    let label = Patch::Merge(json!({"metadata": {"labels": {WORK_LABEL: work}}}));
    let worked = Api::<Node>::all(client).patch(node, &Default::default(), &label).await.unwrap();
    assert_eq!(worked.spec.unwrap().unschedulable, Some(true), "on {node}");
    timed(&mut spans, side.give_back(node, held)).await;
    spans
}

fn node_of(client: usize, round: usize) -> String {
    format!("n{}", 1 + client * NODES_PER_CLIENT + round % NODES_PER_CLIENT)
}

impl Bench<'_> {
    /// Takes nodes and gives them back.
    pub async fn operations<S: Side>(&self, name: &str, connect: impl Fn() -> S) -> Figures {
        let sides: Vec<_> = (0..self.clients).map(|_| connect()).collect();
        let rounds = |client: usize, first: usize, end: Instant| {
            let (side, kube) = (sides[client].clone(), self.cluster.client());
            async move {
                let mut spans = Vec::new();
                for number in first.. {
                    spans.extend(round(&side, kube.clone(), &node_of(client, number)).await);
                    if Instant::now() >= end {
                        break;
                    }
                }
                spans
            }
        };
        self.run(|client| rounds(client, 0, Instant::now())).await;
        self.quiet().await;

        let before = Requests::count(self.cluster).await;
        let end = Instant::now() + self.period;
        let spans = self.run(|client| rounds(client, 1, end)).await;
        self.quiet().await;
        let figures = self.report("operations", name, &spans, end);
        let rounds = spans.len() as f64 / 2.0;
        let each = before.since(self.cluster).await.into_iter().filter_map(|(request, count)| {
            let (Request { verb, resource, is_conflict }, each) = (request, count / rounds);
            // A simulated kubelet's heartbeat is a patch.
            let is_lock = resource == "leases" && verb != "PATCH";
            let counts = is_lock || resource.starts_with("nodes") || resource.starts_with("pods");
            let conflict = if is_conflict { " in conflict" } else { "" };
            (counts && each >= 0.05).then(|| format!("{each:.1} {verb} {resource}{conflict}"))
        });
        println!("{:12}requests a round: {}", "", each.collect::<Vec<_>>().join(", "));
        figures
    }

    /// Asks while the limit is reached.
    pub async fn refusals<S: Side>(&self, name: &str, connect: impl Fn() -> S) -> Figures {
        let sides: Vec<_> = (0..self.clients).map(|_| connect()).collect();
        let asking = |client: usize, end: Instant| {
            let (side, node) = (sides[client].clone(), node_of(client, 1));
            async move {
                let mut spans = Vec::new();
                while spans.is_empty() || Instant::now() < end {
                    timed(&mut spans, side.be_refused(&node)).await;
                }
                spans
            }
        };
        self.run(|client| asking(client, Instant::now())).await;
        let end = Instant::now() + self.period;
        self.report("refusals", name, &self.run(|client| asking(client, end)).await, end)
    }

    async fn run<F>(&self, client: impl Fn(usize) -> F) -> Vec<Span>
    where
        F: Future<Output = Vec<Span>> + Send + 'static,
    {
        let clients: JoinSet<_> = (0..self.clients).map(client).collect();
        timeout(self.period + OVERTIME, clients.join_all()).await.expect("the clients end").concat()
    }

    fn report(&self, what: &str, name: &str, spans: &[Span], end: Instant) -> Figures {
        let ended = spans.iter().filter(|(_, ended)| *ended <= end).count();
        let begun = spans.iter().filter(|(begun, _)| *begun <= end);
        let mut times: Vec<_> = begun.map(|(begun, ended)| *ended - *begun).collect();
        let p99 = percentile(&mut times, 0.99);
        let rate = ended as f64 / self.period.as_secs_f64();
        println!("{what:12}{name:26} {rate:8.1} a second, p99 {:7.1} ms", p99.as_secs_f64() * 1e3);
        Figures { rate, p99 }
    }

    /// Waits until no cordon, or taint for one, is left to burden the next run.
    async fn quiet(&self) {
        let nodes = Api::<Node>::all(self.cluster.client());
        let marked = async || {
            let specs =
                nodes.list(&Default::default()).await.unwrap().into_iter().flat_map(|n| n.spec);
            specs.filter(|spec| spec.unschedulable.is_some() || spec.taints.is_some()).count()
        };
        until("every node to be back in service", marked, |count| *count == 0).await;
    }
}
