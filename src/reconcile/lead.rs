//! A leader's term: decide, commit, act, and tell the others.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lockstep_core::{
    Decision, Event, Reason, decide, position::Position, status::Bulletin, write::Write,
};
use tokio::time::Instant;

use super::{
    Result, Setback,
    copy::Copier,
    executor::Executor,
    from_database,
    replica::{Clock, Replica, Waiters, answer},
};
use crate::{
    cluster::Registrar,
    metrics::time_pass,
    store::{self, Store},
};

/// Each phase takes three rounds. A pass that needs more than this never would end, and must not
/// keep the webhook's state from following Kubernetes.
const MAX_ROUNDS: usize = 200;
/// A leader that can't see the cluster for this long makes way for a replica that may.
const LONGEST_BLINDNESS: Duration = Duration::from_secs(3);
/// After a pass, events gather for three times as long as it took, up to this. In a rollout each
/// pass and commit then serves many nodes, and the time goes to the API server instead.
const LONGEST_REST: Duration = Duration::from_millis(30);
const SHORTEST_POST_PAUSE: Duration = Duration::from_millis(25);

/// What the followers have asked for, and been told.
struct Audience {
    asked: Option<Timestamp>,
    /// The state has all that was committed before then.
    covers: Timestamp,
    told_until: Timestamp,
    told: Option<Bulletin>,
    has_news: bool,
    next_post: Instant,
}

impl Audience {
    fn is_there(&self) -> bool {
        self.asked.is_some_and(|asked| asked + Store::LEASE > self.covers)
    }

    fn is_owed(&self) -> bool {
        let is_unanswered = self.asked > Some(self.told_until) && self.covers > self.told_until;
        self.is_there() && (self.has_news || is_unanswered)
    }
}

pub(super) struct Term<'a> {
    replica: &'a mut Replica,
    epoch: i64,
    executor: Executor,
    copier: Copier,
    audience: Audience,
    /// They are answered when the present pass is over.
    waiters: Waiters,
    /// When the last decision asked to be woken.
    wake: Option<Instant>,
    /// When Postgres is next to hear from us, and to be looked at.
    heartbeat: Instant,
    last_sight: Instant,
}

impl<'a> Term<'a> {
    pub fn new(replica: &'a mut Replica, epoch: i64, copied: Option<Position>) -> Self {
        let (site, now) = (replica.site.clone(), Instant::now());
        // Good for nothing until the first commit.
        site.lease.send_replace(Some(now));
        replica.apply([Event::Elected]);
        replica.due.reload = true;
        let position = site.read().position;
        Self {
            executor: Executor::new(site.clone(), Registrar::new(position, epoch)),
            copier: Copier::start(site, copied),
            audience: Audience {
                asked: None,
                covers: Timestamp::MIN,
                told_until: Timestamp::MIN,
                told: None,
                has_news: true,
                next_post: now,
            },
            replica,
            epoch,
            waiters: Waiters::new(),
            wake: None,
            heartbeat: now,
            last_sight: now,
        }
    }

    /// Leads until it can't, or makes way.
    pub async fn run(mut self) -> Result<()> {
        let outcome = self.make_passes().await;
        self.replica.due.answers.append(&mut self.waiters);
        outcome
    }

    async fn make_passes(&mut self) -> Result<()> {
        loop {
            let started = Instant::now();
            match self.pass().await {
                Err(Setback::Database(store::Error::Stale)) => self.replica.due.reload = true,
                other => other?,
            }
            if self.replica.can_lead() {
                self.last_sight = Instant::now();
            } else if self.last_sight.elapsed() > LONGEST_BLINDNESS && self.audience.is_there() {
                tracing::warn!("giving up the lead, since this replica can't see the cluster");
                return Ok(from_database(self.replica.site.store.resign()).await?);
            }
            let post = self.audience.is_owed().then_some(self.audience.next_post);
            let until = [self.wake, post].into_iter().flatten().fold(self.heartbeat, Instant::min);
            let rested = Instant::now() + (started.elapsed() * 3).min(LONGEST_REST);
            let is_due = self.replica.due.decision || self.replica.due.is_urgent();
            self.replica.listen(if is_due { Instant::now() } else { until }).await;
            while !self.replica.due.is_urgent() && Instant::now() < rested {
                self.replica.listen(rested).await;
            }
        }
    }

