//! What a node runs, and why.

use lockstep_proto::v1;

/// Whether its pod runs the planned revision.
pub fn as_planned(daemon: &v1::Daemon) -> bool {
    !daemon.pod.is_empty() && daemon.running_revision == daemon.planned_revision
}

/// What a node runs of one daemon.
pub fn runs(daemon: &v1::Daemon) -> String {
    let v1::Daemon { pod, running_revision: revision, .. } = daemon;
    if pod.is_empty() {
        return "It has no pod here.".to_owned();
    } else if revision.is_empty() {
        return format!("Pod {pod} is gated, and runs nothing.");
    }
    let ready = if daemon.ready { "ready" } else { "not ready" };
    let images = daemon.running_images.join(", ");
    format!("Pod {pod} runs revision {revision} ({images}), and is {ready}.")
}

/// What it should run, and by which rule.
pub fn planned(daemon: &v1::Daemon) -> String {
    let v1::Daemon { plan, version, rule, planned_revision, .. } = daemon;
    let revision = if as_planned(daemon) { "that revision" } else { planned_revision };
    if planned_revision.is_empty() {
        format!("Plan {plan}, version {version}, has no revision for this node.")
    } else if rule.is_empty() {
        format!("It keeps {revision}, which it ran before plan {plan}.")
    } else {
        format!("Rule {rule} of plan {plan}, version {version}, gives it {revision}.")
    }
}

/// Every state that a node can be in, the most urgent first.
pub fn node_states() -> impl Iterator<Item = v1::NodeState> {
    (1..).map_while(|number| v1::NodeState::try_from(number).ok())
}

/// Images without their registry and path, which rarely differ between revisions.
pub fn short_images<'a>(images: impl IntoIterator<Item = &'a String>, between: &str) -> String {
    let names = images.into_iter().filter_map(|image| image.rsplit('/').next());
    names.collect::<Vec<_>>().join(between)
}
