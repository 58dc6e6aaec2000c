//! `probe policy`.

use std::{ffi::OsString, path::PathBuf, time::Instant};

use anyhow::Result;
use hyper::Uri;
use probe_policy::Protocol;

use super::{Found, cluster, print};
use crate::{
    policy::{End, Question, manifests},
    report::{self, Format, layout::Style},
};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 allowed, 1 denied, 2 could not tell.")]
pub struct Arguments {
    /// The client. In manifests, a workload's name stands for its pods
    #[arg(long, value_name = "NAMESPACE/POD|ADDRESS")]
    from: End,
    /// The server
    #[arg(long, value_name = "NAMESPACE/POD|ADDRESS|svc/NAMESPACE/NAME")]
    to: End,
    /// The server's port, or the Service's
    #[arg(long, value_name = "N[/udp|/sctp]", value_parser = port)]
    port: (u16, Protocol),
    /// Manifests in YAML or JSON, or a folder of them, in place of the API. `-` is stdin
    #[arg(short, long = "filename", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// That of the manifests that name none
    #[arg(short, long, default_value = "default")]
    namespace: String,
    /// Results go to stdout, and logs to stderr
    #[arg(short, long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    output: Format,
    /// Credentials for the API server [default: as kubectl's]
    #[arg(long, env = "PROBE_KUBECONFIG", value_name = "FILE")]
    kubeconfig: Option<OsString>,
    /// The kubeconfig's context
    #[arg(long)]
    context: Option<String>,
    /// The API server's own address
    #[arg(long, env = "PROBE_API_SERVER", value_name = "URL", value_parser = cluster::server)]
    api_server: Option<Uri>,
}

fn port(text: &str) -> Result<(u16, Protocol), String> {
    let (number, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
    let known = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    let protocol = known.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(protocol));
    let number = number.parse().ok().filter(|number| *number > 0);
    number.zip(protocol).ok_or_else(|| "write a port from 1 to 65535, like 8080 or 53/udp".to_owned())
}

pub async fn run(arguments: Arguments) -> Result<Found> {
    let Arguments {
        from,
        to,
        port: (port, protocol),
        files,
        namespace,
        output,
        kubeconfig,
        context,
        api_server,
    } = arguments;
    let question = Question { from, to, port, protocol };
    let (cluster, unevaluated) = if files.is_empty() {
        let access = cluster::as_kubectl(cluster::access(kubeconfig, context, api_server));
        (question.read(&access).await?, Vec::new())
    } else {
        manifests::read(&files, &namespace)?
    };
    let started = Instant::now();
    let judgements = question.judge(&cluster)?;
    tracing::debug!("judged in {} µs", started.elapsed().as_micros());
    print(&match output {
        Format::Json => report::policy::json(&judgements, &unevaluated),
        Format::Text => report::policy::text(&judgements, &unevaluated, Style::for_stdout()),
    })?;
    Ok(!judgements.iter().all(|judgement| judgement.allows()))
}
