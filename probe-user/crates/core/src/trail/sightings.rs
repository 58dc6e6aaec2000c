//! Checks the walk against what the hooks showed of the packet.

use std::collections::VecDeque;

use probe_model::{
    event::{Namespace, Packet, Point, Tracking, Tuple},
    network::{Direction, Link},
    trail::{Decided, Leg},
};

use super::{End, Halt, Next, PacketState, Step, Walker, stage::Stage};
use crate::history::{History, Sighting, Symptom};

/// How much the sightings say of the packet that failed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Relevance {
    /// They are its own.
    Own,
    /// They are of its connection's handshake, and only hint at its way.
    Handshake,
    /// There is no packet.
    Rehearsal,
}

pub struct Sightings<'a> {
    history: &'a History,
    relevance: Relevance,
    is_reply: bool,
    /// Those of the present leg that the walk has not come to.
    ahead: VecDeque<&'a Sighting>,
    drop: Option<&'a Sighting>,
    /// The symptom leaves room for a packet that was stopped on this node.
    may_have_stopped: bool,
    /// No hook could have shown a drop.
    is_blind: bool,
}

impl<'a> Sightings<'a> {
    pub fn of(history: &'a History, symptom: &'a Symptom) -> Self {
        let drop = if let Symptom::Dropped(at, _) = symptom { Some(at.as_ref()) } else { None };
        let is_first = match drop {
            Some(at) => {
                at.packet.has(Packet::SYN) || at.packet.dns_id().is_some() || history.established.is_none()
            }
            None => {
                history.established.is_none()
                    || matches!(symptom, Symptom::HungUp { reset: true } | Symptom::WindowClosed(_))
                    || (matches!(symptom, Symptom::HungUp { .. }) && history.asked.is_none())
            }
        };
        let may_have_stopped = match symptom {
            Symptom::Untraced(reply) => !reply.connected,
            _ => matches!(
                symptom,
                Symptom::Silence
                    | Symptom::ConnectFailed(_)
                    | Symptom::Icmp(..)
                    | Symptom::WrongSource(_)
                    | Symptom::Unacknowledged { .. }
            ),
        };
        let mut seen = Self {
            relevance: if is_first { Relevance::Own } else { Relevance::Handshake },
            drop,
            may_have_stopped,
            is_blind: matches!(symptom, Symptom::Untraced(_) | Symptom::ConnectFailed(_)),
            ..Self::none(history)
        };
        seen.ahead = seen.of_leg();
        seen
    }

    pub fn none(history: &'a History) -> Self {
        Self {
            history,
            relevance: Relevance::Rehearsal,
            is_reply: false,
            ahead: VecDeque::new(),
            drop: None,
            may_have_stopped: true,
            is_blind: true,
        }
    }

