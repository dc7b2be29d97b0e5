//! Reads as JSON over HTTP.

use reqwest::{Method, Response};
use tokio::time::timeout;

use super::super::prelude::*;
use crate::harness::{service, wait::DEADLINE};

async fn send(s: &Scenario, method: Method, token: &str, path: &str) -> Response {
    let client = service::http(None).build().unwrap();
    let request = client.request(method, format!("{}{path}", s.lockstep.url()));
    request.bearer_auth(token).send().await.unwrap()
}

pub async fn reads_are_json_under_the_same_roles(s: &Scenario) {
    let (viewer, admin) = (s.lockstep.token_for("grafana", "viewer").await, s.lockstep.token());
    let get = async |token: &str, path: &str| {
        let response = send(s, Method::GET, token, path).await;
        (response.status().as_u16(), response.json::<Value>().await.unwrap())
    };

    let (status, body) = get(&viewer, "/api/v1/summary").await;
    assert_eq!((status, &body["summary"]["nodes"]), (200, &json!(4)));
    // A graph needs its zeros.
    assert_eq!(body["summary"]["states"][0], json!({"state": "NODE_STATE_FAILING", "nodes": 0}));
    let first = "/api/v1/nodes?labelSelector=!pool&states=up-to-date,failing&pageSize=2";
    let token = get(&viewer, first).await.1["nextPageToken"].clone();
    let (_, page) = get(&viewer, &format!("{first}&pageToken={}", token.as_str().unwrap())).await;
    assert_eq!((&page["nodes"][0]["name"], &page["nextPageToken"]), (&json!("n4"), &json!("")));
    let (_, plans) = get(&viewer, "/api/v1/documents?kind=plan").await;
    assert_eq!(plans["documents"][0]["plan"]["name"], PLAN);

    for (token, path, status, code) in [
        ("wrong", "/api/v1/summary", 401, "UNAUTHENTICATED"),
        (&viewer, "/api/v1/tokens", 403, "PERMISSION_DENIED"),
        (&viewer, "/api/v1/node?name=absent", 404, "NOT_FOUND"),
        (&admin, "/api/v1/pause-rollout?name=agent", 404, "NOT_FOUND"),
        (&viewer, "/api/v1/events?actor=%00", 400, "INVALID_ARGUMENT"),
        (&viewer, "/api/v1/watch/nodes?resumeToken=x", 400, "INVALID_ARGUMENT"),
    ] {
        let (found, body) = get(token, path).await;
        assert_eq!((found, &body["code"]), (status, &json!(code)), "{path}: {body}");
    }
    for (query, field) in [("label=a", "label"), ("labelSelector=a+b", "labelSelector")] {
        let (status, body) = get(&viewer, &format!("/api/v1/nodes?{query}")).await;
        assert_eq!((status, &body["field"]), (400, &json!(field)));
    }
    assert_eq!(send(s, Method::POST, &admin, "/api/v1/summary").await.status(), 405);

    // Each path that the index names is there, and asks at most for a name.
    let (_, index) = get(&viewer, "/api/v1/").await;
    let reads = index["reads"].as_array().unwrap();
    assert!(reads.iter().any(|read| read["path"] == "/api/v1/node-map"), "{index}");
    for path in reads.iter().map(|read| read["path"].as_str().unwrap()) {
        let response = send(s, Method::GET, &admin, path).await;
        if response.status() != 200 {
            let (status, body) = (response.status().as_u16(), response.text().await.unwrap());
            assert!(matches!(status, 400 | 404) && !body.contains("no path"), "{path}: {body}");
        }
    }
}

pub async fn a_watch_is_a_line_of_json_for_each_message(s: &Scenario) {
    let token = s.lockstep.token_for("curl", "viewer").await;
    let path = "/api/v1/watch/events?subject=budget/all";
    let (mut response, mut text) = (send(s, Method::GET, &token, path).await, Vec::new());
    let mut line = async || {
        while !text.contains(&b'\n') {
            text.extend(timeout(DEADLINE, response.chunk()).await.unwrap().unwrap()?);
        }
        let end = text.iter().position(|byte| *byte == b'\n').unwrap();
        Some(serde_json::from_slice::<Value>(text.drain(..=end).as_slice()).unwrap())
    };
    assert_eq!(line().await.unwrap()["mark"]["synced"], true);
    s.lockstep.apply("kind: Budget\nname: all").await;
    assert_eq!(line().await.unwrap()["events"][0]["actor"], "admin");
    s.lockstep.cli("token revoke curl").await.ok();
    assert_eq!(line().await.unwrap()["error"]["code"], "UNAUTHENTICATED");
    assert_eq!(line().await, None);
}
