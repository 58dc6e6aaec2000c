//! `probe daemon`.

use std::{net::SocketAddr, path::PathBuf};

use super::{
    Found,
    cluster::ClusterFlags,
    flags::{Flags, InboundFlag},
};
use crate::{node, plan::Daemon, report::Format};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    inbound: InboundFlag,
    /// Where to serve /metrics, /healthz, /readyz and, to loopback clients only, /findings; repeatable
    #[arg(long, env = "PROBE_LISTEN", value_name = "ADDR:PORT", default_value = "127.0.0.1:9654")]
    #[arg(value_delimiter = ',', value_parser = listen_address)]
    listen: Vec<SocketAddr>,
    /// Keep a recording of each new finding in this folder: 64 MiB at most, the oldest out first
    #[arg(long, env = "PROBE_RECORD_DIR", value_name = "DIR")]
    record: Option<PathBuf>,
    #[command(flatten)]
    kubernetes: ClusterFlags,
    /// Do not post findings as Events on Pods and Nodes
    #[arg(long, env = "PROBE_NO_EVENTS", value_parser = clap::builder::FalseyValueParser::new())]
    no_events: bool,
    /// Set the Node's condition ProbeNetworkFault while a fault of this node cuts its pods off
    #[arg(long, env = "PROBE_NODE_CONDITION", value_parser = clap::builder::FalseyValueParser::new())]
    node_condition: bool,
}

/// IPv4 may be in brackets too, since a manifest does not know the family of its node's address.
fn listen_address(text: &str) -> Result<SocketAddr, &'static str> {
    let address = text.parse().or_else(|_| text.replace(['[', ']'], "").parse());
    address.map_err(|_| "write it like 127.0.0.1:9654 or [::]:9654")
}

impl Arguments {
    pub fn logs_json(&self) -> bool {
        self.flags.output == Format::Json
    }
}

pub async fn run(arguments: Arguments) -> anyhow::Result<Found> {
    let Arguments { flags, inbound, listen, record, kubernetes, no_events, node_condition } = arguments;
    let plan = flags.plan(inbound)?;
    plan.require_whole_pod_name()?;
    let daemon = Daemon {
        format: flags.output,
        listen,
        record_dir: record,
        posts_events: !no_events,
        sets_condition: node_condition,
    };
    node::daemon(plan, kubernetes.access(), daemon).await
}
