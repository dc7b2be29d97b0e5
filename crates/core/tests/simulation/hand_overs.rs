//! Directed scenarios of hand-overs. Most are what a seeded history once found.

use lockstep_core::{
    Reason,
    amount::Amount,
    claim::{Release, Stage, Target},
    hand_over::{HandOver, Strategy},
    names::{ClaimId, NodeName, RevisionId, Uid},
    observed::Health,
    plan::{DaemonRules, Hotfix, PlanSpec, StartupTaint},
    policy::RolloutPolicy,
    status::RolloutState,
};

use crate::{
    Sim,
    cluster::{NODES, PODS, taint},
    directed::{NET, net_plan},
    seconds,
    specs::{FIRST, STARTUP, all_latest, kubelet, new_kubelet, rule},
};

const PLAIN: HandOver = HandOver {
    strategy: Strategy::Recreate,
    pre_pull: false,
    drain_node: false,
    stops_during_claim: false,
};
pub const SURGE: HandOver = HandOver { strategy: Strategy::Surge, ..PLAIN };
pub const PRE_PULL: HandOver = HandOver { pre_pull: true, ..PLAIN };
pub const DRAIN: HandOver = HandOver { drain_node: true, ..PLAIN };
pub const STOP: HandOver = HandOver { stops_during_claim: true, ..PLAIN };

/// A plan that follows the template with this hand-over.
pub fn handing_over(hand_over: HandOver) -> PlanSpec {
    let daemons = vec![DaemonRules { hand_over, ..all_latest(NET) }];
    PlanSpec { daemons, ..net_plan(RolloutPolicy::default()) }
}

/// The same, but only upgraded nodes follow the template.
fn split(hand_over: HandOver) -> PlanSpec {
    let mut spec = handing_over(hand_over);
    spec.daemons[0].rules =
        vec![rule(kubelet(">=1.34"), "latest"), rule(kubelet("<1.34"), FIRST)].into();
    spec
}

impl Sim {
    /// The oldest pod of `net` on a node.
    pub fn pod_on(&self, node: &str) -> Option<Uid> {
        let pods = self.cluster.pods_on(node).filter(|daemon| daemon.is_of(NET));
        pods.map(|daemon| daemon.pod.uid.clone()).min_by_key(|uid| (uid.len(), uid.clone()))
    }

    pub fn run_for(&mut self, time: u32) {
        (0..time).for_each(|_| self.step(seconds(1)));
    }

    /// Gives all nodes of `net` a hotfix with this revision, or none.
    pub fn set_hotfix(&mut self, revision: Option<&str>) {
        let hotfix = revision.map(|revision| {
            self.learn(&NET.into(), revision);
            let (name, selector) = ("fix".into(), Default::default());
            Hotfix { name, daemon_set: NET.into(), selector, revision: revision.into() }
        });
        self.db.plans.get_mut("net").unwrap().hotfixes = hotfix.into_iter().collect();
        self.reload();
    }

    fn has_failed(&self) -> bool {
        self.rollout().state == RolloutState::Failed
    }

    /// Kills the node's pod, and says what its successor runs.
    fn successor_on(&mut self, node: &str) -> RevisionId {
        self.run_for(5);
        let old = self.pod_on(node).unwrap();
        self.cluster.delete_pod(&old);
        self.until(|sim| sim.pod_on(node).is_some_and(|uid| uid != old));
        self.cluster.pods[&self.pod_on(node).unwrap()].runs.clone()
    }

    fn hold_undrained(&mut self, node: &str) -> ClaimId {
        let claim = self.claim(node, Target::default(), |claim| claim.drain = false);
        self.until(|sim| sim.stage(claim) == Some(Stage::Held));
        claim
    }

    fn upgrade_unclaimed(&mut self, node: &str) {
        self.cluster.machine(node).kubelet = new_kubelet().kubelet_version.unwrap();
    }

