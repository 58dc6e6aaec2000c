//! A request that got no answer, although no drop was seen.

use std::{net::SocketAddr, time::Duration};

use probe_model::{
    diagnosis::Diagnosis,
    event::{Packet, Point},
    finding::Outcome,
    lookup::{CountersOf, PodsAt, PrecedentsFor},
    network::{MAIN_TABLE, Network},
    path::Zone,
    target::is_link_local,
    text::shell_word,
    words::{fault, say},
};
use probe_netfilter::chains::{Action, Hook, Walk};

use super::{Inquiry, Ruling, Verdict, first_of, remedy::NewRule};
use crate::{facts::Pending, story::Departure};

/// An endpoint that answered longer ago than this may have died since.
const STILL_ALIVE: Duration = Duration::from_secs(60);

impl<'a> Inquiry<'a> {
    pub(super) fn silence(&self) -> Result<Verdict, Pending> {
        let story = self.story;
        if let Some(last) = story.replies().next_back() {
            let client = story.source_on_entering(last.namespace);
            if story.is_delivery(last) {
                first_of!(Ok(self.late_answer(last)));
            } else {
                first_of!(self.unresolved(last.namespace, client), self.duplicate_address(last));
            }
            // A datagram that a program redirected straight into the pod shows no delivery.
            return Ok(if last.packet.dns_id().is_some() {
                Verdict::Harmless(Outcome::Ok)
            } else {
                Verdict::Undecided
            });
        }
        if story.departure.is_none() {
            first_of!(self.wiring(self.node()));
        }
        if !story.is_traced() {
            return Ok(Verdict::Undecided);
        }
        first_of!(self.stale_entry());
        match (&story.departure, self.network(self.node())?) {
            (Some(departure), Some(network)) => self.left_in_vain(departure, network),
            _ => self.never_left(),
        }
    }

    fn never_left(&self) -> Result<Verdict, Pending> {
        let story = self.story;
        let last = story.requests().next_back();
        if let Some(last) =
            last.filter(|last| last.namespace != self.node() && self.is_on_the_way(last.namespace))
        {
            first_of!(self.taken_by_vpn(last.namespace, &last.packet));
        }
        // After a transmission on a veth the packet is at its other end, whether or not that was seen.
        let namespace =
            last.map_or(story.place.namespace, |last| match story.place.attachment_of(last.namespace) {
                Some(own) if last.packet.point == Point::Transmit && last.packet.device == own.device => {
                    own.parent
                }
                _ => last.namespace,
            });
        let heading = last.map_or(story.tuple.destination, |last| last.packet.tuple.destination);
        first_of!(self.unresolved(namespace, heading.ip()));
        // It waits for its next hop after DNAT, which no hook has shown yet.
        for endpoint in self.todays_endpoints()?.unwrap_or_default() {
            first_of!(self.unresolved(namespace, endpoint.ip()));
        }
        first_of!(self.sent_inwards(), self.held_in_queue(namespace));
        let reached =
            self.network(namespace)?.is_some_and(|network| network.owner_of(heading.ip()).is_some());
        if let Some(verdict) = self.behind_proxy(say::proxy_silent())? {
            return Ok(verdict);
        }
        let place = match () {
            () if reached => self.zone(namespace),
            () if self.went_to_its_pod(heading)? => Zone::OtherPod,
            () => return Ok(Verdict::Undecided),
        };
        first_of!(self.dead_endpoint());
        Ok(self.silent_server(say::reached_in_vain(heading, place))?.into())
    }

    /// Whether the node last handed the request to the veth of the pod that has `heading`, or to its bridge.
    pub(super) fn went_to_its_pod(&self, heading: SocketAddr) -> Result<bool, Pending> {
        let last = self.story.requests().next_back();
        let Some(sent) =
            last.filter(|last| last.namespace == self.node() && last.packet.point == Point::Transmit)
        else {
            return Ok(false);
        };
        let pods = self.try_ask(PodsAt { address: heading.ip() })?.map_or(&[][..], Vec::as_slice);
        Ok(pods.iter().flat_map(|pod| &pod.attachments).any(|veth| veth.parent_device == sent.packet.device))
    }

