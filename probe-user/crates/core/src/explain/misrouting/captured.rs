//! A request that a route took although it was not meant for it: a VPN's, a second NIC's, a local bridge's.

use std::net::IpAddr;

use probe_model::{
    event::{Namespace, Packet},
    finding::Diagnosis,
    lookup::PodsAt,
    network::{Link, MAIN_TABLE, Network, table_name},
    step::Step,
    text::shell_word,
    words::Cause,
};

use super::{Choice, default_route};
use crate::explain::{Inquiry, Ruling};

impl Inquiry<'_> {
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
            let rule = format!("to {destination} lookup {}", table_name(route.table));
            return Some(self.add_policy_rule(namespace, &rule, choice.ahead(u32::MAX)));
        }
        // A route to this very address was put there by somebody, and replacing it could not be undone.
        let present = network.route_in(route.table, destination)?.destination;
        let via = route.gateway.map(|gateway| format!(" via {gateway}")).unwrap_or_default();
        let words =
            format!("{destination}{via} dev {} table {}", shell_word(&link.name), table_name(route.table));
        (present.prefix_len() < present.max_prefix_len()).then(|| self.add_route(namespace, &words))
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
        (self.story.target.is_metadata() && first.index != used.index).then(|| {
            Diagnosis::inferred(Cause::Misrouted)
                .detail("interface", used.name.as_str())
                .detail("table", choice.table)
                .proof(format!(
                    "the {} left by {} as {}, and nothing came back",
                    left.noun(),
                    used.name,
                    left.tuple
                ))
                .proof(format!(
                    "{} is the node's first uplink, and so probably its primary interface",
                    first.name
                ))
                .proofs(choice.proof())
                .advise(
                    "Some clouds serve metadata only on the primary interface, to its own address. \
                     Route it there.",
                )
                .steps(self.detour(self.node(), network, first, destination, choice))
        })
    }

    /// A request for `destination` that went to `device`, inside the node, because a local range overlaps it.
    pub(in crate::explain) fn taken_by_local_range(&self, destination: IpAddr, device: u32) -> Ruling {
        let Some(network) = self.network(self.node())? else { return Ok(None) };
        let route = network.route_in(MAIN_TABLE, destination).filter(|route| route.device == Some(device));
        let is_internal = |link: &&Link| {
            matches!(link.kind.as_str(), "bridge" | "veth" | "dummy")
                && !network.uplinks().any(|own| own.index == link.index)
        };
        let Some((route, link)) = route.zip(network.link(device).filter(is_internal)) else {
            return Ok(None);
        };
        let neighbour =
            network.uplinks().find(|own| own.addresses.iter().any(|subnet| subnet.contains(&destination)));
        let ports: Vec<&Link> = network.links.iter().filter(|port| port.master == Some(device)).collect();
        let why = match neighbour {
            // A host route is a pod's, and a bridge with a NIC in it leads somewhere.
            _ if route.destination.prefix_len() == route.destination.max_prefix_len() => return Ok(None),
            _ if ports.iter().any(|port| port.kind != "veth") => return Ok(None),
            Some(uplink) => format!("it is in the subnet of {} too", uplink.name),
            None if self.story.target.is_metadata() => "the metadata service is outside the node".to_owned(),
            None if link.kind == "bridge" && ports.is_empty() => {
                format!("nothing is attached to {}", link.name)
            }
            None => return Ok(None),
        };
        if self.try_ask(PodsAt { address: destination })?.is_none_or(|pods| !pods.is_empty()) {
            return Ok(None);
        }
        let step = match neighbour {
            Some(uplink) => {
                Some(self.add_route(self.node(), &format!("{destination} dev {}", shell_word(&uplink.name))))
            }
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
        Diagnosis::inferred(Cause::Misrouted)
            .detail("interface", link.name.as_str())
            .detail("table", MAIN_TABLE)
            .proof(format!("the route to {} takes {destination} to {}, inside the node", route.destination, link.name))
            .proof(format!("no pod of this node has that address, and {why}"))
            .advise(
                "A range of this node overlaps the network outside. Move it, in the settings of Docker or the CNI \
                 that owns the device. The step routes this one address past it.",
            )
            .steps(step),
    ))
    }

    /// A request that a tunnel in `namespace` took although nobody had routed its destination there in particular.
    pub(in crate::explain) fn taken_by_vpn(&self, namespace: Namespace, packet: &Packet) -> Ruling {
        let Some(network) = self.network(namespace)? else { return Ok(None) };
        let Some(tunnel) = network.link(packet.device).filter(|link| link.is_tunnel()) else {
            return Ok(None);
        };
        let (destination, Some(choice)) =
            (packet.tuple.destination.ip(), self.request_choice(namespace, network, packet)?)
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
        let dialled = self.story.target.address.ip();
        let dialled = (namespace == self.story.place.namespace && dialled != destination).then_some(dialled);
        let detours = |link| {
            [destination]
                .into_iter()
                .chain(dialled)
                .filter_map(move |to| self.detour(namespace, network, link, to, choice))
        };
        if on_node && !self.story.target.is_metadata() && !(takes_all && plain.is_some()) {
            return Ok(None);
        }
        Ok(Some(
            Diagnosis::inferred(Cause::Misrouted)
                .detail("interface", tunnel.name.as_str())
                .detail("table", choice.table)
                .proof(format!(
                    "the {} for {destination} went into the tunnel {} {}, and nothing came back",
                    packet.noun(),
                    tunnel.name,
                    self.whereabouts(namespace)
                ))
                .proofs(route.map(|route| format!("table {} routes {} there", table_name(route.table), route.destination)))
                .proofs(choice.proof())
                .advise(
                    "Keep the cluster's ranges and the metadata address out of the tunnel, in the settings of the \
                     VPN that owns it. Any steps send only this destination around it.",
                )
                .steps(plain.into_iter().flat_map(detours)),
        ))
    }
}