    /// Releases a held claim with a new node, whose kubelet is upgraded once it has its daemon.
    fn replace_with_upgraded(&mut self, claim: ClaimId) -> NodeName {
        self.cluster.leave(&self.db.claims[&claim].node.clone());
        let node = self.cluster.join(self.now);
        self.run_for(3);
        self.upgrade_unclaimed(&node);
        self.run_for(3);
        self.release(claim, Release::Completed, Some(node.clone()));
        node
    }
}

#[test]
fn a_kept_pod_that_dies_comes_back_on_the_revision_that_it_ran() {
    for (hand_over, kind) in [(SURGE, "crash"), (PRE_PULL, "lost")] {
        let mut sim = Sim::under(3, 0, handing_over(hand_over));
        sim.push(NET, kind);
        sim.until(Sim::has_failed);
        assert_eq!(&*sim.successor_on("n0"), FIRST);
        assert!(sim.has_failed());

        sim.retry("net");
        sim.until(|sim| !sim.has_failed());
        sim.until(Sim::has_failed);
        assert_eq!(&*sim.successor_on("n0"), FIRST);

        let fix = sim.push(NET, "good");
        sim.until(|sim| sim.is_finished() && sim.running(&fix) == 3);
    }
}

#[test]
fn a_kept_pod_does_not_come_back_on_a_node_that_has_outgrown_it() {
    let mut sim = Sim::under(3, 0, split(SURGE));
    let bad = sim.push(NET, "crash");
    sim.until(|sim| sim.rollout().version == 2 && sim.is_finished());
    sim.upgrade_unclaimed("n0");
    sim.until(Sim::has_failed);
    assert_eq!(sim.successor_on("n0"), bad);
}

#[test]
fn a_kept_pod_does_not_come_back_on_a_hotfix_that_was_deleted() {
    let mut sim = Sim::under(1, 0, handing_over(SURGE));
    sim.set_hotfix(Some("good-fix"));
    let bad = sim.push(NET, "crash");
    sim.until(|sim| sim.is_finished() && sim.running(&"good-fix".into()) == 1);
    sim.set_hotfix(None);
    sim.until(Sim::has_failed);
    assert_eq!(sim.successor_on("n0"), bad);
    sim.until(Sim::has_failed);

    sim.roll_back("net");
    sim.until(|sim| sim.rollout().state == RolloutState::RolledBack);
    assert_eq!(&*sim.successor_on("n0"), FIRST);
}

#[test]
fn each_try_of_a_failing_hotfix_is_told_of_once() {
    for hand_over in [PLAIN, SURGE] {
        let mut spec = handing_over(hand_over);
        spec.rollout.max_unavailable = Amount::Count(2);
        let mut sim = Sim::under(3, 0, spec);
        let tries: [fn(&mut Sim); 3] = [
            |sim| sim.set_hotfix(Some("crash-fix")),
            |sim| sim.retry("net"),
            |sim| sim.set_hotfix(Some("crash-again")),
        ];
        for make_try in tries {
            make_try(&mut sim);
            sim.until(|sim| sim.reached.contains("HotfixFailed"));
            sim.reached.clear();
            sim.crash();
            sim.start();
            sim.run_for(30);
            assert!(sim.has_failed() && !sim.reached.contains("HotfixFailed"));
        }
    }
}

#[test]
fn a_failure_on_a_node_that_was_sick_before_is_told_of_once() {
    let mut sim = Sim::under(1, 0, handing_over(PLAIN));
    let pod = sim.pod_on("n0").unwrap();
    sim.cluster.edit_pod(&pod, |daemon| daemon.pod.health = Health::Failing("Error".into()));
    sim.deliver(PODS, usize::MAX);
    sim.push(NET, "crash");
    sim.until(Sim::has_failed);
    assert!(sim.db.plans["net"].newest.rollout.failure().is_none(), "it is not blamed");
    assert!(sim.reached.remove("RolloutFailed"));
    sim.crash();
    sim.start();
    sim.run_for(30);
    assert!(sim.has_failed() && !sim.reached.contains("RolloutFailed"));
}

