//! Summaries, maps and filtered lists.

use std::collections::BTreeMap;

use lockstep_proto::v1::{
    self, GetNodeMapRequest, ListEventsRequest, ListNodesRequest, NodeFilter, NodeState,
};
use sqlx::{Connection, PgConnection};
use tonic_types::StatusExt;

use super::{super::prelude::*, counts};

async fn map(s: &Scenario, group_by: &str, daemon_set: &str) -> tonic::Result<v1::NodeMap> {
    let (group_by, daemon_set) = (group_by.into(), daemon_set.into());
    let request = GetNodeMapRequest { group_by, daemon_set, ..Default::default() };
    Ok(s.lockstep.client().fleet().get_node_map(request).await?.into_inner().map.unwrap())
}

/// The names of the nodes that pass, read one to a page.
async fn passing(s: &Scenario, filter: NodeFilter) -> tonic::Result<String> {
    let mut request = ListNodesRequest { page_size: 1, filter: Some(filter), ..Default::default() };
    let mut names = Vec::new();
    loop {
        let page = s.lockstep.client().fleet().list_nodes(request.clone()).await?.into_inner();
        names.extend(page.nodes.into_iter().map(|node| node.name));
        if page.next_page_token.is_empty() {
            return Ok(names.join(" "));
        }
        request.page_token = page.next_page_token;
    }
}

fn filter(fields: Value) -> NodeFilter {
    lockstep_proto::json::from_json(&fields).unwrap()
}

