//! Asking for a node, by name or as the next of an upgrade.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use lockstep_core::{
    Reason, State,
    claim::{Claim, Stage, Target},
    names::{ClaimId, NodeName},
    status::{RolloutState, Status},
    upgrade::Upgrade,
    write::Audit,
};
use lockstep_proto::v1::{self, Kind};
use tokio::time::Instant;
use tonic::Code;

use super::{claim_id, find};
use crate::{
    api::{
        Api, Error, Result, documents,
        fleet::known_node,
        mutation::{Mutation, PATIENCE},
        wait_limit,
    },
    convert::{At, parse},
    site::Changed,
};

/// Stores a claim. One that may not queue is granted by the time this returns, or refused.
pub async fn create(call: &Mutation, request: &v1::CreateClaimRequest) -> Result<Claim> {
    learn_of(call, &request.upgrade).await?;
    let mut claim = draft(call, request)?;
    if request.no_queue {
        let reasons = call.site.look(|state, status| sure_obstacles(&claim, state, status));
        // A request that has been answered gets that answer, however full the budget is by now.
        if !reasons.is_empty() && call.recall::<String>().await?.is_none() {
            return Err(Error::not_now(&claim.node, &reasons));
        }
    }
    // Drafted again once the state has caught up, since an upgrade gives its claims their target.
    let attempt = || async { store(call, &draft(call, request)?, false).await };
    let id = claim_id(&call.run(attempt).await?)?;
    if request.no_queue {
        let is_queued = |claim: &Claim| claim.progress.stage == Stage::Queued;
        call.site
            .wait(PATIENCE, |state, _| !state.stored.claims.get(&id).is_some_and(is_queued))
            .await;
    }
    claim = find(&call.site, id).await?;
    if request.no_queue && claim.progress.grant.is_none() && !claim.is_leased() {
        return Err(Error::not_now(&claim.node, &claim.progress.causes));
    }
    Ok(claim)
}

/// Claims the next node of an upgrade, unless there is none in time.
pub async fn next(
    api: &Api,
    call: &Mutation,
    request: &v1::ClaimNextRequest,
) -> Result<Option<Claim>> {
    let (site, name) = (&call.site, request.upgrade.as_str());
    let v1::ClaimNextRequest { upgrade, holder, ttl, no_drain, target, .. } = request.clone();
    let asked =
        v1::CreateClaimRequest { upgrade, holder, ttl, no_drain, target, ..Default::default() };
    learn_of(call, name).await?;
    site.look(|state, _| named_upgrade(state, name).map(drop))?;
    let deadline = Instant::now() + wait_limit(request.timeout)?;
    let next = |status: &Status| -> Option<NodeName> { status.rollouts.get(name)?.next.clone() };
    let is_over = |state: &State, status: &Status| {
        let ended = |state| matches!(state, RolloutState::Finished | RolloutState::Failed);
        !state.stored.upgrades.contains_key(name)
            || status.fresh_rollout(name).is_some_and(|r| ended(r.state))
    };
    loop {
        let turn = site.picking.lock().await;
        let pick = || async {
            // A follower's status trails, and may name a node that has been upgraded since.
            if !site.is_leader() {
                site.refresh(Changed::Nothing).await?;
            }
            // The upgrade may have been given another target since this call began.
            let claim = draft(call, &asked)?;
            let step = site.look(|state, status| {
                let is_current = state.stored.upgrades.get(name)?.spec.target == claim.target;
                Some(Claim { node: next(status).filter(|_| is_current)?, ..claim })
            });
            match step {
                Some(step) => store(call, &step, true).await,
                None => Ok(String::new()),
            }
        };
        let id = call.run(pick).await?;
        drop(turn);
        if !id.is_empty() {
            return Ok(Some(find(site, claim_id(&id)?).await?));
        }
        let left = deadline.saturating_duration_since(Instant::now());
        if left == Duration::ZERO || api.stopping.is_cancelled() || site.look(is_over) {
            return Ok(None);
        }
        let news =
            site.wait(left, |state, status| next(status).is_some() || is_over(state, status));
        api.stopping.run_until_cancelled(news).await;
    }
}

/// An upgrade that is not known may just have been applied through another replica.
async fn learn_of(call: &Mutation, upgrade: &str) -> Result<()> {
    let is_known = call.site.read().state.stored.upgrades.contains_key(upgrade);
    if upgrade.is_empty() || is_known { Ok(()) } else { call.catch_up().await }
}

fn named_upgrade<'a>(state: &'a State, name: &str) -> Result<&'a Upgrade> {
    state.stored.upgrades.get(name).ok_or_else(|| documents::unknown(Kind::NodeUpgrade, name))
}

