//! One claim, open or ended.

use axum::extract::Path;
use lockstep_proto::v1;
use maud::html;

use crate::{
    dashboard::{
        frame,
        parts::{card, empty, events, fields, marks::Marked, reasons},
        visit::{Answer, Visit},
    },
    words,
};

pub async fn page(visit: Visit, Path(id): Path<String>) -> Answer {
    let request = v1::GetClaimRequest { cluster: visit.cluster.clone(), id };
    let claim =
        visit.read(visit.session.claims().get_claim(request)).await?.claim.unwrap_or_default();
    let history = events::history(&visit, &format!("claim/{}", claim.id), "").await;

    let links = visit.links();
    let node = |name: &str| html! { @if !name.is_empty() { a href=(links.node(name)) { (name) } } };
    let facts = fields(&[
        ("Node", &node(&claim.node)),
        ("Replacement", &node(&claim.replacement)),
        ("Holder", &claim.holder),
        ("Token", &claim.owner),
        (
            "Upgrade",
            &html! { @if !claim.upgrade.is_empty() { a href=(links.rollout(&claim.upgrade)) { (claim.upgrade) } } },
        ),
        ("Priority", &html! { @if claim.priority != 0 { (claim.priority) } }),
        ("Target", &words::target::describe(claim.target.as_ref())),
        ("TTL", &words::span(claim.ttl)),
        ("Created", &words::moment(claim.create_time)),
        ("Granted", &words::moment(claim.grant_time)),
        ("Expires", &words::moment(claim.expire_time)),
        ("Ended", &words::moment(claim.end_time)),
    ]);
    let why = html! {
        @for reason in claim.cause.iter().chain(&claim.reasons) { .cause { (reasons([reason])) } }
        @if claim.cause.is_none() && claim.reasons.is_empty() {
            (empty(match claim.state() {
                v1::ClaimState::Held => "It waits for its holder to release it.",
                _ => "It waits for nothing.",
            }))
        }
    };
    let title = format!("Claim on {}", claim.node);
    let content = html! {
        (frame::heading(html! { (title) (claim.state().badge()) }, html! { code.command { (claim.id) } }, html! {}))
        .columns #details {
            .column { (card("facts", "Facts", "", facts)) }
            .column { (card("why", "Why", "", why)) }
        }
        (history)
    };
    Ok(frame::page(&visit, &title, content))
}
