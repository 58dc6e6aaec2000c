//! `probe agent`, which a workstation starts on a node. Its flags come from the environment of a DaemonSet's pod.

use anyhow::Result;

use super::{Found, cluster::ClusterFlags, flags::Flags};
use crate::node;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    kubernetes: ClusterFlags,
}

pub async fn run(Arguments { flags, kubernetes }: Arguments) -> Result<Found> {
    node::serve(flags.plan(Default::default())?, kubernetes.access()).await
}
