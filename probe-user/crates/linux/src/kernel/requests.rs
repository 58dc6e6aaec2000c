//! Takes from the kernel the requests that have waited too long.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, Result};
use aya::{
    Ebpf,
    maps::{Array, MapData},
};
use probe_ebpf::requests::{self, Request};
use probe_model::{
    event::{
        Entry, Event, Fate, Kept, Message, Namespace, Packet, Protocol, Role, Tracking, Tuple, What, Wrapper,
    },
    exchange::Input,
    time::Time,
};

use super::{
    board::Board,
    counters::Counters,
    ends::{address, protocol, tuple},
};

/// A SYN's slot is read when it is first retransmitted. One that is older had no socket here.
const SYN_KEPT_FOR: Duration = Duration::from_secs(3);

pub struct Requests {
    board: Arc<Board>,
    node: Namespace,
    slots: Array<MapData, [u8; size_of::<Request>()]>,
    counters: Counters,
}

impl Requests {
    pub fn new(ebpf: &mut Ebpf, board: Arc<Board>, node: Namespace) -> Result<Self> {
        let slots = ebpf.take_map("REQUESTS").context("no REQUESTS map")?.try_into()?;
        Ok(Self { board, node, slots, counters: Counters::new(ebpf)? })
    }

    /// Takes the queries that failed, and those that have waited for `hold`: or for `timeout`, if they are onward.
    pub fn sweep(&mut self, now: Time, timeout: Duration, hold: Duration, inputs: &mut Vec<Input>) {
        self.counters.read(&self.board, now, inputs);
        let mut alike = BTreeMap::new();
        for (index, slot) in self.board.waiting_since.iter().enumerate() {
            let since = slot.load(Relaxed);
            let waited = now.since(Time(since));
            if since == 0 || waited < timeout {
                continue;
            }
            let Ok(bytes) = self.slots.get(&(index as u32), 0) else { continue };
            let request: Request = bytemuck::pod_read_unaligned(&bytes);
            let is_query = protocol(&request.client) == Protocol::Udp;
            let patience = match () {
                () if !is_query => SYN_KEPT_FOR,
                () if request.flags & requests::ONWARD != 0 => timeout,
                () => hold,
            };
            let is_taken = waited >= patience && slot.compare_exchange(since, 0, Relaxed, Relaxed).is_ok();
            if is_taken && is_query && request.flags & requests::FOREIGN == 0 {
                let Tuple { source, destination } = tuple(&request.client, &request.way.dialled);
                let key =
                    (source.ip(), destination, address(&request.way.endpoint), request.flags, request.rcode);
                let (latest, count) = alike.entry(key).or_insert((request, 0));
                (*latest, *count) =
                    (if request.started > latest.started { request } else { *latest }, *count + 1);
            }
        }
        inputs.extend(alike.into_values().map(|(request, count)| kept(&request, self.node, count)));
    }
}

pub fn kept(request: &Request, node: Namespace, count: u64) -> Input {
    let has = |flag| request.flags & flag != 0;
    let (original, on_wire) =
        (tuple(&request.client, &request.way.dialled), tuple(&request.source, &request.way.endpoint));
    let mut packet = Packet {
        device: request.device,
        mark: request.mark,
        ..Packet::bare(protocol(&request.client), on_wire)
    };
    match packet.protocol {
        Protocol::Tcp => packet.seq = request.key,
        Protocol::Udp => packet.message = Some(Message::Dns { id: (request.key >> 16) as u16, rcode: 0 }),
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
        () => Fate::Silent,
    };
    let role = match () {
        () if has(requests::ONWARD) => Role::Onward,
        () if has(requests::FOLLOWED) => Role::Followed,
        () => Role::Unfollowed,
    };
    let seen_at_socket = request.namespace != 0;
    Input::Event(Event {
        at: Time(request.started),
        namespace: if seen_at_socket { Namespace(request.namespace) } else { node },
        what: What::Kept(Kept { tuple: original, packet, seen_at_socket, fate, role, count }),
    })
}
