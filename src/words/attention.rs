//! What will not get better by itself, so that `status` and the dashboard agree on it.

use lockstep_proto::v1::{self, NodeState, RolloutState};

const FAILURES: [&str; 10] = [
    "PodFailing",
    "FailedCreate",
    "DeadlineExceeded",
    "NodeFailed",
    "PullFailed",
    "DrainFailed",
    "HostPortShared",
    "CheckFailed",
    "UpgradeFailed",
    "RolledBackInCluster",
];

/// What holds up a rollout that is still called progressing.
const HOLD_UPS: [&str; 4] =
    ["WaitingForCluster", "CheckBlocked", "HotfixFailing", "DaemonSetAbsent"];

/// What nodes and their claims wait for that may never pass by itself: the code, what it means for
/// them, and what to do where the reason doesn't say.
const DEAD_ENDS: [(&str, &str, &str); 10] = [
    ("Unplanned", "No rule matches", ""),
    ("LabelsDontFit", "The planned revision can't run on", "Give its rule another revision."),
    ("RevisionDoesntFit", "The planned revision can't run on", "Give its rule another revision."),
    (
        "ReplacementImpossible",
        "No new pod can be made for",
        "The old pods stay until that is mended.",
    ),
    ("SetAside", "A rollout went on without", "Each counts as done once it is healthy."),
    ("LeftCordoned", "An abandoned claim still cordons", ""),
    ("NeedsConsent", "A pod blocks the drain of", ""),
    (
        "EvictionRefused",
        "A PodDisruptionBudget delays the drain of",
        "If it lasts, see why that workload has too few ready pods.",
    ),
    ("TargetUnplanned", "No rule would match the target of", ""),
    ("TooManyDown", "Too many nodes are down to claim", "Bring those back, or raise `maxDown`."),
];

/// Whether it tells of a node or a check that failed.
pub fn is_failure(reason: &v1::Reason) -> bool {
    FAILURES.contains(&reason.code.as_str())
}

/// Nodes that wait for something that may never pass.
pub struct DeadEnd<'a> {
    /// Which nodes, and how many.
    pub group: &'a v1::NodeGroup,
    /// What the first of them waits for.
    pub reason: &'a v1::Reason,
    /// What that means, in words that come before a count of nodes.
    pub title: &'static str,
    /// What to do. Empty if the reason says.
    pub advice: &'static str,
}

/// Those of a cluster.
pub fn dead_ends(summary: &v1::Summary) -> impl Iterator<Item = DeadEnd<'_>> {
    summary.causes.iter().filter_map(|group| {
        let reason = group.reason.as_ref()?;
        let (_, title, advice) = DEAD_ENDS.into_iter().find(|(code, ..)| *code == reason.code)?;
        Some(DeadEnd { group, reason, title, advice })
    })
}

/// How a rollout stands that gets no further by itself, such as `is paused`.
pub fn standstill(rollout: &v1::Rollout) -> Option<&'static str> {
    let is_held_up = rollout.reasons.iter().any(|reason| HOLD_UPS.contains(&&*reason.code));
    match rollout.state() {
        RolloutState::Failed => Some("has failed"),
        RolloutState::NeedsApproval => Some("needs approval"),
        RolloutState::Paused => Some("is paused"),
        RolloutState::RolledBack => Some("was rolled back"),
        _ => is_held_up.then_some("is held up"),
    }
}

/// The bad states that some of a cluster's nodes are in.
pub fn bad_states(summary: &v1::Summary) -> impl Iterator<Item = &v1::StateCount> {
    use NodeState::{Degraded, Failing, Gated, NotReady, Unplanned};
    let is_bad = |state| matches!(state, Failing | Unplanned | NotReady | Gated | Degraded);
    summary.states.iter().filter(move |count| count.nodes > 0 && is_bad(count.state()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_codes_here_are_those_of_the_docs() {
        let docs = include_str!("../../docs/reasons.md");
        let codes = |text: &'static str| {
            text.lines().filter_map(|l| l.strip_prefix("| `")?.split('`').next())
        };
        let failures = docs.split("\n## ").find(|section| section.starts_with("Failures")).unwrap();
        let failures: Vec<_> = codes(failures).collect();
        assert!(
            failures.contains(&"PodFailing") && failures.iter().all(|it| FAILURES.contains(it)),
            "{failures:?}"
        );
        for code in DEAD_ENDS.map(|(code, ..)| code).into_iter().chain(HOLD_UPS) {
            assert!(codes(docs).any(|known| known == code), "{code}");
        }
    }
}
