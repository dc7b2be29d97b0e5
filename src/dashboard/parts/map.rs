//! The map of nodes. A small fleet gets a tile for each. In a large one, the nodes of a group that
//! look alike are one run of dots, drawn as one shape, so the page's size doesn't grow with it.

use lockstep_proto::v1::{self, NodeState};
use maud::{Markup, html};

use super::{
    card, count, empty,
    marks::{Mark, Marked},
    menu, number,
    skew::revision_look,
};
use crate::{
    dashboard::link::{Link, Links},
    words,
};

/// With more nodes than this, names would be too many to read.
pub const MOST_TILES: u32 = 90;
/// The side of a dot's square, in the units of the marks.
const CELL: usize = 12;

/// The nodes that look alike.
struct Kind {
    mark: Mark,
    label: String,
    test: Test,
    /// The list of them, if a filter can pick them.
    list: Option<Link>,
}

enum Test {
    State(NodeState),
    Revision(String),
}

impl Kind {
    fn has(&self, state: NodeState, revision: &str) -> bool {
        match &self.test {
            Test::State(wanted) => state == *wanted,
            Test::Revision(wanted) => revision == wanted,
        }
    }

    fn count(&self, group: &v1::MapGroup) -> u32 {
        group.counts.iter().filter(|it| self.has(it.state(), &it.revision)).map(|it| it.nodes).sum()
    }
}

fn size(group: &v1::MapGroup) -> u32 {
    group.counts.iter().map(|it| it.nodes).sum()
}

struct Map<'a> {
    here: &'a Link,
    links: Links<'a>,
    map: &'a v1::NodeMap,
    set: Option<&'a v1::DaemonSetSummary>,
    by_revision: bool,
    kinds: Vec<Kind>,
}

/// `here` is the page that it is on, whose query says how to colour it.
pub fn map(here: &Link, map: &v1::NodeMap, summary: &v1::Summary) -> Markup {
    let set = summary.daemon_sets.iter().find(|set| set.daemon_set == map.daemon_set);
    let by_revision = here.get("colour") == "revision" && set.is_some();
    let mut view =
        Map { here, links: Links(&summary.cluster), map, set, by_revision, kinds: Vec::new() };
    view.kinds = if by_revision { view.revisions() } else { view.states() };
    let total: u32 = map.groups.iter().map(size).sum();
    let body = html! {
        @if total == 0 { (empty("Lockstep has seen no node in this cluster.")) }
        @else {
            (view.legend())
            a.skip href="#skew" { "Skip the map" }
            @for group in &map.groups {
                .group id={ "group-" (group.name) } {
                    (view.heading(group))
                    @if total <= MOST_TILES { (view.tiles(group)) } @else { (view.dots(group)) }
                }
            }
            @if total > MOST_TILES { (view.patterns()) }
        }
    };
    card("map", &count(total, "node"), view.tools(summary), body)
}

