//! How each node stands. Summaries, maps, lists and metrics all take that from here.

mod cohorts;
mod filter;
mod labels;

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashMap},
    ops::Bound,
    sync::Arc,
};

use cohorts::Cohort;
pub(crate) use cohorts::Cohorts;
pub use filter::{Glance, NodeFilter, label_selector};
pub(crate) use labels::LabelUse;

use crate::{
    Reason, State,
    claim::Claim,
    daemon::Daemon,
    names::{ABANDONED_ANNOTATION, DaemonSetRef, NodeName, PlanName},
    observed::{Health, Node, Pod},
    plan::{Charge, Planned},
    revision::Revision,
    status::Status,
};

/// A range of nodes' names.
pub type Names<'a> = (Bound<&'a str>, Bound<&'a str>);

/// That of every name.
pub const ALL: Names<'static> = (Bound::Unbounded, Bound::Unbounded);

/// How a node stands, in one word. It is in the first of these that fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum NodeState {
    /// Its update or upgrade failed, or a managed pod is failing while it is in service.
    Failing,
    /// A claim on it has been granted.
    Claimed,
    /// A rollout is replacing its pods.
    Updating,
    /// Someone else is working on it, or it is shutting down.
    Maintenance,
    /// It is not Ready.
    NotReady,
    /// No rule matches it, for a DaemonSet that belongs on it.
    Unplanned,
    /// A managed pod is kept from being scheduled, or it still has a startup taint.
    Gated,
    /// A managed DaemonSet has no ready pod on it.
    Degraded,
    /// It is healthy, and a rollout or a queued claim has yet to reach it.
    Waiting,
    /// It is as planned, and waits for nothing.
    UpToDate,
}

impl NodeState {
    /// Every state, in order.
    pub const ALL: [Self; 10] = [
        Self::Failing,
        Self::Claimed,
        Self::Updating,
        Self::Maintenance,
        Self::NotReady,
        Self::Unplanned,
        Self::Gated,
        Self::Degraded,
        Self::Waiting,
        Self::UpToDate,
    ];
}

/// A cluster's state and status, arranged for questions about many nodes.
#[derive(Debug)]
pub struct Survey<'a> {
    /// The state.
    pub state: &'a State,
    /// The outcome of the last pass.
    pub status: &'a Status,
    claims: BTreeMap<&'a NodeName, Vec<&'a Claim>>,
}

impl<'a> Survey<'a> {
    /// Its cost grows with the open claims, not with the nodes.
    pub fn new(state: &'a State, status: &'a Status) -> Self {
        let mut claims: BTreeMap<_, Vec<&Claim>> = BTreeMap::new();
        for claim in state.stored.claims.values() {
            claims.entry(&claim.node).or_default().push(claim);
        }
        claims.values_mut().for_each(|on_node| on_node.sort_by_key(|claim| claim.serial));
        Self { state, status, claims }
    }

    /// How one node stands.
    pub fn node(&'a self, node: &'a Node) -> Seen<'a> {
        self.see(node, Portrait::of(self.state, node))
    }

    /// How the nodes with these names stand, in order. It looks at one node of each cohort.
    pub fn nodes(&'a self, names: Names<'_>) -> impl Iterator<Item = Seen<'a>> + use<'a> {
        self.see_all(self.state.nodes_with_cohorts(names))
    }

    /// Those of them that pass `filter`.
    pub fn passing(
        &'a self,
        names: Names<'_>,
        filter: &'a NodeFilter,
    ) -> impl Iterator<Item = Seen<'a>> + use<'a> {
        let nodes = self.state.nodes_with_cohorts(names);
        let selected = nodes.filter(|(node, _)| filter.selects(&node.name, &node.facts));
        self.see_all(selected).filter(|seen| filter.accepts(&seen.glance()))
    }

    fn see_all(
        &'a self,
        nodes: impl Iterator<Item = (&'a Node, Cohort)>,
    ) -> impl Iterator<Item = Seen<'a>> {
        let mut portraits = HashMap::new();
        nodes.map(move |(node, cohort)| {
            let portrait =
                portraits.entry(cohort).or_insert_with(|| Portrait::of(self.state, node));
            self.see(node, portrait.clone())
        })
    }

    fn see(&'a self, node: &'a Node, portrait: Portrait) -> Seen<'a> {
        let rollouts = self.status.rollouts.values();
        Seen {
            node,
            claims: self.claims.get(&node.name).map_or(&[], Vec::as_slice),
            waits: rollouts.filter_map(|rollout| rollout.waits.get(&node.name)).collect(),
            gated: self.status.gated.get(&node.name),
            portrait,
            status: self.status,
        }
    }
}

/// One daemon of a node.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Running {
    plan: PlanName,
    daemon_set: DaemonSetRef,
    /// The name of the revision that it runs.
    revision: Option<Arc<str>>,
}

