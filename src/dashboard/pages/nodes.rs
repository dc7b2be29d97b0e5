//! The nodes of a cluster, filtered and paged.

use axum::response::IntoResponse;
use http::StatusCode;
use lockstep_proto::v1;
use maud::{Markup, html};
use tonic::{Code, Status};

use crate::{
    dashboard::{
        frame,
        link::Links,
        parts::{
            empty, filters,
            marks::{Mark, Marked},
            reasons_in_brief, table, waits,
        },
        visit::{Answer, Visit},
    },
    words::{
        self,
        nodes::{node_states, short_images},
    },
};

const PAGE_SIZE: u32 = 100;

const FILTERS: [filters::Field; 7] = [
    ("name", "Name contains", ""),
    ("labels", "Labels", "pool=edge"),
    ("kubelet", "Kubelet", ">=1.34"),
    ("reason", "Reason", "NoSlot"),
    ("plan", "Plan", ""),
    ("daemonSet", "DaemonSet", "namespace/name"),
    ("revision", "Revision", ""),
];

pub async fn page(visit: Visit) -> Answer {
    let (code, list) = match read(&visit).await {
        Ok(reply) => (StatusCode::OK, list(&visit, &reply)),
        Err(status) if matches!(status.code(), Code::InvalidArgument | Code::NotFound) => {
            (StatusCode::BAD_REQUEST, filters::refusal(&status))
        }
        Err(status) => return Err(visit.problem(&status)),
    };
    let state = html! {
        label {
            "State"
            select name="state" {
                option value="" { "Any" }
                @for state in node_states() {
                    @let value = words::name(state);
                    option value=(value) selected[value == visit.param("state")] { (state.look().1) }
                }
            }
        }
    };
    let content = html! {
        (frame::heading(html! { "Nodes" }, html! { "What each runs, and what it waits for." }, html! {}))
        (filters::form(&visit, state, &FILTERS))
        (list)
    };
    Ok((code, frame::page(&visit, "Nodes", content)).into_response())
}

async fn read(visit: &Visit) -> tonic::Result<v1::ListNodesResponse> {
    let (param, wanted) = (|name| visit.param(name).to_owned(), visit.param("state"));
    let state = node_states().find(|state| words::name(state) == wanted);
    if state.is_none() && !wanted.is_empty() {
        return Err(Status::invalid_argument(format!("state: there is none called {wanted:?}")));
    }
    let filter = v1::NodeFilter {
        label_selector: param("labels"),
        states: state.into_iter().map(Into::into).collect(),
        kubelet_version: param("kubelet"),
        reason: param("reason"),
        plan: param("plan"),
        daemon_set: param("daemonSet"),
        revision: param("revision"),
        name_contains: param("name"),
    };
    let request = v1::ListNodesRequest {
        cluster: visit.cluster.clone(),
        page_size: PAGE_SIZE,
        page_token: param("page"),
        filter: Some(filter),
    };
    visit.call(visit.session.fleet().list_nodes(request)).await
}

fn list(visit: &Visit, reply: &v1::ListNodesResponse) -> Markup {
    let rows = html! { @for node in &reply.nodes { (row(visit.links(), node)) } };
    html! {
        .card #list {
            @if reply.nodes.is_empty() { (empty("No node matches.")) }
            @else { (table(&["Node", "State", "Kubelet", "Runs", "Claim", "Waits for"], rows)) }
        }
        (filters::pager(visit, &reply.next_page_token, ["First page", "Next page"]))
    }
}

fn row(links: Links<'_>, node: &v1::Node) -> Markup {
    html! {
        tr id={ "node-" (node.name) } {
            th.tight scope="row" { a href=(links.node(&node.name)) { (node.name) } }
            td.tight { (node.state().badge()) }
            td.tight { (node.kubelet_version) }
            td.short {
                @for daemon in &node.daemons {
                    div title=(daemon.daemon_set) {
                        @if daemon.running_revision.is_empty() { span.quiet { "no " (daemon.daemon_set) } }
                        @else if daemon.running_images.is_empty() { (daemon.running_revision) }
                        @else { (short_images(&daemon.running_images, ", ")) }
                        @if !daemon.ready && !daemon.running_revision.is_empty() { " " (Mark::WARNING) " not ready" }
                    }
                }
            }
            td.tight {
                @for claim in &node.claims { div { a href=(links.claim(&claim.id)) { (claim.state().look().1) } } }
            }
            td.text { (reasons_in_brief(waits(node))) }
        }
    }
}
