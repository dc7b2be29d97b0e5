//! A replica that does not lead: it reads what the leader decided, and is ready to take over.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use lockstep_core::{Reason, status::Status};
use tokio::time::Instant;
use uuid::Uuid;

use super::{
    Result,
    replica::{Replica, Waiters, answer},
};
use crate::store::Store;

/// How often a replica that waits to be able to lead looks whether it is.
const SOON: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Following {
    /// The leader's last status, and the edition of the bulletin that it came in.
    status: Option<Arc<Status>>,
    edition: Option<Uuid>,
    /// Who waits for a bulletin that covers which time.
    waiting: Vec<(Timestamp, Waiters)>,
}

impl Replica {
    /// Follows, until the lead is there to be taken.
    pub(super) async fn follow(&mut self) -> Result<()> {
        let mut following = Following::default();
        let outcome = self.keep_up(&mut following).await;
        self.due.answers.extend(following.waiting.into_iter().flat_map(|(_, waiters)| waiters));
        outcome
    }

    async fn keep_up(&mut self, following: &mut Following) -> Result<()> {
        let (site, mut ask_at) = (self.site.clone(), Instant::now());
        loop {
            let started = Instant::now();
            // Asking is also how the leader knows that it has an audience.
            if !self.due.answers.is_empty() || started >= ask_at {
                let waiters = std::mem::take(&mut self.due.answers);
                following.waiting.push((self.query(site.store.ask()).await?, waiters));
                ask_at = started + Store::HEARTBEAT;
            }
            let is_vacant = self.read_bulletin(following).await?;

            // Reading is bounded to a fifth of the time, however much the leader has to tell.
            let rested = Instant::now() + (started.elapsed() * 4).min(Store::HEARTBEAT);
            loop {
                if is_vacant && self.can_lead() {
                    return Ok(());
                }
                let until = if self.due.glance { rested.min(ask_at) } else { ask_at };
                let is_wanted = !self.due.answers.is_empty() || !self.due.readers.is_empty();
                if is_wanted || Instant::now() >= until {
                    break;
                }
                self.listen(if is_vacant { until.min(Instant::now() + SOON) } else { until }).await;
            }
        }
    }

    /// Catches up with the leader, and says whether there is none.
    async fn read_bulletin(&mut self, following: &mut Following) -> Result<bool> {
        let site = self.site.clone();
        self.due.glance = true;
        let Some(glance) = self.read().await? else { return Ok(false) };
        if !glance.is_vacant && glance.edition != following.edition {
            let bulletin = self.query(site.store.bulletin()).await?;
            // As on the leader, the state is never older than the status.
            self.due.glance = true;
            self.read().await?;
            if let Some(bulletin) = bulletin {
                site.mirror.write().state.templates = bulletin.templates;
                following.status = Some(bulletin.status);
            }
            following.edition = glance.edition;
        }

        let mut status = following.status.clone().unwrap_or_else(|| site.status.borrow().clone());
        let untold = following.status.is_none().then_some(Reason::NotSynced);
        let lack = site.read().state.lack_of_sync().or(untold);
        if let Some(lack) = lack.filter(|lack| !status.cluster.contains(lack)) {
            let reasons = &mut Arc::make_mut(&mut status).cluster;
            reasons.retain(|reason| !reason.is_lack_of_sync());
            reasons.push(lack);
        }
        site.status.send_if_modified(|shown| {
            let before = std::mem::replace(shown, status);
            !Arc::ptr_eq(&before, shown)
        });
        following.waiting.retain_mut(|(asked, waiters)| {
            if !glance.is_vacant && glance.covers >= Some(*asked) {
                answer(waiters);
            }
            waiters.iter().any(|waiter| !waiter.is_closed())
        });
        Ok(glance.is_vacant)
    }
}
