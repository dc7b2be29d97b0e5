//! Emptying a claimed node.

use lockstep_sandbox::Behaviour;

use super::claim_marks::{assert_unmarked, marks};
use super::prelude::*;

const WEB: &str = "web:1";

async fn web_pod_on(s: &Scenario, node: &str) -> Pod {
    let on_node = |pod: &&Pod| pod.runs(WEB) && pod.node == node && pod.is_ready();
    let pods = async || s.cluster.pods().await;
    pick("the web pod", pods, |pods| pods.iter().find(on_node).cloned()).await
}

fn drain_policy(policy: &str) -> String {
    format!("kind: Budget\nname: all\ndrain: {{{policy}}}\n")
}

#[test]
fn a_drain_evicts_workloads_and_obeys_their_disruption_budgets() {
    scenario(async |s| {
        s.manage(nodes(1), &latest_plan("1")).await;
        let selector = json!({"matchLabels": {"app": "web"}});
        let replicas = json!({"selector": selector, "template": pod_template("web", WEB)});
        s.cluster
            .install(&object("apps/v1", "ReplicaSet", "default/web", json!({"spec": replicas})))
            .await;
        let web = web_pod_on(s, "n1").await;
        let limit = json!({"spec": {"selector": selector, "minAvailable": 1}});
        let guard = object("policy/v1", "PodDisruptionBudget", "default/web-guard", limit);
        s.cluster.install(&guard).await;
        s.add_nodes([new_node("n2")]).await;
        let daemon = s.runs("n1", V1).await;

        // Nothing is forced. At the timeout the claim is cancelled and the node uncordoned.
        s.lockstep.apply(&drain_policy("timeout: 1s")).await;
        let claim = s.lockstep.ask(on("n1")).await;
        assert_eq!(cause(&s.lockstep.claim_reaches(&claim, Cancelled).await), "DrainTimedOut");
        assert_unmarked(s, "n1").await;
        s.lockstep.apply(&drain_policy("timeout: 30m")).await;

        // Without a drain, the node is only cordoned.
        let claim = s.lockstep.cli("claim n1 --no-drain").await.ok().trim_end().to_owned();
        assert!(s.cluster.node("n1").await.cordoned);
        s.lockstep.settle(&claim).await;

        let claim = s.lockstep.ask(on("n1")).await;
        let reason = s.lockstep.claim_waits(&claim, Draining, "EvictionRefused").await;
        assert!(reason.message.contains(&web.name), "{reason:?}");
        s.lockstep.cli("why n1").await.exits(0, &[&web.name, "web-guard"]);
        let conditions = async || marks(s, "n1").await.conditions;
        until("the drain to show", conditions, |all| all.contains("DrainInProgress")).await;

        // The claim that timed out goes on saying what was in its way.
        s.lockstep.apply(&drain_policy("timeout: 1s")).await;
        let ended = s.lockstep.claim_reaches(&claim, Cancelled).await;
        assert_eq!(cause(&ended), "DrainTimedOut");
        assert!(ended.reasons.iter().any(|r| r.message.contains("web-guard")), "{ended:?}");
        assert_unmarked(s, "n1").await;
        assert_eq!(web_pod_on(s, "n1").await.uid, web.uid);
        s.lockstep.apply(&drain_policy("timeout: 30m")).await;
        let claim = s.lockstep.ask(on("n1")).await;
        s.lockstep.claim_waits(&claim, Draining, "EvictionRefused").await;

        // Once evicted, a pod holds up the claim until it has really gone.
        s.kubelets
            .set_image_behaviour(WEB, Behaviour { never_terminates: true, ..Default::default() });
        s.cluster.delete(&guard).await;
        web_pod_on(s, "n2").await;
        let reason = s.lockstep.claim_waits(&claim, Draining, "Evicting").await;
        assert_eq!(reason.details["pods"], format!("default/{}", web.name));
        s.kubelets.clear_image_behaviour(WEB);
        s.lockstep.claim_reaches(&claim, Held).await;
        assert_eq!(s.cluster.get(&manifest_of(&web)).await, None);
        assert_eq!(s.runs("n1", V1).await.uid, daemon.uid);
        s.lockstep.settle(&claim).await;

        // A pod that nothing would bring back is evicted only with consent.
        let mut bare = object("v1", "Pod", "default/bare", pod_template("bare", "bare:1"));
        bare["spec"]["nodeName"] = json!("n1");
        s.cluster.install(&bare).await;
        let claim = s.lockstep.ask(on("n1")).await;
        let reason = s.lockstep.claim_waits(&claim, Draining, "NeedsConsent").await;
        assert!(reason.message.contains("bare"), "{reason:?}");
        s.lockstep.apply(&drain_policy("force: true")).await;
        s.lockstep.claim_reaches(&claim, Held).await;
        assert_eq!(s.cluster.get(&bare).await, None);
    });
}
