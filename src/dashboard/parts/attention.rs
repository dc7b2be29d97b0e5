//! What is stuck, why, and what to do about it.

use std::time::Duration;

use jiff::Timestamp;
use lockstep_proto::v1::{self, ClaimState, NodeState, RolloutState};
use maud::{Markup, html};

use super::{
    NAMED, count,
    marks::{Mark, Marked},
    orders, prose, reasons, some_nodes,
};
use crate::{
    dashboard::{link::Links, visit::Visit},
    words::{
        self,
        attention::{DeadEnd, bad_states, dead_ends, is_failure, standstill},
        steps,
    },
};

/// A claim that settles for longer than this is unlikely to end by itself.
const LONG_SETTLING: Duration = Duration::from_mins(5);

/// One thing that someone should look at.
pub struct Item {
    id: String,
    cluster: String,
    mark: Mark,
    title: Markup,
    why: Markup,
    what_to_do: Markup,
}

impl Item {
    /// False for what passes by itself.
    pub fn needs_someone(&self) -> bool {
        self.mark != Mark::IDLE
    }
}

/// The items, the gravest first.
pub fn list(id: &str, mut items: Vec<Item>) -> Markup {
    items.sort_by_key(|item| (item.mark.tone != Mark::BAD.tone, !item.needs_someone()));
    html! {
        @if !items.is_empty() {
            ul.attention id={ "attention-" (id) } {
                @for item in &items {
                    li.(item.mark.tone) id={ "attention-" (item.cluster) "-" (item.id) } {
                        (item.mark)
                        .why { h2 { (item.title) } (item.why) }
                        .what-to-do { (item.what_to_do) }
                    }
                }
            }
        }
    }
}

fn in_cluster(visit: &Visit, cluster: &str) -> Markup {
    html! { @if visit.clusters.len() > 1 { " " span.quiet { "in " (cluster) } } }
}

/// What keeps Lockstep from acting on a cluster.
pub fn of_cluster(visit: &Visit, cluster: &str, all: &[v1::Reason]) -> Vec<Item> {
    let item = |reason: &v1::Reason| {
        let (mark, title, advice) = match reason.code.as_str() {
            "NotSynced" => (Mark::IDLE, "Reading the cluster", "What is shown may be incomplete."),
            "WebhookPending" => {
                (Mark::IDLE, "Waiting for the webhook", "If it lasts, check `--webhook-url`.")
            }
            "Frozen" => (Mark::PAUSED, "Grants and advances are frozen", ""),
            "DatabaseUnavailable" => (
                Mark::BAD,
                "The database is unavailable",
                "Bring PostgreSQL back. Running pods stay.",
            ),
            "DatabaseMismatch" => {
                (Mark::BAD, "The database doesn't fit the cluster", "Running pods stay.")
            }
            "ClusterUnreachable" => (
                Mark::BAD,
                "The cluster can't be reached",
                "Check its API server and the kubeconfig.",
            ),
            _ => (Mark::BAD, "Lockstep is hindered", "Check its log, and the API server."),
        };
        let what_to_do = match advice {
            "" => visit.command(cluster, &["unfreeze"]),
            advice => html! { p { (prose(advice)) } },
        };
        let title = html! { (title) (in_cluster(visit, cluster)) };
        let (id, why) = (reason.code.clone(), reasons([reason]));
        Item { id, cluster: cluster.into(), mark, title, why, what_to_do }
    };
    all.iter().map(item).collect()
}

/// A rollout that gets no further by itself.
pub fn of_rollout(visit: &Visit, cluster: &str, rollout: &v1::Rollout) -> Option<Item> {
    let verb = standstill(rollout)?;
    let is_stopped =
        !words::rollouts::is_moving(rollout) && rollout.state() != RolloutState::Finished;
    let mark = if is_stopped { rollout.state().look().0 } else { Mark::WARNING };
    // The cluster's have items of their own, and the buttons say what `Halted` does.
    let told = visit.clusters.iter().filter(|it| it.name == cluster).flat_map(|it| &it.reasons);
    let told: Vec<_> = told.map(|reason| reason.code.as_str()).chain(["Halted"]).collect();
    let mut own = Vec::<&v1::Reason>::new();
    for reason in rollout.reasons.iter().filter(|reason| !told.contains(&reason.code.as_str())) {
        if own.iter().all(|earlier| earlier.code != reason.code) {
            own.push(reason);
        }
    }
    let links = Links(cluster);
    Some(Item {
        id: format!("rollout-{}", rollout.name),
        cluster: cluster.into(),
        mark,
        title: html! {
            a href=(links.rollout(&rollout.name)) { (rollout.name) } " " (verb) (in_cluster(visit, cluster))
        },
        why: html! {
            @if rollout.state() == RolloutState::RolledBack { p.reason { (prose(&rollout.cause)) } }
            (reasons(own))
        },
        what_to_do: next_steps(visit, links, rollout),
    })
}

fn next_steps(visit: &Visit, links: Links<'_>, rollout: &v1::Rollout) -> Markup {
    let steps = steps::next(rollout);
    html! {
        @if !steps.is_empty() {
            @if visit.may_steer() {
                .actions { @for (_, step) in &steps { (orders::button(visit, links, rollout, *step)) } }
            } @else {
                p { "Someone has to decide. " (orders::needs_role(visit)) }
            }
            details.commands {
                summary { "From a terminal" }
                @for (purpose, step) in &steps {
                    p { span.quiet { (purpose) ":" } br; (visit.command(links.0, &step.arguments(rollout))) }
                }
            }
        }
    }
}

