//! Rollouts.

use lockstep_proto::v1;

use super::{About, View};
use crate::{
    cli::{Result, output::Page},
    words::{
        self,
        rollouts::{phase, present_phase, progress, reach, time_left, waiting, waiting_codes},
    },
};

impl View for v1::Rollout {
    fn key(&self) -> String {
        self.name.clone()
    }

    fn header(&self) -> &'static [&'static str] {
        &["NAME", "VERSION", "STATE", "PHASE", "DONE", "SLOTS", "AGE", "WAITING"]
    }

    fn row(&self) -> Vec<String> {
        vec![
            self.name.clone(),
            self.version.to_string(),
            words::name(self.state()),
            present_phase(self).map_or_default(|(_, phase)| phase.name.clone()),
            format!("{}/{}", self.done, self.nodes),
            format!("{}/{}", self.slots, self.slot_limit),
            words::age(self.start_time),
            waiting_codes(self),
        ]
    }

    fn page(&self) -> Result<Page> {
        let approvals = self.phases.iter().flat_map(|phase| {
            phase.approvals.iter().map(|approval| signed_row(&phase.name, approval))
        });
        let set_aside = self.set_aside.iter().map(|(node, order)| signed_row(node, order));
        let page = Page::default()
            .field("Rollout", &self.name)
            .field("Of", if self.node_upgrade { "a node upgrade" } else { "a plan" })
            .field("Version", self.version)
            .field("State", words::name(self.state()))
            .field("Phase", phase(self).unwrap_or_default())
            .field("Cause", &self.cause)
            .field("Started", words::moment(self.start_time))
            .field("Finished", words::moment(self.finish_time))
            .field("Progress", progress(self))
            .field("Slots", format!("{} of {} in use", self.slots, self.slot_limit))
            .field("Time left", time_left(self).unwrap_or_default())
            .table("Phases", &PHASE_HEADER, self.phases.iter().map(phase_row))
            .table("Approvals", &["PHASE", "BY", "WHEN", "COMMENT"], approvals)
            .section("Waiting", waiting(self))
            .table(
                "Unavailable pods",
                &["CAUSE", "COUNT", "NODES"],
                self.unavailable.iter().map(unavailable_row),
            )
            .section("Warnings", self.warnings.iter().map(words::reason))
            .table("Set aside", &["NODE", "BY", "WHEN", "REASON"], set_aside);
        Ok(self.changes.iter().fold(page, with_change))
    }

    fn history(&self) -> Option<About> {
        Some(About::Subject(format!("plan/{}", self.name)))
    }
}

const PHASE_HEADER: [&str; 7] = ["PHASE", "STATE", "NODES", "UP TO", "APPROVALS", "SOAK", "CHECKS"];

fn phase_row(phase: &v1::PhaseStatus) -> Vec<String> {
    let approvals = match phase.approvals_needed {
        0 => String::new(),
        needed => format!("{}/{needed}", phase.approvals.len()),
    };
    vec![
        phase.name.clone(),
        words::name(phase.state()),
        phase.nodes.to_string(),
        phase.up_to.map_or_default(|limit| limit.to_string()),
        approvals,
        words::span(phase.soak),
        phase.checks.join(","),
    ]
}

fn signed_row(subject: &str, signature: &v1::Signature) -> Vec<String> {
    let v1::Signature { by, time, comment } = signature.clone();
    vec![subject.to_owned(), by, words::moment(time), comment]
}

fn unavailable_row(group: &v1::Unavailable) -> Vec<String> {
    let names = words::some_of(&group.nodes, group.count as usize);
    vec![words::name(group.cause()), group.count.to_string(), names]
}

fn with_change(page: Page, change: &v1::RevisionChange) -> Page {
    let title = format!("Change of {}, {}", change.daemon_set, reach(change));
    page.section(&title, change.diff.lines().map(str::to_owned))
}
