//! Gives each event to its flow, and starts flows.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use probe_model::{
    dataplane::Dataplane,
    digest::Precedent,
    event::{
        Connect, Event, Handshake, Message, Namespace, Packet, Point, Process, Protocol, Socket,
        SocketChange, Tuple, What, Wrapper,
    },
    exchange::{Effect, Mode},
    expectation::pod_matches,
    finding::Outcome,
    host::Reply,
    node::Place,
    target::Target,
    time::Time,
};

use super::{
    Engine,
    flow::{Flow, Seen},
    review::LEAST_PATIENCE,
    table::FlowId,
};
use crate::{
    facts::Pending,
    history::{History, Sight, Sighting, Symptom},
    memory::client_key,
    retention::RecordState,
    trail::stage::{is_routine_drop, may_be_repeated_syn},
};

/// A little less than TCP waits for the answer to its first SYN.
const FIRST_RETRANSMISSION: Duration = Duration::from_millis(900);

impl Engine {
    /// Changes nothing before it has all the answers that it needs, since it may be run again.
    pub(super) fn take_event(&mut self, event: &Event) -> Result<(), Pending> {
        let Some(place) = self.scope.place(event.namespace, self.now)? else { return Ok(()) };
        match &event.what {
            What::Connect(connect) => self.take_connect(event.at, place, connect),
            What::Socket(socket) => self.take_socket(event.at, place, socket),
            What::Packet(packet) => self.take_packet(event.at, place, packet),
            What::Stored(stored) => self.take_stored(event.at, place, stored),
        }
    }

    pub(super) fn target(&self, address: SocketAddr, protocol: Protocol) -> Option<Arc<Target>> {
        let exact = self.targets.iter().find(|target| target.address == address && target.range.is_none());
        exact.cloned().or_else(|| {
            let ranges = self.targets.iter().filter(|_| protocol == Protocol::Tcp);
            let (_, closest) = ranges
                .filter_map(|target| Some((target.fit(address)?, target)))
                .max_by_key(|(fit, _)| *fit)?;
            Some(Arc::new(closest.narrowed_to(address)))
        })
    }

    /// A `connect` that found no IPv6 route may leave no port behind. It then names only a target that has its
    /// address to itself.
    fn target_of(&self, connect: &Connect) -> Option<Arc<Target>> {
        if connect.error.is_none() || connect.dialled.port() != 0 {
            return self.target(connect.dialled, connect.protocol);
        }
        let mut same = self.targets.iter().filter(|target| target.address.ip() == connect.dialled.ip());
        same.next().filter(|first| same.all(|other| other.name == first.name)).cloned()
    }

    /// The target for whose endpoint a mesh's proxy in `namespace` would connect to `address`.
    fn target_behind_proxy(&self, namespace: Namespace, address: SocketAddr) -> Option<Arc<Target>> {
        let is_for = |target: &&Arc<Target>| {
            target.proxied_in.contains(&namespace)
                && target.onward_addresses().any(|onward| onward == address)
        };
        self.targets.iter().find(is_for).cloned()
    }

    /// Where no hook names the sender of a query, its id does.
    pub(super) fn is_checks_query(&self, packet: &Packet) -> bool {
        self.settings.mode != Mode::Trace && packet.by_check
    }

    pub(super) fn history(
        &self,
        at: Time,
        place: Arc<Place>,
        connect: &Connect,
    ) -> Result<Option<History>, Pending> {
        let dialled = self.target_of(connect);
        let may_be_onward =
            connect.protocol == Protocol::Tcp && dialled.as_ref().is_none_or(|own| own.range.is_some());
        let onward =
            may_be_onward.then(|| self.target_behind_proxy(place.namespace, connect.dialled)).flatten();
        let by_proxy = onward.is_some();
        let to_pod = if may_be_onward && !by_proxy { self.pod_as_target(connect)? } else { None };
        let Some(target) = onward.or(to_pod).or(dialled) else { return Ok(None) };
        // `check` runs in its own cgroup, and a nested container has no pod of its own.
        let uid = connect
            .process
            .pod_uid
            .as_ref()
            .filter(|_| !connect.process.is_check && place.attachments.len() < 2);
        let named = uid.map(|uid| self.scope.pod(uid, self.now)).transpose()?.flatten();
        let pod = if place.is_node() { named } else { place.pod.clone().or(named) };
        let sight = if self.tracing { Sight::Traced } else { Sight::Partial };
        let history = History::new(target, connect.protocol, connect.tuple, place, at);
        let sight = if self.losses.touch(&history, self.settings.namespace) { Sight::Lossy } else { sight };
        Ok(Some(History { process: connect.process.clone(), pod, sight, by_proxy, ..history }))
    }

