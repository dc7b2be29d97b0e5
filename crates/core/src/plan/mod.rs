//! Plans, their versions, and which version each node follows.

mod follows;
mod rollback;
mod rules;
mod slot;
mod spec;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

pub use follows::{Follow, Follows};
pub use rollback::HeldBack;
pub use rules::{Rule, Rules};
use serde::{Deserialize, Serialize};
pub use slot::{Charge, GivenUp, Slot};
pub use spec::{DaemonRules, Hotfix, PlanSpec, StartupTaint};

use crate::{
    names::{DaemonSetRef, NodeName, PlanName, RevisionId},
    observed::DaemonSet,
    rollout::{Entry, History, Rollout},
    selector::Facts,
};

/// The revision that each rule stands for. `latest` has none until its DaemonSet exists.
pub type Resolution = BTreeMap<DaemonSetRef, Vec<Option<RevisionId>>>;

/// What a version's spec meant when the version was made.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Meaning {
    /// What its rules stand for.
    pub resolution: Resolution,
    /// The DaemonSets that were rolled back, and take their rules from an earlier version. The
    /// spec stays as it was applied, so that applying it again tries nothing again.
    pub held_back: BTreeMap<DaemonSetRef, HeldBack>,
    /// For a rollback, the version that it goes back to.
    pub rollback_to: Option<u32>,
}

/// A plan at one moment, with its references frozen.
#[derive(Clone, Debug, PartialEq)]
pub struct Version {
    /// What was written.
    pub spec: Arc<PlanSpec>,
    /// What that meant.
    pub meaning: Meaning,
    /// Its number, and how far it has come.
    pub rollout: Rollout,
}

impl Version {
    /// What the rules of `set` stand for.
    pub fn revisions(&self, set: &DaemonSetRef) -> &[Option<RevisionId>] {
        self.meaning.resolution.get(set).map_or(&[], Vec::as_slice)
    }

    /// What its own rules give a node with these facts.
    pub fn planned(&self, set: &DaemonSetRef, facts: &Facts) -> Planned<'_> {
        let Some((rules, at)) = self.spec.rules(set).and_then(|r| Some((r, r.winner(facts)?)))
        else {
            return Planned::Unplanned;
        };
        match self.revisions(set).get(at) {
            Some(Some(revision)) => Planned::Rule { rule: &rules.rules[at].name, revision },
            _ => Planned::Unresolved,
        }
    }

    /// Whether it has finished, or goes back to one that had. The version that a rollback undoes
    /// may have finished too, and is not to be fallen back on.
    fn is_good(&self) -> bool {
        self.rollout.finished_at.is_some() || self.meaning.rollback_to.is_some()
    }

    fn entry(&self) -> Entry<'_> {
        let is_rollback = self.meaning.rollback_to.is_some();
        Entry { rollout: &self.rollout, policy: &self.spec.rollout, is_rollback }
    }
}

/// What a plan gives one node of one DaemonSet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Planned<'a> {
    /// This revision, and no other.
    Rule {
        /// The rule that says so.
        rule: &'a str,
        /// The revision.
        revision: &'a RevisionId,
    },
    /// The same, by a hotfix.
    Hotfix(&'a Hotfix),
    /// The node has not moved since the DaemonSet came under the plan. Its pod stays, and a new
    /// one gets this revision.
    Kept(&'a RevisionId),
    /// `latest`, of a DaemonSet whose template has not been read yet.
    Unresolved,
    /// No rule matches.
    Unplanned,
}

impl<'a> Planned<'a> {
    /// The revision of a new pod.
    pub fn revision(self) -> Option<&'a RevisionId> {
        match self {
            Self::Rule { revision, .. } | Self::Kept(revision) => Some(revision),
            Self::Hotfix(hotfix) => Some(&hotfix.revision),
            Self::Unresolved | Self::Unplanned => None,
        }
    }

    /// The revision for whose sake a running pod is replaced.
    pub fn enforced(self) -> Option<&'a RevisionId> {
        self.revision().filter(|_| !matches!(self, Self::Kept(_)))
    }
}

