//! Route tables, and the NAT gateways that they lead to.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

#[derive(Debug, Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct RouteTable {
    pub route_table_id: String,
    associations: Vec<Association>,
    routes: Vec<Route>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Association {
    main: bool,
    subnet_id: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct Route {
    destination_cidr_block: Option<IpNet>,
    destination_ipv6_cidr_block: Option<IpNet>,
    destination_prefix_list_id: Option<String>,
    state: String,
    origin: String,
    gateway_id: Option<String>,
    nat_gateway_id: Option<String>,
    network_interface_id: Option<String>,
    egress_only_internet_gateway_id: Option<String>,
    transit_gateway_id: Option<String>,
    vpc_peering_connection_id: Option<String>,
    local_gateway_id: Option<String>,
    carrier_gateway_id: Option<String>,
    core_network_arn: Option<String>,
    instance_id: Option<String>,
}

/// The route that won.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Chosen {
    pub range: IpNet,
    /// The list that `range` is from.
    pub prefix_list: Option<String>,
    /// `local`, or an id whose start tells its kind.
    pub target: String,
    pub is_blackhole: bool,
}

impl Chosen {
    pub(crate) fn is_local(&self) -> bool {
        self.target == "local"
    }

    pub(crate) fn kind(&self) -> &str {
        self.target.split('-').next().unwrap_or_default()
    }
}

impl Route {
    fn is_propagated(&self) -> bool {
        self.origin == "EnableVgwRoutePropagation"
    }

    fn chosen(&self, range: IpNet) -> Chosen {
        let targets = [
            &self.gateway_id,
            &self.nat_gateway_id,
            &self.network_interface_id,
            &self.egress_only_internet_gateway_id,
            &self.transit_gateway_id,
            &self.vpc_peering_connection_id,
            &self.local_gateway_id,
            &self.carrier_gateway_id,
            &self.core_network_arn,
            &self.instance_id,
        ];
        let target = targets.into_iter().flatten().find(|id| !id.is_empty());
        Chosen {
            range,
            prefix_list: self.destination_prefix_list_id.clone(),
            target: target.map_or("a target of an unknown kind", String::as_str).to_owned(),
            is_blackhole: self.state == "blackhole",
        }
    }
}

impl RouteTable {
    /// The subnet's own table, or else the main one, which is then said.
    pub fn of<'a>(tables: &'a [Self], subnet: &str) -> Option<(&'a Self, bool)> {
        let with = |is_it: &dyn Fn(&Association) -> bool| {
            tables.iter().find(|table| table.associations.iter().any(is_it))
        };
        let own = with(&|association| association.subnet_id.as_deref() == Some(subnet));
        Some((own.or_else(|| with(&|association| association.main))?, own.is_none()))
    }

    /// The longest prefix wins. Of equals, a plain route beats a prefix list's, and that beats a propagated one.
    ///
    /// `in_list` gives a prefix list's longest range for `address`. Neither a list nor a propagated route can take
    /// any of the VPC's own range, so for an address there no list is read.
    pub fn choose(&self, address: IpAddr, mut in_list: impl FnMut(&str) -> Option<IpNet>) -> Option<Chosen> {
        let plain = |route: &Route| {
            [route.destination_cidr_block, route.destination_ipv6_cidr_block]
                .into_iter()
                .flatten()
                .find(|range| range.contains(&address))
        };
        let is_inside =
            self.routes.iter().any(|route| route.origin == "CreateRouteTable" && plain(route).is_some());
        let matching = self.routes.iter().filter(|route| route.state != "filtered").filter_map(|route| {
            let range = match &route.destination_prefix_list_id {
                Some(_) if is_inside => None,
                Some(list) => in_list(list),
                None => plain(route).filter(|_| !(is_inside && route.is_propagated())),
            };
            Some((route, range?))
        });
        let best = matching.max_by_key(|(route, range)| {
            (range.prefix_len(), !route.is_propagated(), route.destination_prefix_list_id.is_none())
        });
        best.map(|(route, range)| route.chosen(range))
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct NatGateway {
    pub nat_gateway_id: String,
    /// A regional gateway has none.
    pub subnet_id: Option<String>,
    state: String,
    nat_gateway_addresses: Vec<NatAddress>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
struct NatAddress {
    private_ip: Option<IpAddr>,
    public_ip: Option<IpAddr>,
    is_primary: bool,
}

impl NatGateway {
    pub fn is_gone(&self) -> bool {
        matches!(self.state.as_str(), "failed" | "deleting" | "deleted")
    }

    /// Its private address, and the public one that stands for that.
    pub fn addresses(&self) -> Option<(IpAddr, Option<IpAddr>)> {
        let primary = self.nat_gateway_addresses.iter().min_by_key(|address| !address.is_primary)?;
        Some((primary.private_ip?, primary.public_ip))
    }
}
