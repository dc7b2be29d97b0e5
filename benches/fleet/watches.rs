//! A rollout's time with 200 open watches, and with none.
//!
//! The watches are 40 each of the summary, all nodes, claims, rollouts and the audit log, each on a
//! connection of its own. They stand in for other machines, so they read every byte and decode only
//! the mark. They have their snapshots before the clock starts.
//!
//! Each rollout updates every node in place, which is the strategy that leaves the least CPU to spare.
//! A machine's speed can drift by more than the watches cost. So each rollout has five phases, each
//! timed from its approval to its end, and the phases go without, with, with, without, and so on.
//! Over four rollouts, each phase is on each side twice. The changes of the last seconds before the
//! watches close, about an eighth, are never sent to them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use lockstep_proto::v1::{ApproveRolloutRequest, RolloutState, WatchMark};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tonic::{Streaming, transport::Channel};

use super::Bench;
use crate::common::await_rest;
use crate::harness::fixtures::{PLAN, agent, plan, rest, with_field};
use crate::report::{Report, Target};

const KINDS: [&str; 5] = ["Summary", "Nodes", "Claims", "Rollouts", "Events"];
const EACH: usize = 40;
const PHASES: usize = 5;
/// Longer than it takes to open the watches, so that each side starts equally rested.
const CHANGEOVER: Duration = Duration::from_secs(3);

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

/// Opens all the watches. Each has a task that counts its `messages`.
async fn open_all(bench: &Bench, messages: &Arc<AtomicU64>) -> JoinSet<()> {
    let mut watchers = JoinSet::new();
    for kind in KINDS.repeat(EACH) {
        let (url, token) = (bench.service.url(), bench.service.token());
        let (mut watch, messages) = (open(url, token, kind).await, messages.clone());
        watchers.spawn(async move {
            while watch.message().await.unwrap().is_some() {
                messages.fetch_add(1, Relaxed);
            }
        });
    }
    watchers
}

/// A plan that gives every node the template, in equal phases that each wait for an approval.
fn phased_plan() -> String {
    let phase = |number| match number {
        PHASES => format!("{{name: p{number}, approvals: 1}}"),
        _ => format!("{{name: p{number}, approvals: 1, upTo: {}%}}, ", number * 100 / PHASES),
    };
    let phases: String = (1..=PHASES).map(phase).collect();
    let plan = with_field("strategy: InPlace", &plan(&[rest("latest")]));
    format!("{plan}rollout: {{maxUnavailable: 10%, phases: [{phases}]}}")
}

/// Approves a phase, and returns how long it then takes.
async fn run_phase(bench: &Bench, number: usize) -> Duration {
    let rollout = await_rest(&bench.service, RolloutState::NeedsApproval).await.version;
    let (name, phase) = (PLAN.into(), format!("p{number}"));
    let request = ApproveRolloutRequest { name, phase, rollout, ..Default::default() };
    let start = Instant::now();
    bench.service.client().rollouts().approve_rollout(request).await.unwrap();
    match number {
        PHASES => bench.await_rollout().await,
        _ => _ = await_rest(&bench.service, RolloutState::NeedsApproval).await,
    }
    start.elapsed()
}

/// That of the ratio of the sums, from the differences between neighbours.
fn standard_error(with: &[Duration], without: &[Duration]) -> f64 {
    let (count, whole) = (with.len() as f64, without.iter().sum::<Duration>().as_secs_f64());
    let gaps = || with.iter().zip(without).map(|(a, b)| a.as_secs_f64() - b.as_secs_f64());
    let mean = gaps().sum::<f64>() / count;
    (gaps().map(|gap| (gap - mean).powi(2)).sum::<f64>() * count / (count - 1.0)).sqrt() / whole
}

pub async fn measure(bench: &Bench, report: &mut Report) {
    bench.service.apply(&phased_plan()).await;
    for number in 1..=PHASES {
        run_phase(bench, number).await;
    }
    let rollouts = report.size(8, 2);
    let (mut with, mut without, mut watchers, messages) = (vec![], vec![], None, Arc::default());
    for turn in 0..rollouts * PHASES {
        let number = turn % PHASES + 1;
        if number == 1 {
            bench.cluster.install(&agent(&format!("agent:run-{turn}"))).await;
        }
        if turn % 2 == 1 {
            let rested = sleep(report.size(CHANGEOVER, Duration::ZERO));
            match watchers.take() {
                None => watchers = Some(open_all(bench, &messages).await),
                Some(open) => drop(open),
            }
            rested.await;
        }
        let time = run_phase(bench, number).await;
        let ended = watchers.as_mut().and_then(JoinSet::try_join_next);
        assert!(ended.is_none(), "a watch ended before the phase");
        if watchers.is_some() { &mut with } else { &mut without }.push(time);
    }
    println!("Phases with no watch: {without:.1?}");
    println!("With them, and {} messages: {with:.1?}", messages.load(Relaxed));
    println!("The standard error of their ratio is {:.3}", standard_error(&with, &without));
    let [without, with] = [without, with]
        .map(|times| times.iter().sum::<Duration>().mul_f64(PHASES as f64 / times.len() as f64));
    report.longer("A rollout under 200 watches, against none", without, with, Target::AtMost(1.05));
}
