//! `probe replay`.

use std::path::PathBuf;

use anyhow::Result;
use probe_model::exchange::Mode;

use super::{
    Found,
    session::{Signals, summarise},
};
use crate::{
    recording::Recording,
    report::{Format, Report},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Made with --record; it may be gzipped
    file: PathBuf,
    /// Results go to stdout, and logs to stderr
    #[arg(long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    output: Format,
    /// Print every connection, with its path, TTLs and NAT
    #[arg(short, long, env = "PROBE_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    verbose: bool,
}

pub async fn run(arguments: Arguments) -> Result<Found> {
    let recording = Recording::open(&arguments.file)?;
    let mut report = Report::new(arguments.output, Mode::Check, arguments.verbose)?;
    report.never_skip();
    report.ready(&recording.header.ready);
    let replayed = recording.replay(arguments.verbose, |effect| report.take(effect));
    // What was found before any damage is still shown.
    report.results(&[]);
    let found = summarise(report, replayed.as_ref().copied().unwrap_or_default(), Signals::new()?).await?;
    replayed.map(|_| found)
}
