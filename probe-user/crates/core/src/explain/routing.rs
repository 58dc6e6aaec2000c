//! The routing decision, where it discards the packet: no route, no forwarding, the reverse-path filter.

use std::net::IpAddr;

use probe_model::{
    errno::Errno,
    event::{DropSite, Namespace},
    finding::Diagnosis,
    host::sysctl_name,
    lookup::RouteFor,
    network::{Route, RouteKind, table_name},
    step::Step,
    text::shell_word,
    words::Cause,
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
        let proof = format!("connect to {target} failed at once: {}", errno);
        first_of!(self.wiring(self.node()));
        if self.route_to(namespace, target.ip())?.is_some_and(Result::is_err) {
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
            let diagnosis = Diagnosis::inferred(Cause::ServiceNoEndpoints)
                .proof(proof)
                .proof("there is a route, so a connect hook refused it, as a socket load balancer does");
            return Ok(self.list_endpoints(diagnosis).into());
        }
        let refused =
            |advice| Diagnosis::observed(Cause::KernelDrop).detail("reason", errno.name()).advise(advice);
        let diagnosis = match errno {
            // Without an address of that family there is no source to choose.
            Errno::EADDRNOTAVAIL if self.story.client().ip.is_unspecified() => Diagnosis::observed(Cause::NoRoute),
            Errno::EADDRNOTAVAIL | Errno::EADDRINUSE | Errno::EAGAIN => refused(
                "No source port is free for this destination. Count the client's sockets with `ss -s`, and compare \
                 them with net.ipv4.ip_local_port_range in its namespace.",
            ),
            Errno::EPERM | Errno::EACCES => refused(
                "A BPF program on the client's cgroup or a security module refused it. See `bpftool cgroup tree` \
                 and the audit log.",
            )
            .deliberate(),
            _ => Diagnosis::observed(Cause::UnexplainedDrop),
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
            let proof = format!("it went into another pod, which does not have the address {destination}");
            return Ok(Some(Diagnosis::observed(Cause::Misrouted).proof(self.fate(at, site)).proof(proof)));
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
        let (own, global) = if self.story.target.address.is_ipv4() {
            (format!("net/ipv4/conf/{interface}/forwarding"), "net/ipv4/ip_forward")
        } else {
            (IPV6_FORWARDING.to_owned(), IPV6_FORWARDING)
        };
        if self.sysctl(namespace, &own)? != Some(0) {
            return Ok(None);
        }
        let key = if self.sysctl(namespace, global)? == Some(0) { global } else { &own };
        let diagnosis = Diagnosis::observed(Cause::ForwardingDisabled)
            .detail("interface", interface)
            .proof(format!("{} is 0 {}", sysctl_name(key), self.whereabouts(namespace)));
        self.needing_sysctl(diagnosis, namespace, key, 1).map(Some)
    }

    fn reverse_path(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let Some(network) = self.network(at.namespace)? else { return Ok(None) };
        let Some(ingress) = network.routing_link(at.packet.device) else { return Ok(None) };
        let (own, all) = (format!("net/ipv4/conf/{}/rp_filter", ingress.name), "net/ipv4/conf/all/rp_filter");
        let (own_value, all_value) =
            (self.sysctl(at.namespace, &own)?.unwrap_or(0), self.sysctl(at.namespace, all)?.unwrap_or(0));
        let source = at.packet.tunnel().unwrap_or(at.packet.tuple).source.ip();
        let back = self.route_to(at.namespace, source)?.and_then(|route| route.as_ref().ok()?.device);
        if site.reason.is_none() && (own_value.max(all_value) == 0 || back == Some(ingress.index)) {
            return Ok(None);
        }
        let back_text = match back {
            None => "there is no route back".to_owned(),
            Some(device) if device == ingress.index => {
                "the policy rules pick another way back for it".to_owned()
            }
            Some(device) => format!("the route back uses {}", network.name_of(device)),
        };
        let strict = if own_value >= all_value { &own } else { all };
        let diagnosis = Diagnosis::observed(Cause::RpFilter)
            .detail("interface", ingress.name.as_str())
            .detail("sysctl", sysctl_name(strict))
            .proof(self.fate(at, site))
            .proof(format!("it came from {source} by {}, but {back_text}", ingress.name))
            .proof(format!("rp_filter is {own_value} for {} and {all_value} for all", ingress.name));
        // On a pod's own veth the filter is what stops forged addresses, and the replies need the route anyway.
        if let Some(restore) =
            self.route_to_client(at.namespace, source)?.filter(|_| back != Some(ingress.index))
        {
            return Ok(Some(
                diagnosis.advise("Restore the route to the pod, or recreate the pod.").step(restore),
            ));
        }
        // Loose mode needs some route back, and an interface with an address.
        Ok(Some(if back.is_some() && !ingress.addresses.is_empty() && own_value.max(all_value) == 1 {
            let step = self.set_sysctl(at.namespace, &own, 2)?;
            let diagnosis = self.needing_sysctl(diagnosis, at.namespace, strict, 2)?;
            Diagnosis { steps: vec![step], ..diagnosis }
        } else if all_value == 0 {
            let advice = format!(
                "Restore the route or `ip rule` back to the sender. Loose mode would not help, so the step turns \
                 the filter off on {}, which then takes any source address.",
                ingress.name
            );
            self.needing_sysctl(diagnosis.advise(advice), at.namespace, &own, 0)?
        } else {
            diagnosis.advise(
                "Restore the route or `ip rule` back to the sender. Loose mode would not help, and the filter \
                 cannot be turned off for one interface while `all` has it on.",
            )
        }))
    }

    fn no_route(
        &self,
        namespace: Namespace,
        destination: IpAddr,
        proof: String,
    ) -> Result<Diagnosis, Pending> {
        let (mut diagnosis, place) =
            (Diagnosis::observed(Cause::NoRoute).proof(proof), self.whereabouts(namespace));
        let endpoints = self.unless_unknown(self.todays_endpoints())?.flatten().unwrap_or_default();
        if let Some(endpoint) = endpoints.iter().find(|endpoint| endpoint.ip() == destination) {
            diagnosis = diagnosis
                .detail("endpoint", endpoint.to_string())
                .proof(format!("{} was translated to {endpoint}", self.story.target.address));
        }
        let Some(network) = self.network(namespace)? else { return Ok(diagnosis) };
        let restore = self.route_to_client(namespace, destination)?;
        let covering = || network.routes.iter().filter(|route| route.destination.contains(&destination));
        let discarding = covering().filter_map(|route| Some((route, route.kind.discard_word()?)));
        if let Some((route, kind)) = discarding.max_by_key(|(route, _)| route.destination.prefix_len()) {
            let words = format!("{kind} {} table {}", route.destination, table_name(route.table));
            let diagnosis = diagnosis.proof(format!("the route {place} is `{words}`"));
            let listing =
                self.look(namespace, &format!("{} route show table all match {destination}", self.ip()));
            // A CNI may keep a blackhole for its whole range, below the pods' own routes.
            let is_block = route.destination.prefix_len() < route.destination.max_prefix_len();
            return Ok(match restore {
                Some(restore) if is_block => diagnosis.advise("Restore the route to the pod, or recreate the pod.").step(restore),
                _ if is_block && route.destination.contains(&self.client_address()) => diagnosis.step(listing).advise(
                    "That route covers this node's own block of pod addresses, and belongs there. No pod here has \
                     the destination's address, so correct the endpoint.",
                ),
                _ => diagnosis.step(listing).deliberate(),
            });
        }
        let selector = self.selector(namespace, network, destination, 0);
        if let Some(rule) =
            network.rules.iter().find(|rule| rule.discards.is_some() && rule.may_match(&selector))
        {
            let listing = self.look(namespace, &format!("{} rule", self.ip()));
            return Ok(diagnosis
                .proof(format!("the policy rule `{rule}` {place} fits it"))
                .step(listing)
                .deliberate());
        }
        let mut tables: Vec<String> = covering()
            .filter(|route| route.kind == RouteKind::Unicast)
            .map(|route| table_name(route.table))
            .collect();
        tables.dedup();
        Ok(diagnosis.steps(restore).proof(match tables.is_empty() {
            true => format!("no route {place} covers {destination}"),
            false => format!(
                "a route to {destination} is in table {}, but was not used for it",
                tables.join(" and ")
            ),
        }))
    }

    /// The step that gives `namespace` a route to the client, if `address` is the client's there.
    pub(super) fn route_to_client(
        &self,
        namespace: Namespace,
        address: IpAddr,
    ) -> Result<Option<Step>, Pending> {
        let mut attachments = self.story.place.attachments.iter();
        let inward = attachments.find(|own| {
            own.parent == namespace && !own.shared && address == self.story.source_on_entering(namespace)
        });
        let link = self
            .network(namespace)?
            .zip(inward)
            .and_then(|(network, own)| network.routing_link(own.parent_device));
        Ok(link.map(|link| self.add_route(namespace, &format!("{address} dev {}", shell_word(&link.name)))))
    }
}
