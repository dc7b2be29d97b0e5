//! Every way that a claim ends. With a budget of one, each step also shows that the last freed it.

use std::time::Duration;

use lockstep_proto::v1::{ClaimState, ListClaimsRequest, ReleaseClaimRequest, ReleaseMode};

use super::claim_marks::{assert_unmarked, marks};
use super::claims::ending;
use super::prelude::*;

/// Waits for the claim's end, and asserts its cause and that `node` is as if it had never been.
async fn ends(s: &Scenario, claim: &str, state: ClaimState, why: &str, node: &str) {
    assert_eq!(cause(&s.lockstep.claim_reaches(claim, state).await), why);
    assert_unmarked(s, node).await;
    assert_eq!(s.lockstep.node(node).await.unwrap().claims, []);
}

/// Puts a pod on `node` that holds up its drain, as nothing would bring it back.
async fn block_drain(s: &Scenario, node: &str) -> Value {
    let mut pod =
        object("v1", "Pod", &format!("default/on-{node}"), pod_template("bare", "bare:1"));
    pod["spec"]["nodeName"] = json!(node);
    s.cluster.install(&pod).await;
    pod
}

async fn assert_no_open_claim(s: &Scenario) {
    let open = s.lockstep.client().claims().list_claims(ListClaimsRequest::default()).await;
    assert_eq!(open.unwrap().into_inner().claims, []);
}

#[test]
fn a_claim_that_ends_before_it_is_held_leaves_nothing() {
    scenario(async |s| {
        s.add_nodes(nodes(4)).await;
        for node in ["n1", "n2"] {
            block_drain(s, node).await;
        }
        let draining = async |request| {
            let claim = s.lockstep.ask(request).await;
            s.lockstep.claim_waits(&claim, Draining, "NeedsConsent").await;
            claim
        };

        let claim = draining(on("n1")).await;
        let queued = s.lockstep.ask(on("n3")).await;
        s.lockstep.claim_waits(&queued, Queued, "BudgetFull").await;
        s.kubelets.remove("n3").await.unwrap();
        assert_eq!(cause(&s.lockstep.claim_reaches(&queued, Cancelled).await), "NodeDeleted");
        s.lockstep.release(&claim).await;
        ends(s, &claim, Cancelled, "Withdrawn", "n1").await;

        let claim = s.lockstep.ask(lasting(Duration::from_secs(1), on("n1"))).await;
        ends(s, &claim, Cancelled, "Expired", "n1").await;

        // Nobody has had the node, so there is nothing to keep it cordoned for.
        let claim = draining(on("n1")).await;
        s.lockstep.try_release(ending(&claim, ReleaseMode::Abandon)).await.unwrap();
        ends(s, &claim, Cancelled, "Withdrawn", "n1").await;

        let claim = draining(on("n2")).await;
        s.kubelets.remove("n2").await.unwrap();
        assert_eq!(cause(&s.lockstep.claim_reaches(&claim, Cancelled).await), "NodeDeleted");

        s.lockstep.settle(&s.lockstep.hold(on("n4")).await).await;
        assert_no_open_claim(s).await;
    });
}

#[test]
fn a_claim_that_was_held_leaves_nothing_that_is_not_explained() {
    scenario(async |s| {
        s.split(["n1", "n2", "n3", "n4"].map(old_node)).await;
        s.allow_claims(1, 4).await;
        a_sick_node_keeps_its_slot_whatever_its_holder_does(s).await;
        an_abandoned_node_says_why_it_is_cordoned(s).await;
        a_deleted_node_keeps_its_slot_until_it_is_accounted_for(s).await;
        assert_no_open_claim(s).await;
    });
}

async fn a_sick_node_keeps_its_slot_whatever_its_holder_does(s: &Scenario) {
    let first = s.lockstep.hold(to_upgrade("n1")).await;
    s.kubelets.set_ready("n1", false).await.unwrap();
    s.lockstep.try_release(ending(&first, ReleaseMode::Failed)).await.unwrap();
    s.lockstep.claim_waits(&first, Settling, "NodeNotReady").await;
    s.lockstep.cli("why n1").await.exits(0, &[&first, "not Ready"]);

    // Its holder passes the queue. To give up before holding it again proves nothing of the node.
    let waiting = s.lockstep.ask(CreateClaimRequest { holder: "other".into(), ..on("n2") }).await;
    let pod = block_drain(s, "n1").await;
    let second = s.lockstep.ask(to_upgrade("n1")).await;
    s.lockstep.claim_waits(&second, Draining, "NeedsConsent").await;
    assert_eq!(cause(&s.lockstep.claim_reaches(&first, Abandoned).await), "Reclaimed");
    s.lockstep.release(&second).await;
    s.lockstep.claim_waits(&second, Settling, "NodeNotReady").await;
    s.lockstep.claim_waits(&waiting, Queued, "BudgetFull").await;

    s.cluster.delete(&pod).await;
    s.kubelets.set_ready("n1", true).await.unwrap();
    ends(s, &second, Done, "Withdrawn", "n1").await;
    s.lockstep.claim_reaches(&waiting, Held).await;
    s.lockstep.release(&waiting).await;
    ends(s, &waiting, Done, "", "n2").await;

    let claim = s.lockstep.hold(to_reboot("n1")).await;
    s.kubelets.reboot("n1", Duration::ZERO).await.unwrap();
    s.lockstep.release(&claim).await;
    ends(s, &claim, Done, "", "n1").await;
}

