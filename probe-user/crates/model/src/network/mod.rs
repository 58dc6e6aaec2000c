//! The state of one network namespace.

mod routing;
mod sockets;
mod tc;

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub use self::{routing::*, sockets::*, tc::*};

/// Keeps recordings short.
fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// Broadcast or multicast.
    pub fn is_group(self) -> bool {
        self.0[0] & 1 == 1
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.map(|byte| format!("{byte:02x}")).join(":"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Link {
    pub index: u32,
    pub name: String,
    /// `veth`, `bridge` and so on; empty for a physical device.
    pub kind: String,
    pub mac: Option<Mac>,
    pub up: bool,
    pub loopback: bool,
    pub mtu: u32,
    pub master: Option<u32>,
    /// The device below it, or a veth's other end.
    pub peer: Option<u32>,
    /// This namespace's id for the namespace of `peer`, if that is another.
    pub peer_namespace: Option<i32>,
    pub tunnel_port: Option<u16>,
    pub addresses: Vec<IpNet>,
    /// For a bridge's port: whether a frame may go back out of it.
    #[serde(default)]
    pub hairpin: Option<bool>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub flags: LinkFlags,
}

/// Each is false or `None` on an ordinary device that works.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkFlags {
    pub no_carrier: bool,
    pub no_arp: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub group: u32,
    /// The id of its XDP program.
    pub xdp: Option<u32>,
    /// For a bridge's port: its STP state, unless that is `forwarding`.
    pub port_state: Option<u8>,
    pub isolated: bool,
    /// Frames for an unknown MAC are not flooded to this port.
    pub no_flood: bool,
    pub no_multicast_flood: bool,
    pub no_broadcast_flood: bool,
    /// The bridge answers ARP for what is behind this port, and floods nothing to it.
    #[serde(skip_serializing_if = "is_default")]
    pub proxy_arp: bool,
    /// It takes only frames whose source has a forwarding entry for this port.
    pub locked: bool,
    /// Those of its IPv6 addresses that have not passed duplicate address detection.
    pub tentative: Vec<IpAddr>,
    /// Those that the kernel avoids as a source, since their preferred lifetime is over.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub deprecated: Vec<IpAddr>,
    /// Those whose route is missing from the table `local`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unrouted: Vec<IpAddr>,
    /// For a macvlan in passthru mode, which takes every frame of the device below it.
    pub takes_all: bool,
    /// For a bridge.
    pub filters_vlans: bool,
    /// This bridge shows its frames to IP's hooks, whatever the sysctl says.
    pub calls_netfilter: bool,
}

/// A bridge's entry for one MAC.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ForwardingEntry {
    pub port: u32,
    pub is_static: bool,
    /// The bridge takes frames for that MAC itself.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_local: bool,
}

impl Link {
    /// The kernel turns IPv6 off on such a device.
    pub fn is_too_narrow_for_ipv6(&self) -> bool {
        (1..1280).contains(&self.mtu)
    }

    pub fn is_tunnel(&self) -> bool {
        const KINDS: [&str; 10] =
            ["vxlan", "geneve", "ipip", "sit", "ip6tnl", "gre", "gretap", "ip6gre", "wireguard", "tun"];
        KINDS.contains(&self.kind.as_str())
    }

    /// The key of the sysctl that turns its IPv6 off.
    pub fn ipv6_switch(&self) -> String {
        format!("net/ipv6/conf/{}/disable_ipv6", self.name)
    }

    pub fn is_bridge(&self) -> bool {
        self.kind == "bridge"
    }

    /// A datapath of Open vSwitch, or one of its internal ports.
    pub fn is_open_vswitch(&self) -> bool {
        self.kind == "openvswitch"
    }

    /// What it sends is received at its other end.
    pub fn is_pair(&self) -> bool {
        matches!(self.kind.as_str(), "veth" | "netkit")
    }

