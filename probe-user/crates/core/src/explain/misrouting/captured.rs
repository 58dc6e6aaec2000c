//! A request that a route took although it was not meant for it: a VPN's, a second NIC's, a local bridge's.

use std::net::IpAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::{Namespace, Packet},
    lookup::PodsAt,
    network::{Link, MAIN_TABLE, Network, PolicyRule, Route},
    step::Step,
    words::{fault, say},
};

use super::{Choice, default_route};
use crate::explain::{Diagnoser, MaybeDiagnosis};

impl Diagnoser<'_> {
    /// Sends `destination` by the default route of `link`, where `choice` has sent it elsewhere.
    fn detour(
        &self,
        namespace: Namespace,
        network: &Network,
        link: &Link,
        destination: IpAddr,
        choice: Choice,
    ) -> Option<Step> {
        let route = default_route(network, link, destination)?;
        if choice.table != route.table {
            let rule =
                PolicyRule { to: Some(destination.into()), table: route.table, ..PolicyRule::default() };
            return Some(self.add_policy_rule(namespace, rule, choice.ahead(u32::MAX)));
        }
        // A route to this very address was put there by somebody, and replacing it could not be undone.
        let is_free = !network.route_in(route.table, destination)?.is_for_one_address();
        is_free.then(|| {
            self.add_route(
                namespace,
                Route::new(destination.into(), route.table, link.index, route.gateway),
                link,
            )
        })
    }

    pub(super) fn imds_by_a_later_nic(
        &self,
        left: &Packet,
        used: &Link,
        network: &Network,
        choice: Choice,
    ) -> Option<Diagnosis> {
        let destination = left.tuple.destination.ip();
        let has_way = |link: &&Link| !link.is_tunnel() && default_route(network, link, destination).is_some();
        let first = network.uplinks().filter(has_way).min_by_key(|link| link.index)?;
        (self.history.target.is_metadata() && first.index != used.index).then(|| {
            Diagnosis::inferred(fault::Misrouted::new().interface(&used.name).table(choice.table))
                .proof(say::first_uplink(first))
                .advise(say::route_metadata_by_primary())
                .steps(self.detour(self.node(), network, first, destination, choice))
        })
    }

    /// A request for `destination` that went to `device`, inside the node, because a local range overlaps it.
    pub(in crate::explain) fn taken_by_local_range(
        &self,
        destination: IpAddr,
        device: u32,
    ) -> MaybeDiagnosis {
        let Some(network) = self.network(self.node())? else { return Ok(None) };
        let route = network.route_in(MAIN_TABLE, destination).filter(|route| route.device == Some(device));
        let is_internal = |link: &&Link| {
            matches!(link.kind.as_str(), "bridge" | "veth" | "dummy")
                && !network.uplinks().any(|uplink| uplink.index == link.index)
        };
        let Some((route, link)) = route.zip(network.link(device).filter(is_internal)) else {
            return Ok(None);
        };
        let neighbour = network
            .uplinks()
            .find(|uplink| uplink.addresses.iter().any(|subnet| subnet.contains(&destination)));
        let ports: Vec<&Link> = network.links.iter().filter(|port| port.master == Some(device)).collect();
        let why = match neighbour {
            // A host route is a pod's, and a bridge with a NIC in it leads somewhere.
            _ if route.destination.prefix_len() == route.destination.max_prefix_len() => return Ok(None),
            _ if ports.iter().any(|port| port.kind != "veth") => return Ok(None),
            Some(uplink) => say::in_uplinks_subnet(uplink),
            None if self.history.target.is_metadata() => say::metadata_is_outside(),
            None if link.kind == "bridge" && ports.is_empty() => say::bridge_is_empty(link),
            None => return Ok(None),
        };
        if self.try_ask(PodsAt { address: destination })?.is_none_or(|pods| !pods.is_empty()) {
            return Ok(None);
        }
        let step = match neighbour {
            Some(uplink) => Some(self.add_route(
                self.node(),
                Route::new(destination.into(), MAIN_TABLE, uplink.index, None),
                uplink,
            )),
            None => network.uplinks().find_map(|uplink| {
                self.detour(
                    self.node(),
                    network,
                    uplink,
                    destination,
                    Choice { table: MAIN_TABLE, rule: None },
                )
            }),
        };
        Ok(Some(
            Diagnosis::inferred(fault::Misrouted::new().interface(&link.name).table(MAIN_TABLE))
                .proof(say::routed_inwards(route, destination, link))
                .proof(why)
                .advise(say::move_overlapping_range())
                .steps(step),
        ))
    }

    /// A request that a tunnel in `namespace` took although nobody had routed its destination there in particular.
    pub(in crate::explain) fn taken_by_vpn(&self, namespace: Namespace, packet: &Packet) -> MaybeDiagnosis {
        let Some(network) = self.network(namespace)? else { return Ok(None) };
        let Some(tunnel) = network.link(packet.device).filter(|link| link.is_tunnel()) else {
            return Ok(None);
        };
        let (destination, Some(choice)) =
            (packet.tuple.destination.ip(), self.request_choice(namespace, network, packet))
        else {
            return Ok(None);
        };
        let route =
            network.route_in(choice.table, destination).filter(|route| route.device == Some(tunnel.index));
        // Two halves of the address space are the usual way to outdo a default route.
        let takes_all = route.is_some_and(|route| route.destination.prefix_len() <= 1);
        let plain = network
            .uplinks()
            .find(|link| !link.is_tunnel() && default_route(network, link, destination).is_some());
        let on_node = namespace == self.node();
        // A local sender gets its source address from the route to what it dialled.
        let dialled = self.history.target.address.ip();
        let dialled =
            (namespace == self.history.place().namespace && dialled != destination).then_some(dialled);
        let detours = |link| {
            [destination]
                .into_iter()
                .chain(dialled)
                .filter_map(move |to| self.detour(namespace, network, link, to, choice))
        };
        if on_node && !self.history.target.is_metadata() && !(takes_all && plain.is_some()) {
            return Ok(None);
        }
        Ok(Some(
            Diagnosis::inferred(fault::Misrouted::new().interface(&tunnel.name).table(choice.table))
                .proof(say::went_into_tunnel(packet, destination, tunnel, self.zone(namespace)))
                .advise(say::keep_out_of_tunnel())
                .steps(plain.into_iter().flat_map(detours)),
        ))
    }
}
