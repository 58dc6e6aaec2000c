//! Network ACLs. The lowest rule that matches decides, and they keep no state.

use std::{net::IpAddr, ops::RangeInclusive};

use ipnet::IpNet;
use serde::Deserialize;

use crate::{
    hops::Direction,
    packet::{Packet, Protocols},
};

/// The number of the last rule, `*`, which denies the rest. EC2 gives that of IPv6 as the next one.
pub const DEFAULT_RULE: u16 = 32767;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Acl {
    pub network_acl_id: String,
    associations: Vec<Association>,
    entries: Vec<Entry>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Association {
    subnet_id: String,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Entry {
    rule_number: u16,
    egress: bool,
    rule_action: Action,
    protocol: Protocols,
    cidr_block: Option<IpNet>,
    ipv6_cidr_block: Option<IpNet>,
    #[serde(default)]
    port_range: Ports,
}

#[derive(Debug, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Allow,
    Deny,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ports {
    from: Option<i32>,
    to: Option<i32>,
}

/// A numbered rule that a packet has matched.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AclEntry {
    pub number: u16,
    pub allows: bool,
    pub range: IpNet,
    pub is_for_all_protocols: bool,
    /// `None` for all.
    pub ports: Option<RangeInclusive<u16>>,
}

impl Entry {
    fn applied_to(&self, packet: Packet, peer: IpAddr) -> Option<AclEntry> {
        let range = [self.cidr_block, self.ipv6_cidr_block]
            .into_iter()
            .flatten()
            .find(|range| range.contains(&peer))?;
        let has_ports = packet.protocol.has_ports() && !self.protocol.are_all();
        let port = |port: Option<i32>| u16::try_from(port.filter(|_| has_ports)?).ok();
        self.protocol.cover(packet.protocol).then(|| AclEntry {
            number: self.rule_number,
            allows: self.rule_action == Action::Allow,
            range,
            is_for_all_protocols: self.protocol.are_all(),
            ports: port(self.port_range.from).zip(port(self.port_range.to)).map(|(from, to)| from..=to),
        })
    }
}

/// Some of the ports that a packet may have, and the rule that decides them. `None` is the default rule.
pub type Share = (u32, Option<AclEntry>);

impl Acl {
    pub fn is_of(&self, subnet: &str) -> bool {
        self.associations.iter().any(|association| association.subnet_id == subnet)
    }

    fn numbered(&self, direction: Direction) -> impl Iterator<Item = &Entry> {
        let is_egress = direction == Direction::Egress;
        self.entries.iter().filter(move |entry| entry.egress == is_egress && entry.rule_number < DEFAULT_RULE)
    }

    /// The highest number in use. A rule that comes after it goes around no other.
    pub fn last_number(&self, direction: Direction) -> u16 {
        self.numbered(direction).map(|entry| entry.rule_number).max().unwrap_or(0)
    }

    /// One share, unless the packet's port is unknown.
    pub fn decide(&self, packet: Packet, direction: Direction) -> Vec<Share> {
        let peer = direction.peer(packet);
        let mut entries =
            Vec::from_iter(self.numbered(direction).filter_map(|entry| entry.applied_to(packet, peer)));
        entries.sort_by_key(|entry| entry.number);
        let (first, last) = packet.ports().into_inner();
        let (first, end) = (u32::from(first), u32::from(last) + 1);
        // Between two neighbouring edges of the rules' ranges, all ports fare alike.
        let edges = entries
            .iter()
            .filter_map(|entry| entry.ports.clone())
            .flat_map(|ports| [u32::from(*ports.start()), u32::from(*ports.end()) + 1]);
        let mut edges = Vec::from_iter(edges.filter(|edge| (first..end).contains(edge)).chain([first, end]));
        edges.sort_unstable();
        edges.dedup();
        let decider = |port: u16| {
            entries.iter().find(|entry| entry.ports.as_ref().is_none_or(|ports| ports.contains(&port)))
        };
        edges.windows(2).map(|span| (span[1] - span[0], decider(span[0] as u16).cloned())).collect()
    }
}
