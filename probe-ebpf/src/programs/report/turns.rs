//! Times each request of a client's TCP connection, from its first byte to the answer's.
//!
//! Whenever a segment comes in or a timer resends one, the socket's state tells what the client has waited for since
//! the last time. So nothing hooks the packets that it sends.

use aya_ebpf::{macros::map, maps::HashMap};
use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint, PortUse,
    layout::Field,
    timing::{ASKED, HANDSHAKE, Timed, stage},
    watched,
};

use super::{
    budgets::{self, micros, shift},
    lookups, queues, ring, servers,
};
use crate::{
    filter::{ranges::range_of, targets},
    read::{
        config::{port_has, watches_ranges},
        kernel::{Pointer, Tcp, TcpSocket, Typed, has_direct_reads, now, read_directly, with_tcp},
        socket::{self, ESTABLISHED, SYN_RECV, SYN_SENT},
        task,
        verifier::{barrier, clear, set},
    },
};

/// In microseconds: how long a server may put off its acknowledgement, alone or to send it with the answer.
const DELAYED_ACK: u32 = 50_000;
const ACK_WITH_ANSWER: u32 = 200_000;
/// A bit for each size that HTTP/2's own frames have, in the clear and in TLS. Those ask for nothing.
const CONTROL_FRAMES: u64 = {
    let plain = 1 << 9 | 1 << 13 | 1 << 17 | 1 << 22 | 1 << 26 | 1 << 30;
    plain | plain << 22 | plain << 29
};

/// By the address of the client's socket. The loader sets the size.
#[map]
static TIMED: HashMap<u64, Timed> = HashMap::with_max_entries(1, 0);
static EMPTY: Timed = bytemuck::zeroed();

#[inline(always)]
fn may_be_timed(sock: Typed) -> bool {
    watches_ranges() || targets::may_be_targets(sock)
}

#[inline(always)]
fn known(sock: Tcp) -> Option<&'static mut Timed> {
    // SAFETY: map values stay valid while we run, and a socket's hooks run under its lock.
    let timed = unsafe { &mut *TIMED.get_ptr_mut(sock.key())? };
    // The kernel may have skipped the hook that would have removed a former socket's.
    (timed.caller.remote.port == u16::from_be(sock.field(Field::SockRemotePort))).then_some(timed)
}

/// A socket to a range is timed only from its `connect`, since later nothing tells it from a server's.
#[inline(never)]
fn add(sock: Tcp, is_connecting: bool) {
    let (mut local, mut remote) = (Endpoint::zeroed(), Endpoint::zeroed());
    socket::read_ends(sock, &mut local, &mut remote);
    let is_target = targets::target(&remote) & (watched::DIALLED | watched::BALANCED) != 0;
    let range = if watches_ranges() && is_connecting && !is_target { range_of(&remote) } else { None };
    if !is_target && range.is_none() {
        return;
    }
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit the stack")]
    let _ = TIMED.insert(sock.key(), &EMPTY, 0);
    // SAFETY: as in `known`.
    let Some(timed) = TIMED.get_ptr_mut(sock.key()).map(|timed| unsafe { &mut *timed }) else {
        return if is_connecting {
            budgets::note_untimed()
        };
    };
    let caller = &mut timed.caller;
    ring::stamp(&mut caller.head, 0, sock.net());
    (caller.local, caller.remote, timed.key.namespace) = (local, remote, caller.head.namespace);
    set(&mut caller.dialled, targets::balanced(&remote).unwrap_or(&remote));
    set(&mut timed.key.destination.dialled, range.map_or(&caller.dialled, |range| &range.dialled));
    timed.key.destination.endpoint.port = range.map_or(0, |range| range.endpoint.port);
    (timed.started, timed.since) = (caller.head.nanoseconds, caller.head.nanoseconds);
    if !is_connecting {
        let unacked = sock.field(Field::TcpUnacked);
        (timed.quiet_seq, timed.since) = (unacked, 0);
        caller.first_seq = unacked.wrapping_sub(sock.field::<u64>(Field::TcpBytesAcked) as u32);
    }
}

