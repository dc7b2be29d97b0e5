//! Leaving a DaemonSet as it was found. All that this needs is on the DaemonSet itself.

use std::{collections::BTreeSet, fmt, sync::Arc, time::Duration};

use futures::{TryStreamExt, stream};
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1 as k8s};
use kube::{
    ResourceExt,
    api::{ListParams, Patch},
};
use lockstep_core::{
    names::{
        DaemonSetRef, FOUND_STRATEGY_ANNOTATION, HASH_LABEL, NUDGE_ANNOTATION, PLAN_ANNOTATION,
        ROLLOUT_ANNOTATION, STARTUP_ANNOTATION, TOLERATION_ANNOTATION,
    },
    observed::{Health, Pod},
};
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::{
    Cluster, FIELD_MANAGER, Result, lean::LeanPod, list_in_pages, patch_params, summary,
    unless_overtaken,
};

/// The pause before another look at what is still changing.
const POLL: Duration = Duration::from_millis(50);
/// How long the DaemonSet controller may take to notice a template.
const CONTROLLER_PATIENCE: Duration = Duration::from_secs(15);
/// How many pods are relabelled at once.
const RELABELS: usize = 16;

/// How a DaemonSet is left.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GivenBack {
    /// It does not exist.
    Absent,
    /// With the strategy that it had.
    AsFound(String),
    /// On `OnDelete`, since its own strategy would replace this many pods.
    OnDelete(usize),
}

impl fmt::Display for GivenBack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Absent => f.write_str("does not exist"),
            Self::AsFound(strategy) => write!(f, "is given back on {strategy}, as it was found"),
            Self::OnDelete(pods) => write!(
                f,
                "stays on OnDelete, because RollingUpdate would replace {pods} of its pods. New \
                 pods get its present template; set updateStrategy.type when you want that for all"
            ),
        }
    }
}

impl Cluster {
    /// The DaemonSets that bear Lockstep's annotations.
    pub async fn annotated_daemon_sets(&self) -> Result<Vec<DaemonSetRef>> {
        let all = self.raw::<DaemonSet>(None).list(&ListParams::default()).await?;
        let marks = [PLAN_ANNOTATION, FOUND_STRATEGY_ANNOTATION];
        let ours =
            all.iter().filter(|set| marks.iter().any(|m| set.annotations().contains_key(*m)));
        Ok(ours.map(|set| summary::daemon_set(set).name).collect())
    }

    /// The pods of `set` that pass a label selector.
    async fn pods_of(&self, set: &DaemonSetRef, labels: &str) -> Result<Vec<Pod>> {
        let params = ListParams::default().labels(labels);
        let own = |LeanPod(pod)| Some(summary::pod(&pod)).filter(|pod| pod.daemon_set == *set);
        list_in_pages(self.within(set.namespace()), params, own).await
    }

    /// Deletes the pods that are gated or only pull, and gives back those that are lent.
    async fn clear_up(&self, set: &DaemonSetRef) -> Result<()> {
        loop {
            let pods = self.pods_of(set, HASH_LABEL).await?;
            let is_ours = |p: &&Pod| {
                p.health != Health::Terminating
                    && (p.lent || p.pulls.is_some() || p.health == Health::Gated)
            };
            if !pods.iter().any(|pod| is_ours(&pod)) {
                return self.delete_stand_in(set).await;
            }
            for pod in pods.iter().filter(is_ours) {
                match pod.lent {
                    true => self.spare_pod(&pod.into(), pod.patches + 1).await?,
                    false => self.delete_pod(&pod.into()).await?,
                }
            }
            sleep(POLL).await;
        }
    }

    /// Takes the webhook's toleration out of the template. That changes its hash, so the pods which
    /// were made from it get the new one, or a rolling update would replace them for nothing.
    async fn remove_toleration(&self, set: &DaemonSetRef) -> Result<()> {
        let deadline = Instant::now() + CONTROLLER_PATIENCE;
        while let Some(history) = self.history(set).await?
            && history.set.annotations().contains_key(TOLERATION_ANNOTATION)
        {
            let template = &history.set.data["spec"]["template"];
            let written = history.as_written(template);
            let observed = history.set.data["status"]["observedGeneration"].as_i64();
            let is_observed = observed >= history.set.metadata.generation;
            if written != *template {
                let patch = json!({
                    "metadata": {"resourceVersion": history.set.metadata.resource_version},
                    "spec": {"template": {"spec": {"tolerations": written["spec"]["tolerations"]}}},
                });
                unless_overtaken(self.patch_daemon_set(set, patch).await)?;
            } else if let Some(hash) = history.current_hash().filter(|_| is_observed) {
                let pods = self.pods_of(set, HASH_LABEL).await?;
                let twins = pods
                    .iter()
                    .filter(|p| *p.hash != *hash && history.is_present_as_written(&p.hash));
                let api = self.within::<k8s::Pod>(set.namespace());
                let patch = Patch::Merge(json!({"metadata": {"labels": {HASH_LABEL: hash}}}));
                let (api, patch) = (&api, &patch);
                let relabel = |name: Arc<str>| async move {
                    unless_overtaken(api.patch_metadata(&name, &patch_params(), patch).await)
                };
                let names: Vec<_> = twins.map(|pod| Ok(pod.name.clone())).collect();
                return stream::iter(names).try_for_each_concurrent(RELABELS, relabel).await;
            } else if Instant::now() > deadline {
                // Its pods then count as old, and it stays on OnDelete.
                break;
            }
            sleep(POLL).await;
        }
        Ok(())
    }

