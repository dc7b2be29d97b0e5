//! The one commit of a pass.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use lockstep_core::{claim::Stage, position::Position, rollout::Place, write::Write};
use serde_json::{Value, json};
use sqlx::{PgConnection, types::Json};

use super::{Error, Result, Store, Transaction};

/// What a commit learned.
#[derive(Clone, Copy, Debug)]
pub struct Committed {
    /// The database's clock.
    pub now: Timestamp,
    /// How far the rows have come, with this commit.
    pub position: Position,
}

impl Store {
    /// Commits writes that the leader of `epoch` decided from the rows at `basis`, all or none.
    pub async fn commit(&self, writes: &[Write], epoch: i64, basis: Position) -> Result<Committed> {
        let mut tx = self.begin("lockstep").await?;
        let changes_plans =
            writes.iter().any(|w| matches!(w, Write::AddVersion { .. } | Write::Resolve { .. }));
        let position = Position {
            serial: basis.serial + i64::from(changes_plans),
            decisions: basis.decisions + i64::from(!writes.is_empty()),
            ..basis
        };
        let (Json(found), was_silent, now): (Json<Position>, bool, jiff_sqlx::Timestamp) =
            sqlx::query_as(
                "UPDATE clusters SET config_serial = config_serial + $4, decisions = decisions + $5,
                     alive_at = CASE WHEN alive_at < now() - $6 THEN alive_at ELSE now() END
                 WHERE id = $1 AND epoch = $2 AND leader = $3
                 RETURNING position_of(clusters), alive_at < now(), clock_timestamp()",
            )
            .bind(tx.cluster)
            .bind(epoch)
            .bind(&*self.replica)
            .bind(position.serial - basis.serial)
            .bind(position.decisions - basis.decisions)
            .bind(Self::LEASE)
            .fetch_optional(&mut *tx.sql)
            .await?
            .ok_or(Error::Deposed)?;
        // A lease that has run out is not taken up again: the next term excuses the time since.
        if was_silent {
            return Err(Error::Deposed);
        }
        if found != position {
            return Err(Error::Stale);
        }
        tx.write(writes).await?;
        tx.commit().await?;
        Ok(Committed { now: now.to_jiff(), position })
    }
}

/// Extends each lease by the time for which its holder could not have renewed it.
pub(super) async fn excuse_downtime(sql: &mut PgConnection, cluster: i32) -> Result<()> {
    sqlx::query(
        "WITH extended AS (
             UPDATE claims SET intent = intent + 1, expires_at = least(
                 expires_at + (clock_timestamp() - (SELECT alive_at FROM clusters WHERE id = $1)),
                 clock_timestamp() + ttl_ms * interval '1 millisecond')
             WHERE cluster = $1 AND ended_at IS NULL)
         UPDATE clusters SET alive_at = clock_timestamp() WHERE id = $1",
    )
    .bind(cluster)
    .execute(sql)
    .await?;
    Ok(())
}

