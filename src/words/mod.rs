//! Values as people write and read them. The command line and the dashboard share these words.

pub mod attention;
pub mod nodes;
pub mod policy;
pub mod rollouts;
pub mod steps;
pub mod target;

use std::{borrow::Cow, fmt::Debug, time::Duration};

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};
use lockstep_proto::v1;

/// `text` with its control characters escaped, so that it can't drive a terminal or forge a line.
///
/// The escapes mean the same inside JSON's and YAML's double quotes.
pub fn printable(text: &str) -> Cow<'_, str> {
    if !text.contains(char::is_control) {
        return text.into();
    }
    let escape = |character: char| match character {
        '\n' => "\\n".to_owned(),
        '\t' => "\\t".to_owned(),
        _ if character.is_control() => format!("\\u{:04x}", u32::from(character)),
        _ => character.to_string(),
    };
    text.chars().map(escape).collect()
}

/// Reads a duration such as `90s`, `1h30m` or `2d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = if text == "0" { Ok(Span::new()) } else { text.parse() };
    span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()))
        .and_then(Duration::try_from)
        .map_err(|_| "write a duration with its unit, such as 90s, 10m or 1h30m".to_owned())
}

/// A duration in its two largest units, such as `3m20s`.
pub fn duration(duration: Duration) -> String {
    const UNITS: [(u64, &str); 4] = [(86_400, "d"), (3_600, "h"), (60, "m"), (1, "s")];
    let seconds = duration.as_secs();
    let mut units = UNITS.into_iter().skip_while(|(size, _)| *size > seconds);
    let Some((large, large_name)) = units.next() else { return "0s".to_owned() };
    let rest = units.next().filter(|(small, _)| seconds % large >= *small);
    let rest = rest.map(|(small, name)| format!("{}{name}", seconds % large / small));
    format!("{}{large_name}{}", seconds / large, rest.unwrap_or_default())
}

/// The same for a message's duration. Empty if there is none.
pub fn span(span: Option<prost_types::Duration>) -> String {
    span.and_then(|span| span.try_into().ok()).map_or_default(duration)
}

/// A message's time, if it has a valid one.
pub fn timestamp(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

fn since(time: Timestamp) -> SignedDuration {
    Timestamp::now().duration_since(time)
}

/// How long ago a time was. Empty if there is none.
pub fn age(time: Option<prost_types::Timestamp>) -> String {
    let age = |time| duration(since(time).try_into().unwrap_or_default());
    timestamp(time).map_or_default(age)
}

/// How long it is until a time. Empty if there is none.
pub fn time_left(time: Option<prost_types::Timestamp>) -> String {
    // Rounded, so that a fresh lease of an hour doesn't read 59m59s.
    let half = SignedDuration::from_millis(500);
    let left = |time| duration((half - since(time)).try_into().unwrap_or_default());
    timestamp(time).map_or_default(left)
}

/// A time in UTC, to the second. Empty if there is none.
pub fn time(time: Option<prost_types::Timestamp>) -> String {
    timestamp(time).map_or_default(|time| format!("{time:.0}"))
}

/// A time, and how far it is from now. Empty if there is none.
pub fn moment(at: Option<prost_types::Timestamp>) -> String {
    match timestamp(at).map(since) {
        None => String::new(),
        Some(since) if since.is_negative() => format!("{} (in {})", time(at), time_left(at)),
        Some(_) => format!("{} ({} ago)", time(at), age(at)),
    }
}

/// `1 node`, `2 nodes`.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// How many names [`some_of`] shows.
pub const FEW: usize = 5;

/// The first few of `total` names, and how many more there are.
pub fn some_of(names: &[impl AsRef<str>], total: usize) -> String {
    let shown: Vec<_> = names.iter().take(FEW).map(AsRef::as_ref).collect();
    match total.saturating_sub(shown.len()) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// The name of an enum's value, such as `Held`.
pub fn name(value: impl Debug) -> String {
    format!("{value:?}")
}

/// The same inside a sentence, such as `held`.
pub fn lowercase(value: impl Debug) -> String {
    name(value).to_lowercase()
}

/// A reason with its code, which can be looked up.
pub fn reason(reason: &v1::Reason) -> String {
    format!("{}: {}", reason.code, reason.message)
}

/// The distinct codes of some reasons, for a table's cell.
pub fn codes<'a>(reasons: impl IntoIterator<Item = &'a v1::Reason>) -> String {
    let mut codes: Vec<_> = reasons.into_iter().map(|reason| reason.code.as_str()).collect();
    codes.sort_unstable();
    codes.dedup();
    codes.join(",")
}

/// Text as one word of a shell command.
pub fn shell_word(text: &str) -> String {
    let is_plain = |character: char| character.is_alphanumeric() || "/._-:=@".contains(character);
    if !text.is_empty() && !text.starts_with('=') && text.chars().all(is_plain) {
        return text.to_owned();
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A name without the letter case and separators that people vary, to compare it with another.
pub fn folded(name: &str) -> String {
    name.trim().replace(['_', '-'], "").to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_print_as_they_are_typed() {
        for text in ["0s", "59s", "1m", "3m20s", "1h30m", "7d", "1d2h"] {
            assert_eq!(parse_duration(text).map(duration).as_deref(), Ok(text));
        }
    }

    #[test]
    fn a_duration_needs_a_unit_and_no_sign() {
        for text in ["10", "-1m", "", "soon", "1mo"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }
}
