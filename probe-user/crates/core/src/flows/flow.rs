//! One connection or DNS query: takes in its events.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use probe_model::{
    event::{
        Connect, IcmpError, Message, Method, Packet, Point, Protocol, Socket, SocketChange, SocketId, Wrapper,
    },
    finding::Outcome,
    node::Exit,
    time::Time,
};

use super::{cases::CaseId, follow_up::OpenFailure, fragments::Fragments, stream::Stream};
use crate::{
    history::{Departure, History, Sighting, Symptom},
    retention::RecordState,
    trail::{self, stage::is_unawaited},
};

pub const SERVFAIL: u8 = 2;
pub const REFUSED: u8 = 5;
const MAX_STOPS: usize = 32;
const MAX_ENTRIES: usize = 8;
/// Progress that follows a drop faster than any RTO shows that a mere copy was dropped, or that path
/// MTU discovery or fast retransmit did its job.
const QUICKEST_RECOVERY: Duration = Duration::from_millis(150);

/// A packet that did not get where it was going.
#[derive(Clone, Debug)]
pub struct Loss {
    pub sighting: Sighting,
    pub symptom: Symptom,
    pub stage: LossStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LossStage {
    Single,
    Repeated,
    /// The next packet made up for it. It is forgotten, unless this client often loses packets so.
    MadeUp,
    /// The flow got past it, but it is a finding all the same.
    Overcome,
}

impl Loss {
    pub fn is_recovered(&self) -> bool {
        matches!(self.stage, LossStage::MadeUp | LossStage::Overcome)
    }
}

/// The ACK that ends the handshake was dropped. A client that waits for its server to speak sends nothing else.
#[derive(Clone, Debug)]
pub struct LostAck {
    pub symptom: Symptom,
    pub since: Time,
    pub is_repeated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Seen {
    FromItsStart,
    /// It is older than probe's knowledge of it.
    UnderWay,
}

/// How far a flow has been reported. It only ever moves down this list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Open,
    /// Still open, and it has been ill or silent for longer than the time-out.
    Slow,
    /// Its outcome has been given, but it may yet stall.
    Counted,
    Done,
}

#[derive(Clone, Debug)]
pub struct Flow {
    pub history: History,
    pub first_seq: Option<u32>,
    pub socket: Option<SocketId>,
    pub dns_id: Option<u16>,
    pub seen: Seen,
    pub stage: Stage,
    /// The client's end under each name that NAT gave it.
    pub aliases: Vec<SocketAddr>,
    pub last_seen: Time,
    /// A reply reached the node, though maybe not the client.
    pub replied: Option<Time>,
    pub closed: Option<(Time, Socket)>,
    pub peer_closed: Option<Time>,
    pub stream: Stream,
    pub fragments: Fragments,
    /// Since when the client has awaited what it lacks, where that is not its start.
    pub waiting_since: Option<Time>,
    pub loss: Option<Loss>,
    /// A lost ACK or keepalive, which matters only if the connection then fails.
    pub minor_loss: Option<Symptom>,
    pub lost_ack: Option<Box<LostAck>>,
    /// A refusal, such as an ICMP error, an HTTP 401 or SERVFAIL.
    pub rejection: Option<(Time, Symptom)>,
    /// The daemon saw its socket retransmit.
    pub retransmitted: Option<Time>,
    /// The sequence number that it last sent again, and how often.
    pub resent: Option<(u32, u32)>,
    pub case: Option<CaseId>,
    pub failure: Option<Box<OpenFailure>>,
    pub counted_as: Option<Outcome>,
    /// How many like it this stands for.
    pub count: u64,
    /// It began as a batch of like queries.
    pub is_batch: bool,
    /// Where the latest IMDS request ends that was looked at for a token.
    pub audited: Option<u32>,
    /// Its socket may send no SYN until then, and no sign of one has been seen.
    pub awaits_first_write: bool,
    pub record_state: RecordState,
    /// The `connect` of its UDP socket, until that is given to the recording.
    pub opening: Option<Box<Connect>>,
}

impl Flow {
    pub fn new(history: History, seen: Seen) -> Self {
        Self {
            first_seq: None,
            socket: None,
            dns_id: None,
            seen,
            stage: if seen == Seen::FromItsStart { Stage::Open } else { Stage::Counted },
            aliases: Vec::new(),
            last_seen: history.started,
            replied: None,
            closed: None,
            peer_closed: None,
            stream: Stream::default(),
            loss: None,
            minor_loss: None,
            lost_ack: None,
            rejection: None,
            retransmitted: None,
            resent: None,

            fragments: Fragments::default(),
            waiting_since: None,
            case: None,
            failure: None,
            counted_as: None,
            count: 1,
            is_batch: false,
            audited: None,
            awaits_first_write: false,
            record_state: RecordState::Discarded,
            opening: None,
            history,
        }
    }

