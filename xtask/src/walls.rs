//! What may depend on what. The pure crates' `clippy.toml` keeps the standard library's I/O out.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

/// None of these does I/O for us or needs Linux. `probe-core` has the other two pure crates below it.
const ALLOWED: [&str; 13] = [
    "fnv",
    "glob",
    "humantime",
    "ipnet",
    "itoa",
    "memchr",
    "probe-core",
    "probe-model",
    "probe-netfilter",
    "serde",
    "serde_core",
    "serde_json",
    "zmij",
];

pub fn check(shell: &Shell) -> Result<()> {
    let tree = cmd!(
        shell,
        "cargo tree --locked -p probe-core --target all --edges normal,no-proc-macro --prefix none"
    );
    for name in tree.read()?.lines().filter_map(|line| line.split(' ').next()) {
        ensure!(ALLOWED.contains(&name), "the pure crates now depend on {name}; see xtask/src/walls.rs");
    }
    let users = cmd!(shell, "grep -rlE '\\bcli::' probe-user/src --exclude-dir=cli --exclude=lib.rs")
        .ignore_status()
        .read()?;
    ensure!(users.is_empty(), "only `main` may use `cli`, and these do: {users}");
    let workstation =
        cmd!(shell, "cargo tree --locked -p probe-user --target aarch64-apple-darwin --edges normal");
    let tree = workstation.read()?;
    ensure!(!tree.contains("probe-linux") && !tree.contains("aya"), "a Mac's build now needs Linux");
    Ok(())
}