/// A plan, with all that is recorded of its rollouts.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    /// The newest version.
    pub newest: Version,
    /// The others.
    pub earlier: BTreeMap<u32, Version>,
    /// Its DaemonSets, each with the version at which it joined.
    pub members: BTreeMap<DaemonSetRef, u32>,
    /// The rules that come before those of every version, newest first.
    pub hotfixes: Vec<Hotfix>,
    /// Who paused it.
    pub paused_by: Option<String>,
    /// The place of each node.
    pub follows: Follows,
    /// The nodes being updated.
    pub slots: BTreeMap<NodeName, Slot>,
}

impl Plan {
    /// A plan with one version, and nothing else recorded.
    pub fn new(newest: Version) -> Self {
        Self {
            newest,
            earlier: BTreeMap::new(),
            members: BTreeMap::new(),
            hotfixes: Vec::new(),
            paused_by: None,
            follows: Follows::default(),
            slots: BTreeMap::new(),
        }
    }

    /// Makes `version` the newest.
    pub fn supersede(&mut self, version: Version) {
        let superseded = std::mem::replace(&mut self.newest, version);
        self.earlier.insert(superseded.rollout.number, superseded);
    }

    /// Its name.
    pub fn name(&self) -> &PlanName {
        &self.newest.spec.name
    }

    /// The number of its newest version.
    pub fn number(&self) -> u32 {
        self.newest.rollout.number
    }

    /// The key of its startup taint.
    pub fn startup_key(&self) -> Option<&str> {
        self.newest.spec.startup_taint.as_ref().map(|taint| taint.key.as_str())
    }

    /// Whether a DaemonSet has been made what this plan needs it to be.
    pub fn has_enrolled(&self, set: &DaemonSet) -> bool {
        set.on_delete
            && set.plan.as_deref() == Some(self.name())
            && set.startup_taint.as_deref() == self.startup_key()
            && self.startup_key().is_none_or(|key| set.placement.tolerates_startup(key))
    }

    /// One of its versions.
    pub fn version(&self, number: u32) -> Option<&Version> {
        if number == self.number() { Some(&self.newest) } else { self.earlier.get(&number) }
    }

    /// Its versions, newest first.
    pub fn versions(&self) -> impl Iterator<Item = &Version> {
        [&self.newest].into_iter().chain(self.earlier.values().rev())
    }

