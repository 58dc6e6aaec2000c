//! Reads packets, sockets and tasks out of the kernel. It decides nothing.

pub mod config;
pub mod conntrack;
mod fragments;
pub mod headers;
pub mod kernel;
mod parse;
pub mod seen;
pub mod socket;
pub mod task;
pub mod verifier;
