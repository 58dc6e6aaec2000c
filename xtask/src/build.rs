//! Builds probe and the lab.

use std::{env::consts::ARCH, path::PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{ebpf, machine};

/// Gives the folder that holds `probe` and `lab`. They are static, so they run in any guest.
pub fn static_programs(shell: &Shell, architecture: &str) -> Result<PathBuf> {
    let target = format!("{architecture}-unknown-linux-gnu");
    let mut cargo = cmd!(
        shell,
        "cargo build --locked --release --target-dir target --target {target} -p probe-user -p probe-lab"
    );
    let mut flags = "-Ctarget-feature=+crt-static".to_owned();
    if architecture != ARCH {
        let debian = machine::debian_architecture(architecture);
        machine::install(
            shell,
            &[
                &format!("gcc-{}-linux-gnu", architecture.replace('_', "-")),
                &format!("libc6-dev-{debian}-cross"),
            ],
        )?;
        flags += &format!(" -Clinker={architecture}-linux-gnu-gcc");
        let library = cmd!(shell, "rustc --print target-libdir --target {target}").read()?;
        // Where rustup cannot fetch the target, its standard library is built from source.
        if !shell.path_exists(library)
            && cmd!(shell, "timeout 120 rustup target add {target}")
                .env("RUSTUP_MAX_RETRIES", "0")
                .ignore_stderr()
                .run()
                .is_err()
        {
            cargo = cargo
                .arg("-Zbuild-std")
                .env("RUSTC_BOOTSTRAP", "1")
                .env("__CARGO_TESTS_ONLY_SRC_ROOT", ebpf::standard_library(shell)?);
        }
    }
    cargo.env("RUSTFLAGS", flags).run()?;
    Ok(shell.current_dir().join("target").join(target).join("release"))
}
