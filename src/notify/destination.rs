//! Where notifications go. A URL can be a secret too, so no error here holds one.

use std::{error::Error, iter, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::hmac;
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use reqwest::{Client, Url, header};

use super::message::Message;

const WEBHOOK_URL: &str = "LOCKSTEP_NOTIFY_URL";
const WEBHOOK_SECRET: &str = "LOCKSTEP_NOTIFY_SECRET";
const SLACK_URL: &str = "LOCKSTEP_SLACK_URL";
const LEAST_KEY_BYTES: usize = 24;

pub(super) enum Destination {
    /// Signed as the Standard Webhooks specification has it, with each key.
    Webhook {
        url: Url,
        keys: Vec<hmac::Key>,
    },
    Slack {
        url: Url,
    },
}

/// Why a try failed.
pub(super) struct Refusal {
    pub cause: String,
    /// The receiver works, and says that the message is at fault.
    pub blames_message: bool,
    pub retry_after: Option<Duration>,
}

impl Destination {
    /// Those that the variables name. `NAME_FILE` may stand in for `NAME`.
    pub fn all(variable: impl Fn(&str) -> Option<String>) -> Result<Vec<Self>> {
        let given = |name: &str| variable(name).filter(|value| !value.trim().is_empty());
        let setting = |name: &str| match (given(name), given(&format!("{name}_FILE"))) {
            (Some(_), Some(_)) => bail!("both {name} and {name}_FILE are set; unset one"),
            (None, Some(file)) => std::fs::read_to_string(file)
                .map(Some)
                .with_context(|| format!("can't read the file that {name}_FILE names")),
            (value, None) => Ok(value),
        };
        let url = |name: &str| -> Result<Option<Url>> {
            let Some(text) = setting(name)? else { return Ok(None) };
            let url = Url::parse(text.trim()).ok();
            let url = url.filter(|url| matches!(url.scheme(), "http" | "https"));
            url.map(Some).with_context(|| format!("{name} is not an http or https URL"))
        };
        let mut all = Vec::new();
        if let Some(url) = url(WEBHOOK_URL)? {
            let keys = keys(&setting(WEBHOOK_SECRET)?.unwrap_or_default()).ok().with_context(|| {
                format!(
                    "{WEBHOOK_URL} needs {WEBHOOK_SECRET}: at least {LEAST_KEY_BYTES} random bytes \
                     in base64, such as `openssl rand -base64 32` prints"
                )
            })?;
            all.push(Self::Webhook { url, keys });
        }
        all.extend(url(SLACK_URL)?.map(|url| Self::Slack { url }));
        Ok(all)
    }

    /// Its name in the database, the log and the metrics.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Webhook { .. } => "webhook",
            Self::Slack { .. } => "slack",
        }
    }

    pub async fn send(&self, client: &Client, message: &Message<'_>) -> Result<(), Refusal> {
        let request = match self {
            Self::Slack { url } => client.post(url.clone()).json(&message.for_slack()),
            Self::Webhook { url, keys } => {
                let (id, body) = (message.id(), message.for_webhook().to_string());
                let now = Timestamp::now().as_second();
                client
                    .post(url.clone())
                    .header(header::CONTENT_TYPE, "application/json")
                    .header("webhook-signature", signatures(keys, &id, now, &body))
                    .header("webhook-id", id)
                    .header("webhook-timestamp", now)
                    .body(body)
            }
        };
        let response = request.send().await.map_err(|error| {
            let error = error.without_url();
            let causes = iter::successors(Some(&error as &dyn Error), |&error| error.source());
            let cause = causes.last().map_or_default(ToString::to_string);
            Refusal { cause, blames_message: false, retry_after: None }
        })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        let asked = response.headers().get(header::RETRY_AFTER);
        // Not its body, which may repeat the path.
        Err(Refusal {
            cause: format!("the answer is {status}"),
            blames_message: matches!(status.as_u16(), 400 | 413 | 422),
            retry_after: asked.and_then(|v| v.to_str().ok()?.parse().ok()).map(Duration::from_secs),
        })
    }
}

/// Reads secrets with spaces between them. There are two while one takes the other's place.
fn keys(secrets: &str) -> Result<Vec<hmac::Key>> {
    ensure!(!secrets.trim().is_empty());
    let key = |secret: &str| {
        let bytes = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(secret))?;
        ensure!(bytes.len() >= LEAST_KEY_BYTES);
        Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    };
    secrets.split_whitespace().map(key).collect()
}

fn signatures(keys: &[hmac::Key], id: &str, time: i64, body: &str) -> String {
    let signed = format!("{id}.{time}.{body}");
    let sign = |key| format!("v1,{}", BASE64_STANDARD.encode(hmac::sign(key, signed.as_bytes())));
    keys.iter().map(sign).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bad_setting_is_named_and_not_shown() {
        let url = (WEBHOOK_URL, "https://example.com/hush");
        for (variables, words) in [
            (&[url][..], "needs LOCKSTEP_NOTIFY_SECRET"),
            (&[url, (WEBHOOK_SECRET, "hush")], "at least 24"),
            (&[url, (WEBHOOK_SECRET, "hush-hush-hush-hush-hush-hush-hush-hush")], "base64"),
            (&[url, ("LOCKSTEP_NOTIFY_URL_FILE", "hush")], "unset one"),
            (&[(SLACK_URL, "example.com/hush")], "LOCKSTEP_SLACK_URL is not"),
            (&[("LOCKSTEP_SLACK_URL_FILE", "https://example.com/hush")], "can't read"),
        ] {
            let variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.into());
            let error = format!("{:#}", Destination::all(variable).err().unwrap());
            assert!(error.contains(words) && !error.contains("hush"), "{error}");
        }
    }
}
