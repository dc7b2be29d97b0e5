//! Kubernetes: watching it, and the requests that Lockstep makes of it. Nothing here decides.

mod accounts;
mod daemon_sets;
mod give_back;
mod hand_over;
mod lean;
mod machines;
mod nodes;
mod pace;
mod pods;
mod replicas;
mod revisions;
mod secrets;
mod summary;
mod watch;
mod webhooks;

use std::{
    fmt::Debug,
    path::Path,
    sync::{Arc, OnceLock},
    time::Duration,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{
    Api, Client, Config, Resource,
    api::{ApiResource, DynamicObject, ListParams, PostParams},
    config::{KubeConfigOptions, Kubeconfig},
};
pub use machines::{Machine, Machines, Pool};
pub use pods::{REHEARSAL_ANNOTATION, rehearsal_note};
pub use revisions::Discovery;
pub use secrets::Authority;
use serde::de::DeserializeOwned;
pub use summary::controller;
pub use webhooks::{Endpoint, PROBE_ANNOTATION, Registrar};

/// The name under which the API server records our changes.
const FIELD_MANAGER: &str = "lockstep";
/// Objects in a page of a list, as kubectl has it.
const PAGE: u32 = 500;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// Why a request to Kubernetes did not have its effect.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// There is no usable kubeconfig.
    #[error("can't read a kubeconfig: {0}. Give one with --kubeconfig or KUBECONFIG")]
    Kubeconfig(String),
    /// The first request failed.
    #[error(
        "can't use the Kubernetes API server at {url}: {cause}. Check that `kubectl get \
         namespace kube-system` works with the same kubeconfig and context"
    )]
    Connect {
        /// Where it was looked for.
        url: String,
        /// What went wrong.
        cause: String,
    },
    /// The API server said no.
    #[error("{}", explain(.0))]
    Refused(Box<kube::core::Status>),
    /// The API server could not be asked.
    #[error("can't reach the Kubernetes API server: {0}")]
    Unreachable(String),
    /// The cluster belongs to another database.
    #[error(
        "this cluster is managed by a Lockstep with another database, and has no copy of its plans \
         in this --namespace. Start with that one's --database-url or --state-dir and its \
         --namespace, or stop it and run `lockstep uninstall` to start afresh"
    )]
    Foreign,
    /// The cluster's copy has something that the database lacks.
    #[error("the database {0}")]
    Mismatch(lockstep_core::position::Mismatch),
    /// Things are not yet as the request needs them.
    #[error("{0}")]
    NotYet(String),
}

fn explain(status: &kube::core::Status) -> String {
    let causes = status.details.iter().flat_map(|details| &details.causes);
    let untold = causes.map(|cause| &cause.message).filter(|c| !status.message.contains(*c));
    [&status.message].into_iter().chain(untold).cloned().collect::<Vec<_>>().join(" ")
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) => Self::Refused(status),
            other => Self::Unreachable(format!("{:#}", anyhow::Error::new(other).root_cause())),
        }
    }
}

impl From<kube::runtime::watcher::Error> for Error {
    fn from(error: kube::runtime::watcher::Error) -> Self {
        Self::Unreachable(error.to_string())
    }
}

/// The result of a request to Kubernetes.
pub type Result<T> = std::result::Result<T, Error>;

/// A connection to one cluster.
#[derive(Clone)]
pub struct Cluster {
    client: Client,
    /// The same connection, under a bound of its own.
    urgent: Client,
    /// Its kubeconfig context, or `default` inside a pod.
    pub name: String,
    /// Where Lockstep keeps its Secrets.
    namespace: String,
    uid: Arc<OnceLock<String>>,
    /// Its API server.
    pub url: http::Uri,
}

impl Cluster {
    /// Finds it as kubectl would or, with no kubeconfig, as a pod does. Nothing is sent yet.
    pub async fn open(
        kubeconfig: Option<&Path>,
        context: Option<&str>,
        namespace: &str,
    ) -> Result<Self> {
        let (name, mut config) = configure(kubeconfig, context).await?;
        // kube's own retry would swallow the refusals that the executor is to report.
        config.default_retry = false;
        let url = config.cluster_url.clone();
        let client = match config.auth_info.exec {
            Some(_) => Ok(lazy_client(config)),
            None => Client::try_from(config).map_err(tower::BoxError::from),
        };
        let (client, urgent) = client
            .and_then(|client| Ok((pace::paced(client.clone())?, pace::paced(client)?)))
            .map_err(|error| Error::Connect { url: url.to_string(), cause: error.to_string() })?;
        Ok(Self { client, urgent, name, namespace: namespace.into(), uid: Arc::default(), url })
    }

    /// For a small read that must not queue behind Lockstep's other requests, which may be the very
    /// ones that wait for it.
    pub fn urgently(&self) -> Self {
        Self { client: self.urgent.clone(), ..self.clone() }
    }

    /// The UID of its `kube-system` namespace, once it has been [greeted](Self::greet).
    pub fn uid(&self) -> Option<&str> {
        self.uid.get().map(String::as_str)
    }

    /// Learns which cluster this is, unless that is known.
    pub async fn greet(&self) -> Result<()> {
        if self.uid().is_none() {
            let failed = |cause: String| Error::Connect { url: self.url.to_string(), cause };
            let system =
                tokio::time::timeout(CONNECT_TIMEOUT, self.all::<Namespace>().get("kube-system"))
                    .await
                    .map_err(|_| failed("no answer".into()))?
                    .map_err(|error| match error.into() {
                        Error::Unreachable(cause) => failed(cause),
                        other => failed(other.to_string()),
                    })?;
            _ = self.uid.set(system.metadata.uid.unwrap_or_default());
        }
        Ok(())
    }

