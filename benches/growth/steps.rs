//! Taking the steps of `steps.txt`.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use lockstep_proto::v1::ListNodesRequest;
use lockstep_proto::{MAX_RESPONSE_BYTES, json};
use prost::Message;
use prost_reflect::DynamicMessage;
use serde_json::{Value, json};
use tokio::time::sleep;
use tonic::transport::Channel;
use uuid::Uuid;

use super::Timing;
use super::codec::Dynamic;
use crate::harness::browser::Browser;
use crate::harness::cluster::{Cluster, object};
use crate::harness::service::Service;

const RULES: usize = 200;
const HOTFIX: &str = "name: growth, daemonSet: default/agent, revision: $revision, reason: timing, \
                      nodeSelector: {matchLabels: {kubernetes.io/hostname: $node}}";
const UPGRADE: &str = "name: growth, target: {labels: {growth: $mark}}, \
                       rollout: {phases: [{name: all, approvals: 1}]}";
/// Longer than the pass that follows a change.
const PASS: Duration = Duration::from_millis(300);

/// The steps of a round, in order.
pub fn all() -> impl Iterator<Item = &'static str> {
    include_str!("steps.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#'))
}

/// Rules by pool and by kernel, in turn. Only the last matches, which makes the most work.
fn plan() -> String {
    let rule = |number: usize| {
        let selector = match number % 2 {
            0 => format!("kubeletVersion: '>=1.30', matchLabels: {{pool: pool-{number}}}"),
            _ => format!("kernelVersion: 6.8.0-{}", 100 + number),
        };
        format!("{{name: rule-{number}, nodeSelector: {{{selector}}}, revision: latest}}, ")
    };
    let rules = (1..RULES).map(rule).collect::<String>() + "{name: rest, revision: latest}";
    format!("name: agent, daemonSets: [{{namespace: default, name: agent, rules: [{rules}]}}]")
}

fn new_mark() -> String {
    format!("m{}", Uuid::new_v4().simple())
}

