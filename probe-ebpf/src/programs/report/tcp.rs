//! Reports how the clients' TCP sockets fare. This needs no per-packet hook.

use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint,
    layout::Field,
    records::{Socket, kind},
};

use super::{arrivals, handshakes, ring, turns};
use crate::{
    filter::{
        clients,
        targets::{self, may_be_targets},
    },
    read::{
        config::{port_had_client, times_requests, watches_inbound, watches_ranges},
        kernel::{Tcp, TcpSocket, Typed, with_tcp},
        socket::{
            CLOSE, CLOSE_WAIT, ESTABLISHED, LAST_ACK, LISTEN, SYN_RECV, SYN_SENT, has_stalled, idle_jiffies,
            read_ends,
        },
    },
};

#[inline(always)]
pub fn state_changed(sock: Typed, old: u32, new: u32) {
    if times_requests() {
        turns::state_changed(sock, old as u8, new as u8);
    }
    if watches_ranges() {
        match (old as u8, new as u8) {
            (_, SYN_SENT) => with_tcp(sock, handshakes::connecting),
            (SYN_SENT, ESTABLISHED) => with_tcp(sock, handshakes::established),
            (SYN_RECV, ESTABLISHED) if watches_inbound() => arrivals::established(sock.opaque()),
            (SYN_SENT, _) => with_tcp(sock, handshakes::handshake_looks_wrong),
            (ESTABLISHED | CLOSE_WAIT, _) => with_tcp(sock, |sock| {
                if has_stalled(sock) {
                    handshakes::stream_looks_wrong(sock)
                } else {
                    handshakes::closed(sock)
                }
            }),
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
    if times_requests() {
        turns::retransmitted(sock, state);
    }
    if watches_ranges() {
        if state == SYN_SENT {
            with_tcp(sock, handshakes::handshake_looks_wrong);
        } else if state == ESTABLISHED && sock.get::<u8>(Field::TcpTimeouts) > 0 {
            // The same segment has timed out before.
            with_tcp(sock, handshakes::stream_looks_wrong);
        }
    }
    if state != SYN_SENT {
        report(sock, kind::RETRANSMIT, state, state);
    }
}

#[inline(always)]
fn report(sock: Typed, kind: u32, old_state: u8, new_state: u8) {
    let may_be_followed =
        || watches_ranges() && port_had_client(u16::from_be(sock.get(Field::SockLocalPort)));
    if !may_be_targets(sock) && !may_be_followed() {
        return;
    }
    let Some(sock) = Tcp::of(sock) else { return };
    let (mut local, mut remote) = (Endpoint::zeroed(), Endpoint::zeroed());
    read_ends(sock, &mut local, &mut remote);
    if targets::target(&remote) == 0 && !clients::is_client(&local) {
        return;
    }
    ring::report(&local, |socket: &mut Socket| {
        ring::stamp(&mut socket.head, kind, sock.net());
        socket.sock = sock.key();
        socket.local = local;
        socket.remote = remote;
        socket.bytes_sent = sock.field(Field::TcpBytesSent);
        socket.bytes_received = sock.field(Field::TcpBytesReceived);
        socket.unacked = sock.field(Field::TcpUnacked);
        socket.send_next = sock.field(Field::TcpSendNext);
        socket.receive_next = sock.field(Field::TcpReceiveNext);
        socket.error = sock.field::<u32>(Field::SockError) as u16;
        let unsent = sock.field::<u32>(Field::TcpWriteSeq).wrapping_sub(socket.send_next);
        let is_closed = sock.field::<u32>(Field::TcpSendWindow) == 0;
        socket.held_back = if is_closed { unsent.min(u16::MAX.into()) as u16 } else { 0 };
        socket.idle_jiffies = idle_jiffies(sock);
        socket.old_state = old_state;
        socket.new_state = new_state;
        socket.shutdown = sock.field(Field::SockShutdown);
        socket.out_of_order = u8::from(sock.has_hole());
    });
}
