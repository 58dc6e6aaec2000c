//! What the host's files and its dataplane say.

use std::{collections::BTreeSet, fmt, net::IpAddr};

use probe_netfilter::chains::Backend;
use serde::{Deserialize, Serialize};

use crate::network::Mac;

/// A setting to look for in the host's files.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Topic {
    /// The `MACAddressPolicy` in force for this veth.
    MacPolicy {
        name: String,
        mac: Option<Mac>,
    },
    /// The same for this VXLAN device.
    TunnelMacPolicy {
        name: String,
        mac: Option<Mac>,
    },
    /// The assignment that wins for any of these paths below `/proc/sys`, which mean the same.
    Sysctl(Vec<String>),
    /// The same in `/etc/sysctl.conf`, which only `sysctl --system` applies.
    SysctlConf(Vec<String>),
    /// A hotplug rule that hands this interface to ifupdown.
    Ifupdown(String),
    /// systemd-networkd runs, and removes rules that are not its own.
    ForeignRules,
    Ec2NetUtils,
    /// ufw is enabled.
    Ufw,
    /// The resolvers that the kubelet gives to pods.
    ClusterDns,
    /// The pod range in the CNI's configuration that holds this address.
    PodRange(IpAddr),
    /// The routing table that the VPC CNI chose for the pod at this veth.
    EniTable(String),
}

/// A place in a file, by the path that it has on the host.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quote {
    pub path: String,
    /// 0 if the file as a whole is meant.
    pub line: usize,
    pub text: String,
    pub value: String,
}

impl Quote {
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

impl fmt::Display for Quote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.line == 0 {
            write!(f, "{}: {}", self.path, self.text)
        } else {
            write!(f, "{}:{}: {}", self.path, self.line, self.text)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ModuleState {
    Loaded,
    BuiltIn,
    Installed,
    Missing,
}

/// What implements Services, from what is in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ProxyMode {
    Iptables,
    Nftables,
    Ipvs,
    Ebpf,
    Ovs,
    None,
    /// No node was looked at, as in `check --cluster`.
    #[default]
    #[serde(rename = "")]
    Unread,
}

impl ProxyMode {
    pub fn is_kube_proxys(self) -> bool {
        matches!(self, Self::Iptables | Self::Nftables | Self::Ipvs)
    }

    pub fn id(self) -> &'static str {
        ["iptables", "nftables", "ipvs", "ebpf", "ovs", "none", ""][self as usize]
    }
}

/// Who implements pod networking and Services here.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Networking {
    pub cni: String,
    pub proxy_mode: ProxyMode,
    /// The backends that hold any of iptables' tables.
    pub iptables_backends: BTreeSet<Backend>,
}

/// How a request of `check` ended, as its own socket saw it. Without eBPF that is all there is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Reply {
    pub error: Option<String>,
    pub errno: Option<i32>,
    /// Something answered at that address.
    pub connected: bool,
    /// An HTTP status or a DNS rcode that refuses.
    pub refusal: Option<u16>,
    /// A metadata service that is not AWS's.
    pub foreign: bool,
    /// The TTL with which the token reply to the host's own request arrived.
    pub host_token_ttl: Option<u8>,
}

/// In the order: for any NAT, for iptables' DNAT, for masquerading, for bridged traffic.
pub const MODULES: [&str; 8] = [
    "nf_conntrack",
    "nf_nat",
    "xt_nat",
    "xt_comment",
    "xt_conntrack",
    "xt_mark",
    "xt_MASQUERADE",
    "br_netfilter",
];

/// The dotted name of a path below `/proc/sys`. A dot within an interface's name becomes a slash.
pub fn sysctl_name(key: &str) -> String {
    let swap = |c| match c {
        '/' => '.',
        '.' => '/',
        c => c,
    };
    key.chars().map(swap).collect()
}