#[inline(always)]
pub fn state_changed(sock: Typed, old: u8, new: u8) {
    match (old, new) {
        (_, SYN_SENT) if may_be_timed(sock) => with_tcp(sock, connecting),
        (SYN_SENT, ESTABLISHED) if may_be_timed(sock) => with_tcp(sock, established),
        (SYN_RECV, ESTABLISHED) if servers::may_serve(sock.load(Field::SockPortNumber)) => {
            with_tcp(sock, servers::established)
        }
        (SYN_SENT | ESTABLISHED, _) if may_be_timed(sock) => {
            with_tcp(sock, |sock| ended(sock, old == ESTABLISHED))
        }
        _ => {}
    }
    // It has lost its port by now.
    if new == socket::CLOSE && servers::may_serve(u16::from_be(sock.get(Field::SockLocalPort))) {
        with_tcp(sock, servers::closed);
    }
}

#[inline(never)]
fn connecting(sock: Tcp) {
    add(sock, true);
    if let Some(timed) = known(sock) {
        timed.flags = HANDSHAKE;
        task::describe_process(&mut timed.caller);
        lookups::carry(timed);
    }
}

#[inline(never)]
fn established(sock: Tcp) {
    let Some(timed) = known(sock) else { return };
    let now = now();
    timed.round_trip = micros(timed.since, now);
    timed.spent[stage::NETWORK] += timed.round_trip;
    timed.caller.first_seq = socket::first_seq(sock);
    timed.caller.local.port = u16::from_be(sock.field(Field::SockLocalPort));
    (timed.since, timed.quiet_seq) = (now, timed.caller.first_seq.wrapping_add(1));
    servers::note_client(timed.caller.first_seq);
}

/// A connection on which nothing was asked has still waited for its handshake.
#[inline(never)]
fn ended(sock: Tcp, was_established: bool) {
    let Some(timed) = known(sock) else { return };
    if was_established && timed.flags == HANDSHAKE && sock.field::<u32>(Field::TcpWriteSeq) == timed.quiet_seq
    {
        finish(timed, sock, now());
    }
    _ = TIMED.remove(sock.key());
}

#[inline(always)]
pub fn retransmitted(sock: Typed, state: u8) {
    if may_be_timed(sock) {
        with_tcp(sock, |sock| resent(sock, state == SYN_SENT));
    }
}

#[inline(never)]
fn resent(sock: Tcp, is_syn: bool) {
    let Some(timed) = known(sock) else { return };
    if is_syn || has_asked(timed, sock) {
        let (from, now) = (if is_syn { timed.since } else { timed.since.max(flight_start(sock)) }, now());
        timed.spent[stage::RESEND] += micros(from, now);
        (timed.since, timed.resends) = (now, timed.resends + 1);
    }
}

/// When the oldest data that is not acknowledged was sent, or earlier.
#[inline(always)]
fn flight_start(sock: Tcp) -> u64 {
    sock.field::<u64>(Field::TcpFlightStart).wrapping_mul(1000)
}

/// Opens a request if the client has written since its last answer.
#[inline(always)]
fn has_asked(timed: &mut Timed, sock: Tcp) -> bool {
    if timed.flags & ASKED == 0 && sock.field::<u32>(Field::TcpWriteSeq) != timed.quiet_seq {
        timed.since = timed.since.max(flight_start(sock));
        (timed.asked, timed.flags) = (timed.since, timed.flags | ASKED);
        if timed.flags & HANDSHAKE == 0 {
            timed.started = timed.since;
        }
    }
    timed.flags & ASKED != 0
}

/// A segment has come for an established socket, which has not taken it in yet.
#[inline(always)]
pub fn receiving(sock: Typed, skb: Typed) {
    let (is_client, is_server) = (may_be_timed(sock), servers::may_serve(sock.load(Field::SockPortNumber)));
    if (is_client || is_server)
        && let Some(sock) = Tcp::of(sock)
    {
        take_segment(sock, skb, is_client, is_server);
    }
}

