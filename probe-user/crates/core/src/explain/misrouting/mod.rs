//! The routing decision, where it sends the packet the wrong way.

mod captured;
mod uplinks;

use std::net::IpAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::{Namespace, Packet},
    finding::Outcome,
    lookup::PodsAt,
    network::{Link, MAIN_TABLE, Network, PolicyRule, Route, Selector},
    step::Change,
    text::shell_word,
    trail::Decided,
    words::{Sentence, fault, say},
};

use super::{Diagnoser, MaybeDiagnosis, Verdict, first_of};
use crate::{facts::Pending, history::Sighting, trail::fib};

/// That of the VPC CNI's rule for each pod.
const TO_POD_PRIORITY: u32 = 512;

/// The table that routed a packet, and the rule that picked it.
#[derive(Clone, Copy)]
struct Choice<'a> {
    table: u32,
    rule: Option<&'a PolicyRule>,
}

impl Choice<'_> {
    /// `usual`, or else the last priority that comes before the rule.
    fn ahead(self, usual: u32) -> u32 {
        self.rule.map_or(usual, |rule| rule.priority.saturating_sub(1).min(usual))
    }
}

fn default_route<'a>(network: &'a Network, link: &Link, like: IpAddr) -> Option<&'a Route> {
    let defaults = network.routes.iter().filter(|route| {
        route.is_default() && route.device == Some(link.index) && route.destination.contains(&like)
    });
    defaults.min_by_key(|route| route.table != MAIN_TABLE)
}

