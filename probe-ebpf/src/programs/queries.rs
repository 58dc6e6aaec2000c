//! Pairs each DNS query with its answer, and counts it. Only the id and the header's flags are read.
//!
//! A query that works never crosses the ring, unless packets are traced and its client asks seldom.

use probe_ebpf::{
    Endpoint, PortUse,
    board::switch,
    records,
    requests::{ANSWERED, DROPPED, FOLLOWED, FOREIGN, IN_NODE, LEFT, ONWARD, PARTIAL, RESENT, Request, Way},
    watched,
};

use crate::{
    board::is_on,
    conntrack::Conntrack,
    datagrams, filter,
    kernel::{blurred, now, set},
    quotas::{self, may_show_failure},
    seen::{Seen, site},
    slots::{self, Slot},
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
mod kept {
    /// No target's, or it came from another node.
    pub const NOT: u32 = 0;
    pub const FOLLOWED: u32 = 1;
    pub const QUIETLY: u32 = 2;
    /// A resolver's own, of which no packet is ever reported.
    pub const ONWARD: u32 = 3;
    /// Kept quietly so far, but its answer will not be accepted.
    pub const ASTRAY: u32 = 4;
}

#[inline(always)]
fn how_kept(flags: u16) -> u32 {
    match flags & (FOREIGN | ONWARD | FOLLOWED) {
        0 => kept::QUIETLY,
        FOLLOWED => kept::FOLLOWED,
        ONWARD => kept::ONWARD,
        _ => kept::NOT,
    }
}

/// Says whether the packet needs no report.
#[inline(always)]
pub fn note(seen: &mut Seen) -> bool {
    let is_answer = seen.dns & IS_ANSWER != 0;
    let how = blurred(if is_answer { note_answer(seen) } else { note_query(seen) });
    if is_on(switch::EVERY_QUERY) || how == kept::FOLLOWED {
        return false;
    }
    if !seen.is_at(site::DROP) && how != kept::ASTRAY {
        return how != kept::NOT || !is_on(switch::TRACING);
    }
    if how == kept::NOT && is_on(switch::TRACING) {
        return false;
    }
    seen.flags |= records::UNFOLLOWED;
    if how == kept::ONWARD || !may_show_failure(filter::client_end(&seen.headers, is_answer.into())) {
        return true;
    }
    // In the node, a query's conntrack entry tells all that was kept.
    if how != kept::NOT && (is_answer || !seen.is_at(site::IN_NODE)) {
        report_kept(seen, is_answer);
    }
    false
}

/// After NAT, only this tells which target a packet belongs to.
#[inline(never)]
fn report_kept(seen: &Seen, is_answer: bool) {
    let port = if is_answer { answers_port(seen) } else { seen.headers.source.port };
    if let Some(slot) = Slot::find(key(seen.dns, port)) {
        filter::remember(filter::client_end(&seen.headers, is_answer.into()), 0, Conntrack::NONE);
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
        && seen.headers.source.folded() != request.way.dialled.folded()
        && seen.headers.destination.folded() == request.client.folded()
}

#[inline(always)]
fn note_query(seen: &mut Seen) -> u32 {
    seen.read_original();
    if seen.original[0].port != seen.headers.source.port {
        follow_snat(seen);
    }
    let Some(mut slot) = Slot::find(key(seen.dns, seen.headers.source.port)).filter(Slot::is_waiting) else {
        let may_start = seen.is_at(site::AT_SOCKET | site::IN_NODE) && !seen.is_at(site::FROM_OUTSIDE);
        return if may_start && !seen.is_wrapped() { start(seen) } else { kept::NOT };
    };
    if slot.is_overdue() && !seen.is_at(site::DROP) {
        slot.request.flags |= RESENT;
    }
    if seen.is_at(site::FROM_OUTSIDE) && !slot.has(IN_NODE) {
        slot.request.flags |= FOREIGN;
    } else if seen.is_at(site::IN_NODE) && !slot.has(FOREIGN) {
        pass_the_node(&mut slot, seen);
    }
    how_kept(slot.request.flags)
}

/// The answer will come to the port that SNAT gave, so the query moves to that key.
#[inline(never)]
fn follow_snat(seen: &Seen) {
    let port = seen.headers.source.port;
    if let Some(old) = Slot::find(key(seen.dns, seen.original[0].port)).filter(Slot::is_waiting) {
        old.move_to(key(seen.dns, port));
    }
}

#[inline(always)]
fn pass_the_node(slot: &mut Slot, seen: &Seen) {
    slots::advance(slot.request, seen);
    if !seen.is_at(site::DROP) {
        return filter::give_role(seen.headers.destination.port, PortUse::DNS);
    }
    slot.request.flags |= DROPPED;
    if slot.has(ONWARD) {
        return slot.hand_over();
    }
    slot.free();
    count_unanswered(&slot.request.way, true);
}

#[inline(never)]
fn count_unanswered(way: &Way, was_dropped: bool) {
    if let Some(counts) = slots::counts(way) {
        counts.dropped += u64::from(was_dropped);
        counts.untracked += u64::from(!was_dropped);
    }
}

/// Fills in the way, and says whether the query is for a target.
#[inline(always)]
fn read_way(seen: &mut Seen) -> bool {
    seen.way = Way { dialled: seen.original[1], endpoint: seen.headers.destination };
    if seen.is_at(site::AT_SOCKET) && is_on(switch::BALANCER) {
        datagrams::sent_to(&seen.way.dialled);
    }
    if filter::target(&seen.way.dialled) & watched::DIALLED != 0 {
        return true;
    }
    filter::balanced(&seen.way.dialled).map(|asked| set(&mut seen.way.dialled, asked)).is_some()
}

#[inline(never)]
fn start(seen: &mut Seen) -> u32 {
    let is_targets = blurred(read_way(seen).into()) != 0;
    let (seen, way) = (&*seen, &seen.way);
    let is_onward = || is_on(switch::ONWARD) && way.dialled.port == 53 && filter::target(&way.dialled) == 0;
    if !is_targets && !is_onward() {
        return kept::NOT;
    }
    let needs_slot = !(is_targets && seen.is_at(site::DROP));
    if needs_slot && let Some(how) = take_slot(seen, &way.dialled, is_targets) {
        return how;
    }
    // A query that leaves is seen twice there.
    let is_counted_here = seen.is_at(site::IN_NODE) && seen.is_at(site::LEAVING) == seen.is_at(site::AT_EXIT);
    if is_targets && is_counted_here {
        count_unanswered(way, seen.is_at(site::DROP));
    }
    if is_targets { kept::QUIETLY } else { kept::ONWARD }
}

#[inline(always)]
fn take_slot(seen: &Seen, dialled: &Endpoint, is_targets: bool) -> Option<u32> {
    let (key, now) = (key(seen.dns, seen.headers.source.port), now());
    let mut slot = Slot::free_for(key)?;
    let quota = quotas::note_asked(&seen.original[0], now)?;
    slot.start(key, seen, now);
    set(&mut slot.request.way.dialled, dialled);
    if !is_targets {
        slot.request.flags = ONWARD;
    } else if seen.is_at(site::AT_SOCKET) && is_on(switch::TRACING) && quota.follow() {
        slot.request.flags = FOLLOWED;
    }
    if seen.is_at(site::IN_NODE) {
        pass_the_node(&mut slot, seen);
    }
    Some(how_kept(slot.request.flags))
}

/// A query to the node's own address leaves by none of its devices, so only the answer shows where NAT sent it.
#[inline(never)]
fn learn_endpoint(request: &mut Request, seen: &mut Seen) {
    seen.original = [seen.headers.source, seen.headers.destination];
    seen.conntrack.read_reply(&mut seen.original);
    (request.way.endpoint, request.status) = (seen.original[0], seen.conntrack.status());
}

#[inline(always)]
fn note_answer(seen: &mut Seen) -> u32 {
    let Some(mut slot) = Slot::find(key(seen.dns, answers_port(seen))) else { return kept::NOT };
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
        seen.blur();
        let is_error = is_error(rcode);
        if flags & (ONWARD | FOREIGN) == 0 && (seen.is_at(site::IN_NODE) || flags & IN_NODE != 0) {
            slots::count_answer(&slot.request.way, slot.request, rcode, flags & FOLLOWED == 0 && !is_error);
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
    match how_kept(flags) {
        kept::QUIETLY if is_untranslated(seen, slot.request) => kept::ASTRAY,
        how => how,
    }
}
