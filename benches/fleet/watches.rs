//! A rollout's time with 200 open watches, and with none.
//!
//! The watches are 40 each of the summary, all nodes, claims, rollouts and the audit log, each on a
//! connection of its own. They stand in for other machines, so they read every byte and decode only
//! the mark. They have their snapshots before the clock starts.
//!
//! Each rollout updates every node in place, which is the strategy that leaves the least CPU to spare.
//! Runs go without, with, with, without, and so on, so that a drift hits both sides alike.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use lockstep_proto::v1::WatchMark;
use tokio::task::JoinSet;
use tonic::{Streaming, transport::Channel};

use super::Bench;
use crate::report::{Report, Target};

const KINDS: [&str; 5] = ["Summary", "Nodes", "Claims", "Rollouts", "Events"];
const EACH: usize = 40;

/// A message of any watch, with its first field not yet decoded.
#[derive(prost::Message)]
struct News {
    #[prost(bytes = "vec", tag = "1")]
    first: Vec<u8>,
}

/// Opens a watch of everything of one kind, and reads its snapshot.
async fn open(url: String, token: String, kind: &str) -> Streaming<News> {
    let mut grpc = tonic::client::Grpc::new(Channel::from_shared(url).unwrap().connect_lazy());
    let mut request = tonic::Request::new(());
    request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
    let path = format!("/lockstep.v1.FleetService/Watch{kind}").parse().unwrap();
    grpc.ready().await.unwrap();
    let reply = grpc.server_streaming(request, path, tonic_prost::ProstCodec::default()).await;
    let mut watch: Streaming<News> = reply.unwrap().into_inner();
    loop {
        let first = watch.message().await.unwrap().expect("a snapshot").first;
        if kind == "Summary" || <WatchMark as prost::Message>::decode(&*first).unwrap().synced {
            return watch;
        }
    }
}

/// A rollout's time under the watches, and how many messages they got.
async fn watched(bench: &Bench, image: &str) -> (Duration, u64) {
    let (mut watchers, messages) = (JoinSet::new(), Arc::new(AtomicU64::new(0)));
    for kind in KINDS.repeat(EACH) {
        let (url, token) = (bench.service.url(), bench.service.token());
        let (mut watch, messages) = (open(url, token, kind).await, messages.clone());
        watchers.spawn(async move {
            while watch.message().await.unwrap().is_some() {
                messages.fetch_add(1, Relaxed);
            }
        });
    }
    let time = bench.roll_out(image).await;
    assert!(watchers.try_join_next().is_none(), "a watch ended before the rollout");
    watchers.shutdown().await;
    (time, messages.load(Relaxed))
}

pub async fn measure(bench: &Bench, report: &mut Report) {
    let pairs = report.size(4, 1);
    println!("A rollout to every node");
    let (mut with, mut without) = (Duration::ZERO, Duration::ZERO);
    for run in 0..pairs * 2 {
        let image = format!("agent:run-{run}");
        if matches!(run % 4, 1 | 2) {
            let (time, messages) = watched(bench, &image).await;
            let (seconds, watches) = (time.as_secs_f64(), KINDS.len() * EACH);
            println!("  {watches:3} watches {seconds:6.1} s  {messages} messages");
            with += time;
        } else {
            let time = bench.roll_out(&image).await;
            println!("   no watches {:6.1} s", time.as_secs_f64());
            without += time;
        }
    }
    let what = "A rollout under 200 watches, against none";
    report.longer(what, without / pairs, with / pairs, Target::AtMost(1.05));
}
