//! Waiting for a condition.

use std::fmt::Debug;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

/// Only a failing test waits this long, so it can allow for a very busy machine.
pub const DEADLINE: Duration = Duration::from_secs(60);
/// The pause between readings is a tenth of the time waited so far, within these bounds.
const POLL: [Duration; 2] = [Duration::from_millis(50), Duration::from_millis(250)];

/// Reads until `pick` finds something. At the deadline, fails with the last reading.
pub async fn pick<R: Debug, T>(
    what: &str,
    mut read: impl AsyncFnMut() -> R,
    pick: impl Fn(&R) -> Option<T>,
) -> T {
    let start = Instant::now();
    let deadline = start + DEADLINE;
    let mut last = None;
    while let Ok(reading) = timeout_at(deadline, read()).await {
        if let Some(found) = pick(&reading) {
            return found;
        }
        last = Some(reading);
        sleep((start.elapsed() / 10).clamp(POLL[0], POLL[1])).await;
        if Instant::now() > deadline {
            break;
        }
    }
    panic!("waited {DEADLINE:?} for {what}; the last reading was {last:#?}");
}

/// Reads until `holds`.
pub async fn until<R: Debug>(what: &str, read: impl AsyncFnMut() -> R, holds: impl Fn(&R) -> bool) {
    pick(what, read, |reading| holds(reading).then_some(())).await;
}
