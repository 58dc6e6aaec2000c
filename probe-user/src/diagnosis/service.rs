//! How a ClusterIP becomes an endpoint, or fails to.

use std::net::SocketAddr;

use super::{Inquiry, Ruling, firewall::allow};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::{Entry, Namespace, Packet, Protocol, Tracking, Tuple},
        finding::Diagnosis,
        firewall::{Action, Hook, Interface, Subject, Walk},
        lookup::{RulesFor, VirtualServer},
        network::Network,
        story::Departure,
        target::TargetKind,
    },
};

impl<'a> Inquiry<'a> {
    /// The NAT chains that a new connection from this client would meet in `namespace`.
    pub(super) fn nat_walks(&self, namespace: Namespace) -> Result<Vec<&'a Walk>, Pending> {
        Ok(self.entrance(namespace)?.1.iter().filter(|walk| walk.base.nat).collect())
    }

    pub(super) fn always_translates(&self, namespace: Namespace) -> Result<bool, Pending> {
        Ok(self
            .nat_walks(namespace)?
            .iter()
            .any(|walk| walk.endings.iter().all(|ending| matches!(ending.action, Action::Dnat(_)))))
    }

    /// Commands that let this client's requests skip those chains at the entrance that `chosen` picks.
    pub(super) fn exempt(
        &self,
        namespace: Namespace,
        chosen: impl Fn(&Walk) -> bool,
    ) -> Result<Vec<String>, Pending> {
        let (subject, walks) = self.entrance(namespace)?;
        let rules = walks.iter().filter(|walk| chosen(walk)).flat_map(|walk| allow(&walk.base, &subject));
        Ok(rules.map(|rule| self.run_in(namespace, &rule)).collect())
    }

    /// A new connection from this client as it enters the stack of `namespace`, and the chains there.
    fn entrance(&self, namespace: Namespace) -> Result<(Subject, &'a [Walk]), Pending> {
        let story = self.story;
        let tuple = Tuple {
            source: SocketAddr::new(story.source_on_entering(namespace), story.tuple.source.port()),
            destination: story.target.address,
        };
        let network = self.network(namespace)?;
        let inward = story.place.attachments.iter().find(|own| own.parent == namespace);
        let ingress = network.zip(inward).and_then(|(network, own)| network.routing_link(own.parent_device));
        let subject = Subject {
            hook: if inward.is_some() { Hook::Prerouting } else { Hook::Output },
            bridged: false,
            protocol: story.protocol,
            tuple,
            reply: false,
            tcp_flags: if story.protocol == Protocol::Tcp { Packet::SYN } else { 0 },
            ttl: None,
            length: None,
            mark: Some(0),
            input: Some(
                ingress
                    .map(|link| Interface { index: link.index, name: link.name.clone() })
                    .unwrap_or_default(),
            ),
            output: inward.map(|_| Interface::default()),
            tracking: Tracking::Entry(Entry { original: tuple, reply: tuple.reversed(), status: 0 }),
            source_is_local: inward.is_none(),
            destination_is_local: network
                .is_some_and(|network| network.owner_of(tuple.destination.ip()).is_some()),
        };
        let walks = self.ask(RulesFor { namespace, subject: Box::new(subject.clone()) })?;
        Ok((subject, walks.map_or(&[], Vec::as_slice)))
    }

    /// Where the node would send a new connection now; `None` if that cannot be told.
    pub(super) fn todays_endpoints(&self) -> Result<Option<Vec<SocketAddr>>, Pending> {
        let target = self.story.target.address;
        if let Some(destinations) =
            self.ask(VirtualServer { protocol: self.story.protocol, address: target })?
        {
            return Ok(Some(destinations.clone()));
        }
        let walks = self.nat_walks(self.node())?;
        let translations =
            walks.iter().flat_map(|walk| &walk.endings).filter_map(|ending| match ending.action {
                Action::Dnat(to) => Some(
                    to.map(|to| if to.port() == 0 { SocketAddr::new(to.ip(), target.port()) } else { to }),
                ),
                _ => None,
            });
        Ok(translations.collect::<Option<Vec<_>>>().filter(|_| walks.iter().all(|walk| walk.complete)))
    }

    pub(super) fn not_translated(&self, departure: &Departure, network: &Network) -> Ruling {
        let (left, target) = (&departure.sighting.packet, &self.story.target);
        let is_real_host = network.uplinks().any(|link| network.is_on_link(link, target.address.ip()))
            || self.memory.answered.get(&(target.address, target.address)).is_some();
        if left.tuple.destination != target.address || !target.cluster_ip || is_real_host {
            return Ok(None);
        }
        let why = match self.todays_endpoints()? {
            Some(endpoints) if endpoints.is_empty() => {
                Some("no NAT rule on the node translates it, in either backend".to_owned())
            }
            Some(_) if left.tracking == Tracking::Untracked => {
                Some("a rule would translate it, but a NOTRACK rule exempts it from NAT".to_owned())
            }
            _ => None,
        };
        let proof = format!(
            "the {} left by {} still addressed to {}, and nothing came back",
            left.noun(),
            left.device_name,
            target.address
        );
        Ok(Some(
            self.ask_kube_proxy(Diagnosis::observed(Cause::ServiceNotTranslated).proof(proof).proofs(why)),
        ))
    }

    pub(super) fn ask_kube_proxy(&self, diagnosis: Diagnosis) -> Diagnosis {
        diagnosis
            .command("kubectl -n kube-system get pods -o wide --field-selector spec.nodeName=\"$(hostname)\"")
    }

    pub(super) fn empty_virtual_server(&self) -> Ruling {
        let address = self.story.target.address;
        let destinations = self.ask(VirtualServer { protocol: self.story.protocol, address })?;
        let proof = format!("the IPVS service {address} has no destination");
        Ok(destinations
            .filter(|all| all.is_empty())
            .map(|_| self.list_endpoints(Diagnosis::observed(Cause::ServiceNoEndpoints).proof(proof))))
    }

    pub(super) fn list_endpoints(&self, diagnosis: Diagnosis) -> Diagnosis {
        let (namespace, name) = if self.story.target.kind == TargetKind::Api {
            ("default", "kubernetes")
        } else {
            ("kube-system", "kube-dns")
        };
        diagnosis.command(format!(
            "kubectl -n {namespace} get endpointslices -l kubernetes.io/service-name={name}"
        ))
    }
}
