//! Going back to the last version that finished, and staying there.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Meaning, Plan, PlanSpec, Resolution, Version};
use crate::{
    Invalid,
    names::{DaemonSetRef, RevisionId},
    revision::RevisionRef,
    write::Write,
};

/// Where a DaemonSet that was rolled back takes its revisions from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum HeldBack {
    /// The rules of this version.
    Version(u32),
    /// What each node ran before the plan.
    Pins {
        /// What most of them ran, for a node that was not there.
        usual: RevisionId,
    },
}

impl Plan {
    /// The version that a rollback goes to: the last good one before the newest, or 0.
    pub fn last_good(&self) -> u32 {
        self.earlier
            .values()
            .rfind(|version| version.is_good())
            .map_or(0, |good| good.rollout.number)
    }

    /// The version that undoes the newest.
    pub fn rollback(&self, why: &str) -> Result<Write, Invalid> {
        let (number, to) = (self.number(), self.last_good());
        if let Some(to) = self.newest.meaning.rollback_to {
            return Err(Invalid(format!(
                "version {number} is already a rollback, to {to}; `lockstep retry` goes forward again"
            )));
        }
        let held_back: BTreeMap<_, _> = self
            .members
            .keys()
            .filter_map(|set| Some((set.clone(), self.way_back(set, to)?)))
            .collect();
        // An unfinished version may have come after one that did change pods.
        let unfinished = self.newest.rollout.finished_at.is_none() && to > 0;
        if held_back == self.newest.meaning.held_back && !unfinished {
            return Err(Invalid(format!(
                "there is nothing to go back to: version {number} changed no revision"
            )));
        }
        let meaning = Meaning { held_back, rollback_to: Some(to), ..self.newest.meaning.clone() };
        Ok(self.next_version(meaning, format!("rollback of version {number} to {to}: {why}")))
    }

    /// The version that tries again what was rolled back, if anything was.
    pub fn retry(&self, by: &str) -> Option<Write> {
        let meaning = &self.newest.meaning;
        let again = Meaning { resolution: meaning.resolution.clone(), ..Meaning::default() };
        (!meaning.held_back.is_empty())
            .then(|| self.next_version(again, format!("retried by {by}")))
    }

    pub(crate) fn next_version(&self, meaning: Meaning, cause: String) -> Write {
        Write::AddVersion { plan: self.name().clone(), number: self.number() + 1, meaning, cause }
    }

    /// What `set` has to be held back to, unless the newest version's own rules say the same.
    fn way_back(&self, set: &DaemonSetRef, to: u32) -> Option<HeldBack> {
        let joined = *self.members.get(set)?;
        let mut counts = BTreeMap::<_, u32>::new();
        for pin in self.follows.values().filter_map(|follow| follow.pins.get(set)) {
            *counts.entry(pin).or_default() += 1;
        }
        if let Some((usual, _)) =
            counts.iter().max_by_key(|(_, count)| **count).filter(|_| to < joined)
        {
            let planned: BTreeSet<_> = self.newest.revisions(set).iter().flatten().collect();
            let is_same = counts.len() == 1 && planned.iter().eq(counts.keys());
            return (!is_same).then(|| HeldBack::Pins { usual: (*usual).clone() });
        }
        // A DaemonSet that was installed under the plan began with the version that it joined at.
        let good = self.version(to.max(joined))?;
        let is_same = says_the_same(good, set, &self.newest.spec, &self.newest.meaning.resolution);
        let by_rules = (!is_same).then_some(HeldBack::Version(good.rollout.number));
        good.meaning.held_back.get(set).cloned().or(by_rules)
    }

    /// Whether a rollback or a retry of the newest version would give some node this revision.
    pub fn may_return_to(&self, set: &DaemonSetRef, revision: &RevisionId) -> bool {
        let has =
            |version: &Version| version.revisions(set).iter().flatten().any(|id| id == revision);
        has(&self.newest)
            || match self.way_back(set, self.last_good()) {
                Some(HeldBack::Version(number)) => self.version(number).is_some_and(has),
                Some(HeldBack::Pins { .. }) => {
                    self.follows.values().any(|f| f.pins.get(set) == Some(revision))
                }
                None => false,
            }
    }

