//! The kinds of document.

use lockstep_proto::v1::{self, document::Kind};
use serde_json::Value;

use super::{
    About, View,
    policy::{phase_names, with_policy},
};
use crate::cli::{Result, files, output::Page, session::required, target, words};
use crate::words::policy::{selector, windows};

impl View for v1::Document {
    fn key(&self) -> String {
        match &self.kind {
            Some(Kind::Revision(revision)) => format!("{}/{}", revision.daemon_set, revision.name),
            Some(
                Kind::Plan(v1::Plan { name, .. })
                | Kind::Budget(v1::Budget { name, .. })
                | Kind::Hotfix(v1::Hotfix { name, .. })
                | Kind::NodeUpgrade(v1::NodeUpgrade { name, .. }),
            ) => name.clone(),
            None => String::new(),
        }
    }

    fn header(&self) -> &'static [&'static str] {
        match self.kind {
            Some(Kind::Plan(_)) => &["NAME", "VERSION", "RULES", "PHASES", "DAEMONSETS"],
            Some(Kind::Revision(_)) => &["DAEMONSET", "NAME", "IMAGES", "PODS", "LATEST", "AGE"],
            Some(Kind::Budget(_)) => {
                &["NAME", "NODES", "DISRUPTED", "DOWN", "DOMAINS", "WINDOW", "SELECTOR"]
            }
            Some(Kind::Hotfix(_)) => {
                &["NAME", "DAEMONSET", "REVISION", "IMAGES", "DONE", "SELECTOR"]
            }
            Some(Kind::NodeUpgrade(_)) => &["NAME", "TARGET", "PHASES", "SELECTOR"],
            None => &[],
        }
    }

    fn row(&self) -> Vec<String> {
        match &self.kind {
            Some(Kind::Plan(plan)) => plan_row(plan),
            Some(Kind::Revision(revision)) => revision_row(revision),
            Some(Kind::Budget(budget)) => budget_row(budget),
            Some(Kind::Hotfix(hotfix)) => hotfix_row(hotfix),
            Some(Kind::NodeUpgrade(upgrade)) => upgrade_row(upgrade),
            None => Vec::new(),
        }
    }

    fn page(&self) -> Result<Page> {
        match required(self.kind.as_ref())? {
            Kind::Plan(plan) => Ok(plan_page(plan)),
            Kind::Revision(revision) => revision_page(revision),
            Kind::Budget(budget) => Ok(budget_page(budget)),
            Kind::Hotfix(hotfix) => Ok(hotfix_page(hotfix)),
            Kind::NodeUpgrade(upgrade) => Ok(upgrade_page(upgrade)),
        }
    }

    fn history(&self) -> Option<About> {
        Some(About::Subject(match self.kind.as_ref()? {
            Kind::Plan(plan) => format!("plan/{}", plan.name),
            Kind::Revision(revision) => format!("revision/{}", revision.name),
            Kind::Budget(budget) => format!("budget/{}", budget.name),
            Kind::Hotfix(hotfix) => format!("hotfix/{}", hotfix.name),
            Kind::NodeUpgrade(upgrade) => format!("plan/{}", upgrade.name),
        }))
    }

    fn to_json(&self) -> Result<Value> {
        files::document_to_json(self)
    }
}

fn full_name(daemon_set: &v1::PlanDaemonSet) -> String {
    format!("{}/{}", daemon_set.namespace, daemon_set.name)
}

fn plan_row(plan: &v1::Plan) -> Vec<String> {
    vec![
        plan.name.clone(),
        plan.status.as_ref().map_or_default(|status| status.version.to_string()),
        plan.daemon_sets.iter().map(|set| set.rules.len()).sum::<usize>().to_string(),
        phase_names(plan.rollout.as_ref()),
        plan.daemon_sets.iter().map(full_name).collect::<Vec<_>>().join(","),
    ]
}

fn plan_page(plan: &v1::Plan) -> Page {
    let status = plan.status.clone().unwrap_or_default();
    let page = Page::default().field("Plan", &plan.name).field("Version", status.version);
    let page = plan.daemon_sets.iter().fold(page, |page, set| {
        let name = full_name(set);
        let mut resolved = status.rules.iter().filter(|rule| rule.daemon_set == name);
        let rows = set.rules.iter().map(|rule| {
            let resolved = resolved.next().cloned().unwrap_or_default();
            vec![
                rule.name.clone(),
                selector(rule.node_selector.as_ref()),
                rule.revision.clone(),
                resolved.revision,
                resolved.images.join(","),
                resolved.nodes.to_string(),
            ]
        });
        let after = set.after.join(" and ");
        let needs =
            [set.pre_pull.then_some("pre-pull"), set.drain_node.then_some("a drained node")];
        let needs = needs.into_iter().flatten().collect::<Vec<_>>().join(" and ");
        let title = [
            ("DaemonSet", &name),
            ("strategy", &set.strategy),
            ("of", &set.controlled_by),
            ("after", &after),
            ("with", &needs),
            ("during a claim", &set.during_claim),
        ];
        let title = title.iter().filter(|(_, value)| !value.is_empty());
        let title: Vec<_> = title.map(|(label, value)| format!("{label} {value}")).collect();
        let header = ["RULE", "SELECTOR", "ASKS FOR", "REVISION", "IMAGES", "NODES"];
        page.table(&title.join(", "), &header, rows)
    });
    with_policy(page, plan.rollout.as_ref())
}

