//! The Helm chart, from `helm install` to `helm uninstall`.

use std::collections::BTreeMap;
use std::path::Path;

use k8s_openapi::api::core::v1::{Pod as RawPod, Secret};
use kube::api::{Api, Patch};
use lockstep_sandbox::{Kubelets, Postgres};
use tempfile::TempDir;

use super::super::prelude::*;
use super::container::{Container, User, strings};
use super::page::Shell;
use crate::harness::chart::{self, CHART, SERVICE, helm};
use crate::harness::cluster::Cluster;
use crate::harness::process::{self, Address};
use crate::harness::wait::DEADLINE;
use crate::harness::{CONTROL_PLANE, on_a_free_core};

const NAMESPACE: &str = "lockstep";
const TOKEN: &str = "the-token-of-a-helm-release";

async fn secret(cluster: &Cluster, name: &Value) -> Vec<(String, Vec<u8>)> {
    let secrets = Api::<Secret>::namespaced(cluster.client(), NAMESPACE);
    let data = secrets.get(name.as_str().unwrap()).await.unwrap().data.unwrap();
    data.into_iter().map(|(key, value)| (key, value.0)).collect()
}

/// Does a kubelet's part for a pod, with its volumes in `dir`. Only its account's token comes another
/// way, by a kubeconfig, since in a pod it lies at a fixed path.
async fn container_of(cluster: &Cluster, pod: &Pod, dir: &Path) -> Container {
    let spec = &cluster.get(&manifest_of(pod)).await.unwrap()["spec"];
    let (own, list) =
        (&spec["containers"][0], |v: &Value| v.as_array().cloned().unwrap_or_default());
    let mut container = Container { args: strings(&own["args"]), ..Container::default() };
    for variable in list(&own["env"]) {
        let from = &variable["valueFrom"]["secretKeyRef"];
        let value = match variable["value"].as_str() {
            Some(value) => value.into(),
            None => {
                let mut data = secret(cluster, &from["name"]).await.into_iter();
                String::from_utf8(data.find(|(key, _)| from["key"] == *key).unwrap().1).unwrap()
            }
        };
        container.env.insert(variable["name"].as_str().unwrap().into(), value);
    }
    for volume in list(&spec["volumes"]).iter().filter(|volume| volume["secret"].is_object()) {
        for (key, content) in secret(cluster, &volume["secret"]["secretName"]).await {
            std::fs::write(dir.join(key), content).unwrap();
        }
        let mounts = list(&own["volumeMounts"]);
        let mount = mounts.iter().find(|mount| mount["name"] == volume["name"]).unwrap();
        container.mounts.push((mount["mountPath"].as_str().unwrap().into(), dir.into()));
    }
    let (account, kubeconfig) = (spec["serviceAccountName"].as_str().unwrap(), dir.join(&pod.name));
    cluster.sign_in(NAMESPACE, account, &kubeconfig).await;
    container.env.insert("KUBECONFIG".into(), kubeconfig.display().to_string());
    container
}

/// Waits for `count` ready pods whose names start so.
async fn ready_pods(cluster: &Cluster, prefix: &str, count: usize) -> Vec<Pod> {
    let ready = async || {
        let pods = cluster.pods().await.into_iter();
        pods.filter(|pod| pod.name.starts_with(prefix) && pod.is_ready()).collect::<Vec<_>>()
    };
    pick("the chart's pods", ready, |pods| (pods.len() == count).then(|| pods.clone())).await
}

fn port(address: &Address) -> String {
    address.to_string().split_once(':').unwrap().1.into()
}

