//! Scenarios that need a clock which can be moved. The oracle watches these too.

use std::{assert_matches, collections::BTreeSet};

use jiff::SignedDuration;
use lockstep_core::{
    Reason,
    action::Action,
    amount::Amount,
    budget::{Budget, Budgets, Topology},
    claim::{Release, Stage, Target},
    names::{ClaimId, RevisionId},
    observed::Health,
    plan::PlanSpec,
    policy::{Phase, RolloutPolicy},
    selector::NodeSelector,
    status::{RolloutState, RolloutStatus},
};

use crate::{
    START, Sim,
    cluster::{NODES, PODS},
    seconds,
    specs::{FIRST, SETS, ZONE, all_latest, labelled, reboot, window},
};

pub const NET: &str = SETS[0];
const HOUR: i64 = 3600;

pub fn net_plan(rollout: RolloutPolicy) -> PlanSpec {
    PlanSpec { name: "net".into(), daemons: vec![all_latest(NET)], rollout, startup_taint: None }
}

impl Sim {
    /// A cluster whose plan `net` follows one DaemonSet's template, and has finished.
    pub fn enrolled(nodes: u32, min_ready: i64, rollout: RolloutPolicy) -> Self {
        Self::under(nodes, min_ready, net_plan(rollout))
    }

    /// A cluster whose plan `net` has finished.
    pub fn under(nodes: u32, min_ready: i64, spec: PlanSpec) -> Self {
        let mut sim = Self::new(0, nodes, seconds(min_ready), true);
        sim.apply_plan(spec.clone());
        for phase in spec.rollout.phases {
            (0..phase.approvals).for_each(|_| _ = sim.approve("net", &phase.name, None));
        }
        sim.step(seconds(min_ready));
        sim.until(Self::is_finished);
        sim
    }

    /// Runs second by second until `is_so`.
    #[track_caller]
    pub fn until(&mut self, mut is_so: impl FnMut(&Self) -> bool) {
        for _ in 0..HOUR {
            self.step(seconds(1));
            if is_so(self) {
                return;
            }
        }
        panic!("it did not come about in an hour: {:#?}", self.status());
    }

    pub fn rollout(&self) -> &RolloutStatus {
        &self.status().rollouts["net"]
    }

    pub fn is_finished(&self) -> bool {
        self.rollout().state == RolloutState::Finished
    }

    pub fn running(&self, revision: &RevisionId) -> usize {
        self.cluster.pods.values().filter(|daemon| daemon.runs == *revision).count()
    }

    pub fn stage(&self, claim: ClaimId) -> Option<Stage> {
        self.db.claims.get(&claim).map(|claim| claim.progress.stage)
    }

    pub fn set_budgets(&mut self, budgets: impl Into<Vec<Budget>>) {
        self.db.budgets = Budgets::new(budgets.into());
        self.reload();
    }

    /// How long a claim on n0 waits while tools keep `rivals` claimed, at this priority. They take
    /// turns to finish, one each minute, so that there is no moment at which all are free.
    fn wait_among(&mut self, rivals: &[&str], priority: i32) -> SignedDuration {
        let ask = |sim: &mut Self, node: &str| {
            sim.claim(node, Target::default(), |claim| {
                claim.holder = format!("tool-{}", claim.serial);
                (claim.priority, claim.ttl) = (priority, seconds(24 * HOUR));
            })
        };
        rivals.iter().for_each(|node| _ = ask(self, node));
        self.step(seconds(1));
        let patient = self.claim("n0", Target::default(), |claim| claim.ttl = seconds(24 * HOUR));
        let since = self.now;
        for node in rivals.iter().cycle().take(300) {
            let of_node = self.db.claims.values().filter(|claim| *claim.node == **node);
            let claims: Vec<_> = of_node.map(|claim| claim.id).collect();
            if claims.len() < 2 {
                ask(self, node);
            }
            claims.into_iter().for_each(|claim| self.finish(claim));
            (0..6).for_each(|_| self.step(seconds(10)));
            if self.stage(patient) != Some(Stage::Queued) {
                assert!(self.stage(patient).is_some(), "it was cancelled");
                return self.now.duration_since(since);
            }
        }
        panic!("the claim starved: {:?}", self.status().claims[&patient]);
    }
}

pub fn budget(name: &str, selector: NodeSelector, limit: u32) -> Budget {
    let (max_disrupted, max_down) = (Amount::Count(limit), Amount::Percent(100));
    Budget { name: name.into(), selector, max_disrupted, max_down, ..Budget::default() }
}

