//! Changes to the state that a trail reads, and who made them.

use std::{net::IpAddr, time::SystemTime};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    network::{IpsecPolicy, Link, Neighbour, PolicyRule, Qdisc, Route, TcFilter},
    words::Sentence,
};

/// The sysctls that the kernel sends a notice of. `*` stands for a device, `all` or `default`.
pub const ANNOUNCED_SYSCTLS: [&str; 5] = [
    "net/ipv4/conf/*/forwarding",
    "net/ipv4/conf/*/rp_filter",
    "net/ipv4/conf/*/proxy_arp",
    "net/ipv6/conf/*/forwarding",
    "net/ipv6/conf/*/proxy_ndp",
];
/// The others that a trail reads. These are compared from time to time, and only on the node.
pub const POLLED_SYSCTLS: [&str; 23] = [
    "net/ipv4/conf/*/arp_ignore",
    "net/ipv4/conf/*/arp_filter",
    "net/ipv4/conf/*/accept_local",
    "net/ipv4/conf/*/route_localnet",
    "net/ipv4/conf/*/src_valid_mark",
    "net/ipv6/conf/*/disable_ipv6",
    "net/ipv6/conf/*/hop_limit",
    "net/ipv4/neigh/*/mcast_solicit",
    "net/ipv6/neigh/*/mcast_solicit",
    "net/ipv4/neigh/default/gc_thresh3",
    "net/ipv6/neigh/default/gc_thresh3",
    "net/ipv4/ip_default_ttl",
    "net/ipv4/ip_early_demux",
    "net/ipv4/tcp_early_demux",
    "net/ipv4/udp_early_demux",
    "net/bridge/bridge-nf-call-iptables",
    "net/bridge/bridge-nf-call-ip6tables",
    "net/netfilter/nf_conntrack_max",
    "net/netfilter/nf_conntrack_tcp_be_liberal",
    "net/netfilter/nf_conntrack_tcp_timeout_established",
    "net/netfilter/nf_conntrack_tcp_timeout_syn_sent",
    "net/netfilter/nf_conntrack_udp_timeout",
    "net/netfilter/nf_conntrack_udp_timeout_stream",
];

/// The key that the journal has a sysctl under: two of them have a second name.
pub fn sysctl_key(key: &str) -> &str {
    match key {
        "net/ipv4/ip_forward" => "net/ipv4/conf/all/forwarding",
        "net/nf_conntrack_max" => "net/netfilter/nf_conntrack_max",
        key => key,
    }
}

pub fn is_among(key: &str, patterns: &[&str]) -> bool {
    let key = sysctl_key(key);
    patterns.iter().any(|pattern| match pattern.split_once('*') {
        Some((start, end)) => key.starts_with(start) && key.ends_with(end),
        None => key == *pattern,
    })
}

/// `None` for the node's namespace, and for a pod's the id that it has there.
pub type Scope = Option<i32>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Actor {
    pub process: String,
    /// In the first PID namespace.
    pub pid: u32,
    pub parent: String,
    /// Its systemd unit, or its pod as `NAMESPACE/NAME`.
    pub owner: Option<String>,
}

impl Actor {
    /// Whether it, its parent or its unit has a name that starts with one of these.
    pub fn is_one_of(&self, names: &[&str]) -> bool {
        let unit = self.owner.as_ref().filter(|owner| !owner.contains('/'));
        [&self.process, &self.parent]
            .into_iter()
            .chain(unit)
            .any(|own| names.iter().any(|name| own.starts_with(name)))
    }
}

/// When a change was made, and by whom.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub time: SystemTime,
    /// Given where the kernel sent no notice: the change lies between this and `time`.
    pub after: Option<SystemTime>,
    pub actor: Option<Actor>,
}

/// A setting of a device that changes on its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Aspect {
    Mac,
    Up,
    Mtu,
    Master,
    Flags,
}

impl Aspect {
    pub const ALL: [Self; 5] = [Self::Mac, Self::Up, Self::Mtu, Self::Master, Self::Flags];

    /// Gives `link` the setting that `other` has, and says whether that differed.
    pub fn copy(self, other: &Link, link: &mut Link) -> bool {
        fn set<T: PartialEq + Clone>(own: &mut T, other: &T) -> bool {
            std::mem::replace(own, other.clone()) != *other
        }
        match self {
            Self::Mac => set(&mut link.mac, &other.mac),
            Self::Up => set(&mut link.up, &other.up),
            Self::Mtu => set(&mut link.mtu, &other.mtu),
            Self::Master => set(&mut link.master, &other.master),
            Self::Flags => {
                let mut flags = other.flags.clone();
                // These follow from the other end, and from its addresses.
                (flags.deprecated, flags.unrouted) =
                    (link.flags.deprecated.clone(), link.flags.unrouted.clone());
                (flags.no_carrier, flags.tentative) = (link.flags.no_carrier, link.flags.tentative.clone());
                set(&mut link.flags, &flags) | set(&mut link.hairpin, &other.hairpin)
            }
        }
    }
}

/// The value of one thing, before or after a change.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Link(Aspect, Box<Link>),
    Address(u32, IpNet),
    Route(Route),
    PolicyRule(Box<PolicyRule>),
    Neighbour(Neighbour),
    Qdisc(u32, Qdisc),
    Filter(u32, TcFilter),
    Ipsec(IpsecPolicy),
    Sysctl(String, i64),
}

impl State {
    /// Whether it may bear on packets between these addresses, other than by being on one of their devices.
    pub fn concerns(&self, addresses: &[IpAddr]) -> Option<bool> {
        let covers = |range: &IpNet| addresses.iter().any(|address| range.contains(address));
        match self {
            Self::Route(route) => Some(covers(&route.destination)),
            Self::PolicyRule(rule) => Some(rule.inverted || rule.from.iter().chain(&rule.to).all(covers)),
            Self::Neighbour(entry) => Some(addresses.contains(&entry.address)),
            Self::Ipsec(policy) => Some(covers(&policy.source) && covers(&policy.destination)),
            Self::Address(_, subnet) => covers(subnet).then_some(true),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub stamp: Stamp,
    /// `None` where there was none, or its value was not seen.
    pub old: Option<State>,
    /// `None` for a deletion.
    pub new: Option<State>,
}

/// A change to a ruleset.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleEntry {
    pub stamp: Stamp,
    /// The rule, policy or element, and the chain or set that it is in.
    pub item: String,
    pub holder: String,
    pub is_addition: bool,
}

/// What the journal has on one question.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Extract<T> {
    /// From the latest backwards.
    pub entries: Vec<T>,
    /// It lacks nothing from this time on.
    pub since: SystemTime,
    /// Something after probe's start was lost or pushed out.
    pub has_gap: bool,
}

/// The change that made a finding's culprit.
#[derive(Clone, Debug)]
pub struct Changed {
    pub stamp: Stamp,
    pub what: Sentence,
}
