//! `probe policy` on the manifests of a large cluster, all in one namespace, which is its worst case.

use std::{fs, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};

use super::judge;
use crate::lab::probe::binary;

const POLICIES: usize = 5000;
const PODS: usize = 50_000;
const FILE: &str = "/run/cluster.yaml";

fn manifests() -> String {
    let head = |version, kind, name| {
        format!("---\napiVersion: {version}\nkind: {kind}\nmetadata:\n  namespace: shop\n  name: {name}\n")
    };
    let pod = |number| {
        let labels = format!("  labels: {{app: app-{}, tier: tier-{}}}\n", number % POLICIES, number % 50);
        head("v1", "Pod", format!("pod-{number}"))
            + &labels
            + "spec:\n  containers: [{name: app, ports: [{name: http, containerPort: 8080}]}]\n"
    };
    let policy = |number| {
        let rule = format!(
            "{{from: [{{podSelector: {{matchLabels: {{app: app-{number}}}}}}}], ports: [{{port: http}}]}}"
        );
        head("networking.k8s.io/v1", "NetworkPolicy", format!("policy-{number}"))
            + &format!(
                "spec:\n  podSelector: {{matchLabels: {{tier: tier-{}}}}}\n  ingress: [{rule}]\n",
                number % 50
            )
    };
    let service = head("v1", "Service", "tier".to_owned())
        + "spec: {selector: {tier: tier-1}, ports: [{port: 80, targetPort: http}]}\n";
    (0..PODS).map(pod).chain((0..POLICIES).map(policy)).chain([service]).collect()
}

pub fn measure() -> Result<()> {
    fs::write(FILE, manifests())?;
    for (what, to, port) in
        [("a pod", "shop/pod-1", "8080"), ("a Service of 1,000 backends", "svc/shop/tier", "80")]
    {
        let started = Instant::now();
        let output = Command::new(binary()?)
            .args(["policy", "--from=shop/pod-0", "--to", to, "--port", port, "-f", FILE])
            .env("PROBE_LOG", "debug")
            .output()?;
        let log = String::from_utf8(output.stderr)?;
        ensure!(output.status.code() == Some(1), "{log}");
        let micros: f64 = log
            .split("judged in ")
            .nth(1)
            .and_then(|rest| rest.split(' ').next())
            .context("no time in the log")?
            .parse()?;
        println!("With parsing, {what} takes {:.2} s", started.elapsed().as_secs_f64());
        judge(&format!("seconds past parsing, for {what}"), micros / 1e6, 1.0);
    }
    Ok(())
}
