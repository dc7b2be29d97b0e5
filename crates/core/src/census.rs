//! Counts of the nodes, kept up as events come, so that a pass costs as much as is happening and
//! not as much as the cluster is large.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{
    Reason, State,
    fleet::{Cohorts, LabelUse},
    ledger::Ledger,
    names::{DaemonSetRef, NodeName, PlanName},
    observed::Node,
    plan::{Plan, Version},
    rollout::Place,
    stored::Stored,
    upgrade::Upgrade,
};

/// A node with no slot, whose daemons are ready and as its version plans them.
#[derive(Clone, Debug)]
pub(crate) struct Calm {
    pub place: Place,
    pub has_daemons: bool,
    /// The DaemonSets whose pod the newest version changes.
    pub changing: Vec<DaemonSetRef>,
}

impl Calm {
    /// Claims apart. To say no is always safe, and the simulation checks each yes against a pass
    /// that looks at every daemon.
    fn of(state: &State, plan: &Plan, node: &Node) -> Option<Self> {
        let place = plan.follows.get(&node.name)?.place;
        if plan.slots.contains_key(&node.name) {
            return None;
        }
        let mut calm = Self { place, has_daemons: false, changing: Vec::new() };
        for mut daemon in state.daemons(plan, node, place.version) {
            (daemon.stopped_by, calm.has_daemons) = (None, true);
            if !node.ready || daemon.revision().is_err() || daemon.serving(None).is_err() {
                return None;
            }
            if place.version != plan.number() && daemon.change(None).is_some() {
                calm.changing.push(daemon.set.name.clone());
            }
        }
        Some(calm)
    }

    /// Whether a pass would only count it.
    fn is_at_rest(&self, plan: &Plan) -> bool {
        let is_watched = self.place.phase.is_some() && plan.newest.rollout.finished_at.is_none();
        self.place.version == plan.number() && !is_watched
    }
}

/// What the nodes at rest add to a plan's status.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resting {
    /// Those that have a daemon.
    pub done: u32,
    /// How many each phase has changed.
    pub entered: BTreeMap<usize, u32>,
}

impl Resting {
    fn count(&mut self, calm: &Calm, by: i32) {
        let done = calm.has_daemons.then_some(&mut self.done);
        let entered = calm.place.phase.map(|phase| self.entered.entry(phase).or_default());
        done.into_iter().chain(entered).for_each(|n| *n = n.saturating_add_signed(by));
    }
}

/// One plan's nodes, whether they exist or are only recorded.
#[derive(Clone, Debug, Default)]
struct Roll {
    restless: BTreeMap<NodeName, Option<Calm>>,
    at_rest: HashMap<NodeName, Calm>,
    resting: Resting,
}

impl Roll {
    fn recount(&mut self, state: &State, plan: &Plan, name: &NodeName) {
        let node = state.nodes.get(name);
        if let Some(calm) = self.at_rest.remove(name) {
            self.resting.count(&calm, -1);
        }
        match node.and_then(|node| Calm::of(state, plan, node)) {
            Some(calm) if calm.is_at_rest(plan) => {
                self.restless.remove(name);
                self.resting.count(&calm, 1);
                self.at_rest.insert(name.clone(), calm);
            }
            None if node.is_none() && !plan.follows.contains_key(name) => {
                self.restless.remove(name);
            }
            calm => _ = self.restless.insert(name.clone(), calm),
        }
    }
}

/// All of it follows from the rest of the state.
#[derive(Clone, Debug, Default)]
pub(crate) struct Census {
    rolls: BTreeMap<PlanName, Roll>,
    /// For each node upgrade, the nodes that the plans don't allow to reach its target.
    barred: BTreeMap<PlanName, HashMap<NodeName, Reason>>,
    /// The budgets, without the claims.
    pub ledger: Ledger,
    /// The nodes that bear a mark of ours.
    pub marked: BTreeSet<NodeName>,
    pub cohorts: Cohorts,
}

impl Census {
    fn add(&mut self, state: &State, node: &Node) {
        self.ledger.add(node, &state.stored.budgets);
        self.marked.extend(node.is_marked().then(|| node.name.clone()));
    }

    fn recount(&mut self, state: &State, name: &NodeName) {
        self.cohorts.recount(state, name);
        for (roll, plan) in self.rolls.values_mut().zip(state.stored.plans.values()) {
            roll.recount(state, plan, name);
        }
        for (barred, upgrade) in self.barred.values_mut().zip(state.stored.upgrades.values()) {
            let short = state.nodes.get(name).filter(|node| upgrade.falls_short(node));
            let obstacles = short.map(|node| state.target_obstacles(node, &upgrade.spec.target));
            match obstacles.into_iter().flatten().next() {
                Some(obstacle) => barred.insert(name.clone(), obstacle),
                None => barred.remove(name),
            };
        }
    }

