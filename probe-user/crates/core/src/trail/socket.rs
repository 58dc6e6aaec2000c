//! The two ends: the socket that sends a packet, and the one that takes it.

use probe_model::{
    errno::Errno,
    event::Tracking,
    lookup::{SocketErrorsIn, SocketsOn, SourcePortsFor},
    network::{BoundSocket, IpsecDirection, Link, RouteKind},
    trail::{Decided, Leg, Listener, ListenerState, Routing, RuleEffect, Sent, TtlSource},
};
use probe_netfilter::chains::{Act, Hook};

use super::{
    End, Halt, Next, Signature, Step, USUAL_TTL, Walker,
    stage::{Stage, found_no_socket},
};
use crate::history::Symptom;

const AT_SOCKET: &[Stage] = &[Stage::Socket];

impl<'a> Walker<'a> {
    pub(super) fn is_connect_failure(&self) -> bool {
        matches!(self.symptom, Symptom::ConnectFailed(_)) && !self.seen.is_rehearsal()
    }

    pub(super) fn send(&mut self) -> Step<Next> {
        if let (Symptom::ConnectFailed(errno), true) = (self.symptom, self.is_connect_failure()) {
            return Err(self.connect_failed(Errno(*errno)));
        }
        if self.packet.leg == Leg::Request {
            self.note_chosen_endpoint();
        }
        let own_mark = match self.decisions.last().map(|decision| &decision.what) {
            Some(Decided::Listener(server)) => {
                server.socket.as_ref().and_then(|socket| socket.options).map_or(0, |options| options.mark)
            }
            _ => 0,
        };
        self.packet.mark = self
            .seen
            .next_in(self.namespace)
            .map_or(Some(own_mark), |next| Some(0).filter(|_| next.mark == 0));
        let first = self.seen.next_in(self.namespace);
        // A UDP server that is bound to no address answers from whichever its route gives.
        if let Some(first) = first.filter(|_| self.packet.leg == Leg::Reply && !self.is_tcp()) {
            let source = match first.tracking {
                Tracking::Entry(entry) if entry.original.destination == self.packet.tuple.destination => {
                    Some(entry.original.source)
                }
                Tracking::Entry(_) => None,
                _ => Some(first.tuple.source),
            };
            self.packet.tuple.source = source.unwrap_or(self.packet.tuple.source);
        }
        let ttl = first.map(|first| first.ttl).filter(|ttl| *ttl != 0);
        self.send_from_own_address(ttl).unwrap_or_else(|| self.send_as_it_is(ttl))
    }

    /// A request may first be seen after a rule has rewritten its source. `None` unless a rule explains that source.
    fn send_from_own_address(&mut self, ttl: Option<u8>) -> Option<Step<Next>> {
        let seen = self.packet.source();
        if self.packet.leg != Leg::Request || self.network().ok()?.owner_of(seen).is_some() {
            return None;
        }
        let own =
            self.own_address(self.output_link(&self.route_to(self.packet.destination()).ok()?).ok()?)?;
        let (packet, trackers, known) = (self.packet.clone(), self.trackers.clone(), self.decisions.len());
        self.packet.tuple.source.set_ip(own);
        let step = self.send_as_it_is(ttl);
        let rewrites = RuleEffect::Act(Act::Address { source: true, to: Some(seen) });
        let mut made = self.decisions[known..].iter();
        if made.any(|decision| matches!(&decision.what, Decided::Rule(rule) if rule.effect == rewrites)) {
            return Some(step);
        }
        (self.packet, self.trackers) = (packet, trackers);
        self.decisions.truncate(known);
        None
    }

    fn send_as_it_is(&mut self, seen_ttl: Option<u8>) -> Step<Next> {
        // A packet was made, so the mark that it was seen with came after the first look-up.
        if self.dropped_at(&[Stage::Netfilter]).is_some()
            && self.look_up("lo").is_ok_and(|routing| routing.output().is_none() && !routing.is_local())
        {
            self.packet.mark = Some(0);
        }
        let mut routing = self.route_output()?;
        let link = self.output_link(&routing)?;
        let sent = self.sent(link, &routing, seen_ttl);
        self.packet.ttl = sent.ttl;
        self.note(Decided::Sent(sent));
        self.unusable_address(link).into_iter().for_each(|unusable| self.note(unusable));
        let before = (self.packet.destination(), self.packet.mark);
        self.hook(Hook::Output, None, Some(link))?;
        if (self.packet.destination(), self.packet.mark) != before {
            routing = self.route_output()?;
        }
        self.output(&routing)
    }

