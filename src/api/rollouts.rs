//! `RolloutService`.

use lockstep_core::{
    State,
    names::DaemonSetRef,
    observed::DaemonSet,
    plan::Plan,
    preview::transitions,
    revision::Revision,
    rollout::History,
    status::{RolloutState, Status},
};
use lockstep_proto::v1::{self, rollout_service_server::RolloutService};
use tonic::{Request, Response};

use super::{
    Api, Error, Reply, Result,
    auth::{self, Role},
    orders,
    paging::Page,
    redact::redacted,
};
use crate::{convert::show, site::Site};

#[tonic::async_trait]
impl RolloutService for Api {
    async fn get_rollout(
        &self,
        request: Request<v1::GetRolloutRequest>,
    ) -> Reply<v1::GetRolloutResponse> {
        let (caller, request) = auth::open(request)?;
        let (site, freshness) = self.fresh_site(&request.cluster).await?;
        let rollout = site.look(|state, status| -> Result<_> {
            // What is known can be shown in an outage, but not that something is missing.
            if state.stored.history(&request.name).is_none() {
                freshness?;
            }
            let plan = state.stored.plans.get(request.name.as_str());
            let changes = plan.map_or_default(|plan| changes(state, plan, caller.role));
            Ok(v1::Rollout { changes, ..shown(&request.name, state, status)? })
        })?;
        Ok(Response::new(v1::GetRolloutResponse { rollout: Some(rollout) }))
    }

    async fn get_rollout_progress(
        &self,
        request: Request<v1::GetRolloutProgressRequest>,
    ) -> Reply<v1::GetRolloutProgressResponse> {
        let v1::GetRolloutProgressRequest { cluster, name } = request.into_inner();
        let site = self.site(&cluster)?;
        let rollout =
            site.look(|state, _| history(state, &name).map(|h| h.newest.rollout.clone()))?;
        Ok(Response::new(site.store.progress(&name, &rollout).await.map_err(Error::from)?))
    }

    async fn list_rollouts(
        &self,
        request: Request<v1::ListRolloutsRequest>,
    ) -> Reply<v1::ListRolloutsResponse> {
        let request = request.into_inner();
        let page = Page::<String>::new(request.page_size, &request.page_token)?;
        let (rollouts, next_page_token) = self.site(&request.cluster)?.look(|state, status| {
            let names = state.stored.rollout_names();
            let rest = names.range::<str, _>(page.rest());
            page.cut(rest.filter_map(|name| show::rollout(name, state, status)), |found| {
                found.name.clone()
            })
        });
        Ok(Response::new(v1::ListRolloutsResponse { rollouts, next_page_token }))
    }

    async fn wait_rollout(
        &self,
        request: Request<v1::WaitRolloutRequest>,
    ) -> Reply<v1::WaitRolloutResponse> {
        let request = request.into_inner();
        let ((site, freshness), name) =
            (self.fresh_site(&request.cluster).await?, request.name.as_str());
        // Or it could take the last version's end for this one's.
        freshness?;
        let sets: Vec<_> = site.look(|state, _| {
            state
                .stored
                .plans
                .get(name)
                .into_iter()
                .flat_map(|plan| plan.members.keys().cloned())
                .collect()
        });
        // The caller may have changed a template a moment ago, and our watch not have seen it yet.
        let read = async |set: DaemonSetRef| Ok((site.cluster.daemon_set(&set).await?, set));
        let live: Result<Vec<_>> = futures::future::try_join_all(sets.into_iter().map(read)).await;
        let live = live?;
        self.long_poll(site, request.timeout, |state, status| {
            is_at_rest(name, &live, state, status)
        })
        .await?;
        let rollout = site.look(|state, status| -> Result<_> {
            use v1::RolloutState::{Paused, Progressing, RollingBack};
            let mut rollout = shown(name, state, status)?;
            if !matches!(rollout.state(), Paused | RollingBack)
                && !is_at_rest(name, &live, state, status)
            {
                rollout.set_state(Progressing);
            }
            Ok(rollout)
        })?;
        Ok(Response::new(v1::WaitRolloutResponse { rollout: Some(rollout) }))
    }

