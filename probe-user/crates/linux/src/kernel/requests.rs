//! Takes from the kernel the requests that have waited too long.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use probe_ebpf::requests::{self, HANDED_OVER, OVERDUE, Request};
use probe_model::{
    event::{
        Entry, Event, Fate, Message, Namespace, Packet, Protocol, Role, Stored, Tracking, Tuple, What,
        Wrapper,
    },
    exchange::{Input, LONGEST_DNS_WAIT},
    time::Time,
};

use super::{
    counters::Counters,
    ends::{address, protocol, tuple},
    shared::SharedMemory,
};

/// A SYN's slot is read when it is first retransmitted. One that is older had no socket here.
const SYN_KEPT_FOR: Duration = Duration::from_secs(3);
/// So many silent queries keep their slots in case of a late answer. The other slots are for new queries.
const MAX_OVERDUE: usize = requests::SLOTS as usize / 4;

pub struct Requests {
    shared: Arc<SharedMemory>,
    node: Namespace,
    slots: Array<MapData, [u8; size_of::<Request>()]>,
    counters: Counters,
    /// By slot: when the query was sent that has been reported as silent.
    overdue: HashMap<usize, Time>,
}

impl Requests {
    pub fn new(ebpf: &mut Ebpf, shared: Arc<SharedMemory>, node: Namespace) -> Result<Self> {
        let slots = ebpf.take_map("REQUESTS").context("no REQUESTS map")?.try_into()?;
        Ok(Self { shared, node, slots, counters: Counters::new(ebpf)?, overdue: HashMap::new() })
    }

    /// Reports the queries that failed, and those that have waited for `hold`: or for `timeout`, if they are onward.
    /// A silent one is counted only when no client would wait for it any longer.
    pub fn sweep(&mut self, now: Time, timeout: Duration, hold: Duration, inputs: &mut Vec<Input>) {
        self.counters.read(&self.shared, now, inputs);
        let mut alike = BTreeMap::new();
        let mut report = |request: Request, role: Role| {
            let Tuple { source, destination } = tuple(&request.client, &request.destination.dialled);
            let own = (role == Role::Late).then_some(request.key);
            let key = (
                role,
                source.ip(),
                destination,
                address(&request.destination.endpoint),
                request.flags,
                request.rcode,
                own,
            );
            let (latest, count) = alike.entry(key).or_insert((request, 0));
            (*latest, *count) =
                (if request.started > latest.started { request } else { *latest }, *count + 1);
        };
        // A drop frees its slot without telling userspace.
        self.overdue.retain(|index, _| {
            matches!(self.shared.waiting_since[*index].load(Relaxed), OVERDUE | HANDED_OVER)
        });
        for (index, slot) in self.shared.waiting_since.iter().enumerate() {
            let since = slot.load(Relaxed);
            let waited = now
                .since(self.overdue.get(&index).copied().filter(|_| since == OVERDUE).unwrap_or(Time(since)));
            if since == 0 || waited < if since == OVERDUE { LONGEST_DNS_WAIT } else { timeout } {
                continue;
            }
            let Ok(bytes) = self.slots.get(&(index as u32), 0) else { continue };
            let request: Request = bytemuck::pod_read_unaligned(&bytes);
            let has = |flags| request.flags & flags != 0;
            let is_query = protocol(&request.client) == Protocol::Udp;
            let patience = match () {
                () if !is_query => SYN_KEPT_FOR,
                () if has(requests::ONWARD) => timeout,
                () => hold,
            };
            let is_silent = is_query
                && !has(requests::ONWARD | requests::FOREIGN | requests::ANSWERED | requests::DROPPED);
            let stays = is_silent && waited < LONGEST_DNS_WAIT && self.overdue.len() < MAX_OVERDUE;
            if waited < patience
                || slot.compare_exchange(since, if stays { OVERDUE } else { 0 }, Relaxed, Relaxed).is_err()
            {
                continue;
            }
            let was_overdue = self.overdue.remove(&index) == Some(Time(request.started));
            self.overdue.extend(stays.then_some((index, Time(request.started))));
            match role(&request) {
                _ if !is_query || has(requests::FOREIGN) => {}
                Role::Unfollowed if was_overdue && has(requests::ANSWERED) && !has(requests::RESENT) => {
                    report(request, Role::Late)
                }
                role @ (Role::Unfollowed | Role::Onward) if !was_overdue => report(request, role),
                _ => {}
            }
            // What answered a query that was sent again did not answer the first.
            if (is_silent && !stays) || (was_overdue && has(requests::RESENT)) {
                report(Request { flags: request.flags & !requests::ANSWERED, ..request }, Role::Known);
            }
        }
        inputs.extend(
            alike.into_iter().map(|((role, ..), (request, count))| stored(&request, self.node, role, count)),
        );
    }
}

pub fn role(request: &Request) -> Role {
    match request.flags {
        flags if flags & requests::INBOUND != 0 => Role::Inbound,
        flags if flags & requests::ONWARD != 0 => Role::Onward,
        flags if flags & requests::FOLLOWED != 0 => Role::Known,
        _ => Role::Unfollowed,
    }
}

pub fn stored(request: &Request, node: Namespace, role: Role, count: u64) -> Input {
    let has = |flag| request.flags & flag != 0;
    let (original, on_wire) = (
        tuple(&request.client, &request.destination.dialled),
        tuple(&request.source, &request.destination.endpoint),
    );
    let mut packet = Packet {
        device: request.device,
        mark: request.mark,
        ..Packet::bare(protocol(&request.client), on_wire)
    };
    match packet.protocol {
        Protocol::Tcp => packet.seq = request.key,
        Protocol::Udp => packet.message = Some(Message::Dns { id: (request.key >> 16) as u16, rcode: 0 }),
    }
    if role == Role::Inbound {
        (packet.ingress, packet.ttl) = (request.arrived_by, request.arrived_ttl as u8);
    }
    if request.status != 0 {
        packet.tracking =
            Tracking::Entry(Entry { original, reply: on_wire.reversed(), status: request.status });
    }
    if let [source, destination] = &request.outer
        && source.protocol != 0
    {
        let port = |end: SocketAddr| {
            if source.protocol == u16::from(probe_ebpf::UDP) { end } else { (end.ip(), 0).into() }
        };
        packet.wrapper = Some(Wrapper::Tunnel(Tuple {
            source: port(address(source)),
            destination: port(address(destination)),
        }));
    }
    let fate = match () {
        () if has(requests::DROPPED) => Fate::Dropped,
        () if has(requests::ANSWERED) => Fate::Answered(request.rcode as u8),
        () if has(requests::PARTIAL) => Fate::Partial,
        () => Fate::Silent,
    };
    let seen_at_socket = request.namespace != 0;
    Input::Event(Event {
        at: Time(request.started),
        namespace: if seen_at_socket { Namespace(request.namespace) } else { node },
        what: What::Stored(Stored { tuple: original, packet, seen_at_socket, fate, role, count }),
    })
}
