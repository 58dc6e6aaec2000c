//! A request that got no answer, although no drop was seen.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use probe_model::{
    diagnosis::Diagnosis,
    event::{Packet, Point},
    finding::Outcome,
    lookup::{CountersOf, PrecedentsFor},
    network::{Link, MAIN_TABLE, Network},
    step::Change,
    target::is_link_local,
    text::shell_word,
    trail::{Decided, Decision, Leg, RuleEffect},
    words::{fault, say},
};
use probe_netfilter::chains::{Action, Hook, Walk};

use super::{Diagnoser, MaybeDiagnosis, Verdict, first_of, remedy::NewRule};
use crate::{facts::Pending, history::Departure, trail::End};

/// An endpoint that answered longer ago than this may have died since.
const STILL_ALIVE: Duration = Duration::from_secs(60);

impl<'a> Diagnoser<'a> {
    pub(super) fn silence(&self) -> Result<Verdict, Pending> {
        let history = self.history;
        if let Some(last) = history.replies().next_back() {
            first_of!(Ok(self.late_answer(last).filter(|_| history.is_delivery(last))));
            // A datagram that a program redirected straight into the pod shows no delivery.
            let is_for_the_client = last.packet.tuple.destination.ip() == self.client_address()
                || last.packet.point == Point::Receive;
            if last.packet.dns_id().is_some() && !history.has_far_client() && is_for_the_client {
                return Ok(Verdict::Harmless(Outcome::Ok));
            }
        }
        let Some(last) =
            self.trail.decisions.last().filter(|_| history.is_traced() && self.trail.end != End::Answered)
        else {
            return Ok(Verdict::Undecided);
        };
        match (&last.what, &history.departure, self.network(self.node())?) {
            (Decided::Left(_), _, _) if last.namespace != self.node() => {
                let sent = history.requests().rfind(|stop| stop.namespace == last.namespace);
                first_of!(sent.map_or(Ok(None), |sent| self.taken_by_vpn(last.namespace, &sent.packet)));
            }
            (_, Some(departure), Some(network)) if last.leg == Leg::Request => {
                return self.left_in_vain(departure, network);
            }
            (Decided::Left(left), _, Some(network)) if last.leg == Leg::Request => {
                first_of!(self.pod_sought_on(left.tuple.destination.ip(), &left.link, 0));
                let sent = history
                    .requests()
                    .rfind(|stop| (stop.namespace, stop.packet.device) == (last.namespace, left.link.index));
                if let Some(sighting) =
                    sent.filter(|_| history.replies().next().is_none() && !left.link.is_bridge())
                {
                    return self.left_in_vain(
                        &Departure { sighting: sighting.clone(), tunnel: false, outer: None },
                        network,
                    );
                }
            }
            _ => {}
        }
        first_of!(self.sent_inwards(), self.held_in_queue(last.namespace));
        if let Some(verdict) = self.behind_proxy(say::proxy_silent())? {
            return Ok(verdict);
        }
        if self.trail.end == End::Unanswered {
            first_of!(self.dead_endpoint());
            return Ok(self
                .silent_server(say::reached_in_vain(self.heading().unwrap_or(history.endpoint()), last.zone))?
                .into());
        }
        first_of!(self.lost_in_dataplane());
        // A program or IPsec may have carried a query on unseen. Only a TCP socket knows that it got no answer.
        let has_its_own_way = |decision: &Decision| {
            matches!(
                decision.what,
                Decided::Program(_) | Decided::Entered(..) | Decided::Ipsec(_) | Decided::Unseen(_)
            )
        };
        if self.trail.decisions.iter().any(has_its_own_way)
            || !self.trail.unread.is_empty()
            || history.replies().next().is_some()
        {
            return Ok(Verdict::Undecided);
        }
        match &last.what {
            Decided::Device(device) if !device.link.is_pair() || device.link.peer_namespace.is_none() => {
                Ok(self.dead_end(&device.link).into())
            }
            _ => Ok(Verdict::Undecided),
        }
    }

    /// A route took it to a device behind which there is nobody.
    fn dead_end(&self, link: &Link) -> Diagnosis {
        Diagnosis::inferred(fault::Misrouted::new().interface(&link.name))
            .proof(say::leads_nowhere(link))
            .advise(say::correct_the_route())
    }

    /// Whether the node sent the request to one of its own devices for want of a better route.
    pub(super) fn sent_inwards(&self) -> MaybeDiagnosis {
        let sent = self
            .history
            .requests()
            .rfind(|stop| stop.namespace == self.node() && stop.packet.point == Point::Transmit);
        sent.map_or(Ok(None), |sent| {
            self.taken_by_local_range(sent.packet.tuple.destination.ip(), sent.packet.device)
        })
    }

