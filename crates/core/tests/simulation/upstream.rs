//! A rollout that comes after another cluster, of which the model has only the record.

use lockstep_core::{
    Reason,
    amount::Amount,
    claim::Stage,
    names::RevisionId,
    policy::{OnFailure, Phase, RolloutPolicy},
    revision::Template,
    selector::NodeSelector,
    status::RolloutState,
    upgrade::UpgradeSpec,
    upstream::{After, Match, Upstream},
};

use crate::{
    Sim,
    directed::{NET, net_plan},
    seconds,
    specs::{FIRST, kubelet, reboot, rule, template},
};

fn after_staging(same: Match) -> RolloutPolicy {
    let after = Some(After { cluster: "staging".into(), same });
    RolloutPolicy { after, ..RolloutPolicy::default() }
}

impl Sim {
    fn staging_finishes(&mut self, revision: &RevisionId) -> &mut Upstream {
        let revisions = [(NET.into(), [(revision.clone(), template(revision))].into())].into();
        self.upstream.insert(Upstream {
            revisions,
            finished_at: Some(self.now),
            ..Default::default()
        })
    }

    /// What the rollout waits for in staging, after a while.
    fn awaited(&mut self, name: &str) -> Option<String> {
        self.run_for(10);
        self.status().rollouts[name].reasons.iter().find_map(|reason| match reason {
            Reason::WaitingForCluster { cause, .. } => Some(cause.clone()),
            _ => None,
        })
    }
}

#[test]
fn an_answer_from_before_a_rollback_opens_nothing() {
    let phases = vec![Phase { approvals: 1, ..Phase::default() }];
    let mut sim = Sim::enrolled(3, 0, RolloutPolicy { phases, ..after_staging(Match::Template) });
    let second = sim.push(NET, "good");
    sim.staging_finishes(&second);
    sim.until(|sim| sim.rollout().state == RolloutState::NeedsApproval);
    sim.staging_finishes(&second).rolled_back.insert(NET.into());
    sim.wait(seconds(3));
    assert!(sim.approve("net", "all", None));
    assert!(sim.awaited("net").unwrap().contains("rolled back"));
    assert_eq!(sim.running(&second), 0);
}

#[test]
fn a_rollout_that_has_begun_minds_only_a_rollback_of_its_own_change() {
    let canary = Phase { up_to: Some(Amount::Count(1)), soak: seconds(60), ..Phase::default() };
    let phases = vec![canary, Phase { name: "rest".into(), ..Phase::default() }];
    let on_failure = OnFailure::Rollback;
    let policy = RolloutPolicy { phases, on_failure, ..after_staging(Match::Template) };
    let mut sim = Sim::enrolled(3, 0, policy);
    let second = sim.push(NET, "good");
    sim.staging_finishes(&second);
    sim.until(|sim| sim.running(&second) == 1);
    sim.staging_finishes(&"crash-5".into()).rolled_back.insert(NET.into());
    sim.until(|sim| sim.is_finished() && sim.running(&second) == 3);

    let third = sim.push(NET, "good");
    sim.staging_finishes(&third);
    sim.until(|sim| sim.running(&third) == 1);
    sim.staging_finishes(&third).rolled_back.insert(NET.into());
    sim.until(|sim| sim.rollout().state == RolloutState::RolledBack);
    assert_eq!(sim.running(&second), 3);
    sim.retry("net");
    assert!(sim.awaited("net").is_some());
}

