//! Renewing and releasing.

use lockstep_core::{
    claim::{Claim, End, Release, Stage},
    names::{ClaimId, object_name},
    reason::sentence,
    write::Audit,
};
use lockstep_proto::v1;
use tonic::Code;

use super::{find, unknown};
use crate::{
    api::{Error, Result, auth::Role, mutation::Mutation},
    convert::{At, parse},
    site::Changed,
    store::Transaction,
};

async fn lock(call: &Mutation, id: ClaimId) -> Result<(Transaction, Claim)> {
    call.check_database()?;
    let mut tx = call.begin().await?;
    let claim = tx.lock_claim(id).await?.ok_or_else(|| unknown(id))?;
    if claim.owner != call.actor && call.role < Role::Admin {
        let message = format!(
            "claim {id} was made by {}, and only that token or an admin may change it",
            claim.owner
        );
        return Err(Error::with_reason(Code::PermissionDenied, "NOT_THE_OWNER", message));
    }
    Ok((tx, claim))
}

/// The error for a call on a claim that its holder no longer has.
fn lost(claim: &Claim) -> Error {
    let (reason, what) = match claim.progress.stage {
        Stage::Closing(End::Done) | Stage::Ended(End::Done) => ("CLAIM_ENDED", "is done"),
        Stage::Closing(End::Cancelled) | Stage::Ended(End::Cancelled) => {
            ("CLAIM_ENDED", "was cancelled")
        }
        Stage::Closing(_) | Stage::Ended(_) => ("CLAIM_ENDED", "was abandoned"),
        _ if claim.has_expired() => ("CLAIM_EXPIRED", "has expired"),
        _ => ("CLAIM_RELEASED", "was released"),
    };
    let causes = Some(sentence(&claim.progress.causes)).filter(|causes| !causes.is_empty());
    let causes = causes.map_or_default(|causes| format!(" ({causes})"));
    let (id, node) = (claim.id, &claim.node);
    let message =
        format!("claim {id} {what}{causes}; claim {node} again before any more work on it");
    Error::with_reason(Code::Aborted, reason, message)
}

pub async fn renew(call: &Mutation, id: ClaimId) -> Result<()> {
    let (mut tx, claim) = lock(call, id).await?;
    // Only the reconciler expires a claim, since only it knows what time doesn't count.
    if !claim.is_leased() {
        return Err(lost(&claim));
    }
    tx.renew_claim(id).await?;
    tx.audit(Audit::claim("ClaimRenewed", id, format!("for {:#}", claim.ttl)).on(&claim.node));
    call.commit(tx, Changed::Claim(id), ()).await
}

pub async fn release(
    call: &Mutation,
    id: ClaimId,
    request: &v1::ReleaseClaimRequest,
) -> Result<()> {
    let reason = parse::text(&request.reason, 1000, &At::root("reason"))?;
    let mode = v1::ReleaseMode::try_from(request.mode);
    let (release, how) = match mode.map_err(|error| At::root("mode").error(error.to_string()))? {
        v1::ReleaseMode::Unspecified | v1::ReleaseMode::Completed => {
            (Release::Completed, "completed")
        }
        v1::ReleaseMode::Failed => (Release::Failed, "failed"),
        v1::ReleaseMode::Unused => (Release::Unused, "unused"),
        v1::ReleaseMode::Abandon if reason.is_empty() => {
            return Err(At::root("reason").error("say why the claim is abandoned").into());
        }
        v1::ReleaseMode::Abandon => {
            (Release::Abandon { by: call.actor.clone(), reason: reason.into() }, "abandoned")
        }
    };
    let replacement = Some(request.replacement.as_str()).filter(|name| !name.is_empty());
    if let Some(name) = replacement {
        let at = At::root("replacement");
        at.check(object_name(name))?;
        let node = find(&call.site, id).await?.node;
        if call.site.cluster.node(&node).await?.is_some() {
            let cause = format!("{node} still exists, and only a deleted node can be replaced");
            return Err(at.error(cause).into());
        }
    }

    let (mut tx, claim) = lock(call, id).await?;
    let still_counts = match (claim.progress.stage, &claim.release) {
        (Stage::Closing(_) | Stage::Ended(_), _) | (_, Some(Release::Abandon { .. })) => false,
        // Its holder must learn that the node was not its own all along.
        _ if claim.has_expired() => release != Release::Completed || replacement.is_some(),
        _ => true,
    };
    if !still_counts {
        return Err(lost(&claim));
    }
    // A failure that has been reported stays one, and whether any work was begun is said only once.
    let release = match (&claim.release, &release) {
        (Some(earlier @ (Release::Failed | Release::Unused)), Release::Completed)
        | (Some(earlier), Release::Unused) => earlier,
        _ => &release,
    };
    tx.release_claim(id, release, replacement).await?;
    let notes = [Some(how.into()), replacement.map(|name| format!("replaced by {name}"))];
    let notes = notes.into_iter().flatten().chain((!reason.is_empty()).then(|| reason.into()));
    let message = notes.collect::<Vec<String>>().join("; ");
    tx.audit(Audit::claim("ClaimReleased", id, message).on(&claim.node));
    call.commit(tx, Changed::Claim(id), ()).await
}
