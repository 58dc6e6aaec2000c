//! The table of flows, and how a packet finds its own.
//!
//! A flow is filed under its client's end, as each NAT rewrites it. Conntrack is scrubbed at every veth,
//! so the initial sequence number joins what addresses cannot.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    time::Duration,
};

use probe_model::{
    event::{Namespace, Packet, Protocol, SocketId, Tuple},
    finding::Outcome,
    time::Time,
};

use super::flow::Flow;

const MAX_FLOWS: usize = 16_384;
/// So that one pod's flood leaves room for the others.
const MAX_OPEN_PER_NAMESPACE: usize = 2048;
/// A late packet of one that worked does no harm, so a busy node's are not all kept for [`LINGER`].
const MAX_WORKED: usize = 2048;
const MOST_UNBOUND_CONSIDERED: usize = 256;
const MAX_ALIASES: usize = 6;
const MAX_FLOWS_PER_ALIAS: usize = 32;
/// Longer than ARP takes to fail, so that stragglers do not start a flow of their own.
const LINGER: Duration = Duration::from_secs(10);
const IDLE_LIMIT: Duration = Duration::from_secs(600);

pub type FlowId = u64;
/// A client's end. A query is filed both with its id and without, since one socket may have hundreds in flight.
type End = (Protocol, SocketAddr, Option<u16>);

fn ends(flow: &Flow, client: SocketAddr) -> impl Iterator<Item = End> + use<> {
    let protocol = flow.history.protocol;
    [None].into_iter().chain(flow.dns_id.map(Some)).map(move |id| (protocol, client, id))
}

#[derive(Default)]
pub struct Flows {
    all: BTreeMap<FlowId, Box<Flow>>,
    by_client: HashMap<End, Vec<FlowId>>,
    by_first_seq: BTreeMap<u32, FlowId>,
    /// Those that were reported before they had a port.
    unbound: BTreeSet<FlowId>,
    open: HashMap<Namespace, BTreeSet<FlowId>>,
    finished: BTreeSet<FlowId>,
    /// Those of them that worked.
    worked: BTreeSet<FlowId>,
    /// Those that the next tick must look at.
    pub awake: BTreeSet<FlowId>,
    next: FlowId,
}

impl Flows {
    /// `None` if there is no room.
    pub fn insert(&mut self, flow: Flow) -> Option<FlowId> {
        if self
            .open
            .get(&flow.history.place().namespace)
            .is_some_and(|open| open.len() >= MAX_OPEN_PER_NAMESPACE)
        {
            return None;
        }
        while self.worked.len() > MAX_WORKED
            && let Some(oldest) = self.worked.pop_first()
        {
            self.remove(oldest);
        }
        if self.all.len() >= MAX_FLOWS {
            let oldest = *self.finished.first()?;
            self.remove(oldest);
        }
        self.next += 1;
        let (id, client) = (self.next, flow.history.tuple.source);
        self.open.entry(flow.history.place().namespace).or_default().insert(id);
        self.by_first_seq.extend(flow.first_seq.map(|seq| (seq, id)));
        self.unbound.extend(
            (flow.first_seq.is_none()
                && flow.is_whole()
                && flow.history.protocol == Protocol::Tcp
                && flow.rejection.is_none())
            .then_some(id),
        );
        self.all.insert(id, Box::new(flow));
        self.alias(id, client);
        self.awake.insert(id);
        Some(id)
    }

    /// If there is no room for another flow in `namespace`: an old one that merely stays open.
    pub fn idlest_if_full(&self, namespace: Namespace) -> Option<FlowId> {
        const MOST_CONSIDERED: usize = 64;
        let crowded = match self.open.get(&namespace).filter(|open| open.len() >= MAX_OPEN_PER_NAMESPACE) {
            None if self.all.len() >= MAX_FLOWS && self.finished.is_empty() => {
                self.open.iter().max_by_key(|(namespace, open)| (open.len(), **namespace))?.1
            }
            own => own?,
        };
        crowded.iter().take(MOST_CONSIDERED).copied().find(|id| !self.awake.contains(id))
    }