    pub fn is_whole(&self) -> bool {
        self.seen == Seen::FromItsStart
    }

    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    pub fn is_counted(&self) -> bool {
        matches!(self.stage, Stage::Counted | Stage::Done)
    }

    /// The loss, while nothing shows that the server has the connection.
    pub fn unfinished_handshake(&self) -> Option<&LostAck> {
        let has_gone_on = self.history.asked.or(self.history.answered).or(self.replied).or(self.peer_closed);
        self.lost_ack.as_deref().filter(|_| self.is_whole() && has_gone_on.is_none())
    }

    pub fn slow_down(&mut self) {
        if self.stage == Stage::Open {
            self.stage = Stage::Slow;
        }
    }

    pub fn finish(&mut self) {
        self.stage = Stage::Done;
        (self.history.stops, self.history.departure) = (Vec::new(), None);
        (self.loss, self.minor_loss, self.lost_ack) = (None, None, None);
        if self.record_state.is_held() {
            self.record_state = RecordState::Discarded;
        }
    }

    pub fn on_socket(&mut self, at: Time, socket: Socket) {
        self.last_seen = at;
        if self.closed.is_some() {
            return;
        }
        // Where its SYN was not seen, only the socket tells that there was one.
        if socket.send_next != socket.unacked
            || !socket.was_connecting
            || socket.change == SocketChange::Established
        {
            self.awaits_first_write = false;
        }
        if socket.change == SocketChange::Established {
            self.history.established = Some(at);
        } else if socket.was_open {
            // The kernel skips a program that would interrupt itself, so the handshake's end can go untold.
            self.history.established.get_or_insert(self.history.started);
        }
        if self.history.established.is_some() {
            self.stream.server_acknowledged(socket.unacked);
            // At this moment the socket has not yet counted the server's SYN.
            if socket.change != SocketChange::Established {
                self.stream.client_acknowledged(socket.receive_next);
            }
        }
        if socket.has_sent {
            self.history.asked = self.history.asked.or(self.history.established);
        }
        if socket.has_received {
            self.history.answered.get_or_insert(at);
        }
        match socket.change {
            SocketChange::Established => {}
            SocketChange::Retransmitted => {
                let before =
                    self.resent.filter(|(seq, _)| *seq == socket.unacked).map_or(0, |(_, times)| times);
                (self.retransmitted, self.resent) = (Some(at), Some((socket.unacked, before + 1)));
            }
            SocketChange::PeerClosed => self.peer_closed = Some(at),
            SocketChange::Closed => self.close(at, socket),
        }
        self.notice_progress(at);
    }

    /// The kernel takes a socket out of its table before it tells of the close, so a reply may miss it first.
    fn close(&mut self, at: Time, socket: Socket) {
        let is_due_to_it = |loss: &Loss| {
            at.since(loss.sighting.at) < QUICKEST_RECOVERY && is_unawaited(&loss.sighting, &self.history)
        };
        if self.loss.as_ref().is_some_and(is_due_to_it) {
            (self.loss, self.case) = (None, None);
        }
        self.closed = Some((at, socket));
    }

    /// `exit` is the device, if the packet is on one that leads out of the node.
    pub fn on_packet(&mut self, sighting: Sighting, exit: Option<&Exit>) {
        let (at, packet) = (sighting.at, &sighting.packet);
        self.last_seen = at;
        if std::mem::take(&mut self.awaits_first_write) {
            self.history.started = at;
        }
        if let Some(Wrapper::Icmp { from, error }) = packet.wrapper {
            // An established connection outlives ICMP errors.
            let fatal = !packet.reply && self.history.established.is_none() && error != IcmpError::TooBig;
            if fatal && self.closed.is_none() {
                self.rejection.get_or_insert((at, Symptom::Icmp(from, error)));
            }
            return;
        }
        self.note_entry(&sighting);
        if self.history.has_far_client() {
            return self.on_inbound_packet(sighting, exit);
        }
        if packet.busy {
            self.stream.go_blind(at + Packet::BUSY_FOR);
        }
        if !packet.reply && (packet.payload > 0 && !packet.keepalive) {
            self.history.asked.get_or_insert(at);
        }
        if let Point::Drop(site) = &packet.point {
            let symptom = Symptom::Dropped(Arc::new(sighting.clone()), site.clone());
            return self.note_loss(sighting, symptom);
        }
        match (exit, packet.reply, &packet.point) {
            (Some(exit), false, Point::Transmit) => self.note_departure(&sighting, exit),
            (Some(_), true, Point::Transmit) => {
                self.note_loss(sighting.clone(), Symptom::ReplyLeft(Arc::new(sighting.clone())))
            }
            (Some(_), true, _) => self.note_arrival(at, packet),
            _ => {}
        }
        if packet.reply {
            self.note_reply(&sighting);
        } else if packet.protocol == Protocol::Tcp {
            self.stream.request(at, packet);
        }
        self.notice_progress(at);
        self.note_stop(sighting);
    }

