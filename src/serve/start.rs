//! When a replica that is starting counts as up, and when as wrongly set up.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, bail};
use futures::future::{join_all, select_all};
use lockstep_core::{Reason, status::Status};

use crate::site::{Basis, Site};

const FIRST_READ: Duration = Duration::from_secs(120);
/// Once one cluster is up, how long the API waits for those that have not answered at all.
const STRAGGLERS: Duration = Duration::from_secs(3);
/// And for those that have, and may be large.
const SLOW_READERS: Duration = Duration::from_secs(15);
/// Claims need no webhook, so one that can't be reached does not keep the service down.
const REGISTRATION: Duration = Duration::from_secs(10);

/// What keeps a site from being read or led.
fn obstacle(status: &Status) -> Option<String> {
    status.cluster.iter().find_map(|reason| match reason {
        Reason::DatabaseUnavailable { error } | Reason::ClusterUnreachable { error } => {
            Some(error.clone())
        }
        Reason::DatabaseMismatch { .. } => Some(reason.to_string()),
        _ => None,
    })
}

/// Waits until a site is read, or can't be for now.
async fn settle(site: &Site) {
    let is_stuck = || {
        let is_unreachable = |reason: &Reason| matches!(reason, Reason::ClusterUnreachable { .. });
        let status = site.status.borrow().clone();
        let is_baseless = site.read().basis == Basis::Baseless && obstacle(&status).is_some();
        // One that is still listing may miss an answer too, and is not given up on for that.
        is_baseless || site.read().state.is_suspended() && status.cluster.iter().any(is_unreachable)
    };
    if site.until(FIRST_READ, || site.is_ready() || is_stuck()).await && site.is_ready() {
        site.wait(REGISTRATION, |_, status| status.is_guarded || obstacle(status).is_some()).await;
    }
}

/// Returns when the API may answer. It fails if no cluster can be served, unless the service has
/// run before: then what is down is waited for, since a restart would only delay its return.
pub(super) async fn wait(sites: &[Arc<Site>]) -> Result<()> {
    let without_stragglers = async {
        let is_up = async |site: &Arc<Site>| site.until(Duration::MAX, || site.is_ready()).await;
        select_all(sites.iter().map(|site| Box::pin(is_up(site)))).await;
        tokio::time::sleep(STRAGGLERS).await;
        let answering = sites.iter().filter(|site| site.cluster.uid().is_some());
        tokio::time::timeout(SLOW_READERS, join_all(answering.map(|site| settle(site)))).await
    };
    tokio::select! {
        _ = join_all(sites.iter().map(|site| settle(site))) => {}
        _ = without_stragglers => {}
    }

    for (at, site) in sites.iter().enumerate().filter(|(_, site)| site.cluster.uid().is_some()) {
        if let Some(same) = sites[..at].iter().find(|s| s.cluster.uid() == site.cluster.uid()) {
            let (one, other) = (&same.cluster.name, &site.cluster.name);
            bail!("the contexts {one} and {other} are one cluster; give it once");
        }
    }
    let is_awaited = |site: &Arc<Site>| {
        let has_obstacle = obstacle(&site.status.borrow()).is_some();
        let mirror = site.read();
        let is_read = mirror.basis >= Basis::Unchecked;
        let is_first_run =
            site.cluster.uid().is_some() && is_read && mirror.position.decisions == 0;
        has_obstacle && mirror.basis != Basis::Baseless && !is_first_run
    };
    if sites.iter().any(|site| site.is_ready() || is_awaited(site)) {
        return Ok(());
    }
    let cause = |site: &Arc<Site>| {
        let cause = obstacle(&site.status.borrow());
        let unread = "can't read its nodes, DaemonSets, pods and Secrets; the log above says why";
        format!("{}: {}", site.cluster.name, cause.as_deref().unwrap_or(unread))
    };
    bail!("{}", sites.iter().map(cause).collect::<Vec<_>>().join("\n"))
}
