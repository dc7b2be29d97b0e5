//! Signing in, with a token, a link or an OIDC provider, and signing out.

use std::time::Duration;

use axum::{
    Extension, Form, Router,
    extract::{DefaultBodyLimit, Query},
    response::{AppendHeaders, IntoResponse, Redirect, Response},
    routing::{get, post},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{StatusCode, request::Parts};
use maud::{DOCTYPE, html};
use serde::Deserialize;
use tonic::Status;

use crate::api::auth::{
    Access, Credential,
    browser::{self, SESSION, own_page},
    oidc::{Attempt, CALLBACK},
    sessions::{self, SignIn},
};
use crate::digest;

const MAX_FORM_BYTES: usize = 32 << 10;
/// The cookie that holds an attempt's secret and where it leads, while the browser is at the provider.
const ATTEMPT: &str = "lockstep_sign_in";
const ATTEMPT_LASTS: Duration = Duration::from_mins(10);

/// The fields of the forms and links here.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Fields {
    next: String,
    token: String,
    code: String,
    state: String,
    error: String,
}

pub(super) fn router() -> Router {
    Router::new()
        .route("/sign-in", get(ask).post(with_token))
        // A program that only looks whether the link is there must not use it up.
        .route("/sign-in/link", get(with_link).head(()))
        .route("/sign-in/oidc", get(to_provider))
        .route(CALLBACK, get(from_provider))
        .route("/sign-out", post(sign_out))
        .layer(DefaultBodyLimit::max(MAX_FORM_BYTES))
}

async fn ask(Extension(access): Extension<Access>, Query(fields): Query<Fields>) -> Response {
    page(&access, &fields.next, None)
}

async fn with_token(
    Extension(access): Extension<Access>,
    request: Parts,
    Form(fields): Form<Fields>,
) -> Response {
    let outcome = async {
        browser::check_origin(&request)?;
        access.sign_in_with_token(&fields.token).await
    };
    finish(&access, &request, &fields.next, outcome.await)
}

async fn with_link(
    Extension(access): Extension<Access>,
    request: Parts,
    Query(fields): Query<Fields>,
) -> Response {
    finish(&access, &request, &fields.next, access.sign_in_with_link(&fields.code).await)
}

async fn to_provider(
    Extension(access): Extension<Access>,
    request: Parts,
    Query(fields): Query<Fields>,
) -> Response {
    let secret = digest::secret();
    match access.oidc_url(&Attempt(&secret)).await {
        Ok(url) => {
            let kept =
                format!("{secret}.{}", BASE64_URL_SAFE_NO_PAD.encode(own_page(&fields.next)));
            let cookie = browser::set_cookie(&request, ATTEMPT, &kept, ATTEMPT_LASTS);
            (AppendHeaders([cookie]), Redirect::to(&url)).into_response()
        }
        Err(problem) => page(&access, &fields.next, Some(&problem)),
    }
}

async fn from_provider(
    Extension(access): Extension<Access>,
    request: Parts,
    Query(fields): Query<Fields>,
) -> Response {
    let kept = browser::cookie(&request, ATTEMPT).unwrap_or_default();
    let kept = kept.split_once('.').map(|(secret, next)| (Attempt(secret), next));
    let Some((attempt, next)) = kept.filter(|(attempt, _)| attempt.state() == fields.state) else {
        let problem = "the sign-in did not start in this browser at this address, or took too long";
        return page(&access, "/", Some(&Status::unauthenticated(problem)));
    };
    let next = BASE64_URL_SAFE_NO_PAD.decode(next).unwrap_or_default();
    let outcome = match fields.error.as_str() {
        "" => access.sign_in_with_oidc(&attempt, &fields.code).await,
        error => Err(Status::unauthenticated(format!("the provider says {error}"))),
    };
    let removal = AppendHeaders([browser::set_cookie(&request, ATTEMPT, "", Duration::ZERO)]);
    (removal, finish(&access, &request, &String::from_utf8_lossy(&next), outcome)).into_response()
}

async fn sign_out(
    Extension(access): Extension<Access>,
    Extension(session): Extension<Credential>,
    request: Parts,
) -> Response {
    // Even if the session can't be ended, this browser is rid of it.
    let removal = AppendHeaders([browser::set_cookie(&request, SESSION, "", Duration::ZERO)]);
    match access.sign_out(&session).await {
        Ok(()) => (removal, Redirect::to("/sign-in")).into_response(),
        Err(problem) => (removal, page(&access, "/", Some(&problem))).into_response(),
    }
}

fn finish(access: &Access, request: &Parts, next: &str, outcome: SignIn) -> Response {
    match outcome {
        Ok(secret) => {
            let cookie = browser::set_cookie(request, SESSION, &secret, sessions::LIFETIME);
            (AppendHeaders([cookie]), Redirect::to(own_page(next))).into_response()
        }
        Err(problem) => page(access, next, Some(&problem)),
    }
}

fn page(access: &Access, next: &str, problem: Option<&Status>) -> Response {
    let status = problem.map_or(StatusCode::OK, super::visit::http_status);
    let markup = html! {
        (DOCTYPE)
        html lang="en" {
            (super::frame::head("Sign in"))
            body {
                main.sign-in {
                    h1 { "Sign in to Lockstep" }
                    @if let Some(problem) = problem {
                        p.problem role="alert" { "That did not work: " (problem.message()) "." }
                    }
                    @if access.offers_oidc() {
                        @let link = browser::with_query("/sign-in/oidc", &[("next", own_page(next))]);
                        a.button.primary href=(link) { "Sign in with single sign-on" }
                    }
                    form method="post" action="/sign-in" {
                        input type="hidden" name="next" value=(own_page(next));
                        label for="token" { "Token" }
                        input #token type="password" name="token" autocomplete="current-password"
                            required autofocus;
                        button.primary[!access.offers_oidc()] type="submit" { "Sign in" }
                    }
                    p.hint {
                        "Or run " code { "lockstep dashboard" } " for a link that signs you in."
                    }
                }
            }
        }
    };
    (status, markup).into_response()
}
