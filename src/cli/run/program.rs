//! The command line that is run for each node.

use std::{env, os::unix::fs::PermissionsExt, path::Path};

use lockstep_proto::v1;
use tokio::process::Command;

use crate::cli::{Failure, Result};

const PLACEHOLDER: &str = "{node}";

pub(super) struct Program {
    name: String,
    arguments: Vec<String>,
}

impl Program {
    /// Checks that the program exists, so that a typo drains no node and fails no upgrade.
    pub fn find(mut words: Vec<String>) -> Result<Self> {
        let arguments = words.split_off(words.len().min(1));
        let name = words.pop().unwrap_or_default();
        let exists = match env::var_os("PATH") {
            _ if name.contains(PLACEHOLDER) && name.contains('/') => true,
            _ if name.contains('/') => is_executable(Path::new(&name)),
            Some(path) => env::split_paths(&path).any(|dir| is_executable(&dir.join(&name))),
            None => true,
        };
        if exists {
            return Ok(Self { name, arguments });
        }
        let hint = if name.contains(' ') {
            "No shell reads it, so give the program and each argument as a word of its own."
        } else {
            "Check its name, its permissions and PATH."
        };
        Err(Failure::usage(format!("there is no program {name:?} to run; nothing was claimed"))
            .with([hint]))
    }

    /// The command for the node of `claim`.
    pub fn command(&self, claim: &v1::Claim) -> Command {
        // Our allocator turns huge pages off, and the command would inherit that.
        #[cfg(target_os = "linux")]
        let _ = nix::sys::prctl::set_thp_disable(false);
        let fill = |word: &String| word.replace(PLACEHOLDER, &claim.node);
        let mut command = Command::new(fill(&self.name));
        command.args(self.arguments.iter().map(fill));
        command.env("LOCKSTEP_NODE", &claim.node).env("LOCKSTEP_CLAIM", &claim.id);
        command
    }
}

fn is_executable(path: &Path) -> bool {
    path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}
