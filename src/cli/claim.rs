//! `claim` and `renew`, and the steps of a claim's life that other commands share.

use std::{pin::pin, time::Duration};

use lockstep_proto::{
    Lease,
    v1::{self, ClaimState, ReleaseMode},
};
use tokio::time::timeout;
use tonic::Response;

use super::{
    Failure, Result,
    interrupts::Interrupts,
    output::{self, Progress},
    session::{Session, request_id, required, wire_duration},
    target, words,
};

/// A wait answers early only for its state, so this is how fresh the reasons on show are.
const REFRESH: Duration = Duration::from_secs(1);

/// How long an interrupted `claim` may take to withdraw. Supervisors don't wait much longer.
const WITHDRAWAL: Duration = Duration::from_secs(8);

/// The arguments of `claim`.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  id=$(lockstep claim node-7 --to kubeletVersion=1.34.3)
  ./upgrade node-7 && lockstep release $id || lockstep release $id --failed

  lockstep claim node-7 --to reboot --ttl 20m --no-queue

Ctrl-C withdraws the claim.
Exit status: 0 held, 1 failed or ended before it was held, 3 not now (with --no-queue).")]
pub struct Claim {
    /// The node's name
    node: String,
    #[command(flatten)]
    terms: Terms,
}

/// The flags that say what kind of claim is wanted.
#[derive(Debug, clap::Args)]
pub(super) struct Terms {
    /// Who is asking [default: USER@HOST]
    #[arg(long, value_name = "NAME")]
    holder: Option<String>,
    /// What the node will be afterwards: `reboot`, or the value of kubeletVersion, kernelVersion,
    /// containerRuntimeVersion, osImage or a label. Repeatable
    #[arg(long, value_name = "FACT=VALUE|reboot")]
    to: Vec<String>,
    /// How long the claim lasts without a renewal
    #[arg(long, default_value = "1h", value_name = "TIME", value_parser = words::parse_duration)]
    ttl: Duration,
    /// Cordon the node, but leave its pods
    #[arg(long)]
    no_drain: bool,
    /// Exit with status 3 rather than wait for a turn
    #[arg(long)]
    no_queue: bool,
    /// From -100 to 100. For each point, it queues as if it had come an hour earlier
    #[arg(long, default_value_t = 0, value_name = "N", allow_negative_numbers = true)]
    priority: i32,
    /// The node upgrade that the work is part of, which gives the target
    #[arg(long, value_name = "NAME")]
    upgrade: Option<String>,
}

impl Terms {
    /// The request for a node by name.
    pub fn for_node(self, session: &Session, node: String) -> Result<v1::CreateClaimRequest> {
        Ok(v1::CreateClaimRequest {
            cluster: session.cluster(),
            request_id: request_id(),
            node,
            holder: self.holder.unwrap_or_else(user_at_host),
            target: target::parse(&self.to)?,
            ttl: wire_duration(self.ttl),
            no_drain: self.no_drain,
            no_queue: self.no_queue,
            priority: self.priority,
            upgrade: self.upgrade.unwrap_or_default(),
        })
    }

    /// The request for the next node of the upgrade, with no ID yet.
    pub fn for_next(self, session: &Session) -> Result<v1::ClaimNextRequest> {
        if self.no_queue || self.priority != 0 {
            return Err(Failure::usage("--no-queue and --priority are only for a named node")
                .with([
                    "An upgrade's nodes are taken when they can be granted, and never queue.",
                ]));
        }
        let v1::CreateClaimRequest { cluster, upgrade, holder, ttl, no_drain, target, .. } =
            self.for_node(session, String::new())?;
        Ok(v1::ClaimNextRequest {
            cluster,
            upgrade,
            holder,
            ttl,
            no_drain,
            target,
            ..Default::default()
        })
    }
}

impl Claim {
    pub(super) async fn run(self, session: Session) -> Result {
        let request = self.terms.for_node(&session, self.node)?;
        let session = session.patient().await?;
        let mut interrupts = Interrupts::catch(&[])?;

        let mut creating = pin!(create(&session, request));
        let Some(claim) = interrupts.unless(&mut creating).await.transpose()? else {
            // The service may have the request already, and only its answer names the claim.
            return Err(withdraw(&session, creating, &mut interrupts).await);
        };
        let mut progress = Progress::default();
        let lease = session.keep(&claim);
        let holding = hold(&session, &lease, claim.clone(), |claim| progress.update(status(claim)));
        match interrupts.unless(holding).await {
            Some(held) => output::print([held?.id]),
            None => Err(withdraw(&session, async { Ok(claim) }, &mut interrupts).await),
        }
    }
}

fn user_at_host() -> String {
    let [user, host] = [whoami::username(), whoami::hostname()]
        .map(|name| name.unwrap_or_else(|_| "unknown".to_owned()));
    format!("{user}@{host}")
}

