//! tc, tcx and netkit programs, and Open vSwitch. None can be run here, so the packet itself shows what they did.

use probe_model::{
    dataplane::{Dataplane, Forwarding},
    event::{Namespace, Packet, Point, Tracking, Tuple},
    lookup::{MappedBackends, TcFilters},
    network::{Direction, Link, TcFilter},
    trail::{Decided, Leg, Program, Redirected, Translated, Translator},
};

use super::{End, Halt, Next, Signature, Step, Walker, sightings::as_it_arrived, stage::Stage};
use crate::history::Sighting;

const ETH_P_IP: u16 = 0x0800;
const ETH_P_ARP: u16 = 0x0806;
const ETH_P_IPV6: u16 = 0x86dd;

/// eBPF programs that took the packet as it came into the node.
#[derive(Clone, Copy)]
pub struct Met {
    dataplane: Option<Dataplane>,
    device: u32,
    /// How many decisions there were by then. The later ones hold only if it went up the stack.
    decisions: usize,
    /// The model has taken it through a NAT chain since, so it would have a conntrack entry.
    pub has_passed_nat: bool,
}

fn has_met_conntrack(packet: &Packet) -> bool {
    matches!(packet.tracking, Tracking::Entry(_) | Tracking::Untracked)
}

impl<'a> Walker<'a> {
    pub(super) fn programs(&mut self, link: &Link, direction: Direction) -> Step {
        let ether_type = match self.packet.is_ipv4() {
            true if self.packet.discovery.is_some() => ETH_P_ARP,
            true => ETH_P_IP,
            false => ETH_P_IPV6,
        };
        let applies = |filter: &&TcFilter| {
            filter.direction == direction && filter.protocol.is_none_or(|own| own == ether_type)
        };
        let all = self.state.get(TcFilters { namespace: self.namespace, device: link.index });
        let filters: Vec<TcFilter> = all.into_iter().flatten().filter(applies).cloned().collect();
        let stages: &[Stage] = if direction == Direction::Ingress {
            &[Stage::Program(Direction::Ingress)]
        } else {
            &[Stage::Program(Direction::Egress)]
        };
        let dropped = self.dropped_at(stages).filter(|packet| packet.device == link.index);
        let by_netkit = self.dropped_by_netkit(link).filter(|_| direction == Direction::Egress);
        let site = dropped.or(by_netkit).and_then(|packet| packet.drop_site());
        let xdp = link.flags.xdp.filter(|_| {
            direction == Direction::Ingress && site.is_none_or(|site| !site.reason_is(&["TC_INGRESS"]))
        });
        let has_any = !filters.is_empty() || xdp.is_some();
        let shaper = filters.iter().find_map(|filter| self.shaper_of(filter));
        let program = Program { device: link.name.clone(), filters, xdp };
        if site.is_some_and(|site| has_any || site.reason.is_some()) {
            if let Some(packet) = dropped.filter(|packet| program.has_ebpf() && packet.wrapper.is_none()) {
                self.translated_before_its_drop(&program, packet);
            }
            self.is_witnessed = true;
            return Err(self.end_with(Decided::Program(program)));
        }
        if let Some(shaper) = shaper {
            self.seen.forget(|stop| (stop.namespace, stop.packet.device) == (self.namespace, shaper.index));
            return self.queue(shaper);
        }
        if has_any {
            self.note(Decided::Program(program));
        }
        Ok(())
    }

