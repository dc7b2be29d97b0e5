//! Which nodes a phase takes, and what opens it.

use super::prelude::*;

const PHASES: &str = "maxUnavailable: 3, phases: [\
    {name: lab, nodeSelector: {matchLabels: {pool: lab}}}, \
    {name: canary, upTo: 3, approvals: 1, soak: 2s}, \
    {name: half, upTo: 50%, approvals: 2}, \
    {name: rest, approvals: 1}]";

#[test]
fn phases_take_their_nodes_across_zones_once_enough_people_approve() {
    scenario(async |s| {
        let zoned = |name: &str| new_node(name).zone(&name[..1]);
        let fleet = ["a1", "a2", "a3", "b1", "b2", "b3", "c1", "c2", "c3"].map(zoned);
        let fleet = fleet.into_iter().chain([zoned("a4").label("pool", "lab")]);
        s.manage(fleet, &latest_plan("3")).await;
        let (first, second) =
            (s.lockstep.approver("sre-1").await, s.lockstep.approver("sre-2").await);
        let canary = s.gate(Work::Release(V2), "canary", 1, 1).await;
        let half = s.gate(Work::Release(V2), "half", 3, 2).await;
        let rest = s.gate(Work::Release(V2), "rest", 5, 1).await;
        s.expect(Planned::all(V2).or(V1).max_unavailable(3)).await;
        s.release_under(V2, PHASES).await;

        // The selector picks the first node, and the approver sees what is to change.
        let rollout = s.lockstep.awaits_approval(PLAN, "canary").await;
        assert_eq!(s.nodes_on(V2).await, ["a4"]);
        s.lockstep.cli("wait agent").await.exits(3, &["canary"]);
        let diff = &rollout.changes[0].diff;
        let has = |sign, image| diff.lines().any(|l| l.starts_with(sign) && l.contains(image));
        assert!(has('-', V1) && has('+', V2), "{diff}");
        assert!(rollout.time_left.unwrap().seconds >= 2, "it has a soak to come");

        for (phase, number, words) in [
            ("staging", rollout.version, "no phase \"staging\""),
            ("lab", rollout.version, "has finished"),
            ("canary", rollout.version + 1, "there is no rollout"),
        ] {
            let result = s.lockstep.try_approve(&first, approval(PLAN, phase, number)).await;
            refused(result, Code::Aborted, words);
        }

        // `upTo` counts the first node too, and the canaries go to the zones that have none.
        s.approve(&first, &rollout, canary).await;
        let rollout = s.lockstep.awaits_approval(PLAN, "half").await;
        assert_eq!(s.nodes_on(V2).await, ["a4", "b1", "c1"]);
        let signature = &rollout.phases[1].approvals[0];
        assert_eq!((&*signature.by, &*signature.comment), ("sre-1", "graphs are flat"));
        assert!(signature.time.is_some());
        let second_of = async |action| {
            let mut events = s.lockstep.audited(action).await.into_iter();
            events.rfind(|event| event.message.contains("canary")).unwrap().time.unwrap().seconds
        };
        // Commit times, in whole seconds, of decisions that were two seconds apart.
        assert!(second_of("PhaseFinished").await > second_of("PhaseUpdated").await);

        // New nodes start on the last version that finished, and don't move the percentage.
        s.add_nodes(["c4", "c5"].map(zoned)).await;
        s.runs("c4", V1).await;
        s.runs("c5", V1).await;

        // One person counts once.
        s.approve(&first, &rollout, half).await;
        s.approve(&first, &rollout, half).await;
        says(&s.lockstep.rollout_waits(PLAN, "NeedsApproval").await, &["half", "1 of the 2"]);
        s.approve(&second, &rollout, half).await;
        s.lockstep.awaits_approval(PLAN, "rest").await;
        assert_eq!(s.nodes_on(V2).await, ["a1", "a4", "b1", "b2", "c1"]);

        s.approve(&second, &rollout, rest).await;
        s.finish(Planned::all(V2).max_unavailable(3)).await;
        let approvers = s.lockstep.audited("PhaseApproved").await.into_iter().map(|e| e.actor);
        assert_eq!(approvers.collect::<Vec<_>>(), ["sre-1", "sre-1", "sre-2", "sre-2"]);

        for (phases, field, cause) in [
            ("{name: a, upTo: 5}, {name: b, upTo: 2}, {name: c}", "phases[1].upTo", "larger"),
            ("{name: a, upTo: 1}, {name: a}", "phases[1]", "listed twice"),
            ("{name: a, upTo: 1}", "phases[0]", "the last phase"),
            ("{name: weaker-approvals}", "phases[0].name", "keeps the name"),
        ] {
            let plan = latest_with(&format!("phases: [{phases}]"));
            s.lockstep.try_apply(&plan).await.exits(1, &[field, cause]);
        }
        assert_eq!(s.lockstep.rollout(PLAN).await.unwrap().version, rollout.version);
    });
}

