//! The demo's narration, and on a terminal a live map of the nodes under it.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use console::{StyledObject, style};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use lockstep_core::names::ZONE_LABEL;
use lockstep_proto::v1::{self, ClaimState};
use tokio::time::sleep;

use super::story::NEW_KUBELET;
use crate::cli::{get, output, session::Session};

const FRAME: Duration = Duration::from_millis(100);
const READING_TIME: Duration = Duration::from_secs(2);

/// Where a node is in its upgrade.
#[derive(Clone, Copy, PartialEq)]
enum Step {
    Old,
    Queued,
    Draining,
    Held,
    Settling,
    New,
}

impl Step {
    const ALL: [Self; 6] =
        [Self::Old, Self::Queued, Self::Draining, Self::Held, Self::Settling, Self::New];

    fn of(node: &v1::Node) -> Self {
        match node.claims.first().map(v1::Claim::state) {
            Some(ClaimState::Queued) => Self::Queued,
            Some(ClaimState::Draining) => Self::Draining,
            Some(ClaimState::Held) => Self::Held,
            Some(ClaimState::Settling) => Self::Settling,
            _ if node.kubelet_version == NEW_KUBELET => Self::New,
            _ => Self::Old,
        }
    }

    /// A symbol and its meaning. The shapes differ, so that colour is never needed.
    fn look(self) -> (StyledObject<char>, &'static str) {
        match self {
            Self::Old => (style('·').dim(), "old"),
            Self::Queued => (style('○'), "queued"),
            Self::Draining => (style('▽').yellow(), "draining"),
            Self::Held => (style('◆').magenta(), "upgrading"),
            Self::Settling => (style('△').cyan(), "settling"),
            Self::New => (style('●').green(), "new"),
        }
    }
}

pub(super) struct Display {
    /// Hidden unless standard output is a terminal.
    map: ProgressBar,
}

impl Display {
    pub fn new() -> Self {
        let map = ProgressBar::with_draw_target(None, ProgressDrawTarget::stdout());
        if let Ok(only_message) = ProgressStyle::with_template("{msg}") {
            map.set_style(only_message);
        }
        Self { map }
    }

    pub fn heading(&self, text: &str) -> Result<()> {
        self.print(["", text])
    }

    /// Gives someone who is watching time to read.
    pub async fn linger(&self) {
        if !self.map.is_hidden() {
            sleep(READING_TIME).await;
        }
    }

    pub fn say(&self, text: &str) -> Result<()> {
        self.print([format!("   {text}")])
    }

    /// Tells of something that was checked.
    pub fn confirm(&self, text: &str) -> Result<()> {
        self.say(&format!("✓ {text}"))
    }

    pub fn quote(&self, text: &str) -> Result<()> {
        self.print(text.lines().map(|line| format!("   │ {line}")))
    }

    /// Tells of progress, where there is no map to show it.
    pub fn log(&self, text: &str) -> Result<()> {
        if self.map.is_hidden() { self.say(text) } else { Ok(()) }
    }

    fn print(&self, lines: impl IntoIterator<Item = impl AsRef<str>>) -> Result<()> {
        Ok(self.map.suspend(|| output::print(lines))?)
    }

    /// Keeps the map up to date, until it is dropped.
    pub async fn follow(&self, session: &Session) -> Result<!> {
        if self.map.is_hidden() {
            return std::future::pending().await;
        }
        loop {
            self.map.set_message(map(&get::nodes(session, None).await?));
            sleep(FRAME).await;
        }
    }

    /// Leaves the final map on the screen.
    pub async fn finish(&self, session: &Session) -> Result<()> {
        let last = map(&get::nodes(session, None).await?);
        self.map.finish_and_clear();
        // The bar leaves the cursor at the end of its last line, so that one is blank.
        last.lines().chain([""]).for_each(|line| self.map.println(line));
        Ok(())
    }
}

/// A row of nodes for each zone with the agents that run there, and a legend that counts them.
fn map(nodes: &[v1::Node]) -> String {
    let mut zones = BTreeMap::<&str, Vec<&v1::Node>>::new();
    for node in nodes {
        zones.entry(node.labels.get(ZONE_LABEL).map_or("", String::as_str)).or_default().push(node);
    }
    let rows = zones.iter().map(|(zone, nodes)| {
        let symbols: Vec<_> =
            nodes.iter().map(|node| Step::of(node).look().0.to_string()).collect();
        format!("   {}   {}   {}\n", output::printable(zone), symbols.join(" "), agents(nodes))
    });
    let legend = Step::ALL.map(|step| {
        let (symbol, meaning) = step.look();
        let count = nodes.iter().filter(|node| Step::of(node) == step).count();
        format!("{symbol} {count} {meaning}")
    });
    format!("\n{}\n   {}", rows.collect::<String>(), legend.join("  "))
}

/// How many of the nodes run each image, such as `7 × log-agent:1.28, 3 × log-agent:2.0`.
fn agents(nodes: &[&v1::Node]) -> String {
    let mut counts = BTreeMap::<&str, usize>::new();
    let daemons = nodes.iter().flat_map(|node| &node.daemons);
    for image in daemons.flat_map(|daemon| &daemon.running_images) {
        *counts.entry(image).or_default() += 1;
    }
    let counts: Vec<_> = counts.iter().map(|(image, n)| format!("{n} × {image}")).collect();
    output::printable(&counts.join(", ")).into_owned()
}
