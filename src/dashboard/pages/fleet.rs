//! The first page: what needs someone in any cluster, and then one cluster at a glance.

use futures::future::{join_all, try_join_all};
use lockstep_proto::v1;
use maud::{Markup, html};

use crate::dashboard::{
    frame,
    link::Links,
    parts::{
        attention, bar, budgets, card, count, empty,
        map::{MOST_TILES, map},
        marks::{Mark, Marked},
        number, rollouts, skew, table,
    },
    visit::{Answer, Problem, Visit},
};
use crate::words::rollouts::is_moving;

pub async fn summary(visit: &Visit, cluster: &str) -> Result<v1::Summary, Problem> {
    let request = v1::GetSummaryRequest { cluster: cluster.into() };
    Ok(visit.read(visit.session.fleet().get_summary(request)).await?.summary.unwrap_or_default())
}

pub async fn page(visit: Visit) -> Answer {
    let summaries = try_join_all(visit.clusters.iter().map(|it| summary(&visit, &it.name))).await?;
    let are_read: Vec<_> = summaries.iter().map(|it| !it.states.is_empty()).collect();
    let items = join_all(summaries.iter().map(|it| attention::of_summary(&visit, it))).await;
    let needs: Vec<_> = items
        .iter()
        .map(|items| items.iter().filter(|it| it.needs_someone()).count() as u32)
        .collect();
    let mut all = summaries.iter().zip(&are_read);
    let shown = match all.find(|(it, is_read)| it.cluster == visit.cluster && **is_read) {
        Some((summary, _)) => cluster(&visit, summary).await?,
        None => {
            html! { .card #unread { (empty("Its nodes appear here once Lockstep has read the cluster.")) } }
        }
    };

    let total = needs.iter().sum();
    let mut reasons = summaries.iter().flat_map(|it| &it.reasons);
    let is_reading = are_read.contains(&false) || reasons.any(|it| it.code == "NotSynced");
    let verdict = match total {
        0 if is_reading => "Reading the fleet".into(),
        0 => "Nothing needs attention".into(),
        1 => "1 thing needs attention".into(),
        _ => format!("{} need attention", count(total, "thing")),
    };
    let title = html! { @if total == 0 && !is_reading { (Mark::GOOD) } (verdict) };
    let content = html! {
        (frame::heading(title, outline(&summaries), html! {}))
        (attention::list("fleet", items.into_iter().flatten().collect()))
        @if summaries.len() > 1 {
            (clusters(&visit, &summaries, &needs))
            h2.divider { (visit.cluster) }
        }
        (shown)
    };
    let title = if total == 0 { "Fleet".into() } else { format!("({total}) Fleet") };
    Ok(frame::page(&visit, &title, content))
}

fn moving(summary: &v1::Summary) -> u32 {
    summary.rollouts.iter().filter(|rollout| is_moving(rollout)).count() as u32
}

/// The fleet in one line.
fn outline(summaries: &[v1::Summary]) -> Markup {
    let sum = |of: fn(&v1::Summary) -> u32| summaries.iter().map(of).sum::<u32>();
    html! {
        (count(sum(|it| it.nodes), "node")) " in "
        @if let [only] = summaries { (only.cluster) } @else { (summaries.len()) " clusters" }
        " · " (count(sum(moving), "rollout")) " moving"
        " · " (count(sum(|it| it.granted_claims), "claim")) " granted, "
        (number(sum(|it| it.queued_claims))) " queued"
    }
}

fn clusters(visit: &Visit, summaries: &[v1::Summary], needs: &[u32]) -> Markup {
    let rows = html! {
        @for (summary, needs) in summaries.iter().zip(needs) {
            @let states = || summary.states.iter().rev().filter(|it| it.nodes > 0);
            @let parts: Vec<_> = states().map(|it| (it.nodes, it.state().look().0.tone)).collect();
            @let is_shown = summary.cluster == visit.cluster;
            tr id={ "cluster-" (summary.cluster) } {
                th.tight scope="row" {
                    a href=(Links(&summary.cluster).page("/")) aria-current=[is_shown.then_some("true")] { (summary.cluster) }
                }
                td.tight {
                    @if *needs == 0 { (Mark::GOOD) " Nothing" } @else { (Mark::WARNING) " " (count(*needs, "thing")) }
                }
                td.text {
                    span.quiet {
                        @for (index, nodes) in states().enumerate() {
                            @if index > 0 { ", " }
                            (number(nodes.nodes)) " " (nodes.state().look().1.to_lowercase())
                        }
                        @if summary.nodes == 0 { "None seen" }
                    }
                    (bar(&parts, summary.nodes))
                }
                td.tight { (moving(summary)) " of " (summary.rollouts.len()) " moving" }
                td.tight { (number(summary.granted_claims)) " granted, " (number(summary.queued_claims)) " queued" }
            }
        }
    };
    let header = ["Cluster", "Needs attention", "Nodes", "Rollouts", "Claims"];
    card("all-clusters", "Clusters", "", table(&header, rows))
}

async fn cluster(visit: &Visit, summary: &v1::Summary) -> Result<Markup, Problem> {
    let request = v1::GetNodeMapRequest {
        cluster: visit.cluster.clone(),
        group_by: visit.param("group").into(),
        daemon_set: visit.param("daemonSet").into(),
        node_limit: MOST_TILES,
    };
    let nodes =
        visit.read(visit.session.fleet().get_node_map(request)).await?.map.unwrap_or_default();
    let links = visit.links();
    let all_claims = html! { a href=(links.page("/claims")) { "Claims" } };
    let usage = html! {
        @for budget in &summary.budgets { (budgets::usage(budget, None)) }
        @if summary.budgets.is_empty() { (empty("No budget selects a node.")) }
    };
    Ok(html! {
        .columns #cluster {
            .column { (map(&visit.here(), &nodes, summary)) (skew::tables(links, summary)) }
            .column {
                (card("rollouts", "Rollouts", "", rollouts::brief(links, &summary.rollouts)))
                (card("budgets", "Budgets", all_claims, usage))
            }
        }
    })
}
