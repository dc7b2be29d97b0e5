//! What every mutation shares: it happens once, in bounded time, on a state that is up to date.

use std::{sync::Arc, time::Duration};

use lockstep_core::Reason;
use prost::{Message, Name};
use tonic::{Code, Status};

use super::{
    Error, Result,
    auth::{Caller, Role},
};
use crate::{
    convert::{At, parse},
    digest::sha256,
    site::{Changed, Site},
    store::{Memo, Transaction},
};

const ATTEMPTS: u32 = 10;
const TIME_LIMIT: Duration = Duration::from_secs(30);
const CATCH_UP: Duration = Duration::from_secs(1);
/// How long a call waits for the reconciler to catch up with something.
pub(super) const PATIENCE: Duration = Duration::from_secs(10);

/// One mutating call.
pub(super) struct Mutation {
    pub site: Arc<Site>,
    pub actor: String,
    pub role: Role,
    memo: Option<Memo>,
}

impl Mutation {
    pub fn new<M: Name>(site: &Arc<Site>, caller: Caller, id: &str, request: &M) -> Result<Self> {
        let id = parse::text(id, 128, &At::root("requestId"))?;
        let content =
            [caller.name.as_bytes(), M::NAME.as_bytes(), &request.encode_to_vec()].join(&0);
        let memo = (!id.is_empty()).then(|| Memo { id: id.into(), digest: sha256(content) });
        Ok(Self { site: site.clone(), actor: caller.name, role: caller.role, memo })
    }

    /// A call with no `request_id`, whose maker looks for its effect before repeating it.
    pub fn unrepeated(site: &Arc<Site>, caller: Caller) -> Self {
        Self { site: site.clone(), actor: caller.name, role: caller.role, memo: None }
    }

    /// Runs `attempt` until it is not stale, unless the request has been answered before.
    pub async fn run<R, F>(&self, attempt: impl Fn() -> F) -> Result<R>
    where
        R: Message + Default,
        F: Future<Output = Result<R>>,
    {
        let attempts = async {
            // The caller may just have made a change through another replica.
            let is_in_doubt = !self.site.is_leader() && self.catch_up().await.is_err();
            for _ in 0..ATTEMPTS {
                if let Some(response) = self.recall().await? {
                    self.site.refresh(Changed::Nothing).await?;
                    return Ok(response);
                }
                let serial = self.site.read().position.serial;
                match attempt().await {
                    Err(Error::Stale) => self.site.refresh(Changed::Config).await?,
                    // A refusal stands only if it was not for want of such a change.
                    Err(Error::Status(refusal)) if self.may_be_outdated(&refusal) => {
                        if let (Err(doubt), true) = (self.catch_up().await, is_in_doubt) {
                            return Err(doubt);
                        }
                        if self.site.read().position.serial == serial {
                            return Err(Error::Status(refusal));
                        }
                    }
                    outcome => return outcome,
                }
            }
            Err(Error::Stale)
        };
        tokio::time::timeout(TIME_LIMIT, attempts).await.map_err(|_| {
            Status::unavailable(
                "the database or the cluster did not answer, and the change may or may not have \
                 been made. Try again with the same request_id",
            )
        })?
    }

    fn may_be_outdated(&self, refusal: &Status) -> bool {
        use Code::{Aborted, FailedPrecondition, InvalidArgument, NotFound};
        matches!(refusal.code(), NotFound | InvalidArgument | FailedPrecondition | Aborted)
            && self.site.read().mismatch.is_none()
    }

    /// Brings the state up to what other replicas have stored.
    pub async fn catch_up(&self) -> Result<()> {
        self.check_database()?;
        Ok(self.site.catch_up(CATCH_UP).await?)
    }

    /// What the request was answered before, if it was.
    pub async fn recall<R: Message + Default>(&self) -> Result<Option<R>> {
        let Some(memo) = &self.memo else { return Ok(None) };
        let Some((digest, response)) = self.site.store.recall(&memo.id).await? else {
            return Ok(None);
        };
        if digest != memo.digest {
            let message = format!("the request_id {:?} was used for another request", memo.id);
            return Err(Error::with_reason(Code::AlreadyExists, "REQUEST_ID_REUSED", message));
        }
        Ok(Some(R::decode(&*response).map_err(|error| Status::data_loss(error.to_string()))?))
    }

    /// Its `request_id`, if it has one.
    pub fn request_id(&self) -> Option<&str> {
        self.memo.as_ref().map(|memo| memo.id.as_str())
    }

    /// Waits until the state covers the whole cluster.
    pub async fn synced(&self) -> Result<()> {
        if self.site.wait(PATIENCE, |state, _| state.is_synced()).await {
            Ok(())
        } else {
            let lack = self.site.read().state.lack_of_sync();
            Err(Error::unavailable(&[lack.unwrap_or(Reason::NotSynced)]))
        }
    }

    /// Refuses a change to the cluster's rows while they are not the ones to act on.
    pub fn check_database(&self) -> Result<()> {
        let refusal =
            |cause| Error::not_now(&self.site.cluster.name, &[Reason::DatabaseMismatch { cause }]);
        self.site.read().mismatch.map(refusal).map_or(Ok(()), Err)
    }

    pub async fn begin(&self) -> Result<Transaction> {
        Ok(self.site.store.begin(&self.actor).await?)
    }

    pub async fn begin_config(&self, serial: i64) -> Result<Transaction> {
        self.check_database()?;
        Ok(self.site.store.begin_config(&self.actor, serial).await?)
    }

    pub async fn begin_order(&self, serial: i64) -> Result<Transaction> {
        self.check_database()?;
        Ok(self.site.store.begin_order(&self.actor, serial).await?)
    }

    /// Commits with `response` as the answer to any repeat.
    pub async fn commit<R: Message>(
        &self,
        mut tx: Transaction,
        changed: Changed,
        response: R,
    ) -> Result<R> {
        if !matches!(changed, Changed::Nothing) {
            self.check_database()?;
        }
        if let Some(memo) = &self.memo {
            tx.remember(memo, &response.encode_to_vec()).await?;
        }
        self.site.commit(tx, changed).await?;
        Ok(response)
    }
}
