//! One managed cluster, as the API, the webhook and the reconciler share it.

use std::{sync::Arc, time::Duration};

use lockstep_core::{
    Event, State,
    names::ClaimId,
    position::{Mismatch, Position},
    status::Status,
};
use parking_lot::{RwLock, RwLockReadGuard};
use tokio::{
    sync::{mpsc, oneshot, watch},
    time::{Instant, timeout},
};

use crate::{
    cluster::{Cluster, Endpoint},
    store::{self, Signal, Store, Transaction},
};

/// How long a follower waits for the leader to take a change in. There may be none for a while.
const LEADER_PATIENCE: Duration = Duration::from_secs(8);
/// The same for a change to a claim, whose holder has a lease running.
const CLAIM_PATIENCE: Duration = Duration::from_secs(1);

/// What the stored part of the state rests on. It only moves down this list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// Nothing has been read yet.
    #[default]
    Unread,
    /// Of the database and the cluster, one is out of reach and the other knows nothing of this
    /// service.
    Baseless,
    /// A database that could not be compared with the cluster.
    Unchecked,
    /// The cluster's copy, or a database that was compared with it.
    Believed,
}

/// The reconciler's state, which only it changes.
#[derive(Debug, Default)]
pub struct Mirror {
    /// What is stored, and what has been seen.
    pub state: State,
    /// How far what is stored had come.
    pub position: Position,
    /// Where that came from.
    pub basis: Basis,
    /// Why the database must not be used, whatever the state came from.
    pub mismatch: Option<Mismatch>,
}

/// What has to be read from Postgres again.
#[derive(Clone, Copy, Debug)]
pub enum Changed {
    /// Nothing: the caller wants a pass over what has been reported so far.
    Nothing,
    /// One claim.
    Claim(ClaimId),
    /// Documents, or what people have said of a rollout.
    Config,
}

/// What wakes the reconciler.
#[derive(Debug)]
pub enum Message {
    /// Something happened in Kubernetes.
    Event(Box<Event>),
    /// Something changed in Postgres. The sender is answered when the status covers that.
    Refresh(Changed, oneshot::Sender<()>),
    /// Something may have changed there. The sender is answered when the state has it.
    Read(oneshot::Sender<()>),
    /// Another replica has something to say.
    Signal(Signal),
}

/// A cluster with its store and its state.
pub struct Site {
    /// Kubernetes.
    pub cluster: Cluster,
    /// Postgres.
    pub store: Store,
    /// The state. Never hold it across an `await`.
    pub mirror: RwLock<Mirror>,
    /// The outcome of the last pass.
    pub status: watch::Sender<Arc<Status>>,
    /// While this replica leads: until when no other takes over, unless this one loses Postgres.
    pub lease: watch::Sender<Option<Instant>>,
    /// Where the API server is to call the webhooks, once they can be served.
    pub endpoint: watch::Sender<Option<Endpoint>>,
    /// Held while a node is picked for an upgrade, so that two callers don't pick the same.
    pub picking: tokio::sync::Mutex<()>,
    /// Held while every DaemonSet's history is read, so that viewers can't flood the API server.
    pub discovering: tokio::sync::Mutex<()>,
    inbox: mpsc::UnboundedSender<Message>,
}

impl Site {
    /// A site with nothing read yet, and the inbox of its reconciler.
    pub fn new(cluster: Cluster, store: Store) -> (Arc<Self>, mpsc::UnboundedReceiver<Message>) {
        let (inbox, messages) = mpsc::unbounded_channel();
        let (mirror, status, lease, endpoint, picking, discovering) = Default::default();
        (
            Arc::new(Self {
                cluster,
                store,
                mirror,
                status,
                lease,
                endpoint,
                picking,
                discovering,
                inbox,
            }),
            messages,
        )
    }

    /// Whether this replica leads the cluster, as far as it can know.
    pub fn is_leader(&self) -> bool {
        self.lease.borrow().is_some_and(|until| Instant::now() < until)
    }

