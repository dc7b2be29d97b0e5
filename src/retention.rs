//! Deleting what is old and of no more use, a little at a time.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use jiff::{SignedDuration, Timestamp};
use lockstep_core::{
    claim::OURSELVES,
    names::DaemonSetRef,
    reason::some_of,
    retention::{spent_revisions, spent_upgrade_versions, spent_versions},
    write::Audit,
};
use tokio::time::{sleep, timeout};

use crate::{
    site::{Changed, Site},
    store::Aged,
    words,
};

const INTERVAL: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_secs(10);
const TEMPLATE_PATIENCE: Duration = Duration::from_secs(60);
/// Leaves the database to others between two batches.
const PAUSE: Duration = Duration::from_millis(50);
/// A sweep that is cut short has lost nothing, and the next goes on from there.
const LONGEST_SWEEP: Duration = Duration::from_secs(300);

/// How long something is kept. `None` is for ever.
#[derive(Clone, Copy, Debug, Default)]
pub struct Keep(Option<SignedDuration>);

impl Keep {
    fn parse(text: &str) -> Result<Self, &'static str> {
        // Under an hour, a client that is still retrying could find its request forgotten.
        const HOURS: std::ops::RangeInclusive<i64> = 1..=100 * 366 * 24;
        if text == "forever" {
            return Ok(Self(None));
        }
        let time =
            words::parse_duration(text).ok().and_then(|time| SignedDuration::try_from(time).ok());
        let time = time.filter(|time| HOURS.contains(&time.as_hours()));
        time.map(|time| Self(Some(time)))
            .ok_or("give an hour or more, such as 12h or 30d, or `forever`")
    }
}

/// The flags of `serve` for retention. The `Default` keeps everything.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Args {
    /// How long a claim is kept once it has ended, or `forever`
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = Keep::parse)]
    pub keep_claims: Keep,
    /// How long an audit event is kept, or `forever`
    #[arg(long, value_name = "TIME", default_value = "400d", value_parser = Keep::parse)]
    pub keep_events: Keep,
    /// How long a request_id is remembered, or `forever`
    #[arg(long, value_name = "TIME", default_value = "7d", value_parser = Keep::parse)]
    pub keep_requests: Keep,
    /// How long versions and revisions that nothing needs are kept, or `forever`
    #[arg(long, value_name = "TIME", default_value = "180d", value_parser = Keep::parse)]
    pub keep_history: Keep,
}

/// Sweeps a cluster's part of the database for as long as this replica leads it.
pub async fn run(site: Arc<Site>, args: Args) {
    loop {
        if !site.wait(INTERVAL, |state, _| state.is_synced()).await {
            continue;
        }
        match timeout(LONGEST_SWEEP, sweep(&site, &args)).await {
            Ok(Ok(())) => sleep(INTERVAL).await,
            Ok(Err(error)) => {
                tracing::warn!(%error, "old records could not be deleted; trying again");
                sleep(RETRY).await;
            }
            Err(_) => sleep(RETRY).await,
        }
    }
}

async fn sweep(site: &Arc<Site>, args: &Args) -> Result<()> {
    // Claims go first, since each keeps the request that made it.
    for (what, Keep(age)) in [
        (Aged::Claims, args.keep_claims),
        (Aged::Requests, args.keep_requests),
        (Aged::Events, args.keep_events),
        (Aged::Notices, Keep(Some(crate::notify::KEPT))),
    ] {
        let Some(age) = age else { continue };
        let mut deleted = 0;
        while let batch @ 1.. = site.store.delete_aged(what, age).await? {
            deleted += batch;
            sleep(PAUSE).await;
        }
        if deleted > 0 {
            tracing::info!(?what, deleted, "deleted old records");
        }
    }
    if let Keep(Some(age)) = args.keep_history {
        let cutoff = Timestamp::now() - age;
        while prune_versions(site, cutoff).await? {
            sleep(PAUSE).await;
        }
        // A new leader reads the templates first, and until then every revision counts as needed.
        site.wait(TEMPLATE_PATIENCE, |state, _| {
            let mut sets = state.daemon_sets.values();
            sets.all(|set| state.plan_of(&set.name).is_none() || state.latest(set).is_some())
        })
        .await;
        let sets: Vec<_> = site.look(|state, _| state.stored.catalogs.keys().cloned().collect());
        for set in sets {
            prune_revisions(site, &set, cutoff).await?;
        }
    }
    tracing::debug!("swept");
    Ok(())
}

/// Deletes a batch of one plan's or node upgrade's versions, and says whether there was one.
async fn prune_versions(site: &Arc<Site>, cutoff: Timestamp) -> Result<bool> {
    // A copy, so that a long history does not hold up the reconciler.
    let (serial, plans, upgrades) = {
        let mirror = site.read();
        let stored = &mirror.state.stored;
        (mirror.position.serial, stored.plans.clone(), stored.upgrades.clone())
    };
    let of_plans = plans.iter().map(|(name, plan)| (name, spent_versions(plan, cutoff)));
    let of_upgrades = upgrades.iter().map(|(name, it)| (name, spent_upgrade_versions(it, cutoff)));
    let mut spent = of_plans.chain(of_upgrades);
    let Some((plan, numbers)) = spent.find(|(_, numbers)| !numbers.is_empty()) else {
        return Ok(false);
    };
    let mut tx = site.store.begin_config(OURSELVES, serial).await?;
    tx.delete_versions(plan, &numbers).await?;
    let message = format!("nothing needs these versions any more: {}", some_of(&numbers));
    tx.audit(Audit::plan("VersionsPruned", plan, message));
    site.commit(tx, Changed::Config).await?;
    Ok(true)
}

async fn prune_revisions(site: &Arc<Site>, set: &DaemonSetRef, cutoff: Timestamp) -> Result<()> {
    let (serial, mut spent) = {
        let mirror = site.read();
        let spent = spent_revisions(&mirror.state, set, cutoff);
        (mirror.position.serial, spent.into_iter().cloned().collect::<Vec<_>>())
    };
    if spent.is_empty() {
        return Ok(());
    }
    // One that Kubernetes still has would be found again, and taken for the newest.
    let Some(recorded) = site.cluster.recorded_hashes(set).await? else { return Ok(()) };
    spent.retain(|revision| revision.hashes().all(|hash| !recorded.contains(hash)));
    if !spent.is_empty() {
        let mut tx = site.store.begin_config(OURSELVES, serial).await?;
        for revision in &spent {
            tx.delete_revision(set, &revision.id).await?;
            let subject = format!("revision/{}", revision.name());
            tx.audit(Audit::new("RevisionPruned", subject, format!("of {set}; nothing needs it")));
        }
        site.commit(tx, Changed::Config).await?;
    }
    Ok(())
}