    /// An ifb device only lends its queue, and gives the packet back.
    fn shaper_of(&self, filter: &TcFilter) -> Option<&'a Link> {
        let name = filter.description.rsplit(' ').next()?;
        self.network().ok()?.links.iter().find(|link| link.kind == "ifb" && link.name == name)
    }

    /// The drop by a netkit's program shows on the device that it was sent to.
    fn dropped_by_netkit(&mut self, link: &Link) -> Option<&'a Packet> {
        let at = self.seen.dropped().filter(|_| link.kind == "netkit" && self.namespace == self.node)?;
        let is_there = self.peer_of(link) == Some((at.namespace, at.packet.device));
        (is_there && at.packet.drop_site()?.location_is(&["netkit_xmit"])).then_some(&at.packet)
    }

    fn translated_before_its_drop(&mut self, program: &Program, dropped: &Packet) {
        if dropped.tracking.entry().is_none() {
            self.translate_to(Translator::Program(program.dataplane()), dropped.tuple);
        }
        // The server's policy may have run here, so its pod belongs to the trail.
        if !dropped.reply && self.namespace == self.node {
            self.pods_at(dropped.tuple.destination.ip());
        }
    }

    fn translate_to(&mut self, by: Translator, to: Tuple) {
        let from = std::mem::replace(&mut self.packet.tuple, to);
        // A socket may have been reported before it had a port.
        let from = if from.source.port() == 0 { Tuple { source: to.source, ..from } } else { from };
        if from != to {
            self.note(Decided::Translated(Box::new(Translated { by, from, to })));
        }
    }

    /// A socket load balancer or a mesh's proxy picks the endpoint before there is any packet.
    pub(super) fn note_chosen_endpoint(&mut self) {
        let stored = self
            .seen
            .next_in(self.namespace)
            .filter(|first| first.ttl == 0 && first.tracking.entry().is_none());
        let to = Tuple {
            destination: stored.map_or(self.packet.tuple, |first| first.tuple).destination,
            ..self.packet.tuple
        };
        self.packet.tuple.destination = self.history.target.address;
        self.translate_to(
            if self.history.by_proxy { Translator::Proxy } else { Translator::SocketBalancer },
            to,
        );
    }

    /// Where the programs that it has just met at `link` sent it. `None` to go up the stack.
    pub(super) fn past_programs(&mut self, link: &'a Link) -> Option<Step<Next>> {
        let Decided::Program(program) = &self.decisions.last()?.what else { return None };
        let dataplane = program.dataplane();
        if !program.has_ebpf()
            || dataplane.is_some_and(|known| !known.redirects())
            || self.namespace != self.node
            || self.packet.discovery.is_some()
            || self
                .history
                .entry_in(self.node)
                .is_some_and(|_| self.packet.leg == Leg::Reply || self.seen.is_rehearsal())
        {
            return None;
        }
        if self.seen.is_blind() {
            // The model cannot tell what they would do.
            return dataplane.map(|_| Err(Halt::End(End::Unknown)));
        }
        let met =
            Met { dataplane, device: link.index, decisions: self.decisions.len(), has_passed_nat: false };
        let next = self.seen.next();
        if let Some(at) = next.filter(|at| at.namespace == self.node && has_met_conntrack(&at.packet)) {
            let destination = as_it_arrived(&at.packet).destination;
            self.translate_to(Translator::Program(dataplane), Tuple { destination, ..self.packet.tuple });
            return None;
        }
        self.packet.met = Some(met);
        match next {
            // The stack gives each packet that it forwards a route, and `bpf_redirect` gives none.
            Some(at)
                if dataplane.is_some()
                    || (link.master.is_none() && at.packet.ttl != 0 && at.packet.routed_to == 0) =>
            {
                self.redirected_to(at)
            }
            None if dataplane.is_some() && self.history.is_traced() => self.redirected_to_peer(met),
            _ => None,
        }
    }

    /// Whether a packet that the model took up the stack was seen with no sign of that.
    pub(super) fn has_skipped_the_stack(&self, at: &Sighting) -> bool {
        self.packet.met.is_some_and(|met| met.has_passed_nat)
            && at.packet.ttl != 0
            && !has_met_conntrack(&at.packet)
    }

    /// Takes the packet from the programs that it met to where it was seen next. `None` if only the stack leads there.
    pub(super) fn redirected_to(&mut self, at: &'a Sighting) -> Option<Step<Next>> {
        let (met, packet) = (self.packet.met?, &at.packet);
        let is_in_pod = at.namespace != self.node;
        let device = match packet.drop_site() {
            _ if has_met_conntrack(packet) && !is_in_pod => return None,
            _ if is_in_pod => self.device_to(at.namespace, packet).filter(|_| self.history.is_traced())?,
            None if packet.point == Point::Transmit => packet.device,
            Some(site) if Stage::Neighbour.fits(site) && packet.routed_to != 0 => packet.routed_to,
            Some(site) if Stage::Program(Direction::Egress).fits(site) || Stage::Queue.fits(site) => {
                packet.device
            }
            _ => return None,
        };
        self.namespace = self.node;
        let link = self.link(device).ok()?;
        self.decisions.truncate(met.decisions);
        self.trackers.remove(&self.node);
        // The programs of the device that it leaves by may still give it another source.
        let to = match self.packet.leg {
            Leg::Request if !is_in_pod => {
                Tuple { destination: packet.tuple.destination, ..self.packet.tuple }
            }
            _ => packet.tuple,
        };
        self.translate_to(Translator::Program(met.dataplane), to);
        self.note_redirect(met, link, is_in_pod, true);
        Some(if is_in_pod { self.enter_pod(link) } else { self.send_by(link, packet) })
    }

    /// The node's device that leads to the pod in which `packet` was seen.
    fn device_to(&mut self, pod: Namespace, packet: &Packet) -> Option<u32> {
        self.namespace = self.node;
        self.pods_at(packet.tuple.destination.ip());
        self.attachments()
            .find(|veth| (veth.namespace, veth.parent) == (pod, self.node))
            .map(|veth| veth.parent_device)
    }

    /// No device sent it on and none dropped it. That leaves `bpf_redirect_peer`, which no hook shows.
    fn redirected_to_peer(&mut self, met: Met) -> Option<Step<Next>> {
        let history = self.history;
        let answer = history.replies().next().filter(|reply| reply.namespace != self.node);
        let to = match (self.packet.leg, answer) {
            (Leg::Reply, _) if history.has_far_client() || history.place().is_node() => return None,
            (Leg::Reply, _) => Tuple { destination: history.tuple.source, ..history.tuple.reversed() },
            (_, Some(reply)) => reply.packet.as_request(),
            _ => Tuple {
                destination: self.only_local_backend(met).unwrap_or(self.packet.tuple.destination),
                ..self.packet.tuple
            },
        };
        let client = history.place().attachments.last().filter(|_| self.packet.leg == Leg::Reply);
        let device = client
            .map(|veth| veth.parent_device)
            .or_else(|| self.pods_at(to.destination.ip())?.first().copied())?;
        let link = self.link(device).ok().filter(|link| link.up)?;
        self.translate_to(Translator::Program(met.dataplane), to);
        let is_seen =
            if self.packet.leg == Leg::Request { answer.is_some() } else { history.established.is_some() };
        self.note_redirect(met, link, true, is_seen);
        Some(self.enter_pod(link))
    }

    /// Of a Service that is yet to be translated: its backend on this node, if it has just one.
    fn only_local_backend(&mut self, met: Met) -> Option<std::net::SocketAddr> {
        let (target, protocol) = (&self.history.target, self.history.protocol);
        let dataplane = met.dataplane.filter(|_| self.packet.tuple.destination == target.address)?;
        let mapped =
            self.state.get_if_readable(MappedBackends { dataplane, protocol, address: target.address });
        let mut backends = mapped.unwrap_or(&target.served).clone();
        backends.retain(|backend| self.pods_at(backend.ip()).is_some_and(|pods| !pods.is_empty()));
        if let [only] = backends[..] { Some(only) } else { None }
    }

    fn note_redirect(&mut self, met: Met, to: &Link, is_into_pod: bool, is_seen: bool) {
        let from = self.network().map(|network| network.name_of(met.device)).unwrap_or_default();
        (self.packet.met, self.packet.mac, self.packet.tracking) = (None, None, Tracking::Absent);
        self.packet.next_hop = self.packet.destination();
        self.note(Decided::Redirected(Redirected {
            by: met.dataplane,
            from,
            to: to.name.clone(),
            is_into_pod,
            is_seen,
        }));
    }

    fn enter_pod(&mut self, link: &Link) -> Step<Next> {
        let (namespace, peer) = self.peer_of(link).ok_or(Halt::Lost)?;
        (self.namespace, self.packet.mark) = (namespace, Some(0));
        Ok(Next::Receive(peer))
    }

    /// `bpf_redirect_neigh` uses the kernel's route and neighbour entry for the device that it was given.
    fn send_by(&mut self, link: &'a Link, packet: &Packet) -> Step<Next> {
        let routing = self.route_to(self.packet.destination())?;
        if routing.output() == Some(link.index) && (packet.routed_to != 0 || packet.ttl == 0) {
            let next_hop = routing.next_hop();
            self.note(Decided::Route(Box::new(routing)));
            self.next_hop(link, next_hop)?;
        }
        Ok(Next::Transmit(link.index))
    }

    /// Says whether the programs that it has just met on its way out account for its new ends.
    pub(super) fn translated_on_leaving(&mut self, seen: Tuple) -> bool {
        let Some(Decided::Program(program)) = self.decisions.last().map(|last| &last.what) else {
            return false;
        };
        let (has_ebpf, dataplane) = (program.has_ebpf(), program.dataplane());
        let may_have = has_ebpf && dataplane.is_none_or(Dataplane::redirects);
        if may_have {
            self.translate_to(Translator::Program(dataplane), seen);
        }
        may_have
    }

    pub(super) fn enter_open_vswitch(&mut self, link: &Link) -> Step<Next> {
        const ITS_DROP: &[Stage] = &[Stage::OpenVswitch];
        let known = self.dataplane.filter(|known| known.profile().forwarding == Forwarding::OpenVswitch);
        let entered = Decided::Entered(known.unwrap_or(Dataplane::OpenVswitch), link.name.clone());
        if self.dropped_at(ITS_DROP).is_some() {
            return Err(self.stop(entered, Signature::Drop(ITS_DROP)));
        }
        self.note(entered);
        let is_last_seen =
            self.seen.next().is_none() && self.history.is_traced() && self.seen.allows_a_stop(true);
        self.go_on_where_seen().ok_or(Halt::End(if is_last_seen && !self.seen.is_blind() {
            End::Vanished
        } else {
            End::Unknown
        }))
    }
}
