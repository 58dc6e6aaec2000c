//! Security groups. They only allow, any rule of any group of an interface will do, and replies pass unasked.

use std::fmt;

use ipnet::IpNet;
use serde::Deserialize;

use crate::{
    hops::Direction,
    interfaces::GroupId,
    packet::{Packet, Protocols},
};

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Group {
    pub group_id: String,
    #[serde(default)]
    ip_permissions: Vec<Permission>,
    #[serde(default)]
    ip_permissions_egress: Vec<Permission>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Permission {
    ip_protocol: Protocols,
    from_port: Option<i32>,
    to_port: Option<i32>,
    #[serde(default)]
    ip_ranges: Vec<Range>,
    #[serde(default)]
    ipv6_ranges: Vec<Range>,
    #[serde(default)]
    user_id_group_pairs: Vec<GroupId>,
    #[serde(default)]
    prefix_list_ids: Vec<PrefixListId>,
}

#[derive(Debug, Deserialize)]
struct Range {
    #[serde(rename = "CidrIp", alias = "CidrIpv6")]
    cidr: IpNet,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PrefixListId {
    prefix_list_id: String,
}

/// Whom a rule admits. Those that take a further call to judge sort last.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Peer {
    Range(IpNet),
    Group(String),
    PrefixList(String),
}

impl fmt::Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Range(range) => range.fmt(f),
            Self::Group(id) | Self::PrefixList(id) => f.write_str(id),
        }
    }
}

impl Permission {
    fn covers(&self, packet: Packet) -> bool {
        let has_port =
            |port| self.from_port.zip(self.to_port).is_none_or(|(from, to)| (from..=to).contains(&port));
        self.ip_protocol.cover(packet.protocol)
            && (self.ip_protocol.are_all() || packet.destination_port.map(i32::from).is_none_or(has_port))
    }

    fn peers(&self) -> impl Iterator<Item = Peer> {
        let ranges = self.ip_ranges.iter().chain(&self.ipv6_ranges).map(|range| Peer::Range(range.cidr));
        let groups = self.user_id_group_pairs.iter().map(|pair| Peer::Group(pair.group_id.clone()));
        let lists = self.prefix_list_ids.iter().map(|list| Peer::PrefixList(list.prefix_list_id.clone()));
        ranges.chain(groups).chain(lists)
    }
}

impl Group {
    /// The peers of its rules for the packet's protocol and port.
    pub fn peers_for(&self, packet: Packet, direction: Direction) -> impl Iterator<Item = Peer> {
        let rules =
            if direction == Direction::Ingress { &self.ip_permissions } else { &self.ip_permissions_egress };
        rules.iter().filter(move |rule| rule.covers(packet)).flat_map(Permission::peers)
    }
}
