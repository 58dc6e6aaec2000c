//! The programs from elsewhere that the tests run. None is installed as a service.

use std::{
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{debian::Archive, machine};

const KUBERNETES: &str = "1.34.3";
const ETCD: &str = "3.4.16";
const HELM: &str = "4.2.0";
const COREDNS: &str = "1.8.4";
const AWSCLI: &str = "1.46.3";
const MOTO: &str = "5.2.7";
pub const KUBERNETES_PROGRAMS: [&str; 8] = [
    "etcd",
    "helm",
    "kube-apiserver",
    "kube-controller-manager",
    "kube-proxy",
    "kube-scheduler",
    "kubectl",
    "kubelet",
];

/// CoreDNS, or one of [`KUBERNETES_PROGRAMS`]: from PATH, else from conda-forge, else from its makers.
pub fn kubernetes(shell: &Shell, name: &str) -> Result<PathBuf> {
    if let Some(path) = machine::find_program(name) {
        return Ok(path);
    }
    let prefix = machine::cache(shell)?.join(format!("kubernetes-{KUBERNETES}-coredns-{COREDNS}"));
    let path = prefix.join("bin").join(name);
    if !path.exists() && machine::find_program("micromamba").is_some() {
        let packages = [
            format!("kubernetes-server={KUBERNETES}"),
            format!("kubernetes-client={KUBERNETES}"),
            format!("kubernetes-helm={HELM}"),
            format!("etcd={ETCD}"),
            format!("coredns={COREDNS}"),
        ];
        cmd!(shell, "micromamba create -yq -p {prefix} -c conda-forge {packages...}").run()?;
    } else if !path.exists() {
        shell.create_dir(prefix.join("bin"))?;
        download(shell, name, &path)?;
    }
    Ok(path)
}

fn download(shell: &Shell, name: &str, path: &Path) -> Result<()> {
    machine::install(shell, &["ca-certificates", "curl"])?;
    let architecture = machine::debian_architecture(std::env::consts::ARCH);
    let url = match name {
        "etcd" => format!(
            "https://github.com/etcd-io/etcd/releases/download/v{ETCD}/etcd-v{ETCD}-linux-{architecture}.tar.gz"
        ),
        "coredns" => format!(
            "https://github.com/coredns/coredns/releases/download/v{COREDNS}/coredns_{COREDNS}_linux_{architecture}.tgz"
        ),
        "helm" => format!("https://get.helm.sh/helm-v{HELM}-linux-{architecture}.tar.gz"),
        _ => format!("https://dl.k8s.io/release/v{KUBERNETES}/bin/linux/{architecture}/{name}"),
    };
    let (folder, file) = url.rsplit_once('/').context("no file name")?;
    let sums = if name == "etcd" { format!("{folder}/SHA256SUMS") } else { format!("{url}.sha256") };
    let scratch = shell.create_temp_dir()?;
    let _inside = shell.push_dir(scratch.path());
    cmd!(shell, "curl -fsSL --retry 3 -o {file} {url}").run()?;
    let (published, own) =
        (cmd!(shell, "curl -fsSL {sums}").read()?, cmd!(shell, "sha256sum {file}").read()?);
    anyhow::ensure!(published.contains(&own[..64]), "{url} does not have the checksum in {sums}");
    if file != name {
        let depth = if name == "coredns" { "0" } else { "1" };
        cmd!(shell, "tar -xzf {file} --strip-components={depth} --no-same-owner").run()?;
    }
    Ok(cmd!(shell, "install {name} {path}").run()?)
}

/// A root that holds Debian's Prometheus and CNI plugins.
pub fn debian(shell: &Shell) -> Result<PathBuf> {
    const PACKAGES: [&str; 2] = ["containernetworking-plugins", "prometheus"];
    let root = machine::cache(shell)?.join("prometheus-and-cni");
    if !root.join("usr/bin/promtool").exists() {
        eprintln!("Fetching {} from Debian", PACKAGES.join(" and "));
        machine::install(shell, &["debian-archive-keyring"])?;
        let archive =
            Archive::open(shell, &["bookworm"], machine::debian_architecture(std::env::consts::ARCH))?;
        archive.unpack(&PACKAGES, |file| PACKAGES.iter().any(|name| file.starts_with(name)), &root)?;
    }
    Ok(root)
}

/// A folder with `aws` and `moto_server`. Debian's `aws` is too old to take `AWS_ENDPOINT_URL`.
fn aws(shell: &Shell) -> Result<PathBuf> {
    let root = machine::cache(shell)?.join(format!("awscli-{AWSCLI}-moto-{MOTO}"));
    if !root.join("installed").exists() {
        eprintln!("Fetching awscli and moto from PyPI");
        machine::install(shell, &["python3-venv"])?;
        cmd!(shell, "/usr/bin/python3 -m venv {root}").run()?;
        cmd!(shell, "{root}/bin/pip install --quiet awscli=={AWSCLI} moto[ec2]=={MOTO} flask flask-cors")
            .run()?;
        shell.write_file(root.join("installed"), "")?;
    }
    Ok(root.join("bin"))
}

/// The programs that set real nodes up, by Debian suite. The lab runs them in a chroot.
const NODE_PROGRAMS: [(&str, &[&str]); 2] = [
    ("bookworm", &["firewalld", "openssh-server", "python3-boto3", "sudo", "ufw"]),
    ("trixie", &["firewalld", "systemd"]),
];

fn node_root(shell: &Shell, suite: &str, programs: &[&str]) -> Result<PathBuf> {
    const BASE: [&str; 10] = [
        "base-passwd",
        "coreutils",
        "dash",
        "dbus-daemon",
        "grep",
        "iptables",
        "kmod",
        "nftables",
        "procps",
        "sed",
    ];
    let root = machine::cache(shell)?.join(format!("{suite}-{}", programs.join("+")));
    if !root.join("unpacked").exists() {
        eprintln!("Fetching {} from Debian {suite}", programs.join(", "));
        let suites = [suite];
        let archive = Archive::open(shell, &suites, machine::debian_architecture(std::env::consts::ARCH))?;
        archive.unpack(&[&BASE, programs].concat(), |_| true, &root)?;
        shell.write_file(root.join("unpacked"), "")?;
    }
    Ok(root)
}

/// Fills the `tools` folder that the lab looks for beside itself.
pub fn link_beside(shell: &Shell, programs: &Path) -> Result<()> {
    machine::install(shell, &["openssl"])?;
    let (tools, debian) = (programs.join("tools"), debian(shell)?);
    shell.remove_path(&tools)?;
    let bin = shell.create_dir(tools.join("bin"))?;
    for name in ["coredns", "etcd", "helm", "kube-apiserver", "kube-proxy", "kubectl"] {
        symlink(kubernetes(shell, name)?, bin.join(name))?;
    }
    for name in ["prometheus", "promtool"] {
        symlink(debian.join("usr/bin").join(name), bin.join(name))?;
    }
    for name in ["aws", "moto_server"] {
        symlink(aws(shell)?.join(name), bin.join(name))?;
    }
    symlink(debian.join("usr/lib/cni"), tools.join("cni"))?;
    for (suite, programs) in NODE_PROGRAMS {
        symlink(node_root(shell, suite, programs)?, tools.join(suite))?;
    }
    Ok(symlink(shell.current_dir().join("deploy"), tools.join("deploy"))?)
}