    /// Whether the webhooks can answer.
    pub fn is_ready(&self) -> bool {
        let is_served = self.endpoint.borrow().is_some();
        let mirror = self.read();
        is_served && mirror.basis == Basis::Believed && mirror.state.was_synced()
    }

    /// An error of the API server, fit for logs and viewers. It may quote a template, or a
    /// webhook's secret path.
    pub fn without_secret(&self, error: &str) -> String {
        let error = self.read().state.concealed(error);
        self.endpoint
            .borrow()
            .as_ref()
            .map(|to| error.replace(&to.authority.path, "…"))
            .unwrap_or(error)
    }

    /// Does `work` in each term in which this replica leads, and stops it when the term ends.
    pub async fn while_leading<F: Future<Output = ()>>(&self, work: impl Fn() -> F) -> ! {
        let mut lease = self.lease.subscribe();
        loop {
            _ = lease.wait_for(Option::is_some).await;
            let term = async {
                work().await;
                std::future::pending().await
            };
            tokio::select! { _ = lease.changed() => {}, () = term => {} }
        }
    }

    /// The state.
    pub fn read(&self) -> RwLockReadGuard<'_, Mirror> {
        self.mirror.read()
    }

    /// Looks at the state together with the last status.
    pub fn look<T>(&self, look: impl FnOnce(&State, &Status) -> T) -> T {
        let status = self.status.borrow().clone();
        look(&self.read().state, &status)
    }

    /// Waits until `holds` after a pass, and says whether that was in time.
    pub async fn until(&self, limit: Duration, holds: impl Fn() -> bool) -> bool {
        let mut passes = self.status.subscribe();
        timeout(limit, async { while !holds() && passes.changed().await.is_ok() {} }).await.is_ok()
    }

    /// The same for a test of the state and the status.
    pub async fn wait(&self, limit: Duration, test: impl Fn(&State, &Status) -> bool) -> bool {
        self.until(limit, || self.look(&test)).await
    }

    /// Has those who [wait](Self::wait) look again.
    pub fn wake_waiters(&self) {
        self.status.send_modify(|_| {});
    }

    /// Tells the reconciler what another replica has signalled.
    pub fn signal(&self, signal: Signal) {
        _ = self.inbox.send(Message::Signal(signal));
    }

    /// Brings the state up to what Postgres holds, whichever replica put it there.
    pub async fn catch_up(&self, limit: Duration) -> store::Result<()> {
        let (done, answer) = oneshot::channel();
        _ = self.inbox.send(Message::Read(done));
        timeout(limit, answer).await.ok().and_then(Result::ok).ok_or(store::Error::Timeout)
    }

    /// Tells the reconciler of an event.
    pub fn report(&self, event: Event) {
        // It has only stopped if the process is stopping.
        _ = self.inbox.send(Message::Event(Box::new(event)));
    }

    /// Has the reconciler read what `changed` and decide on it. It fails while Postgres does.
    pub async fn refresh(&self, changed: Changed) -> store::Result<()> {
        let (done, answer) = oneshot::channel();
        _ = self.inbox.send(Message::Refresh(changed, done));
        let patience = match changed {
            _ if self.lease.borrow().is_some() => Duration::MAX,
            Changed::Claim(_) => CLAIM_PATIENCE,
            _ => LEADER_PATIENCE,
        };
        timeout(patience, answer).await.unwrap_or(Ok(())).map_err(|_| store::Error::Timeout)
    }

    /// Commits, and returns when the reconciler has taken the change in.
    pub async fn commit(self: &Arc<Self>, tx: Transaction, changed: Changed) -> store::Result<()> {
        // In a task of its own: the reconciler must hear of it even if the caller has hung up, or
        // the commit's outcome is unknown.
        let site = self.clone();
        let task = tokio::spawn(async move {
            let committed = tx.commit().await;
            // The change is durable either way, and is read as soon as Postgres is back.
            _ = site.refresh(changed).await;
            committed
        });
        task.await.map_err(|_| store::Error::Timeout)?
    }
}