    pub(super) fn is_wanted(&self, history: &History) -> bool {
        match self.settings.mode {
            _ if history.process.is_probe => false,
            Mode::Daemon if history.process.is_check => false,
            Mode::Check if history.process.is_check => true,
            // Its server was chosen by `--pod`.
            _ if history.target.is_inbound() && !history.has_far_client() => true,
            _ => self.settings.pod.as_deref().is_none_or(|glob| pod_matches(glob, history.pod.as_deref())),
        }
    }

    /// Under `--inbound`, a pod that `--pod` allows stands for a target.
    fn pod_as_target(&self, connect: &Connect) -> Result<Option<Arc<Target>>, Pending> {
        if !self.settings.inbound || connect.protocol != Protocol::Tcp {
            return Ok(None);
        }
        let is_wanted = |server: &Arc<Place>| {
            !server.is_node()
                && self.settings.pod.as_deref().is_none_or(|glob| pod_matches(glob, server.pod.as_deref()))
        };
        Ok(self
            .scope
            .owner(connect.dialled.ip(), self.now)?
            .filter(is_wanted)
            .map(|_| Arc::new(Target::inbound(connect.dialled))))
    }

    /// The target that is this very range.
    pub(super) fn range(&self, address: SocketAddr, prefix_length: u8) -> Option<&Arc<Target>> {
        let mut same = self.targets.iter().filter(|target| target.address == address);
        same.find(|target| target.fit(address).is_some_and(|(_, length)| length == prefix_length))
    }

    /// A flow that is not wanted is filed as finished, so that its packets do not start another.
    pub(super) fn start(&mut self, mut flow: Flow) -> Option<FlowId> {
        let history = &flow.history;
        let wanted = self.is_wanted(history);
        if wanted {
            self.lease.connecting(history, self.now);
        }
        self.make_room(history.place().namespace);
        flow.record_state = if wanted { self.record_state_for(&flow) } else { RecordState::Discarded };
        let id = self.flows.insert(flow);
        self.last_flow = id;
        match id {
            Some(id) if !wanted => self.flows.finish(id),
            Some(_) => {}
            None => self.count_lost(1),
        }
        id
    }

    fn take_connect(&mut self, at: Time, place: Arc<Place>, connect: &Connect) -> Result<(), Pending> {
        if connect.protocol == Protocol::Udp && connect.error.is_none() {
            self.datagram_sockets.insert((place.namespace, connect.tuple.source), at, connect.clone());
        } else if let Some(mut history) = self.history(at, place, connect)? {
            if connect.error.is_some() {
                history.tuple.destination =
                    if history.by_proxy { connect.dialled } else { history.target.address };
            }
            if matches!(connect.handshake, Handshake::Over | Handshake::Counted) {
                let is_counted = connect.handshake == Handshake::Counted && self.settings.pod.is_none();
                if self.flows.of_socket(history.place().namespace, history.tuple).is_none() {
                    self.start(Flow { counted_as: is_counted.then_some(Outcome::Ok), ..under_way(history) });
                }
                return Ok(());
            }
            // The drop of a SYN to a range is reported before its caller is.
            let is_range = history.target.range.is_some();
            let known = connect.first_seq.filter(|_| is_range).and_then(|seq| self.flows.of_first_seq(seq));
            if let Some(id) = known {
                self.name_caller(id, history);
                return Ok(());
            }
            let mut flow = Flow::new(history, Seen::FromItsStart);
            (flow.first_seq, flow.socket) = (connect.first_seq, connect.socket);
            flow.awaits_first_write = connect.handshake == Handshake::Deferred;
            flow.rejection = connect.error.map(|errno| (at, Symptom::ConnectFailed(errno)));
            self.start(flow);
        }
        Ok(())
    }

    pub(super) fn take_attempt(
        &mut self,
        namespace: Namespace,
        tuple: Tuple,
        reply: &Reply,
    ) -> Result<(), Pending> {
        let Some(place) = self.scope.place(namespace, self.now)? else { return Ok(()) };
        let connect = Connect {
            process: Process { is_check: true, ..Process::default() },
            ..anonymous(Protocol::Tcp, tuple)
        };
        let Some(mut history) = self.history(self.now, place, &connect)? else { return Ok(()) };
        if history.target.is_resolver() {
            history.protocol = Protocol::Udp;
        }
        history.answered = reply.error.is_none().then_some(self.now);
        self.memory.foreign_metadata |= reply.foreign;
        self.effects.extend(reply.host_token_ttl.map(Effect::TokenTtl));
        let mut flow = Flow::new(history, Seen::FromItsStart);
        flow.rejection = reply.error.is_some().then(|| (self.now, Symptom::Untraced(reply.clone())));
        self.start(flow);
        Ok(())
    }

