//! Routes and policy rules.

use std::{fmt, net::IpAddr};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::is_default;
use crate::event::Protocol;

pub const MAIN_TABLE: u32 = 254;
pub const LOCAL_TABLE: u32 = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RouteKind {
    Unicast,
    Local,
    Broadcast,
    Blackhole,
    Unreachable,
    Prohibit,
    Throw,
    Multicast,
    Anycast,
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Route {
    pub destination: IpNet,
    pub kind: RouteKind,
    pub table: u32,
    pub device: Option<u32>,
    pub gateway: Option<IpAddr>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub options: RouteOptions,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RouteOptions {
    pub metric: u32,
    /// The address that local senders get.
    pub source: Option<IpAddr>,
    pub mtu: Option<u32>,
    pub hop_limit: Option<u8>,
    /// It is only for packets from there, or with this TOS.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<IpNet>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tos: Option<u8>,
    /// Of IPv6 routers with one metric: 1 is high, and -1 low.
    #[serde(skip_serializing_if = "is_default")]
    pub preference: i8,
    /// It is one of the next hops of one route.
    pub is_multipath: bool,
}

impl Route {
    pub fn new(destination: IpNet, table: u32, device: u32, gateway: Option<IpAddr>) -> Self {
        Self {
            destination,
            kind: RouteKind::Unicast,
            table,
            device: Some(device),
            gateway,
            options: RouteOptions::default(),
        }
    }

    pub fn is_for_one_address(&self) -> bool {
        self.destination.prefix_len() == self.destination.max_prefix_len()
    }

    pub fn is_for_any_packet(&self) -> bool {
        self.options.from.is_none() && self.options.tos.is_none()
    }

    pub fn is_default(&self) -> bool {
        self.destination.prefix_len() == 0 && self.kind == RouteKind::Unicast
    }
}

/// An `ip rule`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// And so are those by a device of this group.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub suppresses_group: Option<u32>,
    pub protocol: Option<u8>,
    pub source_ports: Option<(u16, u16)>,
    pub destination_ports: Option<(u16, u16)>,
    /// The priority at which the search goes on.
    pub goto: Option<u32>,
    /// The first and the last uid.
    pub users: Option<(u32, u32)>,
    /// It also tests the TOS or the like.
    pub tests_more: bool,
}

/// What policy rules test of a packet.
#[derive(Clone, Copy)]
pub struct Selector<'a> {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// With the source's port and the destination's.
    pub transport: Option<(Protocol, u16, u16)>,
    pub mark: Option<u32>,
    /// `lo` for a local sender.
    pub input: &'a str,
}

impl PolicyRule {
    /// `None` if it tests something that is not known.
    pub fn matches(&self, packet: &Selector) -> Option<bool> {
        let within = |range: Option<(u16, u16)>, port: Option<u16>| {
            range.map_or(Some(true), |(low, high)| Some((low..=high).contains(&port?)))
        };
        let tests = [
            Some(self.from.is_none_or(|from| from.contains(&packet.source))),
            Some(self.to.is_none_or(|to| to.contains(&packet.destination))),
            self.mark.map_or(Some(true), |(value, mask)| Some((packet.mark? ^ value) & mask == 0)),
            Some(self.input.as_ref().is_none_or(|name| name == packet.input) && self.output.is_none()),
            self.protocol.map_or(Some(true), |number| Some(packet.transport?.0.number() == number)),
            within(self.source_ports, packet.transport.map(|(_, port, _)| port)),
            within(self.destination_ports, packet.transport.map(|(.., port)| port)),
            (!self.tests_more && self.users.is_none()).then_some(true),
        ];
        match () {
            () if self.ipv6 != packet.destination.is_ipv6() => Some(false),
            () if tests.contains(&Some(false)) => Some(self.inverted),
            () => (!tests.contains(&None)).then_some(!self.inverted),
        }
    }

    pub fn may_match(&self, packet: &Selector) -> bool {
        self.matches(packet) != Some(false)
    }

    /// Every namespace starts with these.
    pub fn is_stock(&self) -> bool {
        matches!((self.priority, self.table), (0, LOCAL_TABLE) | (32766, MAIN_TABLE))
            && self.from.or(self.to).is_none()
            && self.mark.is_none()
    }
}

impl fmt::Display for PolicyRule {
    /// As `ip rule` prints it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let action = self
            .discards
            .and_then(RouteKind::discard_word)
            .map(str::to_owned)
            .or(self.goto.map(|priority| format!("goto {priority}")));
        let ports = |name, range: Option<(u16, u16)>| {
            range.map(
                |(low, high)| {
                    if low == high { format!("{name} {low}") } else { format!("{name} {low}-{high}") }
                },
            )
        };
        let protocol = |number| {
            [Protocol::Tcp, Protocol::Udp]
                .into_iter()
                .find(|known| known.number() == number)
                .map_or(format!("ipproto {number}"), |known| format!("ipproto {}", known.name()))
        };
        let words = [
            Some(format!("{}:", self.priority)),
            self.inverted.then(|| "not".to_owned()),
            Some(self.from.map_or("from all".to_owned(), |from| format!("from {from}"))),
            self.to.map(|to| format!("to {to}")),
            self.mark.map(|(value, mask)| format!("fwmark {value:#x}/{mask:#x}")),
            self.input.as_ref().map(|name| format!("iif {name}")),
            self.output.as_ref().map(|name| format!("oif {name}")),
            self.users.map(|(first, last)| format!("uidrange {first}-{last}")),
            self.protocol.map(protocol),
            ports("sport", self.source_ports),
            ports("dport", self.destination_ports),
            self.tests_more.then(|| "...".to_owned()),
            Some(action.unwrap_or_else(|| format!("lookup {}", table_name(self.table)))),
            self.suppresses.map(|length| format!("suppress_prefixlength {length}")),
            self.suppresses_group.map(|group| format!("suppress_ifgroup {group}")),
        ];
        f.write_str(&words.into_iter().flatten().collect::<Vec<_>>().join(" "))
    }
}

pub fn table_name(table: u32) -> String {
    match table {
        MAIN_TABLE => "main".to_owned(),
        LOCAL_TABLE => "local".to_owned(),
        _ => table.to_string(),
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::network::Network;

    const PACKET: Selector = Selector {
        source: IpAddr::V4(std::net::Ipv4Addr::new(198, 51, 100, 7)),
        destination: IpAddr::V4(std::net::Ipv4Addr::new(192, 0, 2, 20)),
        transport: Some((Protocol::Tcp, 40000, 443)),
        mark: Some(0x180),
        input: "eni1",
    };

    fn range(text: &str) -> Option<IpNet> {
        Some(text.parse().unwrap())
    }

    fn route(destination: IpNet, device: u32) -> Route {
        Route::new(destination, MAIN_TABLE, device, None)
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
            (PolicyRule { protocol: Some(6), destination_ports: Some((443, 443)), ..any() }, true),
            (PolicyRule { source_ports: Some((1, 1023)), ..any() }, false),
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
