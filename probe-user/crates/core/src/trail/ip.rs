//! The IP layer: routing, the checks of a packet's source, IPsec, and forwarding.

use std::net::IpAddr;

use probe_model::{
    event::Point,
    lookup::{IpsecPolicies, Sysctl},
    network::{IpsecDirection, Link, Selector},
    trail::{Decided, Device, DeviceState, Leg, Martian, ReversePath, Routing},
};
use probe_netfilter::chains::Hook;

use super::{Halt, Next, Signature, Step, Walker, fib, stage::Stage};

const LOOPBACK: &str = "lo";
const IPV6_FORWARDING: &str = "net/ipv6/conf/all/forwarding";
const AT_ROUTING: Signature = Signature::Drop(&[Stage::Route]);

impl<'a> Walker<'a> {
    fn selector<'n>(&self, input: &'n str) -> Selector<'n> {
        let tuple = self.packet.tuple;
        Selector {
            source: tuple.source.ip(),
            destination: tuple.destination.ip(),
            transport: self.packet.discovery.is_none().then_some((
                self.history.protocol,
                tuple.source.port(),
                tuple.destination.port(),
            )),
            mark: self.packet.mark.or_else(|| self.seen.mark_in(self.namespace, self.packet.leg)),
            input,
        }
    }

    /// Picks, among the routes that the state allows, the one that fits what the packet did next.
    pub(super) fn look_up(&self, input: &str) -> Step<Routing> {
        let network = self.network()?;
        let mut all = fib::possibilities(network, &self.selector(input));
        let fits = |routing: &Routing| match self.seen.next_in(self.namespace) {
            Some(_)
                if self.dropped_at(&[Stage::Route]).is_some()
                    && self.seen.devices_ahead(self.namespace).is_empty() =>
            {
                routing.output().is_none()
            }
            Some(next) => routing.output().is_some_and(|device| {
                device == if next.point == Point::Transmit { next.device } else { next.routed_to }
            }),
            None => self.is_connect_failure() && routing.output().is_none() && !routing.is_local(),
        };
        // Of a multipath route's next hops, a silent one is the likeliest to have got it.
        let is_silent = |routing: &Routing| {
            routing.route.as_ref().is_some_and(|route| route.options.is_multipath)
                && network
                    .neighbours
                    .iter()
                    .any(|entry| entry.address == routing.next_hop() && entry.is_unresolved())
        };
        let best = all.iter().enumerate().min_by_key(|(_, routing)| (!fits(routing), !is_silent(routing)));
        Ok(all.swap_remove(best.map_or(0, |(index, _)| index)))
    }

    /// The route that a local sender without a source or a mark would get.
    pub(super) fn route_to(&self, destination: IpAddr) -> Step<Routing> {
        let packet = Selector { destination, transport: None, mark: Some(0), ..self.selector(LOOPBACK) };
        Ok(fib::likeliest(self.network()?, &packet))
    }

    fn follow(&mut self, routing: Routing, signature: Signature) -> Step<Routing> {
        let decided = Decided::Route(Box::new(routing.clone()));
        if routing.output().is_none() && !routing.is_local() {
            return Err(self.stop(decided, signature));
        }
        self.note(decided);
        Ok(routing)
    }

    /// A local sender gets an error, and no packet is made. After DNAT, netfilter drops the one that was.
    pub(super) fn route_output(&mut self) -> Step<Routing> {
        let routing = self.look_up(LOOPBACK)?;
        let routing = self.follow(routing, Signature::DropOrNothing(&[Stage::Route, Stage::Netfilter]))?;
        self.ipsec(IpsecDirection::Out)?;
        Ok(routing)
    }

    /// The first policy decides, and one that demands nothing lets the packet pass.
    pub(super) fn ipsec(&mut self, direction: IpsecDirection) -> Step {
        let policies =
            self.state.get(IpsecPolicies { namespace: self.namespace }).map_or(&[][..], Vec::as_slice);
        // A `connect` that failed has left its socket without an address.
        let source = Some(self.packet.source())
            .filter(|source| !source.is_unspecified())
            .unwrap_or(self.history.client().ip);
        let own_mark = self.selector(LOOPBACK).mark;
        let (tuple, own_protocol) = (self.packet.tuple, self.history.protocol.number());
        let covering = policies.iter().filter(|policy| {
            let (protocol, from, to) = policy.transport;
            policy.direction == direction
                && policy.mark.zip(own_mark).is_none_or(|((value, mask), own)| own & mask == value)
                && [0, own_protocol].contains(&protocol)
                && [0, tuple.source.port()].contains(&from)
                && [0, tuple.destination.port()].contains(&to)
                && policy.source.contains(&source)
                && policy.destination.contains(&self.packet.destination())
        });
        let Some(policy) = covering
            .min_by_key(|policy| policy.priority)
            .filter(|policy| policy.blocks || policy.demands.is_some())
        else {
            return Ok(());
        };
        let (decided, stages) = (Decided::Ipsec(policy.clone()), &[Stage::Ipsec]);
        // Its mark may be unknown, and a policy that has its keys stops nothing.
        let signature = if policy.blocks && direction == IpsecDirection::Out {
            Signature::DropOrNothing(stages)
        } else {
            Signature::Drop(stages)
        };
        if self.dropped_at(stages).is_some() || (policy.blocks && self.believes(signature)) {
            return Err(self.stop(decided, signature));
        }
        self.note(decided);
        Ok(())
    }

    /// The key of the sysctl that has forwarding off for what comes in by `link`.
    pub(super) fn forwarding_off(&self, link: &Link) -> Option<Decided> {
        let (own, global) = match self.packet.is_ipv4() {
            true => (format!("net/ipv4/conf/{}/forwarding", link.name), "net/ipv4/ip_forward"),
            false => (IPV6_FORWARDING.to_owned(), IPV6_FORWARDING),
        };
        (self.sysctl(&own) == Some(0)).then(|| Decided::NotForwarded {
            interface: link.name.clone(),
            key: if self.sysctl(global) == Some(0) { global.to_owned() } else { own },
        })
    }

    /// From the prerouting hook's end to a socket or to the next device.
    pub(super) fn route_input(&mut self, link: &'a Link) -> Step<Next> {
        for address in [self.packet.destination(), self.packet.source()] {
            if address.is_loopback()
                && !link.loopback
                && (address.is_ipv6() || self.device_setting(link, "route_localnet") == 0)
            {
                let martian = Martian::Loopback { address, interface: link.name.clone() };
                return Err(
                    self.stop(Decided::Martian(martian), Signature::Drop(&[Stage::Route, Stage::Forward]))
                );
            }
        }
        // Multicast is routed by tables of its own.
        if self.packet.destination().is_multicast() {
            return Err(Halt::Lost);
        }
        let (network, destination) = (self.network()?, self.packet.destination());
        if let Some(owner) =
            network.owner_of(destination).filter(|owner| owner.flags.unrouted.contains(&destination))
        {
            let lacking = Device { link: owner.clone(), state: DeviceState::NoLocalRoute(destination) };
            return Err(self
                .stop(Decided::Device(Box::new(lacking)), Signature::Drop(&[Stage::Route, Stage::Forward])));
        }
        if self.packet.source().is_unspecified() && self.dropped_at(&[Stage::Route]).is_some() {
            return Err(
                self.stop(Decided::Martian(Martian::LinkLocalSource(self.packet.source())), AT_ROUTING)
            );
        }
        let routing = self.look_up(&link.name)?;
        if !routing.is_local()
            && let Some(off) = self.forwarding_off(link)
        {
            return Err(self.stop(off, Signature::Drop(&[Stage::Route, Stage::Forward])));
        }
        let routing = self.follow(routing, AT_ROUTING)?;
        self.validate_source(link, &routing)?;
        // What came in a broadcast or multicast frame is not forwarded, and TCP does not take it.
        if let Some(mac) =
            self.packet.mac.filter(|mac| mac.is_group() && (self.is_tcp() || !routing.is_local()))
        {
            let refusal = Device { link: link.clone(), state: DeviceState::OtherHost(mac) };
            return Err(self.stop(
                Decided::Device(Box::new(refusal)),
                Signature::Drop(&[Stage::Forward, Stage::Socket]),
            ));
        }
        if routing.is_local() { self.deliver(link) } else { self.forward(link, &routing) }
    }

    /// IPv4 refuses its own addresses as a source, and what the reverse-path filter does not expect by `link`.
    pub(super) fn validate_source(&mut self, link: &Link, routing: &Routing) -> Step {
        let (network, source) = (self.network()?, self.packet.source());
        if source.is_ipv6() || link.loopback {
            return Ok(());
        }
        if let Some(owner) =
            network.owner_of(source).filter(|_| self.device_setting(link, "accept_local") == 0)
        {
            return Err(self.stop(
                Decided::Martian(Martian::OwnSource { address: source, owner: owner.name.clone() }),
                AT_ROUTING,
            ));
        }
        let [own_value, all_value] = [link.name.as_str(), "all"]
            .map(|scope| self.sysctl(&format!("net/ipv4/conf/{scope}/rp_filter")).unwrap_or(0));
        if own_value.max(all_value) == 0 && self.dropped_at(&[Stage::Route]).is_none() {
            return Ok(());
        }
        let by_mark = self.device_settings(link, "src_valid_mark").into_iter().find(|(_, value)| *value != 0);
        let forward =
            self.selector(routing.device.as_deref().filter(|_| !routing.is_local()).unwrap_or(LOOPBACK));
        let backward = Selector {
            source: forward.destination,
            destination: source,
            transport: forward.transport.map(|(protocol, from, to)| (protocol, to, from)),
            mark: if by_mark.is_none() { Some(0) } else { forward.mark },
            input: forward.input,
        };
        let mut ways = fib::possibilities(network, &backward);
        if ways[0].is_local() && self.device_setting(link, "accept_local") == 0 {
            let back = Box::new(ways.swap_remove(0));
            let tests_the_mark = back.rule.as_ref().is_some_and(|rule| rule.mark.is_some());
            let by_mark = by_mark.filter(|_| tests_the_mark).map(|(key, _)| key);
            return Err(self.stop(Decided::Martian(Martian::LocalWayBack { back, by_mark }), AT_ROUTING));
        }
        if own_value.max(all_value) == 0 {
            return Ok(());
        }
        // Loose mode needs some route back, and an interface with an address.
        let is_loose =
            own_value.max(all_value) == 2 && link.addresses.iter().any(|subnet| subnet.addr().is_ipv4());
        if ways.iter().any(|back| back.output().is_some_and(|device| is_loose || device == link.index)) {
            return Ok(());
        }
        let ignores_mark = fib::likeliest(network, &Selector { mark: forward.mark, ..backward }).output()
            == Some(link.index);
        let back = ways.swap_remove(0);
        let filter = ReversePath { ingress: link.clone(), own_value, all_value, back, ignores_mark };
        Err(self.stop(Decided::ReversePath(Box::new(filter)), AT_ROUTING))
    }

    fn forward(&mut self, input: &'a Link, routing: &Routing) -> Step<Next> {
        const AT_FORWARDING: Signature = Signature::Drop(&[Stage::Forward]);
        let output = self.link(routing.output().unwrap_or_default())?;
        // br_netfilter switches what DNAT sends to another port of the same bridge.
        self.packet.from_port.take_if(|_| output.index != input.index);
        if self.packet.from_port.is_none() {
            self.early_demux()?;
            if let source @ IpAddr::V6(address) = self.packet.source()
                && address.is_unicast_link_local()
            {
                return Err(self.stop(Decided::Martian(Martian::LinkLocalSource(source)), AT_FORWARDING));
            }
            if output.loopback {
                return Err(self.stop(Decided::Looped(output.name.clone()), Signature::Drop(&[Stage::Any])));
            }
            let ttl = self.dropped_at(&[Stage::Forward]).map_or(self.packet.ttl, |packet| packet.ttl);
            // In a loop, the packet had its TTL when it first came by.
            if ttl <= 1
                && (self.packet.ttl <= 1
                    || !self.seen.is_first_exchange()
                    || self.seen.devices_ahead(self.namespace).is_empty())
            {
                return Err(self.stop(Decided::Expired(ttl), AT_FORWARDING));
            }
            self.packet.ttl = self.packet.ttl.saturating_sub(1);
        }
        self.ipsec(IpsecDirection::Fwd)?;
        self.ipsec(IpsecDirection::Out)?;
        let own_mtu = routing.route.as_ref().and_then(|route| route.options.mtu);
        self.check_size(output, own_mtu.unwrap_or_else(|| self.ip_mtu(output)), own_mtu.is_some())?;
        if !self.packet.is_balanced {
            self.hook(Hook::Forward, Some(input), Some(output))?;
        }
        self.output(routing)
    }

    /// IPv6 has one of its own, which a router advertisement may lower. Only a drop for size makes that matter.
    fn ip_mtu(&self, link: &Link) -> u32 {
        let key = format!("net/ipv6/conf/{}/mtu", link.name);
        let matters = !self.packet.is_ipv4() && self.dropped_at(&[Stage::Size]).is_some();
        let own = matters.then(|| self.state.get_if_readable(Sysctl { namespace: self.namespace, key }));
        own.flatten().and_then(|own| u32::try_from(*own).ok()).unwrap_or(link.mtu)
    }

    /// A reply for one of this namespace's own sockets, which a policy rule wants forwarded all the same.
    fn early_demux(&mut self) -> Step {
        let key = format!("net/ipv4/{}_early_demux", self.history.protocol.name());
        let has_socket = self.packet.leg == Leg::Reply
            && self.namespace == self.history.place().namespace
            && self.network()?.owner_of(self.packet.destination()).is_some();
        if has_socket && self.sysctl(&key) == Some(1) && self.sysctl("net/ipv4/ip_early_demux") == Some(1) {
            return Err(self.stop(Decided::EarlyDemux(key), Signature::Drop(&[Stage::Forward])));
        }
        Ok(())
    }

    pub(super) fn check_size(&mut self, link: &Link, mtu: u32, by_route: bool) -> Step {
        match self.dropped_at(&[Stage::Size]).filter(|packet| packet.length > mtu) {
            Some(packet) => {
                let state = DeviceState::TooBig { length: packet.length, mtu, by_route };
                Err(self.stop(
                    Decided::Device(Box::new(Device { link: link.clone(), state })),
                    Signature::Drop(&[Stage::Size]),
                ))
            }
            None => Ok(()),
        }
    }

    /// From the postrouting hook to the device.
    pub(super) fn output(&mut self, routing: &Routing) -> Step<Next> {
        let link = self.output_link(routing)?;
        self.hook(Hook::Postrouting, None, Some(link))?;
        self.check_link(link)?;
        if let Some(bridge) = self
            .network()?
            .routing_link(link.index)
            .filter(|upper| upper.is_bridge() && upper.index != link.index)
        {
            let state = DeviceState::InBridge(bridge.name.clone(), link.name.clone());
            self.note(Decided::Device(Box::new(Device { link: link.clone(), state })));
        }
        self.next_hop(link, routing.next_hop())?;
        Ok(Next::Transmit(link.index))
    }

    pub(super) fn output_link(&self, routing: &Routing) -> Step<&'a Link> {
        let loopback = || Some(self.network().ok()?.links.iter().find(|link| link.loopback)?.index);
        self.link(routing.output().or_else(loopback).unwrap_or_default())
    }
}
