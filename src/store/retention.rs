//! Deleting old rows.

use jiff::SignedDuration;

use super::{Result, Store, Transaction};

const BATCH: i64 = 1000;

/// What is deleted for its age alone.
#[derive(Clone, Copy, Debug)]
pub enum Aged {
    /// Claims, from when they ended.
    Claims,
    /// Answers by `request_id`, but for those that made a claim which is still there.
    Requests,
    /// Audit events.
    Events,
    /// Notifications, sent or not.
    Notices,
}

impl Store {
    /// Deletes a batch of what is older than `age` by the database's clock, and says how many.
    pub async fn delete_aged(&self, what: Aged, age: SignedDuration) -> Result<u64> {
        let sql = match what {
            Aged::Claims => {
                "DELETE FROM claims WHERE id IN (
                     SELECT id FROM claims
                     WHERE cluster = $1 AND ended_at < now() - $2 * interval '1 second'
                     LIMIT $3 FOR UPDATE SKIP LOCKED)"
            }
            Aged::Requests => {
                "DELETE FROM requests WHERE cluster = $1 AND id IN (
                     SELECT id FROM requests r
                     WHERE cluster = $1 AND at < now() - $2 * interval '1 second'
                         AND NOT EXISTS (SELECT FROM claims WHERE (cluster, request) = ($1, r.id))
                     LIMIT $3 FOR UPDATE SKIP LOCKED)"
            }
            // IDs rise with time, so the oldest events come first.
            Aged::Events => {
                "DELETE FROM events WHERE cluster = $1 AND at < now() - $2 * interval '1 second'
                     AND id IN (SELECT id FROM events WHERE cluster = $1 ORDER BY id LIMIT $3)"
            }
            Aged::Notices => {
                "DELETE FROM outbox WHERE id IN (
                     SELECT id FROM outbox WHERE cluster = $1 AND at < now() - $2 * interval '1 second'
                     LIMIT $3 FOR UPDATE SKIP LOCKED)"
            }
        };
        let query = sqlx::query(sql).bind(self.cluster()).bind(age.as_secs()).bind(BATCH);
        Ok(query.execute(&self.pool).await?.rows_affected())
    }
}

impl Transaction {
    /// Deletes versions of a plan.
    pub async fn delete_versions(&mut self, plan: &str, numbers: &[u32]) -> Result<()> {
        let query =
            "DELETE FROM plan_versions WHERE (cluster, plan) = ($1, $2) AND number = ANY($3)";
        let numbers: Vec<_> = numbers.iter().map(|number| number.cast_signed()).collect();
        let query = sqlx::query(query).bind(self.cluster).bind(plan).bind(numbers);
        query.execute(&mut *self.sql).await?;
        Ok(())
    }

    /// Deletes a revision.
    pub async fn delete_revision(&mut self, set: &str, id: &str) -> Result<()> {
        let query = "DELETE FROM revisions WHERE (cluster, daemon_set, id) = ($1, $2, $3)";
        sqlx::query(query).bind(self.cluster).bind(set).bind(id).execute(&mut *self.sql).await?;
        Ok(())
    }
}
