//! Documents, and what people say of rollouts.

use std::collections::BTreeMap;

use jiff_sqlx::ToSqlx;
use lockstep_core::{
    names::{DaemonSetRef, NodeName, PlanName, RevisionId},
    plan::Meaning,
    position::Position,
    revision::Catalog,
    rollout::{Orders, Signature},
};
use lockstep_proto::{
    json::{from_json, to_json},
    v1,
};
use prost::Name;
use serde_json::Value;
use sqlx::types::Json;

use super::{Result, Store, Transaction};

/// A kind of document that is stored as it was applied, with no versions.
pub trait DocumentKind: Name + Default {}
impl DocumentKind for v1::Budget {}
impl DocumentKind for v1::Revision {}

/// A version of a plan that an admin applied.
#[derive(Debug)]
pub struct NewVersion {
    /// As it was written.
    pub spec: v1::Plan,
    /// Its number.
    pub number: u32,
    /// What its rules stand for.
    pub meaning: Meaning,
    /// Each present node, with what it runs of the DaemonSets that join the plan. Empty if none do.
    pub pins: BTreeMap<NodeName, BTreeMap<DaemonSetRef, RevisionId>>,
    /// The DaemonSets that join the plan.
    pub joining: Vec<DaemonSetRef>,
    /// The version to record for a node that follows none yet.
    pub default_version: u32,
}

impl Store {
    /// The documents of one kind, by name.
    pub async fn documents<M: DocumentKind>(&self) -> Result<BTreeMap<String, M>> {
        let query =
            sqlx::query_as("SELECT name, spec FROM documents WHERE cluster = $1 AND kind = $2");
        by_name(query.bind(self.cluster()).bind(M::NAME).fetch_all(&self.pool).await?)
    }

    /// The newest version of each plan, or of each node upgrade, as it was written, by name.
    pub async fn specs<M: Name + Default>(&self) -> Result<BTreeMap<String, M>> {
        let query = sqlx::query_as(
            "SELECT name, (SELECT spec FROM plan_versions v
                 WHERE (v.cluster, v.plan) = (p.cluster, p.name) ORDER BY number DESC LIMIT 1)
             FROM plans p WHERE cluster = $1 AND kind = $2",
        );
        by_name(query.bind(self.cluster()).bind(M::NAME).fetch_all(&self.pool).await?)
    }

    /// How far the rows have come, and the version that `node` follows in the plan of `set`.
    pub async fn followed(
        &self,
        set: &DaemonSetRef,
        node: &str,
    ) -> Result<(Position, Option<u32>)> {
        let (Json(position), version): (_, Option<i32>) = sqlx::query_as(
            "SELECT position_of(c), (
                 SELECT version FROM follows f JOIN daemon_sets d USING (cluster, plan)
                 WHERE cluster = $1 AND d.name = $2 AND f.node = $3)
             FROM clusters c WHERE id = $1",
        )
        .bind(self.attached()?)
        .bind(&**set)
        .bind(node)
        .fetch_one(&self.pool)
        .await?;
        Ok((position, version.map(i32::cast_unsigned)))
    }

    /// The hotfixes as they were written, by name.
    pub async fn hotfixes(&self) -> Result<BTreeMap<String, v1::Hotfix>> {
        let query = sqlx::query_as("SELECT name, spec FROM hotfixes WHERE cluster = $1");
        by_name(query.bind(self.cluster()).fetch_all(&self.pool).await?)
    }
}

fn by_name<M: Name + Default>(rows: Vec<(String, Value)>) -> Result<BTreeMap<String, M>> {
    rows.into_iter().map(|(name, spec)| Ok((name, from_json(&spec)?))).collect()
}

