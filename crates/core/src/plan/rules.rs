//! A DaemonSet's rules, arranged so that a node is not tried against those for other labels.

use std::{collections::BTreeMap, ops::Deref};

use crate::{
    revision::RevisionRef,
    selector::{Facts, NodeSelector, Requirement},
};

/// From nodes to a revision.
#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    /// Its name.
    pub name: String,
    /// The nodes that it matches.
    pub selector: NodeSelector,
    /// The revision, as written.
    pub revision: RevisionRef,
}

/// Rules in order. Each census asks for the winner of every node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rules {
    all: Vec<Rule>,
    /// The positions of the rules that need a label, by its key and each value that would do.
    by_label: BTreeMap<String, BTreeMap<String, Vec<usize>>>,
    /// Those of the others.
    unlabelled: Vec<usize>,
}

impl Rules {
    /// The position of the first that matches a node with these facts.
    pub(super) fn winner(&self, facts: &Facts) -> Option<usize> {
        let labelled =
            self.by_label.iter().filter_map(|(key, by_value)| by_value.get(facts.labels.get(key)?));
        labelled.chain([&self.unlabelled]).fold(None, |best, positions| {
            let mut earlier = positions.iter().take_while(|&&at| best.is_none_or(|best| at < best));
            earlier.find(|&&at| self.all[at].selector.matches(facts)).copied().or(best)
        })
    }
}

fn needs(rule: &Rule) -> impl Iterator<Item = (&str, &[String])> {
    rule.selector.labels.iter().filter_map(Requirement::needed_values)
}

impl From<Vec<Rule>> for Rules {
    fn from(all: Vec<Rule>) -> Self {
        let mut uses = BTreeMap::<_, usize>::new();
        all.iter().flat_map(needs).for_each(|need| *uses.entry(need).or_default() += 1);
        let mut rules = Self::default();
        for (at, rule) in all.iter().enumerate() {
            // A label that many rules need, such as the operating system, tells few of them apart.
            let Some((key, values)) = needs(rule).min_by_key(|need| uses[need]) else {
                rules.unlabelled.push(at);
                continue;
            };
            let by_value = rules.by_label.entry(key.into()).or_default();
            values.iter().for_each(|value| by_value.entry(value.clone()).or_default().push(at));
        }
        Self { all, ..rules }
    }
}

impl Deref for Rules {
    type Target = [Rule];

    fn deref(&self) -> &[Rule] {
        &self.all
    }
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::range::Version;

    const KEYS: [&str; 3] = ["pool", "zone", "os"];

    fn any_value(rng: &mut Rng) -> String {
        rng.char('a'..='c').into()
    }

    fn any_rule(rng: &mut Rng) -> Rule {
        let requirement = |_| {
            let tests = [("In", 1), ("In", 2), ("NotIn", 1), ("Exists", 0), ("DoesNotExist", 0)];
            let (operator, count) = rng.choice(tests).unwrap();
            let values: Vec<_> = (0..count).map(|_| any_value(rng)).collect();
            Requirement::new(rng.choice(KEYS).unwrap(), operator, &values).unwrap()
        };
        let mut labels: Vec<_> = (0..3).map(requirement).collect();
        labels.truncate(rng.usize(..=3));
        let kubelet_version = rng.bool().then(|| ">=1.34".parse().unwrap());
        let selector = NodeSelector { labels, kubelet_version, ..NodeSelector::default() };
        Rule { name: String::new(), selector, revision: RevisionRef::Latest }
    }

    #[test]
    fn the_winner_is_the_first_rule_that_matches() {
        let rng = &mut Rng::with_seed(0);
        for _ in 0..5000 {
            let all: Vec<_> = (0..rng.usize(..10)).map(|_| any_rule(rng)).collect();
            let kubelet_version = Version::reported(rng.choice(["v1.33.5", "v1.34.3"]).unwrap());
            let label = |key: &str| (rng.u8(..4) > 0).then(|| (key.into(), any_value(rng)));
            let labels = KEYS.into_iter().filter_map(label).collect();
            let facts = Facts { labels, kubelet_version, ..Facts::default() };
            let first = all.iter().position(|rule| rule.selector.matches(&facts));
            assert_eq!(Rules::from(all.clone()).winner(&facts), first, "{facts:?} in {all:#?}");
        }
    }
}