#[test]
fn a_claim_under_two_busy_budgets_does_not_starve() {
    let mut sim = Sim::enrolled(4, 0, RolloutPolicy::default());
    // n0 is in both, n2 only in the zone, and n3 only in the pool.
    sim.set_budgets([
        budget("zone", labelled(ZONE, "a"), 1),
        budget("pool", labelled("pool", "edge"), 1),
    ]);
    let waited = sim.wait_among(&["n2", "n3"], 0);
    assert!((10..15).contains(&waited.as_mins()), "{waited:#}");
}

#[test]
fn a_claim_in_another_zone_does_not_starve() {
    let mut sim = Sim::enrolled(4, 0, RolloutPolicy::default());
    let topology = Some(Topology { key: ZONE.into(), max_domains: Some(1), max_per_domain: None });
    sim.set_budgets([Budget { topology, ..budget("all", NodeSelector::default(), 3) }]);
    let waited = sim.wait_among(&["n1", "n3"], 0);
    assert!((10..15).contains(&waited.as_mins()), "{waited:#}");
}

#[test]
fn a_priority_is_a_head_start_of_an_hour_and_no_more() {
    let mut sim = Sim::enrolled(4, 0, RolloutPolicy::default());
    let waited = sim.wait_among(&["n1", "n2"], 1);
    assert!((60..70).contains(&waited.as_mins()), "{waited:#}");
}

#[test]
fn a_second_template_takes_no_node_while_one_is_short_of_min_ready_seconds() {
    let mut sim = Sim::enrolled(10, 60, RolloutPolicy::default());
    let nine_are_available = |sim: &Sim| {
        let pods = sim.cluster.pods.values().filter(|daemon| *daemon.pod.daemon_set == *NET);
        let available = pods.filter(|daemon| {
            matches!(daemon.pod.health, Health::Ready(since)
                if since + seconds(60) <= sim.now)
        });
        assert!(available.count() >= 9);
    };
    let (second, since) = (sim.push(NET, "good"), sim.now);
    sim.until(|sim| {
        nine_are_available(sim);
        sim.now >= since + seconds(10)
    });
    assert_eq!(sim.running(&second), 1);
    let third = sim.push(NET, "good");
    sim.until(|sim| {
        nine_are_available(sim);
        sim.is_finished()
    });
    assert_eq!(sim.running(&third), 10);
}

#[test]
fn canaries_wait_a_day_for_an_approval_that_covers_only_their_rollout() {
    let canary = Phase { name: "canary".into(), up_to: Some(Amount::Count(2)), ..Phase::default() };
    let rest = Phase { name: "rest".into(), approvals: 2, ..Phase::default() };
    let policy = RolloutPolicy { phases: vec![canary, rest], ..RolloutPolicy::default() };
    let mut sim = Sim::enrolled(6, 0, policy);
    let needs_approval = |sim: &Sim| sim.rollout().state == RolloutState::NeedsApproval;
    let second = sim.push(NET, "good");
    sim.until(needs_approval);
    for hour in 0..24 {
        if hour == 12 {
            sim.crash();
            sim.start();
        }
        sim.step(seconds(HOUR));
        assert!(needs_approval(&sim) && sim.running(&second) == 2);
    }
    assert!(sim.approve("net", "rest", Some(2)));

    let third = sim.push(NET, "good");
    sim.until(|sim| sim.rollout().version == 3 && needs_approval(sim));
    assert!(!sim.approve("net", "rest", Some(2)) && !sim.approve("net", "rest", None));
    assert!(sim.approve("net", "rest", Some(3)));
    sim.step(seconds(HOUR));
    assert!(needs_approval(&sim) && sim.running(&third) == 2);
    assert!(sim.approve("net", "rest", Some(3)));
    sim.until(Sim::is_finished);
    assert_eq!(sim.running(&third), 6);
}

#[test]
fn a_node_that_rejects_pods_while_it_shuts_down_gets_no_deletes_and_no_blame() {
    let policy = RolloutPolicy { progress_deadline: seconds(60), ..RolloutPolicy::default() };
    let mut sim = Sim::enrolled(3, 0, policy);
    let second = sim.push(NET, "good");
    sim.until(|sim| sim.running(&second) == 1);
    // One is being updated, and the other has yet to be.
    for node in ["n0", "n2"] {
        sim.cluster.edit_node(node, |node| node.shutting_down = true);
    }
    let (since, mut pods) = (sim.now, BTreeSet::new());
    sim.until(|sim| {
        pods.extend(sim.cluster.pods_on("n0").map(|daemon| daemon.pod.uid.clone()));
        let mut actions = sim.service.iter().flat_map(|service| &service.last.actions);
        assert!(!actions.any(|action| matches!(action, Action::DeletePod { .. })));
        assert!(
            sim.cluster
                .pods_on("n0")
                .chain(sim.cluster.pods_on("n2"))
                .all(|daemon| { daemon.pod.health != Health::Terminating })
        );
        assert_eq!(sim.rollout().waits["n0"], Reason::ShuttingDown);
        assert_ne!(sim.rollout().state, RolloutState::Failed);
        sim.now >= since + seconds(300)
    });
    assert!(pods.len() > 100, "the kubelet rejected only {} pods", pods.len());
    ["n0", "n2"].iter().for_each(|node| sim.mend(&(*node).into()));
    sim.until(|sim| sim.is_finished() && sim.running(&second) == 3);
    assert!(!sim.reached.contains("RolloutFailed"));
}

