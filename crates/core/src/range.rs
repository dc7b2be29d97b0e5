//! Versions as nodes really report them, and ranges of them.
//!
//! Semantic versioning does not fit: it would put `v1.34.0-eks-4f2d` below `1.34`, and compare the
//! kernel builds `99` and `105` as text. Here a version is a list of numbers and words, and a
//! bound is compared only as far as it goes.

use std::{cmp::Ordering, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::Invalid;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Word(Box<str>),
    Number(u64),
}

/// A version, such as `v1.34.0-eks-4f2d`, `5.15.0-119-generic` or `containerd://1.7.2`.
/// They sort from old to new.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct Version {
    /// Empty when the text does not start with a number. Such a version is in no range.
    parts: Box<[Part]>,
    text: Box<str>,
    /// The length of the runtime's name, with which the text may start. Each comparison asks.
    runtime: Option<usize>,
}

impl Version {
    /// Reads whatever a node reports.
    pub fn reported(text: &str) -> Self {
        let named = text.split_once("://");
        let (runtime, number) = named.map_or((None, text), |(name, rest)| (Some(name.len()), rest));
        let number = number.strip_prefix(['v', 'V']).unwrap_or(number).as_bytes();
        let class = |byte: &u8| (byte.is_ascii_digit(), byte.is_ascii_alphabetic());
        let parts = number
            .chunk_by(|a, b| class(a) == class(b))
            .filter(|run| run[0].is_ascii_alphanumeric())
            .map(|run| String::from_utf8_lossy(run).to_ascii_lowercase())
            .map(|run| run.parse().map_or_else(|_| Part::Word(run.into()), Part::Number));
        let numbered = number.first().is_some_and(u8::is_ascii_digit);
        Self { text: text.into(), parts: parts.filter(|_| numbered).collect(), runtime }
    }

    /// Whether it is `prefix` as far as that goes: `v1.34.3+k3s1` is `1.34` and `1.34.3`.
    pub fn is(&self, prefix: &Self) -> bool {
        self.compare(prefix) == Some(Ordering::Equal)
    }

    /// Whether it is newer than `bound`, as far as that goes.
    pub(crate) fn is_above(&self, bound: &Self) -> bool {
        self.compare(bound) == Some(Ordering::Greater)
    }

    /// What this will be after an upgrade to `target`, which need not repeat the runtime's name.
    pub fn upgraded_to(&self, target: &Self) -> Self {
        match (self.runtime(), target.runtime()) {
            (Some(runtime), None) => Self::reported(&format!("{runtime}://{target}")),
            _ => target.clone(),
        }
    }

    /// As it was reported or written.
    pub(crate) fn as_str(&self) -> &str {
        &self.text
    }

    fn runtime(&self) -> Option<&str> {
        self.text.get(..self.runtime?)
    }

    fn compare(&self, bound: &Self) -> Option<Ordering> {
        let same_runtime = |wanted| self.runtime().is_some_and(|r| r.eq_ignore_ascii_case(wanted));
        if self.parts.is_empty() || !bound.runtime().is_none_or(same_runtime) {
            return None;
        }
        let padded = self.parts.iter().chain(std::iter::repeat(&Part::Number(0)));
        Some(padded.take(bound.parts.len()).cmp(&bound.parts))
    }
}

impl FromStr for Version {
    type Err = Invalid;

    /// Reads a version that a person wrote. `1.34.x` is `1.34`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let exact = [".x", ".X", ".*"].iter().fold(text.trim(), |t, any| t.trim_end_matches(any));
        let version = Self::reported(exact);
        let (runtime, number) = exact.split_once("://").unwrap_or(("any", exact));
        // A word among the leading numbers is a typo, such as the letter O in `1.3O`.
        let leading = number.trim_start_matches(['v', 'V']).split(['-', '+', '_', '~']).next();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || ".-+_~".contains(c);
        let well_formed = leading.is_some_and(|l| l.split('.').all(|n| n.parse::<u32>().is_ok()))
            && number.ends_with(|c: char| c.is_ascii_alphanumeric() || c == '+')
            && runtime.starts_with(|c: char| c.is_ascii_alphabetic())
            && [runtime, number].concat().chars().all(is_plain);
        if well_formed && !version.parts.is_empty() && text.len() <= 253 {
            Ok(version)
        } else {
            Err(Invalid(format!("{text:?} is not a version such as 1.34 or 5.15.0-105")))
        }
    }
}

impl From<String> for Version {
    fn from(text: String) -> Self {
        Self::reported(&text)
    }
}