    /// The meaning of a next version with this spec and resolution. What was rolled back stays so
    /// until its rules change or, where they say `latest`, until the template does.
    pub fn next_meaning(&self, spec: &PlanSpec, resolution: Resolution) -> Meaning {
        let before = &self.newest;
        let stays = |set: &DaemonSetRef, source: &HeldBack| {
            let rejected = latest(&before.spec, &before.meaning.resolution, set);
            let was_good = match source {
                HeldBack::Version(number) => self.version(*number).is_some_and(|good| {
                    good.revisions(set).iter().any(|id| id.as_ref() == rejected)
                }),
                HeldBack::Pins { usual } => Some(usual) == rejected,
            };
            says_the_same(before, set, spec, &resolution)
                || rejected.is_some() && !was_good && rejected == latest(spec, &resolution, set)
        };
        let mut held_back = before.meaning.held_back.clone();
        held_back.retain(|set, source| stays(set, source));
        Meaning { resolution, held_back, rollback_to: None }
    }
}

fn says_the_same(
    version: &Version,
    set: &DaemonSetRef,
    spec: &PlanSpec,
    resolution: &Resolution,
) -> bool {
    let selectors = |spec: &PlanSpec| {
        spec.rules(set)
            .map(|daemon| daemon.rules.iter().map(|r| r.selector.clone()).collect::<Vec<_>>())
    };
    version.meaning.resolution.get(set) == resolution.get(set)
        && selectors(&version.spec) == selectors(spec)
}

/// What `latest` stands for in the rules of `set`.
fn latest<'a>(
    spec: &PlanSpec,
    resolution: &'a Resolution,
    set: &DaemonSetRef,
) -> Option<&'a RevisionId> {
    let at = spec.rules(set)?.rules.iter().position(|rule| rule.revision == RevisionRef::Latest)?;
    resolution.get(set)?.get(at)?.as_ref()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;
    use crate::{
        plan::{DaemonRules, Planned, Rule},
        stored::Stored,
    };

    /// One DaemonSet that follows `latest`, and was installed under its plan.
    struct History(Stored);

    impl History {
        fn starting_at(revision: &str) -> Self {
            let rule = Rule {
                name: "all".into(),
                selector: Default::default(),
                revision: RevisionRef::Latest,
            };
            let daemon = DaemonRules {
                daemon_set: "a/b".into(),
                rules: vec![rule].into(),
                ..Default::default()
            };
            let spec = PlanSpec {
                name: "p".into(),
                daemons: vec![daemon],
                rollout: Default::default(),
                startup_taint: None,
            };
            let meaning = Meaning { resolution: on(revision), ..Default::default() };
            let rollout = crate::rollout::Rollout { number: 1, ..Default::default() };
            let mut plan = Plan::new(Version { spec: spec.into(), meaning, rollout });
            plan.members.insert("a/b".into(), 1);
            Self(Stored { plans: [("p".into(), plan)].into(), ..Default::default() })
        }

        fn plan(&self) -> &Plan {
            &self.0.plans["p"]
        }

        fn commit(&mut self, write: impl FnOnce(&Plan) -> Write) -> &mut Self {
            self.0.commit(write(self.plan()), Timestamp::UNIX_EPOCH);
            self
        }

        fn finish(&mut self) -> &mut Self {
            self.commit(|plan| Write::Finish { plan: "p".into(), number: plan.number() })
        }

        fn release(&mut self, revision: &str) -> &mut Self {
            self.commit(|plan| {
                plan.next_version(plan.next_meaning(&plan.newest.spec, on(revision)), String::new())
            })
        }

        fn roll_back(&mut self) -> &mut Self {
            self.commit(|plan| plan.rollback("").unwrap())
        }

        fn gives(&self, version: u32) -> &str {
            let planned = self.plan().planned(&"a/b".into(), "n", &Default::default(), version);
            let Planned::Rule { revision, .. } = planned else { panic!("{planned:?}") };
            revision
        }
    }

    fn on(revision: &str) -> Resolution {
        [("a/b".into(), vec![Some(revision.into())])].into()
    }

    #[test]
    fn a_second_rollback_does_not_return_to_what_the_first_undid() {
        let mut history = History::starting_at("good");
        history.finish().release("bad").finish().roll_back().release("fix");
        assert_eq!(history.gives(history.plan().version_for_new_nodes()), "good");
        assert_eq!(history.roll_back().gives(5), "good");
    }

    #[test]
    fn with_no_finished_version_a_rollback_goes_to_the_first() {
        let mut history = History::starting_at("first");
        history.release("unapproved");
        assert!(history.plan().may_return_to(&"a/b".into(), &"first".into()));
        assert_eq!(history.roll_back().gives(3), "first");
    }
}
