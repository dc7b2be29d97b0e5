//! One rollout: its phases, its progress, what failed, and what it changes.

use std::collections::BTreeMap;

use axum::extract::Path;
use lockstep_proto::v1::{self, RolloutState, document::Kind};
use maud::{Markup, html};

use crate::{
    dashboard::{
        frame,
        link::Links,
        parts::{
            ago, attention, card, chart, count, empty, events, fields,
            marks::{Mark, Marked},
            number, orders, prose, reasons, rollouts, some_nodes, unless_failed,
        },
        visit::{Answer, Problem, Visit},
    },
    words::{
        self,
        attention::is_failure,
        steps::{self, Step},
    },
};

pub async fn read(visit: &Visit, name: &str) -> Result<v1::Rollout, Problem> {
    let request = v1::GetRolloutRequest { cluster: visit.cluster.clone(), name: name.into() };
    Ok(visit.read(visit.session.rollouts().get_rollout(request)).await?.rollout.unwrap_or_default())
}

pub async fn page(visit: Visit, Path(name): Path<String>) -> Answer {
    let rollout = read(&visit, &name).await?;
    let subject = format!("plan/{name}");
    let (progress, changes, history) = tokio::join!(
        progress(&visit, &rollout),
        changes(&visit, &rollout, "What it changes"),
        events::history(&visit, &subject, "")
    );
    let links = visit.links();
    let under = html! {
        (rollouts::kind(&rollout)) ", version " (rollout.version) " · started " (ago(rollout.start_time))
        @if rollout.state() != RolloutState::RolledBack { " · " (prose(&rollout.cause)) }
    };
    let stuck = attention::of_rollout(&visit, &visit.cluster, &rollout);
    let content = html! {
        (frame::heading(html! { (name) (rollout.state().badge()) }, under, tools(&visit, &rollout)))
        (attention::list("rollout", stuck.into_iter().collect()))
        section.card #phases aria-label="Phases" { (figures(&rollout)) (rollouts::timeline(&rollout)) }
        .columns #details {
            .column { (progress) (changes) }
            .column { (failures(links, &rollout)) (waiting(links, &rollout)) (side_notes(links, &rollout)) }
        }
        (history)
    };
    Ok(frame::page(&visit, &format!("{name} {}", words::rollouts::state(&rollout)), content))
}

/// The orders that make sense now, less those that the advice under them offers.
fn tools(visit: &Visit, rollout: &v1::Rollout) -> Markup {
    let state = rollout.state();
    // A pause outlasts a rollout, and then shows only among the reasons.
    let is_paused =
        state == RolloutState::Paused || rollout.reasons.iter().any(|it| it.code == "Paused");
    let is_rollback = matches!(state, RolloutState::RollingBack | RolloutState::RolledBack);
    let has_past = !rollout.node_upgrade && (rollout.changing > 0 || !rollout.changes.is_empty());
    let possible = [
        (state != RolloutState::Failed).then_some(if is_paused {
            Step::Resume
        } else {
            Step::Pause
        }),
        (has_past && !is_rollback).then_some(Step::Rollback),
    ];
    let advised = steps::next(rollout);
    let others =
        possible.into_iter().flatten().filter(|step| advised.iter().all(|(_, it)| it != step));
    html! {
        @if visit.may_steer() {
            @for step in others { (orders::button(visit, visit.links(), rollout, step)) }
        }
    }
}

