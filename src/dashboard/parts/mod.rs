//! The pieces that pages are made of. Maud escapes all text that goes into them.

pub mod attention;
pub mod budgets;
pub mod chart;
pub mod claims;
pub mod events;
pub mod filters;
pub mod map;
pub mod marks;
pub mod orders;
pub mod rollouts;
pub mod skew;

use lockstep_proto::v1;
use maud::{Markup, Render, html};

use super::link::{Link, Links};
use crate::words;

/// How many nodes of a group are named.
const NAMED: u32 = 5;

/// A titled box. `id` keeps it in place through live updates.
pub fn card(id: &str, title: &str, tools: impl Render, body: impl Render) -> Markup {
    html! {
        section.card id=(id) aria-label=(title) {
            header { h2 { (title) } .tools { (tools) } }
            (body)
        }
    }
}

/// What stands where there is nothing to show.
pub fn empty(text: impl Render) -> Markup {
    html! { p.empty { (text) } }
}

/// A part of a page that the rest can do without, or why it could not be read.
pub fn unless_failed<T>(read: &tonic::Result<T>, show: impl FnOnce(&T) -> Markup) -> Markup {
    match read {
        Ok(value) => show(value),
        Err(status) => {
            empty(html! { (marks::Mark::WARNING) " Can't read this: " (status.message()) })
        }
    }
}

/// A table that scrolls sideways when it has to. `rows` are its `tr` elements.
pub fn table(header: &[&str], rows: Markup) -> Markup {
    html! {
        .scroll {
            table {
                thead { tr { @for title in header { th scope="col" { (title) } } } }
                tbody { (rows) }
            }
        }
    }
}

/// Labelled values, without those that are empty.
pub fn fields(fields: &[(&str, &dyn Render)]) -> Markup {
    let fields = fields.iter().map(|(label, value)| (label, value.render()));
    html! {
        dl.fields {
            @for (label, value) in fields.filter(|(_, value)| !value.0.is_empty()) {
                dt { (label) } dd { (value) }
            }
        }
    }
}

/// A number with its thousands set off.
pub fn number(value: u32) -> String {
    match value {
        0..1000 => value.to_string(),
        _ => format!("{},{:03}", number(value / 1000), value % 1000),
    }
}

/// `1 node`, `5,000 nodes`.
pub fn count(value: u32, noun: &str) -> String {
    words::count(value as usize, noun).replacen(&value.to_string(), &number(value), 1)
}

/// How long ago a time was, with the time itself at hand.
pub fn ago(time: Option<prost_types::Timestamp>) -> Markup {
    let exact = words::time(time);
    html! { @if time.is_some() { time datetime=(exact) title=(exact) { (words::age(time)) " ago" } } }
}

/// The service's words as a sentence, with what they put in backticks as code.
pub fn prose(text: &str) -> Markup {
    let is_paired = text.matches('`').count().is_multiple_of(2);
    html! {
        @for (index, part) in text.split(|c| is_paired && c == '`').enumerate() {
            @if index % 2 == 1 { code { (part) } } @else { (part) }
        }
    }
}

/// A reason, after the code by which the docs list it.
fn reason(reason: &v1::Reason) -> Markup {
    html! { span.code { (reason.code) } " " (prose(&reason.message)) }
}

/// A reason to a line.
pub fn reasons<'a>(all: impl IntoIterator<Item = &'a v1::Reason>) -> Markup {
    html! { @for each in all { p.reason { (reason(each)) } } }
}

/// The same for a table's cell, where each is cut off at the end of its line.
pub fn reasons_in_brief<'a>(all: impl IntoIterator<Item = &'a v1::Reason>) -> Markup {
    html! { @for each in all { p.one-line title=(each.message) { span { (reason(each)) } } } }
}

/// What a node and its claims wait for. Several rollouts may say the same, which comes once.
pub fn waits(node: &v1::Node) -> Vec<&v1::Reason> {
    let mut waits = Vec::new();
    for reason in node.claims.iter().flat_map(|claim| &claim.reasons).chain(&node.reasons) {
        if !waits.contains(&reason) {
            waits.push(reason);
        }
    }
    waits
}

/// Links to the first few of `total` nodes, and to the list of them all.
pub fn some_nodes(links: Links<'_>, names: &[String], total: u32, all: &Link) -> Markup {
    let more = total.saturating_sub(NAMED.min(names.len() as u32));
    html! {
        p.names {
            @for name in names.iter().take(NAMED as usize) { a href=(links.node(name)) { (name) } " " }
            @if more > 0 { a href=(all) { "and " (number(more)) " more" } }
        }
    }
}

/// A bar of `total`, filled by each part in turn. The figures have to stand beside it.
pub fn bar(parts: &[(u32, &str)], total: u32) -> Markup {
    let percent =
        |value: u32| format!("{:.2}%", 100.0 * f64::from(value) / f64::from(total.max(1)));
    let starts = parts.iter().scan(0, |end, (value, _)| Some(std::mem::replace(end, *end + value)));
    html! {
        svg.bar aria-hidden="true" {
            @for ((value, tone), start) in parts.iter().zip(starts) {
                rect.(tone) x=(percent(start)) width=(percent(*value)) height="100%" {}
            }
        }
    }
}

/// A choice of links that opens from a button. Each has its text, and whether it is the present one.
pub fn menu<'a>(
    id: &str,
    label: Markup,
    choices: impl IntoIterator<Item = (&'a str, Link, bool)>,
) -> Markup {
    html! {
        details.menu id=(id) {
            summary { (label) }
            .choices {
                @for (text, link, is_present) in choices {
                    a href=(link) aria-current=[is_present.then_some("true")] { (text) }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thousands_are_set_off() {
        assert_eq!([999, 1000, 1_020_003].map(number), ["999", "1,000", "1,020,003"]);
        assert_eq!(count(5000, "node"), "5,000 nodes");
    }

    #[test]
    fn backticks_make_code_and_nothing_else_makes_markup() {
        assert_eq!(prose("<b> `<i>`").0, "&lt;b&gt; <code>&lt;i&gt;</code>");
        assert_eq!(prose("a ` b").0, "a ` b");
    }
}
