//! Applying documents: work all of it out first, then store all of it or none.

mod after;
mod hand_over;
mod others;
mod plans;
mod revisions;

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use lockstep_core::{
    Reason, State,
    hand_over::Strategy,
    names::{DaemonSetRef, RevisionId},
    plan::Meaning,
    reason::sentence,
    revision::Catalog,
    status::Status,
    write::Audit,
};
use lockstep_proto::v1::{self, ApplyOutcome, document::Kind};
pub(super) use revisions::full_name;

use super::{
    Error, Result,
    mutation::{Mutation, PATIENCE},
};
use crate::{
    cluster::Discovery,
    convert::{At, parse},
    site::{Changed, Site},
    store::{NewVersion, Transaction},
};

const MAX_DOCUMENTS: usize = 1000;

/// The changes that some documents make, not yet stored.
pub(super) struct Draft<'a> {
    call: &'a Mutation,
    /// The serial of the configuration that it is worked out from.
    serial: i64,
    /// Each DaemonSet that was read, with its revisions as they are stored.
    sets: BTreeMap<DaemonSetRef, (Catalog, Discovery)>,
    revisions: Vec<v1::Revision>,
    versions: Vec<NewVersion>,
    /// Those that the plans among the documents give.
    strategies: BTreeMap<DaemonSetRef, Strategy>,
    hotfixes: Vec<(v1::Hotfix, RevisionId)>,
    upgrades: Vec<(v1::NodeUpgrade, u32)>,
    budgets: Vec<v1::Budget>,
    waits: Vec<after::Wait>,
    pub response: v1::ApplyResponse,
}

pub(super) async fn apply(
    call: &Mutation,
    request: &v1::ApplyRequest,
) -> Result<v1::ApplyResponse> {
    let mut draft = Draft::new(call).await?;
    draft.add(&request.documents).await?;
    if request.validate_only {
        return Ok(draft.response);
    }
    let tx = draft.write().await?;
    call.commit(tx, Changed::Config, draft.response).await
}

/// Waits until the cluster is as the stored plans say, and warns if it does not get there.
pub(super) async fn await_enforcement(site: &Site) -> Option<String> {
    let is_enforced = |state: &State, status: &Status| {
        let mut reasons = status.rollouts.values().flat_map(|rollout| &rollout.reasons);
        status.cluster.is_empty()
            && state.stored.leaving.is_empty()
            && state.stored.dropped_taint().is_none()
            && !reasons.any(Reason::is_momentary)
    };
    let has_plans = site.look(|s, _| {
        !s.stored.plans.is_empty()
            || !s.stored.leaving.is_empty()
            || s.stored.startup_taint.is_some()
    });
    if !has_plans || site.wait(PATIENCE, is_enforced).await {
        return None;
    }
    let reasons = site.look(|_, status| {
        let of_plans = status.rollouts.values().flat_map(|rollout| &rollout.reasons);
        let telling = |reason: &&Reason| {
            reason.is_momentary() || matches!(reason, Reason::RequestFailed { .. })
        };
        status.cluster.iter().chain(of_plans.filter(telling)).cloned().collect::<Vec<_>>()
    });
    Some(format!("the change is stored, but not yet in force: {}", sentence(&reasons)))
}

impl<'a> Draft<'a> {
    pub async fn new(call: &'a Mutation) -> Result<Self> {
        call.synced().await?;
        Ok(Self {
            call,
            serial: call.site.read().position.serial,
            sets: BTreeMap::new(),
            revisions: vec![],
            versions: vec![],
            strategies: BTreeMap::new(),
            hotfixes: vec![],
            upgrades: vec![],
            budgets: vec![],
            waits: vec![],
            response: v1::ApplyResponse::default(),
        })
    }

