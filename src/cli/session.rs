//! Where the service is, who calls it, and what to do when it doesn't answer.

use std::{env, error::Error, fs, iter, time::Duration};

use lockstep_proto::{Client, ConnectError, Lease, Options, paced, v1};
use tokio::time::{Instant, sleep};
use tonic::{Code, Response, Status};
use uuid::Uuid;

use super::{Failure, Result, output, words};
use crate::state_dir;

const DEFAULT_SERVER: &str = "http://127.0.0.1:7400";

/// How long a patient session waits for the service to come back.
const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The flags that say which service and cluster a command is for.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Connection", about = None, long_about = None)]
pub struct Connection {
    /// The service's address [default: LOCKSTEP_SERVER, or http://127.0.0.1:7400]
    #[arg(long, global = true, value_name = "URL")]
    server: Option<String>,
    /// The cluster, if the service manages several
    #[arg(long, global = true, value_name = "NAME")]
    cluster: Option<String>,
}

impl Connection {
    /// Whether the command line has any of these flags.
    pub fn is_given(&self) -> bool {
        self.server.is_some() || self.cluster.is_some()
    }

    /// The refusal of these flags by a command that calls no service. To ignore them could leave
    /// it acting on another cluster than was meant.
    pub fn misplaced() -> Failure {
        Failure::usage("--server and --cluster are only for commands that call a running service")
            .with(["This one doesn't. Its --help shows what it acts on."])
    }

    pub(super) fn open(self) -> Result<Session> {
        let flags = [("--server", &self.server), ("--cluster", &self.cluster)].into_iter();
        let flags = flags.filter_map(|(flag, value)| Some([flag.to_owned(), value.clone()?]));
        let flags = flags.flatten().collect();
        let server = self.server.or_else(|| variable("LOCKSTEP_SERVER"));
        let server = server.as_deref().unwrap_or(DEFAULT_SERVER);
        let mut options = Options::from_env();
        if options.token_file.is_none() {
            // Without a token we still call: "nothing is running there" is the more useful error.
            options.token = options.token.or_else(|| local_token(server));
        }
        let cluster = self.cluster.unwrap_or_default();
        Ok(Session { cluster, flags, ..Session::with_options(server, &options)? })
    }
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

/// The token that a default service generated. It is never sent to another address.
fn local_token(server: &str) -> Option<String> {
    if server.trim_end_matches('/') != DEFAULT_SERVER {
        return None;
    }
    fs::read_to_string(state_dir::token_file(&state_dir::default_dir()?)).ok()
}

/// A fresh ID for a mutation. Make it outside [`Session::call`], so that retries repeat it.
pub(crate) fn request_id() -> String {
    Uuid::new_v4().to_string()
}

/// The calls of one command.
#[derive(Clone, Debug)]
pub(crate) struct Session {
    client: Client,
    server: String,
    cluster: String,
    /// The connection flags of the command line, which the commands that we suggest need too.
    flags: Vec<String>,
    patient: bool,
}

impl Session {
    #[cfg(feature = "sandbox")]
    pub fn new(server: &str, token: &str) -> Result<Self> {
        Self::with_options(server, &Options { token: Some(token.into()), ..Options::default() })
    }

    fn with_options(server: &str, options: &Options) -> Result<Self> {
        let client = Client::with_options(server, options).map_err(|error| {
            Failure::usage(error.to_string()).with([match error {
                ConnectError::Address(_) => "Check --server and LOCKSTEP_SERVER.",
                ConnectError::ClearText(_) => {
                    "Use https or, if the network itself is encrypted, set LOCKSTEP_INSECURE=true."
                }
                _ => "Check LOCKSTEP_TOKEN, LOCKSTEP_TOKEN_FILE and LOCKSTEP_CA_FILE.",
            }])
        })?;
        Ok(Self {
            client,
            server: server.to_owned(),
            cluster: String::new(),
            flags: Vec::new(),
            patient: false,
        })
    }

    /// The value of a request's `cluster`.
    pub fn cluster(&self) -> String {
        self.cluster.clone()
    }

    /// The same, as if --cluster had named this one.
    pub fn in_cluster(&self, name: &str) -> Self {
        let flags = [self.flags.clone(), vec!["--cluster".into(), name.into()]].concat();
        Self { cluster: name.into(), flags, ..self.clone() }
    }

