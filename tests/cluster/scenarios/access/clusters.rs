//! Credentials that hold for one of two clusters: scoped tokens, and ServiceAccounts' tokens.

use std::{fs, path::Path};

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::{Api, config::Kubeconfig};
use lockstep_proto::{Client, Options, v1};
use lockstep_sandbox::Kubelets;
use prost_reflect::{DescriptorPool, DynamicMessage};
use tonic::transport::Channel;

use super::{cli_as, create, refusal_of};
use crate::harness::{CONTROL_PLANE, browser::Browser, cluster::Cluster};
use crate::scenarios::prelude::*;

#[test]
fn a_credential_for_one_cluster_reaches_no_other() {
    scenario(async |s| {
        let other = Cluster::start(CONTROL_PLANE).await;
        let kubelets = Kubelets::start(other.client()).await.unwrap();
        kubelets.add(new_node("theirs")).await.unwrap();
        s.add_nodes([new_node("ours")]).await;
        let dir = tempfile::tempdir().unwrap();
        let both = dir.path().join("kubeconfig");
        join_kubeconfigs(&[("staging", &s.cluster), ("production", &other)], &both);

        s.lockstep.stop().await;
        let alone = std::mem::replace(&mut s.lockstep.kubeconfig, both);
        let flags = "--context=production --context=staging --grant=viewer=serviceaccount:default/* \
                     --grant=operator=serviceaccount:default/upgrader@staging";
        s.lockstep.flags = flags.split_whitespace().map(Into::into).collect();
        s.lockstep.start().await;
        for line in ["why ours --cluster staging", "why theirs --cluster production"] {
            until(line, async || s.lockstep.cli(line).await.status, |it| *it == Some(0)).await;
        }

        let deleted = a_service_account_is_reviewed_only_by_its_cluster(s, &other).await;
        a_token_file_may_rotate(s, &dir.path().join("token")).await;
        a_watch_goes_on_with_the_next_token(s, &dir.path().join("token")).await;
        let admin = create(s, "staging-admin --role admin --cluster staging").await;
        no_call_leaves_the_scope(s, &admin).await;
        a_scoped_admin_manages_only_its_own_tokens(s, &admin).await;
        // Reviews are kept for a few seconds, here and in the API server.
        let whoami = async || cli_as(s, &deleted, "whoami").await.stderr;
        until("the account's token to end", whoami, |said| said.contains("deleted")).await;

        s.lockstep.stop().await;
        (s.lockstep.kubeconfig, s.lockstep.flags) = (alone, Vec::new());
        s.lockstep.start().await;
        cli_as(s, &admin, "get nodes").await.exits(1, &["staging, which is not managed here"]);
    });
}

fn join_kubeconfigs(clusters: &[(&str, &Cluster)], file: &Path) {
    let mut joined = json!({"clusters": [], "users": [], "contexts": []});
    for (name, cluster) in clusters {
        let mut one = json!(Kubeconfig::read_from(cluster.kubeconfig()).unwrap());
        one["contexts"][0]["context"] = json!({"cluster": name, "user": name});
        for (list, entries) in joined.as_object_mut().unwrap() {
            one[list][0]["name"] = json!(name);
            entries.as_array_mut().unwrap().push(one[list][0].take());
        }
    }
    fs::write(file, joined.to_string()).unwrap();
}

async fn account_token(cluster: &Cluster, account: &str, audiences: &[&str]) -> String {
    cluster.install(&object("v1", "ServiceAccount", account, json!({}))).await;
    let (namespace, name) = account.split_once('/').unwrap();
    let request = serde_json::from_value(json!({"spec": {"audiences": audiences}})).unwrap();
    let accounts = Api::<ServiceAccount>::namespaced(cluster.client(), namespace);
    let issued = accounts.create_token_request(name, &Default::default(), &request).await.unwrap();
    json!(issued)["status"]["token"].as_str().unwrap().into()
}

