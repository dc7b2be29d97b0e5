//! Seeing that the database is the cluster's own and lacks nothing, and waiting while it is not.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use lockstep_core::{
    Event, Reason,
    position::{Mismatch, Position},
};
use tokio::time::Instant;

use super::{
    Result, Setback, from_cluster,
    replica::{Clock, Replica},
};
use crate::{
    cluster::{self, Cluster, Registrar},
    site::Basis,
    store::{self, Dump},
};

const PAUSE: Duration = Duration::from_millis(500);
const NUDGE_PAUSE: Duration = Duration::from_secs(5);

/// What the cluster shows of earlier leaders.
pub(super) struct Footing {
    /// The highest epoch that has registered the webhooks.
    pub epoch: i64,
    /// How far its copy has come.
    pub copy: Option<Position>,
}

/// Why the replica stands by.
pub(super) struct Trouble {
    reason: Reason,
    nudged: Instant,
}

async fn survey(cluster: &Cluster) -> cluster::Result<(Option<Position>, Option<Registrar>)> {
    cluster.greet().await?;
    from_cluster(async { tokio::try_join!(cluster.furthest_position(), cluster.registrar()) }).await
}

impl Replica {
    /// Loads the cluster's rows, if they may be acted on.
    pub(super) async fn attach(&mut self) -> Result<Footing> {
        let (site, database) = (self.site.clone(), self.database.clone());
        let (cluster, store) = (&site.cluster, &site.store);
        // The cluster first: its copy is made from the database, so a sound one is then no older.
        let surveyed = self.meanwhile(survey(cluster)).await;
        if !self.is_migrated {
            self.meanwhile(database.migrate()).await?;
            self.is_migrated = true;
        }
        let attached = self.query(store.attach(cluster.uid(), &cluster.name)).await;
        if matches!(attached, Err(Setback::Database(store::Error::Detached))) {
            return Err(surveyed.err().map_or(store::Error::Detached.into(), Setback::from));
        }
        attached?;
        // An outage of the cluster may be long, and its rows are many.
        let surveyed = match surveyed {
            Err(error) if !self.is_outdated().await? => return Err(error.into()),
            other => other,
        };
        (self.due.reload, self.due.claims) = Default::default();
        let snapshot = self.query(store.dump()).await?.load()?;
        let position = snapshot.position;
        let known = site.read().position;
        match &surveyed {
            Ok((Some(copy), _)) => {
                position.covers(copy)?;
                // The copy trails, so a failover of Postgres can lose what only this replica saw.
                if position.covers(&known) == Err(Mismatch::Behind) {
                    _ = self.meanwhile(from_cluster(cluster.note_loss(known))).await;
                    return Err(Mismatch::Behind.into());
                }
            }
            Ok((None, Some(registrar))) if !position.continues(registrar.lineage) => {
                return Err(cluster::Error::Foreign.into());
            }
            Ok((None, _)) => {}
            Err(_) if site.read().basis < Basis::Unchecked => {}
            Err(_) => position.covers(&known)?,
        }
        self.clock = Clock::at(snapshot.now);
        if surveyed.is_ok() {
            site.mirror.write().mismatch = None;
        }
        self.adopt(snapshot, if surveyed.is_ok() { Basis::Believed } else { Basis::Unchecked });
        let (copy, registrar) = surveyed?;
        if self.trouble.take().is_some() {
            tracing::info!("the database and the cluster are in order again");
            site.status
                .send_modify(|status| Arc::make_mut(status).cluster = vec![Reason::NotSynced]);
        }
        Ok(Footing { epoch: registrar.map_or(0, |registrar| registrar.epoch), copy })
    }

    /// Says why nothing is decided, sees that pods are still admitted, and pauses.
    pub(super) async fn stand_by(&mut self, setback: Setback) {
        let (site, error) = (self.site.clone(), setback.to_string());
        let mismatch = if let Setback::Mismatch(cause) = setback { Some(cause) } else { None };
        if mismatch.is_some() {
            site.mirror.write().mismatch = mismatch;
        }
        let reason = match setback {
            Setback::Database(_) => {
                self.is_migrated = false;
                Reason::DatabaseUnavailable { error }
            }
            Setback::Cluster(_) => Reason::ClusterUnreachable { error },
            Setback::Mismatch(cause) => Reason::DatabaseMismatch { cause },
        };
        // What they wait for can't happen, and a commit that failed may have gone through.
        self.due = Default::default();
        let looked = match reason {
            Reason::ClusterUnreachable { .. } => Ok(()),
            _ => self.fall_back_on_copy(mismatch).await,
        };
        match looked {
            Ok(()) if site.read().basis == Basis::Unread => {
                site.mirror.write().basis = Basis::Baseless
            }
            Ok(()) => {}
            Err(error) => tracing::debug!(%error, "can't read the cluster's copy"),
        }
        self.apply([Event::Suspended]);

        let trouble = self.trouble.take();
        let kind = std::mem::discriminant::<Reason>;
        if trouble.as_ref().is_none_or(|known| kind(&known.reason) != kind(&reason)) {
            tracing::error!("{reason}");
        }
        site.status.send_modify(|status| Arc::make_mut(status).cluster = vec![reason.clone()]);
        let mut nudged = trouble.map_or_else(|| Instant::now() - NUDGE_PAUSE, |known| known.nudged);
        if nudged.elapsed() >= NUDGE_PAUSE && self.can_lead() {
            self.nudge().await;
            nudged = Instant::now();
        }
        self.trouble = Some(Trouble { reason, nudged });

        let until = Instant::now() + PAUSE;
        while Instant::now() < until {
            self.listen(until).await;
            self.due = Default::default();
        }
    }

    /// Takes the plans from the cluster's copy, if that has something that the state lacks.
    async fn fall_back_on_copy(&mut self, mismatch: Option<Mismatch>) -> Result<()> {
        let site = self.site.clone();
        let (known, is_doubted) = {
            let mirror = site.read();
            (mirror.position, mirror.basis != Basis::Believed)
        };
        let copy = self.meanwhile(from_cluster(site.cluster.copied_position())).await?;
        // Without a verdict on the database, a copy of another history may be the stale one.
        let is_news = |copy: Position| match known.covers(&copy) {
            Ok(()) => is_doubted,
            Err(Mismatch::Behind) => true,
            Err(Mismatch::Foreign) => {
                is_doubted || mismatch.is_some() || copy.continues(known.lineage)
            }
        };
        if copy.is_some_and(is_news)
            && let Some((position, json)) =
                self.meanwhile(from_cluster(site.cluster.read_copy())).await?
        {
            tracing::warn!("answering admissions from the cluster's copy of the plans");
            self.adopt(Dump { position, json }.load()?, Basis::Believed);
        }
        Ok(())
    }

    /// Wakes the controller where it owes pods. There may be no leader to do that, and Postgres
    /// itself may be waiting for one of those pods.
    async fn nudge(&mut self) {
        let site = self.site.clone();
        let owing: BTreeSet<_> = site.look(|state, _| {
            let daemons = state.nodes.values().flat_map(|node| state.all_daemons(node));
            daemons.filter(|daemon| daemon.is_missing()).map(|d| d.set.name.clone()).collect()
        });
        for set in owing {
            _ = self.meanwhile(from_cluster(site.cluster.nudge(&set))).await;
        }
    }
}
