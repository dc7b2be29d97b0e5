//! Every read of the API as JSON over HTTP. The descriptors are the routes, so a new RPC or field
//! needs no code here.
//!
//! A request becomes a gRPC call on this same process, through the guard and the services.

mod codec;
mod query;

use std::{collections::BTreeMap, sync::LazyLock};

use axum::{
    Extension, Json, Router,
    body::Body,
    extract::{Path, RawQuery},
    response::{IntoResponse, Response},
    routing::get,
};
use codec::Dynamic;
use futures::StreamExt;
use http::{StatusCode, header, uri::PathAndQuery};
use lockstep_proto::json;
use prost_reflect::{DynamicMessage, MethodDescriptor};
use serde_json::{Value, json};
use tonic::{Code, Status};
use tonic_types::StatusExt;

use super::{Error, Itself, auth::Credential};

pub(super) const ROOT: &str = "/api/v1/";

/// The verbs of reads, each with what its paths start with.
const VERBS: [(&str, &str); 4] =
    [("Get", ""), ("List", ""), ("Wait", "wait/"), ("Watch", "watch/")];

/// The reads, by their path under [`ROOT`]: `GetNodeMap` is at `node-map`.
static READS: LazyLock<BTreeMap<String, MethodDescriptor>> =
    LazyLock::new(|| json::methods().filter_map(|rpc| Some((path(&rpc)?, rpc))).collect());

fn path(rpc: &MethodDescriptor) -> Option<String> {
    VERBS.iter().find_map(|(verb, prefix)| {
        let noun = rpc.name().strip_prefix(verb).filter(|n| n.starts_with(char::is_uppercase))?;
        Some(format!("{prefix}{}", separated(noun, '-')))
    })
}

/// `NodeMap` as `node-map`.
fn separated(name: &str, by: char) -> String {
    let letters = name.char_indices().flat_map(|(at, letter)| {
        let separator = (at > 0 && letter.is_uppercase()).then_some(by);
        separator.into_iter().chain(letter.to_lowercase())
    });
    letters.collect()
}

pub(super) fn router<S: Clone + Send + Sync + 'static>() -> Router<S> {
    Router::new()
        .route(ROOT.trim_end_matches('/'), get(index))
        .route(ROOT, get(index))
        .route(&format!("{ROOT}{{*path}}"), get(read))
}

async fn index() -> Json<Value> {
    let entry = |(path, rpc): (&String, &MethodDescriptor)| {
        json!({
            "path": format!("{ROOT}{path}"),
            "rpc": rpc.full_name(),
            "parameters": query::parameters(&rpc.input()),
        })
    };
    Json(json!({"reads": READS.iter().map(entry).collect::<Vec<_>>()}))
}

async fn read(
    Path(path): Path<String>,
    RawQuery(query): RawQuery,
    Extension(Itself(itself)): Extension<Itself>,
    Extension(credential): Extension<Credential>,
) -> Response {
    let answer = call(&path, &query.unwrap_or_default(), itself, credential).await;
    answer.unwrap_or_else(|status| refusal(&status))
}

async fn call(
    path: &str,
    query: &str,
    itself: Router,
    credential: Credential,
) -> Result<Response, Status> {
    let unknown = || Error::not_found("path", path, &format!("GET {ROOT} lists them"));
    let rpc = READS.get(path).ok_or_else(unknown)?;
    let message = query::request(&rpc.input(), query).map_err(Error::from)?;
    let mut request = tonic::Request::new(message);
    request.extensions_mut().insert(credential);
    let path = PathAndQuery::try_from(json::path(rpc))
        .map_err(|error| Status::internal(error.to_string()))?;
    // A router is always ready.
    let mut grpc = tonic::client::Grpc::new(itself).max_decoding_message_size(usize::MAX);
    if !rpc.is_server_streaming() {
        let reply = grpc.unary(request, path, Dynamic(rpc.output())).await?;
        return Ok(
            ([(header::CONTENT_TYPE, "application/json")], line(reply.get_ref())?).into_response()
        );
    }
    let replies = grpc.server_streaming(request, path, Dynamic(rpc.output())).await?.into_inner();
    let lines = replies.map(|reply| {
        let ending = |status| format!("{}\n", json!({"error": error(&status)}));
        Ok::<_, !>(reply.and_then(|reply| line(&reply)).unwrap_or_else(ending))
    });
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], Body::from_stream(lines)).into_response())
}

fn line(message: &DynamicMessage) -> Result<String, Status> {
    Ok(format!("{}\n", json::to_json_in_full(message).map_err(Error::from)?))
}

fn error(status: &Status) -> Value {
    let code = separated(&format!("{:?}", status.code()), '_').to_uppercase();
    let mut error = json!({"code": code, "message": status.message()});
    if let Some(violation) =
        status.get_details_bad_request().and_then(|mut bad| bad.field_violations.pop())
    {
        error["field"] = violation.field.trim_start_matches("filter.").into();
    }
    error
}

/// A failure as JSON, with the HTTP status that `google.rpc.Code` gives its code.
pub(super) fn refusal(status: &Status) -> Response {
    let code = match status.code() {
        Code::InvalidArgument | Code::OutOfRange | Code::FailedPrecondition => {
            StatusCode::BAD_REQUEST
        }
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::Aborted | Code::AlreadyExists => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    let advice = match code {
        StatusCode::UNAUTHORIZED => Some([(header::WWW_AUTHENTICATE, "Bearer")]),
        // No caller's rate is under one call a second, so no wait for it is longer.
        StatusCode::TOO_MANY_REQUESTS => Some([(header::RETRY_AFTER, "1")]),
        _ => None,
    };
    (code, advice, Json(error(status))).into_response()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_reads_share_a_path() {
        assert_eq!(json::methods().filter_map(|rpc| path(&rpc)).count(), READS.len());
        assert_eq!(READS["node-map"].name(), "GetNodeMap");
    }
}
