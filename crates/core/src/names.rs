//! A type for each kind of name, and the names that Lockstep leaves on Kubernetes objects.

use std::{fmt, ops::Deref, str::FromStr, sync::Arc};

use serde::{Deserialize, Serialize};
use uuid::Uuid;

use crate::Invalid;

/// On a swapped pod: the ID of its revision. The controller may rewrite the hash label.
pub const REVISION_ANNOTATION: &str = "lockstep.dev/revision";
/// The scheduling gate of a pod that must not run.
pub const GATE: &str = "lockstep.dev/unplanned";
/// On a gated pod: why.
pub const GATE_ANNOTATION: &str = "lockstep.dev/gated-because";
/// On a node that Lockstep cordoned: the claim that it did so for.
pub const CLAIM_ANNOTATION: &str = "lockstep.dev/claim";
/// On a node that an abandoned claim left cordoned: that claim.
pub const ABANDONED_ANNOTATION: &str = "lockstep.dev/left-cordoned-by";
/// On a managed DaemonSet: how its rollout stands, as JSON.
pub const ROLLOUT_ANNOTATION: &str = "lockstep.dev/rollout";
/// On a managed DaemonSet: its plan.
pub const PLAN_ANNOTATION: &str = "lockstep.dev/plan";
/// On a managed DaemonSet: the update strategy that it had, or was last given.
pub const FOUND_STRATEGY_ANNOTATION: &str = "lockstep.dev/found-strategy";
/// On a managed DaemonSet: when its controller was last woken from back-off.
pub const NUDGE_ANNOTATION: &str = "lockstep.dev/nudged";
/// On a pod that Lockstep has patched: a [`crate::hand_over::PatchNote`].
pub const PATCH_ANNOTATION: &str = "lockstep.dev/patched";
/// On a pod that only pulls images: the ID of their revision.
pub const PULL_ANNOTATION: &str = "lockstep.dev/pulls";
/// On a managed DaemonSet: the key of the startup taint that waits for it.
pub const STARTUP_ANNOTATION: &str = "lockstep.dev/startup-taint";
/// On a managed DaemonSet: the key for which the webhook added a toleration to its template.
pub const TOLERATION_ANNOTATION: &str = "lockstep.dev/added-toleration";
/// The cluster autoscaler expects a taint under this prefix to go by itself.
pub const STARTUP_PREFIX: &str = "startup-taint.cluster-autoscaler.kubernetes.io/";
/// The DaemonSet controller's label for a pod's ControllerRevision.
pub const HASH_LABEL: &str = "controller-revision-hash";
/// The label of a node's zone.
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

macro_rules! name {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(Arc<str>);

        impl From<&str> for $name {
            fn from(text: &str) -> Self {
                Self(text.into())
            }
        }

        impl From<String> for $name {
            fn from(text: String) -> Self {
                Self(text.into())
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl std::borrow::Borrow<str> for $name {
            fn borrow(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

name! {
    /// The name of a node. It outlives the Node object, which may register again.
    NodeName
}
name! {
    /// The name of a plan or of a node upgrade. They share one set of names.
    PlanName
}
name! {
    /// The name of a budget.
    BudgetName
}
name! {
    /// The digest of a pod template with its defaults filled in.
    RevisionId
}
name! {
    /// The UID of a Kubernetes object.
    Uid
}
name! {
    /// The resourceVersion of a Kubernetes object. Only equality means anything.
    ResourceVersion
}
name! {
    /// A DaemonSet as `NAMESPACE/NAME`, which outlives a reinstall where its UID does not.
    DaemonSetRef
}

impl DaemonSetRef {
    /// Joins the two parts.
    pub fn new(namespace: &str, name: &str) -> Self {
        format!("{namespace}/{name}").into()
    }

    /// The part before the slash.
    pub fn namespace(&self) -> &str {
        self.split_once('/').map_or("", |(namespace, _)| namespace)
    }

    /// The part after the slash.
    pub fn name(&self) -> &str {
        self.split_once('/').map_or(self, |(_, name)| name)
    }
}

impl FromStr for DaemonSetRef {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (namespace, name) = text
            .split_once('/')
            .ok_or_else(|| Invalid(format!("{text:?} is not NAMESPACE/NAME")))?;
        Ok(Self::new(object_name(namespace)?, object_name(name)?))
    }
}

/// Checks a name by Kubernetes' rule for objects, which makes it safe in URLs and in CEL.
pub fn object_name(text: &str) -> Result<&str, Invalid> {
    let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    if text.is_empty() {
        Err(Invalid("a name is required".into()))
    } else if text.len() > 253 {
        Err(Invalid("a name has at most 253 characters".into()))
    } else if text.chars().all(|c| plain(c) || c == '-' || c == '.')
        && text.starts_with(plain)
        && text.ends_with(plain)
    {
        Ok(text)
    } else {
        Err(Invalid(format!(
            "{text:?} is not a name: use lower-case letters and digits, with '-' or '.' between them"
        )))
    }
}

/// The ID of a claim.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct ClaimId(pub Uuid);

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
