//! Which version each node of a plan follows.

use std::{collections::BTreeMap, ops::Deref};

use crate::{
    names::{DaemonSetRef, NodeName, RevisionId},
    rollout::Place,
};

/// What is recorded of one node in a plan.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Follow {
    /// The version that it follows, and how it came to.
    pub place: Place,
    /// What it ran when each DaemonSet came under the plan.
    pub pins: BTreeMap<DaemonSetRef, RevisionId>,
}

/// That of every node, with a count for each version, which each pass asks for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Follows {
    by_node: BTreeMap<NodeName, Follow>,
    followers: BTreeMap<u32, usize>,
}

impl Follows {
    /// Changes a node's record, which starts at version 0 if it had none.
    pub fn edit(&mut self, node: NodeName, edit: impl FnOnce(&mut Follow)) {
        let mut follow = self.remove(&node).unwrap_or_default();
        edit(&mut follow);
        *self.followers.entry(follow.place.version).or_default() += 1;
        self.by_node.insert(node, follow);
    }

    /// Forgets a node.
    pub fn remove(&mut self, node: &str) -> Option<Follow> {
        let follow = self.by_node.remove(node)?;
        *self.followers.get_mut(&follow.place.version)? -= 1;
        self.followers.retain(|_, count| *count > 0);
        Some(follow)
    }

    /// The versions that some node follows.
    pub fn versions(&self) -> impl Iterator<Item = u32> {
        self.followers.keys().copied()
    }
}

impl Deref for Follows {
    type Target = BTreeMap<NodeName, Follow>;

    fn deref(&self) -> &Self::Target {
        &self.by_node
    }
}
