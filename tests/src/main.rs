//! The sealed lab: runs the end-to-end tests and the demo against the `probe` that lies beside it.

mod demo;
mod lab;
mod scenarios;
mod seal;

use std::process::{ExitCode, Stdio};

use anyhow::{Context, Result};
use clap::Parser;
use libtest_mimic::{Arguments, Trial};

use crate::{lab::clients, scenarios::Case};

#[derive(Parser)]
enum Command {
    /// Show three failures and their explanations
    Demo,
    /// Run the scenarios, each in a lab of its own
    Test {
        /// Only those whose names contain this
        filter: Option<String>,
    },
    /// Process 1 of a sealed lab
    #[command(hide = true)]
    Sealed { name: String },
    /// One request, from the namespace that this process is in
    #[command(hide = true)]
    Client(clients::Request),
}

fn main() -> Result<ExitCode> {
    match Command::parse() {
        Command::Demo => {
            for name in demo::NAMES {
                anyhow::ensure!(seal::command(name)?.status()?.success(), "the demo failed");
            }
        }
        Command::Test { filter } => return Ok(test(scenarios::cases(), filter)),
        Command::Sealed { name } => {
            let proof = seal::prove()?;
            match scenarios::cases().into_iter().find(|case| case.name == name) {
                Some(case) => case.run(proof)?,
                None => demo::show(&name, proof)?,
            }
        }
        Command::Client(request) => return Ok(clients::main(&request)),
    }
    Ok(ExitCode::SUCCESS)
}

fn test(cases: Vec<Case>, filter: Option<String>) -> ExitCode {
    // The scenarios mostly wait, but a machine with no time to spare makes healthy clients time out.
    let threads = std::thread::available_parallelism().map_or(2, |cores| (cores.get() * 3 / 2).min(8));
    let trials = cases.into_iter().map(|case| {
        Trial::test(case.name.clone(), move || {
            Ok(run_sealed(&case.name).map_err(|error| format!("{error:#}"))?)
        })
    });
    libtest_mimic::run(
        &Arguments { filter, test_threads: Some(threads), ..Arguments::default() },
        trials.collect(),
    )
    .exit_code()
}

fn run_sealed(name: &str) -> Result<()> {
    let output = seal::command(name)?.stdin(Stdio::null()).output().context("cannot run unshare")?;
    anyhow::ensure!(
        output.status.success(),
        "{}{}",
        String::from_utf8_lossy(&output.stdout),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
