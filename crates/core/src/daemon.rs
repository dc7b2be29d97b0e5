//! One managed DaemonSet on one node: what is planned beside what runs.

use jiff::Timestamp;

use crate::{
    Reason, State,
    hand_over::{HandOver, Strategy, shared_host_port},
    names::{ClaimId, DaemonSetRef, NodeName},
    observed::{DaemonSet, Health, Node, Pod},
    placement::Fit,
    plan::{Charge, Plan, Planned, Slot},
    revision::{Catalog, Revision},
};

/// A DaemonSet that belongs on a node.
#[derive(Clone, Copy, Debug)]
pub struct Daemon<'a> {
    /// Its plan.
    pub plan: &'a Plan,
    /// The DaemonSet.
    pub set: &'a DaemonSet,
    /// Its revisions.
    pub catalog: &'a Catalog,
    /// The node.
    pub node: &'a Node,
    /// What the plan gives the node.
    pub planned: Planned<'a>,
    /// Its pods there: one, most of the time.
    pub pods: &'a [Pod],
    /// How they are replaced.
    pub hand_over: HandOver,
    /// The claim for whose sake it is off.
    pub stopped_by: Option<ClaimId>,
    fit: Fit<'a>,
}

impl State {
    /// The managed DaemonSets that belong on `node`, as they are planned for it now.
    pub fn all_daemons<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = Daemon<'a>> {
        let plans = self.stored.plans.values();
        plans.flat_map(move |plan| self.daemons(plan, node, plan.followed(&node.name)))
    }

    /// The nodes that were set aside in the plan with this name, and kept an old pod.
    pub fn kept_aside(&self, name: &str) -> Vec<NodeName> {
        let Some(plan) = self.stored.plans.get(name) else { return vec![] };
        let aside = plan.slots.iter().filter(|(_, slot)| slot.charge == Charge::Aside);
        let has_kept = |node: &&Node| {
            self.daemons(plan, node, plan.followed(&node.name)).any(|d| d.stale().count() > 0)
        };
        let nodes = aside.filter_map(|(node, _)| self.nodes.get(node)).filter(has_kept);
        nodes.map(|node| node.name.clone()).collect()
    }

    /// The DaemonSets of `plan` that belong on `node`, as they are if it follows `version`.
    pub fn daemons<'a>(
        &'a self,
        plan: &'a Plan,
        node: &'a Node,
        version: u32,
    ) -> impl Iterator<Item = Daemon<'a>> {
        plan.members.keys().filter_map(move |name| self.daemon(plan, name, node, version))
    }

    /// One of those, if it belongs there.
    pub(crate) fn daemon<'a>(
        &'a self,
        plan: &'a Plan,
        name: &DaemonSetRef,
        node: &'a Node,
        version: u32,
    ) -> Option<Daemon<'a>> {
        let set = self.daemon_sets.get(name)?;
        let (pods, fit) = (self.pods(name, &node.name), set.placement.fit(node));
        belongs(fit, pods).then(|| Daemon {
            plan,
            set,
            catalog: self.catalog(name),
            node,
            planned: plan.planned(name, &node.name, &node.facts, version),
            pods,
            hand_over: plan.newest.spec.rules(name).map_or_default(|it| it.hand_over),
            stopped_by: self.stopped_by(plan, name, &node.name),
            fit,
        })
    }
}

/// A node that has just come back keeps its `not-ready` taint for a moment, and lacks its daemon
/// all the same.
pub(crate) fn belongs(fit: Fit<'_>, pods: &[Pod]) -> bool {
    match fit {
        Fit::Runs => true,
        Fit::Blocked(taint) => taint.is_transient() || !pods.is_empty(),
        Fit::Excluded => false,
    }
}