    fn left_in_vain(&self, departure: &Departure, network: &'a Network) -> Result<Verdict, Pending> {
        let left = &departure.sighting.packet;
        if self.history.target.is_agent() && left.tuple.destination == self.history.target.address {
            return Ok(Diagnosis::inferred(
                fault::NoReply::new(left.tuple.destination).interface(&left.device_name),
            )
            .proof(say::agent_address_left(left.tuple.destination.ip()))
            .advise(say::start_agent())
            .step(self.list_agents())
            .into());
        }
        let (source, destination) = (left.tuple.source.ip(), left.tuple.destination.ip());
        if source.is_ipv6()
            && is_link_local(source)
            && !is_link_local(destination)
            && !self.history.place().is_node()
        {
            return Ok(Diagnosis::observed(fault::NoRoute::new())
                .summed_up(say::leaves_from_link_local())
                .advise(say::restore_ipv6_address())
                .into());
        }
        // The rest of these are about how a client of this node gets out.
        let is_ours = !self.history.has_far_client();
        if is_ours {
            first_of!(
                self.by_another_interface(),
                self.not_translated(None),
                self.wrong_way_out(left, network)
            );
        }
        if is_ours && !departure.tunnel {
            first_of!(self.sent_from_cluster_ip(left, network), self.snat_missing(left, network));
        }
        first_of!(self.allowance(departure), self.dead_endpoint());
        let peer = departure.outer.map(|outer| outer.destination);
        let fault = fault::NoReply {
            endpoint: left.tuple.destination,
            interface: Some(left.device_name.clone()),
            tunnel_peer: peer.map(|peer| peer.ip()),
            tunnel_port: peer.map(|peer| peer.port()),
        };
        let diagnosis = Diagnosis::inferred(fault).proofs(peer.map(say::tunnelled));
        if peer.is_none()
            && self.history.is_lossless()
            && let Some((tunnel, port)) =
                network.link(left.device).and_then(|link| Some((link, link.tunnel_port?)))
        {
            return Ok(diagnosis
                .summed_up(say::ends_in_a_tunnel())
                .proof(say::wrapped_unseen(tunnel, port))
                .advise(say::see_the_way_to_the_peer(tunnel))
                .into());
        }
        let lender = self.lender(left, network).filter(|_| !departure.tunnel);
        let diagnosis = diagnosis.proofs(lender.map(|owner| say::source_is_another_devices(left, owner)));
        let first = self.passed_over_for_metadata(left, network);
        let diagnosis = diagnosis.proofs(first.map(|first| say::source_is_a_further_address(left, first)));
        let advice = if let Some(first) = first {
            Some(say::ask_metadata_from(first))
        } else if !is_ours {
            Some(say::look_beyond(left, self.settings.node.cloud))
        } else if let Some(owner) = lender {
            Some(say::see_the_way_back(left, owner))
        } else if self.history.target.is_metadata() {
            Some(say::check_metadata_service())
        } else if departure.tunnel {
            Some(say::open_tunnel_both_ways())
        } else if self.is_routed_to_a_peer(left, network) {
            Some(say::let_pod_addresses_through())
        } else if self.is_unknown_outside(left, network) && !self.pods_are_routed(left) {
            Some(say::route_or_let_through(left))
        } else {
            Some(say::look_beyond(left, self.settings.node.cloud))
        };
        let diagnosis = diagnosis.proof(say::nothing_followed());
        Ok(diagnosis.advise(advice).into())
    }

    /// The uplink's usual address, if the request has another whose subnet covers the metadata service.
    fn passed_over_for_metadata(&self, left: &Packet, network: &Network) -> Option<IpAddr> {
        let (source, service) = (left.tuple.source.ip(), left.tuple.destination.ip());
        let own = &network.link(left.device).filter(|_| self.history.target.is_metadata())?.addresses;
        let is_beside_it = own.iter().any(|subnet| subnet.addr() == source && subnet.contains(&service));
        let first = own.iter().find(|subnet| subnet.addr().is_ipv4() && !subnet.contains(&service))?;
        (is_beside_it && source.is_ipv4()).then(|| first.addr())
    }