#[test]
fn a_node_that_was_set_aside_keeps_its_revision_until_a_retry() {
    let mut sim = Sim::under(3, 0, handing_over(DRAIN));
    sim.cluster.machine("n0").protected = true;
    let second = sim.push(NET, "good");
    sim.until(Sim::has_failed);
    sim.set_aside("net", &"n0".into());
    sim.until(Sim::is_finished);
    // Every node follows one revision now, but the pods of this one still have to ask.
    assert_eq!(&*sim.successor_on("n0"), FIRST);

    sim.mend(&"n0".into());
    sim.retry("net");
    sim.until(|sim| sim.running(&second) == 3 && sim.db.plans["net"].slots.is_empty());
    assert_eq!(sim.rollout().version, 2);
}

#[test]
fn a_replacement_is_drained_in_the_place_of_the_claim_that_waits_for_it() {
    let mut sim = Sim::under(4, 0, split(DRAIN));
    let second = sim.push(NET, "good");
    sim.until(|sim| sim.rollout().version == 2 && sim.is_finished());
    let claim = sim.hold_undrained("n0");
    // This one takes the rollout's only slot, and its drain queues behind the claim.
    sim.upgrade_unclaimed("n1");
    sim.until(|sim| sim.db.claims.len() == 2);
    sim.replace_with_upgraded(claim);
    sim.until(|sim| sim.db.claims.is_empty());
    assert_eq!(sim.running(&second), 2);
    assert!(!sim.reached.contains("ClaimAbandoned") && !sim.reached.contains("RolloutFailed"));
}

#[test]
fn a_claim_with_no_drain_gets_one_for_the_version_that_lets_it_settle() {
    let mut sim = Sim::under(4, 0, split(DRAIN));
    sim.push(NET, "crash");
    sim.until(|sim| sim.rollout().version == 2 && sim.is_finished());
    let claim = sim.hold_undrained("n0");
    sim.upgrade_unclaimed("n0");
    sim.run_for(5);
    sim.finish(claim);
    let fix = sim.push(NET, "good");
    sim.until(|sim| sim.running(&fix) == 1);
    assert!(sim.cluster.machine("n0").workloads.is_empty());
    sim.until(|sim| sim.stage(claim).is_none());
}

#[test]
fn a_node_that_is_not_ready_is_not_taken_to_be_empty() {
    let mut sim = Sim::under(4, 0, handing_over(DRAIN));
    let (other, old) = (sim.hold_undrained("n3"), sim.pod_on("n0").unwrap());
    let second = sim.push(NET, "good");
    sim.until(|sim| sim.db.claims.len() == 2);
    sim.cluster.machine("n0").up = false;
    sim.run_for(3);
    // The repair overtakes the drain that has queued for this node.
    let repair = sim.claim("n0", Target::default(), |c| (c.drain, c.priority) = (false, 1));
    sim.finish(other);
    sim.until(|sim| sim.stage(repair) == Some(Stage::Held));
    sim.mend(&"n0".into());
    sim.run_for(30);
    assert!(sim.cluster.pods[&old].pod.is_ready());

    sim.cluster.machine("n0").protected = true;
    sim.finish(repair);
    let is_evicting = |reason: &Reason| matches!(reason, Reason::Evicting { .. });
    sim.until(|sim| sim.status().claims[&repair].iter().any(is_evicting));
    sim.mend(&"n0".into());
    sim.until(|sim| sim.is_finished() && sim.running(&second) == 4);
}

#[test]
fn a_node_is_not_held_while_a_pod_that_has_to_be_off_may_be_on_its_way() {
    let mut sim = Sim::under(4, 0, handing_over(STOP));
    // No gated pod can be made of this template, so only time shows that none is coming.
    sim.pause("net");
    sim.push(NET, "void");
    let since = sim.now;
    sim.hold_undrained("n0");
    assert!((60..70).contains(&sim.now.duration_since(since).as_secs()));

    let mut sim = Sim::under(4, 0, handing_over(STOP));
    sim.hold_undrained("n0");
    assert_eq!(sim.cluster.pods[&sim.pod_on("n0").unwrap()].pod.health, Health::Gated);
}

