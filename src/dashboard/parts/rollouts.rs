//! The parts of a rollout that several pages show.

use lockstep_proto::v1::{self, PhaseState, RolloutState};
use maud::{Markup, html};

use super::{ago, bar, count, empty, marks::Marked, number, prose};
use crate::{dashboard::link::Links, words};

/// What a rollout is of.
pub fn kind(rollout: &v1::Rollout) -> &'static str {
    if rollout.node_upgrade { "Node upgrade" } else { "Plan" }
}

pub fn progress_bar(rollout: &v1::Rollout) -> Markup {
    bar(&[(rollout.done, "good"), (rollout.slots, "moving")], rollout.nodes)
}

/// Each rollout in three lines, those that are not finished first.
pub fn brief(links: Links<'_>, rollouts: &[v1::Rollout]) -> Markup {
    let mut rollouts: Vec<_> = rollouts.iter().collect();
    rollouts.sort_by_key(|rollout| rollout.state() == RolloutState::Finished);
    html! {
        @for rollout in &rollouts {
            .brief id={ "rollout-" (rollout.name) } {
                .line {
                    h3 { a href=(links.rollout(&rollout.name)) { (rollout.name) } }
                    (rollout.state().badge())
                }
                (progress_bar(rollout))
                .line.quiet {
                    span { (number(rollout.done)) " of " (count(rollout.nodes, "node")) }
                    span {
                        @if let Some(phase) = words::rollouts::phase(rollout) { (phase) }
                        @else if rollout.state() == RolloutState::Finished { (ago(rollout.finish_time)) }
                        @else { "past its last phase" }
                    }
                }
            }
        }
        @if rollouts.is_empty() { (none()) }
    }
}

pub fn none() -> Markup {
    empty(prose(
        "There is no plan yet. `lockstep enroll NAMESPACE/NAME` makes one for a DaemonSet, and restarts nothing.",
    ))
}

/// The phases, in a row.
pub fn timeline(rollout: &v1::Rollout) -> Markup {
    html! {
        ol.timeline {
            @for phase in &rollout.phases {
                @let is_stopped = matches!(rollout.state(), RolloutState::Failed | RolloutState::Paused)
                    && matches!(phase.state(), PhaseState::Open | PhaseState::Soaking);
                @let (mark, state) = if is_stopped { rollout.state().look() } else { phase.state().look() };
                @let is_present = !matches!(phase.state(), PhaseState::Pending | PhaseState::Finished);
                li.(mark.tone) id={ "phase-" (phase.name) } aria-current=[is_present.then_some("step")] {
                    .track { span.stop { (mark) } }
                    h3 { (phase.name) " " span.state { (state) } }
                    (phase_facts(phase))
                }
            }
        }
    }
}

fn phase_facts(phase: &v1::PhaseStatus) -> Markup {
    html! {
        p.quiet {
            @if phase.nodes == 0 && phase.state() != PhaseState::Finished { "No node yet" }
            @else { (count(phase.nodes, "node")) }
            @if let Some(limit) = phase.up_to { ", up to " (number(limit)) " in all" }
        }
        @if phase.soak.is_some() { p.quiet { "Soak of " (words::span(phase.soak)) } }
        @if !phase.checks.is_empty() { p.quiet { "Checks: " (phase.checks.join(", ")) } }
        @if phase.approvals_needed > 0 {
            p.quiet { (phase.approvals.len()) " of " (count(phase.approvals_needed, "approval")) }
        }
        @for approval in &phase.approvals { (signature(approval)) }
    }
}

pub fn signature(signature: &v1::Signature) -> Markup {
    html! {
        p.signature {
            (signature.by) " " span.quiet { (ago(signature.time)) }
            @if !signature.comment.is_empty() { " " q { (signature.comment) } }
        }
    }
}

/// The diff of each template that changes.
pub fn diffs(rollout: &v1::Rollout) -> Markup {
    html! {
        @for change in &rollout.changes {
            @let v1::RevisionChange { daemon_set, from_revision, to_revision, diff, .. } = change;
            details.change open id={ "change-" (daemon_set) "-" (from_revision) "-" (to_revision) } {
                summary { strong { (daemon_set) } " " span.quiet { (words::rollouts::reach(change)) } }
                pre.diff { @for line in diff.lines() { (diff_line(line)) } }
            }
        }
        @if rollout.changes.is_empty() { (empty("This version changes no template.")) }
    }
}

fn diff_line(line: &str) -> Markup {
    let is_heading = ["--- ", "+++ ", "@@", "#"].iter().any(|start| line.starts_with(start));
    html! {
        @if is_heading { span.quiet { (line) } }
        @else if line.starts_with('+') { ins { (line) } }
        @else if line.starts_with('-') { del { (line) } }
        @else { span { (line) } }
    }
}
