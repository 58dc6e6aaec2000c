//! The command line: one file per command, with wiring only.

mod agent;
mod check;
mod cluster;
mod completions;
mod daemon;
mod diff;
mod explain;
mod findings;
mod flags;
mod policy;
mod remote;
mod replay;
mod targets;
mod trace;

use std::{ffi::OsString, io::Write, path::Path, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, FromArgMatches, Parser};
use probe_model::text::printable;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::report::{ending::Found, layout::paragraph};

/// Explains why pods time out reaching IMDS, the Kubernetes API, DNS or any other destination: which pod, where
/// the packet died, why, and how to fix it.
#[derive(Parser)]
#[command(
    name = "probe",
    version,
    max_term_width = 100,
    after_help = "Exit status: 0 nothing wrong, 1 something found, 2 could not run."
)]
enum Command {
    /// Watch passively, and print each failure as it is understood
    Trace(trace::Arguments),
    /// Ask every target from the host and from every pod, and finish
    Check(check::Arguments),
    /// Watch for good, and serve metrics
    Daemon(daemon::Arguments),
    /// Show what the daemons of a cluster have found of late
    Findings(findings::Arguments),
    /// Ask whether NetworkPolicies allow a request, of the API or of manifests, with no traffic
    Policy(policy::Arguments),
    /// Diagnose recordings again, anywhere, without root. Those of several nodes are joined
    Replay(replay::Arguments),
    /// Compare the recordings of a node that works and one that fails
    Diff(diff::Arguments),
    /// Explain a cause, an origin or an error message, or list them all
    Explain(explain::Arguments),
    /// Print a shell's completion script
    Completions(completions::Arguments),
    /// A workstation's probe runs this on the node
    #[command(hide = true)]
    Agent(agent::Arguments),
}

pub fn main() -> ExitCode {
    tidy_environment();
    let (command, is_plugin) = parse(std::env::args_os().collect());
    start_logging(matches!(&command, Command::Daemon(arguments) if arguments.logs_json()));
    match run(command, is_plugin) {
        Ok(found) => ExitCode::from(u8::from(found)),
        Err(error) => {
            // With stderr closed, the status is all that is left.
            _ = write!(std::io::stderr(), "{}", paragraph("probe: ", &printable(&format!("{error:#}"))));
            ExitCode::from(2)
        }
    }
}

fn tidy_environment() {
    for (name, value) in std::env::vars_os() {
        let (Some(name), Some(value)) = (name.to_str().filter(|name| !name.contains('=')), value.to_str())
        else {
            continue;
        };
        // A manifest or a unit file often sets a variable to nothing to mean "not set".
        if value.is_empty() && name.starts_with("PROBE_") {
            // SAFETY: this is the first thing that the program does, so there is no other thread.
            unsafe { std::env::remove_var(name) };
        } else if name.eq_ignore_ascii_case("NO_PROXY") {
            // SAFETY: as above.
            unsafe { std::env::set_var(name, crate::cluster::without_empty_items(value)) };
        }
    }
}

/// Also says whether probe was called as `kubectl probe`.
fn parse(arguments: Vec<OsString>) -> (Command, bool) {
    let is_plugin =
        arguments.first().is_some_and(|path| Path::new(path).file_name() == Some("kubectl-probe".as_ref()));
    // One line about the environment reads better than a note on every flag.
    let definition = Command::command().mut_subcommands(|command| {
        let flag =
            command.get_arguments().find_map(|flag| Some((flag.get_long()?, flag.get_env()?.display())));
        match flag.map(|(flag, name)| {
            format!("A flag is also an environment variable, unless it names a machine or is --aws: --{flag} is {name}.")
        }) {
            Some(help) => command.mut_args(|flag| flag.hide_env(true)).after_help(help),
            None => command,
        }
    });
    let mut definition = if is_plugin { definition.bin_name("kubectl probe") } else { definition };
    let parsed = definition
        .try_get_matches_from_mut(arguments)
        .and_then(|matches| Ok((Command::from_arg_matches(&matches)?, is_plugin)));
    parsed.unwrap_or_else(|error| {
        // Help that could not be written is a failure too.
        let is_unwritten = error.print().is_err_and(|error| error.kind() != std::io::ErrorKind::BrokenPipe);
        std::process::exit(if is_unwritten { 2 } else { error.exit_code() })
    })
}

fn start_logging(json: bool) {
    let level =
        std::env::var("PROBE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    // The Kubernetes client logs each failed request, and whole answers. We say what matters once.
    let filter = Targets::new().with_default(level).with_target("kube_client", LevelFilter::OFF);
    let logs = tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .log_internal_errors(false);
    if json {
        logs.json().finish().with(filter).init()
    } else {
        logs.without_time().finish().with(filter).init()
    }
}

fn run(command: Command, is_plugin: bool) -> Result<Found> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let found = runtime.block_on(async {
        match command {
            Command::Trace(arguments) => trace::run(arguments, is_plugin).await,
            Command::Check(arguments) => check::run(arguments, is_plugin).await,
            Command::Daemon(arguments) => daemon::run(arguments).await,
            Command::Agent(arguments) => agent::run(arguments).await,
            Command::Findings(arguments) => findings::run(arguments).await,
            Command::Policy(arguments) => policy::run(arguments).await,
            Command::Replay(arguments) => replay::run(arguments).await,
            Command::Diff(arguments) => diff::run(&arguments),
            Command::Explain(arguments) => explain::run(&arguments),
            Command::Completions(arguments) => completions::run(&arguments),
        }
    });
    runtime.shutdown_background();
    found
}

/// A reader that stops early, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to stdout"))
        }
        _ => Ok(()),
    }
}