impl Map<'_> {
    fn states(&self) -> Vec<Kind> {
        let kind = |state: NodeState| {
            let (mark, label) = state.look();
            let list = self.links.nodes().with("state", words::name(state));
            Kind { mark, label: label.into(), test: Test::State(state), list: Some(list) }
        };
        words::nodes::node_states().map(kind).collect()
    }

    fn revisions(&self) -> Vec<Kind> {
        let known = self.set.iter().flat_map(|set| &set.revisions).map(|known| &known.revision);
        let counts = self.map.groups.iter().flat_map(|group| &group.counts);
        let mut names = Vec::new();
        for name in known.chain(counts.map(|count| &count.revision)) {
            if !names.contains(&name) {
                names.push(name);
            }
        }
        let list = self.links.nodes().with("daemonSet", &self.map.daemon_set);
        let kind = |name: &String| {
            let (mark, label) = revision_look(self.set, name);
            let list = (!name.is_empty()).then(|| list.clone().with("revision", name));
            Kind { mark, label, test: Test::Revision(name.clone()), list }
        };
        names.into_iter().map(kind).collect()
    }

    fn tools(&self, summary: &v1::Summary) -> Markup {
        let (here, map) = (|| self.here.clone(), self.map);
        let labels = map.group_labels.iter();
        let labels = labels.map(|key| (&**key, here().with("group", key), *key == map.group_by));
        let sets = summary.daemon_sets.iter().map(|set| &set.daemon_set);
        let sets = sets.map(|set| (&**set, here().with("daemonSet", set), *set == map.daemon_set));
        let short_key = map.group_by.rsplit('/').next().unwrap_or_default();
        html! {
            @if summary.daemon_sets.len() > 1 { (menu("map-set", html! { (map.daemon_set) }, sets)) }
            @if !map.group_labels.is_empty() { (menu("map-group", html! { "By " (short_key) }, labels)) }
            @if self.set.is_some() {
                .segments #map-colour role="group" aria-label="Colour by" {
                    a href=(here().with("colour", "")) aria-current=[(!self.by_revision).then_some("true")] { "State" }
                    a href=(here().with("colour", "revision")) aria-current=[self.by_revision.then_some("true")] { "Revision" }
                }
            }
        }
    }

    fn legend(&self) -> Markup {
        let total = |kind: &Kind| self.map.groups.iter().map(|g| kind.count(g)).sum::<u32>();
        let present = self.kinds.iter().map(|kind| (kind, total(kind))).filter(|(_, n)| *n > 0);
        html! {
            ul.legend {
                @for (kind, nodes) in present {
                    li id={ "legend-" (kind.key()) } {
                        a.plain href=[&kind.list] { (kind.mark) strong { (number(nodes)) } " " (kind.label) }
                    }
                }
            }
        }
    }

    /// The label selector of a group.
    fn selector(&self, group: &v1::MapGroup) -> String {
        match (&self.map.group_by, group.name.as_str()) {
            (key, "") => format!("!{key}"),
            (key, value) => format!("{key}={value}"),
        }
    }

    fn heading(&self, group: &v1::MapGroup) -> Markup {
        let list = self.links.nodes().with("labels", self.selector(group));
        html! {
            h3 {
                a.plain href=(list) { @if group.name.is_empty() { "No such label" } @else { (group.name) } }
                " " span.quiet { (count(size(group), "node")) }
            }
        }
    }

    fn tiles(&self, group: &v1::MapGroup) -> Markup {
        let kind =
            |node: &v1::MapNode| self.kinds.iter().find(|k| k.has(node.state(), &node.revision));
        let kinds = group.nodes.iter().filter_map(|node| Some((node, kind(node)?)));
        html! {
            .tiles {
                @for (node, kind) in kinds {
                    @let (state, revision) = (node.state().look().1, revision_look(self.set, &node.revision).1);
                    @let told = format!("{}: {state}, {revision}", node.name);
                    a.tile.(kind.mark.tone) id={ "tile-" (node.name) } title=(told) aria-label=(told)
                        href=(self.links.node(&node.name)) {
                        (kind.mark) span { (tile_name(&node.name)) }
                    }
                }
            }
        }
    }

    fn dots(&self, group: &v1::MapGroup) -> Markup {
        // The same in all groups, so that their areas compare.
        let largest = self.map.groups.iter().map(size).max().unwrap_or(0) as usize;
        let columns = (largest / 10).clamp(50, 100).next_multiple_of(10);
        let counts = self.kinds.iter().map(|kind| kind.count(group) as usize);
        let runs = counts.scan(0, |end, nodes| Some(std::mem::replace(end, *end + nodes)..*end));
        let runs = self.kinds.iter().enumerate().zip(runs).filter(|(_, run)| !run.is_empty());
        let (width, height) = (columns * CELL, (size(group) as usize).div_ceil(columns) * CELL);
        html! {
            svg.dots viewBox={ "0 0 " (width) " " (height) } role="group" aria-label=(self.selector(group)) {
                @for ((index, kind), run) in runs {
                    @let list = kind.list.clone().map(|list| list.with("labels", self.selector(group)));
                    a href=[list] id={ "run-" (group.name) "-" (kind.key()) } {
                        title { (kind.label) ": " (count(run.len() as u32, "node")) }
                        path d=(outline(run, columns)) fill={ "url(#dot-" (index) ")" } {}
                    }
                }
            }
        }
    }

    fn patterns(&self) -> Markup {
        html! {
            svg.patterns #patterns aria-hidden="true" {
                @for (index, Kind { mark, .. }) in self.kinds.iter().enumerate() {
                    pattern id={ "dot-" (index) } width=(CELL) height=(CELL) patternUnits="userSpaceOnUse" {
                        path.(mark.tone) d=(mark.shape) {}
                    }
                }
            }
        }
    }
}

