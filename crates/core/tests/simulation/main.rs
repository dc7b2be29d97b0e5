//! Lockstep's decisions against a model of a cluster, with a fake clock and late news.
//!
//! `LOCKSTEP_HISTORIES=100000` runs more histories, and `LOCKSTEP_SEED=17` tells the story of one.

/// Adds a line to the story of a history, if that is being told.
macro_rules! tell {
    ($sim:expr, $($line:tt)*) => {
        if $sim.telling {
            println!("{:>10.3} {}", $sim.now.duration_since($crate::START).as_secs_f64(), format!($($line)*));
        }
    };
}

mod chaos;
mod cluster;
mod converge;
mod daemons;
mod directed;
mod executor;
mod hand_overs;
mod histories;
mod oracle;
mod people;
mod reports;
mod sabotage;
mod service;
mod specs;
mod upgrades;
mod upstream;

use std::collections::BTreeSet;

use jiff::{SignedDuration, Timestamp};
use lockstep_core::{stored::Stored, upstream::Upstream};

/// A Monday, at midnight UTC.
const START: Timestamp = Timestamp::constant(1_799_020_800, 0);

/// A cluster, Postgres, the service, and a witness of all that they do.
struct Sim {
    now: Timestamp,
    rng: fastrand::Rng,
    cluster: cluster::Cluster,
    /// What Postgres holds.
    db: Stored,
    /// What it holds of the cluster that a rollout may come after.
    upstream: Option<Upstream>,
    /// The process, unless it is down.
    service: Option<service::Service>,
    /// When it last ran.
    alive_at: Timestamp,
    /// Requests that were on their way when they were withdrawn, or their process died.
    strays: Vec<executor::Request>,
    oracle: oracle::Oracle,
    /// The interesting states that have been reached.
    reached: BTreeSet<&'static str>,
    telling: bool,
}

impl Sim {
    /// Healthy nodes that run the first revision of each DaemonSet, with no plan yet.
    fn new(seed: u64, nodes: u32, min_ready: SignedDuration, telling: bool) -> Self {
        let mut sim = Self {
            now: START,
            rng: fastrand::Rng::with_seed(seed),
            cluster: cluster::Cluster::new(min_ready),
            db: Stored::default(),
            upstream: None,
            service: None,
            alive_at: START,
            strays: vec![],
            oracle: oracle::Oracle::default(),
            reached: BTreeSet::new(),
            telling: false,
        };
        (0..nodes).for_each(|_| _ = sim.cluster.join(START));
        (0..3).for_each(|_| sim.run_cluster(100));
        sim.start();
        sim.step(SignedDuration::ZERO);
        sim.telling = telling;
        sim
    }

    fn chance(&mut self, percent: u32) -> bool {
        self.rng.u32(..100) < percent
    }

    fn pick<T>(&mut self, items: impl IntoIterator<Item = T>) -> Option<T> {
        self.rng.choice(items.into_iter().collect::<Vec<_>>())
    }
}

fn seconds(count: i64) -> SignedDuration {
    SignedDuration::from_secs(count)
}