    /// The first of [`State::target_obstacles`], for a node that falls short of `upgrade`.
    pub fn target_obstacle(&self, upgrade: &Upgrade, node: &NodeName) -> Option<&Reason> {
        self.barred.get(&upgrade.spec.name)?.get(node)
    }

    /// The nodes that a pass over `plan` has to visit, with `claimed` among them, and the sum of
    /// the others.
    pub fn split<'a>(
        &'a self,
        plan: &Plan,
        claimed: impl Iterator<Item = &'a NodeName>,
    ) -> (Vec<(&'a NodeName, Option<&'a Calm>)>, Resting) {
        let Some(roll) = self.rolls.get(plan.name()) else { return Default::default() };
        let mut names: Vec<_> =
            roll.restless.iter().map(|(name, it)| (name, it.as_ref())).collect();
        let mut resting = roll.resting.clone();
        for (name, calm) in claimed.filter_map(|name| roll.at_rest.get_key_value(name)) {
            resting.count(calm, -1);
            names.push((name, None));
        }
        if names.len() > roll.restless.len() {
            names.sort_by_key(|(name, _)| *name);
        }
        (names, resting)
    }
}

/// Whether one census does for both, as when they differ only in claims or in people's orders.
pub(crate) fn count_alike(one: &Stored, other: &Stored) -> bool {
    fn of_version(version: &Version) -> impl PartialEq {
        let Version { spec, meaning, rollout } = version;
        (spec, meaning, rollout.number, rollout.finished_at.is_some())
    }
    fn of_plan(plan: &Plan) -> impl PartialEq {
        let Plan { newest: _, earlier: _, paused_by: _, members, hotfixes, follows, slots } = plan;
        (plan.versions().map(of_version).collect::<Vec<_>>(), members, hotfixes, follows, slots)
    }
    fn of(stored: &Stored) -> impl PartialEq {
        let plans: Vec<_> = stored.plans.values().map(of_plan).collect();
        let upgrades: Vec<_> = stored.upgrades.values().map(|upgrade| &upgrade.spec).collect();
        (plans, upgrades, &stored.catalogs, &stored.budgets)
    }
    of(one) == of(other)
}

impl State {
    /// After a change that may concern every node.
    pub(crate) fn take_census(&mut self) {
        let Stored { plans, upgrades, .. } = &self.stored;
        let mut census = Census {
            rolls: plans.keys().map(|name| (name.clone(), Roll::default())).collect(),
            barred: upgrades.keys().map(|name| (name.clone(), HashMap::new())).collect(),
            cohorts: Cohorts::new(&self.stored),
            ..Census::default()
        };
        self.nodes.values().for_each(|node| census.add(self, node));
        let recorded = plans.values().flat_map(|plan| plan.follows.keys());
        let gone = recorded.filter(|node| !self.nodes.contains_key(*node));
        self.nodes.keys().chain(gone).for_each(|node| census.recount(self, node));
        self.census = census;
    }

    /// After a change to the pods of one node, or to what is recorded of it.
    pub(crate) fn recount(&mut self, node: &NodeName) {
        let mut census = std::mem::take(&mut self.census);
        census.recount(self, node);
        self.census = census;
    }

    /// After a change to a Node, which was `before`.
    pub(crate) fn recount_node(&mut self, name: &NodeName, before: Option<Node>) {
        let mut census = std::mem::take(&mut self.census);
        if let Some(before) = before {
            census.ledger.remove(&before, &self.stored.budgets);
            census.marked.remove(name);
            self.label_use.remove(&before);
        }
        if let Some(node) = self.nodes.get(name) {
            census.add(self, node);
            self.label_use.add(node);
        }
        census.recount(self, name);
        self.census = census;
    }

    /// The same state counted afresh, with every daemon to be looked at. It has to decide and
    /// report the same.
    pub fn with_no_node_calm(&self) -> Self {
        let mut state = self.clone();
        state.take_census();
        state.census.cohorts.disband();
        state.label_use = LabelUse::count(state.nodes.values());
        for roll in state.census.rolls.values_mut() {
            let names = roll.restless.keys().chain(roll.at_rest.keys());
            let restless = names.map(|name| (name.clone(), None)).collect();
            *roll = Roll { restless, ..Roll::default() };
        }
        state
    }
}
