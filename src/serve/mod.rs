//! `lockstep serve`: puts the parts together, and takes them down in order.

mod args;
mod start;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Result, anyhow};
pub use args::{Args, NAMESPACE};
use futures::FutureExt;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use crate::{
    admission, api, cli::interrupts::Interrupts, cluster::Cluster, listen, logging, notify,
    reconcile, retention, site::Site, store::Database,
};

/// How long calls that are under way get to finish.
const GRACE: Duration = Duration::from_secs(5);

/// Serves until SIGINT or SIGTERM.
pub async fn run(args: Args) -> Result<()> {
    logging::start();
    let mut interrupts = Interrupts::catch(&[])?;
    let Some(mut server) = interrupts.unless(Server::start(args)).await.transpose()? else {
        return Ok(());
    };
    let outcome = interrupts.unless(server.failure()).await.map_or(Ok(()), Err);
    tracing::info!("stopping");
    server.stop().await;
    outcome
}

/// A running service.
pub struct Server {
    address: SocketAddr,
    token: String,
    stopping: CancellationToken,
    /// The API, which stops first, since its calls need the rest.
    front: JoinSet<anyhow::Error>,
    /// The reconcilers and the webhooks.
    back: JoinSet<anyhow::Error>,
    database: Database,
    sites: Vec<Arc<Site>>,
    private: Option<private::Postgres>,
}

impl Server {
    /// Starts it, and returns when it is ready.
    pub async fn start(args: Args) -> Result<Self> {
        let token = args.admin_token()?;
        let notifier = notify::Notifier::new(&args.notify)?;
        let api_socket = listen::Listener::bind(args.listen, &args.tls).await?;
        let webhook_socket = listen::bind(args.webhook_listen, "--webhook-listen").await?;
        let clusters = args.clusters().await?;
        args.access.check(clusters.iter().map(|cluster| &*cluster.name))?;
        let (webhook_url, host) = args.webhook_url(&clusters, webhook_socket.local_addr()?)?;
        let keyring = admission::Keyring::new(&webhook_url, &host).await?;
        let (database, private) = match &args.database_url {
            Some(url) => (Database::new(url)?, None),
            None => {
                let postgres = private::start(&args.state_dir()?).await?;
                (Database::new(&postgres.url())?, Some(postgres))
            }
        };

        let (address, stopping) = (api_socket.local_addr()?, CancellationToken::new());
        let (front, back) = (JoinSet::new(), JoinSet::new());
        let mut server =
            Self { address, token, stopping, front, back, database, sites: Vec::new(), private };
        for cluster in clusters {
            server.manage(cluster, &keyring, &notifier, &args);
        }
        let sites = server.sites.clone();
        server.back.spawn(pass_on_signals(server.database.clone(), sites.clone()));
        let (tls, webhooks) =
            (keyring.tls.clone(), admission::router(keyring.clone(), args.admission.clone()));
        server.back.spawn(async move {
            let Err(error) = keyring.renew().await;
            error.context("can't renew the webhook's certificate")
        });
        let webhook_server = axum_server::from_tcp(webhook_socket.into_std()?)?.acceptor(
            axum_server::tls_rustls::RustlsAcceptor::new(tls)
                .acceptor(axum_server::accept::NoDelayAcceptor),
        );
        server.back.spawn(async move {
            let outcome = webhook_server.serve(webhooks.into_make_service()).await;
            anyhow!("the webhook server stopped: {outcome:?}")
        });

        let started = CancellationToken::new();
        let pages = crate::dashboard::router();
        let routes = api::router(
            &sites,
            &server.token,
            &args.access,
            pages,
            &args.limits,
            started.clone(),
            server.stopping.clone(),
        )
        .await?;
        let api = api_socket.serve(routes, server.stopping.clone());
        server.front.spawn(async move { anyhow!("the API server stopped: {:?}", api.await) });

        tokio::select! {
            error = server.failure() => return Err(error),
            outcome = start::wait(&sites) => outcome?,
        }
        started.cancel();
        tracing::info!(%address, webhook_url, "ready");
        Ok(server)
    }

    /// Starts all that runs for one cluster.
    fn manage(
        &mut self,
        cluster: Cluster,
        keyring: &Arc<admission::Keyring>,
        notifier: &Arc<notify::Notifier>,
        args: &Args,
    ) {
        let span = tracing::info_span!("cluster", cluster = cluster.name);
        let (site, inbox) = Site::new(cluster, self.database.store());
        self.sites.push(site.clone());
        let reconciler = Box::pin(reconcile::run(site.clone(), inbox, self.database.clone()));
        self.back.spawn(async { match reconciler.await {} }.instrument(span.clone()));

        let (keyring, notifier, args) = (keyring.clone(), notifier.clone(), args.clone());
        let chores = async move {
            let of_a_leader = || {
                let machines = api::cluster_api::run(
                    site.clone(),
                    args.kubeconfig.clone(),
                    args.machines.clone(),
                );
                let sweeps = retention::run(site.clone(), args.retention.clone());
                let all =
                    [machines.boxed(), notifier.clone().run(site.clone()).boxed(), sweeps.boxed()];
                futures::future::join_all(all).map(drop)
            };
            tokio::select! {
                never = keyring.follow(&site).boxed() => match never {},
                never = site.while_leading(of_a_leader) => match never {},
            }
        };
        self.back.spawn(chores.instrument(span));
    }

    /// Where gRPC is served.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The admin token.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Returns when a part has stopped, after which the rest is of no use.
    async fn failure(&mut self) -> anyhow::Error {
        let ended = tokio::select! {
            Some(ended) = self.front.join_next() => ended,
            Some(ended) = self.back.join_next() => ended,
        };
        ended.unwrap_or_else(Into::into)
    }

    /// Lets calls finish, and stops. The webhooks stay registered, which keeps every pin.
    pub async fn stop(mut self) {
        self.stopping.cancel();
        _ = tokio::time::timeout(GRACE, self.front.join_next()).await;
        self.front.shutdown().await;
        self.back.shutdown().await;
        let retirements = self.sites.iter().map(|site| reconcile::retire(site));
        _ = tokio::time::timeout(GRACE, futures::future::join_all(retirements)).await;
        _ = tokio::time::timeout(GRACE, self.database.close()).await;
        if let Some(postgres) = self.private {
            postgres.stop().await;
        }
    }
}

async fn pass_on_signals(database: Database, sites: Vec<Arc<Site>>) -> anyhow::Error {
    let of = |cluster| sites.iter().filter(move |site| site.store.cluster() == cluster);
    database.listen(|cluster, signal| of(cluster).for_each(|site| site.signal(signal))).await;
    anyhow!("the database's listener stopped")
}

#[cfg(feature = "sandbox")]
mod private {
    pub use lockstep_sandbox::Postgres;

    pub async fn start(state_dir: &std::path::Path) -> anyhow::Result<Postgres> {
        crate::state_dir::create(state_dir)?;
        Ok(Postgres::start(&state_dir.join("postgres")).await?)
    }
}

#[cfg(not(feature = "sandbox"))]
mod private {
    pub enum Postgres {}

    impl Postgres {
        pub fn url(&self) -> String {
            match *self {}
        }

        pub async fn stop(self) {}
    }

    pub async fn start(_: &std::path::Path) -> anyhow::Result<Postgres> {
        anyhow::bail!("this build has no private PostgreSQL; give --database-url")
    }
}
