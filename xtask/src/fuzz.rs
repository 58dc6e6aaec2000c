//! Runs the fuzz targets. The corpus stays in `target`, so each run goes on from the last.

use anyhow::{Context, Result};
use clap::builder::PossibleValuesParser;
use object::{Object, ObjectSection};
use xshell::{Shell, cmd};

use crate::{ebpf, machine};

const TARGETS: [&str; 5] = ["btf", "host_files", "recording", "records", "ruleset"];

#[derive(clap::Args)]
pub struct Selection {
    /// [default: all]
    #[arg(value_parser = PossibleValuesParser::new(TARGETS))]
    targets: Vec<String>,
    /// For each target
    #[arg(long, default_value_t = 180)]
    seconds: u32,
}

pub fn run(shell: &Shell, Selection { targets, seconds }: &Selection) -> Result<()> {
    machine::install(shell, &["g++"])?;
    let fuzzer = machine::cargo_tool(shell, "cargo-fuzz", "0.13.2")?;
    shell.copy_file("probe-user/tests/format-1.jsonl", shell.create_dir("target/fuzz/corpus/recording")?)?;
    let programs = shell.read_binary_file(ebpf::COMMITTED)?;
    let btf = object::File::parse(&*programs)?.section_by_name(".BTF").context("no BTF")?.data()?;
    shell.write_file("target/fuzz/corpus/btf/programs", btf)?;
    for target in TARGETS.iter().filter(|own| targets.is_empty() || targets.iter().any(|asked| asked == *own))
    {
        let (corpus, limit) =
            (shell.create_dir(format!("target/fuzz/corpus/{target}"))?, format!("-max_total_time={seconds}"));
        // The parsers have no unsafe code, so overflow checks find more than a sanitizer would.
        cmd!(shell, "{fuzzer} run {target} {corpus} --fuzz-dir tests/fuzz --target-dir target/fuzz --features libfuzzer")
            .args(["--sanitizer=none", "--debug-assertions", "--", &limit, "-timeout=5", "-len_control=10"])
            .args(["-artifact_prefix=target/fuzz/", "-verbosity=0", "-print_final_stats=1"])
            .run()?;
    }
    Ok(())
}
