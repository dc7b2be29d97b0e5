//! The gRPC services. They record intent in Postgres, and show what the reconciler made of it.

mod apply;
pub mod auth;
mod claims;
pub mod cluster_api;
mod config;
mod delete;
mod documents;
mod enroll;
mod error;
mod fleet;
mod fleetlock;
mod json;
pub mod limits;
mod metrics;
mod mutation;
mod orders;
mod paging;
mod recover;
mod redact;
mod rollouts;
mod tokens;
mod watch;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Context;
use axum::{Extension, Router, extract::State, http::StatusCode, routing::get};
use error::{Error, Result};
use lockstep_core::reason::some_of;
use lockstep_proto::{
    MAX_REQUEST_BYTES,
    v1::{
        auth_service_server::AuthServiceServer, claim_service_server::ClaimServiceServer,
        config_service_server::ConfigServiceServer, fleet_service_server::FleetServiceServer,
        rollout_service_server::RolloutServiceServer,
    },
};
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tower_http::trace::TraceLayer;

use crate::{
    convert::At,
    site::{Changed, Site},
};

/// A health check needs no token, so it gets no room.
const MAX_PROBE_BYTES: usize = 1024;
const FRESHEN: Duration = Duration::from_secs(2);
const LONGEST_WAIT: Duration = Duration::from_secs(60);

type Reply<M> = std::result::Result<tonic::Response<M>, tonic::Status>;

/// All that is served on `--listen`, layers included, for a page to call in process.
#[derive(Clone)]
pub struct Itself(pub Router);

/// What every service shares. A caller who is limited to one cluster gets a copy with no other.
#[derive(Clone)]
struct Api {
    sites: Arc<BTreeMap<String, Arc<Site>>>,
    /// The first site.
    home: Arc<Site>,
    access: auth::Access,
    limits: limits::Limits,
    watches: Arc<watch::Watches>,
    stopping: CancellationToken,
}

impl Api {
    /// A cluster that has been read. Until then it would answer that nothing exists.
    fn site(&self, cluster: &str) -> Result<&Arc<Site>> {
        let site = self.any_site(cluster)?;
        site.look(|state, status| match (state.was_synced(), &status.cluster[..]) {
            (true, _) => Ok(site),
            (false, []) => Err(Error::unavailable(&[lockstep_core::Reason::NotSynced])),
            (false, reasons) => Err(Error::unavailable(reasons)),
        })
    }

    /// The same, for a read that a program acts on. It covers what other replicas have acknowledged,
    /// or else comes with the error that says why it may not.
    async fn fresh_site(&self, cluster: &str) -> Result<(&Arc<Site>, Result<()>)> {
        let site = self.site(cluster)?;
        // Even the leader hears late of a change whose replica failed just after storing it.
        let is_fresh = if site.is_leader() {
            site.catch_up(FRESHEN).await.is_ok()
        } else {
            let told = tokio::time::timeout(FRESHEN, site.refresh(Changed::Nothing));
            matches!(told.await, Ok(Ok(())))
        };
        if is_fresh || site.is_leader() {
            return Ok((site, Ok(())));
        }
        let message = "this replica can't tell whether it is up to date, since the database or the \
                       leader does not answer; try again";
        Ok((site, Err(tonic::Status::unavailable(message).into())))
    }

    /// The site through which to store what belongs to no one cluster.
    fn home(&self) -> &Arc<Site> {
        let attached = self.sites.values().find(|site| site.store.cluster() != 0);
        attached.filter(|_| self.home.store.cluster() == 0).unwrap_or(&self.home)
    }

    fn any_site(&self, cluster: &str) -> Result<&Arc<Site>> {
        let only =
            self.sites.values().next().filter(|_| cluster.is_empty() && self.sites.len() == 1);
        only.or(self.sites.get(cluster)).ok_or_else(|| {
            let known = some_of(self.sites.keys());
            if cluster.is_empty() {
                At::root("cluster").error(format!("name one with --cluster: {known}")).into()
            } else {
                Error::not_found("cluster", cluster, &format!("this service manages {known}"))
            }
        })
    }

    /// Opens a mutating call. `address` picks its cluster and its `request_id`.
    fn mutation<M: prost::Name>(
        &self,
        request: tonic::Request<M>,
        address: impl FnOnce(&M) -> (&String, &String),
    ) -> Result<(mutation::Mutation, M)> {
        let (caller, request) = auth::open(request)?;
        let (cluster, id) = address(&request);
        // A lease can be renewed while its cluster is out of reach.
        let is_renewal = M::NAME == <lockstep_proto::v1::RenewClaimRequest as prost::Name>::NAME;
        let site = if is_renewal { self.any_site(cluster) } else { self.site(cluster) };
        Ok((mutation::Mutation::new(site?, caller, id, &request)?, request))
    }

