//! A cluster in figures.

use std::{
    borrow::Cow,
    cmp::Reverse,
    collections::BTreeMap,
    mem::{Discriminant, discriminant},
};

use lockstep_core::{
    Reason, State,
    budget::Budget,
    claim::Claim,
    daemon::Daemon,
    fleet::{self, NodeState, Survey},
    ledger::Ledger,
    names::DaemonSetRef,
    observed::Node,
    range::Version,
    revision::Revision,
    status::Status,
    window::closed_until,
};
use lockstep_proto::v1;

use super::{claim, node_state, reason, reasons, rollout, time};

/// How many nodes or reasons of a list a summary names.
const NAMED: usize = 5;
/// How many granted claims it shows, and how many queued ones.
const CLAIMS: usize = 10;

/// What keeps Lockstep from acting on a cluster.
pub fn hindrances(state: &State, status: &Status) -> Vec<v1::Reason> {
    reasons(status.cluster.iter().chain(&state.stored.frozen()))
}

/// The summary of the cluster with this name.
pub fn summary(cluster: &str, state: &State, status: &Status) -> v1::Summary {
    if !state.was_synced() {
        let reasons = reasons(status.cluster.first().or(Some(&lockstep_core::Reason::NotSynced)));
        return v1::Summary { cluster: cluster.into(), reasons, ..Default::default() };
    }
    let survey = Survey::new(state, status);
    let mut states = BTreeMap::from(NodeState::ALL.map(|state| (state, 0)));
    let mut causes = Causes::default();
    let mut kubelets: BTreeMap<&Version, u32> = BTreeMap::new();
    let mut sets: BTreeMap<&DaemonSetRef, Tally<'_>> = BTreeMap::new();
    for plan in state.stored.plans.values() {
        let tally = || Tally { plan: plan.name(), ..Tally::default() };
        sets.extend(plan.members.keys().map(|set| (set, tally())));
    }
    for seen in survey.nodes(fleet::ALL) {
        *states.entry(seen.state()).or_default() += 1;
        causes.count(seen.node, seen.causes());
    }
    for (node, nodes) in state.cohorts() {
        *kubelets.entry(&node.facts.kubelet_version).or_default() += nodes;
        for daemon in state.all_daemons(node) {
            sets.entry(&daemon.set.name).or_default().count(&daemon, nodes);
        }
    }

    let mut claims: Vec<&Claim> = state.stored.claims.values().collect();
    claims.sort_by_key(|claim| claim.serial);
    let (granted, queued): (Vec<_>, Vec<_>) = claims.into_iter().partition(|c| c.grant().is_some());
    let oldest = granted.iter().take(CLAIMS).chain(queued.iter().take(CLAIMS));
    let names = state.stored.rollout_names();
    let state_count = |(state, nodes)| v1::StateCount { state: node_state(state).into(), nodes };
    let kubelet_count = |(version, nodes): (&Version, u32)| v1::KubeletCount {
        kubelet_version: version.to_string(),
        nodes,
    };
    v1::Summary {
        cluster: cluster.into(),
        reasons: hindrances(state, status),
        nodes: state.nodes.len() as u32,
        states: states.into_iter().map(state_count).collect(),
        causes: causes.commonest_first(),
        kubelets: kubelets.into_iter().map(kubelet_count).collect(),
        daemon_sets: sets.into_iter().map(|(name, tally)| tally.finish(name)).collect(),
        budgets: budgets(state, status),
        queued_claims: queued.len() as u32,
        granted_claims: granted.len() as u32,
        claims: oldest.map(|open| claim(open, status)).collect(),
        rollouts: names.iter().filter_map(|name| rollout(name, state, status)).map(brief).collect(),
    }
}

/// The nodes that have each kind of reason, and the last one that was counted for it.
#[derive(Default)]
struct Causes<'a>(Vec<(Discriminant<Reason>, &'a str, v1::NodeGroup)>);

impl<'a> Causes<'a> {
    fn count(&mut self, node: &'a Node, causes: impl Iterator<Item = Cow<'a, Reason>>) {
        for cause in causes {
            let kind = discriminant(&*cause);
            let at = self.0.iter().position(|(known, ..)| *known == kind).unwrap_or_else(|| {
                let group = v1::NodeGroup { reason: Some(reason(&cause)), ..Default::default() };
                self.0.push((kind, "", group));
                self.0.len() - 1
            });
            let (_, last, group) = &mut self.0[at];
            if std::mem::replace(last, &node.name) != &*node.name {
                group.count += 1;
                group.nodes.extend((group.nodes.len() < NAMED).then(|| node.name.to_string()));
            }
        }
    }

