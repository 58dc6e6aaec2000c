//! `probe trace`: on this machine, or on others.

use std::time::Duration;

use anyhow::Result;

use super::{
    Found,
    cluster::ClusterFlags,
    flags::{AwsFlag, Flags, InboundFlag, RecordFlag, duration},
    remote::RemoteFlags,
};
use crate::{
    node,
    plan::{Results, Work},
    remote,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    inbound: InboundFlag,
    #[command(flatten)]
    record: RecordFlag,
    #[command(flatten)]
    aws: AwsFlag,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, env = "PROBE_DURATION", value_parser = duration)]
    duration: Option<Duration>,
    #[command(flatten)]
    remote: RemoteFlags,
    #[command(flatten)]
    kubernetes: ClusterFlags,
}

pub async fn run(arguments: Arguments, is_plugin: bool) -> Result<Found> {
    let Arguments { flags, inbound, record, aws, duration, remote, kubernetes } = arguments;
    let (plan, results) = (
        flags.plan(inbound)?,
        Results { format: flags.output, record: record.record, min_pods: 0, asks_aws: aws.aws },
    );
    if remote.is_wanted(is_plugin, &kubernetes) {
        remote::run(remote.job(plan, Work::Trace(duration), &kubernetes), results).await
    } else {
        plan.require_whole_pod_name()?;
        node::run(plan, Work::Trace(duration), kubernetes.access(), results).await
    }
}