fn revision_row(revision: &v1::Revision) -> Vec<String> {
    let status = revision.status.clone().unwrap_or_default();
    vec![
        revision.daemon_set.clone(),
        revision.name.clone(),
        status.images.join(","),
        status.pods.to_string(),
        if status.latest { "yes" } else { "no" }.to_owned(),
        words::age(status.create_time),
    ]
}

fn revision_page(revision: &v1::Revision) -> Result<Page> {
    let status = revision.status.clone().unwrap_or_default();
    let template = files::message_to_json(revision)?.get("template").cloned();
    let template = files::to_yaml(template.as_slice())?;
    Ok(Page::default()
        .field("Revision", &revision.name)
        .field("DaemonSet", &revision.daemon_set)
        .field("ID", status.id)
        .field("Also called", status.aliases.join(", "))
        .field("Hashes", status.hashes.join(", "))
        .field("Images", status.images.join(", "))
        .field("Latest", if status.latest { "yes" } else { "no" })
        .field("Pods", status.pods)
        .field("Created", words::moment(status.create_time))
        .section("Template", template.lines().map(str::to_owned)))
}

fn hotfix_row(hotfix: &v1::Hotfix) -> Vec<String> {
    let status = hotfix.status.clone().unwrap_or_default();
    vec![
        hotfix.name.clone(),
        hotfix.daemon_set.clone(),
        status.revision,
        status.images.join(","),
        format!("{}/{}", status.done, status.nodes),
        selector(hotfix.node_selector.as_ref()),
    ]
}

fn hotfix_page(hotfix: &v1::Hotfix) -> Page {
    let status = hotfix.status.clone().unwrap_or_default();
    Page::default()
        .field("Hotfix", &hotfix.name)
        .field("Reason", &hotfix.reason)
        .field("DaemonSet", &hotfix.daemon_set)
        .field("Selector", selector(hotfix.node_selector.as_ref()))
        .field("Asks for", &hotfix.revision)
        .field("Revision", status.revision)
        .field("Images", status.images.join(", "))
        .field("Nodes", format!("{} of {} run it", status.done, status.nodes))
}

fn upgrade_row(upgrade: &v1::NodeUpgrade) -> Vec<String> {
    vec![
        upgrade.name.clone(),
        target::describe(upgrade.target.as_ref()),
        phase_names(upgrade.rollout.as_ref()),
        selector(upgrade.node_selector.as_ref()),
    ]
}

fn upgrade_page(upgrade: &v1::NodeUpgrade) -> Page {
    let page = Page::default()
        .field("Node upgrade", &upgrade.name)
        .field("Selector", selector(upgrade.node_selector.as_ref()))
        .field("Target", target::describe(upgrade.target.as_ref()));
    with_policy(page, upgrade.rollout.as_ref())
        .field("Progress", format!("see `lockstep describe rollout {}`", upgrade.name))
}

fn budget_row(budget: &v1::Budget) -> Vec<String> {
    let status = budget.status.clone().unwrap_or_default();
    let domains = budget.topology.as_ref().map(|topology| match topology.max_domains {
        Some(limit) => format!("{}/{limit}", status.domains.len()),
        None => status.domains.len().to_string(),
    });
    let window = match status.open_time {
        _ if budget.windows.is_empty() => "",
        Some(_) => "closed",
        None => "open",
    };
    vec![
        budget.name.clone(),
        status.nodes.to_string(),
        format!("{}/{}", status.disrupted, status.disrupted_limit),
        format!("{}/{}", status.down, status.down_limit),
        domains.unwrap_or_default(),
        window.to_owned(),
        selector(budget.node_selector.as_ref()),
    ]
}

fn budget_page(budget: &v1::Budget) -> Page {
    let status = budget.status.clone().unwrap_or_default();
    let drain = budget.drain.clone().unwrap_or_default();
    let topology = budget.topology.clone().unwrap_or_default();
    let domains = status.domains.iter().map(|(name, n)| vec![name.clone(), n.to_string()]);
    let evicted = [
        drain.delete_empty_dir_data.then_some("pods with emptyDir data"),
        drain.force.then_some("pods with no controller"),
    ];
    Page::default()
        .field("Budget", &budget.name)
        .field("Selector", selector(budget.node_selector.as_ref()))
        .field("Nodes", status.nodes)
        .field("Max disrupted", &budget.max_disrupted)
        .field("Max down", &budget.max_down)
        .field("Disrupted", format!("{} of {} allowed", status.disrupted, status.disrupted_limit))
        .field("Down", format!("{} of {} allowed", status.down, status.down_limit))
        .field("Topology key", topology.key)
        .field("Max domains", topology.max_domains.map_or_default(|n| n.to_string()))
        .field("Max per domain", topology.max_per_domain)
        .field("Next window", words::moment(status.open_time))
        .field("Drain timeout", drain.timeout)
        .field("Also evicts", evicted.into_iter().flatten().collect::<Vec<_>>().join(", "))
        .section("Windows", windows(&budget.windows))
        .table("Domains in use", &["DOMAIN", "CLAIMED"], domains)
}
