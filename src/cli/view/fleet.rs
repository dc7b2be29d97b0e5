//! Clusters, nodes and events.

use lockstep_proto::v1;

use super::{About, View};
use crate::cli::{Result, output::Page, target, words};
use crate::words::nodes::{as_planned, planned, runs, short_images};

impl View for v1::Cluster {
    fn key(&self) -> String {
        self.name.clone()
    }

    fn header(&self) -> &'static [&'static str] {
        &["NAME", "NODES", "PLANS", "CLAIMS", "PROBLEMS"]
    }

    fn row(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.nodes.to_string(),
            self.plans.to_string(),
            self.open_claims.to_string(),
            words::codes(&self.reasons),
        ]
    }

    fn page(&self) -> Result<Page> {
        Ok(Page::default()
            .field("Cluster", &self.name)
            .field("Nodes", self.nodes)
            .field("Plans", self.plans)
            .field("Open claims", self.open_claims)
            .section("Problems", self.reasons.iter().map(words::reason)))
    }

    fn history(&self) -> Option<About> {
        None
    }
}

impl View for v1::Node {
    fn key(&self) -> String {
        self.name.clone()
    }

    fn header(&self) -> &'static [&'static str] {
        &["NAME", "STATE", "STATUS", "KUBELET", "DAEMONS", "IMAGES", "CLAIM", "WAITING"]
    }

    fn row(&self) -> Vec<String> {
        let good = self.daemons.iter().filter(|daemon| daemon.ready && as_planned(daemon)).count();
        let images = self.daemons.iter().flat_map(|daemon| &daemon.running_images);
        let claim = self.claims.iter().map(v1::Claim::state).max();
        vec![
            self.name.clone(),
            words::name(self.state()),
            status(self),
            self.kubelet_version.clone(),
            format!("{good}/{}", self.daemons.len()),
            short_images(images, ","),
            claim.map_or_default(words::name),
            words::codes(self.reasons.iter().chain(self.claims.iter().flat_map(|c| &c.reasons))),
        ]
    }

    fn page(&self) -> Result<Page> {
        let daemons = self.daemons.iter().map(|daemon| {
            vec![
                daemon.daemon_set.clone(),
                format!("{} v{}", daemon.plan, daemon.version),
                daemon.rule.clone(),
                daemon.planned_revision.clone(),
                daemon.running_revision.clone(),
                daemon.pod.clone(),
                if daemon.ready { "yes" } else { "no" }.to_owned(),
            ]
        });
        let header = ["DAEMONSET", "PLAN", "RULE", "PLANNED", "RUNNING", "POD", "READY"];
        let claim_header = self.claims.first().map_or_default(View::header);
        Ok(Page::default()
            .field("Node", &self.name)
            .field("State", words::name(self.state()))
            .field("Status", status(self))
            .field("Kubelet", &self.kubelet_version)
            .field("Kernel", &self.kernel_version)
            .field("Runtime", &self.container_runtime_version)
            .field("OS image", &self.os_image)
            .section("Labels", self.labels.iter().map(|(key, value)| format!("{key}={value}")))
            .table("Daemons", &header, daemons)
            .table("Claims", claim_header, self.claims.iter().map(View::row))
            .section("Waiting", self.reasons.iter().map(words::reason)))
    }

    fn history(&self) -> Option<About> {
        Some(About::Node(self.name.clone()))
    }
}

fn status(node: &v1::Node) -> String {
    let ready = if node.ready { "Ready" } else { "NotReady" };
    format!("{ready}{}", if node.cordoned { ",Cordoned" } else { "" })
}

/// What a node runs, by which rule, and what it waits for, in sentences.
pub fn why(node: &v1::Node) -> Vec<String> {
    let status = status(node).replace(",Cordoned", " and cordoned");
    let mut lines =
        vec![format!("{} is {status}, on kubelet {}.", node.name, node.kubelet_version)];
    if node.daemons.is_empty() {
        lines.push("No DaemonSet that is in a plan belongs on it.".to_owned());
    }
    for daemon in &node.daemons {
        lines.extend([String::new(), daemon.daemon_set.clone()]);
        lines.extend([runs(daemon), planned(daemon)].map(|line| format!("  {line}")));
    }
    for claim in &node.claims {
        let (holder, state) = (&claim.holder, words::lowercase(claim.state()));
        lines.extend([String::new(), format!("Claim {} of {holder} is {state}.", claim.id)]);
        let target = target::describe(claim.target.as_ref());
        lines.extend((!target.is_empty()).then(|| format!("  Its target is {target}.")));
        let reasons = claim.cause.iter().chain(&claim.reasons);
        lines.extend(reasons.map(|reason| format!("  {}", words::reason(reason))));
    }
    if !node.reasons.is_empty() {
        lines.extend([String::new(), "It waits:".to_owned()]);
        lines.extend(node.reasons.iter().map(|reason| format!("  {}", words::reason(reason))));
    } else if node.claims.is_empty() {
        lines.extend([String::new(), "It waits for nothing.".to_owned()]);
    }
    lines
}

impl View for v1::Event {
    fn key(&self) -> String {
        self.id.to_string()
    }

    fn header(&self) -> &'static [&'static str] {
        &["TIME", "ACTOR", "ACTION", "SUBJECT", "NODE", "MESSAGE"]
    }

    fn row(&self) -> Vec<String> {
        let v1::Event { actor, action, subject, node, message, .. } = self.clone();
        vec![words::time(self.time), actor, action, subject, node, message]
    }

    fn page(&self) -> Result<Page> {
        Ok(Page::default()
            .field("Event", self.id)
            .field("Time", words::moment(self.time))
            .field("Actor", &self.actor)
            .field("Action", &self.action)
            .field("Subject", &self.subject)
            .field("Node", &self.node)
            .field("Message", &self.message))
    }

    fn history(&self) -> Option<About> {
        None
    }
}

/// Ends a page with the recent events of its subject.
pub fn with_events(page: Page, events: &[v1::Event]) -> Page {
    let rows = events.iter().cloned().map(|event| {
        vec![words::age(event.time), event.actor, event.action, event.node, event.message]
    });
    page.table("Recent events", &["AGE", "ACTOR", "ACTION", "NODE", "MESSAGE"], rows)
}
