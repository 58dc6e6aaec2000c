//! Turns the ring's records into events. No kernel address or secret gets past this file.

use std::{
    collections::HashMap,
    fs,
    hash::{BuildHasher, RandomState},
    os::unix::fs::MetadataExt,
    sync::Arc,
    time::Duration,
};

use probe_ebpf::{
    CHECK_THREAD,
    records::{self, Head, Headers, fragment, kind, method},
    timing,
};
use probe_model::{
    dataplane::DropNote,
    event::{
        CLUSTER_THREAD, Connect, DropSite, Entry, Event, Fragment, Handshake, IcmpError, Message, Namespace,
        Packet, Point, Process, Protocol, Socket, SocketChange, SocketId, Tracking, What, Wrapper,
    },
    exchange::Input,
    network::Mac,
    time::Time,
};
use probe_netfilter::decode::bytes::from_c;

use super::{
    ends::{address, protocol, tuple},
    requests::{role, stored},
    symbols::Symbols,
    timings,
};
use crate::node::pods::uid_in_cgroup;

const MAX_NAMESPACES: usize = 16_384;
/// The inodes of namespaces start about here. Anything lower was read from a field that held no device.
const LOWEST_NAMESPACE: u32 = 0xefff_0000;

const FREEING: [&str; 4] = ["kfree_skb", "kfree_skb_list", "kfree_skb_reason", "sk_skb_reason_drop"];
const RUNNING_PROGRAMS: [&str; 5] = [
    "__netif_receive_skb_core",
    "sch_handle_ingress",
    "__dev_queue_xmit",
    "sch_handle_egress",
    "netkit_xmit",
];

const TCP_ESTABLISHED: u8 = 1;
const TCP_SYN_SENT: u8 = 2;
const TCP_CLOSE: u8 = 7;
const TCP_CLOSE_WAIT: u8 = 8;
const SHUT_BOTH: u8 = 3;
const ICMP6: u16 = 58;

pub(super) struct Decoder {
    node: Namespace,
    reasons: HashMap<u32, String>,
    symbols: Symbols,
    jiffy: Duration,
    salts: HashMap<u32, u64>,
    /// Its random key hides the address that a socket's id is made from.
    socket_ids: RandomState,
}

fn read<T: bytemuck::Pod>(record: &[u8]) -> Option<T> {
    record.get(..size_of::<T>()).map(bytemuck::pod_read_unaligned)
}

impl Decoder {
    pub(super) fn new(
        node: Namespace,
        reasons: HashMap<u32, String>,
        symbols: Symbols,
        jiffy: Duration,
    ) -> Self {
        Self { node, reasons, symbols, jiffy, salts: HashMap::new(), socket_ids: RandomState::new() }
    }

    pub(super) fn decode(&mut self, record: &[u8], inputs: &mut Vec<Input>) -> Option<()> {
        let head: Head = read(record)?;
        if head.kind == kind::STORED {
            let request = read::<records::Stored>(record)?.request;
            inputs.push(stored(&request, self.node, role(&request), 0));
            return Some(());
        }
        if head.kind == kind::CARRIED {
            inputs.push(Input::Carried(Time(head.nanoseconds)));
            return Some(());
        }
        if head.kind == kind::SLOW {
            let timed: timing::Timed = read(record)?;
            inputs.push(Input::Timed(Box::new(timings::timed(&timed, self.connect(&timed.caller)))));
            return Some(());
        }
        if head.kind == kind::SERVED {
            inputs.push(Input::Served(Box::new(timings::served(&read(record)?))));
            return Some(());
        }
        let mut namespace = Namespace(head.namespace);
        if matches!(head.kind, kind::UPLINK_IN | kind::UPLINK_OUT) {
            namespace = self.node;
        } else if head.namespace < LOWEST_NAMESPACE {
            return None;
        } else if self.is_reused(&head) {
            inputs.push(Input::Replaced(namespace));
        }
        let what = match head.kind {
            kind::TRANSMIT | kind::UPLINK_OUT => What::Packet(self.packet(&read(record)?, Point::Transmit)),
            kind::RECEIVE | kind::UPLINK_IN => What::Packet(self.packet(&read(record)?, Point::Receive)),
            kind::DROP => {
                let dropped: records::Dropped = read(record)?;
                let site = self.site(&dropped);
                What::Packet(self.packet(&dropped.packet, Point::Drop(Arc::new(site))))
            }
            kind::CONNECT | kind::CONNECT_FAILED | kind::CONNECTED | kind::CONNECT_DEFERRED => {
                What::Connect(self.connect(&read(record)?))
            }
            kind::STATE | kind::RETRANSMIT => What::Socket(self.socket(&read(record)?)?),
            _ => return None,
        };
        inputs.push(Input::Event(Event { at: Time(head.nanoseconds), namespace, what }));
        Some(())
    }