#[test]
fn a_phase_with_no_node_skips_its_soak_but_not_its_approval() {
    let (selector, soak) = (labelled("pool", "absent"), seconds(24 * HOUR));
    let lab = Phase { name: "lab".into(), selector, approvals: 1, soak, ..Phase::default() };
    let phases = vec![lab, Phase::default()];
    let mut sim = Sim::enrolled(2, 0, RolloutPolicy { phases, ..RolloutPolicy::default() });
    let second = sim.push(NET, "good");
    sim.until(|sim| sim.rollout().state == RolloutState::NeedsApproval);
    assert_eq!(sim.running(&second), 0);
    assert!(sim.approve("net", "lab", None));
    sim.until(|sim| sim.is_finished() && sim.running(&second) == 2);
}

#[test]
fn a_canary_that_fails_in_its_soak_gets_a_whole_one_after_a_retry() {
    let (up_to, soak) = (Some(Amount::Count(1)), seconds(600));
    let phases =
        vec![Phase { name: "canary".into(), up_to, soak, ..Phase::default() }, Phase::default()];
    let mut sim = Sim::enrolled(3, 0, RolloutPolicy { phases, ..RolloutPolicy::default() });
    let second = sim.push(NET, "good");
    sim.until(|sim| matches!(sim.rollout().reasons[..], [Reason::Soaking { .. }]));
    let canary = sim.pod_on("n0").unwrap();
    sim.cluster.edit_pod(&canary, |it| it.pod.health = Health::Failing("CrashLoopBackOff".into()));
    sim.deliver(PODS, usize::MAX);
    sim.pass();
    assert_eq!(sim.rollout().state, RolloutState::Failed);

    sim.step(seconds(HOUR));
    sim.retry("net");
    let since = sim.now;
    sim.until(|sim| sim.running(&second) > 1);
    assert!(sim.now >= since + soak, "after {:#}", sim.now.duration_since(since));
}

#[test]
fn an_edit_neither_skips_a_soak_nor_stops_watching_its_nodes() {
    let (selector, soak) = (labelled("pool", "edge"), seconds(HOUR));
    let phases =
        vec![Phase { name: "lab".into(), selector, soak, ..Phase::default() }, Phase::default()];
    let policy = RolloutPolicy { phases, ..RolloutPolicy::default() };
    let mut sim = Sim::enrolled(3, 0, policy.clone());
    let second = sim.push(NET, "good");
    sim.until(|sim| matches!(sim.rollout().reasons[..], [Reason::Soaking { .. }]));
    sim.apply_plan(net_plan(RolloutPolicy { max_unavailable: Amount::Count(2), ..policy }));
    sim.run_for(600);
    assert_eq!(sim.running(&second), 1);

    let canary = sim.pod_on("n0").unwrap();
    sim.cluster.edit_pod(&canary, |it| it.pod.health = Health::Failing("CrashLoopBackOff".into()));
    sim.deliver(PODS, usize::MAX);
    sim.pass();
    assert_eq!(sim.rollout().state, RolloutState::Failed);
}

#[test]
fn a_pod_that_a_reboot_left_succeeded_is_unavailable_and_returns_on_its_revision() {
    let mut sim = Sim::enrolled(2, 0, RolloutPolicy::default());
    sim.pause("net");
    sim.push(NET, "good");
    sim.run_for(5);
    let ended = sim.pod_on("n0").unwrap();
    sim.cluster.edit_pod(&ended, |daemon| daemon.pod.health = Health::Finished);
    sim.deliver(PODS, usize::MAX);
    sim.pass();
    assert!(sim.rollout().unavailable.values().flatten().map(|node| &**node).eq(["n0"]));

    sim.until(|sim| sim.rollout().unavailable.is_empty());
    let pod = &sim.cluster.pods[&sim.pod_on("n0").unwrap()];
    assert!(pod.pod.uid != ended && *pod.runs == *FIRST);
}

