//! Kubelet version against daemon revision.

use lockstep_proto::v1;
use maud::{Markup, html};

use super::{card, empty, marks::Mark, number};
use crate::{dashboard::link::Links, words::nodes::short_images};

/// A revision's mark, and what people know it by.
pub fn revision_look(set: Option<&v1::DaemonSetSummary>, revision: &str) -> (Mark, String) {
    let all = set.iter().flat_map(|set| &set.revisions).filter(|known| !known.revision.is_empty());
    match all.enumerate().find(|(_, known)| known.revision == revision) {
        Some((at, known)) if !known.images.is_empty() => {
            (Mark::revision(at), short_images(&known.images, ", "))
        }
        Some((at, _)) => (Mark::revision(at), revision.into()),
        None if revision.is_empty() => (Mark::NO_REVISION, "Runs none".into()),
        // It came after the summary was read.
        None => (Mark::IDLE, revision.into()),
    }
}

pub fn tables(links: Links<'_>, summary: &v1::Summary) -> Markup {
    let body = html! {
        @for set in &summary.daemon_sets { (table(links, summary, set)) }
        @if summary.daemon_sets.is_empty() { (empty("No DaemonSet is in a plan.")) }
    };
    card("skew", "Kubelet version against revision", "", body)
}

fn table(links: Links<'_>, summary: &v1::Summary, set: &v1::DaemonSetSummary) -> Markup {
    let kubelets = summary.kubelets.iter().map(|kubelet| &kubelet.kubelet_version);
    let kubelets: Vec<_> = kubelets
        .filter(|version| set.skew.iter().any(|c| c.kubelet_version == **version))
        .collect();
    let revisions = set.revisions.iter().filter(|count| count.nodes > 0 || count.planned > 0);
    let cell = |revision: &str, kubelet: &str| {
        set.skew.iter().find(|cell| cell.revision == revision && cell.kubelet_version == kubelet)
    };
    html! {
        .scroll id={ "skew-" (set.daemon_set) } {
            table.skew {
                thead { tr {
                    th scope="col" { a href=(links.rollout(&set.plan)) { (set.daemon_set) } }
                    @for kubelet in &kubelets { th scope="col" { (kubelet) } }
                } }
                tbody {
                    @for v1::RevisionCount { revision, .. } in revisions {
                        @let (mark, label) = revision_look(Some(set), revision);
                        tr id={ "skew-" (set.daemon_set) "-" (revision) } {
                            th scope="row" {
                                (mark) " " (label)
                                @if label != *revision { " " span.quiet { (revision) } }
                            }
                            @for kubelet in &kubelets {
                                td {
                                    @if let Some(cell) = cell(revision, kubelet) { (nodes(links, set, cell)) }
                                    @else { span.quiet { "0" } }
                                }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn nodes(links: Links<'_>, set: &v1::DaemonSetSummary, cell: &v1::SkewCell) -> Markup {
    let list = links.nodes().with("daemonSet", &set.daemon_set).with("revision", &cell.revision);
    html! {
        @if cell.off_plan > 0 {
            span.badge.warn { (Mark::WARNING) (number(cell.off_plan)) " off plan" } " "
        }
        // No filter picks the nodes that run none.
        @if cell.revision.is_empty() { (number(cell.nodes)) }
        @else { a href=(list.with("kubelet", &cell.kubelet_version)) { (number(cell.nodes)) } }
    }
}
