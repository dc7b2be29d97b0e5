//! etcd, the API server, the controller manager and the scheduler, on loopback.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use k8s_openapi::ByteString;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::core::{Request, params::GetParams};
use kube::{Api, Client, Config};
use nix::sys::signal::Signal;
use serde_json::json;
use tokio::net::TcpStream;
use uuid::Uuid;

use crate::error::{Cause, Error, Result};
use crate::install::PackageSet;
use crate::process::{self, Process};
use crate::scratch::{Port, RunDir};

const KUBECONFIG: &str = "kubeconfig";

/// The controllers that act on pods, nodes and access. The rest would only slow the start.
const CONTROLLERS: &[&str] = &[
    "clusterrole-aggregation-controller",
    "daemonset-controller",
    "deployment-controller",
    "disruption-controller",
    "garbage-collector-controller",
    "job-controller",
    "namespace-controller",
    "node-lifecycle-controller",
    "pod-garbage-collector-controller",
    "replicaset-controller",
    "resourcequota-controller",
    "root-ca-certificate-publisher-controller",
    "serviceaccount-controller",
    "statefulset-controller",
    "taint-eviction-controller",
];

/// Departures from Kubernetes' own settings. The default has none.
#[derive(Clone, Debug, Default)]
pub struct ControlPlaneOptions {
    /// Lifts the client rate limits of each controller (20 requests/s) and the scheduler (50).
    pub lift_rate_limits: bool,
    /// How long a node may be silent before it is marked unreachable, in place of 50 s.
    /// Keep it well above [`Kubelets::set_heartbeat_interval`](crate::Kubelets::set_heartbeat_interval).
    pub node_monitor_grace_period: Option<Duration>,
    /// Keeps each program to one thread, and lets it collect its garbage less often, so that it
    /// starts on a third less CPU. A restart of the controllers keeps what the start had.
    pub frugal: bool,
}

/// An empty, throwaway Kubernetes cluster. Dropping it ends its processes and removes its files.
pub struct ControlPlane {
    // Dropped in this order: each server after its clients, and the files last.
    controller_manager: Process,
    scheduler: Process,
    api_server: Process,
    spare: Option<(Process, Port)>,
    etcd: Process,
    client: Client,
    kubeconfig: PathBuf,
    kubectl: PathBuf,
    site: Site,
}

impl ControlPlane {
    /// Starts a cluster, and returns once it admits pods.
    pub async fn start(options: ControlPlaneOptions) -> Result<Self> {
        let site = Site {
            bin: PackageSet::KUBERNETES.install().await?,
            dir: RunDir::new()?,
            etcd: Port::reserve()?,
            etcd_peer: Port::reserve()?,
            api: Port::reserve()?,
            frugal: options.frugal,
        };
        site.write_credentials().map_err(Error::Credentials)?;
        let client = site.client(&site.api).await.map_err(Error::Credentials)?;
        let etcd = site.start_etcd().await?;
        let api_server = site.start_api_server(&site.api, site.dir.path(), &client).await?;
        let mut scheduler = site.start_client("kube-scheduler", Vec::new(), &options)?;
        let mut controller_manager = site.start_controller_manager(&options)?;

        // Admission rejects every pod until its namespace has this account.
        for namespace in ["default", "kube-system"] {
            let accounts = Api::<ServiceAccount>::namespaced(client.clone(), namespace);
            controller_manager.ready(|| async { accounts.get("default").await.is_ok() }).await?;
        }
        // Pods can wait for the scheduler, so it only has to be alive.
        scheduler.ready(|| async { true }).await?;

        Ok(Self {
            controller_manager,
            scheduler,
            api_server,
            spare: None,
            etcd,
            client,
            kubeconfig: site.dir.path().join(KUBECONFIG),
            kubectl: site.bin.join("kubectl"),
            site,
        })
    }

    /// A client with full rights.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// A self-contained kubeconfig with full rights. Its one context is named `sandbox`.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The kubectl that matches the cluster's version.
    pub fn kubectl(&self) -> &Path {
        &self.kubectl
    }

    /// The directory that holds each program's log, such as `kube-apiserver.log`.
    pub fn log_dir(&self) -> &Path {
        self.site.dir.path()
    }