impl<'a> Diagnoser<'a> {
    fn inward_link<'n>(&self, namespace: Namespace, network: &'n Network) -> Option<&'n Link> {
        network.routing_link(
            self.history.place().attachments.iter().find(|veth| veth.parent == namespace)?.parent_device,
        )
    }

    /// The client's request, as the policy rules of `namespace` see it.
    pub(super) fn selector<'n>(
        &self,
        namespace: Namespace,
        network: &'n Network,
        destination: IpAddr,
        mark: u32,
    ) -> Selector<'n> {
        let input = self.inward_link(namespace, network).map_or("lo", |link| &link.name);
        let transport =
            Some((self.history.protocol, self.history.tuple.source.port(), self.history.endpoint().port()));
        Selector {
            source: self.history.source_on_entering(namespace),
            destination,
            transport,
            mark: Some(mark),
            input,
        }
    }

    fn choice(network: &'a Network, packet: &Selector) -> Option<Choice<'a>> {
        let table = fib::likeliest(network, packet).route?.table;
        Some(Choice { table, rule: network.rule_to(table, packet) })
    }

    fn request_choice(
        &self,
        namespace: Namespace,
        network: &'a Network,
        packet: &Packet,
    ) -> Option<Choice<'a>> {
        Self::choice(network, &self.selector(namespace, network, packet.tuple.destination.ip(), packet.mark))
    }

    /// The node takes a pod's address for its own, so the pod's packets are martians and those for it stay.
    pub(super) fn address_is_hosts(&self, namespace: Namespace, address: IpAddr) -> MaybeDiagnosis {
        if namespace != self.node() {
            return Ok(None);
        }
        let Some(owner) = self.network(namespace)?.and_then(|network| network.owner_of(address)) else {
            return Ok(None);
        };
        if self.link_to_pod(namespace, address)?.is_none() {
            return Ok(None);
        }
        // The first address is the node's own, and others may hang on it.
        let mut further =
            owner.addresses.iter().filter(|subnet| subnet.addr().is_ipv4() == address.is_ipv4()).skip(1);
        let step = further.find(|subnet| subnet.addr() == address).map(|prefix| {
            let command = |verb| format!("ip address {verb} {prefix} dev {}", shell_word(&owner.name));
            let addresses = owner.addresses.iter().copied().filter(|own| own != prefix).collect();
            self.change(
                namespace,
                &command("del"),
                &command("add"),
                Change::Link(Link { addresses, ..owner.clone() }),
            )
        });
        Ok(Some(
            Diagnosis::observed(fault::Misrouted::new().local_on(&owner.name))
                .summed_up(say::node_claims_pods_address())
                .proof(say::address_is_nodes_too(address, owner))
                .advise(say::give_address_to_one())
                .steps(step),
        ))
    }

    /// A pod's route sends the request by a further interface, past the node's routes and its Services.
    pub(super) fn by_another_interface(&self) -> MaybeDiagnosis {
        let Some(veth) = self.history.place().attachments.last().filter(|veth| !veth.shared) else {
            return Ok(None);
        };
        let device = self.last(|decision| match &decision.what {
            Decided::Route(routing) if decision.namespace == veth.namespace => {
                routing.output().zip(routing.device.as_ref())
            }
            _ => None,
        });
        let is_for_the_cluster = self.history.target.cluster_ip || self.history.target.is_metadata();
        Ok(device.filter(|(device, _)| *device != veth.device && is_for_the_cluster).map(|(_, name)| {
            Diagnosis::inferred(fault::Misrouted::new().interface(name))
                .proof(say::not_by_cluster_interface(name))
                .advise(say::route_by_cluster_interface())
        }))
    }

    /// Brings packets for the pod at `address` to `link`, where `choice` has sent them elsewhere.
    fn to_pod(
        &self,
        (fault, proof): (fault::Misrouted, Sentence),
        network: &Network,
        address: IpAddr,
        link: &Link,
        choice: Option<Choice>,
    ) -> Diagnosis {
        let node = self.node();
        let has_route =
            network.route_in(MAIN_TABLE, address).is_some_and(|route| route.device == Some(link.index));
        let mut diagnosis =
            Diagnosis::observed(fault.table(choice.map_or(MAIN_TABLE, |choice| choice.table))).proof(proof);
        if !has_route {
            diagnosis = diagnosis.proof(say::main_table_lacks_pod(address, link)).step(self.add_route(
                node,
                Route::new(address.into(), MAIN_TABLE, link.index, None),
                link,
            ));
        }
        let Some(choice) = choice.filter(|choice| choice.table != MAIN_TABLE) else { return diagnosis };
        diagnosis.advise(say::keep_pods_in_main_table()).step(self.add_policy_rule(
            node,
            PolicyRule { to: Some(address.into()), table: MAIN_TABLE, ..PolicyRule::default() },
            choice.ahead(TO_POD_PRIORITY),
        ))
    }

    pub(super) fn reply_left(&self, at: &Sighting) -> Result<Verdict, Pending> {
        let (node, packet, address) = (self.node(), &at.packet, at.packet.tuple.destination.ip());
        if self.history.stops.iter().any(|stop| self.history.is_delivery(stop) && stop.at >= at.at) {
            return Ok(Verdict::Harmless(Outcome::Ok));
        }
        let Some(network) = self.network(node)? else { return Ok(Verdict::Undecided) };
        let fault = fault::Misrouted::new().interface(&packet.device_name);
        let proof = say::reply_went_out(packet, address);
        let input = network.link(packet.ingress).map_or("lo", |link| &link.name);
        let selector = Selector {
            source: packet.tuple.source.ip(),
            destination: address,
            transport: None,
            mark: Some(packet.mark),
            input,
        };
        let choice = Self::choice(network, &selector);
        first_of!(self.pod_is_cut_off(node, address));
        Ok(match self.inward_link(node, network).filter(|_| address == self.client_address()) {
            Some(link) => self.to_pod((fault, proof), network, address, link, choice),
            None => Diagnosis::observed(fault).proof(proof),
        }
        .into())
    }

    /// A packet for a pod of this node that the node sent to `used`, where that pod is not.
    pub(super) fn pod_sought_on(&self, address: IpAddr, used: &Link, mark: u32) -> MaybeDiagnosis {
        let node = self.node();
        let (Some(network), Some(link)) =
            (self.network(node)?, self.link_to_pod(node, address)?.filter(|link| link.index != used.index))
        else {
            return Ok(None);
        };
        first_of!(self.pod_is_cut_off(node, address));
        let choice = Self::choice(network, &self.selector(node, network, address, mark));
        let pod = self.try_ask(PodsAt { address })?.and_then(|pods| pods.first()?.pod.as_deref());
        let proof = say::sought_elsewhere(address, pod, link, used);
        Ok(Some(self.to_pod(
            (fault::Misrouted::new().interface(&used.name), proof),
            network,
            address,
            link,
            choice,
        )))
    }

    /// A request that left the node, but not by the way that its destination needs.
    pub(super) fn wrong_way_out(&self, left: &Packet, network: &'a Network) -> MaybeDiagnosis {
        let (node, Some(used)) = (self.node(), network.link(left.device).filter(|_| !self.skips_the_node()))
        else {
            return Ok(None);
        };
        first_of!(self.pod_sought_on(left.tuple.destination.ip(), used, left.mark));
        let answered = self.memory.answered.get(&(self.history.target.address, left.tuple.destination));
        let has_served = answered.is_some_and(|(_, device)| *device == Some(used.index));
        if used.is_tunnel() {
            return if has_served { Ok(None) } else { self.taken_by_vpn(node, left) };
        }
        if network.uplinks().count() < 2 {
            return Ok(None);
        }
        let choice = self.request_choice(node, network, left);
        let client = self.client_address();
        let veth = self.inward_link(node, network).map(|link| &link.name);
        // As for a pod with a security group of its own.
        let is_personal = |rule: &PolicyRule| {
            rule.from == Some(client.into()) || (veth.is_some() && rule.input.as_ref() == veth)
        };
        if left.tuple.source.ip() == client && choice.and_then(|choice| choice.rule).is_some_and(is_personal)
        {
            return Ok(None);
        }
        let choice = choice.unwrap_or(Choice { table: MAIN_TABLE, rule: None });
        first_of!(self.source_of_another(left, used, network, choice));
        Ok(self.imds_by_a_later_nic(left, used, network, choice).filter(|_| !has_served))
    }
}
