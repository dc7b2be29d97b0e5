//! The loop of one cluster. Every replica runs it: one leads, and the others follow.

mod attach;
mod checks;
mod copy;
mod executor;
mod follow;
mod lead;
mod perform;
mod replica;

use std::{sync::Arc, time::Duration};

use lockstep_core::position::Mismatch;
use replica::Replica;
use tokio::{sync::mpsc::UnboundedReceiver, time::timeout};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    cluster,
    site::{Message, Site},
    store::{self, Database},
};

/// A database or an API server that hangs must not hold the loop for long.
const TIMEOUT: Duration = Duration::from_secs(10);

/// Why a replica can't go on as it was.
#[derive(Debug, thiserror::Error)]
enum Setback {
    #[error(transparent)]
    Database(#[from] store::Error),
    #[error(transparent)]
    Cluster(#[from] cluster::Error),
    #[error("the database {0}")]
    Mismatch(#[from] Mismatch),
}

type Result<T> = std::result::Result<T, Setback>;

/// Takes part in reconciling a cluster, without end.
pub async fn run(site: Arc<Site>, inbox: UnboundedReceiver<Message>, database: Database) -> ! {
    let mut replica = Replica::new(site.clone(), inbox, database);
    // In a task of its own, so that a long pass does not make the API server drop the watches.
    let watches = async move { site.cluster.watch(|event| site.report(event)).await };
    let _watches = AbortOnDropHandle::new(tokio::spawn(watches));
    loop {
        match Box::pin(replica.take_part()).await {
            // Attaching again shows how things really stand.
            Ok(()) | Err(Setback::Mismatch(_) | Setback::Database(store::Error::Stale)) => {}
            Err(Setback::Database(store::Error::Deposed)) => tracing::warn!("no longer the leader"),
            Err(setback) => Box::pin(replica.stand_by(setback)).await,
        }
    }
}

impl Replica {
    /// Leads or follows, until that is no longer its part.
    async fn take_part(&mut self) -> Result<()> {
        let site = self.site.clone();
        let footing = match Box::pin(self.attach()).await {
            Ok(footing) => footing,
            Err(setback) => {
                Box::pin(self.stand_by(setback)).await;
                return Ok(());
            }
        };
        if self.can_lead()
            && let Some(epoch) = self.query(site.store.take_lead(footing.epoch)).await?
        {
            tracing::info!(epoch, "leading");
            let outcome = Box::pin(lead::Term::new(self, epoch, footing.copy).run()).await;
            site.lease.send_replace(None);
            return outcome;
        }
        self.follow().await
    }
}

/// Once the loop has stopped: brings the cluster's copy up to date, and lets another replica lead.
pub async fn retire(site: &Site) {
    if site.lease.send_replace(None).is_some() {
        _ = copy::write(site).await;
        _ = site.store.resign().await;
    }
}

async fn from_database<T>(work: impl Future<Output = store::Result<T>>) -> store::Result<T> {
    timeout(TIMEOUT, work).await.map_err(|_| store::Error::Timeout)?
}

async fn from_cluster<T>(work: impl Future<Output = cluster::Result<T>>) -> cluster::Result<T> {
    timeout(TIMEOUT, work).await.map_err(|_| cluster::Error::Unreachable("no answer".into()))?
}
