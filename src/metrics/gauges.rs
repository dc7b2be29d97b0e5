//! How each cluster stands, read off its summary when Prometheus asks.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockstep_core::claim::{Claim, Stage};
use lockstep_proto::v1;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{convert::show, site::Site, words};

/// With one of these, what a replica knows of a cluster may be out of date.
const BLIND: [&str; 4] =
    ["NotSynced", "DatabaseMismatch", "DatabaseUnavailable", "ClusterUnreachable"];

type Series = Family<Vec<(&'static str, String)>, Gauge>;

/// The gauges of one scrape, by name and help.
#[derive(Default)]
pub struct Gauges(BTreeMap<(&'static str, &'static str), Series>);

/// Sets gauges that share some labels.
struct Scope<'a> {
    gauges: &'a mut Gauges,
    labels: Vec<(&'static str, String)>,
}

impl Scope<'_> {
    fn with(&mut self, label: &'static str, value: &str) -> Scope<'_> {
        let labels = self.labels.iter().cloned().chain([(label, value.to_owned())]).collect();
        Scope { gauges: self.gauges, labels }
    }

    fn set(&mut self, name: &'static str, value: impl Into<i64>, help: &'static str) {
        self.gauges
            .0
            .entry((name, help))
            .or_default()
            .get_or_create(&self.labels)
            .set(value.into());
    }
}

impl Gauges {
    /// Adds those of one cluster.
    pub fn add(&mut self, site: &Site, summary: &v1::Summary) {
        let mut cluster =
            Scope { gauges: self, labels: vec![("cluster", summary.cluster.clone())] };
        let has = |code: &str| summary.reasons.iter().any(|reason| reason.code == code);
        let is_blind = BLIND.into_iter().any(has) || !site.read().state.is_synced();
        cluster.set("leader", site.is_leader(), "Whether this replica leads the cluster");
        cluster.set("database_up", !has("DatabaseUnavailable"), "Whether PostgreSQL answers");
        for reason in &summary.reasons {
            cluster.with("reason", &reason.code).set("hindered", 1, "What keeps it from acting");
        }
        // Rules take the highest value of any replica, so one that can't be sure says nothing.
        if is_blind {
            return;
        }
        let help = "Whether the API server has been seen to call the webhook as it is registered";
        cluster.set("webhook_up", !has("WebhookPending"), help);
        nodes(&mut cluster, summary);
        for budget in &summary.budgets {
            budget_use(cluster.with("budget", &budget.name), budget);
        }
        for shown in &summary.rollouts {
            rollout(cluster.with("rollout", &shown.name), shown);
        }
        cluster.set("claims_queued", summary.queued_claims, "Claims in the queue");
        cluster.set("claims_granted", summary.granted_claims, "Claims that have their node");
        site.look(|state, _| claim_ages(&mut cluster, state.stored.claims.values()));
    }

    pub(super) fn register(self, registry: &mut Registry) {
        for ((name, help), series) in self.0 {
            registry.register(name, help, series);
        }
    }
}

fn nodes(cluster: &mut Scope<'_>, summary: &v1::Summary) {
    for count in &summary.states {
        cluster.with("state", &words::name(count.state())).set(
            "nodes",
            count.nodes,
            "Nodes by state",
        );
    }
    for (reason, count) in summary.causes.iter().flat_map(|c| Some((c.reason.as_ref()?, c.count))) {
        let help = "Nodes by what they or their claims wait for";
        cluster.with("cause", &reason.code).set("cause_nodes", count, help);
    }
    for count in &summary.kubelets {
        let mut kubelet = cluster.with("version", &count.kubelet_version);
        kubelet.set("kubelet_nodes", count.nodes, "Nodes by their kubelet's version");
    }
    for daemon_set in &summary.daemon_sets {
        let mut set = cluster.with("daemon_set", &daemon_set.daemon_set);
        let off_plan = daemon_set.nodes.saturating_sub(daemon_set.as_planned);
        set.set("off_plan_nodes", off_plan, "Nodes that don't run their planned revision");
        for count in &daemon_set.revisions {
            let name = if count.revision.is_empty() { "(none)" } else { &count.revision };
            let mut revision = set.with("revision", name);
            revision.set("revision_nodes", count.nodes, "Nodes that run the revision");
            revision.set("revision_ready_nodes", count.ready, "Nodes on which it is ready");
            revision.set("revision_planned_nodes", count.planned, "Nodes for which it is planned");
        }
    }
}

fn budget_use(mut scope: Scope<'_>, budget: &v1::BudgetUse) {
    scope.set("budget_disrupted", budget.disrupted, "The budget's nodes that are claimed");
    scope.set("budget_max_disrupted", budget.max_disrupted, "How many may be claimed");
    scope.set("budget_down", budget.down, "The budget's nodes that are claimed or down");
    scope.set("budget_max_down", budget.max_down, "How many may be claimed or down");
}

fn rollout(mut scope: Scope<'_>, rollout: &v1::Rollout) {
    for state in (1..).map_while(|number| v1::RolloutState::try_from(number).ok()) {
        let help = "1 for the state that the rollout is in";
        scope.with("state", &words::name(state)).set(
            "rollout_state",
            state == rollout.state(),
            help,
        );
    }
    if let Some((_, phase)) = words::rollouts::present_phase(rollout) {
        let (mut named, state) = (scope.with("phase", &phase.name), words::name(phase.state()));
        named.with("state", &state).set("rollout_phase", 1, "The phase that it has come to");
    }
    scope.set("rollout_version", rollout.version, "The version that is rolled out");
    scope.set("rollout_nodes", rollout.nodes, "The nodes that the rollout concerns");
    scope.set("rollout_done_nodes", rollout.done, "Those with nothing left to do");
    scope.set("rollout_slots", rollout.slots, "Slots of maxUnavailable in use");
    scope.set("rollout_max_slots", rollout.slot_limit, "How many slots there are");
    for group in &rollout.unavailable {
        let mut cause = scope.with("cause", &words::name(group.cause()));
        cause.set("rollout_unavailable_nodes", group.count, "Nodes that lack a ready pod");
    }
}

/// A summary shows only a few claims, and not how long each has been in its state.
fn claim_ages<'a>(cluster: &mut Scope<'_>, claims: impl Iterator<Item = &'a Claim>) {
    use v1::ClaimState::{Draining, Held, Queued, Settling};
    let now = Timestamp::now();
    let mut earliest = BTreeMap::from([Queued, Draining, Held, Settling].map(|state| (state, now)));
    for Claim { progress, created_at, .. } in claims {
        let since = if progress.stage == Stage::Queued { *created_at } else { progress.since };
        let state = show::claim_state(progress.stage);
        earliest.entry(state).and_modify(|earliest| *earliest = since.min(*earliest));
    }
    for (state, since) in earliest {
        let (age, help) =
            (now.duration_since(since), "The longest that a claim has been in a state");
        cluster.with("state", &words::name(state)).set("claim_age_seconds", age.as_secs(), help);
    }
}