impl<'a> Daemon<'a> {
    /// The revision of a new pod, or why that pod would be gated.
    pub fn revision(&self) -> Result<&'a Revision, Reason> {
        crate::admit::revision_for(self.plan, self.set, self.catalog, self.planned, self.stopped_by)
    }

    /// Whether `pod` runs something other than what a rule gives the node.
    pub fn is_stale(&self, pod: &Pod) -> bool {
        let Some(revision) = self.planned.enforced() else { return false };
        pod.is_live() && !self.catalog.get(revision).is_some_and(|r| r.runs_in(pod))
    }

    /// The pods to replace.
    pub fn stale(&self) -> impl Iterator<Item = &'a Pod> + use<'a> {
        let daemon = *self;
        self.pods.iter().filter(move |pod| daemon.is_stale(pod))
    }

    /// What it is under the newest version, if moving the node there changes its pod.
    pub(crate) fn change(&self, slot: Option<&Slot>) -> Option<Self> {
        let (plan, node) = (self.plan, self.node);
        let planned = plan.planned(&self.set.name, &node.name, &node.facts, plan.number());
        let next = Self { planned, ..*self };
        let differs = planned.enforced().is_some_and(|id| Some(id) != self.planned.revision());
        // A pod that is stale under both versions is replaced whether the node moves or not.
        let is_new_work = differs || planned.enforced() != self.planned.enforced();
        // It has a slot to give back, or to try again with, and can't wait for the last phase.
        let is_given_up = slot.is_some_and(|slot| self.is_given_up(slot));
        let awaits_drain =
            || self.hand_over.drain_node && slot.is_some_and(|s| self.stale().any(|p| s.dooms(p)));
        let changes = is_new_work && next.stale().count() > 0
            || differs && !self.pods.iter().any(Pod::is_live)
            || planned.enforced().is_some() && is_given_up
            || differs && awaits_drain();
        changes.then_some(next)
    }

    /// Whether its pod goes before the next one comes, and that asks for exactly as much.
    pub(crate) fn frees_its_share(&self) -> bool {
        let asks = |revision: &'a Revision| crate::template::demands(&revision.template.json);
        let next = self.revision().ok().map(asks);
        self.hand_over.strategy != Strategy::Surge
            && self
                .pods
                .iter()
                .filter(|pod| pod.is_live())
                .any(|pod| self.catalog.of(pod).map(asks) == next)
    }

    /// Whether its planned revision failed on this node, in time to keep the old pod.
    pub(crate) fn is_given_up(&self, slot: &Slot) -> bool {
        let mut revisions = slot.given_up.iter().flat_map(|given_up| &given_up.revisions);
        let is_coming_back =
            || slot.came_from.contains_key(&self.set.name) && !self.pods.iter().any(Pod::is_live);
        revisions.any(|id| Some(id) == self.planned.revision())
            && (self.stale().count() > 0 || is_coming_back())
    }

    /// Whether it runs what the rules of `version` give the node's present facts.
    pub(crate) fn runs_as_in(&self, version: u32) -> bool {
        let (set, node) = (&self.set.name, self.node);
        let planned = self.plan.by_rules(set, &node.name, &node.facts, version).revision();
        let revision = planned.and_then(|id| self.catalog.get(id));
        revision.is_some_and(|it| self.pods.iter().any(|pod| pod.is_live() && it.runs_in(pod)))
    }

    /// Whether its old pod still suits the node, and has to go only for a new version or a hotfix.
    pub(crate) fn still_suits(&self, slot: &Slot) -> bool {
        slot.came_from.get(&self.set.name).is_some_and(|&version| self.runs_as_in(version))
    }

    /// Whether the controller owes the node a pod.
    pub fn is_missing(&self) -> bool {
        self.pods.iter().all(|pod| pod.lent) && self.fit == Fit::Runs
    }

    /// The revision of its next pod, if such a pod would be created and scheduled on this node.
    pub(crate) fn successor(&self) -> Result<&'a Revision, Reason> {
        let daemon_set = self.set.name.clone();
        if let Fit::Blocked(taint) = self.fit {
            return Err(Reason::Tainted { daemon_set, taint: taint.key.clone() });
        }
        let revision = self.revision()?;
        let surging = self.stale().filter(|_| self.hand_over.strategy == Strategy::Surge);
        let mut running = surging.filter_map(|pod| self.catalog.of(pod));
        if let Some(port) =
            running.find_map(|old| shared_host_port(&old.template.json, &revision.template.json))
        {
            return Err(Reason::HostPortShared { daemon_set, port });
        }
        let cause = match revision
            .template
            .placement
            .fit_when_swapped(self.node, self.plan.startup_key())
        {
            Fit::Runs => return Ok(revision),
            Fit::Blocked(taint) => format!("it does not tolerate the taint {}", taint.key),
            Fit::Excluded => "its nodeSelector does not match".into(),
        };
        Err(Reason::RevisionDoesntFit { daemon_set, revision: revision.name().into(), cause })
    }

    /// The ready pod that is as planned and will stay, or what is amiss.
    pub(crate) fn serving(&self, slot: Option<&Slot>) -> Result<&'a Pod, String> {
        let mut running = self.pods.iter().filter(|pod| pod.health != Health::Finished);
        let pod = match (running.next(), running.next(), self.fit) {
            (Some(pod), None, _) => pod,
            (Some(a), Some(b), _) => {
                let (old, new) = if b.lent { (b, a) } else { (a, b) };
                return Err(format!("pod {} is there beside {}", new.name, old.name));
            }
            (None, _, Fit::Blocked(taint)) => {
                return Err(format!("it gets no pod while the node has the taint {}", taint.key));
            }
            (None, ..) => return Err("its controller has not created a pod yet".into()),
        };
        let state = match &pod.health {
            Health::Terminating => "is terminating".into(),
            _ if pod.lent || slot.is_some_and(|slot| slot.dooms(pod)) => "is being replaced".into(),
            _ if self.is_stale(pod) => {
                format!("runs {}, which is not planned for the node", self.catalog.name_of(pod))
            }
            Health::Ready(_) => return Ok(pod),
            Health::Gated => "is gated".into(),
            Health::Unscheduled(None) => "is not scheduled".into(),
            Health::Unscheduled(Some(why)) => format!("is not scheduled: {why}"),
            Health::Failing(why) => format!("is failing: {why}"),
            Health::Starting | Health::Finished => "is not ready".into(),
        };
        Err(format!("pod {} {state}", pod.name))
    }

    /// When a ready pod has been so for `minReadySeconds`.
    pub(crate) fn available_at(&self, pod: &Pod) -> Timestamp {
        pod.seen_since + self.set.min_ready
    }

    /// The failure of a pod that is as planned.
    pub(crate) fn failure(&self, slot: Option<&Slot>) -> Option<Reason> {
        self.planned_pods(slot).find_map(|pod| match &pod.health {
            Health::Failing(cause) => Some(self.failing(pod, cause.clone())),
            _ => None,
        })
    }

    /// Its pods that are as planned, and will stay.
    pub(crate) fn planned_pods(&self, slot: Option<&Slot>) -> impl Iterator<Item = &'a Pod> {
        let stays =
            move |pod: &&Pod| !slot.is_some_and(|slot| slot.dooms(pod)) && !self.is_stale(pod);
        self.pods.iter().filter(stays)
    }

    pub(crate) fn failing(&self, pod: &Pod, cause: std::sync::Arc<str>) -> Reason {
        let (daemon_set, node) = (self.set.name.clone(), self.node.name.clone());
        Reason::PodFailing { daemon_set, node, pod: pod.name.clone(), cause }
    }
}