    /// A packet that was sent again may have got further than the one that was dropped.
    fn of_leg(&self) -> VecDeque<&'a Sighting> {
        let until = self.dropped().filter(|_| self.relevance == Relevance::Own).map(|drop| drop.at);
        let is_own = |stop: &&Sighting| {
            stop.packet.reply == self.is_reply
                && stop.packet.wrapper.is_none()
                && until.is_none_or(|until| stop.at <= until)
        };
        self.history.stops.iter().filter(|_| !self.is_rehearsal()).filter(is_own).collect()
    }

    /// Says whether a reply was seen.
    pub fn turn_to_reply(&mut self) -> bool {
        if self.dropped().is_some() {
            return false;
        }
        self.is_reply = true;
        self.ahead = self.of_leg();
        self.dropped().is_some()
            || !self.ahead.is_empty()
            || (!self.is_rehearsal() && self.history.replies().next().is_some())
    }

    pub fn is_rehearsal(&self) -> bool {
        self.relevance == Relevance::Rehearsal
    }

    /// Whether no hook could have shown the packet, so that the state is all there is.
    pub fn is_blind(&self) -> bool {
        self.is_blind
    }

    /// Whether it is a SYN or a query, or the answer to one.
    pub fn is_first_exchange(&self) -> bool {
        self.relevance != Relevance::Handshake
    }

    /// Whether a reply may have been stopped before any hook saw it.
    pub fn may_be_silent(&self) -> bool {
        self.may_have_stopped && self.drop.is_none()
    }

    /// The drop, if it is of the present leg.
    pub fn dropped(&self) -> Option<&'a Sighting> {
        self.drop.filter(|at| at.packet.reply == self.is_reply)
    }

    /// Whether the packet may have gone no further than the walk has, with no drop to show it.
    pub fn allows_a_stop(&self, is_silent: bool) -> bool {
        self.may_have_stopped && self.drop.is_none() && (is_silent || self.is_blind) && !self.went_on()
    }

    fn went_on(&self) -> bool {
        self.relevance == Relevance::Own
            && (!self.ahead.is_empty() || (!self.is_reply && self.history.replies().next().is_some()))
    }

    /// The socket may not have had its port yet when it was reported.
    pub fn request_tuple(&self) -> Tuple {
        let mut tuple = self.history.tuple;
        if self.history.has_far_client()
            && let Some(first) = self.history.requests().next().or(self.dropped())
        {
            return first
                .packet
                .tracking
                .entry()
                .filter(|_| first.packet.wrapper.is_none())
                .map_or(first.packet.tuple, |entry| entry.original);
        }
        if tuple.source.ip().is_unspecified() && self.is_rehearsal() {
            tuple.source.set_ip(self.history.client().ip);
        }
        tuple
    }

    /// Where it next left a device, or else was dropped.
    pub fn next(&self) -> Option<&'a Sighting> {
        let sent = self.ahead.iter().copied().find(|stop| stop.packet.point == Point::Transmit);
        sent.or(self.dropped().filter(|at| at.packet.wrapper.is_none()))
    }

    /// The packet as it next left a device of `namespace`, or was dropped there.
    pub fn next_in(&self, namespace: Namespace) -> Option<&'a Packet> {
        self.next().filter(|at| at.namespace == namespace).map(|at| &at.packet)
    }

    /// The mark that it was seen with. A rehearsed packet gets that of the real one.
    pub fn mark_in(&self, namespace: Namespace, leg: Leg) -> Option<u32> {
        let is_sent = |stop: &&Sighting| {
            (stop.namespace, &stop.packet.point, stop.packet.reply)
                == (namespace, &Point::Transmit, leg == Leg::Reply)
        };
        let real =
            self.history.stops.iter().find(is_sent).filter(|_| self.is_rehearsal() && leg != Leg::Discovery);
        self.next_in(namespace).or(real.map(|stop| &stop.packet)).map(|packet| packet.mark)
    }

    /// The devices of `namespace` that it is yet to be seen leaving by.
    pub fn devices_ahead(&self, namespace: Namespace) -> Vec<u32> {
        let sent = self
            .ahead
            .iter()
            .filter(|stop| stop.namespace == namespace && stop.packet.point == Point::Transmit);
        sent.map(|stop| stop.packet.device).collect()
    }

    pub fn forget(&mut self, is_copy: impl Fn(&Sighting) -> bool) {
        self.ahead.retain(|stop| !is_copy(stop));
    }
}

impl<'a> Walker<'a> {
    /// Whether every device that the packet left by has shown it.
    fn expects_sightings(&self) -> bool {
        self.seen.relevance == Relevance::Own
            && self.history.is_traced()
            && !self.seen.is_blind
            && self.packet.discovery.is_none()
    }

