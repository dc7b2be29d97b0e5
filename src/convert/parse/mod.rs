//! From messages to core's types. Each error names its field.

mod filter;
mod policy;

pub use filter::{node_filter, time_bound};

use std::{collections::BTreeSet, str::FromStr};

use jiff::SignedDuration;
use lockstep_core::{
    Invalid,
    amount::{self, Amount},
    budget::{Budget, DrainPolicy, Topology},
    claim::Target,
    hand_over::{HandOver, Strategy},
    names::{DaemonSetRef, STARTUP_PREFIX, object_name},
    plan::{DaemonRules, Hotfix, PlanSpec, Rule, StartupTaint},
    policy::{OnFailure, RolloutPolicy},
    revision::RevisionRef,
    selector::{Glob, Labels, NodeSelector, Requirement, label_key, label_value},
    upgrade::UpgradeSpec,
};
use lockstep_proto::v1;

use super::{At, FieldError};

type Result<T> = std::result::Result<T, FieldError>;

const MAX_DAEMON_SETS: usize = 64;
const MAX_RULES: usize = 256;
const MAX_REQUIREMENTS: usize = 64;

/// A plan.
pub fn plan(plan: &v1::Plan, at: &At) -> Result<PlanSpec> {
    let name = at.field("name").check(object_name(&plan.name))?.into();
    let mut daemons = list(&plan.daemon_sets, at, "daemonSets", 1..=MAX_DAEMON_SETS, daemon_rules)?;
    distinct(daemons.iter().map(|daemon| &*daemon.daemon_set), at, "daemonSets")?;
    let sets: Vec<_> = daemons.iter().map(|daemon| daemon.daemon_set.clone()).collect();
    for (index, (daemon, written)) in daemons.iter_mut().zip(&plan.daemon_sets).enumerate() {
        let at = at.item("daemonSets", index);
        daemon.after = list(&written.after, &at, "after", 0..=MAX_DAEMON_SETS, |name, at| {
            let found: Vec<_> =
                sets.iter().filter(|set| ***set == **name || set.name() == name).collect();
            match found[..] {
                [set] => Ok(set.clone()),
                _ => Err(at.error(format!(
                    "{name:?} is not exactly one of this plan's {}",
                    sets.join(", ")
                ))),
            }
        })?;
    }
    let rollout = policy::rollout(plan.rollout.as_ref(), RolloutPolicy::default(), at)?;
    let startup_taint =
        plan.startup_taint.as_ref().map(|taint| startup_taint(taint, &at.field("startupTaint")));
    let spec = PlanSpec { name, daemons, rollout, startup_taint: startup_taint.transpose()? };
    match spec.circular() {
        Some(index) => {
            Err(at.item("daemonSets", index).field("after").error("it leads round in a circle"))
        }
        None => Ok(spec),
    }
}

fn startup_taint(taint: &v1::StartupTaint, at: &At) -> Result<StartupTaint> {
    let key =
        if taint.key.is_empty() { format!("{STARTUP_PREFIX}lockstep") } else { taint.key.clone() };
    let at = at.field("key");
    // Lockstep lifts it from every node that has it.
    if ["node.kubernetes.io/", "node-role.kubernetes.io/", "node.cloudprovider.kubernetes.io/"]
        .iter()
        .any(|p| key.starts_with(p))
    {
        return Err(at.error("that taint is Kubernetes' own; use a key that nothing else does"));
    }
    at.check(label_key(&key))?;
    Ok(StartupTaint { key, add_to_new_nodes: taint.add_to_new_nodes })
}

/// A node upgrade.
pub fn upgrade(upgrade: &v1::NodeUpgrade, at: &At) -> Result<UpgradeSpec> {
    let unlimited = RolloutPolicy { max_unavailable: Amount::Percent(100), ..Default::default() };
    let spec = UpgradeSpec {
        name: at.field("name").check(object_name(&upgrade.name))?.into(),
        selector: selector(upgrade.node_selector.as_ref(), at)?,
        target: target(&upgrade.target.clone().unwrap_or_default(), &at.field("target"))?,
        rollout: policy::rollout(upgrade.rollout.as_ref(), unlimited, at)?,
    };
    if spec.target == Target::default() {
        return Err(at
            .field("target")
            .error("say what the nodes become, such as {kubeletVersion: 1.34.3}"));
    }
    if spec.rollout.on_failure == OnFailure::Rollback {
        return Err(at
            .field("rollout.onFailure")
            .error("Lockstep can't undo the upgrade of a node; use Pause"));
    }
    Ok(spec)
}