    /// Its versions, for the phase engine.
    pub fn history(&self) -> History<'_> {
        History {
            newest: self.newest.entry(),
            earlier: self.earlier.values().map(Version::entry).collect(),
            paused_by: self.paused_by.as_deref(),
            deleted: None,
        }
    }

    /// What a new node follows: the last version that is known to be good, or the first.
    pub fn version_for_new_nodes(&self) -> u32 {
        let first = self.earlier.values().next().unwrap_or(&self.newest);
        self.versions().find(|version| version.is_good()).unwrap_or(first).rollout.number
    }

    /// The version that `node` follows.
    pub fn followed(&self, node: &str) -> u32 {
        self.follows.get(node).map_or_else(|| self.version_for_new_nodes(), |f| f.place.version)
    }

    /// The position of the phase in which the newest version changed `node`, if it has.
    pub fn entered(&self, node: &str) -> Option<usize> {
        self.follows.get(node).filter(|f| f.place.version == self.number())?.place.phase
    }

    /// Whether `node` was changed in a phase whose soak is not over.
    pub fn is_soaking(&self, node: &str) -> bool {
        self.entered(node).is_some_and(|phase| self.newest.entry().is_soaking(phase))
    }

    /// The hotfix that wins a node with these facts.
    pub fn hotfix(&self, set: &DaemonSetRef, facts: &Facts) -> Option<&Hotfix> {
        self.hotfixes.iter().find(|fix| fix.daemon_set == *set && fix.selector.matches(facts))
    }

    /// What `node`, with these facts, is given while it follows `version`.
    pub fn planned(
        &self,
        set: &DaemonSetRef,
        node: &str,
        facts: &Facts,
        version: u32,
    ) -> Planned<'_> {
        let hotfix = self.hotfix(set, facts).filter(|_| self.members.contains_key(set));
        hotfix.map_or_else(|| self.by_rules(set, node, facts, version), Planned::Hotfix)
    }

    /// The same, hotfixes apart.
    pub(crate) fn by_rules(
        &self,
        set: &DaemonSetRef,
        node: &str,
        facts: &Facts,
        version: u32,
    ) -> Planned<'_> {
        let Some(&joined) = self.members.get(set) else { return Planned::Unplanned };
        let by =
            |number| self.version(number).map_or(Planned::Unplanned, |v| v.planned(set, facts));
        let pin = || self.follows.get(node).and_then(|follow| follow.pins.get(set));
        if version < joined {
            let first = by(joined);
            return pin().or(first.revision()).map_or(first, Planned::Kept);
        }
        match self.version(version).and_then(|version| version.meaning.held_back.get(set)) {
            None => by(version),
            Some(HeldBack::Version(source)) => by(*source),
            Some(HeldBack::Pins { usual }) => {
                Planned::Rule { rule: "(before the plan)", revision: pin().unwrap_or(usual) }
            }
        }
    }

    /// What a new pod gets in place of `planned`, if that was given up on the node: what the
    /// version that the node came from gives its present facts.
    pub(crate) fn fallback(
        &self,
        set: &DaemonSetRef,
        node: &str,
        facts: &Facts,
        planned: &RevisionId,
    ) -> Option<&RevisionId> {
        let slot = self.slots.get(node)?;
        slot.given_up.as_ref().filter(|given_up| given_up.revisions.contains(planned))?;
        self.by_rules(set, node, facts, *slot.came_from.get(set)?).revision()
    }

    /// The versions whose rules for `set` some node, present or to come, is given, and the pins.
    pub(crate) fn sources(&self, set: &DaemonSetRef) -> (Vec<&Version>, BTreeSet<&RevisionId>) {
        let joined = self.members.get(set).copied().unwrap_or_default();
        let given_up = self.slots.iter().filter(|(_, slot)| slot.given_up.is_some());
        let fallbacks = given_up
            .filter_map(|(node, slot)| Some((self.follows.get(node)?, *slot.came_from.get(set)?)));
        let mut numbers = BTreeSet::from([self.number(), self.version_for_new_nodes()]);
        numbers.extend(self.follows.versions().chain(fallbacks.clone().map(|(_, number)| number)));
        let (mut versions, mut pins, mut on_pins) = (Vec::new(), BTreeSet::new(), BTreeSet::new());
        for number in numbers {
            let version = self.version(number.max(joined));
            match version.and_then(|version| version.meaning.held_back.get(set)) {
                Some(HeldBack::Version(source)) => versions.extend(self.version(*source)),
                Some(HeldBack::Pins { usual }) => _ = (pins.insert(usual), on_pins.insert(number)),
                None => versions.extend(version),
            }
        }
        let has_pins = |number: u32| number < joined || on_pins.contains(&number);
        let all = self.follows.versions().any(has_pins).then(|| self.follows.values());
        let followed = all.into_iter().flatten().map(|follow| (follow, follow.place.version));
        let pinned = followed.chain(fallbacks).filter(|(_, number)| has_pins(*number));
        pins.extend(pinned.filter_map(|(follow, _)| follow.pins.get(set)));
        (versions, pins)
    }

    /// The revisions of `set` that some node may be given. `None` is an unresolved `latest`.
    pub fn revisions_in_use(&self, set: &DaemonSetRef) -> BTreeSet<Option<&RevisionId>> {
        let (versions, pins) = self.sources(set);
        let by_rule = versions.into_iter().flat_map(|v| v.revisions(set)).map(Option::as_ref);
        let fixes = self.hotfixes.iter().filter(|fix| fix.daemon_set == *set);
        by_rule.chain(pins.into_iter().chain(fixes.map(|fix| &fix.revision)).map(Some)).collect()
    }

    /// The one revision of `set` that any node, present or to come, is given, if there is one.
    pub fn sole_revision(&self, set: &DaemonSetRef) -> Option<&RevisionId> {
        let plans_all =
            |daemon: &DaemonRules| daemon.rules.iter().any(|r| r.selector.matches_all());
        let is_complete = |version: &&Version| version.spec.rules(set).is_some_and(plans_all);
        let mut revisions = self.revisions_in_use(set);
        let first = revisions.pop_first()?;
        first.filter(|_| revisions.is_empty() && self.sources(set).0.iter().all(is_complete))
    }
}