    fn note_entry(&mut self, sighting: &Sighting) {
        // A tunnel's outer packet has an entry of its own.
        let Some(entry) = sighting.packet.tracking.entry().filter(|_| sighting.packet.wrapper.is_none())
        else {
            return;
        };
        let entries = &mut self.history.entries;
        match entries.iter().position(|(namespace, _)| *namespace == sighting.namespace) {
            Some(index) => entries[index].1 = *entry,
            None if entries.len() < MAX_ENTRIES => entries.push((sighting.namespace, *entry)),
            None => {}
        }
    }

    pub(super) fn note_stop(&mut self, sighting: Sighting) {
        let place = |stop: &Sighting| {
            (stop.namespace, stop.packet.device, stop.packet.reply, stop.packet.point == Point::Transmit)
        };
        if self.history.stops.len() < MAX_STOPS
            && !self.history.stops.iter().any(|stop| place(stop) == place(&sighting))
        {
            self.history.stops.push(sighting);
        }
    }

    fn note_departure(&mut self, sighting: &Sighting, exit: &Exit) {
        let fresh = || Departure { sighting: sighting.clone(), tunnel: exit.tunnel, outer: None };
        let departure = self.history.departure.get_or_insert_with(fresh);
        departure.outer = departure.outer.or(sighting.packet.tunnel());
        if let Some(method @ (Message::Get | Message::Put)) = sighting.packet.message {
            let method = if method == Message::Put { Method::Put } else { Method::Get };
            (self.history.method, self.history.token) = (Some(method), sighting.packet.token);
        }
        // A request may come in several segments, and any of them may have the header.
        self.history.token = self.history.token.max(sighting.packet.token);
    }

    /// Only a packet that arrives at an uplink is known to come from IMDS itself.
    fn note_arrival(&mut self, at: Time, packet: &Packet) {
        if !self.history.target.is_metadata() || self.closed.is_some() {
            return;
        }
        if packet.payload > 0 && self.loss.is_none() {
            self.history.arrived_ttl = Some(packet.ttl);
        }
        if let Some(Message::Status(status)) = packet.message {
            self.history.status = Some(status);
            if matches!(status, 400 | 401 | 403 | 429 | 503) {
                self.rejection.get_or_insert((at, Symptom::HttpStatus(status)));
            }
        }
    }

    pub(super) fn note_rcode(&mut self, at: Time, packet: &Packet) {
        if let Some(rcode @ (SERVFAIL | REFUSED)) = packet.rcode() {
            self.rejection.get_or_insert((at, Symptom::DnsError(rcode)));
        }
    }

    fn note_reply(&mut self, sighting: &Sighting) {
        let (at, packet) = (sighting.at, &sighting.packet);
        if packet.protocol == Protocol::Tcp {
            self.stream.reply(at, packet);
        }
        if packet.payload > 0 {
            self.replied.get_or_insert(at);
        }
        self.note_rcode(at, packet);
        self.fragments.note(packet);
        // A program that redirects straight into the pod leaves no trace of the delivery.
        if packet.protocol == Protocol::Tcp
            && packet.has(Packet::ACK)
            && !packet.has(Packet::SYN)
            && self.loss.as_ref().is_none_or(|loss| !loss.sighting.packet.reply)
        {
            self.stream.server_acknowledged(packet.ack);
        }
        if !self.history.is_delivery(sighting) {
            return;
        }
        if !self.history.place().is_node() && self.comes_from_a_stranger(packet) {
            self.note_loss(sighting.clone(), Symptom::WrongSource(Arc::new(sighting.clone())));
        } else if packet.payload > 0 && packet.protocol == Protocol::Udp && self.completes_the_answer(packet)
        {
            self.history.answered.get_or_insert(at);
        }
    }