#[test]
fn a_release_starts_on_nodes_with_no_network_manages_a_daemon_and_gives_it_back() {
    on_a_free_core(async {
        let (cluster, postgres) =
            tokio::join!(Cluster::start(CONTROL_PLANE), Postgres::temporary());
        let (postgres, dir) = (postgres.unwrap(), TempDir::new().unwrap());
        let kubelets = Kubelets::start(cluster.client()).await.unwrap();
        for granted in chart::default_permissions().await {
            cluster.delete(granted).await;
        }

        // Its replicas are placed while nothing else can be.
        let startup = "startup-taint.cluster-autoscaler.kubernetes.io/lockstep";
        for name in ["bare-1", "bare-2"] {
            kubelets.add(new_node(name).taint(startup, "", "NoSchedule")).await.unwrap();
            kubelets.set_ready(name, false).await.unwrap();
        }
        let (shell, url) = (Shell::on(&cluster), postgres.url());
        let variables = [
            ("LOCKSTEP_DATABASE_URL", &*url),
            ("LOCKSTEP_TOKEN", TOKEN),
            ("IMAGE", "lockstep:1"),
            ("API_SERVER", "127.0.0.1"),
        ];
        let (api, webhook) = (Address::reserve(), Address::reserve());
        let (api_port, webhook_port) = (port(&api), port(&webhook));
        let on_loopback = format!(
            "--set listenAddress=127.0.0.1,api.port={api_port},webhook.port={webhook_port} \
             --set webhook.url=https://{webhook}"
        );
        shell.run("kubectl create namespace", "", &[]).await;
        shell.run("kubectl -n lockstep create secret", "", &variables).await;
        shell.run("helm install", &on_loopback, &variables).await;
        shell.run("kubectl -n lockstep get secret", "", &[]).await;
        let placed = async || {
            let pods = cluster.pods().await.into_iter().filter(|pod| pod.scheduled);
            pods.map(|pod| (pod.node.clone(), pod)).collect::<BTreeMap<_, _>>()
        };
        let both =
            pick("two replicas", placed, |pods| (pods.len() == 2).then(|| pods.clone())).await;
        for name in both.keys() {
            kubelets.set_ready(name, true).await.unwrap();
            kubelets.update(name, |node| node.without_taint(startup)).await.unwrap();
        }

        let replica = container_of(&cluster, &both["bare-1"], dir.path()).await;
        let user = User(vec![
            ("LOCKSTEP_SERVER", format!("https://{api}")),
            ("LOCKSTEP_CA_FILE", shell.file("ca.crt").display().to_string()),
            ("LOCKSTEP_TOKEN", TOKEN.into()),
        ]);
        let running = replica.serve(&user).await;
        probes_pass(&cluster, &both["bare-1"], &shell.file("ca.crt")).await;
        user.splits_the_agent(&cluster, &kubelets).await;
        has_no_more_than_it_needs(&cluster).await;

        // An upgrade keeps the certificate that clients trust.
        let certificate = async || secret(&cluster, &json!("lockstep-api-tls")).await;
        let trusted = certificate().await;
        shell.run("helm upgrade", "", &[("IMAGE", "lockstep:2")]).await;
        assert!(certificate().await == trusted);

        shell.run("kubectl -n lockstep scale", "", &[]).await;
        ready_pods(&cluster, "lockstep-", 0).await;
        user.run("wait agent", "").await.ok();
        let uids = cluster.uids(AGENT).await;
        let hook = async {
            let pod = ready_pods(&cluster, chart::UNINSTALLER, 1).await.remove(0);
            let hook = container_of(&cluster, &pod, dir.path()).await;
            let run = async || process::run(hook.command(), "", DEADLINE).await;
            // A replica that is slow to stop is waited for, and has lost its permissions by now.
            run().await.exits(1, &["still running"]);
            let registering = json!({"group": "admissionregistration.k8s.io",
                "resource": "mutatingwebhookconfigurations", "verb": "create"});
            assert!(!cluster.allows(NAMESPACE, SERVICE, &registering).await);
            running.stop().await;
            run().await.exits(0, &["nothing of Lockstep is left"]);

            let pods = Api::<RawPod>::namespaced(cluster.client(), NAMESPACE);
            let exited = Patch::Merge(json!({"status": {"phase": "Succeeded"}}));
            pods.patch_status(&pod.name, &Default::default(), &exited).await.unwrap();
        };
        tokio::join!(shell.run("helm uninstall", "", &[]), hook);

        assert_eq!(cluster.uids(AGENT).await, uids);
        assert_eq!(cluster.get(&webhooks()).await, None);
        for object in chart::render(&format!("--namespace {NAMESPACE}")).await {
            until("the release to go", async || cluster.get(&object).await, Option::is_none).await;
        }
        let secrets = Api::<Secret>::all(cluster.client()).list(&Default::default()).await.unwrap();
        let left: Vec<_> = secrets.into_iter().filter_map(|secret| secret.metadata.name).collect();
        assert_eq!(left, ["lockstep-admin", "lockstep-database"]);
    });
}