    /// Whether the node sent the request to one of its own devices for want of a better route.
    pub(super) fn sent_inwards(&self) -> Ruling {
        let sent = self
            .story
            .requests()
            .rfind(|stop| stop.namespace == self.node() && stop.packet.point == Point::Transmit);
        sent.map_or(Ok(None), |sent| {
            self.taken_by_local_range(sent.packet.tuple.destination.ip(), sent.packet.device)
        })
    }

    fn left_in_vain(&self, departure: &Departure, network: &'a Network) -> Result<Verdict, Pending> {
        let left = &departure.sighting.packet;
        if self.story.target.is_agent() && left.tuple.destination == self.story.target.address {
            return Ok(Diagnosis::inferred(
                fault::NoReply::new(left.tuple.destination).interface(&left.device_name),
            )
            .proof(say::left_in_vain(left))
            .proof(say::agent_address_left(left.tuple.destination.ip()))
            .advise(say::start_agent())
            .step(self.list_agents())
            .into());
        }
        first_of!(self.not_translated(departure, network), self.wrong_way_out(left, network));
        if !departure.tunnel {
            first_of!(self.snat_missing(left, network));
        }
        first_of!(self.allowance(departure), self.dead_endpoint());
        let peer = departure.outer.map(|outer| outer.destination);
        let fault = fault::NoReply {
            endpoint: left.tuple.destination,
            interface: Some(left.device_name.clone()),
            tunnel_peer: peer.map(|peer| peer.ip()),
            tunnel_port: peer.map(|peer| peer.port()),
        };
        let diagnosis = Diagnosis::inferred(fault).proof(say::left(left)).proofs(peer.map(say::tunnelled));
        let advice = if self.story.target.is_metadata() {
            Some(say::check_metadata_service())
        } else if departure.tunnel {
            Some(say::open_tunnel_both_ways())
        } else if (self.is_unknown_outside(left, network) && !self.pods_are_routed(left))
            || self.is_routed_to_a_peer(left, network)
        {
            Some(say::let_pod_addresses_through())
        } else {
            None
        };
        let diagnosis = diagnosis.proof(say::nothing_followed());
        Ok(diagnosis.advise(advice).into())
    }

    /// Whether something beyond an uplink has answered a pod's own address of this packet's family.
    fn pods_are_routed(&self, left: &Packet) -> bool {
        self.memory.pods_are_routed[usize::from(left.tuple.source.is_ipv4())]
    }

    /// Whether its source is neither the node's nor in the subnet of an uplink.
    fn is_unknown_outside(&self, left: &Packet, network: &Network) -> bool {
        let source = left.tuple.source.ip();
        !self.skips_the_node()
            && network.owner_of(source).is_none()
            && !network.uplinks().any(|link| network.is_on_link(link, source))
    }

    /// Whether a route of its own sends it to a neighbour that is not the node's router, as to another node's pods.
    fn is_routed_to_a_peer(&self, left: &Packet, network: &Network) -> bool {
        let gateway =
            network.route_in(MAIN_TABLE, left.tuple.destination.ip()).and_then(|route| route.gateway);
        gateway.is_some()
            && !network.routes.iter().any(|route| route.is_default() && route.gateway == gateway)
    }