#[inline(never)]
fn take_segment(sock: Tcp, skb: Typed, is_client: bool, is_server: bool) {
    let header: [u32; 4] = if has_direct_reads() {
        read_directly(skb, Field::SkbData, 0)
    } else {
        Pointer(skb.load(Field::SkbData)).read()
    };
    let [_, seq, ack, control] = header.map(u32::from_be);
    let length = skb.load::<u32>(Field::SkbLength).saturating_sub((control >> 28) * 4);
    let is_next = sock.field::<u32>(Field::TcpReceiveNext).wrapping_sub(seq) < length;
    let timed = || {
        known(sock).or_else(|| {
            let is_target = port_has(u16::from_be(sock.field(Field::SockRemotePort)), PortUse::TARGET);
            is_target.then(|| add(sock, false))?;
            known(sock)
        })
    };
    let Some(timed) = is_client.then(timed).flatten() else {
        return if is_server {
            servers::receiving(sock, is_next)
        };
    };
    let now = now();
    if has_asked(timed, sock) {
        account(timed, sock, now, ack, is_next);
    } else if timed.flags == 0 {
        // What waits in a qdisc now is the rest of the last answer.
        queues::collect(&timed.caller.local, &mut timed.queue);
        timed.queue.micros = 0;
    }
    barrier();
    if is_next && timed.flags != 0 {
        timed.answer_seq = seq;
        finish(timed, sock, now);
    }
}

#[inline(never)]
fn account(timed: &mut Timed, sock: Tcp, now: u64, ack: u32, is_answer: bool) {
    let (unacked, next): (u32, u32) = (sock.field(Field::TcpUnacked), sock.field(Field::TcpSendNext));
    let is_all_sent = sock.field::<u32>(Field::TcpWriteSeq) == next;
    let since = core::mem::replace(&mut timed.since, now);
    if unacked == next {
        let waited = micros(since, now);
        if !is_all_sent {
            let is_closed = sock.field::<u32>(Field::TcpSendWindow) < sock.field(Field::TcpSegmentSize);
            timed.spent[stage::UNREAD] += if is_closed { waited } else { 0 };
        } else if !sock.has_hole() {
            timed.spent[stage::SERVER] += waited;
        } else {
            timed.spent[stage::RESEND] += waited;
        }
        return;
    }
    let size = next.wrapping_sub(unacked);
    if !is_answer && is_all_sent && timed.flags == ASKED && size < 64 && CONTROL_FRAMES >> size & 1 != 0 {
        return rest(timed, sock);
    }
    // A pause before this flight was the client's own.
    let waited = micros(since.max(flight_start(sock)), now);
    timed.spent[stage::NETWORK] += waited;
    // The second word of the first sample.
    timed.round_trip = sock.0.load_beyond(Field::TcpLeastRoundTrips, 4);
    let beyond = waited.saturating_sub(timed.round_trip);
    if ack == next && is_all_sent && beyond < if is_answer { ACK_WITH_ANSWER } else { DELAYED_ACK } {
        shift(timed, stage::NETWORK, stage::SERVER, beyond);
    }
}

#[inline(never)]
fn finish(timed: &mut Timed, sock: Tcp, now: u64) {
    queues::collect(&timed.caller.local, &mut timed.queue);
    if timed.flags & ASKED != 0 {
        servers::explain_wait(timed, now);
    }
    budgets::finish(timed, now);
    timed.since = now;
    rest(timed, sock);
}

#[inline(always)]
fn rest(timed: &mut Timed, sock: Tcp) {
    (timed.flags, timed.quiet_seq, timed.queue.micros) = (0, sock.field(Field::TcpWriteSeq), 0);
    (timed.spent, timed.resends, timed.queries, timed.misses) = ([0; 8], 0, 0, 0);
    clear(&mut timed.served);
}
