//! `FleetService`.

use lockstep_core::{
    State,
    fleet::Survey,
    names::{ZONE_LABEL, object_name},
    observed::Node,
    reason::some_of,
    selector::label_key,
};
use lockstep_proto::EncodedChanges;
use lockstep_proto::v1::{self, fleet_service_server::FleetService};
use tonic::{Request, Response};

use super::{Api, Error, Reply, Result, mutation::PATIENCE, paging::Page, watch::Stream};
use crate::{
    convert::{At, parse, show},
    site::Site,
    store::{EventFilter, EventPlace},
};

#[tonic::async_trait]
impl FleetService for Api {
    async fn list_clusters(
        &self,
        _: Request<v1::ListClustersRequest>,
    ) -> Reply<v1::ListClustersResponse> {
        let cluster = |site: &std::sync::Arc<Site>| {
            site.look(|state, status| v1::Cluster {
                name: site.cluster.name.clone(),
                nodes: state.nodes.len() as u32,
                plans: state.stored.plans.len() as u32,
                open_claims: state.stored.claims.len() as u32,
                reasons: show::hindrances(state, status),
            })
        };
        Ok(Response::new(v1::ListClustersResponse {
            clusters: self.sites.values().map(cluster).collect(),
        }))
    }

    async fn get_summary(
        &self,
        request: Request<v1::GetSummaryRequest>,
    ) -> Reply<v1::GetSummaryResponse> {
        let summary = self.summary(&request.get_ref().cluster)?;
        Ok(Response::new(v1::GetSummaryResponse { summary: Some(summary) }))
    }

    async fn get_node_map(
        &self,
        request: Request<v1::GetNodeMapRequest>,
    ) -> Reply<v1::GetNodeMapResponse> {
        let request = request.into_inner();
        let map = self.site(&request.cluster)?.look(|state, status| -> Result<_> {
            let group_by = if request.group_by.is_empty() { ZONE_LABEL } else { &request.group_by };
            let group_by = At::root("groupBy").check(label_key(group_by))?;
            let daemon_set = managed(state, &request.daemon_set)?;
            let limit = request.node_limit as usize;
            let lists_nodes = limit == 0 || state.nodes.len() <= limit;
            Ok(show::node_map(&Survey::new(state, status), group_by, daemon_set, lists_nodes))
        })?;
        Ok(Response::new(v1::GetNodeMapResponse { map: Some(map) }))
    }

    async fn get_node(&self, request: Request<v1::GetNodeRequest>) -> Reply<v1::GetNodeResponse> {
        let request = request.into_inner();
        let site = self.site(&request.cluster)?;
        let node = known_node(site, &request.name).await?;
        let node = site.look(|state, status| {
            let survey = Survey::new(state, status);
            show::node(&survey.node(&node), &survey)
        });
        Ok(Response::new(v1::GetNodeResponse { node: Some(node) }))
    }

    async fn list_nodes(
        &self,
        request: Request<v1::ListNodesRequest>,
    ) -> Reply<v1::ListNodesResponse> {
        let request = request.into_inner();
        let page = Page::<String>::new(request.page_size, &request.page_token)?;
        let filter = parse::node_filter(request.filter).map_err(Error::from)?;
        let (nodes, next_page_token) = self.site(&request.cluster)?.look(|state, status| {
            let survey = Survey::new(state, status);
            let rest = survey.passing(page.rest(), &filter);
            page.cut(rest.map(|seen| show::node(&seen, &survey)), |node| node.name.clone())
        });
        Ok(Response::new(v1::ListNodesResponse { nodes, next_page_token }))
    }