    pub fn of_first_seq(&self, seq: u32) -> Option<FlowId> {
        self.by_first_seq.get(&seq).copied()
    }

    pub fn peek(&self, id: FlowId) -> Option<&Flow> {
        self.all.get(&id).map(Box::as_ref)
    }

    pub fn get(&mut self, id: FlowId) -> Option<&mut Flow> {
        self.all.get_mut(&id).map(Box::as_mut)
    }

    pub fn unfinished(&mut self) -> impl Iterator<Item = (FlowId, &mut Flow)> {
        self.all.iter_mut().filter(|(_, flow)| !flow.is_done()).map(|(id, flow)| (*id, flow.as_mut()))
    }

    pub fn alias(&mut self, id: FlowId, client: SocketAddr) {
        let Some(flow) = self.all.get_mut(&id) else { return };
        if flow.aliases.len() < MAX_ALIASES && !flow.aliases.contains(&client) {
            flow.aliases.push(client);
            for end in ends(flow, client) {
                let ids = self.by_client.entry(end).or_default();
                if ids.len() >= MAX_FLOWS_PER_ALIAS {
                    ids.remove(0);
                }
                ids.push(id);
            }
        }
    }

    /// The flows that have this client end, newest first.
    fn at(&self, end: End) -> impl Iterator<Item = (FlowId, &Flow)> + Clone {
        let ids = self.by_client.get(&end).into_iter().flatten().rev();
        ids.filter_map(|id| Some((*id, self.all.get(id)?.as_ref())))
    }

    /// Gives a flow that lacks them the port and the sequence number of a SYN that was seen in `namespace`.
    /// It is that of `socket`, or else the newest that fits.
    pub fn adopt(
        &mut self,
        namespace: Namespace,
        tuple: Tuple,
        first_seq: u32,
        socket: Option<SocketId>,
    ) -> Option<FlowId> {
        let own = socket.and_then(|socket| self.bind_own(namespace, tuple, socket));
        let id = own.or_else(|| self.bind_newest(namespace, tuple))?;
        self.all.get_mut(&id)?.first_seq = Some(first_seq);
        self.by_first_seq.insert(first_seq, id);
        Some(id)
    }

    /// Gives its port to the flow of `socket`, if that still lacks one.
    pub fn bind_own(&mut self, namespace: Namespace, tuple: Tuple, socket: SocketId) -> Option<FlowId> {
        let (id, _) = self.unbound_like(namespace, tuple).find(|(_, flow)| flow.socket == Some(socket))?;
        self.bind(id, tuple.source.port())
    }

    fn bind_newest(&mut self, namespace: Namespace, tuple: Tuple) -> Option<FlowId> {
        let fitting: Vec<_> =
            self.unbound_like(namespace, tuple).map(|(id, flow)| (id, &flow.history)).collect();
        let (id, history) = *fitting
            .iter()
            .find(|(_, history)| history.tuple.source.ip() == tuple.source.ip())
            .or(fitting.first())?;
        let rivals: Vec<FlowId> =
            fitting.iter().filter(|(_, other)| other.pod != history.pod).map(|(id, _)| *id).collect();
        // Two pods that share an address connected at the same moment, so neither can be named.
        for id in rivals.iter().chain(rivals.first().map(|_| &id)) {
            let history = &mut self.all.get_mut(id)?.history;
            (history.pod, history.process.name) = (None, None);
        }
        self.bind(id, tuple.source.port())
    }

    /// Newest first.
    fn unbound_like(&self, namespace: Namespace, tuple: Tuple) -> impl Iterator<Item = (FlowId, &Flow)> {
        let newest = self.unbound.iter().rev().take(MOST_UNBOUND_CONSIDERED);
        newest.filter_map(|id| Some((*id, self.peek(*id)?))).filter(move |(_, Flow { history, .. })| {
            history.tuple.destination == tuple.destination && history.could_appear_as(namespace, tuple.source)
        })
    }

