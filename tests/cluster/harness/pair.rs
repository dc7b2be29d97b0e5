//! Two clusters under one service, each with a history that is checked afterwards.

use std::path::Path;

use lockstep_proto::v1::{GetRolloutRequest, Reason, Rollout};
use lockstep_sandbox::{Kubelets, Postgres};
use serde_json::{Value, json};

use super::cluster::Cluster;
use super::fixtures::{AGENT, V1, agent, nodes};
use super::objects::Pod;
use super::recorder::Recorder;
use super::service::Service;
use super::wait::{pick, until};
use super::{CONTROL_PLANE, HEARTBEAT, on_a_free_core};
use crate::guarantees::{self, Change, History, Planned};

pub const STAGING: &str = "staging";
pub const PRODUCTION: &str = "production";
/// How many nodes each has.
const NODES: usize = 2;

/// What a script acts on.
pub struct Pair {
    pub lockstep: Service,
    /// Its API server can be stopped.
    pub staging: Side,
    pub production: Side,
}

/// One of the two.
pub struct Side {
    name: &'static str,
    pub kubelets: Kubelets,
    recorder: Recorder,
    pub cluster: Cluster,
}

/// Runs `script` on two clusters whose nodes run the agent at [`V1`], with no plan yet.
pub fn pair(script: impl AsyncFnOnce(&mut Pair)) {
    on_a_free_core(async {
        let (staging, production, postgres) =
            tokio::join!(Side::start(STAGING), Side::start(PRODUCTION), Postgres::temporary());
        let (postgres, dir) = (postgres.unwrap(), tempfile::tempdir().unwrap());
        let kubeconfig = dir.path().join("kubeconfig");
        merge_kubeconfigs([&staging, &production], &kubeconfig);
        let mut lockstep = Service::new(&kubeconfig, &postgres.url());
        lockstep.flags = ["--context", STAGING, "--context", PRODUCTION].map(Into::into).into();
        lockstep.start().await;
        let mut pair = Pair { lockstep, staging, production };
        script(&mut pair).await;
        for side in [&mut pair.staging, &mut pair.production] {
            let violations = guarantees::check(&side.history(&pair.lockstep).await);
            assert!(violations.is_empty(), "in {}: {violations:#?}", side.name);
        }
    });
}

fn merge_kubeconfigs(sides: [&Side; 2], into: &Path) {
    let entries = |list: &str, key: &str| {
        sides.map(|side| {
            let own = std::fs::read(side.cluster.kubeconfig()).unwrap();
            let own: Value = serde_json::from_slice(&own).unwrap();
            json!({"name": side.name, key: own[list][0][key]})
        })
    };
    let contexts = sides.map(
        |side| json!({"name": side.name, "context": {"cluster": side.name, "user": side.name}}),
    );
    let (clusters, users) = (entries("clusters", "cluster"), entries("users", "user"));
    let merged = json!({"clusters": clusters, "users": users, "contexts": contexts});
    std::fs::write(into, merged.to_string()).unwrap();
}

impl Side {
    async fn start(name: &'static str) -> Self {
        let mut cluster = Cluster::start(CONTROL_PLANE).await;
        if name == STAGING {
            cluster.use_spare_api_server().await;
        }
        let recorder = Recorder::start(cluster.client()).await;
        let kubelets = Kubelets::start(cluster.client()).await.unwrap();
        kubelets.set_heartbeat_interval(HEARTBEAT);
        kubelets.add_all(nodes(NODES).collect::<Vec<_>>()).await.unwrap();
        cluster.install(&agent(V1)).await;
        let mut side = Self { name, kubelets, recorder, cluster };
        side.reach(V1).await;
        side
    }

    /// From now on, the checkers hold the agent to this.
    pub async fn expect(&mut self, planned: Planned) {
        self.recorder.state(&self.cluster, Change::Planned(planned)).await;
    }

    /// Waits until the agent is ready on every node with `image`, and then expects that.
    pub async fn reach(&mut self, image: &'static str) {
        let is_there = |pod: &Pod| pod.runs(image) && pod.is_ready() && pod.deleted_at.is_none();
        let all = |pods: &Vec<Pod>| pods.len() == NODES && pods.iter().all(is_there);
        until(
            &format!("{image} in {}", self.name),
            async || self.cluster.daemons(AGENT).await,
            all,
        )
        .await;
        self.expect(Planned::all(image)).await;
    }

    async fn history(&mut self, lockstep: &Service) -> History {
        let changes = self.recorder.finish(&self.cluster).await;
        let (audit, claims) =
            (lockstep.events_in(self.name).await, lockstep.all_claims_in(self.name).await);
        History { changes, audit, claims, receipts: Default::default() }
    }
}

impl Pair {
    /// Runs the CLI on one cluster, and expects it to succeed.
    pub async fn order(&self, cluster: &str, line: &str) -> String {
        self.lockstep.cli(&format!("--cluster {cluster} {line}")).await.ok().trim_end().into()
    }

    pub async fn try_apply(&self, cluster: &str, documents: &str) -> super::process::Output {
        self.lockstep.cli_with_input(&format!("--cluster {cluster} apply -f -"), documents).await
    }

    /// Waits until a rollout waits for the reason `code`, with `phrase` in its message.
    pub async fn waits(&self, cluster: &str, name: &str, code: &str, phrase: &str) -> Reason {
        let request = GetRolloutRequest { cluster: cluster.into(), name: name.into() };
        let read = async || {
            let reply = self.lockstep.client().rollouts().get_rollout(request.clone()).await;
            reply.map(|reply| reply.into_inner().rollout.unwrap())
        };
        let find = |rollout: &tonic::Result<Rollout>| {
            let mut reasons = rollout.as_ref().ok()?.reasons.iter();
            reasons.find(|reason| reason.code == code && reason.message.contains(phrase)).cloned()
        };
        pick(&format!("{name} in {cluster} to say {code}: {phrase}"), read, find).await
    }
}
