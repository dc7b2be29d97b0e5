//! The executor, and what its requests do in the cluster when they land.

use std::collections::BTreeSet;

use lockstep_core::{
    Event,
    action::{Action, PodVersion, Witness},
    names::{NodeName, ResourceVersion, Uid},
    observed::{Condition, Node, Workload},
    placement::Placement,
    policy::Verdict,
};
use serde_json::json;

use crate::Sim;

/// An attempt at an action.
#[derive(Clone)]
pub struct Request {
    action: Action,
    /// The version of the webhook configuration that it read.
    webhook: u64,
}

/// An action that is listed.
pub struct Task {
    request: Request,
    is_done: bool,
    /// What a watch that it keeps has seen.
    heartbeats: Option<(Uid, u64)>,
    workloads: Option<Vec<Workload>>,
}

impl Task {
    /// The write that may still land after the task has been stopped.
    pub fn in_flight(self) -> Option<Request> {
        use Action::{
            DeletePod, Enroll, Evict, Guard, LendPod, MarkNode, PatchPod, PrePull, Publish,
            SetConditions, SparePod, Untaint,
        };
        let writes = matches!(
            self.request.action,
            DeletePod { .. }
                | Enroll { .. }
                | Evict { .. }
                | Guard { .. }
                | LendPod { .. }
                | MarkNode { .. }
                | PatchPod { .. }
                | PrePull { .. }
                | SparePod { .. }
                | Untaint { .. }
                | Publish { .. }
                | SetConditions { .. }
        );
        (writes && !self.is_done).then_some(self.request)
    }
}

impl Sim {
    /// Starts the actions that are new, and stops those that are no longer listed.
    pub fn pursue(&mut self, actions: &BTreeSet<Action>) {
        for action in actions {
            self.check_action(action);
            if !self.service.as_ref().unwrap().tasks.contains_key(action) {
                self.check_request(action);
            }
        }
        let tasks = &mut self.service.as_mut().unwrap().tasks;
        let stopped = tasks.extract_if(.., |action, _| !actions.contains(action));
        self.strays.extend(stopped.filter_map(|(_, task)| task.in_flight()));
        for action in actions {
            tasks.entry(action.clone()).or_insert_with(|| Task {
                request: Request { action: action.clone(), webhook: self.cluster.webhook.1 },
                is_done: false,
                heartbeats: None,
                workloads: None,
            });
        }
    }

    /// Gives each request this chance of landing, in any order.
    pub fn land(&mut self, percent: u32) {
        let tasks = self.service.iter().flat_map(|service| &service.tasks);
        let mut open: Vec<_> = tasks.filter(|(_, t)| !t.is_done).map(|(a, _)| a.clone()).collect();
        self.rng.shuffle(&mut open);
        for action in open {
            if self.chance(percent) {
                let mut task = self.service.as_mut().unwrap().tasks.remove(&action).unwrap();
                task.is_done = self.attempt(&mut task);
                self.service.as_mut().unwrap().tasks.insert(action, task);
            }
        }
        for stray in std::mem::take(&mut self.strays) {
            if !self.chance(percent) {
                self.strays.push(stray);
            } else if self.chance(50) {
                let before = self.cluster.version;
                self.write(&stray);
                if self.cluster.version != before {
                    tell!(self, "(that had been withdrawn)");
                    self.reached.insert("a withdrawn request that landed");
                }
            }
        }
    }

    /// One attempt, and whether it ends the task.
    fn attempt(&mut self, task: &mut Task) -> bool {
        let event = match task.request.action.clone() {
            Action::Guard { serial, .. } => {
                task.request.webhook = self.cluster.webhook.1;
                self.write(&task.request);
                Event::GuardConfirmed(serial)
            }
            Action::ReadTemplate { set, key } => {
                if self.cluster.sets[&set].template_key != key {
                    return false;
                }
                self.learn(&set, &key);
                self.reload();
                Event::TemplateRead { set, revision: (*key).into(), key }
            }
            Action::Rehearse { set, key, revision, .. } => {
                let failure = revision.starts_with("void").then(|| "forbidden".into());
                Event::Rehearsed { set, revision, key, failure }
            }
            Action::Check { plan, check, round, .. } => {
                let verdict = match self.rng.u8(..10) {
                    0 => Verdict::Failed("too many errors".into()),
                    1 => Verdict::Blocked("no answer".into()),
                    _ => Verdict::Passed,
                };
                Event::Checked { plan, check, round, verdict }
            }
            Action::AskCluster { plan, cluster, .. } => {
                Event::Upstream { plan, cluster, found: self.upstream.clone().map(Box::new) }
            }
            Action::WatchWorkloads { claim, node } => {
                let machine = self.cluster.machines.get(&node);
                let pods = machine.map_or_default(|machine| machine.workloads.clone());
                if task.workloads.replace(pods.clone()).as_ref() != Some(&pods) {
                    self.report(Event::Workloads { claim, pods });
                }
                return false;
            }
            Action::AwaitHeartbeat { claim, node } => {
                let Some(machine) = self.cluster.machines.get(&node) else { return false };
                let present = (machine.node.uid.clone(), machine.heartbeats);
                if *task.heartbeats.get_or_insert(present.clone()) == present {
                    return false;
                }
                Event::Heartbeat { claim, node }
            }
            Action::Confirm { claim, since, node, sets, witness } => {
                let pods = self.cluster.pods_on(&node).map(|daemon| &daemon.pod);
                let pods = pods.filter(|pod| {
                    witness.pods.iter().any(|named| named.uid == pod.uid)
                        || sets.contains(&pod.daemon_set) && pod.pulls.is_none()
                });
                let found = self.cluster.machines.get(&node).map(|m| Witness::new(&m.node, pods));
                if found.as_ref() != Some(&witness) {
                    self.reached.insert("evidence that was out of date");
                    return false;
                }
                Event::Confirmed { claim, since, witness }
            }
            Action::LiftTaint { key } => {
                for name in self.cluster.machines.keys().cloned().collect::<Vec<_>>() {
                    self.cluster.edit_node(&name, |node| node.taints.retain(|it| it.key != key));
                }
                Event::TaintLifted(key)
            }
            // The model's controller has no back-off.
            Action::Nudge { .. } => return true,
            // It is repeated, in case its pod is deleted before the watch has shown that.
            Action::PrePull { .. } => {
                self.write(&task.request);
                return false;
            }
            _ => return self.write(&task.request),
        };
        self.report(event);
        true
    }

