//! Pod templates with names, and the ways to refer to one.

use std::{collections::BTreeMap, fmt, str::FromStr, sync::Arc};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    Invalid,
    names::{DaemonSetRef, RevisionId},
    observed::Pod,
    placement::Placement,
    selector::Labels,
    template,
};

/// A pod template, and what is read from it often.
#[derive(Debug, PartialEq)]
pub struct Template {
    /// As the API server gave it.
    pub json: Value,
    /// Its labels.
    pub labels: Labels,
    /// Its images.
    pub images: Vec<String>,
    /// The nodes that it chooses.
    pub placement: Placement,
}

impl Template {
    /// Reads a template that the API server has validated.
    pub fn new(json: Value) -> Arc<Self> {
        Arc::new(Self {
            labels: template::labels(&json),
            images: template::images(&json),
            placement: Placement::of(&json),
            json,
        })
    }
}

/// A name of a revision.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alias {
    /// A ControllerRevision's name, or a declared one.
    pub name: String,
    /// The ControllerRevision's hash. A declared name has none.
    pub hash: Option<String>,
}

/// One template of a DaemonSet, under all of its names.
#[derive(Clone, Debug, PartialEq)]
pub struct Revision {
    /// Its digest when it was first seen.
    pub id: RevisionId,
    /// Oldest first.
    pub aliases: Vec<Alias>,
    /// The template.
    pub template: Arc<Template>,
    /// Higher is newer. A template that the DaemonSet returns to becomes the newest again.
    pub serial: u32,
    /// When it was first seen.
    pub created_at: Timestamp,
}

impl Revision {
    /// The name to show: a declared one if it has one.
    pub fn name(&self) -> &str {
        let alias = self.aliases.iter().min_by_key(|alias| alias.hash.is_some());
        alias.map_or(&self.id, |alias| &alias.name)
    }

    /// The hashes that the controller has given it, oldest first.
    pub fn hashes(&self) -> impl Iterator<Item = &str> {
        self.aliases.iter().filter_map(|alias| alias.hash.as_deref())
    }

    /// The `controller-revision-hash` of a pod that is swapped to it.
    pub fn hash_label(&self) -> &str {
        self.hashes().last().unwrap_or(&self.id)
    }

    /// Whether `pod` runs it.
    pub fn runs_in(&self, pod: &Pod) -> bool {
        match &pod.revision {
            Some(id) => *id == self.id,
            None => self.hashes().any(|hash| *hash == *pod.hash),
        }
    }
}

/// How a rule or a declaration names a revision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RevisionRef {
    /// The DaemonSet's template, whatever it becomes.
    Latest,
    /// The newest revision that runs this image.
    Image(String),
    /// A name or a hash.
    Name(String),
}

impl FromStr for RevisionRef {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        let forms = "`latest`, `image=REF`, or a revision's name or hash";
        match text.split_once('=') {
            Some((key, image)) if key.trim().eq_ignore_ascii_case("image") && !image.is_empty() => {
                Ok(Self::Image(image.trim().into()))
            }
            _ if text.eq_ignore_ascii_case("latest") => Ok(Self::Latest),
            _ if text.is_empty() => Err(Invalid(format!("a revision is required: {forms}"))),
            None if text.contains([':', '/']) => {
                Err(Invalid(format!("{text:?} looks like an image: write image={text}")))
            }
            None => Ok(Self::Name(text.into())),
            Some(_) => Err(Invalid(format!("{text:?} is none of {forms}"))),
        }
    }
}

impl fmt::Display for RevisionRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Latest => f.write_str("latest"),
            Self::Image(image) => write!(f, "image={image}"),
            Self::Name(name) => f.write_str(name),
        }
    }
}

/// The known revisions of one DaemonSet.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog(BTreeMap<RevisionId, Revision>);

impl Catalog {
    /// A catalog with no revisions.
    pub const EMPTY: Self = Self(BTreeMap::new());

    /// The revision with this ID.
    pub fn get(&self, id: &RevisionId) -> Option<&Revision> {
        self.0.get(id)
    }

    /// All of them, in no useful order.
    pub fn iter(&self) -> impl Iterator<Item = &Revision> {
        self.0.values()
    }

