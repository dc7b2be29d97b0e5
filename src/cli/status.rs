//! `status`: what is moving, what is stuck, why, and what to type next.

use std::ops::ControlFlow::Continue;

use lockstep_proto::v1::{self, ClaimState, NodeState, RolloutState};
use serde_json::json;

use super::{
    Result, advice, files, follow,
    get::{self, Format, state_argument},
    output::{self, Line, Tone},
    session::{Session, required},
    view,
};
use crate::words::{
    self,
    attention::{DeadEnd, bad_states, dead_ends, standstill},
    rollouts::is_moving,
};

/// The arguments of `status`.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  lockstep status
  lockstep status --watch
  lockstep status -o json | jq '.items[].states'

It covers every cluster, unless --cluster names one. --watch follows only one.")]
pub struct Status {
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    output: Format,
    /// Keep it up to date, through restarts of the service
    #[arg(short, long)]
    watch: bool,
}

impl Status {
    pub(super) async fn run(self, session: Session) -> Result {
        if self.watch {
            return self.watch(&session).await;
        }
        let mut sessions = vec![session.clone()];
        if session.cluster().is_empty()
            && let several @ [_, _, ..] = get::clusters(&session).await?.as_slice()
        {
            sessions = several.iter().map(|cluster| session.in_cluster(&cluster.name)).collect();
        }
        let (mut screens, mut values) = (Vec::new(), Vec::new());
        for session in &sessions {
            let request = v1::GetSummaryRequest { cluster: session.cluster() };
            let reply = session.call(request, async |api, r| api.fleet().get_summary(r).await);
            let summary = required(reply.await?.summary)?;
            screens.push(screen(session, &summary));
            values.push(files::message_to_json(&summary)?);
        }
        match self.output {
            Format::Table => output::last(output::print_toned(&screens.join(&plain("")))),
            Format::Json => output::print(
                format!("{:#}", json!({"kind": files::LIST, "items": values})).lines(),
            ),
            Format::Yaml => output::print(files::to_yaml(&values)?.lines()),
        }
    }

    async fn watch(&self, session: &Session) -> Result {
        let mut last = None;
        follow::summaries(session, async |summary| {
            let value = files::message_to_json(&summary)?;
            let lines: Vec<_> = match self.output {
                Format::Table => screen(session, &summary),
                Format::Json => vec![plain(value.to_string())],
                Format::Yaml => ["---"]
                    .into_iter()
                    .chain(files::to_yaml(&[value])?.lines())
                    .map(plain)
                    .collect(),
            };
            Ok(match last.replace(lines.clone()) {
                Some(last) if last == lines => Continue(()),
                _ if self.output == Format::Table => output::redraw(&lines),
                _ => output::print_toned(&lines),
            })
        })
        .await
    }
}

fn plain(text: impl Into<String>) -> Line {
    (Tone::Plain, text.into())
}

/// A headline, and what explains it.
fn item(tone: Tone, headline: String, details: impl IntoIterator<Item = String>) -> Vec<Line> {
    let details = details.into_iter().map(|line| plain(format!("  {line}")));
    [(tone, headline)].into_iter().chain(details).collect()
}

/// Leaves what holds up the whole cluster out of each rollout, and drops those that it has kept
/// from being counted.
fn without_repeats(mut summary: v1::Summary) -> v1::Summary {
    summary.rollouts.retain_mut(|rollout| {
        let repeats = rollout.reasons.extract_if(.., |it| summary.reasons.contains(it)).count();
        repeats == 0 || rollout.nodes > 0 || standstill(rollout).is_some()
    });
    summary
}

fn screen(session: &Session, summary: &v1::Summary) -> Vec<Line> {
    let summary = &without_repeats(summary.clone());
    let states = summary.states.iter().filter(|count| count.nodes > 0);
    let states: Vec<_> = states.map(|c| format!("{} {}", c.nodes, spelled(c.state()))).collect();
    let nodes = words::count(summary.nodes as usize, "node");
    let colon = if states.is_empty() { "" } else { ": " };
    let headline = format!("Cluster {} has {nodes}{colon}{}", summary.cluster, states.join(", "));
    let (attention, moving) = (attention(session, summary), moving(session, summary));
    let mut lines = vec![(Tone::Title, headline)];
    if summary.daemon_sets.is_empty() {
        let enroll = session.command(["enroll", "NAMESPACE/NAME"]);
        lines.push(plain(format!("No DaemonSet is managed yet. To start: {enroll}")));
    } else if attention.is_empty() && moving.is_empty() {
        lines.push((Tone::Good, "Nothing is moving, and nothing needs attention.".into()));
    }
    let sections = [
        ("Needs attention", attention),
        ("Moving", moving),
        ("Daemons", daemons(summary)),
        ("Budgets", budgets(summary)),
    ];
    for (title, section) in sections.into_iter().filter(|(_, section)| !section.is_empty()) {
        lines.extend([plain(""), (Tone::Title, format!("{title}:"))]);
        lines.extend(section.into_iter().map(|(tone, line)| (tone, format!("  {line}"))));
    }
    lines
}

fn spelled(state: NodeState) -> String {
    state_argument(state).replace('-', " ")
}