/// Makes the pod's probes as they are written.
async fn probes_pass(cluster: &Cluster, pod: &Pod, ca: &Path) {
    let own = &cluster.get(&manifest_of(pod)).await.unwrap()["spec"]["containers"][0];
    let ca = reqwest::Certificate::from_pem(&std::fs::read(ca).unwrap()).unwrap();
    let http = reqwest::Client::builder().no_proxy().tls_certs_only([ca]).build().unwrap();
    for probe in [&own["livenessProbe"]["httpGet"], &own["readinessProbe"]["httpGet"]] {
        let mut ports = own["ports"].as_array().unwrap().iter();
        let port = &ports.find(|port| port["name"] == probe["port"]).unwrap()["containerPort"];
        let [scheme, path] = ["scheme", "path"].map(|key| probe[key].as_str().unwrap());
        let url = format!("{scheme}://127.0.0.1:{port}{path}");
        let get = async || http.get(&url).send().await?.error_for_status();
        until(&url, get, Result::is_ok).await;
    }
}

async fn has_no_more_than_it_needs(cluster: &Cluster) {
    let webhooks = "admissionregistration.k8s.io/mutatingwebhookconfigurations";
    for (verb, resource, namespace, name, is_needed) in [
        ("get", "/secrets", NAMESPACE, "lockstep-plans", true),
        ("get", "/secrets", "kube-system", "lockstep-plans", false),
        ("update", webhooks, "", "000-lockstep", true),
        ("update", webhooks, "", "another", false),
        ("delete", webhooks, "", "000-lockstep", false),
        ("delete", "/nodes", "", "old", false),
        ("delete", "apps/daemonsets", "default", "agent", false),
        ("update", "/configmaps", "default", "settings", false),
        ("patch", "cluster.x-k8s.io/machines", "default", "m1", false),
    ] {
        let (group, resource) = resource.split_once('/').unwrap();
        let request = json!({"verb": verb, "group": group, "resource": resource,
            "namespace": namespace, "name": name});
        assert_eq!(cluster.allows(NAMESPACE, SERVICE, &request).await, is_needed, "{request}");
    }
}

#[tokio::test]
async fn values_are_checked_and_reach_the_pods() {
    helm(None, &format!("lint --strict {CHART}")).await.ok();
    for (values, cause) in [
        ("image=", "/image"),
        ("replica=3", "replica"),
        ("api.port=443", "/api/port"),
        ("api.port=7443", "are the same"),
        ("webhook.url=http://127.0.0.1:7443", "/webhook/url"),
        ("apiServer.host=https://127.0.0.1", "/apiServer/host"),
    ] {
        helm(None, &format!("template {CHART} --set {values}")).await.exits(1, &[cause]);
    }

    let values = "--namespace ops --set api.tls.enabled=false,listenAddress=::,apiServer.host=::1 \
        --set extraArgs[0]=--context=a:b,extraEnv[0].name=RUST_LOG,extraEnv[0].value=debug";
    let objects = chart::render(values).await;
    let container = |kind: &str| {
        let object = objects.iter().find(|object| object["kind"] == kind).unwrap();
        &object["spec"]["template"]["spec"]["containers"][0]
    };
    let (replica, hook) = (container("Deployment"), container("Job"));
    let args = "serve --namespace=ops --listen=[::]:7400 --webhook-listen=[::]:7443 \
        --webhook-url=https://lockstep.ops.svc:7443 --insecure-listen --context=a:b";
    assert_eq!(strings(&replica["args"]).join(" "), args);
    assert_eq!(replica["readinessProbe"]["httpGet"]["scheme"], "HTTP");
    assert!(objects.iter().all(|object| object["kind"] != "Secret"));
    let has = |container: &Value, name: &str, value: &str| {
        container["env"].as_array().unwrap().contains(&json!({"name": name, "value": value}))
    };
    assert!(has(replica, "RUST_LOG", "debug"));
    assert!([replica, hook].iter().all(|pod| has(pod, "KUBERNETES_SERVICE_HOST", "::1")));
}
