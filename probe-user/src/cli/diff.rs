//! `probe diff`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use probe_model::exchange::Effect;

use super::{Found, print};
use crate::{
    recording::Recording,
    report::{
        Format, Tally,
        diff::{Comparison, Side},
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// A recording from the node that works
    good: PathBuf,
    /// A recording from the node that fails
    bad: PathBuf,
    /// Results go to stdout, and logs to stderr
    #[arg(long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    output: Format,
}

pub fn run(arguments: &Arguments) -> Result<Found> {
    let (good, bad) = (side(&arguments.good)?, side(&arguments.bad)?);
    let comparison = Comparison::new(&good, &bad);
    print(&if arguments.output == Format::Json { comparison.json() } else { comparison.text() })?;
    Ok(comparison.finds_something())
}

fn side(path: &Path) -> Result<Side> {
    let recording = Recording::open(path)?;
    let mut side = Side { facts: recording.header.snapshot.clone(), tally: Tally::default() };
    side.tally.expect_targets(&recording.header.ready.targets);
    recording.replay(false, |effect| {
        side.tally.count(effect);
        if let Effect::TokenTtl(ttl) = effect {
            side.facts.insert("IMDS hop limit".to_owned(), ttl.to_string());
        }
    })?;
    Ok(side)
}
