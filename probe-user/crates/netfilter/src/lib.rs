//! Works out what netfilter rules do with a packet, without inserting trace rules.
//!
//! Both backends are read into one form. Every test has three answers: match, no match and unknown.
//! Where it is unknown both ways are followed, so the result is the set of all possible endings.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "only this workspace uses it, and most names explain themselves")]

pub mod chains;
pub mod decode;
mod describe;
pub mod edits;
mod fields;
#[cfg(any(test, feature = "fuzz"))]
mod fixed;
#[cfg(feature = "fuzz")]
pub mod fuzz;
pub mod kube_proxy;
mod listing;
mod mark;
pub mod packet;
mod registers;
pub mod rule;
mod sets;
#[cfg(test)]
mod tests;
pub mod walk;
