//! How much of each budget is in use, and whether one more claim fits.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    Reason, State,
    amount::Amount,
    budget::{Budget, Budgets, Seat},
    names::{BudgetName, ClaimId, NodeName},
    observed::Node,
    reason::some_of,
    window::closed_until,
};

/// How much of one budget is in use.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The nodes that it selects.
    pub nodes: u32,
    /// Those that are claimed.
    pub disrupted: BTreeSet<NodeName>,
    /// Those, and the others that are down.
    pub down: BTreeSet<NodeName>,
    /// The claimed nodes of each domain that has some.
    pub domains: BTreeMap<String, BTreeSet<NodeName>>,
    domain_sizes: BTreeMap<String, u32>,
}

impl Usage {
    /// How many nodes a limit of the budget comes to. A claim can outlast the last of its nodes.
    pub fn limit(&self, amount: Amount) -> u32 {
        amount.of(self.nodes.max(1))
    }
}

/// The use of every budget.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ledger {
    budgets: BTreeMap<BudgetName, Usage>,
    unused: Usage,
}

impl Ledger {
    /// Counts the nodes and claims in `state`.
    pub fn count(state: &State) -> Self {
        Self::count_without(state, &[])
    }

    /// The same, as if these claims had ended.
    pub(crate) fn count_without(state: &State, ended: &[ClaimId]) -> Self {
        let (mut ledger, budgets) = (state.census.ledger.clone(), &state.stored.budgets);
        for claim in state.stored.claims.values().filter(|claim| !ended.contains(&claim.id)) {
            let Some(grant) = claim.grant() else { continue };
            let present = state.nodes.get(&claim.node).map_or_default(|n| budgets.seats(n));
            // The work may delete the node, or change the facts that a budget selects it by.
            let is_left = |seat: &&Seat| present.iter().all(|now| now.budget != seat.budget);
            ledger.charge(&claim.node, grant.seats.iter().filter(is_left).chain(&present));
        }
        ledger
    }

    /// Counts a node, apart from any claim on it.
    pub(crate) fn add(&mut self, node: &Node, budgets: &Budgets) {
        let seats = budgets.seats(node);
        // A cordon that outlived its claim disrupts until it has been lifted.
        if node.cordoned_for().is_some() {
            self.charge(&node.name, &seats);
        }
        for Seat { budget, domain } in seats {
            let usage = self.budgets.entry(budget).or_default();
            usage.nodes += 1;
            *usage.domain_sizes.entry(domain).or_default() += 1;
            if node.is_down() {
                usage.down.insert(node.name.clone());
            }
        }
    }

    /// Undoes [`Self::add`], and leaves nothing empty behind.
    pub(crate) fn remove(&mut self, node: &Node, budgets: &Budgets) {
        for Seat { budget, domain } in budgets.seats(node) {
            let Some(usage) = self.budgets.get_mut(&budget) else { continue };
            usage.nodes -= 1;
            usage.disrupted.remove(&node.name);
            usage.down.remove(&node.name);
            if let Entry::Occupied(mut nodes) = usage.domains.entry(domain.clone())
                && nodes.get_mut().remove(&node.name)
                && nodes.get().is_empty()
            {
                nodes.remove();
            }
            match usage.domain_sizes.get_mut(&domain) {
                Some(size) if *size > 1 => *size -= 1,
                _ => _ = usage.domain_sizes.remove(&domain),
            }
            if usage.nodes == 0 {
                self.budgets.remove(&budget);
            }
        }
    }

    /// The use of one budget.
    pub fn usage(&self, budget: &BudgetName) -> &Usage {
        self.budgets.get(budget).unwrap_or(&self.unused)
    }

    /// Counts a claim on `node` in these seats.
    pub fn charge<'a>(&mut self, node: &NodeName, seats: impl IntoIterator<Item = &'a Seat>) {
        for Seat { budget, domain } in seats {
            let usage = self.budgets.entry(budget.clone()).or_default();
            usage.disrupted.insert(node.clone());
            usage.down.insert(node.clone());
            usage.domains.entry(domain.clone()).or_default().insert(node.clone());
        }
    }

    /// Why `limits` do not allow a claim on `node` now.
    pub fn refusal(&self, limits: &Budget, node: &Node, now: Timestamp) -> Option<Reason> {
        let (usage, budget) = (self.usage(&limits.name), limits.name.clone());
        let is_full = |used: &BTreeSet<NodeName>, limit: u32| {
            used.len() - usize::from(used.contains(&node.name)) >= limit as usize
        };
        if let Some(opens) = closed_until(&limits.windows, now) {
            return Some(Reason::OutsideWindow { of: format!("the budget {budget}"), opens });
        }
        let limit = usage.limit(limits.max_disrupted);
        if is_full(&usage.disrupted, limit) {
            return Some(Reason::BudgetFull { budget, limit, nodes: some_of(&usage.disrupted) });
        }
        let limit = usage.limit(limits.max_down);
        // To claim a node that is down already takes nothing more away, so repair is possible.
        if !usage.down.contains(&node.name) && is_full(&usage.down, limit) {
            return Some(Reason::TooManyDown { budget, limit, nodes: some_of(&usage.down) });
        }
        let (topology, domain) = (limits.topology.as_ref()?, limits.seat(node).domain);
        let others = usage.domains.keys().filter(|other| **other != domain).collect::<Vec<_>>();
        if let Some(limit) = topology.max_domains.filter(|&limit| others.len() >= limit as usize) {
            return Some(Reason::TooManyDomains { budget, limit, domains: some_of(others) });
        }
        let size = usage.domain_sizes.get(&domain).copied().unwrap_or_default();
        let limit = topology.max_per_domain?.of(size);
        let claimed = usage.domains.get(&domain).unwrap_or(&self.unused.disrupted);
        is_full(claimed, limit).then(|| Reason::DomainFull {
            budget,
            domain,
            limit,
            nodes: some_of(claimed),
        })
    }
}