    fn bind(&mut self, id: FlowId, port: u16) -> Option<FlowId> {
        let flow = self.all.get_mut(&id)?;
        flow.history.tuple.source.set_port(port);
        let client = flow.history.tuple.source;
        self.unbound.remove(&id);
        self.alias(id, client);
        Some(id)
    }

    /// The flow that an ICMP error about a SYN must mean, although SNAT has hidden its source.
    pub fn only_unbound(&self, destination: SocketAddr) -> Option<FlowId> {
        let is_open = |id: &&FlowId| {
            self.all
                .get(id)
                .is_some_and(|flow| !flow.is_done() && flow.history.tuple.destination == destination)
        };
        let mut open = self.unbound.iter().rev().take(MOST_UNBOUND_CONSIDERED).filter(is_open);
        open.next().copied().filter(|_| open.next().is_none())
    }

    /// The first request to a target that is not translated, and its reply, are little past the SYN.
    fn of_first_exchange(&self, packet: &Packet) -> Option<FlowId> {
        const LONGEST_REQUEST: u32 = 4096;
        let (seq, server) =
            (if packet.reply { packet.ack } else { packet.seq }, packet.as_request().destination);
        let mut near = self.by_first_seq.range(seq.saturating_sub(LONGEST_REQUEST)..seq);
        near.rfind(|(_, id)| self.all.get(id).is_some_and(|flow| flow.history.tuple.destination == server))
            .map(|(_, id)| *id)
    }

    /// A query whose source a program has rewritten has no conntrack entry, so only its id and its moment tell its flow.
    pub fn of_rewritten_query(&self, at: Time, packet: &Packet) -> Option<FlowId> {
        const MOST_CONSIDERED: usize = 64;
        const SAME_PACKET: Duration = Duration::from_millis(20);
        let id = packet
            .dns_id()
            .filter(|_| !packet.reply && !packet.own_socket && packet.tracking.entry().is_none())?;
        let is_its = |flow: &Flow| {
            flow.dns_id == Some(id)
                && flow.history.departure.is_none()
                && at.since(flow.last_seen) < SAME_PACKET
        };
        self.all.iter().rev().take(MOST_CONSIDERED).find(|(_, flow)| is_its(flow)).map(|(id, _)| *id)
    }

    pub fn of_socket(&self, namespace: Namespace, tuple: Tuple) -> Option<FlowId> {
        let mut same = self.at((Protocol::Tcp, tuple.source, None));
        same.find(|(_, flow)| flow.history.place().namespace == namespace && flow.history.tuple == tuple)
            .map(|(id, _)| id)
    }

    pub fn of_packet(&self, namespace: Namespace, packet: &Packet) -> Option<FlowId> {
        if let Some(id) = packet.first_seq().and_then(|seq| self.by_first_seq.get(&seq)) {
            return Some(*id);
        }
        if packet.has(Packet::SYN) {
            return None;
        }
        let entry = packet.tracking.entry().filter(|_| packet.wrapper.is_none());
        let tuples = [
            entry.map(|entry| entry.original),
            Some(packet.as_request()),
            entry.map(|entry| entry.reply.reversed()),
        ];
        let by_address = tuples.into_iter().flatten().find_map(|tuple| {
            let fits = |(_, flow): &(FlowId, &Flow)| match packet.protocol {
                _ if packet.own_socket && flow.history.place().namespace != namespace => false,
                // One socket may ask several resolvers with one id.
                Protocol::Udp => !packet.own_socket || flow.has_server(tuple.destination),
                Protocol::Tcp => {
                    flow.has_server(tuple.destination)
                        || (flow.may_have_unseen_server() && flow.stream.may_hold(packet, flow.first_seq))
                }
            };
            // Containers in different pods can have the same address, so the nearer flow wins.
            let mut candidates = self.at((packet.protocol, tuple.source, packet.dns_id())).filter(fits);
            let near =
                candidates.clone().find(|(_, flow)| flow.history.place().attachment_of(namespace).is_some());
            near.or_else(|| candidates.next()).map(|(id, _)| id)
        });
        by_address.or_else(|| self.of_first_exchange(packet))
    }

