//! Whether a plan's hand-overs and its startup taint can work.

use std::collections::BTreeMap;

use lockstep_core::{
    Reason, State,
    hand_over::{Strategy, in_place, shared_host_port},
    names::{DaemonSetRef, RevisionId},
    observed::Pod,
    plan::{DaemonRules, PlanSpec},
    reason::some_of,
    revision::{Catalog, Revision},
};

use super::Draft;
use crate::{api::Result, convert::At};

/// How `pod` would be replaced, and why not as its strategy says.
pub(super) fn method(
    strategy: Strategy,
    pod: &Pod,
    catalog: &Catalog,
    to: &Revision,
) -> (String, String) {
    match (strategy == Strategy::InPlace).then(|| in_place(pod, catalog.of(pod), to)) {
        Some(Err(why)) => ("Recreate".into(), why),
        _ => (format!("{strategy:?}"), String::new()),
    }
}

/// Refuses a surge between two revisions that share a host port.
pub(super) fn check_ports(
    set: &DaemonSetRef,
    old: &Revision,
    new: &Revision,
    at: &At,
) -> Result<()> {
    let Some(port) = shared_host_port(&old.template.json, &new.template.json) else {
        return Ok(());
    };
    let reason = Reason::HostPortShared { daemon_set: set.clone(), port };
    Err(at.error(format!("from {} to {}, {reason}", old.name(), new.name())).into())
}

impl Draft<'_> {
    /// Checks each surge that a plan's rules could call for.
    pub(super) fn check_surge(
        &mut self,
        state: &State,
        daemon: &DaemonRules,
        catalog: &Catalog,
        planned: &[Option<RevisionId>],
        at: &At,
    ) -> Result<()> {
        if daemon.hand_over.strategy != Strategy::Surge {
            return Ok(());
        }
        let set = &daemon.daemon_set;
        let planned: Vec<_> = planned.iter().flatten().filter_map(|id| catalog.get(id)).collect();
        let running = state.all_pods(set).filter_map(|pod| catalog.of(pod));
        let all: BTreeMap<_, _> =
            running.chain(planned.iter().copied()).map(|r| (&r.id, r)).collect();
        let mut alone = None;
        for (new, old) in planned.iter().flat_map(|new| all.values().map(move |old| (new, old))) {
            if old.id == new.id {
                alone = alone.or(shared_host_port(&old.template.json, &new.template.json));
            } else {
                check_ports(set, old, new, &at.field("strategy"))?;
            }
        }
        self.response.warnings.extend(alone.map(|port| {
            format!("{set} uses the host port {port}; under Surge, a next revision that does too stops its rollout")
        }));
        Ok(())
    }

    /// Keeps plans to one startup taint, and warns of the DaemonSets that it would hold up.
    pub(super) fn check_startup_taints(&mut self, specs: &[(At, &PlanSpec)]) -> Result<()> {
        let site = self.call.site.clone();
        let state = &site.read().state;
        let is_replaced = |spec: &&PlanSpec| specs.iter().any(|(_, new)| new.name == spec.name);
        let staying =
            state.stored.plans.values().map(|plan| &*plan.newest.spec).filter(|s| !is_replaced(s));
        let all = staying.chain(specs.iter().map(|(_, spec)| *spec));
        let gating: Vec<_> =
            all.filter_map(|spec| Some((spec, &spec.startup_taint.as_ref()?.key))).collect();
        for (at, spec) in specs {
            let Some(key) = spec.startup_taint.as_ref().map(|taint| &taint.key) else { continue };
            // Each plan's daemons would wait for the other's taint to go.
            if let Some((other, theirs)) = gating.iter().find(|(_, theirs)| *theirs != key) {
                let cause = format!(
                    "the plan {} uses {theirs}, and all plans have to use the same key",
                    other.name
                );
                return Err(at.field("startupTaint.key").error(cause).into());
            }
            let others = state
                .daemon_sets
                .values()
                .filter(|set| gating.iter().all(|(s, _)| s.rules(&set.name).is_none()));
            let held_up: Vec<_> = others
                .filter(|set| !set.placement.tolerates_startup(key))
                .map(|set| &set.name)
                .collect();
            if !held_up.is_empty() {
                self.response.warnings.push(format!(
                    "these DaemonSets don't tolerate {key}, and start on a new node only after those of {}: {}. \
                     If that needs one of them, such as kube-proxy, the node stays gated",
                    spec.name,
                    some_of(held_up)
                ));
            }
        }
        for (_, spec) in specs {
            let before = state.stored.plans.get(&spec.name).and_then(|plan| plan.startup_key());
            if let Some(key) = before.filter(|key| gating.iter().all(|(_, kept)| kept != key)) {
                self.response.warnings.push(format!(
                    "nothing lifts the taint {key} from new nodes any more; have them register without it"
                ));
            }
        }
        Ok(())
    }
}
