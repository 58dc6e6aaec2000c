//! A packet that reaches the wrong pod, or cannot get back into its own.

use std::net::SocketAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    lookup::PodsAt,
    network::Link,
    node::{Attachment, Place},
    step::Change,
    text::shell_word,
    words::{Fault, fault, say},
};
use probe_netfilter::chains::{Action, Hook};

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
        Ok(name.filter(|_| !is_routed).map(|name| {
            Diagnosis::observed(fault::SnatMissing::new(name))
                .summed_up(say::container_keeps_its_address())
                .proof(say::container_unknown_to_node(address, link))
                .advise(say::masquerade_in_the_pod())
        }))
    }
}
