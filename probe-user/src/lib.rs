//! `probe` explains why pods time out reaching IMDS, the Kubernetes API, DNS or any other destination.
//!
//! docs/architecture.md says how the parts fit. This is a library only so that it can be fuzzed.
#![cfg_attr(
    not(all(feature = "node", target_os = "linux")),
    expect(dead_code, unused_imports, reason = "only a node uses some of what is shared")
)]

mod aws;
mod cli;
mod cluster;
mod fleet;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
#[cfg_attr(not(all(feature = "node", target_os = "linux")), path = "no_node.rs")]
mod node;
mod plan;
mod policy;
mod protocol;
mod recording;
mod remote;
mod report;
mod signals;

/// Runs the command line.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
