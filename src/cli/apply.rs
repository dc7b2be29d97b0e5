//! `apply`.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::PathBuf,
};

use lockstep_proto::{MAX_REQUEST_BYTES, v1};
use prost::Message;
use tonic_types::StatusExt;

use super::{
    Failure, Result,
    files::{self, Source},
    output,
    session::{Session, request_id},
    words,
};

/// The arguments of `apply`.
#[derive(Debug, clap::Args)]
#[command(after_help = "\
Examples:
  lockstep apply -f plan.yaml --dry-run
  lockstep apply -f plan.yaml -f budgets.yaml && lockstep wait agents
  lockstep get plan agents -o yaml | sed s/1.28/1.29/ | lockstep apply -f -")]
pub struct Apply {
    /// A YAML or JSON file, or - for standard input. Repeatable
    #[arg(short = 'f', long = "filename", value_name = "FILE", required = true)]
    files: Vec<PathBuf>,
    /// Print which nodes would change, and to what, but store nothing
    #[arg(long)]
    dry_run: bool,
}

impl Apply {
    pub(super) async fn run(self, session: Session) -> Result {
        let mut sources = Vec::new();
        for file in &self.files {
            sources.extend(files::read(file)?);
        }
        let request = v1::ApplyRequest {
            cluster: session.cluster(),
            request_id: request_id(),
            documents: sources.iter().map(|source| source.document.clone()).collect(),
            validate_only: self.dry_run,
        };
        if request.encoded_len() > MAX_REQUEST_BYTES {
            let limit = MAX_REQUEST_BYTES >> 20;
            return Err(Failure::new(format!("the documents come to more than {limit} MiB"))
                .with(["Apply them a few at a time."]));
        }
        let reply = session.call(request, async |api, r| api.config().apply(r).await).await;
        let reply = reply.map_err(|failure| locate(failure, &sources))?;

        output::warn(&reply.warnings);
        let suffix = if self.dry_run { " (dry run)" } else { "" };
        output::print(reply.results.iter().map(|applied| outcome(applied) + suffix))?;
        if self.dry_run && reply.changes.len() > words::FEW {
            output::print(each_change(&reply.changes))?;
        }
        if self.dry_run || !reply.changes.is_empty() {
            output::print(changes(&reply.changes, if self.dry_run { "would" } else { "will" }))?;
        }
        Ok(())
    }
}

/// What became of a document.
pub(super) fn outcome(applied: &v1::Applied) -> String {
    let (kind, outcome) = (words::lowercase(applied.kind()), words::lowercase(applied.outcome()));
    match applied.version {
        0 => format!("{kind}/{} {outcome}", applied.name),
        version => format!("{kind}/{} {outcome}, version {version}", applied.name),
    }
}

/// One row for each pod.
fn each_change(changes: &[v1::PodChange]) -> Vec<String> {
    let rows =
        changes.iter().map(|it| [&it.node, &it.daemon_set, &it.from_revision, &it.to_revision]);
    let rows = BTreeSet::from_iter(rows).into_iter().map(|row| row.map(String::clone).to_vec());
    [String::new()]
        .into_iter()
        .chain(output::table(&["NODE", "DAEMONSET", "FROM", "TO"], rows))
        .collect()
}

/// One row for each distinct change, however many nodes it is made on.
fn changes(changes: &[v1::PodChange], verb: &str) -> Vec<String> {
    if changes.is_empty() {
        return vec![format!("No pod {verb} be replaced.")];
    }
    let mut groups = BTreeMap::<_, Vec<&str>>::new();
    for change in changes {
        let v1::PodChange { node, daemon_set, rule, from_revision, to_revision, .. } = change;
        let how = match change.method_reason.as_str() {
            "" => change.method.clone(),
            why => format!("{} ({why})", change.method),
        };
        let key = [daemon_set, rule, from_revision, to_revision, &change.to_images.join(","), &how];
        groups.entry(key.map(String::clone)).or_default().push(node);
    }
    let rows = groups.into_iter().map(|(key, mut nodes)| {
        nodes.sort_unstable();
        [&key[..], &[nodes.len().to_string(), words::some_of(&nodes, nodes.len())]].concat()
    });
    let nodes: BTreeSet<_> = changes.iter().map(|change| &change.node).collect();
    let (pods, nodes) = (words::count(changes.len(), "pod"), words::count(nodes.len(), "node"));
    let mut lines = vec![String::new(), format!("{pods} on {nodes} {verb} be replaced:")];
    lines.extend(output::table(
        &["DAEMONSET", "RULE", "FROM", "TO", "IMAGES", "HOW", "PODS", "NODES"],
        rows,
    ));
    lines
}

/// Restates the service's complaints about fields in terms of the user's files.
fn locate(failure: Failure, sources: &[Source]) -> Failure {
    let Some(request) = failure.status().and_then(StatusExt::get_details_bad_request) else {
        return failure;
    };
    let located = request.field_violations.iter().map(|violation| {
        let (index, path) = violation.field.strip_prefix("documents[")?.split_once(']')?;
        let source = sources.get(index.parse::<usize>().ok()?)?;
        Some(source.complaint(path.trim_start_matches('.'), &violation.description))
    });
    match located.collect::<Option<Vec<_>>>().as_deref() {
        None | Some([]) => failure,
        Some([only]) => Failure::new(only),
        Some(all) => Failure::new(format!("{} problems; nothing was applied", all.len())).with(all),
    }
}

#[cfg(test)]
mod tests {
    use tonic::{Code, Status};
    use tonic_types::ErrorDetails;

    use super::*;

    #[test]
    fn five_thousand_changes_fit_in_a_few_lines() {
        let change = |n: usize| v1::PodChange {
            method: "Recreate".into(),
            method_reason: String::new(),
            node: format!("n{n:04}"),
            daemon_set: "logging/agent".into(),
            rule: if n < 4999 { "new" } else { "edge" }.into(),
            from_revision: "a".into(),
            to_revision: "b".into(),
            to_images: vec!["agent:2".into()],
        };
        assert_eq!(
            changes(&(0..5000).map(change).collect::<Vec<_>>(), "would")[1..],
            [
                "5000 pods on 5000 nodes would be replaced:",
                "DAEMONSET       RULE   FROM   TO   IMAGES    HOW        PODS   NODES",
                "logging/agent   edge   a      b    agent:2   Recreate   1      n4999",
                "logging/agent   new    a      b    agent:2   Recreate   4999   \
                 n0000, n0001, n0002, n0003, n0004 and 4994 more",
            ]
        );
    }

    #[test]
    fn a_complaint_of_the_service_names_the_file_and_line() {
        let text = "kind: Budget\n---\nkind: Plan\nname: p\ndaemonSets:\n- rules:\n  - name: r\n";
        let sources = files::parse("a.yaml", text.as_bytes()).unwrap();
        let field = "documents[1].daemonSets[0].rules[0].revision";
        let details = ErrorDetails::with_bad_request_violation(field, "is required");
        let status = Status::with_error_details(Code::InvalidArgument, "bad", details);
        assert_eq!(
            locate(status.into(), &sources).to_string(),
            "a.yaml:7: Plan p: daemonSets[0].rules[0].revision: is required"
        );
    }
}