    /// The cluster that has this one's Machines: that of `context`, or this one itself.
    pub async fn management(
        &self,
        kubeconfig: Option<&Path>,
        context: Option<&str>,
    ) -> Result<Self> {
        match context {
            Some(_) => Self::open(kubeconfig, context, &self.namespace).await,
            None => Ok(self.clone()),
        }
    }

    fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    fn within<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = kube::core::NamespaceResourceScope>,
    {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Objects of kind `K` as raw JSON, with the fields that our types don't know.
    fn raw<K: Resource<DynamicType = ()>>(&self, namespace: Option<&str>) -> Api<DynamicObject> {
        let resource = ApiResource::erase::<K>(&());
        match namespace {
            Some(namespace) => Api::namespaced_with(self.client.clone(), namespace, &resource),
            None => Api::all_with(self.client.clone(), &resource),
        }
    }

    /// Has the API server default, admit and validate an object of kind `K`, and store nothing.
    async fn dry_run<K: Resource<DynamicType = ()>>(
        &self,
        namespace: &str,
        mut object: serde_json::Value,
    ) -> Result<DynamicObject> {
        object["apiVersion"] = K::api_version(&()).into();
        object["kind"] = K::kind(&()).into();
        let params = PostParams { dry_run: true, ..post_params() };
        let request = kube::core::Request::new(K::url_path(&(), Some(namespace)))
            .create(&params, object.to_string().into_bytes())
            .map_err(kube::Error::BuildRequest)?;
        let (mut parts, body) = request.into_parts();
        parts.uri = format!("{}&fieldValidation=Strict", parts.uri)
            .parse()
            .map_err(|error: http::uri::InvalidUri| kube::Error::HttpError(error.into()))?;
        Ok(self.client.request(http::Request::from_parts(parts, body)).await?)
    }
}

/// Making a client runs its credential plugin, which may hang or fail. That must hold up no other
/// cluster, so it is done on the first request, and again until it works.
fn lazy_client(config: Config) -> Client {
    let (namespace, made) =
        (config.default_namespace.clone(), Arc::new(tokio::sync::OnceCell::new()));
    let send = move |request| {
        let (config, made) = (config.clone(), made.clone());
        async move {
            let make = async || -> std::result::Result<_, tower::BoxError> {
                Ok(tokio::task::spawn_blocking(|| Client::try_from(config)).await??)
            };
            Ok::<_, tower::BoxError>(made.get_or_try_init(make).await?.send(request).await?)
        }
    };
    Client::new(tower::service_fn(send), namespace)
}

async fn configure(path: Option<&Path>, context: Option<&str>) -> Result<(String, Config)> {
    let failed = |error: kube::config::KubeconfigError| Error::Kubeconfig(error.to_string());
    let file = match path.map_or_else(Kubeconfig::read, Kubeconfig::read_from) {
        Ok(file) => file,
        Err(error) if path.is_some() || context.is_some() => return Err(failed(error)),
        Err(error) => {
            return Ok(("default".into(), Config::incluster().map_err(|_| failed(error))?));
        }
    };
    let context = context.map(Into::into).or_else(|| file.current_context.clone());
    let options = KubeConfigOptions { context: context.clone(), ..Default::default() };
    let config = Config::from_custom_kubeconfig(file, &options).await.map_err(failed)?;
    Ok((context.unwrap_or_default(), config))
}

/// Lists what may be many objects, of which only the summaries are held at once.
async fn list_in_pages<K: Clone + DeserializeOwned + Debug, T>(
    api: Api<K>,
    params: ListParams,
    summarize: impl Fn(K) -> Option<T>,
) -> Result<Vec<T>> {
    let (mut params, mut found) = (params.limit(PAGE), Vec::new());
    loop {
        let page = api.list(&params).await?;
        found.extend(page.items.into_iter().filter_map(&summarize));
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(found);
        }
    }
}

/// Success, also if the object has gone or changed: its watch will say what that means.
fn unless_overtaken<T>(result: kube::Result<T>) -> Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_not_found() || status.is_conflict() => Ok(()),
        other => Ok(other.map(drop)?),
    }
}

/// Success, also if the object was there already.
fn unless_present<T>(result: kube::Result<T>) -> Result<()> {
    match result {
        Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
        other => Ok(other.map(drop)?),
    }
}

fn post_params() -> PostParams {
    PostParams { dry_run: false, field_manager: Some(FIELD_MANAGER.into()) }
}

fn patch_params() -> kube::api::PatchParams {
    kube::api::PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..Default::default() }
}

#[cfg(test)]
mod tests {
    use kube::{ResourceExt, client::Body};
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn a_list_goes_on_to_its_last_page() {
        let serve = |request: http::Request<Body>| {
            let is_second = request.uri().query().unwrap().contains("continue=more");
            let (name, next) = if is_second { ("second", "") } else { ("first", "more") };
            let page =
                json!({"metadata": {"continue": next}, "items": [{"metadata": {"name": name}}]});
            std::future::ready(
                http::Response::builder().body(Body::from(page.to_string().into_bytes())),
            )
        };
        let api = Api::<Namespace>::all(Client::new(tower::service_fn(serve), "default"));
        let names = list_in_pages(api, ListParams::default(), |it| Some(it.name_any())).await;
        assert_eq!(names.unwrap(), ["first", "second"]);
    }
}
