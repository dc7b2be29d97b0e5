//! Watches, by gRPC.

use std::fmt::Debug;

use lockstep_proto::v1::{
    NodeFilter, NodeState, WatchClaimsRequest, WatchEventsRequest, WatchEventsResponse,
    WatchNodesRequest, WatchNodesResponse, WatchRolloutsRequest, WatchSummaryRequest,
};
use sqlx::{Connection, PgConnection};
use tokio::time::timeout;
use tonic::Streaming;

use super::{super::prelude::*, counts};
use crate::harness::{service::Service, wait::DEADLINE};

async fn next<M>(watch: &mut Streaming<M>) -> M {
    timeout(DEADLINE, watch.message()).await.expect("a message").unwrap().expect("no end")
}

/// The first message that is as `wanted`.
async fn first<M: Debug>(watch: &mut Streaming<M>, wanted: impl Fn(&M) -> bool) -> M {
    loop {
        let message = next(watch).await;
        if wanted(&message) {
            return message;
        }
        eprintln!("passing over {message:?}");
    }
}

async fn edge_nodes(
    service: &Service,
    token: &str,
) -> tonic::Result<Streaming<WatchNodesResponse>> {
    let filter = Some(NodeFilter { label_selector: format!("{POOL}=edge"), ..Default::default() });
    let request = WatchNodesRequest { filter, resume_token: token.into(), ..Default::default() };
    Ok(service.client().fleet().watch_nodes(request).await?.into_inner())
}

/// Whether it resets, and its nodes; and its token.
fn gist(news: WatchNodesResponse) -> ((bool, String), String) {
    let (mark, names) = (news.mark.unwrap(), news.nodes.iter().map(|node| node.name.as_str()));
    assert!(mark.synced);
    ((mark.reset, names.collect::<Vec<_>>().join(" ")), mark.resume_token)
}

async fn label(s: &Scenario, node: &str, key: &str, value: Option<&str>) {
    let relabel = |spec: lockstep_sandbox::NodeSpec| match value {
        Some(value) => spec.label(key, value),
        None => spec.without_label(key),
    };
    s.kubelets.update(node, relabel).await.unwrap();
    s.lockstep.sees(node, |node| node.labels.get(key).map(String::as_str) == value).await;
}

pub async fn nodes_enter_and_leave_a_filter_and_resume(s: &mut Scenario) {
    counts(&s.lockstep, &[(NodeState::UpToDate, 4)]).await;
    let mut watch = edge_nodes(&s.lockstep, "").await.unwrap();
    assert_eq!(gist(next(&mut watch).await).0, (true, "n1".into()));
    let one = WatchNodesRequest { name: "n3".into(), ..Default::default() };
    let mut one = s.lockstep.client().fleet().watch_nodes(one).await.unwrap().into_inner();
    assert_eq!(gist(next(&mut one).await).0, (true, "n3".into()));
    // What does not pass the filter is not sent, or it would come next.
    label(s, "n3", "rack", Some("r1")).await;
    assert_eq!(gist(next(&mut one).await).0, (false, "n3".into()));
    drop(one);
    label(s, "n4", POOL, Some("edge")).await;
    assert_eq!(gist(next(&mut watch).await).0, (false, "n4".into()));
    label(s, "n4", POOL, None).await;
    assert_eq!(next(&mut watch).await.removed, ["n4"]);
    label(s, "n2", POOL, Some("edge")).await;
    let (_, token) = gist(next(&mut watch).await);

    let mut other = s.lockstep.replica();
    other.start().await;
    label(s, "n2", "rack", Some("r2")).await;
    other.sees("n2", |node| node.labels.contains_key("rack")).await;
    counts(&other, &[(NodeState::UpToDate, 4)]).await;
    let mut watch = edge_nodes(&other, &token).await.unwrap();
    let (missed, token) = gist(next(&mut watch).await);
    assert_eq!(missed, (false, "n2".into()));
    let mut again = edge_nodes(&other, &token).await.unwrap();
    assert_eq!(gist(next(&mut again).await).0, (false, String::new()));

    // No token can say which node has left, so a fresh snapshot does.
    label(s, "n2", POOL, None).await;
    assert_eq!(next(&mut watch).await.removed, ["n2"]);
    let mut late = edge_nodes(&other, &token).await.unwrap();
    assert_eq!(gist(next(&mut late).await).0, (true, "n1".into()));
    assert_eq!(edge_nodes(&other, "17").await.unwrap_err().code(), Code::InvalidArgument);

    s.cluster.set_cordon("n3", true).await;
    counts(&other, &[(NodeState::Maintenance, 1), (NodeState::UpToDate, 3)]).await;
    s.cluster.set_cordon("n3", false).await;
    counts(&other, &[(NodeState::UpToDate, 4)]).await;
    other.stop().await;
    let ending = watch.message().await.unwrap_err();
    assert!(
        ending.code() == Code::Unavailable && ending.message().contains("stopping"),
        "{ending}"
    );
}

