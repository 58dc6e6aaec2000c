//! Devices: their state and their queues, and where each kind takes a frame.

use std::net::Ipv4Addr;

use probe_model::{
    event::Point,
    lookup::{PodBehind, QdiscsOf},
    network::{Direction, Link, Qdisc},
    step::Change,
    target::is_link_local,
    trail::{Decided, Device, DeviceState, Left, Queue, Switching},
};
use probe_netfilter::chains::Hook;

use super::{End, Halt, Next, Signature, Step, Walker, stage::Stage};

fn device(link: &Link, state: DeviceState) -> Decided {
    Decided::Device(Box::new(Device { link: link.clone(), state }))
}

impl<'a> Walker<'a> {
    /// A veth has a carrier only while its other end is up.
    pub(super) fn check_link(&mut self, link: &Link) -> Step {
        const SIGNATURE: Signature = Signature::DropOrNothing(&[Stage::Any]);
        if !link.up {
            return Err(self.stop(device(link, DeviceState::Down), SIGNATURE));
        }
        let peer = if link.is_pair() && !self.is_exit(link) { self.peer_of(link) } else { None };
        let peer = peer
            .and_then(|(namespace, index)| Some((namespace, self.state.network(namespace)?.link(index)?)));
        // A bridge gets its carrier back with its first port.
        let gains_a_port = link.is_bridge()
            && self
                .state
                .changes(self.namespace)
                .any(|change| matches!(change, Change::Link(port) if port.master == Some(link.index)));
        if gains_a_port || peer.map_or(!link.flags.no_carrier, |(_, peer)| peer.up) {
            return Ok(());
        }
        // The hook shows a packet before its device refuses it.
        self.seen.forget(|stop| (stop.namespace, stop.packet.device) == (self.namespace, link.index));
        let halt = self.stop(device(link, DeviceState::NoCarrier), SIGNATURE);
        match (halt, peer) {
            (Halt::End(_), Some((namespace, peer))) => {
                self.namespace = namespace;
                Err(self.end_with(device(peer, DeviceState::Down)))
            }
            (halt, _) => Err(halt),
        }
    }

    pub(super) fn is_exit(&self, link: &Link) -> bool {
        let is_known = self.exits.iter().any(|exit| exit.index == link.index)
            || self.history.departure.as_ref().is_some_and(|left| left.sighting.packet.device == link.index);
        let is_uplink =
            || self.network().is_ok_and(|network| network.uplinks().any(|uplink| uplink.index == link.index));
        link.is_tunnel() || (self.namespace == self.node && (is_known || is_uplink()))
    }

    pub(super) fn transmit(&mut self, link: &'a Link) -> Step<Next> {
        self.check_link(link)?;
        self.hook(Hook::Egress, None, Some(link))?;
        self.programs(link, Direction::Egress)?;
        self.confirm(link, &Point::Transmit)?;
        self.hand_over(link)
    }

    pub(super) fn hand_over(&mut self, link: &'a Link) -> Step<Next> {
        self.queue(link)?;
        self.note(device(link, DeviceState::Sends));
        if link.loopback {
            return Ok(Next::Receive(link.index));
        }
        if link.is_open_vswitch() {
            return self.enter_open_vswitch(link);
        }
        if link.is_bridge()
            && (!self.is_exit(link)
                || self.pods_at(self.packet.next_hop).is_some_and(|pods| !pods.is_empty()))
        {
            self.bridge_hook(Hook::Output, None, Some(link))?;
            return self.switch(link);
        }
        if self.is_exit(link) {
            return Err(self.leave(link));
        }
        let Some((namespace, peer)) = self.peer_of(link).or_else(|| self.lower_device(link)) else {
            return Err(if self.leads_out(link) { self.leave(link) } else { Halt::Lost });
        };
        if let Some(peer) = self.state.network(namespace).and_then(|network| network.link(peer)) {
            self.check_size(link, peer.mtu.min(link.mtu), false)?;
        }
        // Neither the mark nor the entry crosses into another namespace.
        (self.namespace, self.packet.mark, self.packet.from_port) = (namespace, Some(0), None);
        self.packet.met = None;
        Ok(if link.shares_a_device() { Next::Transmit(peer) } else { Next::Receive(peer) })
    }

