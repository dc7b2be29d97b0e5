//! What people tell a rollout to do.

use lockstep_core::{
    State,
    reason::some_of,
    rollout::{History, Orders, Signature},
    write::{Audit, Write},
};
use lockstep_proto::v1;
use tonic::Code;

use super::{Error, Result, mutation::Mutation, rollouts::history};
use crate::{
    convert::{At, parse},
    site::Changed,
};

const MAX_COMMENT: usize = 1000;

/// What an order changes. With no `audit`, things were so already.
#[derive(Default)]
struct Effect {
    orders: Orders,
    paused_by: Option<String>,
    writes: Vec<Write>,
    audit: Option<Audit>,
}

/// Works out an order from the rollout as it is, and stores it.
async fn give(
    call: &Mutation,
    name: &str,
    comment: &str,
    order: impl FnOnce(&State, &History<'_>, Signature, &mut Effect) -> Result<()>,
) -> Result<()> {
    let serial = call.site.read().position.serial;
    let mut tx = call.begin_order(serial).await?;
    let signature =
        Signature { by: call.actor.clone(), at: tx.now().await?, comment: comment.into() };
    let (number, effect) = call.site.look(|state, _| -> Result<_> {
        let history = history(state, name)?;
        let (orders, paused_by) =
            (history.newest.rollout.orders.clone(), history.paused_by.map(Into::into));
        let mut effect = Effect { orders, paused_by, ..Effect::default() };
        order(state, &history, signature, &mut effect)?;
        Ok((history.newest.rollout.number, effect))
    })?;
    tx.set_orders(name, number, &effect.orders).await?;
    tx.set_paused(name, effect.paused_by.as_deref()).await?;
    effect.audit.into_iter().for_each(|event| tx.audit(event));
    tx.decide(&effect.writes).await?;
    call.commit(tx, Changed::Config, ()).await
}

/// An order that the rollout's state does not allow, and that waiting will not make it allow.
fn refused(reason: &str, message: String) -> Error {
    Error::with_reason(Code::Aborted, reason, message)
}

fn with_comment(message: String, comment: &str) -> String {
    if comment.is_empty() { message } else { format!("{message}: {comment}") }
}

pub(super) async fn pause(call: &Mutation, name: &str) -> Result<()> {
    give(call, name, "", |_, _, signature, effect| {
        if effect.paused_by.is_none() {
            effect.paused_by = Some(signature.by);
            effect.audit = Some(Audit::plan("RolloutPaused", name, "paused"));
        }
        Ok(())
    })
    .await
}

pub(super) async fn resume(call: &Mutation, name: &str) -> Result<()> {
    give(call, name, "", |_, history, _, effect| {
        let had_failed = history.newest.rollout.failure().is_some();
        effect.orders.resumes += u32::from(had_failed);
        if effect.paused_by.take().is_some() || had_failed {
            effect.audit = Some(Audit::plan("RolloutResumed", name, "resumed"));
        }
        Ok(())
    })
    .await
}

pub(super) async fn approve(call: &Mutation, request: &v1::ApproveRolloutRequest) -> Result<()> {
    let comment = parse::text(&request.comment, MAX_COMMENT, &At::root("comment"))?;
    let (name, id) = (&request.name, Some(request.rollout).filter(|&id| id > 0));
    give(call, name, comment, |_, history, signature, effect| {
        let phase = history.approvable(request.phase.trim(), id);
        let phase = phase.map_err(|cause| refused("NOT_APPROVABLE", cause.0))?;
        let given = effect.orders.approvals.entry(phase.into()).or_default();
        if given.iter().all(|earlier| earlier.by != signature.by) {
            given.push(signature);
            let message = format!("version {}: phase {phase}", history.newest.rollout.number);
            effect.audit = Some(Audit::plan("PhaseApproved", name, with_comment(message, comment)));
        }
        Ok(())
    })
    .await
}

pub(super) async fn rollback(call: &Mutation, request: &v1::RollbackRolloutRequest) -> Result<()> {
    let reason = parse::text(&request.reason, MAX_COMMENT, &At::root("reason"))?;
    let (name, meant) = (request.name.as_str(), request.rollout);
    give(call, name, reason, |state, history, signature, effect| {
        let no_way_back = |cause: String| refused("NO_ROLLBACK", cause);
        let newest = history.newest.rollout;
        if meant != 0 && meant != newest.number {
            return Err(no_way_back(format!(
                "the newest rollout is {} ({}), not {meant}; look at what it changes first",
                newest.number, newest.cause
            )));
        }
        let plan = state.stored.plans.get(name).ok_or_else(|| {
            no_way_back(format!(
                "{name} is a node upgrade, which only its tool can undo; `pause` stops it"
            ))
        })?;
        let why = with_comment(format!("asked for by {}", signature.by), reason);
        effect.writes.push(plan.rollback(&why).map_err(|cause| no_way_back(cause.0))?);
        // Whoever pauses a bad rollout and then rolls it back wants the nodes to move.
        effect.audit =
            effect.paused_by.take().map(|_| Audit::plan("RolloutResumed", name, "for a rollback"));
        Ok(())
    })
    .await
}

pub(super) async fn retry(call: &Mutation, name: &str) -> Result<()> {
    let is_failing = call.site.look(|_, status| {
        status
            .rollouts
            .get(name)
            .is_some_and(|rollout| rollout.reasons.iter().any(|r| r.is_failure()))
    });
    give(call, name, "", |state, _, signature, effect| {
        let stored = &state.stored;
        if is_failing {
            (effect.orders.retried_at, effect.orders.resumes) =
                (Some(signature.at), effect.orders.resumes + 1);
            effect.writes.extend(
                stored.upgrades.get(name).into_iter().flat_map(|u| u.retry(&stored.claims)),
            );
            effect.audit = Some(Audit::plan("RolloutRetried", name, "what failed is tried again"));
            return Ok(());
        }
        let kept = state.kept_aside(name);
        if let Some(again) = stored.plans.get(name).and_then(|plan| plan.retry(&signature.by)) {
            effect.writes.push(again);
        } else if kept.is_empty() {
            let cause = format!("{name} has neither failed nor been rolled back");
            return Err(refused("NOTHING_TO_RETRY", cause));
        } else {
            effect.orders.recall(&kept, signature.at);
            let message = format!("what was set aside is tried again: {}", some_of(&kept));
            effect.audit = Some(Audit::plan("RolloutRetried", name, message));
        }
        Ok(())
    })
    .await
}

pub(super) async fn set_aside(call: &Mutation, request: &v1::SetNodeAsideRequest) -> Result<()> {
    let (name, node) = (request.name.as_str(), request.node.as_str());
    let reason = required(&request.reason, "say why the node is set aside")?;
    give(call, name, reason, |state, history, signature, effect| {
        let has_slot = state.stored.plans.get(name).is_some_and(|plan| plan.slots.contains_key(node));
        let has_entered = state.stored.upgrades.get(name).is_some_and(|u| u.places.contains_key(node));
        if !has_slot && !has_entered {
            let cause = format!("{node:?} does not hold {name} up; `lockstep describe rollout {name}` says what does");
            return Err(At::root("node").error(cause).into());
        }
        effect.orders.set_aside.insert(node.into(), signature);
        // If another node is failing too, that stops it again.
        effect.orders.resumes += u32::from(history.newest.rollout.failure().is_some());
        effect.audit = Some(Audit::plan("SetAsideOrdered", name, reason).on(&node.into()));
        Ok(())
    })
    .await
}

pub(super) async fn set_freeze(call: &Mutation, request: &v1::SetFreezeRequest) -> Result<()> {
    let (serial, was_frozen) = {
        let mirror = call.site.read();
        (mirror.position.serial, mirror.state.stored.freeze.is_some())
    };
    let subject = format!("cluster/{}", call.site.cluster.name);
    let reason = request
        .frozen
        .then(|| required(&request.reason, "say why the cluster is frozen"))
        .transpose()?;
    let mut tx = call.begin_order(serial).await?;
    if let Some(reason) = reason {
        let signature =
            Signature { by: call.actor.clone(), at: tx.now().await?, comment: reason.into() };
        tx.set_frozen(Some(&signature)).await?;
        tx.audit(Audit::new("ClusterFrozen", subject, reason));
    } else if was_frozen {
        tx.set_frozen(None).await?;
        tx.audit(Audit::new("ClusterUnfrozen", subject, "grants and advances go on"));
    }
    call.commit(tx, Changed::Config, ()).await
}

fn required<'a>(reason: &'a str, missing: &str) -> Result<&'a str> {
    let at = At::root("reason");
    let reason = parse::text(reason, MAX_COMMENT, &at)?;
    if reason.is_empty() { Err(at.error(missing).into()) } else { Ok(reason) }
}
