//! Every RPC, command and page on a small cluster and on a large one, under a plan of 200 rules and
//! with 200 audit events for each node: a million at 5,000 nodes.
//!
//! `steps.txt` lists what is timed. Each figure is the median of three rounds. A command's time
//! includes its start-up, and its answer is what it prints. A change's time includes the pass that
//! takes it in.

#[path = "../../src/api/json/codec.rs"]
mod codec;
mod steps;

use std::time::Duration;

use clap::Subcommand;
use jiff::{SignedDuration, Timestamp};
use lockstep_sandbox::Postgres;
use sqlx::{Connection, Executor, PgConnection};

use crate::common;
use crate::harness::cluster::Cluster;
use crate::harness::fixtures::{AGENT, PLAN};
use crate::harness::service::Service;
use steps::Caller;

const ROUNDS: usize = 3;
const EVENTS_PER_NODE: usize = 200;
/// By how much a time has to outgrow its answer to be marked. Less than that is noise.
const MARGIN: f64 = 2.0;
/// The RPCs and commands that are not timed, and why.
const LEFT_OUT: [(&str, &str); 2] = [
    ("Recover", "it needs a database that has lost rows"),
    ("lockstep recover", "it needs a database that has lost rows"),
];

#[derive(Clone, Copy)]
struct Timing {
    time: Duration,
    bytes: usize,
}

/// The median of each timed step, on one cluster.
pub struct Timings {
    nodes: usize,
    steps: Vec<(&'static str, Timing)>,
}

/// Times every step. Each pod of the agent has to run its template, under a plan.
///
/// It leaves the plan of 200 rules in force, and the audit log full.
pub async fn measure(
    cluster: &Cluster,
    service: &Service,
    postgres: &Postgres,
    nodes: usize,
) -> Timings {
    check_coverage();
    let halfway = fill_audit_log(postgres, nodes * EVENTS_PER_NODE).await;
    let mut caller = Caller::new(cluster, service, halfway).await;
    let mut rounds: Vec<_> = steps::all().map(|step| (step, Vec::new())).collect();
    for _ in 0..ROUNDS {
        for (step, timings) in &mut rounds {
            timings.extend(caller.take(step).await);
        }
    }
    let median = |(step, mut timings): (_, Vec<Timing>)| {
        timings.sort_by_key(|timing| timing.time);
        Some((step, *timings.get(ROUNDS / 2)?))
    };
    Timings { nodes, steps: rounds.into_iter().filter_map(median).collect() }
}

/// The same, on a small cluster of its own.
pub async fn measure_small(count: usize) -> Timings {
    let (cluster, _kubelets) = common::agent_cluster(count).await;
    let (service, postgres) = common::serve(&cluster).await;
    service.cli(&format!("enroll {AGENT}")).await.ok();
    service.finished(PLAN).await;
    measure(&cluster, &service, &postgres, count).await
}

/// Prints both, and marks each step whose time grew more than its answer.
pub fn print(small: &Timings, large: &Timings) {
    let [few, many] = [small, large].map(|timings| format!("at {}", timings.nodes));
    println!("{:64}{:>22}{:>22}", "", "time in ms", "answer in bytes");
    println!("{:64}{few:>11}{many:>11}{few:>11}{many:>11}", "");
    for ((step, small), (_, large)) in small.steps.iter().zip(&large.steps) {
        let answer_growth = (large.bytes as f64 / small.bytes.max(1) as f64).max(1.0);
        let excess = large.time.div_duration_f64(small.time) / answer_growth;
        let mark = if excess > MARGIN { format!("  * {excess:.0}x") } else { String::new() };
        let [fast, slow] = [small, large].map(|timing| timing.time.as_secs_f64() * 1e3);
        println!("{step:64.63}{fast:11.1}{slow:11.1}{:11}{:11}{mark}", small.bytes, large.bytes);
    }
    println!("* Its time grew so much more than its answer.");
    for (name, reason) in LEFT_OUT {
        println!("{name} is left out: {reason}.");
    }
}

fn check_coverage() {
    let cli = lockstep::cli::Command::augment_subcommands(clap::Command::new("lockstep"));
    let commands = cli.get_subcommands().map(|command| format!("lockstep {}", command.get_name()));
    let methods = lockstep_proto::json::methods().map(|method| method.name().to_owned());
    for name in methods.chain(commands) {
        let is_timed = steps::all().any(|step| format!("{step} ").starts_with(&format!("{name} ")));
        let is_left_out = LEFT_OUT.iter().any(|(left_out, _)| *left_out == name);
        assert!(is_timed || is_left_out, "add {name} to steps.txt, or to LEFT_OUT with a reason");
    }
}

/// Adds `count` events, one a second up to now. Returns the time of the one in the middle.
async fn fill_audit_log(postgres: &Postgres, count: usize) -> Timestamp {
    let count = i64::try_from(count).unwrap();
    let fill = "
        INSERT INTO events (cluster, at, actor, action, subject, node, message)
        SELECT clusters.id, now() - ($1 - n) * interval '1 second',
               CASE WHEN n % ($1 / 100) = 0 THEN 'sre-1' ELSE 'lockstep' END,
               CASE WHEN n % ($1 / 100) = 0 THEN 'Rare' ELSE 'Common' END,
               'plan/agent', 'filler-' || n % ($1 / 200), 'filler'
        FROM clusters, generate_series(1, $1) AS n";
    let halfway = Timestamp::now() - SignedDuration::from_secs(count / 2);
    let mut database = PgConnection::connect(&postgres.url()).await.unwrap();
    sqlx::query(fill).bind(count).execute(&mut database).await.unwrap();
    // Or autovacuum and the checkpointer would do so while steps are timed.
    database.execute("VACUUM ANALYZE events").await.unwrap();
    database.execute("CHECKPOINT").await.unwrap();
    halfway
}