pub async fn claims_rollouts_and_the_summary_follow(s: &mut Scenario) {
    let mut fleet = s.lockstep.client().fleet();
    let request = WatchClaimsRequest { node: "n1".into(), ..Default::default() };
    let mut claims = fleet.watch_claims(request).await.unwrap().into_inner();
    let mut rollouts =
        fleet.watch_rollouts(WatchRolloutsRequest::default()).await.unwrap().into_inner();
    let mut summaries =
        fleet.watch_summary(WatchSummaryRequest::default()).await.unwrap().into_inner();
    assert_eq!(next(&mut claims).await.claims, []);
    assert_eq!(next(&mut rollouts).await.rollouts[0].version, 1);
    assert_eq!(next(&mut summaries).await.summary.unwrap().nodes, 4);

    let id = s.lockstep.hold(on("n1")).await;
    first(&mut claims, |news| news.claims.iter().any(|c| c.id == id && c.state() == Held)).await;
    first(&mut summaries, |news| news.summary.as_ref().unwrap().granted_claims == 1).await;
    s.lockstep.settle(&id).await;
    first(&mut claims, |news| news.removed == [id.clone()]).await;

    s.expect(Planned::all(V2).or(V1)).await;
    s.cluster.install(&agent(V2)).await;
    first(&mut rollouts, |news| {
        news.rollouts.iter().any(|r| r.version == 2 && r.state() == RolloutState::Finished)
    })
    .await;
}

async fn notes(s: &Scenario, request: WatchEventsRequest) -> Streaming<WatchEventsResponse> {
    let request = WatchEventsRequest { action: "Noted".into(), ..request };
    s.lockstep.client().fleet().watch_events(request).await.unwrap().into_inner()
}

/// The messages of the next `count` events, and the last token.
async fn take(watch: &mut Streaming<WatchEventsResponse>, count: usize) -> (Vec<String>, String) {
    let (mut messages, mut token) = (Vec::new(), String::new());
    while messages.len() < count {
        let news = next(watch).await;
        messages.extend(news.events.into_iter().map(|event| event.message));
        token = news.mark.unwrap().resume_token;
    }
    (messages, token)
}

async fn note(database: &mut PgConnection, from: i32, to: i32) {
    let insert = "INSERT INTO events (cluster, actor, action, subject, message)
                  SELECT clusters.id, 'test', 'Noted', 'cluster/notes', number
                  FROM clusters, generate_series($1, $2) AS number";
    sqlx::query(insert).bind(from).bind(to).execute(database).await.unwrap();
}

pub async fn no_event_is_skipped_for_committing_late(s: &mut Scenario) {
    let connect = async || PgConnection::connect(&s.postgres.url()).await.unwrap();
    let (mut slow, mut quick) = (connect().await, connect().await);
    let mut watch = notes(s, WatchEventsRequest::default()).await;
    let mark = next(&mut watch).await.mark.unwrap();
    assert!(mark.reset && mark.synced);

    let mut late = slow.begin().await.unwrap();
    note(&mut late, 1, 1).await;
    note(&mut quick, 2, 2).await;
    let waiting = "SELECT count(*) FROM pg_stat_activity
                   WHERE pid <> pg_backend_pid() AND query LIKE '%virtualtransaction = ANY%'";
    let waiting = async || sqlx::query_scalar(waiting).fetch_one(&mut quick).await.unwrap();
    until("the service to wait for the late writer", waiting, |count: &i64| *count > 0).await;
    late.commit().await.unwrap();
    let (messages, resume_token) = take(&mut watch, 2).await;
    assert_eq!(messages, ["1", "2"]);

    // More than one message holds, for a watcher that is there and for one that comes back.
    note(&mut quick, 3, 2500).await;
    let all: Vec<_> = (3..=2500).map(|number| number.to_string()).collect();
    assert_eq!(take(&mut watch, all.len()).await.0, all);
    let resumed = WatchEventsRequest { resume_token, tail: 1, ..Default::default() };
    assert_eq!(take(&mut notes(s, resumed.clone()).await, all.len()).await.0, all);

    // A log that is shorter than it was is from a backup, so its watchers have to start again.
    let restore = "DELETE FROM events WHERE action = 'Noted' AND message = '2500'";
    sqlx::query(restore).execute(&mut quick).await.unwrap();
    let ending = timeout(DEADLINE, watch.message()).await.unwrap().unwrap_err();
    assert_eq!(ending.code(), Code::Unavailable);

    // Once its event is pruned, a token can't vouch for what came after.
    let prune = "DELETE FROM events WHERE action = 'Noted' AND message <> '2499'";
    sqlx::query(prune).execute(&mut quick).await.unwrap();
    let news = next(&mut notes(s, resumed).await).await;
    assert!(news.mark.unwrap().reset);
    assert_eq!(news.events[0].message, "2499");
}
