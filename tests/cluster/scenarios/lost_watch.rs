//! A watch that can't be resumed.

use std::sync::{Arc, Mutex};

use axum::{body::Body, extract::Request, response::Response};
use futures::StreamExt;
use tokio::sync::watch;

use super::prelude::*;
use crate::harness::{
    process::Address,
    proxy::{self, Proxy},
    service::Service,
};

/// Passes requests on to the API server. While `gap` is true, the watch of nodes has ended and the
/// next one waits. That one then asks for changes that the server no longer has.
async fn forward(
    client: kube::Client,
    mut gap: watch::Receiver<bool>,
    seen: Arc<Mutex<String>>,
    request: Request,
) -> Response {
    let (parts, body) = request.into_parts();
    let mut uri = parts.uri.to_string();
    let watches_nodes = uri.starts_with("/api/v1/nodes?") && uri.contains("watch=true");
    let is_late = watches_nodes && *gap.borrow();
    if is_late {
        seen.lock().unwrap().push_str("resuming ");
        gap.wait_for(|is_open| !is_open).await.unwrap();
        uri = "/api/v1/nodes?watch=true&resourceVersion=1".into();
    }
    let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
    let mut request = http::Request::builder().method(parts.method).uri(uri);
    for name in ["accept", "content-type"] {
        request =
            parts.headers.get(name).into_iter().fold(request, |r, value| r.header(name, value));
    }
    let response = client.send(request.body(body.to_vec().into()).unwrap()).await.unwrap();
    let ended = async move {
        while !watches_nodes || gap.wait_for(|&open| open).await.is_err() {
            std::future::pending::<()>().await;
        }
    };
    response.map(|body| {
        let chunks = Body::new(body).into_data_stream().take_until(ended).inspect(move |chunk| {
            if let (true, Ok(chunk)) = (is_late, chunk) {
                seen.lock().unwrap().push_str(&String::from_utf8_lossy(chunk));
            }
        });
        Body::from_stream(chunks)
    })
}

#[test]
fn a_node_that_is_deleted_before_a_watch_gets_410_is_noticed() {
    // The scenario's API server starts after the cluster does, so it lacks the first changes.
    scenario_with(Setup { spare_api_server: true, ..Setup::default() }, async |s| {
        s.add_nodes(nodes(2)).await;
        let (address, seen) = (Address::reserve(), Arc::<Mutex<String>>::default());
        let (gap, view) = watch::channel(false);
        let (client, log) = (s.cluster.client(), seen.clone());
        let proxy = axum::Router::new()
            .fallback(move |request| forward(client.clone(), view.clone(), log.clone(), request));
        let listener = tokio::net::TcpListener::bind(address.to_string()).await.unwrap();
        tokio::spawn(axum::serve(listener, proxy).into_future());
        let file = tempfile::NamedTempFile::new().unwrap();
        let config = kubeconfig(json!({"server": format!("http://{address}")}));
        std::fs::write(&file, config.to_string()).unwrap();
        s.lockstep.stop().await;
        let mut service = Service::new(file.path(), &s.postgres.url());
        service.start().await;
        let said = async || seen.lock().unwrap().clone();

        gap.send_replace(true);
        until("the watch to end", said, |said| said.contains("resuming")).await;
        s.kubelets.remove("n1").await.unwrap();
        assert!(service.node("n1").await.is_ok());
        gap.send_replace(false);

        until("the refusal", said, |said| said.contains(r#""code":410"#)).await;
        let lookup = async || service.node("n1").await.map_err(|status| status.code()).map(drop);
        until("the node to go", lookup, |found| *found == Err(Code::NotFound)).await;
        assert!(service.node("n2").await.is_ok());
        service.stop().await;
    });
}

#[test]
fn five_relists_decide_nothing_and_restart_nothing() {
    scenario(async |s| {
        s.split([old_node("old"), new_node("new")]).await;
        let proxy = Proxy::to([proxy::Target::api_server(s.cluster.kubeconfig())]).await;
        let kubeconfig = proxy.kubeconfig(s.cluster.kubeconfig());
        s.lockstep.stop().await;
        let direct = std::mem::replace(&mut s.lockstep.kubeconfig, kubeconfig.path().into());
        s.lockstep.start().await;
        s.lockstep.finished(PLAN).await;
        let before = (s.cluster.uids(AGENT).await, s.lockstep.events().await.len());

        let reasons = async || s.lockstep.cluster_reasons().await;
        for _ in 0..5 {
            // Refused for a moment, so that even the shortest list is seen to begin.
            let targets = proxy.retarget([]);
            proxy.cut();
            until("the watches to be lost", reasons, |reasons| !reasons.is_empty()).await;
            proxy.retarget(targets);
            until("the lists to be whole", reasons, Vec::is_empty).await;
        }
        assert_eq!(s.lockstep.finished(PLAN).await.done, 2);
        assert_eq!((s.cluster.uids(AGENT).await, s.lockstep.events().await.len()), before);

        s.lockstep.stop().await;
        s.lockstep.kubeconfig = direct;
    });
}
