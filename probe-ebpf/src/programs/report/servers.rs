//! Notes when a server on this kernel accepts a timed connection, and when it reads.
//!
//! The client's initial sequence number joins the two sockets, whatever NAT lies between them.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{Array, HashMap},
};
use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint, PortUse,
    layout::Field,
    records::kind,
    timing::{Served, Timed, stage},
    watched,
};

use super::{
    budgets::{micros, shift},
    ring,
};
use crate::{
    filter::targets,
    read::{
        config::{port_has, watches_ranges},
        kernel::{Pointer, Tcp, TcpSocket, layout, now},
        socket,
        task::current_task,
    },
};

/// By the client's initial sequence number. Past its size, which the loader sets, only the client's view counts.
#[map]
static SERVING: HashMap<u32, Served> = HashMap::with_max_entries(1, 0);
static EMPTY: Served = bytemuck::zeroed();
/// The initial sequence numbers of the latest timed connections, by their low bits. A range's servers have no known ports.
#[map]
static CONNECTED: Array<u32> = Array::with_max_entries(256, 0);
/// The scheduler's group of each server's last reader, by a hash of its end.
#[map]
static GROUPS: Array<u64> = Array::with_max_entries(256, 0);

/// Whether a socket with this port of its own may be a timed connection's server.
#[inline(always)]
pub fn may_serve(port: u16) -> bool {
    watches_ranges() || port_has(port, PortUse::SERVED)
}

#[inline(always)]
pub fn note_client(first_seq: u32) {
    // It fails only for an index out of bounds.
    _ = CONNECTED.set(first_seq & 0xff, first_seq, 0);
}

#[inline(always)]
fn clients_first_seq(sock: impl TcpSocket) -> u32 {
    sock.field::<u32>(Field::TcpReceiveNext)
        .wrapping_sub(sock.field::<u64>(Field::TcpBytesReceived) as u32)
        .wrapping_sub(1)
}

#[inline(always)]
fn known(first_seq: u32) -> Option<&'static mut Served> {
    // SAFETY: map values stay valid while we run. Races between CPUs can only blur a span.
    SERVING.get_ptr_mut(first_seq).map(|served| unsafe { &mut *served })
}

#[inline(always)]
fn serving(sock: impl TcpSocket) -> Option<&'static mut Served> {
    let first_seq = clients_first_seq(sock);
    known(first_seq).or_else(|| {
        let is_timed = port_has(sock.field(Field::SockPortNumber), PortUse::SERVED)
            || CONNECTED.get(first_seq & 0xff) == Some(&first_seq);
        is_timed.then(|| add(sock, first_seq))?;
        known(first_seq)
    })
}

#[inline(never)]
fn add(sock: impl TcpSocket, first_seq: u32) {
    let (mut local, mut remote) = (Endpoint::zeroed(), Endpoint::zeroed());
    socket::read_ends(sock, &mut local, &mut remote);
    #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit the stack")]
    let _ = SERVING.insert(first_seq, &EMPTY, BPF_NOEXIST.into());
    if let Some(served) = known(first_seq) {
        ring::stamp(&mut served.head, kind::SERVED, sock.net());
        (served.local, served.first_seq) = (local, first_seq);
    }
}

#[inline(always)]
fn group_index(served: &Served) -> u32 {
    (served.local.folded() ^ u32::from(served.local.port)).wrapping_mul(0x9e37_79b9) >> 24
}

#[inline(always)]
fn follow_group(served: &mut Served, group: u64) {
    (served.group, served.throttled_before) = (group, Pointer(group).get(Field::GroupThrottled));
}

#[inline(never)]
pub fn established(sock: Tcp) {
    serving(sock);
}

#[inline(never)]
pub fn closed(sock: Tcp) {
    _ = SERVING.remove(clients_first_seq(sock));
}

#[inline(never)]
pub fn accepted(sock: Pointer) {
    if let Some(served) = serving(sock) {
        served.accepted = now();
    }
}

#[inline(never)]
pub fn read(sock: Tcp) {
    let Some(served) = serving(sock) else { return };
    let (task, group) = (current_task(), current_task().get(Field::TaskGroup));
    served.read = now();
    if served.process[0] == 0 {
        task.follow(Field::TaskLeader).at(Field::TaskName).read_text(&mut served.process);
    }
    if served.group != group {
        follow_group(served, group);
        _ = GROUPS.set(group_index(served), group, 0);
    }
}

/// Divides the time from `arrived` to `answered`.
#[inline(never)]
fn divide(served: &mut Served, arrived: u64, answered: u64) {
    let accepted = served.accepted.max(arrived);
    let read = served.read.max(accepted);
    served.spent = [micros(arrived, accepted), micros(accepted, read), micros(read, answered)];
    // Until the server has read, its group is only a guess.
    let throttled = if served.read > arrived { Pointer(served.group).get(Field::GroupThrottled) } else { 0 };
    served.throttled = micros(served.throttled_before, throttled);
}

/// A segment has come in. The client's acknowledgement is the first sign of the server's answer.
#[inline(never)]
pub fn receiving(sock: Tcp, has_data: bool) {
    let Some(served) = serving(sock) else { return };
    let send_next = sock.field(Field::TcpSendNext);
    if served.arrived != 0 && send_next != served.answer_seq {
        let (arrived, answered) =
            (served.arrived, sock.field::<u64>(Field::TcpFlightStart).wrapping_mul(1000));
        served.arrived = 0;
        // The rest of a slow request's time may lie elsewhere.
        let is_slow = micros(arrived, answered) >= layout(Field::SlowMicros) / 4;
        if is_slow && targets::target(&served.local) & watched::SERVED != 0 {
            divide(served, arrived, answered);
            served.head.nanoseconds = answered;
            ring::report(&served.local, |record: &mut Served| Pointer::to(served).read_into(record));
        }
    }
    if has_data && served.arrived == 0 {
        (served.arrived, served.answer_seq) = (now(), send_next);
        let group = if served.group == 0 {
            GROUPS.get(group_index(served)).copied().unwrap_or(0)
        } else {
            served.group
        };
        follow_group(served, group);
    }
}

/// The client knows only that the server kept it waiting. A server on this kernel tells what for.
#[inline(never)]
pub fn explain_wait(timed: &mut Timed, now: u64) {
    // The hooks that note these are attached only for the node's own servers.
    let Some(served) = known(timed.caller.first_seq).filter(|served| served.read | served.accepted != 0)
    else {
        return;
    };

    divide(served, timed.asked, now);
    Pointer::to(served).read_into(&mut timed.served);
    let [accept, unread, server] = served.spent;
    shift(timed, stage::UNREAD, stage::SERVER, u32::MAX);
    let before_its_last_read = timed.spent[stage::SERVER].saturating_sub(server);
    shift(timed, stage::SERVER, stage::UNREAD, before_its_last_read.min(accept + unread));
    shift(timed, stage::UNREAD, stage::ACCEPT, accept);
}
