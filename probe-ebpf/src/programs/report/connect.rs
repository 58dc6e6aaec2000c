//! Reports which process addresses a target.
//!
//! The destination is noted on entry to `connect`, before a socket load balancer can rewrite it.

use aya_ebpf::{helpers::bpf_get_current_pid_tgid, macros::map, maps::LruHashMap};
use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint, TCP, UDP,
    layout::Field,
    records::{Caller, Headers, kind},
    shared::switch,
    watched,
};

use super::ring;
use crate::{
    filter::{clients, quotas, ranges, targets},
    read::{
        config::{is_on, watches_ranges},
        conntrack::Conntrack,
        kernel::{Pointer, Typed, mapped, read_user, with_tcp},
        socket::{self, SocketAddress, endpoint},
        task::{current_task, describe_process, socket_of},
    },
};

const ENETUNREACH: u32 = 101;
const EISCONN: i32 = 106;
const EALREADY: i32 = 114;
const EINPROGRESS: i32 = 115;

#[repr(C)]
#[derive(Clone, Copy)]
struct Dial {
    sock: u64,
    target: Endpoint,
    padding: u32,
}

/// The threads that are inside `connect` to a target and have sent nothing yet. Also, by their
/// address, the sockets whose `connect` was seen to fail.
#[map]
static DIALLING: LruHashMap<u64, Dial> = LruHashMap::with_max_entries(1024, 0);

#[inline(always)]
pub fn entering_syscall(registers: Pointer) {
    let address = read_user(registers.get(Field::RegisterArg1));
    dialling(socket_of(registers.get(Field::RegisterArg0)), &address);
}

/// Clients try IPv6 where there is none, and go on with IPv4, so only the latter must have a route.
#[inline(always)]
fn must_reach_range(end: &Endpoint) -> bool {
    watches_ranges() && end.protocol == u16::from(TCP) && end.address[0] == 0 && ranges::covers(end)
}

#[inline(always)]
pub fn dialling(socket: Pointer, address: &SocketAddress) {
    let may_be_wanted = |end: &Endpoint| targets::may_be_target(end.folded(), end.port) || watches_ranges();
    let Some(mut target) = endpoint(address, 0).filter(may_be_wanted) else { return };
    let sock = socket.follow(Field::SocketSock);
    target.protocol = sock.get(Field::SockProtocol);
    if targets::target(&target) & watched::DIALLED != 0 || must_reach_range(&target) {
        // The map evicts rather than fills, so there is no failure to handle.
        _ = DIALLING.insert(bpf_get_current_pid_tgid(), Dial { sock: sock.0, target, padding: 0 }, 0);
    }
}

#[inline(always)]
fn take_dial() -> Option<Dial> {
    let thread = bpf_get_current_pid_tgid();
    // SAFETY: only this thread writes its entry, and the memory stays valid while we run.
    let dial = *unsafe { DIALLING.get(thread) }?;
    _ = DIALLING.remove(thread);
    Some(dial)
}

/// A range's caller is reported only if its `connect` fails.
#[inline(always)]
fn take_targets_dial() -> Option<Dial> {
    take_dial().filter(|dial| targets::target(&dial.target) & watched::DIALLED != 0)
}

#[inline(always)]
pub fn sending_syn(sock: Pointer) {
    if let Some(dial) = take_targets_dial() {
        connected(sock, &dial.target, sock.get(Field::TcpWriteSeq), 0);
    }
}

/// The socket has neither a port nor a sequence number yet. Userspace takes them from what follows.
#[inline(always)]
pub fn about_to_send_syn(sock: Typed) {
    let dial = if is_on(switch::TRACING | switch::BALANCER) { take_targets_dial() } else { None };
    if dial.is_none() && !targets::may_be_targets(sock) {
        return;
    }
    let (mut local, mut remote) = (Endpoint::zeroed(), Endpoint::zeroed());
    with_tcp(sock, |sock| socket::read_ends(sock, &mut local, &mut remote));
    let sock = sock.opaque();
    if let Some(dial) = dial.filter(|dial| dial.sock == sock.0) {
        connected(sock, &dial.target, 0, 0);
    } else if targets::target(&remote) & watched::DIALLED != 0 {
        connected(sock, &remote, 0, 0);
    }
}