/// A hotfix with no revision yet, and how it names that.
pub fn hotfix(hotfix: &v1::Hotfix, at: &At) -> Result<(Hotfix, RevisionRef)> {
    let reference = at.field("revision").check(hotfix.revision.parse())?;
    if reference == RevisionRef::Latest {
        return Err(at
            .field("revision")
            .error("a hotfix skips phases, so it names one revision, and not `latest`"));
    }
    if hotfix.reason.trim().is_empty() || hotfix.reason.len() > 4096 {
        return Err(at.field("reason").error("say why, in up to 4096 characters"));
    }
    let hotfix = Hotfix {
        name: at.field("name").check(object_name(&hotfix.name))?.into(),
        daemon_set: at.field("daemonSet").check(hotfix.daemon_set.parse())?,
        selector: selector(hotfix.node_selector.as_ref(), at)?,
        revision: Default::default(),
    };
    Ok((hotfix, reference))
}

fn daemon_rules(daemon: &v1::PlanDaemonSet, at: &At) -> Result<DaemonRules> {
    let daemon_set = DaemonSetRef::new(
        at.field("namespace").check(object_name(&daemon.namespace))?,
        at.field("name").check(object_name(&daemon.name))?,
    );
    let strategies = [
        ("Recreate", Strategy::Recreate),
        ("Surge", Strategy::Surge),
        ("InPlace", Strategy::InPlace),
    ];
    let hand_over = HandOver {
        strategy: choice(&daemon.strategy, &strategies, &at.field("strategy"))?,
        stops_during_claim: choice(
            &daemon.during_claim,
            &[("Run", false), ("Stop", true)],
            &at.field("duringClaim"),
        )?,
        pre_pull: daemon.pre_pull,
        drain_node: daemon.drain_node,
    };
    if hand_over.strategy == Strategy::Surge && hand_over.stops_during_claim {
        return Err(at
            .field("duringClaim")
            .error("Surge never leaves a node without the daemon, and Stop does; choose one"));
    }
    let mut rules = list(&daemon.rules, at, "rules", 1..=MAX_RULES, |rule, at| {
        Ok(Rule {
            name: text(&rule.name, 63, &at.field("name"))?.into(),
            selector: selector(rule.node_selector.as_ref(), at)?,
            revision: at.field("revision").check(rule.revision.parse())?,
        })
    })?;
    for (index, rule) in rules.iter_mut().enumerate().filter(|(_, rule)| rule.name.is_empty()) {
        rule.name = format!("rules[{index}]");
    }
    distinct(rules.iter().map(|rule| rule.name.as_str()), at, "rules")?;
    Ok(DaemonRules { daemon_set, rules: rules.into(), after: vec![], hand_over })
}

fn topology(topology: &v1::Topology, at: &At) -> Result<Topology> {
    let max_per_domain = optional(&topology.max_per_domain, at, "maxPerDomain")?;
    if topology.max_domains.is_none() && max_per_domain.is_none() {
        return Err(at.error("it limits nothing; give `maxDomains`, `maxPerDomain` or both"));
    }
    let key = at.field("key").check(label_key(&topology.key))?.into();
    Ok(Topology { key, max_domains: topology.max_domains, max_per_domain })
}

/// A budget.
pub fn budget(budget: &v1::Budget, at: &At) -> Result<Budget> {
    let default = Budget::default();
    let drain = budget.drain.clone().unwrap_or_default();
    Ok(Budget {
        name: at.field("name").check(object_name(&budget.name))?.into(),
        selector: selector(budget.node_selector.as_ref(), at)?,
        max_disrupted: optional(&budget.max_disrupted, at, "maxDisrupted")?
            .unwrap_or(default.max_disrupted),
        max_down: optional(&budget.max_down, at, "maxDown")?.unwrap_or(default.max_down),
        topology: budget
            .topology
            .as_ref()
            .map(|t| topology(t, &at.field("topology")))
            .transpose()?,
        windows: policy::windows(&budget.windows, at)?,
        drain: DrainPolicy {
            timeout: duration(&drain.timeout, at, "drain.timeout")?
                .unwrap_or(default.drain.timeout),
            delete_empty_dir_data: drain.delete_empty_dir_data,
            force: drain.force,
        },
    })
}