    /// The ID of the controller manager's process.
    pub fn controller_manager_id(&self) -> u32 {
        self.controller_manager.id()
    }

    /// Kills the controller manager and the scheduler, until [`Self::restart_controllers`].
    pub async fn stop_controllers(&mut self) {
        self.controller_manager.stop(Signal::SIGKILL).await;
        self.scheduler.stop(Signal::SIGKILL).await;
    }

    /// Starts them again, each with options of its own, killing them first if they run. They take a
    /// moment more to read the cluster.
    pub async fn restart_controllers(
        &mut self,
        [manager, scheduler]: &[ControlPlaneOptions; 2],
    ) -> Result<()> {
        self.stop_controllers().await;
        self.scheduler = self.site.start_client("kube-scheduler", Vec::new(), scheduler)?;
        self.controller_manager = self.site.start_controller_manager(manager)?;
        Ok(())
    }

    /// Kills the API server. Connections are refused until [`Self::restart_api_server`].
    pub async fn stop_api_server(&mut self) {
        self.api_server.stop(Signal::SIGKILL).await;
    }

    /// Starts the API server again at the same address, killing it first if it runs.
    pub async fn restart_api_server(&mut self) -> Result<()> {
        self.stop_api_server().await;
        let site = &self.site;
        self.api_server = site.start_api_server(&site.api, site.dir.path(), &self.client).await?;
        Ok(())
    }

    /// Starts a second API server on the same etcd, and returns a client of it with full rights.
    ///
    /// Nothing else uses it, and it stays up. Through it, a test can act while the first is down,
    /// and watch with no gap: a server that has restarted can't resume a watch from before.
    pub async fn start_spare_api_server(&mut self) -> Result<Client> {
        let (port, logs) = (Port::reserve()?, self.site.dir.path().join("spare"));
        fs::create_dir_all(&logs).map_err(Error::file("create", &logs))?;
        let client = self.site.client(&port).await.map_err(Error::Credentials)?;
        self.spare = Some((self.site.start_api_server(&port, &logs, &client).await?, port));
        Ok(client)
    }

    /// Ends every process and removes the cluster's files.
    pub async fn stop(mut self) {
        // Nothing is kept, so a graceful shutdown would only be slower.
        self.stop_controllers().await;
        self.api_server.stop(Signal::SIGKILL).await;
        self.spare = None;
        self.etcd.stop(Signal::SIGKILL).await;
    }
}

/// The programs, files and ports of one cluster. Its programs run in `dir`, and log there.
struct Site {
    bin: PathBuf,
    dir: RunDir,
    etcd: Port,
    etcd_peer: Port,
    api: Port,
    frugal: bool,
}

