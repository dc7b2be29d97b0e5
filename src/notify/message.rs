//! What a notification says, to a program and in Slack.

use reqwest::Url;
use serde_json::{Value, json};

use crate::{store::Notice, words::shell_word};

/// Slack refuses a text of over 3,000 characters, and an escape makes five of one.
const SLACK_CHARACTERS: usize = 590;

pub(super) struct Message<'a> {
    notice: &'a Notice,
    cluster: &'a str,
    link: Option<Url>,
}

impl<'a> Message<'a> {
    pub fn new(notice: &'a Notice, cluster: &'a str, dashboard: &Option<Url>) -> Self {
        let link = dashboard.clone().and_then(|mut url| {
            url.path_segments_mut().ok()?.pop_if_empty().extend(["rollouts", &notice.plan]);
            url.query_pairs_mut().append_pair("cluster", cluster);
            Some(url)
        });
        Self { notice, cluster, link }
    }

    pub fn id(&self) -> String {
        self.notice.id.to_string()
    }

    fn title(&self) -> String {
        let Notice { action, actor, plan, .. } = self.notice;
        let what = match action.as_str() {
            "ApprovalNeeded" => "needs approval",
            "RolloutPaused" => &format!("was paused by {actor}"),
            "RolloutFailed" => "has failed",
            "HotfixFailed" => "has a failing hotfix",
            "RolledBack" => "is being rolled back",
            "RolloutFinished" => "has finished",
            other => other,
        };
        format!("Rollout {plan} in {} {what}", self.cluster)
    }

    /// The event's message. Its command names the cluster, since the reader may have several.
    fn text(&self) -> String {
        let Notice { action, message, .. } = self.notice;
        let named = format!("`lockstep --cluster {} ", shell_word(self.cluster));
        message.replacen("`lockstep ", &named, usize::from(action == "ApprovalNeeded"))
    }

    pub fn for_webhook(&self) -> Value {
        let Notice { at, actor, action, plan, .. } = self.notice;
        json!({
            "id": self.id(),
            "type": action,
            "timestamp": at.to_jiff(),
            "data": {
                "cluster": self.cluster,
                "rollout": plan,
                "actor": actor,
                "title": self.title(),
                "message": self.text(),
                "url": self.link.as_ref().map(Url::as_str),
            },
        })
    }

    /// Only the link is markup: Slack has no escape for `*`, `_` or a bare URL.
    pub fn for_slack(&self) -> Value {
        let section = |text: Value| json!({"type": "section", "text": text});
        let plain = |text: &str| {
            section(json!({"type": "plain_text", "text": escaped(text), "emoji": false}))
        };
        let title = self.title();
        let mut blocks = vec![plain(&title), plain(&self.text())];
        blocks.extend(self.link.as_ref().map(|url| {
            let url = url.as_str().replace('&', "&amp;").replace('|', "%7C");
            let text = format!("<{url}|Open in Lockstep>");
            section(json!({"type": "mrkdwn", "text": text, "verbatim": true}))
        }));
        json!({"text": escaped(&title), "mrkdwn": false, "unfurl_links": false, "blocks": blocks})
    }
}

/// Text that can mention nobody and hide no link.
fn escaped(text: &str) -> String {
    let mut short: String = text.chars().take(SLACK_CHARACTERS).collect();
    if short.len() < text.len() {
        short.push('…');
    }
    short.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_text_fits_slack_and_ends_in_a_whole_escape() {
        let text = escaped(&"&".repeat(5000));
        assert!(text.chars().count() <= 3000 && text.ends_with("&amp;…"), "{text}");
    }
}
