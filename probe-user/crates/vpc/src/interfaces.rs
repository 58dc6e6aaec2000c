//! Subnets and network interfaces: where an address is.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use ipnet::IpNet;
use serde::Deserialize;

use crate::packet::Departure;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Subnet {
    pub subnet_id: String,
    cidr_block: Option<IpNet>,
    #[serde(default)]
    ipv6_cidr_block_association_set: Vec<Ipv6Block>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ipv6Block {
    ipv6_cidr_block: IpNet,
    #[serde(default)]
    ipv6_cidr_block_state: BlockState,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct BlockState {
    state: String,
}

impl Subnet {
    /// Its range that holds `address`.
    pub fn range_with(&self, address: IpAddr) -> Option<IpNet> {
        // A range that was taken away stays in the list for a while.
        let is_associated = |block: &&Ipv6Block| {
            !matches!(block.ipv6_cidr_block_state.state.as_str(), "disassociated" | "failed")
        };
        let ipv6 = self
            .ipv6_cidr_block_association_set
            .iter()
            .filter(is_associated)
            .map(|block| block.ipv6_cidr_block);
        self.cidr_block.into_iter().chain(ipv6).find(|range| range.contains(&address))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Interface {
    pub network_interface_id: String,
    pub subnet_id: String,
    mac_address: String,
    interface_type: String,
    description: String,
    status: String,
    source_dest_check: Option<bool>,
    groups: Vec<GroupId>,
    attachment: Attachment,
    private_ip_address: Option<IpAddr>,
    association: Association,
    private_ip_addresses: Vec<PrivateAddress>,
    ipv6_addresses: Vec<Ipv6Address>,
    ipv4_prefixes: Vec<Prefix>,
    ipv6_prefixes: Vec<Prefix>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct GroupId {
    pub group_id: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Attachment {
    instance_id: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Association {
    public_ip: Option<IpAddr>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct PrivateAddress {
    private_ip_address: IpAddr,
    #[serde(default)]
    association: Association,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Ipv6Address {
    ipv6_address: IpAddr,
}

#[derive(Debug, Deserialize)]
struct Prefix {
    #[serde(rename = "Ipv4Prefix", alias = "Ipv6Prefix")]
    prefix: IpNet,
}

impl Interface {
    pub fn groups(&self) -> impl Iterator<Item = &str> {
        self.groups.iter().map(|group| group.group_id.as_str())
    }

    pub fn checks_addresses(&self) -> bool {
        self.source_dest_check != Some(false)
    }

    pub fn is_detached(&self) -> bool {
        self.status == "available"
    }

    /// Whether it hands connections on to servers that are elsewhere.
    pub fn is_a_front(&self) -> bool {
        matches!(self.interface_type.as_str(), "load_balancer" | "network_load_balancer" | "vpc_endpoint")
            || self.description.starts_with("ELB ")
    }

    /// Each private IPv4 address, with the public one that stands for it.
    fn ipv4_addresses(&self) -> impl Iterator<Item = (IpAddr, Option<IpAddr>)> {
        let listed =
            self.private_ip_addresses.iter().map(|own| (own.private_ip_address, own.association.public_ip));
        self.private_ip_address.map(|primary| (primary, self.association.public_ip)).into_iter().chain(listed)
    }

    fn ranges(&self) -> impl Iterator<Item = IpNet> {
        let ipv6 = self.ipv6_addresses.iter().map(|own| own.ipv6_address);
        let addresses = self.ipv4_addresses().map(|(private, _)| private).chain(ipv6).map(IpNet::from);
        addresses.chain(self.ipv4_prefixes.iter().chain(&self.ipv6_prefixes).map(|own| own.prefix.trunc()))
    }

    pub fn has(&self, address: IpAddr) -> bool {
        self.ranges().any(|range| range.contains(&address))
    }

    /// Whether `address` is the machine's own. Its others may be pods', which come and go.
    pub fn is_named_by(&self, address: IpAddr) -> bool {
        let first_ipv6 = self.ipv6_addresses.first().map(|own| own.ipv6_address);
        self.interface_type != "branch" && [self.private_ip_address, first_ipv6].contains(&Some(address))
    }

    pub fn public_address(&self, private: IpAddr) -> Option<IpAddr> {
        self.ipv4_addresses().find_map(|(own, public)| public.filter(|_| own == private))
    }
}

/// Those of one VPC. A fleet's findings look up thousands of addresses in it.
#[derive(Debug, Deserialize)]
#[serde(from = "Vec<Interface>")]
pub struct Interfaces {
    all: Vec<Interface>,
    by_range: HashMap<IpNet, usize>,
    prefix_lengths: BTreeSet<u8>,
    /// With the private address that it stands for.
    by_public_address: HashMap<IpAddr, (usize, IpAddr)>,
    group_sizes: HashMap<String, usize>,
}

impl From<Vec<Interface>> for Interfaces {
    fn from(all: Vec<Interface>) -> Self {
        let (mut by_range, mut by_public_address, mut group_sizes) =
            (HashMap::new(), HashMap::new(), HashMap::new());
        for (index, interface) in all.iter().enumerate() {
            by_range.extend(interface.ranges().map(|range| (range, index)));
            by_public_address.extend(
                interface.ipv4_addresses().filter_map(|(private, public)| Some((public?, (index, private)))),
            );
            interface.groups().for_each(|group| *group_sizes.entry(group.to_owned()).or_default() += 1);
        }
        let prefix_lengths = by_range.keys().map(IpNet::prefix_len).collect();
        Self { all, by_range, prefix_lengths, by_public_address, group_sizes }
    }
}

impl Interfaces {
    pub fn named(&self, id: &str) -> Option<&Interface> {
        self.all.iter().find(|interface| interface.network_interface_id == id)
    }

    pub fn with(&self, address: IpAddr) -> Option<&Interface> {
        let mut ranges = self.prefix_lengths.iter().filter_map(|length| IpNet::new(address, *length).ok());
        ranges.find_map(|range| self.by_range.get(&range.trunc())).map(|index| &self.all[*index])
    }

    /// With the private address that `public` stands for.
    pub fn behind(&self, public: IpAddr) -> Option<(&Interface, IpAddr)> {
        self.by_public_address.get(&public).map(|(index, private)| (&self.all[*index], *private))
    }

    /// The group of `interface` that the fewest interfaces share, and so the one whose rules admit least.
    pub fn narrowest_group<'a>(&self, interface: &'a Interface) -> Option<&'a str> {
        interface.groups().min_by_key(|group| (self.group_sizes.get(*group), *group))
    }

    /// The one by which a request left `instance`.
    pub fn sender(&self, instance: &str, Departure { packet, mac, .. }: &Departure) -> Option<&Interface> {
        let is_attached =
            |interface: &&Interface| interface.attachment.instance_id.as_deref() == Some(instance);
        let by_mac = self.all.iter().find(|interface| Some(&interface.mac_address) == mac.as_ref());
        let holder = self.with(packet.source);
        match by_mac {
            // A trunk only carries the frames of its branches, which have groups of their own.
            Some(trunk) if trunk.interface_type == "trunk" => holder,
            Some(interface) => Some(interface),
            None => holder.filter(|holder| is_attached(holder) || holder.interface_type == "branch"),
        }
    }
}
