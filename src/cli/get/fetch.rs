//! Reading things from the service.

use futures::future::try_join_all;
use lockstep_proto::v1;

use super::{LISTED_EVENTS, Query};
use crate::cli::{
    Failure, Result,
    session::{Session, all_pages, required},
    view::About,
};

impl Query {
    pub(super) async fn documents(&self, session: &Session) -> Result<Vec<v1::Document>> {
        let kind = self.kind.document().unwrap_or_default().into();
        if let Some(name) = self.name.clone() {
            let request = v1::GetDocumentRequest { cluster: session.cluster(), kind, name };
            let reply = session.call(request, async |api, r| api.config().get_document(r).await);
            return Ok(vec![required(reply.await?.document)?]);
        }
        all_pages(async |page_token| {
            let cluster = session.cluster();
            let request = v1::ListDocumentsRequest { cluster, kind, page_size: 0, page_token };
            let page = session.call(request, async |api, r| api.config().list_documents(r).await);
            page.await.map(|page| (page.documents, page.next_page_token))
        })
        .await
    }

    pub(super) async fn rollouts(&self, session: &Session) -> Result<Vec<v1::Rollout>> {
        if let Some(name) = &self.name {
            return Ok(vec![rollout(session, name).await?]);
        }
        let listed = all_pages(async |page_token| {
            let cluster = session.cluster();
            let request = v1::ListRolloutsRequest { cluster, page_size: 0, page_token };
            let page = session.call(request, async |api, r| api.rollouts().list_rollouts(r).await);
            page.await.map(|page| (page.rollouts, page.next_page_token))
        })
        .await?;
        if !self.in_detail {
            return Ok(listed);
        }
        // A list leaves out the diffs.
        try_join_all(listed.iter().map(|listed| rollout(session, &listed.name))).await
    }

    pub(super) async fn claims(&self, session: &Session) -> Result<Vec<v1::Claim>> {
        if let Some(id) = self.name.clone() {
            return Ok(vec![claim(session, id).await?]);
        }
        all_pages(async |page_token| {
            let request = v1::ListClaimsRequest {
                cluster: session.cluster(),
                page_token,
                include_ended: self.all,
                node: self.filters.node.clone().unwrap_or_default(),
                ..Default::default()
            };
            let page = session.call(request, async |api, r| api.claims().list_claims(r).await);
            page.await.map(|page| (page.claims, page.next_page_token))
        })
        .await
    }

    pub(super) async fn nodes(&self, session: &Session) -> Result<Vec<v1::Node>> {
        match self.name.clone() {
            Some(name) => Ok(vec![node(session, name).await?]),
            None => nodes(session, Some(self.filters.for_nodes())).await,
        }
    }

    pub(super) fn events_request(&self, session: &Session) -> v1::ListEventsRequest {
        let subject = match self.name.clone() {
            Some(subject) if subject.contains('/') => About::Subject(subject),
            Some(node) => About::Node(node),
            None => About::Anything,
        };
        about(session, subject, self.filters.for_events())
    }

    pub(super) async fn events(&self, session: &Session) -> Result<Vec<v1::Event>> {
        let first = self.events_request(session);
        if !self.all && first.start_time.is_none() {
            return recent_events(session, first, LISTED_EVENTS).await;
        }
        all_pages(async |page_token| {
            let request = v1::ListEventsRequest { page_token, ..first.clone() };
            let page = session.call(request, async |api, r| api.fleet().list_events(r).await);
            page.await.map(|page| (page.events, page.next_page_token))
        })
        .await
    }

    pub(super) async fn clusters(&self, session: &Session) -> Result<Vec<v1::Cluster>> {
        let clusters = clusters(session).await?;
        let Some(name) = &self.name else { return Ok(clusters) };
        let cluster =
            clusters.into_iter().find(|cluster| cluster.name == *name).ok_or_else(|| {
                Failure::new(format!(
                    "there is no cluster {name}; `lockstep get clusters` lists them"
                ))
            })?;
        Ok(vec![cluster])
    }
}

/// The rollout of a plan or of a node upgrade.
pub(in crate::cli) async fn rollout(session: &Session, name: &str) -> Result<v1::Rollout> {
    let request = v1::GetRolloutRequest { cluster: session.cluster(), name: name.into() };
    let reply = session.call(request, async |api, r| api.rollouts().get_rollout(r).await);
    required(reply.await?.rollout)
}

/// The clusters that the caller may see.
pub(in crate::cli) async fn clusters(session: &Session) -> Result<Vec<v1::Cluster>> {
    let request = v1::ListClustersRequest {};
    Ok(session.call(request, async |api, r| api.fleet().list_clusters(r).await).await?.clusters)
}

pub(super) async fn claim(session: &Session, id: String) -> Result<v1::Claim> {
    let request = v1::GetClaimRequest { cluster: session.cluster(), id };
    required(session.call(request, async |api, r| api.claims().get_claim(r).await).await?.claim)
}

pub(super) async fn node(session: &Session, name: String) -> Result<v1::Node> {
    let request = v1::GetNodeRequest { cluster: session.cluster(), name };
    required(session.call(request, async |api, r| api.fleet().get_node(r).await).await?.node)
}

/// The nodes that pass `filter`, by name.
pub(crate) async fn nodes(
    session: &Session,
    filter: Option<v1::NodeFilter>,
) -> Result<Vec<v1::Node>> {
    all_pages(async |page_token| {
        let (cluster, filter) = (session.cluster(), filter.clone());
        let request = v1::ListNodesRequest { cluster, page_size: 0, page_token, filter };
        let page = session.call(request, async |api, r| api.fleet().list_nodes(r).await);
        page.await.map(|page| (page.nodes, page.next_page_token))
    })
    .await
}

/// The newest events, in time order.
pub(super) async fn recent_events(
    session: &Session,
    request: v1::ListEventsRequest,
    page_size: u32,
) -> Result<Vec<v1::Event>> {
    let request = v1::ListEventsRequest { page_size, newest_first: true, ..request };
    let page = session.call(request, async |api, r| api.fleet().list_events(r).await).await?;
    Ok(page.events.into_iter().rev().collect())
}

/// Narrows a request to a part of the audit log.
pub(super) fn about(
    session: &Session,
    about: About,
    request: v1::ListEventsRequest,
) -> v1::ListEventsRequest {
    let all = v1::ListEventsRequest { cluster: session.cluster(), ..request };
    match about {
        About::Anything => all,
        About::Subject(subject) => v1::ListEventsRequest { subject, ..all },
        About::Node(node) => v1::ListEventsRequest { node, ..all },
    }
}