impl Kind {
    /// What tells it from the others, in an element's ID.
    fn key(&self) -> String {
        match &self.test {
            Test::State(state) => words::name(state),
            Test::Revision(revision) => revision.clone(),
        }
    }
}

/// The end of a host's name, which is where the nodes of a pool differ.
fn tile_name(name: &str) -> String {
    const ROOM: usize = 9;
    let host = name.split_once('.').map(|(host, _)| host).filter(|host| host.len() > 3);
    let host = host.unwrap_or(name);
    match host.len().checked_sub(ROOM + 1).and_then(|cut| host.get(cut + 2..)) {
        Some(end) => format!("…{end}"),
        None => host.into(),
    }
}

/// A path that covers some consecutive cells of a grid: a part of a row, whole rows, and a part.
fn outline(cells: std::ops::Range<usize>, columns: usize) -> String {
    let first_break = cells.start.next_multiple_of(columns).min(cells.end);
    let last_break = (cells.end / columns * columns).max(first_break);
    let pieces = [cells.start..first_break, first_break..last_break, last_break..cells.end];
    let rectangle = |piece: std::ops::Range<usize>| {
        let (x, y) = (piece.start % columns * CELL, piece.start / columns * CELL);
        let (width, height) =
            (piece.len().min(columns) * CELL, piece.len().div_ceil(columns) * CELL);
        format!("M{x} {y}h{width}v{height}h-{width}z")
    };
    pieces.into_iter().filter(|piece| !piece.is_empty()).map(rectangle).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_thousand_nodes_make_a_small_map_that_loses_none() {
        let counts =
            [(NodeState::Failing, 1), (NodeState::UpToDate, 4999)].map(|(state, nodes)| {
                v1::MapCount { state: state.into(), nodes, ..Default::default() }
            });
        let group = v1::MapGroup { name: "edge".into(), nodes: vec![], counts: counts.into() };
        let nodes =
            v1::NodeMap { group_by: "pool".into(), groups: vec![group], ..Default::default() };
        let drawn = map(&Link::to("/"), &nodes, &Default::default()).0;
        assert!(drawn.len() < 10_000, "{drawn}");
        for part in ["Failing: 1 node", "Up to date: 4,999", "labels=pool%3Dedge&amp;state=Failing"]
        {
            assert!(drawn.contains(part), "{part}: {drawn}");
        }
    }

    #[test]
    fn a_run_covers_just_its_cells() {
        assert_eq!(outline(1..3, 10), "M12 0h24v12h-24z");
        assert_eq!(outline(10..30, 10), "M0 12h120v24h-120z");
        assert_eq!(outline(9..31, 10), "M108 0h12v12h-12zM0 12h120v24h-120zM0 36h12v12h-12z");
    }

    #[test]
    fn a_tile_keeps_the_end_of_a_long_name() {
        let names = ["node-a001", "ip-10-0-14-201.ec2.internal", "10.0.0.7"];
        assert_eq!(names.map(tile_name), ["node-a001", "…0-14-201", "10.0.0.7"]);
    }
}
