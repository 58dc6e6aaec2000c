//! The plain data that crosses between probe's crates, and the words for it. Nothing here does I/O or reads a clock.

#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "only this workspace uses it, and most names explain themselves")]

pub mod cluster;
pub mod counts;
pub mod dataplane;
pub mod diagnosis;
pub mod digest;
pub mod ec2;
pub mod errno;
pub mod event;
pub mod exchange;
pub mod expectation;
pub mod finding;
pub mod host;
pub mod journal;
pub mod lookup;
pub mod network;
pub mod node;
pub mod opening;
pub mod passage;
pub mod path;
pub mod recording;
pub mod step;
pub mod target;
pub mod text;
pub mod time;
pub mod timing;
pub mod trail;
pub mod words;
