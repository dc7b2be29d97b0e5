//! Registering the webhooks, and seeing that the API server calls them.

mod configuration;

use std::{pin::pin, time::Duration};

use configuration::configuration;
use futures::TryStreamExt;
use k8s_openapi::api::{
    admissionregistration::v1::MutatingWebhookConfiguration as Configuration, core::v1::PodTemplate,
};
use kube::{ResourceExt, api::DeleteParams, runtime::watcher::watch_object};
use lockstep_core::{guard::Guard, names::STARTUP_ANNOTATION, position::Position};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{Cluster, Error, Result, post_params, unless_overtaken};

/// Webhooks run in the order of their configurations' names. Ours replaces the whole spec, so it
/// has to come before any that injects something.
const NAME: &str = "000-lockstep";
const REGISTRAR_ANNOTATION: &str = "lockstep.dev/registrar";
const PROBE_LABEL: &str = "lockstep.dev/probe";
/// Where the webhook writes the serial that a probe reached it under.
pub const PROBE_ANNOTATION: &str = "lockstep.dev/answered";

/// Several in a row, since a cluster may have several API servers.
const PROBES: u32 = 3;

/// How the API server reaches the replicas.
#[derive(Clone, PartialEq, Eq)]
pub struct Endpoint {
    /// As `https://HOST:PORT`.
    pub url: String,
    /// What this cluster's webhooks are served under.
    pub authority: super::Authority,
}

/// The leader that wrote the configuration, by which one that wakes late is kept from writing it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Registrar {
    /// The history of its database.
    pub lineage: uuid::Uuid,
    /// Its term.
    pub epoch: i64,
    #[serde(skip)]
    position: Position,
}

impl Registrar {
    /// The leader of `epoch`, whose database is at `position`.
    pub fn new(position: Position, epoch: i64) -> Self {
        Self { lineage: position.lineage, epoch, position }
    }

    fn of(configuration: &Configuration) -> Option<Self> {
        serde_json::from_str(configuration.annotations().get(REGISTRAR_ANNOTATION)?).ok()
    }

    fn may_replace(&self, found: &Configuration) -> Result<()> {
        match Self::of(found) {
            Some(other) if !self.position.continues(other.lineage) => Err(Error::Foreign),
            Some(other) if other.epoch > self.epoch => {
                Err(Error::NotYet("a later leader has registered the webhooks".into()))
            }
            _ => Ok(()),
        }
    }
}

/// What one write of the configuration left.
#[derive(Debug, PartialEq, Eq)]
pub struct Registration(Option<String>, Option<i64>);

impl Registration {
    fn of(configuration: &Configuration) -> Self {
        Self(configuration.uid(), configuration.metadata.generation)
    }
}

impl Cluster {
    /// Who registered the webhooks, if they are.
    pub async fn registrar(&self) -> Result<Option<Registrar>> {
        Ok(self.all::<Configuration>().get_opt(NAME).await?.as_ref().and_then(Registrar::of))
    }

    /// Whether the webhooks are registered with this certificate.
    pub async fn trusts(&self, certificate: &str) -> Result<bool> {
        let webhooks = self.all::<Configuration>().get(NAME).await?.webhooks.unwrap_or_default();
        let mut bundles = webhooks.into_iter().filter_map(|hook| hook.client_config.ca_bundle);
        Ok(bundles.any(|bundle| bundle.0 == certificate.as_bytes()))
    }

    /// Writes the configuration, and returns once dry runs show it in force.
    pub async fn register(
        &self,
        to: &Endpoint,
        by: &Registrar,
        guard: &Guard,
        serial: u64,
    ) -> Result<Registration> {
        let api = self.all::<Configuration>();
        let serial = format!("{}-{serial}", by.epoch);
        let mut wanted: Configuration =
            serde_json::from_value(configuration(to, by, guard, &serial))
                .map_err(kube::Error::SerdeError)?;
        let written = match api.get_opt(NAME).await? {
            Some(found) => {
                by.may_replace(&found)?;
                wanted.metadata.resource_version = found.metadata.resource_version;
                api.replace(NAME, &post_params(), &wanted).await?
            }
            None => api.create(&post_params(), &wanted).await?,
        };
        // The API server takes the configuration in whole, after some milliseconds. So when the
        // probe's entry is the new one, the others are too.
        let (mut in_a_row, mut last) = (0, Ok(None));
        for attempt in 0..12 {
            last = self.probe().await;
            if matches!(&last, Ok(Some(answer)) if *answer == serial) {
                in_a_row += 1;
                if in_a_row == PROBES {
                    return Ok(Registration::of(&written));
                }
            } else {
                in_a_row = 0;
                tokio::time::sleep(Duration::from_millis(1 << attempt.min(8))).await;
            }
        }
        Err(Error::NotYet(match last {
            Ok(_) => "the API server has not taken in the webhook configuration".into(),
            Err(error) => {
                format!("the API server can't call the webhook; check --webhook-url: {error}")
            }
        }))
    }

    /// Makes a dry run that only the probe's webhook sees, and returns its answer.
    pub async fn probe(&self) -> Result<Option<String>> {
        let object = json!({
            "metadata": {"generateName": "lockstep-probe-", "labels": {PROBE_LABEL: "true"}},
            "template": {"spec": {"containers": [{"name": "probe", "image": "probe"}]}},
        });
        let answered = self.dry_run::<PodTemplate>("default", object).await?;
        Ok(answered.annotations().get(PROBE_ANNOTATION).cloned())
    }

    /// Returns when someone has changed or deleted the configuration.
    pub async fn registration_changed(&self, registration: &Registration) -> Result<()> {
        let mut changes = pin!(watch_object(self.all::<Configuration>(), NAME));
        while let Some(Some(found)) = changes.try_next().await? {
            if Registration::of(&found) != *registration {
                break;
            }
        }
        Ok(())
    }

    /// Whether the webhooks are registered, by any installation.
    pub async fn is_registered(&self) -> Result<bool> {
        Ok(self.all::<Configuration>().get_opt(NAME).await?.is_some())
    }

    /// The startup taint that the registered webhooks serve.
    pub async fn registered_startup_taint(&self) -> Result<Option<String>> {
        let found = self.all::<Configuration>().get_opt(NAME).await?;
        Ok(found.and_then(|found| found.annotations().get(STARTUP_ANNOTATION).cloned()))
    }

    /// Deletes the configuration, and returns once the API server no longer calls it.
    pub async fn unregister(&self) -> Result<()> {
        unless_overtaken(self.all::<Configuration>().delete(NAME, &DeleteParams::default()).await)?;
        for _ in 0..50 {
            if matches!(self.probe().await, Ok(None)) {
                return Ok(());
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        self.probe().await.map(drop)
    }
}
