//! A first plan for a DaemonSet.

use lockstep_core::{names::DaemonSetRef, write::Audit};
use lockstep_proto::v1::{self, ApplyOutcome, document::Kind};

use super::{Error, Result, apply::Draft, mutation::Mutation};
use crate::{convert::At, site::Changed};

pub(super) async fn enroll(call: &Mutation, set: &str) -> Result<v1::EnrollResponse> {
    let at = At::root("daemonSet");
    let set: DaemonSetRef = at.check(set.parse())?;
    let name = set.name();
    let advice = format!(
        "If {set} is deployed from git, commit `updateStrategy: {{type: OnDelete}}` in its spec or \
         its chart's values. Lockstep keeps it so either way, but a GitOps tool would show drift."
    );
    let mut draft = Draft::new(call).await?;

    let owner = call.site.look(|state, _| state.plan_of(&set).map(|plan| plan.name().clone()));
    match (owner, call.site.store.specs::<v1::Plan>().await?.remove(name)) {
        (Some(owner), plan @ Some(_)) if *owner == *name => {
            let outcome = ApplyOutcome::Unchanged.into();
            return Ok(v1::EnrollResponse { plan, outcome, warnings: vec![], advice });
        }
        (Some(owner), _) => {
            let cause = format!("{set} is already in the plan {owner}; change that plan instead");
            return Err(at.error(cause).into());
        }
        (None, Some(_)) => {
            let cause =
                format!("another plan is named {name}; apply a plan for {set} under a new name");
            return Err(at.error(cause).into());
        }
        (None, None) => {}
    }

    let found = draft.discover(&set).await?;
    let Some(was_on_delete) = found.set.as_ref().map(|found| found.on_delete) else {
        return Err(Error::not_found("DaemonSet", &set, "`kubectl get daemonsets -A` lists them"));
    };
    if let Some(owner) = &found.controller {
        let cause = format!(
            "{set} is controlled by {owner}. If its operator leaves pods and the update strategy \
             alone, apply a plan that says `controlledBy: {owner}`"
        );
        return Err(at.error(cause).into());
    }
    let amount = |field: &str| match &found.strategy["rollingUpdate"][field] {
        serde_json::Value::Number(count) => count.to_string(),
        other => other.as_str().unwrap_or_default().to_owned(),
    };
    let surge = Some(amount("maxSurge")).filter(|surge| !matches!(surge.as_str(), "" | "0" | "0%"));
    let strategy = if surge.is_some() { "Surge" } else { "" }.into();
    let max_unavailable = surge.unwrap_or_else(|| amount("maxUnavailable"));
    let plan = v1::Plan {
        name: name.into(),
        daemon_sets: vec![v1::PlanDaemonSet {
            namespace: set.namespace().into(),
            strategy,
            name: name.into(),
            rules: vec![v1::Rule {
                name: "all".into(),
                revision: "latest".into(),
                node_selector: None,
            }],
            ..Default::default()
        }],
        rollout: Some(v1::RolloutPolicy { max_unavailable, ..Default::default() }),
        ..Default::default()
    };
    draft.add(&[v1::Document { kind: Some(Kind::Plan(plan.clone())) }]).await?;

    let mut tx = draft.write().await?;
    let version = draft.response.results.first().map_or(0, |applied| applied.version);
    let mut warnings = draft.response.warnings;
    if was_on_delete {
        tx.set_paused(name, Some(&call.actor)).await?;
        tx.audit(Audit::plan("RolloutPaused", name, "enrolled from OnDelete"));
        warnings.push(format!(
            "{set} was on OnDelete and replaced no pod by itself, so its plan starts paused; \
             `lockstep resume {name}` lets it roll out"
        ));
    } else if !draft.response.changes.is_empty() {
        let left = draft.response.changes.len();
        warnings.push(format!(
            "{set} was in the middle of an update; the plan goes on with {left} pods"
        ));
    }
    let response = v1::EnrollResponse {
        plan: Some(v1::Plan { status: Some(v1::PlanStatus { version, rules: vec![] }), ..plan }),
        warnings,
        advice,
        outcome: ApplyOutcome::Created.into(),
    };
    call.commit(tx, Changed::Config, response).await
}
