//! `probe check`: on this machine, on others, or of the cluster's records.

use anyhow::{Result, ensure};

use super::{
    Found,
    cluster::{self, ClusterFlags},
    flags::{AwsFlag, Flags, InboundFlag, RecordFlag},
    remote::RemoteFlags,
};
use crate::{
    node,
    plan::{Results, Work, spec::host_name},
    remote,
};

const MAX_NAMES: usize = 16;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    record: RecordFlag,
    #[command(flatten)]
    aws: AwsFlag,
    /// Also look this name up from each client, as it would; repeatable
    #[arg(long, env = "PROBE_RESOLVE", value_name = "NAME", value_delimiter = ',', value_parser = host_name)]
    resolve: Vec<String>,
    /// Exit 2 if fewer pods were asked, on all nodes together
    #[arg(long, env = "PROBE_MIN_PODS", value_name = "N", default_value_t = 0, hide_default_value = true)]
    min_pods: usize,
    /// Instead, examine every Node and NodeClaim. This needs only a kubeconfig, and no root or node
    #[arg(long, env = "PROBE_CLUSTER", value_parser = clap::builder::FalseyValueParser::new())]
    cluster: bool,
    #[command(flatten)]
    remote: RemoteFlags,
    #[command(flatten)]
    kubernetes: ClusterFlags,
}

pub async fn run(arguments: Arguments, is_plugin: bool) -> Result<Found> {
    let Arguments { flags, record, aws, resolve, min_pods, cluster, remote, kubernetes } = arguments;
    let (plan, results) = (
        flags.plan(InboundFlag::default())?,
        Results { format: flags.output, record: record.record, min_pods, asks_aws: aws.aws },
    );
    ensure!(
        resolve.len() <= MAX_NAMES,
        "there are {} names to resolve, and the limit is {MAX_NAMES}",
        resolve.len()
    );
    if cluster {
        ensure!(
            results.record.is_none(),
            "--cluster traces nothing, so there is nothing for --record to keep"
        );
        ensure!(!aws.aws, "--cluster sends no request, so there is none for --aws to follow");
        ensure!(min_pods == 0, "--cluster asks from no pod, so --min-pods cannot be met");
        ensure!(!remote.names_nodes(), "--cluster examines every Node's records, and runs on none");
        cluster::check(&flags, &kubernetes).await
    } else if remote.is_wanted(is_plugin, &kubernetes) {
        remote::run(remote.job(plan, Work::Check(resolve), &kubernetes), results).await
    } else {
        plan.require_whole_pod_name()?;
        node::run(plan, Work::Check(resolve), kubernetes.access(), results).await
    }
}
