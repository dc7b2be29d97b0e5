//! All that decisions are made from, and the events that change it.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use jiff::Timestamp;

use crate::{
    Reason,
    action::{Action, Round, Witness},
    blindness::Blindness,
    census::{Census, count_alike},
    claim::Claim,
    conceal::concealed,
    fleet::LabelUse,
    guard::{Guard, GuardState},
    names::{ClaimId, DaemonSetRef, NodeName, PlanName, RevisionId, Uid},
    observed::{Contact, DaemonSet, Node, Pod, Workload},
    plan::Plan,
    policy::Verdict,
    replicas::{Replica, Replicas},
    revision::{Catalog, Revision},
    stored::Stored,
    upstream::Upstream,
    write::Write,
};

/// News of one kind of Kubernetes object.
#[derive(Clone, Debug, PartialEq)]
pub enum Watched<T> {
    /// The watch lost its place. Nothing is decided until a new list is complete.
    Lost,
    /// All that exist.
    Listed(Vec<T>),
    /// One was added or changed.
    Changed(T),
    /// One is gone.
    Deleted(T),
}

/// The answer to [`Action::Rehearse`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rehearsal {
    /// The key of the template that the DaemonSet had.
    pub key: Arc<str>,
    /// When it was answered.
    pub at: Timestamp,
    /// Why no pod could be made.
    pub failure: Option<String>,
}

/// Something that happened.
#[allow(missing_docs, reason = "the fields are those that each variant's comment names")]
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// All that is stored was read.
    Loaded(Box<Stored>),
    /// Postgres failed. Nothing is decided until all has been read again.
    Suspended,
    /// The API server was asked whether it is there.
    Contact(Contact),
    /// This replica has taken the lead. What it learned by acting in an earlier term is void.
    Elected,
    /// A claim was read, after its holder made or changed it.
    Claim(Box<Claim>),
    /// A write was committed.
    Committed(Write),
    /// News of nodes.
    Nodes(Watched<Node>),
    /// News of DaemonSets.
    DaemonSets(Watched<DaemonSet>),
    /// News of their pods.
    Pods(Watched<Pod>),
    /// News of Lockstep's own pods.
    Replicas(Watched<Replica>),
    /// The webhooks are about to be changed.
    GuardRequested(Guard),
    /// The request with this serial is in force.
    GuardConfirmed(u64),
    /// Someone else changed or deleted the webhook configuration.
    GuardLost,
    /// The template with this key is this revision.
    TemplateRead { set: DaemonSetRef, key: Arc<str>, revision: RevisionId },
    /// Whether a pod of this revision could be made.
    Rehearsed { set: DaemonSetRef, revision: RevisionId, key: Arc<str>, failure: Option<String> },
    /// A DaemonSet is as it was found.
    GivenBack(DaemonSetRef),
    /// No node has the taint with this key.
    TaintLifted(String),
    /// The pods on a claim's node.
    Workloads { claim: ClaimId, pods: Vec<Workload> },
    /// Those are no longer watched.
    WorkloadsUnwatched(ClaimId),
    /// The kubelet of this node sent a heartbeat while the claim was settling.
    Heartbeat { claim: ClaimId, node: NodeName },
    /// A fresh read found what was witnessed.
    Confirmed { claim: ClaimId, since: Timestamp, witness: Witness },
    /// A pod on a claim's node can never be evicted.
    EvictionImpossible { claim: ClaimId, pod: String, cause: String },
    /// What came of a check, by its position in its phase.
    Checked { plan: PlanName, check: usize, round: Round, verdict: Verdict },
    /// The newest version of this plan in another cluster, if that has one.
    Upstream { plan: PlanName, cluster: String, found: Option<Box<Upstream>> },
    /// The digest of the ConfigMap `NAMESPACE/NAME`, if it exists.
    ConfigMap { name: String, digest: Option<String> },
    /// A ConfigMap is no longer watched.
    ConfigMapUnused(String),
    /// An action is failing with this error, or no longer is.
    Attempt { action: Action, error: Option<String> },
}

/// What has been learned for one claim. A restart learns it again.
#[derive(Clone, Debug, Default)]
pub(crate) struct Evidence {
    pub workloads: Option<Vec<Workload>>,
    pub unevictable: Option<(String, String)>,
    pub heartbeat: Option<NodeName>,
    pub confirmed: Option<(Timestamp, Witness)>,
}

