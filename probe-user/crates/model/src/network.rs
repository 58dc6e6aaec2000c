//! The state of one network namespace.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

pub const MAIN_TABLE: u32 = 254;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mac(pub [u8; 6]);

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
}

impl Link {
    pub fn is_tunnel(&self) -> bool {
        const KINDS: [&str; 10] =
            ["vxlan", "geneve", "ipip", "sit", "ip6tnl", "gre", "gretap", "ip6gre", "wireguard", "tun"];
        KINDS.contains(&self.kind.as_str())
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

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteKind {
    Unicast,
    Local,
    Blackhole,
    Unreachable,
    Prohibit,
    Other,
}

impl RouteKind {
    /// The word that `ip route` has for a route that discards.
    pub fn discard_word(self) -> Option<&'static str> {
        match self {
            Self::Blackhole => Some("blackhole"),
            Self::Unreachable => Some("unreachable"),
            Self::Prohibit => Some("prohibit"),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    pub kind: RouteKind,
    pub table: u32,
    pub device: Option<u32>,
    pub gateway: Option<IpAddr>,
}

impl Route {
    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0 && self.kind == RouteKind::Unicast
    }
}

/// An `ip rule`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct PolicyRule {
    pub ipv6: bool,
    pub priority: u32,
    pub from: Option<IpNet>,
    pub to: Option<IpNet>,
    pub table: u32,
    /// The value and the mask.
    pub mark: Option<(u32, u32)>,
    pub input: Option<String>,
    pub output: Option<String>,
    pub inverted: bool,
    /// `blackhole`, `unreachable` or `prohibit`, for a rule that discards.
    pub discards: Option<RouteKind>,
    /// Routes no longer than this are passed over.
    pub suppresses: Option<u32>,
    /// It also tests ports, users or the like.
    pub tests_more: bool,
}

/// What policy rules test of a packet.
#[derive(Clone, Copy)]
pub struct Selector<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    pub mark: u32,
    /// `lo` for a local sender.
    pub input: &'a str,
}

impl PolicyRule {
    pub fn may_match(&self, packet: &Selector) -> bool {
        let fits = self.from.is_none_or(|from| from.contains(&packet.source))
            && self.to.is_none_or(|to| to.contains(&packet.destination))
            && self.mark.is_none_or(|(value, mask)| (packet.mark ^ value) & mask == 0)
            && self.input.as_ref().is_none_or(|name| name == packet.input)
            && self.output.is_none();
        self.ipv6 == packet.destination.is_ipv6() && (fits != self.inverted || (fits && self.tests_more))
    }
}

impl fmt::Display for PolicyRule {
    /// As `ip rule` prints it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = self.discards.and_then(RouteKind::discard_word);
        let words = [
            Some(format!("{}:", self.priority)),
            self.inverted.then(|| "not".to_owned()),
            Some(self.from.map_or("from all".to_owned(), |from| format!("from {from}"))),
            self.to.map(|to| format!("to {to}")),
            self.mark.map(|(value, mask)| format!("fwmark {value:#x}/{mask:#x}")),
            self.input.as_ref().map(|name| format!("iif {name}")),
            self.output.as_ref().map(|name| format!("oif {name}")),
            self.tests_more.then(|| "...".to_owned()),
            Some(action.map_or_else(|| format!("lookup {}", table_name(self.table)), str::to_owned)),
            self.suppresses.map(|length| format!("suppress_prefixlength {length}")),
        ];
        f.write_str(&words.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

pub fn table_name(table: u32) -> String {
    if table == MAIN_TABLE { "main".to_owned() } else { table.to_string() }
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
}

/// As `ip xfrm policy` selects it.
impl fmt::Display for IpsecPolicy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "src {} dst {} dir {}",
            self.source,
            self.destination,
            ["in", "out", "fwd"][self.direction as usize]
        )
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

    pub fn owner_of(&self, address: IpAddr) -> Option<&Link> {
        self.links.iter().find(|link| link.addresses.iter().any(|subnet| subnet.addr() == address))
    }

    /// The devices that a default route in any table points to, less the internal ones.
    pub fn uplinks(&self) -> impl Iterator<Item = &Link> {
        let defaults: Vec<u32> =
            self.routes.iter().filter(|route| route.is_default()).flat_map(|route| route.device).collect();
        self.links.iter().filter(move |link| {
            defaults.contains(&link.index) && !link.loopback && link.name != "cilium_host"
        })
    }

