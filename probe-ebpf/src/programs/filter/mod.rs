//! Decides what concerns a target. It uses `read`.

pub mod clients;
pub mod datagrams;
pub mod quotas;
pub mod ranges;
pub mod rewrites;
pub mod targets;
pub mod unwatched;