    /// Reads a DaemonSet and its history afresh, once.
    pub async fn discover(&mut self, set: &DaemonSetRef) -> Result<&mut Discovery> {
        let site = &self.call.site;
        let entry = match self.sets.entry(set.clone()) {
            Entry::Occupied(entry) => return Ok(&mut entry.into_mut().1),
            Entry::Vacant(entry) => entry,
        };
        let known = site.read().state.catalog(set).clone();
        let mut found = site.cluster.discover(set, known.clone()).await?;
        // The controller records a template some milliseconds after it is applied.
        for attempt in 0..8 {
            if found.set.is_none() || found.latest.is_some() {
                break;
            }
            tokio::time::sleep(std::time::Duration::from_millis(20 << attempt)).await;
            found = site.cluster.discover(set, found.catalog).await?;
        }
        // A state that is behind this reading would take `latest` back to the template before.
        let has_caught_up = |state: &State, _: &Status| {
            let known = state.daemon_sets.get(set);
            found.set.as_ref().is_none_or(|live| {
                known.is_some_and(|known| {
                    known.uid == live.uid && known.generation >= live.generation
                })
            })
        };
        if !site.wait(PATIENCE, has_caught_up).await {
            return Err(Error::unavailable(&[Reason::NotSynced]));
        }
        Ok(&mut entry.insert((known, found)).1)
    }

    /// Works out what `documents` change. Revisions go first, since plans may name them.
    pub async fn add(&mut self, documents: &[v1::Document]) -> Result<()> {
        if !(1..=MAX_DOCUMENTS).contains(&documents.len()) {
            let cause = format!("give 1 to {MAX_DOCUMENTS} documents, not {}", documents.len());
            return Err(At::root("documents").error(cause).into());
        }
        let at = |index| At::default().item("documents", index);
        let (mut revisions, mut plans, mut budgets) = (vec![], vec![], vec![]);
        let (mut hotfixes, mut upgrades) = (vec![], vec![]);
        let mut names = BTreeSet::new();
        for (index, document) in documents.iter().enumerate() {
            let (kind, name, scope) = match document.kind.clone() {
                Some(Kind::Revision(revision)) => {
                    revisions.push((index, v1::Revision { status: None, ..revision.clone() }));
                    (v1::Kind::Revision, revision.name, revision.daemon_set)
                }
                Some(Kind::Plan(plan)) => {
                    let spec = parse::plan(&plan, &at(index))?;
                    plans.push((index, v1::Plan { status: None, ..plan.clone() }, spec));
                    (v1::Kind::Plan, plan.name, String::new())
                }
                Some(Kind::Budget(budget)) => {
                    budgets.push((index, v1::Budget { status: None, ..budget.clone() }));
                    (v1::Kind::Budget, budget.name, String::new())
                }
                Some(Kind::Hotfix(hotfix)) => {
                    hotfixes.push((index, v1::Hotfix { status: None, ..hotfix.clone() }));
                    (v1::Kind::Hotfix, hotfix.name, String::new())
                }
                Some(Kind::NodeUpgrade(upgrade)) => {
                    upgrades.push((index, upgrade.clone()));
                    (v1::Kind::NodeUpgrade, upgrade.name, String::new())
                }
                None => return Err(at(index).error("it has no kind").into()),
            };
            let namespace = if kind == v1::Kind::NodeUpgrade { v1::Kind::Plan } else { kind };
            if !names.insert((namespace, name.clone(), scope)) {
                return Err(at(index).field("name").error(format!("{name} is given twice")).into());
            }
            self.response.results.push(v1::Applied {
                kind: kind.into(),
                name,
                ..Default::default()
            });
        }

        let store = &self.call.site.store;
        let stored = store.documents().await?;
        for (index, revision) in revisions {
            let outcome = self.add_revision(revision, &stored, &at(index)).await?;
            self.response.results[index].set_outcome(outcome);
        }
        let stored = store.specs().await?;
        let specs: Vec<_> = plans.iter().map(|(index, _, spec)| (at(*index), spec)).collect();
        self.check_membership(&specs)?;
        self.check_startup_taints(&specs)?;
        self.warn_of_leaving(&specs);
        for (index, plan, spec) in plans {
            let is_news = self.is_news(index, stored.get(&plan.name), &plan);
            self.response.results[index].version =
                self.add_plan(plan, &spec, is_news, &at(index)).await?;
        }
        let stored = store.hotfixes().await?;
        for (index, hotfix) in hotfixes {
            if self.is_news(index, stored.get(&hotfix.name), &hotfix) {
                self.add_hotfix(hotfix, &at(index)).await?;
            }
        }
        let stored = store.specs().await?;
        for (index, upgrade) in upgrades {
            let is_news = self.is_news(index, stored.get(&upgrade.name), &upgrade);
            self.response.results[index].version =
                self.add_upgrade(upgrade, is_news, &at(index)).await?;
        }
        let stored = store.documents().await?;
        for (index, budget) in budgets {
            if self.is_news(index, stored.get(&budget.name), &budget) {
                self.add_budget(budget, &at(index))?;
            }
        }
        Ok(())
    }

