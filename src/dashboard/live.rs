//! Server-sent events that tell a page when to fetch itself again. They carry no data.

use std::{future::ready, time::Duration};

use axum::response::{
    IntoResponse, Sse,
    sse::{Event, KeepAlive},
};
use futures::{StreamExt, stream};
use lockstep_proto::v1;

use super::visit::{Problem, Visit};

/// Shows that the connection is alive, and keeps the ages on a quiet page true.
const TICK: Duration = Duration::from_secs(10);

/// Follows the cluster that the query names, or else all.
pub(super) async fn changes(visit: Visit) -> Result<impl IntoResponse, Problem> {
    let wanted = visit.param("cluster");
    let mut watches = Vec::new();
    for cluster in visit.clusters.iter().filter(|it| wanted.is_empty() || it.name == wanted) {
        let request = v1::WatchSummaryRequest { cluster: cluster.name.clone() };
        let watch = visit.read(visit.session.fleet().watch_summary(request)).await?;
        watches.push(watch.map(|news| news.is_ok()).chain(stream::once(ready(false))));
    }
    // The end of any watch ends all, so that the page never takes a part for the whole.
    let events = stream::select_all(watches).take_while(|goes_on| ready(*goes_on));
    let events = events.map(|_| Ok::<_, !>(Event::default().data("changed")));
    let ticks = KeepAlive::new().interval(TICK).event(Event::default().data("tick"));
    // Without this header, nginx would hold the events back.
    Ok(([("x-accel-buffering", "no")], Sse::new(events).keep_alive(ticks)))
}
