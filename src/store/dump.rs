//! All of a cluster's rows as one JSON text: what is loaded, copied into the cluster and recovered.

use lockstep_core::{position::Position, rollout::Signature};
use sqlx::{AssertSqlSafe, types::Json};

use super::{Result, Store, Transaction, commit};

/// The tables that are taken whole. Each refers only to those before it.
const TABLES: [&str; 9] = [
    "revisions",
    "documents",
    "plans",
    "deleted_plans",
    "plan_versions",
    "daemon_sets",
    "hotfixes",
    "follows",
    "slots",
];

/// A cluster's rows at one moment, without its ended claims and its audit log.
#[derive(Debug)]
pub struct Dump {
    /// Which moment.
    pub position: Position,
    /// An object with `now`, `frozen`, `startup_taint`, and each table's rows under its name.
    pub json: String,
}

impl Store {
    /// Reads it, in one statement and so from one snapshot.
    pub async fn dump(&self) -> Result<Dump> {
        self.dump_since(Position::default()).await
    }

    /// The same, but `follows` is null if it is as it was at `known`. It has a row for each node.
    pub async fn dump_since(&self, known: Position) -> Result<Dump> {
        let rows = |table: &str, also: &str| {
            let is_wanted = match table {
                "follows" => "(c.lineage, c.decisions) <> ($2, $3) OR c.follows_serial > $4",
                _ => "true",
            };
            format!(
                "'{table}', CASE WHEN {is_wanted} THEN
                     (SELECT coalesce(json_agg(t), '[]') FROM {table} t WHERE cluster = $1{also}) END"
            )
        };
        let query = format!(
            "SELECT position_of(c), json_build_object('now', clock_timestamp(), 'frozen', frozen,
                 'startup_taint', startup_taint, {}, {})::text
             FROM clusters c WHERE id = $1",
            TABLES.map(|table| rows(table, "")).join(", "),
            rows("claims", " AND ended_at IS NULL"),
        );
        let query = sqlx::query_as(AssertSqlSafe(query)).bind(self.attached()?);
        let query = query.bind(known.lineage).bind(known.decisions).bind(known.serial);
        let (Json(position), json) = query.fetch_one(&self.pool).await?;
        Ok(Dump { position, json })
    }
}

impl Transaction {
    /// Holds off every leader and change of configuration, and says how far the rows have come.
    pub async fn lock_cluster(&mut self) -> Result<Position> {
        let query = "SELECT position_of(c) FROM clusters c WHERE id = $1 FOR NO KEY UPDATE";
        let query = sqlx::query_scalar(query).bind(self.cluster);
        let Json(position) = query.fetch_one(&mut *self.sql).await?;
        Ok(position)
    }

    /// Replaces the cluster's rows with `copy`, frozen, as a new history that continues the copy's.
    pub async fn recover(&mut self, copy: &Dump, frozen: &Signature) -> Result<()> {
        let Position { lineage, serial, decisions, .. } = copy.position;
        sqlx::query(
            "UPDATE clusters SET lineage = gen_random_uuid(), recovered_from = $2, leader = NULL,
                 config_serial = greatest(config_serial, $3) + 1, decisions = greatest(decisions, $4),
                 epoch = epoch + 1, frozen = $5, alive_at = ($6::json ->> 'now')::timestamptz,
                 startup_taint = $6::json ->> 'startup_taint'
             WHERE id = $1",
        )
        .bind(self.cluster)
        .bind(lineage)
        .bind(serial)
        .bind(decisions)
        .bind(Json(frozen))
        .bind(&copy.json)
        .execute(&mut *self.sql)
        .await?;

        let deletions =
            TABLES.iter().rev().map(|table| format!("DELETE FROM {table} WHERE cluster = $1"));
        // Row by row as `json`, since `jsonb` would reorder the keys of specs and templates.
        let insertions = TABLES.iter().map(|table| {
            format!(
                "INSERT INTO {table}
                 SELECT (json_populate_record(copied, json_build_object('cluster', $1))).*
                 FROM json_populate_recordset(NULL::{table}, $2::json -> '{table}') copied"
            )
        });
        let claims = [
            "DELETE FROM claims WHERE cluster = $1 AND (ended_at IS NULL OR id IN
                 (SELECT id FROM json_populate_recordset(NULL::claims, $2::json -> 'claims')))",
            "INSERT INTO claims OVERRIDING USER VALUE
             SELECT (json_populate_record(copied, json_build_object('cluster', $1))).*
             FROM json_populate_recordset(NULL::claims, $2::json -> 'claims') copied
             ORDER BY copied.serial",
        ];
        for statement in deletions.chain(insertions).chain(claims.map(String::from)) {
            let query = sqlx::query(AssertSqlSafe(statement)).bind(self.cluster).bind(&copy.json);
            query.execute(&mut *self.sql).await?;
        }
        commit::excuse_downtime(&mut self.sql, self.cluster).await
    }
}
