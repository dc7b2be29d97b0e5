//! An upgrade of every node and its three daemons, 5% at a time: by kubectl and then three native
//! rollouts, and by Lockstep with `Recreate` and with `InPlace`.
//!
//! The three run on one cluster, with the controllers' default rate limits, and each takes it one
//! minor version further. A node's own upgrade takes a second on every side. There are no workloads,
//! so kubectl never waits out its poll for an evicted pod. The clock stops when the benchmark's own
//! watch shows every node in service with all of its new daemons ready.
//!
//! - The baseline keeps 5% of the nodes in flight, with `kubectl drain` and `kubectl uncordon`. Its
//!   rollouts run at once, each at 5%, so that the controller is never idle between them.
//! - Lockstep has a plan with a rule for each kubelet version, and a budget of 5%. As many workers
//!   make the calls that `lockstep run --upgrade` makes. Its time includes installing the new
//!   templates and applying the node upgrade, but not applying the plan, which restarts nothing.
//!
//! The DaemonSet controller makes 20 requests a second. On 200 nodes, the baseline needs 20 waves
//! of a second, and then 600 deletions and 600 creations: at least 20 s + 60 s. With `Recreate` the
//! controller only creates, during the waves: at least 30 s. With `InPlace` it creates nothing: at
//! least 20 s. So the gain shrinks as a node's upgrade gets longer; the single disruption stays.

mod record;

use std::cell::Cell;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::{StreamExt, stream};
use lockstep_proto::v1::{ClaimNextRequest, ClaimState, RolloutState, WaitClaimRequest};
use lockstep_sandbox::{ControlPlaneOptions, Kubelets, NodeSpec};
use serde_json::json;
use tokio::time::{sleep, timeout};

use crate::common::{self, REFILL};
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::daemon_set;
use crate::harness::objects::Node;
use crate::harness::process;
use crate::harness::service::Service;
use crate::harness::wait::{DEADLINE, until};
use crate::report::{Report, Target};
use record::{Harm, Record};

const DAEMONS: [&str; 3] = ["network", "storage", "logs"];
const PLAN: &str = "daemons";
const PERCENT: usize = 5;
/// How long a node's own upgrade takes.
const WORK: Duration = Duration::from_secs(1);
/// Several times what the baseline needs.
const LIMIT_PER_NODE: Duration = Duration::from_secs(3);

/// A minor version of Kubernetes, and the release of each daemon that goes with it.
#[derive(Clone, Copy)]
struct Minor(u32);

impl Minor {
    fn kubelet(self) -> String {
        format!("v1.{}.0", self.0)
    }

    fn image(self, daemon: &str) -> String {
        format!("{daemon}:for-{}", self.kubelet())
    }
}

struct Bench {
    cluster: Cluster,
    kubelets: Kubelets,
    nodes: Vec<String>,
}

pub async fn run(report: &mut Report) {
    let count = report.size(200, 10);
    let cluster = Cluster::start(ControlPlaneOptions::default()).await;
    let kubelets = Kubelets::start(cluster.client()).await.unwrap();
    let nodes = (1..=count).map(|number| format!("node-{number:03}")).collect();
    let bench = Bench { cluster, kubelets, nodes };
    bench.set_up(Minor(31)).await;

    let (baseline, its_harm) = bench.time(Minor(32), bench.with_kubectl(Minor(32))).await;
    let (service, _postgres) = common::serve(&bench.cluster).await;
    service.apply(&format!("kind: Budget\nname: all\nmaxDisrupted: {PERCENT}%")).await;
    for (strategy, to) in [("Recreate", Minor(33)), ("InPlace", Minor(34))] {
        service.apply(&plan(strategy, to)).await;
        service.finished(PLAN).await;
        let (time, harm) = bench.time(to, bench.with_lockstep(&service, to)).await;
        let what = format!("Upgrade {count} nodes and {} daemons, {strategy}", DAEMONS.len());
        report.faster(&what, baseline, time, Target::AtLeast(2.0));
        for (what, [theirs, ours], most) in [
            ("nodes back with a mismatch", [its_harm.mismatched, harm.mismatched], 0),
            ("most disruptions of a node", [its_harm.most_disruptions, harm.most_disruptions], 1),
        ] {
            let (cells, target) =
                ([theirs, ours].map(|n| n.to_string()), Target::AtMost(most as f64));
            report.add(&format!("The same: {what}"), cells, (ours as f64, ""), target);
            assert_eq!(ours, most, "{what}, with {strategy}");
        }
    }
}

