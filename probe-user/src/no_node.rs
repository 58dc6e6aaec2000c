//! Stands in for `node` in a build for workstations.

use anyhow::{Result, bail};

use crate::cli::Found;

pub use self::{refuse as check, refuse as daemon, refuse as trace};

pub const IS_POSSIBLE: bool = false;

pub async fn refuse<Arguments>(_: Arguments) -> Result<Found> {
    bail!(
        "this build cannot examine the machine that it runs on; name others with --ssh, --node or --all-nodes"
    )
}
