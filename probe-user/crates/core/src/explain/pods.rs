//! A packet that reaches the wrong pod, or cannot get back into its own.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    lookup::PodsAt,
    network::{Link, MAIN_TABLE},
    node::{Attachment, Place},
    step::Change,
    target::is_link_local,
    text::shell_word,
    trail::{Decided, Leg, RuleEffect},
    words::{Fault, fault, say},
};
use probe_netfilter::chains::{Act, Action, Hook};

use super::{Diagnoser, MaybeDiagnosis, remedy::NewRule};
use crate::history::Sighting;

impl Diagnoser<'_> {
    /// Whether `reply` went to another pod that has the client's address.
    pub(super) fn duplicate_address(&self, reply: &Sighting) -> MaybeDiagnosis {
        let (address, Some(veth)) = (self.client_address(), self.history.place().attachments.last()) else {
            return Ok(None);
        };
        let (Some(pods), Some(network)) = (self.try_ask(PodsAt { address })?, self.network(self.node())?)
        else {
            return Ok(None);
        };
        let got_it = |other: &&Place| {
            let is_its_veth = |link: &Attachment| {
                (link.parent, link.parent_device) == (reply.namespace, reply.packet.device)
            };
            other.namespace != veth.namespace
                && (other.namespace == reply.namespace || other.attachments.iter().any(is_its_veth))
        };
        let Some((other, link)) =
            pods.iter().find(got_it).and_then(|other| Some((other, other.attachments.first()?)))
        else {
            return Ok(None);
        };
        let (own_veth, other_veth) =
            (network.name_of(veth.parent_device), network.name_of(link.parent_device));
        let (client, rival) = (
            say::pod_behind(self.history.pod.as_deref(), &own_veth),
            say::pod_behind(other.pod.as_deref(), &other_veth),
        );
        Ok(Some(
            Diagnosis::observed(fault::AddressDuplicate::new(other.pod.clone(), other_veth))
                .proof(say::both_have(&client, &rival, address))
                .proof(say::delivered_to(&reply.packet, &rival))
                .step(self.list_node_pods()),
        ))
    }

    /// The request came to the pod `reached`, where nothing listens, and another pod has the same address.
    pub(super) fn duplicate_server(&self, reached: Namespace, address: IpAddr) -> MaybeDiagnosis {
        let (Some(pods), Some(node)) = (self.try_ask(PodsAt { address })?, self.network(self.node())?) else {
            return Ok(None);
        };
        let find = |is_reached: bool| {
            let pod = pods.iter().find(|pod| (pod.namespace == reached) == is_reached)?;
            Some((pod, node.name_of(pod.attachments.first()?.parent_device)))
        };
        let Some(((taker, veth), (other, other_veth))) = find(true).zip(find(false)) else { return Ok(None) };
        let names = (
            say::pod_behind(taker.pod.as_deref(), &veth),
            say::pod_behind(other.pod.as_deref(), &other_veth),
        );
        Ok(Some(
            Diagnosis::observed(fault::AddressDuplicate::new(taker.pod.clone(), veth))
                .summed_up(say::request_goes_to_the_twin())
                .proof(say::both_have(&names.0, &names.1, address))
                .step(self.list_node_pods()),
        ))
    }

    /// Whether a request that got no further than `namespace` was on its way back into the client's own pod.
    pub(super) fn hairpin(&self, namespace: Namespace, heading: SocketAddr) -> MaybeDiagnosis {
        let (node, address) = (self.node(), self.client_address());
        let Some(veth) = self
            .history
            .place()
            .attachments
            .last()
            .filter(|_| heading.ip() == address && heading != self.history.target.address)
        else {
            return Ok(None);
        };
        let port = self.network(node)?.and_then(|network| network.link(veth.parent_device));
        let closed = port.filter(|port| port.hairpin == Some(false) && namespace == node);
        let leaving = self.walks_today(node, Hook::Postrouting, heading)?;
        let came_back_unchanged = namespace == veth.namespace;
        if closed.is_none() && !came_back_unchanged {
            return Ok(None);
        }
        let mut diagnosis = Diagnosis::observed(fault::HairpinBroken {
            endpoint: heading,
            interface: closed.map(|port| port.name.clone()),
        })
        .proof(say::translated_to_itself(self.history.target.address, heading));
        if let Some(port) = closed {
            let set = |state| format!("bridge link set dev {} hairpin {state}", shell_word(&port.name));
            diagnosis = diagnosis.step(self.change(
                node,
                &set("on"),
                &set("off"),
                Change::Link(Link { hairpin: Some(true), ..port.clone() }),
            ));
        }
        if came_back_unchanged
            || !leaving.iter().flat_map(|walk| &walk.endings).any(|ending| ending.action == Action::Snat)
        {
            let rule = NewRule {
                iptables: format!("-s {address} -d {address} -j MASQUERADE"),
                nft: format!("{0} saddr {address} {0} daddr {address} masquerade", self.family()),
            };
            diagnosis = diagnosis.proof(say::source_unchanged()).step(self.add_first(
                node,
                "nat",
                Hook::Postrouting,
                &rule,
                Change::Masquerade(address),
            )?);
        }
        Ok(Some(diagnosis.advise(say::mend_hairpin_for_now())))
    }

    /// The pod's gateway lies in its subnet, on a link that ends at this node, and nothing here has that address.
    pub(super) fn gateway_is_gone(&self, diagnosis: &Diagnosis) -> MaybeDiagnosis {
        let follows = matches!(
            diagnosis.fault,
            Fault::Misrouted(_) | Fault::RpFilter(_) | Fault::NoRoute(_) | Fault::NeighbourUnresolved(_)
        );
        let veth = self.history.place().attachments.last().filter(|veth| !veth.shared && follows);
        let Some(veth) = veth.filter(|_| self.evidence.dataplane.is_none()) else { return Ok(None) };
        let (Some(pod), Some(node)) = (self.network(veth.namespace)?, self.network(self.node())?) else {
            return Ok(None);
        };
        let route = pod.route_in(MAIN_TABLE, self.history.tuple.destination.ip());
        let is_in_subnet = |gateway: &IpAddr| {
            pod.link(veth.device).is_some_and(|link| link.addresses.iter().any(|own| own.contains(gateway)))
        };
        let gateway =
            route.and_then(|route| route.gateway).filter(|own| is_in_subnet(own) && !is_link_local(*own));
        let (Some(gateway), Some(link)) = (gateway, node.routing_link(veth.parent_device)) else {
            return Ok(None);
        };
        let leads_out = node.links.iter().any(|port| {
            port.master == Some(link.index)
                && (!port.is_pair() || self.evidence.exits.iter().any(|exit| exit.index == port.index))
        });
        let is_routed = node.routes.iter().any(|route| {
            route.device == Some(link.index) && route.destination.contains(&self.client_address())
        });
        if leads_out
            || is_routed
            || !(link.is_bridge() || link.is_pair())
            || node.owner_of(gateway).is_some()
            || !self.ask(PodsAt { address: gateway })?.is_some_and(Vec::is_empty)
        {
            return Ok(None);
        }
        Ok(Some(
            Diagnosis::observed(fault::NeighbourUnresolved::new().neighbour(gateway).interface(&link.name))
                .summed_up(say::gateway_is_gone())
                .proof(say::nobody_has_the_gateway(gateway, link))
                .advise(say::restore_gateway(gateway)),
        ))
    }

    /// The pod has an address that the node routes to it, and sends from one that the node does not.
    pub(super) fn sent_from_stray_address(&self, diagnosis: &Diagnosis) -> MaybeDiagnosis {
        let (node, source) = (self.node(), self.client_address());
        let is_about_the_source =
            matches!(diagnosis.fault, Fault::Misrouted(_) | Fault::SnatMissing(_) | Fault::RpFilter(_));
        let veth = self.history.place().attachments.last();
        let Some(veth) = veth.filter(|_| is_about_the_source && !self.history.has_far_client()) else {
            return Ok(None);
        };
        let inner = self.network(veth.namespace)?.and_then(|pod| pod.link(veth.device));
        let has_it = |inner: &&Link| inner.addresses.iter().any(|own| own.addr() == source);
        let (Some(inner), Some(outer)) = (inner.filter(has_it), self.link_to_pod(node, source)?) else {
            return Ok(None);
        };
        let leads_back =
            |own| Ok(self.route_to(node, own)?.is_some_and(|back| back.output() == Some(outer.index)));
        if leads_back(source)? {
            return Ok(None);
        }
        let others = inner.addresses.iter().map(|own| own.addr());
        for routed in others.filter(|own| own.is_ipv4() == source.is_ipv4() && !is_link_local(*own)) {
            if leads_back(routed)? {
                return Ok(Some(
                    Diagnosis::observed(fault::Misrouted::new().interface(&outer.name))
                        .summed_up(say::pod_sends_from_stray_address())
                        .proof(say::routes_another_address(source, routed, outer))
                        .proofs(inner.flags.deprecated.contains(&routed).then(|| say::is_deprecated(routed)))
                        .advise(say::send_from(routed, source)),
                ));
            }
        }
        Ok(None)
    }

    /// A nested container's packets reach the node with an address that it does not route back to their pod.
    pub(super) fn container_unmasqueraded(&self, diagnosis: &Diagnosis) -> MaybeDiagnosis {
        let is_about_the_source =
            matches!(diagnosis.fault, Fault::Misrouted(_) | Fault::SnatMissing(_) | Fault::RpFilter(_));
        let (address, [_, .., veth]) = (self.client_address(), &self.history.place().attachments[..]) else {
            return Ok(None);
        };
        let has_come = self.history.requests().chain(self.dropped()).any(|at| at.namespace == self.node());
        if !is_about_the_source
            || !has_come
            || self.history.has_far_client()
            || address != self.history.tuple.source.ip()
        {
            return Ok(None);
        }
        let Some(link) = self.link_to_pod(self.node(), address)? else { return Ok(None) };
        let is_routed =
            self.route_to(self.node(), address)?.is_some_and(|back| back.output() == Some(link.index));
        let name = self.network(veth.namespace)?.map(|pod| pod.name_of(veth.device));
        let exempts = self.last(|decision| match &decision.what {
            Decided::Rule(rule) if (decision.namespace, decision.leg) == (veth.namespace, Leg::Request) => {
                matches!(rule.effect, RuleEffect::Accept | RuleEffect::Act(Act::Notrack)).then_some(decision)
            }
            _ => None,
        });
        Ok(name.filter(|_| !is_routed).map(|name| {
            Diagnosis::observed(fault::SnatMissing::new(name))
                .summed_up(say::container_keeps_its_address())
                .proofs(exempts.map(say::decision))
                .proof(say::container_unknown_to_node(address, link))
                .advise(exempts.map_or_else(say::masquerade_in_the_pod, |rule| say::undo(rule, true)))
        }))
    }
}
