//! All the words of findings. They stand here once, and feed the output, `probe explain` and the docs.
//!
//! Only this module can make a [`Sentence`], so a rule gives values and never writes prose.

mod catalog;
mod causes;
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
    drop_reasons::{DropReason, drop_reason},
    error_strings::ERROR_STRINGS,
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