/// Keeps each daemon as it is below the version `to`, and has it follow its template from there on.
fn plan(strategy: &str, to: Minor) -> String {
    let rule = |name: &str, sign: &str, revision: String| {
        let selector = json!({"kubeletVersion": format!("{sign}1.{}", to.0)});
        json!({"name": name, "nodeSelector": selector, "revision": revision})
    };
    let sets = DAEMONS.map(|name| {
        let old = format!("image={}", Minor(to.0 - 1).image(name));
        let rules = [rule("old", "<", old), rule("new", ">=", "latest".into())];
        json!({"namespace": "default", "name": name, "strategy": strategy, "rules": rules})
    });
    json!({"kind": "Plan", "name": PLAN, "daemonSets": sets}).to_string()
}

impl Bench {
    fn in_flight(&self) -> usize {
        (self.nodes.len() * PERCENT).div_ceil(100)
    }

    async fn set_up(&self, minor: Minor) {
        self.install(minor).await;
        let adding = async {
            let spec = |name| NodeSpec::new(name).kubelet_version(minor.kubelet());
            self.kubelets.add_all(self.nodes.iter().map(spec)).await.unwrap();
        };
        self.time(minor, adding).await;
    }

    /// Times `work` on an idle controller, until all of the cluster is at `to`.
    async fn time(&self, to: Minor, work: impl Future<Output = ()>) -> (Duration, Harm) {
        let record = Record::start(self.cluster.client()).await;
        sleep(REFILL).await;
        let limit = DEADLINE + LIMIT_PER_NODE * u32::try_from(self.nodes.len()).unwrap();
        let start = Instant::now();
        let both = async { tokio::join!(work, record.until_all_at(to, self.nodes.len())) };
        let ((), (end, harm)) = timeout(limit, both).await.expect("the upgrade finishes");
        (end - start, harm)
    }

    async fn install(&self, minor: Minor) {
        for name in DAEMONS {
            let mut set = daemon_set(&format!("default/{name}"), &minor.image(name));
            let rolling = &mut set["spec"]["updateStrategy"]["rollingUpdate"];
            rolling["maxUnavailable"] = format!("{PERCENT}%").into();
            self.cluster.install(&set).await;
        }
    }

    /// What any tool does to a drained node.
    async fn upgrade(&self, node: &str, to: Minor) {
        sleep(WORK).await;
        self.kubelets.upgrade(node, &to.kubelet()).await.unwrap();
    }

    async fn with_kubectl(&self, to: Minor) {
        let step = async |node: &String| {
            self.kubectl(&format!("drain {node} --ignore-daemonsets")).await;
            self.upgrade(node, to).await;
            let is_back = |node: &Node| node.ready && node.kubelet == to.kubelet();
            until("the node to be back", async || self.cluster.node(node).await, is_back).await;
            self.kubectl(&format!("uncordon {node}")).await;
        };
        stream::iter(&self.nodes).for_each_concurrent(self.in_flight(), step).await;
        self.install(to).await;
    }

    async fn kubectl(&self, line: &str) {
        process::run(common::kubectl(&self.cluster, line).await, "", DEADLINE).await.ok();
    }

    async fn with_lockstep(&self, service: &Service, to: Minor) {
        self.install(to).await;
        service.finished(PLAN).await;
        let (name, target) = (format!("to-{}", to.0), json!({"kubeletVersion": to.kubelet()}));
        let upgrade = json!({"kind": "NodeUpgrade", "name": name, "target": target});
        service.apply(&upgrade.to_string()).await;

        let request = ClaimNextRequest { upgrade: name, ..Default::default() };
        let upgraded = Cell::new(0);
        let worker = async |_| loop {
            let next = service.client().claims().claim_next(request.clone()).await;
            let next = next.unwrap().into_inner();
            let Some(claim) = next.claim else {
                let rollout = next.rollout.unwrap();
                match rollout.state() {
                    RolloutState::Finished => return,
                    RolloutState::Progressing => continue,
                    _ => panic!("the upgrade has stopped: {rollout:#?}"),
                }
            };
            await_claim(service, &claim.id, ClaimState::Held).await;
            self.upgrade(&claim.node, to).await;
            service.release(&claim.id).await;
            await_claim(service, &claim.id, ClaimState::Done).await;
            upgraded.update(|count| count + 1);
        };
        join_all((0..self.in_flight()).map(worker)).await;
        assert_eq!(upgraded.get(), self.nodes.len(), "one claim for each node");
    }
}

async fn await_claim(service: &Service, id: &str, state: ClaimState) {
    let request = WaitClaimRequest { id: id.into(), state: state.into(), ..Default::default() };
    let reply = service.client().claims().wait_claim(request).await;
    let claim = reply.unwrap().into_inner().claim.unwrap();
    assert_eq!(claim.state(), state, "{claim:#?}");
}