    fn commonest_first(mut self) -> Vec<v1::NodeGroup> {
        self.0.sort_by_key(|(.., group)| Reverse(group.count));
        self.0.into_iter().map(|(.., group)| group).collect()
    }
}

/// A revision's name, after what sorts it by age. Those that are not stored come last.
type RevisionKey<'a> = (u32, &'a str);

/// The figures of one DaemonSet.
#[derive(Default)]
struct Tally<'a> {
    plan: &'a str,
    revisions: BTreeMap<RevisionKey<'a>, v1::RevisionCount>,
    skew: BTreeMap<(&'a Version, RevisionKey<'a>), v1::SkewCell>,
}

impl<'a> Tally<'a> {
    fn count(&mut self, daemon: &Daemon<'a>, nodes: u32) {
        let (name, revision) = daemon.running().unwrap_or_default();
        let planned = daemon.planned_revision();
        if let Some(planned) = planned {
            self.row(planned.name(), Some(planned)).1.planned += nodes;
        }
        let (key, row) = self.row(name, revision);
        row.nodes += nodes;
        row.ready += nodes * u32::from(daemon.pod().is_some_and(|pod| pod.is_ready()));
        let kubelet = &daemon.node.facts.kubelet_version;
        let cell = self.skew.entry((kubelet, key)).or_insert_with(|| v1::SkewCell {
            kubelet_version: kubelet.to_string(),
            revision: name.into(),
            ..Default::default()
        });
        cell.nodes += nodes;
        cell.off_plan += nodes * u32::from(planned.is_none_or(|planned| planned.name() != name));
    }

    fn row(
        &mut self,
        name: &'a str,
        revision: Option<&Revision>,
    ) -> (RevisionKey<'a>, &mut v1::RevisionCount) {
        let key = (revision.map_or(u32::MAX, |revision| revision.serial), name);
        let row = self.revisions.entry(key).or_insert_with(|| v1::RevisionCount {
            revision: name.into(),
            images: revision.map_or_default(|r| r.template.images.clone()),
            ..Default::default()
        });
        (key, row)
    }

    fn finish(self, name: &DaemonSetRef) -> v1::DaemonSetSummary {
        v1::DaemonSetSummary {
            daemon_set: name.to_string(),
            plan: self.plan.into(),
            nodes: self.revisions.values().map(|row| row.nodes).sum(),
            ready: self.revisions.values().map(|row| row.ready).sum(),
            as_planned: self.skew.values().map(|cell| cell.nodes - cell.off_plan).sum(),
            revisions: self.revisions.into_values().collect(),
            skew: self.skew.into_values().collect(),
        }
    }
}

/// How much of a budget is in use.
pub fn budget_status(budget: &Budget, ledger: &Ledger) -> v1::BudgetStatus {
    let usage = ledger.usage(&budget.name);
    let domains = usage.domains.iter().filter(|_| budget.topology.is_some());
    v1::BudgetStatus {
        nodes: usage.nodes,
        disrupted: usage.disrupted.len() as u32,
        disrupted_limit: usage.limit(budget.max_disrupted),
        down: usage.down.len() as u32,
        down_limit: usage.limit(budget.max_down),
        domains: domains.map(|(domain, nodes)| (domain.clone(), nodes.len() as u32)).collect(),
        open_time: closed_until(&budget.windows, jiff::Timestamp::now()).map(time),
    }
}

fn budgets(state: &State, status: &Status) -> Vec<v1::BudgetUse> {
    let ledger =
        status.ledger.as_ref().map_or_else(|| Cow::Owned(Ledger::count(state)), Cow::Borrowed);
    let fallback = Budget::default();
    // With no node, it refuses nothing, whatever was granted under it.
    let is_used = |budget: &&Budget| ledger.usage(&budget.name).nodes > 0;
    let shown = |budget: &Budget| {
        let status = budget_status(budget, &ledger);
        v1::BudgetUse {
            name: budget.name.to_string(),
            nodes: status.nodes,
            disrupted: status.disrupted,
            max_disrupted: status.disrupted_limit,
            down: status.down,
            max_down: status.down_limit,
            domains: status.domains,
        }
    };
    let all = state.stored.budgets.applied.iter().chain(Some(&fallback).filter(is_used));
    let mut all: Vec<_> = all.map(shown).collect();
    all.sort_by(|a, b| a.name.cmp(&b.name));
    all
}

fn brief(mut rollout: v1::Rollout) -> v1::Rollout {
    rollout.waiting.iter_mut().for_each(|group| group.nodes.truncate(NAMED));
    rollout.unavailable.iter_mut().for_each(|group| group.nodes.truncate(NAMED));
    rollout.reasons.truncate(NAMED);
    rollout.warnings.truncate(NAMED);
    rollout.set_aside.clear();
    rollout
}
