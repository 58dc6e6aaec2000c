//! Reports how the clients' TCP sockets fare. This needs no per-packet hook.

use aya_ebpf::helpers::generated::bpf_jiffies64;
use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint, PortUse, TCP,
    layout::{ABSENT, Field},
    records::{self, Packet, Socket, kind},
};

use crate::{
    filter,
    kernel::{AF_INET6, Pointer, Typed, layout, mapped},
    ranges, ring,
};

const ESTABLISHED: u8 = 1;
pub const SYN_SENT: u8 = 2;
const SYN_RECV: u8 = 3;
const CLOSE: u8 = 7;
const CLOSE_WAIT: u8 = 8;
const LAST_ACK: u8 = 9;
const LISTEN: u8 = 10;

#[inline(never)]
pub fn read_ends(sock: Pointer, local: &mut Endpoint, remote: &mut Endpoint) {
    local.protocol = sock.get(Field::SockProtocol);
    local.port = u16::from_be(sock.get(Field::SockLocalPort));
    remote.protocol = local.protocol;
    remote.port = u16::from_be(sock.get(Field::SockRemotePort));
    sock.at(Field::SockRemote6).read_into(&mut remote.address);
    // An IPv6 socket that speaks IPv4 gets its mapped source address only after the SYN has left.
    let speaks_ipv4 = remote.address[0] | remote.address[1] == 0 && remote.address[2] == mapped(0)[2];
    if sock.get::<u16>(Field::SockFamily) == AF_INET6 && !speaks_ipv4 {
        sock.at(Field::SockLocal6).read_into(&mut local.address);
    } else {
        local.address = mapped(sock.get(Field::SockLocal4));
        remote.address = mapped(sock.get(Field::SockRemote4));
    }
}

#[inline(always)]
fn idle_jiffies(sock: Pointer) -> u32 {
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_jiffies64() } as u32;
    now.wrapping_sub(sock.get(Field::TcpLastAck)).min(now.wrapping_sub(sock.get(Field::TcpLastData)))
}

/// Whether it lacks a part of the answer, or all of it, and has heard nothing for longer than a loss takes to repair.
#[inline(never)]
fn has_waited_in_vain(sock: Pointer) -> bool {
    let is_unanswered =
        sock.get::<u64>(Field::TcpBytesSent) > 0 && sock.get::<u64>(Field::TcpBytesReceived) <= 1;
    (is_unanswered || !sock.follow(Field::TcpOutOfOrder).is_null())
        && idle_jiffies(sock) >= layout(Field::StallJiffies)
}

/// Under `TCP_FASTOPEN_CONNECT` with a cookie, the SYN leaves only with the first write.
#[inline(always)]
pub fn may_defer_syn(sock: Pointer) -> bool {
    let bit = layout(Field::TcpFastOpenConnect);
    bit != ABSENT && sock.plus(bit / 8).read::<u8>() >> (bit % 8) & 1 != 0
}

/// Adds what only the sending socket knows about a request.
#[inline(always)]
pub fn describe_sender(sock: Pointer, packet: &mut Packet) {
    let is_tcp = packet.headers.source.protocol == u16::from(TCP);
    let state = sock.get::<u8>(Field::SockState);
    if !is_tcp || matches!(state, ESTABLISHED | SYN_SENT) {
        packet.flags |= records::OWN_SOCKET;
        packet.sock = sock.0 as u32;
    }
    if is_tcp && state == ESTABLISHED {
        packet.idle_jiffies = idle_jiffies(sock);
        if packet.headers.seq.wrapping_add(1) == sock.get::<u32>(Field::TcpUnacked) {
            packet.flags |= records::KEEPALIVE;
        }
    }
}

#[inline(always)]
pub fn state_changed(sock: Typed, old: u32, new: u32) {
    if ranges::are_watched() {
        match (old as u8, new as u8) {
            (_, SYN_SENT) => ranges::connecting(sock.opaque()),
            (SYN_SENT, ESTABLISHED) => ranges::established(sock.opaque()),
            (SYN_SENT, _) => ranges::handshake_looks_wrong(sock.opaque()),
            (ESTABLISHED | CLOSE_WAIT, _) if has_waited_in_vain(sock.opaque()) => {
                ranges::stream_looks_wrong(sock.opaque())
            }
            (ESTABLISHED | CLOSE_WAIT, _) => ranges::closed(sock.opaque()),
            _ => {}
        }
    }
    if !matches!(old as u8, CLOSE | LISTEN | SYN_RECV | LAST_ACK) {
        report(sock, kind::STATE, old as u8, new as u8);
    }
}

#[inline(always)]
pub fn retransmitted(sock: Typed) {
    let state = sock.load(Field::SockState);
    if ranges::are_watched() {
        if state == SYN_SENT {
            ranges::handshake_looks_wrong(sock.opaque());
        } else if state == ESTABLISHED && sock.get::<u8>(Field::TcpTimeouts) > 0 {
            // The same segment has timed out before.
            ranges::stream_looks_wrong(sock.opaque());
        }
    }
    if state != SYN_SENT {
        report(sock, kind::RETRANSMIT, state, state);
    }
}

/// False is certain, and takes no helper call.
#[inline(always)]
pub fn may_be_targets(sock: Typed) -> bool {
    let port = u16::from_be(sock.load(Field::SockRemotePort));
    filter::port_has(port, PortUse::TARGET)
        && (sock.load::<u16>(Field::SockFamily) == AF_INET6
            || filter::may_be_target(sock.load(Field::SockRemote4), port))
}

#[inline(always)]
fn report(sock: Typed, kind: u32, old_state: u8, new_state: u8) {
    let may_be_followed =
        || ranges::are_watched() && filter::port_had_client(u16::from_be(sock.get(Field::SockLocalPort)));
    if !may_be_targets(sock) && !may_be_followed() {
        return;
    }
    let (sock, mut local, mut remote) = (sock.opaque(), Endpoint::zeroed(), Endpoint::zeroed());
    read_ends(sock, &mut local, &mut remote);
    if local.protocol != u16::from(TCP) || (filter::target(&remote) == 0 && !filter::is_client(&local)) {
        return;
    }
    ring::report(&local, |socket: &mut Socket| {
        ring::stamp(&mut socket.head, kind, sock.follow(Field::SockNet));
        socket.sock = sock.0;
        socket.local = local;
        socket.remote = remote;
        socket.bytes_sent = sock.get(Field::TcpBytesSent);
        socket.bytes_received = sock.get(Field::TcpBytesReceived);
        socket.unacked = sock.get(Field::TcpUnacked);
        socket.send_next = sock.get(Field::TcpSendNext);
        socket.receive_next = sock.get(Field::TcpReceiveNext);
        socket.error = sock.get(Field::SockError);
        socket.idle_jiffies = idle_jiffies(sock);
        socket.old_state = old_state;
        socket.new_state = new_state;
        socket.shutdown = sock.get(Field::SockShutdown);
        socket.out_of_order = u8::from(!sock.follow(Field::TcpOutOfOrder).is_null());
    });
}
