//! A next hop that does not answer ARP or neighbour discovery.

use probe_model::{
    diagnosis::Diagnosis,
    event::Namespace,
    lookup::PodsAt,
    network::{Link, MAIN_TABLE, Mac, Neighbour, NeighbourState},
    path::Zone,
    step::{Change, Step},
    text::shell_word,
    trail::{Decided, Decision, Device, DeviceState, Leg, NextHop, Refusal, Switched, Unanswered},
    words::{Sentence, fault, say},
};

use super::{Diagnoser, Verdict, first_of};
use crate::facts::Pending;

impl Diagnoser<'_> {
    /// Nothing on this node was found to stop the question or its answer.
    pub(super) fn unresolved(&self, at: &Decision, hop: &NextHop) -> Result<Diagnosis, Pending> {
        let is_full = self.dropped().and_then(|at| at.packet.drop_site()).is_some_and(|site| {
            site.reason_is(&["NEIGH_CREATEFAIL"])
                || (site.reason.is_none() && site.location_is(&["ip_finish_output2", "ip6_finish_output2"]))
        });
        if is_full {
            let key =
                format!("net/ipv{}/neigh/default/gc_thresh3", if hop.address.is_ipv4() { 4 } else { 6 });
            let limit = self.sysctl(self.node(), &key)?;
            let diagnosis = Diagnosis::observed(fault::NeighbourUnresolved::new())
                .proof(say::neighbour_table_full(&key, limit))
                .advise(say::raise_neighbour_limit());
            return self.needing_sysctl(
                diagnosis,
                self.node(),
                &key,
                limit.unwrap_or(0).saturating_mul(4).max(16_384),
            );
        }
        let destination = self.last(|decision| {
            if let Decided::Route(routing) = &decision.what { Some(routing.destination) } else { None }
        });
        let mut fault = fault::NeighbourUnresolved::new().neighbour(hop.address).interface(&hop.link.name);
        let mut on_empty_bridge = None;
        if let Some(destination) = destination.filter(|_| at.namespace == self.node()) {
            first_of!(self.pod_sought_on(destination, &hop.link, 0));
        }
        if at.namespace == self.node() && destination == Some(hop.address) {
            first_of!(self.taken_by_local_range(hop.address, hop.link.index));
            let network = self.network(at.namespace)?.filter(|network| {
                hop.link.is_bridge() && !network.uplinks().any(|uplink| uplink.index == hop.link.index)
            });
            if network.is_some() && self.try_ask(PodsAt { address: hop.address })?.is_some_and(Vec::is_empty)
            {
                on_empty_bridge = network.and_then(|network| network.route_in(MAIN_TABLE, hop.address));
            }
        }
        let endpoint = self.heading().filter(|to| {
            to.ip() == hop.address && at.leg == Leg::Request && *to != self.history.target.address
        });
        fault.endpoint = endpoint.or(self.endpoint_today(hop.address)?);
        let exchange = || self.trail.decisions.iter().filter(|decision| decision.leg == Leg::Discovery);
        let should_work = exchange()
            .next_back()
            .is_some_and(|last| matches!(last.what, Decided::Device(_)) && last.namespace == at.namespace)
            && exchange().any(|decision| decision.namespace != at.namespace);
        Ok(Diagnosis::observed(fault)
            .proofs(on_empty_bridge.map(say::no_pod_on_bridge))
            .proofs(self.dead_port(&hop.link)?.filter(|_| on_empty_bridge.is_some()))
            .proofs(should_work.then(|| say::exchange_should_work(hop)))
            .advise(
                on_empty_bridge
                    .map(say::correct_endpoint_or_prefix)
                    .or(should_work.then(|| say::capture_the_exchange(hop))),
            )
            .step(self.look(
                at.namespace,
                &format!("ip neigh show {} dev {}", hop.address, shell_word(&hop.link.name)),
            )))
    }

    /// The node still has a MAC for a pod that is gone.
    pub(super) fn nobody_on_bridge(&self, switched: &Switched) -> Result<Diagnosis, Pending> {
        let hop =
            self.last(
                |decision| if let Decided::NextHop(hop) = &decision.what { Some(hop.address) } else { None },
            );
        let endpoint = self.heading().filter(|to| Some(to.ip()) == hop && *to != self.history.target.address);
        let fault = fault::NeighbourUnresolved {
            neighbour: hop,
            interface: Some(switched.bridge.name.clone()),
            endpoint,
        };
        Ok(Diagnosis::observed(fault)
            .summed_up(say::next_hop_is_gone(switched))
            .proofs(self.dead_port(&switched.bridge)?))
    }

    /// A pod whose own device is down has lost its IPv6 address, so only its port shows where it was.
    fn dead_port(&self, bridge: &Link) -> Result<Option<Sentence>, Pending> {
        let links = self.network(self.node())?.into_iter().flat_map(|node| &node.links);
        let mut ports = links.filter(|link| link.master == Some(bridge.index) && link.flags.no_carrier);
        let only = ports.next().filter(|_| ports.next().is_none());
        Ok(only.map(|port| {
            say::device(&Device { link: port.clone(), state: DeviceState::NoCarrier }, Zone::Node)
        }))
    }

    /// `obstacle` stopped the exchange that the packet was `waiting` for.
    pub(super) fn discovery_stopped(
        &self,
        obstacle: &Decision,
        waiting: &Decision,
    ) -> Result<Verdict, Pending> {
        let Decided::NextHop(hop) = &waiting.what else { return Ok(Verdict::Undecided) };
        Ok(match &obstacle.what {
            Decided::Unanswered(refusal) => self.question_refused(obstacle, refusal, waiting, hop)?.into(),
            Decided::NextHop(_) => self.path_broken(obstacle, obstacle)?.into(),
            _ => return self.name_stop(obstacle),
        })
    }

    fn question_refused(
        &self,
        at: &Decision,
        refusal: &Unanswered,
        waiting: &Decision,
        hop: &NextHop,
    ) -> Result<Diagnosis, Pending> {
        let diagnosis = || {
            Diagnosis::observed(
                fault::NeighbourUnresolved::new().neighbour(hop.address).interface(&hop.link.name),
            )
        };
        let route = self.last(|decision| {
            if let Decided::Route(routing) = &decision.what { routing.route.as_ref() } else { None }
        });
        let is_gateway = route.is_some_and(|route| route.gateway.is_some())
            && self.veths().any(|veth| {
                (veth.namespace, veth.parent, veth.parent_device)
                    == (waiting.namespace, at.namespace, refusal.link.index)
            });
        match &refusal.why {
            Refusal::Ignores { keys, needed } => {
                let Some(((key, _), others)) = keys.split_first() else { return Ok(diagnosis()) };
                let diagnosis = self.needing_sysctl(
                    diagnosis().advise(say::lower_arp_ignore(*needed)),
                    at.namespace,
                    key,
                    *needed,
                )?;
                let others: Result<Vec<_>, _> =
                    others.iter().map(|(key, _)| self.set_sysctl(at.namespace, key, *needed)).collect();
                Ok(diagnosis.steps(others?))
            }
            Refusal::NoProxy { key, has_route: true, .. }
                if route.is_none_or(|route| route.gateway.is_some() || route.is_default()) =>
            {
                self.needing_sysctl(diagnosis().advise(say::turn_proxy_arp_on()), at.namespace, key, 1)
            }
            Refusal::NoProxy { .. } | Refusal::NotOwned if is_gateway && let Some(mac) = refusal.link.mac => {
                Ok(diagnosis().advise(say::pin_gateway(refusal)).step(self.pin(
                    waiting.namespace,
                    hop,
                    mac,
                    None,
                )))
            }
            Refusal::NoProxy { .. } | Refusal::NotOwned => {
                let diagnosis = self.unresolved(waiting, hop)?;
                let needs_a_gateway = waiting.namespace != self.node()
                    && at.namespace == self.node()
                    && !refusal.link.is_bridge();
                Ok(match route.filter(|route| needs_a_gateway && route.gateway.is_none()) {
                    Some(route) => diagnosis.advise(say::route_needs_a_gateway(route, hop)),
                    None => diagnosis,
                })
            }
            Refusal::NoArp | Refusal::Filters(_) | Refusal::NeverAsks(_) | Refusal::AsksDaemon(..) => {
                Ok(diagnosis().advise(say::undo(at, true)))
            }
        }
    }

    /// Sets the MAC of a next hop for good.
    pub(super) fn pin(&self, namespace: Namespace, hop: &NextHop, mac: Mac, old: Option<Mac>) -> Step {
        let (address, name) = (hop.address, shell_word(&hop.link.name));
        let set = |mac| format!("ip neigh replace {address} lladdr {mac} dev {name} nud permanent");
        let entry =
            Neighbour { device: hop.link.index, address, mac: Some(mac), state: NeighbourState::Permanent };
        self.change(
            namespace,
            &set(mac),
            &old.map_or_else(|| format!("ip neigh del {address} dev {name}"), set),
            Change::Neighbour(entry),
        )
    }
}