    /// Notes what becomes of the document at `index`, and says whether it changes anything.
    fn is_news<M: PartialEq>(&mut self, index: usize, stored: Option<&M>, applied: &M) -> bool {
        self.response.results[index].set_outcome(match stored {
            None => ApplyOutcome::Created,
            Some(stored) if stored == applied => ApplyOutcome::Unchanged,
            Some(_) => ApplyOutcome::Changed,
        });
        stored != Some(applied)
    }

    /// Writes the changes into a transaction, which is left to commit.
    pub async fn write(&self) -> Result<Transaction> {
        if !self.versions.is_empty() {
            self.check_webhook().await?;
        }
        let mut tx = self.call.begin_config(self.serial).await?;
        self.confirm_waits(&mut tx).await?;
        for (set, (stored, found)) in &self.sets {
            tx.put_catalog(set, stored, &found.catalog).await?;
        }
        for revision in &self.revisions {
            tx.put_document(&full_name(&revision.daemon_set, &revision.name), revision).await?;
            let subject = format!("revision/{}", revision.name);
            tx.audit(Audit::new(
                "RevisionDeclared",
                subject,
                format!("for {}", revision.daemon_set),
            ));
        }
        tx.put_versions(&self.versions).await?;
        for version in &self.versions {
            let message = self.applied(&version.spec.name, version.number);
            tx.audit(Audit::plan("PlanApplied", &version.spec.name, message));
        }
        for (hotfix, revision) in &self.hotfixes {
            tx.put_hotfix(hotfix, revision).await?;
            let message =
                format!("{} for {}: {}", hotfix.revision, hotfix.daemon_set, hotfix.reason.trim());
            tx.audit(Audit::new("HotfixApplied", format!("hotfix/{}", hotfix.name), message));
        }
        for (upgrade, number) in &self.upgrades {
            tx.put_spec(&upgrade.name, *number, upgrade, &Meaning::default()).await?;
            tx.audit(Audit::plan(
                "NodeUpgradeApplied",
                &upgrade.name,
                self.applied(&upgrade.name, *number),
            ));
        }
        for budget in &self.budgets {
            tx.put_document(&budget.name, budget).await?;
            // A budget has no versions, so only its event keeps what it was.
            let content = format!("it is now {}", lockstep_proto::json::to_json(budget)?);
            tx.audit(Audit::new("BudgetApplied", format!("budget/{}", budget.name), content));
        }
        Ok(tx)
    }

    /// The webhook fails closed, so a DaemonSet must not come under one that can't be reached.
    async fn check_webhook(&self) -> Result<()> {
        let site = &self.call.site;
        if site.wait(PATIENCE, |_, status| status.is_guarded).await {
            Ok(())
        } else {
            Err(site.look(|_, status| Error::unavailable(&status.cluster)))
        }
    }
}