    /// Adds a revision, or replaces the one with its ID.
    pub fn insert(&mut self, revision: Revision) {
        self.0.insert(revision.id.clone(), revision);
    }

    /// The revision with this name, hash or ID.
    pub fn named(&self, name: &str) -> Option<&Revision> {
        let is = |alias: &Alias| alias.name == name || alias.hash.as_deref() == Some(name);
        self.iter().find(|revision| revision.aliases.iter().any(is)).or(self.0.get(name))
    }

    /// The revision that `pod` runs.
    pub fn of(&self, pod: &Pod) -> Option<&Revision> {
        match &pod.revision {
            Some(id) => self.get(id),
            None => self.iter().find(|revision| revision.runs_in(pod)),
        }
    }

    /// What to call the revision that `pod` runs, known or not.
    pub fn name_of(&self, pod: &Pod) -> String {
        self.of(pod).map_or(&*pod.hash, Revision::name).into()
    }

    /// Gives the template with this ID another name, adding it as the newest if it is new.
    pub fn learn(&mut self, id: RevisionId, alias: Alias, template: Arc<Template>, now: Timestamp) {
        let serial = self.next_serial();
        let new = Revision { id: id.clone(), aliases: vec![], template, serial, created_at: now };
        self.0.entry(id).or_insert(new).aliases.push(alias);
    }

    /// Takes a declared name away, and with it a revision that has no other.
    pub fn forget(&mut self, name: &str) {
        self.0.retain(|_, revision| {
            revision.aliases.retain(|alias| alias.hash.is_some() || alias.name != name);
            !revision.aliases.is_empty()
        });
    }

    /// Notes that the DaemonSet has this template now.
    pub fn make_current(&mut self, id: &RevisionId) {
        let native = self.iter().filter(|revision| revision.hashes().next().is_some());
        let newest = native.map(|revision| revision.serial).max().unwrap_or_default();
        let next = self.next_serial();
        if let Some(revision) = self.0.get_mut(id).filter(|revision| revision.serial < newest) {
            revision.serial = next;
        }
    }

    fn next_serial(&self) -> u32 {
        self.iter().map(|revision| revision.serial + 1).max().unwrap_or(1)
    }

    /// The revision that `reference` names. `latest` is the DaemonSet's template, if it exists.
    pub fn resolve(
        &self,
        set: &DaemonSetRef,
        reference: &RevisionRef,
        latest: Option<&RevisionId>,
    ) -> Result<&Revision, Invalid> {
        let found = match reference {
            RevisionRef::Latest => latest.and_then(|id| self.get(id)),
            RevisionRef::Name(name) => self.named(name),
            RevisionRef::Image(image) => self
                .iter()
                .filter(|revision| revision.template.images.contains(image))
                .max_by_key(|revision| revision.serial),
        };
        found.ok_or_else(|| {
            let mut known: Vec<_> = self.iter().collect();
            known.sort_by_key(|revision| std::cmp::Reverse(revision.serial));
            let show = |r: &&Revision| format!("{} ({})", r.name(), r.template.images.join(", "));
            let known: Vec<_> = known.iter().take(10).map(show).collect();
            let way_out = if known.is_empty() {
                "It has none yet: install the DaemonSet, or declare one with `kind: Revision`"
                    .into()
            } else {
                format!("It has {}; `kind: Revision` declares another", known.join(", "))
            };
            Invalid(format!("{set} has no revision {reference}. {way_out}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_image_names_the_newest_revision_that_runs_it() {
        let mut catalog = Catalog::default();
        for (id, image) in [("b", "agent:1"), ("a", "agent:1"), ("c", "agent:2")] {
            let template = Template::new(json!({"spec": {"containers": [{"image": image}]}}));
            let alias = Alias { name: id.into(), hash: Some(id.into()) };
            catalog.learn(id.into(), alias, template, Timestamp::UNIX_EPOCH);
        }
        let named = |catalog: &Catalog| {
            let reference = "image=agent:1".parse().unwrap();
            catalog.resolve(&"a/b".into(), &reference, None).unwrap().id.to_string()
        };
        assert_eq!(named(&catalog), "a");
        // As when the DaemonSet is rolled back to it.
        catalog.make_current(&"b".into());
        assert_eq!(named(&catalog), "b");
    }
}