fn headline(rollout: &v1::Rollout) -> String {
    let parts = [
        Some(view::summary(rollout, &view::state(rollout))),
        view::phase(rollout).map(|phase| format!("phase {phase}")),
        view::time_left(rollout).filter(|_| is_moving(rollout)).map(|left| format!("{left} left")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

/// What will not get better by itself.
fn attention(session: &Session, summary: &v1::Summary) -> Vec<Line> {
    let tone = |is_bad| if is_bad { Tone::Bad } else { Tone::Notice };
    let mut lines = Vec::new();
    for reason in &summary.reasons {
        let lift = || format!("To lift it: {}", session.command(["unfreeze"]));
        lines.extend(item(Tone::Bad, words::reason(reason), (reason.code == "Frozen").then(lift)));
    }
    for rollout in &summary.rollouts {
        if standstill(rollout).is_some() {
            let is_bad = matches!(rollout.state(), RolloutState::Failed | RolloutState::RolledBack);
            lines.extend(item(tone(is_bad), headline(rollout), advice::explain(session, rollout)));
        }
        if is_moving(rollout) || rollout.state() == RolloutState::Finished {
            let warning = |why| format!("rollout/{}: {}", rollout.name, words::reason(why));
            lines.extend(rollout.warnings.iter().map(|why| (Tone::Notice, warning(why))));
        }
    }
    for count in bad_states(summary) {
        let (nodes, state) = (words::count(count.nodes as usize, "node"), count.state());
        let list = session.command(["get", "nodes", "--state", &state_argument(state)]);
        let is_bad = matches!(state, NodeState::Failing | NodeState::Unplanned);
        lines.push((tone(is_bad), format!("{nodes} {}: {list}", spelled(state))));
    }
    // Unplanned nodes have their line above.
    let others = dead_ends(summary).filter(|nodes| nodes.reason.code != "Unplanned");
    for DeadEnd { group, reason, title, advice } in others {
        let nodes = words::count(group.count as usize, "node");
        let list = session.command(["get", "nodes", "--reason", &reason.code]);
        let details =
            [words::reason(reason), advice.into()].into_iter().filter(|it| !it.is_empty());
        lines.extend(item(Tone::Notice, format!("{title} {nodes}: {list}"), details));
    }
    lines
}

fn moving(session: &Session, summary: &v1::Summary) -> Vec<Line> {
    let mut lines = Vec::new();
    for rollout in summary.rollouts.iter().filter(|it| is_moving(it) && standstill(it).is_none()) {
        lines.extend(item(Tone::Plain, headline(rollout), view::waiting(rollout)));
    }
    let (queued, granted): (Vec<_>, Vec<_>) =
        summary.claims.iter().partition(|claim| claim.state() == ClaimState::Queued);
    for claim in &granted {
        let v1::Claim { id, node, holder, .. } = claim;
        let (state, age) = (words::lowercase(claim.state()), words::age(claim.grant_time));
        let why = || format!("To see more: {}", session.command(["why", node]));
        let reasons = claim.cause.iter().chain(&claim.reasons).map(words::reason);
        let headline = format!("{node} is {state}: claim {id} of {holder}, granted {age} ago");
        lines.extend(item(
            Tone::Plain,
            headline,
            reasons.chain(claim.reasons.first().map(|_| why())),
        ));
    }
    let all = session.command(["get", "claims"]);
    if let more @ 1.. = (summary.granted_claims as usize).saturating_sub(granted.len()) {
        lines.push(plain(format!("{}: {all}", words::count(more, "more granted claim"))));
    }
    if let Some(first) = queued.first() {
        let count = words::count(summary.queued_claims as usize, "claim");
        let reasons =
            first.reasons.iter().map(|why| format!("{}: {}", first.node, words::reason(why)));
        let headline =
            format!("{count} queued, the oldest for {}: {all}", words::age(first.create_time));
        lines.extend(item(Tone::Plain, headline, reasons));
    }
    lines
}

fn table(header: &[&str], rows: Vec<Vec<String>>) -> Vec<Line> {
    let lines = (!rows.is_empty()).then(|| output::table(header, rows));
    lines.into_iter().flatten().map(plain).collect()
}

fn daemons(summary: &v1::Summary) -> Vec<Line> {
    let rows = summary.daemon_sets.iter().flat_map(|set| {
        set.revisions.iter().map(|count| {
            let cells = set.skew.iter().filter(|cell| cell.revision == count.revision);
            let kubelets: Vec<_> =
                cells.map(|c| format!("{}({})", c.kubelet_version, c.nodes)).collect();
            vec![
                set.daemon_set.clone(),
                count.revision.clone(),
                words::nodes::short_images(&count.images, ","),
                format!("{}/{}", count.ready, count.nodes),
                count.planned.to_string(),
                words::some_of(&kubelets, kubelets.len()),
            ]
        })
    });
    table(&["DAEMONSET", "REVISION", "IMAGES", "READY", "PLANNED", "KUBELETS"], rows.collect())
}

fn budgets(summary: &v1::Summary) -> Vec<Line> {
    let row = |budget: &v1::BudgetUse| {
        let v1::BudgetUse { nodes, disrupted, max_disrupted, down, max_down, .. } = budget;
        let uses = [format!("{disrupted}/{max_disrupted}"), format!("{down}/{max_down}")];
        [budget.name.clone(), nodes.to_string()].into_iter().chain(uses).collect()
    };
    table(&["NAME", "NODES", "DISRUPTED", "DOWN"], summary.budgets.iter().map(row).collect())
}
