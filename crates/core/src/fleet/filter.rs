//! Picking nodes out of a fleet.

use std::sync::Arc;

use super::{NodeState, Running, Seen};
use crate::{
    Invalid,
    names::{DaemonSetRef, NodeName, PlanName},
    selector::{Facts, NodeSelector, Requirement, label_key, label_value},
};

const LONGEST_SELECTOR: usize = 4096;

/// What a filter can ask of a node, beyond its name and its facts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Glance {
    state: NodeState,
    codes: Vec<&'static str>,
    daemons: Arc<[Running]>,
}

impl Seen<'_> {
    /// What filters test of it.
    pub fn glance(&self) -> Glance {
        Glance {
            state: self.state(),
            codes: self.causes().map(|reason| (&*reason).into()).collect(),
            daemons: self.portrait.daemons.clone(),
        }
    }
}

/// Which nodes to show. All that is given must hold, and the default passes every node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeFilter {
    /// A part of its name.
    pub name_contains: String,
    /// Its facts.
    pub selector: NodeSelector,
    /// Any of these, if there are some.
    pub states: Vec<NodeState>,
    /// The code of one of its causes, in any letter case.
    pub reason: Option<String>,
    /// The plan of one of its daemons.
    pub plan: Option<PlanName>,
    /// That daemon.
    pub daemon_set: Option<DaemonSetRef>,
    /// What that daemon runs.
    pub revision: Option<String>,
}

impl NodeFilter {
    /// Whether a node's name and facts pass.
    pub fn selects(&self, name: &NodeName, facts: &Facts) -> bool {
        name.contains(&self.name_contains) && self.selector.matches(facts)
    }

    /// Whether the rest of it does.
    pub fn accepts(&self, Glance { state, codes, daemons }: &Glance) -> bool {
        let asks_of_daemon =
            self.plan.is_some() || self.daemon_set.is_some() || self.revision.is_some();
        let is_wanted = |Running { plan, daemon_set, revision }: &Running| {
            self.plan.as_ref().is_none_or(|wanted| wanted == plan)
                && self.daemon_set.as_ref().is_none_or(|wanted| wanted == daemon_set)
                && (self.revision.is_none() || self.revision.as_deref() == revision.as_deref())
        };
        let has_code = |wanted: &String| codes.iter().any(|code| code.eq_ignore_ascii_case(wanted));
        (self.states.is_empty() || self.states.contains(state))
            && self.reason.as_ref().is_none_or(has_code)
            && (!asks_of_daemon || daemons.iter().any(is_wanted))
    }
}

/// Reads a label selector as `kubectl get -l` takes it.
pub fn label_selector(text: &str) -> Result<Vec<Requirement>, Invalid> {
    if text.len() > LONGEST_SELECTOR {
        return Err(Invalid(format!("a selector has at most {LONGEST_SELECTOR} characters")));
    } else if text.trim().is_empty() {
        return Ok(Vec::new());
    }
    let mut in_list = false;
    let terms = text.split(|character| {
        in_list = character == '(' || in_list && character != ')';
        character == ',' && !in_list
    });
    terms.map(|term| requirement(term.trim())).collect::<Result<_, _>>().map_err(|cause| {
        Invalid(format!("{cause}. Write it like \"pool=edge,zone in (a,b),!spot\""))
    })
}

fn requirement(term: &str) -> Result<Requirement, Invalid> {
    const SIGNS: [(&str, &str); 5] =
        [("!=", "NotIn"), ("==", "In"), ("=", "In"), (">", "Gt"), ("<", "Lt")];
    if let Some(key) = term.strip_prefix('!') {
        return Requirement::new(label_key(key.trim())?, "DoesNotExist", &[]);
    }
    let key_ends = term.find(|c: char| c.is_whitespace() || "!=<>(".contains(c));
    let (key, test) = term.split_at(key_ends.unwrap_or(term.len()));
    let (key, test) = (label_key(key)?, test.trim());
    let signed = SIGNS.iter().find_map(|(sign, name)| Some((*name, test.strip_prefix(sign)?)));
    let listed = test.strip_suffix(')').and_then(|test| test.split_once('('));
    let (operator, values) = match (signed, listed) {
        _ if test.is_empty() => ("Exists", vec![]),
        (Some((operator, value)), _) => (operator, vec![value]),
        (_, Some((word, list))) if matches!(word.trim(), "in" | "notin") => {
            (word.trim(), list.split(',').collect())
        }
        _ => return Err(Invalid(format!("{term:?} has no operator such as =, != or in (...)"))),
    };
    let values = values.into_iter().map(|value| label_value(value.trim()).map(str::to_owned));
    Requirement::new(key, operator, &values.collect::<Result<Vec<_>, _>>()?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::selector::Labels;

    #[test]
    fn a_selector_means_what_it_does_to_kubectl() {
        let labels = [("pool", "edge"), ("example.com/gen", "10"), ("blank", "")];
        let labels = Labels::from(labels.map(|(key, value)| (key.into(), value.into())));
        for (text, expected) in [
            ("", true),
            ("pool=edge", true),
            (" pool == edge , example.com/gen>9", true),
            ("pool=edge,example.com/gen<10", false),
            ("pool!=edge", false),
            ("zone!=a", true),
            ("pool in (core, edge),blank", true),
            ("pool in(core)", false),
            ("pool notin (core,edge)", false),
            ("zone notin (a),! zone", true),
            ("!pool", false),
            ("blank=", true),
            ("zone=", false),
        ] {
            let passes = label_selector(text).unwrap().iter().all(|test| test.matches(&labels));
            assert_eq!(passes, expected, "{text}");
        }
    }

    #[test]
    fn a_malformed_selector_is_refused() {
        for text in ["a,", "=a", "a=b c", "a in b", "a in (b", "a has (b)", "!a=b", "a>b", "é=1"] {
            assert!(label_selector(text).is_err(), "{text}");
        }
    }
}
