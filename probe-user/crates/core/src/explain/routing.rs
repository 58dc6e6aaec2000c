//! The routing decision, where it discards the packet: no route, no forwarding, the reverse-path filter.

use std::net::IpAddr;

use probe_model::{
    dataplane::Dataplane,
    diagnosis::{Diagnosis, Setting},
    errno::Errno,
    event::Namespace,
    lookup::{PodsAt, Sysctl},
    network::{IpsecPolicy, Link, MAIN_TABLE, Route, RouteKind, Selector, SourcePorts},
    node::Attachment,
    step::Step,
    target::is_link_local,
    text::shell_word,
    trail::{Decided, Decision, Device, DeviceState, Leg, PassedOver, ReversePath, Routing},
    words::{Sentence, fault, say},
};

use super::{Diagnoser, MaybeDiagnosis, first_of};
use crate::{facts::Pending, history::Sighting, trail::fib};

fn may_be_uplink(link: &Link) -> bool {
    !link.loopback
        && !link.is_tunnel()
        && link.master.is_none()
        && !matches!(link.kind.as_str(), "bridge" | "dummy" | "ifb")
}

fn has_address_like(link: &Link, other: IpAddr) -> bool {
    !link.loopback
        && link
            .addresses
            .iter()
            .any(|own| own.addr().is_ipv4() == other.is_ipv4() && !is_link_local(own.addr()))
}

impl<'a> Diagnoser<'a> {
    /// The route that a local sender in `namespace` would get.
    pub(super) fn route_to(
        &self,
        namespace: Namespace,
        destination: IpAddr,
    ) -> Result<Option<Routing>, Pending> {
        let packet = Selector {
            source: self.history.source_on_entering(namespace),
            destination,
            transport: None,
            mark: Some(0),
            input: "lo",
        };
        Ok(self.network(namespace)?.map(|network| fib::likeliest(network, &packet)))
    }

    /// `connect` failed, although the state lets it through.
    pub(super) fn connect_refused(&self, errno: Option<Errno>) -> Result<Diagnosis, Pending> {
        let by_balancer =
            matches!(errno, Some(Errno::EPERM | Errno::ECONNREFUSED | Errno::EHOSTUNREACH | Errno::ENXIO));
        // With a route in place, only a hook on the socket gives this one.
        let is_dataplanes =
            errno == Some(Errno::EHOSTUNREACH) && self.evidence.dataplane.is_some_and(Dataplane::redirects);
        if by_balancer && (self.history.target.cluster_ip || is_dataplanes) {
            return Ok(self.no_endpoints().proof(say::connect_hook_refused()).only_inferred());
        }
        let place = self.history.place();
        if !place.addresses.iter().any(|own| own.is_ipv4() == self.history.target.address.is_ipv4()) {
            return Ok(Diagnosis::observed(fault::NoRoute::new())
                .proof(say::has_no_address(self.zone(place.namespace)))
                .only_inferred());
        }
        let reason = errno.and_then(Errno::name).map(str::to_owned);
        let refused = |advice: Sentence| {
            Diagnosis::observed(fault::KernelDrop::new(reason.clone(), None)).advise(advice)
        };
        let diagnosis = match errno {
            Some(Errno::EADDRNOTAVAIL | Errno::EADDRINUSE | Errno::EAGAIN) => {
                refused(say::count_source_ports())
            }
            Some(Errno::EPERM | Errno::EACCES) => refused(say::see_cgroup_programs()).deliberate(),
            _ => {
                Diagnosis::observed(fault::UnexplainedDrop::new(reason, None)).advise(say::trace_the_errno())
            }
        };
        Ok(diagnosis.summed_up(say::connect_fails()))
    }

    pub(super) fn ports_exhausted(&self, at: &Decision, ports: &SourcePorts) -> Diagnosis {
        Diagnosis::observed(fault::PortsExhausted::new(ports.range.0, ports.range.1, ports.taken))
            .advise((ports.usable == 0).then(|| say::unreserve_ports(ports)))
            .step(self.look(
                at.namespace,
                &format!(
                    "ss -anp{} dst {}",
                    &self.history.protocol.name()[..1],
                    shell_word(&self.history.target.address.to_string())
                ),
            ))
    }

    pub(super) fn ipsec(&self, at: &Decision, policy: &IpsecPolicy) -> Diagnosis {
        Diagnosis::observed(fault::XfrmDrop::new(policy.to_string()))
            .step(self.look(
                at.namespace,
                if policy.is_fallback { "ip xfrm policy getdefault" } else { "ip xfrm policy" },
            ))
            .deliberate()
    }