    async fn pass(&mut self) -> Result<()> {
        self.waiters.append(&mut self.replica.due.answers);
        let is_beat = Instant::now() >= self.heartbeat;
        self.replica.due.glance |= is_beat;
        let glance = self.replica.read().await?;
        if is_beat {
            self.commit(Vec::new()).await?;
            self.heartbeat = Instant::now() + Store::HEARTBEAT;
        }
        self.replica.due.decision |= self.copier.has_news()?;
        if self.replica.due.decision || self.wake.is_some_and(|wake| wake <= Instant::now()) {
            let mut decision = self.settle().await?;
            self.replica.due.decision = false;
            self.executor.pursue(decision.actions);
            self.wake = decision.wake.map(|time| self.replica.clock.instant(time));
            if decision.status.is_stale() {
                decision.status.carry_over(&self.replica.site.status.borrow());
            }
            let copy_error = self.copier.error().map(|error| Reason::CopyFailing { error });
            decision.status.cluster.extend(copy_error);
            self.replica.site.status.send_replace(Arc::new(decision.status));
            self.copier.aim_at(self.replica.site.read().position);
            self.audience.has_news = true;
        }
        answer(&mut self.waiters);
        if let Some(glance) = glance {
            (self.audience.asked, self.audience.covers) = (glance.asked, glance.now);
            // A crash of Postgres has emptied the table.
            if glance.edition.is_none() {
                (self.audience.told, self.audience.has_news) = (None, true);
            }
        }
        if self.audience.is_owed() && Instant::now() >= self.audience.next_post {
            self.post().await?;
        }
        Ok(())
    }

    /// Decides and commits until there is nothing more to write. Only that last decision is acted
    /// on, so each action follows from what is committed.
    async fn settle(&mut self) -> Result<Decision> {
        for _ in 0..MAX_ROUNDS {
            let now = self.replica.clock.now();
            let decision = time_pass(|| decide(&self.replica.site.read().state, now));
            if decision.writes.is_empty() && decision.notes.is_empty() {
                return Ok(decision);
            }
            self.replica.apply(decision.notes);
            if !decision.writes.is_empty() {
                self.commit(decision.writes).await?;
            }
        }
        Err(store::Error::Unsettled.into())
    }

    async fn commit(&mut self, writes: Vec<Write>) -> Result<()> {
        let (site, sent) = (self.replica.site.clone(), Instant::now());
        let basis = site.read().position;
        let committed = from_database(site.store.commit(&writes, self.epoch, basis)).await?;
        site.lease.send_if_modified(|lease| lease.replace(sent + Store::LEASE).is_none());
        self.replica.clock = Clock::at(committed.now);
        self.replica.change(writes.into_iter().map(Event::Committed), Some(committed.position));
        Ok(())
    }

    async fn post(&mut self) -> Result<()> {
        let (site, audience, started) = (&self.replica.site, &mut self.audience, Instant::now());
        let status = site.status.borrow().clone();
        let bulletin = Bulletin { status, templates: site.read().state.templates.clone() };
        let changed = Some(&bulletin).filter(|bulletin| audience.told.as_ref() != Some(bulletin));
        from_database(site.store.post(self.epoch, audience.covers, changed)).await?;
        (audience.told, audience.told_until) = (Some(bulletin), audience.covers);
        audience.has_news = false;
        // So posting takes at most a fifth of the time.
        audience.next_post =
            Instant::now() + (started.elapsed() * 4).clamp(SHORTEST_POST_PAUSE, Store::HEARTBEAT);
        Ok(())
    }
}