    /// The most specific route of `table` to `address`.
    pub fn route_in(&self, table: u32, address: IpAddr) -> Option<&Route> {
        let covering =
            self.routes.iter().filter(|route| route.table == table && route.destination.contains(&address));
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

/// Into or out of a device or a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub fn id(self) -> &'static str {
        if self == Self::Ingress { "ingress" } else { "egress" }
    }
}

/// A filter or a tcx program on a device. Recordings hold it as it is shown.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "String", into = "String")]
pub struct TcFilter {
    pub direction: Direction,
    /// `pref N KIND [NAME]` or `tcx NAME`.
    pub description: String,
}

impl From<TcFilter> for String {
    fn from(filter: TcFilter) -> Self {
        format!("{} {}", filter.direction.id(), filter.description)
    }
}

impl From<String> for TcFilter {
    fn from(text: String) -> Self {
        let (word, description) = text.split_once(' ').unwrap_or_default();
        let direction = if word == Direction::Egress.id() { Direction::Egress } else { Direction::Ingress };
        Self { direction, description: description.to_owned() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PACKET: Selector = Selector {
        source: IpAddr::V4(std::net::Ipv4Addr::new(198, 51, 100, 7)),
        destination: IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 20)),
        mark: 0x180,
        input: "eni1",
    };

    fn range(text: &str) -> Option<IpNet> {
        Some(text.parse().unwrap())
    }

    fn route(destination: IpNet, device: u32) -> Route {
        Route {
            destination,
            kind: RouteKind::Unicast,
            table: MAIN_TABLE,
            device: Some(device),
            gateway: None,
        }
    }

    #[test]
    fn a_policy_rule_needs_each_of_its_tests_and_not_inverts_them_together() {
        let any = PolicyRule::default;
        for (rule, fits) in [
            (any(), true),
            (PolicyRule { from: range("198.51.100.0/24"), to: range("192.0.2.20/32"), ..any() }, true),
            (PolicyRule { from: range("198.51.100.0/24"), to: range("192.0.2.21/32"), ..any() }, false),
            (PolicyRule { mark: Some((0x80, 0x80)), ..any() }, true),
            (PolicyRule { mark: Some((0x80, u32::MAX)), ..any() }, false),
            (PolicyRule { input: Some("lo".into()), ..any() }, false),
            (PolicyRule { output: Some("ens5".into()), ..any() }, false),
        ] {
            assert_eq!(rule.may_match(&PACKET), fits, "{rule}");
            let inverted = PolicyRule { inverted: true, ..rule };
            assert_eq!(inverted.may_match(&PACKET), !fits, "{inverted}");
            assert!(!PolicyRule { ipv6: true, ..inverted }.may_match(&PACKET));
        }
    }

    #[test]
    fn a_rule_with_tests_that_are_not_read_may_go_either_way() {
        for inverted in [false, true] {
            assert!(PolicyRule { tests_more: true, inverted, ..PolicyRule::default() }.may_match(&PACKET));
        }
    }

    #[test]
    fn a_rule_that_suppresses_the_route_did_not_pick_it() {
        let rule = |priority, suppresses| PolicyRule {
            priority,
            table: MAIN_TABLE,
            suppresses,
            ..PolicyRule::default()
        };
        for (destination, picked) in [("0.0.0.0/0", 2), ("192.0.2.0/24", 1)] {
            let (routes, rules) =
                (vec![route(destination.parse().unwrap(), 1)], vec![rule(1, Some(0)), rule(2, None)]);
            let network = Network { routes, rules, ..Network::default() };
            assert_eq!(network.rule_to(MAIN_TABLE, &PACKET).map(|rule| rule.priority), Some(picked));
        }
    }

    proptest! {
        #[test]
        fn the_first_of_the_longest_prefixes_wins(prefixes in prop::collection::vec((0..32_u8, 26..=32_u8), 0..12)) {
            let ranges = prefixes.iter().map(|(last, bits)| IpNet::new([192, 0, 2, *last].into(), *bits).unwrap());
            let routes = ranges.zip(0..).map(|(range, device)| route(range.trunc(), device)).collect();
            let network = Network { routes, ..Network::default() };
            let covers = |bits: u8| {
                prefixes.iter().position(|(last, length)| *length == bits && (last ^ 20) >> (32 - bits) == 0)
            };
            let found = network.route_in(MAIN_TABLE, PACKET.destination).and_then(|route| route.device);
            prop_assert_eq!(found, (26..=32).rev().find_map(covers).map(|index| index as u32));
        }
    }
}
