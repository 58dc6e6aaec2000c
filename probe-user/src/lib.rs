//! `probe` explains why pods time out reaching IMDS, the Kubernetes API or cluster DNS.
//!
//! docs/architecture.md says how the parts fit. This is a library only so that it can be fuzzed.

mod check;
mod cli;
mod cluster;
mod driver;
#[cfg(any(test, feature = "fuzz"))]
pub mod fuzz;
mod recording;
mod report;

/// Runs the command line.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