/// What the nodes of a cohort have in common.
#[derive(Clone, Debug)]
struct Portrait {
    /// Their state, claims and the last pass apart.
    state: NodeState,
    daemons: Arc<[Running]>,
}

impl Portrait {
    fn of(state: &State, node: &Node) -> Self {
        let daemons: Vec<_> = state.all_daemons(node).collect();
        let running = daemons.iter().map(|daemon| Running {
            plan: daemon.plan.name().clone(),
            daemon_set: daemon.set.name.clone(),
            revision: daemon.running().map(|(name, _)| name.into()),
        });
        Self { state: own_state(state, node, &daemons), daemons: running.collect() }
    }
}

fn own_state(state: &State, node: &Node, daemons: &[Daemon<'_>]) -> NodeState {
    let plans = || state.stored.plans.values();
    let has_pod = |test: fn(&Health) -> bool| {
        daemons.iter().flat_map(|daemon| daemon.pods).any(|pod| test(&pod.health))
    };
    let is_away = node.absence().is_some()
        || plans().any(|plan| plan.newest.spec.rollout.absence(node).is_some());
    let mut slots = plans().filter_map(|plan| plan.slots.get(&node.name));
    if is_away {
        NodeState::Maintenance
    // A pod that a rollout is replacing may be failing, and the very thing that it mends.
    } else if slots.any(|slot| slot.charge != Charge::Aside) {
        NodeState::Updating
    } else if node.ready && has_pod(|health| matches!(health, Health::Failing(_))) {
        NodeState::Failing
    } else if node.cordoned {
        NodeState::Maintenance
    } else if !node.ready {
        NodeState::NotReady
    } else if daemons.iter().any(|daemon| matches!(daemon.planned, Planned::Unplanned)) {
        NodeState::Unplanned
    } else if has_pod(|health| *health == Health::Gated) {
        NodeState::Gated
    } else if daemons.iter().any(|daemon| !daemon.pods.iter().any(Pod::is_ready)) {
        NodeState::Degraded
    } else {
        NodeState::UpToDate
    }
}

/// One node, with what claims and the last pass say of it.
#[derive(Debug)]
pub struct Seen<'a> {
    /// The node.
    pub node: &'a Node,
    /// The open claims on it, oldest first.
    pub claims: &'a [&'a Claim],
    waits: Vec<&'a Reason>,
    gated: Option<&'a Reason>,
    portrait: Portrait,
    status: &'a Status,
}

impl<'a> Seen<'a> {
    /// How it stands.
    pub fn state(&self) -> NodeState {
        if self.waits.iter().any(|wait| wait.is_failure()) {
            NodeState::Failing
        } else if self.claims.iter().any(|claim| claim.grant().is_some()) {
            NodeState::Claimed
        } else if self.gated.is_some() {
            self.portrait.state.min(NodeState::Gated)
        } else if !self.waits.is_empty() || !self.claims.is_empty() {
            self.portrait.state.min(NodeState::Waiting)
        } else {
            self.portrait.state
        }
    }

    /// What the plans and node upgrades wait for on it, and what it was left with.
    pub fn reasons(&self) -> impl Iterator<Item = Cow<'a, Reason>> {
        let abandoned = self.node.annotations.get(ABANDONED_ANNOTATION).cloned();
        let left_cordoned = abandoned.map(|claim| Cow::Owned(Reason::LeftCordoned { claim }));
        let waits = self.waits.iter().copied().map(Cow::Borrowed);
        waits.chain(left_cordoned).chain(self.gated.map(Cow::Borrowed))
    }

    /// Those, and what its claims wait for.
    pub fn causes(&self) -> impl Iterator<Item = Cow<'a, Reason>> {
        let of_claims = self.claims.iter().filter_map(|claim| self.status.claims.get(&claim.id));
        self.reasons().chain(of_claims.flatten().map(Cow::Borrowed))
    }

    /// The name of the revision that it runs of a DaemonSet.
    pub fn revision(&self, daemon_set: &str) -> Option<Arc<str>> {
        let mut daemons = self.portrait.daemons.iter();
        daemons.find(|daemon| *daemon.daemon_set == *daemon_set)?.revision.clone()
    }
}

impl<'a> Daemon<'a> {
    /// The pod that stands for it: the healthiest, when there are two.
    pub fn pod(&self) -> Option<&'a Pod> {
        self.pods.iter().max_by_key(|pod| (pod.is_ready(), pod.is_live()))
    }

    /// What that pod runs: the revision's name, and the revision if it is stored.
    pub fn running(&self) -> Option<(&'a str, Option<&'a Revision>)> {
        // A gated pod has the present template, and runs nothing.
        let pod = self.pod().filter(|pod| pod.health != Health::Gated)?;
        let revision = self.catalog.of(pod);
        Some((revision.map_or(&*pod.hash, Revision::name), revision))
    }

    /// What is planned for the node.
    pub fn planned_revision(&self) -> Option<&'a Revision> {
        self.catalog.get(self.planned.revision()?)
    }
}
