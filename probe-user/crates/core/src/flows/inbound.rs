//! Requests from other nodes to a server on this one. They are followed until the first answer has left.

use std::sync::Arc;

use probe_model::{
    event::{Packet, Point, Protocol, Tuple, Wrapper},
    node::{Exit, Place},
    time::Time,
};

use super::{
    Engine,
    flow::{Flow, Seen},
};
use crate::{
    facts::Pending,
    history::{Ends, History, Sight, Sighting, Symptom},
};

fn is_first_exchange(packet: &Packet) -> bool {
    packet.protocol == Protocol::Udp || packet.has(Packet::SYN)
}

impl Engine {
    /// The flow that this packet starts, if it is part of a request from outside.
    pub(super) fn inbound_flow(
        &self,
        at: Time,
        place: &Arc<Place>,
        packet: &Packet,
    ) -> Result<Option<Flow>, Pending> {
        let tuple = packet.as_request();
        let serves = |target: &&Arc<probe_model::target::Target>| target.served.contains(&tuple.destination);
        let Some(target) = self.targets.iter().find(serves).filter(|_| is_first_exchange(packet)) else {
            return Ok(None);
        };
        let came_by = if packet.point == Point::Receive { packet.device } else { packet.ingress };
        let is_from_outside = match packet.wrapper {
            Some(Wrapper::Icmp { .. }) => false,
            _ if !packet.reply => place.is_node() && self.exits.iter().any(|exit| exit.index == came_by),
            // Where packets are not traced, the drop of its answer is the first sign.
            _ => {
                packet.drop_site().is_some()
                    && !self.tracing
                    && self.scope.owner(tuple.source.ip(), self.now)?.is_none()
            }
        };
        if !is_from_outside {
            return Ok(None);
        }
        let source = packet
            .tracking
            .entry()
            .filter(|_| packet.wrapper.is_none())
            .map_or(tuple.source, |entry| entry.original.source);
        let server = self.scope.owner(tuple.destination.ip(), self.now)?.unwrap_or_else(|| place.clone());
        let history =
            History::new(target.clone(), packet.protocol, Tuple { source, ..tuple }, server.clone(), at);
        let mut history = History { pod: server.pod.clone(), ends: Ends::Inbound { server }, ..history };
        history.sight = match () {
            () if self.losses.touch(&history, self.settings.namespace) => Sight::Lossy,
            () if self.tracing => Sight::Traced,
            () => Sight::Partial,
        };
        Ok(Some(Flow {
            first_seq: packet.first_seq(),
            dns_id: packet.dns_id(),
            ..Flow::new(history, Seen::FromItsStart)
        }))
    }
}

impl Flow {
    pub(super) fn on_inbound_packet(&mut self, sighting: Sighting, exit: Option<&Exit>) {
        let (at, packet) = (sighting.at, &sighting.packet);
        let is_refusal = packet.reply && packet.has(Packet::RST) && self.history.answered.is_none();
        if !is_first_exchange(packet) && !is_refusal {
            // The client has its answer, by whichever way that went.
            if !packet.reply
                && self.history.is_from_outside()
                && packet.has(Packet::ACK)
                && !packet.has(Packet::RST)
            {
                (self.history.established, self.history.answered) = (Some(at), Some(at));
                self.notice_progress(at);
            }
            return;
        }
        if let Point::Drop(site) = &packet.point {
            // A tunnel's outer packet may be dropped after the inner one has left.
            if packet.reply {
                (self.history.established, self.history.answered) = (None, None);
            }
            let symptom = Symptom::Dropped(Arc::new(sighting.clone()), site.clone());
            return self.note_loss(sighting, symptom);
        }
        if packet.reply && packet.point == Point::Transmit && exit.is_some() {
            if is_refusal {
                self.rejection.get_or_insert((at, Symptom::Refused));
            } else if self.history.is_from_outside()
                && packet.wrapper.is_none()
                && self.history.requests().next().is_some_and(|first| first.packet.device != packet.device)
            {
                self.note_loss(sighting.clone(), Symptom::ReplyLeft(Arc::new(sighting.clone())));
            } else if packet.fragment.is_none_or(|fragment| fragment.is_last) {
                self.note_rcode(at, packet);
                self.history.established = (packet.protocol == Protocol::Tcp).then_some(at);
                self.history.answered.get_or_insert(at);
                self.notice_progress(at);
            }
        }
        self.note_stop(sighting);
    }
}