    /// Whether a device of the node that has no default route still leads out of it.
    fn leads_out(&self, link: &Link) -> bool {
        let has_no_pod =
            || self.state.read(PodBehind { device: link.index }).is_some_and(|pod| pod.is_none());
        self.namespace == self.node
            && (matches!(link.kind.as_str(), "bond" | "team" | "vlan")
                || (link.peer_namespace.is_some() && has_no_pod()))
    }

    /// The node's device under a pod's further macvlan or ipvlan.
    fn lower_device(&self, link: &Link) -> Option<(probe_model::event::Namespace, u32)> {
        Some((self.node, link.peer.filter(|_| link.shares_a_device())?))
    }

    pub(super) fn leave(&mut self, link: &Link) -> Halt {
        let next_hop = Some(self.packet.next_hop).filter(|hop| *hop != self.packet.destination());
        self.note(Decided::Left(Box::new(Left { link: link.clone(), tuple: self.packet.tuple, next_hop })));
        Halt::End(End::Left)
    }

    pub(super) fn receive(&mut self, link: &'a Link) -> Step<Next> {
        let here = (self.namespace, link.index, self.packet.leg, self.packet.tuple);
        if self.packet.discovery.is_none() && self.visited.contains(&here) {
            self.seen.forget(|_| true);
            let halt = self.end_with(Decided::Looped(link.name.clone()));
            self.is_witnessed = self.seen.dropped().is_some();
            return Err(halt);
        }
        self.visited.push(here);
        self.confirm(link, &Point::Receive)?;
        self.note(device(link, DeviceState::Receives));
        self.programs(link, Direction::Ingress)?;
        if let Some(next) = self.past_programs(link) {
            return next;
        }
        self.hook(Hook::Ingress, Some(link), None)?;
        // A macvlan takes its frames before the node's own stack sees them.
        let own =
            self.history.place().attachments.last().filter(|veth| {
                veth.shared && (veth.parent, veth.parent_device) == (self.namespace, link.index)
            });
        if let Some(veth) = own {
            self.namespace = veth.namespace;
            return Ok(Next::Receive(veth.device));
        }
        let is_cover = |other: &&Link| {
            other.up
                && other.flags.takes_all
                && (other.peer, other.peer_namespace) == (Some(link.index), None)
        };
        if let Some(macvlan) = self
            .network()?
            .links
            .iter()
            .find(is_cover)
            .filter(|macvlan| macvlan.addresses.iter().all(|own| is_link_local(own.addr())))
        {
            return Err(self.stop(
                device(link, DeviceState::Covered(macvlan.name.clone())),
                Signature::Drop(&[Stage::Any]),
            ));
        }
        let upper = self.network()?.routing_link(link.index).unwrap_or(link);
        if upper.is_open_vswitch() && upper.index != link.index {
            return self.enter_open_vswitch(link);
        }
        let is_port = upper.is_bridge() && upper.index != link.index;
        match self.routed_by(link).filter(|routed| routed.index != upper.index) {
            Some(routed) if is_port => {
                self.note(device(link, DeviceState::InBridge(upper.name.clone(), routed.name.clone())))
            }
            Some(routed) if link.master.is_none() => {
                self.note(device(link, DeviceState::OffBridge(routed.name.clone())))
            }
            _ => {}
        }
        if is_port {
            return self.enter_bridge(upper, link);
        }
        self.check_frame(upper)?;
        self.input(upper)
    }

    /// Why a sender has no usable address of a wider scope than its link's, although `link` lists one.
    pub(super) fn unusable_address(&self, link: &Link) -> Option<Decided> {
        let source = self.packet.source();
        if let Some(own) =
            link.flags.unrouted.iter().find(|own| own.is_ipv4() && source == Ipv4Addr::UNSPECIFIED)
        {
            return Some(device(link, DeviceState::NoLocalRoute(*own)));
        }
        let address = link
            .flags
            .tentative
            .first()
            .filter(|_| source.is_ipv6() && (source.is_unspecified() || is_link_local(source)))?;
        Some(device(link, DeviceState::Tentative(*address)))
    }

