//! Counts of the nodes, kept up as events come, so that a pass costs as much as is happening and
//! not as much as the cluster is large.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use crate::{
    State,
    ledger::Ledger,
    names::{NodeName, PlanName},
    observed::Node,
    plan::Plan,
};

/// What a node that a plan has nothing to do for adds to that plan's status.
#[derive(Clone, Copy, Debug)]
struct Rest {
    has_daemons: bool,
    phase: Option<usize>,
}

/// The sum of that, over some nodes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Resting {
    /// Those that have a daemon.
    pub done: u32,
    /// How many each phase has changed.
    pub entered: BTreeMap<usize, u32>,
}

impl Resting {
    fn count(&mut self, rest: Rest, by: i32) {
        let done = Some(&mut self.done).filter(|_| rest.has_daemons);
        let entered = rest.phase.map(|phase| self.entered.entry(phase).or_default());
        done.into_iter().chain(entered).for_each(|n| *n = n.saturating_add_signed(by));
    }
}

/// One plan's nodes, whether they exist or are only recorded.
#[derive(Clone, Debug, Default)]
struct Roll {
    restless: BTreeSet<NodeName>,
    at_rest: HashMap<NodeName, Rest>,
    resting: Resting,
}

impl Roll {
    fn recount(&mut self, state: &State, plan: &Plan, name: &NodeName) {
        let node = state.nodes.get(name);
        if let Some(rest) = self.at_rest.remove(name) {
            self.resting.count(rest, -1);
        }
        if let Some(rest) = node.and_then(|node| rest(state, plan, node)) {
            self.restless.remove(name);
            self.at_rest.insert(name.clone(), rest);
            self.resting.count(rest, 1);
        } else if node.is_some() || plan.follows.contains_key(name) {
            self.restless.insert(name.clone());
        } else {
            self.restless.remove(name);
        }
    }
}

/// Whether a pass would find `node` done and do nothing for it, claims apart. To say no is always
/// safe. The simulation checks each yes against a pass that visits every node.
fn rest(state: &State, plan: &Plan, node: &Node) -> Option<Rest> {
    let place = plan.follows.get(&node.name)?.place;
    let is_watched = place.phase.is_some() && plan.newest.rollout.finished_at.is_none();
    if place.version != plan.number() || is_watched || plan.slots.contains_key(&node.name) {
        return None;
    }
    let mut has_daemons = false;
    for mut daemon in state.daemons(plan, node, place.version) {
        (daemon.stopped_by, has_daemons) = (None, true);
        if !node.ready || daemon.revision().is_err() || daemon.serving(None).is_err() {
            return None;
        }
    }
    Some(Rest { has_daemons, phase: place.phase })
}

/// All of it follows from the rest of the state.
#[derive(Clone, Debug, Default)]
pub(crate) struct Census {
    rolls: BTreeMap<PlanName, Roll>,
    /// The budgets, without the claims.
    pub ledger: Ledger,
    /// The nodes that bear a mark of ours.
    pub marked: BTreeSet<NodeName>,
}

impl Census {
    fn add(&mut self, state: &State, node: &Node) {
        self.ledger.add(node, &state.stored.budgets);
        self.marked.extend(node.is_marked().then(|| node.name.clone()));
    }

    /// The nodes that a pass over `plan` has to visit, with `claimed` among them, and the sum of
    /// the others.
    pub fn split<'a>(
        &'a self,
        plan: &Plan,
        claimed: impl Iterator<Item = &'a NodeName>,
    ) -> (Vec<&'a NodeName>, Resting) {
        let Some(roll) = self.rolls.get(plan.name()) else { return Default::default() };
        let (mut names, mut resting) = (Vec::from_iter(&roll.restless), roll.resting.clone());
        for (name, rest) in claimed.filter_map(|name| roll.at_rest.get_key_value(name)) {
            resting.count(*rest, -1);
            names.push(name);
        }
        if names.len() > roll.restless.len() {
            names.sort();
        }
        (names, resting)
    }
}

impl State {
    /// After a change that may concern every node.
    pub(crate) fn take_census(&mut self) {
        let mut census = Census::default();
        self.nodes.values().for_each(|node| census.add(self, node));
        for (name, plan) in &self.stored.plans {
            let roll = census.rolls.entry(name.clone()).or_default();
            let gone = plan.follows.keys().filter(|node| !self.nodes.contains_key(*node));
            self.nodes.keys().chain(gone).for_each(|node| roll.recount(self, plan, node));
        }
        self.census = census;
    }

    /// After a change to the pods of one node, or to what is recorded of it.
    pub(crate) fn recount(&mut self, node: &NodeName) {
        let mut rolls = std::mem::take(&mut self.census.rolls);
        for (roll, plan) in rolls.values_mut().zip(self.stored.plans.values()) {
            roll.recount(self, plan, node);
        }
        self.census.rolls = rolls;
    }

    /// After a change to a Node, which was `before`.
    pub(crate) fn recount_node(&mut self, name: &NodeName, before: Option<Node>) {
        let mut census = std::mem::take(&mut self.census);
        if let Some(before) = before {
            census.ledger.remove(&before, &self.stored.budgets);
            census.marked.remove(name);
        }
        self.nodes.get(name).into_iter().for_each(|node| census.add(self, node));
        self.census = census;
        self.recount(name);
    }

    /// The same state counted afresh, with every node to be visited. It has to decide the same.
    pub fn with_no_node_at_rest(&self) -> Self {
        let mut state = self.clone();
        state.take_census();
        for roll in state.census.rolls.values_mut() {
            roll.restless.extend(std::mem::take(&mut roll.at_rest).into_keys());
            roll.resting = Resting::default();
        }
        state
    }
}
