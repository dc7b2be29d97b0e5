//! People who come from an OIDC provider, to a service that has TLS and logs all that it can.

use std::{fs, path::Path};

use aws_lc_rs::hmac;
use reqwest::Version;

use super::{
    PASSWORD, cli_as, create,
    provider::{CLIENT_ID, CLIENT_SECRET, Key, Provider, SHARED_KEY, jwt},
};
use crate::harness::{browser::Browser, service::http};
use crate::scenarios::prelude::*;

const DATABASE_PASSWORD: &str = "the-database-password";
const SESSION: &str = "__Host-lockstep_session";

#[test]
fn people_sign_in_with_oidc_over_tls_and_no_secret_reaches_the_log() {
    scenario(async |s| {
        let (provider, _serving) = Provider::start().await;
        let dir = tempfile::tempdir().unwrap();
        let key = issue_certificate(dir.path(), "first-ca.crt");
        fs::write(dir.path().join("tls.key"), &key).unwrap();
        s.lockstep.stop().await;
        bad_flags_are_refused(s, dir.path()).await;

        let file = |name| dir.path().join(name).display().to_string();
        s.lockstep.ca_file = Some(file("first-ca.crt").into());
        s.lockstep.log_filter = Some("trace");
        s.lockstep.flags =
            ["--tls-cert", &file("tls.crt"), "--tls-key", &file("tls.key")].map(Into::into).into();
        let grants = "viewer=oidc-group:staff;approver=oidc-group:sre;admin=oidc:LEAD@example.test";
        s.lockstep.env = vec![
            ("LOCKSTEP_GRANTS", grants.into()),
            ("LOCKSTEP_OIDC_ISSUER", provider.issuer.clone()),
            ("LOCKSTEP_OIDC_CLIENT_ID", CLIENT_ID.into()),
            ("LOCKSTEP_OIDC_CLIENT_SECRET", CLIENT_SECRET.into()),
            ("LOCKSTEP_OIDC_REDIRECT_URL", s.lockstep.url() + "/sign-in/oidc/callback"),
        ];
        // The sandbox's PostgreSQL asks for none. The second is a parameter that sqlx doesn't know.
        let mut database = url::Url::parse(&s.postgres.url()).unwrap();
        let passwords = ["password", "sslpassword"].map(|name| (name, DATABASE_PASSWORD));
        database.query_pairs_mut().extend_pairs(passwords);
        s.lockstep.database_url = Some(database.into());
        s.lockstep.start().await;

        only_the_providers_tokens_for_us_count(s, &provider).await;
        let mut secrets = a_browser_signs_in_with_the_code_flow(s, &provider).await;
        secrets.push(a_new_certificate_needs_no_restart(s, dir.path()).await);
        env_values_stay_out_of_reasons(s).await;
        let named = create(s, "sre-1 --role viewer").await;
        let link = cli_as(s, &named, "dashboard").await.ok();
        browser(s).get(link.trim()).await.leads_to("/");
        the_usual_slips_with_tls_are_named(s, dir.path()).await;

        secrets.extend([named, link.trim().split_once("code=").unwrap().1.into(), key]);
        secrets.extend([s.lockstep.token(), CLIENT_SECRET.into(), DATABASE_PASSWORD.into()]);
        secrets.extend(provider.issued.lock().drain(..).chain([PASSWORD.into()]));
        let log = s.lockstep.log_text() + &format!("{:?}", s.lockstep.events().await);
        assert!(log.contains(r#""level":"TRACE""#) && log.contains("AuthService/WhoAmI"));
        for secret in secrets.iter().flat_map(|secret| secret.lines()) {
            assert_eq!(log.lines().find(|line| line.contains(secret)), None);
        }
    });
}

/// Writes a certificate that is its own CA, and returns its key.
fn issue_certificate(dir: &Path, ca: &str) -> String {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    for name in [ca, "tls.crt"] {
        fs::write(dir.join(name), issued.cert.pem()).unwrap();
    }
    issued.signing_key.serialize_pem()
}

fn browser(s: &Scenario) -> Browser {
    let http = http(s.lockstep.ca_file.as_deref()).build().unwrap();
    Browser { http, ..Browser::new(&s.lockstep.url()) }
}

async fn bad_flags_are_refused(s: &mut Scenario, dir: &Path) {
    let certificate = dir.join("tls.crt").display().to_string();
    for (flags, status, phrase) in [
        (&["--tls-cert", &certificate][..], 2, "--tls-key"),
        (&["--tls-cert", &certificate, "--tls-key", &certificate], 1, "its own key"),
        (&["--grant", "admin=sre-1"], 2, "ROLE=oidc:USER"),
        (&["--grant", "admin=oidc-group:sre"], 1, "needs --oidc-issuer"),
    ] {
        s.lockstep.flags = flags.iter().map(ToString::to_string).collect();
        s.lockstep.fail_to_start().await.exits(status, &[phrase]);
    }
}

async fn only_the_providers_tokens_for_us_count(s: &Scenario, provider: &Provider) {
    let whoami = async |token: &str| cli_as(s, token, "whoami").await;
    let good = provider.token(json!({}));
    whoami(&good).await.exits(1, &["provider refused or is away"]);
    *provider.is_up.lock() = true;
    whoami(&good).await.exits(0, &["oidc:sre-1@example.test: approver in every cluster"]);

    let now = jiff::Timestamp::now().as_second();
    for (changes, status, phrase) in [
        (json!({"groups": "staff", "aud": ["other", CLIENT_ID]}), 0, ": viewer"),
        (json!({"email": "Lead@example.test"}), 0, "oidc:lead@example.test: admin"),
        (json!({"email": "admin"}), 0, "oidc:admin: approver"),
        (json!({"groups": ["guests"]}), 1, "has no role"),
        (json!({"aud": "other"}), 1, "audience"),
        (json!({"aud": null}), 1, "audience"),
        (json!({"iss": format!("{}/other", provider.issuer)}), 1, "issuer"),
        (json!({"exp": now - 1}), 1, "expired"),
        (json!({"exp": null}), 1, "expiry"),
        (json!({"nbf": now + 3000}), 1, "clocks"),
        (json!({"email_verified": false}), 1, "not verified"),
        (json!({"email": null}), 1, "holds no name"),
    ] {
        whoami(&provider.token(changes)).await.exits(status, &[phrase]);
    }

    let claims = provider.claims(&json!({}));
    let shared = hmac::Key::new(hmac::HMAC_SHA256, SHARED_KEY);
    let symmetric = |text: &[u8]| hmac::sign(&shared, text).as_ref().into();
    for unproven in [
        Key::ec().sign(&claims),
        jwt(&json!({"alg": "none"}), &claims, |_| Vec::new()),
        jwt(&json!({"alg": "HS256", "kid": "shared"}), &claims, symmetric),
    ] {
        whoami(&unproven).await.exits(1, &["not valid"]);
    }

    *provider.key.lock() = Key::rsa();
    whoami(&provider.token(json!({}))).await.ok();
    whoami(&good).await.exits(1, &["did not sign it"]);
    *provider.is_up.lock() = false;
    whoami(&provider.token(json!({}))).await.ok();
    *provider.is_up.lock() = true;
}

/// Returns the secrets that it saw.
async fn a_browser_signs_in_with_the_code_flow(s: &Scenario, provider: &Provider) -> Vec<String> {
    let go_and_return = async |browser: &mut Browser| {
        let to_provider = browser.get("/sign-in/oidc?next=%2Fclaims").await.location;
        assert!(to_provider.starts_with(&provider.issuer), "{to_provider}");
        browser.get(&to_provider).await.location
    };
    let (mut mine, mut other) = (browser(s), browser(s));
    mine.get("/sign-in?next=%2Fclaims").await.says(200, r#"href="/sign-in/oidc?next=%2Fclaims""#);

    // Only the browser that set out can finish.
    let callback = go_and_return(&mut mine).await;
    other.get(&callback).await.says(401, "did not start in this browser");
    go_and_return(&mut other).await;
    other.get(&callback).await.says(401, "did not start in this browser");
    let mut again = mine.clone();
    mine.get(&callback).await.leads_to("/claims");
    again.get(&callback).await.says(503, "refused");
    mine.home().await.says(200, "oidc:sre-1@example.test");
    assert_eq!(mine.cookies.keys().collect::<Vec<_>>(), [SESSION]);
    assert_eq!(mine.cookies[SESSION].secure(), Some(true));

    for (changes, status, phrase) in [
        (json!({"nonce": "of-another"}), 401, "another sign-in"),
        (json!({"groups": ["guests"]}), 403, "has no role"),
    ] {
        *provider.signs_in.lock() = changes;
        let callback = go_and_return(&mut other).await;
        other.get(&callback).await.says(status, phrase);
    }
    let declined = go_and_return(&mut other).await.replace("code=", "error=access_denied&x=");
    other.get(&declined).await.says(401, "access_denied");
    assert!(!other.is_signed_in().await);
    vec![mine.cookies[SESSION].value().into()]
}

/// Returns the new key.
async fn a_new_certificate_needs_no_restart(s: &mut Scenario, dir: &Path) -> String {
    // gRPC has shown HTTP/2.
    let http = http(s.lockstep.ca_file.as_deref()).http1_only().build().unwrap();
    let answer = http.get(s.lockstep.url() + "/healthz").send().await.unwrap();
    assert_eq!((answer.version(), answer.status().as_u16()), (Version::HTTP_11, 200));

    // This client trusts only the first, so the later steps show that its connection stays open.
    s.lockstep.events().await;
    let key = issue_certificate(dir, "second-ca.crt");
    let has_noticed = async || s.lockstep.log_text().contains("keeping the last certificate");
    until("the mismatched pair to be noticed", has_noticed, |noticed| *noticed).await;
    s.lockstep.cli("whoami").await.ok();
    s.lockstep.ca_file = Some(dir.join("second-ca.crt"));
    s.lockstep.cli("whoami").await.exits(1, &["certificate", "LOCKSTEP_CA_FILE"]);

    fs::write(dir.join("tls.key"), &key).unwrap();
    let whoami = async || s.lockstep.cli("whoami").await.status;
    until("the new certificate", whoami, |status| *status == Some(0)).await;
    key
}

async fn the_usual_slips_with_tls_are_named(s: &Scenario, dir: &Path) {
    let plain = format!("whoami --server {}", s.lockstep.url().replace("https", "http"));
    s.lockstep.cli(&plain).await.exits(1, &["starts with https://"]);

    // As `openssl req -x509` makes one by default.
    let key = rcgen::KeyPair::from_pem(&fs::read_to_string(dir.join("tls.key")).unwrap()).unwrap();
    let mut params = rcgen::CertificateParams::new(["127.0.0.1".to_owned()]).unwrap();
    params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    fs::write(dir.join("tls.crt"), params.self_signed(&key).unwrap().pem()).unwrap();
    let whoami = async || s.lockstep.cli("whoami").await.stderr;
    until("advice on the certificate", whoami, |said| said.contains("CA:FALSE")).await;
}

/// A policy's refusal quotes the value, as the API server's own refusals of a patch do.
async fn env_values_stay_out_of_reasons(s: &mut Scenario) {
    s.manage(nodes(1), &latest_plan("1")).await;
    let admission = |kind, spec| {
        object("admissionregistration.k8s.io/v1", kind, "no-env", json!({"spec": spec}))
    };
    let pods = json!({
        "apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"],
    });
    let validation = json!({
        "expression": "!has(object.spec.containers[0].env)",
        "messageExpression": "'use a Secret for ' + object.spec.containers[0].env[0].value",
    });
    let policy =
        json!({"matchConstraints": {"resourceRules": [pods]}, "validations": [validation]});
    let binding = json!({"policyName": "no-env", "validationActions": ["Deny"]});
    s.cluster.install(&admission("ValidatingAdmissionPolicy", policy)).await;
    s.cluster.install(&admission("ValidatingAdmissionPolicyBinding", binding)).await;

    let env = json!([{"name": "PASSWORD", "value": PASSWORD}]);
    let spec = json!({"containers": [{"name": "agent", "image": V2, "env": env}]});
    let probe = object("v1", "Pod", "default/probe", json!({"spec": spec}));
    let probe: k8s_openapi::api::core::v1::Pod = serde_json::from_value(probe).unwrap();
    let pods = kube::Api::namespaced(s.cluster.client(), "default");
    let dry_run = kube::api::PostParams { dry_run: true, field_manager: None };
    let refusal = async || format!("{:?}", pods.create(&dry_run, &probe).await.err());
    until("the policy to hold", refusal, |refusal| refusal.contains(PASSWORD)).await;

    s.cluster.install(&agent_with_pod(V2, spec)).await;
    let reason = s.lockstep.rollout_waits(PLAN, "ReplacementImpossible").await;
    assert!(reason.message.contains("use a Secret for (env value)"), "{reason:?}");
    let approver = create(s, "approver-1 --role approver").await;
    for line in ["describe rollout agent", "get rollout agent -o json", "get nodes -o json"] {
        let shown = cli_as(s, &approver, line).await.ok();
        assert!(shown.contains("(env value)") && !shown.contains(PASSWORD), "{shown}");
    }
}
