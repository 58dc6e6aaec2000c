//! Builds, demonstrates and tests probe: `cargo xtask --help`.

mod build;
mod debian;
mod deploy;
mod dist;
mod ebpf;
mod fuzz;
mod guests;
mod image;
mod kubelet;
mod lab;
mod machine;
mod tools;
mod walls;

use std::{process::ExitCode, thread};

use anyhow::{Context, Result};
use clap::Parser;
use xshell::{Shell, cmd};

const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Each task installs what it needs, and says so.")]
enum Task {
    /// Show probe explaining four real failures in a sealed lab
    Demo,
    /// Run all tests
    Test(lab::Selection),
    /// Break a healthy node in one place for each seed, and judge what probe says
    Mutate(lab::Seeds),
    /// Measure probe beside tcpdump, bpftrace and pwru; run nothing else meanwhile
    Bench {
        /// Only the one of this name in docs/performance.md, or pwru
        filter: Option<String>,
    },
    /// Make static binaries, tarballs, a krew manifest and an OCI archive in target/dist
    Dist,
    /// Fuzz the parsers
    Fuzz(fuzz::Selection),
    /// Run rustfmt, clippy, shellcheck and cargo-deny on all code, with warnings denied
    Lint,
    /// Rebuild the committed eBPF object
    BuildEbpf,
    /// Generate deploy/probe.yaml from the chart
    Manifest,
}

fn main() -> ExitCode {
    run(Task::parse())
        .inspect_err(|error| eprintln!("xtask: {error:#}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn shell_in_checkout() -> Result<Shell> {
    let shell = Shell::new()?;
    shell.change_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/.."));
    Ok(shell)
}

/// The lab mostly waits, so the tests outside it and their builds use the time that it leaves.
fn test_everything(shell: &Shell, selection: &lab::Selection) -> Result<()> {
    let meanwhile = || {
        let shell = &shell_in_checkout()?;
        machine::give_way(shell)?;
        for kernel in selection.kernels() {
            guests::fetch(shell, kernel)?;
            kernel.programs(shell)?;
        }
        cmd!(shell, "cargo test --locked --quiet").run()?;
        deploy::check(shell)?;
        ebpf::check_committed(shell)?;
        dist::install(shell)
    };
    let (in_lab, installed) = thread::scope(|scope| {
        let others = scope.spawn(meanwhile);
        (lab::test(shell, selection), others.join())
    });
    let installed = installed.ok().context("a task panicked")?;
    in_lab?;
    dist::test(shell, &installed?)
}

fn run(task: Task) -> Result<()> {
    let shell = shell_in_checkout()?;
    machine::install(&shell, &["gcc", "libc6-dev"])?;
    match task {
        Task::Demo => lab::demo(&shell),
        Task::Test(selection) => {
            lab::prepare(&shell, &selection)?;
            let test = if selection.includes_other_tests() { test_everything } else { lab::test };
            test(&shell, &selection)
        }
        Task::Mutate(seeds) => lab::mutate(&shell, &seeds),
        Task::Bench { filter } => lab::bench(&shell, filter.as_deref()),
        Task::Dist => dist::make(&shell, &ARCHITECTURES).map(drop),
        Task::Fuzz(selection) => fuzz::run(&shell, &selection),
        Task::Lint => {
            cmd!(shell, "cargo fmt --all --check").run()?;
            cmd!(shell, "cargo clippy --locked --workspace --all-targets -- --deny warnings").run()?;
            cmd!(shell, "cargo clippy --locked -p probe-user --no-default-features -- --deny warnings")
                .run()?;
            walls::check(&shell)?;
            machine::install(&shell, &["shellcheck"])?;
            cmd!(shell, "shellcheck .ci/run probe-user/tests/ec2/aws").run()?;
            let deny = machine::cargo_tool(&shell, "cargo-deny", "0.19.0")?;
            cmd!(shell, "{deny} --locked --workspace --all-features check licenses sources").run()?;
            ebpf::lint(&shell)
        }
        Task::Manifest => deploy::write_manifest(&shell),
        Task::BuildEbpf => ebpf::rebuild(&shell),
    }
}
