//! The sealed lab: runs the end-to-end tests and the demo against the `probe` that lies beside it.

mod bench;
mod demo;
mod guest;
mod lab;
mod mutation;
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
    /// Show four failures and a slow request, with their explanations
    Demo,
    /// Run the scenarios, each in a lab of its own
    Test {
        /// Only those whose names contain this
        filter: Option<String>,
        /// Run every variant of each and every kind of mutation, as a filter does too
        #[arg(long)]
        full: bool,
        /// Keep the recordings of one variant of each in this folder
        #[arg(long)]
        record: Option<PathBuf>,
    },
    /// Break a healthy node in one place for each seed, and judge what probe says
    Mutate {
        first: u64,
        count: u64,
        /// Only the seeds whose names contain this
        #[arg(default_value = "")]
        filter: String,
        /// Show the findings
        #[arg(short)]
        verbose: bool,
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
    /// A server that is short of CPU time
    #[command(hide = true)]
    Spin { address: std::net::SocketAddr, procs: String },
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
        Command::Test { filter, full, record } => {
            let mut cases = scenarios::cases();
            let is_full = full || filter.is_some();
            cases.retain(|case| case.is_usual || is_full);
            let seeds = mutation::first_round().filter(|seed| mutation::is_usual(*seed) || is_full).collect();
            return Ok(test(cases, seeds, filter, record.as_deref()));
        }
        Command::Mutate { first, count, filter, verbose } => {
            let is_right = mutation::survey(first..first.saturating_add(count), &filter, verbose, threads())?;
            return Ok(if is_right { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        Command::Guest { set: guest::Set::Pwru, .. } => {
            guest::main(|| show(bench::IN_GUEST).inspect_err(|error| println!("{error:#}")).is_ok())?
        }
        Command::Guest { set, filter, record } => guest::main(|| {
            let folder = record.then_some(Path::new("/recordings"));
            let passed = test(scenarios::for_guest(set), Vec::new(), filter, folder) == ExitCode::SUCCESS;
            folder.is_none_or(|folder| recordings::print(folder).is_ok()) && passed
        })?,
        Command::Sealed { name } => {
            let proof = seal::prove()?;
            let cases = if guest::is_guest() {
                [guest::Set::All, guest::Set::Machine, guest::Set::Kubelet]
                    .into_iter()
                    .flat_map(scenarios::for_guest)
                    .collect()
            } else {
                scenarios::cases()
            };
            match cases.into_iter().find(|case| case.name == name) {
                Some(case) => case.run(proof)?,
                None if name.starts_with(mutation::PREFIX) => mutation::run(&name, proof)?,
                None if name.starts_with("bench-") => bench::run(&name, proof)?,
                None => demo::show(&name, proof)?,
            }
        }
        Command::Spin { address, procs } => lab::tardy::spin(address, &procs)?,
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

/// The scenarios mostly wait, but a machine with no time to spare makes healthy clients time out.
fn threads() -> usize {
    std::thread::available_parallelism().map_or(2, |cores| (cores.get() * 2).min(8))
}

fn test(cases: Vec<Case>, seeds: Vec<u64>, filter: Option<String>, record: Option<&Path>) -> ExitCode {
    // In a guest they change the whole machine, and their order matters.
    let (alone, together): (Vec<_>, _) =
        cases.into_iter().partition(|case| guest::is_guest() || case.runs_alone());
    let of_case = |case: Case| trial(case.name, record.filter(|_| case.is_sample).map(Path::to_owned));
    let mutants = seeds.into_iter().map(|seed| trial(mutation::name(seed), None));
    let together = together.into_iter().map(of_case).chain(mutants).collect();
    let passed = [(together, threads()), (alone.into_iter().map(of_case).collect(), 1)]
        .map(|(trials, threads)| passes(trials, threads, filter.clone()));
    if passed == [true; 2] { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Its recordings are kept in `record`.
fn trial(name: String, record: Option<PathBuf>) -> Trial {
    let own = name.clone();
    let run = move || {
        let mut lab = seal::command(&own)?;
        if let Some(folder) = record {
            std::fs::create_dir_all(&folder)?;
            lab.env(recordings::VARIABLE, folder);
        }
        watchdog::run(lab)
    };
    Trial::test(name, || Ok(run().map_err(|error| format!("{error:#}"))?))
}

fn passes(trials: Vec<Trial>, threads: usize, filter: Option<String>) -> bool {
    let color = guest::is_guest().then_some(libtest_mimic::ColorSetting::Never);
    let arguments = Arguments { filter, test_threads: Some(threads), color, ..Arguments::default() };
    trials.is_empty() || !libtest_mimic::run(&arguments, trials).has_failed()
}