    async fn list_events(
        &self,
        request: Request<v1::ListEventsRequest>,
    ) -> Reply<v1::ListEventsResponse> {
        let request = request.into_inner();
        let page = Page::<EventPlace>::new(request.page_size, &request.page_token)?;
        let v1::ListEventsRequest { subject, node, actor, action, newest_first, .. } = request;
        let start = parse::time_bound("startTime", request.start_time).map_err(Error::from)?;
        let end = parse::time_bound("endTime", request.end_time).map_err(Error::from)?;
        let filter = EventFilter { subject, node, actor, action, start, end };
        // The log is in Postgres, and is most wanted when the cluster is out of reach.
        let store = &self.any_site(&request.cluster)?.store;
        let events = store
            .event_page(&filter, page.after, newest_first, page.limit())
            .await
            .map_err(Error::from)?;
        let (events, next_page_token) = page.cut(events, |event| event.into());
        Ok(Response::new(v1::ListEventsResponse { events, next_page_token }))
    }

    type WatchSummaryStream = Stream<v1::WatchSummaryResponse>;

    async fn watch_summary(
        &self,
        request: Request<v1::WatchSummaryRequest>,
    ) -> Reply<Self::WatchSummaryStream> {
        Ok(Response::new(self.follow_summary(&request.get_ref().cluster)?))
    }

    type WatchNodesStream = Stream<EncodedChanges>;

    async fn watch_nodes(
        &self,
        request: Request<v1::WatchNodesRequest>,
    ) -> Reply<Self::WatchNodesStream> {
        Ok(Response::new(self.follow_nodes(request.into_inner())?))
    }

    type WatchClaimsStream = Stream<EncodedChanges>;

    async fn watch_claims(
        &self,
        request: Request<v1::WatchClaimsRequest>,
    ) -> Reply<Self::WatchClaimsStream> {
        Ok(Response::new(self.follow_claims(request.into_inner())?))
    }

    type WatchRolloutsStream = Stream<EncodedChanges>;

    async fn watch_rollouts(
        &self,
        request: Request<v1::WatchRolloutsRequest>,
    ) -> Reply<Self::WatchRolloutsStream> {
        Ok(Response::new(self.follow_rollouts(request.into_inner())?))
    }

    type WatchEventsStream = Stream<EncodedChanges>;

    async fn watch_events(
        &self,
        request: Request<v1::WatchEventsRequest>,
    ) -> Reply<Self::WatchEventsStream> {
        Ok(Response::new(self.follow_events(request.into_inner())?))
    }
}

/// The managed DaemonSet with this name. With none given it is the first, if there is one.
fn managed<'a>(state: &'a State, name: &'a str) -> Result<&'a str> {
    let sets = state.stored.plans.values().flat_map(|plan| plan.members.keys());
    let sets: std::collections::BTreeSet<&str> = sets.map(|set| &**set).collect();
    if name.is_empty() {
        Ok(sets.first().copied().unwrap_or_default())
    } else if sets.contains(name) {
        Ok(name)
    } else {
        Err(Error::not_found("managed DaemonSet", name, &format!("managed: {}", some_of(sets))))
    }
}

/// A node in the state. One that has only just registered is waited for.
pub(super) async fn known_node(site: &Site, name: &str) -> Result<Node> {
    At::root("node").check(object_name(name))?;
    let known = || site.read().state.nodes.get(name).cloned();
    if known().is_none() && site.cluster.node(name).await?.is_some() {
        site.wait(PATIENCE, |state, _| state.nodes.contains_key(name)).await;
    }
    known().ok_or_else(|| Error::not_found("node", name, &way_out_of_absence(site, name)))
}

/// A deleted node can still fill a budget, and whoever asks after it has to learn that.
fn way_out_of_absence(site: &Site, name: &str) -> String {
    let claims = &site.read().state.stored.claims;
    match claims.values().find(|claim| *claim.node == *name && claim.grant().is_some()) {
        Some(claim) => format!(
            "it was deleted, and claim {} of {} keeps its slot until it registers again, or the \
             claim is released with --replacement or --abandon",
            claim.id, claim.holder
        ),
        None => "`lockstep get nodes` lists them".into(),
    }
}
