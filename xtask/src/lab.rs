//! Runs the lab: on this machine's kernel, and on Debian's in guests.

use std::env::consts::ARCH;

use anyhow::Result;
use clap::builder::PossibleValuesParser;
use xshell::{Cmd, Shell};

use crate::{
    build,
    guests::{self, KERNELS, Kernel, Run},
    machine, tools,
};

const RECORDINGS: &str = "probe-user/tests/recordings";
const PACKAGES: &[&str] = &["iproute2", "iptables", "nftables", "procps", "util-linux"];

#[derive(clap::Args)]
pub struct Selection {
    /// Only the lab scenarios whose names contain this
    filter: Option<String>,
    /// Only this guest kernel, or `none` for only this machine's [default: all]
    #[arg(long, value_parser = PossibleValuesParser::new(KERNELS.iter().map(|kernel| kernel.name).chain(["none"])))]
    kernel: Option<String>,
    /// Run every mutation and every variant of every scenario, those in the guests too, which is slow
    #[arg(long)]
    full: bool,
    /// Keep the scenarios' recordings in probe-user/tests/recordings, for `cargo test` to replay
    #[arg(long)]
    record: bool,
}

impl Selection {
    /// Whether the tests outside the lab are wanted too.
    pub fn includes_other_tests(&self) -> bool {
        self.includes_this_machine() && self.filter.is_none() && !self.record
    }

    pub fn kernels(&self) -> Vec<&'static Kernel> {
        KERNELS
            .iter()
            .filter(|kernel| self.kernel.as_deref().is_none_or(|name| name == kernel.name))
            .collect()
    }

    fn includes_this_machine(&self) -> bool {
        self.kernel.as_deref().is_none_or(|name| name == "none")
    }
}

#[derive(clap::Args)]
pub struct Seeds {
    /// Only the seeds whose names contain this
    filter: Option<String>,
    #[arg(long, default_value_t = 0)]
    first: u64,
    #[arg(long, default_value_t = 200)]
    count: u64,
    /// Show the findings
    #[arg(short)]
    verbose: bool,
}

pub fn mutate(shell: &Shell, Seeds { filter, first, count, verbose }: &Seeds) -> Result<()> {
    machine::install(shell, &[PACKAGES, &["conntrack", "ipset"]].concat())?;
    let seeds = [first, count].map(u64::to_string);
    Ok(lab(shell, "mutate")?.args(seeds).args(filter).args(verbose.then_some("-v")).run()?)
}

pub fn demo(shell: &Shell) -> Result<()> {
    machine::install(shell, PACKAGES)?;
    Ok(lab(shell, "demo")?.quiet().run()?)
}

pub fn bench(shell: &Shell, filter: Option<&str>) -> Result<()> {
    machine::install(shell, &[PACKAGES, &["bpftrace", "tcpdump"]].concat())?;
    lab(shell, "bench")?.args(filter).run()?;
    if "pwru".contains(filter.unwrap_or_default()) {
        guests::PWRU.iter().try_for_each(|kernel| guests::test(shell, &[kernel], &Run::default()))?;
    }
    Ok(())
}

/// Builds the lab, and fetches what it runs, if this machine's kernel is to be tested.
pub fn prepare(shell: &Shell, selection: &Selection) -> Result<()> {
    if !selection.includes_this_machine() {
        return Ok(());
    }
    machine::install(
        shell,
        &[PACKAGES, &["busybox", "conntrack", "ethtool", "ipset", "openssl", "tshark"]].concat(),
    )?;
    tools::link_beside(shell, &build::static_programs(shell, ARCH)?)
}

pub fn test(shell: &Shell, selection: &Selection) -> Result<()> {
    if selection.includes_this_machine() {
        let record =
            selection.record.then(|| format!("--record={}", shell.current_dir().join(RECORDINGS).display()));
        let full = selection.full.then_some("--full");
        lab(shell, "test")?.args(&selection.filter).args(full).args(record).run()?;
    }
    let kernels = selection.kernels();
    let record = selection.record.then(|| shell.current_dir().join(RECORDINGS));
    guests::test(
        shell,
        &kernels,
        &Run { everything: selection.full, filter: selection.filter.clone(), record },
    )
}

/// The lab finds the `probe` beside it.
fn lab<'a>(shell: &'a Shell, verb: &str) -> Result<Cmd<'a>> {
    Ok(machine::as_root(shell, build::static_programs(shell, ARCH)?.join("lab")).arg(verb))
}
