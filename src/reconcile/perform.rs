//! One attempt at each kind of action.

use std::{future::poll_fn, pin::pin, sync::Arc, task::Poll, time::Duration};

use anyhow::{Context, Result, ensure};
use lockstep_core::{
    Event,
    action::Action,
    names::{DaemonSetRef, RevisionId},
};
use tokio::{
    sync::Semaphore,
    time::{sleep, timeout},
};

use super::checks;
use crate::{
    cluster::{self, Endpoint, Registrar},
    site::{Changed, Site},
};

/// Actions that are making a request at once.
const CONCURRENCY: usize = 32;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// A controller that is not in back-off creates a pod well within this.
const FIRST_NUDGE: Duration = Duration::from_secs(2);
const PULL_AGAIN: Duration = Duration::from_secs(5);
const RAREST_NUDGE: Duration = Duration::from_secs(30);

pub(super) struct Performer {
    pub site: Arc<Site>,
    registrar: Registrar,
    permits: Semaphore,
}

impl Performer {
    pub fn new(site: Arc<Site>, registrar: Registrar) -> Self {
        Self { site, registrar, permits: Semaphore::new(CONCURRENCY) }
    }

    pub async fn perform(&self, action: &Action) -> Result<()> {
        let (site, cluster) = (&self.site, &self.site.cluster);
        match action.clone() {
            Action::Guard { serial, guard } => {
                let mut endpoints = site.endpoint.subscribe();
                let to = self.endpoint()?;
                let written =
                    self.request(cluster.register(&to, &self.registrar, &guard, serial)).await?;
                site.report(Event::GuardConfirmed(serial));
                tokio::select! {
                    // If the watch breaks, it is no longer known to be in force either.
                    _ = cluster.registration_changed(&written) => {}
                    _ = endpoints.changed() => {}
                }
                site.report(Event::GuardLost);
            }
            Action::Enroll { set, uid, plan, startup_taint, .. } => {
                self.request(cluster.enroll(&set, &uid, &plan, startup_taint.as_deref())).await?;
            }
            Action::GiveBack { set } => {
                let outcome = self.request(cluster.give_back(&set, false)).await?;
                tracing::info!("{set} {outcome}");
                site.report(Event::GivenBack(set));
            }
            Action::ReadTemplate { set, key } => {
                let revision = self.read_template(&set, &key).await?;
                site.report(Event::TemplateRead { set, key, revision });
            }
            Action::Rehearse { set, key, revision, .. } => {
                let failure = self.rehearse(&set, &revision).await?;
                site.report(Event::Rehearsed { set, revision, key, failure });
            }
            Action::Nudge { set, .. } => {
                let mut pause = FIRST_NUDGE;
                loop {
                    sleep(pause).await;
                    self.request(cluster.nudge(&set)).await?;
                    pause = (pause * 2).min(RAREST_NUDGE);
                }
            }
            Action::DeletePod(pod) => self.request(cluster.delete_pod(&pod)).await?,
            Action::PatchPod { pod, revision, hash, patch } => {
                self.request(cluster.patch_pod(&pod, &revision, &hash, &patch)).await?;
            }
            Action::LendPod { pod, owner } => self.request(cluster.lend_pod(&pod, &owner)).await?,
            Action::SparePod { pod, patches } => {
                self.request(cluster.spare_pod(&pod, patches)).await?
            }
            Action::PrePull { set, uid, node, revision, images } => {
                let revision = site.look(|state, _| state.catalog(&set).get(&revision).cloned());
                let revision = revision.context("the revision has been deleted")?;
                // A pod that is deleted before its watch has shown it would otherwise never be made again.
                loop {
                    self.request(cluster.pre_pull(&set, &uid, &node, &revision, &images)).await?;
                    sleep(PULL_AGAIN).await;
                }
            }
            Action::Untaint { node, uid, index, key } => {
                self.request(cluster.untaint(&node, &uid, index, &key)).await?;
            }
            Action::LiftTaint { key } => {
                self.request(cluster.lift_taint(&key)).await?;
                site.report(Event::TaintLifted(key));
            }
            Action::MarkNode { .. } | Action::SetConditions { .. } => {
                self.request(cluster.mark(action)).await?
            }
            Action::Publish { set, uid, json, state, message, warning } => {
                // The Event goes first: once the annotation is there, this action is stopped.
                let reason = format!("Rollout{state}");
                if let Err(error) =
                    self.request(cluster.announce(&set, &uid, &reason, &message, warning)).await
                {
                    tracing::warn!(%error, %set, "an Event could not be created");
                }
                self.request(cluster.publish(&set, &uid, &json)).await?;
            }
            Action::WatchConfigMap { namespace, name } => {
                let report = |digest| {
                    site.report(Event::ConfigMap { name: format!("{namespace}/{name}"), digest })
                };
                cluster.watch_config_map(&namespace, &name, report).await;
            }
            Action::Check { plan, phase, check, round, .. } => {
                let asked = site.look(|state, _| {
                    state
                        .stored
                        .history(&plan)?
                        .newest
                        .phases()
                        .get(phase)?
                        .checks
                        .get(check)
                        .cloned()
                });
                let verdict =
                    checks::make(&asked.context("the rollout has been superseded")?).await;
                site.report(Event::Checked { plan, check, round, verdict });
            }
            Action::AskCluster { plan, cluster, .. } => {
                let found =
                    timeout(REQUEST_TIMEOUT, site.store.upstream(&cluster, &plan)).await??;
                site.report(Event::Upstream { plan, cluster, found: found.map(Box::new) });
            }
            Action::WatchWorkloads { claim, node } => {
                let report = |pods| site.report(Event::Workloads { claim, pods });
                cluster.watch_workloads(&node, report).await;
            }
            Action::Evict { claim, namespace, name, uid } => {
                if let Some(cause) = self.request(cluster.evict(&namespace, &name, &uid)).await? {
                    site.report(Event::EvictionImpossible {
                        claim,
                        pod: format!("{namespace}/{name}"),
                        cause,
                    });
                }
            }
            Action::AwaitHeartbeat { claim, node } => {
                cluster.next_heartbeat(&node).await?;
                site.report(Event::Heartbeat { claim, node });
            }
            Action::Confirm { claim, since, node, sets, witness } => {
                let found = self.request(cluster.witness(&node, &witness.pods, &sets)).await?;
                ensure!(found.as_ref() == Some(&witness), "the watches are behind the API server");
                site.report(Event::Confirmed { claim, since, witness });
            }
        }
        Ok(())
    }

