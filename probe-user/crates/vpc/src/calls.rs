//! The reading calls of EC2's API, and what they have answered so far.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    sync::Arc,
};

use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, de::Error};

use crate::{
    acls::Acl,
    groups::Group,
    interfaces::{Interfaces, Subnet},
    launch::{Instance, Reservation, TemplateVersion},
    routes::{NatGateway, RouteTable},
};

/// Each holds the id of what it is about. The lists are those of a whole VPC, so that findings can share them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Call {
    Instance(String),
    Vpc(String),
    Subnets(String),
    Interfaces(String),
    Groups(String),
    Acls(String),
    RouteTables(String),
    NatGateways(String),
    PrefixList(String),
    /// The latest version, if none is given.
    Template(String, Option<u64>),
}

impl Call {
    pub fn id(&self) -> &str {
        use Call::*;
        let (Instance(id)
        | Vpc(id)
        | Subnets(id)
        | Interfaces(id)
        | Groups(id)
        | Acls(id)
        | RouteTables(id)
        | NatGateways(id)
        | PrefixList(id)
        | Template(id, _)) = self;
        id
    }

    /// The command of `aws ec2`.
    pub fn verb(&self) -> &'static str {
        match self {
            Self::Instance(_) => "describe-instances",
            Self::Vpc(_) => "describe-vpcs",
            Self::Subnets(_) => "describe-subnets",
            Self::Interfaces(_) => "describe-network-interfaces",
            Self::Groups(_) => "describe-security-groups",
            Self::Acls(_) => "describe-network-acls",
            Self::RouteTables(_) => "describe-route-tables",
            Self::NatGateways(_) => "describe-nat-gateways",
            Self::PrefixList(_) => "get-managed-prefix-list-entries",
            Self::Template(..) => "describe-launch-template-versions",
        }
    }
}

/// What a call printed. Only that call's own list is filled in.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Output {
    reservations: Option<Vec<Reservation>>,
    pub(crate) vpcs: Option<Vec<Vpc>>,
    pub(crate) subnets: Option<Vec<Subnet>>,
    pub(crate) network_interfaces: Option<Interfaces>,
    pub(crate) security_groups: Option<Vec<Group>>,
    pub(crate) network_acls: Option<Vec<Acl>>,
    pub(crate) route_tables: Option<Vec<RouteTable>>,
    pub(crate) nat_gateways: Option<Vec<NatGateway>>,
    pub(crate) entries: Option<Vec<PrefixListEntry>>,
    launch_template_versions: Option<Vec<TemplateVersion>>,
    next_token: Option<String>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct Vpc {
    cidr_block: Ipv4Net,
}

impl Vpc {
    /// Amazon's resolver is at the base of the primary range, plus two.
    pub fn resolver(&self) -> Ipv4Addr {
        Ipv4Addr::from_bits(self.cidr_block.network().to_bits().wrapping_add(2))
    }
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct PrefixListEntry {
    pub cidr: IpNet,
}

impl Output {
    /// Refuses a list that is cut short, since what it lacks would read as absent.
    pub fn parse(call: &Call, json: &[u8]) -> serde_json::Result<Self> {
        let output: Self = serde_json::from_slice(json)?;
        let has_list = match call {
            Call::Instance(_) => output.reservations.is_some(),
            Call::Vpc(_) => output.vpcs.is_some(),
            Call::Subnets(_) => output.subnets.is_some(),
            Call::Interfaces(_) => output.network_interfaces.is_some(),
            Call::Groups(_) => output.security_groups.is_some(),
            Call::Acls(_) => output.network_acls.is_some(),
            Call::RouteTables(_) => output.route_tables.is_some(),
            Call::NatGateways(_) => output.nat_gateways.is_some(),
            Call::PrefixList(_) => output.entries.is_some(),
            Call::Template(..) => output.launch_template_versions.is_some(),
        };
        match output.next_token.as_deref() {
            _ if !has_list => Err(Error::custom("it lacks the list that was asked for")),
            None | Some("") => Ok(output),
            Some(_) => Err(Error::custom("it is only one page of several")),
        }
    }

    /// One that has been terminated is no longer in any VPC.
    pub fn instance(&self, id: &str) -> Option<&Instance> {
        let mut instances = self.reservations.iter().flatten().flat_map(|reservation| &reservation.instances);
        instances.find(|instance| instance.instance_id == id)
    }

    pub fn template_version(&self) -> Option<&TemplateVersion> {
        self.launch_template_versions.as_ref()?.first()
    }
}

/// Those of one region.
#[derive(Debug, Default)]
pub struct Answers(BTreeMap<Call, Option<Arc<Output>>>);

impl Answers {
    /// `output` is `None` for a call that failed.
    pub fn insert(&mut self, call: Call, output: Option<Arc<Output>>) {
        self.0.insert(call, output);
    }

    /// `None` if the call failed, or if it is still to be made, in which case it is added to `wanted`.
    pub fn get(&self, call: &Call, wanted: &mut BTreeSet<Call>) -> Option<&Output> {
        let known = self.0.get(call);
        wanted.extend(known.is_none().then(|| call.clone()));
        known?.as_deref()
    }
}
