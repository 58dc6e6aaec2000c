//! Stands in for `node` in a build for workstations.

use anyhow::{Result, bail};

use crate::{
    cluster::Access,
    plan::{Daemon, Plan, Results, Work},
    report::ending::Found,
};

pub const IS_POSSIBLE: bool = false;

pub async fn run(plan: Plan, _: Work, access: Access, _: Results) -> Result<Found> {
    serve(plan, access).await
}

pub async fn daemon(plan: Plan, access: Access, _: Daemon) -> Result<Found> {
    serve(plan, access).await
}

pub async fn serve(_: Plan, _: Access) -> Result<Found> {
    bail!(
        "this build cannot examine the machine that it runs on; name others with --ssh, --node or --all-nodes"
    )
}