pub async fn a_settled_fleet_is_counted_and_mapped(s: &Scenario) {
    let summary = counts(&s.lockstep, &[(NodeState::UpToDate, 4)]).await;
    let [set] = summary.daemon_sets.as_slice() else { panic!("{summary:#?}") };
    assert_eq!((set.daemon_set.as_str(), set.nodes, set.ready, set.as_planned), (AGENT, 4, 4, 4));
    let [old, new] = set.revisions.as_slice() else { panic!("{set:#?}") };
    assert_eq!((&*old.images[0], old.nodes, old.planned), (V1, 2, 2));
    assert_eq!((&*new.images[0], new.nodes, new.planned), (V2, 2, 2));
    let skew = set.skew.iter().map(|cell| (&cell.kubelet_version[..7], &cell.revision, cell.nodes));
    let (old, new) = (&old.revision, &new.revision);
    assert!(skew.eq([(OLD_KUBELET, old, 2), (NEW_KUBELET, new, 1), (NEW_KUBELET, new, 1)]));
    // With no claim, no pass has counted the budgets.
    let [budget] = summary.budgets.as_slice() else { panic!("{summary:#?}") };
    assert_eq!((budget.nodes, budget.disrupted, budget.max_disrupted), (4, 0, 1));
    assert_eq!(summary.rollouts[0].state(), RolloutState::Finished);

    let by_zone = map(s, "", "").await.unwrap();
    let placed = by_zone.groups.iter().flat_map(|group| {
        group.nodes.iter().map(|node| (group.name.as_str(), node.name.as_str(), &node.revision))
    });
    assert!(placed.eq([("", "n4", new), ("a", "n1", old), ("a", "n3", new), ("b", "n2", old)]));
    assert_eq!(by_zone.group_labels, [POOL, ZONE]);
    let request = GetNodeMapRequest { node_limit: 3, ..Default::default() };
    let counted = s.lockstep.client().fleet().get_node_map(request).await.unwrap().into_inner();
    let mut unlisted = by_zone.clone();
    unlisted.groups.iter_mut().for_each(|group| group.nodes.clear());
    assert_eq!(counted.map.unwrap(), unlisted);
    let counts = by_zone.groups[1].counts.iter().map(|it| (&it.revision, (it.state(), it.nodes)));
    let one = (NodeState::UpToDate, 1);
    assert_eq!(BTreeMap::from_iter(counts), BTreeMap::from([(old, one), (new, one)]));
    assert_eq!(map(s, POOL, AGENT).await.unwrap().groups[1].name, "edge");
    assert_eq!(map(s, "no label", "").await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(map(s, "", "default/absent").await.unwrap_err().code(), Code::NotFound);
}

pub async fn filters_pick_nodes_across_pages(s: &Scenario) {
    let old = s.lockstep.node("n1").await.unwrap().daemons.remove(0).running_revision;
    for (fields, names) in [
        (json!({}), "n1 n2 n3 n4"),
        (json!({"labelSelector": format!("{ZONE} in (a,b),!{POOL}")}), "n2 n3"),
        (json!({"kubeletVersion": "1.34"}), "n3 n4"),
        (json!({"revision": old, "daemonSet": AGENT, "plan": PLAN}), "n1 n2"),
        (json!({"revision": old, "nameContains": "2"}), "n2"),
        (json!({"plan": "other"}), ""),
        (json!({"states": ["NODE_STATE_FAILING"]}), ""),
    ] {
        assert_eq!(passing(s, filter(fields.clone())).await.unwrap(), names, "{fields}");
    }
    for (fields, field) in [
        (json!({"labelSelector": "a in b"}), "filter.labelSelector"),
        (json!({"kubeletVersion": "new"}), "filter.kubeletVersion"),
        (json!({"daemonSet": "agent"}), "filter.daemonSet"),
        (json!({"states": [0]}), "filter.states[0]"),
    ] {
        let refusal = passing(s, filter(fields)).await.unwrap_err();
        assert_eq!(refusal.get_details_bad_request().unwrap().field_violations[0].field, field);
    }
}

pub async fn filters_pick_events(s: &Scenario) {
    // Their times are out of the order of their IDs, as they are after a clock is set back.
    let insert = "
        INSERT INTO events (cluster, at, actor, action, subject, message)
        SELECT clusters.id, to_timestamp(second), 'it''s', 'Noted', 'cluster/old', second
        FROM clusters, unnest('{100, 1000, 1002, 1001, 2001, 1999, 2000, 3000}'::int[]) AS second";
    let mut database = PgConnection::connect(&s.postgres.url()).await.unwrap();
    sqlx::query(insert).execute(&mut database).await.unwrap();
    let messages = async |fields: Value| {
        let request: ListEventsRequest = lockstep_proto::json::from_json(&fields).unwrap();
        let (mut request, mut messages) = (ListEventsRequest { page_size: 1, ..request }, vec![]);
        loop {
            let page = s.lockstep.client().fleet().list_events(request.clone()).await.unwrap();
            let page = page.into_inner();
            messages.extend(page.events.into_iter().map(|event| event.message));
            if page.next_page_token.is_empty() {
                return messages.join(" ");
            }
            request.page_token = page.next_page_token;
        }
    };
    let at = |second| jiff::Timestamp::from_second(second).unwrap().to_string();
    let (start, end) = (at(1002), at(2000));
    let range = json!({"actor": "it's", "startTime": start, "endTime": end});
    assert_eq!(messages(range).await, "1002 1999");
    let newest = json!({"action": "Noted", "endTime": end, "newestFirst": true});
    assert_eq!(messages(newest).await, "1999 1002 1001 1000 100");
    assert_eq!(messages(json!({"action": "Noted", "actor": "lockstep"})).await, "");
}

/// Ends with a rollout that has failed on n3.
pub async fn each_trouble_has_its_state(s: &mut Scenario) {
    use NodeState::*;
    let held = s.lockstep.hold(on("n1")).await;
    let queued = s.lockstep.ask(on("n2")).await;
    s.lockstep.claim_waits(&queued, Queued, "BudgetFull").await;
    s.kubelets.set_ready("n3", false).await.unwrap();
    s.cluster.set_cordon("n4", true).await;
    let states = [(Claimed, 1), (Maintenance, 1), (NotReady, 1), (Waiting, 1)];
    // The budgets are counted by the pass that follows.
    let is_counted = |it: &v1::Summary| (it.budgets[0].down == 3).then(|| it.clone());
    let summary = pick("the budget", async || counts(&s.lockstep, &states).await, is_counted).await;
    assert_eq!((summary.granted_claims, summary.queued_claims), (1, 1));
    assert_eq!((summary.budgets[0].disrupted, summary.budgets[0].down), (1, 3));
    let is_full = |group: &&v1::NodeGroup| group.reason.as_ref().unwrap().code == "BudgetFull";
    assert_eq!(summary.causes.iter().find(is_full).unwrap().nodes, ["n2"]);
    assert_eq!(passing(s, filter(json!({"reason": "BudgetFull"}))).await.unwrap(), "n2");
    let mapped: Vec<_> =
        map(s, "", "").await.unwrap().groups.into_iter().flat_map(|g| g.nodes).collect();
    for ((state, _), name) in states.into_iter().zip(["n1", "n4", "n3", "n2"]) {
        let filter = NodeFilter { states: vec![state.into()], ..Default::default() };
        assert_eq!(passing(s, filter).await.unwrap(), name);
        assert!(mapped.iter().any(|node| node.name == name && node.state() == state), "{name}");
    }
    let said = ["n1 is held", "1 claim queued", "BudgetFull", "get nodes --state not-ready"];
    s.lockstep.cli("status").await.exits(0, &said);

    s.lockstep.release(&queued).await;
    s.lockstep.claim_reaches(&queued, Cancelled).await;
    s.lockstep.settle(&held).await;
    s.kubelets.set_ready("n3", true).await.unwrap();
    s.kubelets.remove("n4").await.unwrap();
    s.add_nodes([new_node("n5").kubelet_version("custom")]).await;
    counts(&s.lockstep, &[(Unplanned, 1), (UpToDate, 3)]).await;

    s.kubelets.set_image_behaviour(V2, Outcome::NeverReady);
    counts(&s.lockstep, &[(Unplanned, 1), (Degraded, 1), (UpToDate, 2)]).await;
    s.kubelets.clear_image_behaviour(V2);
    counts(&s.lockstep, &[(Unplanned, 1), (UpToDate, 3)]).await;

    s.expect(Planned::split(V1, V3).or(V2)).await;
    s.kubelets.set_image_behaviour(V3, Outcome::NeverReady);
    s.cluster.install(&agent(V3)).await;
    s.lockstep.sees("n3", |node| node.state() == Updating).await;
    s.kubelets.set_image_behaviour(V3, Outcome::CrashLoop);
    s.lockstep.failed(PLAN).await;
    s.lockstep.sees("n3", |node| node.state() == Failing).await;
}
