//! The parts that several kinds of document share: phases and their checks.

use lockstep_proto::v1;

use crate::cli::output::Page;
use crate::words::policy::{selector, windows};

/// Adds what a `rollout` block says to a page.
pub(super) fn with_policy(page: Page, policy: Option<&v1::RolloutPolicy>) -> Page {
    let policy = policy.cloned().unwrap_or_default();
    let defer = policy.defer_when.unwrap_or_default();
    let signs = [("label", defer.labels), ("taint", defer.taints), ("condition", defer.conditions)];
    let signs = signs.iter().flat_map(|(kind, all)| all.iter().map(move |s| format!("{kind} {s}")));
    let checks = policy.phases.iter().flat_map(|phase| {
        phase.checks.iter().map(|check| vec![phase.name.clone(), check.name.clone(), test(check)])
    });
    let header = ["PHASE", "UP TO", "APPROVALS", "SOAK", "SELECTOR"];
    page.field("Max unavailable", policy.max_unavailable)
        .field("Progress deadline", policy.progress_deadline)
        .field("On failure", policy.on_failure)
        .field("Tolerated failures", policy.tolerated_failures)
        .field("After the cluster", policy.after.map_or_default(|after| after.cluster))
        .field("Also defers on", signs.collect::<Vec<_>>().join(", "))
        .table("Phases", &header, policy.phases.iter().map(phase_row))
        .table("Checks", &["PHASE", "CHECK", "PASSES WHEN"], checks)
        .section("Windows", windows(&policy.windows))
}

/// The names of the phases, for a table's cell.
pub(super) fn phase_names(policy: Option<&v1::RolloutPolicy>) -> String {
    let phases = policy.iter().flat_map(|policy| &policy.phases);
    phases.map(|phase| phase.name.as_str()).collect::<Vec<_>>().join(",")
}

fn phase_row(phase: &v1::Phase) -> Vec<String> {
    let v1::Phase { name, up_to, approvals, soak, node_selector, .. } = phase.clone();
    vec![name, up_to, approvals.to_string(), soak, selector(node_selector.as_ref())]
}

fn test(check: &v1::Check) -> String {
    match (&check.prometheus, &check.http) {
        (Some(v1::PrometheusCheck { url, query, min, max }), _) => {
            let bounds =
                [min.map(|n| format!("at least {n}")), max.map(|n| format!("at most {n}"))];
            let bounds = bounds.into_iter().flatten().collect::<Vec<_>>().join(" and ");
            format!("{query} is {bounds}, at {url}")
        }
        (None, Some(http)) => format!("GET {} succeeds", http.url),
        (None, None) => String::new(),
    }
}