    fn take_socket(&mut self, at: Time, place: Arc<Place>, socket: &Socket) -> Result<(), Pending> {
        let mut id = self.flows.of_socket(place.namespace, socket.tuple);
        // A port can be used again while its former flow lingers.
        id.take_if(|id| {
            socket.was_connecting && self.flows.get(*id).is_some_and(|flow| flow.closed.is_some())
        });
        if id.is_none() && socket.was_connecting {
            id = self.flows.adopt(place.namespace, socket.tuple, socket.send_next.wrapping_sub(1), socket.id);
        } else if id.is_none() {
            id = socket.id.and_then(|own| self.flows.bind_own(place.namespace, socket.tuple, own));
        }
        let in_trouble = socket.change == SocketChange::Retransmitted || socket.error.is_some();
        if id.is_none() && in_trouble && socket.was_open && socket.has_sent {
            let history = self.history(at, place, &anonymous(Protocol::Tcp, socket.tuple))?;
            id = history.and_then(|history| self.start(under_way(history)));
        }
        if let Some((id, flow)) =
            id.and_then(|id| Some((id, self.flows.get(id).filter(|flow| !flow.is_done())?)))
        {
            self.last_flow = Some(id);
            flow.on_socket(at, socket.clone());
            // The client's next try may follow at once, before the flow has been reviewed.
            let waited_in_vain = socket.was_connecting && at.since(flow.history.started) >= LEAST_PATIENCE;
            let is_unanswered = socket.has_sent && (!socket.has_received || socket.out_of_order);
            if socket.change == SocketChange::Closed && (waited_in_vain || is_unanswered) {
                self.lease.suspect(&flow.history, self.now);
            }
            self.flows.awake.insert(id);
        }
        Ok(())
    }

    fn take_packet(&mut self, at: Time, place: Arc<Place>, packet: &Packet) -> Result<(), Pending> {
        let namespace = place.namespace;
        if packet.drop_site().is_some_and(|site| is_routine_drop(site, packet, &place)) {
            return Ok(());
        }
        let mut id = self.flows.of_packet(namespace, packet);
        if id.is_none() && packet.has(Packet::SYN) && !packet.reply && packet.wrapper.is_none() {
            id = self.flows.adopt(
                namespace,
                packet.tracking.entry().map_or(packet.tuple, |entry| entry.original),
                packet.seq,
                packet.socket,
            );
        }
        if id.is_none() && place.is_node() {
            id = self.flows.of_rewritten_query(at, packet);
        }
        if id.is_none() && packet.has(Packet::SYN) && matches!(packet.wrapper, Some(Wrapper::Icmp { .. })) {
            id = self.flows.only_unbound(packet.tuple.destination);
        }
        if packet.reply
            && packet.has(Packet::SYN)
            && namespace == self.settings.namespace
            && self.target(packet.tuple.source, Protocol::Tcp).is_some_and(|target| target.is_metadata())
        {
            self.imds_handshake_ttl = self.imds_handshake_ttl.max(Some(packet.ttl));
        }
        // A refusal that this hides still shows by its reset.
        let may_be_first = |flow: &Flow| at.since(flow.history.started) < FIRST_RETRANSMISSION;
        if may_be_repeated_syn(packet) && !id.and_then(|id| self.flows.peek(id)).is_some_and(may_be_first) {
            return Ok(());
        }
        // A resolver may ask again with the same port and id.
        let asks_again =
            packet.protocol == Protocol::Udp && packet.own_socket && packet.point == Point::Transmit;
        let ends_a_failure = id.is_some_and(|id| asks_again && !packet.reply && self.settle(id));
        if id.is_none()
            || (asks_again && id.and_then(|id| self.flows.get(id)).is_some_and(|flow| flow.is_done()))
        {
            id = self.flow_for(at, place, packet)?.and_then(|flow| self.start(flow));
        }
        let Some(id) = id else { return Ok(()) };
        self.last_flow = Some(id);
        if ends_a_failure {
            self.keep_from_its_start(id);
        }
        self.flows.alias(id, packet.as_request().source);
        let Some(flow) = self.flows.get(id) else { return Ok(()) };
        if flow.is_done() {
            flow.last_seen = at;
            return Ok(());
        }
        let exit = self
            .exits
            .iter()
            .find(|exit| namespace == self.settings.namespace && exit.index == packet.device);
        let mut packet = packet.clone();
        if let (Some(exit), true) = (exit, packet.device_name.is_empty()) {
            packet.device_name.clone_from(&exit.name);
        }
        let history = &mut flow.history;
        let starts_anew = history.is_from_outside()
            && exit.is_some()
            && packet.point == Point::Receive
            && !packet.reply
            && flow.loss.is_none();
        if self.tracing && history.is_lossless() && (packet.own_socket || starts_anew) {
            history.sight = Sight::Traced;
        }

        if let (Some(site), None) = (packet.drop_site(), &flow.closed) {
            let reason =
                site.reason.clone().or(site.location.clone()).unwrap_or_else(|| "unknown".to_owned());
            self.effects.push(Effect::Drop { target: history.target.name.clone(), reason });
            if history.target.is_metadata() && packet.reply && packet.payload > 0 {
                self.memory.lost_imds_reply.insert(client_key(history), at, ());
            }
        }
        let target = history.target.address;
        let is_direct = packet.own_socket
            && (packet.tuple.destination == target || history.by_proxy)
            && !packet.keepalive;
        let status =
            (exit.is_some() && matches!(packet.message, Some(Message::Status(_)))).then(|| packet.clone());
        if self.dataplane.is_some_and(Dataplane::redirects) {
            flow.presume_delivery(at, &packet, exit);
        }
        flow.on_packet(Sighting { at, namespace, packet }, exit);
        self.flows.awake.insert(id);
        if is_direct {
            self.learn(Precedent::SentDirectly { namespace, target }, at);
        }
        status.iter().for_each(|packet| self.take_status(id, at, packet));
        Ok(())
    }