/// The `nodeSelector` of the message at `at`.
fn selector(selector: Option<&v1::NodeSelector>, at: &At) -> Result<NodeSelector> {
    let Some(selector) = selector else { return Ok(NodeSelector::default()) };
    let at = &at.field("nodeSelector");
    let expressions = &selector.match_expressions;
    let mut requirements =
        list(expressions, at, "matchExpressions", 0..=MAX_REQUIREMENTS, |e, at| {
            at.field("key").check(label_key(&e.key))?;
            for (index, value) in e.values.iter().enumerate() {
                at.item("values", index).check(label_value(value))?;
            }
            at.check(Requirement::new(&e.key, &e.operator, &e.values))
        })?;
    let equal = labels(&selector.match_labels, &at.field("matchLabels"))?;
    requirements.extend(equal.iter().map(|(key, value)| Requirement::equals(key, value)));
    let os_image = text(&selector.os_image, 253, &at.field("osImage"))?;
    Ok(NodeSelector {
        labels: requirements,
        kubelet_version: optional(&selector.kubelet_version, at, "kubeletVersion")?,
        kernel_version: optional(&selector.kernel_version, at, "kernelVersion")?,
        container_runtime_version: optional(
            &selector.container_runtime_version,
            at,
            "containerRuntimeVersion",
        )?,
        os_image: (!os_image.is_empty()).then(|| Glob::new(os_image)),
    })
}

/// A claim's target.
pub fn target(target: &v1::Target, at: &At) -> Result<Target> {
    let os_image = text(&target.os_image, 253, &at.field("osImage"))?;
    Ok(Target {
        kubelet_version: optional(&target.kubelet_version, at, "kubeletVersion")?,
        kernel_version: optional(&target.kernel_version, at, "kernelVersion")?,
        container_runtime_version: optional(
            &target.container_runtime_version,
            at,
            "containerRuntimeVersion",
        )?,
        os_image: (!os_image.is_empty()).then(|| os_image.into()),
        labels: labels(&target.labels, &at.field("labels"))?.clone(),
        reboot: target.reboot,
    })
}

/// One line of a user's own words.
pub fn text<'a>(text: &'a str, limit: usize, at: &At) -> Result<&'a str> {
    if text.chars().count() > limit {
        Err(at.error(format!("it has more than {limit} characters")))
    } else if text.contains(char::is_control) {
        Err(at.error("it holds a line break or another control character"))
    } else {
        Ok(text.trim())
    }
}

fn labels<'a>(labels: &'a Labels, at: &At) -> Result<&'a Labels> {
    if labels.len() > MAX_REQUIREMENTS {
        return Err(at.error(format!("it has more than {MAX_REQUIREMENTS} labels")));
    }
    for (key, value) in labels {
        at.check(label_key(key).and(label_value(value)))?;
    }
    Ok(labels)
}

/// One of some words, in any letter case. The first is the default.
fn choice<T: Copy>(text: &str, words: &[(&str, T)], at: &At) -> Result<T> {
    let found =
        words.iter().find(|(word, _)| text.is_empty() || word.eq_ignore_ascii_case(text.trim()));
    found.map(|(_, value)| *value).ok_or_else(|| {
        let known: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        at.error(format!("{text:?} is none of {}", known.join(", ")))
    })
}

fn optional<T: FromStr<Err = Invalid>>(text: &str, at: &At, field: &str) -> Result<Option<T>> {
    (!text.is_empty()).then(|| at.field(field).check(text.parse())).transpose()
}

fn duration(text: &str, at: &At, field: &str) -> Result<Option<SignedDuration>> {
    (!text.is_empty()).then(|| at.field(field).check(amount::duration(text))).transpose()
}

fn list<M, T>(
    items: &[M],
    at: &At,
    field: &str,
    length: std::ops::RangeInclusive<usize>,
    parse: impl Fn(&M, &At) -> Result<T>,
) -> Result<Vec<T>> {
    if !length.contains(&items.len()) {
        let (least, most, found) = (length.start(), length.end(), items.len());
        return Err(at
            .field(field)
            .error(format!("it needs {least} to {most} entries, not {found}")));
    }
    items.iter().enumerate().map(|(index, item)| parse(item, &at.item(field, index))).collect()
}

fn distinct<'a>(names: impl Iterator<Item = &'a str>, at: &At, field: &str) -> Result<()> {
    let mut seen = BTreeSet::new();
    match names.enumerate().find(|(_, name)| !seen.insert(*name)) {
        Some((index, name)) => Err(at.item(field, index).error(format!("{name} is listed twice"))),
        None => Ok(()),
    }
}
