//! How a rollout stands.

use std::time::Duration;

use lockstep_proto::v1::{self, PhaseState, RolloutState};

/// How far it has come, in a sentence.
pub fn progress(rollout: &v1::Rollout) -> String {
    let v1::Rollout { done, nodes, changing, .. } = *rollout;
    let nodes = super::count(nodes as usize, "node");
    format!("{done} of {nodes} done; it set out to change {changing}")
}

/// One line, such as `rollout/agents paused: 3 of 9 nodes on version 2`.
pub fn summary(rollout: &v1::Rollout, state: &str) -> String {
    let v1::Rollout { name, version, done, nodes, .. } = rollout;
    let nodes = super::count(*nodes as usize, "node");
    format!("rollout/{name} {state}: {done} of {nodes} on version {version}")
}

/// Its state inside a sentence, such as `needs approval`.
pub fn state(rollout: &v1::Rollout) -> String {
    let name = rollout.state().as_str_name().trim_start_matches("ROLLOUT_STATE_");
    name.to_lowercase().replace('_', " ")
}

/// Whether it is on its way, forward or back.
pub fn is_moving(rollout: &v1::Rollout) -> bool {
    matches!(rollout.state(), RolloutState::Progressing | RolloutState::RollingBack)
}

/// The first phase that has not finished, and its position.
pub fn present_phase(rollout: &v1::Rollout) -> Option<(usize, &v1::PhaseStatus)> {
    rollout.phases.iter().enumerate().find(|(_, phase)| phase.state() != PhaseState::Finished)
}

/// The phase that it is in, such as `canary (1 of 3)`.
pub fn phase(rollout: &v1::Rollout) -> Option<String> {
    let (index, phase) = present_phase(rollout)?;
    Some(format!("{} ({} of {})", phase.name, index + 1, rollout.phases.len()))
}

/// The service's estimate, such as `about 3m20s`.
pub fn time_left(rollout: &v1::Rollout) -> Option<String> {
    let left = Duration::try_from(rollout.time_left?).ok()?;
    Some(format!("about {}", super::duration(left.max(Duration::from_secs(1)))))
}

/// What holds up a whole rollout, less what a group of its nodes says too.
pub fn overall_reasons(rollout: &v1::Rollout) -> impl Iterator<Item = &v1::Reason> {
    let is_grouped = |reason| rollout.waiting.iter().any(|g| g.reason.as_ref() == Some(reason));
    rollout.reasons.iter().filter(move |reason| !is_grouped(reason))
}

/// What holds up a rollout, then what its nodes wait for.
pub fn waiting(rollout: &v1::Rollout) -> Vec<String> {
    let mut lines: Vec<_> = overall_reasons(rollout).map(super::reason).collect();
    for group in &rollout.waiting {
        let count = group.count as usize;
        lines.extend(group.reason.iter().map(super::reason));
        let (nodes, names) = (super::count(count, "node"), super::some_of(&group.nodes, count));
        lines.push(format!("  {nodes}: {names}"));
    }
    lines
}

/// The same in a few words, such as `NoSlot(12),Updating(3)`.
pub fn waiting_codes(rollout: &v1::Rollout) -> String {
    let groups = rollout.waiting.iter().filter_map(|group| {
        group.reason.as_ref().map(|reason| format!("{}({})", reason.code, group.count))
    });
    let whole = Some(super::codes(overall_reasons(rollout))).filter(|codes| !codes.is_empty());
    whole.into_iter().chain(groups).collect::<Vec<_>>().join(",")
}

/// Whom a change is for, such as `on 3 nodes`.
pub fn reach(change: &v1::RevisionChange) -> String {
    match change.nodes {
        0 => "for nodes to come".to_owned(),
        nodes => format!("on {}", super::count(nodes as usize, "node")),
    }
}
