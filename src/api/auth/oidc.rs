//! An OpenID Connect provider: its tokens, and the code flow that signs a browser in.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, bail, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use lockstep_proto::is_confidential;
use serde_json::Value;
use tonic::Status;
use url::{Url, form_urlencoded};

use super::{
    Args,
    jwt::{Jwt, Keys, refused},
    latest::Latest,
};
use crate::{
    api::{Error, Result},
    digest::sha256,
    store::Person,
};

/// Where the provider sends a browser back to.
pub const CALLBACK: &str = "/sign-in/oidc/callback";
/// How long a key that the provider has withdrawn may still be accepted.
const KEYS_LAST: Duration = Duration::from_secs(60);
/// Bounds the requests for keys that unknown tokens can cause.
const PAUSE: Duration = Duration::from_secs(1);
const SIGN_INS: governor::Quota =
    governor::Quota::per_second(std::num::NonZeroU32::new(10).unwrap());
const TIME_LIMIT: Duration = Duration::from_secs(10);
const MAX_RESPONSE_BYTES: usize = 1 << 20;
const MAX_USER_BYTES: usize = 255;

/// What the provider publishes.
#[derive(Default)]
struct Published {
    discovery: Value,
    keys: Keys,
}

pub(super) struct Provider {
    pub issuer: String,
    client_id: String,
    args: Args,
    http: reqwest::Client,
    published: Latest<Published>,
    /// Strangers can bring codes, and a provider may lock out a client that sends it too many.
    redemptions: governor::DefaultDirectRateLimiter,
}

/// One attempt to sign in. All its values follow from a secret that only the browser keeps, so any
/// replica can finish it.
pub struct Attempt<'a>(pub &'a str);

impl Attempt<'_> {
    /// What has to come back with the code.
    pub fn state(&self) -> String {
        self.value("state")
    }

    fn value(&self, purpose: &str) -> String {
        sha256(format!("{purpose} {}", self.0))
    }
}

impl Provider {
    /// The provider that the flags name, if any. It is not asked anything until it is needed.
    pub fn new(args: &Args) -> anyhow::Result<Option<Self>> {
        let Some((issuer, client_id)) = args.oidc_issuer.clone().zip(args.oidc_client_id.clone())
        else {
            return Ok(None);
        };
        confidential(&issuer).context("--oidc-issuer")?;
        if let Some(url) = &args.oidc_redirect_url {
            confidential(url.as_str()).context("--oidc-redirect-url")?;
            ensure!(url.path() == CALLBACK, "the path of --oidc-redirect-url has to be {CALLBACK}");
        }
        let mut http = reqwest::Client::builder().redirect(reqwest::redirect::Policy::none());
        if let Some(file) = &args.oidc_ca_file {
            let failed = || format!("--oidc-ca-file {} has no PEM certificate", file.display());
            let pem = std::fs::read(file).with_context(failed)?;
            let roots = reqwest::Certificate::from_pem_bundle(&pem).ok();
            http = http.tls_certs_only(roots.filter(|all| !all.is_empty()).with_context(failed)?);
        }
        let (http, published) = (http.timeout(TIME_LIMIT).build()?, Latest::new(PAUSE));
        let redemptions = governor::RateLimiter::direct(SIGN_INS);
        Ok(Some(Self { issuer, client_id, args: args.clone(), http, published, redemptions }))
    }

    /// Whom a token names, if the provider issued it for us.
    pub async fn identify(&self, token: &Jwt<'_>) -> Result<Person> {
        if token.claim("iss") != Some(&self.issuer) {
            return Err(refused(&format!("its issuer has to be {}", self.issuer)));
        }
        let until = token.check(&self.client_id)?;
        let is_signed = || self.published.get().keys.signed(token);
        if self.published.is_older_than(KEYS_LAST) || !is_signed() {
            let read = self.read().await;
            // While the provider is away, the keys that we have still count.
            if !is_signed() {
                return Err(read.err().unwrap_or(refused("the provider's keys did not sign it")));
            }
        }
        let claim = self.args.user_claim();
        let user = token.claim(claim).filter(|user| {
            (1..=MAX_USER_BYTES).contains(&user.len()) && !user.contains(char::is_control)
        });
        let user = user.ok_or_else(|| refused(&format!("its claim {claim:?} holds no name")))?;
        // Some providers let people type in any address.
        if claim == "email" && token.claims["email_verified"] != true {
            return Err(refused("its email is not verified; see --oidc-user-claim"));
        }
        let groups = token.list(self.args.oidc_groups_claim.as_deref().unwrap_or("groups"));
        let groups = groups.map(Into::into).collect();
        Ok(Person { issuer: self.issuer.clone(), user: self.args.spelling(user), groups, until })
    }

    /// Where the provider sends browsers back to, if it signs them in.
    pub fn redirect_url(&self) -> Option<&str> {
        self.args.oidc_redirect_url.as_ref().map(Url::as_str)
    }

