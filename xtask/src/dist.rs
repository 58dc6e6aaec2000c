//! What users download, and the test that each way of installing gives a probe that works.

use std::{
    env::consts::ARCH,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::Result;
use xshell::{Shell, TempDir, cmd};

use crate::{build, image, machine};

const VERSION: &str = env!("CARGO_PKG_VERSION");
const EXTRAS: [&str; 7] = [
    "README.md",
    "CHANGELOG.md",
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "probe-ebpf/LICENSE-GPL-2.0",
    "docs",
    "deploy",
];
const LICENSE: &str = "\
    probe is under the MIT licence (LICENSE-MIT) or the Apache License 2.0 (LICENSE-APACHE), as you choose.\n\
    Its eBPF programs are under the MIT licence or the GPL 2.0 (LICENSE-GPL-2.0).\n";
const COMPLETIONS: [(&str, &str); 3] = [("bash", "probe.bash"), ("fish", "probe.fish"), ("zsh", "_probe")];
/// Both `check` and `trace` must find its fault.
const SCENARIO: &str = "the_forward_policy_is_drop::routed";

fn release_name(architecture: &str) -> String {
    format!("probe-{VERSION}-linux-{}", machine::debian_architecture(architecture))
}

pub fn make(shell: &Shell, architectures: &[&str]) -> Result<PathBuf> {
    shell.remove_path("target/dist")?;
    let (dist, own) = (shell.create_dir("target/dist")?, build::static_programs(shell, ARCH)?.join("probe"));
    let (mut files, mut platforms) = (Vec::new(), Vec::new());
    for architecture in architectures {
        let (name, platform) = (release_name(architecture), machine::debian_architecture(architecture));
        let (probe, scratch) =
            (build::static_programs(shell, architecture)?.join("probe"), shell.create_temp_dir()?);
        let (scratch, folder) = (scratch.path(), shell.create_dir(scratch.path().join(&name))?);
        shell.copy_file(&probe, shell.create_dir(dist.join(platform))?)?;
        cmd!(shell, "cp -r {probe} {EXTRAS...} {folder}").quiet().run()?;
        symlink("probe", folder.join("kubectl-probe"))?;
        for other in architectures.iter().filter(|other| *other != architecture) {
            let name = format!("probe-linux-{}", machine::debian_architecture(other));
            shell.copy_file(build::static_programs(shell, other)?.join("probe"), folder.join(name))?;
        }
        // krew looks for this name.
        shell.write_file(folder.join("LICENSE"), LICENSE)?;
        for (kind, file) in COMPLETIONS {
            let script = cmd!(shell, "{own} completions {kind}").output()?.stdout;
            shell.write_file(folder.join("completions").join(file), script)?;
        }
        cmd!(shell, "tar -czf {dist}/{name}.tar.gz --sort=name --owner=0 --group=0 --numeric-owner -C {scratch} {name}")
            .run()?;
        files.extend([format!("{platform}/probe"), format!("{name}.tar.gz")]);
        platforms.push(platform);
    }
    let archive = format!("probe-{VERSION}.oci.tar");
    image::build(
        shell,
        (Path::new("deploy/Containerfile"), &dist),
        image::NAME,
        &platforms,
        &dist.join(&archive),
    )?;
    let _inside = shell.push_dir(&dist);
    shell.write_file("SHA256SUMS", cmd!(shell, "sha256sum {files...} {archive}").output()?.stdout)?;
    shell.write_file("krew.yaml", krew_manifest(shell, architectures)?)?;
    eprintln!("Wrote {}", dist.display());
    Ok(dist)
}

/// For the tarballs in the current folder. `PROBE_RELEASE_URL` says where they will be published.
fn krew_manifest(shell: &Shell, architectures: &[&str]) -> Result<String> {
    let site = shell.var("PROBE_RELEASE_URL").unwrap_or_else(|_| "https://example.com/probe".to_owned());
    let mut manifest = format!(
        "apiVersion: krew.googlecontainertools.github.com/v1alpha2
kind: Plugin
metadata:
  name: probe
spec:
  version: v{VERSION}
  shortDescription: Explain why pods time out
  description: Says which pod fails, where its packet died, why on this node, and how to fix it.
  caveats: On a node without probe's DaemonSet, it creates a short-lived privileged pod.
  platforms:
"
    );
    for architecture in architectures {
        let (name, platform) = (release_name(architecture), machine::debian_architecture(architecture));
        let sum = &cmd!(shell, "sha256sum {name}.tar.gz").read()?[..64];
        manifest += &format!(
            "    - selector:
        matchLabels: {{os: linux, arch: {platform}}}
      uri: {site}/{name}.tar.gz
      sha256: {sum}
      files:
        - {{from: {name}/probe*, to: .}}
        - {{from: {name}/LICENSE*, to: .}}
      bin: probe
"
        );
    }
    Ok(manifest)
}

/// probe, installed in each way.
pub struct Installed(TempDir);

pub fn install(shell: &Shell) -> Result<Installed> {
    let (dist, checkout, folder) = (make(shell, &[ARCH])?, shell.current_dir(), shell.create_temp_dir()?);
    let scratch = folder.path();
    let _outside = shell.push_dir(scratch);
    cmd!(shell, "env -C {dist} sha256sum --check --quiet SHA256SUMS").run()?;
    let name = release_name(ARCH);
    cmd!(shell, "tar -xzf {dist}/{name}.tar.gz").run()?;
    cmd!(shell, "bash -n {name}/completions/probe.bash").run()?;
    cmd!(shell, "{name}/kubectl-probe --version").run()?;

    // A repository of its own, since the checkout may have changes, or be no repository at all.
    cmd!(shell, "git init --quiet --bare source.git").run()?;
    let git =
        || cmd!(shell, "git --git-dir {scratch}/source.git --work-tree {checkout} -C {checkout}").quiet();
    git().args(["add", "--all"]).run()?;
    git()
        .args([
            "-c",
            "user.name=xtask",
            "-c",
            "user.email=",
            "commit",
            "--quiet",
            "--no-gpg-sign",
            "-m",
            "Test",
        ])
        .run()?;
    // Cargo takes a git checkout for unchanging, and would reuse the crates of an earlier run's.
    let ours = ["user", "core", "linux", "model", "netfilter", "policy", "vpc", "ebpf"]
        .map(|name| format!("--package=probe-{name}"));
    cmd!(shell, "env -C {checkout} cargo clean --quiet {ours...}").run()?;
    // --debug reuses the dependencies that the unit tests built.
    cmd!(
        shell,
        "cargo install --quiet --locked --git file://{scratch}/source.git probe-user --root installed"
    )
    .args(["--debug", "--target-dir"])
    .arg(checkout.join("target"))
    .run()?;
    Ok(Installed(folder))
}

pub fn test(shell: &Shell, Installed(scratch): &Installed) -> Result<()> {
    let (lab, scratch) = (build::static_programs(shell, ARCH)?.join("lab"), scratch.path());
    for folder in [scratch.join(release_name(ARCH)), scratch.join("installed/bin")] {
        shell.copy_file(&lab, &folder)?;
        machine::as_root(shell, folder.join("lab")).args(["test", SCENARIO]).run()?;
    }
    Ok(())
}
