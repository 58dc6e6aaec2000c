//! The commands that examine the machine that they run on. Only this module needs Linux.

mod check;
mod daemon;
mod driver;
mod excerpts;
mod link;
mod machine;
mod session;
mod survey;
mod trace;

use anyhow::Result;

pub use self::daemon::run as daemon;
use self::{link::Link, session::Recipient};
use crate::{
    cluster::Access,
    plan::{Plan, Results, Work},
    report::ending::Found,
};

pub const IS_POSSIBLE: bool = true;

pub async fn run(plan: Plan, work: Work, access: Access, results: Results) -> Result<Found> {
    carry_out(plan, work, access, Recipient::User(results)).await
}

/// Does what a workstation asks. `settings` fill in what that leaves open.
pub async fn serve(settings: Plan, access: Access) -> Result<Found> {
    let (link, plan, work) = Link::accept()?;
    let result = carry_out(plan.or(settings), work, access, Recipient::Workstation(link.clone())).await;
    link.end(result.err().map(|error| format!("{error:#}"))).await;
    Ok(false)
}

async fn carry_out(plan: Plan, work: Work, access: Access, recipient: Recipient) -> Result<Found> {
    match work {
        Work::Trace(duration) => trace::run(plan, duration, access, recipient).await,
        Work::Check(names) => check::run(plan, &names, access, recipient).await,
    }
}