    /// Where a browser goes to sign in.
    pub async fn authorization_url(&self, attempt: &Attempt<'_>) -> Result<Url> {
        let mut url = self.endpoint("authorization_endpoint").await?;
        let challenge = digest(&SHA256, attempt.value("verifier").as_bytes());
        let scopes = self.args.oidc_scopes.as_deref().unwrap_or("email profile");
        url.query_pairs_mut().extend_pairs([
            ("response_type", "code"),
            ("client_id", &self.client_id),
            ("redirect_uri", self.redirect_url().unwrap_or_default()),
            ("scope", format!("openid {scopes}").trim_end()),
            ("state", &attempt.state()),
            ("nonce", &attempt.value("nonce")),
            ("code_challenge", &BASE64_URL_SAFE_NO_PAD.encode(challenge)),
            ("code_challenge_method", "S256"),
        ]);
        Ok(url)
    }

    /// Exchanges the code that a browser came back with.
    pub async fn redeem(&self, attempt: &Attempt<'_>, code: &str) -> Result<Person> {
        self.redemptions
            .check()
            .map_err(|_| refused("too many are signing in at once; try again"))?;
        let mut request = self.http.post(self.endpoint("token_endpoint").await?).form(&[
            ("grant_type", "authorization_code"),
            ("code", code),
            ("client_id", &self.client_id),
            ("redirect_uri", self.redirect_url().unwrap_or_default()),
            ("code_verifier", &attempt.value("verifier")),
        ]);
        if let Some(secret) = &self.args.oidc_client_secret {
            let escaped = |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect();
            let (user, password): (String, String) =
                (escaped(&self.client_id), escaped(secret.trim()));
            request = request.basic_auth(user, Some(password));
        }
        let answer = fetch(request).await.map_err(|error| unusable(&format!("{error:#}")))?;
        let token = answer["id_token"].as_str().and_then(Jwt::parse);
        let token = token.ok_or_else(|| unusable("its answer has no signed id_token"))?;
        let is_ours = token.claim("azp").is_none_or(|party| party == self.client_id);
        if !is_ours || token.claim("nonce") != Some(&attempt.value("nonce")) {
            return Err(refused("the provider issued it for another sign-in"));
        }
        self.identify(&token).await
    }

    async fn endpoint(&self, name: &str) -> Result<Url> {
        let is_known = || !self.published.get().discovery.is_null();
        if self.published.is_older_than(KEYS_LAST) || !is_known() {
            self.read().await.or_else(|error| is_known().ok_or(error))?;
        }
        endpoint(&self.published.get().discovery, name).map_err(|e| unusable(&format!("{e:#}")))
    }

    async fn read(&self) -> Result<()> {
        let (http, issuer) = (self.http.clone(), self.issuer.clone());
        let read = |_| async move {
            let base = issuer.trim_end_matches('/');
            let discovery =
                fetch(http.get(format!("{base}/.well-known/openid-configuration"))).await?;
            let named = &discovery["issuer"];
            ensure!(*named == issuer, "it calls itself {named}; give that as --oidc-issuer");
            let set = fetch(http.get(endpoint(&discovery, "jwks_uri")?)).await?;
            Ok(Arc::new(Published { keys: Keys::from_set(&set), discovery }))
        };
        self.published.refresh(read).await.map_err(|cause| unusable(&cause))
    }
}

/// A stranger may be asking, so the cause goes only to the log.
fn unusable(cause: &str) -> Error {
    tracing::warn!(cause, "can't use the OIDC provider");
    Status::unavailable("the OIDC provider refused or is away; the service's log says why").into()
}

fn endpoint(discovery: &Value, name: &str) -> anyhow::Result<Url> {
    confidential(discovery[name].as_str().unwrap_or_default()).context(format!("its {name}"))
}

fn confidential(url: &str) -> anyhow::Result<Url> {
    let parsed = Url::parse(url).ok();
    let parsed = parsed.filter(|url| url.as_str().parse().is_ok_and(|url| is_confidential(&url)));
    parsed.with_context(|| format!("{url:?} has to be an https URL, or on loopback"))
}

async fn fetch(request: reqwest::RequestBuilder) -> anyhow::Result<Value> {
    let mut response = request.header("accept", "application/json").send().await?;
    let (url, status, mut body) = (response.url().clone(), response.status(), Vec::new());
    while let Some(chunk) = response.chunk().await? {
        body.extend(chunk);
        ensure!(body.len() <= MAX_RESPONSE_BYTES, "{url} answers with more than 1 MiB");
    }
    let answer = serde_json::from_slice::<Value>(&body).unwrap_or_default();
    if !status.is_success() {
        // Only the error's code: its description may repeat what we sent.
        bail!("{url} answers {status} {}", answer["error"].as_str().unwrap_or_default());
    }
    ensure!(answer.is_object(), "{url} answers with no JSON object");
    Ok(answer)
}
