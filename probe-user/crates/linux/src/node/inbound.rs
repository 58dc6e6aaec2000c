//! What `--inbound` watches: the pods' addresses, and the ports that the node publishes for them.

use std::{collections::BTreeSet, io};

use ipnet::IpNet;
use probe_model::{
    host::ProxyMode,
    network::{MAIN_TABLE, RouteKind},
    node::Place,
    target::is_link_local,
};
use probe_netfilter::kube_proxy::published_ports;

use super::{ipvs, network, ruleset::Ruleset};

#[derive(Clone, Default)]
pub struct Published {
    pub pods: BTreeSet<IpNet>,
    pub ports: BTreeSet<u16>,
}

impl Published {
    pub fn read(places: &[Place], ruleset: &mut Ruleset, mode: ProxyMode) -> Self {
        const USUAL_NODE_PORTS: std::ops::RangeInclusive<u16> = 30000..=32767;
        let addresses =
            places.iter().filter(|place| place.attachments.len() == 1).flat_map(|place| &place.addresses);
        let mut ports = published_ports(ruleset);
        ports.extend(ipvs::table().iter().flat_map(|table| ipvs::tcp_ports(table)));
        ports.extend(USUAL_NODE_PORTS.filter(|_| mode == ProxyMode::Ebpf));
        let is_pods = |address: &&std::net::IpAddr| !address.is_loopback() && !is_link_local(**address);
        Self { pods: addresses.filter(is_pods).map(|address| (*address).into()).collect(), ports }
    }
}

/// The ranges that the node routes to its pods. A new pod shows there long before the next look through all of them.
pub fn routed_to_pods() -> io::Result<BTreeSet<IpNet>> {
    let network = network::wiring()?;
    let leads_to_pods = |device| {
        let is_uplink = network.uplinks().any(|link| link.index == device);
        network.link(device).is_some_and(|link| (link.is_pair() || link.is_bridge()) && !is_uplink)
    };
    let routes = network.routes.iter().filter(|route| {
        (route.table, route.kind) == (MAIN_TABLE, RouteKind::Unicast)
            && route.device.is_some_and(leads_to_pods)
            && !is_link_local(route.destination.addr())
    });
    Ok(routes.map(|route| route.destination).collect())
}