#[test]
fn a_change_that_staging_has_moved_on_from_counts_unless_it_went_back() {
    let waits = |later: &[(&str, &str)]| {
        let mut sim = Sim::enrolled(1, 0, after_staging(Match::Template));
        let change = sim.push(NET, "good");
        let mut earlier = Vec::new();
        for (revision, end) in [(FIRST, ""), ("change", "")].iter().chain(later) {
            let revision = if *revision == "change" { change.clone() } else { (*revision).into() };
            let mut version = sim.staging_finishes(&revision).clone();
            version.finished_at.take_if(|_| ["under way", "failed"].contains(end));
            version.failure = (*end == "failed").then_some(Reason::NodeNotReady);
            version.rolled_back.extend((*end == "rolled back").then(|| NET.into()));
            earlier.insert(0, version);
        }
        let newest = earlier.remove(0);
        sim.upstream = Some(Upstream { earlier, ..newest });
        let awaited = sim.awaited("net");
        assert_eq!(sim.running(&change) == 0, awaited.is_some());
        awaited.unwrap_or_default()
    };
    assert_eq!(waits(&[("good-next", "")]), "");
    assert_eq!(waits(&[("good-next", "failed"), ("good-next", "rolled back")]), "");
    assert_eq!(waits(&[("change", "under way")]), "");
    assert!(waits(&[("change", "failed"), ("good-next", "")]).contains("failed"));
    assert!(waits(&[("change", "rolled back"), ("good-next", "")]).contains("rolled back"));
    assert!(waits(&[(FIRST, ""), ("good-next", "")]).contains("back to what it had"));
}

#[test]
fn hotfixes_and_ways_back_never_wait() {
    let mut sim = Sim::enrolled(3, 0, after_staging(Match::Template));
    let bad = sim.push(NET, "crash");
    sim.staging_finishes(&bad);
    sim.until(|sim| sim.rollout().state == RolloutState::Failed);
    // As `helm rollback` does.
    sim.set_template(NET, FIRST);
    sim.until(|sim| sim.is_finished() && sim.running(&bad) == 0);

    sim.push(NET, "good");
    assert!(sim.awaited("net").is_some());
    sim.set_hotfix(Some("good-fix"));
    sim.until(|sim| sim.running(&"good-fix".into()) == 3);
    assert!(sim.awaited("net").is_some());
    sim.roll_back("net");
    sim.until(|sim| sim.rollout().state == RolloutState::RolledBack);
}

#[test]
fn a_rule_that_wins_no_node_yet_waits_too() {
    let mut spec = net_plan(after_staging(Match::Template));
    spec.daemons[0].rules =
        vec![rule(kubelet(">=1.34"), "latest"), rule(kubelet("<1.34"), FIRST)].into();
    let mut sim = Sim::under(3, 0, spec);
    let second = sim.push(NET, "good");
    sim.staging_finishes(&FIRST.into());
    assert!(sim.awaited("net").unwrap().contains("does not have"));
    sim.staging_finishes(&second);
    sim.until(Sim::is_finished);
}

#[test]
fn another_template_with_the_same_images_counts_only_if_the_plan_says_so() {
    for (same, waits) in [(Match::Template, true), (Match::Images, false)] {
        let mut sim = Sim::enrolled(3, 0, after_staging(same));
        let second = sim.push(NET, "good");
        let mut theirs = template(&second).json.clone();
        theirs["spec"]["priority"] = 1.into();
        let theirs = [("theirs".into(), Template::new(theirs))].into();
        sim.staging_finishes(&second).revisions.insert(NET.into(), theirs);
        assert_eq!(sim.awaited("net").is_some(), waits);
        assert_eq!(sim.running(&second) == 0, waits);
    }
}

#[test]
fn one_round_of_reboots_in_staging_clears_only_one() {
    let mut sim = Sim::enrolled(1, 0, RolloutPolicy::default());
    let (selector, rollout) = (NodeSelector::default(), after_staging(Match::Template));
    let spec = UpgradeSpec { name: "k8s".into(), selector, target: reboot(), rollout };
    for _ in 0..2 {
        sim.apply_upgrade(spec.clone());
        let claim = sim.claim("n0", reboot(), |_| ());
        assert!(sim.awaited("k8s").is_some() && sim.stage(claim) == Some(Stage::Queued));
        sim.staging_finishes(&FIRST.into()).target = Some(reboot());
        sim.until(|sim| sim.stage(claim) == Some(Stage::Held));
        sim.finish(claim);
        sim.until(|sim| sim.status().rollouts["k8s"].state == RolloutState::Finished);
    }
}
