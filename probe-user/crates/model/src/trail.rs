//! The trail: every decision that the kernel made for a request and its reply, with the state that made it.
//!
//! It knows nothing of causes. A sentence about a decision takes that decision's type as its argument.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use probe_netfilter::chains::{Act, BaseChain, Ending, Hook, RuleRef};

use crate::{
    dataplane::Dataplane,
    errno::Errno,
    event::{Entry, Namespace, Packet, Protocol, Tuple},
    network::{
        BoundSocket, IpsecPolicy, Link, Mac, Neighbour, PolicyRule, Qdisc, Route, RouteKind, SourcePorts,
        TcFilter,
    },
    path::Zone,
};

#[derive(Clone, Debug, Default)]
pub struct Trail {
    pub decisions: Vec<Decision>,
    /// An index into `decisions`.
    pub culprit: Option<usize>,
}

/// The packet that a decision was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    Request,
    Reply,
    /// The ARP or neighbour discovery that one of them waited for.
    Discovery,
}

#[derive(Clone, Debug)]
pub struct Decision {
    pub namespace: Namespace,
    pub zone: Zone,
    pub leg: Leg,
    pub what: Decided,
}

#[derive(Clone, Debug)]
pub enum Decided {
    Sent(Sent),
    /// The errno is given where it is known.
    ConnectFailed(SocketAddr, Option<Errno>),
    Ports(SourcePorts),
    Ipsec(IpsecPolicy),
    Rule(Box<RuleAct>),
    Verdict(Verdict),
    Conntrack(Tracked),
    Bypass(Bypass),
    /// IPVS sent it to this endpoint, or has none.
    Balanced(SocketAddr, Option<SocketAddr>),
    Route(Box<Routing>),
    /// Forwarding is off for what comes in by this interface. The key is that of the sysctl.
    NotForwarded {
        interface: String,
        key: String,
    },
    ReversePath(Box<ReversePath>),
    Martian(Martian),
    /// It came to be forwarded with this TTL.
    Expired(u8),
    /// It came back to this device unchanged.
    Looped(String),
    /// It had been given its socket before it was routed, and such a packet is not forwarded.
    EarlyDemux(String),
    NextHop(Box<NextHop>),
    Unanswered(Box<Unanswered>),
    Device(Box<Device>),
    Switched(Box<Switched>),
    Queue(Queue),
    Program(Program),
    Translated(Box<Translated>),
    Redirected(Redirected),
    /// Open vSwitch took it at this device.
    Entered(Dataplane, String),
    Listener(Box<Listener>),
    /// The kernel dropped it for a reason that no state which was read accounts for.
    Dropped(Box<Packet>),
    /// It did something else than the state says. The packet is right.
    Unseen(Box<Packet>),
    Left(Box<Left>),
    /// No hook showed it after this.
    Vanished,
}

#[derive(Clone, Debug)]
pub struct Sent {
    pub tuple: Tuple,
    pub ttl: u8,
    pub ttl_from: TtlSource,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TtlSource {
    Sysctl(String),
    Route,
    /// Neither of those has it, so the socket itself does.
    Socket,
    Unknown,
}

/// A netfilter rule that changed the packet or its fate, and let it go on.
#[derive(Clone, Debug)]
pub struct RuleAct {
    pub base: BaseChain,
    pub rule: RuleRef,
    pub effect: RuleEffect,
    pub is_certain: bool,
    /// The translation, or for a mark the ACCEPT too, that the packet would otherwise have met.
    pub hides: Option<(BaseChain, Ending)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RuleEffect {
    Act(Act),
    Dnat {
        from: SocketAddr,
        to: SocketAddr,
    },
    /// `is_own` says that the namespace has the address.
    Snat {
        to: IpAddr,
        is_own: bool,
    },
    /// It ended a NAT chain.
    Accept,
}

impl RuleAct {
    pub fn is_kube_proxys(&self) -> bool {
        probe_netfilter::kube_proxy::owns(&self.base.table, &self.rule.chain)
    }
}

/// A drop in a netfilter hook, and each rule or policy that could have made it.
#[derive(Clone, Debug)]
pub struct Verdict {
    pub hook: Hook,
    pub suspects: Vec<(BaseChain, Ending)>,
}

#[derive(Clone, Debug)]
pub struct Tracked {
    pub entry: Entry,
    /// False for a reply that does not find the entry of its request.
    pub is_found: bool,
    /// The sysctl that says how long the entry lasts in its state, and its seconds.
    pub timeout: Option<(String, i64)>,
    /// Seconds since the entry last saw a packet.
    pub age: u64,
}

impl Tracked {
    pub fn has_expired(&self) -> bool {
        self.timeout.as_ref().is_some_and(|(_, seconds)| self.age as i64 >= *seconds)
    }
}

/// A bridge switched the reply of a translated request without showing it to conntrack.
#[derive(Clone, Debug)]
pub struct Bypass {
    pub bridge: String,
    pub key: &'static str,
    /// `None` where br_netfilter is not loaded.
    pub setting: Option<i64>,
}

/// What the policy rules and the tables give for one destination.
#[derive(Clone, Debug)]
pub struct Routing {
    pub destination: IpAddr,
    /// The rule that discarded it, or whose table had `route`.
    pub rule: Option<PolicyRule>,
    pub route: Option<Route>,
    /// The name of the route's device.
    pub device: Option<String>,
    /// One of the namespace's devices has the destination.
    pub is_owned: bool,
    /// It is no local route, but its device is the loopback.
    pub is_to_loopback: bool,
    /// The route gives a source address that its device does not have.
    pub borrows_source: bool,
    /// Without a route: the rule or `throw` route that passed over one, and the tables that have one.
    pub passed_over: Option<PassedOver>,
    pub unused_tables: Vec<u32>,
}

#[derive(Clone, Debug)]
pub enum PassedOver {
    Rule(PolicyRule),
    Throw(Route),
}

impl Routing {
    pub fn kind(&self) -> Option<RouteKind> {
        self.route.as_ref().map(|route| route.kind).or_else(|| self.rule.as_ref()?.discards)
    }