    /// From a device to routing.
    pub(super) fn input(&mut self, link: &'a Link) -> Step<Next> {
        if !self.packet.is_ipv4()
            && (link.is_too_narrow_for_ipv6() || self.sysctl(&link.ipv6_switch()) == Some(1))
        {
            return Err(self.stop(device(link, DeviceState::Ipv6Off), Signature::Drop(&[Stage::Any])));
        }
        let destination = self.packet.destination();
        if link.flags.tentative.contains(&destination) {
            return Err(
                self.stop(device(link, DeviceState::Tentative(destination)), Signature::Drop(&[Stage::Any]))
            );
        }
        if self.packet.discovery.is_some() {
            return self.take_discovery(link);
        }
        self.hook(Hook::Prerouting, Some(link), None)?;
        // What this namespace sent to itself keeps its route.
        if link.loopback { self.deliver(link) } else { self.route_input(link) }
    }

    /// The device by which the subnet of the pod behind `link` is routed, if that is a bridge or `link` itself.
    fn routed_by(&self, link: &Link) -> Option<&'a Link> {
        let veth = self
            .attachments()
            .find(|veth| (veth.parent, veth.parent_device) == (self.namespace, link.index))?;
        let (inside, outside) = (self.state.network(veth.namespace)?, self.network().ok()?);
        inside.link(veth.device)?.addresses.iter().filter(|subnet| !is_link_local(subnet.addr())).find_map(
            |subnet| {
                let route = outside
                    .route_in(probe_model::network::MAIN_TABLE, subnet.addr())
                    .filter(|route| route.destination == subnet.trunc())?;
                outside.link(route.device?).filter(|routed| routed.is_bridge() || routed.index == link.index)
            },
        )
    }

    pub(super) fn check_frame(&mut self, link: &Link) -> Step {
        let dropped = self
            .dropped_at(&[Stage::Frame])
            .filter(|packet| packet.device == link.index)
            .and_then(|packet| packet.drop_site()?.frame_destination);
        let Some(mac) = dropped
            .or(self.packet.mac)
            .filter(|mac| link.mac.is_some_and(|own| own != *mac) && !mac.is_group())
        else {
            return Ok(());
        };
        // A program may rewrite a frame, and an entry that ARP keeps may have been corrected since.
        let leg = self
            .decisions
            .iter()
            .filter(|decision| decision.leg == self.packet.leg)
            .map(|decision| &decision.what);
        let is_sure = leg.fold(false, |is_sure, what| match what {
            Decided::NextHop(hop) => {
                self.packet.discovery.is_some()
                    || hop.entry.as_ref().is_some_and(|entry| entry.pinned().is_some())
            }
            Decided::Switched(switched) => is_sure || switched.how == Switching::Forwards { is_static: true },
            Decided::Program(_) => false,
            _ => is_sure,
        });
        let signature = if is_sure {
            Signature::DropOrNothing(&[Stage::Frame])
        } else {
            Signature::Drop(&[Stage::Frame])
        };
        if self.believes(signature) && (is_sure || dropped.is_some()) {
            return Err(self.stop(device(link, DeviceState::OtherHost(mac)), signature));
        }
        Ok(())
    }

    pub(super) fn queue(&mut self, link: &Link) -> Step {
        let all = self.state.get(QdiscsOf { namespace: self.namespace, device: link.index });
        let qdiscs: Vec<Qdisc> =
            all.into_iter().flatten().filter(|qdisc| !qdisc.kind.starts_with("no")).cloned().collect();
        let Some(root) = qdiscs.first() else { return Ok(()) };
        let takes_nothing = root.limit == Some(0) || root.kind == "blackhole";
        let was_dropped = self.dropped_at(&[Stage::Queue]).is_some_and(|packet| packet.device == link.index);
        let (queue, signature) =
            (Decided::Queue(Queue { device: link.name.clone(), qdiscs }), Signature::Drop(&[Stage::Queue]));
        if was_dropped
            || (takes_nothing && self.dropped_at(&[Stage::Queue]).is_none() && self.believes(signature))
        {
            return Err(self.stop(queue, signature));
        }
        self.note(queue);
        Ok(())
    }
}