#[derive(Clone, Debug, Default)]
struct Pods {
    by_node: HashMap<NodeName, Vec<Pod>>,
    created: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Synced {
    stored: bool,
    nodes: bool,
    daemon_sets: bool,
    pods: bool,
}

/// What is known of one cluster.
#[derive(Clone, Debug, Default)]
pub struct State {
    /// What Postgres holds.
    pub stored: Stored,
    /// The nodes.
    pub nodes: BTreeMap<NodeName, Node>,
    /// The DaemonSets, managed or not.
    pub daemon_sets: BTreeMap<DaemonSetRef, DaemonSet>,
    /// The webhooks.
    pub guard: GuardState,
    pods: BTreeMap<DaemonSetRef, Pods>,
    /// The pods that are lent or pull images, which must never be forgotten.
    helpers: BTreeMap<Uid, Pod>,
    pub(crate) census: Census,
    pub(crate) label_use: LabelUse,
    synced: Synced,
    /// The key of each template that has been read, and the revision that it is.
    pub templates: BTreeMap<DaemonSetRef, (Arc<str>, RevisionId)>,
    pub(crate) rehearsals: BTreeMap<(DaemonSetRef, RevisionId), Rehearsal>,
    pub(crate) replicas: Replicas,
    pub(crate) given_back: BTreeSet<DaemonSetRef>,
    pub(crate) lifted_taint: Option<String>,
    pub(crate) evidence: BTreeMap<ClaimId, Evidence>,
    pub(crate) checks: BTreeMap<(PlanName, usize), (Round, Timestamp, Verdict)>,
    pub(crate) upstreams: BTreeMap<(PlanName, String), (Timestamp, Option<Upstream>)>,
    pub(crate) config_maps: BTreeMap<String, Option<String>>,
    pub(crate) blindness: Blindness,
    is_suspended: bool,
    contact: Contact,
    was_synced: bool,
    pub(crate) failures: BTreeMap<Action, String>,
}

impl State {
    /// Whether everything has been read in full.
    pub fn is_synced(&self) -> bool {
        let Synced { stored, nodes, daemon_sets, pods } = self.synced;
        let is_in_touch = self.contact != Contact::Silent && !self.replicas.is_lost;
        stored && nodes && daemon_sets && pods && is_in_touch
    }

    /// Why it has not, if so.
    pub fn lack_of_sync(&self) -> Option<Reason> {
        let unreachable = |error: &str| Reason::ClusterUnreachable { error: error.into() };
        (!self.is_synced()).then(|| match &self.contact {
            Contact::Answers => Reason::NotSynced,
            Contact::Fails(error) => unreachable(error),
            Contact::Silent => unreachable("the Kubernetes API server does not answer"),
        })
    }

    /// Whether nothing is decided until the database is in order again.
    pub fn is_suspended(&self) -> bool {
        self.is_suspended
    }

    /// Whether it has been synced at some time. Until then, what is missing here may well exist.
    pub fn was_synced(&self) -> bool {
        self.was_synced
    }

    /// The plan that `set` is in.
    pub fn plan_of(&self, set: &DaemonSetRef) -> Option<&Plan> {
        self.stored.plans.values().find(|plan| plan.members.contains_key(set))
    }

    /// The stored revisions of `set`.
    pub fn catalog(&self, set: &DaemonSetRef) -> &Catalog {
        static EMPTY: Catalog = Catalog::EMPTY;
        self.stored.catalogs.get(set).unwrap_or(&EMPTY)
    }

    /// The revision that is the present template of `set`, once that has been read.
    pub fn latest(&self, set: &DaemonSet) -> Option<&Revision> {
        let (_, id) = self.templates.get(&set.name).filter(|(key, _)| *key == set.template_key)?;
        self.catalog(&set.name).get(id)
    }

    /// The pods of `set` on `node`.
    pub fn pods(&self, set: &DaemonSetRef, node: &str) -> &[Pod] {
        self.pods.get(set).and_then(|pods| pods.by_node.get(node)).map_or(&[], Vec::as_slice)
    }

    /// All pods of `set`.
    pub fn all_pods(&self, set: &DaemonSetRef) -> impl Iterator<Item = &Pod> {
        self.pods.get(set).into_iter().flat_map(|pods| pods.by_node.values().flatten())
    }

    pub(crate) fn helpers(&self) -> impl Iterator<Item = &Pod> {
        self.helpers.values()
    }

    pub(crate) fn helper(&self, uid: &Uid) -> Option<&Pod> {
        self.helpers.get(uid)
    }

    pub(crate) fn pods_created(&self, set: &DaemonSetRef) -> u64 {
        self.pods.get(set).map_or(0, |pods| pods.created)
    }

