//! `probe diff`.

use std::path::{Path, PathBuf};

use anyhow::Result;

use super::{Found, print};
use crate::{
    recording::{Detail, Source},
    report::{
        Format,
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
    #[arg(short, long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    output: Format,
}

pub fn run(arguments: &Arguments) -> Result<Found> {
    let (good, bad) = (side(&arguments.good)?, side(&arguments.bad)?);
    let comparison = Comparison::new(&good, &bad);
    print(&if arguments.output == Format::Json { comparison.json() } else { comparison.text() })?;
    Ok(comparison.finds_something())
}

fn side(path: &Path) -> Result<Side> {
    let recording = Source::new(path.to_owned())?.open()?;
    let mut side = Side::new(&recording.header);
    let replayed = recording.replay(Detail::default(), |heard| side.take(heard))?;
    anyhow::ensure!(
        replayed.next.is_none(),
        "{} holds several recordings; `diff` takes one for each node",
        path.display()
    );
    Ok(side)
}
