//! Watching the audit log. A resume token is the ID of an event up to which all have been sent.

use std::{sync::Arc, time::Duration};

use lockstep_proto::{EncodedChanges, v1};
use prost::{Message, bytes::Bytes};
use tonic::Status;

use super::{
    feed::{Outlet, Subscription, pause},
    stream::Sink,
    table::foreign_token,
};
use crate::{
    api::{Error, Result},
    convert::{At, parse},
    site::Site,
    store::{self, EventFilter, EventSpan},
};

/// So many events go in one message.
const BATCH: usize = 1000;
const LONGEST_TAIL: u32 = 5000;
/// A connection that hangs must not silence every watch for good.
const LONGEST_READ: Duration = Duration::from_secs(10);

/// The newest stretch of the log in which no more events can appear.
pub(super) struct Frame {
    after: i64,
    through: i64,
    events: Vec<(v1::Event, Bytes)>,
}

fn encoded(events: Vec<v1::Event>) -> Vec<(v1::Event, Bytes)> {
    let encodings: Vec<_> = events.iter().map(|event| event.encode_to_vec().into()).collect();
    events.into_iter().zip(encodings).collect()
}

/// Reads the log for all watchers. It polls, since any replica may write to it.
pub(super) async fn produce(site: Arc<Site>, outlet: Outlet<Frame>) {
    loop {
        let known = outlet.borrow().as_ref().map(|frame| frame.through);
        let read = tokio::time::timeout(LONGEST_READ, read(&site, known)).await;
        match read.unwrap_or(Err(store::Error::Timeout)) {
            // Retention can empty the log, but only an older database can shorten it. Its watchers
            // have to resume, and so learn that their place is gone.
            Ok(frame) if frame.through > 0 && known > Some(frame.through) => return,
            Ok(frame) if known >= Some(frame.through) => {}
            Ok(frame) => _ = outlet.send_replace(Some(Arc::new(frame))),
            Err(error) => tracing::debug!(%error, "can't read the audit log for its watchers"),
        }
        let is_behind = outlet
            .borrow()
            .as_ref()
            .is_some_and(|frame| known < Some(frame.through) && frame.events.len() == BATCH);
        if !is_behind {
            tokio::time::sleep(pause(&outlet, Duration::ZERO)).await;
        }
    }
}

async fn read(site: &Site, known: Option<i64>) -> store::Result<Frame> {
    let through = site.store.settled_event_id(known.unwrap_or_default()).await?;
    let after = known.unwrap_or(through);
    if after >= through {
        return Ok(Frame { after, through, events: vec![] });
    }
    let span = between(after, through, BATCH);
    let events = site.store.events(&EventFilter::default(), span).await?;
    let through = events.get(BATCH - 1).map_or(through, |last| last.id.cast_signed());
    Ok(Frame { after, through, events: encoded(events) })
}

fn between(after: i64, through: i64, limit: usize) -> EventSpan {
    EventSpan { after: Some(after), before: through.checked_add(1), newest_first: false, limit }
}

/// One watcher.
pub(super) struct Watcher {
    site: Arc<Site>,
    filter: EventFilter,
    tail: usize,
    resume: Option<i64>,
}

impl Watcher {
    pub fn new(site: Arc<Site>, request: v1::WatchEventsRequest) -> Result<Self> {
        let v1::WatchEventsRequest { subject, node, actor, action, resume_token, .. } = request;
        if request.tail > LONGEST_TAIL {
            let cause = format!("it is at most {LONGEST_TAIL}; give a start time for more");
            return Err(At::root("tail").error(cause).into());
        }
        let start = parse::time_bound("startTime", request.start_time)?;
        let id = || resume_token.parse().ok().filter(|id| *id >= 0).ok_or_else(foreign_token);
        Ok(Self {
            site,
            filter: EventFilter { subject, node, actor, action, start, end: None },
            tail: request.tail as usize,
            resume: (!resume_token.is_empty()).then(id).transpose()?,
        })
    }

    pub async fn run(
        self,
        mut frames: Subscription<Frame>,
        sink: Sink<EncodedChanges>,
    ) -> std::result::Result<(), Status> {
        let mut frame = frames.first().await?;
        let (mut sent, mut reset) = self.starting_point(frame.through).await?;
        let mut synced = false;
        loop {
            // Only a watcher that is new, or has missed a frame, reads for itself.
            let own;
            let all = if sent < frame.after {
                own = encoded(self.read(&self.filter, between(sent, frame.through, BATCH)).await?);
                &own
            } else {
                &frame.events
            };
            let is_due =
                |event: &v1::Event| event.id.cast_signed() > sent && self.filter.passes(event);
            let events: Vec<_> = all.iter().filter(|(event, _)| is_due(event)).collect();
            // The token may be from a replica that has read further.
            sent =
                events.get(BATCH - 1).map_or(frame.through, |(e, _)| e.id.cast_signed()).max(sent);
            let has_caught_up = sent >= frame.through;
            if !events.is_empty() || !synced {
                synced |= has_caught_up;
                let (reset, resume_token) = (std::mem::take(&mut reset), sent.to_string());
                let mark = Some(v1::WatchMark { reset, synced, resume_token });
                let items = events.into_iter().map(|(_, encoded)| encoded.clone()).collect();
                sink.send(EncodedChanges { mark, items, removed: vec![] }).await?;
            }
            if has_caught_up {
                frame = frames.next().await?;
            }
        }
    }

    /// The ID after which to start, and whether that is afresh.
    async fn starting_point(&self, newest: i64) -> Result<(i64, bool)> {
        if let Some(id) = self.resume {
            // If that event has been pruned, so may later ones have been.
            let span = between(id - 1, id, 1);
            if id == 0 || !self.read(&EventFilter::default(), span).await?.is_empty() {
                return Ok((id, false));
            }
        }
        if self.tail == 0 {
            return Ok((if self.filter.start.is_some() { 0 } else { newest }, true));
        }
        let span = EventSpan { newest_first: true, ..between(0, newest, self.tail) };
        let tail = self.read(&self.filter, span).await?;
        Ok((tail.last().map_or(newest, |oldest| oldest.id.cast_signed() - 1), true))
    }

    async fn read(&self, filter: &EventFilter, span: EventSpan) -> Result<Vec<v1::Event>> {
        self.site.store.events(filter, span).await.map_err(Error::from)
    }
}
