use serde_json::{Value, json};

use super::*;

const PLAN: &str = r#"kind: Plan
name: agents
daemonSets:
  - namespace: logging
    name: fluentd
    rules:
      - name: new
        nodeSelector:
          kubeletVersion: "1.30"
          matchLabels: {gpu: "true", rack: "010"}
        revision: "52e9174"
rollout:
  maxUnavailable: "3"
"#;

fn documents(bytes: impl AsRef<[u8]>) -> Vec<v1::Document> {
    let sources = parse("f.yaml", bytes.as_ref()).unwrap_or_else(|failure| panic!("{failure}"));
    sources.into_iter().map(|source| source.document).collect()
}

fn as_json(text: &str) -> Value {
    document_to_json(&documents(text)[0]).unwrap()
}

#[track_caller]
fn assert_refused(bytes: impl AsRef<[u8]>, expected: &str) {
    let message = parse("f.yaml", bytes.as_ref()).unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn unquoted_scalars_keep_their_spelling() {
    let rule = json!({
        "name": "new",
        "nodeSelector": {"kubeletVersion": "1.30", "matchLabels": {"gpu": "true", "rack": "010"}},
        "revision": "52e9174",
    });
    let plan = as_json(&PLAN.replace('"', ""));
    assert_eq!(plan["daemonSets"][0]["rules"][0], rule);
    assert_eq!(plan["rollout"]["maxUnavailable"], "3");

    for wide in ["123456789012345678901", "-123456789012345678901", "0x1234567890abcdef01"] {
        let plan = as_json(&PLAN.replace('"', "").replace("010", wide));
        assert_eq!(plan["daemonSets"][0]["rules"][0]["nodeSelector"]["matchLabels"]["rack"], wide);
    }
}

#[test]
fn a_file_reads_the_same_however_it_was_saved_or_typed() {
    let bare = PLAN.replace('"', "");
    for variant in [
        bare.replace('\n', "\r\n"),
        format!("\u{feff}{bare}"),
        format!("# café ☕\n{}", bare.replace('\n', "   # é\n")),
        format!("---\n---\n# nothing\n---\n{bare}...\n---\n"),
        bare.replace("kind: Plan", "Kind: plan").replace("daemonSets", "daemonsets"),
        bare.replace("maxUnavailable", "max_unavailable"),
        bare.replace("    rules:", "    strategy:\n    controlledBy: null\n    rules:"),
        bare.replace("1.30", "&version 1.30").replace("010", "!!str 010"),
        format!("{bare}status: {{fromTheFuture: 1}}\n"),
        as_json(PLAN).to_string(),
        json!({"kind": "List", "items": [as_json(PLAN)]}).to_string(),
    ] {
        assert_eq!(documents(&variant), documents(PLAN), "{variant}");
    }
    let utf16 =
        format!("\u{feff}{bare}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    assert_eq!(documents(utf16), documents(PLAN));
}

#[test]
fn aliases_and_merge_keys_keep_spellings_too() {
    let plan = as_json(
        "kind: Plan
daemonSets:
- rules:
  - &first {name: a, nodeSelector: {kubeletVersion: &v 1.30}, revision: 0100}
  - {<<: *first, name: b}
  - {name: c, nodeSelector: {kernelVersion: *v}}
",
    );
    let rules = &plan["daemonSets"][0]["rules"];
    let merged =
        json!({"name": "b", "nodeSelector": {"kubeletVersion": "1.30"}, "revision": "0100"});
    assert_eq!(rules[1], merged);
    assert_eq!(rules[2]["nodeSelector"]["kernelVersion"], "1.30");
}

#[test]
fn a_template_is_read_as_kubectl_would() {
    let revision = as_json(
        "kind: Revision
template: {defaultMode: 0644, port: 8080, hostPID: yes, quoted: '1', cpu: 0.5, none: null}",
    );
    assert_eq!(
        revision["template"],
        json!({"defaultMode": 420, "port": 8080, "hostPID": true, "quoted": "1", "cpu": 0.5, "none": null})
    );
}

#[test]
fn printed_documents_can_be_applied() {
    let revision = r#"{"kind": "Revision", "name": "1.30", "template": {"emptyDir": {}, "args":
        ["0644", "yes", "1e3", "null", "", "a\n\tb\n", "\u001b\u007f\u009b", "<<", " a: b #c"]}}"#;
    let original = documents(format!("{PLAN}---\n{revision}"));
    let values: Vec<_> = original.iter().map(|d| document_to_json(d).unwrap()).collect();
    let printed = to_yaml(&values).unwrap();
    let lines: Vec<_> = printed.lines().map(crate::cli::output::printable).collect();
    assert_eq!(documents(lines.join("\n")), original, "{printed}");
}

#[test]
fn an_empty_selector_from_the_api_is_not_printed() {
    let budget = v1::Budget { node_selector: Some(Default::default()), ..Default::default() };
    let document = v1::Document { kind: Some(v1::document::Kind::Budget(budget)) };
    assert_eq!(document_to_json(&document).unwrap(), json!({"kind": "Budget"}));
}

