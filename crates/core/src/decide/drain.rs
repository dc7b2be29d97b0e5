//! Which pods leave a claimed node, by the rules of `kubectl drain`.

use super::Pass;
use crate::{
    Reason, action::Action, budget::DrainPolicy, claim::Claim, names::DaemonSetRef,
    observed::Workload, reason::some_of,
};

impl Pass<'_> {
    /// Evicts what has to leave the claim's node, and says what is still there.
    pub(super) fn drain(&mut self, claim: &Claim, policy: DrainPolicy) -> Vec<Reason> {
        let watch = Action::WatchWorkloads { claim: claim.id, node: claim.node.clone() };
        let failure = self.request(watch);
        let evidence = self.state.evidence.get(&claim.id);
        let Some(pods) = evidence.and_then(|evidence| evidence.workloads.as_ref()) else {
            return vec![failure.unwrap_or(Reason::Evicting { pods: "not listed yet".into() })];
        };
        let leaving: Vec<_> = pods.iter().filter(|pod| !self.stays(pod)).collect();
        // As kubectl does, evict none while one is refused: a half-drained node helps nobody.
        let mut reasons: Vec<_> = leaving.iter().filter_map(|p| needs_consent(p, policy)).collect();
        if !reasons.is_empty() || leaving.is_empty() {
            return reasons;
        }
        for pod in leaving.iter().filter(|pod| !pod.terminating) {
            let (namespace, name, uid) = (pod.namespace.clone(), pod.name.clone(), pod.uid.clone());
            if let Some(cause) = self.act(Action::Evict { claim: claim.id, namespace, name, uid }) {
                reasons.push(Reason::EvictionRefused { pod: full_name(pod), cause: cause.clone() });
            }
        }
        reasons.push(Reason::Evicting { pods: some_of(leaving.into_iter().map(full_name)) });
        reasons
    }

    /// Mirror pods stay, as do the pods of a DaemonSet that exists. So does one that has pulled
    /// images: it has finished, but would only be made again.
    fn stays(&self, pod: &Workload) -> bool {
        let exists =
            |name| self.state.daemon_sets.contains_key(&DaemonSetRef::new(&pod.namespace, name));
        let pulls = self.state.helper(&pod.uid).is_some_and(|helper| helper.pulls.is_some());
        pod.mirror || pulls || daemon_set(pod).is_some_and(exists) && !pod.finished
    }
}

fn daemon_set(pod: &Workload) -> Option<&str> {
    pod.controller.as_ref().filter(|(kind, _)| kind == "DaemonSet").map(|(_, name)| name.as_str())
}

fn needs_consent(pod: &Workload, policy: DrainPolicy) -> Option<Reason> {
    let (cause, setting) = if pod.finished || pod.terminating {
        return None;
    } else if (pod.controller.is_none() || daemon_set(pod).is_some()) && !policy.force {
        ("has no controller to bring it back", "force")
    } else if pod.empty_dir && !policy.delete_empty_dir_data {
        ("would lose the data in its emptyDir", "deleteEmptyDirData")
    } else {
        return None;
    };
    Some(Reason::NeedsConsent { pod: full_name(pod), cause: cause.into(), setting: setting.into() })
}

fn full_name(pod: &Workload) -> String {
    format!("{}/{}", pod.namespace, pod.name)
}
