//! Making a phase's checks. Whatever is not a clear answer blocks.

use std::sync::LazyLock;

use anyhow::{Context, Result, anyhow, bail, ensure};
use lockstep_core::{
    policy::{Check, Probe, Verdict},
    template::{items, text},
};
use reqwest::{Client, Response, redirect};
use serde_json::Value;

const MAX_BODY_BYTES: usize = 8 << 20;

/// It follows no redirect, since a login page answers 200.
static CLIENT: LazyLock<reqwest::Result<Client>> =
    LazyLock::new(|| Client::builder().redirect(redirect::Policy::none()).build());

pub(super) async fn make(check: &Check) -> Verdict {
    match tokio::time::timeout(check.timeout.unsigned_abs(), ask(check)).await {
        Ok(Ok(verdict)) => verdict,
        Ok(Err(error)) => Verdict::Blocked(one_line(&error.root_cause().to_string())),
        Err(_) => Verdict::Blocked(format!("no answer within {:#}", check.timeout)),
    }
}

/// Another system's words, fit to be stored and shown.
fn one_line(words: &str) -> String {
    words.chars().map(|c| if c.is_control() { ' ' } else { c }).take(300).collect()
}

async fn ask(check: &Check) -> Result<Verdict> {
    let client = CLIENT.as_ref().map_err(|error| anyhow!("{error}"))?;
    let mut request = match &check.probe {
        Probe::Http => client.get(&check.url),
        Probe::Prometheus { query, .. } => {
            let url = format!("{}/api/v1/query", check.url.trim_end_matches('/'));
            client.get(url).query(&[("query", query)])
        }
    };
    if let Some(name) = &check.token_env {
        let token =
            std::env::var(name).ok().with_context(|| format!("the service has no {name}"))?;
        request = request.bearer_auth(token.trim());
    }
    let response = request.send().await?;
    let status = response.status();
    match check.probe {
        Probe::Http if status.is_success() => Ok(Verdict::Passed),
        Probe::Http => bail!("the answer is {status}"),
        Probe::Prometheus { min, max, .. } => {
            let answer: Value = serde_json::from_slice(&body(response).await?).unwrap_or_default();
            ensure!(status.is_success(), "the answer is {status} {}", text(&answer["error"]));
            judge(&answer, min, max)
        }
    }
}

async fn body(mut response: Response) -> Result<Vec<u8>> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(body.len() <= MAX_BODY_BYTES, "the answer is over 8 MiB; aggregate in the query");
    }
    Ok(body)
}

fn judge(answer: &Value, min: Option<f64>, max: Option<f64>) -> Result<Verdict> {
    ensure!(answer["status"] == "success", "the answer is not that of a Prometheus query");
    // A federated store warns when it has asked only some of its sources.
    if let Some(warning) = items(&answer["warnings"]).first() {
        bail!("Prometheus warns: {}", text(warning));
    }
    let result = &answer["data"]["result"];
    let samples: Vec<_> = match text(&answer["data"]["resultType"]) {
        "scalar" => vec![(&Value::Null, result)],
        "vector" => items(result).iter().map(|one| (&one["metric"], &one["value"])).collect(),
        other => bail!("the query gives a {other}, and a check needs a vector or a scalar"),
    };
    let mut unknown = samples.is_empty().then_some("the query's result is empty");
    for (labels, sample) in samples {
        let value = text(&sample[1]).parse().unwrap_or(f64::NAN);
        let below = min.filter(|min| value < *min).map(|min| format!("below {min}"));
        if let Some(breach) =
            below.or(max.filter(|max| value > *max).map(|max| format!("above {max}")))
        {
            let series = labels.as_object().filter(|labels| !labels.is_empty());
            let series = series.map_or_default(|_| format!(" for {labels}"));
            return Ok(Verdict::Failed(one_line(&format!("{value} is {breach}{series}"))));
        }
        unknown = unknown.or(value.is_nan().then_some("the query's result is not a number"));
    }
    Ok(unknown.map_or(Verdict::Passed, |cause| Verdict::Blocked(cause.into())))
}
