//! The look of each state: a shape, a colour and a word, so that none of them stands alone.

use lockstep_proto::v1::{ClaimState, NodeState, PhaseState, RolloutState};
use maud::{Markup, Render, html};

// Each shape is a path in a square of 12, filled by the even-odd rule.
const DOT: &str = "M6 1.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9z";
const RING: &str = "M6 1.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9zM6 3a3 3 0 1 0 0 6a3 3 0 1 0 0-6z";
const HALF: &str = "M6 1.5a4.5 4.5 0 1 0 0 9a4.5 4.5 0 1 0 0-9zM6 3a3 3 0 0 1 0 6z";
const FORWARD: &str = "M2 1l9 5l-9 5z";
const BACK: &str = "M10 1l-9 5l9 5z";
const DOWN: &str = "M1 2h10l-5 9z";
const UP: &str = "M1 10h10l-5-9z";
const DIAMOND: &str = "M6 .5l5.5 5.5l-5.5 5.5l-5.5-5.5z";
const SQUARE: &str = "M1.75 1.75h8.5v8.5h-8.5z";
const FRAME: &str = "M1.5 1.5h9v9h-9zM3.5 3.5h5v5h-5z";
const BAR: &str = "M1 4.5h10v3h-10z";
const BARS: &str = "M2 1.5h3v9h-3zM7 1.5h3v9h-3z";
const PLUS: &str = "M4.5 1h3v3.5h3.5v3h-3.5v3.5h-3v-3.5h-3.5v-3h3.5z";
const CROSS: &str = "M3 1l3 3l3-3l2 2l-3 3l3 3l-2 2l-3-3l-3 3l-2-2l3-3l-3-3z";
const TICK: &str = "M.8 6.4l1.5-1.5l2.3 2.3l5.1-5.1l1.5 1.5l-6.6 6.6z";
const ALERT: &str = "M6 .5l6 10.5h-12zM5.3 4h1.4v3.6h-1.4zM5.3 8.4h1.4v1.4h-1.4z";

/// A shape, and the class that colours it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mark {
    pub shape: &'static str,
    pub tone: &'static str,
}

impl Mark {
    pub const GOOD: Self = Self::new(TICK, "good");
    pub const LIVE: Self = Self::new(DOT, "good");
    pub const PAUSED: Self = Self::new(BARS, "warn");
    pub const MOVING: Self = Self::new(FORWARD, "moving");
    pub const IDLE: Self = Self::new(RING, "idle");
    pub const WARNING: Self = Self::new(ALERT, "warn");
    pub const BAD: Self = Self::new(CROSS, "bad");
    /// For the nodes that run no revision.
    pub const NO_REVISION: Self = Self::new(BAR, "idle");

    const fn new(shape: &'static str, tone: &'static str) -> Self {
        Self { shape, tone }
    }

    /// The mark of a DaemonSet's `index`th revision. The two cycles differ in length, so that no
    /// pair comes again for a long time.
    pub fn revision(index: usize) -> Self {
        const SHAPES: [&str; 7] = [SQUARE, DOT, UP, DIAMOND, PLUS, FRAME, HALF];
        const TONES: [&str; 5] = ["series-1", "series-2", "series-3", "series-4", "series-5"];
        Self::new(SHAPES[index % SHAPES.len()], TONES[index % TONES.len()])
    }
}

impl Render for Mark {
    fn render(&self) -> Markup {
        html! { svg.mark.(self.tone) viewBox="0 0 12 12" aria-hidden="true" { path d=(self.shape) {} } }
    }
}

/// A state that has a mark and a word.
pub trait Marked: Copy {
    fn look(self) -> (Mark, &'static str);

    /// Both, on a tinted ground.
    fn badge(self) -> Markup {
        let (mark, word) = self.look();
        html! { span.badge.(mark.tone) { (mark) (word) } }
    }
}

impl Marked for NodeState {
    fn look(self) -> (Mark, &'static str) {
        match self {
            Self::Failing => (Mark::BAD, "Failing"),
            Self::Claimed => (Mark::new(DIAMOND, "held"), "Claimed"),
            Self::Updating => (Mark::MOVING, "Updating"),
            Self::Maintenance => (Mark::new(BAR, "held"), "In maintenance"),
            Self::NotReady => (Mark::new(DOWN, "bad"), "Not ready"),
            Self::Unplanned => (Mark::WARNING, "Unplanned"),
            Self::Gated => (Mark::new(FRAME, "warn"), "Gated"),
            Self::Degraded => (Mark::new(HALF, "warn"), "Degraded"),
            Self::Waiting => (Mark::IDLE, "Waiting"),
            Self::UpToDate => (Mark::new(DOT, "good"), "Up to date"),
            Self::Unspecified => (Mark::new(SQUARE, "idle"), "Unknown"),
        }
    }
}

impl Marked for RolloutState {
    fn look(self) -> (Mark, &'static str) {
        match self {
            Self::Progressing => (Mark::MOVING, "Progressing"),
            Self::Paused => (Mark::PAUSED, "Paused"),
            Self::Failed => (Mark::BAD, "Failed"),
            Self::Finished => (Mark::GOOD, "Finished"),
            Self::NeedsApproval => (Mark::WARNING, "Needs approval"),
            Self::RollingBack => (Mark::new(BACK, "moving"), "Rolling back"),
            Self::RolledBack => (Mark::new(BACK, "warn"), "Rolled back"),
            Self::Unspecified => (Mark::IDLE, "Unknown"),
        }
    }
}

impl Marked for PhaseState {
    fn look(self) -> (Mark, &'static str) {
        match self {
            Self::Pending | Self::Unspecified => (Mark::IDLE, "Pending"),
            Self::NeedsApproval => (Mark::WARNING, "Needs approval"),
            Self::Open => (Mark::MOVING, "Open"),
            Self::Soaking => (Mark::new(HALF, "moving"), "Soaking"),
            Self::Finished => (Mark::GOOD, "Finished"),
        }
    }
}

impl Marked for ClaimState {
    fn look(self) -> (Mark, &'static str) {
        match self {
            Self::Queued | Self::Unspecified => (Mark::IDLE, "Queued"),
            Self::Draining => (Mark::new(DOWN, "moving"), "Draining"),
            Self::Held => (Mark::new(DIAMOND, "held"), "Held"),
            Self::Settling => (Mark::new(UP, "moving"), "Settling"),
            Self::Done => (Mark::GOOD, "Done"),
            Self::Cancelled => (Mark::new(BAR, "idle"), "Cancelled"),
            Self::Abandoned => (Mark::BAD, "Abandoned"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::words::nodes::node_states;

    #[test]
    fn the_shape_alone_tells_the_states_of_nodes_apart() {
        let shapes: BTreeSet<_> = node_states().map(|state| state.look().0.shape).collect();
        assert_eq!(shapes.len(), node_states().count());
    }
}