#[test]
fn an_approval_is_neither_inherited_nor_edited_away() {
    scenario(async |s| {
        let two_rules = plan(&split_rules("latest"));
        let guarded = format!(
            "{two_rules}rollout: {{phases: [{{name: canary, upTo: 2}}, {{name: rest, approvals: 2}}]}}"
        );
        s.manage(nodes(3).chain([old_node("n4")]), &two_rules).await;
        let (first, second) =
            (s.lockstep.approver("sre-1").await, s.lockstep.approver("sre-2").await);
        s.lockstep.apply(&guarded).await;

        // Each rule gets a canary.
        let gate = s.gate(Work::Release(V2), "rest", 2, 2).await;
        s.expect(Planned::all(V2).or(V1)).await;
        s.cluster.install(&agent(V2)).await;
        let superseded = s.lockstep.awaits_approval(PLAN, "rest").await;
        assert_eq!(s.nodes_on(V2).await, ["n1", "n4"]);
        s.approve(&first, &superseded, gate).await;

        // They wait across a restart, with the approval that they have.
        let pods = s.cluster.uids(AGENT).await;
        s.lockstep.crash_and_restart().await;
        says(&s.lockstep.rollout_waits(PLAN, "NeedsApproval").await, &["1 of the 2"]);
        assert_eq!(s.cluster.uids(AGENT).await, pods);

        // A later template starts with none, and takes none that was meant for the earlier.
        let gate = s.gate(Work::Release(V3), "weaker-approvals", 2, 2).await;
        s.expect(Planned::all(V3).or(V2).or(V1)).await;
        s.cluster.install(&agent(V3)).await;
        let rollout = s.lockstep.awaits_approval(PLAN, "rest").await;
        assert_eq!(rollout.phases[1].approvals, []);
        for (number, words) in [(superseded.version, "was superseded"), (0, "--rollout")] {
            let result = s.lockstep.try_approve(&second, approval(PLAN, "rest", number)).await;
            refused(result, Code::Aborted, words);
        }

        // Taking the phases out needs their approvals, also when a further edit comes on top.
        s.lockstep.apply(&two_rules).await;
        s.lockstep.awaits_approval(PLAN, "weaker-approvals").await;
        s.lockstep.apply(&format!("{two_rules}rollout: {{progressDeadline: 20m}}")).await;
        let rollout = s.lockstep.awaits_approval(PLAN, "weaker-approvals").await;
        assert_eq!(rollout.phases[0].approvals_needed, 2);
        assert_eq!(s.nodes_on(V3).await, ["n1", "n4"]);
        s.approve(&first, &rollout, gate).await;
        s.approve(&second, &rollout, gate).await;
        s.finish(Planned::all(V3)).await;

        // From then on, the weaker plan is in force.
        s.expect(Planned::all(V1).or(V3)).await;
        s.cluster.install(&agent(V1)).await;
        s.finish(Planned::all(V1)).await;

        // A plan that is deleted while it waits leaves no ID for the next to take, also in a restart.
        s.lockstep.apply(&guarded).await;
        let deleted = s.lockstep.awaits_approval(PLAN, "rest").await.version;
        s.lockstep.cli("delete plan agent").await.ok();
        s.lockstep.crash_and_restart().await;
        s.lockstep.apply(&guarded).await;
        assert_eq!(s.lockstep.awaits_approval(PLAN, "rest").await.version, deleted + 1);
        for (number, words) in [(1, "was deleted"), (deleted, "was deleted"), (0, "--rollout")] {
            let result = s.lockstep.try_approve(&first, approval(PLAN, "rest", number)).await;
            refused(result, Code::Aborted, words);
        }
        // Until a version has finished, a new node follows the first.
        s.add_nodes([new_node("n5")]).await;
        s.runs("n5", V1).await;
    });
}