/// Gives up a claim after a signal, and says how that went. A second signal stops the attempt.
async fn withdraw(
    session: &Session,
    claim: impl Future<Output = Result<v1::Claim>>,
    interrupts: &mut Interrupts,
) -> Failure {
    let withdrawing = async {
        // It may just have become held. No work was done, so it must not wait for its target.
        let request = release_request(session, &claim.await?.id, ReleaseMode::Unused);
        release(session, request).await
    };
    match interrupts.unless(timeout(WITHDRAWAL, withdrawing)).await {
        Some(Ok(Ok(claim))) => Failure::new(format!("interrupted; withdrew claim {}", claim.id)),
        Some(Ok(Err(failure))) => failure,
        Some(Err(_)) | None => Failure::new("interrupted, and the claim could not be withdrawn")
            .with(["It lasts until its lease ends. Find it with `lockstep get claims`, then use \
                    `lockstep release CLAIM --failed`."]),
    }
}

/// The arguments of `renew`.
#[derive(Debug, clap::Args)]
#[command(after_help = "Example:\n  while sleep 600; do lockstep renew $id || break; done")]
pub struct Renew {
    /// The ID that `claim` printed
    claim: String,
}

impl Renew {
    pub(super) async fn run(self, session: Session) -> Result {
        let (cluster, request_id) = (session.cluster(), request_id());
        let request = v1::RenewClaimRequest { cluster, request_id, id: self.claim };
        let reply = session.call(request, async |api, r| api.claims().renew_claim(r).await);
        let claim = required(reply.await?.claim)?;
        let until = words::moment(claim.expire_time);
        output::print([format!("claim/{} renewed until {until}", claim.id)])
    }
}

/// Asks for a node.
pub(crate) async fn create(
    session: &Session,
    request: v1::CreateClaimRequest,
) -> Result<v1::Claim> {
    required(session.call(request, async |api, r| api.claims().create_claim(r).await).await?.claim)
}

/// Waits until a claim is held, while `lease` keeps it alive. The holder gets a whole lease.
pub(crate) async fn hold(
    session: &Session,
    lease: &Lease,
    mut claim: v1::Claim,
    mut observe: impl FnMut(&v1::Claim),
) -> Result<v1::Claim> {
    while claim.state() < ClaimState::Held {
        observe(&claim);
        claim = wait(session, &claim.id, ClaimState::Held).await?;
    }
    if claim.state() == ClaimState::Held {
        observe(&claim);
        claim = session.call((), async |_, ()| lease.renew().await.map(Response::new)).await?;
    }
    if claim.state() == ClaimState::Held {
        return Ok(claim);
    }
    Err(Failure::new(format!("claim {} ended before {} was held", claim.id, claim.node))
        .with(claim.cause.iter().map(words::reason)))
}

/// A request for [`release`], with no reason or replacement.
pub(crate) fn release_request(
    session: &Session,
    id: &str,
    mode: ReleaseMode,
) -> v1::ReleaseClaimRequest {
    v1::ReleaseClaimRequest {
        cluster: session.cluster(),
        request_id: request_id(),
        id: id.into(),
        mode: mode.into(),
        ..Default::default()
    }
}

/// Gives a node back.
pub(crate) async fn release(
    session: &Session,
    request: v1::ReleaseClaimRequest,
) -> Result<v1::Claim> {
    required(session.call(request, async |api, r| api.claims().release_claim(r).await).await?.claim)
}

/// Waits until a claim has ended, in whichever way.
pub(crate) async fn settle(
    session: &Session,
    mut claim: v1::Claim,
    mut observe: impl FnMut(&v1::Claim),
) -> Result<v1::Claim> {
    while claim.state() < ClaimState::Done {
        observe(&claim);
        claim = wait(session, &claim.id, ClaimState::Done).await?;
    }
    Ok(claim)
}

/// The claim when it has reached `state`, or as it is in a moment.
pub(super) async fn wait(session: &Session, id: &str, state: ClaimState) -> Result<v1::Claim> {
    let request = v1::WaitClaimRequest {
        cluster: session.cluster(),
        id: id.into(),
        state: state.into(),
        timeout: wire_duration(REFRESH),
    };
    required(session.call(request, async |api, r| api.claims().wait_claim(r).await).await?.claim)
}

/// A claim's state, and under it what it waits for.
pub(super) fn status(claim: &v1::Claim) -> Vec<String> {
    let state =
        format!("claim/{} on {}: {}", claim.id, claim.node, words::lowercase(claim.state()));
    let reasons = claim.cause.iter().chain(&claim.reasons);
    [state]
        .into_iter()
        .chain(reasons.map(|reason| format!("  {}", words::reason(reason))))
        .collect()
}
