//! What Lockstep keeps in the cluster, so that a replica can start without Postgres: the webhooks'
//! certificate authority, and a copy of the plans. Templates may hold secrets, so both are Secrets.

use std::{
    collections::BTreeMap,
    io::{Read, Write},
    pin::pin,
};

use flate2::{Compression, read::GzDecoder, write::GzEncoder};
use futures::TryStreamExt;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::{ByteString, api::core::v1::Secret};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams, ObjectMeta},
    runtime::watcher::watch_object,
};
use lockstep_core::position::Position;

use super::{Cluster, Error, Result, post_params, unless_overtaken, unless_present};

const AUTHORITY: &str = "lockstep-webhook";
/// The first part of the copy, which names the others. Replacing it replaces them all at once.
const COPY: &str = "lockstep-plans";
const KIND_LABEL: &str = "lockstep.dev/holds";
const POSITION_ANNOTATION: &str = "lockstep.dev/position";
/// A position that the database had reached, and has lost, beyond what was copied.
const LOST_ANNOTATION: &str = "lockstep.dev/lost";
const REST_ANNOTATION: &str = "lockstep.dev/rest";
/// No write takes this long, so an older part that the copy does not name never will be.
const LONGEST_WRITE: SignedDuration = SignedDuration::from_secs(15);
/// A Secret takes 1 MiB.
const PART_BYTES: usize = 900 << 10;

/// What all replicas share in order to serve one cluster's webhooks.
#[derive(Clone, PartialEq, Eq)]
pub struct Authority {
    /// The certificate that the API server trusts, as PEM.
    pub certificate: String,
    /// Its key, as PEM.
    pub key: String,
    /// The first segment of the webhooks' paths. They hand out templates, so it is a secret.
    pub path: String,
}

impl Authority {
    fn of(secret: &Secret) -> Result<Self> {
        let text = |key| Ok::<_, Error>(String::from_utf8_lossy(field(secret, key)?).into_owned());
        Ok(Self { certificate: text("ca.crt")?, key: text("ca.key")?, path: text("path")? })
    }
}

fn damaged(name: &str, cause: impl std::fmt::Display) -> Error {
    Error::NotYet(format!(
        "the Secret {name} is damaged ({cause}); delete it to have it made again"
    ))
}

fn field<'a>(secret: &'a Secret, key: &str) -> Result<&'a [u8]> {
    let found = secret.data.as_ref().and_then(|data| data.get(key));
    Ok(&found.ok_or_else(|| damaged(&secret.name_any(), format!("it has no {key}")))?.0)
}

fn annotation<'a>(head: &'a ObjectMeta, key: &str) -> Option<&'a str> {
    head.annotations.as_ref()?.get(key).map(String::as_str)
}

/// The position under the first of `keys` that the head has.
fn position(head: &ObjectMeta, keys: &[&str]) -> Result<Position> {
    let text = keys.iter().find_map(|key| annotation(head, key)).unwrap_or_default();
    serde_json::from_str(text).map_err(|error| damaged(COPY, error))
}

fn furthest(head: &ObjectMeta) -> Result<Position> {
    position(head, &[LOST_ANNOTATION, POSITION_ANNOTATION])
}

fn rest(head: &ObjectMeta) -> impl Iterator<Item = &str> {
    annotation(head, REST_ANNOTATION).unwrap_or_default().split_whitespace()
}

fn secret(name: &str, kind: &str, data: &[(&str, &[u8])]) -> Secret {
    let data = data.iter().map(|(key, value)| ((*key).into(), ByteString(value.to_vec())));
    let labels = BTreeMap::from([(KIND_LABEL.into(), kind.into())]);
    Secret {
        metadata: ObjectMeta {
            name: Some(name.into()),
            labels: Some(labels),
            ..Default::default()
        },
        data: Some(data.collect()),
        ..Default::default()
    }
}

impl Cluster {
    fn secrets(&self) -> Api<Secret> {
        self.within(&self.namespace)
    }

    /// Creates a Secret, unless someone else just has.
    async fn create_secret(&self, secret: &Secret) -> Result<()> {
        unless_present(self.secrets().create(&post_params(), secret).await)
    }

    /// The cluster's authority. If it has none, it gets `new`.
    pub async fn authority(&self, new: Authority) -> Result<Authority> {
        if let Some(found) = self.secrets().get_opt(AUTHORITY).await? {
            return Authority::of(&found);
        }
        let data = [("ca.crt", &new.certificate), ("ca.key", &new.key), ("path", &new.path)];
        let data = data.map(|(key, text)| (key, text.as_bytes()));
        self.create_secret(&secret(AUTHORITY, "authority", &data)).await?;
        Authority::of(&self.secrets().get(AUTHORITY).await?)
    }

