//! The sealed lab: runs the end-to-end tests and the demo against the `probe` that lies beside it.

mod bench;
mod demo;
mod guest;
mod lab;
mod recordings;
mod scenarios;
mod seal;
mod watchdog;

use std::{
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::Parser;
use libtest_mimic::{Arguments, Trial};

use crate::{lab::clients, scenarios::Case};

#[derive(Parser)]
enum Command {
    /// Show four failures and their explanations
    Demo,
    /// Run the scenarios, each in a lab of its own
    Test {
        /// Only those whose names contain this
        filter: Option<String>,
        /// Keep the recordings of one variant of each in this folder
        #[arg(long)]
        record: Option<PathBuf>,
    },
    /// Measure probe beside its peers
    Bench {
        /// Only the benchmarks whose names contain this
        filter: Option<String>,
    },
    /// Process 1 of a QEMU guest
    #[command(hide = true)]
    Guest {
        set: guest::Set,
        filter: Option<String>,
        #[arg(long)]
        record: bool,
    },
    /// Process 1 of a sealed lab
    #[command(hide = true)]
    Sealed { name: String },
    /// One request, from the namespace that this process is in
    #[command(hide = true)]
    Client(clients::Request),
    /// Empty programs on the daemon's hooks
    #[command(hide = true)]
    Floor,
    /// A pod's pause process
    #[command(hide = true)]
    Pause,
}

fn main() -> Result<ExitCode> {
    match Command::parse() {
        Command::Demo => demo::NAMES.into_iter().try_for_each(show)?,
        Command::Bench { filter } => {
            let is_wanted = |name: &&str| name.contains(filter.as_deref().unwrap_or_default());
            bench::NAMES.into_iter().filter(is_wanted).try_for_each(show)?
        }
        Command::Test { filter, record } => return Ok(test(scenarios::cases(), filter, record.as_deref())),
        Command::Guest { set: guest::Set::Pwru, .. } => {
            guest::main(|| show(bench::IN_GUEST).inspect_err(|error| println!("{error:#}")).is_ok())?
        }
        Command::Guest { set, filter, record } => guest::main(|| {
            let folder = record.then_some(Path::new("/recordings"));
            let passed = test(scenarios::for_guest(set), filter, folder) == ExitCode::SUCCESS;
            folder.is_none_or(|folder| recordings::print(folder).is_ok()) && passed
        })?,
        Command::Sealed { name } => {
            let proof = seal::prove()?;
            let cases = if guest::is_guest() {
                [guest::Set::All, guest::Set::Kubelet].into_iter().flat_map(scenarios::for_guest).collect()
            } else {
                scenarios::cases()
            };
            match cases.into_iter().find(|case| case.name == name) {
                Some(case) => case.run(proof)?,
                None if name.starts_with("bench-") => bench::run(&name, proof)?,
                None => demo::show(&name, proof)?,
            }
        }
        Command::Floor => bench::floor::hold()?,
        Command::Pause => loop {
            std::thread::park()
        },
        Command::Client(request) => return Ok(clients::main(&request)),
    }
    Ok(ExitCode::SUCCESS)
}

fn show(name: &str) -> Result<()> {
    anyhow::ensure!(seal::command(name)?.status()?.success(), "{name} failed");
    Ok(())
}

fn test(cases: Vec<Case>, filter: Option<String>, record: Option<&Path>) -> ExitCode {
    // The scenarios mostly wait, but a machine with no time to spare makes healthy clients time out.
    let threads = std::thread::available_parallelism().map_or(2, |cores| (cores.get() * 2).min(8));
    // In a guest they change the whole machine, and their order matters.
    let (alone, together) = cases.into_iter().partition(|case| guest::is_guest() || case.runs_alone());
    let passed = [(together, threads), (alone, 1)]
        .map(|(cases, threads)| passes(cases, threads, filter.clone(), record));
    if passed == [true; 2] { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn passes(cases: Vec<Case>, threads: usize, filter: Option<String>, record: Option<&Path>) -> bool {
    if cases.is_empty() {
        return true;
    }
    let trials = cases.into_iter().map(|case| {
        let record = record.filter(|_| case.is_sample).map(Path::to_owned);
        let name = case.name.clone();
        let run = move || {
            let mut lab = seal::command(&name)?;
            if let Some(folder) = record {
                std::fs::create_dir_all(&folder)?;
                lab.env(recordings::VARIABLE, folder);
            }
            watchdog::run(lab)
        };
        Trial::test(case.name, || Ok(run().map_err(|error| format!("{error:#}"))?))
    });
    !libtest_mimic::run(
        &Arguments {
            filter,
            test_threads: Some(threads),
            color: guest::is_guest().then_some(libtest_mimic::ColorSetting::Never),
            ..Arguments::default()
        },
        trials.collect(),
    )
    .has_failed()
}