fn figures(rollout: &v1::Rollout) -> Markup {
    let of = |part, whole| html! { (number(part)) span.quiet { " of " (number(whole)) } };
    html! {
        dl.figures {
            .wide { dt { "Nodes done" } dd { span #done { (of(rollout.done, rollout.nodes)) } (rollouts::progress_bar(rollout)) } }
            div { dt { "Set out to change" } dd { (number(rollout.changing)) } }
            div { dt { "Slots in use" } dd { (of(rollout.slots, rollout.slot_limit)) } }
            div {
                @if rollout.finish_time.is_some() { dt { "Finished" } dd { (ago(rollout.finish_time)) } }
                @else {
                    dt { "Work left" }
                    dd {
                        @if let Some(left) = words::rollouts::time_left(rollout) { (left) }
                        @else { span.quiet { "not known yet" } }
                    }
                }
            }
        }
    }
}

async fn progress(visit: &Visit, rollout: &v1::Rollout) -> Markup {
    let request = v1::GetRolloutProgressRequest {
        cluster: visit.cluster.clone(),
        name: rollout.name.clone(),
    };
    let progress = visit.optional(visit.session.rollouts().get_rollout_progress(request)).await;
    let body = unless_failed(&progress, |progress| chart::chart(rollout, progress));
    card("progress", "Nodes changed over time", chart::legend(), body)
}

/// What an approver agrees to: a plan's diffs, or an upgrade's target.
pub async fn changes(visit: &Visit, rollout: &v1::Rollout, title: &str) -> Markup {
    let body = if rollout.node_upgrade {
        let request = v1::GetDocumentRequest {
            cluster: visit.cluster.clone(),
            kind: v1::Kind::NodeUpgrade.into(),
            name: rollout.name.clone(),
        };
        let reply = visit.optional(visit.session.config().get_document(request)).await;
        unless_failed(&reply, |reply| {
            match reply.document.as_ref().and_then(|it| it.kind.as_ref()) {
                Some(Kind::NodeUpgrade(upgrade)) => fields(&[
                    ("Target", &words::target::describe(upgrade.target.as_ref())),
                    ("For", &words::policy::selector(upgrade.node_selector.as_ref())),
                ]),
                _ => empty("The node upgrade is gone."),
            }
        })
    } else {
        rollouts::diffs(rollout)
    };
    card("changes", title, "", body)
}

/// The failures, with those of one code and cause together.
fn failures(links: Links<'_>, rollout: &v1::Rollout) -> Markup {
    let mut causes = BTreeMap::<_, (&v1::Reason, Vec<String>)>::new();
    for reason in rollout.reasons.iter().filter(|it| is_failure(it)) {
        let key = (&reason.code, reason.details.get("daemonSet"), reason.details.get("cause"));
        let (_, nodes) = causes.entry(key).or_insert((reason, Vec::new()));
        let new = reason.details.get("node").filter(|node| !nodes.contains(node));
        nodes.extend(new.cloned());
    }
    let mut groups: Vec<_> =
        causes.values().map(|(first, nodes)| (*first, nodes, nodes.len() as u32)).collect();
    // Of many failures only the first are among the reasons. The nodes' waits count them all.
    for all in &rollout.waiting {
        let Some(first) = all.reason.as_ref().filter(|it| is_failure(it)) else { continue };
        let alike = groups.iter().filter(|(other, ..)| other.code == first.code);
        if alike.map(|(.., count)| count).sum::<u32>() < all.count {
            groups.retain(|(other, ..)| other.code != first.code);
            groups.push((first, &all.nodes, all.count));
        }
    }
    let body = html! {
        @for (first, nodes, count) in &groups { (group(links, Mark::BAD, first, nodes, *count)) }
    };
    html! { @if !groups.is_empty() { (card("failures", "Failures by cause", "", body)) } }
}

fn group(links: Links<'_>, mark: Mark, first: &v1::Reason, nodes: &[String], total: u32) -> Markup {
    html! {
        .cause {
            .line {
                h3 { (mark) " " (first.code) }
                @if total > 0 { span { (count(total, "node")) } }
            }
            p.reason { (prose(&first.message)) }
            (some_nodes(links, nodes, total, &links.nodes().with("reason", &first.code)))
        }
    }
}

fn waiting(links: Links<'_>, rollout: &v1::Rollout) -> Markup {
    let groups = rollout.waiting.iter().filter_map(|group| Some((group.reason.as_ref()?, group)));
    let groups: Vec<_> = groups.filter(|(reason, _)| !is_failure(reason)).collect();
    let overall: Vec<_> =
        words::rollouts::overall_reasons(rollout).filter(|it| !is_failure(it)).collect();
    let body = html! {
        @for reason in &overall { (group(links, Mark::IDLE, reason, &[], 0)) }
        @for (reason, nodes) in &groups {
            @let mark = if reason.code == "Updating" { Mark::MOVING } else { Mark::IDLE };
            (group(links, mark, reason, &nodes.nodes, nodes.count))
        }
        @if overall.is_empty() && groups.is_empty() { (empty("It waits for nothing.")) }
    };
    card("waiting", "Waiting for", "", body)
}

/// The pods that are missing, the nodes that were set aside, and the warnings.
fn side_notes(links: Links<'_>, rollout: &v1::Rollout) -> Markup {
    let all = links.nodes().with("plan", &rollout.name);
    let unavailable = html! {
        @for group in &rollout.unavailable {
            .cause {
                .line { h3 { (words::name(group.cause())) } span { (count(group.count, "node")) } }
                (some_nodes(links, &group.nodes, group.count, &all))
            }
        }
    };
    let set_aside = html! {
        @for (node, order) in &rollout.set_aside {
            .cause { h3 { a href=(links.node(node)) { (node) } } (rollouts::signature(order)) }
        }
    };
    let warnings = html! { @for warning in &rollout.warnings { .cause { (reasons([warning])) } } };
    let notes = [
        ("unavailable", "No ready pod, by cause", unavailable),
        ("set-aside", "Set aside", set_aside),
        ("warnings", "Warnings", warnings),
    ];
    html! { @for (id, title, body) in notes { @if !body.0.is_empty() { (card(id, title, "", body)) } } }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failures_count_the_nodes_that_the_reasons_leave_out() {
        let details = [("node".into(), "n1".into())].into();
        let first = v1::Reason { code: "UpgradeFailed".into(), details, ..Default::default() };
        let nodes = vec!["n1".into(), "n2".into(), "n3".into()];
        let waiting = vec![v1::NodeGroup { reason: Some(first.clone()), count: 3, nodes }];
        let rollout = v1::Rollout { reasons: vec![first], waiting, ..Default::default() };
        let card = failures(Links("one"), &rollout).into_string();
        assert!(
            card.contains("3 nodes") && card.contains("n3") && !card.contains("1 node"),
            "{card}"
        );
    }
}