async fn an_abandoned_node_says_why_it_is_cordoned(s: &Scenario) {
    let claim = s.lockstep.hold(to_upgrade("n1")).await;
    s.lockstep.cli(&format!("release {claim} --abandon --reason disk")).await.ok();
    assert_eq!(cause(&s.lockstep.claim_reaches(&claim, Abandoned).await), "Abandoned");
    let left = marks(s, "n1").await;
    assert!(left.cordoned && left.conditions.is_empty() && left.annotations.len() == 1, "{left:?}");
    s.lockstep.cli("why n1").await.exits(0, &[&claim, "kubectl uncordon"]);
    let list = "get nodes --reason LeftCordoned";
    let status = async || s.lockstep.cli("status").await.ok();
    until("status to tell of it", status, |screen| screen.contains(list)).await;
    s.lockstep.cli(list).await.exits(0, &["n1"]);

    // The cordon is now a person's, so a later claim leaves it too.
    s.lockstep.settle(&s.lockstep.hold(on("n1")).await).await;
    assert_eq!(marks(s, "n1").await, left);
    s.cluster.set_cordon("n1", false).await;
    until("the note to go", async || marks(s, "n1").await, |now| *now == Default::default()).await;
}

async fn a_deleted_node_keeps_its_slot_until_it_is_accounted_for(s: &Scenario) {
    // It registers again under its name, without its cordon, while its old pod still reads Ready.
    let claim = s.lockstep.hold(to_upgrade("n2")).await;
    s.kubelets.remove("n2").await.unwrap();
    s.lockstep.release(&claim).await;
    s.lockstep.claim_waits(&claim, Settling, "NodeGone").await;
    s.lockstep.cli("why n2").await.exits(1, &[&claim, "--replacement"]);
    s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
    s.add_nodes([new_node("n2")]).await;
    s.lockstep.claim_waits(&claim, Settling, "DaemonUnavailable").await;
    until("the cordon to return", async || marks(s, "n2").await, |now| now.cordoned).await;
    s.kubelets.clear_image_behaviour(V2);
    ends(s, &claim, Done, "", "n2").await;

    // Only a node that has gone can be replaced, and its replacement may be named before it joins.
    let claim = s.lockstep.hold(to_upgrade("n3")).await;
    let replaced = |by: &str| ReleaseClaimRequest { replacement: by.into(), ..releasing(&claim) };
    let refusal = s.lockstep.try_release(replaced("n5")).await.unwrap_err();
    assert_eq!(refusal.code(), Code::InvalidArgument);
    s.kubelets.remove("n3").await.unwrap();
    s.lockstep.try_release(replaced("mistyped")).await.unwrap();
    let reason = s.lockstep.claim_waits(&claim, Settling, "NodeGone").await;
    assert_eq!(reason.details["node"], "mistyped");
    s.lockstep.try_release(replaced("n5")).await.unwrap();
    s.add_nodes([new_node("n5")]).await;
    ends(s, &claim, Done, "", "n5").await;

    // Nothing takes its place.
    let claim = s.lockstep.hold(on("n4")).await;
    s.kubelets.remove("n4").await.unwrap();
    let next = s.lockstep.ask(on("n1")).await;
    let reason = s.lockstep.claim_waits(&next, Queued, "BudgetFull").await;
    assert_eq!(reason.details["nodes"], "n4");
    s.lockstep.try_release(ending(&claim, ReleaseMode::Abandon)).await.unwrap();
    s.lockstep.claim_reaches(&next, Held).await;
    s.lockstep.try_release(ending(&next, ReleaseMode::Failed)).await.unwrap();
    ends(s, &next, Done, "WorkFailed", "n1").await;
}
