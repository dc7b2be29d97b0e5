//! Reading another cluster's rollouts. That takes neither its API server nor its leader.

use std::{collections::BTreeMap, sync::Arc};

use jiff_sqlx::Timestamp as SqlTime;
use lockstep_core::{
    plan::Meaning,
    revision::Template,
    rollout::{Course, Orders, Rollout},
    upstream::Upstream,
};
use lockstep_proto::{json::from_json, v1};
use prost::Name;
use serde_json::Value;
use sqlx::{FromRow, PgConnection, types::Json};

use super::{Result, Store, Transaction};
use crate::convert::{At, parse};

/// How many versions a cluster may be ahead of one that comes after it.
const VERSIONS: i64 = 32;

/// Each cluster by name, with the one that a plan of some name comes after there.
pub type Sequence = BTreeMap<String, Option<String>>;

/// The clusters. Where a name has come to mean another, it is the one that was served last.
macro_rules! with_clusters {
    ($query:literal) => {
        concat!(
            "WITH named AS (SELECT DISTINCT ON (name) id, name FROM clusters ORDER BY name, alive_at DESC) ",
            $query
        )
    };
}

#[derive(FromRow)]
struct VersionRow {
    cluster: i32,
    number: i32,
    kind: String,
    spec: Value,
    meaning: Json<Meaning>,
    orders: Json<Orders>,
    course: Option<Json<Course>>,
    finished_at: Option<SqlTime>,
}

/// Templates by DaemonSet and revision.
type Templates = BTreeMap<(String, String), Arc<Template>>;

impl VersionRow {
    fn read(self, plan: &str, templates: &Templates) -> Result<Upstream> {
        let (Json(orders), Json(meaning)) = (self.orders, self.meaning);
        let rollout = Rollout { orders, course: self.course.map(|it| it.0), ..Rollout::default() };
        let mut upstream = Upstream {
            version: self.number.cast_unsigned(),
            finished_at: self.finished_at.map(SqlTime::to_jiff),
            failure: rollout.failure().cloned(),
            rolled_back: meaning.held_back.into_keys().collect(),
            ..Upstream::default()
        };
        if self.kind == v1::NodeUpgrade::NAME {
            let spec = parse::upgrade(&from_json(&self.spec)?, &At::root(plan))?;
            upstream.target = Some(spec.target);
        }
        for (set, ids) in meaning.resolution {
            let found = ids.into_iter().flatten().filter_map(|id| {
                templates.get(&(set.to_string(), id.to_string())).map(|it| (id, it.clone()))
            });
            upstream.revisions.insert(set.clone(), found.collect());
        }
        Ok(upstream)
    }
}

impl Store {
    /// The last versions of the plan or node upgrade with this name in `cluster`.
    pub async fn upstream(&self, cluster: &str, plan: &str) -> Result<Option<Upstream>> {
        let query = sqlx::query_as(with_clusters!(
            "SELECT v.*, p.kind FROM named c
             JOIN plans p ON (p.cluster, p.name) = (c.id, $2)
             JOIN plan_versions v ON (v.cluster, v.plan) = (c.id, $2)
             WHERE c.name = $1 ORDER BY v.number DESC LIMIT $3"
        ));
        let rows: Vec<VersionRow> =
            query.bind(cluster).bind(plan).bind(VERSIONS).fetch_all(&self.pool).await?;
        let Some(cluster) = rows.first().map(|row| row.cluster) else { return Ok(None) };
        let query = sqlx::query_as(
            "SELECT daemon_set, id, template FROM revisions WHERE cluster = $1
                 AND EXISTS (SELECT FROM jsonb_array_elements($2) used WHERE used -> daemon_set ? id)",
        );
        let used: Vec<_> = rows.iter().map(|row| &row.meaning.resolution).collect();
        let found: Vec<(String, String, Value)> =
            query.bind(cluster).bind(Json(used)).fetch_all(&self.pool).await?;
        let templates =
            found.into_iter().map(|(set, id, json)| ((set, id), Template::new(json))).collect();
        let versions = rows.into_iter().map(|row| row.read(plan, &templates));
        let mut earlier = versions.collect::<Result<Vec<_>>>()?;
        let newest = earlier.remove(0);
        Ok(Some(Upstream { earlier, ..newest }))
    }

    /// What the plans with this name come after.
    pub async fn sequence(&self, plan: &str) -> Result<Sequence> {
        sequence(&mut *self.pool.acquire().await?, plan).await
    }
}

impl Transaction {
    /// The same, with no other cluster's plan given something to come after until this has ended.
    pub async fn lock_sequence(&mut self, plan: &str) -> Result<Sequence> {
        let lock = sqlx::query("SELECT pg_advisory_xact_lock(hashtext('rollout.after'))");
        lock.execute(&mut *self.sql).await?;
        sequence(&mut self.sql, plan).await
    }
}

async fn sequence(sql: &mut PgConnection, plan: &str) -> Result<Sequence> {
    let query = sqlx::query_as(with_clusters!(
        "SELECT name, (SELECT spec #>> '{rollout,after,cluster}' FROM plan_versions
                       WHERE (cluster, plan) = (c.id, $1) ORDER BY number DESC LIMIT 1)
         FROM named c"
    ));
    let rows: Vec<(String, Option<String>)> = query.bind(plan).fetch_all(sql).await?;
    Ok(rows.into_iter().collect())
}