/// The claim that a request asks for.
fn draft(call: &Mutation, request: &v1::CreateClaimRequest) -> Result<Claim> {
    let holder = parse::text(&request.holder, 253, &At::root("holder"))?;
    if !(-100..=100).contains(&request.priority) {
        return Err(At::root("priority").error("it has to be from -100 to 100").into());
    }
    let mut target =
        parse::target(&request.target.clone().unwrap_or_default(), &At::root("target"))?;
    let upgrade = Some(request.upgrade.as_str()).filter(|name| !name.is_empty());
    if let Some(name) = upgrade {
        let own =
            call.site.look(|state, _| named_upgrade(state, name).map(|u| u.spec.target.clone()))?;
        if target != Target::default() && !target.means(&own) {
            return Err(At::root("target")
                .error(format!("that of {name} is {own}, and not {target}"))
                .into());
        }
        target = own;
    }
    Ok(Claim {
        // Never one of a claim that has been deleted, whose holder may still name it.
        id: ClaimId(uuid::Uuid::new_v4()),
        node: request.node.as_str().into(),
        holder: if holder.is_empty() { &call.actor } else { holder }.into(),
        owner: call.actor.clone(),
        upgrade: upgrade.map(Into::into),
        priority: request.priority,
        target,
        ttl: ttl(request.ttl)?,
        drain: !request.no_drain,
        queue: !request.no_queue,
        ..Claim::default()
    })
}

fn ttl(ttl: Option<prost_types::Duration>) -> Result<SignedDuration> {
    let Some(ttl) = ttl else { return Ok(SignedDuration::from_hours(1)) };
    if (1..=7 * 24 * 3600).contains(&ttl.seconds) && (0..1_000_000_000).contains(&ttl.nanos) {
        Ok(SignedDuration::new(ttl.seconds, ttl.nanos))
    } else {
        Err(Error::bad_field(
            Code::OutOfRange,
            At::root("ttl").error("it has to be from 1 second to 7 days"),
        ))
    }
}

/// What is known from memory to refuse `claim` now. A fleet that polls for a full budget then costs
/// the database no write, and without a `request_id` no read either.
fn sure_obstacles(claim: &Claim, state: &State, status: &Status) -> Vec<Reason> {
    let claims = &state.stored.claims;
    let holder = claims.values().find(|other| other.node == claim.node && other.grant().is_some());
    let is_own = holder.is_some_and(|holder| holder.can_pass_to(&claim.holder, &claim.owner));
    match (state.nodes.get(&claim.node), &status.ledger) {
        (Some(node), Some(ledger)) if !is_own => {
            let reasons =
                state.claim_obstacles(node, &claim.target, holder, ledger, Timestamp::now());
            if unplanned(&reasons).is_some() { vec![] } else { reasons }
        }
        _ => vec![],
    }
}

fn unplanned(reasons: &[Reason]) -> Option<&Reason> {
    reasons.iter().find(|reason| matches!(reason, Reason::TargetUnplanned { .. }))
}

/// Stores a claim, and returns its ID. A node that `is_picked` for it is picked for no other.
async fn store(call: &Mutation, claim: &Claim, is_picked: bool) -> Result<String> {
    call.synced().await?;
    let node = known_node(&call.site, &claim.node).await?;
    call.site.look(|state, _| -> Result<_> {
        if let Some(reason) = unplanned(&state.target_obstacles(&node, &claim.target)) {
            return Err(At::root("target").error(reason.to_string()).into());
        }
        match &claim.upgrade {
            Some(name) if !named_upgrade(state, name)?.spec.selector.matches(&node.facts) => {
                Err(At::root("node").error(format!("{name} does not select {}", node.name)).into())
            }
            Some(name) if named_upgrade(state, name)?.is_outgrown_by(&node) => {
                let cause = format!("{name} has finished, and {} is past its target", node.name);
                Err(At::root("node").error(cause).into())
            }
            _ => Ok(()),
        }
    })?;
    let mut tx = call.begin().await?;
    if let Some(upgrade) = claim.upgrade.as_ref().filter(|_| is_picked) {
        tx.pick(upgrade, &claim.node).await?;
    }
    tx.insert_claim(claim, call.request_id()).await?;
    let purpose = (claim.target != Target::default()).then(|| format!(", to {}", claim.target));
    let message =
        format!("by {}, for {:#}{}", claim.holder, claim.ttl, purpose.unwrap_or_default());
    tx.audit(Audit::claim("ClaimRequested", claim.id, message).on(&claim.node));
    call.commit(tx, Changed::Claim(claim.id), claim.id.to_string()).await
}
