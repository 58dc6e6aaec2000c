//! Takes in what the kernel did not report packet by packet: its counts, and the stored requests that look wrong.

use std::sync::Arc;

use probe_model::{
    counts::{Counted, Counts},
    digest::{Kind, Precedent},
    event::{Fate, Packet, Protocol, Role, Stored},
    exchange::{Effect, Mode},
    finding::Outcome,
    node::Place,
    target::TargetName,
    time::Time,
};

use super::{
    Engine,
    flow::{Flow, REFUSED, SERVFAIL, Seen},
    intake::anonymous,
    table::FlowId,
};
use crate::{
    facts::Pending,
    history::{History, Sight, Sighting, Symptom},
};

impl Engine {
    pub(super) fn take_counts(&mut self, counted: &Counted) {
        let (target, endpoint, counts) = match counted {
            Counted::Queries { dialled, endpoint, counts } => {
                if counts.answers != Counts::default().answers {
                    let answered =
                        Precedent::EndpointAnswered { target: *dialled, endpoint: *endpoint, device: None };
                    self.learn(answered, counts.last_answer);
                }
                (
                    self.target(*dialled, Protocol::Udp).map(|target| target.name.clone()),
                    Some(*endpoint),
                    counts,
                )
            }
            Counted::Connections { address, prefix_length, counts } => {
                (self.range(*address, *prefix_length).map(|target| target.name.clone()), None, counts)
            }
            Counted::Inbound(counts) => (Some(TargetName::INBOUND), None, counts),
        };
        // With --pod, nothing tells whose these were.
        let (unfollowed, of_pods) =
            if self.settings.pod.is_some() { (0, 0) } else { (counts.unfollowed, counts.of_pods) };
        let counts = Box::new(Counts { unfollowed, of_pods, ..counts.clone() });
        // The daemon has a metric for the queries that found no slot.
        if counts.untracked > 0 && (endpoint.is_none() || self.settings.mode != Mode::Daemon) {
            self.count_lost(counts.untracked);
        }
        let Some(target) = target else { return };
        if let Some(retention) = self.retention.as_mut().filter(|_| unfollowed > 0) {
            retention
                .count(Kind { target: target.clone(), outcome: Outcome::Ok, is_inbound: false }, unfollowed);
        }
        self.effects.push(Effect::Counted { target, endpoint, counts });
    }

    pub(super) fn take_stored(
        &mut self,
        at: Time,
        place: Arc<Place>,
        stored: &Stored,
    ) -> Result<(), Pending> {
        let packet = &stored.packet;
        if stored.role == Role::Onward {
            let (source, destination) = (stored.tuple.source.ip(), stored.tuple.destination);
            self.learn(Precedent::OnwardFailure { source, destination, fate: stored.fate }, at);
            return Ok(());
        }
        if stored.role == Role::Inbound {
            return self.take_arrival(at, place, stored);
        }
        if stored.role == Role::Late {
            self.take_late_answer(at, stored);
            return Ok(());
        }
        let known = self.flows.of_packet(self.settings.namespace, packet);
        if packet.protocol == Protocol::Tcp {
            known.into_iter().for_each(|id| self.retrace(id, at, stored));
            return Ok(());
        }
        let place = if stored.seen_at_socket {
            Some(place)
        } else {
            self.scope.owner(stored.tuple.source.ip(), self.now)?
        };
        let mut connect = anonymous(Protocol::Udp, stored.tuple);
        connect.process.is_check = self.is_checks_query(packet);
        let history = place.map(|place| self.history(at, place, &connect)).transpose()?.flatten();
        if let (Some(target), Fate::Silent | Fate::Partial, Role::Known, 1..) =
            (self.target(stored.tuple.destination, Protocol::Udp), stored.fate, stored.role, stored.count)
            && (history.is_some() || packet.device != 0)
        {
            let counts = Box::new(Counts { silent: stored.count, ..Counts::default() });
            self.effects.push(Effect::Counted {
                target: target.name.clone(),
                endpoint: Some(packet.tuple.destination),
                counts,
            });
        }
        // A drop or a late answer has started its flow already.
        let is_known = known.and_then(|id| self.flows.get(id)).is_some_and(|flow| flow.last_seen >= at);
        let Some(history) = history.filter(|_| stored.role == Role::Unfollowed && !is_known) else {
            return Ok(());
        };
        let mut flow = Flow {
            dns_id: packet.dns_id(),
            count: stored.count.max(1),
            is_batch: stored.count > 1,
            ..Flow::new(history, Seen::FromItsStart)
        };
        match stored.fate {
            Fate::Answered(rcode @ (SERVFAIL | REFUSED)) => {
                flow.rejection = Some((at, Symptom::DnsError(rcode)))
            }
            Fate::Partial => flow.fragments.note_first(),
            _ => {}
        }
        self.start(flow).into_iter().for_each(|id| self.retrace(id, at, stored));
        Ok(())
    }

    /// The caller may be in a container behind the address that its drop showed.
    pub(super) fn name_caller(&mut self, id: FlowId, caller: History) {
        let Some(known) = self.flows.peek(id).filter(|flow| !flow.is_done()).cloned() else { return };
        let History { ends, tuple, process, pod, .. } = caller;
        let history = History { ends, tuple, process, pod, ..known.history };
        self.flows.remove(id);
        if let Some(id) = self.start(Flow { history, aliases: Vec::new(), case: None, ..known }) {
            known.aliases.into_iter().for_each(|alias| self.flows.alias(id, alias));
        }
    }

    /// Gives the flow what the hooks would have shown, had it been followed from its start.
    fn retrace(&mut self, id: FlowId, at: Time, stored: &Stored) {
        self.last_flow = Some(id);
        self.flows.alias(id, stored.packet.tuple.source);
        let Some(flow) = self.flows.get(id).filter(|flow| !flow.is_done()) else { return };
        let (mut packet, place) = (stored.packet.clone(), flow.history.place().clone());
        if let Some(veth) = place.attachments.first() {
            let mut first = Packet { device: veth.device, ..Packet::bare(packet.protocol, stored.tuple) };
            // It was not seen in the node, but its answer may have shown the entry.
            match (packet.device, packet.tracking.entry()) {
                (0, Some(_)) => first.tracking = packet.tracking,
                (0, None) => first.tuple = packet.tuple,
                _ => {}
            }
            flow.on_packet(Sighting { at, namespace: veth.namespace, packet: first }, None);
        }
        if packet.device != 0 {
            let exit = self.exits.iter().find(|exit| exit.index == packet.device);
            packet.device_name = exit.map(|exit| exit.name.clone()).unwrap_or_default();
            flow.on_packet(Sighting { at, namespace: self.settings.namespace, packet }, exit);
        }
        if flow.history.is_lossless() {
            // What became of an answer to a SYN was not seen.
            flow.history.sight = if stored.fate == Fate::Silent { Sight::Traced } else { Sight::Partial };
        }
    }
}