    /// The URL of a path of the service.
    pub fn url(&self, path: &str) -> String {
        format!("{}{path}", self.server.trim_end_matches('/'))
    }

    /// A `lockstep` command for the same service and cluster, as a shell reads it.
    pub fn command<'a>(&'a self, arguments: impl IntoIterator<Item = &'a str>) -> String {
        let all = ["lockstep"].into_iter().chain(arguments);
        let all = all.chain(self.flags.iter().map(String::as_str));
        all.map(words::shell_word).collect::<Vec<_>>().join(" ")
    }

    /// Keeps a claim alive for as long as the guard lives.
    pub fn keep(&self, claim: &v1::Claim) -> Lease {
        Lease::keep(&self.client, &self.cluster, claim)
    }

    /// Makes sure that the service is there, and from then on rides out its restarts.
    ///
    /// The check is a call of its own: a mutation whose connection broke may have taken effect,
    /// so it must always be retried.
    pub async fn patient(self) -> Result<Self> {
        match self.client.fleet().list_clusters(v1::ListClustersRequest {}).await {
            Err(status) if transport_fault(&status).is_some() => Err(self.explain(status)),
            _ => Ok(Self { patient: true, ..self }),
        }
    }

    /// Makes one call, which a patient session repeats while the service is away.
    pub async fn call<R: Clone, T>(
        &self,
        request: R,
        rpc: impl AsyncFn(&Client, R) -> Result<Response<T>, Status>,
    ) -> Result<T> {
        let mut away_since = None;
        loop {
            let status = match paced(|| rpc(&self.client, request.clone())).await {
                Ok(response) => return Ok(response.into_inner()),
                Err(status) => status,
            };
            let fault = transport_fault(&status);
            let away = fault.is_some() || status.code() == Code::Unavailable;
            if !(away && self.patient) {
                return Err(self.explain(status));
            }
            let since = away_since.get_or_insert_with(|| {
                let cause = fault.as_deref().unwrap_or(status.message());
                let seconds = PATIENCE.as_secs();
                output::note(format!("the service is away ({cause}); retrying for {seconds}s"));
                Instant::now()
            });
            if since.elapsed() > PATIENCE {
                return Err(self.explain(status));
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    fn explain(&self, status: Status) -> Failure {
        match transport_fault(&status) {
            Some(fault) if fault.contains("certificate") => {
                let advice = if fault.contains("CaUsedAsEndEntity") {
                    "Its certificate is marked as a CA's. Give it one with basicConstraints=CA:FALSE."
                } else {
                    "Check the host's name, and give its CA in LOCKSTEP_CA_FILE."
                };
                Failure::new(format!("can't trust Lockstep at {}: {fault}", self.server))
                    .with([advice])
            }
            Some(fault) => {
                let may_want_tls = self.server.starts_with("http:") && !fault.contains("refused");
                Failure::new(format!("can't reach Lockstep at {}: {fault}", self.server))
                    .with(["Start it with `lockstep serve`, or give its address in --server or \
                        LOCKSTEP_SERVER."])
                    .with(
                        may_want_tls.then_some("If it has TLS, its address starts with https://."),
                    )
            }
            None => status.into(),
        }
    }
}

/// What broke, if the status was made on this side. One that the service sent has no source.
fn transport_fault(status: &Status) -> Option<String> {
    iter::successors(status.source(), |&error| error.source()).last().map(ToString::to_string)
}

/// Follows page tokens to the end. `page` gives the items at a token, and the next token.
pub(crate) async fn all_pages<T>(
    page: impl AsyncFn(String) -> Result<(Vec<T>, String)>,
) -> Result<Vec<T>> {
    let (mut items, mut token) = page(String::new()).await?;
    while !token.is_empty() {
        let (more, next) = page(token).await?;
        items.extend(more);
        token = next;
    }
    Ok(items)
}

/// A field that every answer has, though protobuf can't say so.
pub(crate) fn required<T>(field: Option<T>) -> Result<T> {
    field.ok_or_else(|| {
        Failure::new("the service's answer is incomplete")
            .with(["Check that this command is no older than the service."])
    })
}

/// A duration as the API takes it.
pub(crate) fn wire_duration(duration: Duration) -> Option<prost_types::Duration> {
    let seconds = duration.as_secs().try_into().unwrap_or(i64::MAX);
    Some(prost_types::Duration { seconds, nanos: duration.subsec_nanos().cast_signed() })
}
