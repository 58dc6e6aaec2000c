//! The machine that the tasks run on: its packages, its root account and a cache.

use std::{
    env,
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, Shell, cmd};

/// Runs `program` as root, through sudo if need be.
pub fn as_root(shell: &Shell, program: impl AsRef<Path>) -> Cmd<'_> {
    if nix::unistd::geteuid().is_root() {
        shell.cmd(program)
    } else {
        shell.cmd("sudo").arg(program.as_ref())
    }
}

/// OCI uses the same names.
pub fn debian_architecture(rusts: &str) -> &'static str {
    if rusts == "aarch64" { "arm64" } else { "amd64" }
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).map(|folder| folder.join(name)).find(|path| path.is_file())
}

/// Where tools and downloads stay between runs and between checkouts.
pub fn cache(shell: &Shell) -> Result<PathBuf> {
    let base = env::var_os("XDG_CACHE_HOME").map(PathBuf::from);
    let base = base.or_else(|| Some(env::home_dir()?.join(".cache"))).context("HOME is not set")?;
    Ok(shell.create_dir(base.join("probe-xtask"))?)
}

/// Until this is dropped, no other task gets the lock `name`. CI lints while it tests.
pub fn lock(shell: &Shell, name: &str) -> Result<File> {
    let file = File::create(cache(shell)?.join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// What this thread starts from now on runs only on a core that nothing else wants.
pub fn give_way(shell: &Shell) -> Result<()> {
    let thread = nix::unistd::gettid().to_string();
    Ok(cmd!(shell, "chrt --idle --pid 0 {thread}").quiet().run()?)
}

/// Flags that keep the place where crates are unpacked out of what is built.
pub fn remap_crates(shell: &Shell) -> Result<Vec<String>> {
    let home = env::var_os("CARGO_HOME").map(PathBuf::from);
    let home = home.or_else(|| Some(env::home_dir()?.join(".cargo"))).context("HOME is not set")?;
    let registries = shell.read_dir(home.join("registry/src"))?;
    Ok(registries.iter().map(|folder| format!("--remap-path-prefix={}=crates", folder.display())).collect())
}

/// A tool from crates.io. conda-forge's build saves minutes, where there is one.
pub fn cargo_tool(shell: &Shell, name: &str, version: &str) -> Result<PathBuf> {
    let root = cache(shell)?.join(format!("{name}-{version}"));
    let tool = root.join("bin").join(name);
    let from_conda = || {
        cmd!(shell, "micromamba create -yq -p {root} -c conda-forge {name}={version}").ignore_stderr().run()
    };
    if !tool.exists() && (find_program("micromamba").is_none() || from_conda().is_err()) {
        cmd!(shell, "cargo install --locked {name}@{version} --root {root}").run()?;
    }
    Ok(tool)
}

/// Installs those of the Debian or Ubuntu `packages` that are missing.
pub fn install(shell: &Shell, packages: &[&str]) -> Result<()> {
    ensure!(
        find_program("apt-get").is_some(),
        "the tasks install {} with apt-get, so they need Debian or Ubuntu",
        packages.join(", ")
    );
    let format = "--showformat=${db:Status-Status}";
    let is_installed = |package: &str| {
        let status = cmd!(shell, "dpkg-query --show {format} {package}").ignore_stderr().read();
        status.is_ok_and(|status| status.starts_with("installed"))
    };
    let missing: Vec<&str> = packages.iter().copied().filter(|package| !is_installed(package)).collect();
    if missing.is_empty() {
        return Ok(());
    }
    let _only_one = lock(shell, "apt")?;
    eprintln!("Installing {}", missing.join(", "));
    // One unreachable third-party source must not stop us: the install itself says what it lacks.
    as_root(shell, "apt-get").args(["update", "-qq"]).ignore_status().run()?;
    as_root(shell, "env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install", "-qq", "--no-install-recommends"])
        .args(&missing)
        .run()
        .with_context(|| format!("could not install {}", missing.join(", ")))
}
