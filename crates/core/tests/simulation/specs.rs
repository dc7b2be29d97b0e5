//! What people write: selectors, plans, budgets and targets.

use std::sync::Arc;

use crate::histories::has_hand_overs;
use jiff::{civil::time, tz::TimeZone};
use lockstep_core::{
    amount::Amount,
    budget::{Budget, Topology},
    claim::Target,
    hand_over::{HandOver, Strategy},
    names::DaemonSetRef,
    plan::{DaemonRules, PlanSpec, Rule, StartupTaint},
    policy::{Check, OnFailure, Phase, Probe, RolloutPolicy},
    range::Version,
    revision::{RevisionRef, Template},
    selector::{NodeSelector, Requirement},
    window::Window,
};

use crate::{Sim, seconds};

pub const ZONE: &str = "topology.kubernetes.io/zone";
pub const SETS: [&str; 2] = ["system/net", "system/log"];
/// The revision that every DaemonSet starts with.
pub const FIRST: &str = "good-0";
pub const STARTUP: &str = "startup-taint.cluster-autoscaler.kubernetes.io/lockstep";
pub const CONTAINER: &str = "agent";

/// Most revisions differ only in their image. Some have other arguments too.
pub fn template(revision: &str) -> Arc<Template> {
    let args = if revision.ends_with(['1', '2']) { vec!["--verbose"] } else { vec![] };
    let container = serde_json::json!({"name": CONTAINER, "image": revision, "args": args});
    Template::new(serde_json::json!({"metadata": {}, "spec": {"containers": [container]}}))
}

pub fn labelled(key: &str, value: &str) -> NodeSelector {
    NodeSelector { labels: vec![Requirement::equals(key, value)], ..NodeSelector::default() }
}

pub fn kubelet(range: &str) -> NodeSelector {
    NodeSelector { kubelet_version: Some(range.parse().unwrap()), ..NodeSelector::default() }
}

pub fn new_kubelet() -> Target {
    Target { kubelet_version: Some(Version::reported("1.34.0")), ..Target::default() }
}

pub fn reboot() -> Target {
    Target { reboot: true, ..Target::default() }
}

/// Each day, from one hour to another.
pub fn window(start: i8, end: i8) -> Window {
    let (start, end) = (time(start, 0, 0, 0), time(end, 0, 0, 0));
    Window { days: vec![], start, end, zone: TimeZone::UTC }
}

pub fn rule(selector: NodeSelector, revision: &str) -> Rule {
    Rule { name: revision.into(), selector, revision: revision.parse::<RevisionRef>().unwrap() }
}

/// Gives every node the DaemonSet's template.
pub fn all_latest(set: &str) -> DaemonRules {
    let rules = vec![rule(NodeSelector::default(), "latest")].into();
    DaemonRules { daemon_set: set.into(), rules, ..DaemonRules::default() }
}

impl Sim {
    pub fn any_plan(&mut self, name: &str, sets: &[DaemonSetRef]) -> PlanSpec {
        let mut daemons: Vec<_> = sets.iter().map(|set| self.any_rules(set)).collect();
        // Nodes go on registering with the taint, so no plan stops gating.
        let before = self.db.plans.get(name).map(|plan| plan.newest.spec.clone());
        let gates = before.as_ref().is_some_and(|spec| spec.startup_taint.is_some())
            || has_hand_overs() && self.chance(25);
        let startup_taint =
            gates.then(|| StartupTaint { key: STARTUP.into(), add_to_new_nodes: false });
        for daemon in &mut daemons {
            let kept = before
                .as_ref()
                .filter(|_| self.chance(70))
                .and_then(|spec| spec.rules(&daemon.daemon_set));
            daemon.hand_over = kept.map_or_else(|| self.any_hand_over(), |rules| rules.hand_over);
        }
        if daemons.len() > 1 && self.chance(50) {
            daemons[1].after = vec![sets[0].clone()];
        }
        PlanSpec { name: name.into(), daemons, rollout: self.any_policy(), startup_taint }
    }

    fn any_hand_over(&mut self) -> HandOver {
        if !has_hand_overs() {
            return HandOver::default();
        }
        let strategy =
            [Strategy::Recreate, Strategy::Surge, Strategy::InPlace][self.rng.usize(..3)];
        HandOver {
            strategy,
            pre_pull: self.chance(25),
            drain_node: self.chance(15),
            stops_during_claim: strategy != Strategy::Surge && self.chance(20),
        }
    }

    fn any_rules(&mut self, set: &str) -> DaemonRules {
        let all = NodeSelector::default;
        let rules = match self.rng.u8(..8) {
            0 | 1 => vec![rule(kubelet(">=1.34"), "latest"), rule(all(), FIRST)],
            2 => vec![rule(labelled("pool", "edge"), FIRST), rule(all(), "latest")],
            // This leaves upgraded nodes unplanned.
            3 => vec![rule(kubelet("<1.34"), "latest")],
            _ => return all_latest(set),
        };
        DaemonRules { rules: rules.into(), ..all_latest(set) }
    }

    fn any_amount(&mut self) -> Amount {
        [Amount::Count(1), Amount::Count(1), Amount::Count(2), Amount::Percent(40)]
            [self.rng.usize(..4)]
    }

    fn any_windows(&mut self) -> Vec<Window> {
        if self.chance(8) { vec![window(1, 0)] } else { vec![] }
    }

    pub fn any_policy(&mut self) -> RolloutPolicy {
        let count = self.rng.u32(1..=3);
        RolloutPolicy {
            max_unavailable: self.any_amount(),
            progress_deadline: seconds(if self.chance(50) { 120 } else { 600 }),
            on_failure: if self.chance(35) { OnFailure::Rollback } else { OnFailure::Pause },
            tolerated_failures: Amount::Count(self.chance(25).into()),
            phases: (1..=count).map(|number| self.any_phase(number, number == count)).collect(),
            windows: self.any_windows(),
            ..RolloutPolicy::default()
        }
    }

    fn any_phase(&mut self, number: u32, is_last: bool) -> Phase {
        let check = Check {
            name: "errors".into(),
            url: String::new(),
            probe: Probe::Http,
            token_env: None,
            interval: seconds(30),
            timeout: seconds(5),
        };
        let is_narrow = !is_last && self.chance(20);
        Phase {
            name: format!("phase-{number}"),
            selector: if is_narrow { labelled("pool", "edge") } else { NodeSelector::default() },
            up_to: (!is_last).then_some(Amount::Count(number)),
            approvals: if self.chance(30) { self.rng.u32(1..=2) } else { 0 },
            soak: seconds(if self.chance(35) { 60 } else { 0 }),
            checks: self.chance(15).then_some(check).into_iter().collect(),
        }
    }

    pub fn any_budgets(&mut self) -> Vec<Budget> {
        let mut budgets = vec![];
        for (name, selector) in
            [("all", NodeSelector::default()), ("edge", labelled("pool", "edge"))]
        {
            let topology = Topology {
                key: ZONE.into(),
                max_domains: self.chance(60).then_some(1),
                max_per_domain: self.chance(40).then_some(Amount::Count(1)),
            };
            let budget = Budget {
                name: name.into(),
                selector,
                max_disrupted: Amount::Count(self.rng.u32(1..=3)),
                max_down: if self.chance(50) { Amount::Count(3) } else { Amount::Percent(50) },
                topology: self.chance(35).then_some(topology),
                windows: self.any_windows(),
                ..Budget::default()
            };
            budgets.extend(self.chance(60).then_some(budget));
        }
        budgets
    }
}
