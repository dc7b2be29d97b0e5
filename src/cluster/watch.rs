//! The watches that feed a cluster's state.

use std::{fmt::Debug, pin::pin, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::{apps::v1::DaemonSet, core::v1 as k8s};
use kube::{
    Api, Resource,
    api::DynamicObject,
    runtime::watcher::{self, watcher},
};
use lockstep_core::{Event, names::HASH_LABEL, observed::Contact, state::Watched};
use serde::de::DeserializeOwned;
use tokio::time::Instant;

use super::{Cluster, Error, lean::LeanPod, summary};

/// A watch is renewed this often, in seconds, which bounds the life of one on a dead connection.
const RENEWAL: u32 = 30;
const PULSE: Duration = Duration::from_secs(2);
const PULSE_TIMEOUT: Duration = Duration::from_secs(5);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// A watch that has lasted this long was sound, even if nothing changed for it to tell of.
const SOUND: Duration = Duration::from_secs(1);

impl Cluster {
    /// Reports the nodes, the DaemonSets and their pods, and each change to them, without end.
    pub async fn watch(&self, report: impl Fn(Event)) {
        let all = || watcher::Config::default().timeout(RENEWAL);
        let node = |node| Watched::Changed(summary::node(node));
        let set = |set: DynamicObject| match set.metadata.deletion_timestamp {
            None => Watched::Changed(summary::daemon_set(&set)),
            Some(_) => Watched::Deleted(summary::daemon_set(&set)),
        };
        let pod = |LeanPod(pod)| match summary::pod(&pod) {
            pod if pod.daemon_set.is_empty() => Watched::Deleted(pod),
            pod => Watched::Changed(pod),
        };
        let pulse = async {
            loop {
                tokio::time::sleep(PULSE).await;
                let answer = tokio::time::timeout(PULSE_TIMEOUT, self.urgent.apiserver_version());
                report(Event::Contact(match answer.await {
                    Ok(Ok(_)) => Contact::Answers,
                    Ok(Err(error)) => Contact::Fails(Error::from(error).to_string()),
                    Err(_) => Contact::Silent,
                }));
            }
        };
        tokio::join!(
            pulse,
            self.watch_replicas(all(), &report),
            follow(self.all::<k8s::Node>(), all(), node, |news| report(Event::Nodes(news))),
            follow(self.raw::<DaemonSet>(None), all(), set, |n| report(Event::DaemonSets(n))),
            follow(self.all::<LeanPod>(), all().labels(HASH_LABEL), pod, |n| report(Event::Pods(
                n
            ))),
        );
    }
}

/// Follows one kind of object. `summarize` gives `Deleted` for one that counts as absent.
pub(super) async fn follow<K, T>(
    api: Api<K>,
    config: watcher::Config,
    summarize: impl Fn(K) -> Watched<T>,
    mut report: impl FnMut(Watched<T>),
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    let mut pause = Duration::ZERO;
    loop {
        let mut events = pin!(watcher(api.clone(), config.clone()));
        // Only summaries pile up during a list, and nothing sees them until it is whole.
        let (mut listed, mut watching_since) = (Vec::new(), None);
        while let Some(event) = events.next().await {
            match event {
                Ok(watcher::Event::Init) => listed.clear(),
                Ok(watcher::Event::InitApply(object)) => {
                    if let Watched::Changed(summary) = summarize(object) {
                        listed.push(summary);
                    }
                }
                Ok(watcher::Event::InitDone) => {
                    watching_since = Some(Instant::now());
                    report(Watched::Listed(std::mem::take(&mut listed)))
                }
                Ok(watcher::Event::Apply(object)) => {
                    pause = Duration::ZERO;
                    report(summarize(object));
                }
                Ok(watcher::Event::Delete(object)) => report(match summarize(object) {
                    Watched::Changed(summary) => Watched::Deleted(summary),
                    other => other,
                }),
                Err(error) => {
                    tracing::warn!(%error, url = api.resource_url(), "a watch failed; listing again");
                    break;
                }
            }
        }
        // A watch that resumes does not say when it has caught up. A list does.
        report(Watched::Lost);
        if watching_since.is_some_and(|since| since.elapsed() >= SOUND) {
            pause = Duration::ZERO;
        }
        pause = (pause * 2).clamp(Duration::from_millis(100), LONGEST_PAUSE);
        tokio::time::sleep(pause).await;
    }
}