pub struct Caller<'a> {
    cluster: &'a Cluster,
    service: &'a Service,
    channel: Channel,
    browser: Browser,
    /// The names that never change. Their values may hold those that do.
    constants: [(&'static str, String); 6],
    node: String,
    claim: String,
    mark: String,
    version: String,
}

impl<'a> Caller<'a> {
    pub async fn new(cluster: &'a Cluster, service: &'a Service, halfway: Timestamp) -> Self {
        let request = ListNodesRequest { page_size: 1, ..Default::default() };
        let reply = service.client().fleet().list_nodes(request).await;
        let node = reply.unwrap().into_inner().nodes.remove(0);
        let mut browser = Browser::new(&service.url());
        browser.sign_in(&service.token()).await;
        let (program, kubeconfig) =
            (cluster.plane().await.kubectl().to_owned(), cluster.admin_kubeconfig());
        let cache = kubeconfig.with_file_name("kubectl-cache");
        let [program, kubeconfig, cache] = [&*program, kubeconfig, &cache].map(|it| it.display());
        let constants = [
            ("$plan", plan()),
            ("$hotfix", HOTFIX.into()),
            ("$upgrade", UPGRADE.into()),
            ("$revision", node.daemons[0].running_revision.clone()),
            ("$halfway", halfway.to_string()),
            ("$kubectl", format!("{program} --kubeconfig {kubeconfig} --cache-dir {cache}")),
        ];
        let channel = Channel::from_shared(service.url()).unwrap().connect().await.unwrap();
        let (node, claim, mark) = (node.name, String::new(), new_mark());
        Self {
            cluster,
            service,
            channel,
            browser,
            constants,
            node,
            claim,
            mark,
            version: String::new(),
        }
    }

    /// Takes a step, which has to succeed. Returns its timing, unless it is not to be timed.
    pub async fn take(&mut self, step: &str) -> Option<Timing> {
        let line = self.expand(step.trim_start_matches("- "));
        let (first, rest) = line.split_once(' ').unwrap_or((&line, ""));
        let timing = match first {
            "label" => {
                self.label().await;
                return None;
            }
            "lockstep" => self.command(rest).await,
            path if path.starts_with('/') => self.page(path).await,
            method => self.call(method, rest).await,
        };
        (!step.starts_with('-')).then_some(timing)
    }

    fn expand(&self, step: &str) -> String {
        let constants = self.constants.iter().map(|(name, value)| (*name, value));
        let variables = [
            ("$node", &self.node),
            ("$claim", &self.claim),
            ("$mark", &self.mark),
            ("$version", &self.version),
        ];
        let names = constants.chain(variables);
        names.fold(step.to_owned(), |line, (name, value)| line.replace(name, value))
    }

    async fn label(&mut self) {
        let mark = std::mem::replace(&mut self.mark, new_mark());
        let patch = json!({"metadata": {"labels": {"growth": mark}}});
        self.cluster.patch(&object("v1", "Node", &self.node, patch)).await;
        self.service.sees(&self.node, |node| node.labels.get("growth") == Some(&mark)).await;
        sleep(PASS).await;
    }

    async fn command(&mut self, line: &str) -> Timing {
        let (arguments, input) = match line.split_once(" < ") {
            Some((arguments, document)) => (arguments, format!("{{{document}}}")),
            None => (line, String::new()),
        };
        let output = self.service.cli_with_input(arguments, &input).await;
        let timing = Timing { time: output.time, bytes: output.stdout.len() + output.stderr.len() };
        let printed = output.ok();
        if arguments.starts_with("claim ") {
            self.claim = printed.trim().into();
        }
        timing
    }

    async fn page(&mut self, path: &str) -> Timing {
        let start = Instant::now();
        let text = if path == "/metrics" {
            let request = self.browser.http.get(self.service.url() + path);
            let response = request.bearer_auth(self.service.token()).send().await.unwrap();
            response.error_for_status().unwrap().text().await.unwrap()
        } else {
            let page = self.browser.get(path).await;
            assert_eq!(page.status, 200, "{path}: {page:#?}");
            page.text
        };
        Timing { time: start.elapsed(), bytes: text.len() }
    }

    async fn call(&mut self, name: &str, fields: &str) -> Timing {
        let method = json::methods().find(|method| method.name() == name).expect(name);
        let fields: Value = serde_saphyr::from_str(&format!("{{{fields}}}")).unwrap();
        let message = DynamicMessage::deserialize(method.input(), fields).expect(name);
        let mut request = tonic::Request::new(message);
        let bearer = format!("Bearer {}", self.service.token());
        request.metadata_mut().insert("authorization", bearer.parse().unwrap());
        let path = format!("/{}/{name}", method.parent_service().full_name()).parse().unwrap();
        let grpc = tonic::client::Grpc::new(self.channel.clone());
        let mut grpc = grpc.max_decoding_message_size(MAX_RESPONSE_BYTES);
        grpc.ready().await.unwrap();

        // On the wire, a unary answer is a stream of one.
        let (start, mut bytes) = (Instant::now(), 0);
        let answers = grpc.server_streaming(request, path, Dynamic(method.output())).await;
        let mut answers = answers.expect(name).into_inner();
        loop {
            let answer = answers.message().await.expect(name).expect(name);
            let time = start.elapsed();
            bytes += answer.encoded_len();
            let field = |name| answer.get_field_by_name(name);
            let is_synced = |mark: &DynamicMessage| mark.get_field_by_name("synced")?.as_bool();
            if field("mark").is_none_or(|mark| mark.as_message().and_then(is_synced).unwrap()) {
                if !method.is_server_streaming() {
                    self.learn(name, &json::to_json_in_full(&answer).unwrap());
                }
                return Timing { time, bytes };
            }
        }
    }

    /// Notes the claim or rollout of an answer, and checks what a status of OK leaves open.
    fn learn(&mut self, method: &str, answer: &Value) {
        let (claim, rollout) = (&answer["claim"], &answer["rollout"]);
        let is_in = |state: &Value, ends: [&str; 2]| {
            ends.iter().any(|end| state.as_str().is_some_and(|state| state.ends_with(end)))
        };
        let is_as_meant = match method {
            "Apply" => answer["changes"] == json!([]),
            "ClaimNext" => claim.is_object(),
            "WaitClaim" => is_in(&claim["state"], ["HELD", "DONE"]),
            "WaitRollout" => is_in(&rollout["state"], ["FINISHED", "ROLLED_BACK"]),
            _ => true,
        };
        assert!(is_as_meant, "{method} answered {answer:#}");
        if let Some(version) = rollout["version"].as_u64() {
            self.version = version.to_string();
        }
        if let (Some(id), Some(node)) = (claim["id"].as_str(), claim["node"].as_str()) {
            (self.claim, self.node) = (id.into(), node.into());
        }
    }
}