/// The statement for a write, and its row. Each statement takes all of its rows as a JSON array.
fn statement(write: &Write) -> (&'static str, Value) {
    match write {
        Write::AddVersion { plan, number, meaning, cause } => (
            "INSERT INTO plan_versions (cluster, plan, number, spec, meaning, cause)
             SELECT $1, w.plan, w.number, v.spec, w.meaning, w.cause
             FROM jsonb_to_recordset($2) w(plan text, number int, meaning jsonb, cause text)
             JOIN plan_versions v ON (v.cluster, v.plan, v.number) = ($1, w.plan, w.number - 1)",
            json!({"plan": plan, "number": number, "meaning": meaning, "cause": cause}),
        ),
        Write::Resolve { plan, number, meaning } => (
            "UPDATE plan_versions v SET meaning = w.meaning
             FROM jsonb_to_recordset($2) w(plan text, number int, meaning jsonb)
             WHERE (v.cluster, v.plan, v.number) = ($1, w.plan, w.number)",
            json!({"plan": plan, "number": number, "meaning": meaning}),
        ),
        Write::Course { plan, number, course, .. } => (
            "UPDATE plan_versions v SET course = w.course
             FROM jsonb_to_recordset($2) w(plan text, number int, course jsonb)
             WHERE (v.cluster, v.plan, v.number) = ($1, w.plan, w.number)",
            json!({"plan": plan, "number": number, "course": course}),
        ),
        Write::Finish { plan, number } => (
            "UPDATE plan_versions v SET finished_at = now()
             FROM jsonb_to_recordset($2) w(plan text, number int)
             WHERE (v.cluster, v.plan, v.number) = ($1, w.plan, w.number)",
            json!({"plan": plan, "number": number}),
        ),
        Write::Follow { plan, node, place: Some(Place { version, phase, done }) } => (
            "INSERT INTO follows (cluster, plan, node, version, phase, done)
             SELECT $1, *
             FROM jsonb_to_recordset($2) w(plan text, node text, version int, phase int, done boolean)
             ON CONFLICT (cluster, plan, node)
             DO UPDATE SET version = excluded.version, phase = excluded.phase, done = excluded.done",
            json!({"plan": plan, "node": node, "version": version, "phase": phase, "done": done}),
        ),
        Write::Follow { plan, node, place: None } => (
            "DELETE FROM follows f USING jsonb_to_recordset($2) w(plan text, node text)
             WHERE (f.cluster, f.plan, f.node) = ($1, w.plan, w.node)",
            json!({"plan": plan, "node": node}),
        ),
        Write::Slot { plan, node, slot: Some(slot) } => (
            "INSERT INTO slots (cluster, plan, node, slot)
             SELECT $1, * FROM jsonb_to_recordset($2) w(plan text, node text, slot jsonb)
             ON CONFLICT (cluster, plan, node) DO UPDATE SET slot = excluded.slot",
            json!({"plan": plan, "node": node, "slot": slot}),
        ),
        Write::Slot { plan, node, slot: None } => (
            "DELETE FROM slots s USING jsonb_to_recordset($2) w(plan text, node text)
             WHERE (s.cluster, s.plan, s.node) = ($1, w.plan, w.node)",
            json!({"plan": plan, "node": node}),
        ),
        Write::Claim { id, intent, progress, .. } => (
            "UPDATE claims c SET progress = w.progress,
                 granted_node = CASE WHEN NOT w.ended THEN c.node END,
                 ended_at = CASE WHEN w.ended THEN now() END
             FROM jsonb_to_recordset($2) w(id uuid, intent bigint, progress jsonb, ended boolean)
             WHERE (c.cluster, c.id, c.intent) = ($1, w.id, w.intent)",
            json!({"id": id, "intent": intent, "progress": progress,
                "ended": matches!(progress.stage, Stage::Ended(_))}),
        ),
        Write::OwnClaim(claim) => (
            "INSERT INTO claims (cluster, id, node, holder, owner, progress, priority, target, ttl_ms,
                 drain, queue, expires_at)
             SELECT $1, id, node, owner, owner, progress, 0, '{}', 0, true, true, now()
             FROM jsonb_to_recordset($2) w(id uuid, node text, owner text, progress jsonb)",
            json!({"id": claim.id, "node": claim.node, "owner": claim.owner, "progress": claim.progress}),
        ),
        Write::StartupTaint(key) => (
            "UPDATE clusters c SET startup_taint = w.key FROM jsonb_to_recordset($2) w(key text)
             WHERE c.id = $1",
            json!({"key": key}),
        ),
        Write::GivenBack { set } => (
            "DELETE FROM daemon_sets d USING jsonb_to_recordset($2) w(name text)
             WHERE (d.cluster, d.name) = ($1, w.name) AND d.plan IS NULL",
            json!({"name": set}),
        ),
    }
}

/// The table and the key of a write to one node's row.
fn node_row(write: &Write) -> Option<(&'static str, &str, &str)> {
    match write {
        Write::Follow { plan, node, .. } => Some(("follows", plan, node)),
        Write::Slot { plan, node, .. } => Some(("slots", plan, node)),
        _ => None,
    }
}

impl Transaction {
    /// Makes the writes of a person's order.
    pub async fn decide(&mut self, writes: &[Write]) -> Result<()> {
        if !writes.is_empty() {
            self.touch_follows().await?;
        }
        self.write(writes).await
    }

    /// Makes the writes, each with its audit event.
    async fn write(&mut self, writes: &[Write]) -> Result<()> {
        writes.iter().for_each(|write| self.audit(write.audit()));
        // A statement can change a row only once, so of two writes to one, only the last is made.
        let mut seen = BTreeSet::new();
        let mut batches = BTreeMap::<_, (Vec<_>, bool)>::new();
        for write in writes.iter().rev().filter(|w| node_row(w).is_none_or(|row| seen.insert(row)))
        {
            let (sql, row) = statement(write);
            let is_conditional = matches!(write, Write::Claim { .. });
            batches.entry(sql).or_insert((vec![], is_conditional)).0.push(row);
        }
        for (sql, (rows, is_conditional)) in batches {
            let query = sqlx::query(sql).bind(self.cluster).bind(Json(&rows));
            let changed = query.execute(&mut *self.sql).await?.rows_affected();
            // A claim that is missed has changed, as when its holder renews at the last moment.
            if is_conditional && changed != rows.len() as u64 {
                return Err(Error::Stale);
            }
        }
        Ok(())
    }
}
