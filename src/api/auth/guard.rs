//! The one layer over all that is served on `--listen`.

use std::{
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::{
    body::{Body, Bytes, HttpBody},
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures::{FutureExt, future::BoxFuture};
use http::{HeaderMap, HeaderValue, Method, StatusCode, Uri, header, request::Parts};
use http_body::Frame;
use tokio_util::task::AbortOnDropHandle;
use tonic::{Code, Status};

use super::{
    Access, Caller, Credential, Role, browser,
    rules::{Door, Rule},
    sessions, unauthenticated,
};
use crate::api::{Result, fleetlock, json};

/// How often the credential of a call that is still open is checked again.
const RECHECK: Duration = Duration::from_millis(500);

/// Lets a request through only with the credential and the role that its [`Rule`] asks for.
pub(in crate::api) async fn guard(
    State(access): State<Access>,
    request: Request,
    next: Next,
) -> Response {
    let (mut parts, mut body) = request.into_parts();
    let rule = Rule::of(&parts);
    parts.extensions.insert(rule.door);
    parts.extensions.insert(access.clone());
    let Some(role) = rule.role else { return next.run(Request::from_parts(parts, body)).await };

    let (method, uri) = (parts.method.clone(), parts.uri.clone());
    let refuse = |status: Status| refusal(rule.door, &method, &uri, status);
    let (credential, caller) = match admit(&access, rule, role, &parts, &mut body).await {
        Ok(admitted) => admitted,
        Err(error) => return refuse(error.into()),
    };
    tracing::trace!(name = caller.name, role = %caller.role, door = ?rule.door, "admitted");
    parts.extensions.insert(caller);
    parts.extensions.insert(credential.clone());
    let answer = next.run(Request::from_parts(parts, body));
    if !rule.can_be_cut {
        return answer.await;
    }
    // In a task of its own, so that it keeps up while a client is not reading.
    let end = AbortOnDropHandle::new(tokio::spawn(end_of(access, credential)));
    let mut end = end.map(|end| end.unwrap_or_else(|_| Status::unavailable("stopping"))).boxed();
    let mut response = tokio::select! {
        response = answer => response,
        status = &mut end => return refuse(status),
    };
    if rule.door != Door::Rpc {
        let cache = response.headers_mut().entry(header::CACHE_CONTROL);
        cache.or_insert(HeaderValue::from_static("no-store"));
    }
    // A stream of JSON is an RPC within, which is cut in its turn and can then say why.
    if response.body().size_hint().exact().is_some() || rule.door == Door::Http {
        return response;
    }
    response.map(|body| Body::new(WhileLive { body, end: Some(end), door: rule.door }))
}

async fn admit(
    access: &Access,
    rule: Rule,
    role: Role,
    request: &Parts,
    body: &mut Body,
) -> Result<(Credential, Caller)> {
    let credential = credential(rule.door, request)?;
    let caller = access.identify(&credential).await?;
    caller.require(role)?;
    if let Some(cluster) = caller.cluster.as_ref().filter(|_| rule.needs_every_cluster) {
        let message = format!("this tells of every cluster, and the token is for {cluster}");
        return Err(Status::permission_denied(message).into());
    }
    if rule.door == Door::Page && !request.method.is_safe() {
        browser::check_form(request, body, &credential).await?;
    }
    Ok((credential, caller))
}

fn credential(door: Door, request: &Parts) -> Result<Credential> {
    // Only this process can have put it there: it is the dashboard, calling for a visitor.
    if let Some(credential) = request.extensions.get::<Credential>() {
        return Ok(credential.clone());
    }
    Ok(match door {
        Door::Page => browser::session(request).ok_or_else(sessions::ended)?,
        Door::FleetLock => Credential::Bearer(fleetlock::token(request.uri.path())?.into()),
        Door::Rpc | Door::Http => {
            let header = request.headers.get(header::AUTHORIZATION);
            let (_, secret) = header
                .and_then(|header| header.to_str().ok()?.split_once(' '))
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                .ok_or_else(|| unauthenticated("the call has no `authorization: Bearer TOKEN`"))?;
            Credential::Bearer(secret.trim().into())
        }
    })
}

/// A refusal, in the form that those who come through `door` understand.
pub(super) fn refusal(door: Door, method: &Method, uri: &Uri, status: Status) -> Response {
    let code = match status.code() {
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        _ => StatusCode::SERVICE_UNAVAILABLE,
    };
    match door {
        Door::Rpc => status.into_http(),
        Door::FleetLock => fleetlock::refusal(&status),
        Door::Http => json::refusal(&status),
        // Never for a POST: a FleetLock agent with a mistyped URL would follow the redirect, and
        // take the sign-in page's 200 for leave to reboot.
        Door::Page if code == StatusCode::UNAUTHORIZED && method.is_safe() => {
            browser::to_sign_in(uri)
        }
        Door::Page => (code, format!("{}\n", status.message())).into_response(),
    }
}

/// Returns when a credential has ended. One that can't be checked for a while has not.
async fn end_of(access: Access, credential: Credential) -> Status {
    loop {
        tokio::time::sleep(RECHECK).await;
        match access.identify(&credential).await.map_err(Status::from) {
            Err(status) if status.code() != Code::Unavailable => return status,
            _ => {}
        }
    }
}

/// A stream that ends with its credential.
struct WhileLive {
    body: Body,
    /// None once it has come.
    end: Option<BoxFuture<'static, Status>>,
    door: Door,
}

impl HttpBody for WhileLive {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Frame<Bytes>, axum::Error>>> {
        let Some(end) = &mut self.end else { return Poll::Ready(None) };
        let Poll::Ready(status) = end.poll_unpin(context) else {
            return Pin::new(&mut self.body).poll_frame(context);
        };
        self.end = None;
        let mut trailers = HeaderMap::new();
        let has_trailers = self.door == Door::Rpc && status.add_header(&mut trailers).is_ok();
        Poll::Ready(has_trailers.then(|| Ok(Frame::trailers(trailers))))
    }

    fn is_end_stream(&self) -> bool {
        self.end.is_none() || self.body.is_end_stream()
    }
}