    /// Takes in an event, and says whether a decision could now be different.
    pub fn apply(&mut self, event: Event, now: Timestamp) -> bool {
        let changed = self.take_in(event, now);
        self.was_synced |= self.is_synced();
        self.blindness.note(!self.is_synced() || self.is_suspended, now);
        changed
    }

    fn take_in(&mut self, event: Event, now: Timestamp) -> bool {
        match event {
            Event::Loaded(stored) => {
                let before = std::mem::replace(&mut self.stored, *stored);
                (self.synced.stored, self.is_suspended) = (true, false);
                self.forget_the_finished();
                if !count_alike(&before, &self.stored) {
                    self.take_census();
                }
            }
            Event::Suspended => self.is_suspended = true,
            Event::Contact(contact) if contact == self.contact => return false,
            Event::Contact(contact) => self.contact = contact,
            Event::Elected => {
                self.guard.lose();
                (self.rehearsals, self.given_back, self.evidence) = Default::default();
                (self.checks, self.config_maps, self.failures, self.blindness) = Default::default();
            }
            Event::Claim(claim) => self.stored.put_claim(*claim),
            Event::Committed(write) => self.apply_write(write, now),
            Event::EvictionImpossible { claim, pod, cause } => {
                self.note(claim, |e| e.unevictable = Some((pod, cause)));
            }
            Event::Checked { plan, check, round, verdict } => {
                self.checks.insert((plan, check), (round, now, verdict));
            }
            Event::Upstream { plan, cluster, found } => {
                self.upstreams.insert((plan, cluster), (now, found.map(|upstream| *upstream)));
            }
            Event::ConfigMap { name, digest } => _ = self.config_maps.insert(name, digest),
            Event::ConfigMapUnused(name) => _ = self.config_maps.remove(&name),
            Event::Nodes(news) => return self.apply_nodes(news),
            Event::DaemonSets(news) => return self.apply_daemon_sets(news),
            Event::Pods(news) => return self.apply_pods(news, now),
            Event::Replicas(news) => self.replicas.apply(news),
            Event::GuardRequested(guard) => self.guard.request(guard),
            Event::GuardConfirmed(serial) => self.guard.confirm(serial),
            Event::GuardLost => self.guard.lose(),
            Event::TemplateRead { set, key, revision } => {
                self.templates.insert(set, (key, revision));
            }
            Event::Rehearsed { set, revision, key, failure } => {
                let failure = failure.map(|said| concealed(&said, [self.catalog(&set)]));
                self.rehearsals.insert((set, revision), Rehearsal { key, at: now, failure });
            }
            Event::GivenBack(set) => _ = self.given_back.insert(set),
            Event::TaintLifted(key) => self.lifted_taint = Some(key),
            Event::Workloads { claim, pods } => self.note(claim, |e| e.workloads = Some(pods)),
            Event::WorkloadsUnwatched(claim) => self.note(claim, |e| e.workloads = None),
            Event::Heartbeat { claim, node } => self.note(claim, |e| e.heartbeat = Some(node)),
            Event::Confirmed { claim, since, witness } => {
                self.note(claim, |e| e.confirmed = Some((since, witness)))
            }
            Event::Attempt { action, error: Some(error) } => {
                _ = self.failures.insert(action, error)
            }
            Event::Attempt { action, error: None } => _ = self.failures.remove(&action),
        }
        true
    }

    fn apply_write(&mut self, write: Write, now: Timestamp) {
        self.stored.commit(write.clone(), now);
        match write {
            Write::Follow { node, .. } | Write::Slot { node, .. } => self.recount(&node),
            Write::AddVersion { .. } | Write::Resolve { .. } | Write::Finish { .. } => {
                self.take_census()
            }
            Write::Claim { .. } | Write::GivenBack { .. } | Write::StartupTaint(_) => {
                self.forget_the_finished()
            }
            Write::Course { .. } | Write::OwnClaim(_) => {}
        }
    }

    fn forget_the_finished(&mut self) {
        self.evidence.retain(|id, _| self.stored.claims.contains_key(id));
        self.lifted_taint.take_if(|key| Some(key.as_str()) != self.stored.dropped_taint());
        self.given_back.retain(|set| self.stored.leaving.contains(set));
    }

    fn note(&mut self, claim: ClaimId, learn: impl FnOnce(&mut Evidence)) {
        if self.stored.claims.contains_key(&claim) {
            learn(self.evidence.entry(claim).or_default());
        }
    }