    /// No hook shows what a dataplane redirects into a pod. A drop that follows takes this back.
    pub fn presume_delivery(&mut self, at: Time, packet: &Packet, exit: Option<&Exit>) {
        let has_come_in = exit.is_some() && packet.point == Point::Receive;
        let is_for_the_client =
            packet.tuple.destination == self.history.tuple.source && packet.point == Point::Transmit;
        if packet.reply
            && packet.dns_id().is_some()
            && packet.fragment.is_none()
            && packet.wrapper.is_none()
            && (has_come_in || is_for_the_client)
            && !self.history.has_far_client()
        {
            self.history.answered.get_or_insert(at);
        }
    }

    fn completes_the_answer(&self, reply: &Packet) -> bool {
        let has_lost_a_part = self.loss.as_ref().is_some_and(|loss| loss.sighting.packet.fragment.is_some());
        reply
            .fragment
            .is_none_or(|fragment| fragment.is_last && !has_lost_a_part && !self.fragments.lacks_some())
    }

    fn comes_from_a_stranger(&self, reply: &Packet) -> bool {
        let translated =
            self.history.entry_in(self.history.place().namespace).map(|entry| entry.reply.source);
        reply.tuple.source != self.history.tuple.destination && Some(reply.tuple.source) != translated
    }

    pub(super) fn note_loss(&mut self, sighting: Sighting, symptom: Symptom) {
        let packet = &sighting.packet;
        // A rejected SYN can close the socket a moment before the kernel frees the packet.
        let refusal = |(_, socket): &(Time, Socket)| socket.error.is_some() && packet.has(Packet::SYN);
        if self.closed.as_ref().is_some_and(|closed| !refusal(closed)) || packet.has(Packet::RST) {
            return;
        }
        if packet.protocol == Protocol::Udp {
            // The delivery was seen a moment before this drop.
            self.history
                .answered
                .take_if(|answered| packet.reply && sighting.at.since(*answered) < QUICKEST_RECOVERY);
        }
        if packet.protocol == Protocol::Tcp
            && !packet.has(Packet::SYN)
            && (packet.payload == 0 || packet.keepalive)
        {
            // A listener with TCP_DEFER_ACCEPT discards that ACK on purpose.
            let is_on_its_way =
                packet.drop_site().is_some_and(|site| !trail::stage::Stage::Socket.fits(site));
            if !packet.reply && !packet.keepalive && !packet.has(Packet::FIN) && is_on_its_way {
                let lost = self.lost_ack.get_or_insert_with(|| {
                    Box::new(LostAck { symptom: symptom.clone(), since: sighting.at, is_repeated: false })
                });
                lost.is_repeated |= sighting.at.since(lost.since) > QUICKEST_RECOVERY;
            }
            self.minor_loss = Some(symptom);
        } else if self.has_overcome(packet) {
            // A duplicate, which nobody needed.
        } else if let Some(loss) = &mut self.loss {
            if sighting.at.since(loss.sighting.at) > QUICKEST_RECOVERY {
                loss.stage = if loss.is_recovered() { LossStage::Overcome } else { LossStage::Repeated };
            }
        } else {
            self.loss = Some(Loss { sighting, symptom, stage: LossStage::Single });
        }
    }

    fn has_overcome(&self, lost: &Packet) -> bool {
        match lost.protocol {
            Protocol::Udp => self.history.answered.is_some(),
            Protocol::Tcp if lost.has(Packet::SYN) => self.history.established.is_some(),
            Protocol::Tcp => self.stream.has_delivered(lost),
        }
    }

    pub(super) fn notice_progress(&mut self, at: Time) {
        if self.history.protocol == Protocol::Tcp && self.replied.is_some() && self.stream.client_has_data() {
            self.history.answered.get_or_insert(at);
        }
        let Some(loss) = self
            .loss
            .as_ref()
            .filter(|loss| !loss.is_recovered() && self.has_overcome(&loss.sighting.packet))
        else {
            return;
        };
        if at.since(loss.sighting.at) < QUICKEST_RECOVERY {
            (self.loss, self.case) = (None, None);
        } else if let Some(loss) = &mut self.loss {
            loss.stage =
                if loss.stage == LossStage::Single { LossStage::MadeUp } else { LossStage::Overcome };
        }
    }
}
