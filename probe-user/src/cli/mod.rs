//! The command line: one file per command, with wiring only.

pub mod check;
pub mod cluster;
mod completions;
pub mod cues;
pub mod daemon;
mod diff;
pub mod ending;
mod explain;
mod findings;
pub mod flags;
pub mod remote;
mod replay;
pub mod spec;
pub mod targets;
pub mod trace;

use std::{ffi::OsString, io::Write, path::Path, process::ExitCode};

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser, parser::ValueSource};
use probe_model::text::printable;
use tracing_subscriber::{
    filter::{LevelFilter, Targets},
    layer::SubscriberExt,
    util::SubscriberInitExt,
};

use crate::report::layout::paragraph;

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
    /// Diagnose recordings again, anywhere, without root. Those of several nodes are joined
    Replay(replay::Arguments),
    /// Compare the recordings of a node that works and one that fails
    Diff(diff::Arguments),
    /// Explain a cause, an origin or an error message, or list them all
    Explain(explain::Arguments),
    /// Print a shell's completion script
    Completions(completions::Arguments),
}

/// Whether something was found.
pub type Found = bool;

/// How probe was called.
pub struct Invocation {
    /// As `kubectl probe`.
    pub is_plugin: bool,
    /// The flags that mean the same on another machine, also those that came from the environment.
    pub portable_flags: Vec<String>,
}

pub fn main() -> ExitCode {
    forget_empty_variables();
    let outcome = arguments().map(parse).and_then(|(command, invocation)| {
        start_logging(matches!(&command, Command::Daemon(arguments) if arguments.logs_json()));
        run(command, &invocation)
    });
    match outcome {
        Ok(found) => ExitCode::from(u8::from(found)),
        Err(error) => {
            // With stderr closed, the status is all that is left.
            _ = write!(std::io::stderr(), "{}", paragraph("probe: ", &printable(&format!("{error:#}"))));
            ExitCode::from(2)
        }
    }
}

/// A manifest or a unit file often sets a variable to nothing to mean "not set".
fn forget_empty_variables() {
    for (name, value) in std::env::vars_os() {
        if value.is_empty()
            && name.to_str().is_some_and(|name| name.starts_with("PROBE_") && !name.contains('='))
        {
            // SAFETY: this is the first thing that the program does, so there is no other thread.
            unsafe { std::env::remove_var(name) };
        }
    }
}

/// Those of `probe agent`, which a workstation starts, come from stdin.
fn arguments() -> Result<Vec<OsString>> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    if arguments.get(1).is_some_and(|verb| verb == "agent") {
        arguments.splice(1.., cues::listen()?.into_iter().map(OsString::from));
    }
    Ok(arguments)
}

fn portable_flags(definition: &clap::Command, matches: &ArgMatches) -> Option<Vec<String>> {
    const PORTABLE: [&str; 9] =
        ["imds", "api", "dns", "pod-identity", "target", "timeout", "expect", "resolve", "host-root"];
    let (verb, matches) = matches.subcommand()?;
    let mut flags = Vec::new();
    for flag in definition.find_subcommand(verb)?.get_arguments() {
        let (id, Some(name)) =
            (flag.get_id().as_str(), flag.get_long().filter(|name| PORTABLE.contains(name)))
        else {
            continue;
        };
        if matches.value_source(id) != Some(ValueSource::DefaultValue) {
            flags.extend(
                matches
                    .get_raw(id)
                    .into_iter()
                    .flatten()
                    .map(|value| format!("--{name}={}", value.display())),
            );
        }
    }
    Some(flags)
}

/// One line about the environment reads better than a note on every flag.
fn parse(arguments: Vec<OsString>) -> (Command, Invocation) {
    let is_plugin =
        arguments.first().is_some_and(|path| Path::new(path).file_name() == Some("kubectl-probe".as_ref()));
    let definition = Command::command().mut_subcommands(|command| {
        let flag =
            command.get_arguments().find_map(|flag| Some((flag.get_long()?, flag.get_env()?.display())));
        match flag.map(|(flag, name)| {
            format!("A flag that names no machine is also an environment variable: --{flag} is {name}.")
        }) {
            Some(help) => command.mut_args(|flag| flag.hide_env(true)).after_help(help),
            None => command,
        }
    });
    let mut definition = if is_plugin { definition.bin_name("kubectl probe") } else { definition };
    let parsed = definition.try_get_matches_from_mut(arguments).and_then(|matches| {
        let invocation = Invocation {
            is_plugin,
            portable_flags: portable_flags(&definition, &matches).unwrap_or_default(),
        };
        Ok((Command::from_arg_matches(&matches)?, invocation))
    });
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

fn run(command: Command, invocation: &Invocation) -> Result<Found> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let found = runtime.block_on(async {
        match command {
            Command::Trace(arguments) => trace::run(arguments, invocation).await,
            Command::Check(arguments) => check::run(arguments, invocation).await,
            Command::Daemon(arguments) => {
                arguments.flags.targets.validate(&arguments.flags.expect)?;
                arguments.flags.require_whole_pod_name()?;
                crate::node::daemon(arguments).await
            }
            Command::Findings(arguments) => findings::run(arguments).await,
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
