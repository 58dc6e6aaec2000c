//! Generates the plain manifest, and checks what is in `deploy` as far as that needs no cluster.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{machine, tools};

const MANIFEST: &str = "deploy/probe.yaml";
const SCHEMA: [&str; 2] = ["@grafana/schema@13.2.3", "typescript@5.9.3"];
/// Grafana publishes its schema as TypeScript types, whose enums are plain strings in JSON.
const AS_TYPESCRIPT: &str = "\
    import type { Dashboard } from '@grafana/schema/dist/esm/raw/dashboard/x/Dashboard_types.gen';
    type Json<T> = T extends string ? `${T}` : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
    export const dashboard: Json<Dashboard> = ";

fn manifest(shell: &Shell) -> Result<String> {
    let helm = tools::kubernetes(shell, "helm")?;
    let rendered = cmd!(shell, "{helm} template probe deploy/chart --namespace kube-system").read()?;
    // Helm's versions differ in their blank lines.
    let lines = rendered.lines().filter(|line| !line.is_empty() && !line.starts_with("# Source:"));
    Ok(lines.fold("# Made from the chart by `cargo xtask manifest`.\n".to_owned(), |text, line| {
        text + line + "\n"
    }))
}

pub fn write_manifest(shell: &Shell) -> Result<()> {
    Ok(shell.write_file(MANIFEST, manifest(shell)?)?)
}

pub fn check(shell: &Shell) -> Result<()> {
    ensure!(
        shell.read_file(MANIFEST)? == manifest(shell)?,
        "{MANIFEST} is stale: run `cargo xtask manifest`"
    );
    let version = format!("appVersion: {}\n", env!("CARGO_PKG_VERSION"));
    ensure!(shell.read_file("deploy/chart/Chart.yaml")?.contains(&version), "the chart needs {version}");
    let (helm, promtool) =
        (tools::kubernetes(shell, "helm")?, tools::debian(shell)?.join("usr/bin/promtool"));
    let everything = "podMonitor.enabled=true,prometheusRule.enabled=true,dashboard.enabled=true,\
                      appArmorUnconfined=false,loopbackOnly=true,seLinuxType=spc_t,kubernetes.enabled=false,recordDir=/var/log/probe";
    cmd!(shell, "{helm} lint --strict --quiet deploy/chart --set {everything}").run()?;
    cmd!(shell, "{promtool} test rules deploy/alerts.test.yaml").run()?;
    for mistyped in ["prot=1", "kubernetes.event=false", "podMonitor.enabled=yes"] {
        let rendered =
            cmd!(shell, "{helm} template deploy/chart --set {mistyped}").ignore_status().output()?;
        ensure!(
            String::from_utf8_lossy(&rendered.stderr).contains("schema"),
            "the chart takes --set {mistyped}"
        );
    }
    for (values, address) in [
        ("port=9654", "127.0.0.1"),
        ("podMonitor.enabled=true", "[::]"),
        ("loopbackOnly=false", "[::]"),
        ("podMonitor.enabled=true,loopbackOnly=true", "127.0.0.1"),
    ] {
        let rendered = cmd!(shell, "{helm} template deploy/chart --set {values}").read()?;
        ensure!(
            rendered.contains(&format!("--listen={address}:9654")),
            "with {values}, it must listen on {address}"
        );
    }
    check_capabilities(shell)?;
    check_dashboard(shell)
}

/// Only the chart's set is tried out, so the unit's must be the same.
fn check_capabilities(shell: &Shell) -> Result<()> {
    let manifest = shell.read_file(MANIFEST)?;
    let added = manifest.lines().skip_while(|line| line.trim() != "add:").skip(1);
    let names: Vec<String> = added
        .map_while(|line| Some(format!("CAP_{}", line.trim().strip_prefix("- ")?.split(' ').next()?)))
        .collect();
    let line = format!("\nCapabilityBoundingSet={}\n", names.join(" "));
    ensure!(shell.read_file("deploy/probe.service")?.contains(&line), "deploy/probe.service needs{line}");
    Ok(())
}

fn check_dashboard(shell: &Shell) -> Result<()> {
    if machine::find_program("npm").is_none() {
        machine::install(shell, &["npm"])?;
    }
    let dashboard = shell.read_file("deploy/chart/files/dashboard.json")?;
    let _inside = shell.push_dir(shell.create_dir(machine::cache(shell)?.join("grafana-schema"))?);
    cmd!(shell, "npm install --silent --ignore-scripts --prefer-offline --prefix . {SCHEMA...}").run()?;
    shell.write_file("dashboard.ts", format!("{AS_TYPESCRIPT}{dashboard}"))?;
    let flags = ["--strict", "--noEmit", "--skipLibCheck", "--module", "preserve", "--target", "es2022"];
    Ok(cmd!(shell, "node_modules/.bin/tsc {flags...} dashboard.ts").run()?)
}
