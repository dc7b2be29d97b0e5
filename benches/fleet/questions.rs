//! The summary and a page of nodes, from Lockstep and from `kubectl get pods`.
//!
//! kubectl gets every advantage. Of the ways to list the pods, the quickest counts. It is not asked
//! for the nodes, without which its answer lacks their states and kubelet versions. Its own start-up
//! is taken off its time. It can't page by node, so for a page it lists all pods and keeps the first.
//!
//! Lockstep's calls each open a connection. A node is changed before each, so that no summary comes
//! from the cache. Both sides' answers are checked against each other.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lockstep_proto::Client;
use lockstep_proto::v1::{GetSummaryRequest, ListNodesRequest};
use serde_json::json;
use uuid::Uuid;

use super::Bench;
use crate::common::{self, PATIENCE};
use crate::harness::cluster::object;
use crate::harness::process;
use crate::report::{Report, Target};

const ROUNDS: usize = 5;
const PAGE: usize = 50;

/// Each prints a pod's name, its node as the given field, and its revision's hash last.
const LISTINGS: [(&str, &str, usize); 2] = [
    ("the server's table", "-o wide -L controller-revision-hash", 6),
    (
        "custom columns",
        "-o custom-columns=P:.metadata.name,N:.spec.nodeName,R:.metadata.labels.controller-revision-hash",
        1,
    ),
];

/// The median time of `ask`, with that round's answer.
async fn median<T>(bench: &Bench, ask: impl AsyncFn() -> T) -> (Duration, T) {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let (node, mark) = ("node-00000", Uuid::new_v4().to_string());
        let patch = json!({"metadata": {"labels": {"round": mark}}});
        bench.cluster.patch(&object("v1", "Node", node, patch)).await;
        bench.service.sees(node, |node| node.labels.get("round") == Some(&mark)).await;
        // The summary is counted afresh only after the pass that follows the change.
        tokio::time::sleep(Duration::from_millis(500)).await;
        let start = Instant::now();
        let answer = ask().await;
        rounds.push((start.elapsed(), answer));
    }
    rounds.sort_by_key(|(time, _)| *time);
    rounds.swap_remove(ROUNDS / 2)
}

async fn kubectl(bench: &Bench, line: &str) -> String {
    process::run(common::kubectl(&bench.cluster, line).await, "", PATIENCE).await.ok()
}

fn connect(bench: &Bench) -> Client {
    Client::new(&bench.service.url(), &bench.service.token()).unwrap()
}

fn note(what: &str, time: Duration, note: &str) {
    println!("  {what:44} {:8.1} ms  {note}", time.as_secs_f64() * 1e3);
}

pub async fn measure(bench: &Bench, report: &mut Report) {
    let (start_up, _) = median(bench, async || kubectl(bench, "version --client").await).await;
    note("kubectl's start-up", start_up, "");
    let (mut best, mut pods) = (Duration::MAX, BTreeMap::new());
    for (name, format, node_field) in LISTINGS {
        let line = format!("get pods -l app=agent --no-headers --chunk-size=0 {format}");
        let (time, table) = median(bench, async || kubectl(bench, &line).await).await;
        note(&format!("kubectl get pods, as {name}"), time, "");
        best = best.min(time);
        pods.clear();
        for row in table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>()) {
            // The count of restarts may be followed by how long ago the last was.
            let node = row[node_field..].iter().find(|field| field.starts_with("node-")).unwrap();
            pods.insert(node.to_string(), (row[0].to_owned(), row[row.len() - 1].to_owned()));
        }
    }
    let net = best.saturating_sub(start_up);

    let ask = async || connect(bench).fleet().get_summary(GetSummaryRequest::default()).await;
    let (time, reply) = median(bench, ask).await;
    report.faster("The summary, against kubectl", net, time, Target::AtLeast(20.0));
    let revisions = &reply.unwrap().into_inner().summary.unwrap().daemon_sets[0].revisions;
    for count in revisions {
        let runs_it = pods.values().filter(|(_, hash)| count.revision.ends_with(hash));
        assert_eq!(runs_it.count(), count.nodes as usize, "{revisions:#?}");
    }
    assert_eq!(revisions.iter().map(|count| count.nodes as usize).sum::<usize>(), bench.nodes);

    let request = ListNodesRequest { page_size: PAGE as u32, ..Default::default() };
    let ask = async || connect(bench).fleet().list_nodes(request.clone()).await;
    let (time, reply) = median(bench, ask).await;
    report.faster("A page of nodes, against kubectl", net, time, Target::AtLeast(20.0));
    let nodes = reply.unwrap().into_inner().nodes;
    let ours = nodes.iter().map(|node| (&node.name, &node.daemons[0].pod));
    assert!(ours.eq(pods.iter().take(PAGE).map(|(node, (pod, _))| (node, pod))));

    let (time, _) = median(bench, async || bench.service.cli("status").await.ok()).await;
    report.faster("`lockstep status`, both with their start-up", best, time, Target::None);
}
