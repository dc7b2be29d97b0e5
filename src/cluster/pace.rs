//! Bounding what is asked of the API server at once, and waiting when it says to.

use std::time::Duration;

use futures::TryFutureExt;
use http::{Request, Response, StatusCode, header::CONTENT_TYPE};
use kube::{
    Client,
    client::{Body, retry::RetryPolicy},
};
use tokio::time::{Sleep, timeout};
use tower::{BoxError, ServiceBuilder, ServiceExt, retry::Policy};

/// A request counts until its answer begins, so an open watch does not.
const IN_FLIGHT: usize = 64;
/// For a request with all of its repeats. One on a dead connection would otherwise keep its place.
const PATIENCE: Duration = Duration::from_secs(30);
/// The pauses between repeats, where `Retry-After` asks for less.
const PAUSES: [Duration; 2] = [Duration::from_millis(100), Duration::from_secs(4)];

/// The same client, within the bound. A request that waits to be repeated keeps its place, so a
/// server that sheds load gets no others instead.
pub(super) fn paced(client: Client) -> Result<Client, BoxError> {
    let namespace = client.default_namespace().to_owned();
    let send = tower::service_fn(move |request| {
        let client = client.clone();
        async move { Ok::<_, BoxError>(client.send(request).await?) }
    });
    let policy = WhileBusy(RetryPolicy::new(PAUSES[0], PAUSES[1], u32::MAX, true)?);
    let repeating = ServiceBuilder::new().retry(policy).service(send);
    let bounded = ServiceBuilder::new().concurrency_limit(IN_FLIGHT).service_fn(move |request| {
        timeout(PATIENCE, repeating.clone().oneshot(request))
            .unwrap_or_else(|_| Err("it is silent, or stays too busy".into()))
    });
    Ok(Client::new(bounded, namespace))
}

/// kube's policy, for 429 alone. Any other refusal is for the caller to report.
#[derive(Clone)]
struct WhileBusy(RetryPolicy);

impl Policy<Request<Body>, Response<Body>, BoxError> for WhileBusy {
    type Future = Sleep;

    fn retry(
        &mut self,
        request: &mut Request<Body>,
        result: &mut Result<Response<Body>, BoxError>,
    ) -> Option<Sleep> {
        let response = result.as_ref().ok()?;
        // A PodDisruptionBudget refuses with a Status, and a server that sheds load in plain text.
        let is_budgets = request.uri().path().ends_with("/eviction")
            && response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind == "application/json");
        let is_busy = response.status() == StatusCode::TOO_MANY_REQUESTS && !is_budgets;
        is_busy.then(|| self.0.retry(request, result))?
    }

    fn clone_request(&mut self, request: &Request<Body>) -> Option<Request<Body>> {
        Policy::<_, Response<Body>, _>::clone_request(&mut self.0, request)
    }
}

#[cfg(test)]
mod tests {
    use std::{collections::BTreeMap, sync::Arc};

    use parking_lot::Mutex;
    use tokio::time::Instant;

    use super::*;

    /// A client of a server that refuses each path once, for a second, in this content type.
    fn refused_once(kind: &'static str) -> Client {
        let waiting = Arc::new(Mutex::new(BTreeMap::new()));
        let serve = move |request: Request<Body>| {
            let (mut waiting, path) = (waiting.lock(), request.uri().path().to_owned());
            let mut response = Response::builder();
            if let Some(since) = waiting.remove(&path) {
                assert!(Instant::now() >= since + Duration::from_secs(1), "{path} came early");
            } else {
                waiting.insert(path, Instant::now());
                assert!(waiting.len() <= IN_FLIGHT, "too many at once");
                response = response.status(429).header("retry-after", 1).header(CONTENT_TYPE, kind);
            }
            std::future::ready(response.body(Body::empty()))
        };
        paced(Client::new(tower::service_fn(serve), "default")).unwrap()
    }

    async fn post(client: &Client, path: String) -> StatusCode {
        let request = Request::post(path).body(b"{}".to_vec().into()).unwrap();
        client.send(request).await.unwrap().status()
    }

    #[tokio::test]
    async fn a_busy_server_gets_no_request_early_and_no_others_meanwhile() {
        let client = refused_once("text/plain; charset=utf-8");
        let all = (0..2 * IN_FLIGHT).map(|pod| post(&client, format!("/pods/{pod}/eviction")));
        assert_eq!(futures::future::join_all(all).await, [StatusCode::OK; 2 * IN_FLIGHT]);
    }

    #[tokio::test]
    async fn only_the_refusal_of_a_disruption_budget_reaches_the_caller() {
        let client = refused_once("application/json");
        assert_eq!(post(&client, "/pods/web/eviction".into()).await, 429);
        assert_eq!(post(&client, "/pods".into()).await, 200);
    }
}