    fn sent(&self, link: &Link, routing: &Routing, seen: Option<u8>) -> Sent {
        let key = if self.packet.is_ipv4() {
            "net/ipv4/ip_default_ttl".to_owned()
        } else {
            format!("net/ipv6/conf/{}/hop_limit", link.name)
        };
        let by_route = routing
            .route
            .as_ref()
            .and_then(|route| route.options.hop_limit)
            .map(|ttl| (ttl, TtlSource::Route));
        let by_state =
            by_route.or_else(|| Some((self.sysctl(&key)?.try_into().ok()?, TtlSource::Sysctl(key))));
        let (ttl, ttl_from) = match (by_state, seen) {
            (Some((ttl, _)), Some(seen)) if ttl != seen => (seen, TtlSource::Socket),
            (known, seen) => known.unwrap_or((seen.unwrap_or(USUAL_TTL), TtlSource::Unknown)),
        };
        Sent { tuple: self.packet.tuple, ttl, ttl_from }
    }

    /// Without function hooks, any early failure is reported as ENETUNREACH. The state then tells the errno.
    fn connect_failed(&mut self, reported: Errno) -> Halt {
        let (namespace, destination) = (self.namespace, self.packet.tuple.destination);
        self.note(Decided::ConnectFailed(
            destination,
            Some(reported).filter(|errno| *errno != Errno::ENETUNREACH),
        ));
        let failure = self.decisions.len() - 1;
        let stopped = self.route_output().and_then(|routing| {
            if [Errno::EADDRNOTAVAIL, Errno::ENETUNREACH, Errno::EAGAIN].contains(&reported)
                && let Some(ports) = self
                    .state
                    .get(SourcePortsFor { namespace, protocol: self.history.protocol, destination })
                    .filter(|ports| ports.is_exhausted())
            {
                return Err(self.end_with(Decided::Ports(ports.clone())));
            }
            if routing.kind() == Some(RouteKind::Broadcast) {
                return Err(Halt::End(End::Stopped(self.decisions.len() - 1)));
            }
            let link = self.output_link(&routing)?;
            self.check_link(link)?;
            self.unusable_address(link).map_or(Ok(()), |unusable| Err(self.end_with(unusable)))
        });
        let errno = match self.decisions.last().map(|decision| &decision.what) {
            Some(Decided::Route(routing)) => match (routing.kind(), &routing.route) {
                (None, _) | (Some(RouteKind::Unreachable), None) => Some(Errno::ENETUNREACH),
                (Some(RouteKind::Unreachable), _) => Some(Errno::EHOSTUNREACH),
                (Some(RouteKind::Blackhole), _) => Some(Errno::EINVAL),
                (Some(RouteKind::Prohibit), _) => Some(Errno::EACCES),
                _ => None,
            },
            Some(Decided::Ports(_)) if self.is_tcp() => Some(Errno::EADDRNOTAVAIL),
            _ => None,
        };
        if let Decided::ConnectFailed(_, known) = &mut self.decisions[failure].what {
            *known = known.or(errno);
        }
        self.is_witnessed = true;
        Halt::End(if let Err(Halt::End(end)) = stopped { end } else { End::Stopped(failure) })
    }

    pub(super) fn deliver(&mut self, link: &'a Link) -> Step<Next> {
        self.hook(Hook::Input, Some(link), None)?;
        self.ipsec(IpsecDirection::In)?;
        self.socket(link)
    }

