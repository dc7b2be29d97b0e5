//! What Postgres holds for a cluster, and how a committed write changes it.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::{
    Reason,
    budget::Budgets,
    claim::{Claim, Stage},
    names::{ClaimId, DaemonSetRef, PlanName},
    plan::{Plan, Version},
    revision::Catalog,
    rollout::{Deleted, History, Rollout, Signature},
    upgrade::Upgrade,
    write::Write,
};

/// What Postgres holds for a cluster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stored {
    /// The plans.
    pub plans: BTreeMap<PlanName, Plan>,
    /// The node upgrades.
    pub upgrades: BTreeMap<PlanName, Upgrade>,
    /// The last rollout of each name that has been deleted.
    pub deleted: BTreeMap<PlanName, Deleted>,
    /// The revisions of each DaemonSet.
    pub catalogs: BTreeMap<DaemonSetRef, Catalog>,
    /// The budgets.
    pub budgets: Budgets,
    /// The claims that have not ended.
    pub claims: BTreeMap<ClaimId, Claim>,
    /// DaemonSets that have left their plan, and have yet to be given back.
    pub leaving: BTreeSet<DaemonSetRef>,
    /// The key of the startup taint that nodes may bear. It outlives the plans that gate on it until
    /// it has been lifted.
    pub startup_taint: Option<String>,
    /// Who stopped all grants and advances.
    pub freeze: Option<Signature>,
}

impl Stored {
    /// The names of the plans and the node upgrades, in order.
    pub fn rollout_names(&self) -> BTreeSet<&str> {
        self.plans.keys().chain(self.upgrades.keys()).map(|name| &**name).collect()
    }

    /// The versions of the plan or node upgrade with this name.
    pub fn history(&self, name: &str) -> Option<History<'_>> {
        let of_plan = self.plans.get(name).map(Plan::history);
        let history = of_plan.or_else(|| self.upgrades.get(name).map(Upgrade::history))?;
        Some(History { deleted: self.deleted.get(name).copied(), ..history })
    }

    /// The number of the next version with this name. None is used twice, since an approval names it.
    pub fn next_number(&self, name: &str) -> u32 {
        let newest = self.history(name).map(|history| history.newest.rollout.number);
        newest.or(self.deleted.get(name).map(|last| last.number)).unwrap_or_default() + 1
    }

    /// The key of the startup taint, which all plans that have one share.
    pub fn startup_key(&self) -> Option<&str> {
        self.plans.values().find_map(Plan::startup_key)
    }

    /// The key of a startup taint that no plan has any more, and that has yet to be lifted.
    pub fn dropped_taint(&self) -> Option<&str> {
        self.startup_taint.as_deref().filter(|key| Some(*key) != self.startup_key())
    }

    /// The freeze, as a reason.
    pub fn frozen(&self) -> Option<Reason> {
        let Signature { by, comment, .. } = self.freeze.clone()?;
        Some(Reason::Frozen { by, reason: comment })
    }

    /// Takes in a claim as it now is.
    pub fn put_claim(&mut self, claim: Claim) {
        if let Stage::Ended(_) = claim.progress.stage {
            self.claims.remove(&claim.id);
        } else {
            self.claims.insert(claim.id, claim);
        }
    }

    /// The newest rollout, which is the only one that moves.
    fn rollout_mut(&mut self, name: &PlanName) -> Option<&mut Rollout> {
        let of_plan = self.plans.get_mut(name).map(|plan| &mut plan.newest.rollout);
        of_plan.or_else(|| self.upgrades.get_mut(name).map(|upgrade| &mut upgrade.rollout))
    }

    /// Makes the change that `write` made in Postgres. Nothing comes of one whose subject is gone.
    pub fn commit(&mut self, write: Write, now: Timestamp) -> Option<()> {
        match write {
            Write::AddVersion { plan, number, meaning, cause } => {
                let plan = self.plans.get_mut(&plan)?;
                let rollout = Rollout { number, cause, created_at: now, ..Rollout::default() };
                plan.supersede(Version { spec: plan.newest.spec.clone(), meaning, rollout });
            }
            Write::Resolve { plan, number, meaning } => {
                let plan = self.plans.get_mut(&plan)?;
                plan.earlier.get_mut(&number).unwrap_or(&mut plan.newest).meaning = meaning;
            }
            Write::Course { plan, course, .. } => self.rollout_mut(&plan)?.course = Some(*course),
            Write::Finish { plan, .. } => self.rollout_mut(&plan)?.finished_at = Some(now),
            Write::Follow { plan, node, place } => match (self.plans.get_mut(&plan), place) {
                (Some(plan), Some(place)) => plan.follows.edit(node, |it| it.place = place),
                (Some(plan), None) => _ = plan.follows.remove(&node),
                (None, Some(place)) => _ = self.upgrades.get_mut(&plan)?.places.insert(node, place),
                (None, None) => _ = self.upgrades.get_mut(&plan)?.places.remove(&node),
            },
            Write::Slot { plan, node, slot: Some(slot) } => {
                self.plans.get_mut(&plan)?.slots.insert(node, slot);
            }
            Write::Slot { plan, node, slot: None } => {
                _ = self.plans.get_mut(&plan)?.slots.remove(&node)
            }
            Write::Claim { id, progress, .. } => {
                let claim = self.claims.remove(&id)?;
                self.put_claim(Claim { progress: *progress, ..claim });
            }
            Write::OwnClaim(claim) => self.put_claim(*claim),
            Write::StartupTaint(key) => self.startup_taint = key,
            Write::GivenBack { set } => _ = self.leaving.remove(&set),
        }
        Some(())
    }
}
