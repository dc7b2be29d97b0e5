//! The flags of `serve`, and their checks.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, Result, ensure};

use crate::{admission, api, cluster::Cluster, listen, notify, retention, state_dir};

/// An API server tries at most 100 certificates of a chain, and the webhook's has one for each.
const MAX_CLUSTERS: usize = 64;
/// Where Lockstep keeps its Secrets unless it is told otherwise.
pub const NAMESPACE: &str = "kube-system";

/// The flags of `serve`.
#[derive(Clone, clap::Args)]
pub struct Args {
    /// PostgreSQL, as postgres://USER:PASSWORD@HOST/DATABASE [default: a private one in the state
    /// directory]
    #[arg(long, value_name = "URL", env = "LOCKSTEP_DATABASE_URL", hide_env_values = true)]
    pub database_url: Option<String>,
    /// [default: as kubectl finds it, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// A cluster to manage; repeat it for several [default: the current context]
    #[arg(long = "context", value_name = "NAME")]
    pub contexts: Vec<String>,
    /// Holds the generated admin token and the private database [default: ~/.local/state/lockstep]
    #[arg(long, value_name = "DIR")]
    pub state_dir: Option<PathBuf>,
    /// Where to serve the API, the dashboard, metrics and probes. Off loopback it needs TLS
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7400")]
    pub listen: SocketAddr,
    /// Where to serve the webhooks
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:7443")]
    pub webhook_listen: SocketAddr,
    /// How the API server reaches the webhooks, as https://HOST:PORT [default: the listen address,
    /// if the API server is on loopback too]
    #[arg(long, value_name = "URL")]
    pub webhook_url: Option<String>,
    /// Where to keep the webhook's certificate authority and the copy of the plans, in each cluster
    #[arg(long, value_name = "NAME", env = "LOCKSTEP_NAMESPACE", default_value = NAMESPACE)]
    pub namespace: String,
    /// The webhooks.
    #[command(flatten)]
    pub admission: admission::Args,
    /// Cluster API.
    #[command(flatten)]
    pub machines: api::cluster_api::Args,
    /// Notifications.
    #[command(flatten)]
    pub notify: notify::Args,
    /// Limits on callers.
    #[command(flatten)]
    pub limits: api::limits::Args,
    /// Retention.
    #[command(flatten)]
    pub retention: retention::Args,
    // These two come last, since their headings in `--help` cover all that follows.
    /// TLS on `listen`.
    #[command(flatten)]
    pub tls: listen::Args,
    /// ServiceAccounts and OIDC.
    #[command(flatten)]
    pub access: api::auth::Args,
    /// The admin token. It has no flag, which other users of the machine could read.
    #[arg(skip = std::env::var("LOCKSTEP_ADMIN_TOKEN").ok())]
    pub admin_token: Option<String>,
}

impl Args {
    pub(super) fn state_dir(&self) -> Result<PathBuf> {
        let dir = self.state_dir.clone().or_else(state_dir::default_dir);
        dir.context("there is no home directory; give --state-dir")
    }

    pub(super) fn admin_token(&self) -> Result<String> {
        let token = match &self.admin_token {
            Some(token) => token.trim().to_owned(),
            None => {
                let dir = self.state_dir()?;
                let file = state_dir::token_file(&dir);
                state_dir::admin_token(&dir)
                    .with_context(|| format!("can't keep the admin token in {}", file.display()))?
            }
        };
        ensure!(
            token.len() >= 16 && token.chars().all(|c| c.is_ascii_graphic()),
            "the admin token needs at least 16 ASCII characters and no spaces; \
             unset LOCKSTEP_ADMIN_TOKEN to have one generated"
        );
        Ok(token)
    }

    pub(super) async fn clusters(&self) -> Result<Vec<Cluster>> {
        lockstep_core::names::object_name(&self.namespace).context("--namespace")?;
        ensure!(
            self.contexts.len() <= MAX_CLUSTERS,
            "one service manages at most {MAX_CLUSTERS} clusters"
        );
        let named = self.contexts.iter().map(|context| Some(context.as_str()));
        let mut clusters: Vec<Cluster> = Vec::new();
        for context in named.chain(self.contexts.is_empty().then_some(None)) {
            let cluster =
                Cluster::open(self.kubeconfig.as_deref(), context, &self.namespace).await?;
            ensure!(
                clusters.iter().all(|other| other.name != cluster.name),
                "--context {} is given twice",
                cluster.name
            );
            clusters.push(cluster);
        }
        Ok(clusters)
    }

    /// The URL of the webhooks, and its host.
    pub(super) fn webhook_url(
        &self,
        clusters: &[Cluster],
        mut bound: SocketAddr,
    ) -> Result<(String, String)> {
        let host =
            |url: &http::Uri| url.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
        if let Some(given) = &self.webhook_url {
            let url = given.parse::<http::Uri>().ok().filter(|url| {
                url.scheme_str() == Some("https") && url.path() == "/" && url.query().is_none()
            });
            let url =
                url.with_context(|| format!("--webhook-url {given:?} is not https://HOST:PORT"))?;
            return Ok((given.trim_end_matches('/').into(), host(&url)));
        }
        for cluster in clusters {
            let host = host(&cluster.url);
            ensure!(
                host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()),
                "the API server {} is on another machine, and has to call Lockstep's webhook. Say \
                 how it reaches this one: --webhook-listen ADDRESS:7443 --webhook-url https://HOST:7443",
                cluster.url
            );
        }
        if bound.ip().is_unspecified() {
            bound.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
        }
        Ok((format!("https://{bound}"), bound.ip().to_string()))
    }
}
