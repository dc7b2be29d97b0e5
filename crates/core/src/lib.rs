//! Lockstep's rules, with no I/O and no clock.
//!
//! [`State`] holds what is stored and what has been seen in a cluster, and changes only through
//! [`State::apply`]. [`decide`] turns it into writes to commit, actions to take and the reasons
//! for all that waits.

pub mod action;
pub mod admit;
pub mod amount;
mod blindness;
pub mod budget;
mod census;
pub mod claim;
mod conceal;
pub mod daemon;
mod decide;
pub mod fleet;
pub mod guard;
pub mod hand_over;
pub mod ledger;
pub mod marks;
pub mod names;
pub mod observed;
pub mod placement;
pub mod plan;
pub mod policy;
pub mod position;
pub mod preview;
pub mod range;
pub mod reason;
pub mod replicas;
pub mod retention;
pub mod revision;
pub mod rollout;
pub mod selector;
pub mod state;
pub mod status;
pub mod stored;
pub mod template;
pub mod upgrade;
pub mod upstream;
pub mod window;
pub mod write;

pub use decide::{Decision, decide};
pub use reason::Reason;
pub use state::{Event, State};

/// Input that can't be used, with the cause in words for its author.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(pub String);
