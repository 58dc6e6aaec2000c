//! `probe trace`: on this machine, or on others.

use std::time::Duration;

use anyhow::Result;

use super::{
    Found, Invocation,
    cluster::ClusterFlags,
    flags::{Flags, RecordFlag, duration},
    remote::RemoteFlags,
};
use crate::{node, remote};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub flags: Flags,
    #[command(flatten)]
    pub record: RecordFlag,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, env = "PROBE_DURATION", value_parser = duration)]
    pub duration: Option<Duration>,
    #[command(flatten)]
    remote: RemoteFlags,
    #[command(flatten)]
    pub kubernetes: ClusterFlags,
}

pub async fn run(arguments: Arguments, invocation: &Invocation) -> Result<Found> {
    let Arguments { flags, record, duration, remote, kubernetes } = &arguments;
    flags.targets.validate(&flags.expect)?;
    if remote.is_wanted(invocation, kubernetes) {
        remote::run(remote::Job {
            verb: remote::Verb::Trace(*duration),
            flags,
            record,
            remote,
            kubernetes,
            invocation,
        })
        .await
    } else {
        flags.require_whole_pod_name()?;
        node::trace(arguments).await
    }
}
