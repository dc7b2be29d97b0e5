//! A rollout whose steps are claims.

use std::collections::BTreeMap;

use crate::{
    claim::{Claim, Target},
    names::{ClaimId, NodeName, PlanName},
    observed::Node,
    policy::RolloutPolicy,
    rollout::{Entry, History, Place, Rollout},
    selector::NodeSelector,
    write::Write,
};

/// A node upgrade as its author wrote it.
#[derive(Clone, Debug, PartialEq)]
pub struct UpgradeSpec {
    /// Its name, which no plan has.
    pub name: PlanName,
    /// Its nodes.
    pub selector: NodeSelector,
    /// What they are to become.
    pub target: Target,
    /// Its phases and failure rules.
    pub rollout: RolloutPolicy,
}

/// A node upgrade, with all that is recorded of it.
#[derive(Clone, Debug, PartialEq)]
pub struct Upgrade {
    /// Its newest version.
    pub spec: UpgradeSpec,
    /// The rollout of that version.
    pub rollout: Rollout,
    /// The versions before it, oldest first.
    pub earlier: Vec<(UpgradeSpec, Rollout)>,
    /// Who paused it.
    pub paused_by: Option<String>,
    /// The nodes that have been granted to it.
    pub places: BTreeMap<NodeName, Place>,
}

impl Upgrade {
    /// Its versions.
    pub fn history(&self) -> History<'_> {
        fn entry<'a>(spec: &'a UpgradeSpec, rollout: &'a Rollout) -> Entry<'a> {
            Entry { rollout, policy: &spec.rollout, is_rollback: false }
        }
        History {
            newest: entry(&self.spec, &self.rollout),
            earlier: self.earlier.iter().map(|(spec, rollout)| entry(spec, rollout)).collect(),
            paused_by: self.paused_by.as_deref(),
            deleted: None,
        }
    }

    /// The place of a node that has entered the present rollout.
    pub fn place(&self, node: &str) -> Option<Place> {
        self.places.get(node).copied().filter(|place| place.version == self.rollout.number)
    }

    /// Whether a place is of the present version, or of an unfinished one that was edited into it
    /// with the same target. Nothing else shows that a node has had its reboot, or is in a soak.
    pub(crate) fn counts(&self, place: Place) -> bool {
        let mut since = self.earlier.iter().filter(|(_, rollout)| rollout.number >= place.version);
        since.all(|(spec, rollout)| {
            rollout.finished_at.is_none() && spec.target.means(&self.spec.target)
        })
    }

    /// Whether a node is no longer selected, or was set aside in an earlier version.
    pub(crate) fn has_let_go(&self, name: &NodeName, node: Option<&Node>) -> bool {
        node.is_some_and(|node| !self.spec.selector.matches(&node.facts))
            || self.earlier.iter().any(|(_, rollout)| {
                rollout.orders.set_aside.contains_key(name)
                    && self.places.get(name).is_some_and(|place| place.version <= rollout.number)
            })
    }

    /// Whether it has finished with this target, and `node` has a version above that. Its approvals
    /// were not given for taking a node back.
    pub fn is_outgrown_by(&self, node: &Node) -> bool {
        let target = &self.spec.target;
        let alike = self.earlier.iter().rev().take_while(|(spec, _)| spec.target.means(target));
        let alike = alike.filter(|(spec, _)| spec.selector.matches(&node.facts));
        let mut rollouts = [&self.rollout].into_iter().chain(alike.map(|(_, rollout)| rollout));
        target.is_behind(&node.facts) && rollouts.any(|rollout| rollout.finished_at.is_some())
    }

    /// Whether a node's facts show that it needs no more work. A reboot leaves no trace in them.
    pub fn is_met_by(&self, node: &Node) -> bool {
        let target = &self.spec.target;
        target.has_facts() && target.is_met(&node.facts)
    }

    /// Whether it selects `node`, whose facts don't show the target.
    pub(crate) fn falls_short(&self, node: &Node) -> bool {
        self.spec.selector.matches(&node.facts) && !self.is_met_by(node)
    }

    /// Whether `node` has yet to be upgraded.
    pub fn wants(&self, node: &Node) -> bool {
        let done = self.places.get(&node.name).is_some_and(|it| it.done && self.counts(*it));
        // A node that is newer than a finished round of reboots has no need of one. Kubernetes gives
        // its age in whole seconds.
        let is_too_new = !self.spec.target.has_facts()
            && self.rollout.finished_at.is_some()
            && node.created_at.as_second() >= self.rollout.created_at.as_second();
        !done && !is_too_new && self.falls_short(node) && !self.is_outgrown_by(node)
    }

    /// The writes that offer again the nodes whose claims have ended short of the target.
    pub fn retry(&self, claims: &BTreeMap<ClaimId, Claim>) -> Vec<Write> {
        let is_claimed =
            |node: &NodeName| claims.values().any(|c| c.node == *node && c.grant().is_some());
        let is_aside = |node: &NodeName| self.rollout.orders.set_aside.contains_key(node);
        let failed =
            self.places.iter().filter(|(n, place)| !place.done && !is_claimed(n) && !is_aside(n));
        let forget = |(node, _): (&NodeName, _)| Write::Follow {
            plan: self.spec.name.clone(),
            node: node.clone(),
            place: None,
        };
        failed.map(forget).collect()
    }

    /// Whether `claim` names this upgrade, or declares its target more or less exactly.
    pub fn is_served_by(&self, claim: &Claim, node: &Node) -> bool {
        let (ours, theirs) = (&self.spec.target, &claim.target);
        let implies = |a: &Target, b: &Target| {
            !a.is_met(&node.facts) && !b.is_met(&node.facts) && b.is_met(&a.project(&node.facts))
        };
        claim.upgrade.as_ref() == Some(&self.spec.name)
            || if ours.has_facts() {
                implies(theirs, ours) || implies(ours, theirs)
            } else {
                theirs.reboot
            }
    }
}
