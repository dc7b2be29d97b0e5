//! The webhooks: they give each pod its revision, keep DaemonSets managed, and taint new nodes.

mod daemon_sets;
mod fresh;
mod keyring;
mod nodes;
mod pods;

use std::{sync::Arc, time::Duration};

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, FromRequestParts, Path, RawPathParams},
    routing::post,
};
use http::StatusCode;
pub use keyring::Keyring;
use kube::{
    api::DynamicObject,
    core::admission::{AdmissionRequest, AdmissionResponse, AdmissionReview},
};
use serde_json::{Value, json};

use crate::{cluster::PROBE_ANNOTATION, site::Site};

type Request = AdmissionRequest<DynamicObject>;
type Review = Json<AdmissionReview<DynamicObject>>;

/// An update carries the object twice, and the API server takes objects of up to 3 MiB.
const MAX_BODY_BYTES: usize = 7 << 20;

/// How long a replica that has only just started makes a request wait.
const START_PATIENCE: Duration = Duration::from_secs(3);

/// The flags of `serve` for the webhooks.
#[derive(Clone, Debug, Default, clap::Args)]
#[group(skip)]
pub struct Args {
    /// The user as which the DaemonSet controller creates pods, if it is not one of Kubernetes' two
    /// usual ones
    #[arg(long, value_name = "NAME", env = "LOCKSTEP_CONTROLLER_USER")]
    pub controller_user: Option<String>,
}

/// A request under the secret path of a cluster that can be answered for.
struct Call {
    site: Arc<Site>,
    key: String,
    args: Arc<Args>,
}

impl FromRequestParts<(Arc<Keyring>, Arc<Args>)> for Call {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut http::request::Parts,
        state @ (keyring, args): &(Arc<Keyring>, Arc<Args>),
    ) -> Result<Self, Self::Rejection> {
        let segments = RawPathParams::from_request_parts(parts, state).await.ok();
        let path = segments.iter().flatten().next().map_or("", |(_, path)| path);
        let (authority, site) = keyring.find(path).ok_or((StatusCode::NOT_FOUND, ""))?;
        // Until then it knows of no plan, and would let every pod through as it is.
        if !site.until(START_PATIENCE, || site.is_ready()).await {
            return Err((StatusCode::SERVICE_UNAVAILABLE, "this replica has not read the plans"));
        }
        Ok(Self { site, key: authority.key, args: args.clone() })
    }
}

/// What a webhook makes of a request.
#[derive(Debug, Default)]
struct Verdict {
    /// Values to set, by JSON pointer.
    set: Vec<(&'static str, Value)>,
    warning: Option<String>,
    refusal: Option<String>,
}

/// The webhooks of every cluster in the keyring.
pub fn router(keyring: Arc<Keyring>, args: Args) -> Router {
    let pod = |call: Call, review| async move {
        answer(review, async |request, pod| pods::admit(&call, request, pod).await).await
    };
    let daemon_set = |Call { site, .. }, review| async move {
        answer(review, async |request, set| daemon_sets::admit(&site, request, set).await).await
    };
    let node = |Call { site, .. }, review| async move {
        answer(review, async |_, node| nodes::admit(&site, node)).await
    };
    let probe = |_: Call, Path((_, serial)): Path<(String, String)>, review| async move {
        let set = vec![("/metadata/annotations", json!({PROBE_ANNOTATION: serial}))];
        answer(review, async |_, _| Verdict { set, ..Verdict::default() }).await
    };
    Router::new()
        .route("/{secret}/pods", post(pod))
        .route("/{secret}/daemonsets", post(daemon_set))
        .route("/{secret}/nodes", post(node))
        .route("/{secret}/probe/{serial}", post(probe))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(axum::middleware::from_fn(crate::metrics::time_admissions))
        .with_state((keyring, Arc::new(args)))
}

impl Verdict {
    fn refuse(refusal: String) -> Self {
        Self { refusal: Some(refusal), ..Self::default() }
    }
}

async fn answer(
    Json(review): Review,
    judge: impl AsyncFnOnce(&Request, &DynamicObject) -> Verdict,
) -> Review {
    // The conversion carries over the review's kind and version, which the answer has to repeat.
    let request: Result<Request, _> = review.try_into();
    let Ok(request @ Request { object: Some(object), .. }) = &request else {
        return Json(AdmissionResponse::invalid("the review holds no object").into_review());
    };
    let verdict = judge(request, object).await;
    let mut response = AdmissionResponse::from(request);
    response.warnings = verdict.warning.map(|warning| vec![warning]);
    let response = match verdict.refusal {
        Some(refusal) => response.deny(refusal),
        None if verdict.set.is_empty() => response,
        None => {
            let add = |(path, value)| {
                let path = json_patch::jsonptr::Pointer::from_static(path).to_buf();
                json_patch::PatchOperation::Add(json_patch::AddOperation { path, value })
            };
            let patch = json_patch::Patch(verdict.set.into_iter().map(add).collect());
            response.with_patch(patch).unwrap_or_else(AdmissionResponse::invalid)
        }
    };
    Json(response.into_review())
}
