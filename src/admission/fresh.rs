//! Seeing that an answer is not given from a state that is known to be out of date.

use std::time::Duration;

use lockstep_core::names::DaemonSetRef;
use tokio::time::timeout;

use super::Verdict;
use crate::site::Site;

/// How long to wait for a fresh answer before giving one from memory.
pub(super) const PATIENCE: Duration = Duration::from_millis(500);
/// How long reading may take once Postgres has answered that there is something to read.
const CATCH_UP: Duration = Duration::from_secs(3);

/// Brings the state up to date for `set`, and returns the version that Postgres has for `node`.
///
/// A refusal here is the same for every node, passes in moments, and is retried by the controller.
pub(super) async fn read(
    site: &Site,
    set: &DaemonSetRef,
    node: &str,
) -> Result<Option<u32>, Verdict> {
    let behind = || Verdict::refuse(format!("this Lockstep replica is reading the plan of {set}"));
    let answer = timeout(PATIENCE, site.store.followed(set, node)).await.ok().and_then(Result::ok);
    let (known, mismatch) = {
        let mirror = site.read();
        (mirror.position, mirror.mismatch)
    };
    match answer.filter(|(found, _)| mismatch.is_none() && found.continues(known.lineage)) {
        Some((found, version)) => {
            // A leader has made the decisions itself.
            let lacks_plans = found.serial > known.serial;
            if lacks_plans || !site.is_leader() && found.decisions > known.decisions {
                let patience = if lacks_plans { CATCH_UP } else { PATIENCE };
                _ = site.catch_up(patience).await;
            }
            if site.read().position.serial < found.serial { Err(behind()) } else { Ok(version) }
        }
        // Postgres may be out of this replica's reach only, while a leader goes on.
        None => {
            let copy = timeout(PATIENCE, site.cluster.urgently().copied_position())
                .await
                .ok()
                .and_then(Result::ok);
            let mirror = site.read();
            let is_ahead = |copy: lockstep_core::position::Position| {
                copy.continues(mirror.position.lineage) && mirror.position.covers(&copy).is_err()
            };
            // The webhooks are asked only about what is in a plan, or was a moment ago.
            let is_unknown = mirror.state.plan_of(set).is_none();
            if is_unknown || copy.flatten().is_some_and(is_ahead) {
                Err(behind())
            } else {
                Ok(None)
            }
        }
    }
}
