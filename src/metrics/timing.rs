//! The layers that time calls and admissions. Their labels come from fixed lists.

use std::{collections::HashMap, sync::LazyLock, time::Instant};

use axum::{extract::Request, middleware::Next, response::Response};
use lockstep_proto::json;
use tonic::Code;

use super::{COUNTED, Requests};

const WEBHOOKS: [&str; 4] = ["pods", "daemonsets", "nodes", "probe"];
/// The caller hung up first, which for the API server means that it gave up on the webhook.
const CANCELLED: &str = "Cancelled";

/// The name of each RPC of the API, by its path.
static METHODS: LazyLock<HashMap<String, String>> = LazyLock::new(|| {
    json::methods().map(|method| (json::path(&method), method.name().to_owned())).collect()
});

/// The names of gRPC's codes, by number.
static CODES: LazyLock<[String; 17]> =
    LazyLock::new(|| std::array::from_fn(|code| format!("{:?}", Code::from_i32(code as i32))));

/// A request under way. It is recorded when dropped, so also if it is never answered.
struct Timer {
    requests: &'static Requests,
    label: (&'static str, &'static str),
    code: &'static str,
    started: Instant,
}

impl Timer {
    fn start(requests: &'static Requests, label: (&'static str, &'static str)) -> Self {
        Self { requests, label, code: CANCELLED, started: Instant::now() }
    }

    fn stop(mut self, code: &'static str) {
        self.code = code;
    }
}

impl Drop for Timer {
    fn drop(&mut self) {
        let Requests { seconds, ended } = self.requests;
        seconds.get_or_create(&[self.label]).observe(self.started.elapsed().as_secs_f64());
        ended.get_or_create(&[self.label, ("code", self.code)]).inc();
    }
}

/// Times each RPC of the API until its answer begins.
pub async fn time_rpcs(request: Request, next: Next) -> Response {
    let Some(method) = METHODS.get(request.uri().path()) else { return next.run(request).await };
    let timer = Timer::start(&COUNTED.rpcs, ("method", method));
    let response = next.run(request).await;
    // A refusal has its status among the headers, and a success only in its trailers.
    let code = match response.headers().get("grpc-status") {
        Some(status) => Code::from_bytes(status.as_bytes()),
        None if response.status().is_success() => Code::Ok,
        None => Code::Unknown,
    };
    timer.stop(CODES.get(code as usize).map_or("Unknown", String::as_str));
    response
}

/// Times each review that a webhook is asked for.
pub async fn time_admissions(request: Request, next: Next) -> Response {
    let is_in_path = |name: &&str| request.uri().path().split('/').any(|part| part == *name);
    let webhook = WEBHOOKS.into_iter().find(is_in_path).unwrap_or("other");
    let timer = Timer::start(&COUNTED.admissions, ("webhook", webhook));
    let response = next.run(request).await;
    timer.stop(if response.status().is_success() { "Ok" } else { "Invalid" });
    response
}
