//! The next hop's MAC. Where there is none, the ARP or ND exchange is walked like any other packet.

use std::net::IpAddr;

use probe_model::{
    event::{Tracking, Tuple},
    lookup::Sysctl,
    network::{Link, Neighbour, NeighbourState},
    step::Change,
    trail::{Decided, Leg, NextHop, Refusal, Unanswered},
};
use probe_netfilter::chains::{Discovery, Hook};

use super::{End, Halt, Next, PacketState, Signature, Step, Walker, stage::Stage};

const SIGNATURE: Signature = Signature::DropOrNothing(&[Stage::Neighbour]);

impl<'a> Walker<'a> {
    pub(super) fn next_hop(&mut self, link: &'a Link, address: IpAddr) -> Step {
        (self.packet.next_hop, self.packet.mac) = (address, None);
        if link.loopback || link.mac.is_none() {
            return Ok(());
        }
        let entry = self
            .network()?
            .neighbours
            .iter()
            .find(|entry| (entry.device, entry.address) == (link.index, address));
        // A device that never asks addresses its frames to itself.
        let entry = entry.filter(|entry| !(link.flags.no_arp && entry.mac == link.mac));
        self.packet.mac = entry.map_or(link.mac.filter(|_| link.flags.no_arp), |entry| {
            entry.mac.filter(|_| !entry.is_unresolved())
        });
        self.note(Decided::NextHop(Box::new(NextHop { address, link: link.clone(), entry: entry.cloned() })));
        let was_dropped = self.dropped_at(&[Stage::Neighbour]).is_some()
            && self.seen.devices_ahead(self.namespace).is_empty();
        let is_unresolved = entry.is_some_and(|entry| entry.is_unresolved()) && self.believes(SIGNATURE);
        // A route that a step adds may lead to a pod that does not answer for the address.
        let is_new = entry.is_none()
            && !link.flags.no_arp
            && !self.is_exit(link)
            && self.packet.discovery.is_none()
            && self
                .state
                .changes(self.namespace)
                .any(|change| matches!(change, Change::Route(route) if route.device == Some(link.index)));
        if !was_dropped && !is_unresolved && !is_new {
            return Ok(());
        }
        let waiting = self.decisions.len() - 1;
        if self.discover(link, address) && self.seen.is_rehearsal() {
            return Ok(());
        }
        self.is_witnessed = was_dropped;
        Err(Halt::End(End::Stopped(waiting)))
    }

    /// Whether a device on this node answers, and the answer gets back.
    fn discover(&mut self, link: &'a Link, address: IpAddr) -> bool {
        let own =
            link.addresses.iter().map(|subnet| subnet.addr()).find(|own| own.is_ipv4() == address.is_ipv4());
        let network = self.network().ok();
        let asker = Some(self.packet.source())
            .filter(|source| network.is_some_and(|network| network.owner_of(*source).is_some()));
        let any = || {
            network?
                .links
                .iter()
                .filter(|link| !link.loopback)
                .flat_map(|link| &link.addresses)
                .map(|subnet| subnet.addr())
                .find(|own| own.is_ipv4() == address.is_ipv4())
        };
        let Some(asker) = asker.or(own).or_else(any) else { return false };
        let tuple = Tuple { source: (asker, 0).into(), destination: (address, 0).into() };
        let question = PacketState {
            discovery: Some(Discovery::Question),
            tracking: Tracking::Untracked,
            ..PacketState::new(Leg::Discovery, tuple)
        };
        let (waiting, namespace) = (std::mem::replace(&mut self.packet, question), self.namespace);
        let start = match self.reason_not_to_ask(link, address) {
            Some(why) => Err(self.refuse(link, why)),
            None => self.send_discovery(link),
        };
        let end = start.map_or(End::Unknown, |start| self.travel(Some(start)));
        if end == End::Left && self.namespace == namespace {
            // Whether anybody answers cannot be seen, but whether an answer would get in can.
            self.turn_to_answer();
            let asked = self.decisions.len();
            if !matches!(self.travel(Some(Next::Receive(link.index))), End::Stopped(_)) {
                self.decisions.truncate(asked);
            }
        }
        (self.packet, self.namespace) = (waiting, namespace);
        end == End::Answered
    }

    fn reason_not_to_ask(&self, link: &Link, address: IpAddr) -> Option<Refusal> {
        let key =
            |name| format!("net/ipv{}/neigh/{}/{name}", if address.is_ipv4() { 4 } else { 6 }, link.name);
        let (of_link, of_daemon) = (key("mcast_solicit"), key("app_solicit"));
        if self.sysctl(&of_link) == Some(0) {
            return Some(Refusal::NeverAsks(of_link));
        }
        let is_asking = |entry: &Neighbour| {
            (entry.device, entry.address, entry.state) == (link.index, address, NeighbourState::Incomplete)
        };
        let times =
            self.state.get_if_readable(Sysctl { namespace: self.namespace, key: of_daemon.clone() })?;
        // Each takes a second, and a finding is due in three.
        (*times >= 3 && self.network().ok()?.neighbours.iter().any(is_asking))
            .then_some(Refusal::AsksDaemon(of_daemon, *times))
    }