    fn endpoint(&self) -> Result<Endpoint> {
        self.site.endpoint.borrow().clone().context("the webhooks have no certificate yet")
    }

    async fn request<T>(&self, request: impl Future<Output = cluster::Result<T>>) -> Result<T> {
        let _permit = self.permits.acquire().await?;
        // A replica that was frozen wakes with requests still to make, or to repeat.
        let request = only_while(|| self.site.is_leader(), timeout(REQUEST_TIMEOUT, request));
        let answer = request.await.context("this replica may no longer be the leader")?;
        Ok(answer.context("the API server is silent, or stays too busy")??)
    }

    async fn read_template(&self, set: &DaemonSetRef, key: &str) -> Result<RevisionId> {
        let (known, serial) = {
            let mirror = self.site.read();
            (mirror.state.catalog(set).clone(), mirror.position.serial)
        };
        let found = self.request(self.site.cluster.discover(set, known.clone())).await?;
        let unchanged = found.set.is_some_and(|found| *found.template_key == *key);
        ensure!(unchanged, "the template of {set} has changed again");
        let latest = found.latest.with_context(|| {
            format!("the DaemonSet controller has made no ControllerRevision for {set}")
        })?;
        if found.catalog != known {
            let mut tx = self.site.store.begin_config("lockstep", serial).await?;
            tx.put_catalog(set, &known, &found.catalog).await?;
            self.site.commit(tx, Changed::Config).await?;
        }
        Ok(latest)
    }

    async fn rehearse(&self, set: &DaemonSetRef, revision: &RevisionId) -> Result<Option<String>> {
        let found = self.site.look(|state, _| {
            let found = state.daemon_sets.get(set)?;
            let revision = state.catalog(set).get(revision)?;
            Some((found.clone(), state.latest(found)?.clone(), revision.clone()))
        });
        let (set, latest, revision) = found.context("the DaemonSet has changed again")?;
        let to = self.endpoint()?;
        self.request(self.site.cluster.rehearse(&set, &latest, &revision, &to)).await
    }
}

/// Gives `work` up as soon as it would go on while `holds` does not.
async fn only_while<T>(holds: impl Fn() -> bool, work: impl Future<Output = T>) -> Option<T> {
    let mut work = pin!(work);
    poll_fn(|task| if holds() { work.as_mut().poll(task).map(Some) } else { Poll::Ready(None) })
        .await
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_request_is_not_repeated_once_the_lease_has_ended() {
        let sent = Cell::new(0);
        let repeating = async {
            for _ in 0..5 {
                sent.update(|count| count + 1);
                tokio::task::yield_now().await;
            }
        };
        assert_eq!(only_while(|| sent.get() < 2, repeating).await, None);
        assert_eq!(sent.get(), 2);
    }
}