    /// Returns when the cluster's authority is no longer `known`.
    pub async fn authority_changed(&self, known: &Authority) -> Result<()> {
        let mut changes = pin!(watch_object(self.secrets(), AUTHORITY));
        while let Some(Some(found)) = changes.try_next().await? {
            if Authority::of(&found)? != *known {
                break;
            }
        }
        Ok(())
    }

    /// How far the database is known to have come, if there is a copy.
    pub async fn furthest_position(&self) -> Result<Option<Position>> {
        let head = self.secrets().get_metadata_opt(COPY).await?;
        head.map(|head| furthest(&head.metadata)).transpose()
    }

    /// How far the copy itself has come, if there is one.
    pub async fn copied_position(&self) -> Result<Option<Position>> {
        let head = self.secrets().get_metadata_opt(COPY).await?;
        head.map(|head| position(&head.metadata, &[POSITION_ANNOTATION])).transpose()
    }

    /// Notes on the copy that the database has lost `reached`, so that no replica acts on it.
    pub async fn note_loss(&self, reached: Position) -> Result<()> {
        let mut head = self.secrets().get(COPY).await?;
        if reached.covers(&furthest(&head.metadata)?).is_ok() {
            head.annotations_mut()
                .insert(LOST_ANNOTATION.into(), serde_json::json!(reached).to_string());
            self.secrets().replace(COPY, &post_params(), &head).await?;
        }
        Ok(())
    }

    /// The copy, if there is one.
    pub async fn read_copy(&self) -> Result<Option<(Position, String)>> {
        let Some(head) = self.secrets().get_opt(COPY).await? else { return Ok(None) };
        let mut packed = field(&head, "part")?.to_vec();
        for name in rest(&head.metadata) {
            packed.extend(field(&self.secrets().get(name).await?, "part")?);
        }
        let mut json = String::new();
        GzDecoder::new(&*packed).read_to_string(&mut json).map_err(|error| damaged(COPY, error))?;
        Ok(Some((position(&head.metadata, &[POSITION_ANNOTATION])?, json)))
    }

    /// Replaces the copy, unless that would lose some of it.
    pub async fn write_copy(&self, at: Position, json: &str) -> Result<()> {
        let (api, mut packer) = (self.secrets(), GzEncoder::new(Vec::new(), Compression::fast()));
        let packed = packer.write_all(json.as_bytes()).and_then(|()| packer.finish());
        let packed = packed.map_err(|error| Error::NotYet(error.to_string()))?;

        let parts = ListParams::default().labels(&format!("{KIND_LABEL}=plans"));
        let found = api.list_metadata(&parts);
        let (old_head, old_parts): (Vec<_>, Vec<_>) = found
            .await?
            .into_iter()
            .map(|part| part.metadata)
            .partition(|part| part.name.as_deref() == Some(COPY));
        let old_head = old_head.first();
        if let Some(head) = old_head {
            at.covers(&furthest(head)?).map_err(Error::Mismatch)?;
        }
        let old_rest: Vec<_> = old_head.into_iter().flat_map(rest).collect();
        // Writes that keep failing must not fill etcd.
        for part in &old_parts {
            let name = part.name.as_deref().unwrap_or_default();
            let made = part.creation_timestamp.as_ref().map_or_default(|time| time.0);
            if !old_rest.contains(&name) && made + LONGEST_WRITE < Timestamp::now() {
                self.delete_secret(name).await?;
            }
        }

        let (mut parts, mut names) = (packed.chunks(PART_BYTES), Vec::new());
        let mut head = secret(COPY, "plans", &[("part", parts.next().unwrap_or_default())]);
        for part in parts {
            let name = format!("{COPY}-{}", uuid::Uuid::new_v4().simple());
            self.create_secret(&secret(&name, "plans", &[("part", part)])).await?;
            names.push(name);
        }
        head.annotations_mut().extend([
            (POSITION_ANNOTATION.into(), serde_json::json!(at).to_string()),
            (REST_ANNOTATION.into(), names.join(" ")),
        ]);
        head.metadata.resource_version = old_head.and_then(|head| head.resource_version.clone());
        match old_head {
            Some(_) => api.replace(COPY, &post_params(), &head).await?,
            None => api.create(&post_params(), &head).await?,
        };
        for name in old_rest {
            self.delete_secret(name).await?;
        }
        Ok(())
    }

    async fn delete_secret(&self, name: &str) -> Result<()> {
        unless_overtaken(self.secrets().delete(name, &DeleteParams::default()).await)
    }

    /// Deletes the authority and the copy, and says whether there was either.
    pub async fn delete_secrets(&self, dry_run: bool) -> Result<bool> {
        let found = self.secrets().list_metadata(&ListParams::default().labels(KIND_LABEL)).await?;
        for secret in found.iter().filter(|_| !dry_run) {
            self.delete_secret(&secret.name_any()).await?;
        }
        Ok(!found.items.is_empty())
    }
}