/// All that needs someone in one cluster.
pub async fn of_summary(visit: &Visit, summary: &v1::Summary) -> Vec<Item> {
    let cluster = &summary.cluster;
    let mut items = of_cluster(visit, cluster, &summary.reasons);
    items.extend(summary.rollouts.iter().filter_map(|rollout| of_rollout(visit, cluster, rollout)));
    items.extend(dead_ends(summary).map(|nodes| of_dead_end(visit, cluster, nodes)));
    let failed = summary.rollouts.iter().filter(|it| it.state() == RolloutState::Failed);
    let failures =
        failed.flat_map(|it| &it.waiting).filter(|it| it.reason.as_ref().is_some_and(is_failure));
    let told: u32 = failures.map(|nodes| nodes.count).sum();
    for nodes in bad_states(summary) {
        let has_its_item = match nodes.state() {
            NodeState::Failing => nodes.nodes <= told,
            state => state == NodeState::Unplanned,
        };
        if !has_its_item {
            items.push(of_state(visit, summary, nodes).await);
        }
    }
    let claims = summary.claims.iter().map(|claim| of_claim(visit, cluster, claim));
    items.extend(futures::future::join_all(claims).await.into_iter().flatten());
    items
}

fn of_dead_end(visit: &Visit, cluster: &str, nodes: DeadEnd<'_>) -> Item {
    let (links, DeadEnd { group, reason, title, advice }) = (Links(cluster), nodes);
    let all = links.nodes().with("reason", &reason.code);
    Item {
        id: reason.code.clone(),
        cluster: cluster.into(),
        mark: Mark::WARNING,
        title: html! { (title) " " a href=(all) { (count(group.count, "node")) } (in_cluster(visit, cluster)) },
        why: html! { (reasons([reason])) (some_nodes(links, &group.nodes, group.count, &all)) },
        what_to_do: html! { p { (prose(advice)) } },
    }
}

/// The nodes that are in one bad state.
async fn of_state(visit: &Visit, summary: &v1::Summary, nodes: &v1::StateCount) -> Item {
    let (cluster, state) = (&summary.cluster, nodes.state());
    let filter = Some(v1::NodeFilter { states: vec![nodes.state], ..Default::default() });
    let request = v1::ListNodesRequest {
        cluster: cluster.clone(),
        page_size: NAMED,
        filter,
        ..Default::default()
    };
    let first = visit.optional(visit.session.fleet().list_nodes(request)).await.unwrap_or_default();
    let names: Vec<_> = first.nodes.iter().map(|node| node.name.clone()).collect();
    let causes = || first.nodes.iter().flat_map(|node| &node.reasons);
    let failure = causes().find(|reason| is_failure(reason));
    let cause =
        failure.or(causes().find(|it| ["Gated", "DaemonUnavailable"].contains(&it.code.as_str())));
    let (links, (mark, word)) = (Links(cluster), state.look());
    let all = links.nodes().with("state", words::name(state));
    Item {
        id: words::name(state),
        cluster: cluster.clone(),
        mark,
        title: html! {
            a href=(all) { (count(nodes.nodes, "node")) }
            @if nodes.nodes == 1 { " is " } @else { " are " } (word.to_lowercase())
            (in_cluster(visit, cluster))
        },
        why: html! { (reasons(cause)) (some_nodes(links, &names, nodes.nodes, &all)) },
        what_to_do: html! {
            @if state == NodeState::NotReady { p { "Mend or remove such nodes. Rollouts go on without them." } }
            @else if let Some(name) = names.first() { (visit.command(cluster, &["why", name])) }
        },
    }
}

/// A claim that has been settling for long, and keeps its slot meanwhile.
async fn of_claim(visit: &Visit, cluster: &str, claim: &v1::Claim) -> Option<Item> {
    let is_long_ago =
        |time| words::timestamp(time).is_some_and(|at| at + LONG_SETTLING < Timestamp::now());
    if claim.state() != ClaimState::Settling || !is_long_ago(claim.grant_time) {
        return None;
    }
    let request = v1::ListEventsRequest {
        cluster: cluster.into(),
        subject: format!("claim/{}", claim.id),
        action: "ClaimSettling".into(),
        page_size: 1,
        ..Default::default()
    };
    let since =
        visit.optional(visit.session.fleet().list_events(request)).await.ok()?.events.pop()?.time;
    let links = Links(cluster);
    is_long_ago(since).then(|| Item {
        id: claim.id.clone(),
        cluster: cluster.into(),
        mark: Mark::WARNING,
        title: html! {
            a href=(links.claim(&claim.id)) { "The claim on " (claim.node) }
            " has been settling for " (words::age(since)) (in_cluster(visit, cluster))
        },
        why: reasons(claim.cause.iter().chain(&claim.reasons)),
        what_to_do: html! {
            p { "Mend the node. Or free its slot, which leaves it cordoned:" }
            (visit.command(cluster, &["release", &claim.id, "--abandon", "--reason", "WHY"]))
        },
    })
}