    pub(super) fn looped(&self) -> Diagnosis {
        let route = self
            .last(|decision| if let Decided::Route(routing) = &decision.what { Some(routing) } else { None });
        let fault = fault::Misrouted {
            interface: route.and_then(|routing| routing.device.clone()),
            ..fault::Misrouted::new()
        };
        Diagnosis::observed(fault).summed_up(say::routed_in_a_loop()).advise(say::correct_the_route())
    }

    pub(super) fn not_forwarded(
        &self,
        at: &Decision,
        interface: &str,
        key: &str,
    ) -> Result<Diagnosis, Pending> {
        let is_parent = at.namespace == self.node() || self.veths().any(|veth| veth.parent == at.namespace);
        if is_parent {
            return self.needing_sysctl(
                Diagnosis::observed(fault::ForwardingDisabled::new(interface)),
                at.namespace,
                key,
                1,
            );
        }
        // A pod is no router, so the packet was not meant to come here, or the pod has lost its address.
        let sent = self.last(|decision| match &decision.what {
            Decided::Route(routing) if decision.namespace == self.node() => Some(routing),
            _ => None,
        });
        if let (Some(routing), Some(network)) = (sent, self.network(self.node())?)
            && let Some(used) = routing.output().and_then(|device| network.link(device))
        {
            first_of!(self.pod_sought_on(routing.destination, used, 0));
        }
        let destination =
            self.dropped().map_or(self.history.endpoint(), |at| at.packet.tuple.destination).ip();
        Ok(Diagnosis::observed(fault::Misrouted::new())
            .summed_up(say::went_into_wrong_pod())
            .proof(say::lacks_address(destination, at.zone))
            .advise(say::correct_the_route()))
    }

    pub(super) fn reverse_path(&self, at: &Decision, filter: &ReversePath) -> Result<Diagnosis, Pending> {
        let ReversePath { ingress, own_value, all_value, back, .. } = filter;
        let (local, all) =
            (format!("net/ipv4/conf/{}/rp_filter", ingress.name), "net/ipv4/conf/all/rp_filter");
        let diagnosis = Diagnosis::observed(fault::RpFilter::new(&ingress.name));
        // On a pod's own veth the filter is what stops forged addresses, and the replies need the route anyway.
        if let Some(link) =
            self.link_to_pod(at.namespace, back.destination)?.filter(|link| link.index == ingress.index)
        {
            return Ok(diagnosis.advise(say::restore_pod_route(link)).steps(self.restore_route(
                at.namespace,
                back,
                link,
            )));
        }
        let strict = if own_value >= all_value { &local } else { all };
        let diagnosis =
            Diagnosis { sysctl: Some(Setting { key: strict.to_owned(), needed: None }), ..diagnosis };
        // Loose mode needs some route back, and an interface with an address.
        Ok(if back.output().is_some() && !ingress.addresses.is_empty() && *own_value.max(all_value) == 1 {
            let step = self.set_sysctl(at.namespace, &local, 2)?;
            Diagnosis { steps: vec![step], ..self.needing_sysctl(diagnosis, at.namespace, strict, 2)? }
        } else if *all_value == 0 {
            self.needing_sysctl(diagnosis.advise(say::turn_rp_filter_off(filter)), at.namespace, &local, 0)?
        } else {
            diagnosis.advise(say::restore_route_back(filter))
        })
    }

    /// A netfilter rule did what the reverse-path filter does.
    pub(super) fn without_route_back(
        &self,
        diagnosis: Diagnosis,
        at: &Sighting,
    ) -> Result<Diagnosis, Pending> {
        let Some(back) = self.route_to(at.namespace, at.packet.tuple.source.ip())? else {
            return Ok(diagnosis);
        };
        let ingress = self.network(at.namespace)?.and_then(|network| network.routing_link(at.packet.device));
        // The rule may ask with the packet's mark or device, and get another answer than this.
        if ingress.is_some_and(|link| back.output() == Some(link.index)) {
            return Ok(diagnosis.deliberate());
        }
        let diagnosis = diagnosis.proof(say::tests_the_way_back(&back, self.zone(at.namespace)));
        Ok(
            match self
                .link_to_pod(at.namespace, back.destination)?
                .filter(|link| back.output() != Some(link.index))
            {
                Some(link) => diagnosis.advise(say::restore_pod_route(link)).steps(self.restore_route(
                    at.namespace,
                    &back,
                    link,
                )),
                None => diagnosis.advise(say::make_the_way_symmetric(&back)).deliberate(),
            },
        )
    }

