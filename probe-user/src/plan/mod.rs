//! What a run is to do. The command line makes one, and a workstation sends one to each node.

pub mod spec;

use std::{
    net::SocketAddr,
    path::{Path, PathBuf},
    time::Duration,
};

use probe_model::{
    event::Protocol,
    expectation::{Expectation, pod_glob},
    target::{BuiltIn, Service, TargetName},
};
use serde::{Deserialize, Serialize};

use self::spec::Spec;
use crate::report::Format;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(1);
/// Bottlerocket's admin container has the host's files there.
const BOTTLEROCKET_ROOT: &str = "/.bottlerocket/rootfs";

/// What the user did not give is `None` or empty.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plan {
    pub targets: Targets,
    pub pod: Option<String>,
    pub timeout: Option<Duration>,
    pub expect: Vec<Expectation>,
    pub node_name: Option<String>,
    pub host_root: Option<PathBuf>,
    pub verbose: bool,
    pub slow: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    /// Trace for so long, or until stopped.
    Trace(Option<Duration>),
    /// Check, and also look these names up.
    Check(Vec<String>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Targets {
    /// The built-in targets whose flag was given. One without addresses is turned off.
    pub built_in: Vec<(TargetName, Vec<SocketAddr>)>,
    pub others: Vec<Spec>,
    /// What a workstation has read of the Services among them, since a node may have no way to.
    pub service_ports: Vec<ServicePort>,
    /// Whatever connects to the node's pods and node ports.
    pub inbound: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServicePort {
    pub service: Service,
    pub name: String,
    pub protocol: Protocol,
    pub address: SocketAddr,
    /// The endpoints that are ready.
    pub endpoints: Vec<SocketAddr>,
}

/// What becomes of a run's results, on the machine where the user is.
pub struct Results {
    pub format: Format,
    pub record: Option<PathBuf>,
    pub min_pods: usize,
    /// Take findings further with EC2's API.
    pub asks_aws: bool,
}

pub struct Daemon {
    pub format: Format,
    pub listen: Vec<SocketAddr>,
    pub record_dir: Option<PathBuf>,
    pub posts_events: bool,
    pub sets_condition: bool,
}

impl Targets {
    /// `None` if its flag is not given; empty for `none`.
    pub fn given(&self, target: &BuiltIn) -> Option<Vec<SocketAddr>> {
        self.built_in.iter().find(|(name, _)| *name == target.name).map(|(_, addresses)| addresses.clone())
    }
}

impl Plan {
    pub fn timeout(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub fn host_root(&self) -> &Path {
        let usual = Some(Path::new(BOTTLEROCKET_ROOT)).filter(|root| root.is_dir());
        self.host_root.as_deref().or(usual).unwrap_or("/".as_ref())
    }

    /// Takes what this leaves open from `settings`, such as those of the DaemonSet's pod that it runs in.
    pub fn or(mut self, settings: Self) -> Self {
        self.targets.built_in.extend(settings.targets.built_in);
        if self.targets.others.is_empty() {
            self.targets.others = settings.targets.others;
        }
        Self {
            pod: self.pod.or(settings.pod),
            timeout: self.timeout.or(settings.timeout),
            expect: if self.expect.is_empty() { settings.expect } else { self.expect },
            node_name: self.node_name.or(settings.node_name),
            host_root: self.host_root.or(settings.host_root),
            ..self
        }
    }

    /// Only a workstation has a current namespace.
    pub fn require_whole_pod_name(&self) -> anyhow::Result<()> {
        self.pod.as_deref().map(pod_glob).transpose().map(drop).map_err(|why| anyhow::anyhow!("--pod: {why}"))
    }
}
