//! YAML as a tree that remembers where each value was written, and how.

use std::fmt;

use lockstep_proto::MAX_REQUEST_BYTES;
use serde::de::{Deserialize, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_saphyr::{
    DuplicateKeyPolicy, Error, NonFiniteFloatPolicy, Spanned, UserMessageFormatter,
    budget::BudgetBreach,
};

use super::Problem;

/// Each level of a template is three protobuf messages, and decoders stop at 100.
const MAX_DEPTH: usize = 30;
const MAX_VALUES: usize = 250_000;

pub(super) type Node = Spanned<Yaml>;

/// A key and its value.
pub(super) type Entry = (Spanned<String>, Node);

/// A value, with aliases and merge keys resolved.
#[derive(Debug)]
pub(super) enum Yaml {
    Null,
    Text(String),
    /// A number or a boolean, as kubectl reads it. [`text`] has its spelling.
    Typed(Value),
    List(Vec<Node>),
    Map(Vec<Entry>),
}

/// Reads the documents that are not empty, within limits that count what aliases stand for.
pub(super) fn parse(source: &str) -> Result<Vec<Node>, Problem> {
    let options = serde_saphyr::options! {
        budget: serde_saphyr::budget! {
            max_depth: MAX_DEPTH,
            max_nodes: MAX_VALUES,
            max_total_scalar_bytes: MAX_REQUEST_BYTES,
            // Those two bound what aliases can do. This would refuse one selector in 200 rules.
            enforce_alias_anchor_ratio: false,
        },
        // The conversion refuses them, and can name their path.
        duplicate_keys: DuplicateKeyPolicy::PassThrough,
        emit_comments: false,
        // Kubernetes reads `defaultMode: 0644` as octal.
        legacy_octal_numbers: true,
        // A name such as 52e9174 only looks like a number that is too large.
        non_finite_float_policy: NonFiniteFloatPolicy::PassThrough,
        // Or the `!=1.33` of an unquoted range would be dropped as a tag.
        reject_unsupported_tags: true,
        with_snippet: false,
    };
    serde_saphyr::from_multiple_with_options(source, options).map_err(|error| {
        let line = error.location().map_or(0, |location| location.line());
        if let Some(excess) = excess(&error) {
            return Problem::new(line, excess);
        }
        // The parser may notice only on the line after the mistake.
        let suspects = source.lines().take(line as usize).skip((line as usize).saturating_sub(2));
        let message = error.render_with_formatter(&UserMessageFormatter);
        let message = message.replace(&format!(" at line {line}, "), " at ");
        match suspects.filter_map(advice).last() {
            Some(advice) => Problem::new(line, format!("{message}; {advice}")),
            None => Problem::new(line, message),
        }
    })
}

/// The limit that a file is over. The library tells only how far it had counted.
fn excess(error: &Error) -> Option<String> {
    let too_much = |what| format!("with its aliases written out, it has over {what}; split it up");
    match error.budget_breach()? {
        BudgetBreach::Depth { .. } => Some(format!("it is nested more than {MAX_DEPTH} deep")),
        BudgetBreach::Nodes { .. } => Some(too_much(format!("{MAX_VALUES} keys and values"))),
        BudgetBreach::ScalarBytes { .. } => {
            Some(too_much(format!("{} MiB of text", MAX_REQUEST_BYTES >> 20)))
        }
        _ => None,
    }
}

/// The likely cause of a syntax error on this line, where the parser's own words don't give it.
fn advice(line: &str) -> Option<&'static str> {
    if line.contains("{{") {
        Some("if this is a template, render it first")
    } else if line.contains('\u{a0}') {
        Some("there is a non-breaking space near it; replace that with a plain one")
    } else if line.trim_start_matches(' ').starts_with('\t') {
        Some("indent with spaces")
    } else if [": >", ": !", ": *"].iter().any(|start| line.contains(start)) {
        Some("a range or glob that starts with >, ! or * needs quotes, as in \">=1.34\"")
    } else {
        None
    }
}

/// A scalar as it was written: `1.30` and `010` keep their zeros.
pub(super) fn text<'a>(node: &'a Node, source: &'a str) -> Option<&'a str> {
    match &node.value {
        Yaml::Text(text) => Some(text),
        Yaml::Typed(_) => {
            let span = node.defined.span();
            let start = span.byte_offset()? as usize;
            source.get(start..start + span.byte_len()? as usize)
        }
        Yaml::Null | Yaml::List(_) | Yaml::Map(_) => None,
    }
}

impl<'de> Deserialize<'de> for Yaml {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(YamlVisitor)
    }
}

struct YamlVisitor;

impl<'de> Visitor<'de> for YamlVisitor {
    type Value = Yaml;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a YAML value")
    }

    fn visit_unit<E>(self) -> Result<Yaml, E> {
        Ok(Yaml::Null)
    }

    fn visit_str<E>(self, value: &str) -> Result<Yaml, E> {
        Ok(Yaml::Text(value.to_owned()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Yaml, E> {
        Ok(Yaml::Typed(value.into()))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Yaml, E> {
        Ok(Yaml::Typed(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Yaml, E> {
        Ok(Yaml::Typed(value.into()))
    }

    fn visit_i128<E>(self, value: i128) -> Result<Yaml, E> {
        Ok(Yaml::Typed((value as f64).into()))
    }

    fn visit_u128<E>(self, value: u128) -> Result<Yaml, E> {
        Ok(Yaml::Typed((value as f64).into()))
    }

    /// A float that is not finite becomes `Value::Null`.
    fn visit_f64<E>(self, value: f64) -> Result<Yaml, E> {
        Ok(Yaml::Typed(value.into()))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Yaml, A::Error> {
        let items = std::iter::from_fn(|| items.next_element().transpose());
        items.collect::<Result<_, _>>().map(Yaml::List)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Yaml, A::Error> {
        let entries = std::iter::from_fn(|| entries.next_entry().transpose());
        entries.collect::<Result<_, _>>().map(Yaml::Map)
    }
}
