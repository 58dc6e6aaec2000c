//! `probe explain`.

use anyhow::{Result, bail};

use super::{Found, print};
use crate::report::explain;

#[derive(clap::Args)]
pub struct Arguments {
    /// An id such as imds-hop-limit, an Event's reason, an outcome, or an error message from a log
    text: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result<Found> {
    let text = arguments.text.join(" ");
    match (!text.is_empty()).then_some(text.as_str()).map(|id| (id, explain::one(id))) {
        None => print(&explain::list())?,
        Some((_, Ok(text))) => print(&text)?,
        Some((id, Err(similar))) if similar.is_empty() => {
            bail!("`{id}` is not known; `probe explain` lists the ids")
        }
        Some((id, Err(similar))) => bail!("`{id}` is not known; did you mean {}?", similar.join(" or ")),
    }
    Ok(false)
}
