//! Builds the eBPF objects, which are committed so that installing probe or running the lab needs only stable Rust.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, SectionKind};
use sha2::{Digest, Sha256};
use xshell::{Cmd, Shell, cmd};

use crate::machine;

pub const COMMITTED: &str = "probe-user/crates/linux/src/kernel/programs.bpf.o";
/// Holds the digest of the sources that the object was built from.
pub const DIGEST_SECTION: &str = ".probe.sources";

/// bpf-linker reads rustc's bitcode, so these three move together.
const RUST: &str = "1.95.0";
const LLVM: &str = "22";
const LINKER: &str = "0.13.0";

struct Programs {
    folder: &'static str,
    package: &'static str,
    binary: &'static str,
    committed: &'static str,
}

const ALL: [Programs; 2] = [
    Programs { folder: "probe-ebpf", package: "probe-ebpf", binary: "programs", committed: COMMITTED },
    Programs {
        folder: "tests/dataplane",
        package: "lab-dataplane",
        binary: "likeness",
        committed: "tests/dataplane/programs.bpf.o",
    },
];

pub fn rebuild(shell: &Shell) -> Result<()> {
    for programs in &ALL {
        shell.copy_file(build(shell, programs)?, programs.committed)?;
        eprintln!("Wrote {}", programs.committed);
    }
    Ok(())
}

/// Fails unless the committed objects are what today's sources give.
pub fn check_committed(shell: &Shell) -> Result<()> {
    for programs @ Programs { committed, .. } in &ALL {
        let [fresh, kept] =
            [shell.read_binary_file(build(shell, programs)?)?, shell.read_binary_file(committed)?];
        ensure!(essence(&fresh)? == essence(&kept)?, "{committed} is stale: run `cargo xtask build-ebpf`");
    }
    Ok(())
}

pub fn lint(shell: &Shell) -> Result<()> {
    ALL.iter().try_for_each(|programs| {
        Ok(cargo_for_bpf(shell, "clippy", programs)?.args(["--", "--deny", "warnings"]).run()?)
    })
}

/// The code and the sources' digest. Symbol names vary with where the standard library is installed.
pub fn essence(elf: &[u8]) -> Result<Vec<(&str, &[u8])>> {
    let mut sections = Vec::new();
    for section in object::File::parse(elf)?.sections() {
        if section.kind() == SectionKind::Text || section.name()? == DIGEST_SECTION {
            sections.push((section.name()?, section.data()?));
        }
    }
    sections.sort_unstable();
    Ok(sections)
}

fn build(shell: &Shell, programs: &Programs) -> Result<PathBuf> {
    cargo_for_bpf(shell, "build", programs)?.run()?;
    let folder = shell.current_dir().join("target/bpf");
    let (digest, stripped) = (folder.join("sources.sha256"), folder.join("programs.bpf.o"));
    let mut hasher = Sha256::new();
    hash_tree(shell, Path::new(programs.folder), &mut hasher)?;
    shell.write_file(&digest, hasher.finalize())?;
    let linked = folder.join("bpfel-unknown-none/ebpf").join(programs.binary);
    // aya does not read the relocations of the BTF sections, which are a third of the file.
    cmd!(shell, "llvm-objcopy-{LLVM} --strip-debug --remove-section=.rel.BTF.ext")
        .arg(format!("--add-section={DIGEST_SECTION}={}", digest.display()))
        .args([&linked, &stripped])
        .quiet()
        .run()?;
    Ok(stripped)
}

fn hash_tree(shell: &Shell, folder: &Path, hasher: &mut Sha256) -> Result<()> {
    for path in shell.read_dir(folder)? {
        if path.is_dir() {
            hash_tree(shell, &path, hasher)?;
        } else if path.extension().is_some_and(|extension| extension == "rs" || extension == "toml") {
            hasher.update(shell.read_binary_file(path)?);
        }
    }
    Ok(())
}

fn cargo_for_bpf<'a>(shell: &'a Shell, verb: &str, programs: &Programs) -> Result<Cmd<'a>> {
    let cargo = if cmd!(shell, "rustc --version").read()?.contains(RUST) {
        cmd!(shell, "cargo")
    } else {
        cmd!(shell, "rustup toolchain install {RUST} --profile minimal --component rust-src,clippy").run()?;
        cmd!(shell, "rustup run {RUST} cargo")
    };
    let library = standard_library(shell)?;
    let mut flags = vec![
        // Only aya's own register accessors depend on this, and the programs do not use them.
        r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
        format!("-Clinker={}", linker(shell)?.display()),
        "-Clink-arg=--btf".to_owned(),
        format!("--remap-path-prefix={}=.", shell.current_dir().canonicalize()?.display()),
        format!("--remap-path-prefix={}=library", library.display()),
    ];
    flags.extend(machine::remap_crates(shell)?);
    Ok(cargo
        .args([verb, "--locked", "--package", programs.package, "--features=programs", "--profile=ebpf"])
        .args(["--target=bpfel-unknown-none", "--target-dir=target/bpf", "-Zbuild-std=core"])
        .env("RUSTC_BOOTSTRAP", "1")
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", library)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
}

/// The source of the standard library, from rustup or else from conda-forge.
pub fn standard_library(shell: &Shell) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let pinned = cmd!(shell, "rustup run {RUST} rustc --print sysroot").ignore_stderr().read();
    let sysroot = pinned.or_else(|_| cmd!(shell, "rustc --print sysroot").read())?;
    let _only_one = machine::lock(shell, "rust-src")?;
    let conda = machine::cache(shell)?.join(format!("rust-src-{RUST}"));
    let find = || {
        [Path::new(&sysroot), &conda].map(|root| root.join(LIBRARY)).into_iter().find(|path| path.is_dir())
    };
    if find().is_none() {
        eprintln!("Installing rust-src");
        if machine::find_program("micromamba").is_some() {
            cmd!(shell, "micromamba create -yq -p {conda} -c conda-forge --no-deps rust-src={RUST}").run()?;
        } else {
            cmd!(shell, "rustup component add rust-src").run()?;
        }
    }
    find().context("rust-src is not installed")
}

fn linker(shell: &Shell) -> Result<PathBuf> {
    machine::install(
        shell,
        &[&format!("llvm-{LLVM}-dev"), &format!("libpolly-{LLVM}-dev"), "g++", "zlib1g-dev"],
    )
    .with_context(|| format!("where the distro has no LLVM {LLVM}, add the apt source of apt.llvm.org"))?;
    let root = machine::cache(shell)?.join(format!("bpf-linker-{LINKER}"));
    let linker = root.join("bin/bpf-linker");
    let _only_one = machine::lock(shell, "bpf-linker")?;
    if !linker.exists() {
        eprintln!("Installing bpf-linker {LINKER}");
        cmd!(
            shell,
            "cargo install bpf-linker@{LINKER} --locked --no-default-features --features llvm-{LLVM}"
        )
        // LLVM does its work, so optimising it would only make the first run longer.
        .args(["--debug".as_ref(), "--root".as_ref(), root.as_os_str()])
        .env("PATH", format!("/usr/lib/llvm-{LLVM}/bin:{}", shell.var("PATH")?))
        .run()?;
    }
    Ok(linker)
}
