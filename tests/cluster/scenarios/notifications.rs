//! Notifications, to receivers of the test's own.

use std::{net::Ipv4Addr, sync::Arc};

use aws_lc_rs::hmac;
use axum::{
    extract::State,
    http::{HeaderMap, StatusCode, header::LOCATION},
    routing::{any, post},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use lockstep_proto::v1::RollbackRolloutRequest;
use parking_lot::Mutex;
use tokio::{net::TcpListener, sync::watch};

use super::prelude::*;
use crate::guarantees::Work;

const KEYS: [&[u8; 32]; 2] =
    [b"the key that is on its way out..", b"the key that takes its place...."];
const PATH: &str = "/a-path-that-is-a-secret";

#[derive(Clone, Debug)]
struct Post {
    headers: HeaderMap,
    body: String,
    answer: StatusCode,
}

#[derive(Clone)]
struct Receiver {
    url: String,
    /// While there is none, it does not answer.
    answer: watch::Sender<Option<StatusCode>>,
    posts: Arc<Mutex<Vec<Post>>>,
}

impl Receiver {
    async fn start(answer: Option<StatusCode>) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://{}{PATH}", listener.local_addr().unwrap());
        let receiver = Self { url, answer: watch::Sender::new(answer), posts: Arc::default() };
        let take = async |State(this): State<Self>, headers: HeaderMap, body: String| {
            let answer = this.answer.subscribe().wait_for(Option::is_some).await.unwrap().unwrap();
            this.posts.lock().push(Post { headers, body, answer });
            // A sender that followed this would get a 200.
            (answer, [(LOCATION, "/sign-in")])
        };
        let routes = axum::Router::new().route(PATH, post(take)).route("/sign-in", any("welcome"));
        tokio::spawn(axum::serve(listener, routes.with_state(receiver.clone())).into_future());
        receiver
    }

    fn answer(&self, status: StatusCode) {
        self.answer.send_replace(Some(status));
    }

    /// Waits for a try that gets `status`.
    async fn refuses(&self, status: StatusCode) -> Post {
        self.answer(status);
        let find = |posts: &Vec<Post>| posts.iter().find(|post| post.answer == status).cloned();
        pick("a try", async || self.posts.lock().clone(), find).await
    }

    /// Waits until it has taken `count` messages. A try that was cut off may come twice.
    async fn has(&self, count: usize) -> Vec<Value> {
        let taken = async || {
            let posts = self.posts.lock().clone().into_iter().filter(|p| p.answer.is_success());
            let mut bodies: Vec<Value> = posts.map(|post| post.body.parse().unwrap()).collect();
            bodies.dedup();
            bodies
        };
        pick("notifications", taken, |all| (all.len() >= count).then(|| all.clone())).await
    }
}

fn check_signatures(Post { headers, body, .. }: &Post) {
    let header = |name: &str| headers[name].to_str().unwrap();
    assert_eq!(body.parse::<Value>().unwrap()["id"], header("webhook-id"));
    let age =
        jiff::Timestamp::now().as_second() - header("webhook-timestamp").parse::<i64>().unwrap();
    assert!((0..3600).contains(&age), "{headers:?}");
    let signed = [header("webhook-id"), header("webhook-timestamp"), body].join(".");
    let tags =
        KEYS.map(|key| hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), signed.as_bytes()));
    let expected = tags.map(|tag| format!("v1,{}", BASE64_STANDARD.encode(tag)));
    assert_eq!(header("webhook-signature"), expected.join(" "));
}