    pub fn finish(&mut self, id: FlowId) {
        let Some(flow) = self.all.get_mut(&id).filter(|flow| !flow.is_done()) else { return };
        flow.finish();
        self.worked.extend((flow.counted_as == Some(Outcome::Ok)).then_some(id));
        let namespace = flow.history.place().namespace;
        if self.open.get_mut(&namespace).is_some_and(|open| open.remove(&id) && open.is_empty()) {
            self.open.remove(&namespace);
        }
        self.awake.remove(&id);
        self.finished.insert(id);
    }

    pub fn expire(&mut self, now: Time) {
        let is_old =
            |flow: &Flow| now.since(flow.last_seen) > if flow.is_done() { LINGER } else { IDLE_LIMIT };
        let old: Vec<FlowId> = self.all.iter().filter(|(_, flow)| is_old(flow)).map(|(id, _)| *id).collect();
        old.into_iter().for_each(|id| self.remove(id));
    }

    pub fn remove(&mut self, id: FlowId) {
        self.finish(id);
        self.finished.remove(&id);
        self.worked.remove(&id);
        self.unbound.remove(&id);
        let Some(flow) = self.all.remove(&id) else { return };
        if let Some(seq) = flow.first_seq.filter(|seq| self.by_first_seq.get(seq) == Some(&id)) {
            self.by_first_seq.remove(&seq);
        }
        for key in flow.aliases.iter().flat_map(|client| ends(&flow, *client)) {
            if let Some(ids) = self.by_client.get_mut(&key) {
                ids.retain(|other| *other != id);
                if ids.is_empty() {
                    self.by_client.remove(&key);
                }
            }
        }
    }
}

impl Flow {
    fn has_server(&self, server: SocketAddr) -> bool {
        let history = &self.history;
        server == history.tuple.destination
            || history.entries.iter().any(|(_, entry)| entry.reply.source == server)
            || history.stops.iter().any(|stop| stop.packet.as_request().destination == server)
    }

    /// If its handshake was not seen on the wire, neither was its DNAT.
    fn may_have_unseen_server(&self) -> bool {
        !self.is_done()
            && self.history.entries.is_empty()
            && self.history.departure.is_none()
            && self.history.replies().next().is_none()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use probe_model::target::{BuiltIn, Source};

    use super::*;
    use crate::{
        fixtures::{CLUSTER_IP, POD_IP, place_of_pod},
        flows::flow::Seen,
        history::History,
    };

    #[test]
    fn a_flood_that_works_is_forgotten_and_a_failure_is_not() {
        let (mut flows, target) = (Flows::default(), Arc::new(BuiltIn::API.at(CLUSTER_IP, Source::Default)));
        let mut finish = |port: u16, outcome| {
            let tuple = Tuple { source: (POD_IP, port).into(), destination: CLUSTER_IP };
            let history = History::new(target.clone(), Protocol::Tcp, tuple, place_of_pod(), Time(0));
            let id =
                flows.insert(Flow { counted_as: Some(outcome), ..Flow::new(history, Seen::FromItsStart) });
            id.inspect(|id| flows.finish(*id)).unwrap()
        };
        let failure = finish(1, Outcome::Failed);
        (2..20_000).for_each(|port| _ = finish(port, Outcome::Ok));
        assert!(flows.peek(failure).is_some());
        assert_eq!(flows.all.len(), MAX_WORKED + 2);
    }
}
