//! The socket of `--listen`, and its TLS.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::{Extension, Router, middleware::AddExtension};
use axum_server::{
    accept::Accept,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::sync::CancellationToken;
use tower::Layer;

use crate::api::auth::browser::OverTls;

/// The files are polled: a Secret's volume changes by a symbolic link above them.
const POLL: Duration = Duration::from_secs(1);

const MAX_CONNECTIONS: usize = 4096;
/// How long a client may take over its first request, the headers of another, or answering a ping.
const SILENCE: Duration = Duration::from_secs(60);

/// The flags of `serve` that protect `--listen`.
#[derive(Clone, Default, clap::Args)]
#[group(id = "tls")]
#[command(next_help_heading = "TLS")]
pub struct Args {
    /// The certificate chain for --listen, as PEM. It is read again when it changes
    #[arg(long, value_name = "FILE", env = "LOCKSTEP_TLS_CERT", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, as PEM
    #[arg(long, value_name = "FILE", env = "LOCKSTEP_TLS_KEY", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
    /// Allows --listen off loopback with no TLS, as behind a proxy or a mesh that adds it
    #[arg(long, env = "LOCKSTEP_INSECURE_LISTEN", value_parser = clap::builder::BoolishValueParser::new())]
    pub insecure_listen: bool,
}

impl Args {
    /// Whether tokens would cross a network in clear text, which is an error unless it is waived.
    fn is_exposed(&self, ip: IpAddr) -> Result<bool> {
        let is_exposed = self.tls_cert.is_none() && !ip.to_canonical().is_loopback();
        ensure!(
            !is_exposed || self.insecure_listen,
            "--listen {ip} is not on loopback, so tokens would cross the network in clear text. \
             Give --tls-cert and --tls-key or, if something else adds TLS, --insecure-listen"
        );
        Ok(is_exposed)
    }
}

/// Binds the address that `flag` gave.
pub async fn bind(address: SocketAddr, flag: &str) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("can't listen on {address}; give another address with {flag}"))
}

/// A socket that is bound, and not yet served.
pub struct Listener {
    socket: TcpListener,
    tls: Option<Tls>,
}

impl Listener {
    /// Binds `address`, if `args` make that safe.
    pub async fn bind(address: SocketAddr, args: &Args) -> Result<Self> {
        if args.is_exposed(address.ip())? {
            tracing::warn!("--listen is not on loopback and has no TLS, by --insecure-listen");
        }
        let tls = match args.tls_cert.clone().zip(args.tls_key.clone()) {
            Some(files) => Some(Tls::load(files).await?),
            None => None,
        };
        Ok(Self { socket: bind(address, "--listen").await?, tls })
    }

    /// Where it is bound.
    pub fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.socket.local_addr()
    }

    /// Serves HTTP/2 and HTTP/1.1. After `stopping`, it returns when the calls under way have.
    pub async fn serve(self, routes: Router, stopping: CancellationToken) -> std::io::Result<()> {
        let handle = axum_server::Handle::new();
        let mut server = axum_server::from_tcp(self.socket.into_std()?)?
            .acceptor(Doorman(Arc::new(Semaphore::new(MAX_CONNECTIONS))))
            .first_request_timeout(SILENCE)
            .handle(handle.clone());
        let http = server.http_builder();
        http.http1().header_read_timeout(SILENCE);
        http.http2().keep_alive_interval(SILENCE).keep_alive_timeout(SILENCE);
        let serving = async {
            let Some(tls) = self.tls else { return server.serve(routes.into_make_service()).await };
            let server =
                server.map(|doorman| RustlsAcceptor::new(tls.config.clone()).acceptor(doorman));
            tokio::select! {
                outcome = server.serve(routes.layer(Extension(OverTls)).into_make_service()) => outcome,
                () = tls.follow() => Ok(()),
            }
        };
        let stop = async {
            stopping.cancelled().await;
            handle.graceful_shutdown(None);
            std::future::pending().await
        };
        tokio::select! { outcome = serving => outcome, never = stop => never }
    }
}

/// Turns connections away before they use up the descriptors that the webhooks and Postgres need.
#[derive(Clone)]
struct Doorman(Arc<Semaphore>);

impl<S> Accept<TcpStream, S> for Doorman {
    type Stream = TcpStream;
    type Service = AddExtension<S, Arc<OwnedSemaphorePermit>>;
    type Future = std::future::Ready<std::io::Result<(TcpStream, Self::Service)>>;

    fn accept(&self, stream: TcpStream, service: S) -> Self::Future {
        let place = self.0.clone().try_acquire_owned().map_err(std::io::Error::other);
        std::future::ready(place.and_then(|place| {
            stream.set_nodelay(true)?;
            Ok((stream, Extension(Arc::new(place)).layer(service)))
        }))
    }
}

/// The certificate and the key.
type Pair<T> = (T, T);

struct Tls {
    config: RustlsConfig,
    files: Pair<PathBuf>,
    /// What they held when they were last tried.
    seen: Option<Pair<Vec<u8>>>,
}

impl Tls {
    async fn load(files: Pair<PathBuf>) -> Result<Self> {
        let pem = read(&files).await?;
        Ok(Self { config: parse(pem.clone()).await?, files, seen: Some(pem) })
    }

    /// Takes up each new pair. Half of one, as between two writes, leaves the last in use.
    async fn follow(mut self) {
        loop {
            tokio::time::sleep(POLL).await;
            let pem = read(&self.files).await;
            if pem.as_ref().ok() == self.seen.as_ref() {
                continue;
            }
            self.seen = pem.as_ref().ok().cloned();
            match async { parse(pem?).await }.await {
                Ok(new) => {
                    self.config.reload_from_config(new.get_inner());
                    tracing::info!("serving a new certificate");
                }
                Err(error) => {
                    tracing::warn!(error = format!("{error:#}"), "keeping the last certificate");
                }
            }
        }
    }
}

async fn read((certificate, key): &Pair<PathBuf>) -> Result<Pair<Vec<u8>>> {
    let failed = |flag: &str, file: &Path| format!("can't read {flag} {}", file.display());
    Ok((
        tokio::fs::read(certificate).await.with_context(|| failed("--tls-cert", certificate))?,
        tokio::fs::read(key).await.with_context(|| failed("--tls-key", key))?,
    ))
}

async fn parse((certificate, key): Pair<Vec<u8>>) -> Result<RustlsConfig> {
    let config = RustlsConfig::from_pem(certificate, key).await;
    config.context("--tls-cert and --tls-key have to be a PEM certificate and its own key")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn off_loopback_it_takes_tls_or_a_waiver() {
        let with_tls = Args { tls_cert: Some("tls.crt".into()), ..Args::default() };
        let waived = Args { insecure_listen: true, ..Args::default() };
        for ip in ["127.0.0.1", "127.8.9.10", "::1", "::ffff:127.0.0.1"] {
            assert!(!Args::default().is_exposed(ip.parse().unwrap()).unwrap(), "{ip}");
        }
        for ip in ["0.0.0.0", "::", "192.0.2.1"].map(|ip| ip.parse().unwrap()) {
            let refusal = Args::default().is_exposed(ip).unwrap_err().to_string();
            assert!(refusal.contains("--tls-cert") && refusal.contains("--insecure-listen"));
            assert!(!with_tls.is_exposed(ip).unwrap() && waived.is_exposed(ip).unwrap(), "{ip}");
        }
    }
}
