//! Reading documents, with their status.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, TryStreamExt};
use lockstep_core::{
    State,
    ledger::Ledger,
    names::{DaemonSetRef, RevisionId},
    plan::{Plan, Planned},
    preview::won,
    reason::some_of,
    revision::{Catalog, Revision},
};
use lockstep_proto::{
    json::from_json,
    v1::{self, Kind, document},
};

use super::{Error, Result, apply::full_name, auth::Role, redact::redacted};
use crate::{
    cluster::Discovery,
    convert::{At, show},
    site::Site,
};

pub(super) fn no_kind() -> Error {
    At::root("kind").error("say which kind of document").into()
}

/// The documents of a kind, by a name that is unique. Each plan's status has to be counted, so a
/// caller that needs just one says which is `wanted`.
pub(super) async fn all(
    site: &Site,
    kind: Kind,
    wanted: Option<&str>,
    role: Role,
) -> Result<BTreeMap<String, v1::Document>> {
    fn wrap<M>(
        found: BTreeMap<String, M>,
        kind: fn(M) -> document::Kind,
    ) -> BTreeMap<String, v1::Document> {
        found.into_iter().map(|(name, m)| (name, v1::Document { kind: Some(kind(m)) })).collect()
    }
    match kind {
        Kind::Plan => Ok(wrap(plans(site, wanted).await?, document::Kind::Plan)),
        Kind::Budget => Ok(wrap(budgets(site).await?, document::Kind::Budget)),
        Kind::Revision => Ok(wrap(revisions(site, role).await?, document::Kind::Revision)),
        Kind::Hotfix => Ok(wrap(hotfixes(site).await?, document::Kind::Hotfix)),
        Kind::NodeUpgrade => Ok(wrap(site.store.specs().await?, document::Kind::NodeUpgrade)),
        Kind::Unspecified => Err(no_kind()),
    }
}

pub(super) async fn get(site: &Site, kind: Kind, name: &str, role: Role) -> Result<v1::Document> {
    if kind == Kind::Revision {
        let all = revisions(site, role).await?.into_values();
        let found = one_revision(all, name, "`lockstep get revisions` lists them")?;
        return Ok(v1::Document { kind: Some(document::Kind::Revision(found)) });
    }
    all(site, kind, Some(name), role).await?.remove(name).ok_or_else(|| unknown(kind, name))
}

pub(super) fn unknown(kind: Kind, name: &str) -> Error {
    let (kind, plural) =
        (format!("{kind:?}").to_lowercase(), if kind == Kind::Hotfix { "es" } else { "s" });
    Error::not_found(&kind, name, &format!("`lockstep get {kind}{plural}` lists them"))
}

/// The one revision that has this name, alone or after its DaemonSet's.
pub(super) fn one_revision(
    all: impl Iterator<Item = v1::Revision>,
    wanted: &str,
    way_out: &str,
) -> Result<v1::Revision> {
    let is_named = |revision: &v1::Revision| {
        let others =
            revision.status.iter().flat_map(|s| s.aliases.iter().chain(&s.hashes).chain([&s.id]));
        let mut names = others.chain([&revision.name]);
        names.any(|name| name == wanted || full_name(&revision.daemon_set, name) == wanted)
    };
    let mut found: Vec<_> = all.filter(is_named).collect();
    if found.len() > 1 {
        let names = some_of(found.iter().map(|found| full_name(&found.daemon_set, &found.name)));
        return Err(At::root("name")
            .error(format!("{wanted} is ambiguous; say one of {names}"))
            .into());
    }
    found.pop().ok_or_else(|| Error::not_found("revision", wanted, way_out))
}

async fn plans(site: &Site, wanted: Option<&str>) -> Result<BTreeMap<String, v1::Plan>> {
    let mut plans = site.store.specs::<v1::Plan>().await?;
    plans.retain(|name, _| wanted.is_none_or(|wanted| wanted == name));
    for (name, written) in &mut plans {
        // One plan at a time, so that the reconciler waits for no more than that.
        let state = &site.read().state;
        written.status = state.stored.plans.get(name.as_str()).map(|plan| plan_status(state, plan));
    }
    Ok(plans)
}

