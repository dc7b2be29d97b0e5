//! Lockstep on 5,000 nodes with ten managed DaemonSets, and on 500 for comparison.
//!
//! One plan has all ten, each with a rule for old kubelets and one for new. To save time the pods
//! are created by the benchmark, as the controller and the scheduler would leave them, while those
//! two are stopped. So the controller manager's memory is that of a fresh start, with only the
//! controllers that the sandbox runs. The pods have one container and little else. All of that
//! favours the baselines.

mod footprint;
mod latency;

use futures::{StreamExt, stream};
use kube::core::Request;
use lockstep_proto::v1::RolloutState;
use lockstep_sandbox::{Kubelets, Postgres};

use crate::common::{self, LARGE, NEVER, node_name};
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::*;
use crate::harness::service::Service;
use crate::report::{Report, Target};

const DAEMON_SETS: usize = 10;
const CREATORS: usize = 8;

struct Bench {
    service: Service,
    _postgres: Postgres,
    kubelets: Kubelets,
    cluster: Cluster,
    nodes: usize,
}

pub async fn run(report: &mut Report) {
    let (few, many) = report.size((500, 5000), (10, 20));
    let small = latency::measure(&Bench::start(few).await).await;
    let mut bench = Bench::start(many).await;
    footprint::memory(&bench, report).await;
    footprint::idle(&bench, report).await;
    footprint::start_up(&mut bench, report).await;
    footprint::relists(&mut bench, report).await;
    let large = latency::measure(&bench).await;

    let (sizes, twice) = (format!("{many} nodes against {few}"), Target::AtMost(2.0));
    for (when, small, large, target) in [
        ("settled", small.settled, large.settled, twice),
        ("every node waiting for a rollout", small.waiting, large.waiting, Target::None),
    ] {
        report.longer(&format!("A claim, {sizes}, {when}"), small.claim, large.claim, target);
        let per_node = large.pass.div_duration_f64(small.pass) * few as f64 / many as f64;
        let times = [small.pass, large.pass].map(crate::report::time);
        report.add(&format!("A pass, {sizes}, {when}"), times, (per_node, "x per node"), twice);
    }
}

fn set_name(number: usize) -> String {
    format!("default/agent-{number}")
}

impl Bench {
    async fn start(nodes: usize) -> Self {
        let cluster = Cluster::start(LARGE).await;
        let mut makers = Vec::new();
        for set in (0..DAEMON_SETS).map(set_name) {
            cluster.install(&daemon_set(&set, V1)).await;
            makers.push(common::daemon_pod(&cluster, &set).await);
        }
        cluster.plane().await.stop_controllers().await;
        let kubelets = Kubelets::start(cluster.client()).await.unwrap();
        kubelets.set_heartbeat_interval(NEVER);
        kubelets.add_all(common::mixed_nodes(nodes)).await.unwrap();
        let client = cluster.client();
        let create = async |(number, make): (usize, &dyn Fn(&str) -> serde_json::Value)| {
            let mut pod = make(&node_name(number));
            pod["spec"]["nodeName"] = node_name(number).into();
            let pods = Request::new("/api/v1/namespaces/default/pods");
            let request = pods.create(&Default::default(), pod.to_string().into()).unwrap();
            client.request_text(request).await.unwrap();
        };
        let pods = (0..nodes).flat_map(|number| makers.iter().map(move |make| (number, make as _)));
        stream::iter(pods).for_each_concurrent(CREATORS, create).await;
        cluster.plane().await.restart_controllers(&[LARGE; 2]).await.unwrap();
        for set in (0..DAEMON_SETS).map(set_name) {
            common::await_available(&cluster, &set, nodes).await;
        }

        let (service, _postgres) = common::serve(&cluster).await;
        let rules = split_rules(&image(V1)).join(", ");
        let member = |n| format!("  - {{namespace: default, name: agent-{n}, rules: [{rules}]}}\n");
        let members: String = (0..DAEMON_SETS).map(member).collect();
        service.apply(&format!("kind: Plan\nname: {PLAN}\ndaemonSets:\n{members}")).await;
        common::await_rest(&service, RolloutState::Finished).await;
        println!("{nodes} nodes have {} pods", nodes * DAEMON_SETS);
        Self { service, _postgres, kubelets, cluster, nodes }
    }
}
