//! `probe explain`.

use anyhow::{Result, bail};

use super::{Found, print};
use crate::report::explain;

#[derive(clap::Args)]
pub struct Arguments {
    /// Such as imds-hop-limit
    id: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result<Found> {
    match arguments.id.as_deref().map(|id| (id, explain::one(id))) {
        None => print(&explain::list())?,
        Some((_, Ok(text))) => print(&text)?,
        Some((id, Err(similar))) if similar.is_empty() => {
            bail!("`{id}` is not known; `probe explain` lists the ids")
        }
        Some((id, Err(similar))) => bail!("`{id}` is not known; did you mean {}?", similar.join(" or ")),
    }
    Ok(false)
}