fn plan_status(state: &State, plan: &Plan) -> v1::PlanStatus {
    let mut rules = Vec::new();
    for daemon in &plan.newest.spec.daemons {
        let (set, catalog) = (&daemon.daemon_set, state.catalog(&daemon.daemon_set));
        let revisions = plan.newest.revisions(set);
        for ((rule, id), nodes) in daemon.rules.iter().zip(revisions).zip(won(state, daemon)) {
            let revision = id.as_ref().and_then(|id| catalog.get(id));
            rules.push(v1::ResolvedRule {
                daemon_set: set.to_string(),
                rule: rule.name.clone(),
                revision: revision.map_or("", Revision::name).into(),
                images: revision.map_or_default(|revision| revision.template.images.clone()),
                nodes,
            });
        }
    }
    v1::PlanStatus { version: plan.number(), rules }
}

async fn hotfixes(site: &Site) -> Result<BTreeMap<String, v1::Hotfix>> {
    let mut hotfixes = site.store.hotfixes().await?;
    let state = &site.read().state;
    for hotfix in state.stored.plans.values().flat_map(|plan| &plan.hotfixes) {
        let revision = state.catalog(&hotfix.daemon_set).get(&hotfix.revision);
        let (Some(written), Some(revision)) = (hotfixes.get_mut(&hotfix.name), revision) else {
            continue;
        };
        let (name, images) = (revision.name().into(), revision.template.images.clone());
        written.status = Some(v1::HotfixStatus { revision: name, images, nodes: 0, done: 0 });
    }
    for (node, nodes) in state.cohorts() {
        for daemon in state.all_daemons(node) {
            if let Planned::Hotfix(hotfix) = daemon.planned
                && let Some(status) = hotfixes.get_mut(&hotfix.name).and_then(|h| h.status.as_mut())
                && let Some(revision) = daemon.planned_revision()
            {
                let is_done = daemon.pods.iter().any(|pod| pod.is_ready() && revision.runs_in(pod));
                status.nodes += nodes;
                status.done += nodes * u32::from(is_done);
            }
        }
    }
    Ok(hotfixes)
}

async fn budgets(site: &Site) -> Result<BTreeMap<String, v1::Budget>> {
    let mut budgets = site.store.documents::<v1::Budget>().await?;
    let state = &site.read().state;
    let ledger = Ledger::count(state);
    for budget in &state.stored.budgets.applied {
        if let Some(written) = budgets.get_mut(&*budget.name) {
            written.status = Some(show::budget_status(budget, &ledger));
        }
    }
    Ok(budgets)
}

/// The stored revisions, and those that only a DaemonSet's history holds so far.
async fn revisions(site: &Site, role: Role) -> Result<BTreeMap<String, v1::Revision>> {
    let _turn = site.discovering.lock().await;
    let sets: BTreeSet<_> = site.look(|state, _| {
        state.daemon_sets.keys().chain(state.stored.catalogs.keys()).cloned().collect()
    });
    let discover = |set: DaemonSetRef| async move {
        let known = site.read().state.catalog(&set).clone();
        site.cluster.discover(&set, known).await.map(|found| (set, found))
    };
    let found: Vec<_> = futures::stream::iter(sets).map(discover).buffered(8).try_collect().await?;
    let mut revisions = BTreeMap::new();
    for (set, found) in &found {
        let running = site.look(|state, _| count_pods(state, set, &found.catalog));
        for revision in found.catalog.iter() {
            let pods = running.get(&revision.id).copied().unwrap_or_default();
            let shown = shown(set, found, revision, pods, role)?;
            revisions.insert(full_name(set, revision.name()), shown);
        }
    }
    Ok(revisions)
}

/// How many live pods of `set` run each revision.
fn count_pods<'a>(
    state: &State,
    set: &DaemonSetRef,
    catalog: &'a Catalog,
) -> BTreeMap<&'a RevisionId, u32> {
    let mut counts = BTreeMap::new();
    let live = state.all_pods(set).filter(|pod| pod.is_live());
    live.filter_map(|pod| catalog.of(pod)).for_each(|it| *counts.entry(&it.id).or_default() += 1);
    counts
}

fn shown(
    set: &DaemonSetRef,
    found: &Discovery,
    revision: &Revision,
    pods: u32,
    role: Role,
) -> Result<v1::Revision> {
    let names = revision.aliases.iter().map(|alias| alias.name.clone());
    Ok(v1::Revision {
        name: revision.name().into(),
        daemon_set: set.to_string(),
        status: Some(v1::RevisionStatus {
            id: revision.id.to_string(),
            aliases: names.filter(|name| name != revision.name()).collect(),
            hashes: revision.hashes().map(Into::into).collect(),
            images: revision.template.images.clone(),
            latest: found.latest.as_ref() == Some(&revision.id),
            pods,
            create_time: Some(show::time(revision.created_at)),
        }),
        ..from_json(&serde_json::json!({"template": redacted(&revision.template.json, role)}))?
    })
}
