//! What a leader and a follower have in common: keeping the state up with Kubernetes and Postgres.

use std::{pin::pin, sync::Arc, time::Duration};

use jiff::Timestamp;
use lockstep_core::{Event, names::ClaimId};
use tokio::{
    sync::{mpsc::UnboundedReceiver, oneshot},
    time::{Instant, sleep_until},
};

use super::{Result, attach::Trouble, from_database};
use crate::{
    site::{Basis, Changed, Message, Site},
    store::{self, Database, Glance, Signal, Snapshot},
};

/// The database's clock, which leases run on, between readings.
pub(super) struct Clock(Timestamp, Instant);

impl Clock {
    pub fn at(now: Timestamp) -> Self {
        Self(now, Instant::now())
    }

    pub fn now(&self) -> Timestamp {
        self.0 + self.1.elapsed()
    }

    pub fn instant(&self, time: Timestamp) -> Instant {
        self.1 + Duration::try_from(time.duration_since(self.0)).unwrap_or_default()
    }
}

/// Those who wait to be told that something is done.
pub(super) type Waiters = Vec<oneshot::Sender<()>>;

pub(super) fn answer(waiters: &mut Waiters) {
    waiters.drain(..).for_each(|waiter| _ = waiter.send(()));
}

/// What the messages so far ask for.
#[derive(Default)]
pub(super) struct Due {
    pub decision: bool,
    pub glance: bool,
    pub reload: bool,
    pub claims: Vec<ClaimId>,
    /// They wait for a status that covers their change.
    pub answers: Waiters,
    /// They wait only for what is stored to be read.
    pub readers: Waiters,
}

impl Due {
    /// Whether a caller or another replica is waiting.
    pub fn is_urgent(&self) -> bool {
        let waits = !self.answers.is_empty() || !self.readers.is_empty();
        self.glance || self.reload || !self.claims.is_empty() || waits
    }
}

pub(super) struct Replica {
    pub site: Arc<Site>,
    pub database: Database,
    pub clock: Clock,
    pub due: Due,
    pub trouble: Option<Trouble>,
    pub is_migrated: bool,
    inbox: UnboundedReceiver<Message>,
}

impl Replica {
    pub fn new(site: Arc<Site>, inbox: UnboundedReceiver<Message>, database: Database) -> Self {
        let (clock, due) = (Clock::at(Timestamp::now()), Due::default());
        Self { site, database, clock, due, trouble: None, is_migrated: false, inbox }
    }

    /// A replica that can't see the cluster, or serve its webhooks, leaves the lead to another.
    pub fn can_lead(&self) -> bool {
        self.site.read().state.is_synced() && self.site.endpoint.borrow().is_some()
    }

    /// Waits for messages and takes them in, or else returns at `until`.
    pub async fn listen(&mut self, until: Instant) {
        let mut messages = Vec::new();
        let timer = async {
            if until > Instant::now() {
                sleep_until(until).await
            }
        };
        tokio::select! {
            biased;
            _ = self.inbox.recv_many(&mut messages, usize::MAX) => self.take_in(messages),
            () = timer => {}
        }
    }

    /// Awaits `work`. The webhook answers from the state, which follows Kubernetes meanwhile.
    pub async fn meanwhile<T>(&mut self, work: impl Future<Output = T>) -> T {
        let mut work = pin!(work);
        loop {
            let mut messages = Vec::new();
            tokio::select! {
                outcome = &mut work => return outcome,
                _ = self.inbox.recv_many(&mut messages, usize::MAX) => self.take_in(messages),
            }
        }
    }

    pub async fn query<T>(&mut self, work: impl Future<Output = store::Result<T>>) -> Result<T> {
        Ok(self.meanwhile(from_database(work)).await?)
    }

    fn take_in(&mut self, messages: Vec<Message>) {
        let is_leading = self.site.lease.borrow().is_some();
        let mut events = Vec::new();
        for message in messages {
            match message {
                Message::Event(event) => events.push(*event),
                Message::Signal(signal) => {
                    self.due.glance |= is_leading == (signal == Signal::Asked)
                }
                Message::Read(reader) => self.due.readers.push(reader),
                Message::Refresh(changed, waiter) => {
                    match changed {
                        Changed::Nothing => {}
                        Changed::Claim(id) => self.due.claims.push(id),
                        Changed::Config => self.due.reload = true,
                    }
                    self.due.answers.push(waiter);
                }
            }
        }
        self.apply(events);
    }

    pub fn apply(&mut self, events: impl IntoIterator<Item = Event>) {
        self.change(events, None);
    }

    /// Takes in events together with the position that they bring the state to.
    pub fn change(
        &mut self,
        events: impl IntoIterator<Item = Event>,
        position: Option<lockstep_core::position::Position>,
    ) {
        let (mut mirror, now, mut changed) = (self.site.mirror.write(), self.clock.now(), false);
        mirror.position = position.unwrap_or(mirror.position);
        for event in events {
            changed |= mirror.state.apply(event, now);
        }
        drop(mirror);
        self.due.decision |= changed;
        // A leader's next pass does that.
        if changed && self.site.lease.borrow().is_none() {
            self.site.wake_waiters();
        }
    }

    pub fn adopt(&mut self, snapshot: Snapshot, basis: Basis) {
        self.change([Event::Loaded(Box::new(snapshot.stored))], Some(snapshot.position));
        if basis > self.site.read().basis {
            self.site.mirror.write().basis = basis;
            self.site.wake_waiters();
        }
    }

    /// Reads what is due, having glanced at the database first if that is due too.
    pub async fn read(&mut self) -> Result<Option<Glance>> {
        let site = self.site.clone();
        let (mut readers, mut glance) = (std::mem::take(&mut self.due.readers), None);
        if std::mem::take(&mut self.due.glance) || !readers.is_empty() {
            let seen = self.query(site.store.glance()).await?;
            self.notice(&seen);
            glance = Some(seen);
        }
        let claims = std::mem::take(&mut self.due.claims);
        if std::mem::take(&mut self.due.reload) {
            let known = site.read().position;
            let dump = self.query(site.store.dump_since(known)).await?;
            let snapshot = dump.load_since(&site.read().state.stored)?;
            // The database may have been swapped or restored behind a connection that stayed up.
            snapshot.position.covers(&known)?;
            self.clock = Clock::at(snapshot.now);
            self.adopt(snapshot, Basis::Believed);
        } else if !claims.is_empty() {
            let claims = self.query(site.store.claims(&claims)).await?;
            self.apply(claims.into_iter().map(|claim| Event::Claim(Box::new(claim))));
        }
        answer(&mut readers);
        Ok(glance)
    }

    /// Whether Postgres has anything that the state lacks.
    pub async fn is_outdated(&mut self) -> Result<bool> {
        let site = self.site.clone();
        let glance = self.query(site.store.glance()).await?;
        self.notice(&glance);
        Ok(self.due.reload || !self.due.claims.is_empty())
    }

    /// Notes what other replicas have changed.
    fn notice(&mut self, glance: &Glance) {
        let mirror = self.site.read();
        self.due.reload |= glance.position != mirror.position;
        let known = |id| mirror.state.stored.claims.get(id).map(|claim| claim.intent);
        let changed = glance.intents.iter().filter(|(id, intent)| known(*id) != Some(**intent));
        self.due.claims.extend(changed.map(|(id, _)| *id));
    }
}
