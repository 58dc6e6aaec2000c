//! Follows the sequence numbers of one TCP connection, to tell when it has stopped moving.

use std::time::Duration;

use probe_model::{event::Packet, time::Time};

/// The same segment at another device comes within microseconds; a retransmission takes an RTO.
const RETRANSMISSION_GAP: Duration = Duration::from_millis(100);

pub fn is_after(a: u32, b: u32) -> bool {
    (a.wrapping_sub(b) as i32) > 0
}

fn raise(highest: &mut Option<u32>, seq: u32) -> bool {
    let rises = highest.is_none_or(|highest| is_after(seq, highest));
    if rises {
        *highest = Some(seq);
    }
    rises
}

/// What the client sent and the server has not acknowledged.
#[derive(Clone, Debug)]
pub struct Outstanding {
    pub since: Time,
    pub seq: u32,
    /// 0 for a keepalive.
    pub bytes: u32,
    pub idle: Duration,
    pub repeated: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Stream {
    /// The highest acknowledgement from the server.
    acked: Option<u32>,
    /// The highest acknowledgement from the client.
    client_ack: Option<u32>,
    /// How far the reply has passed through the node without a hole.
    contiguous: Option<u32>,
    /// Where the first data of the reply that was seen starts.
    first_data: Option<u32>,
    /// How much of the reply is missing, and since when.
    pub hole: Option<(Time, u32)>,
    pub outstanding: Option<Outstanding>,
    blind_until: Time,
}

/// The highest acknowledgements from the server and from the client.
#[derive(Clone, Copy, Debug)]
pub struct Acknowledged(Option<u32>, Option<u32>);

impl Stream {
    /// Packets will be missed, so nothing can be concluded from their absence.
    pub fn go_blind(&mut self, until: Time) {
        *self = Self {
            acked: self.acked,
            client_ack: self.client_ack,
            first_data: self.first_data,
            blind_until: until,
            ..Self::default()
        };
    }

    pub fn server_acknowledged(&mut self, ack: u32) {
        raise(&mut self.acked, ack);
        self.outstanding.take_if(|waiting| is_after(ack, waiting.seq));
    }

    pub fn client_acknowledged(&mut self, ack: u32) {
        if raise(&mut self.client_ack, ack) {
            self.hole = None;
        }
        raise(&mut self.contiguous, ack);
    }

    pub fn acknowledged(&self) -> Acknowledged {
        Acknowledged(self.acked, self.client_ack)
    }

    /// Whether either side has got more, and nothing is missing any longer.
    pub fn has_moved_since(&self, Acknowledged(server, client): Acknowledged) -> bool {
        let rose = |before: Option<u32>, now: Option<u32>| {
            before.zip(now).is_some_and(|(old, new)| is_after(new, old))
        };
        self.hole.is_none() && (rose(server, self.acked) || rose(client, self.client_ack))
    }

    /// Whether the other side has all of this packet's data.
    pub fn has_delivered(&self, packet: &Packet) -> bool {
        let acknowledged = if packet.reply { self.client_ack } else { self.acked };
        acknowledged.is_some_and(|ack| !is_after(packet.end_seq(), ack))
    }

    /// Whether the packet's numbers are near this connection's, or those are not known.
    pub fn may_hold(&self, packet: &Packet, first_seq: Option<u32>) -> bool {
        const NEAR: u32 = 32 << 20;
        /// More than a client sends before its server acknowledges anything.
        const FIRST_FLIGHT: u32 = 256 << 10;
        let clients = if packet.reply { packet.ack } else { packet.seq };
        let theirs = if packet.reply { packet.seq } else { packet.ack };
        let is_near = |known: Option<u32>, seq: u32| {
            known.is_none_or(|known| (seq.wrapping_sub(known) as i32).unsigned_abs() < NEAR)
        };
        let is_near_its_start =
            |first: u32| self.acked.is_some() || clients.wrapping_sub(first) < FIRST_FLIGHT;
        !packet.has(Packet::ACK)
            || (first_seq.is_none_or(is_near_its_start)
                && is_near(self.acked, clients)
                && (is_near(self.client_ack, theirs) || self.acked == Some(clients)))
    }

    pub fn client_has_data(&self) -> bool {
        self.first_data.zip(self.client_ack).is_some_and(|(first, ack)| is_after(ack, first))
    }

    pub fn request(&mut self, at: Time, packet: &Packet) {
        if packet.has(Packet::SYN | Packet::RST) || at < self.blind_until {
            return;
        }
        self.client_acknowledged(packet.ack);
        let bytes = if packet.keepalive { 0 } else { packet.payload };
        match &mut self.outstanding {
            // The first may be lost and the next answered, so the wait begins again with the second.
            Some(waiting) if packet.keepalive && waiting.bytes == 0 && !waiting.repeated => {
                let is_second = at.since(waiting.since) > RETRANSMISSION_GAP;
                (waiting.since, waiting.repeated) = (if is_second { at } else { waiting.since }, is_second);
            }
            Some(waiting) => {
                waiting.repeated |= bytes > 0
                    && at.since(waiting.since) > RETRANSMISSION_GAP
                    && !is_after(packet.seq, waiting.seq)
            }
            None if packet.own_socket && (packet.keepalive || bytes > 0) => {
                let idle = Duration::from_millis(packet.idle_ms);
                self.outstanding =
                    Some(Outstanding { since: at, seq: packet.seq, bytes, idle, repeated: false });
            }
            None => {}
        }
    }

    pub fn reply(&mut self, at: Time, packet: &Packet) {
        if packet.has(Packet::SYN | Packet::RST) {
            return;
        }
        if packet.payload > 0 {
            self.first_data.get_or_insert(packet.seq);
        }
        match self.contiguous.filter(|_| at >= self.blind_until) {
            Some(next) if is_after(packet.seq, next.wrapping_add(1)) => {
                _ = self.hole.get_or_insert((at, packet.seq.wrapping_sub(next)))
            }
            Some(_) => _ = raise(&mut self.contiguous, packet.end_seq()),
            None => {}
        }
    }
}
