//! From a cluster's rows to all that decisions need.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use lockstep_core::{
    budget::Budgets,
    names::{DaemonSetRef, NodeName, PlanName, RevisionId},
    plan::{Follow, Meaning, Plan, Slot, Version},
    position::Position,
    revision::{Alias, Revision, Template},
    rollout::{Course, Deleted, Orders, Place, Rollout, Signature},
    stored::Stored,
    upgrade::Upgrade,
};
use lockstep_proto::{json::from_json, v1};
use prost::Name;
use serde::Deserialize;
use serde_json::Value;

use super::{Dump, Result, claims};
use crate::convert::{At, parse};

/// A consistent reading of a cluster's part of the database.
#[derive(Debug)]
pub struct Snapshot {
    /// What it holds.
    pub stored: Stored,
    /// How far it had come.
    pub position: Position,
    /// The database's clock.
    pub now: Timestamp,
}

#[derive(Deserialize)]
struct Rows {
    now: Timestamp,
    frozen: Option<Signature>,
    startup_taint: Option<String>,
    revisions: Vec<RevisionRow>,
    documents: Vec<DocumentRow>,
    plans: Vec<PlanRow>,
    deleted_plans: Vec<DeletedRow>,
    plan_versions: Vec<VersionRow>,
    daemon_sets: Vec<MemberRow>,
    hotfixes: Vec<HotfixRow>,
    follows: Option<Vec<FollowRow>>,
    slots: Vec<SlotRow>,
    claims: Vec<claims::Row>,
}

#[derive(Deserialize)]
struct RevisionRow {
    daemon_set: DaemonSetRef,
    id: RevisionId,
    template: Value,
    aliases: Vec<Alias>,
    serial: u32,
    created_at: Timestamp,
}

#[derive(Deserialize)]
struct DocumentRow {
    kind: String,
    name: String,
    spec: Value,
}

#[derive(Deserialize)]
struct PlanRow {
    name: PlanName,
    kind: String,
    paused_by: Option<String>,
}

#[derive(Deserialize)]
struct DeletedRow {
    name: PlanName,
    number: u32,
    finished: bool,
}

#[derive(Deserialize)]
struct VersionRow {
    plan: PlanName,
    number: u32,
    spec: Value,
    meaning: Meaning,
    orders: Orders,
    course: Option<Course>,
    cause: String,
    created_at: Timestamp,
    finished_at: Option<Timestamp>,
}

#[derive(Deserialize)]
struct MemberRow {
    name: DaemonSetRef,
    plan: Option<PlanName>,
    joined: u32,
}

#[derive(Deserialize)]
struct HotfixRow {
    spec: Value,
    revision: RevisionId,
    applied_at: Timestamp,
}

#[derive(Deserialize)]
struct FollowRow {
    plan: PlanName,
    node: NodeName,
    version: u32,
    phase: Option<usize>,
    done: bool,
    pins: BTreeMap<DaemonSetRef, RevisionId>,
}

#[derive(Deserialize)]
struct SlotRow {
    plan: PlanName,
    node: NodeName,
    slot: Slot,
}

impl Dump {
    /// Makes sense of it.
    pub fn load(&self) -> Result<Snapshot> {
        self.load_since(&Stored::default())
    }

    /// The same for [`super::Store::dump_since`], with what was stored then.
    pub fn load_since(&self, known: &Stored) -> Result<Snapshot> {
        let rows: Rows = serde_json::from_str(&self.json)?;
        let mut stored = Stored {
            freeze: rows.frozen,
            startup_taint: rows.startup_taint,
            budgets: budgets(rows.documents)?,
            ..Stored::default()
        };
        for RevisionRow { daemon_set, id, template, aliases, serial, created_at } in rows.revisions
        {
            let revision =
                Revision { id, aliases, template: Template::new(template), serial, created_at };
            stored.catalogs.entry(daemon_set).or_default().insert(revision);
        }
        for row in rows.claims {
            stored.put_claim(row.read()?);
        }
        for DeletedRow { name, number, finished } in rows.deleted_plans {
            stored.deleted.insert(name, Deleted { number, finished });
        }
        add_versions(&mut stored, rows.plans, rows.plan_versions)?;
        for MemberRow { name, plan, joined } in rows.daemon_sets {
            match plan.and_then(|plan| stored.plans.get_mut(&plan)) {
                Some(plan) => _ = plan.members.insert(name, joined),
                None => _ = stored.leaving.insert(name),
            }
        }
        add_hotfixes(&mut stored, rows.hotfixes)?;
        match rows.follows {
            Some(follows) => add_places(&mut stored, follows),
            None => keep_places(&mut stored, known),
        }
        for SlotRow { plan, node, slot } in rows.slots {
            if let Some(plan) = stored.plans.get_mut(&plan) {
                plan.slots.insert(node, slot);
            }
        }
        Ok(Snapshot { stored, position: self.position, now: rows.now })
    }
}

