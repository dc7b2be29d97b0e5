//! What the API server is told to send to the webhooks.

use std::collections::BTreeSet;

use k8s_openapi::ByteString;
use lockstep_core::{
    guard::Guard,
    names::{HASH_LABEL, STARTUP_ANNOTATION},
};
use serde_json::{Value, json};

use super::{Endpoint, NAME, PROBE_LABEL, REGISTRAR_ANNOTATION, Registrar};

impl Endpoint {
    fn client_config(&self, webhook: &str) -> Value {
        let path = format!("/{}/{webhook}", self.authority.path);
        let ca_bundle = ByteString(self.authority.certificate.clone().into_bytes());
        let url: http::Uri = self.url.parse().unwrap_or_default();
        // An API server can't resolve a Service's name, but finds its endpoints itself.
        match url.host().unwrap_or_default().split('.').collect::<Vec<_>>()[..] {
            [name, namespace, "svc"] => json!({"caBundle": ca_bundle, "service": {
                "name": name, "namespace": namespace, "port": url.port_u16().unwrap_or(443), "path": path,
            }}),
            _ => json!({"caBundle": ca_bundle, "url": format!("{}{path}", self.url)}),
        }
    }
}

pub(super) fn configuration(
    endpoint: &Endpoint,
    by: &Registrar,
    guard: &Guard,
    serial: &str,
) -> Value {
    let webhook = |name: &str, path: &str, rule: Value, filters: Value| {
        let mut webhook = json!({
            "name": format!("{name}.lockstep.dev"),
            "clientConfig": endpoint.client_config(path),
            "rules": [rule],
            "admissionReviewVersions": ["v1"],
            "failurePolicy": "Fail",
            "reinvocationPolicy": "Never",
            "sideEffects": "None",
            "timeoutSeconds": 5,
        });
        json_patch::merge(&mut webhook, &filters);
        webhook
    };
    let rule = |group: &str, resource: &str, operations: &[&str]| json!({"apiGroups": [group], "apiVersions": ["v1"], "resources": [resource], "operations": operations});
    let has_label = |key: &str| json!({"matchExpressions": [{"key": key, "operator": "Exists"}]});
    let mut webhooks = vec![webhook(
        "probe",
        &format!("probe/{serial}"),
        rule("", "podtemplates", &["CREATE"]),
        json!({"objectSelector": has_label(PROBE_LABEL)}),
    )];
    if !guard.is_empty() {
        let namespaces: BTreeSet<_> = guard.keys().map(|set| set.namespace()).collect();
        let namespaces = json!({"matchExpressions": [
            {"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces},
        ]});
        webhooks.push(webhook(
            "pods",
            "pods",
            rule("", "pods", &["CREATE"]),
            json!({"namespaceSelector": namespaces, "objectSelector": has_label(HASH_LABEL),
                "matchConditions": [{"name": "managed-and-unsettled", "expression": pod_condition(guard)}]}),
        ));
        webhooks.push(webhook(
            "daemonsets",
            "daemonsets",
            rule("apps", "daemonsets", &["CREATE", "UPDATE"]),
            json!({"namespaceSelector": namespaces, "matchConditions": daemon_set_conditions(guard)}),
        ));
    }
    if guard.values().flat_map(|entry| &entry.startup_taint).any(|taint| taint.add_to_new_nodes) {
        // A node that can't register is worse than one that takes workloads early.
        let filters = json!({"failurePolicy": "Ignore", "timeoutSeconds": 2});
        webhooks.push(webhook("nodes", "nodes", rule("", "nodes", &["CREATE"]), filters));
    }
    let mut annotations = json!({REGISTRAR_ANNOTATION: json!(by).to_string()});
    // For `uninstall`, which may find no DaemonSet left to read it from.
    if let Some(taint) = guard.values().find_map(|entry| entry.startup_taint.as_ref()) {
        annotations[STARTUP_ANNOTATION] = json!(taint.key);
    }
    json!({
        "metadata": {"name": NAME, "annotations": annotations},
        "webhooks": webhooks,
    })
}

/// A JSON list of strings is a CEL list too, so that names stay text.
fn cel_list(items: impl Iterator<Item = String>) -> Value {
    items.collect()
}

fn managed(guard: &Guard) -> Value {
    cel_list(guard.keys().map(ToString::to_string))
}

fn pod_condition(guard: &Guard) -> String {
    let managed = managed(guard);
    let skipped = cel_list(
        guard
            .iter()
            .flat_map(|(set, entry)| entry.skipped.iter().map(move |h| format!("{set}/{h}"))),
    );
    format!(
        "has(object.metadata.ownerReferences) && object.metadata.ownerReferences.exists(o, \
         has(o.controller) && o.controller && o.apiVersion == 'apps/v1' && o.kind == 'DaemonSet' \
         && (request.namespace + '/' + o.name) in {managed} \
         && !((request.namespace + '/' + o.name + '/' + object.metadata.labels['{HASH_LABEL}']) in {skipped}))"
    )
}

fn daemon_set_conditions(guard: &Guard) -> Value {
    let managed = managed(guard);
    let moved = ["nodeSelector", "affinity", "tolerations", "nodeName", "hostNetwork"]
        .map(|f| format!("object.spec.template.spec.?{f} != oldObject.spec.template.spec.?{f}"))
        .join(" || ");
    let gating =
        guard.iter().filter_map(|(set, entry)| Some((set, &entry.startup_taint.as_ref()?.key)));
    let intolerant: String = gating
        .map(|(set, key)| {
            format!(
                " || (request.namespace + '/' + object.metadata.name) == {} \
                 && !object.spec.template.spec.?tolerations.orValue([]).exists(t, \
                 t.?operator.orValue('') == 'Exists' && t.?key.orValue('') in ['', {}] \
                 && t.?effect.orValue('') in ['', 'NoSchedule'])",
                json!(set),
                json!(key)
            )
        })
        .collect();
    json!([
        {"name": "managed", "expression": format!(
            "has(object.metadata.name) && (request.namespace + '/' + object.metadata.name) in {managed}"
        )},
        {"name": "strategy-or-placement", "expression": format!(
            "object.spec.updateStrategy.type != 'OnDelete' || oldObject != null && ({moved}){intolerant}"
        )},
    ])
}
