//! The frames of nodes, claims and rollouts.

use std::ops::Bound::{Excluded, Included, Unbounded};

use lockstep_core::{
    fleet::{Glance, NodeFilter, Survey},
    names::NodeName,
    selector::Facts,
};
use lockstep_proto::v1;
use prost::Message;

use super::table::Frame;
use crate::{convert::show, site::Site};

/// So many nodes are read under one lock, for which the reconciler and the webhook may be waiting.
const AT_ONCE: usize = 200;

/// What filters test of a node.
#[derive(PartialEq)]
pub(super) struct Node {
    name: NodeName,
    facts: Facts,
    glance: Glance,
}

impl Node {
    pub fn passes(&self, filter: &NodeFilter) -> bool {
        filter.selects(&self.name, &self.facts) && filter.accepts(&self.glance)
    }
}

/// A cluster that has not been read in full would look as if it had lost things.
fn is_read(site: &Site) -> Option<()> {
    site.look(|state, status| state.is_synced() && !status.is_stale()).then_some(())
}

/// All nodes, or `only` the one with this name.
pub(super) fn nodes(site: &Site, only: &str, last: Option<&Frame<Node>>) -> Option<Frame<Node>> {
    is_read(site)?;
    let mut after: Option<NodeName> = None;
    let parts = std::iter::from_fn(|| {
        let part: Vec<_> = site.look(|state, status| {
            let survey = Survey::new(state, status);
            let bound = if only.is_empty() { Unbounded } else { Included(only) };
            let rest = (after.as_deref().map_or(bound, Excluded), bound);
            let nodes = survey.nodes(rest).take(AT_ONCE).map(|seen| {
                let (name, facts) = (seen.node.name.clone(), seen.node.facts.clone());
                (Node { name, facts, glance: seen.glance() }, show::node(&seen, &survey))
            });
            nodes.collect()
        });
        after = Some(part.last()?.0.name.clone());
        Some(part)
    });
    let item =
        |(node, shown): (Node, v1::Node)| (node.name.to_string(), node, shown.encode_to_vec());
    Frame::after(last, parts.flatten().map(item))
}

pub(super) fn claims(site: &Site, last: Option<&Frame<v1::Claim>>) -> Option<Frame<v1::Claim>> {
    is_read(site)?;
    let claims: Vec<_> = site.look(|state, status| {
        state.stored.claims.values().map(|claim| show::claim(claim, status)).collect()
    });
    Frame::after(last, claims.into_iter().map(|claim| whole(claim.id.clone(), claim)))
}

pub(super) fn rollouts(
    site: &Site,
    last: Option<&Frame<v1::Rollout>>,
) -> Option<Frame<v1::Rollout>> {
    is_read(site)?;
    let rollouts: Vec<_> = site.look(|state, status| {
        let names = state.stored.plans.keys().chain(state.stored.upgrades.keys());
        names.filter_map(|name| show::rollout(name, state, status)).collect()
    });
    Frame::after(last, rollouts.into_iter().map(|rollout| whole(rollout.name.clone(), rollout)))
}

/// A thing whose filters test its message.
fn whole<M: Message>(name: String, message: M) -> (String, M, Vec<u8>) {
    let encoded = message.encode_to_vec();
    (name, message, encoded)
}