fn add_versions(stored: &mut Stored, plans: Vec<PlanRow>, mut rows: Vec<VersionRow>) -> Result<()> {
    let plans: BTreeMap<_, _> = plans.into_iter().map(|row| (row.name.clone(), row)).collect();
    rows.sort_by_key(|row| std::cmp::Reverse(row.number));
    for row in rows {
        let VersionRow {
            plan: name, number, cause, created_at, finished_at, orders, course, ..
        } = row;
        let Some(PlanRow { kind, paused_by, .. }) = plans.get(&name) else { continue };
        let (at, paused_by) = (At::root(&name), paused_by.clone());
        let rollout = Rollout { number, cause, created_at, finished_at, orders, course };
        if kind == v1::Plan::NAME {
            let spec = Arc::new(parse::plan(&from_json(&row.spec)?, &at)?);
            let version = Version { spec, meaning: row.meaning, rollout };
            match stored.plans.get_mut(&name) {
                Some(plan) => _ = plan.earlier.insert(number, version),
                None => _ = stored.plans.insert(name, Plan { paused_by, ..Plan::new(version) }),
            }
        } else {
            let spec = parse::upgrade(&from_json(&row.spec)?, &at)?;
            match stored.upgrades.get_mut(&name) {
                Some(upgrade) => upgrade.earlier.insert(0, (spec, rollout)),
                None => {
                    let (earlier, places) = Default::default();
                    let upgrade = Upgrade { spec, rollout, earlier, paused_by, places };
                    stored.upgrades.insert(name, upgrade);
                }
            }
        }
    }
    Ok(())
}

fn add_places(stored: &mut Stored, rows: Vec<FollowRow>) {
    // Thousands of nodes have the same few pins, and can share their text.
    let mut known = BTreeMap::new();
    for FollowRow { plan, node, version, phase, done, pins } in rows {
        let share = |pin: (_, _)| known.entry(pin.clone()).or_insert(pin).clone();
        let pins = pins.into_iter().map(share).collect();
        let place = Place { version, phase, done };
        if let Some(plan) = stored.plans.get_mut(&plan) {
            plan.follows.edit(node, |follow| *follow = Follow { place, pins });
        } else if let Some(upgrade) = stored.upgrades.get_mut(&plan) {
            upgrade.places.insert(node, place);
        }
    }
}

fn keep_places(stored: &mut Stored, known: &Stored) {
    for (name, plan) in &mut stored.plans {
        plan.follows = known.plans.get(name).map_or_default(|it| it.follows.clone());
    }
    for (name, upgrade) in &mut stored.upgrades {
        upgrade.places = known.upgrades.get(name).map_or_default(|it| it.places.clone());
    }
}

fn add_hotfixes(stored: &mut Stored, mut rows: Vec<HotfixRow>) -> Result<()> {
    rows.sort_by_key(|row| std::cmp::Reverse(row.applied_at));
    for HotfixRow { spec, revision, .. } in rows {
        let (mut hotfix, _) = parse::hotfix(&from_json(&spec)?, &At::root("hotfix"))?;
        hotfix.revision = revision;
        let mut plans = stored.plans.values_mut();
        if let Some(plan) = plans.find(|plan| plan.members.contains_key(&hotfix.daemon_set)) {
            plan.hotfixes.push(hotfix);
        }
    }
    Ok(())
}

fn budgets(mut rows: Vec<DocumentRow>) -> Result<Budgets> {
    rows.retain(|row| row.kind == v1::Budget::NAME);
    rows.sort_by(|a, b| a.name.cmp(&b.name));
    let read = |row: DocumentRow| Ok(parse::budget(&from_json(&row.spec)?, &At::root("budget"))?);
    rows.into_iter().map(read).collect::<Result<_>>().map(Budgets::new)
}
