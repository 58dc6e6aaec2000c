//! `probe` explains why pods time out reaching IMDS, the Kubernetes API or cluster DNS.
//!
//! docs/architecture.md says how the parts fit.

mod catalog;
mod check;
mod cli;
mod cluster;
mod diagnosis;
mod driver;
mod engine;
mod kernel;
mod model;
mod node;
mod recording;
mod report;

fn main() -> std::process::ExitCode {
    cli::main()
}
