//! `get`, `describe` and `why`.

mod fetch;
mod filters;
mod watch;

use std::ops::ControlFlow::Break;

use clap::ValueEnum;
pub(super) use fetch::clusters;
#[cfg(feature = "sandbox")]
pub(crate) use fetch::nodes;
pub(super) use fetch::rollout;
use filters::Filters;
pub(super) use filters::state_argument;
use lockstep_proto::v1;
use serde_json::{Value, json};

use super::{
    Result, files, output,
    session::Session,
    view::{self, View},
    words,
};

/// How many events `get events` shows without `--all`.
const LISTED_EVENTS: u32 = 100;

/// How many events `describe` shows.
const DESCRIBED_EVENTS: u32 = 15;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Kind {
    #[value(alias = "plans")]
    Plan,
    #[value(alias = "revisions")]
    Revision,
    #[value(alias = "budgets")]
    Budget,
    #[value(alias = "hotfixes")]
    Hotfix,
    #[value(name = "nodeupgrade")]
    #[value(aliases = ["nodeupgrades", "node-upgrade", "node-upgrades", "upgrade", "upgrades"])]
    NodeUpgrade,
    #[value(alias = "rollouts")]
    Rollout,
    #[value(alias = "claims")]
    Claim,
    #[value(alias = "nodes")]
    Node,
    #[value(alias = "events")]
    Event,
    #[value(alias = "clusters")]
    Cluster,
}

impl Kind {
    /// The kind of document that it is, if it is one.
    pub(super) fn document(self) -> Option<v1::Kind> {
        match self {
            Self::Plan => Some(v1::Kind::Plan),
            Self::Revision => Some(v1::Kind::Revision),
            Self::Budget => Some(v1::Kind::Budget),
            Self::Hotfix => Some(v1::Kind::Hotfix),
            Self::NodeUpgrade => Some(v1::Kind::NodeUpgrade),
            Self::Rollout | Self::Claim | Self::Node | Self::Event | Self::Cluster => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(super) enum Format {
    Table,
    Json,
    Yaml,
}

/// What to show, and how.
#[derive(Debug, clap::Args)]
struct Query {
    /// Singular or plural
    #[arg(ignore_case = true)]
    kind: Kind,
    /// Only this one. For events: a node, or a subject such as plan/agents
    name: Option<String>,
    /// How to print it
    #[arg(short, long, value_name = "FORMAT", default_value = "table", ignore_case = true)]
    output: Format,
    /// Also claims that have ended, and events before the newest 100
    #[arg(long)]
    all: bool,
    /// Then print each again when it changes, through restarts of the service
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    filters: Box<Filters>,
    #[arg(skip)]
    in_detail: bool,
}

/// The arguments of `get`.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  lockstep get nodes
  lockstep get nodes -l pool=edge --state failing,degraded
  lockstep get claims --watch
  lockstep get events plan/agents --since 2h
  lockstep get plan agents -o yaml > plan.yaml
  lockstep get nodes -o json | jq -r '.items[] | select(.cordoned) | .name'")]
pub struct Get {
    #[command(flatten)]
    query: Query,
}

impl Get {
    pub(super) async fn run(self, session: Session) -> Result {
        self.query.run(&session).await
    }
}

/// The arguments of `describe`.
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Examples:\n  lockstep describe rollout agents --watch\n  lockstep describe claims"
)]
pub struct Describe {
    #[command(flatten)]
    query: Query,
}

impl Describe {
    pub(super) async fn run(self, session: Session) -> Result {
        Query { in_detail: true, ..self.query }.run(&session).await
    }
}

/// The arguments of `why`.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  lockstep why node-7")]
pub struct Why {
    /// The node's name
    node: String,
}

impl Why {
    pub(super) async fn run(self, session: Session) -> Result {
        output::print(view::why(&fetch::node(&session, self.node).await?))
    }
}

impl Query {
    async fn run(&self, session: &Session) -> Result {
        self.filters.check(self.kind, self.name.as_deref())?;
        match self.kind {
            _ if self.watch => self.watch(session).await,
            Kind::Plan | Kind::Revision | Kind::Budget | Kind::Hotfix | Kind::NodeUpgrade => {
                self.show(session, self.documents(session)).await
            }
            Kind::Rollout => self.show(session, self.rollouts(session)).await,
            Kind::Claim => self.show(session, self.claims(session)).await,
            Kind::Node => self.show(session, self.nodes(session)).await,
            Kind::Event => self.show(session, self.events(session)).await,
            Kind::Cluster => self.show(session, self.clusters(session)).await,
        }
    }

    async fn show<T: View>(
        &self,
        session: &Session,
        items: impl Future<Output = Result<Vec<T>>>,
    ) -> Result {
        let items = items.await?;
        let values = || items.iter().map(View::to_json).collect::<Result<Vec<Value>>>();
        match (self.output, items.as_slice()) {
            (Format::Json, [only]) if self.name.is_some() && !matches!(self.kind, Kind::Event) => {
                output::print(format!("{:#}", only.to_json()?).lines())
            }
            (Format::Json, _) => {
                let list = json!({"kind": files::LIST, "items": values()?});
                output::print(format!("{list:#}").lines())
            }
            (Format::Yaml, _) => output::print(files::to_yaml(&values()?)?.lines()),
            (Format::Table, []) => {
                output::note(match self.kind {
                    Kind::Claim if !self.all => "No open claims. --all shows ended ones.".into(),
                    Kind::Hotfix => "No hotfixes found.".into(),
                    Kind::NodeUpgrade => "No node upgrades found.".into(),
                    kind => format!("No {}s found.", words::lowercase(kind)),
                });
                Ok(())
            }
            (Format::Table, _) if self.in_detail => describe(session, &items).await,
            (Format::Table, [first, ..]) => {
                output::print(output::table(first.header(), items.iter().map(View::row)))
            }
        }
    }
}

async fn describe(session: &Session, items: &[impl View]) -> Result {
    for (index, item) in items.iter().enumerate() {
        let gap = vec![String::new(); if index == 0 { 0 } else { 2 }];
        if let Break(outcome) = output::print_more([gap, described(session, item).await?].concat())
        {
            return outcome;
        }
    }
    Ok(())
}

/// One thing in detail, with its recent events.
async fn described(session: &Session, item: &impl View) -> Result<Vec<String>> {
    let mut page = item.page()?;
    if let Some(about) = item.history() {
        let request = fetch::about(session, about, v1::ListEventsRequest::default());
        let events = fetch::recent_events(session, request, DESCRIBED_EVENTS).await?;
        page = view::with_events(page, &events);
    }
    Ok(page.into_lines())
}
