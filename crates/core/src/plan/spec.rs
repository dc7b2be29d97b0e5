//! Plans and hotfixes as their authors wrote them.

use super::Rules;
use crate::{
    hand_over::HandOver,
    names::{DaemonSetRef, PlanName, RevisionId},
    policy::RolloutPolicy,
    selector::{Facts, NodeSelector},
};

/// The rules of one DaemonSet, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DaemonRules {
    /// The DaemonSet.
    pub daemon_set: DaemonSetRef,
    /// The first that matches wins.
    pub rules: Rules,
    /// The DaemonSets that must be available on a node before its pod there is replaced.
    pub after: Vec<DaemonSetRef>,
    /// How its pods are replaced.
    pub hand_over: HandOver,
}

impl DaemonRules {
    /// The position of the rule that wins a node with these facts.
    pub fn winner(&self, facts: &Facts) -> Option<usize> {
        self.rules.winner(facts)
    }
}

/// A plan.
#[derive(Clone, Debug, PartialEq)]
pub struct PlanSpec {
    /// Its name.
    pub name: PlanName,
    /// Its DaemonSets.
    pub daemons: Vec<DaemonRules>,
    /// Its pace, phases and failure rules.
    pub rollout: RolloutPolicy,
    /// What keeps workloads off a new node until its daemons are available.
    pub startup_taint: Option<StartupTaint>,
}

/// A taint that goes when a node's daemons are available.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct StartupTaint {
    /// Its key.
    pub key: String,
    /// Whether the webhook adds it to a node that registers without.
    pub add_to_new_nodes: bool,
}

impl PlanSpec {
    /// The rules of one DaemonSet.
    pub fn rules(&self, set: &DaemonSetRef) -> Option<&DaemonRules> {
        self.daemons.iter().find(|daemon| daemon.daemon_set == *set)
    }

    /// The position of a DaemonSet that can never go, since `after` leads round in a circle.
    pub fn circular(&self) -> Option<usize> {
        let mut waiting: Vec<_> = self.daemons.iter().enumerate().collect();
        loop {
            let before: Vec<_> = waiting.iter().map(|(_, daemon)| &daemon.daemon_set).collect();
            waiting.retain(|(_, daemon)| daemon.after.iter().any(|set| before.contains(&set)));
            if waiting.len() == before.len() {
                return waiting.first().map(|(at, _)| *at);
            }
        }
    }
}

/// A rule that comes before those of every version of a plan.
#[derive(Clone, Debug, PartialEq)]
pub struct Hotfix {
    /// Its name.
    pub name: String,
    /// The DaemonSet.
    pub daemon_set: DaemonSetRef,
    /// The nodes that it matches.
    pub selector: NodeSelector,
    /// The revision, as it was resolved when the hotfix was applied.
    pub revision: RevisionId,
}

impl Eq for Hotfix {}
