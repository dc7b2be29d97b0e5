//! The commands, as a script would use them.

use std::time::Duration;

use super::prelude::*;
use crate::harness::{on_a_free_core, process};

#[test]
fn the_exit_status_tells_done_from_failed_from_misused_from_not_now() {
    scenario(async |s| {
        s.split([old_node("n1"), old_node("n2"), new_node("n3")]).await;
        let cli = async |line: &str| s.lockstep.cli(line).await;

        cli("wait agent").await.ok();
        cli("why n1").await.exits(0, &[AGENT, "old", V1]);
        for kind in ["plans", "revisions", "rollouts"] {
            cli(&format!("get {kind}")).await.exits(0, &["agent"]);
        }
        cli("describe rollout agent").await.exits(0, &["Finished"]);
        let node: Value = serde_json::from_str(&cli("get node n1 -o json").await.ok()).unwrap();
        assert_eq!(node["daemons"][0]["runningImages"], json!([V1]));

        for misuse in ["frobnicate", "claim", "get gadgets", "claim n1 --ttl soon"] {
            cli(misuse).await.exits(2, &[]);
        }

        // `claim` prints only the ID, and returns when the node is held.
        let printed = cli("claim n1 --to kubeletVersion=1.34.3").await.ok();
        let claim = printed.trim_end();
        assert_eq!(s.lockstep.claim(claim).await.unwrap().state(), Held);
        cli("claim n2 --no-queue").await.exits(3, &["budget"]);
        cli("claim n1 --holder other --no-queue").await.exits(3, &[]);
        cli(&format!("renew {claim}")).await.ok();

        // The default budget is shown only while some node is under it.
        assert!(cli("status").await.ok().contains("(default)"));
        s.lockstep.apply("kind: Budget\nname: everything\n").await;
        assert!(!cli("status").await.ok().contains("(default)"));

        // `release` returns when it has settled, unless it is told not to wait.
        cli(&format!("release {claim} --no-wait")).await.ok();
        s.lockstep.claim_waits(claim, Settling, "TargetNotReached").await;
        let printed = cli("claim n1 --to kubeletVersion=1.34.3").await.ok();
        let claim = printed.trim_end();
        s.kubelets.upgrade("n1", NEW_KUBELET).await.unwrap();
        cli(&format!("release {claim}")).await.ok();
        assert_eq!(s.lockstep.claim(claim).await.unwrap().state(), Done);
        cli(&format!("renew {claim}")).await.exits(1, &[claim]);

        // `wait` covers the template that was installed just before it.
        s.expect(Planned::split(V1, V3)).await;
        s.kubelets.set_image_behaviour(V3, Outcome::NeverReady);
        s.cluster.install(&agent(V3)).await;
        s.lockstep.cli("wait agent --timeout 1s").await.exits(3, &[]);
        s.kubelets.clear_image_behaviour(V3);
        s.lockstep.cli("wait agent").await.ok();
        let (nodes, pods) = (s.cluster.nodes().await, s.cluster.pods().await);
        assert!(nodes.iter().all(|node| Planned::split(V1, V3).is_met(node, &pods)), "{pods:#?}");
    });
}

#[test]
fn the_demo_runs_to_its_end() {
    on_a_free_core(async {
        let mut demo = process::lockstep();
        demo.args(["demo", "--exit"]);
        process::run(demo, "", Duration::from_mins(10)).await.exits(
            0,
            &[
                "/sign-in/link?code=",
                "Only the canary",
                "30 nodes and their agents",
                "It reached only",
            ],
        );
    });
}
