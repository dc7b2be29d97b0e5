//! Watches, and what else is worked out once for all who ask.

mod events;
mod feed;
mod stream;
mod table;
mod topics;

use std::{collections::HashMap, sync::Arc};

use feed::{Feed, after_passes};
use lockstep_core::status::Status;
use lockstep_proto::{EncodedChanges, v1};
use parking_lot::Mutex;
pub(super) use stream::Stream;
use table::{Cursor, Frame, Holdings};
use tokio::sync::watch;

use super::{Api, Result};
use crate::{
    convert::{parse, show},
    site::Site,
};

/// The watches of this process. None holds anything that another replica would need.
#[derive(Default)]
pub(super) struct Watches {
    limits: stream::Limits,
    clusters: Mutex<HashMap<String, Arc<Feeds>>>,
}

/// What the readers of one cluster share.
#[derive(Default)]
struct Feeds {
    last_summary: Arc<LastSummary>,
    summary: Feed<v1::Summary>,
    nodes: Feed<Frame<topics::Node>>,
    claims: Feed<Frame<v1::Claim>>,
    rollouts: Feed<Frame<v1::Rollout>>,
    events: Feed<events::Frame>,
}

/// A summary, with what tells whether the cluster has changed since.
#[derive(Default)]
struct LastSummary(Mutex<Option<(watch::Receiver<Arc<Status>>, v1::Summary)>>);

impl LastSummary {
    fn of(&self, site: &Site) -> v1::Summary {
        let mut last = self.0.lock();
        // Not by the status itself: a follower's nodes and pods change under the same one.
        last.take_if(|(news, _)| news.has_changed().unwrap_or(true));
        let (_, summary) = last.get_or_insert_with(|| {
            let news = site.status.subscribe();
            (news, site.look(|state, status| show::summary(&site.cluster.name, state, status)))
        });
        summary.clone()
    }
}

impl Api {
    fn feeds(&self, cluster: &str) -> Result<(Arc<Site>, Arc<Feeds>)> {
        Ok(self.feeds_of(self.site(cluster)?))
    }

    fn feeds_of(&self, site: &Arc<Site>) -> (Arc<Site>, Arc<Feeds>) {
        let mut clusters = self.watches.clusters.lock();
        (site.clone(), clusters.entry(site.cluster.name.clone()).or_default().clone())
    }

    /// The summary of a cluster, which is counted at most once a pass. A cluster that has never
    /// been read has one too, with nothing but the reason.
    pub(super) fn summary(&self, cluster: &str) -> Result<v1::Summary> {
        let (site, feeds) = self.feeds_of(self.any_site(cluster)?);
        Ok(feeds.last_summary.of(&site))
    }

    pub(super) fn follow_summary(&self, cluster: &str) -> Result<Stream<v1::WatchSummaryResponse>> {
        let (site, feeds) = self.feeds_of(self.any_site(cluster)?);
        let last = feeds.last_summary.clone();
        self.watches.limits.open(&self.stopping, |sink| {
            let mut frames = feeds
                .summary
                .subscribe(|outlet| after_passes(site, outlet, move |site, _| Some(last.of(site))));
            async move {
                loop {
                    let summary = Some(v1::Summary::clone(&*frames.next().await?));
                    sink.send(v1::WatchSummaryResponse { summary }).await?;
                }
            }
        })
    }

    pub(super) fn follow_nodes(
        &self,
        request: v1::WatchNodesRequest,
    ) -> Result<Stream<EncodedChanges>> {
        let v1::WatchNodesRequest { cluster, resume_token, filter, name } = request;
        let filter = parse::node_filter(filter)?;
        let ((site, feeds), own) = (self.feeds(&cluster)?, Feed::default());
        // One node is less work than its share of all.
        let feed = if name.is_empty() { &feeds.nodes } else { &own };
        let frame = move |site: &Site, last: Option<&_>| topics::nodes(site, &name, last);
        self.follow(site, feed, frame, &resume_token, move |node| node.passes(&filter))
    }

    pub(super) fn follow_claims(
        &self,
        request: v1::WatchClaimsRequest,
    ) -> Result<Stream<EncodedChanges>> {
        let v1::WatchClaimsRequest { cluster, resume_token, node, id } = request;
        let id = if id.is_empty() { id } else { super::claims::claim_id(&id)?.to_string() };
        let (site, feeds) = self.feeds(&cluster)?;
        self.follow(site, &feeds.claims, topics::claims, &resume_token, move |claim| {
            fits(&node, &claim.node) && fits(&id, &claim.id)
        })
    }

    pub(super) fn follow_rollouts(
        &self,
        request: v1::WatchRolloutsRequest,
    ) -> Result<Stream<EncodedChanges>> {
        let v1::WatchRolloutsRequest { cluster, resume_token, name } = request;
        let (site, feeds) = self.feeds(&cluster)?;
        self.follow(site, &feeds.rollouts, topics::rollouts, &resume_token, move |rollout| {
            fits(&name, &rollout.name)
        })
    }

    pub(super) fn follow_events(
        &self,
        request: v1::WatchEventsRequest,
    ) -> Result<Stream<EncodedChanges>> {
        let (site, feeds) = self.feeds(&request.cluster)?;
        let watcher = events::Watcher::new(site.clone(), request)?;
        self.watches.limits.open(&self.stopping, |sink| {
            watcher.run(feeds.events.subscribe(|outlet| events::produce(site, outlet)), sink)
        })
    }

    /// Watches a set of named things. `frame` makes what follows the last, if anything has changed.
    fn follow<T: Send + Sync + 'static>(
        &self,
        site: Arc<Site>,
        feed: &Feed<Frame<T>>,
        frame: impl Fn(&Site, Option<&Frame<T>>) -> Option<Frame<T>> + Clone + Send + 'static,
        resume_token: &str,
        passes: impl Fn(&T) -> bool + Send + 'static,
    ) -> Result<Stream<EncodedChanges>> {
        let had = Holdings::from_token(resume_token)?;
        self.watches.limits.open(&self.stopping, |sink| {
            let mut frames = feed.subscribe(|outlet| after_passes(site, outlet, frame));
            async move {
                let (mut cursor, snapshot) = Cursor::start(frames.first().await?, had, passes);
                for batch in snapshot {
                    sink.send(batch).await?;
                }
                loop {
                    for batch in cursor.advance(frames.next().await?) {
                        sink.send(batch).await?;
                    }
                }
            }
        })
    }
}

/// Whether a request's field, which may be empty, lets `found` pass.
fn fits(wanted: &str, found: &str) -> bool {
    wanted.is_empty() || wanted == found
}
