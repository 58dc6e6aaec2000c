//! The routing decision, where it discards the packet: no route, no forwarding, the reverse-path filter.

use std::net::IpAddr;

use probe_model::{
    diagnosis::{Diagnosis, Setting},
    errno::Errno,
    event::{DropSite, Namespace},
    lookup::RouteFor,
    network::{Route, RouteKind},
    step::Step,
    text::shell_word,
    words::{Sentence, fault, say},
};

use super::{Inquiry, Ruling, Verdict, first_of, sysctls::IPV6_FORWARDING};
use crate::{facts::Pending, story::Sighting};

impl<'a> Inquiry<'a> {
    /// The route that a local sender in `namespace` would get.
    pub(super) fn route_to(
        &self,
        namespace: Namespace,
        destination: IpAddr,
    ) -> Result<Option<&'a Result<Route, i32>>, Pending> {
        self.ask(RouteFor { namespace, source: None, destination, ingress: 0, mark: 0 })
    }

    pub(super) fn connect_failed(&self, errno: i32) -> Result<Verdict, Pending> {
        let (namespace, target, errno) =
            (self.story.place.namespace, self.story.target.address, Errno(errno));
        let proof = say::connect_failed(target, errno);
        first_of!(self.wiring(self.node()));
        // Without function hooks the errno of a failed route is a guess, and the look-up's is not.
        if let Some(Err(errno)) = self.route_to(namespace, target.ip())? {
            let proof = say::connect_failed(target, Errno(*errno));
            return Ok(self.no_route(namespace, target.ip(), proof)?.into());
        }
        if errno == Errno::EPERM
            && let Some(diagnosis) = self.ipsec(namespace, self.story.client().ip, target.ip())?
        {
            return Ok(diagnosis.proof(proof).into());
        }
        let by_balancer =
            matches!(errno, Errno::EPERM | Errno::ECONNREFUSED | Errno::EHOSTUNREACH | Errno::ENXIO);
        if by_balancer && self.story.target.cluster_ip {
            let diagnosis = Diagnosis::inferred(fault::ServiceNoEndpoints::new())
                .proof(proof)
                .proof(say::connect_hook_refused());
            return Ok(self.list_endpoints(diagnosis).into());
        }
        let reason = errno.name().map(str::to_owned);
        let refused = |advice: Sentence| {
            Diagnosis::observed(fault::KernelDrop::new(reason.clone(), None)).advise(advice)
        };
        let diagnosis = match errno {
            // Without an address of that family there is no source to choose.
            Errno::EADDRNOTAVAIL if self.story.client().ip.is_unspecified() => {
                Diagnosis::observed(fault::NoRoute::new())
            }
            Errno::EADDRNOTAVAIL | Errno::EADDRINUSE | Errno::EAGAIN => refused(say::count_source_ports()),
            Errno::EPERM | Errno::EACCES => refused(say::see_cgroup_programs()).deliberate(),
            _ => Diagnosis::observed(fault::UnexplainedDrop::new(reason, None)),
        };
        Ok(diagnosis.proof(proof).into())
    }

    /// A drop at the routing decision.
    pub(super) fn unroutable(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let tuple = at.packet.tunnel().unwrap_or(at.packet.tuple);
        let destination = tuple.destination.ip();
        if !self.is_on_the_way(at.namespace)
            && !at.packet.reply
            && self.network(at.namespace)?.is_some_and(|network| network.owner_of(destination).is_none())
        {
            let proof = say::went_into_another_pod(destination);
            return Ok(Some(
                Diagnosis::observed(fault::Misrouted::new()).proof(self.fate(at, site)).proof(proof),
            ));
        }
        first_of!(self.address_is_hosts(at));
        let is_reverse_path = site.reason_is(&["IP_RPFILTER"])
            || (site.reason.is_none() && site.location_is(&["ip_rcv_finish_core"]));
        if is_reverse_path || site.location_is(&["br_nf_pre_routing_finish"]) {
            first_of!(self.reverse_path(at, site));
        }
        first_of!(self.forwarding_off(at));
        if site.location_is(&["ip_rcv_finish_core"]) {
            return Ok(None);
        }
        self.no_route(at.namespace, destination, self.fate(at, site)).map(Some)
    }

    /// A local sender's packet is routed again after DNAT, and a failure then counts as netfilter's drop.
    pub(super) fn unroutable_after_nat(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let destination = at.packet.tuple.destination.ip();
        if self.route_to(at.namespace, destination)?.is_none_or(Result::is_ok) {
            return Ok(None);
        }
        self.no_route(at.namespace, destination, self.fate(at, site)).map(Some)
    }

    pub(super) fn forwarding_off(&self, at: &Sighting) -> Ruling {
        let Some(ingress) =
            self.network(at.namespace)?.and_then(|network| network.routing_link(at.packet.device))
        else {
            return Ok(None);
        };
        let diagnosis = self.forwarding_off_on(at.namespace, &ingress.name)?;
        Ok(diagnosis.map(|diagnosis| diagnosis.proofs(at.packet.drop_site().map(|site| self.fate(at, site)))))
    }

    pub(super) fn forwarding_off_on(&self, namespace: Namespace, interface: &str) -> Ruling {
        let (local, global) = if self.story.target.address.is_ipv4() {
            (format!("net/ipv4/conf/{interface}/forwarding"), "net/ipv4/ip_forward")
        } else {
            (IPV6_FORWARDING.to_owned(), IPV6_FORWARDING)
        };
        if self.sysctl(namespace, &local)? != Some(0) {
            return Ok(None);
        }
        let key = if self.sysctl(namespace, global)? == Some(0) { global } else { &local };
        let diagnosis = Diagnosis::observed(fault::ForwardingDisabled::new(interface))
            .proof(say::sysctl_is_off(key, self.zone(namespace)));
        self.needing_sysctl(diagnosis, namespace, key, 1).map(Some)
    }

    fn reverse_path(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let Some(network) = self.network(at.namespace)? else { return Ok(None) };
        let Some(ingress) = network.routing_link(at.packet.device) else { return Ok(None) };
        let (local, all) =
            (format!("net/ipv4/conf/{}/rp_filter", ingress.name), "net/ipv4/conf/all/rp_filter");
        let (own_value, all_value) =
            (self.sysctl(at.namespace, &local)?.unwrap_or(0), self.sysctl(at.namespace, all)?.unwrap_or(0));
        let source = at.packet.tunnel().unwrap_or(at.packet.tuple).source.ip();
        let back = self.route_to(at.namespace, source)?.and_then(|route| route.as_ref().ok()?.device);
        if site.reason.is_none() && (own_value.max(all_value) == 0 || back == Some(ingress.index)) {
            return Ok(None);
        }
        let way_back = match back {
            None => say::no_route_back(source, ingress),
            Some(device) if device == ingress.index => say::rules_pick_another_way_back(source, ingress),
            Some(device) => say::route_back_uses(source, ingress, &network.name_of(device)),
        };
        let strict = if own_value >= all_value { &local } else { all };
        let sysctl = Some(Setting { key: strict.to_owned(), needed: None });
        let diagnosis = Diagnosis { sysctl, ..Diagnosis::observed(fault::RpFilter::new(&ingress.name)) }
            .proof(self.fate(at, site))
            .proof(way_back)
            .proof(say::rp_filter_is(own_value, ingress, all_value));
        // On a pod's own veth the filter is what stops forged addresses, and the replies need the route anyway.
        if let Some(restore) =
            self.route_to_client(at.namespace, source)?.filter(|_| back != Some(ingress.index))
        {
            return Ok(Some(diagnosis.advise(say::restore_pod_route()).step(restore)));
        }
        // Loose mode needs some route back, and an interface with an address.
        Ok(Some(if back.is_some() && !ingress.addresses.is_empty() && own_value.max(all_value) == 1 {
            let step = self.set_sysctl(at.namespace, &local, 2)?;
            let diagnosis = self.needing_sysctl(diagnosis, at.namespace, strict, 2)?;
            Diagnosis { steps: vec![step], ..diagnosis }
        } else if all_value == 0 {
            let advice = say::turn_rp_filter_off(ingress);
            self.needing_sysctl(diagnosis.advise(advice), at.namespace, &local, 0)?
        } else {
            diagnosis.advise(say::restore_route_back())
        }))
    }

    fn no_route(
        &self,
        namespace: Namespace,
        destination: IpAddr,
        proof: Sentence,
    ) -> Result<Diagnosis, Pending> {
        let (mut diagnosis, place) =
            (Diagnosis::observed(fault::NoRoute::new()).proof(proof), self.zone(namespace));
        let endpoints = self.unless_unknown(self.todays_endpoints())?.flatten().unwrap_or_default();
        if let Some(endpoint) = endpoints.iter().find(|endpoint| endpoint.ip() == destination) {
            diagnosis = diagnosis
                .of(fault::NoRoute::new().endpoint(*endpoint))
                .proof(say::translated(self.story.target.address, *endpoint));
        }
        let Some(network) = self.network(namespace)? else { return Ok(diagnosis) };
        let restore = self.route_to_client(namespace, destination)?;
        let covering = || network.routes.iter().filter(|route| route.destination.contains(&destination));
        let discarding = covering().filter_map(|route| Some((route, route.kind.discard_word()?)));
        if let Some((route, kind)) = discarding.max_by_key(|(route, _)| route.destination.prefix_len()) {
            let diagnosis = diagnosis.proof(say::route_discards(place, kind, route));
            let listing =
                self.look(namespace, &format!("{} route show table all match {destination}", self.ip()));
            // A CNI may keep a blackhole for its whole range, below the pods' own routes.
            let is_block = route.destination.prefix_len() < route.destination.max_prefix_len();
            return Ok(match restore {
                Some(restore) if is_block => diagnosis.advise(say::restore_pod_route()).step(restore),
                _ if is_block && route.destination.contains(&self.client_address()) => {
                    diagnosis.step(listing).advise(say::correct_endpoint_in_block())
                }
                _ => diagnosis.advise(say::ask_why_it_discards()).step(listing).deliberate(),
            });
        }
        let selector = self.selector(namespace, network, destination, 0);
        if let Some(rule) =
            network.rules.iter().find(|rule| rule.discards.is_some() && rule.may_match(&selector))
        {
            let listing = self.look(namespace, &format!("{} rule", self.ip()));
            return Ok(diagnosis
                .proof(say::policy_rule_discards(rule, place))
                .advise(say::ask_why_it_discards())
                .step(listing)
                .deliberate());
        }
        let mut tables: Vec<u32> =
            covering().filter(|route| route.kind == RouteKind::Unicast).map(|route| route.table).collect();
        tables.dedup();
        Ok(diagnosis.steps(restore).proof(match tables.is_empty() {
            true => say::no_route_covers(place, destination),
            false => say::route_unused(destination, &tables),
        }))
    }

    /// The step that gives `namespace` a route to the client, if `address` is the client's there.
    pub(super) fn route_to_client(
        &self,
        namespace: Namespace,
        address: IpAddr,
    ) -> Result<Option<Step>, Pending> {
        let mut attachments = self.story.place.attachments.iter();
        let inward = attachments.find(|veth| {
            veth.parent == namespace && !veth.shared && address == self.story.source_on_entering(namespace)
        });
        let link = self
            .network(namespace)?
            .zip(inward)
            .and_then(|(network, veth)| network.routing_link(veth.parent_device));
        Ok(link.map(|link| self.add_route(namespace, &format!("{address} dev {}", shell_word(&link.name)))))
    }
}
