//! From core's types to messages.

mod fleet;
mod rollout;
mod summary;

pub use fleet::{node, node_map, node_state, rule};
pub use rollout::rollout;
pub use summary::{budget_status, hindrances, summary};

use jiff::Timestamp;
use lockstep_core::{
    Reason,
    claim::{Claim, End, Stage, Target},
    range::Version,
    rollout::Signature,
    status::Status,
};
use lockstep_proto::v1;
use serde_json::Value;

/// A time.
pub fn time(time: Timestamp) -> prost_types::Timestamp {
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

fn duration(duration: jiff::SignedDuration) -> Option<prost_types::Duration> {
    std::time::Duration::try_from(duration).ok()?.try_into().ok()
}

fn signature(signature: &Signature) -> v1::Signature {
    let Signature { by, at, comment } = signature.clone();
    v1::Signature { by, time: Some(time(at)), comment }
}

/// A reason: its variant is the code, and its fields are the details.
pub fn reason(reason: &Reason) -> v1::Reason {
    let Ok(Value::Object(fields)) = serde_json::to_value(reason) else {
        return v1::Reason { message: reason.to_string(), ..Default::default() };
    };
    let plain = |value: Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    let mut details: std::collections::BTreeMap<_, _> =
        fields.into_iter().map(|(name, value)| (name, plain(value))).collect();
    let code = details.remove("code").unwrap_or_default();
    v1::Reason { code, message: reason.to_string(), details }
}

/// Several reasons.
pub fn reasons<'a>(reasons: impl IntoIterator<Item = &'a Reason>) -> Vec<v1::Reason> {
    reasons.into_iter().map(reason).collect()
}

/// A claim's target.
pub fn target(target: &Target) -> v1::Target {
    let version = |v: &Option<Version>| v.as_ref().map_or_default(ToString::to_string);
    v1::Target {
        kubelet_version: version(&target.kubelet_version),
        kernel_version: version(&target.kernel_version),
        container_runtime_version: version(&target.container_runtime_version),
        os_image: target.os_image.clone().unwrap_or_default(),
        labels: target.labels.clone(),
        reboot: target.reboot,
    }
}

/// The state that users see for a stage.
pub fn claim_state(stage: Stage) -> v1::ClaimState {
    match stage {
        Stage::Queued => v1::ClaimState::Queued,
        Stage::Draining | Stage::Closing(End::Cancelled) => v1::ClaimState::Draining,
        Stage::Held => v1::ClaimState::Held,
        Stage::Settling | Stage::Closing(_) => v1::ClaimState::Settling,
        Stage::Ended(End::Done) => v1::ClaimState::Done,
        Stage::Ended(End::Cancelled) => v1::ClaimState::Cancelled,
        Stage::Ended(End::Abandoned) => v1::ClaimState::Abandoned,
    }
}

/// A claim, with what it waits for.
pub fn claim(claim: &Claim, status: &Status) -> v1::Claim {
    let progress = &claim.progress;
    let waits = match progress.stage {
        // What it was waiting for when it was cancelled.
        Stage::Ended(_) => progress.causes.get(1..),
        _ => status.claims.get(&claim.id).map(Vec::as_slice),
    };
    v1::Claim {
        id: claim.id.to_string(),
        node: claim.node.to_string(),
        holder: claim.holder.clone(),
        target: (claim.target != Target::default()).then(|| target(&claim.target)),
        state: claim_state(progress.stage).into(),
        reasons: reasons(waits.unwrap_or_default()),
        cause: progress.causes.first().map(reason),
        ttl: duration(claim.ttl).filter(|_| !claim.is_own()),
        owner: claim.owner.clone(),
        upgrade: claim.upgrade.as_deref().unwrap_or_default().into(),
        priority: claim.priority,
        create_time: Some(time(claim.created_at)),
        expire_time: (claim.is_leased() && !claim.is_own()).then(|| time(claim.expires_at)),
        grant_time: progress.grant.as_ref().map(|grant| time(grant.at)),
        end_time: claim.ended_at.map(time),
        replacement: claim.replacement.as_deref().unwrap_or_default().into(),
    }
}