/// A `connect` that found no route passes no tracepoint, but leaves its destination in the socket.
#[inline(always)]
pub fn closing_unconnected(sock: Pointer) {
    let (mut local, mut target) = (Endpoint::zeroed(), Endpoint::zeroed());
    if DIALLING.remove(sock.0).is_ok() {
        return;
    }
    socket::read_ends(sock, &mut local, &mut target);
    // An IPv6 socket has its destination by then, unless that is an IPv4 address.
    if target.address[0] == 0 {
        target.address = mapped(sock.get(Field::SockFlow4));
        target.port = u16::from_be(sock.get(Field::SockFlow4Port));
    } else {
        // Older kernels, such as 6.18, keep no port for it. Port 0 then stands for the target's own.
        target.port = u16::from_be(sock.get(Field::SockFlow6Port));
    }
    let has_source = local.address[0] | local.address[3] != 0;
    if !has_source && (targets::listed(&target) & watched::DIALLED != 0 || must_reach_range(&target)) {
        connected(sock, &target, 0, ENETUNREACH);
    }
}

#[inline(always)]
pub fn returned(status: i32) {
    let Some(dial) = take_dial() else { return };
    let error = status.wrapping_neg();
    let is_udp = dial.target.protocol == u16::from(UDP);
    // A TCP socket that is still here without an error has put off its SYN.
    let is_targets = || targets::target(&dial.target) & watched::DIALLED != 0;
    if (error == 0 && (is_udp || (socket::may_defer_syn(Pointer(dial.sock)) && is_targets())))
        || !matches!(error, 0 | EISCONN | EALREADY | EINPROGRESS)
    {
        connected(Pointer(dial.sock), &dial.target, 0, error as u32);
        if !is_udp && error != 0 {
            _ = DIALLING.insert(dial.sock, dial, 0);
        }
    }
}

#[inline(always)]
fn connected(sock: Pointer, target: &Endpoint, first_seq: u32, error: u32) {
    let (mut local, mut remote) = (Endpoint::zeroed(), Endpoint::zeroed());
    socket::read_ends(sock, &mut local, &mut remote);
    if error == 0 {
        targets::note_balanced(&remote, target);
        if local.protocol == u16::from(UDP) && !quotas::will_follow(&local) {
            return;
        }
        if local.port != 0 {
            clients::remember(&local, first_seq, Conntrack::NONE);
        }
    }
    ring::report(&local, |caller: &mut Caller| {
        let kind = match error {
            0 if first_seq == 0 && local.protocol == u16::from(TCP) && socket::may_defer_syn(sock) => {
                kind::CONNECT_DEFERRED
            }
            0 => kind::CONNECT,
            _ => kind::CONNECT_FAILED,
        };
        ring::stamp(&mut caller.head, kind, sock.follow(Field::SockNet));
        caller.sock = sock.0;
        caller.dialled = *target;
        caller.local = local;
        caller.remote = remote;
        caller.first_seq = first_seq;
        caller.error = error;
        describe_process(caller);
    });
}

/// Names the sender of a datagram. musl's resolver has no `connect`, and some kernels do not show it.
#[inline(always)]
pub fn sending_datagram(sock: Pointer, headers: &Headers) {
    if sock.is_null() {
        return;
    }
    // A datagram that waited for ARP leaves during some other task, which must not be named.
    let (task, net) = (current_task(), sock.follow(Field::SockNet));
    let cgroup = task.follow(Field::TaskCgroups).follow(Field::CgroupsUnified);
    if task.follow(Field::TaskNamespaces).follow(Field::NamespacesNet).0 != net.0
        || sock.follow(Field::SockCgroup).0 != cgroup.0
        || targets::target(&headers.destination) & (watched::DIALLED | watched::BALANCED) == 0
    {
        return;
    }
    ring::report(&headers.source, |caller: &mut Caller| {
        ring::stamp(&mut caller.head, kind::CONNECT, net);
        caller.dialled = *targets::balanced(&headers.destination).unwrap_or(&headers.destination);
        caller.local = headers.source;
        caller.remote = headers.destination;
        describe_process(caller);
    });
}
