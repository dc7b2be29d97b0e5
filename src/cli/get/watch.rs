//! `--watch`: things as they are, and then each again when it changes.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::ControlFlow::{Break, Continue},
    time::Duration,
};

use lockstep_proto::{Client, v1};
use serde_json::{Value, json};
use tonic::{Response, Streaming};

use super::{Format, Kind, LISTED_EVENTS, Query, described, fetch::claim};
use crate::cli::{
    Result, files,
    follow::{self, Step, follow},
    output::{self, Columns},
    session::Session,
    view::View,
};

/// No one watch covers several clusters, so their list is read again this often.
const CLUSTER_POLL: Duration = Duration::from_secs(2);
const CLAIM_POLL: Duration = Duration::from_secs(1);

impl Query {
    pub(super) async fn watch(&self, session: &Session) -> Result {
        match self.kind {
            Kind::Node => self.watch_nodes(session).await,
            Kind::Claim => self.watch_claims(session).await,
            // A watch of rollouts leaves out their diffs.
            Kind::Rollout if self.in_detail || self.name.is_some() => {
                self.reread(session, async || self.rollouts(session).await).await
            }
            Kind::Rollout => self.watch_rollouts(session).await,
            Kind::Event => self.watch_events(session).await,
            Kind::Cluster => self.watch_clusters(session).await,
            _ => self.reread(session, async || self.documents(session).await).await,
        }
    }

    async fn watch_nodes(&self, session: &Session) -> Result {
        if self.name.is_some() {
            // A name that is mistyped is better refused than awaited.
            self.nodes(session).await?;
        }
        let open = async |api: &Client, resume_token| {
            let (cluster, name) = (session.cluster(), self.name.clone().unwrap_or_default());
            let filter = Some(self.filters.for_nodes());
            api.fleet()
                .watch_nodes(v1::WatchNodesRequest { cluster, resume_token, filter, name })
                .await
        };
        self.follow_table(
            session,
            open,
            |news| news.mark.as_ref(),
            |news| (news.nodes, news.removed),
        )
        .await
    }

    async fn watch_claims(&self, session: &Session) -> Result {
        let mut printer = Printer::new(self, session);
        if self.name.is_some() || self.all {
            let present = self.claims(session).await?;
            if let Break(outcome) = printer.show_claims(present).await? {
                return outcome;
            }
        }
        let open = async |api: &Client, resume_token| {
            let (cluster, id) = (session.cluster(), self.name.clone().unwrap_or_default());
            let node = self.filters.node.clone().unwrap_or_default();
            api.fleet()
                .watch_claims(v1::WatchClaimsRequest { cluster, resume_token, node, id })
                .await
        };
        follow(
            session,
            open,
            |news| news.mark.as_ref(),
            async |mut news| {
                for id in printer.gone(news.mark, &news.claims, news.removed) {
                    // One that is newer than the snapshot may end before any message has it.
                    while self.name.is_some() {
                        let present = vec![claim(session, id.clone()).await?];
                        if let ended @ Break(_) = printer.show_claims(present).await? {
                            return Ok(ended);
                        }
                        tokio::time::sleep(CLAIM_POLL).await;
                    }
                    news.claims.push(claim(session, id).await?);
                }
                printer.show_claims(news.claims).await
            },
        )
        .await
    }

    async fn watch_rollouts(&self, session: &Session) -> Result {
        let open = async |api: &Client, resume_token| {
            let (cluster, name) = (session.cluster(), String::new());
            api.fleet()
                .watch_rollouts(v1::WatchRolloutsRequest { cluster, resume_token, name })
                .await
        };
        self.follow_table(
            session,
            open,
            |news| news.mark.as_ref(),
            |news| (news.rollouts, news.removed),
        )
        .await
    }

    async fn watch_events(&self, session: &Session) -> Result {
        let v1::ListEventsRequest { cluster, subject, node, actor, action, start_time, .. } =
            self.events_request(session);
        let start_time = start_time.or(self.all.then(Default::default));
        let tail = if start_time.is_some() { 0 } else { LISTED_EVENTS };
        let resume_token = String::new();
        let request = v1::WatchEventsRequest {
            cluster,
            resume_token,
            subject,
            node,
            actor,
            action,
            tail,
            start_time,
        };
        let open = async |api: &Client, resume_token| {
            api.fleet()
                .watch_events(v1::WatchEventsRequest { resume_token, ..request.clone() })
                .await
        };
        let mut printer = Printer::new(self, session);
        follow(
            session,
            open,
            |news| news.mark.as_ref(),
            async |news| {
                printer.shown.clear();
                printer.show(news.events, vec![]).await
            },
        )
        .await
    }

    async fn watch_clusters(&self, session: &Session) -> Result {
        let (mut printer, mut outage) = (Printer::new(self, session), output::Progress::default());
        let mut clusters = self.clusters(session).await?;
        loop {
            if let Break(outcome) = printer.show_all(clusters).await? {
                return outcome;
            }
            clusters = loop {
                tokio::time::sleep(CLUSTER_POLL).await;
                match self.clusters(session).await {
                    Ok(clusters) => break clusters,
                    Err(failure) if follow::is_final(&failure) => return Err(failure),
                    Err(failure) => outage.update(vec![failure.headline().into()]),
                }
            };
            outage.update(vec![]);
        }
    }

