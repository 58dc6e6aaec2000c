//! Watches the TCP connections that come into the node, and reports only those that look wrong.
//!
//! A SYN waits in a slot until its answer leaves by the exit that it came in by. If it is dropped first, or comes
//! again, it is reported, and its client is followed like any other from then on.

use probe_ebpf::{
    PortUse,
    layout::Field,
    requests::{ANSWERED, DROPPED, Destination, FOLLOWED, INBOUND, Request},
};

use super::slots::{self, Slot};
use crate::{
    filter::{clients, quotas, ranges},
    read::{
        config::port_has,
        headers::ACK,
        kernel::{Pointer, now},
        seen::{Seen, site},
        verifier::{barrier, set},
    },
};

/// A SYN that is seen again sooner is the same one, out of its tunnel or at a second hook.
const SENT_AGAIN_NS: u64 = 200_000_000;
static COUNTED_AS: Destination = Destination::INBOUND;

/// What a packet turned out to be.
pub mod arrival {
    pub const NONE: u32 = 0;
    pub const NOTED: u32 = 1;
    /// Its client has had its share of reports.
    pub const MUTED: u32 = 2;
}

/// Takes a SYN or a SYN-ACK.
#[inline(never)]
pub fn note(seen: &mut Seen) -> u32 {
    let is_answer = seen.headers.control & ACK != 0;
    let key = if is_answer { seen.headers.ack.wrapping_sub(1) } else { seen.headers.seq };
    let is_arriving = !is_answer && seen.is_at(site::FROM_OUTSIDE) && seen.is_at(site::AT_EXIT | site::DROP);
    let known = || {
        Slot::find(key)
            .filter(|slot| slot.has(INBOUND) && (slot.is_waiting() || slot.has(FOLLOWED | ANSWERED)))
    };
    seen.read_original();
    if is_arriving && known().is_none() {
        start(key, seen);
    }
    barrier();
    let Some(mut slot) = known() else { return arrival::NONE };
    if slot.has(FOLLOWED) || !(slot.is_waiting() || seen.is_at(site::DROP)) {
        return arrival::NOTED;
    }
    if seen.is_at(site::DROP) || is_answer {
        learn_endpoint(slot.request, seen, is_answer);
    }
    if seen.is_at(site::DROP) {
        slot.request.flags |= DROPPED;
        end(&mut slot);
        return follow(slot.request, seen, is_answer);
    } else if is_arriving && now().wrapping_sub(slot.request.started) > SENT_AGAIN_NS {
        return follow(slot.request, seen, false);
    } else if is_arriving {
        slot.request.arrived_by = seen.device;
    } else if !is_answer && seen.is_at(site::IN_NODE) {
        slots::advance(slot.request, seen);
    } else if is_answer && seen.is_at(site::LEAVING) && seen.device == slot.request.arrived_by {
        count(&mut slot);
    }
    arrival::NOTED
}

#[inline(never)]
fn start(key: u32, seen: &Seen) {
    let now = now();
    if quotas::note_asked(&seen.original[0], now).is_none() {
        return;
    }
    if let Some(mut slot) = Slot::free_for(key) {
        slot.start(key, seen, now);
        (slot.request.flags, slot.request.namespace) = (INBOUND, 0);
        slot.request.arrived_by = if seen.is_at(site::DROP) { seen.ingress } else { seen.device };
        slot.request.arrived_ttl = seen.headers.ttl.into();
    } else if let Some(counts) = slots::counts(&COUNTED_AS) {
        counts.untracked += 1;
    }
}

/// Where NAT sent it shows in a drop, and in the answer's entry.
#[inline(never)]
fn learn_endpoint(request: &mut Request, seen: &mut Seen, is_answer: bool) {
    if !is_answer {
        set(&mut request.destination.endpoint, &seen.headers.destination);
    } else if seen.is_at(site::IN_NODE) && seen.conntrack.has_entry() {
        seen.conntrack.read_reply(&mut seen.original);
        set(&mut request.destination.endpoint, &seen.original[0]);
    } else if !seen.is_at(site::IN_NODE) && seen.is_at(site::AT_SOCKET) {
        set(&mut request.destination.endpoint, &seen.headers.source);
    }
}

/// Whether it is for a pod or a node port, and not for a port of the node's own.
#[inline(never)]
fn is_for_a_workload(Destination { dialled, endpoint }: &Destination) -> bool {
    dialled.folded() != endpoint.folded()
        || port_has(dialled.port, PortUse::PUBLISHED)
        || ranges::is_pods(endpoint)
}

#[inline(always)]
fn end(slot: &mut Slot) {
    quotas::note_answered(&slot.request.client);
    slot.free();
}

#[inline(always)]
fn count(slot: &mut Slot) {
    slot.request.flags |= ANSWERED;
    end(slot);
    count_request(slot.request);
}

#[inline(never)]
fn count_request(request: &Request) {
    if is_for_a_workload(&request.destination) {
        slots::count_answer(&COUNTED_AS, request, 0, true);
    }
}

#[inline(always)]
fn follow(request: &mut Request, seen: &Seen, is_answer: bool) -> u32 {
    if !is_for_a_workload(&request.destination) {
        return arrival::NOTED;
    }
    if !quotas::may_show_failure(&request.client) {
        return arrival::MUTED;
    }
    request.flags |= FOLLOWED;
    slots::report(request);
    clients::hold(&request.client, request.key);
    clients::hold(clients::client_end(&seen.headers, is_answer.into()), request.key);
    arrival::NOTED
}

/// A server's socket has the client's acknowledgement, so an answer that left by another exit got there too.
#[inline(never)]
pub fn established(sock: Pointer) {
    let slot = Slot::find(sock.get::<u32>(Field::TcpReceiveNext).wrapping_sub(1));
    if let Some(mut slot) =
        slot.filter(|slot| slot.is_waiting() && slot.request.flags & (INBOUND | FOLLOWED) == INBOUND)
    {
        count(&mut slot);
    }
}