#[test]
fn a_node_is_not_held_on_the_word_of_a_late_watch_that_it_has_no_daemon() {
    let mut sim = Sim::under(4, 0, handing_over(STOP));
    sim.cluster.remove_pod(&sim.pod_on("n0").unwrap());
    sim.deliver(PODS, usize::MAX);
    sim.run_cluster(100);
    sim.cluster.edit_node("n0", |node| node.taints.push(taint("gpu")));
    let claim = sim.claim("n0", Target::default(), |claim| claim.drain = false);
    for _ in 0..10 {
        sim.deliver(NODES, usize::MAX);
        sim.pass();
        sim.land(100);
    }
    assert_eq!(sim.status().claims[&claim], [Reason::Confirming]);
}

#[test]
fn a_read_from_before_the_work_is_no_evidence_after_it() {
    let mut sim = Sim::under(4, 0, handing_over(PLAIN));
    // Under someone else's cordon, the node is read afresh before it is held.
    sim.cluster.edit_node("n0", |node| node.cordoned = true);
    sim.step(seconds(1));
    let claim = sim.hold_undrained("n0");
    let pod = sim.pod_on("n0").unwrap();
    sim.cluster.edit_pod(&pod, |daemon| daemon.pod.health = Health::Failing("Error".into()));
    sim.finish(claim);
    for _ in 0..10 {
        sim.run_cluster(100);
        sim.deliver(NODES, usize::MAX);
        sim.pass();
        sim.land(100);
    }
    assert_eq!(sim.status().claims[&claim], [Reason::Confirming]);
}

#[test]
fn a_fix_is_not_stopped_by_the_failure_that_it_mends() {
    let mut sim = Sim::under(3, 0, handing_over(PLAIN));
    sim.push(NET, "crash");
    sim.until(Sim::has_failed);
    let mut spec = handing_over(PLAIN);
    spec.rollout.phases[0].approvals = 1;
    let fix = sim.push(NET, "good");
    sim.apply_plan(spec);
    // As when the node's pods were chosen again, for its facts, while the fix was waiting.
    let plan = sim.db.plans.get_mut("net").unwrap();
    plan.slots.get_mut("n0").unwrap().rollout = plan.number();
    sim.reload();
    sim.until(|sim| sim.rollout().version == 3 && sim.has_failed());
    assert!(sim.approve("net", "all", Some(3)));
    sim.resume("net");
    sim.until(|sim| sim.is_finished() && sim.running(&fix) == 3);
}

#[test]
fn a_sick_pod_that_no_rule_would_replace_is_said_to_be_unplanned() {
    let mut spec = handing_over(PLAIN);
    spec.daemons[0].rules = vec![rule(kubelet("<1.34"), "latest")].into();
    let mut sim = Sim::under(3, 0, spec);
    sim.set_hotfix(Some("hang-5"));
    sim.until(|sim| sim.running(&"hang-5".into()) == 1);
    sim.upgrade_unclaimed("n0");
    sim.run_for(2);
    sim.set_hotfix(None);
    sim.until(|sim| matches!(sim.rollout().waits["n0"], Reason::Unplanned { .. }));
}

#[test]
fn a_startup_taint_that_was_dropped_is_lifted_after_a_crash() {
    let startup_taint = Some(StartupTaint { key: STARTUP.into(), add_to_new_nodes: false });
    let mut sim = Sim::under(3, 0, PlanSpec { startup_taint, ..handing_over(PLAIN) });
    let node = sim.cluster.join(sim.now);
    sim.cluster.machine(&node).up = false;
    sim.run_for(5);
    assert_eq!(sim.cluster.machine(&node).node.taints, [taint(STARTUP)]);
    sim.apply_plan(handing_over(PLAIN));
    sim.crash();
    sim.start();
    sim.until(|sim| sim.db.startup_taint.is_none());
    assert_eq!(sim.cluster.machine(&node).node.taints, []);
}
