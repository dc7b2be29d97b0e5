//! Prometheus metrics. No label names a node, a claim or a caller, or holds a stranger's words.

mod gauges;
mod timing;

use std::{fmt, sync::LazyLock, time::Instant};

pub use gauges::Gauges;
use prometheus_client::{
    encoding::text,
    metrics::{counter::Counter, family::Family, histogram::Histogram},
    registry::Registry,
};
pub use timing::{time_admissions, time_rpcs};

/// The media type of what [`render`] gives.
pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const BUCKETS: [f64; 13] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

type Labels<const N: usize> = [(&'static str, &'static str); N];
type Durations = Family<Labels<1>, Histogram, fn() -> Histogram>;

/// One kind of request: how long they took, and how they ended.
struct Requests {
    seconds: Durations,
    ended: Family<Labels<2>, Counter>,
}

/// What this process has counted since it started.
struct Counted {
    rpcs: Requests,
    admissions: Requests,
    notifications: Family<Labels<2>, Counter>,
    passes: Histogram,
}

static COUNTED: LazyLock<Counted> = LazyLock::new(|| {
    let requests = || Requests {
        seconds: Durations::new_with_constructor(|| Histogram::new(BUCKETS)),
        ended: Family::default(),
    };
    let (notifications, passes) = (Family::default(), Histogram::new(BUCKETS));
    Counted { rpcs: requests(), admissions: requests(), notifications, passes }
});

/// Makes a pass over a cluster's state, and notes how long that took.
pub fn time_pass<T>(pass: impl FnOnce() -> T) -> T {
    let (started, outcome) = (Instant::now(), pass());
    COUNTED.passes.observe(started.elapsed().as_secs_f64());
    outcome
}

/// Starts a destination's counters at zero. `increase()` misses the first value of a series.
pub fn expect_notifications(destination: &'static str) {
    for outcome in ["sent", "failed", "dropped"] {
        notifications(destination, outcome);
    }
}

/// Counts a try at sending a notification.
pub fn count_notification(destination: &'static str, outcome: &'static str) {
    notifications(destination, outcome).inc();
}

fn notifications(destination: &'static str, outcome: &'static str) -> Counter {
    COUNTED.notifications.get_or_create_owned(&[("destination", destination), ("outcome", outcome)])
}

/// The answer to a scrape.
pub fn render(gauges: Gauges) -> Result<String, fmt::Error> {
    let Counted { rpcs, admissions, notifications, passes } = &*COUNTED;
    let mut registry = Registry::with_prefix("lockstep");
    for (name, what, requests) in
        [("rpc", "gRPC calls", rpcs), ("admission", "Reviews", admissions)]
    {
        let (seconds, ended) = (requests.seconds.clone(), requests.ended.clone());
        registry.register(format!("{name}_duration_seconds"), format!("{what} by time"), seconds);
        registry.register(format!("{name}_requests"), format!("{what} by outcome"), ended);
    }
    registry.register("notifications", "Tries at sending, by outcome", notifications.clone());
    registry.register("pass_duration_seconds", "Passes over a cluster by time", passes.clone());
    gauges.register(&mut registry);
    let mut page = String::new();
    text::encode(&mut page, &registry)?;
    Ok(page)
}
