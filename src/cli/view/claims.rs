//! Claims.

use lockstep_proto::v1;

use super::{About, View};
use crate::cli::{Result, output::Page, target, words};

impl View for v1::Claim {
    fn key(&self) -> String {
        self.id.clone()
    }

    fn header(&self) -> &'static [&'static str] {
        &["ID", "NODE", "HOLDER", "STATE", "TARGET", "AGE", "LEASE", "REASON"]
    }

    fn row(&self) -> Vec<String> {
        vec![
            self.id.clone(),
            self.node.clone(),
            self.holder.clone(),
            words::name(self.state()),
            target::describe(self.target.as_ref()),
            words::age(self.create_time),
            words::time_left(self.expire_time),
            words::codes(self.cause.iter().chain(&self.reasons)),
        ]
    }

    fn page(&self) -> Result<Page> {
        Ok(Page::default()
            .field("Claim", &self.id)
            .field("Node", &self.node)
            .field("Replacement", &self.replacement)
            .field("Holder", &self.holder)
            .field("Token", &self.owner)
            .field("Upgrade", &self.upgrade)
            .field(
                "Priority",
                if self.priority == 0 { "".into() } else { self.priority.to_string() },
            )
            .field("State", words::name(self.state()))
            .field("Cause", self.cause.as_ref().map_or_default(words::reason))
            .field("Target", target::describe(self.target.as_ref()))
            .field("TTL", words::span(self.ttl))
            .field("Created", words::moment(self.create_time))
            .field("Granted", words::moment(self.grant_time))
            .field("Expires", words::moment(self.expire_time))
            .field("Ended", words::moment(self.end_time))
            .section("Waiting", self.reasons.iter().map(words::reason)))
    }

    fn history(&self) -> Option<About> {
        Some(About::Subject(format!("claim/{}", self.id)))
    }
}
