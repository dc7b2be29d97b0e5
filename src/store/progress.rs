//! A rollout's progress over time, summed up from the audit log.

use jiff_sqlx::{Timestamp, ToSqlx};
use lockstep_core::rollout::Rollout;
use lockstep_proto::v1;

use super::{Result, Store};
use crate::convert::show;

/// Starts a query with `recent`: the events of subject `$2` since its rollout began at `$3`. The
/// bound on `id` keeps the index from reading those of all earlier rollouts.
macro_rules! of_recent {
    ($rest:literal) => {
        concat!(
            "WITH recent AS (
                 SELECT * FROM events WHERE cluster = $1 AND subject = $2 AND at >= $3
                 AND id >= coalesce((
                     SELECT id FROM events
                     WHERE cluster = $1 AND subject = $2 AND action = 'RolloutStarted'
                     ORDER BY id DESC LIMIT 1), 0))",
            $rest
        )
    };
}

/// Only a node that the version changed has a phase. It started when it last advanced, and
/// finished at the first sign of health after that. `IS TRUE` keeps the planner to one hash of those
/// nodes, where it might choose a quadratic join from statistics that predate the rollout.
const POINTS: &str = of_recent!(
    ", marked AS (
         SELECT node, id, at, action,
             max(id) FILTER (WHERE action = 'NodeAdvanced') OVER (PARTITION BY node) AS advance
         FROM recent WHERE action IN ('NodeAdvanced', 'SlotFreed', 'NodeUpgraded')
         AND (node IN (SELECT node FROM follows
             WHERE (cluster, plan, version) = ($1, $4, $5) AND phase IS NOT NULL)) IS TRUE),
     nodes AS (
         SELECT node, min(at) FILTER (WHERE id = advance) AS started,
             min(at) FILTER (WHERE id > advance) AS finished
         FROM marked GROUP BY node),
     steps AS (
         SELECT step.*, extract(epoch FROM step.at - $3) AS elapsed
         FROM nodes, LATERAL (VALUES (started, 1, 0), (finished, 0, 1)) step(at, starts, ends)
         WHERE step.at IS NOT NULL)
     SELECT max(at), (sum(sum(starts)) OVER so_far)::int, (sum(sum(ends)) OVER so_far)::int
     FROM steps GROUP BY floor(200 * elapsed / (SELECT greatest(max(elapsed), 1) FROM steps))
     WINDOW so_far AS (ORDER BY max(at)) ORDER BY 1"
);

const MILESTONES: &str = of_recent!(
    " SELECT at, action, message FROM recent WHERE action IN (
         'PhaseOpened', 'PhaseApproved', 'RolloutPaused', 'RolloutResumed', 'RolloutFailed')
     ORDER BY id DESC LIMIT 100"
);

impl Store {
    /// How `rollout`, the newest of the plan or node upgrade `name`, has moved.
    pub async fn progress(
        &self,
        name: &str,
        rollout: &Rollout,
    ) -> Result<v1::GetRolloutProgressResponse> {
        let (subject, since) = (format!("plan/{name}"), rollout.created_at.to_sqlx());
        let points = sqlx::query_as(POINTS).bind(self.cluster()).bind(&subject).bind(since);
        let points: Vec<(Timestamp, i32, i32)> =
            points.bind(name).bind(rollout.number.cast_signed()).fetch_all(&self.pool).await?;
        let milestones = sqlx::query_as(MILESTONES).bind(self.cluster()).bind(&subject).bind(since);
        let milestones: Vec<(Timestamp, String, String)> = milestones.fetch_all(&self.pool).await?;

        let time = |at: Timestamp| Some(show::time(at.to_jiff()));
        let point = |(at, started, finished): (_, i32, i32)| v1::ProgressPoint {
            time: time(at),
            started: started.cast_unsigned(),
            finished: finished.cast_unsigned(),
        };
        let milestone = |(at, action, message)| v1::Milestone { time: time(at), action, message };
        Ok(v1::GetRolloutProgressResponse {
            version: rollout.number,
            points: points.into_iter().map(point).collect(),
            milestones: milestones.into_iter().rev().map(milestone).collect(),
        })
    }
}