    pub(super) fn socket(&mut self, link: &Link) -> Step<Next> {
        let site = self.dropped_at(AT_SOCKET).and_then(|packet| packet.drop_site());
        let (socket, by_state) =
            if self.packet.leg == Leg::Reply { (None, self.client_state()) } else { self.server_state(link) };
        let is_refusing =
            |state: &ListenerState| !matches!(state, ListenerState::Takes | ListenerState::Unknown);
        let state = match site.map(|site| (site, site.reason.as_deref())) {
            Some((_, Some("TCP_LISTEN_OVERFLOW" | "SOCKET_RCVBUFF"))) => ListenerState::Full,
            Some((site, Some(reason))) if !found_no_socket(site) => ListenerState::Refuses(reason.to_owned()),
            Some(_) if is_refusing(&by_state) => by_state,
            // An old kernel has one location for all that a socket refuses.
            Some((_, None)) if socket.is_some() => return Err(Halt::Lost),
            Some(_) => ListenerState::NoSocket,
            None => by_state,
        };
        let is_silent = matches!(state, ListenerState::Full | ListenerState::Unasked(_));
        let signature =
            if is_silent { Signature::DropOrNothing(AT_SOCKET) } else { Signature::Drop(AT_SOCKET) };
        let was_refused = matches!(self.symptom, Symptom::Refused | Symptom::Icmp(..))
            && self.packet.leg == Leg::Request
            && !is_silent;
        let stops = is_refusing(&state)
            && (self.believes(signature)
                || (was_refused && self.history.is_traced() && self.history.departure.is_none()));
        if is_refusing(&state) && !stops && self.seen.next_in(self.namespace).is_some() {
            return Err(Halt::Lost);
        }
        let errors = socket
            .and_then(|_| self.state.get(SocketErrorsIn { namespace: self.namespace }))
            .cloned()
            .unwrap_or_default();
        let state = if is_refusing(&state) && !stops { ListenerState::Unknown } else { state };
        let listener = Decided::Listener(Box::new(Listener {
            protocol: self.history.protocol,
            tuple: self.packet.tuple,
            socket: socket.cloned(),
            state,
            errors,
        }));
        if stops {
            self.is_witnessed = site.is_some() || was_refused;
            return Err(self.end_with(listener));
        }
        self.note(listener);
        Err(Halt::End(if self.packet.leg == Leg::Reply { End::Answered } else { End::Unanswered }))
    }

    fn client_state(&self) -> ListenerState {
        let asked = self.history.tuple.destination;
        match () {
            () if self.namespace != self.history.place().namespace || self.history.has_far_client() => {
                ListenerState::NoSocket
            }
            () if self.packet.tuple.source != asked => ListenerState::Unasked(asked),
            () => ListenerState::Takes,
        }
    }

    /// The kernel prefers a socket that names the address, and passes over one that is bound to another device.
    fn server_state(&self, link: &Link) -> (Option<&'a BoundSocket>, ListenerState) {
        let (namespace, tuple) = (self.namespace, self.packet.tuple);
        let sockets = self.state.get(SocketsOn {
            namespace,
            protocol: self.history.protocol,
            port: tuple.destination.port(),
        });
        let Some(sockets) = sockets else { return (None, ListenerState::Unknown) };
        let other_device =
            |socket: &BoundSocket| socket.options?.device.filter(|device| *device != link.index);
        let fitting = sockets.iter().filter(|socket| {
            socket.covers(tuple.destination) && socket.peer.is_none_or(|peer| peer == tuple.source)
        });
        let best = fitting.min_by_key(|socket| {
            (other_device(socket).is_some(), socket.address.ip().is_unspecified(), !socket.is_full())
        });
        let has_overflowed = || {
            self.state
                .get(SocketErrorsIn { namespace })
                .is_some_and(|errors| errors.contains_key("ListenOverflows"))
        };
        let state = match best {
            _ if !self.seen.is_first_exchange() => ListenerState::Unknown,
            None => {
                let peer = sockets
                    .iter()
                    .find(|socket| socket.covers(tuple.destination))
                    .and_then(|socket| socket.peer);
                peer.map_or(ListenerState::NoSocket, ListenerState::ConnectedTo)
            }
            Some(socket) if let Some(device) = other_device(socket) => ListenerState::BoundTo(
                self.network().map(|network| network.name_of(device)).unwrap_or_default(),
                link.name.clone(),
            ),
            Some(socket) if socket.is_full() => ListenerState::Full,
            Some(socket)
                if self.is_tcp() && socket.options.is_none() && socket.queued > 0 && has_overflowed() =>
            {
                ListenerState::Full
            }
            Some(_) => ListenerState::Takes,
        };
        (best, state)
    }
}
