//! Routes, policy rules, forwarding and neighbours.

use std::net::IpAddr;

use nix::errno::Errno;

use super::{Inquiry, Ruling, Verdict, first_of, sysctl_name};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::{DropSite, Namespace},
        finding::{Diagnosis, Outcome},
        lookup::RouteFor,
        network::{MAIN_TABLE, NeighbourState, Network, PolicyRule, Route},
        story::Sighting,
        text::shell_word,
    },
};

/// The priorities that the AWS VPC CNI gives its rules.
const TO_POD_PRIORITY: u32 = 512;
const FROM_POD_PRIORITY: u32 = 1536;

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
        let (namespace, target) = (self.story.place.namespace, self.story.target.address);
        let proof =
            format!("connect to {target} failed at once: {}", Errno::from_raw(errno).desc().to_lowercase());
        first_of!(self.wiring(self.node()));
        if self.route_to(namespace, target.ip())?.is_some_and(Result::is_err) {
            return Ok(self.no_route(namespace, target.ip(), proof)?.into());
        }
        let by_balancer = matches!(
            Errno::from_raw(errno),
            Errno::EPERM | Errno::ECONNREFUSED | Errno::EHOSTUNREACH | Errno::ENXIO
        );
        if by_balancer && self.story.target.cluster_ip {
            let diagnosis = Diagnosis::inferred(Cause::ServiceNoEndpoints).proof(proof);
            return Ok(self
                .list_endpoints(
                    diagnosis.proof(
                        "there is a route, so a connect hook refused it, as a socket load balancer does",
                    ),
                )
                .into());
        }
        // Without an address of that family there is no source to choose.
        let cause =
            if Errno::from_raw(errno) == Errno::EADDRNOTAVAIL && self.story.client().ip.is_unspecified() {
                Cause::NoRoute
            } else {
                Cause::UnexplainedDrop
            };
        Ok(Diagnosis::observed(cause).proof(proof).into())
    }

    /// A drop at the routing decision.
    pub(super) fn unroutable(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let destination = at.packet.tunnel().unwrap_or(at.packet.tuple).destination.ip();
        if !self.is_on_the_way(at.namespace) && !at.packet.reply {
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
            ("net/ipv6/conf/all/forwarding".to_owned(), "net/ipv6/conf/all/forwarding")
        };
        if self.sysctl(namespace, &own)? != Some(0) {
            return Ok(None);
        }
        let key = if self.sysctl(namespace, global)? == Some(0) { global } else { &own };
        Ok(Some(
            Diagnosis::observed(Cause::ForwardingDisabled)
                .detail("interface", interface)
                .detail("sysctl", sysctl_name(key))
                .proof(format!("{} is 0 {}", sysctl_name(key), self.whereabouts(namespace)))
                .command(self.set_sysctl(namespace, key, 1)),
        ))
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
        let back_text = back.map_or("there is no route back".to_owned(), |device| {
            format!("the route back uses {}", network.name_of(device))
        });
        let diagnosis = Diagnosis::observed(Cause::RpFilter)
            .detail("interface", ingress.name.as_str())
            .detail("sysctl", sysctl_name(if own_value >= all_value { &own } else { all }))
            .proof(self.fate(at, site))
            .proof(format!("it came from {source} by {}, but {back_text}", ingress.name))
            .proof(format!("rp_filter is {own_value} for {} and {all_value} for all", ingress.name));
        // Loose mode needs some route back, and an interface with an address.
        Ok(Some(if back.is_some() && !ingress.addresses.is_empty() && own_value.max(all_value) == 1 {
            diagnosis.command(self.set_sysctl(at.namespace, &own, 2))
        } else {
            diagnosis.commands([all, &own].map(|key| self.set_sysctl(at.namespace, key, 0)))
        }))
    }

    fn no_route(
        &self,
        namespace: Namespace,
        destination: IpAddr,
        proof: String,
    ) -> Result<Diagnosis, Pending> {
        let diagnosis = Diagnosis::observed(Cause::NoRoute).proof(proof);
        let routes = self.network(namespace)?.into_iter().flat_map(|network| &network.routes);
        let discarding = routes
            .filter(|route| route.destination.contains(&destination))
            .filter_map(|route| Some((route, route.kind.discard_word()?)));
        Ok(match discarding.max_by_key(|(route, _)| route.destination.prefix_len()) {
            Some((route, kind)) => {
                let words = format!("{kind} {} table {}", route.destination, table_name(route.table));
                let diagnosis =
                    diagnosis.proof(format!("the route {} is `{words}`", self.whereabouts(namespace)));
                // A CNI may keep a blackhole for its whole range, below the pods' own routes.
                match self.route_to_client(namespace, destination)? {
                    Some(restore) if route.destination.prefix_len() < route.destination.max_prefix_len() => {
                        diagnosis.command(restore)
                    }
                    _ => {
                        diagnosis.command(self.run_in(namespace, &format!("{} route del {words}", self.ip())))
                    }
                }
            }
            None => diagnosis
                .proof(format!("no route {} covers {destination}", self.whereabouts(namespace)))
                .commands(self.route_to_client(namespace, destination)?),
        })
    }

    /// The command that gives `namespace` a route to the client, if `address` is the client's there.
    fn route_to_client(&self, namespace: Namespace, address: IpAddr) -> Result<Option<String>, Pending> {
        let inward = self
            .story
            .place
            .attachments
            .iter()
            .find(|own| own.parent == namespace && address == self.story.source_on_entering(namespace));
        let link = self
            .network(namespace)?
            .zip(inward)
            .and_then(|(network, own)| network.routing_link(own.parent_device));
        Ok(link.map(|link| {
            self.run_in(
                namespace,
                &format!("{} route replace {address} dev {}", self.ip(), shell_word(&link.name)),
            )
        }))
    }

    /// The node takes a pod's address for its own, so the pod's packets are martians and its replies stay.
    pub(super) fn address_is_hosts(&self, at: &Sighting) -> Ruling {
        if at.namespace != self.node() || self.story.place.is_node() {
            return Ok(None);
        }
        let address = self.story.source_on_entering(at.namespace);
        let Some(owner) = self.network(at.namespace)?.and_then(|network| network.owner_of(address)) else {
            return Ok(None);
        };
        let prefix = owner.addresses.iter().find(|own| own.addr() == address);
        Ok(Some(
            Diagnosis::observed(Cause::Misrouted)
                .detail("local_on", owner.name.as_str())
                .proof(format!("the pod's address {address} is also an address of the node's {}", owner.name))
                .commands(
                    prefix.map(|prefix| format!("ip address del {prefix} dev {}", shell_word(&owner.name))),
                ),
        ))
    }

    pub(super) fn reply_left(&self, at: &Sighting) -> Result<Verdict, Pending> {
        let (node, address) = (self.node(), at.packet.tuple.destination.ip());
        if self.story.stops.iter().any(|stop| self.story.is_delivery(stop) && stop.at >= at.at) {
            return Ok(Verdict::Harmless(Outcome::Ok));
        }
        let Some(network) = self.network(node)? else { return Ok(Verdict::Undecided) };
        let own_route = network.routes.iter().any(|route| {
            route.table == MAIN_TABLE && route.destination.contains(&address) && !route.is_default()
        });
        let diagnosis = Diagnosis::observed(Cause::Misrouted)
            .detail("interface", at.packet.device_name.as_str())
            .proof(format!(
                "the {} for {address} went out of {} instead of to the pod",
                at.packet.noun(),
                at.packet.device_name
            ));
        let question = RouteFor {
            namespace: node,
            source: Some(at.packet.tuple.source.ip()),
            destination: address,
            ingress: at.packet.ingress,
            mark: at.packet.mark,
        };
        let table =
            self.ask(question)?.and_then(|route| route.as_ref().ok()).map_or(MAIN_TABLE, |route| route.table);
        if table == MAIN_TABLE || !own_route {
            return Ok(diagnosis
                .proof("the main table has no route to the pod")
                .commands(self.route_to_client(node, address)?)
                .into());
        }
        let shadow = network
            .rules
            .iter()
            .filter(|rule| rule.table == table && rule.ipv6 == address.is_ipv6())
            .map(|rule| rule.priority)
            .min();
        let priority = shadow.map_or(TO_POD_PRIORITY, |shadow| shadow.saturating_sub(1).min(TO_POD_PRIORITY));
        Ok(diagnosis
            .detail("table", table)
            .proof(format!("table {table} is consulted before the main table, which has the pod's route"))
            .command(format!("{} rule add to {address} lookup main priority {priority}", self.ip()))
            .into())
    }

    /// A request that left by one uplink with a source address from another's subnet.
    pub(super) fn wrong_uplink(&self, left: &Sighting, network: &Network) -> Option<Diagnosis> {
        let (source, used) = (left.packet.tuple.source.ip(), network.link(left.packet.device)?);
        let owner = match network.owner_of(source) {
            Some(owner) => {
                network.uplinks().find(|link| link.index == owner.index && link.index != used.index)
            }
            None => network
                .uplinks()
                .find(|link| network.is_on_link(link, source))
                .filter(|_| !network.is_on_link(used, source)),
        }?;
        let route = network.routes.iter().find(|route| {
            route.is_default() && route.device == Some(owner.index) && route.destination.contains(&source)
        })?;
        let question = |rule: &&PolicyRule| {
            rule.ipv6 == source.is_ipv6() && rule.priority > 0 && rule.table != route.table
        };
        let shadow = network
            .rules
            .iter()
            .filter(question)
            .find(|rule| rule.to.is_none() && rule.from.is_none_or(|from| from.contains(&source)));
        let priority =
            shadow.map_or(FROM_POD_PRIORITY, |rule| rule.priority.saturating_sub(1).min(FROM_POD_PRIORITY));
        Some(
            Diagnosis::observed(Cause::Misrouted)
                .detail("interface", used.name.as_str())
                .detail("table", route.table)
                .proof(format!(
                    "{source} belongs to {}, but the request left by {} and nothing came back",
                    owner.name, used.name
                ))
                .command(format!(
                    "{} rule add from {source} lookup {} priority {priority}",
                    self.ip(),
                    table_name(route.table)
                )),
        )
    }

    pub(super) fn neighbour_drop(&self, at: &Sighting, site: &DropSite) -> Ruling {
        let is_full = site.reason_is(&["NEIGH_CREATEFAIL"])
            || site.location_is(&["ip_finish_output2", "ip6_finish_output2"]);
        let diagnosis = Diagnosis::observed(Cause::NeighbourUnresolved).proof(self.fate(at, site));
        if !is_full {
            let known = self
                .unresolved(at.namespace, at.packet.tunnel().unwrap_or(at.packet.tuple).destination.ip())?;
            return Ok(Some(known.map_or(diagnosis, |known| known.proof(self.fate(at, site)))));
        }
        let key = format!(
            "net/ipv{}/neigh/default/gc_thresh3",
            if at.packet.tuple.source.is_ipv4() { 4 } else { 6 }
        );
        let limit = self.sysctl(self.node(), &key)?;
        let known = limit.map(|limit| format!(" ({} is {limit})", sysctl_name(&key))).unwrap_or_default();
        Ok(Some(
            diagnosis.proof(format!("no neighbour entry could be made: the table is full{known}")).command(
                self.set_sysctl(self.node(), &key, limit.unwrap_or(0).saturating_mul(4).max(16_384)),
            ),
        ))
    }

    /// Whether the next hop from `namespace` to `destination` has failed to answer ARP or NDP.
    pub(super) fn unresolved(&self, namespace: Namespace, destination: IpAddr) -> Ruling {
        let Some(network) = self.network(namespace)? else { return Ok(None) };
        let gateways = network
            .routes
            .iter()
            .filter(|route| route.destination.contains(&destination))
            .filter_map(|route| route.gateway);
        let direct = self
            .route_to(namespace, destination)?
            .and_then(|route| route.as_ref().ok())
            .is_some_and(|route| route.gateway.is_none());
        let hops: Vec<IpAddr> = if direct { vec![destination] } else { gateways.collect() };
        let silent = network
            .neighbours
            .iter()
            .filter(|entry| matches!(entry.state, NeighbourState::Incomplete | NeighbourState::Failed));
        Ok(silent.into_iter().find(|entry| hops.contains(&entry.address)).map(|entry| {
            let device = network.name_of(entry.device);
            let protocol = if destination.is_ipv4() { "ARP" } else { "neighbour discovery" };
            Diagnosis::observed(Cause::NeighbourUnresolved)
                .detail("neighbour", entry.address.to_string())
                .detail("interface", device.as_str())
                .proof(format!(
                    "{} does not answer {protocol} on {device} {}",
                    entry.address,
                    self.whereabouts(namespace)
                ))
                .command(self.run_in(
                    namespace,
                    &format!("ip neigh show {} dev {}", entry.address, shell_word(&device)),
                ))
        }))
    }
}

fn table_name(table: u32) -> String {
    if table == MAIN_TABLE { "main".to_owned() } else { table.to_string() }
}