    /// The model has the packet at `point` of `link`. If it was seen there, it goes on as it was seen.
    pub(super) fn confirm(&mut self, link: &Link, point: &Point) -> Step {
        if self.packet.discovery.is_some() {
            return Ok(());
        }
        let is_here = |stop: &&Sighting| {
            (stop.namespace, stop.packet.device, &stop.packet.point) == (self.namespace, link.index, point)
        };
        let is_redirected = |stop: &&Sighting| is_here(stop) && self.has_skipped_the_stack(stop);
        if *point == Point::Transmit && self.seen.ahead.iter().any(is_redirected) {
            return Err(Halt::Lost);
        }
        if let Some(stop) = self
            .seen
            .ahead
            .iter()
            .position(is_here)
            .and_then(|index| self.seen.ahead.drain(..=index).next_back())
        {
            // What br_netfilter has translated passes the bridge itself before its SNAT.
            if link.is_bridge() && self.packet.from_port.is_some() {
                return Ok(());
            }
            let (ours, seen) = (self.packet.tuple, stop.packet.tuple);
            if (ours.source.ip(), ours.destination) != (seen.source.ip(), seen.destination)
                && !self.translated_on_leaving(seen)
                && self.expects_sightings()
            {
                self.note_unseen(stop);
            }
            self.packet.met = None;
            self.adopt(&stop.packet);
            return Ok(());
        }
        if *point != Point::Transmit || !self.expects_sightings() {
            return Ok(());
        }
        // A frame that br_netfilter has translated goes straight to the bridge's port.
        let is_port = |device: u32| self.link(device).is_ok_and(|port| port.master == Some(link.index));
        match self.seen.devices_ahead(self.namespace).first() {
            Some(device) if is_port(*device) => Ok(()),
            Some(_) => Err(Halt::Lost),
            None if self.seen.allows_a_stop(true) => {
                self.note(Decided::Vanished);
                Err(Halt::End(End::Vanished))
            }
            None if self.seen.dropped().is_some() && !link.is_bridge() => Err(Halt::Lost),
            None => Ok(()),
        }
    }

    fn note_unseen(&mut self, stop: &Sighting) {
        // A request that the kernel only stored shows just its first and its last place.
        if stop.packet.ttl != 0 {
            self.note(Decided::Unseen(Box::new(stop.packet.clone())));
        }
    }

    fn adopt(&mut self, packet: &Packet) {
        self.packet.tuple = packet.tuple;
        if packet.ttl != 0 && self.seen.is_first_exchange() {
            self.packet.ttl = packet.ttl;
        }
    }

    /// The model and the packet have parted. Either a program redirected it, or something unseen acted.
    pub(super) fn resume(&mut self) -> Option<Step<Next>> {
        if self.packet.discovery.is_some() {
            return None;
        }
        if let Some(step) = self.seen.next().and_then(|at| self.redirected_to(at)) {
            return Some(step);
        }
        let stop = *self.seen.ahead.front()?;
        let next = self.go_on_where_seen();
        if self.expects_sightings() && self.state.network(stop.namespace).is_some() {
            self.note_unseen(stop);
        }
        next.map(Ok)
    }

    pub(super) fn go_on_where_seen(&mut self) -> Option<Next> {
        let stop = self.seen.ahead.pop_front()?;
        (self.namespace, self.packet) =
            (stop.namespace, PacketState::new(self.packet.leg, stop.packet.tuple));
        self.adopt(&stop.packet);
        let device = stop.packet.device;
        Some(if stop.packet.point == Point::Receive { Next::Receive(device) } else { Next::Queue(device) })
    }

