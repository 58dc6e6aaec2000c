//! A packet as netfilter sees it, and what a ruleset may do with it.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::packet::{Protocol, Tracking, Tuple};

const CONNTRACK_PRIORITY: i32 = -200;
const DNAT_PRIORITY: i32 = -100;
const SNAT_PRIORITY: i32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Backend {
    /// Includes iptables-nft.
    Nftables,
    IptablesLegacy,
}

impl Backend {
    pub fn id(self) -> &'static str {
        if self == Self::Nftables { "nftables" } else { "iptables-legacy" }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Hook {
    Prerouting,
    Input,
    Forward,
    Output,
    Postrouting,
    Ingress,
    Egress,
}

impl Hook {
    /// In the order of the kernel's hook numbers.
    pub const IP: [Self; 5] = [Self::Prerouting, Self::Input, Self::Forward, Self::Output, Self::Postrouting];

    pub fn id(self) -> &'static str {
        ["prerouting", "input", "forward", "output", "postrouting", "ingress", "egress"][self as usize]
    }

    /// Conntrack and DNAT run in the hooks by which a packet enters the stack.
    pub fn is_entrance(self) -> bool {
        matches!(self, Self::Prerouting | Self::Output)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Family {
    Ip,
    Ip6,
    Inet,
    Bridge,
    Netdev,
    Arp,
}

impl Family {
    pub fn id(self) -> &'static str {
        ["ip", "ip6", "inet", "bridge", "netdev", "arp"][self as usize]
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Interface {
    /// 0 where the hook has no such interface.
    pub index: u32,
    pub name: String,
}

/// A packet at a hook. What is `None` is unknown, and so is any test of it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Subject {
    pub hook: Hook,
    /// At the bridge's own hook of that name, not IP's.
    pub bridged: bool,
    pub protocol: Protocol,
    pub tuple: Tuple,
    pub reply: bool,
    pub tcp_flags: u8,
    pub ttl: Option<u8>,
    pub length: Option<u32>,
    pub mark: Option<u32>,
    pub input: Option<Interface>,
    pub output: Option<Interface>,
    pub tracking: Tracking,
    pub source_is_local: bool,
    pub destination_is_local: bool,
    /// It is ARP or neighbour discovery between the addresses of `tuple`, whose ports then mean nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discovery: Option<Discovery>,
    /// It skips the chains of a lower priority, and so has `mark` when it comes to those of this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub from_priority: Option<i32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Discovery {
    Question,
    Answer,
}

impl Subject {
    pub fn is_arp(&self) -> bool {
        self.discovery.is_some() && self.tuple.source.is_ipv4()
    }

    /// The addresses that `base` saw. The packet was dropped later, maybe after NAT in the same hook.
    pub fn tuple_at(&self, base: &BaseChain) -> Tuple {
        let Some(entry) = self.tracking.entry().filter(|_| !self.bridged) else { return self.tuple };
        let arrived = if self.reply { entry.reply } else { entry.original };
        match self.hook {
            Hook::Prerouting | Hook::Output if base.nat || base.priority < DNAT_PRIORITY => {
                Tuple { destination: arrived.destination, ..self.tuple }
            }
            Hook::Input | Hook::Postrouting if base.nat || base.priority < SNAT_PRIORITY => {
                Tuple { source: arrived.source, ..self.tuple }
            }
            _ => self.tuple,
        }
    }
}

/// A chain that is attached to a hook.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BaseChain {
    pub backend: Backend,
    pub family: Family,
    pub table: String,
    pub name: String,
    pub hook: Hook,
    pub priority: i32,
    pub nat: bool,
    pub drops_by_default: bool,
    /// The devices of an ingress or egress chain.
    pub devices: Vec<String>,
    /// Its table has the flag `dormant`, so it gets no packets.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_dormant: bool,
}

impl BaseChain {
    pub fn precedes_conntrack(&self) -> bool {
        self.family == Family::Bridge
            || self.hook == Hook::Ingress
            || (self.hook.is_entrance() && self.priority < CONNTRACK_PRIORITY)
    }

    /// The iptables command that manages this chain, if one does. Editing its tables with `nft` can
    /// leave rules that iptables cannot read.
    pub fn iptables_tool(&self) -> Option<String> {
        let stem = match self.family {
            Family::Ip => "iptables",
            Family::Ip6 => "ip6tables",
            _ => return None,
        };
        let standard = ["filter", "nat", "mangle", "raw", "security"].contains(&self.table.as_str())
            && self.name == self.hook.id().to_uppercase();
        standard
            .then(|| format!("{stem}-{}", if self.backend == Backend::Nftables { "nft" } else { "legacy" }))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Accept,
    Drop,
    Reject,
    /// `None` for a redirect, or where the address cannot be worked out.
    Dnat(Option<SocketAddr>),
    Snat,
    /// A program that listens on this queue decides. Without one it is dropped, unless the rule says otherwise.
    Queue(Option<u16>),
    /// It is dropped unless a transparent proxy listens.
    Tproxy,
}

impl Action {
    pub fn discards(self) -> bool {
        matches!(self, Self::Drop | Self::Reject)
    }