impl Transaction {
    /// Stores a document, or replaces it.
    pub async fn put_document<M: DocumentKind>(&mut self, name: &str, document: &M) -> Result<()> {
        sqlx::query(
            "INSERT INTO documents (cluster, kind, name, spec) VALUES ($1, $2, $3, $4::json)
             ON CONFLICT (cluster, kind, name) DO UPDATE SET spec = excluded.spec",
        )
        .bind(self.cluster)
        .bind(M::NAME)
        .bind(name)
        .bind(to_json(document)?.to_string())
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Deletes a document, and says whether there was one.
    pub async fn delete_document<M: DocumentKind>(&mut self, name: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM documents WHERE (cluster, kind, name) = ($1, $2, $3)");
        let query = query.bind(self.cluster).bind(M::NAME).bind(name);
        Ok(query.execute(&mut *self.sql).await?.rows_affected() > 0)
    }

    /// Stores how the revisions of `set` have changed from `before` to `after`.
    pub async fn put_catalog(
        &mut self,
        set: &DaemonSetRef,
        before: &Catalog,
        after: &Catalog,
    ) -> Result<()> {
        for revision in after.iter().filter(|revision| before.get(&revision.id) != Some(revision)) {
            sqlx::query(
                "INSERT INTO revisions (cluster, daemon_set, id, template, aliases, serial, created_at)
                 VALUES ($1, $2, $3, $4::json, $5, $6, $7)
                 ON CONFLICT (cluster, daemon_set, id) DO UPDATE SET aliases = $5, serial = $6",
            )
            .bind(self.cluster)
            .bind(&**set)
            .bind(&*revision.id)
            .bind(revision.template.json.to_string())
            .bind(Json(&revision.aliases))
            .bind(revision.serial.cast_signed())
            .bind(revision.created_at.to_sqlx())
            .execute(&mut *self.sql)
            .await?;
            if before.get(&revision.id).is_none() {
                let images = revision.template.images.join(", ");
                let subject = format!("revision/{}", revision.name());
                let message = format!("a template of {set} with {images}");
                self.audit(lockstep_core::write::Audit::new("RevisionStored", subject, message));
            }
        }
        for gone in before.iter().filter(|revision| after.get(&revision.id).is_none()) {
            self.delete_revision(set, &gone.id).await?;
        }
        Ok(())
    }

    /// Adds a version of a plan or a node upgrade, and that itself if it is the first.
    pub async fn put_spec<M: Name>(
        &mut self,
        name: &str,
        number: u32,
        spec: &M,
        meaning: &Meaning,
    ) -> Result<()> {
        sqlx::query(
            "WITH plan AS (
                 INSERT INTO plans (cluster, name, kind) VALUES ($1, $2, $7) ON CONFLICT DO NOTHING)
             INSERT INTO plan_versions (cluster, plan, number, spec, meaning, cause)
             VALUES ($1, $2, $3, $4::json, $5, $6)",
        )
        .bind(self.cluster)
        .bind(name)
        .bind(number.cast_signed())
        .bind(to_json(spec)?.to_string())
        .bind(Json(meaning))
        .bind(format!("applied by {}", self.actor))
        .bind(M::NAME)
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Adds versions of plans, with the DaemonSets that join and leave them.
    pub async fn put_versions(&mut self, versions: &[NewVersion]) -> Result<()> {
        for version in versions {
            self.put_version(version).await?;
        }
        // Last, so that a DaemonSet which moves between two of them keeps its hotfixes.
        for version in versions {
            self.let_go(&version.spec.name, version.meaning.resolution.keys()).await?;
        }
        Ok(())
    }

    async fn put_version(&mut self, version: &NewVersion) -> Result<()> {
        let (plan, number) = (&version.spec.name, version.number.cast_signed());
        self.put_spec(plan, version.number, &version.spec, &version.meaning).await?;
        let joining: Vec<&str> = version.joining.iter().map(|set| &**set).collect();
        sqlx::query(
            "INSERT INTO daemon_sets (cluster, name, plan, joined) SELECT $1, unnest($2), $3, $4
             ON CONFLICT (cluster, name) DO UPDATE SET plan = $3, joined = $4",
        )
        .bind(self.cluster)
        .bind(&joining)
        .bind(plan)
        .bind(number)
        .execute(&mut *self.sql)
        .await?;
        sqlx::query(
            "INSERT INTO follows (cluster, plan, node, version, pins)
             SELECT $1, $2, key, $3, value FROM jsonb_each($4)
             ON CONFLICT (cluster, plan, node)
             DO UPDATE SET pins = (follows.pins - $5::text[]) || excluded.pins",
        )
        .bind(self.cluster)
        .bind(plan)
        .bind(version.default_version.cast_signed())
        .bind(Json(&version.pins))
        .bind(&joining)
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Marks the DaemonSets of `plan` to be given back, but for those to `keep`. Their hotfixes go.
    async fn let_go(
        &mut self,
        plan: &str,
        keep: impl Iterator<Item = &DaemonSetRef>,
    ) -> Result<()> {
        sqlx::query(
            "WITH leaving AS (
                 UPDATE daemon_sets SET plan = NULL
                 WHERE cluster = $1 AND plan = $2 AND name <> ALL($3) RETURNING name)
             DELETE FROM hotfixes WHERE cluster = $1 AND daemon_set IN (SELECT name FROM leaving)",
        )
        .bind(self.cluster)
        .bind(plan)
        .bind(keep.map(|set| &**set).collect::<Vec<&str>>())
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Deletes a plan or a node upgrade, with its versions and slots. Its last number is kept.
    pub async fn delete_plan(&mut self, plan: &PlanName) -> Result<()> {
        self.let_go(plan, std::iter::empty()).await?;
        let query = sqlx::query(
            "WITH remembered AS (
                 INSERT INTO deleted_plans (cluster, name, number, finished)
                 SELECT cluster, plan, number, finished_at IS NOT NULL FROM plan_versions
                 WHERE cluster = $1 AND plan = $2 ORDER BY number DESC LIMIT 1
                 ON CONFLICT (cluster, name)
                 DO UPDATE SET number = excluded.number, finished = excluded.finished)
             DELETE FROM plans WHERE cluster = $1 AND name = $2",
        );
        query.bind(self.cluster).bind(&**plan).execute(&mut *self.sql).await?;
        Ok(())
    }

    /// Stores a hotfix, or replaces it, as the newest.
    pub async fn put_hotfix(&mut self, hotfix: &v1::Hotfix, revision: &RevisionId) -> Result<()> {
        self.delete_hotfix(&hotfix.name).await?;
        sqlx::query(
            "INSERT INTO hotfixes (cluster, name, daemon_set, spec, revision)
             VALUES ($1, $2, $3, $4::json, $5)",
        )
        .bind(self.cluster)
        .bind(&hotfix.name)
        .bind(&hotfix.daemon_set)
        .bind(to_json(hotfix)?.to_string())
        .bind(&**revision)
        .execute(&mut *self.sql)
        .await?;
        Ok(())
    }

    /// Deletes a hotfix, and says whether there was one.
    pub async fn delete_hotfix(&mut self, name: &str) -> Result<bool> {
        let query = sqlx::query("DELETE FROM hotfixes WHERE cluster = $1 AND name = $2");
        Ok(query.bind(self.cluster).bind(name).execute(&mut *self.sql).await?.rows_affected() > 0)
    }

    /// Replaces what people have said of a rollout.
    pub async fn set_orders(&mut self, plan: &str, number: u32, orders: &Orders) -> Result<()> {
        let query =
            "UPDATE plan_versions SET orders = $4 WHERE (cluster, plan, number) = ($1, $2, $3)";
        let query = sqlx::query(query).bind(self.cluster).bind(plan).bind(number.cast_signed());
        query.bind(Json(orders)).execute(&mut *self.sql).await?;
        Ok(())
    }

    /// Freezes the cluster in someone's name, or lifts that.
    pub async fn set_frozen(&mut self, by: Option<&Signature>) -> Result<()> {
        let query = sqlx::query("UPDATE clusters SET frozen = $2 WHERE id = $1");
        query.bind(self.cluster).bind(by.map(Json)).execute(&mut *self.sql).await?;
        Ok(())
    }

    /// Pauses a plan in someone's name, or resumes it.
    pub async fn set_paused(&mut self, plan: &str, by: Option<&str>) -> Result<()> {
        let query = sqlx::query("UPDATE plans SET paused_by = $3 WHERE cluster = $1 AND name = $2");
        query.bind(self.cluster).bind(plan).bind(by).execute(&mut *self.sql).await?;
        Ok(())
    }
}