async fn has_reviewed_a_token(cluster: &Cluster) -> bool {
    let request = http::Request::get("/metrics").body(Vec::new()).unwrap();
    let metrics = cluster.client().request_text(request).await.unwrap();
    let mut counts = metrics.lines().filter(|line| line.starts_with("apiserver_request_total"));
    counts.any(|line| line.contains(r#"resource="tokenreviews""#))
}

/// Returns the token of an account that it has deleted.
async fn a_service_account_is_reviewed_only_by_its_cluster(
    s: &Scenario,
    other: &Cluster,
) -> String {
    let whoami = async |token: &str| cli_as(s, token, "whoami").await;
    for audiences in [&[][..], &["vault"]] {
        let token = account_token(&s.cluster, "default/upgrader", audiences).await;
        whoami(&token).await.exits(1, &["audience has to be \"lockstep\""]);
    }
    let ours = account_token(&s.cluster, "default/upgrader", &["lockstep"]).await;
    let theirs = account_token(other, "default/upgrader", &["lockstep"]).await;
    let mixed =
        format!("{}.{}", ours.rsplit_once('.').unwrap().0, theirs.rsplit_once('.').unwrap().1);
    whoami(&mixed).await.exits(1, &["no cluster that is managed here issued it"]);

    whoami(&ours).await.exits(0, &["serviceaccount:default/upgrader@staging: operator in staging"]);
    let reviewed = async || has_reviewed_a_token(&s.cluster).await;
    until("the review to be counted", reviewed, |reviewed| *reviewed).await;
    assert!(!has_reviewed_a_token(other).await);
    whoami(&theirs).await.exits(0, &["default/upgrader@production: viewer in production"]);

    cli_as(s, &ours, "get nodes").await.exits(0, &["ours"]);
    cli_as(s, &ours, "get nodes --cluster production").await.exits(1, &["no cluster"]);
    cli_as(s, &ours, "dashboard").await.exits(1, &["can't sign in"]);
    let ungranted = account_token(&s.cluster, "kube-public/reader", &["lockstep"]).await;
    whoami(&ungranted).await.exits(1, &["kube-public/reader@staging has no role"]);
    s.cluster.delete(&object("v1", "ServiceAccount", "default/upgrader", json!({}))).await;
    ours
}

async fn a_token_file_may_rotate(s: &Scenario, file: &Path) {
    let (_, example) = include_str!("../../../../docs/access.md").split_once("```yaml").unwrap();
    let pod = serde_saphyr::from_str(example.split_once("```").unwrap().0).unwrap();
    s.cluster.install(&object("v1", "ServiceAccount", "default/upgrader", json!({}))).await;
    s.cluster.install(&pod).await;

    let mut command = s.lockstep.command("whoami");
    command.env_remove("LOCKSTEP_TOKEN").env("LOCKSTEP_TOKEN_FILE", file);
    fs::write(file, account_token(&s.cluster, "default/first", &["lockstep"]).await).unwrap();
    super::process::run(command, "", super::DEADLINE).await.exits(0, &["default/first"]);

    let options = Options { token_file: Some(file.into()), ..Options::default() };
    let mut client = Client::with_options(&s.lockstep.url(), &options).unwrap().auth();
    let second = account_token(&s.cluster, "default/second", &["lockstep"]).await;
    for (content, name) in [("", "default/first"), (&second, "default/second")] {
        fs::write(file, format!("{content}\n")).unwrap();
        let me = client.who_am_i(v1::WhoAmIRequest {}).await.unwrap().into_inner();
        assert!(me.name.contains(name), "{me:?}");
    }
}

async fn a_watch_goes_on_with_the_next_token(s: &Scenario, file: &Path) {
    let rotate_to = async |name| {
        fs::write(file, create(s, &format!("{name} --role viewer --cluster staging")).await)
            .unwrap();
    };
    rotate_to("watcher-1").await;
    let output = tempfile::NamedTempFile::new().unwrap();
    let sink = || fs::File::options().append(true).open(&output).unwrap();
    let mut command = s.lockstep.command("get nodes --watch");
    command.env_remove("LOCKSTEP_TOKEN").env("LOCKSTEP_TOKEN_FILE", file);
    let mut watch = command.stdout(sink()).stderr(sink()).spawn().unwrap();
    let printed = async || fs::read_to_string(&output).unwrap();
    until("the first nodes", printed, |text| text.contains("ours")).await;

    rotate_to("watcher-2").await;
    s.lockstep.cli("token revoke watcher-1").await.ok();
    until("the watch to go on", printed, |text| text.contains("watching again")).await;
    s.lockstep.cli("token revoke watcher-2").await.ok();
    let status = tokio::time::timeout(super::DEADLINE, watch.wait()).await.unwrap().unwrap();
    assert_eq!(status.code(), Some(1), "{}", printed().await);
}

async fn no_call_leaves_the_scope(s: &Scenario, token: &str) {
    let channel = Channel::from_shared(s.lockstep.url()).unwrap().connect().await.unwrap();
    for service in DescriptorPool::decode(lockstep_proto::DESCRIPTORS).unwrap().services() {
        for method in service.methods().filter(|_| service.name() != "AuthService") {
            let mut request = DynamicMessage::new(method.input());
            let cluster = prost_reflect::Value::String("production".into());
            if request.try_set_field_by_name("cluster", cluster).is_err() {
                assert_eq!(method.name(), "ListClusters", "show that it keeps to the scope");
                continue;
            }
            let path = format!("/{}/{}", service.full_name(), method.name());
            let refusal = refusal_of(&channel, &path, token, request).await.expect(&path);
            assert!(refusal.message().contains("no cluster \"production\""), "{path}: {refusal:?}");
        }
    }
    let clusters = cli_as(s, token, "get clusters").await.ok();
    let mut browser = Browser::new(&s.lockstep.url());
    browser.sign_in(token).await;
    for seen in [clusters, browser.home().await.text] {
        assert!(seen.contains("staging") && !seen.contains("production"), "{seen}");
    }

    let get = async |path: &str| {
        let request = browser.http.get(s.lockstep.url() + path).bearer_auth(token);
        request.send().await.unwrap().status().as_u16()
    };
    for (path, status) in [
        ("/api/v1/nodes", 200),
        ("/api/v1/nodes?cluster=production", 404),
        ("/api/v1/watch/nodes?cluster=production", 404),
        ("/metrics", 403),
    ] {
        assert_eq!(get(path).await, status, "{path}");
    }
    let url = format!("{}/fleetlock/{token}/v1/pre-reboot", s.lockstep.url());
    let request = browser.http.post(url).header("fleet-lock-protocol", "true");
    let answer = request.json(&json!({"client_params": {"id": "theirs"}})).send().await.unwrap();
    assert!(answer.text().await.unwrap().contains("unknown_node"));
}

async fn a_scoped_admin_manages_only_its_own_tokens(s: &Scenario, admin: &str) {
    create(s, "everywhere-1 --role viewer").await;
    create(s, "elsewhere-1 --role viewer --cluster production").await;
    s.lockstep.cli("token create a --role viewer --cluster typo").await.exits(1, &["no cluster"]);

    let wider = cli_as(s, admin, "token create ci-1 --role viewer --cluster production").await;
    wider.exits(1, &["holds only for the cluster staging"]);
    let made = cli_as(s, admin, "token create ci-1 --role admin").await.ok();
    cli_as(s, made.trim(), "whoami").await.exits(0, &["ci-1: admin in staging"]);
    let listed = cli_as(s, admin, "token list").await.ok();
    assert!(listed.contains("ci-1") && !listed.contains("where-1"), "{listed}");
    for name in ["everywhere-1", "elsewhere-1"] {
        cli_as(s, admin, &format!("token revoke {name}")).await.exits(1, &["no live token"]);
    }
    let events = cli_as(s, admin, "get events").await.ok();
    assert!(events.contains("everywhere-1") && !events.contains("elsewhere-1"), "{events}");
    cli_as(s, admin, "token revoke ci-1").await.ok();
}