    /// The flow that this packet starts, if it may start one. Most may not: they are stragglers.
    fn flow_for(&self, at: Time, place: Arc<Place>, packet: &Packet) -> Result<Option<Flow>, Pending> {
        if let Some(flow) = self.inbound_flow(at, &place, packet)? {
            return Ok(Some(flow));
        }
        let is_syn = packet.has(Packet::SYN) && !packet.reply;
        let unannounced = packet.protocol == Protocol::Udp || (is_syn && !self.settings.sees_connect);
        let is_first_sign = packet.unfollowed || (unannounced && !self.tracing);
        let tuple = packet.tracking.entry().map_or(packet.as_request(), |entry| entry.original);
        let place = match () {
            () if packet.wrapper.is_some() || packet.has(Packet::RST) => None,
            () if packet.own_socket => Some(place),
            // Only a drop shows a flow that is not followed.
            () if is_first_sign && packet.drop_site().is_some() => {
                self.scope.owner(tuple.source.ip(), self.now)?
            }
            () => None,
        };
        let Some(place) = place else { return Ok(None) };
        let known = self.datagram_sockets.get(&(place.namespace, tuple.source)).map(|(_, connect)| connect);
        let known = known.filter(|connect| packet.protocol == Protocol::Udp && connect.tuple == tuple);
        let mut unknown = anonymous(packet.protocol, tuple);
        unknown.process.is_check = self.is_checks_query(packet);

        let Some(mut history) = self.history(at, place, known.unwrap_or(&unknown))? else { return Ok(None) };
        if packet.unfollowed && history.is_traced() {
            history.sight = Sight::Partial;
        }
        let mut flow = if packet.has(Packet::SYN) || packet.protocol == Protocol::Udp {
            Flow::new(history, Seen::FromItsStart)
        } else {
            under_way(history)
        };
        (flow.first_seq, flow.dns_id) = (packet.first_seq(), packet.dns_id());
        flow.opening = known.filter(|_| self.retention.is_some()).cloned().map(Box::new);
        Ok(Some(flow))
    }
}

pub(super) fn anonymous(protocol: Protocol, tuple: Tuple) -> Connect {
    Connect {
        protocol,
        dialled: tuple.destination,
        tuple,
        first_seq: None,
        socket: None,
        error: None,
        handshake: Handshake::Begins,
        process: Process::default(),
    }
}

/// A connection that is older than probe's knowledge of it.
fn under_way(history: History) -> Flow {
    Flow::new(History { established: Some(history.started), ..history }, Seen::UnderWay)
}