    /// Runs a long poll, which a shutdown cuts short.
    async fn long_poll(
        &self,
        site: &Site,
        timeout: Option<prost_types::Duration>,
        test: impl Fn(&lockstep_core::State, &lockstep_core::status::Status) -> bool,
    ) -> Result<()> {
        self.stopping.run_until_cancelled(site.wait(wait_limit(timeout)?, test)).await;
        Ok(())
    }
}

/// How long a long poll with this `timeout` may take.
fn wait_limit(timeout: Option<prost_types::Duration>) -> Result<Duration> {
    let limit = timeout.map_or(Ok(LONGEST_WAIT), Duration::try_from);
    Ok(limit.map_err(|_| At::root("timeout").error("it is negative"))?.min(LONGEST_WAIT))
}

/// All that is served on `--listen`. Until `started` fires, nearly all of it waits.
pub async fn router(
    sites: &[Arc<Site>],
    admin_token: &str,
    access: &auth::Args,
    pages: Router,
    limits: &limits::Args,
    started: CancellationToken,
    stopping: CancellationToken,
) -> anyhow::Result<Router> {
    let home = sites.first().context("there is no cluster to serve")?.clone();
    let access =
        auth::Access::start(admin_token, access, sites, home.store.clone(), stopping.clone())?;
    let sites = sites.iter().map(|site| (site.cluster.name.clone(), site.clone())).collect();
    let watches = Arc::default();
    let limits = limits::Limits::new(limits);
    let api = Api {
        sites: Arc::new(sites),
        home,
        access: access.clone(),
        limits: limits.clone(),
        watches,
        stopping,
    };

    let all = auth::scope::router(api, routes, pages)
        .await?
        .layer(axum::middleware::from_fn_with_state(limits, limits::pace))
        .layer(axum::middleware::from_fn_with_state(access, auth::guard))
        .layer(axum::middleware::from_fn(crate::metrics::time_rpcs))
        .layer(axum::middleware::from_fn_with_state(started, await_start));
    Ok(all.clone().layer(Extension(Itself(all))))
}

/// The API over the clusters of `api`, for requests that have passed the guard.
///
/// It is built once for all clusters and once for each, so what they share belongs in [`Api`]. A
/// plain HTTP route is reached only if `auth/rules.rs` has a rule for it.
async fn routes(api: Api) -> anyhow::Result<Router> {
    let (reporter, health) = tonic_health::server::health_reporter();
    reporter.set_serving::<ConfigServiceServer<Api>>().await;
    reporter.set_serving::<RolloutServiceServer<Api>>().await;
    reporter.set_serving::<ClaimServiceServer<Api>>().await;
    reporter.set_serving::<FleetServiceServer<Api>>().await;
    reporter.set_serving::<AuthServiceServer<Api>>().await;
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(lockstep_proto::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            // So that a generic client can show the details of an error.
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    let grpc = Routes::new(health.max_decoding_message_size(MAX_PROBE_BYTES))
        .add_service(reflection().build_v1()?)
        .add_service(reflection().build_v1alpha()?)
        .add_service(
            ConfigServiceServer::new(api.clone()).max_decoding_message_size(MAX_REQUEST_BYTES),
        )
        .add_service(RolloutServiceServer::new(api.clone()))
        .add_service(ClaimServiceServer::new(api.clone()))
        .add_service(FleetServiceServer::new(api.clone()))
        .add_service(AuthServiceServer::new(api.clone()))
        .into_axum_router()
        .layer(TraceLayer::new_for_grpc().make_span_with(call_span).on_failure(()));
    let probes = Router::new().route("/healthz", get("ok\n")).route("/readyz", get(readiness));
    let probes = probes.route("/metrics", get(metrics::scrape));
    Ok(probes.merge(fleetlock::router()).merge(json::router()).with_state(api).merge(grpc))
}

/// Holds calls back while the clusters are first read. Another replica may be leading, so leases
/// run, and renewals can't wait.
async fn await_start(
    State(started): State<CancellationToken>,
    request: axum::extract::Request,
    next: axum::middleware::Next,
) -> axum::response::Response {
    if !matches!(
        request.uri().path(),
        "/healthz" | "/readyz" | "/lockstep.v1.ClaimService/RenewClaim"
    ) {
        started.cancelled().await;
    }
    next.run(request).await
}

/// Names only an RPC. Any other path may be a mistyped FleetLock URL, with a token in it.
fn call_span(request: &axum::extract::Request) -> tracing::Span {
    let rpc =
        request.extensions().get::<axum::extract::MatchedPath>().map(|_| request.uri().path());
    tracing::debug_span!("call", rpc)
}

/// Ready means that the webhook can answer. One cluster that is out of reach must not take the
/// replica from the others.
async fn readiness(State(api): State<Api>) -> (StatusCode, &'static str) {
    if !api.stopping.is_cancelled() && api.sites.values().any(|site| site.is_ready()) {
        (StatusCode::OK, "ok\n")
    } else {
        (StatusCode::SERVICE_UNAVAILABLE, "not ready\n")
    }
}
