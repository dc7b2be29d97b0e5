//! A node's facts, and tests of them.

use std::collections::BTreeMap;

use wildmatch::WildMatch;

use crate::{
    Invalid,
    range::{Range, Version},
};

/// The labels of an object.
pub type Labels = BTreeMap<String, String>;

/// What a selector can ask of a node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Facts {
    /// Its labels.
    pub labels: Labels,
    /// `status.nodeInfo.kubeletVersion`.
    pub kubelet_version: Version,
    /// `status.nodeInfo.kernelVersion`.
    pub kernel_version: Version,
    /// `status.nodeInfo.containerRuntimeVersion`.
    pub container_runtime_version: Version,
    /// `status.nodeInfo.osImage`.
    pub os_image: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Test {
    In(Vec<String>),
    NotIn(Vec<String>),
    Exists,
    DoesNotExist,
    Gt(i64),
    Lt(i64),
}

/// A test of one label, with Kubernetes' meaning.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Requirement {
    key: String,
    test: Test,
}

impl Requirement {
    /// One entry of `matchLabels`.
    pub fn equals(key: &str, value: &str) -> Self {
        Self { key: key.into(), test: Test::In(vec![value.into()]) }
    }

    /// One entry of `matchExpressions`.
    pub fn new(key: &str, operator: &str, values: &[String]) -> Result<Self, Invalid> {
        let needs = |what: &str| Invalid(format!("the operator {operator} takes {what}"));
        let some = || (!values.is_empty()).then(|| values.to_vec()).ok_or(needs("some values"));
        let none = |test| values.is_empty().then_some(test).ok_or(needs("no values"));
        let number = || match values {
            [value] => value.parse().map_err(|_| needs("a whole number")),
            _ => Err(needs("exactly one value")),
        };
        let test = match operator.to_ascii_lowercase().as_str() {
            "in" => Test::In(some()?),
            "notin" => Test::NotIn(some()?),
            "exists" => none(Test::Exists)?,
            "doesnotexist" => none(Test::DoesNotExist)?,
            "gt" => Test::Gt(number()?),
            "lt" => Test::Lt(number()?),
            _ => {
                return Err(Invalid(format!(
                    "the operator {operator:?} is none of In, NotIn, Exists, DoesNotExist, Gt and Lt"
                )));
            }
        };
        Ok(Self { key: key.into(), test })
    }

    /// Whether `labels` pass.
    pub fn matches(&self, labels: &Labels) -> bool {
        self.accepts(labels.get(&self.key).map(String::as_str))
    }

    /// Its key and values, if a node passes only with one of them.
    pub(crate) fn needed_values(&self) -> Option<(&str, &[String])> {
        match &self.test {
            Test::In(values) => Some((&self.key, values)),
            _ => None,
        }
    }

    /// Its key, and the values that it tells from all others, unless it compares numbers.
    pub(crate) fn named_values(&self) -> (&str, Option<&[String]>) {
        let values = match &self.test {
            Test::In(values) | Test::NotIn(values) => Some(&values[..]),
            Test::Exists | Test::DoesNotExist => Some(&[][..]),
            Test::Gt(_) | Test::Lt(_) => None,
        };
        (&self.key, values)
    }

    pub(crate) fn accepts(&self, value: Option<&str>) -> bool {
        let among = |values: &[String]| values.iter().any(|v| Some(v.as_str()) == value);
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match &self.test {
            Test::In(values) => among(values),
            Test::NotIn(values) => !among(values),
            Test::Exists => value.is_some(),
            Test::DoesNotExist => value.is_none(),
            Test::Gt(bound) => number().is_some_and(|n| n > *bound),
            Test::Lt(bound) => number().is_some_and(|n| n < *bound),
        }
    }
}

/// Checks a label's key by Kubernetes' rule: a key that breaks it would silently match nothing.
pub fn label_key(key: &str) -> Result<&str, Invalid> {
    let (prefix, name) = key.split_once('/').unwrap_or(("a", key));
    if crate::names::object_name(prefix).is_ok() && !name.is_empty() && label_value(name).is_ok() {
        Ok(key)
    } else {
        Err(Invalid(format!("{key:?} is not a label key such as pool or example.com/pool")))
    }
}

/// Checks a label's value by Kubernetes' rule.
pub fn label_value(value: &str) -> Result<&str, Invalid> {
    let plain = |c: char| c.is_ascii_alphanumeric();
    let well_formed = value.len() <= 63
        && value.starts_with(plain)
        && value.ends_with(plain)
        && value.chars().all(|c| plain(c) || "-_.".contains(c));
    if well_formed || value.is_empty() {
        Ok(value)
    } else {
        Err(Invalid(format!(
            "{value:?} is not a label value: use up to 63 letters and digits, \
             with '-', '_' or '.' between them"
        )))
    }
}

/// A test of a node's facts, all of whose parts must hold. The default matches every node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeSelector {
    /// `matchLabels` and `matchExpressions`.
    pub labels: Vec<Requirement>,
    /// The kubelet's version.
    pub kubelet_version: Option<Range>,
    /// The kernel's version.
    pub kernel_version: Option<Range>,
    /// The container runtime's version.
    pub container_runtime_version: Option<Range>,
    /// A glob on the operating system's name.
    pub os_image: Option<Glob>,
}

impl NodeSelector {
    /// Whether a node with these facts is selected.
    pub fn matches(&self, facts: &Facts) -> bool {
        let within = |range: &Option<Range>, v| range.as_ref().is_none_or(|r| r.contains(v));
        within(&self.kubelet_version, &facts.kubelet_version)
            && within(&self.kernel_version, &facts.kernel_version)
            && within(&self.container_runtime_version, &facts.container_runtime_version)
            && self.labels.iter().all(|requirement| requirement.matches(&facts.labels))
            && self.os_image.as_ref().is_none_or(|glob| glob.0.matches(&facts.os_image))
    }

    /// Whether it selects every node that could ever exist.
    pub fn matches_all(&self) -> bool {
        *self == Self::default()
    }
}

/// A pattern with `*` and `?`, in any letter case.
#[derive(Clone, Debug, PartialEq)]
pub struct Glob(WildMatch);

impl Glob {
    /// Any text is a pattern.
    pub fn new(pattern: &str) -> Self {
        Self(WildMatch::new_case_insensitive(pattern))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn operators_mean_what_they_do_in_kubernetes() {
        let labels = Labels::from([("pool".into(), "edge".into()), ("gen".into(), "10".into())]);
        for (key, operator, values, expected) in [
            ("pool", "In", &["core", "edge"][..], true),
            ("zone", "In", &["a"], false),
            ("pool", "NotIn", &["edge"], false),
            ("zone", "NotIn", &["a"], true),
            ("pool", "exists", &[], true),
            ("pool", "DoesNotExist", &[], false),
            ("gen", "Gt", &["9"], true),
            ("gen", "Lt", &["10"], false),
            ("pool", "Gt", &["1"], false),
        ] {
            let values: Vec<_> = values.iter().map(ToString::to_string).collect();
            let requirement = Requirement::new(key, operator, &values).unwrap();
            assert_eq!(requirement.matches(&labels), expected, "{key} {operator} {values:?}");
        }
    }

    #[test]
    fn a_glob_covers_the_whole_name() {
        let facts = Facts { os_image: "Ubuntu 24.04.1 LTS".into(), ..Facts::default() };
        let selects = |pattern| {
            NodeSelector { os_image: Some(Glob::new(pattern)), ..Default::default() }
                .matches(&facts)
        };
        assert!(selects("ubuntu 24.*"));
        assert!(!selects("Ubuntu"));
    }
}
