//! What the node's rules say of Services: their addresses, their range and their endpoints.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use probe_model::{
    dataplane::Dataplane,
    event::{Entry, Packet, Protocol, Tracking, Tuple},
    network::Network,
    node::Place,
};
use probe_netfilter::{
    chains::{Action, Hook, Interface, Subject},
    kube_proxy::{ServicePort, service_ports},
    walk::walk_hook,
};

use super::{ipvs, namespaces, ruleset::Ruleset, service_maps, topology::Topology};

/// One reading of the rules, made as far as it is needed.
pub struct Services {
    dataplane: Option<Dataplane>,
    ruleset: Ruleset,
    ports: Option<Vec<ServicePort>>,
    ipvs: Option<String>,
}

impl Services {
    pub fn of(node: &Network) -> Self {
        Self {
            dataplane: Dataplane::of_node(&node.links),
            ruleset: Ruleset::default(),
            ports: None,
            ipvs: None,
        }
    }

    pub fn ruleset(&mut self) -> &mut Ruleset {
        &mut self.ruleset
    }

    pub fn ports(&mut self) -> &[ServicePort] {
        self.ports.get_or_insert_with(|| service_ports(&mut self.ruleset))
    }

    /// The backends that an eBPF dataplane's maps or IPVS list for it.
    pub fn listed(&mut self, protocol: Protocol, address: SocketAddr) -> Option<Vec<SocketAddr>> {
        let mapped =
            self.dataplane.and_then(|dataplane| service_maps::backends(dataplane, protocol, address).ok()?);
        mapped.or_else(|| {
            ipvs::destinations(
                self.ipvs.get_or_insert_with(|| ipvs::table().unwrap_or_default()),
                protocol,
                address,
            )
        })
    }

    /// Where the node may send a new connection from `client` to `address`.
    pub fn endpoints(&mut self, protocol: Protocol, address: SocketAddr, client: IpAddr) -> Vec<SocketAddr> {
        let subject = first_packet(Hook::Prerouting, protocol, client, address);
        let mut endpoints = self.listed(protocol, address).unwrap_or_else(|| {
            let endings = walk_hook(&mut self.ruleset, &subject).into_iter().flat_map(|walk| walk.endings);
            let translated =
                endings.filter_map(|ending| if let Action::Dnat(to) = ending.action { to } else { None });
            translated.map(|to| if to.port() == 0 { (to.ip(), address.port()).into() } else { to }).collect()
        });
        endpoints.sort_unstable();
        endpoints.dedup();
        endpoints
    }
}

fn first_packet(hook: Hook, protocol: Protocol, client: IpAddr, address: SocketAddr) -> Subject {
    let tuple = Tuple { source: (client, 40_000).into(), destination: address };
    Subject {
        hook,
        bridged: false,
        protocol,
        tuple,
        reply: false,
        tcp_flags: if protocol == Protocol::Tcp { Packet::SYN } else { 0 },
        ttl: None,
        length: None,
        mark: Some(0),
        input: None,
        output: (hook != Hook::Output).then(Interface::default),
        tracking: Tracking::Entry(Entry { original: tuple, reply: tuple.reversed(), status: 0 }),
        source_is_local: hook == Hook::Output,
        discovery: None,
        from_priority: None,
        destination_is_local: false,
    }
}

/// Those of `addresses` whose connections the pod's own NAT rules may hand to a proxy.
pub fn proxied(pod: &Place, topology: &Topology, addresses: &[SocketAddr]) -> Vec<SocketAddr> {
    let read = || {
        let mut ruleset = Ruleset::default();
        let mut is_redirected = |address: &SocketAddr| {
            let client = pod.addresses.iter().find(|own| own.is_ipv4() == address.is_ipv4());
            let walks = client.map(|client| {
                walk_hook(&mut ruleset, &first_packet(Hook::Output, Protocol::Tcp, *client, *address))
            });
            let mut endings = walks.into_iter().flatten().flat_map(|walk| walk.endings);
            endings.any(|ending| matches!(ending.action, Action::Dnat(to) if to.is_none_or(|to| to.ip().is_loopback())))
        };
        Ok(addresses.iter().copied().filter(|address| is_redirected(address)).collect())
    };
    let file = topology.index.open_known(pod.namespace);
    file.and_then(|(_, file)| namespaces::within(&file, read).ok()).unwrap_or_default()
}

/// The smallest range around these ClusterIPs, which the Service range must hold too. `None` if that is wider
/// than a Service range can be, so that there are several.
pub fn range_around(cluster_ips: impl IntoIterator<Item = IpAddr>) -> Option<IpNet> {
    let mut cluster_ips = cluster_ips.into_iter();
    let first = IpNet::from(cluster_ips.next()?);
    let widen = |range, address| {
        std::iter::successors(Some(range), IpNet::supernet).find(|range| range.contains(&address))
    };
    cluster_ips.try_fold(first, widen).filter(|range| range.max_prefix_len() - range.prefix_len() <= 20)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_range_is_no_wider_than_its_cluster_ips_show() {
        let around = |ips: &[&str]| {
            range_around(ips.iter().map(|ip| ip.parse().unwrap())).map(|range| range.to_string())
        };
        assert_eq!(around(&["203.0.113.1", "203.0.113.10"]).as_deref(), Some("203.0.113.0/28"));
        assert_eq!(around(&["203.0.113.1", "192.0.2.1"]), None);
        assert_eq!(around(&[]), None);
    }
}