    pub fn is_local(&self) -> bool {
        matches!(self.kind(), Some(RouteKind::Local | RouteKind::Broadcast))
            || (self.kind() == Some(RouteKind::Anycast) && self.destination.is_ipv6())
    }

    /// The device that it leaves by.
    pub fn output(&self) -> Option<u32> {
        self.route.as_ref().filter(|route| route.kind == RouteKind::Unicast)?.device
    }

    pub fn next_hop(&self) -> IpAddr {
        self.route.as_ref().and_then(|route| route.gateway).unwrap_or(self.destination)
    }
}

/// The reverse-path filter refused it.
#[derive(Clone, Debug)]
pub struct ReversePath {
    pub ingress: Link,
    pub own_value: i64,
    pub all_value: i64,
    pub back: Routing,
    /// The way back would fit if the packet's mark counted, which takes `src_valid_mark`.
    pub ignores_mark: bool,
}

/// It has an address that may not be routed here.
#[derive(Clone, Debug)]
pub enum Martian {
    Loopback {
        address: IpAddr,
        interface: String,
    },
    OwnSource {
        address: IpAddr,
        owner: String,
    },
    /// The route back to its source is a local one. The key is that of `src_valid_mark`, if its mark chose that.
    LocalWayBack {
        back: Box<Routing>,
        by_mark: Option<String>,
    },
    /// The sender had no address of a wider scope. IPv4 then sends from 0.0.0.0.
    LinkLocalSource(IpAddr),
}

#[derive(Clone, Debug)]
pub struct NextHop {
    pub address: IpAddr,
    pub link: Link,
    pub entry: Option<Neighbour>,
}

/// Why the question for a next hop's MAC gets no answer from the namespace that it reaches.
#[derive(Clone, Debug)]
pub struct Unanswered {
    pub address: IpAddr,
    /// Where it arrives; for a sender that never asks, its own device.
    pub link: Link,
    pub why: Refusal,
}

#[derive(Clone, Debug)]
pub enum Refusal {
    /// No device there has the address, and nothing answers in its place.
    NotOwned,
    NoArp,
    /// Each key of `arp_ignore` that is too high, the highest first, and the most that would do.
    Ignores {
        keys: Vec<(String, i64)>,
        needed: i64,
    },
    /// With the key of `arp_filter`: the route back to the asker uses another device.
    Filters(String),
    /// The key of `proxy_arp`. With `has_route`, turning it on would do.
    NoProxy {
        key: String,
        is_on: bool,
        has_route: bool,
    },
    /// The asker's own sysctl of this key lets it send no question.
    NeverAsks(String),
    /// The asker's `app_solicit` makes it ask a daemon this often first.
    AsksDaemon(String, i64),
}

#[derive(Clone, Debug)]
pub struct Device {
    pub link: Link,
    pub state: DeviceState,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum DeviceState {
    Sends,
    Receives,
    Down,
    NoCarrier,
    /// It is no port of this bridge, to which its pod's subnet is routed.
    OffBridge(String),
    /// It is a port of the first, although the route uses the second.
    InBridge(String, String),
    Ipv6Off,
    /// This address of its has not passed duplicate address detection.
    Tentative(IpAddr),
    /// The table `local` has lost the route for this address of its.
    NoLocalRoute(IpAddr),
    /// This macvlan takes all of its frames.
    Covered(String),
    /// It has the MAC of its bridge, or of what is behind another port of that. This names the bridge or the port.
    SharesMac(String),
    /// A packet of this length exceeds this MTU, which is its route's own or else a device's.
    TooBig {
        length: u32,
        mtu: u32,
        by_route: bool,
    },
    /// The frame has this MAC, which is not the device's.
    OtherHost(Mac),
}

/// What a bridge did with a frame.
#[derive(Clone, Debug)]
pub struct Switched {
    pub bridge: Link,
    pub mac: Option<Mac>,
    pub port: Option<Link>,
    pub how: Switching,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Switching {
    /// To `port`, by a static entry or else by a learnt one or by flooding.
    Forwards { is_static: bool },
    /// It takes the frame itself, since its entry at `port` is a local one.
    Keeps,
    /// `port` is in this STP state.
    Blocked(u8),
    /// Both `port` and this one, by which it came in, are isolated.
    Isolated(String),
    /// It came in by `port`, which has hairpin mode off.
    NoHairpin,
    /// It would have to flood the frame, and `port` has this setting, which prevents that.
    NoFlood(&'static str),
    /// It came in by `port`, which is locked and has no entry for its source.
    Locked,
    /// No device on the bridge has the MAC.
    NoSuchMac,
}

#[derive(Clone, Debug)]
pub struct Queue {
    pub device: String,
    pub qdiscs: Vec<Qdisc>,
}

impl Queue {
    /// Whether packets wait in a qdisc that delays them on purpose.
    pub fn holds_back(&self) -> bool {
        self.qdiscs
            .iter()
            .any(|qdisc| qdisc.backlog > 0 && matches!(qdisc.kind.as_str(), "tbf" | "htb" | "netem" | "plug"))
    }
}

#[derive(Clone, Debug)]
pub struct Program {
    pub device: String,
    pub filters: Vec<TcFilter>,
    /// The id of an XDP program.
    pub xdp: Option<u32>,
}

impl Program {
    pub fn has_ebpf(&self) -> bool {
        self.filters.iter().any(TcFilter::is_program)
    }

    pub fn dataplane(&self) -> Option<Dataplane> {
        self.filters.iter().find_map(|filter| Dataplane::of_program(filter.program_name()?, &self.device))
    }
}

/// Something other than netfilter gave it other ends.
#[derive(Clone, Debug)]
pub struct Translated {
    pub by: Translator,
    pub from: Tuple,
    pub to: Tuple,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Translator {
    SocketBalancer,
    /// A mesh's proxy made a connection of its own.
    Proxy,
    Program(Option<Dataplane>),
}

/// An eBPF program handed it from one device to another, past netfilter.
#[derive(Clone, Debug)]
pub struct Redirected {
    pub by: Option<Dataplane>,
    pub from: String,
    pub to: String,
    /// It went into the pod behind that device, where no hook shows it arrive.
    pub is_into_pod: bool,
    /// Otherwise it follows only from there being no other sign of it.
    pub is_seen: bool,
}

/// The socket that takes a packet, or why none does.
#[derive(Clone, Debug)]
pub struct Listener {
    pub protocol: Protocol,
    pub tuple: Tuple,
    pub socket: Option<BoundSocket>,
    pub state: ListenerState,
    /// The namespace's counters of what its sockets have refused.
    pub errors: BTreeMap<String, u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ListenerState {
    Takes,
    /// Its sockets could not be read.
    Unknown,
    NoSocket,
    /// The socket is bound to the first device, and the packet came in by the second.
    BoundTo(String, String),
    /// The only socket there takes what comes from this address.
    ConnectedTo(SocketAddr),
    Full,
    /// The socket refused it, for this reason of the kernel's.
    Refuses(String),
    /// A reply, for a client that had asked this address.
    Unasked(SocketAddr),
}

/// It was handed to a device that leads out of the node.
#[derive(Clone, Debug)]
pub struct Left {
    pub link: Link,
    pub tuple: Tuple,
    pub next_hop: Option<IpAddr>,
}

impl Decided {
    /// Where it sends a request that was addressed elsewhere, if netfilter has no part in that.
    pub fn new_destination(&self) -> Option<SocketAddr> {
        let Self::Translated(translated) = self else { return None };
        Some(translated.to.destination).filter(|to| *to != translated.from.destination)
    }

    /// `kind` in JSON.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Sent(_) | Self::ConnectFailed(..) | Self::Ports(_) => "socket",
            Self::Ipsec(_) => "ipsec",
            Self::Rule(_) | Self::Verdict(_) => "rule",
            Self::Conntrack(_) | Self::Bypass(_) | Self::Balanced(..) => "conntrack",
            Self::Route(_)
            | Self::NotForwarded { .. }
            | Self::ReversePath(_)
            | Self::Martian(_)
            | Self::Expired(_)
            | Self::Looped(_)
            | Self::EarlyDemux(_) => "route",
            Self::NextHop(_) | Self::Unanswered(_) => "neighbour",
            Self::Device(_) | Self::Switched(_) | Self::Left(_) => "device",
            Self::Queue(_) => "queue",
            Self::Translated(translated) if translated.by == Translator::Proxy => "socket",
            Self::Program(_) | Self::Translated(_) | Self::Redirected(_) | Self::Entered(..) => "program",
            Self::Listener(_) => "listener",
            Self::Dropped(_) | Self::Unseen(_) | Self::Vanished => "unseen",
        }
    }
}
