//! Gives each event to its flow, and starts flows.

use std::{net::SocketAddr, sync::Arc};

use probe_model::{
    event::{
        Connect, Event, Message, Method, Namespace, Packet, Point, Process, Protocol, Socket, SocketChange,
        Tuple, What, Wrapper, check_query_id,
    },
    exchange::{Effect, Mode},
    expectation::pod_matches,
    host::Reply,
    node::Place,
    target::Target,
    time::Time,
};

use super::{
    Engine,
    flow::{Flow, Seen},
    table::FlowId,
};
use crate::{
    explain::is_routine_drop,
    facts::Pending,
    memory::client_key,
    story::{Sight, Sighting, Story, Symptom},
};

impl Engine {
    /// Changes nothing before it has all the answers that it needs, since it may be run again.
    pub(super) fn take_event(&mut self, event: &Event) -> Result<(), Pending> {
        let Some(place) = self.scope.place(event.namespace, self.now)? else { return Ok(()) };
        match &event.what {
            What::Connect(connect) => self.take_connect(event.at, place, connect),
            What::Socket(socket) => self.take_socket(event.at, place, socket),
            What::Packet(packet) => self.take_packet(event.at, place, packet),
        }
    }

    fn target(&self, address: SocketAddr) -> Option<Arc<Target>> {
        self.targets.iter().find(|target| target.address == address).cloned()
    }

    fn story(&self, at: Time, place: Arc<Place>, connect: &Connect) -> Result<Option<Story>, Pending> {
        let by_ip =
            || self.targets.iter().find(|target| target.address.ip() == connect.dialled.ip()).cloned();
        let lacks_port = connect.error.is_some() && connect.dialled.port() == 0;
        let Some(target) = (if lacks_port { by_ip() } else { self.target(connect.dialled) }) else {
            return Ok(None);
        };
        // `check` runs in its own cgroup, and a nested container has no pod of its own.
        let uid = connect
            .process
            .pod_uid
            .as_ref()
            .filter(|_| !connect.process.is_check && place.attachments.len() < 2);
        let named = uid.map(|uid| self.scope.pod(uid, self.now)).transpose()?.flatten();
        let pod = if place.is_node() { named } else { place.pod.clone().or(named) };
        Ok(Some(Story {
            target,
            protocol: connect.protocol,
            tuple: connect.tuple,
            place,
            process: connect.process.clone(),
            pod,
            started: at,
            established: None,
            asked: None,
            answered: None,
            stops: Vec::new(),
            entries: Vec::new(),
            departure: None,
            arrived_ttl: None,
            method: None,
            status: None,
            token: None,
            sight: if self.tracing { Sight::Traced } else { Sight::Partial },
        }))
    }

    /// A flow that is not wanted is filed as finished, so that its packets do not start another.
    fn start(&mut self, flow: Flow) -> Option<FlowId> {
        let story = &flow.story;
        let wanted = match self.settings.mode {
            _ if story.process.is_probe => false,
            Mode::Daemon if story.process.is_check => false,
            Mode::Check if story.process.is_check => true,
            _ => self.settings.pod.as_deref().is_none_or(|glob| pod_matches(glob, story.pod.as_deref())),
        };
        if wanted {
            self.lease.connecting(story, self.now);
        }
        let id = self.flows.insert(flow);
        match id {
            Some(id) if !wanted => self.flows.finish(id),
            Some(_) => {}
            None => self.effects.push(Effect::Lost(1)),
        }
        id
    }