    /// The device that has the packet's source address, if that is not the one by which it left.
    fn lender<'n>(&self, left: &Packet, network: &'n Network) -> Option<&'n Link> {
        let (source, used) = (left.tuple.source.ip(), network.routing_link(left.device)?);
        network
            .owner_of(source)
            .filter(|owner| owner.index != used.index && !network.is_on_link(used, source))
    }

    /// A client on the node gets the ClusterIP as its source where the node has that address, as under IPVS.
    fn sent_from_cluster_ip(&self, left: &Packet, network: &Network) -> MaybeDiagnosis {
        let (source, endpoint) = (left.tuple.source.ip(), left.tuple.destination.ip());
        let is_services = self.history.target.cluster_ip && source == self.history.target.address.ip();
        let Some(owner) = self.lender(left, network).filter(|_| is_services && self.bypass().is_none())
        else {
            return Ok(None);
        };
        let rule = NewRule {
            iptables: format!("-s {source} -d {endpoint} -j MASQUERADE"),
            nft: format!("{0} saddr {source} {0} daddr {endpoint} masquerade", self.family()),
        };
        Ok(Some(
            Diagnosis::inferred(fault::SnatMissing::new(&left.device_name))
                .summed_up(say::leaves_as_the_service())
                .proof(say::source_is_another_devices(left, owner))
                .advise(say::masquerade_the_service())
                .step(self.add_first(
                    self.node(),
                    "nat",
                    Hook::Postrouting,
                    &rule,
                    Change::Masquerade(endpoint),
                )?),
        ))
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

    fn snat_missing(&self, left: &Packet, network: &Network) -> MaybeDiagnosis {
        let (history, source, endpoint) = (self.history, left.tuple.source.ip(), left.tuple.destination);
        let is_on_link = network.uplinks().any(|link| network.is_on_link(link, endpoint.ip()));
        // The cluster's resolvers are pods.
        let is_cluster_dns =
            history.target.is_resolver() && endpoint != history.target.address && !is_on_link;
        if !self.is_unknown_outside(left, network)
            || self.is_routed_to_a_peer(left, network)
            || is_cluster_dns
            || self.pods_are_routed(left)
            || self.memory.host_unanswered.within(&endpoint, self.since, STILL_ALIVE).is_some()
        {
            return Ok(None);
        }
        if let Some(dataplane) = self.bypass() {
            return Ok(self.unmasqueraded_by(dataplane, left, is_on_link));
        }
        let precedents =
            self.unless_unknown(self.ask(PrecedentsFor { target: history.target.address, source }))?;
        let pods = self.pod_range()?;
        if precedents.is_none_or(|known| known.is_some_and(|known| known.source_answered))
            || (!is_on_link && pods.is_some_and(|pods| pods.contains(&endpoint.ip())))
        {
            return Ok(None);
        }
        // A ClusterIP stands for any address that is far away, and so does the dummy address of each family.
        let far_away = match history.target.address {
            service if service != endpoint => service,
            SocketAddr::V4(_) => (Ipv4Addr::new(192, 0, 0, 8), endpoint.port()).into(),
            SocketAddr::V6(_) => (Ipv6Addr::new(0x100, 0, 0, 1, 0, 0, 0, 1), endpoint.port()).into(),
        };
        let elsewhere = self.unless_unknown(self.walks_today(self.node(), Hook::Postrouting, far_away))?;
        let here = self.unless_unknown(self.walks_today(self.node(), Hook::Postrouting, endpoint))?;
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
        // The node leaves a far address unmasqueraded only if it takes that for another node's pod.
        if exempt.is_some() && !is_on_link && !history.target.is_metadata() {
            return Ok(None);
        }
        // The trail quotes a rule that skips the masquerading one, which then has no such range itself.
        let skips = |decision: &Decision| matches!(&decision.what, Decided::Rule(rule) if rule.effect == RuleEffect::Accept && rule.base.hook == Hook::Postrouting);
        let exempt = exempt.filter(|_| !self.trail.decisions.iter().any(skips));
        let (pods, to) = (pods.unwrap_or(source.into()), endpoint.ip());
        let rule = NewRule {
            iptables: format!("-s {pods} -d {to} -j MASQUERADE"),
            nft: format!("{0} saddr {pods} {0} daddr {to} masquerade", self.family()),
        };
        Ok(Some(
            Diagnosis::inferred(fault::SnatMissing::new(&left.device_name))
                .proof(say::source_unknown_outside(source))
                .proofs(exempt)
                .step(self.add_first(
                    self.node(),
                    "nat",
                    Hook::Postrouting,
                    &rule,
                    Change::Masquerade(to),
                )?),
        ))
    }

    fn allowance(&self, departure: &Departure) -> MaybeDiagnosis {
        let now = self.try_ask(CountersOf { namespace: self.node() })?;
        let (Some(now), Some(before)) = (now, self.memory.counters_before(self.history.started)) else {
            return Ok(None);
        };
        // The VPC resolver counts as link-local too, at whichever address.
        let to = departure.sighting.packet.tuple.destination;
        let target = &self.history.target;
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
                .proof(say::counter_rose(name, rise))
                .step(self.look(
                    self.node(),
                    &format!("ethtool -S {} | grep allowance", shell_word(&left.device_name)),
                ))
        }))
    }

    fn dead_endpoint(&self) -> MaybeDiagnosis {
        let (history, endpoint) = (self.history, self.history.endpoint());
        if endpoint == history.target.address {
            return Ok(None);
        }
        let target = history.target.address;
        let failing_since = |endpoint| self.memory.failing.get(&(target, endpoint)).map(|(_, since)| *since);
        let began = failing_since(endpoint).unwrap_or(history.started).min(history.started);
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
                && *other != history.target.address
                && today.as_ref().is_none_or(|today| today.contains(other))
        });
        Ok(alive.iter().min().map(|other| {
            self.list_endpoints(
                Diagnosis::inferred(fault::EndpointDead { endpoint })
                    .proof(say::endpoint_silent(history.target.address, endpoint))
                    .proof(say::other_endpoint_answers(other)),
            )
        }))
    }
}
