//! `probe check`: on this machine, on others, or of the cluster's records.

use anyhow::{Result, ensure};

use super::{
    Found, Invocation,
    cluster::{self, ClusterFlags},
    flags::{Flags, RecordFlag},
    remote::RemoteFlags,
    spec::host_name,
};
use crate::{node, remote};

const MAX_NAMES: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    pub flags: Flags,
    #[command(flatten)]
    pub record: RecordFlag,
    /// Also look this name up from each client, as it would; repeatable
    #[arg(long, env = "PROBE_RESOLVE", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    pub resolve: Vec<String>,
    /// Instead, examine every Node and NodeClaim. This needs only a kubeconfig, and no root or node
    #[arg(long, env = "PROBE_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    #[command(flatten)]
    remote: RemoteFlags,
    #[command(flatten)]
    pub kubernetes: ClusterFlags,
}

pub async fn run(arguments: Arguments, invocation: &Invocation) -> Result<Found> {
    let Arguments { flags, record, resolve, remote, kubernetes, .. } = &arguments;
    flags.targets.validate(&flags.expect)?;
    ensure!(
        resolve.len() <= MAX_NAMES,
        "there are {} names to resolve, and the limit is {MAX_NAMES}",
        resolve.len()
    );
    if arguments.cluster {
        ensure!(
            record.record.is_none(),
            "--cluster traces nothing, so there is nothing for --record to keep"
        );
        ensure!(!remote.names_nodes(), "--cluster examines every Node's records, and runs on none");
        cluster::check(flags, kubernetes).await
    } else if remote.is_wanted(invocation, kubernetes) {
        remote::run(remote::Job { verb: remote::Verb::Check, flags, record, remote, kubernetes, invocation })
            .await
    } else {
        flags.require_whole_pod_name()?;
        node::check(arguments).await
    }
}
