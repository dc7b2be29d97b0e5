//! Node upgrades that are edited, or outlive their purpose.

use lockstep_core::{
    claim::{Release, Stage, Target},
    policy::RolloutPolicy,
    range::Version,
    status::{RolloutState, RolloutStatus},
    upgrade::UpgradeSpec,
};

use crate::{
    Sim,
    directed::budget,
    specs::{new_kubelet, reboot},
};

const NAME: &str = "k8s";

impl Sim {
    fn upgrade_to(&mut self, target: Target) {
        let (selector, rollout) = Default::default();
        self.apply_upgrade(UpgradeSpec { name: NAME.into(), selector, target, rollout });
        self.run_for(1);
    }

    fn upgrade(&self) -> &RolloutStatus {
        &self.status().rollouts[NAME]
    }

    /// Takes the next node and gives its name, doing `meanwhile` while it is held.
    fn upgrade_next(&mut self, meanwhile: impl FnOnce(&mut Self)) -> String {
        self.until(|sim| sim.upgrade().next.is_some());
        self.claim_next(&NAME.into());
        let claim = self.db.claims.values().next().unwrap().clone();
        self.until(|sim| sim.stage(claim.id) == Some(Stage::Held));
        meanwhile(self);
        self.finish(claim.id);
        self.until(|sim| sim.db.claims.is_empty());
        claim.node.to_string()
    }
}

#[test]
fn an_edit_goes_on_with_a_round_of_reboots_until_that_has_finished() {
    let mut sim = Sim::enrolled(3, 0, RolloutPolicy::default());
    sim.upgrade_to(reboot());
    let first = sim.upgrade_next(|_| ());
    sim.upgrade_to(reboot());
    let mut taken =
        [first, sim.upgrade_next(|sim| sim.upgrade_to(reboot())), sim.upgrade_next(|_| ())];
    taken.sort();
    assert_eq!(taken, ["n0", "n1", "n2"]);
    sim.until(|sim| sim.upgrade().state == RolloutState::Finished);

    sim.upgrade_to(reboot());
    assert_eq!(sim.upgrade().waits.len(), 3);
}

#[test]
fn an_upgrade_that_has_finished_takes_no_node_back() {
    let mut sim = Sim::enrolled(1, 0, RolloutPolicy::default());
    sim.upgrade_to(new_kubelet());
    sim.upgrade_next(|_| ());
    sim.until(|sim| sim.upgrade().state == RolloutState::Finished);

    let [_, behind] = ["v1.35.0", "v1.33.5"].map(|version| {
        let node = sim.cluster.join(sim.now);
        sim.cluster.machine(&node).kubelet = Version::reported(version);
        sim.cluster.edit_node(&node, |it| it.facts.kubelet_version = Version::reported(version));
        node
    });
    sim.run_for(30);
    assert!(sim.upgrade().waits.keys().eq([&behind]), "{:#?}", sim.upgrade());
    sim.upgrade_to(new_kubelet());
    assert!(sim.upgrade().waits.keys().eq([&behind]), "{:#?}", sim.upgrade());
}

#[test]
fn a_node_that_was_deferred_gets_its_reboot_when_it_returns() {
    let mut sim = Sim::enrolled(2, 0, RolloutPolicy::default());
    sim.cluster.edit_node("n1", |node| node.shutting_down = true);
    sim.run_for(1);
    sim.set_budgets([budget("all", Default::default(), 1)]);
    sim.upgrade_to(reboot());
    assert_eq!(sim.upgrade_next(|_| ()), "n0");
    sim.until(|sim| sim.upgrade().state == RolloutState::Finished);
    assert_eq!(sim.upgrade().done, 1);
    sim.cluster.edit_node("n1", |node| node.shutting_down = false);
    assert_eq!(sim.upgrade_next(|_| ()), "n1");
}

#[test]
fn after_a_change_of_target_the_claimed_node_is_waited_for_and_may_be_claimed_again() {
    let mut sim = Sim::enrolled(1, 0, RolloutPolicy::default());
    sim.upgrade_to(new_kubelet());
    sim.until(|sim| sim.upgrade().next.is_some());
    sim.claim_next(&NAME.into());
    let first = *sim.db.claims.keys().next().unwrap();
    sim.until(|sim| sim.stage(first) == Some(Stage::Held));
    // The work leaves it short of the target, and out of service.
    sim.cluster.edit_node("n0", |node| node.shutting_down = true);
    sim.release(first, Release::Completed, None);
    let target = Target { kubelet_version: Some(Version::reported("1.34.4")), ..Target::default() };
    sim.upgrade_to(target.clone());
    sim.run_for(30);
    assert_eq!(sim.upgrade().state, RolloutState::Progressing);

    let again = sim.claim("n0", target, |claim| claim.upgrade = Some(NAME.into()));
    sim.until(|sim| sim.stage(again) != Some(Stage::Queued));
    assert_eq!((sim.stage(first), sim.upgrade().slots), (None, 1));
}