    /// Makes a change in the cluster, unless it has been overtaken. False if it is refused for now.
    fn write(&mut self, request: &Request) -> bool {
        match request.action.clone() {
            Action::Guard { guard, .. } => {
                if request.webhook == self.cluster.webhook.1 {
                    tell!(self, "the webhook skips {guard:?}");
                    self.cluster.webhook = (guard, request.webhook + 1);
                }
            }
            Action::Enroll { set, plan, startup_taint, .. } => self.cluster.edit_set(&set, |set| {
                set.generation += i64::from(!set.on_delete || set.startup_taint != startup_taint);
                let tolerations =
                    startup_taint.iter().map(|key| json!({"key": key, "operator": "Exists"}));
                let tolerations: Vec<_> = tolerations.collect();
                set.placement = Placement::of(&json!({"spec": {"tolerations": tolerations}}));
                set.startup_taint = startup_taint;
                (set.on_delete, set.plan) = (true, Some(plan.to_string()));
            }),
            Action::Publish { set, json, .. } => {
                self.cluster.edit_set(&set, |set| set.published = Some(json));
            }
            Action::DeletePod(pod)
            | Action::PatchPod { pod, .. }
            | Action::LendPod { pod, .. }
            | Action::SparePod { pod, .. }
                if !self.is_current(&pod) => {}
            Action::DeletePod(PodVersion { uid, .. }) => {
                tell!(self, "Lockstep deletes {uid}");
                self.check_touch(&uid);
                self.check_successor(&uid);
                self.cluster.delete_pod(&uid);
                self.observe();
            }
            Action::PatchPod { pod, revision, hash, patch } => {
                tell!(self, "Lockstep patches {} to {revision}", pod.uid);
                self.check_touch(&pod.uid);
                self.cluster.edit_pod(&pod.uid, |daemon| daemon.patch(revision, &hash, &patch));
                self.reached.insert("a pod patched in place");
            }
            Action::LendPod { pod, .. } => {
                tell!(self, "Lockstep lends {}", pod.uid);
                self.check_touch(&pod.uid);
                self.cluster.edit_pod(&pod.uid, |daemon| daemon.pod.lent = true);
            }
            Action::SparePod { pod, patches } => {
                tell!(self, "Lockstep spares {}", pod.uid);
                self.cluster.edit_pod(&pod.uid, |daemon| {
                    (daemon.pod.lent, daemon.pod.patches) = (false, patches);
                });
            }
            Action::PrePull { set, node, images, .. } => {
                for image in images {
                    self.create_puller(set.clone(), node.clone(), image.into());
                }
            }
            Action::Untaint { node, uid, index, key } => {
                let found = self.cluster.machines.get(&node).filter(|m| m.node.uid == uid);
                if found.and_then(|m| m.node.taints.get(index)).is_none_or(|taint| taint.key != key)
                {
                    return false;
                }
                tell!(self, "Lockstep lifts the taint of {node}");
                self.cluster.edit_node(&node, |node| _ = node.taints.remove(index));
            }
            Action::MarkNode { node, resource_version, cordoned, annotations, .. } => {
                if self.patch_node(&node, &resource_version, |node| {
                    node.cordoned = cordoned;
                    for (key, value) in annotations {
                        node.annotations.remove(key);
                        node.annotations.extend(value.map(|value| (key.into(), value)));
                    }
                }) {
                    tell!(self, "Lockstep marks {node}, cordoned={cordoned}");
                    self.check_cordon(&node);
                }
            }
            Action::SetConditions { node, resource_version, conditions, .. } => {
                self.patch_node(&node, &resource_version, |node| {
                    for (kind, holds) in conditions {
                        let is_foreign = node.conditions.iter().any(|c| c.kind == kind && !c.ours);
                        assert!(!is_foreign, "harmless: another party's condition was touched");
                        node.conditions.retain(|condition| condition.kind != kind);
                        let ours = Condition { kind: kind.into(), holds, ours: true };
                        node.conditions.extend(holds.then_some(ours));
                    }
                });
            }
            Action::Evict { uid, .. } => {
                for machine in self.cluster.machines.values_mut() {
                    if let Some(pod) = machine.workloads.iter_mut().find(|pod| pod.uid == uid) {
                        pod.terminating |= !machine.protected;
                        return pod.terminating;
                    }
                }
            }
            unknown => panic!("the model does not know what this does: {unknown:?}"),
        }
        true
    }

    fn is_current(&self, pod: &PodVersion) -> bool {
        let found = self.cluster.pods.get(&pod.uid);
        found.is_some_and(|daemon| daemon.pod.resource_version == pod.resource_version)
    }

    fn patch_node(
        &mut self,
        name: &NodeName,
        version: &ResourceVersion,
        edit: impl FnOnce(&mut Node),
    ) -> bool {
        let found = self.cluster.machines.get(name);
        let is_current = found.is_some_and(|machine| machine.node.resource_version == *version);
        if is_current {
            self.cluster.edit_node(name, edit);
        }
        is_current
    }
}
