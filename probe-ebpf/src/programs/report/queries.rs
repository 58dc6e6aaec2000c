//! Pairs each DNS query with its answer, and counts it. Only the id and the header's flags are read.
//!
//! A query that works never crosses the ring, unless packets are traced and its client asks seldom.

use probe_ebpf::{
    Endpoint, PortUse, records,
    requests::{
        ANSWERED, DROPPED, Destination, FOLLOWED, FOREIGN, FROM_POD, IN_NODE, LEFT, ONWARD, PARTIAL, RESENT,
        Request,
    },
    shared::switch,
    watched,
};

use super::{
    lookups,
    slots::{self, Slot},
};
use crate::{
    filter::{
        clients, datagrams,
        quotas::{self, may_show_failure},
        rewrites, targets,
    },
    read::{
        config::{give_role, is_on, times_requests},
        conntrack::Conntrack,
        kernel::now,
        seen::{Seen, site},
        verifier::{barrier, hide_bounds, set},
    },
};

/// In a message's first word.
pub const IS_ANSWER: u32 = 0x8000;

#[inline(always)]
pub fn is_error(rcode: u32) -> bool {
    const SERVFAIL: u32 = 2;
    const REFUSED: u32 = 5;
    matches!(rcode, SERVFAIL | REFUSED)
}

#[inline(always)]
pub fn key(first_word: u32, port: u16) -> u32 {
    first_word & 0xffff_0000 | u32::from(port)
}

/// What a packet's query turned out to be.
mod query {
    /// It is not for a target, or it came from another node.
    pub const UNWATCHED: u32 = 0;
    pub const FOLLOWED: u32 = 1;
    pub const COUNTED: u32 = 2;
    /// A local resolver sent it upstream. None of its packets is reported.
    pub const ONWARD: u32 = 3;
    /// It was only counted so far, but its answer comes from an address that the client did not ask.
    pub const UNTRANSLATED: u32 = 4;
}

#[inline(always)]
fn kind_of(flags: u16) -> u32 {
    match flags & (FOREIGN | ONWARD | FOLLOWED) {
        0 => query::COUNTED,
        FOLLOWED => query::FOLLOWED,
        ONWARD => query::ONWARD,
        _ => query::UNWATCHED,
    }
}

/// Says whether the packet needs no report.
#[inline(always)]
pub fn note(seen: &mut Seen) -> bool {
    let is_answer = seen.dns & IS_ANSWER != 0;
    let how = hide_bounds(if is_answer { note_answer(seen) } else { note_query(seen) });
    if times_requests()
        && matches!(how, query::FOLLOWED | query::COUNTED)
        && seen.is_at(site::IN_NODE | site::POD_EDGE)
    {
        time(seen, is_answer);
        barrier();
    }
    if is_on(switch::EVERY_QUERY) || how == query::FOLLOWED {
        return false;
    }
    if !seen.is_at(site::DROP) && how != query::UNTRANSLATED {
        return how != query::UNWATCHED || !is_on(switch::TRACING);
    }
    if how == query::UNWATCHED && is_on(switch::TRACING) {
        return false;
    }
    seen.flags |= records::UNFOLLOWED;
    if how == query::ONWARD || !may_show_failure(clients::client_end(&seen.headers, is_answer.into())) {
        return true;
    }
    // In the node, a query's conntrack entry tells all that was kept. A program's NAT leaves none.
    let may_be_rewritten = is_on(switch::PROGRAMS) && !seen.conntrack.has_entry();
    if how != query::UNWATCHED && (is_answer || !seen.is_at(site::IN_NODE) || may_be_rewritten) {
        report_stored(seen, is_answer);
    }
    false
}

#[inline(always)]
fn time(seen: &Seen, is_answer: bool) {
    match (is_answer, slot_of(seen, is_answer)) {
        (false, Some(slot)) => lookups::asked(seen, &slot.request.client, &slot.request.destination.dialled),
        (false, None) => lookups::asked(seen, &seen.original[0], &seen.destination.dialled),
        (true, Some(slot)) if !seen.is_at(site::DROP) => {
            lookups::answered(seen, &slot.request.client, slot.has(LEFT))
        }
        _ => {}
    }
}

#[inline(always)]
fn slot_of(seen: &Seen, is_answer: bool) -> Option<Slot> {
    Slot::find(key(seen.dns, if is_answer { answers_port(seen) } else { seen.headers.source.port }))
}

