//! Reads a socket's addresses and its TCP state.

use aya_ebpf::helpers::generated::bpf_jiffies64;
use probe_ebpf::{
    Endpoint, TCP,
    layout::{ABSENT, Field},
    records::{self, Packet},
};

use super::kernel::{AF_INET, AF_INET6, Pointer, TcpSocket, layout, mapped};

pub const ESTABLISHED: u8 = 1;
pub const SYN_SENT: u8 = 2;
pub const SYN_RECV: u8 = 3;
pub const CLOSE: u8 = 7;
pub const CLOSE_WAIT: u8 = 8;
pub const LAST_ACK: u8 = 9;
pub const LISTEN: u8 = 10;

/// The start of a `sockaddr_in` or `sockaddr_in6`.
pub type SocketAddress = [u32; 6];

#[inline(always)]
pub fn endpoint(address: &SocketAddress, protocol: u16) -> Option<Endpoint> {
    let [family, port]: [u16; 2] = bytemuck::must_cast(address[0]);
    let address = match family {
        AF_INET => mapped(address[1]),
        AF_INET6 => [address[2], address[3], address[4], address[5]],
        _ => return None,
    };
    Some(Endpoint { address, port: u16::from_be(port), protocol })
}

#[inline(never)]
pub fn read_ends(sock: impl TcpSocket, local: &mut Endpoint, remote: &mut Endpoint) {
    local.protocol = sock.field(Field::SockProtocol);
    local.port = u16::from_be(sock.field(Field::SockLocalPort));
    remote.protocol = local.protocol;
    remote.port = u16::from_be(sock.field(Field::SockRemotePort));
    remote.address = sock.field(Field::SockRemote6);
    // An IPv6 socket that speaks IPv4 gets its mapped source address only after the SYN has left.
    let speaks_ipv4 = remote.address[0] | remote.address[1] == 0 && remote.address[2] == mapped(0)[2];
    if sock.field::<u16>(Field::SockFamily) == AF_INET6 && !speaks_ipv4 {
        local.address = sock.field(Field::SockLocal6);
    } else {
        local.address = mapped(sock.field(Field::SockLocal4));
        remote.address = mapped(sock.field(Field::SockRemote4));
    }
}

#[inline(always)]
pub fn idle_jiffies(sock: impl TcpSocket) -> u32 {
    // SAFETY: the helper takes no arguments.
    let now = unsafe { bpf_jiffies64() } as u32;
    now.wrapping_sub(sock.field(Field::TcpLastAck)).min(now.wrapping_sub(sock.field(Field::TcpLastData)))
}

/// Whether it lacks a part of the answer, or all of it, and has heard nothing for longer than a loss takes to repair.
#[inline(never)]
pub fn has_stalled(sock: impl TcpSocket) -> bool {
    let is_unanswered =
        sock.field::<u64>(Field::TcpBytesSent) > 0 && sock.field::<u64>(Field::TcpBytesReceived) <= 1;
    (is_unanswered || sock.has_hole()) && idle_jiffies(sock) >= layout(Field::StallJiffies)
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

/// The initial sequence number of a socket that is in its handshake. Under Fast Open, the SYN may have had data.
#[inline(always)]
pub fn first_seq(sock: impl TcpSocket) -> u32 {
    let data: u64 = sock.field(Field::TcpBytesSent);
    sock.field::<u32>(Field::TcpSendNext).wrapping_sub(1).wrapping_sub(data as u32)
}
