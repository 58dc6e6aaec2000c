//! Watches every TCP connection to a range, and reports only those that look wrong.
//!
//! The SYN's path is kept until the handshake ends, and the caller until the close. If the handshake fails or is
//! slow, or the connection stalls, they are reported, and it is followed like any other from then on.

use aya_ebpf::{
    macros::map,
    maps::{LruHashMap, PerCpuArray},
};
use bytemuck::Zeroable;
use probe_ebpf::{
    Endpoint,
    layout::Field,
    records::{Caller, kind},
    requests::{ANSWERED, INBOUND},
};

use super::{
    ring,
    slots::{self, Slot},
};
use crate::{
    filter::{
        clients,
        ranges::{covers, range_of},
    },
    read::{
        headers::ACK,
        kernel::{Tcp, TcpSocket, now},
        seen::{Seen, site},
        socket, task,
    },
};

/// By the address of an open socket. Its `first_seq` is 0 until it has been counted. The loader sets the size.
#[map]
static CONNECTING: LruHashMap<u64, Caller> = LruHashMap::with_max_entries(1, 0);
/// Scratch space, since a `Caller` is too large for the stack.
#[map]
static DRAFT: PerCpuArray<Caller> = PerCpuArray::with_max_entries(1, 0);

#[inline(never)]
pub fn connecting(sock: Tcp) {
    // SAFETY: the pointer is to this CPU's own value.
    let Some(draft) = DRAFT.get_ptr_mut(0).map(|draft| unsafe { &mut *draft }) else { return };
    socket::read_ends(sock, &mut draft.local, &mut draft.remote);
    if covers(&draft.remote) {
        ring::stamp(&mut draft.head, kind::CONNECT, sock.net());
        (draft.dialled, draft.cgroup[0], draft.first_seq) = (draft.remote, 0, 0);
        task::describe_process(draft);
        // The map evicts rather than fills, so there is no failure to handle.
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit the stack")]
        let _ = CONNECTING.insert(sock.key(), &*draft, 0);
    } else {
        closed(sock);
    }
}

#[inline(never)]
pub fn established(sock: Tcp) {
    // SAFETY: only this socket's hooks write its entry, and the memory stays valid while we run.
    let Some(caller) = CONNECTING.get_ptr_mut(sock.key()).map(|caller| unsafe { &mut *caller }) else {
        return;
    };
    let first_seq = socket::first_seq(sock);
    // Only a SYN that passed the node has a slot, so no other node's connection is counted.
    if let (Some(mut slot), Some(destination)) = (own_slot(first_seq), range_of(&caller.remote)) {
        slots::count_answer(destination, slot.request, 0, true);
        slot.free();
        caller.first_seq = first_seq;
    }
}

/// Where nodes share a kernel, the socket may be another node's, whose SYN has come in here.
#[inline(always)]
fn own_slot(first_seq: u32) -> Option<Slot> {
    Slot::find(first_seq).filter(|slot| !slot.has(INBOUND))
}

#[inline(never)]
pub fn closed(sock: Tcp) {
    _ = CONNECTING.remove(sock.key());
}

/// Reports what was kept of a handshake, and follows its client.
#[inline(never)]
pub fn handshake_looks_wrong(sock: Tcp) {
    // SAFETY: as in `established`.
    let Some(kept) = (unsafe { CONNECTING.get(sock.key()) }) else { return };
    let mut local = kept.local;
    local.port = u16::from_be(sock.field(Field::SockLocalPort));
    let first_seq = socket::first_seq(sock);
    clients::hold(&local, first_seq);
    ring::report(&local, |caller: &mut Caller| *caller = Caller { local, first_seq, ..*kept });
    if let Some(mut slot) = own_slot(first_seq) {
        slots::report(slot.request);
        slot.free();
    }
    _ = CONNECTING.remove(sock.key());
}

/// Follows an established connection that has stalled.
#[inline(never)]
pub fn stream_looks_wrong(sock: Tcp) {
    let (mut local, mut remote) = (Endpoint::zeroed(), Endpoint::zeroed());
    socket::read_ends(sock, &mut local, &mut remote);
    if !covers(&remote) {
        return;
    }
    clients::hold(&local, 0);
    // SAFETY: as in `established`.
    if let Some(kept) = unsafe { CONNECTING.get(sock.key()) } {
        ring::report(&local, |caller: &mut Caller| {
            *caller = *kept;
            (caller.head.kind, caller.local) = (kind::CONNECTED, local);
        });
        closed(sock);
    }
}

#[inline(never)]
pub fn note_handshake(seen: &mut Seen) {
    if !seen.is_at(site::IN_NODE) {
        return;
    }
    let is_answer = seen.headers.control & ACK != 0;
    let key = if is_answer { seen.headers.ack.wrapping_sub(1) } else { seen.headers.seq };
    seen.read_original();
    if let Some(slot) = Slot::find(key) {
        if is_answer {
            slot.request.flags |= ANSWERED;
        } else {
            slots::advance(slot.request, seen);
        }
    } else if !is_answer && !seen.is_at(site::FROM_OUTSIDE | site::DROP) && covers(&seen.original[1]) {
        // Nothing would free the slot of a SYN to another target.
        start(key, seen);
    }
}

#[inline(always)]
fn start(key: u32, seen: &Seen) {
    if let Some(mut slot) = Slot::free_for(key) {
        slot.start(key, seen, now());
        slots::advance(slot.request, seen);
    } else if seen.is_at(site::AT_EXIT)
        && let Some(counts) = range_of(&seen.original[1]).and_then(slots::counts)
    {
        counts.untracked += 1;
    }
}
