//! The flags that name other machines to run on. They are no environment variables, which a node might have set.

use std::path::PathBuf;

use super::cluster::ClusterFlags;
use crate::{
    plan::{Plan, Work},
    remote::{Job, Machines},
};

/// With its registry, since CRI-O refuses a short name, and with a version, since it runs as root on the node.
const IMAGE: &str = "docker.io/library/busybox:1.37.0";

#[derive(clap::Args)]
#[command(next_help_heading = "From a workstation")]
pub struct RemoteFlags {
    /// Run there through your own ssh, under sudo; repeatable
    #[arg(long, value_name = "[USER@]HOST", value_delimiter = ',')]
    pub ssh: Vec<String>,
    #[command(flatten)]
    pub nodes: NodeFlags,
    /// Run on every Node
    #[arg(long, conflicts_with_all = ["node", "selector"])]
    pub all_nodes: bool,
    /// For the short-lived pod on a node without the DaemonSet. It needs only sh and the usual tools
    #[arg(long, env = "PROBE_IMAGE", default_value = IMAGE)]
    pub image: String,
    /// A static probe to send; repeatable, for other architectures [default: beside this one, or this one]
    #[arg(long, env = "PROBE_BINARY", value_name = "FILE", value_delimiter = ',')]
    pub binary: Vec<PathBuf>,
    /// How many nodes to run on at once
    #[arg(long, env = "PROBE_PARALLEL", value_name = "N", default_value_t = 16, value_parser = clap::value_parser!(u16).range(1..=128))]
    pub parallel: u16,
}

#[derive(clap::Args)]
pub struct NodeFlags {
    /// This Node; repeatable
    #[arg(long, value_name = "NODE", value_delimiter = ',')]
    pub node: Vec<String>,
    /// The Nodes that have these labels
    #[arg(short = 'l', long, value_name = "LABELS")]
    pub selector: Option<String>,
}

impl RemoteFlags {
    pub fn names_nodes(&self) -> bool {
        !self.ssh.is_empty() || self.all_nodes || !self.nodes.node.is_empty() || self.nodes.selector.is_some()
    }

    pub fn is_wanted(&self, is_plugin: bool, kubernetes: &ClusterFlags) -> bool {
        self.names_nodes() || is_plugin || kubernetes.context.is_some() || !crate::node::IS_POSSIBLE
    }

    pub fn job(self, plan: Plan, work: Work, kubernetes: &ClusterFlags) -> Job {
        let machines = Machines {
            ssh: self.ssh,
            nodes: self.nodes.node,
            selector: self.nodes.selector,
            all_nodes: self.all_nodes,
        };
        Job {
            // A host that ssh names may belong to another cluster than kubectl's usual one.
            access: if machines.has_only_ssh() && kubernetes.context.is_none() {
                kubernetes.access()
            } else {
                kubernetes.access_as_kubectl()
            },
            namespace: kubernetes.namespace.clone(),
            probe_namespace: kubernetes.probe_namespace(plan.pod.is_some()),
            image: self.image,
            binaries: self.binary,
            parallel: self.parallel.into(),
            machines,
            plan,
            work,
        }
    }
}
