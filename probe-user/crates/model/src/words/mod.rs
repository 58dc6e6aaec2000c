//! All the words of findings. They stand here once, and feed the output, `probe explain` and the docs.
//!
//! Only this module can make a [`Sentence`], so a rule gives values and never writes prose. A sentence about
//! something that the kernel decided takes that decision as its argument, so it cannot be said without it.

mod catalog;
mod causes;
mod decisions;
mod drop_reasons;
mod error_strings;
mod origins;
mod paths;
pub mod say;

use std::fmt;

use serde::Serialize;

pub use self::{
    catalog::Text,
    causes::{Cause, Fault, fault},
    decisions::route_listing,
    drop_reasons::{DropReason, drop_reason},
    error_strings::{KNOWN_ERRORS, KnownError},
    origins::Origin,
};

/// A line of proof or advice.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Sentence(String);

impl fmt::Display for Sentence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl Sentence {
    /// The same, with the server's pod called by its name.
    pub fn naming_server(self, pod: Option<&str>) -> Self {
        pod.map_or(self.clone(), |pod| {
            Self(self.0.replace(&format!("the {}", crate::path::Zone::Server.noun()), pod))
        })
    }
}
