//! What may depend on what. The pure crates' `clippy.toml` keeps the standard library's I/O out.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::ebpf;

/// None of these does I/O for us or needs Linux. `probe-core` has the other pure crates below it.
const ALLOWED: [&str; 15] = [
    "fnv",
    "glob",
    "humantime",
    "ipnet",
    "itoa",
    "memchr",
    "probe-core",
    "probe-model",
    "probe-netfilter",
    "probe-policy",
    "probe-vpc",
    "serde",
    "serde_core",
    "serde_json",
    "zmij",
];

const PROGRAMS: &str = "probe-ebpf/src/programs";
/// Each may use only those before it.
const PROGRAM_MODULES: [&str; 33] = [
    "read/verifier",
    "read/kernel",
    "read/config",
    "read/headers",
    "read/conntrack",
    "read/seen",
    "read/fragments",
    "read/parse",
    "read/socket",
    "read/task",
    "filter/targets",
    "filter/unwatched",
    "filter/clients",
    "filter/quotas",
    "filter/ranges",
    "filter/rewrites",
    "filter/datagrams",
    "report/authors",
    "report/ring",
    "report/slots",
    "report/budgets",
    "report/queues",
    "report/servers",
    "report/lookups",
    "report/turns",
    "report/arrivals",
    "report/queries",
    "report/handshakes",
    "report/pending",
    "report/connect",
    "report/tcp",
    "report/tracepoints",
    "report/exits",
];

/// The eBPF helpers that the programs may call. They read, or write only to our own maps and ring.
const HELPERS: [u32; 20] = [
    1, 2, 3, 12, // maps, and the tail call
    5, 118, // clocks
    14, 35, 67, 120, 158, // the current task and its stack
    26, 112, 113, 115, 137, // reads of packets and of memory
    131, 132, 133, 134, // the ring
];

pub fn check(shell: &Shell) -> Result<()> {
    let tree = cmd!(
        shell,
        "cargo tree --locked -p probe-core --target all --edges normal,no-proc-macro --prefix none"
    );
    for name in tree.read()?.lines().filter_map(|line| line.split(' ').next()) {
        ensure!(ALLOWED.contains(&name), "the pure crates now depend on {name}; see xtask/src/walls.rs");
    }
    only_in(shell, "cli", &["--exclude-dir=cli", "--exclude=lib.rs"])?;
    only_in(shell, "probe_linux", &["--exclude-dir=node", "--exclude=fuzz.rs"])?;
    for name in ["probe-netfilter", "probe-policy", "probe-vpc"] {
        let tree = cmd!(shell, "cargo tree --locked -p {name} --edges normal --prefix none").read()?;
        ensure!(
            !tree.lines().skip(1).any(|line| line.starts_with("probe-")),
            "{name} now depends on another of our crates"
        );
    }
    programs_depend_one_way(shell)?;
    programs_only_observe(shell)?;
    let workstation =
        cmd!(shell, "cargo tree --locked -p probe-user --target aarch64-apple-darwin --edges normal");
    let tree = workstation.read()?;
    ensure!(!tree.contains("probe-linux") && !tree.contains("aya"), "a Mac's build now needs Linux");
    Ok(())
}

fn only_in(shell: &Shell, module: &str, owners: &[&str]) -> Result<()> {
    let pattern = format!(r"\b{module}::");
    let users = cmd!(shell, "grep -rlE {pattern} probe-user/src {owners...}").ignore_status().read()?;
    ensure!(users.is_empty(), "these may not use `{module}`: {users}");
    Ok(())
}

fn programs_depend_one_way(shell: &Shell) -> Result<()> {
    let name = |path: &'static str| path.rsplit('/').next().unwrap_or(path);
    for (place, module) in PROGRAM_MODULES.into_iter().enumerate() {
        let source = shell.read_file(format!("{PROGRAMS}/{module}.rs"))?;
        let is_own = |item: &&str| item.starts_with("crate::") || item.starts_with("super::");
        let imports = source.split("\nuse ").filter(is_own).filter_map(|item| item.split(';').next());
        let words: Vec<&str> =
            imports.flat_map(|item| item.split(|c: char| !c.is_alphanumeric() && c != '_')).collect();
        let later = PROGRAM_MODULES[place + 1..].iter().find(|later| words.contains(&name(later)));
        ensure!(later.is_none(), "{module} uses {later:?}, which comes later; see xtask/src/walls.rs");
    }
    let files = cmd!(shell, "find {PROGRAMS} -mindepth 2 -name *.rs ! -name mod.rs").read()?;
    ensure!(files.lines().count() == PROGRAM_MODULES.len(), "list each eBPF module in xtask/src/walls.rs");
    Ok(())
}

fn programs_only_observe(shell: &Shell) -> Result<()> {
    const CALL_HELPER: [u8; 2] = [0x85, 0];
    let elf = shell.read_binary_file(ebpf::COMMITTED)?;
    for (section, code) in ebpf::essence(&elf)?.into_iter().filter(|(name, _)| *name != ebpf::DIGEST_SECTION)
    {
        for call in code.chunks_exact(8).filter(|instruction| instruction.starts_with(&CALL_HELPER)) {
            let helper = u32::from_le_bytes(call[4..].try_into()?);
            ensure!(HELPERS.contains(&helper), "{section} calls helper {helper}; see xtask/src/walls.rs");
        }
    }
    Ok(())
}
