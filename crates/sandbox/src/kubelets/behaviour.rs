//! How simulated containers start, run and stop.

use std::collections::HashMap;
use std::time::Duration;

/// What becomes of a container once it has had time to start.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Outcome {
    /// It runs and is ready.
    #[default]
    Ready,
    /// It runs, but its readiness probe fails.
    NeverReady,
    /// It waits in `CrashLoopBackOff`, and its restart count rises with the back-off.
    CrashLoop,
    /// It waits in `ImagePullBackOff`.
    ImagePullError,
    /// It waits in `CreateContainerConfigError`, as when a Secret that it needs is missing.
    ConfigError,
}

/// How a container behaves. The default starts, is ready and stops at once.
///
/// A pod is as slow as its slowest container.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Behaviour {
    /// The time from a pod's arrival on its node to its outcome.
    pub start_delay: Duration,
    /// The time from a pod's deletion to its removal, whatever its grace period.
    pub stop_delay: Duration,
    /// What becomes of the container.
    pub outcome: Outcome,
    /// Whether a deleted pod stays terminating for as long as this is set.
    pub never_terminates: bool,
    /// Whether a patch of its image gets only the report of the new container. A real kubelet first
    /// acknowledges the patch, while the old one is still Ready.
    pub skips_acknowledgement: bool,
}

impl From<Outcome> for Behaviour {
    fn from(outcome: Outcome) -> Self {
        Self { outcome, ..Self::default() }
    }
}

/// Every behaviour that has been set.
#[derive(Debug, Default)]
pub(super) struct Behaviours {
    pub default: Behaviour,
    pub by_image: HashMap<String, Behaviour>,
    pub by_node: HashMap<String, Behaviour>,
}

impl Behaviours {
    pub fn of(&self, node: &str, image: &str) -> Behaviour {
        *self.by_node.get(node).or_else(|| self.by_image.get(image)).unwrap_or(&self.default)
    }
}
