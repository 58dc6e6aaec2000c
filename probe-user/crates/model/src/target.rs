//! What the pods are trying to reach.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
};

use probe_netfilter::kube_proxy::Service;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum TargetKind {
    Imds,
    Api,
    Dns,
    /// Not an address: what the API server knows about nodes.
    Cluster,
}

impl TargetKind {
    pub const NETWORK: [Self; 3] = [Self::Imds, Self::Api, Self::Dns];

    pub fn id(self) -> &'static str {
        match self {
            Self::Imds => "imds",
            Self::Api => "api",
            Self::Dns => "dns",
            Self::Cluster => "cluster",
        }
    }

    pub fn service(self) -> Service {
        if self == Self::Api {
            Service::new("default", "kubernetes")
        } else {
            Service::new("kube-system", "kube-dns")
        }
    }

    pub fn title(self) -> &'static str {
        match self {
            Self::Imds => "IMDS",
            Self::Api => "Kubernetes API",
            Self::Dns => "DNS",
            Self::Cluster => "the cluster",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Target {
    #[serde(rename = "target")]
    pub kind: TargetKind,
    pub address: SocketAddr,
    /// Where the address came from, in words.
    pub source: String,
    /// Nobody said that it exists here, so it may be "not offered".
    pub default: bool,
    /// It works only if the node translates it.
    pub cluster_ip: bool,
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind.title(), self.address)
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}