    pub fn translates(self) -> bool {
        matches!(self, Self::Dnat(_) | Self::Snat)
    }

    pub fn may_discard(self) -> bool {
        self.discards() || matches!(self, Self::Queue(_) | Self::Tproxy)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RuleRef {
    pub chain: String,
    /// Counted from 1, as `iptables --line-numbers` does.
    pub position: usize,
    pub handle: Option<u64>,
    pub text: String,
    pub comment: Option<String>,
    pub packets: Option<u64>,
    /// The range that it demands the source to be in.
    #[serde(default)]
    pub source: Option<IpNet>,
    /// In the syntax of the tool that manages its chain.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub listing: Option<String>,
}

// Recordings keep only a rule's description, so what rules need to know of it is told from that, here.
impl RuleRef {
    pub fn drops_everything(&self) -> bool {
        self.text == "drop"
    }

    pub fn tests_the_mark(&self) -> bool {
        self.text.match_indices("mark ").any(|(at, _)| !self.text[at..].starts_with("mark set"))
    }

    pub fn tests_the_route_back(&self) -> bool {
        self.text.contains("rpfilter") || self.text.contains("fib")
    }
}

/// One way in which a base chain may finish with a packet.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ending {
    pub action: Action,
    /// `None` for the chain's policy.
    pub rule: Option<RuleRef>,
    /// The chains and maps that lead there from the base chain.
    pub via: Vec<String>,
    /// Neither the rule nor a jump that leads to it tests anything, so it stands in for a policy.
    #[serde(default)]
    pub catch_all: bool,
    /// The jump into the rule's chain. For the policy, the RETURN or goto that skips the rest of the base chain.
    #[serde(default)]
    pub entry: Option<Box<RuleRef>>,
    /// Since that jump: the comments of the jumps taken, and of the first rule of each chain entered.
    #[serde(default)]
    pub trail: Vec<String>,
    /// The address that an SNAT gives. Masquerading has none of its own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snat_to: Option<IpAddr>,
}

/// What a rule does to a packet, short of a verdict. `None` is a value that cannot be worked out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Act {
    Mark,
    Notrack,
    Zone(Option<u16>),
    Ttl(Option<u8>),
    Address {
        source: bool,
        to: Option<IpAddr>,
    },
    Port {
        source: bool,
        to: Option<u16>,
    },
    /// It rewrites another field that the receiver relies on.
    Field,
    /// It sends the packet out of a device of its own choice.
    Forward,
    /// It answers the SYN in the server's place.
    Synproxy,
    /// It would translate the packet, but its table is dormant.
    Dormant,
    /// It skips the rest of a NAT chain.
    Return,
    /// It changes nothing that decides the packet's way, such as its DSCP.
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acted {
    pub act: Act,
    pub rule: RuleRef,
    /// Otherwise it hangs on a test that cannot be decided.
    pub is_certain: bool,
}

/// A rule of a NAT chain that kept the packet from a later translation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shadow {
    pub by: RuleRef,
    pub hidden: Ending,
}

impl Ending {
    /// Nobody singled this packet out: it fell through.
    pub fn is_default(&self) -> bool {
        if self.rule.is_none() { self.entry.is_none() } else { self.catch_all }
    }

    pub fn comment(&self) -> &str {
        self.rule.as_ref().and_then(|rule| rule.comment.as_deref()).unwrap_or_default()
    }
}

/// Everything that a base chain may do with a packet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Walk {
    pub base: BaseChain,
    pub endings: Vec<Ending>,
    /// False if a chain could not be read or a limit was reached.
    pub complete: bool,
    /// The chains that the base chain's own rules jump to, whether or not for this packet.
    pub jumps: Vec<String>,
    /// The chains with rules in them that this packet may have entered.
    #[serde(default)]
    pub entered: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub acts: Vec<Acted>,
    /// The packet's mark afterwards, if all of it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<u32>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shadow: Option<Box<Shadow>>,
}

impl Walk {
    /// One that has no other way to end.
    pub fn ending_at(base: BaseChain, ending: Ending) -> Self {
        let (jumps, entered, acts) = Default::default();
        Self { base, endings: vec![ending], complete: true, jumps, entered, acts, mark: None, shadow: None }
    }
}

/// `nft` parses its arguments again, so a name with its syntax in it cannot be quoted safely.
pub fn plain(name: &str) -> Option<&str> {
    name.chars().all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c)).then_some(name)
}