    /// The kernel gives a dead namespace's inode to the next new one.
    fn is_reused(&mut self, head: &Head) -> bool {
        if self.salts.len() >= MAX_NAMESPACES {
            self.salts.clear();
        }
        self.salts.insert(head.namespace, head.namespace_salt).is_some_and(|salt| salt != head.namespace_salt)
    }

    fn milliseconds(&self, jiffies: u32) -> u64 {
        self.jiffy.saturating_mul(jiffies).as_millis() as u64
    }

    fn site(&mut self, dropped: &records::Dropped) -> DropSite {
        let is_free = |address: &u64| self.symbols.name(*address).is_some_and(|name| FREEING.contains(&name));
        // Where the compiler split the freeing function in two, as for arm64, it names itself as its caller.
        let caller =
            dropped.stack.iter().skip_while(|address| !is_free(address)).find(|address| !is_free(address));
        let location = caller.copied().filter(|_| is_free(&dropped.location)).unwrap_or(dropped.location);
        self.symbols.learn(location);
        let name = |address: &u64| self.symbols.name(*address).map(str::to_owned);
        let frames = dropped.stack.iter().take_while(|address| **address != 0);
        let reason = self.reasons.get(&(dropped.reason as u32)).cloned();
        let mac = Mac(std::array::from_fn(|index| dropped.frame_destination[index]));
        // Anywhere else, those words may be half of a kernel address.
        let is_by_a_program = match reason.as_deref() {
            Some("NOT_SPECIFIED") | None => {
                self.symbols.name(location).is_some_and(|name| RUNNING_PROGRAMS.contains(&name))
            }
            Some(reason) => reason.starts_with("TC_"),
        };
        DropSite {
            reason: reason.filter(|reason| reason != "NOT_SPECIFIED"),
            location: name(&location),
            callers: frames.map(|address| name(address).unwrap_or_default()).collect(),
            frame_destination: (mac != Mac::default()).then_some(mac),
            note: dropped.control.first_chunk().copied().and_then(DropNote::read).filter(|_| is_by_a_program),
        }
    }

    fn packet(&self, record: &records::Packet, point: Point) -> Packet {
        let has = |flag| record.flags & flag != 0;
        let (headers, [client, dialled, server, translated]) = (&record.headers, &record.entry.ends);
        let own_socket = has(records::OWN_SOCKET) && !has(records::TUNNELLED);
        let is_syn = headers.control as u8 & Packet::SYN != 0;
        let tracking = if matches!(record.head.kind, kind::UPLINK_IN | kind::UPLINK_OUT | kind::RECEIVE) {
            Tracking::Unknown
        } else if has(records::TRACKED) {
            let (original, reply) = (tuple(client, dialled), tuple(server, translated));
            Tracking::Entry(Entry { original, reply, status: record.entry.status })
        } else if has(records::UNTRACKED) {
            Tracking::Untracked
        } else {
            Tracking::Absent
        };
        let message = match record.code {
            rcode if has(records::DNS) => Some(Message::Dns { id: record.dns_id, rcode: rcode as u8 }),
            method::GET => Some(Message::Get),
            method::PUT => Some(Message::Put),
            status @ 100..600 => Some(Message::Status(status)),
            _ => None,
        };
        Packet {
            point,
            protocol: protocol(&headers.source),
            tuple: tuple(&headers.source, &headers.destination),
            reply: has(records::REPLY),
            ttl: headers.ttl as u8,
            seq: headers.seq,
            ack: headers.ack,
            tcp_flags: headers.control as u8,
            length: headers.length,
            payload: headers.length.saturating_sub(headers.header_length),
            device: record.device,
            device_name: from_c(&record.device_name),
            ingress: record.ingress,
            routed_to: record.routed_to,
            mark: record.mark,
            tracking,
            wrapper: has(records::TUNNELLED | records::QUOTED)
                .then(|| wrapper(&record.outer, has(records::QUOTED))),
            message,
            token: has(records::TOKEN | records::NO_TOKEN).then(|| has(records::TOKEN)),
            own_socket,
            socket: (own_socket && is_syn).then(|| self.socket_id(record.sock)),
            keepalive: has(records::KEEPALIVE),
            idle_ms: self.milliseconds(record.idle_jiffies),
            busy: has(records::BUSY),
            unfollowed: has(records::UNFOLLOWED),
            by_check: false,
            fragment: (headers.fragment != 0).then_some(Fragment {
                offset: (headers.fragment & fragment::OFFSET) as u16,
                is_last: headers.fragment & fragment::MORE == 0,
            }),
        }
    }

