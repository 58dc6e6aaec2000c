//! The routing decision, where it sends the packet the wrong way.

mod captured;
mod uplinks;

use std::net::IpAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::{Namespace, Packet},
    finding::Outcome,
    lookup::{PodsAt, RouteFor},
    network::{Link, MAIN_TABLE, Network, PolicyRule, Route, Selector},
    text::shell_word,
    words::{Sentence, fault, say},
};

use super::{Inquiry, Ruling, Verdict, first_of};
use crate::{facts::Pending, story::Sighting};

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

    fn proof(self) -> Option<Sentence> {
        self.rule.map(say::rule_picked_route)
    }
}

fn default_route<'a>(network: &'a Network, link: &Link, like: IpAddr) -> Option<&'a Route> {
    let defaults = network.routes.iter().filter(|route| {
        route.is_default() && route.device == Some(link.index) && route.destination.contains(&like)
    });
    defaults.min_by_key(|route| route.table != MAIN_TABLE)
}

impl<'a> Inquiry<'a> {
    fn inward_link<'n>(&self, namespace: Namespace, network: &'n Network) -> Option<&'n Link> {
        network.routing_link(
            self.story.place.attachments.iter().find(|veth| veth.parent == namespace)?.parent_device,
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
        Selector { source: self.story.source_on_entering(namespace), destination, mark, input }
    }

    fn choice(
        &self,
        namespace: Namespace,
        network: &'a Network,
        packet: &Selector,
        ingress: u32,
    ) -> Result<Option<Choice<'a>>, Pending> {
        // The kernel refuses to route from a source that NAT has put in place of a local one.
        for (source, ingress) in [(Some(packet.source), ingress), (None, 0)] {
            let question =
                RouteFor { namespace, source, destination: packet.destination, ingress, mark: packet.mark };
            if let Some(Ok(route)) = self.try_ask(question)? {
                return Ok(Some(Choice { table: route.table, rule: network.rule_to(route.table, packet) }));
            }
        }
        Ok(None)
    }

    fn request_choice(
        &self,
        namespace: Namespace,
        network: &'a Network,
        packet: &Packet,
    ) -> Result<Option<Choice<'a>>, Pending> {
        let selector = self.selector(namespace, network, packet.tuple.destination.ip(), packet.mark);
        self.choice(
            namespace,
            network,
            &selector,
            self.inward_link(namespace, network).map_or(0, |link| link.index),
        )
    }

    /// The node takes a pod's address for its own, so the pod's packets are martians and its replies stay.
    pub(super) fn address_is_hosts(&self, at: &Sighting) -> Ruling {
        if at.namespace != self.node() || self.story.place.is_node() {
            return Ok(None);
        }
        let address = self.client_address();
        let Some(owner) = self.network(at.namespace)?.and_then(|network| network.owner_of(address)) else {
            return Ok(None);
        };
        // The first address is the node's own, and others may hang on it.
        let further =
            owner.addresses.iter().filter(|subnet| subnet.addr().is_ipv4() == address.is_ipv4()).skip(1);
        let step = further.into_iter().find(|subnet| subnet.addr() == address).map(|prefix| {
            let command = |verb| format!("ip address {verb} {prefix} dev {}", shell_word(&owner.name));
            self.change(at.namespace, &command("del"), &command("add"))
        });
        Ok(Some(
            Diagnosis::observed(fault::Misrouted::new().local_on(&owner.name))
                .proof(say::address_is_nodes_too(address, owner))
                .advise(say::give_address_to_one())
                .steps(step),
        ))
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
            diagnosis = diagnosis
                .proof(say::main_table_lacks_pod(address, link))
                .step(self.add_route(node, &format!("{address} dev {}", shell_word(&link.name))));
        }
        let Some(choice) = choice.filter(|choice| choice.table != MAIN_TABLE) else { return diagnosis };
        let table = choice.table;
        diagnosis
            .proofs(choice.proof())
            .proof(say::table_comes_first(table))
            .advise(say::keep_pods_in_main_table())
            .step(self.add_policy_rule(
                node,
                &format!("to {address} lookup main"),
                choice.ahead(TO_POD_PRIORITY),
            ))
    }

    pub(super) fn reply_left(&self, at: &Sighting) -> Result<Verdict, Pending> {
        let (node, packet, address) = (self.node(), &at.packet, at.packet.tuple.destination.ip());
        if self.story.stops.iter().any(|stop| self.story.is_delivery(stop) && stop.at >= at.at) {
            return Ok(Verdict::Harmless(Outcome::Ok));
        }
        let Some(network) = self.network(node)? else { return Ok(Verdict::Undecided) };
        let fault = fault::Misrouted::new().interface(&packet.device_name);
        let proof = say::reply_went_out(packet, address);
        let input = network.link(packet.ingress).map_or("lo", |link| &link.name);
        let selector =
            Selector { source: packet.tuple.source.ip(), destination: address, mark: packet.mark, input };
        let choice = self.choice(node, network, &selector, packet.ingress)?;
        Ok(match self.inward_link(node, network).filter(|_| address == self.client_address()) {
            Some(link) => self.to_pod((fault, proof), network, address, link, choice),
            None => Diagnosis::observed(fault).proof(proof).proofs(choice.and_then(Choice::proof)),
        }
        .into())
    }

    /// A packet for a pod of this node that the node sent to `used`, where that pod is not.
    pub(super) fn pod_sought_on(&self, address: IpAddr, used: &Link, mark: u32) -> Ruling {
        let node = self.node();
        let (Some(network), Some([pod])) =
            (self.network(node)?, self.try_ask(PodsAt { address })?.map(Vec::as_slice))
        else {
            return Ok(None);
        };
        let veth = pod.attachments.first().filter(|veth| !veth.shared);
        let Some(link) = veth
            .and_then(|veth| network.routing_link(veth.parent_device))
            .filter(|link| link.index != used.index)
        else {
            return Ok(None);
        };
        first_of!(veth.map_or(Ok(None), |veth| self.off_its_bridge(veth)));
        let ingress = self.inward_link(node, network).map_or(0, |link| link.index);
        let choice = self.choice(node, network, &self.selector(node, network, address, mark), ingress)?;

        let fault = fault::Misrouted::new().interface(&used.name);
        let proof = say::sought_elsewhere(address, pod.pod.as_deref(), link, used);
        Ok(Some(self.to_pod((fault, proof), network, address, link, choice)))
    }

    /// A request that left the node, but not by the way that its destination needs.
    pub(super) fn wrong_way_out(&self, left: &Packet, network: &'a Network) -> Ruling {
        let (node, Some(used)) = (self.node(), network.link(left.device).filter(|_| !self.skips_the_node()))
        else {
            return Ok(None);
        };
        first_of!(self.pod_sought_on(left.tuple.destination.ip(), used, left.mark));
        let answered = self.memory.answered.get(&(self.story.target.address, left.tuple.destination));
        let has_served = answered.is_some_and(|(_, device)| *device == Some(used.index));
        if used.is_tunnel() {
            return if has_served { Ok(None) } else { self.taken_by_vpn(node, left) };
        }
        if network.uplinks().count() < 2 {
            return Ok(None);
        }
        let choice = self.request_choice(node, network, left)?;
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