    async fn pause_rollout(
        &self,
        request: Request<v1::PauseRolloutRequest>,
    ) -> Reply<v1::PauseRolloutResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::pause(&call, &request.name)).await?;
        Ok(Response::new(v1::PauseRolloutResponse { rollout: present(&call.site, &request.name)? }))
    }

    async fn resume_rollout(
        &self,
        request: Request<v1::ResumeRolloutRequest>,
    ) -> Reply<v1::ResumeRolloutResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::resume(&call, &request.name)).await?;
        Ok(Response::new(v1::ResumeRolloutResponse {
            rollout: present(&call.site, &request.name)?,
        }))
    }

    async fn approve_rollout(
        &self,
        request: Request<v1::ApproveRolloutRequest>,
    ) -> Reply<v1::ApproveRolloutResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::approve(&call, &request)).await?;
        Ok(Response::new(v1::ApproveRolloutResponse {
            rollout: present(&call.site, &request.name)?,
        }))
    }

    async fn rollback_rollout(
        &self,
        request: Request<v1::RollbackRolloutRequest>,
    ) -> Reply<v1::RollbackRolloutResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::rollback(&call, &request)).await?;
        Ok(Response::new(v1::RollbackRolloutResponse {
            rollout: present(&call.site, &request.name)?,
        }))
    }

    async fn retry_rollout(
        &self,
        request: Request<v1::RetryRolloutRequest>,
    ) -> Reply<v1::RetryRolloutResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::retry(&call, &request.name)).await?;
        Ok(Response::new(v1::RetryRolloutResponse { rollout: present(&call.site, &request.name)? }))
    }

    async fn set_node_aside(
        &self,
        request: Request<v1::SetNodeAsideRequest>,
    ) -> Reply<v1::SetNodeAsideResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::set_aside(&call, &request)).await?;
        Ok(Response::new(v1::SetNodeAsideResponse { rollout: present(&call.site, &request.name)? }))
    }

    async fn set_freeze(
        &self,
        request: Request<v1::SetFreezeRequest>,
    ) -> Reply<v1::SetFreezeResponse> {
        let (call, request) = self.mutation(request, |r| (&r.cluster, &r.request_id))?;
        call.run(|| orders::set_freeze(&call, &request)).await?;
        Ok(Response::new(v1::SetFreezeResponse {}))
    }
}

fn unknown(name: &str) -> Error {
    Error::not_found("rollout", name, "`lockstep get rollouts` lists them")
}

pub(super) fn history<'a>(state: &'a State, name: &str) -> Result<History<'a>> {
    state.stored.history(name).ok_or_else(|| unknown(name))
}

fn shown(name: &str, state: &State, status: &Status) -> Result<v1::Rollout> {
    show::rollout(name, state, status).ok_or_else(|| unknown(name))
}

/// The rollout in the reply to a change. Its caller acts on the state, so one from before won't do.
pub(super) fn present(site: &Site, name: &str) -> Result<Option<v1::Rollout>> {
    site.look(|state, status| {
        let mut rollout = shown(name, state, status)?;
        if status.fresh_rollout(name).is_none() {
            rollout.set_state(v1::RolloutState::Progressing);
        }
        Ok(Some(rollout))
    })
}

/// Whether the rollout will get no further by itself, with its DaemonSets at least as new as `live`.
fn is_at_rest(
    name: &str,
    live: &[(Option<DaemonSet>, DaemonSetRef)],
    state: &State,
    status: &Status,
) -> bool {
    let Some(history) = state.stored.history(name) else { return true };
    let Some(rollout) = status.fresh_rollout(name) else { return false };
    let covers =
        |(live, set): &(Option<DaemonSet>, DaemonSetRef)| match (live, rollout.seen.get(set)) {
            (Some(live), Some((uid, generation))) => {
                live.uid == *uid && live.generation <= *generation
            }
            (None, None) => true,
            _ => state.plan_of(set).is_none_or(|plan| **plan.name() != *name),
        };
    use RolloutState::{Failed, Finished, NeedsApproval, RolledBack};
    matches!(rollout.state, Finished | Failed | RolledBack | NeedsApproval)
        && rollout.version == history.newest.rollout.number
        // A template that is still being read may be about to supersede it.
        && !rollout.reasons.iter().any(|reason| reason.is_momentary())
        && live.iter().all(covers)
}

/// What the newest version of `plan` changes.
fn changes(state: &State, plan: &Plan, role: Role) -> Vec<v1::RevisionChange> {
    let change = |((set, from, to), nodes): (lockstep_core::preview::Transition<'_>, u32)| {
        let catalog = state.catalog(set);
        let (from, to) = (from.and_then(|id| catalog.get(id)), catalog.get(to)?);
        Some(v1::RevisionChange {
            daemon_set: set.to_string(),
            from_revision: from.map_or("", Revision::name).into(),
            to_revision: to.name().into(),
            nodes,
            diff: diff(from, to, role),
        })
    };
    transitions(state, plan).into_iter().filter_map(change).collect()
}

fn diff(from: Option<&Revision>, to: &Revision, role: Role) -> String {
    let of = |role| {
        let yaml = |revision: &Revision| {
            let template = lockstep_core::template::comparable(revision.template.json.clone());
            serde_saphyr::to_string(&redacted(&template, role)).unwrap_or_default()
        };
        let (old, new) = (from.map_or_default(yaml), yaml(to));
        let diff = similar::TextDiff::from_lines(&old, &new);
        let names = (from.map_or("nothing", Revision::name), to.name());
        diff.unified_diff().header(names.0, names.1).to_string()
    };
    let changed_lines =
        |diff: &str| diff.lines().filter(|line| line.starts_with(['+', '-'])).count();
    let shown = of(role);
    if role < Role::Admin && changed_lines(&shown) < changed_lines(&of(Role::Admin)) {
        shown + "# Literal env values differ too. Only an admin's token shows them.\n"
    } else {
        shown
    }
}
