//! Gives a new pod the revision that is planned for its node.

use kube::{ResourceExt, api::DynamicObject};
use lockstep_core::{
    Reason, State,
    admit::{for_new_pod, revision_for},
    names::{DaemonSetRef, GATE, GATE_ANNOTATION, HASH_LABEL, REVISION_ANNOTATION},
    observed::Node,
    revision::Revision,
    template,
};
use serde_json::json;
use tokio::time::timeout;

use super::{
    Call, Request, Verdict,
    fresh::{self, PATIENCE},
};
use crate::{
    cluster::{REHEARSAL_ANNOTATION, controller, rehearsal_note},
    site::Site,
};

/// Within the 5 s that the API server gives the webhook.
const NODE_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(3);
/// The DaemonSet controller's user, with and without `--use-service-account-credentials`.
const CONTROLLERS: [&str; 2] =
    ["system:serviceaccount:kube-system:daemon-set-controller", "system:kube-controller-manager"];

pub(super) async fn admit(call: &Call, request: &Request, pod: &DynamicObject) -> Verdict {
    let site = &*call.site;
    let Some(owner) = controller(&pod.metadata).filter(|owner| owner.kind == "DaemonSet") else {
        return Verdict::default();
    };
    let set = DaemonSetRef::new(request.namespace.as_deref().unwrap_or_default(), &owner.name);
    let name = template::target_node(&pod.data["spec"]["affinity"]).unwrap_or_default();

    if let Some(note) = pod.annotations().get(REHEARSAL_ANNOTATION).filter(|_| request.dry_run)
        && let Some((id, _)) = note.split_once(' ')
        && *note == rehearsal_note(&call.key, id)
    {
        _ = fresh::read(site, &set, "").await;
        let mirror = site.read();
        return match mirror.state.catalog(&set).get(&id.into()) {
            Some(revision) => swap(pod, revision, name, None),
            None => Verdict::refuse(format!("a replica has not yet read the revision {id}")),
        };
    }
    // Anyone who may create pods can name a DaemonSet as the owner, and would be handed its template.
    let user = request.user_info.username.as_deref().unwrap_or_default();
    if !CONTROLLERS.contains(&user) && call.args.controller_user.as_deref() != Some(user) {
        return Verdict::refuse(format!(
            "only the DaemonSet controller may create pods of {set}, which Lockstep manages. If it \
             runs as {user:?}, give that to `lockstep serve --controller-user`"
        ));
    }

    let (node, followed) = tokio::join!(live_node(site, name), fresh::read(site, &set, name));
    let (node, followed) = match (node, followed) {
        (Ok(node), Ok(followed)) => (node, followed),
        (Err(refusal), _) | (_, Err(refusal)) => return refusal,
    };
    // A DaemonSet that was just installed can ask for pods before our watch has seen it.
    let is_known = |state: &State| {
        state.plan_of(&set).is_none()
            || state.daemon_sets.get(&set).is_some_and(|known| *known.uid == owner.uid)
    };
    site.wait(PATIENCE, |state, _| is_known(state)).await;

    let state = &site.read().state;
    // The configuration lags a little behind a plan that has been deleted.
    let Some(plan) = state.plan_of(&set) else {
        return Verdict::default();
    };
    // A caller who forges the user still has to know the UID, and so to have read the DaemonSet.
    let known_set = state.daemon_sets.get(&set).filter(|_| is_known(state));
    let (Some(known_set), Some(node)) = (known_set, node.as_ref().or(state.nodes.get(name))) else {
        return gate(pod, &Reason::NotSynced);
    };
    // A node's version only rises, so the higher of the two readings is the later.
    let followed = followed.filter(|&version| plan.version(version).is_some());
    let followed = followed.unwrap_or_default().max(plan.followed(name));
    let planned = for_new_pod(plan, known_set, state.catalog(&set), node, followed);
    match revision_for(
        plan,
        known_set,
        state.catalog(&set),
        planned,
        state.stopped_by(plan, &set, name),
    ) {
        Ok(revision) => swap(pod, revision, name, plan.startup_key()),
        Err(reason) => gate(pod, &reason),
    }
}

/// Memory is no substitute: a replica that can't read the node can't watch it either, and would
/// give it the revision for the kubelet that it had.
async fn live_node(site: &Site, name: &str) -> Result<Option<Node>, Verdict> {
    if lockstep_core::names::object_name(name).is_err() {
        return Ok(None);
    }
    let answer =
        timeout(NODE_TIMEOUT, site.cluster.urgently().node(name)).await.ok().and_then(Result::ok);
    answer.ok_or_else(|| Verdict::refuse("this Lockstep replica can't read nodes just now".into()))
}

/// Makes the pod what the controller would have made of `revision`. Nothing of the present
/// template is carried over; built-in admission runs again, and fills in the rest.
fn swap(
    pod: &DynamicObject,
    revision: &Revision,
    node: &str,
    startup_taint: Option<&str>,
) -> Verdict {
    let hash = pod.labels().get(HASH_LABEL).map(String::as_str);
    if revision.hashes().any(|own| Some(own) == hash) {
        return Verdict::default();
    }
    let mut template = revision.template.json.clone();
    startup_taint.map(|key| template::tolerate(&mut template, key));
    let metadata = &template["metadata"];
    // With no `pod-template-generation`, which would make the controller count it as current.
    let mut labels = json!(revision.template.labels);
    labels[HASH_LABEL] = revision.hash_label().into();
    let mut annotations = metadata["annotations"].clone();
    annotations[REVISION_ANNOTATION] = json!(revision.id);
    let set = vec![
        ("/spec", template::pod_spec(&template, node)),
        ("/metadata/labels", labels),
        ("/metadata/annotations", annotations),
        ("/metadata/finalizers", template::items(&metadata["finalizers"]).into()),
    ];
    Verdict { set, ..Verdict::default() }
}

/// Leaves the pod unscheduled. To deny it would put the controller in back-off for every node.
fn gate(pod: &DynamicObject, reason: &Reason) -> Verdict {
    let mut gates = template::items(&pod.data["spec"]["schedulingGates"]).to_vec();
    gates.push(json!({"name": GATE}));
    let mut annotations = json!(pod.annotations());
    annotations[GATE_ANNOTATION] = reason.to_string().into();
    let set = vec![("/spec/schedulingGates", gates.into()), ("/metadata/annotations", annotations)];
    Verdict { set, ..Verdict::default() }
}