    pub(super) fn no_route(&self, at: &Decision, routing: &Routing) -> Result<Diagnosis, Pending> {
        let (namespace, destination) = (at.namespace, routing.destination);
        first_of!(self.lost_with_its_device(at, destination));
        let endpoint = self.heading().filter(|to| {
            to.ip() == destination && at.leg == Leg::Request && *to != self.history.target.address
        });
        let diagnosis = Diagnosis::observed(fault::NoRoute { endpoint });
        let link = self.link_to_pod(namespace, destination)?;
        let restore = link.and_then(|link| {
            Some((say::restore_pod_route(link), self.restore_route(namespace, routing, link)?))
        });
        let listing = |what: String| self.look(namespace, &format!("{} {what}", self.ip()));
        let routes = listing(format!("route show table all match {destination}"));
        Ok(match (&routing.route, routing.kind(), restore) {
            (.., Some((advice, step))) => diagnosis.advise(advice).step(step),
            (Some(route), ..)
                if !route.is_for_one_address()
                    && route.destination.prefix_len() > 0
                    && route.destination.contains(&self.client_address())
                    && namespace == self.node() =>
            {
                diagnosis.step(routes).advise(say::correct_endpoint_in_block(route))
            }
            (Some(route), ..) if matches!(route.kind, RouteKind::Multicast | RouteKind::Anycast) => {
                diagnosis.advise(say::correct_the_route()).step(routes)
            }
            (Some(_), ..) => diagnosis.advise(say::ask_why_it_discards(routing)).step(routes).deliberate(),
            (None, Some(_), _) => diagnosis
                .advise(say::ask_why_it_discards(routing))
                .step(listing("rule".to_owned()))
                .deliberate(),
            (None, None, _) if matches!(routing.passed_over, Some(PassedOver::Throw(_))) => {
                diagnosis.advise(say::ask_why_it_discards(routing)).step(routes).deliberate()
            }
            (None, None, _) if routing.passed_over.is_some() || !routing.unused_tables.is_empty() => {
                diagnosis.advise(say::look_the_table_up(routing)).step(listing("rule".to_owned()))
            }
            (None, None, _) if namespace == self.node() => {
                let network = self.network(namespace)?.filter(|network| network.uplinks().next().is_none());
                let is_unused = |link: &&Link| {
                    let has_route = |route: &Route| {
                        route.device == Some(link.index)
                            && !is_link_local(route.destination.addr())
                            && route.destination.addr().is_ipv4() == destination.is_ipv4()
                    };
                    link.up
                        && may_be_uplink(link)
                        && !has_address_like(link, destination)
                        && !network.is_some_and(|network| network.routes.iter().any(has_route))
                };
                match network.iter().flat_map(|network| &network.links).filter(is_unused).collect::<Vec<_>>()
                    [..]
                {
                    [only] if let Some(off) = self.ipv6_is_off(namespace, only)? => off,
                    [only] => diagnosis
                        .proof(say::has_lost_its_address(only, destination))
                        .advise(say::restore_address(only)),
                    _ => diagnosis,
                }
            }
            (None, None, _) => {
                let veth = self.veths().find(|veth| veth.namespace == namespace);
                let own =
                    self.network(namespace)?.zip(veth).and_then(|(network, veth)| network.link(veth.device));
                let bare = own.filter(|link| !has_address_like(link, destination));
                diagnosis
                    .proofs(bare.map(|link| say::device_has_no_address(link, at.zone)))
                    .advise(say::restore_route_in(at.zone))
            }
        })
    }