    fn turn_to_answer(&mut self) {
        let answer = PacketState::new(Leg::Discovery, self.packet.tuple.reversed());
        self.packet =
            PacketState { discovery: Some(Discovery::Answer), tracking: Tracking::Untracked, ..answer };
    }

    fn send_discovery(&mut self, link: &'a Link) -> Step<Next> {
        self.hook(Hook::Output, None, Some(link))?;
        if !self.packet.is_ipv4() {
            self.hook(Hook::Postrouting, None, Some(link))?;
        }
        Ok(Next::Transmit(link.index))
    }

    fn refuse(&mut self, link: &Link, why: Refusal) -> Halt {
        self.end_with(Decided::Unanswered(Box::new(Unanswered {
            address: self.packet.destination(),
            link: link.clone(),
            why,
        })))
    }

    /// The question or the answer has come to `link`.
    pub(super) fn take_discovery(&mut self, link: &'a Link) -> Step<Next> {
        if !self.packet.is_ipv4() {
            self.hook(Hook::Prerouting, Some(link), None)?;
        }
        self.hook(Hook::Input, Some(link), None)?;
        if self.packet.discovery == Some(Discovery::Answer) {
            return Err(Halt::End(End::Answered));
        }
        let address = self.packet.destination();
        let own = link.addresses.iter().find(|subnet| subnet.addr() == address);
        if link.flags.no_arp && address.is_ipv4() {
            return Err(self.refuse(link, Refusal::NoArp));
        }
        if address.is_ipv6() && own.is_none() {
            return Err(self.refuse(link, Refusal::NotOwned));
        }
        if address.is_ipv4() {
            let routing = self.look_up(&link.name)?;
            if !routing.is_local() {
                self.proxy_arp(link, routing.output().is_some_and(|device| device != link.index))?;
            }
            self.validate_source(link, &routing)?;
            if routing.is_local() {
                self.arp_settings(link, own.map(|subnet| subnet.contains(&self.packet.source())))?;
            }
        }
        self.turn_to_answer();
        // ARP answers to the MAC that asked, but IPv6 goes by its neighbour table.
        let (asker, network) = (self.packet.destination(), self.network()?);
        let is_pinned = |entry: &Neighbour| {
            (entry.device, entry.address) == (link.index, asker) && entry.pinned().is_some()
        };
        if address.is_ipv6() && (link.flags.no_arp || network.neighbours.iter().any(is_pinned)) {
            self.next_hop(link, asker)?;
        }
        self.send_discovery(link)
    }

    /// Only a pod's parent stands in for an address that nobody has.
    fn proxy_arp(&mut self, link: &Link, has_route: bool) -> Step {
        let is_on = self.device_setting(link, "proxy_arp") != 0;
        let is_parent =
            self.attachments().any(|veth| (veth.parent, veth.parent_device) == (self.namespace, link.index));
        if !is_parent && !is_on {
            return Err(self.refuse(link, Refusal::NotOwned));
        }
        if let Some(off) = self.forwarding_off(link) {
            return Err(self.end_with(off));
        }
        if is_on && has_route {
            return Ok(());
        }
        Err(self.refuse(
            link,
            Refusal::NoProxy { key: format!("net/ipv4/conf/{}/proxy_arp", link.name), is_on, has_route },
        ))
    }

    /// `in_subnet` is given if `link` itself has the address, and says whether the asker is in its subnet.
    fn arp_settings(&mut self, link: &Link, in_subnet: Option<bool>) -> Step {
        let mut keys = self.device_settings(link, "arp_ignore");
        let ignores = match keys.first().map_or(0, |(_, value)| *value) {
            1 => in_subnet.is_none(),
            2 => in_subnet != Some(true),
            value => value == 8,
        };
        if ignores {
            let needed = i64::from(in_subnet.is_some());
            keys.retain(|(_, value)| *value > needed);
            return Err(self.refuse(link, Refusal::Ignores { keys, needed }));
        }
        match self.device_settings(link, "arp_filter").into_iter().find(|(_, value)| *value != 0) {
            Some((key, _)) if self.route_to(self.packet.source())?.output() != Some(link.index) => {
                Err(self.refuse(link, Refusal::Filters(key)))
            }
            _ => Ok(()),
        }
    }
}