    /// The startup taints that the webhooks serve, or that some DaemonSet is waited for under.
    pub async fn startup_taints(&self) -> Result<BTreeSet<String>> {
        let registered = self.registered_startup_taint().await?;
        let sets = self.raw::<DaemonSet>(None).list(&ListParams::default()).await?;
        let keys = sets.iter().filter_map(|set| set.annotations().get(STARTUP_ANNOTATION).cloned());
        Ok(keys.chain(registered).collect())
    }

    /// Lifts a startup taint from every node.
    pub async fn lift_taint(&self, key: &str) -> Result<()> {
        for node in self.nodes().await? {
            if let Some(index) = node.taints.iter().position(|taint| taint.key == key) {
                self.untaint(&node.name, &node.uid, index, key).await?;
            }
        }
        Ok(())
    }

    /// Gives back a DaemonSet that the webhooks no longer cover or, in a dry run, says how.
    pub async fn give_back(&self, set: &DaemonSetRef, dry_run: bool) -> Result<GivenBack> {
        if !dry_run {
            self.clear_up(set).await?;
            self.remove_toleration(set).await?;
        }
        let Some(history) = self.history(set).await? else { return Ok(GivenBack::Absent) };
        let current = history.current_hash().unwrap_or_default();
        let others = format!("{HASH_LABEL},{HASH_LABEL}!={current}");
        let pods = self.pods_of(set, &others).await?;
        let gets_relabelled = |hash: &str| dry_run && history.is_present_as_written(hash);
        let daemons = pods.iter().filter(|pod| pod.is_live() && pod.pulls.is_none());
        let old = daemons.filter(|pod| !gets_relabelled(&pod.hash)).count();
        let present = history.set.data["spec"]["updateStrategy"]["type"].as_str();
        let found = history.set.annotations().get(FOUND_STRATEGY_ANNOTATION).map(String::as_str);
        let outcome = match found.or(present).unwrap_or_default() {
            found if old > 0 && Some(found) != present => GivenBack::OnDelete(old),
            found => GivenBack::AsFound(found.into()),
        };
        if dry_run {
            return Ok(outcome);
        }

        let mut patch = json!({"metadata": {
            "resourceVersion": history.set.metadata.resource_version,
            "annotations": {PLAN_ANNOTATION: null, FOUND_STRATEGY_ANNOTATION: null,
                NUDGE_ANNOTATION: null, ROLLOUT_ANNOTATION: null,
                STARTUP_ANNOTATION: null, TOLERATION_ANNOTATION: null},
        }});
        if let GivenBack::AsFound(strategy) = &outcome {
            patch["spec"]["updateStrategy"]["type"] = json!(strategy);
        }
        let mut patched = self.patch_daemon_set(set, patch).await?;
        // That made the strategy our field, which would be in the way of a server-side apply.
        while patched.managed_fields().iter().any(is_ours) {
            let mut others = patched.managed_fields().to_vec();
            others.retain(|entry| !is_ours(entry));
            if others.is_empty() {
                // An empty list means "leave them as they are"; one empty entry clears them.
                others.push(Default::default());
            }
            let version = patched.resource_version();
            let patch = json!({"metadata": {"resourceVersion": version, "managedFields": others}});
            match self.patch_daemon_set(set, patch).await {
                Err(kube::Error::Api(status)) if status.is_conflict() => {
                    patched = self.raw::<DaemonSet>(Some(set.namespace())).get(set.name()).await?;
                }
                other => return Ok(other.map(|_| outcome)?),
            }
        }
        Ok(outcome)
    }
}

fn is_ours(entry: &k8s_openapi::apimachinery::pkg::apis::meta::v1::ManagedFieldsEntry) -> bool {
    entry.manager.as_deref() == Some(FIELD_MANAGER)
}