/// After NAT, only this tells which target a packet belongs to.
#[inline(never)]
fn report_stored(seen: &Seen, is_answer: bool) {
    if let Some(slot) = slot_of(seen, is_answer) {
        clients::remember(clients::client_end(&seen.headers, is_answer.into()), 0, Conntrack::NONE);
        slots::report(slot.request);
    }
}

#[inline(always)]
fn answers_port(seen: &Seen) -> u16 {
    if seen.conntrack.has_entry() { seen.conntrack.translated_port() } else { seen.headers.destination.port }
}

/// Whether the node hands the client an answer from an address that it did not ask.
#[inline(always)]
fn is_untranslated(seen: &Seen, request: &Request) -> bool {
    const IPS_DST_NAT: u32 = 1 << 5;
    seen.site & (site::IN_NODE | site::LEAVING | site::AT_EXIT | site::DROP) == site::IN_NODE
        && request.status & IPS_DST_NAT != 0
        && !seen.conntrack.has_entry()
        && seen.headers.source.folded() != request.destination.dialled.folded()
        && seen.headers.destination.folded() == request.client.folded()
}

#[inline(always)]
fn note_query(seen: &mut Seen) -> u32 {
    seen.read_original();
    if seen.original[0].port != seen.headers.source.port {
        follow_snat(seen);
    }
    if is_on(switch::PROGRAMS) {
        follow_program(seen);
    }
    let Some(mut slot) = Slot::find(key(seen.dns, seen.headers.source.port)).filter(Slot::is_waiting) else {
        let may_start = seen.is_at(site::AT_SOCKET | site::IN_NODE) && !seen.is_at(site::FROM_OUTSIDE);
        return if may_start && !seen.is_wrapped() { start(seen) } else { query::UNWATCHED };
    };
    if slot.is_overdue() && !seen.is_at(site::DROP) {
        slot.request.flags |= RESENT;
    }
    if seen.is_at(site::FROM_OUTSIDE) && !slot.has(IN_NODE) {
        slot.request.flags |= FOREIGN;
    } else if seen.is_at(site::IN_NODE) && !slot.has(FOREIGN) {
        pass_the_node(&mut slot, seen);
    }
    kind_of(slot.request.flags)
}

/// The answer will come to the port that SNAT gave, so the query moves to that key.
#[inline(never)]
fn follow_snat(seen: &Seen) {
    let port = seen.headers.source.port;
    if let Some(old) = Slot::find(key(seen.dns, seen.original[0].port)).filter(Slot::is_waiting) {
        old.move_to(key(seen.dns, port));
    }
}

/// The same where a program has done the NAT.
#[inline(never)]
fn follow_program(seen: &Seen) {
    let key = key(seen.dns, seen.headers.source.port);
    let last = rewrites::swap_last_query(key);
    if seen.conntrack.has_entry()
        || seen.site & !site::LEAVING & !site::DROP != site::IN_NODE
        || last >> 16 != key >> 16
    {
        return;
    }
    let Some(slot) = Slot::find(last).filter(Slot::is_waiting) else { return };
    if last != key {
        slot.move_to(key);
    }
    if is_on(switch::TRACING) {
        clients::remember(&seen.headers.source, 0, Conntrack::NONE);
    }
}

#[inline(always)]
fn pass_the_node(slot: &mut Slot, seen: &Seen) {
    slots::advance(slot.request, seen);
    if !seen.is_at(site::DROP) {
        return give_role(seen.headers.destination.port, PortUse::DNS);
    }
    slot.request.flags |= DROPPED;
    if slot.has(ONWARD) {
        return slot.hand_over();
    }
    slot.free();
    count_unanswered(&slot.request.destination, true);
}

#[inline(never)]
fn count_unanswered(destination: &Destination, was_dropped: bool) {
    if let Some(counts) = slots::counts(destination) {
        counts.dropped += u64::from(was_dropped);
        counts.untracked += u64::from(!was_dropped);
    }
}

/// Fills in the destination, and says whether the query is for a target.
#[inline(always)]
fn read_destination(seen: &mut Seen) -> bool {
    seen.destination = Destination { dialled: seen.original[1], endpoint: seen.headers.destination };
    if seen.is_at(site::AT_SOCKET) && is_on(switch::BALANCER) {
        datagrams::sent_to(&seen.destination.dialled);
    }
    if targets::target(&seen.destination.dialled) & watched::DIALLED != 0 {
        return true;
    }
    targets::balanced(&seen.destination.dialled)
        .map(|asked| set(&mut seen.destination.dialled, asked))
        .is_some()
}

