//! The `lockstep` binary.

use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use lockstep::{cli, serve, uninstall};

// Reading objects and making passes are mostly small allocations.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Keeps Kubernetes node upgrades and daemon upgrades in step
#[derive(Parser)]
#[command(version, max_term_width = 100, after_help = cli::OVERVIEW)]
struct Lockstep {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    connection: cli::Connection,
}

#[derive(Subcommand)]
enum Command {
    /// Upgrade a throwaway cluster and its log agent in lockstep, on this machine
    #[cfg(feature = "sandbox")]
    Demo(lockstep::demo::Args),
    /// Run the service
    #[command(after_help = "\
Examples:
  lockstep serve
  lockstep serve --database-url postgres://lockstep@db/lockstep --context staging --context prod")]
    Serve(Box<serve::Args>),
    #[command(flatten)]
    Client(cli::Command),
    /// Give every DaemonSet back and remove the webhooks, with only a kubeconfig
    #[command(after_help = "Example:\n  lockstep uninstall --kubeconfig prod.yaml --dry-run")]
    Uninstall(uninstall::Args),
    #[command(flatten)]
    Local(cli::Local),
}

/// The command line, in which a command that calls no service doesn't offer the flags that it refuses.
fn interface() -> clap::Command {
    let all = Lockstep::command();
    let hidden: Vec<_> = all.get_arguments().map(|flag| flag.clone().hide(true)).collect();
    all.mut_subcommands(|command| {
        if cli::Command::has_subcommand(command.get_name()) {
            command
        } else {
            command.args(&hidden)
        }
    })
}

#[tokio::main]
async fn main() -> ExitCode {
    // This fails only if a provider is installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let Lockstep { command, connection } =
        Lockstep::from_arg_matches(&interface().get_matches()).unwrap_or_else(|error| error.exit());
    cli::report(match command {
        Command::Client(command) => command.run(connection).await,
        _ if connection.is_given() => Err(cli::Connection::misplaced()),
        #[cfg(feature = "sandbox")]
        Command::Demo(args) => lockstep::demo::run(args).await.map_err(Into::into),
        Command::Local(command) => command.run(Lockstep::command()),
        Command::Serve(args) => serve::run(*args).await.map_err(Into::into),
        Command::Uninstall(args) => uninstall::run(args).await.map_err(Into::into),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words of each `lockstep` command in a help text, up to where the shell takes over.
    fn examples(help: &str) -> impl Iterator<Item = Vec<&str>> {
        let lines = help.lines().filter(|line| line.starts_with("  "));
        lines
            .flat_map(|line| line.split("lockstep ").skip(1).filter(|rest| !rest.starts_with('-')))
            .map(|rest| {
                let command = rest.split("  ").next().unwrap().split(['|', '&', ';', ')']).next();
                let command = command.unwrap().split(" > ").next().unwrap();
                let parts = command.split(['\'', '"']).enumerate();
                let words = parts.flat_map(|(at, part)| match at % 2 {
                    0 => part.split_whitespace().collect(),
                    _ => vec![part],
                });
                ["lockstep"].into_iter().chain(words).collect()
            })
    }

    #[test]
    fn only_commands_that_call_a_service_offer_its_flags() {
        for (name, is_offered) in [("status", true), ("serve", false), ("uninstall", false)] {
            let help = interface().try_get_matches_from(["lockstep", name, "--help"]).unwrap_err();
            assert_eq!(help.to_string().contains("--server"), is_offered, "{help}");
            // The others still read them, in order to refuse them with a reason.
            let given = interface().get_matches_from(["lockstep", name, "--cluster", "prod"]);
            assert!(Lockstep::from_arg_matches(&given).unwrap().connection.is_given());
        }
    }

    #[test]
    fn every_command_has_examples_and_they_parse() {
        let mut commands = vec![Lockstep::command()];
        while let Some(command) = commands.pop() {
            let help = command.get_after_help().map_or_default(ToString::to_string);
            let is_of_it = |example: Vec<&str>| example.contains(&command.get_name());
            assert!(examples(&help).any(is_of_it), "{} has no example", command.get_name());
            for example in examples(&help) {
                let parsed = Lockstep::try_parse_from(&example);
                assert_eq!(parsed.err().map(|error| error.to_string()), None, "{example:?}");
            }
            commands.extend(command.get_subcommands().cloned());
        }
    }
}
