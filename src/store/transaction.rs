//! Transactions, with their audit events and their memory of requests.

use lockstep_core::write::Audit;
use sqlx::Postgres;

use super::{Error, Result, Store};

/// Identifies a mutation, so that repeating it has no further effect.
#[derive(Clone, Debug)]
pub struct Memo {
    /// Its `request_id`.
    pub id: String,
    /// The digest of its content.
    pub digest: String,
}

/// A change to one cluster's rows.
pub struct Transaction {
    pub(super) sql: sqlx::Transaction<'static, Postgres>,
    pub(super) cluster: i32,
    pub(super) actor: String,
    audit: Vec<Audit>,
}

impl Store {
    /// Begins a change that needs no particular configuration, such as one to claims.
    pub async fn begin(&self, actor: &str) -> Result<Transaction> {
        let (cluster, sql) = (self.attached()?, self.pool.begin().await?);
        Ok(Transaction { sql, cluster, actor: actor.into(), audit: Vec::new() })
    }

    /// Begins a change to plans, revisions or budgets that was worked out from those at `serial`.
    pub async fn begin_config(&self, actor: &str, serial: i64) -> Result<Transaction> {
        let mut tx = self.begin_order(actor, serial).await?;
        tx.touch_follows().await?;
        Ok(tx)
    }

    /// The same for a change that moves no node, so that replicas need not read those again.
    pub async fn begin_order(&self, actor: &str, serial: i64) -> Result<Transaction> {
        let mut tx = self.begin(actor).await?;
        let found: i64 = sqlx::query_scalar(
            "UPDATE clusters SET config_serial = config_serial + 1 WHERE id = $1
             RETURNING config_serial - 1",
        )
        .bind(tx.cluster)
        .fetch_one(&mut *tx.sql)
        .await?;
        if found == serial { Ok(tx) } else { Err(Error::Stale) }
    }

    /// The digest and the response of the mutation that had this `request_id`.
    pub async fn recall(&self, id: &str) -> Result<Option<(String, Vec<u8>)>> {
        let query = "SELECT digest, response FROM requests WHERE cluster = $1 AND id = $2";
        Ok(sqlx::query_as(query).bind(self.cluster()).bind(id).fetch_optional(&self.pool).await?)
    }
}

impl Transaction {
    /// The database's clock.
    pub async fn now(&mut self) -> Result<jiff::Timestamp> {
        let now = sqlx::query_scalar::<_, jiff_sqlx::Timestamp>("SELECT clock_timestamp()");
        Ok(now.fetch_one(&mut *self.sql).await?.to_jiff())
    }

    /// Has each replica read `follows` again, although no leader has changed it.
    pub(super) async fn touch_follows(&mut self) -> Result<()> {
        let query = sqlx::query("UPDATE clusters SET follows_serial = config_serial WHERE id = $1");
        query.bind(self.cluster).execute(&mut *self.sql).await?;
        Ok(())
    }

    /// Adds an audit event.
    pub fn audit(&mut self, event: Audit) {
        self.audit.push(event);
    }

    /// Keeps the response for a repeat of the request. Stale if a repeat got there first.
    pub async fn remember(&mut self, memo: &Memo, response: &[u8]) -> Result<()> {
        let inserted = sqlx::query(
            "INSERT INTO requests (cluster, id, digest, response) VALUES ($1, $2, $3, $4)
             ON CONFLICT DO NOTHING",
        )
        .bind(self.cluster)
        .bind(&memo.id)
        .bind(&memo.digest)
        .bind(response)
        .execute(&mut *self.sql)
        .await?;
        if inserted.rows_affected() == 1 { Ok(()) } else { Err(Error::Stale) }
    }

    /// Writes the audit events, and commits.
    pub async fn commit(mut self) -> Result<()> {
        if !self.audit.is_empty() {
            let column = |get: fn(&Audit) -> Option<&str>| -> Vec<_> {
                self.audit.iter().map(get).collect()
            };
            sqlx::query(
                "INSERT INTO events (cluster, actor, action, subject, node, message)
                 SELECT $1, $2, * FROM unnest($3::text[], $4::text[], $5::text[], $6::text[])",
            )
            .bind(self.cluster)
            .bind(&self.actor)
            .bind(column(|event| Some(event.action)))
            .bind(column(|event| Some(&event.subject)))
            .bind(column(|event| event.node.as_deref()))
            .bind(column(|event| Some(&event.message)))
            .execute(&mut *self.sql)
            .await?;
        }
        super::outbox::post(&mut self.sql, self.cluster, &self.actor, &self.audit).await?;
        self.sql.commit().await?;
        for Audit { action, subject, node, message } in &self.audit {
            // A rollout has a few of these for each node, and the audit log keeps them all.
            if node.is_some() && subject.starts_with("plan/") {
                tracing::debug!(action, subject, node = node.as_deref(), detail = message);
            } else {
                let actor = &self.actor;
                tracing::info!(action, subject, actor, node = node.as_deref(), detail = message);
            }
        }
        Ok(())
    }
}