#[test]
fn a_mistake_is_named_with_its_place() {
    assert_refused(
        PLAN.replace("revision:", "revison:"),
        "f.yaml:11: Plan agents: daemonSets[0].rules[0].revison: unknown field; \
         did you mean revision?",
    );
    assert_refused(
        format!("{PLAN}Name: b\n"),
        "f.yaml:14: Plan agents: name: already given on line 2",
    );
    assert_refused(PLAN.replace("rack", "gpu"), "matchLabels.gpu: already given on line 10");
    assert_refused("kind: Revision\ntemplate: {a: 1, a: 2}", "template.a: already given");
    assert_refused(format!("{PLAN}{PLAN}"), "---");
    assert_refused("kind: Plann", "did you mean Plan?");
    assert_refused("kind:\u{a0}Plan\nname: a\n", "non-breaking space");
    assert_refused("name: a", "has no kind; give one of Plan, ");
    assert_refused(
        "kind: Plan\ndaemonSets: {name: a}",
        "f.yaml:2: Plan: daemonSets: expected a list",
    );
    assert_refused("kind: Budget\ndrain: {force: maybe}", "drain.force: expected true or false");
    assert_refused(PLAN.replace("\"010\"", ""), "matchLabels.rack: it has no value");
    assert_refused("# nothing\n", "holds no document");
    assert_refused(b"kind: Plan\nname: caf\xe9", "save it as UTF-8");
}

#[test]
fn nothing_matches_every_node_by_accident() {
    for selector in ["", "{}", "~", "{matchLabels: {}}", "{matchLabels: }"] {
        let budget = format!("kind: Budget\nnodeSelector: {selector}\n");
        assert_refused(budget, "f.yaml:2: Budget: nodeSelector: it is empty");
    }
    for range in ["", "''", "' '", "null"] {
        assert_refused(PLAN.replace("\"1.30\"", range), "kubeletVersion: it is empty");
    }
    for range in [">=1.34", "!=1.33", "!=1.33 <1.35"] {
        assert_refused(PLAN.replace("\"1.30\"", range), "needs quotes");
    }
    let empty_label = as_json("kind: Budget\nnodeSelector: {matchLabels: {worker: ''}}");
    assert_eq!(empty_label["nodeSelector"], json!({"matchLabels": {"worker": ""}}));
}

#[test]
fn a_kubernetes_manifest_is_pointed_elsewhere() {
    assert_refused("apiVersion: apps/v1\nkind: DaemonSet\n", "lockstep enroll");
    assert_refused("apiVersion: v1\nkind: Plan\nspec: {}\n", "no apiVersion, metadata or spec");
}

#[test]
fn bombs_are_refused() {
    let levels =
        (1..12).map(|n| format!("  a{n}: &a{n} [{}]\n", format!("*a{},", n - 1).repeat(9)));
    let aliases = format!("kind: Revision\ntemplate:\n  a0: &a0 x\n{}", levels.collect::<String>());
    assert_refused(aliases, "over 250000 keys and values");
    let (text, uses) = ("x".repeat(1 << 20), "*a,".repeat(5));
    assert_refused(
        format!("kind: Revision\ntemplate: {{a: &a {text}, b: [{uses}]}}"),
        "over 4 MiB",
    );
    assert_refused(
        format!("kind: Revision\ntemplate: {}", "{a: ".repeat(200)),
        "more than 30 deep",
    );
    assert_refused(vec![b'#'; MAX_REQUEST_BYTES + 1], "larger than 4 MiB");
}

#[test]
fn times_counts_bounds_and_targets_need_no_quotes() {
    let budget = as_json(
        "kind: Budget\ntopology: {key: zone, maxDomains: 1}\n\
         windows: [{days: [mon], start: 22:00, end: 04:00, timeZone: UTC}]",
    );
    assert_eq!(budget["topology"]["maxDomains"], 1);
    let window = json!({"days": ["mon"], "start": "22:00", "end": "04:00", "timeZone": "UTC"});
    assert_eq!(budget["windows"], json!([window]));

    let upgrade = as_json(
        "kind: NodeUpgrade\ntarget: {kubeletVersion: 1.30, reboot: true}\nrollout:\n  phases:\n  \
         - {approvals: 1, checks: [{prometheus: {max: 0.01}}, {prometheus: {max: 0}}]}",
    );
    assert_eq!(upgrade["target"], json!({"kubeletVersion": "1.30", "reboot": true}));
    let phase = &upgrade["rollout"]["phases"][0];
    assert_eq!(phase["approvals"], 1);
    let bound = |index: usize| phase["checks"][index]["prometheus"]["max"].as_f64();
    assert_eq!([bound(0), bound(1)], [Some(0.01), Some(0.0)]);
}

#[test]
fn what_is_no_number_is_refused_at_its_field() {
    let phase = |fields| format!("kind: Plan\nrollout:\n  phases:\n  - {fields}");
    for value in ["two", "-1", "1.5", "50%"] {
        let expected = "f.yaml:4: Plan: rollout.phases[0].approvals: expected a whole number";
        assert_refused(phase(format!("approvals: {value}")), expected);
    }
    for value in ["1%", "'0,01'", ".nan", "NaN"] {
        let check = phase(format!("checks: [{{prometheus: {{max: {value}}}}}]"));
        assert_refused(check, "prometheus.max: expected a number");
    }
}