#[inline(never)]
fn start(seen: &mut Seen) -> u32 {
    let is_targets = hide_bounds(read_destination(seen).into()) != 0;
    let (seen, destination) = (&*seen, &seen.destination);
    let is_onward = || {
        is_on(switch::ONWARD) && destination.dialled.port == 53 && targets::target(&destination.dialled) == 0
    };
    if !is_targets && !is_onward() {
        return query::UNWATCHED;
    }
    let needs_slot = !(is_targets && seen.is_at(site::DROP));
    if needs_slot && let Some(how) = take_slot(seen, &destination.dialled, is_targets) {
        return how;
    }
    // A query that leaves is seen twice there.
    let is_counted_here = seen.is_at(site::IN_NODE) && seen.is_at(site::LEAVING) == seen.is_at(site::AT_EXIT);
    if is_targets && is_counted_here {
        count_unanswered(destination, seen.is_at(site::DROP));
    }
    if is_targets { query::COUNTED } else { query::ONWARD }
}

#[inline(always)]
fn take_slot(seen: &Seen, dialled: &Endpoint, is_targets: bool) -> Option<u32> {
    let (key, now) = (key(seen.dns, seen.headers.source.port), now());
    let mut slot = Slot::free_for(key)?;
    let quota = quotas::note_asked(&seen.original[0], now)?;
    slot.start(key, seen, now);
    set(&mut slot.request.destination.dialled, dialled);
    if !is_targets {
        slot.request.flags = ONWARD;
    } else if seen.is_at(site::AT_SOCKET) && is_on(switch::TRACING) && quota.follow() {
        slot.request.flags = FOLLOWED;
    }
    if seen.is_at(site::IN_NODE) {
        pass_the_node(&mut slot, seen);
    }
    Some(kind_of(slot.request.flags))
}

/// A query to the node's own address leaves by none of its devices, so only the answer shows where NAT sent it.
#[inline(never)]
fn learn_endpoint(request: &mut Request, seen: &mut Seen) {
    seen.original = [seen.headers.source, seen.headers.destination];
    seen.conntrack.read_reply(&mut seen.original);
    (request.destination.endpoint, request.status) = (seen.original[0], seen.conntrack.status());
}

#[inline(always)]
fn note_answer(seen: &mut Seen) -> u32 {
    let Some(mut slot) = Slot::find(key(seen.dns, answers_port(seen))) else { return query::UNWATCHED };
    let (flags, rcode) = (slot.request.flags, seen.dns & 0xf);

    // What lies beyond the exits shows only where one kernel serves several nodes.
    let is_in_sight = seen.is_at(site::IN_NODE) || flags & LEFT == 0;
    let is_awaited = slot.is_waiting() && flags & (ANSWERED | DROPPED) == 0 && is_in_sight;
    if is_awaited && seen.lacks_fragments != 0 && !seen.is_at(site::DROP) {
        slot.request.flags = flags | PARTIAL;
    } else if is_awaited {
        (slot.request.flags, slot.request.rcode) = (flags | ANSWERED, rcode as u16);
        if flags & IN_NODE == 0 && seen.is_at(site::IN_NODE) && seen.conntrack.has_entry() {
            learn_endpoint(slot.request, seen);
        }
        // A program has handed the query from pod to pod, so only its answer shows the endpoint.
        if flags & IN_NODE == 0 && seen.is_at(site::POD_EDGE) {
            set(&mut slot.request.destination.endpoint, &seen.headers.source);
            slot.request.flags |= FROM_POD;
        }
        barrier();
        let is_error = is_error(rcode);
        if flags & (ONWARD | FOREIGN) == 0
            && (seen.is_at(site::IN_NODE | site::POD_EDGE) || flags & IN_NODE != 0)
        {
            slots::count_answer(
                &slot.request.destination,
                slot.request,
                rcode,
                flags & FOLLOWED == 0 && !is_error,
            );
        }
        quotas::note_answered(&slot.request.client);
        if slot.is_overdue()
            || (is_error && flags & (FOLLOWED | FOREIGN) == 0 && may_show_failure(&slot.request.client))
        {
            slot.hand_over();
        } else {
            slot.free();
        }
    }
    match kind_of(flags) {
        query::COUNTED if is_untranslated(seen, slot.request) => query::UNTRANSLATED,
        how => how,
    }
}