impl Site {
    fn write_credentials(&self) -> Result<(), Cause> {
        let serving =
            rcgen::generate_simple_self_signed(["127.0.0.1", "localhost"].map(Into::into))?;
        let signing = rcgen::KeyPair::generate()?;
        let token = Uuid::new_v4().simple().to_string();
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "sandbox",
            "contexts": [{"name": "sandbox", "context": {"cluster": "sandbox", "user": "admin"}}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "clusters": [{"name": "sandbox", "cluster": {
                "server": format!("https://127.0.0.1:{}", self.api.number),
                "certificate-authority-data": ByteString(serving.cert.pem().into_bytes()),
            }}],
        });
        for (name, contents) in [
            ("serving.crt", serving.cert.pem()),
            ("serving.key", serving.signing_key.serialize_pem()),
            ("accounts.pub", signing.public_key_pem()),
            ("accounts.key", signing.serialize_pem()),
            ("tokens.csv", format!("{token},admin,admin,system:masters\n")),
            (KUBECONFIG, format!("{kubeconfig:#}\n")),
        ] {
            fs::write(self.dir.path().join(name), contents)?;
        }
        Ok(())
    }

    async fn client(&self, port: &Port) -> Result<Client, Cause> {
        let kubeconfig = Kubeconfig::read_from(self.dir.path().join(KUBECONFIG))?;
        let mut config =
            Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?;
        // A proxy from the environment could not reach our loopback.
        config.proxy_url = None;
        config.cluster_url = format!("https://127.0.0.1:{}", port.number).parse()?;
        Ok(Client::try_from(config)?)
    }

    fn spawn(
        &self,
        program: &str,
        flags: &[impl AsRef<std::ffi::OsStr>],
        dir: &Path,
    ) -> Result<Process> {
        let mut command = process::command(self.bin.join(program));
        command.args(flags);
        if self.frugal {
            command.env("GOMAXPROCS", "1").env("GOGC", "400");
        }
        if cfg!(target_arch = "aarch64") {
            // etcd 3.4 refuses to start on Arm without it.
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        Process::spawn(command, dir, Signal::SIGKILL)
    }

    async fn start_etcd(&self) -> Result<Process> {
        let clients = format!("http://127.0.0.1:{}", self.etcd.number);
        let peers = format!("http://127.0.0.1:{}", self.etcd_peer.number);
        let flags = [
            "--data-dir=etcd",
            "--unsafe-no-fsync",
            &format!("--listen-client-urls={clients}"),
            &format!("--advertise-client-urls={clients}"),
            &format!("--listen-peer-urls={peers}"),
            &format!("--initial-advertise-peer-urls={peers}"),
            &format!("--initial-cluster=default={peers}"),
            // A lone member still waits out an election before it serves.
            "--heartbeat-interval=20",
            "--election-timeout=100",
            // Without it, reads from the watch cache fail with "Too large resource version".
            "--experimental-watch-progress-notify-interval=1s",
        ];
        let mut etcd = self.spawn("etcd", &flags, self.dir.path())?;
        let address = ("127.0.0.1", self.etcd.number);
        etcd.ready(|| async { TcpStream::connect(address).await.is_ok() }).await?;
        Ok(etcd)
    }

    async fn start_api_server(&self, port: &Port, logs: &Path, client: &Client) -> Result<Process> {
        let dir = self.dir.path().display();
        let flags = [
            &format!("--etcd-servers=http://127.0.0.1:{}", self.etcd.number),
            &format!("--secure-port={}", port.number),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            // The reconciler refuses a loopback address.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            &format!("--tls-cert-file={dir}/serving.crt"),
            &format!("--tls-private-key-file={dir}/serving.key"),
            &format!("--token-auth-file={dir}/tokens.csv"),
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            &format!("--service-account-key-file={dir}/accounts.pub"),
            &format!("--service-account-signing-key-file={dir}/accounts.key"),
            "--allow-privileged=true",
            "--profiling=false",
        ];
        let mut api_server = self.spawn("kube-apiserver", &flags, logs)?;
        // The port is probed first, since the client logs every refused connection as an error.
        let address = ("127.0.0.1", port.number);
        api_server.ready(|| async { TcpStream::connect(address).await.is_ok() }).await?;
        api_server.ready(|| is_ready(client)).await?;
        Ok(api_server)
    }

    fn start_controller_manager(&self, options: &ControlPlaneOptions) -> Result<Process> {
        let mut flags = vec![
            format!("--controllers={}", CONTROLLERS.join(",")),
            "--use-service-account-credentials".into(),
            "--root-ca-file=serving.crt".into(),
        ];
        if let Some(grace) = options.node_monitor_grace_period {
            let period = (grace / 10).clamp(Duration::from_millis(100), Duration::from_secs(5));
            flags.push(format!("--node-monitor-grace-period={}ms", grace.as_millis()));
            flags.push(format!("--node-monitor-period={}ms", period.as_millis()));
        }
        self.start_client("kube-controller-manager", flags, options)
    }

    /// Starts a program that only talks to the API server.
    fn start_client(
        &self,
        program: &str,
        mut flags: Vec<String>,
        options: &ControlPlaneOptions,
    ) -> Result<Process> {
        flags.push(format!("--kubeconfig={KUBECONFIG}"));
        flags.extend(["--secure-port=0", "--leader-elect=false"].map(Into::into));
        if options.lift_rate_limits {
            flags.extend(["--kube-api-qps=5000", "--kube-api-burst=5000"].map(Into::into));
        }
        self.spawn(program, &flags, self.dir.path())
    }
}

async fn is_ready(client: &Client) -> bool {
    match Request::new("").get("readyz", &GetParams::default()) {
        // Unlike `request_text`, this doesn't log a warning for each "not yet".
        Ok(request) => client
            .send(request.map(Into::into))
            .await
            .is_ok_and(|reply| reply.status().is_success()),
        Err(_) => false,
    }
}
