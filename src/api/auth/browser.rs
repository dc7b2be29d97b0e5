//! What a browser adds to access: cookies, forged forms, and the way to the sign-in page and back.

use std::time::Duration;

use axum::{
    body::Body,
    response::{IntoResponse, Redirect, Response},
};
use cookie::{Cookie, SameSite};
use http::{Uri, header, request::Parts};
use tonic::Status;
use url::form_urlencoded;

use super::Credential;
use crate::digest::sha256;

/// The cookie that holds a session.
pub const SESSION: &str = "lockstep_session";
/// The field of a form that holds the CSRF token.
pub const CSRF_FIELD: &str = "csrf";
/// Where a script may send it instead.
const CSRF_HEADER: &str = "x-csrf-token";
const MAX_FORM_BYTES: usize = 64 << 10;

/// Marks the requests of a listener that has TLS.
#[derive(Clone, Copy)]
pub struct OverTls;

/// Whether the browser sees https. A false claim of that only makes the cookies stricter.
fn is_secure(request: &Parts) -> bool {
    request.extensions.get::<OverTls>().is_some()
        || header_of(request, "x-forwarded-proto") == Some("https")
}

fn header_of<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    request.headers.get(name)?.to_str().ok()
}

/// With the prefix, a neighbouring host can't plant a cookie of its own.
fn full_name(request: &Parts, name: &str) -> String {
    format!("{}{name}", if is_secure(request) { "__Host-" } else { "" })
}

/// The value of one of our cookies.
pub fn cookie(request: &Parts, name: &str) -> Option<String> {
    let name = full_name(request, name);
    let lines = request.headers.get_all(header::COOKIE).iter();
    let lines = lines.map(|line| String::from_utf8_lossy(line.as_bytes()));
    let found = lines.flat_map(Cookie::split_parse).flatten().find(|it| it.name() == name);
    found.map(|it| it.value().to_owned())
}

/// The header that sets one of our cookies or, with no lifetime, removes it.
pub fn set_cookie(
    request: &Parts,
    name: &str,
    value: &str,
    lifetime: Duration,
) -> (header::HeaderName, String) {
    let cookie = Cookie::build((full_name(request, name), value))
        .path("/")
        .http_only(true)
        // Strict would show the sign-in page to whoever follows a link from a chat or an alert.
        .same_site(SameSite::Lax)
        .secure(is_secure(request))
        .max_age(lifetime.try_into().unwrap_or_default());
    (header::SET_COOKIE, cookie.to_string())
}

/// The session that a request's cookie claims.
pub fn session(request: &Parts) -> Option<Credential> {
    cookie(request, SESSION).map(|secret| Credential::Session(secret.into()))
}

/// What the forms of a session carry. It does not give the session away.
pub fn csrf_token(credential: &Credential) -> String {
    let (Credential::Session(secret) | Credential::Bearer(secret)) = credential;
    sha256(format!("csrf {secret}"))
}

/// Refuses a request that a page of another origin has made.
pub fn check_origin(request: &Parts) -> Result<(), Status> {
    // Browsers send this to https and to loopback, and it holds behind a proxy that changes `Host`.
    let is_ours = match header_of(request, "sec-fetch-site") {
        Some(site) => site == "same-origin",
        None => {
            let host = request.uri.authority().map(|host| host.as_str());
            let origin = header_of(request, "origin").and_then(|origin| origin.split_once("://"));
            origin.is_some_and(|(_, from)| Some(from) == host.or(header_of(request, "host")))
        }
    };
    is_ours.ok_or_else(|| {
        Status::permission_denied("this form was not sent from one of Lockstep's own pages")
    })
}

/// Refuses a change that was not asked for on one of this session's pages.
pub(super) async fn check_form(
    request: &Parts,
    body: &mut Body,
    session: &Credential,
) -> Result<(), Status> {
    check_origin(request)?;
    let form = axum::body::to_bytes(std::mem::take(body), MAX_FORM_BYTES).await;
    let form = form.map_err(|_| Status::permission_denied("the form is larger than 64 KiB"))?;
    let field = form_urlencoded::parse(&form).find(|(name, _)| name == CSRF_FIELD);
    let given = header_of(request, CSRF_HEADER).or(field.as_ref().map(|(_, value)| &**value));
    // Comparing digests tells a guesser nothing by its timing.
    if given.map(sha256) != Some(sha256(csrf_token(session))) {
        return Err(Status::permission_denied(
            "this form is not from your present session; reload the page and try again",
        ));
    }
    *body = form.into();
    Ok(())
}

/// `path`, with a query that holds `pairs`.
pub fn with_query(path: &str, pairs: &[(&str, &str)]) -> String {
    let pairs = pairs.iter().filter(|pair| **pair != ("next", "/"));
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    if query.is_empty() { path.into() } else { format!("{path}?{query}") }
}

/// Sends a stranger to the sign-in page, which will send them back to `asked`.
pub(super) fn to_sign_in(asked: &Uri) -> Response {
    let next = own_page(asked.path_and_query().map_or("/", |asked| asked.as_str()));
    Redirect::to(&with_query("/sign-in", &[("next", next)])).into_response()
}

/// `next` if it is a page of this origin, and otherwise the first page.
pub fn own_page(next: &str) -> &str {
    // Browsers read a backslash as a slash, and skip tabs and line breaks.
    let is_plain = next.chars().all(|c| c.is_ascii_graphic() && c != '\\');
    let is_ours = next.starts_with('/') && !next.starts_with("//") && !next.starts_with("/sign-");
    if is_plain && is_ours { next } else { "/" }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sign_in_leads_back_only_to_a_page_of_ours() {
        assert_eq!(own_page("/nodes/n1?cluster=a%2Fb"), "/nodes/n1?cluster=a%2Fb");
        for next in ["", "//a.test", "/\\a.test", "/\t/a.test", "https://a.test", "/sign-out"] {
            assert_eq!(own_page(next), "/", "{next:?}");
        }
    }
}