impl From<Version> for String {
    fn from(version: Version) -> Self {
        version.text.into()
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

/// The operators, longest first, each with the orderings that pass it.
const OPERATORS: [(&str, &[Ordering]); 7] = {
    use Ordering::{Equal, Greater, Less};
    [
        (">=", &[Greater, Equal]),
        ("<=", &[Less, Equal]),
        ("!=", &[Less, Greater]),
        ("==", &[Equal]),
        (">", &[Greater]),
        ("<", &[Less]),
        ("=", &[Equal]),
    ]
};

#[derive(Clone, Debug, PartialEq, Eq)]
struct Bound {
    passes: &'static [Ordering],
    version: Version,
}

/// A range such as `>=1.33 <1.35 || 1.30`: spaces or commas mean "and", and `||` means "or".
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Range(Vec<Vec<Bound>>);

impl Range {
    /// Whether `version` is in it.
    pub fn contains(&self, version: &Version) -> bool {
        let holds = |b: &Bound| version.compare(&b.version).is_some_and(|o| b.passes.contains(&o));
        self.0.iter().any(|bounds| bounds.iter().all(holds))
    }
}

impl FromStr for Range {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        if text.len() > 1024 {
            return Err(Invalid("a version range has at most 1024 characters".into()));
        }
        text.split("||").map(bounds).collect::<Result<_, _>>().map(Self).map_err(|cause| {
            Invalid(format!(
                "{text:?} is not a version range: {cause}. Write it like \">=1.33 <1.35\", \
                 with >=, >, <=, <, = or !=, and || between alternatives"
            ))
        })
    }
}

fn bounds(text: &str) -> Result<Vec<Bound>, Invalid> {
    let separator = |c: char| c == ',' || c.is_whitespace();
    let mut bounds: Vec<Bound> = Vec::new();
    let mut rest = text.trim_start_matches(separator);
    while !rest.is_empty() {
        let (passes, after) = OPERATORS
            .iter()
            .find_map(|&(sign, passes)| Some((passes, rest.strip_prefix(sign)?.trim_start())))
            .unwrap_or((&[Ordering::Equal], rest));
        let (version, after) = after.split_once(separator).unwrap_or((after, ""));
        bounds.push(Bound { passes, version: version.parse()? });
        rest = after.trim_start_matches(separator);
    }
    if bounds.iter().filter(|bound| bound.passes == [Ordering::Equal]).count() > 1 {
        return Err(Invalid("no version equals two others at once".into()));
    }
    if bounds.is_empty() {
        return Err(Invalid("a version is missing".into()));
    }
    Ok(bounds)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_read_as_nodes_report_them() {
        for (version, range, expected) in [
            ("v1.34.0-eks-4f2d", ">=1.34", true),
            ("v1.34.0-eks-4f2d", ">=1.34.0", true),
            ("v1.34.0-eks-4f2d", "<1.34", false),
            ("v1.33.9+k3s1", "<=1.33", true),
            ("v1.33.9", ">1.33", false),
            ("v1.30.2-gke.1200", "1.30", true),
            ("v1.30.2", "1.3", false),
            ("v1.30.2", "1.30.x", true),
            ("v1.9.0", "<1.10", true),
            ("v1.34.1", ">= 1.33, < 1.35", true),
            ("v1.30.1", ">=1.33 <1.35 || 1.30", true),
            ("v1.34.1", "!=1.34", false),
            ("5.15.0-119-generic", ">5.15.0-105", true),
            ("5.15.0-99-generic", ">5.15.0-105", false),
            ("4.18.0-513.5.1.el8_9.x86_64", ">=4.18.0-513.5.1.el8_9", true),
            ("6.1", ">=6.1.0", true),
            ("containerd://1.7.27", ">=1.7 <2", true),
            ("cri-o://1.31.0", ">=containerd://1.7", false),
            ("", "<1.34", false),
            ("unknown", "!=1.34", false),
        ] {
            let found = range.parse::<Range>().unwrap().contains(&Version::reported(version));
            assert_eq!(found, expected, "{version} in {range}");
        }
    }

    #[test]
    fn broken_ranges_are_refused() {
        for range in [
            "",
            ">=",
            "=>1.34",
            ">=1.34 ||",
            "~1.34",
            "^1.34",
            "1.33 - 1.34",
            "1.33, 1.34",
            "1.3O",
            "1..2",
            ">=1.33<1.35",
            "latest",
            "1.34.",
            ">=1.33 and <1.35",
            "=>containerd://1.7",
            "~containerd://1.7",
            "contai\u{1b}nerd://1.7",
            "://1.7",
        ] {
            assert!(range.parse::<Range>().is_err(), "{range}");
        }
    }
}