    /// It sends straight through another device.
    pub fn shares_a_device(&self) -> bool {
        matches!(self.kind.as_str(), "macvlan" | "macvtap" | "ipvlan" | "ipvtap" | "vlan")
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum NeighbourState {
    Permanent,
    /// Like a permanent one, it is never checked.
    Noarp,
    Resolved,
    Incomplete,
    Failed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Neighbour {
    pub device: u32,
    pub address: IpAddr,
    pub mac: Option<Mac>,
    pub state: NeighbourState,
}

impl Neighbour {
    /// The MAC that somebody has set for it.
    pub fn pinned(&self) -> Option<Mac> {
        self.mac.filter(|_| matches!(self.state, NeighbourState::Permanent | NeighbourState::Noarp))
    }

    pub fn is_unresolved(&self) -> bool {
        matches!(self.state, NeighbourState::Incomplete | NeighbourState::Failed)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum IpsecDirection {
    In,
    Out,
    Fwd,
}

/// An IPsec policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct IpsecPolicy {
    pub source: IpNet,
    pub destination: IpNet,
    pub direction: IpsecDirection,
    pub priority: u32,
    pub blocks: bool,
    /// The far end and the request id of the first association that it demands.
    pub demands: Option<(IpAddr, u32)>,
    /// The protocol, and the source's and the destination's port, that it selects. 0 is any.
    #[serde(default, skip_serializing_if = "is_default")]
    pub transport: (u8, u16, u16),
    /// The value and the mask of the mark that it selects.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mark: Option<(u32, u32)>,
    /// It stands for the namespace's default, which decides where no policy does.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_fallback: bool,
}

/// As `ip xfrm policy` selects it.
impl fmt::Display for IpsecPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let direction = ["in", "out", "fwd"][self.direction as usize];
        if self.is_fallback {
            return write!(f, "setdefault {direction} block");
        }
        let (protocol, source, destination) = self.transport;
        write!(f, "src {} dst {}", self.source, self.destination)?;
        for (name, value) in [("proto", protocol.into()), ("sport", source), ("dport", destination)] {
            if value != 0 {
                write!(f, " {name} {value}")?;
            }
        }
        write!(f, " dir {direction}")?;
        self.mark.map_or(Ok(()), |(value, mask)| write!(f, " mark {value:#x} mask {mask:#x}"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Network {
    pub links: Vec<Link>,
    pub neighbours: Vec<Neighbour>,
    pub routes: Vec<Route>,
    pub rules: Vec<PolicyRule>,
}

impl Network {
    pub fn link(&self, index: u32) -> Option<&Link> {
        self.links.iter().find(|link| link.index == index)
    }

    pub fn name_of(&self, index: u32) -> String {
        self.link(index).map_or_else(|| format!("if{index}"), |link| link.name.clone())
    }

    /// The device on which IP sees what arrives at `index`: its bridge or bond, or else itself.
    pub fn routing_link(&self, index: u32) -> Option<&Link> {
        let link = self.link(index)?;
        Some(link.master.and_then(|master| self.link(master)).unwrap_or(link))
    }

    /// Whether it is a network card that Open vSwitch has taken as a port.
    pub fn is_open_vswitchs_card(&self, link: &Link) -> bool {
        matches!(link.kind.as_str(), "" | "bond" | "team")
            && link.master.and_then(|master| self.link(master)).is_some_and(Link::is_open_vswitch)
    }

    pub fn owner_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|subnet| subnet.addr() == address))
    }

    /// The devices that a default route in any table points to, less the internal ones.
    pub fn uplinks(&self) -> impl Iterator<Item = &Link> {
        let defaults = || self.routes.iter().filter(|route| route.is_default());
        // A DHCP client that finds no server may point one at a pod's veth, beside the real one.
        let is_stray = |route: &Route| {
            let is_real = |other: &Route| {
                other.gateway.is_some()
                    && other.destination == route.destination
                    && other.table == route.table
            };
            route.gateway.is_none()
                && route.device.and_then(|device| self.link(device)).is_some_and(Link::is_pair)
                && defaults().any(is_real)
        };
        let defaults: Vec<u32> =
            defaults().filter(|route| !is_stray(route)).flat_map(|route| route.device).collect();
        self.links.iter().filter(move |link| {
            defaults.contains(&link.index) && !link.loopback && link.name != "cilium_host"
        })
    }

    /// The most specific route of `table` to `address`.
    pub fn route_in(&self, table: u32, address: IpAddr) -> Option<&Route> {
        let covering = self.routes.iter().filter(|route| {
            route.table == table && route.destination.contains(&address) && route.is_for_any_packet()
        });
        // The kernel lists equal routes by their metric, and the first wins.
        covering.min_by_key(|route| std::cmp::Reverse(route.destination.prefix_len()))
    }

    /// The rule that sends `packet` to `table`.
    pub fn rule_to(&self, table: u32, packet: &Selector) -> Option<&PolicyRule> {
        let length =
            self.route_in(table, packet.destination).map(|route| route.destination.prefix_len().into());
        let serves = |rule: &PolicyRule| rule.suppresses.is_none() || length > rule.suppresses;
        self.rules.iter().find(|rule| rule.table == table && rule.may_match(packet) && serves(rule))
    }

    /// Whether `address` is in a subnet that `link` is directly attached to.
    pub fn is_on_link(&self, link: &Link, address: IpAddr) -> bool {
        let connected = |route: &&Route| {
            route.device == Some(link.index) && route.gateway.is_none() && !route.is_default()
        };
        link.addresses.iter().any(|subnet| subnet.contains(&address))
            || self.routes.iter().filter(connected).any(|route| route.destination.contains(&address))
    }
}