    fn socket_id(&self, sock: u32) -> SocketId {
        SocketId(self.socket_ids.hash_one(sock) as u32)
    }

    fn connect(&self, record: &records::Caller) -> Connect {
        let is_ours = |thread: &str| from_c(&record.thread) == thread && is_probe(record.process_id);
        let is_check = is_ours(CHECK_THREAD);
        let protocol = protocol(&record.dialled);
        Connect {
            protocol,
            dialled: address(&record.dialled),
            tuple: tuple(&record.local, &record.remote),
            first_seq: (record.first_seq != 0).then_some(record.first_seq),
            socket: (record.first_seq == 0 && protocol == Protocol::Tcp)
                .then(|| self.socket_id(record.sock as u32)),
            error: (record.error != 0).then_some(record.error as i32),
            handshake: match record.head.kind {
                kind::CONNECTED if record.first_seq != 0 => Handshake::Counted,
                kind::CONNECTED => Handshake::Over,
                kind::CONNECT_DEFERRED => Handshake::Deferred,
                _ => Handshake::Begins,
            },
            process: Process {
                name: Some(from_c(&record.process)).filter(|name| !(is_check || name.is_empty())),
                pod_uid: uid_in_cgroup(&from_c(&record.cgroup)),
                is_check,
                is_probe: is_ours(CLUSTER_THREAD),
            },
        }
    }

    fn socket(&self, record: &records::Socket) -> Option<Socket> {
        let change = match record.new_state {
            _ if record.head.kind == kind::RETRANSMIT => SocketChange::Retransmitted,
            TCP_ESTABLISHED => SocketChange::Established,
            TCP_CLOSE_WAIT => SocketChange::PeerClosed,
            TCP_CLOSE => SocketChange::Closed,
            _ if record.shutdown == SHUT_BOTH => SocketChange::Closed,
            // A client that shut down only its sending side still waits for the answer.
            _ => return None,
        };
        Some(Socket {
            id: Some(self.socket_id(record.sock as u32)),
            change,
            tuple: tuple(&record.local, &record.remote),
            error: (record.error != 0).then_some(record.error.into()),
            held_back: Some(record.held_back).filter(|bytes| *bytes > 0),
            was_connecting: record.old_state == TCP_SYN_SENT,
            was_open: matches!(record.old_state, TCP_ESTABLISHED | TCP_CLOSE_WAIT),
            has_sent: record.bytes_sent > 0,
            has_received: record.bytes_received > 1,
            unacked: record.unacked,
            send_next: record.send_next,
            receive_next: record.receive_next,
            out_of_order: record.out_of_order != 0,
            idle_ms: self.milliseconds(record.idle_jiffies),
        })
    }
}

/// Whether the process runs this very program. Any thread can take the names that ours have.
fn is_probe(process: u32) -> bool {
    let program = |process: &str| {
        fs::metadata(format!("/proc/{process}/exe")).map(|file| (file.dev(), file.ino())).ok()
    };
    process == std::process::id()
        || program(&process.to_string()).is_some_and(|theirs| Some(theirs) == program("self"))
}

fn wrapper(outer: &Headers, quoted: bool) -> Wrapper {
    let mut ends = tuple(&outer.source, &outer.destination);
    if !quoted {
        if outer.source.protocol != u16::from(probe_ebpf::UDP) {
            ends.source.set_port(0);
            ends.destination.set_port(0);
        }
        return Wrapper::Tunnel(ends);
    }
    let error = match (outer.source.protocol == ICMP6, outer.control.to_be_bytes()) {
        (false, [3, 4]) | (true, [2, _]) => IcmpError::TooBig,
        (false, [11, _]) | (true, [3, _]) => IcmpError::TimeExceeded,
        (false, [3, 2 | 3 | 9 | 10 | 13]) | (true, [1, 1 | 4 | 5]) => IcmpError::Refused,
        _ => IcmpError::Unreachable,
    };
    Wrapper::Icmp { from: ends.source.ip(), error }
}