    /// Follows a watch whose messages each have some items, and the keys of those that are gone.
    async fn follow_table<M, T: View>(
        &self,
        session: &Session,
        open: impl AsyncFn(&Client, String) -> tonic::Result<Response<Streaming<M>>>,
        mark: fn(&M) -> Option<&v1::WatchMark>,
        changes: fn(M) -> (Vec<T>, Vec<String>),
    ) -> Result {
        let mut printer = Printer::new(self, session);
        follow(session, open, mark, async |news| {
            let (mark, (items, removed)) = (mark(&news).cloned(), changes(news));
            let gone = printer.gone(mark, &items, removed);
            printer.show(items, gone).await
        })
        .await
    }

    /// For what has no watch of its own: reads it again whenever something has changed.
    async fn reread<T: View>(
        &self,
        session: &Session,
        read: impl AsyncFn() -> Result<Vec<T>>,
    ) -> Result {
        let mut printer = Printer::new(self, session);
        follow::summaries(session, async |_| printer.show_all(read().await?).await).await
    }
}

/// Prints what is news, so that a reconnection repeats nothing.
struct Printer<'a, T> {
    query: &'a Query,
    session: &'a Session,
    /// By key, each with the row that it had.
    shown: BTreeMap<String, (T, Vec<String>)>,
    /// While a snapshot arrives: what was shown before it, and has not been in it so far.
    unconfirmed: BTreeSet<String>,
    columns: Columns,
}

impl<'a, T: View> Printer<'a, T> {
    fn new(query: &'a Query, session: &'a Session) -> Self {
        let (shown, unconfirmed, columns) = Default::default();
        Self { query, session, shown, unconfirmed, columns }
    }

    /// The keys of what is gone: those that a message names, and those that a snapshot lacked.
    fn gone(
        &mut self,
        mark: Option<v1::WatchMark>,
        items: &[T],
        named: Vec<String>,
    ) -> Vec<String> {
        let mark = mark.unwrap_or_default();
        if mark.reset {
            self.unconfirmed = self.shown.keys().cloned().collect();
        }
        items.iter().for_each(|item| _ = self.unconfirmed.remove(&item.key()));
        let lacked = mark.synced.then(|| std::mem::take(&mut self.unconfirmed));
        named.into_iter().chain(lacked.into_iter().flatten()).collect()
    }

    async fn show_all(&mut self, all: Vec<T>) -> Step {
        let whole = v1::WatchMark { reset: true, synced: true, ..Default::default() };
        let gone = self.gone(Some(whole), &all, vec![]);
        self.show(all, gone).await
    }

    async fn show(&mut self, items: Vec<T>, gone: Vec<String>) -> Step {
        let Query { output, in_detail, .. } = *self.query;
        let is_table = output == Format::Table && !in_detail;
        let is_news = |item: &T| match self.shown.get(&item.key()) {
            Some((known, row)) => known != item && !(is_table && *row == item.row()),
            None => true,
        };
        let items: Vec<_> = items.into_iter().filter(is_news).collect();
        let values = || -> Result<Vec<Value>> {
            let removals = gone.iter().map(|key| Ok(json!({"removed": key})));
            items.iter().map(View::to_json).chain(removals).collect()
        };
        let mut lines = Vec::new();
        match (output, items.first()) {
            (Format::Json, _) => lines.extend(values()?.iter().map(Value::to_string)),
            (Format::Yaml, _) => {
                for value in values()? {
                    lines.push("---".to_owned());
                    lines.extend(files::to_yaml(&[value])?.lines().map(str::to_owned));
                }
            }
            (Format::Table, Some(first)) if is_table => {
                lines = self.columns.lines(first.header(), items.iter().map(View::row));
            }
            (Format::Table, _) => {
                for item in &items {
                    lines.extend(described(self.session, item).await?);
                    lines.extend([String::new(), String::new()]);
                }
            }
        }
        let step = output::print_more(lines);
        for key in gone {
            if self.shown.remove(&key).is_some() && output == Format::Table {
                output::note(format!("{key} is gone, or no longer passes the filters"));
            }
        }
        for item in items {
            let row = item.row();
            self.shown.insert(item.key(), (item, row));
        }
        Ok(step)
    }
}

impl Printer<'_, v1::Claim> {
    /// A claim that has ended is shown once, and ends a watch of it alone.
    async fn show_claims(&mut self, claims: Vec<v1::Claim>) -> Step {
        let has_ended = |claim: &v1::Claim| claim.state() >= v1::ClaimState::Done;
        let is_over = self.query.name.is_some() && claims.iter().any(has_ended);
        let step = self.show(claims, vec![]).await?;
        self.shown.retain(|_, (claim, _)| !has_ended(claim));
        Ok(match step {
            Continue(()) if is_over => Break(Ok(())),
            step => step,
        })
    }
}
