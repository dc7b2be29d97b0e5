//! Which nodes a pod template lets its DaemonSet onto, by the DaemonSet controller's rules.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    names::STARTUP_PREFIX,
    observed::Node,
    selector::{Labels, Requirement},
    template::{items, text},
};

/// A node's taint.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Taint {
    /// Its key.
    pub key: String,
    /// Its value, often empty.
    pub value: String,
    /// `NoSchedule`, `PreferNoSchedule` or `NoExecute`.
    pub effect: String,
}

impl Taint {
    /// Whether it goes by itself: it mirrors a condition of the node, or is part of its start.
    pub fn is_transient(&self) -> bool {
        let prefixes = ["node.kubernetes.io/", "node.cloudprovider.kubernetes.io/"];
        prefixes.iter().any(|prefix| self.key.starts_with(prefix)) || is_startup_key(&self.key)
    }
}

/// Whether some tool is known to put this taint on a new node, and to lift it when it is done.
pub(crate) fn is_startup_key(key: &str) -> bool {
    key.starts_with(STARTUP_PREFIX)
        || key.starts_with("ignore-taint.cluster-autoscaler.kubernetes.io/")
        || ["node.cluster.x-k8s.io/uninitialized", "karpenter.sh/unregistered"].contains(&key)
        // Cilium and several CSI drivers.
        || key.ends_with("/agent-not-ready")
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Toleration {
    any_value: bool,
    /// An empty key or effect stands for all.
    taint: Taint,
}

impl Toleration {
    fn tolerates(&self, taint: &Taint) -> bool {
        let own = &self.taint;
        (own.effect.is_empty() || own.effect == taint.effect)
            && (own.key.is_empty() || own.key == taint.key)
            && (self.any_value || own.value == taint.value)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Term {
    labels: Vec<Requirement>,
    name: Vec<Requirement>,
}

impl Term {
    fn matches(&self, node: &Node) -> bool {
        !(self.labels.is_empty() && self.name.is_empty())
            && self.labels.iter().all(|r| r.matches(&node.facts.labels))
            && self.name.iter().all(|r| r.accepts(Some(&node.name)))
    }
}

/// How a template and a node go together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fit<'a> {
    /// A pod is created and scheduled there.
    Runs,
    /// No pod is created while the node has this taint, so none may be deleted.
    Blocked(&'a Taint),
    /// The template does not select the node.
    Excluded,
}

/// The parts of a pod template that choose nodes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement {
    node_name: String,
    node_selector: Vec<Requirement>,
    affinity: Option<Vec<Term>>,
    tolerations: Vec<Toleration>,
}

impl Placement {
    /// Reads a pod template that the API server has validated.
    pub fn of(template: &Value) -> Self {
        let spec = &template["spec"];
        let required =
            &spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
        let term = |term: &Value| Term {
            labels: expressions(&term["matchExpressions"]),
            name: expressions(&term["matchFields"]),
        };
        let toleration = |toleration: &Value| Toleration {
            any_value: toleration["operator"] == "Exists",
            taint: Taint::deserialize(toleration).unwrap_or_default(),
        };
        Self {
            node_name: text(&spec["nodeName"]).into(),
            node_selector: equalities(&spec["nodeSelector"]),
            affinity: required["nodeSelectorTerms"]
                .as_array()
                .map(|terms| terms.iter().map(term).collect()),
            tolerations: crate::template::daemon_tolerations(spec).iter().map(toleration).collect(),
        }
    }

    /// Whether it tolerates a NoSchedule taint with this key, whatever its value.
    pub fn tolerates_startup(&self, key: &str) -> bool {
        let taint = Taint { key: key.into(), value: String::new(), effect: "NoSchedule".into() };
        self.tolerations
            .iter()
            .any(|toleration| toleration.any_value && toleration.tolerates(&taint))
    }

    /// What the controller does for `node` while this is the DaemonSet's template.
    pub fn fit<'a>(&self, node: &'a Node) -> Fit<'a> {
        let wanted = (self.node_name.is_empty() || *self.node_name == *node.name)
            && self.affinity.as_ref().is_none_or(|terms| terms.iter().any(|t| t.matches(node)));
        if wanted { self.fit_when_swapped(node, None) } else { Fit::Excluded }
    }

    /// What the scheduler does with a pod that was swapped to this template. Such a pod has the
    /// controller's node affinity in place of the template's, and tolerates the `startup` taint.
    pub fn fit_when_swapped<'a>(&self, node: &'a Node, startup: Option<&str>) -> Fit<'a> {
        if !self.node_selector.iter().all(|r| r.matches(&node.facts.labels)) {
            return Fit::Excluded;
        }
        node.taints
            .iter()
            .filter(|taint| taint.effect != "PreferNoSchedule" && Some(&*taint.key) != startup)
            .filter(|taint| !self.tolerations.iter().any(|t| t.tolerates(taint)))
            .min_by_key(|taint| taint.is_transient())
            .map_or(Fit::Runs, Fit::Blocked)
    }
}

/// The requirements of a Kubernetes label selector that the API server has validated.
pub fn label_selector(selector: &Value) -> Vec<Requirement> {
    [equalities(&selector["matchLabels"]), expressions(&selector["matchExpressions"])].concat()
}

fn equalities(labels: &Value) -> Vec<Requirement> {
    let labels = Labels::deserialize(labels).unwrap_or_default();
    labels.iter().map(|(key, value)| Requirement::equals(key, value)).collect()
}

fn expressions(list: &Value) -> Vec<Requirement> {
    items(list)
        .iter()
        .map(|item| {
            let values = Vec::<String>::deserialize(&item["values"]).unwrap_or_default();
            Requirement::new(text(&item["key"]), text(&item["operator"]), &values)
                // As in Kubernetes, an expression that makes no sense matches nothing.
                .unwrap_or_else(|_| Requirement::equals("", "/"))
        })
        .collect()
}