    /// A device that goes down takes its routes with it.
    fn lost_with_its_device(&self, at: &Decision, destination: IpAddr) -> MaybeDiagnosis {
        let Some(network) = self.network(at.namespace)? else { return Ok(None) };
        for veth in self.veths().filter(|veth| veth.namespace == at.namespace && !veth.shared) {
            first_of!(self.unplugged(veth));
        }
        first_of!(self.pod_is_cut_off(at.namespace, destination));
        let is_its_way = |link: &&Link| {
            let is_own = self.veths().any(|veth| (veth.namespace, veth.device) == (at.namespace, link.index));
            let was_exit = at.namespace == self.node()
                && !link.addresses.is_empty()
                && !link.is_bridge()
                && link.kind != "dummy"
                && network.uplinks().next().is_none();
            is_own || was_exit || link.addresses.iter().any(|subnet| subnet.contains(&destination))
        };
        let down = || network.links.iter().filter(|link| !link.up);
        if let Some(link) = down().find(is_its_way) {
            return self.device_is(at.namespace, link, DeviceState::Down).map(Some);
        }
        let is_own = |link: &&Link| {
            self.veths().any(|veth| (veth.namespace, veth.device) == (at.namespace, link.index))
        };
        let has_no_uplink = at.namespace == self.node() && network.uplinks().next().is_none();
        let exits = self
            .evidence
            .exits
            .iter()
            .filter(|_| at.namespace == self.node())
            .filter_map(|exit| network.link(exit.index));
        for link in network.links.iter().filter(is_own).chain(exits) {
            first_of!(self.ipv6_is_off(at.namespace, link));
        }
        // It takes its IPv6 addresses with it too, so nothing shows that it was the uplink.
        match down().filter(|link| may_be_uplink(link)).collect::<Vec<_>>()[..] {
            [only] if has_no_uplink && destination.is_ipv6() => {
                Ok(Some(self.device_is(at.namespace, only, DeviceState::Down)?.only_inferred()))
            }
            _ => Ok(None),
        }
    }

    fn ipv6_is_off(&self, namespace: Namespace, link: &Link) -> MaybeDiagnosis {
        let is_off = self.history.target.address.is_ipv6()
            && (link.is_too_narrow_for_ipv6()
                || self.try_ask(Sysctl { namespace, key: link.ipv6_switch() })? == Some(&1));
        is_off.then(|| self.device_is(namespace, link, DeviceState::Ipv6Off)).transpose()
    }

    /// For a fault of a device that the packet never got to.
    fn device_is(&self, namespace: Namespace, link: &Link, state: DeviceState) -> Result<Diagnosis, Pending> {
        let what = Decided::Device(Box::new(Device { link: link.clone(), state }));
        let fault = Decision { namespace, zone: self.zone(namespace), leg: Leg::Request, what };
        Ok(self.path_broken(&fault, &fault)?.proof(say::decision(&fault)))
    }

    /// A pod of `namespace` has `address`, and its veth or its bridge is out of order.
    pub(super) fn pod_is_cut_off(&self, namespace: Namespace, address: IpAddr) -> MaybeDiagnosis {
        let Some(veth) = self.veth_to_pod(namespace, address)? else { return Ok(None) };
        first_of!(self.unplugged(veth));
        match self.network(namespace)?.and_then(|network| network.routing_link(veth.parent_device)) {
            Some(bridge) if !bridge.up => self.device_is(namespace, bridge, DeviceState::Down).map(Some),
            link => link.map_or(Ok(None), |link| self.ipv6_is_off(namespace, link)),
        }
    }

    fn veth_to_pod(&self, namespace: Namespace, address: IpAddr) -> Result<Option<&'a Attachment>, Pending> {
        let own =
            self.history.place().attachments.iter().find(|veth| {
                veth.parent == namespace && address == self.history.source_on_entering(namespace)
            });
        let veth = match own {
            None if namespace == self.node() => self
                .try_ask(PodsAt { address })?
                .filter(|pods| pods.len() == 1)
                .and_then(|pods| pods[0].attachments.first()),
            own => own,
        };
        Ok(veth.filter(|veth| !veth.shared))
    }

    /// The device by which `namespace` should route to `address`, if one of its pods has that.
    pub(super) fn link_to_pod(
        &self,
        namespace: Namespace,
        address: IpAddr,
    ) -> Result<Option<&'a Link>, Pending> {
        Ok(self
            .network(namespace)?
            .zip(self.veth_to_pod(namespace, address)?)
            .and_then(|(network, veth)| network.routing_link(veth.parent_device)))
    }

    /// A CNI may keep a blackhole for its whole range, below the pods' own routes. Anything narrower is meant.
    fn restore_route(&self, namespace: Namespace, present: &Routing, link: &Link) -> Option<Step> {
        let is_narrow = |route: &Route| route.is_for_one_address() || route.table != MAIN_TABLE;
        let discards = present.output().is_none() && present.kind().is_some();
        let is_meant = (discards && present.route.as_ref().is_none_or(is_narrow))
            || present.passed_over.is_some()
            || present.unused_tables.contains(&MAIN_TABLE);
        (!is_meant).then(|| {
            self.add_route(
                namespace,
                Route::new(present.destination.into(), MAIN_TABLE, link.index, None),
                link,
            )
        })
    }
}