    fn snat_missing(&self, left: &Packet, network: &Network) -> Ruling {
        let (story, source, endpoint) = (self.story, left.tuple.source.ip(), left.tuple.destination);
        let is_on_link = network.uplinks().any(|link| network.is_on_link(link, endpoint.ip()));
        // The cluster's resolvers are pods.
        let is_cluster_dns = story.target.is_resolver() && endpoint != story.target.address && !is_on_link;
        if !self.is_unknown_outside(left, network)
            || self.is_routed_to_a_peer(left, network)
            || is_cluster_dns
            || self.pods_are_routed(left)
            || self.memory.host_unanswered.within(&endpoint, self.since, STILL_ALIVE).is_some()
        {
            return Ok(None);
        }
        let precedents =
            self.unless_unknown(self.ask(PrecedentsFor { target: story.target.address, source }))?;
        let pods = self.pod_range()?;
        if precedents.is_none_or(|known| known.is_some_and(|known| known.source_answered))
            || (!is_on_link && pods.is_some_and(|pods| pods.contains(&endpoint.ip())))
        {
            return Ok(None);
        }
        // A ClusterIP stands for any address that is far away.
        let elsewhere =
            self.unless_unknown(self.rehearse(self.node(), Hook::Postrouting, story.target.address))?;
        let here = self.unless_unknown(self.rehearse(self.node(), Hook::Postrouting, endpoint))?;
        let masquerade = |walks: &'a [Walk]| {
            walks.iter().find_map(|walk| {
                Some((walk, walk.endings.iter().find(|ending| ending.action == Action::Snat)?))
            })
        };
        let exempt =
            elsewhere.and_then(masquerade).filter(|_| here.is_some_and(|walks| masquerade(walks).is_none()));
        let exempt = exempt.map(|(walk, ending)| {
            let rule = say::rule(&walk.base, ending);
            say::exempt_from_masquerading(endpoint, &rule)
        });
        let (pods, to) = (pods.unwrap_or(source.into()), endpoint.ip());
        let rule = NewRule {
            iptables: format!("-s {pods} -d {to} -j MASQUERADE"),
            nft: format!("{0} saddr {pods} {0} daddr {to} masquerade", self.family()),
        };
        Ok(Some(
            Diagnosis::inferred(fault::SnatMissing::new(&left.device_name))
                .proof(say::left_in_vain(left))
                .proof(say::source_unknown_outside(source))
                .proofs(exempt)
                .step(self.add_first(self.node(), "nat", Hook::Postrouting, &rule)?),
        ))
    }

    fn allowance(&self, departure: &Departure) -> Ruling {
        let now = self.try_ask(CountersOf { namespace: self.node() })?;
        let (Some(now), Some(before)) = (now, self.memory.counters_before(self.story.started)) else {
            return Ok(None);
        };
        // The VPC resolver counts as link-local too, at whichever address.
        let to = departure.sighting.packet.tuple.destination;
        let target = &self.story.target;
        let is_amazons = target.is_metadata() || (target.is_resolver() && !target.cluster_ip);
        let link_local = is_link_local(to.ip()) || (to == target.address && is_amazons);
        let name = if link_local { "linklocal_allowance_exceeded" } else { "conntrack_allowance_exceeded" };
        let rise = now
            .allowances
            .get(name)
            .zip(before.allowances.get(name))
            .map_or(0, |(now, before)| now.saturating_sub(*before));
        let left = &departure.sighting.packet;
        Ok((rise > 0).then(|| {
            Diagnosis::inferred(fault::AllowanceExceeded::new(name))
                .proof(say::left_unanswered(left))
                .proof(say::counter_rose(name, rise))
                .step(self.look(
                    self.node(),
                    &format!("ethtool -S {} | grep allowance", shell_word(&left.device_name)),
                ))
        }))
    }

    fn dead_endpoint(&self) -> Ruling {
        let (story, endpoint) = (self.story, self.story.endpoint());
        if endpoint == story.target.address {
            return Ok(None);
        }
        let target = story.target.address;
        let failing_since = |endpoint| self.memory.failing.get(&(target, endpoint)).map(|(_, since)| *since);
        let began = failing_since(endpoint).unwrap_or(story.started).min(story.started);
        let watched = self.memory.answered.iter().filter(|((service, other), at, _)| {
            *service == target
                && *at > began
                && self.since.since(*at) < STILL_ALIVE
                && failing_since(*other).is_none()
        });
        let mut alive: Vec<_> = watched.map(|((_, answering), ..)| *answering).collect();
        if alive.is_empty() {
            return Ok(None);
        }
        // One that has left the Service since says nothing about today's.
        let today = self.todays_endpoints()?.filter(|today| !today.is_empty());
        alive.retain(|other| {
            *other != endpoint
                && *other != story.target.address
                && today.as_ref().is_none_or(|today| today.contains(other))
        });
        Ok(alive.iter().min().map(|other| {
            self.list_endpoints(
                Diagnosis::inferred(fault::EndpointDead { endpoint })
                    .proof(say::endpoint_silent(story.target.address, endpoint))
                    .proof(say::other_endpoint_answers(other)),
            )
        }))
    }
}
