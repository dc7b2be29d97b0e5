//! Gives a node that registers the startup taints that plans ask for.

use kube::api::DynamicObject;
use lockstep_core::template::items;
use serde_json::json;

use super::Verdict;
use crate::site::Site;

pub(super) fn admit(site: &Site, node: &DynamicObject) -> Verdict {
    let state = &site.read().state;
    // Nothing would lift it, and PostgreSQL itself may be waiting for this node.
    if state.is_suspended() {
        return Verdict::default();
    }
    let own = items(&node.data["spec"]["taints"]);
    let mut taints = own.to_vec();
    let asked =
        state.stored.plans.values().filter_map(|plan| plan.newest.spec.startup_taint.as_ref());
    for wanted in asked.filter(|taint| taint.add_to_new_nodes) {
        if taints.iter().all(|taint| taint["key"] != wanted.key) {
            taints.push(json!({"key": wanted.key, "effect": "NoSchedule"}));
        }
    }
    let set = (taints.len() > own.len()).then(|| ("/spec/taints", taints.into()));
    Verdict { set: set.into_iter().collect(), ..Verdict::default() }
}
