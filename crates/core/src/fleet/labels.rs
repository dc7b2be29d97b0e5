//! Which labels the nodes have, kept up as they come and go.

use std::collections::BTreeMap;

use crate::{State, observed::Node};

/// A label with more values than this makes no useful groups.
const MOST_GROUPS: usize = 100;

/// How many nodes have each value of each key.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LabelUse(BTreeMap<String, BTreeMap<String, usize>>);

impl LabelUse {
    pub fn count<'a>(nodes: impl Iterator<Item = &'a Node>) -> Self {
        let mut labels = Self::default();
        nodes.for_each(|node| labels.add(node));
        labels
    }

    pub fn add(&mut self, node: &Node) {
        for (key, value) in node.facts.labels.clone() {
            *self.0.entry(key).or_default().entry(value).or_default() += 1;
        }
    }

    /// Undoes [`Self::add`], and leaves nothing empty behind.
    pub fn remove(&mut self, node: &Node) {
        for (key, value) in &node.facts.labels {
            let Some(values) = self.0.get_mut(key) else { continue };
            match values.get_mut(value) {
                Some(nodes) if *nodes > 1 => *nodes -= 1,
                _ => _ = values.remove(value),
            }
            if values.is_empty() {
                self.0.remove(key);
            }
        }
    }
}

impl State {
    /// The keys of the labels that would sort the nodes into a few groups.
    pub fn grouping_labels(&self) -> impl Iterator<Item = &str> {
        let all = self.nodes.len();
        let few = self.label_use.0.iter().filter(|(_, values)| values.len() <= MOST_GROUPS);
        few.filter_map(move |(key, values)| {
            let groups = values.len() + usize::from(values.values().sum::<usize>() < all);
            ((2..=MOST_GROUPS).contains(&groups) && groups < all).then_some(key.as_str())
        })
    }
}
