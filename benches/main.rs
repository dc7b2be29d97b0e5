//! Every benchmark, beside its baseline on the same real control plane.
//!
//! `cargo bench -- [NAME...] [--quick]`. With no name, all run. `--quick` shrinks each to a few
//! nodes, to see that it works. Each module's header says exactly what it counts.

mod claims;
mod common;
mod fleet;
mod growth;
mod hand_over;
mod probe;
mod report;
mod rollout;
mod scale;
mod upgrade;
mod webhook;

#[path = "../tests/cluster/harness"]
#[allow(dead_code, reason = "the scenarios use the rest")]
mod harness {
    pub mod api;
    pub mod browser;
    pub mod chart;
    pub mod cluster;
    pub mod fixtures;
    pub mod objects;
    pub mod process;
    pub mod proxy;
    pub mod real_agent;
    pub mod receipts;
    pub mod service;
    pub mod wait;
}

use clap::{Parser, ValueEnum};
use report::Report;

// The simulated kubelets share the cores with what is measured.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

#[derive(Clone, Copy, ValueEnum)]
enum Benchmark {
    Rollout,
    LargeRollout,
    LiftedLimits,
    SlowPods,
    DeadNodes,
    Upgrade,
    Claims,
    Webhook,
    Scale,
    Fleet,
    Watches,
    HandOver,
}

#[derive(Parser)]
struct Arguments {
    names: Vec<Benchmark>,
    /// Use a few nodes, to see that it works
    #[arg(long)]
    quick: bool,
    /// Cargo gives this, except under `cargo test --all-targets`.
    #[arg(long, hide = true)]
    bench: bool,
}

#[tokio::main]
async fn main() {
    let Arguments { names, quick, bench } = Arguments::parse();
    if !bench {
        return;
    }
    let mut report = Report::new(quick);
    for benchmark in if names.is_empty() { Benchmark::value_variants() } else { &names } {
        println!("\n== {}", benchmark.to_possible_value().unwrap().get_name());
        let report = &mut report;
        match benchmark {
            Benchmark::Rollout => Box::pin(rollout::of_500(report)).await,
            Benchmark::LargeRollout => Box::pin(rollout::of_2000(report)).await,
            Benchmark::LiftedLimits => Box::pin(rollout::with_lifted_limits(report)).await,
            Benchmark::SlowPods => Box::pin(rollout::with_slow_pods(report)).await,
            Benchmark::DeadNodes => Box::pin(rollout::with_dead_nodes(report)).await,
            Benchmark::Upgrade => Box::pin(upgrade::run(report)).await,
            Benchmark::Claims => Box::pin(claims::run(report)).await,
            Benchmark::Webhook => Box::pin(webhook::run(report)).await,
            Benchmark::Scale => Box::pin(scale::run(report)).await,
            Benchmark::Fleet => Box::pin(fleet::run(report)).await,
            Benchmark::Watches => Box::pin(fleet::under_watches(report)).await,
            Benchmark::HandOver => Box::pin(hand_over::run(report)).await,
        }
    }
    println!("\n{report}");
}
