//! The flags for the Kubernetes API, and `probe check --cluster`.

use std::{ffi::OsString, time::Instant};

use anyhow::{Context, Result};
use hyper::Uri;
use probe_model::{
    exchange::{Effect, Mode},
    recording::Ready,
    text::counted,
};

use super::{
    Found,
    ending::{Signals, summarise},
    flags::Flags,
};
use crate::{
    cluster::{Access, Examination, Request},
    report::{Format, Report},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Kubernetes")]
pub struct ClusterFlags {
    /// Credentials for the API server [default: $KUBECONFIG, or the pod's service account]
    #[arg(long, env = "PROBE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The API server's own address, for when its ClusterIP is what is broken
    #[arg(long, env = "PROBE_API_SERVER", value_name = "URL", value_parser = server)]
    api_server: Option<Uri>,
    /// From a workstation: the kubeconfig's context
    #[arg(long)]
    pub context: Option<String>,
    /// From a workstation: where short-lived pods are made, and that of a --pod without one
    #[arg(short, long)]
    pub namespace: Option<String>,
}

/// Credentials never go out in the clear.
fn server(text: &str) -> Result<Uri, String> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let url = url.parse().ok().filter(|url: &Uri| url.scheme_str() == Some("https"));
    url.ok_or_else(|| "write it like https://192.0.2.20:6443".to_owned())
}

impl ClusterFlags {
    pub fn access(&self) -> Access {
        let kubeconfig = self
            .kubeconfig
            .clone()
            .or_else(|| std::env::var_os("KUBECONFIG"))
            .filter(|paths| !paths.is_empty());
        Access { kubeconfig, context: self.context.clone(), server: self.api_server.clone() }
    }

    pub fn access_as_kubectl(&self) -> Access {
        let usual = std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
        Access { kubeconfig: self.access().kubeconfig.or(usual.map(OsString::from)), ..self.access() }
    }
}

pub fn take_findings(report: &mut Report, examination: &Examination) {
    for finding in &examination.findings {
        report.take(&Effect::finding(finding.clone(), false));
    }
}

pub async fn check(flags: &Flags, cluster: &ClusterFlags) -> Result<Found> {
    let started = Instant::now();
    let request =
        Request { access: cluster.access_as_kubectl(), machine: None, expectations: flags.expect.clone() };
    let examination = request.once().await.context("the cluster was not checked")?;
    let mut report = Report::new(flags.output, Mode::Check, false)?;
    report.never_skip();
    if flags.output == Format::Json {
        report.ready(&Ready { time: Some(std::time::SystemTime::now()), ..Ready::default() });
    }
    take_findings(&mut report, &examination);
    report.results(&[]);
    examination.notes.iter().for_each(|note| report.note(note));
    let verdict = if examination.findings.is_empty() {
        "Nothing in the cluster's records explains a time-out"
    } else {
        "These are not network faults"
    };
    report.conclude(format!(
        "Examined {}. {verdict}. To test a node's network, run `probe check` on it.",
        counted(examination.nodes, "Node")
    ));
    summarise(report, started.elapsed(), Signals::new()?).await
}
