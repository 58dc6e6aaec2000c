//! The flags for the Kubernetes API, and `probe check --cluster`.

use std::{ffi::OsString, time::Instant};

use anyhow::{Context, Result};
use hyper::Uri;
use probe_model::{exchange::Mode, recording::Ready, text::counted};

use super::{Found, flags::Flags};
use crate::{
    cluster::{Access, Request},
    report::{Format, Report, ending::summarise},
    signals::Signals,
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
    /// From a workstation: that of a --pod without one. Without --pod, it stands for --probe-namespace
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// From a workstation: where probe's DaemonSet is, and where its privileged pods are made [default: kube-system;
    /// for those pods, without --pod, the context's]
    #[arg(long, env = "PROBE_NAMESPACE", value_name = "NAMESPACE")]
    probe_namespace: Option<String>,
}

/// Credentials never go out in the clear.
pub fn server(text: &str) -> Result<Uri, String> {
    let url = if text.contains("://") { text.to_owned() } else { format!("https://{text}") };
    let url = url.parse().ok().filter(|url: &Uri| url.scheme_str() == Some("https"));
    url.ok_or_else(|| "write it like https://192.0.2.20:6443".to_owned())
}

impl ClusterFlags {
    /// On a node, `~/.kube/config` is not used: it may be another cluster's, which has no such Node.
    pub fn access(&self) -> Access {
        access(self.kubeconfig.clone(), self.context.clone(), self.api_server.clone())
    }

    /// The namespace that the user has named for probe's own pods. Beside `--pod`, `-n` is a tenant's.
    pub fn probe_namespace(&self, names_a_pod: bool) -> Option<String> {
        self.probe_namespace.clone().or(self.namespace.clone().filter(|_| !names_a_pod))
    }

    pub fn access_as_kubectl(&self) -> Access {
        as_kubectl(self.access())
    }
}

pub fn access(kubeconfig: Option<OsString>, context: Option<String>, server: Option<Uri>) -> Access {
    let kubeconfig = kubeconfig.or_else(|| std::env::var_os("KUBECONFIG")).filter(|paths| !paths.is_empty());
    Access { kubeconfig, context, server }
}

pub fn as_kubectl(access: Access) -> Access {
    let usual = std::env::home_dir().map(|home| home.join(".kube/config")).filter(|path| path.exists());
    Access { kubeconfig: access.kubeconfig.or(usual.map(OsString::from)), ..access }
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
    report.tally.expect(&flags.expect);
    report.take_findings(&examination.findings);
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
