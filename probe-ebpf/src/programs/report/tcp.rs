//! Reports how the clients' TCP sockets fare. This needs no per-packet hook.

use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint, TCP,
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
        kernel::Typed,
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
            (_, SYN_SENT) => handshakes::connecting(sock.opaque()),
            (SYN_SENT, ESTABLISHED) => handshakes::established(sock.opaque()),
            (SYN_RECV, ESTABLISHED) if watches_inbound() => arrivals::established(sock.opaque()),
            (SYN_SENT, _) => handshakes::handshake_looks_wrong(sock.opaque()),
            (ESTABLISHED | CLOSE_WAIT, _) if has_stalled(sock.opaque()) => {
                handshakes::stream_looks_wrong(sock.opaque())
            }
            (ESTABLISHED | CLOSE_WAIT, _) => handshakes::closed(sock.opaque()),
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
            handshakes::handshake_looks_wrong(sock.opaque());
        } else if state == ESTABLISHED && sock.get::<u8>(Field::TcpTimeouts) > 0 {
            // The same segment has timed out before.
            handshakes::stream_looks_wrong(sock.opaque());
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
    let (sock, mut local, mut remote) = (sock.opaque(), Endpoint::zeroed(), Endpoint::zeroed());
    read_ends(sock, &mut local, &mut remote);
    if local.protocol != u16::from(TCP) || (targets::target(&remote) == 0 && !clients::is_client(&local)) {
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