    fn take_connect(&mut self, at: Time, place: Arc<Place>, connect: &Connect) -> Result<(), Pending> {
        if connect.protocol == Protocol::Udp && connect.error.is_none() {
            self.datagram_sockets.insert((place.namespace, connect.tuple.source), at, connect.clone());
        } else if let Some(mut story) = self.story(at, place, connect)? {
            if connect.error.is_some() {
                story.tuple.destination = story.target.address;
            }
            let mut flow = Flow::new(story, Seen::FromItsStart);
            flow.first_seq = connect.first_seq;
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
        let Some(mut story) = self.story(self.now, place, &connect)? else { return Ok(()) };
        if story.target.is_resolver() {
            story.protocol = Protocol::Udp;
        }
        story.answered = reply.error.is_none().then_some(self.now);
        self.memory.foreign_metadata |= reply.foreign;
        self.effects.extend(reply.host_token_ttl.map(Effect::TokenTtl));
        let mut flow = Flow::new(story, Seen::FromItsStart);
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
            id = self.flows.adopt(place.namespace, socket.tuple, socket.send_next.wrapping_sub(1));
        }
        let in_trouble = socket.change == SocketChange::Retransmitted || socket.error.is_some();
        if id.is_none() && in_trouble && socket.was_open && socket.has_sent {
            let story = self.story(at, place, &anonymous(Protocol::Tcp, socket.tuple))?;
            id = story.and_then(|story| self.start(under_way(story)));
        }
        if let Some((id, flow)) =
            id.and_then(|id| Some((id, self.flows.get(id).filter(|flow| !flow.is_done())?)))
        {
            flow.on_socket(at, socket.clone());
            // The client's next try may follow at once, before the flow has been reviewed.
            let gave_up = socket.change == SocketChange::Closed
                && socket.has_sent
                && (!socket.has_received || socket.out_of_order);
            if gave_up {
                self.lease.suspect(&flow.story, self.now);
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
            );
        }
        if id.is_none() && packet.has(Packet::SYN) && matches!(packet.wrapper, Some(Wrapper::Icmp { .. })) {
            id = self.flows.only_unbound(packet.tuple.destination);
        }
        if packet.reply
            && packet.has(Packet::SYN)
            && namespace == self.settings.namespace
            && self.target(packet.tuple.source).is_some_and(|target| target.is_metadata())
        {
            self.imds_handshake_ttl = self.imds_handshake_ttl.max(Some(packet.ttl));
        }
        // A resolver may ask again with the same port and id.
        let asks_again =
            packet.protocol == Protocol::Udp && packet.own_socket && packet.point == Point::Transmit;
        if id.is_none()
            || (asks_again && id.and_then(|id| self.flows.get(id)).is_some_and(|flow| flow.is_done()))
        {
            id = self.flow_for(at, place, packet)?.and_then(|flow| self.start(flow));
        }
        let Some(id) = id else { return Ok(()) };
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
        let story = &mut flow.story;
        if self.tracing && story.is_lossless() && packet.own_socket {
            story.sight = Sight::Traced;
        }

        if let (Some(site), None) = (packet.drop_site(), &flow.closed) {
            let reason =
                site.reason.clone().or(site.location.clone()).unwrap_or_else(|| "unknown".to_owned());
            self.effects.push(Effect::Drop { target: story.target.name.clone(), reason });
            if story.target.is_metadata() && packet.reply && packet.payload > 0 {
                self.memory.lost_imds_reply.insert(client_key(story), at, ());
            }
        }
        if packet.own_socket && packet.tuple.destination == story.target.address && !packet.keepalive {
            self.memory.direct_request.insert((namespace, story.target.address), at, ());
        }
        let is_token =
            story.method.map_or(self.imds_handshake_ttl.is_some_and(|ttl| ttl != packet.ttl), |method| {
                method == Method::Put
            });
        if exit.is_some() && is_token && packet.message == Some(Message::Status(200)) {
            self.effects.push(Effect::TokenTtl(packet.ttl));
        }
        flow.on_packet(Sighting { at, namespace, packet }, exit);
        self.flows.awake.insert(id);
        Ok(())
    }

    /// The flow that this packet starts, if it may start one. Most may not: they are stragglers.
    fn flow_for(&self, at: Time, place: Arc<Place>, packet: &Packet) -> Result<Option<Flow>, Pending> {
        let is_syn = packet.has(Packet::SYN) && !packet.reply;
        let unannounced = packet.protocol == Protocol::Udp || (is_syn && !self.settings.sees_connect);
        let tuple = packet.tracking.entry().map_or(packet.as_request(), |entry| entry.original);
        let place = match () {
            () if packet.wrapper.is_some() || packet.has(Packet::RST) => None,
            () if packet.own_socket => Some(place),
            // Only a drop shows such a flow while the per-packet hooks are off.
            () if unannounced && packet.drop_site().is_some() && !self.tracing => {
                self.scope.owner(tuple.source.ip(), self.now)?
            }
            () => None,
        };
        let Some(place) = place else { return Ok(None) };
        let known = self.datagram_sockets.get(&(place.namespace, tuple.source)).map(|(_, connect)| connect);
        let known = known.filter(|connect| packet.protocol == Protocol::Udp && connect.tuple == tuple);
        let mut unknown = anonymous(packet.protocol, tuple);
        unknown.process.is_check =
            self.settings.mode == Mode::Check && packet.dns_id() == Some(check_query_id(tuple.source.port()));
        let Some(story) = self.story(at, place, known.unwrap_or(&unknown))? else {
            return Ok(None);
        };
        let mut flow = if is_syn || packet.protocol == Protocol::Udp {
            Flow::new(story, Seen::FromItsStart)
        } else {
            under_way(story)
        };
        (flow.first_seq, flow.dns_id) = (packet.first_seq(), packet.dns_id());
        Ok(Some(flow))
    }
}

fn anonymous(protocol: Protocol, tuple: Tuple) -> Connect {
    Connect {
        protocol,
        dialled: tuple.destination,
        tuple,
        first_seq: None,
        error: None,
        process: Process::default(),
    }
}

/// A connection that is older than probe's knowledge of it.
fn under_way(story: Story) -> Flow {
    Flow::new(Story { established: Some(story.started), ..story }, Seen::UnderWay)
}
