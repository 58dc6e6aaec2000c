//! The command line: one file per command, with wiring only.

mod check;
mod explain;
mod session;
mod targets;
mod trace;

use std::{io::Write, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use tracing_subscriber::filter::LevelFilter;

use crate::{model::text::printable, report::layout::paragraph};

/// Explains why pods time out reaching IMDS, the Kubernetes API or cluster DNS: which pod, where the
/// packet died, why, and how to fix it.
#[derive(Parser)]
#[command(
    name = "probe",
    version,
    after_help = "Exit status: 0 nothing wrong, 1 something found, 2 could not run."
)]
enum Command {
    /// Watch passively, and print each failure as it is understood
    Trace(trace::Arguments),
    /// Ask every target from the host and from every pod, and finish
    Check(check::Arguments),
    /// Print the long text of a cause, or list them all
    Explain(explain::Arguments),
}

/// Whether something was found.
type Found = bool;

pub fn main() -> ExitCode {
    let command = Command::parse();
    let level =
        std::env::var("PROBE_LOG").ok().and_then(|level| level.parse().ok()).unwrap_or(LevelFilter::INFO);
    tracing_subscriber::fmt()
        .with_writer(std::io::stderr)
        .with_max_level(level)
        .with_target(false)
        .without_time()
        .log_internal_errors(false)
        .init();
    match run(command) {
        Ok(found) => ExitCode::from(u8::from(found)),
        Err(error) => {
            // With stderr closed, the status is all that is left.
            _ = write!(std::io::stderr(), "{}", paragraph("probe: ", &printable(&format!("{error:#}"))));
            ExitCode::from(2)
        }
    }
}

fn run(command: Command) -> Result<Found> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let found = runtime.block_on(async {
        match command {
            Command::Trace(arguments) => trace::run(arguments).await,
            Command::Check(arguments) => check::run(arguments).await,
            Command::Explain(arguments) => explain::run(&arguments),
        }
    });
    runtime.shutdown_background();
    found
}

/// A reader that stops early, such as `head`, is no error.
fn print(text: &str) -> Result<()> {
    match std::io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => {
            Err(anyhow::Error::new(error).context("cannot write to stdout"))
        }
        _ => Ok(()),
    }
}
