//! A TCP proxy on loopback, whose connections a scenario can cut, stall or send elsewhere.

use std::io;
use std::path::{Path, PathBuf};

use lockstep_sandbox::Postgres;
use serde_json::{Value, json};
use tempfile::NamedTempFile;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::process::Address;

/// A server of the scenario's own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    /// `127.0.0.1:PORT`.
    Tcp(String),
    Unix(PathBuf),
}

impl Target {
    pub fn postgres(postgres: &Postgres) -> Self {
        Self::Unix(postgres.socket())
    }

    /// The API server of a kubeconfig of the sandbox.
    pub fn api_server(kubeconfig: &Path) -> Self {
        let config = read(kubeconfig);
        let server = config["clusters"][0]["cluster"]["server"].as_str().unwrap();
        Self::Tcp(server.trim_start_matches("https://").into())
    }
}

#[derive(Default)]
struct Settings {
    targets: Vec<Target>,
    stalled: bool,
    /// A connection ends when this moves on.
    cuts: u64,
}

/// Dropping it closes its port and every connection.
pub struct Proxy {
    address: Address,
    settings: watch::Sender<Settings>,
    _server: AbortOnDropHandle<()>,
}

impl Proxy {
    /// New connections go to each of `targets` in turn. With none, they are closed at once.
    pub async fn to(targets: impl IntoIterator<Item = Target>) -> Self {
        let address = Address::reserve();
        let listener = TcpListener::bind(address.to_string()).await.unwrap();
        let targets = targets.into_iter().collect();
        let (settings, view) = watch::channel(Settings { targets, ..Settings::default() });
        let server = tokio::spawn(serve(listener, view));
        Self { address, settings, _server: AbortOnDropHandle::new(server) }
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The URL of the [`Target::postgres`] behind it.
    pub fn database_url(&self) -> String {
        format!("postgres://postgres@{}/postgres?sslmode=disable", self.address)
    }

    /// A copy of `original` that reaches its [`Target::api_server`] through this.
    pub fn kubeconfig(&self, original: &Path) -> NamedTempFile {
        let mut config = read(original);
        config["clusters"][0]["cluster"]["server"] = json!(format!("https://{}", self.address));
        let file = NamedTempFile::new().unwrap();
        std::fs::write(&file, config.to_string()).unwrap();
        file
    }

    /// Closes the connections that are open now, and drops what is on its way in them.
    pub fn cut(&self) {
        self.settings.send_modify(|settings| settings.cuts += 1);
    }

    /// Passes nothing on, not even a close, until [`Self::resume`]. New connections hang too.
    pub fn stall(&self) {
        self.settings.send_modify(|settings| settings.stalled = true);
    }

    /// Delivers what was held back, late.
    pub fn resume(&self) {
        self.settings.send_modify(|settings| settings.stalled = false);
    }

    /// Changes where new connections go. As with a Service, open ones stay where they are.
    /// Returns where they went before.
    pub fn retarget(&self, targets: impl IntoIterator<Item = Target>) -> Vec<Target> {
        let mut targets = targets.into_iter().collect();
        self.settings.send_modify(|settings| std::mem::swap(&mut settings.targets, &mut targets));
        targets
    }
}

fn read(kubeconfig: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(kubeconfig).unwrap()).unwrap()
}

type View = watch::Receiver<Settings>;

async fn serve(listener: TcpListener, view: View) {
    let mut connections = JoinSet::new();
    for turn in 0..=usize::MAX {
        let (client, _) = listener.accept().await.unwrap();
        while connections.try_join_next().is_some() {}
        let settings = view.borrow();
        let Some(target) = settings.targets.get(turn % settings.targets.len().max(1)) else {
            continue;
        };
        let (cuts, mut watching) = (settings.cuts, view.clone());
        let connection = connect(client, target.clone(), view.clone());
        connections.spawn(async move {
            tokio::select! {
                biased;
                _ = watching.wait_for(|settings| settings.cuts != cuts) => {}
                _ = connection => {}
            }
        });
    }
}

async fn connect(client: TcpStream, target: Target, mut view: View) -> io::Result<()> {
    client.set_nodelay(true)?;
    flowing(&mut view).await;
    match target {
        Target::Unix(path) => splice(client, UnixStream::connect(path).await?, view).await,
        Target::Tcp(address) => {
            let server = TcpStream::connect(address).await?;
            server.set_nodelay(true)?;
            splice(client, server, view).await
        }
    }
}

async fn splice(
    mut client: TcpStream,
    server: impl AsyncRead + AsyncWrite,
    view: View,
) -> io::Result<()> {
    let ((from_client, to_client), (from_server, to_server)) =
        (client.split(), tokio::io::split(server));
    let up = pump(from_client, to_server, view.clone());
    tokio::try_join!(up, pump(from_server, to_client, view)).map(drop)
}

async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    mut view: View,
) -> io::Result<()> {
    let mut buffer = vec![0; 16 << 10];
    loop {
        let read = from.read(&mut buffer).await;
        flowing(&mut view).await;
        match read? {
            0 => return to.shutdown().await,
            length => to.write_all(&buffer[..length]).await?,
        }
    }
}

async fn flowing(view: &mut View) {
    _ = view.wait_for(|settings| !settings.stalled).await;
}

#[test]
fn a_proxy_stalls_cuts_and_retargets_connections_to_postgres() {
    use sqlx::{Connection, PgConnection};

    super::on_a_free_core(async {
        let postgres = Postgres::temporary().await.unwrap();
        let proxy = Proxy::to([Target::postgres(&postgres)]).await;
        let connect = async || PgConnection::connect(&proxy.database_url()).await;
        let mut open = connect().await.unwrap();

        proxy.stall();
        let mut ping = Box::pin(open.ping());
        let brief = std::time::Duration::from_millis(200);
        assert!(tokio::time::timeout(brief, &mut ping).await.is_err());
        proxy.resume();
        ping.await.unwrap();

        proxy.retarget([]);
        assert!(connect().await.is_err());
        open.ping().await.unwrap();
        proxy.cut();
        assert!(open.ping().await.is_err());

        proxy.retarget([Target::postgres(&postgres)]);
        connect().await.unwrap();
    });
}