#[test]
fn people_are_told_in_order_through_refusals_silence_and_a_crash() {
    scenario(async |s| {
        // What happened before there was anywhere to send it stays unsent.
        s.manage(nodes(2), &latest_plan("1")).await;
        let (webhook, slack) = (Receiver::start(None).await, Receiver::start(None).await);
        let secrets = KEYS.map(|key| BASE64_STANDARD.encode(key));
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, format!("{}\nwhsec_{}\n", secrets[0], secrets[1])).unwrap();
        s.lockstep.env = vec![
            ("LOCKSTEP_NOTIFY_URL", webhook.url.clone()),
            ("LOCKSTEP_NOTIFY_SECRET_FILE", file.path().display().to_string()),
            ("LOCKSTEP_SLACK_URL", slack.url.clone()),
        ];
        s.lockstep.flags = vec!["--public-url=https://lockstep.example.com".into()];
        s.lockstep.log_filter = Some("lockstep=trace");
        let (_balancer, [successor]) = s.replicate().await;

        // Slack's silence holds up neither the API nor the other destination.
        let gate = s.gate(Work::Release(V2), "rest", 1, 1).await;
        s.expect(Planned::all(V2).or(V1)).await;
        s.lockstep.pause(PLAN).await;
        let first = webhook.refuses(StatusCode::FOUND).await;
        let second = webhook.refuses(StatusCode::SERVICE_UNAVAILABLE).await;
        assert_eq!(first.body, second.body);
        slack.answer(StatusCode::OK);
        slack.has(1).await;
        s.lockstep.resume(PLAN).await;
        s.lockstep.pause(PLAN).await;
        s.lockstep.kill().await;
        webhook.answer(StatusCode::NO_CONTENT);
        assert_eq!(webhook.has(2).await[0], first.body.parse::<Value>().unwrap());
        // The rest is ordered through one replica, and sent by the other.
        s.lockstep.start().await;

        let phases = "phases: [{name: canary, upTo: 1}, {name: rest, approvals: 1}]";
        s.release_under(V2, phases).await;
        let rollout = s.lockstep.awaits_approval(PLAN, "rest").await;
        s.approve(&s.lockstep.approver("sre-1").await, &rollout, gate).await;
        s.finish(Planned::all(V2)).await;

        s.kubelets.set_image_behaviour(V3, Outcome::CrashLoop);
        s.expect(Planned::all(V3).or(V2)).await;
        s.cluster.install(&agent(V3)).await;
        s.lockstep.failed(PLAN).await;
        let (name, reason) = (PLAN.into(), "<!channel> see <https://a.test|this> & *that*".into());
        let request = RollbackRolloutRequest { name, reason, ..Default::default() };
        s.lockstep.client().rollouts().rollback_rollout(request).await.unwrap();
        s.lockstep.rolled_back(PLAN).await;

        let told = webhook.has(7).await;
        let types: Vec<_> = told.iter().map(|message| message["type"].as_str().unwrap()).collect();
        let (paused, finished) = ("RolloutPaused", "RolloutFinished");
        assert_eq!(
            types,
            [paused, paused, "ApprovalNeeded", finished, "RolloutFailed", "RolledBack", finished]
        );
        webhook.posts.lock().iter().for_each(check_signatures);
        let text = |at: usize, field: &str| told[at]["data"][field].as_str().unwrap();
        let command = format!(
            "lockstep --cluster sandbox approve {PLAN} --phase rest --rollout {}",
            rollout.version
        );
        assert!(text(2, "message").contains(&command), "{told:#?}");
        assert!(text(2, "url").starts_with("https://lockstep.example.com/rollouts/agent?cluster="));
        assert_eq!((text(0, "actor"), text(0, "rollout")), ("admin", PLAN));

        let is_rollback = |post: &&Post| post.body.contains("rolled back");
        let find = |posts: &Vec<Post>| posts.iter().find(is_rollback).cloned();
        let post = pick("Slack's message", async || slack.posts.lock().clone(), find).await;
        let blocks = &post.body.parse::<Value>().unwrap()["blocks"];
        let escaped = "&lt;!channel&gt; see &lt;https://a.test|this&gt; &amp; *that*";
        assert!(blocks[1]["text"]["text"].as_str().unwrap().ends_with(escaped), "{blocks}");
        assert_eq!(blocks[1]["text"]["type"], "plain_text");
        assert_eq!(blocks[2]["text"]["text"], format!("<{}|Open in Lockstep>", text(5, "url")));

        let log = s.lockstep.log_text() + &successor.log_text();
        assert!(log.contains("302 Found"));
        assert!([PATH, &secrets[0], &secrets[1]].iter().all(|secret| !log.contains(secret)));
    });
}
