//! Notifications that wait to be sent, and whose turn it is to send them.

use std::time::Duration;

use lockstep_core::write::Audit;
use sqlx::{FromRow, PgConnection};
use uuid::Uuid;

use super::{Result, Store};

/// The audit events that people are told of.
const NOTABLE: &[&str] = &[
    "ApprovalNeeded",
    "RolloutPaused",
    "RolloutFailed",
    "HotfixFailed",
    "RolledBack",
    "RolloutFinished",
];

/// A notification, and the right to send it to one destination.
#[derive(Debug, FromRow)]
pub struct Notice {
    /// The same in each try, and for each destination.
    pub id: Uuid,
    /// When it happened.
    pub at: jiff_sqlx::Timestamp,
    /// Who made it happen.
    pub actor: String,
    /// The audit event's action.
    pub action: String,
    /// The plan or node upgrade.
    pub plan: String,
    /// For people.
    pub message: String,
    /// How often in a row the destination has failed.
    pub failures: i32,
    turn: i64,
}

/// Puts the notable ones of a transaction's audit events in the outbox.
pub(super) async fn post(
    sql: &mut PgConnection,
    cluster: i32,
    actor: &str,
    events: &[Audit],
) -> Result<()> {
    for event in events.iter().filter(|event| NOTABLE.contains(&event.action)) {
        sqlx::query(
            "INSERT INTO outbox (cluster, actor, action, plan, message) VALUES ($1, $2, $3, $4, $5)",
        )
        .bind(cluster)
        .bind(actor)
        .bind(event.action)
        .bind(event.subject.strip_prefix("plan/").unwrap_or(&event.subject))
        .bind(&event.message)
        .execute(&mut *sql)
        .await?;
    }
    Ok(())
}

impl Store {
    /// Notes a destination. If it is new, it is told of what happened in the last `uptime` and later.
    pub async fn add_destination(&self, name: &str, uptime: Duration) -> Result<()> {
        let query = sqlx::query(
            "INSERT INTO destinations (cluster, name, since)
             VALUES ($1, $2, now() - $3 * interval '1 second') ON CONFLICT DO NOTHING",
        );
        query
            .bind(self.cluster())
            .bind(name)
            .bind(uptime.as_secs_f64())
            .execute(&self.pool)
            .await?;
        Ok(())
    }

    /// The oldest notice that a destination has yet to get, unless it is busy. It then is for `lease`.
    pub async fn take_notice(&self, destination: &str, lease: Duration) -> Result<Option<Notice>> {
        // The test of `turn` keeps out a notice that another replica sent while this one waited.
        let query = sqlx::query_as(
            "WITH next AS (
                 SELECT o.*, d.turn FROM outbox o JOIN destinations d USING (cluster)
                 WHERE cluster = $1 AND d.name = $2 AND d.busy_until <= now()
                     AND o.at >= d.since AND $2 <> ALL(o.done)
                 ORDER BY o.serial LIMIT 1)
             UPDATE destinations d
             SET turn = d.turn + 1, busy_until = now() + $3 * interval '1 second'
             FROM next WHERE (d.cluster, d.name, d.turn) = ($1, $2, next.turn)
             RETURNING next.id, next.at, next.actor, next.action, next.plan, next.message,
                 d.failures, d.turn",
        );
        let query = query.bind(self.cluster()).bind(destination).bind(lease.as_secs_f64());
        Ok(query.fetch_optional(&self.pool).await?)
    }

    /// Ends a try. With `retry_in`, the notice stays the destination's next.
    pub async fn return_notice(
        &self,
        destination: &str,
        notice: &Notice,
        retry_in: Option<Duration>,
    ) -> Result<()> {
        sqlx::query(
            "WITH sent AS (UPDATE outbox SET done = done || $2 WHERE id = $3 AND $5 IS NULL)
             UPDATE destinations SET busy_until = now() + coalesce($5, 0) * interval '1 second',
                 failures = CASE WHEN $5 IS NULL THEN 0 ELSE failures + 1 END
             WHERE (cluster, name, turn) = ($1, $2, $4)",
        )
        .bind(self.cluster())
        .bind(destination)
        .bind(notice.id)
        .bind(notice.turn)
        .bind(retry_in.map(|pause| pause.as_secs_f64()))
        .execute(&self.pool)
        .await?;
        Ok(())
    }
}