#[test]
fn a_budget_that_has_only_a_claim_left_is_not_over_its_limit() {
    let mut sim = Sim::enrolled(1, 0, RolloutPolicy::default());
    let claim = sim.claim("n0", Target::default(), |_| ());
    sim.until(|sim| sim.stage(claim) == Some(Stage::Held));
    sim.cluster.leave(&"n0".into());
    sim.run_for(2);
    let default = Budget::default();
    let usage = sim.status().ledger.as_ref().unwrap().usage(&default.name);
    assert_eq!((usage.nodes, usage.down.len(), usage.limit(default.max_down)), (0, 1, 1));
}

#[test]
fn rollouts_and_claims_start_when_their_windows_open() {
    let policy = RolloutPolicy { windows: vec![window(22, 4)], ..RolloutPolicy::default() };
    let mut sim = Sim::enrolled(3, 0, policy);
    sim.set_budgets([Budget { windows: vec![window(20, 21)], ..Budget::default() }]);
    sim.step(seconds(12 * HOUR));
    let second = sim.push(NET, "good");
    let claim = sim.claim("n1", Target::default(), |claim| claim.ttl = seconds(24 * HOUR));
    (0..3).for_each(|_| sim.step(seconds(1)));
    let sleep = |sim: &mut Sim, hour: i64| {
        let wake = sim.service.as_ref().unwrap().last.wake;
        assert_eq!(wake, Some(START + seconds(hour * HOUR)));
        sim.step(wake.unwrap().duration_since(sim.now));
    };

    assert_matches!(&sim.status().claims[&claim][..], [Reason::OutsideWindow { .. }]);
    sleep(&mut sim, 20);
    assert_eq!(sim.stage(claim), Some(Stage::Draining));
    sim.until(|sim| sim.stage(claim) == Some(Stage::Held));
    sim.finish(claim);
    sim.until(|sim| sim.stage(claim).is_none());

    assert_eq!(sim.running(&second), 0);
    sleep(&mut sim, 22);
    assert_eq!(sim.rollout().slots, 1);
}

#[test]
fn a_progress_deadline_leaves_out_the_time_for_which_lockstep_was_blind() {
    let outage = |sim: &mut Sim| {
        sim.crash();
        sim.wait(seconds(HOUR));
        sim.start();
    };
    let lost_watch = |kind: usize| {
        move |sim: &mut Sim| {
            sim.cluster.relist(kind);
            sim.deliver(kind, 1);
            sim.pass();
            sim.wait(seconds(HOUR));
        }
    };
    let ways: [&dyn Fn(&mut Sim); 3] = [&outage, &lost_watch(PODS), &lost_watch(NODES)];
    for go_blind in ways {
        let mut sim = Sim::enrolled(3, 0, RolloutPolicy::default());
        let stuck = sim.push(NET, "hang");
        sim.until(|sim| sim.running(&stuck) == 1);
        go_blind(&mut sim);
        let since = sim.now;
        sim.until(|sim| sim.rollout().state == RolloutState::Failed);
        // The seconds for which it was seen to hang before still count, and a list takes one.
        let left = sim.now.duration_since(since).as_secs();
        assert!((590..=601).contains(&left), "{left}");
    }
}

#[test]
fn a_drain_timeout_leaves_out_the_time_for_which_lockstep_was_down() {
    let mut sim = Sim::enrolled(4, 0, RolloutPolicy::default());
    let claim = sim.claim("n0", Target::default(), |_| ());
    sim.pass();
    assert_eq!(sim.stage(claim), Some(Stage::Draining));
    sim.crash();
    sim.wait(seconds(2 * HOUR));
    sim.start();
    sim.until(|sim| sim.stage(claim) != Some(Stage::Draining));
    assert_eq!(sim.stage(claim), Some(Stage::Held));
}

#[test]
fn a_reboot_during_the_drain_is_not_the_one_that_the_holder_declared() {
    let mut sim = Sim::enrolled(4, 0, RolloutPolicy::default());
    let claim = sim.claim("n0", reboot(), |_| ());
    sim.pass();
    sim.cluster.machine("n0").boots += 1;
    sim.until(|sim| sim.stage(claim) == Some(Stage::Held));
    sim.release(claim, Release::Completed, None);
    (0..10).for_each(|_| sim.step(seconds(10)));
    assert_matches!(&sim.status().claims[&claim][..], [Reason::TargetNotReached { .. }]);
    sim.cluster.machine("n0").boots += 1;
    sim.until(|sim| sim.stage(claim).is_none());
}
