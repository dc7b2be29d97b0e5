//! The flags that narrow a list.

use jiff::Timestamp;
use lockstep_proto::v1;

use super::Kind;
use crate::{
    cli::{Failure, Result},
    words::{self, nodes::node_states},
};

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Filters", about = None, long_about = None)]
pub(super) struct Filters {
    /// Nodes with these labels, such as 'pool=edge,zone in (a,b)'
    #[arg(short = 'l', long, value_name = "LABELS")]
    selector: Option<String>,
    /// Nodes in any of these states, such as failing,not-ready
    #[arg(long, value_name = "STATE", value_delimiter = ',', value_parser = state)]
    state: Vec<v1::NodeState>,
    /// Nodes whose kubelet is in this range, such as 1.34 or '<1.34'
    #[arg(long, value_name = "RANGE")]
    kubelet: Option<String>,
    /// Nodes that wait for this, such as NoSlot
    #[arg(long, value_name = "CODE")]
    reason: Option<String>,
    /// Nodes with a daemon of this plan
    #[arg(long, value_name = "NAME")]
    plan: Option<String>,
    /// Nodes with this daemon
    #[arg(long, value_name = "NAMESPACE/NAME")]
    daemon_set: Option<String>,
    /// Nodes that run this revision
    #[arg(long, value_name = "NAME")]
    revision: Option<String>,
    /// Claims or events of this node
    #[arg(long, value_name = "NAME")]
    pub node: Option<String>,
    /// Events by this token or person, or by `lockstep`
    #[arg(long, value_name = "NAME")]
    actor: Option<String>,
    /// Events with this action, such as ClaimGranted
    #[arg(long, value_name = "ACTION")]
    action: Option<String>,
    /// Events from this long ago, such as 2h, or from a time, such as 2027-01-31T22:00Z
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<Timestamp>,
    /// Events before that long ago, or before that time
    #[arg(long, value_name = "TIME", value_parser = moment, conflicts_with = "watch")]
    until: Option<Timestamp>,
}

fn state(text: &str) -> Result<v1::NodeState, String> {
    let found =
        node_states().find(|state| words::folded(&words::name(state)) == words::folded(text));
    found.ok_or_else(|| {
        format!("give one of {}", node_states().map(state_argument).collect::<Vec<_>>().join(", "))
    })
}

/// A state as `--state` takes it, such as `not-ready`.
pub(in crate::cli) fn state_argument(state: v1::NodeState) -> String {
    state.as_str_name().trim_start_matches("NODE_STATE_").to_lowercase().replace('_', "-")
}

fn moment(text: &str) -> Result<Timestamp, String> {
    let ago = || Timestamp::now().checked_sub(words::parse_duration(text).ok()?).ok();
    text.parse().ok().or_else(ago).ok_or_else(|| {
        "write how long ago, such as 90s or 2h, or a time, such as 2027-01-31T22:00Z".into()
    })
}

impl Filters {
    /// Refuses a flag that would be ignored, since the list would then pass for a filtered one.
    pub fn check(&self, kind: Kind, name: Option<&str>) -> Result {
        let is_list = name.is_none();
        let of_nodes = (kind == Kind::Node && is_list, "a list of nodes");
        let of_events = (kind == Kind::Event, "events");
        let takes_node = match kind {
            Kind::Event => name.is_none_or(|name| name.contains('/')),
            _ => kind == Kind::Claim && is_list,
        };
        let flags = [
            ("--selector", self.selector.is_some(), of_nodes),
            ("--state", !self.state.is_empty(), of_nodes),
            ("--kubelet", self.kubelet.is_some(), of_nodes),
            ("--reason", self.reason.is_some(), of_nodes),
            ("--plan", self.plan.is_some(), of_nodes),
            ("--daemon-set", self.daemon_set.is_some(), of_nodes),
            ("--revision", self.revision.is_some(), of_nodes),
            ("--node", self.node.is_some(), (takes_node, "a list of claims or events")),
            ("--actor", self.actor.is_some(), of_events),
            ("--action", self.action.is_some(), of_events),
            ("--since", self.since.is_some(), of_events),
            ("--until", self.until.is_some(), of_events),
        ];
        match flags.iter().find(|(_, is_given, (fits, _))| *is_given && !fits) {
            Some((flag, _, (_, what))) => Err(Failure::usage(format!("{flag} is only for {what}"))),
            None => Ok(()),
        }
    }

    pub fn for_nodes(&self) -> v1::NodeFilter {
        let given = self.clone();
        v1::NodeFilter {
            label_selector: given.selector.unwrap_or_default(),
            states: given.state.into_iter().map(Into::into).collect(),
            kubelet_version: given.kubelet.unwrap_or_default(),
            reason: given.reason.unwrap_or_default(),
            plan: given.plan.unwrap_or_default(),
            daemon_set: given.daemon_set.unwrap_or_default(),
            revision: given.revision.unwrap_or_default(),
            name_contains: String::new(),
        }
    }

    pub fn for_events(&self) -> v1::ListEventsRequest {
        let wire = |time: Timestamp| std::time::SystemTime::from(time).into();
        v1::ListEventsRequest {
            node: self.node.clone().unwrap_or_default(),
            actor: self.actor.clone().unwrap_or_default(),
            action: self.action.clone().unwrap_or_default(),
            start_time: self.since.map(wire),
            end_time: self.until.map(wire),
            ..Default::default()
        }
    }
}