    /// Where the packet came into the node. `left_by` is the device by which its request left.
    pub(super) fn arrive(&mut self, left_by: Option<u32>) -> Option<Next> {
        self.namespace = self.node;
        let leg = self.history.stops.iter().filter(|stop| stop.packet.reply == self.seen.is_reply);
        let dropped = if let Symptom::Dropped(at, _) = self.symptom { Some(at.as_ref()) } else { None };
        let is_on_node = |at: &&Sighting| at.namespace == self.node && at.packet.wrapper.is_none();
        let first = leg
            .chain(dropped.filter(|at| at.packet.reply == self.seen.is_reply))
            .find(is_on_node)
            .map(|at| &at.packet);
        let took_another_way = self
            .history
            .departure
            .as_ref()
            .is_some_and(|before| left_by.is_some_and(|device| device != before.sighting.packet.device));
        let Some(first) = first.filter(|_| !(self.seen.is_rehearsal() && took_another_way)) else {
            return left_by.map(Next::Receive);
        };
        if !self.seen.is_rehearsal() {
            self.packet.ttl = first.ttl.saturating_add((first.point == Point::Transmit).into());
            if first.tracking.entry().is_none() || left_by.is_none() {
                self.packet.tuple = as_it_arrived(first);
            }
        }
        Some(if first.point == Point::Receive { first.device } else { first.ingress })
            .filter(|device| *device != 0)
            .or(left_by)
            .map(Next::Receive)
    }

    /// The walk has not come to the drop. So it takes the dropped packet, and looks at its stage alone.
    pub(super) fn at_the_drop(&mut self) -> Option<End> {
        let at = self.seen.dropped()?;
        let (packet, leg) = (&at.packet, if at.packet.reply { Leg::Reply } else { Leg::Request });
        self.namespace = at.namespace;
        self.packet = PacketState {
            ttl: packet.ttl,
            mark: Some(packet.mark),
            tracking: packet.tracking,
            mac: packet.drop_site()?.frame_destination,
            ..PacketState::new(leg, packet.tunnel().unwrap_or(packet.tuple))
        };
        self.seen.ahead.clear();
        self.decisions.pop_if(|last| matches!(last.what, Decided::Listener(_)) && last.leg == leg);
        let before = self.decisions.len();
        if let Err(Halt::End(end @ End::Stopped(_))) = self.stage_of(packet) {
            return Some(end);
        }
        self.decisions.truncate(before);
        self.is_witnessed = true;
        self.note(Decided::Dropped(Box::new(packet.clone())));
        Some(End::Stopped(before))
    }

    fn stage_of(&mut self, packet: &'a Packet) -> Step {
        self.dropped_by_netfilter()?;
        let is_at = |walker: &Self, stages: &[Stage]| walker.dropped_at(stages).is_some();
        if is_at(self, &[Stage::Neighbour])
            || (packet.ingress == 0 && is_at(self, &[Stage::Route, Stage::Ipsec]))
        {
            let routing = self.route_output()?;
            let link = self.link(
                Some(packet.routed_to).filter(|device| *device != 0).or(routing.output()).unwrap_or_default(),
            )?;
            self.next_hop(link, routing.next_hop())?;
        }
        let unread = Link { index: packet.device, name: packet.device_name.clone(), ..Link::default() };
        let link = self.link(packet.device).unwrap_or(&unread);
        if is_at(self, &[Stage::OpenVswitch]) {
            self.enter_open_vswitch(link)?;
        }
        self.programs(link, Direction::Ingress)?;
        self.programs(link, Direction::Egress)?;
        self.queue(link)?;
        let known = self.network().ok().and_then(|network| network.routing_link(packet.device));
        let link = known.unwrap_or(link);
        if is_at(self, &[Stage::Frame]) {
            self.check_frame(link)?;
        }
        if is_at(self, &[Stage::Socket]) {
            self.socket(link)?;
        }
        if is_at(self, &[Stage::Route, Stage::Forward, Stage::Ipsec]) {
            self.route_input(known.ok_or(Halt::Lost)?)?;
        }
        Ok(())
    }
}

/// Its ends before the NAT that its entry shows.
pub(super) fn as_it_arrived(packet: &Packet) -> Tuple {
    match packet.tracking {
        Tracking::Entry(entry) if packet.reply && entry.original.destination != packet.tuple.destination => {
            entry.reply
        }
        Tracking::Entry(entry) => entry.original,
        _ => packet.tuple,
    }
}
