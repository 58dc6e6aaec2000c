//! Builds probe and the lab.

use std::{
    collections::BTreeMap,
    env::consts::ARCH,
    path::PathBuf,
    sync::{Arc, Mutex, PoisonError},
};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{ebpf, machine};

/// Gives the folder that holds `probe` and `lab`. They are static, so they run in any guest.
pub fn static_programs(shell: &Shell, architecture: &str) -> Result<PathBuf> {
    once(shell, architecture, "release")
}

/// Another architecture's are only emulated, which takes less time than optimising them would.
pub fn for_guests(shell: &Shell, architecture: &str) -> Result<PathBuf> {
    once(shell, architecture, if architecture == ARCH { "release" } else { "emulated" })
}

/// Even with nothing to do, cargo would wait for another build.
fn once(shell: &Shell, architecture: &str, profile: &str) -> Result<PathBuf> {
    type Build = Arc<Mutex<Option<PathBuf>>>;
    static BUILDS: Mutex<BTreeMap<[String; 2], Build>> = Mutex::new(BTreeMap::new());
    let key = [architecture, profile].map(str::to_owned);
    let own = BUILDS.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
    let mut built = own.lock().unwrap_or_else(PoisonError::into_inner);
    let folder = built.take().map_or_else(|| build(shell, architecture, profile), Ok)?;
    Ok(built.insert(folder).clone())
}

fn build(shell: &Shell, architecture: &str, profile: &str) -> Result<PathBuf> {
    let target = format!("{architecture}-unknown-linux-gnu");
    let mut cargo =
        cmd!(shell, "cargo build --locked --profile {profile} --target-dir target --target {target}").args([
            "-p",
            "probe-user",
            "-p",
            "probe-lab",
        ]);
    // Panic messages would otherwise hold the builder's paths.
    let mut flags = [vec!["-Ctarget-feature=+crt-static".to_owned()], machine::remap_crates(shell)?].concat();
    if architecture != ARCH {
        let debian = machine::debian_architecture(architecture);
        machine::install(
            shell,
            &[
                &format!("gcc-{}-linux-gnu", architecture.replace('_', "-")),
                &format!("libc6-dev-{debian}-cross"),
            ],
        )?;
        flags.push(format!("-Clinker={architecture}-linux-gnu-gcc"));
        let library = cmd!(shell, "rustc --print target-libdir --target {target}").read()?;
        // Where rustup cannot fetch the target, its standard library is built from source.
        if !shell.path_exists(library)
            && cmd!(shell, "timeout 120 rustup target add {target}")
                .env("RUSTUP_MAX_RETRIES", "0")
                .ignore_stderr()
                .run()
                .is_err()
        {
            let library = ebpf::standard_library(shell)?;
            flags.push(format!("--remap-path-prefix={}=library", library.display()));
            cargo = cargo
                .arg("-Zbuild-std")
                .env("RUSTC_BOOTSTRAP", "1")
                .env("__CARGO_TESTS_ONLY_SRC_ROOT", library);
        }
    }
    cargo.env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")).run()?;
    Ok(shell.current_dir().join("target").join(target).join(profile))
}