    fn apply_nodes(&mut self, news: Watched<Node>) -> bool {
        match news {
            Watched::Lost => self.synced.nodes = false,
            Watched::Listed(nodes) => {
                self.nodes = nodes.into_iter().map(|node| (node.name.clone(), node)).collect();
                self.label_use = LabelUse::count(self.nodes.values());
                self.synced.nodes = true;
                self.take_census();
            }
            Watched::Changed(node) => {
                // Most updates are a kubelet repeating its status. Only the actions on a claimed
                // node depend on its exact version.
                let claimed = node.is_marked()
                    || self.stored.plans.values().any(|plan| plan.is_soaking(&node.name))
                    || self.stored.claims.values().any(|claim| {
                        claim.node == node.name || claim.replacement.as_ref() == Some(&node.name)
                    });
                let same = self.nodes.get_mut(&node.name).is_some_and(|known| {
                    known.resource_version = node.resource_version.clone();
                    *known == node
                });
                if !same {
                    let name = node.name.clone();
                    let before = self.nodes.insert(name.clone(), node);
                    self.recount_node(&name, before);
                }
                return claimed || !same;
            }
            Watched::Deleted(node) => {
                let before = self.nodes.remove(&node.name);
                self.recount_node(&node.name, before);
            }
        }
        true
    }

    fn apply_daemon_sets(&mut self, news: Watched<DaemonSet>) -> bool {
        let concerns_nodes = match news {
            Watched::Lost => {
                self.synced.daemon_sets = false;
                false
            }
            Watched::Listed(sets) => {
                self.daemon_sets = sets.into_iter().map(|set| (set.name.clone(), set)).collect();
                self.synced.daemon_sets = true;
                true
            }
            Watched::Changed(set) => {
                let before = self.daemon_sets.insert(set.name.clone(), set.clone());
                if before.as_ref() == Some(&set) {
                    return false;
                }
                self.plan_of(&set.name).is_some()
                    && before.is_none_or(|before| {
                        before.placement != set.placement || before.selector != set.selector
                    })
            }
            Watched::Deleted(set) => {
                self.daemon_sets.remove(&set.name).is_some() && self.plan_of(&set.name).is_some()
            }
        };
        if concerns_nodes {
            self.take_census();
        }
        true
    }

    fn apply_pods(&mut self, news: Watched<Pod>, now: Timestamp) -> bool {
        match news {
            Watched::Lost => self.synced.pods = false,
            Watched::Listed(listed) => {
                let alive: BTreeSet<_> = listed.iter().map(|pod| pod.uid.clone()).collect();
                for pods in self.pods.values_mut() {
                    pods.by_node.values_mut().for_each(|on| on.retain(|p| alive.contains(&p.uid)));
                    pods.by_node.retain(|_, on_node| !on_node.is_empty());
                }
                self.helpers.clear();
                listed.into_iter().for_each(|pod| self.put_pod(pod, now));
                self.synced.pods = true;
                self.take_census();
            }
            Watched::Changed(pod) => {
                let is_helper = pod.lent || pod.pulls.is_some();
                let managed = is_helper || self.plan_of(&pod.daemon_set).is_some();
                let node = pod.node.clone();
                self.put_pod(pod, now);
                if managed {
                    self.recount(&node);
                }
                return managed;
            }
            // A pod that lost its owner no longer says which DaemonSet it was of.
            Watched::Deleted(pod) => {
                let mut found = self.helpers.remove(&pod.uid).is_some();
                for pods in self.pods.values_mut() {
                    let Some(on_node) = pods.by_node.get_mut(&pod.node) else { continue };
                    found |= on_node.extract_if(.., |known| known.uid == pod.uid).count() > 0;
                    if on_node.is_empty() {
                        pods.by_node.remove(&pod.node);
                    }
                }
                self.recount(&pod.node);
                return found;
            }
        }
        true
    }

    fn put_pod(&mut self, mut pod: Pod, now: Timestamp) {
        if pod.lent || pod.pulls.is_some() {
            self.helpers.insert(pod.uid.clone(), pod.clone());
        } else {
            self.helpers.remove(&pod.uid);
        }
        if pod.pulls.is_some() {
            return;
        }
        let pods = self.pods.entry(pod.daemon_set.clone()).or_default();
        let on_node = pods.by_node.entry(pod.node.clone()).or_insert_with(|| Vec::with_capacity(1));
        pod.seen_since = now;
        match on_node.iter_mut().find(|known| known.uid == pod.uid) {
            Some(known) => {
                if known.health == pod.health && known.containers == pod.containers {
                    pod.seen_since = known.seen_since;
                }
                // The controller sometimes relabels every pod as the present revision's.
                pod.hash = known.hash.clone();
                *known = pod;
            }
            None => {
                pods.created += 1;
                on_node.push(pod);
            }
        }
    }
}
