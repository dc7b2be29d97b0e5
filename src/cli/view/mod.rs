//! How each kind of thing looks as a row, as a page and as data.

mod claims;
mod documents;
mod fleet;
mod policy;
mod rollouts;

pub(super) use fleet::{why, with_events};
use serde_json::Value;

use super::{Result, files, output::Page};
pub(super) use crate::words::rollouts::{phase, state, summary, time_left, waiting, waiting_codes};

/// A part of the audit log.
#[derive(Clone, Debug)]
pub(super) enum About {
    Anything,
    /// Such as `plan/agents`.
    Subject(String),
    Node(String),
}

/// Something that `get` and `describe` can show.
pub(super) trait View: prost::Name + PartialEq + Sized {
    /// What tells it from the others of its kind.
    fn key(&self) -> String;

    /// The titles of the columns.
    fn header(&self) -> &'static [&'static str];

    /// A cell for each column.
    fn row(&self) -> Vec<String>;

    /// The whole of it.
    fn page(&self) -> Result<Page>;

    /// Its events, if it has any.
    fn history(&self) -> Option<About>;

    /// What `-o json` and `-o yaml` print.
    fn to_json(&self) -> Result<Value> {
        files::message_to_json(self)
    }
}
