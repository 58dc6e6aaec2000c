//! Counts the usual DNS query and answer at an exit, without a hash map or a copy of the headers.
//!
//! That is plain IPv4, for a target, and seen by no hook before. It does what [`crate::queries`] would, and
//! leaves every other packet to that, with nothing changed.

use aya_ebpf::bindings::__sk_buff;
use bytemuck::Zeroable;
use probe_ebpf::{
    PortUse,
    board::{Board, RESOLVERS, switch},
    layout::{ABSENT, Field},
    records::Headers,
    requests::{ANSWERED, FROM_POD, IN_NODE, LEFT},
};

use crate::{
    board::board,
    conntrack::Conntrack,
    filter,
    headers::{self, Bytes},
    kernel::{Typed, blurred_index, layout, now, set},
    queries::{IS_ANSWER, is_error, key},
    quotas,
    slots::{self, Slot},
};

/// `Some` if the packet needs nothing more. Only tcx programs may cast.
#[inline(always)]
pub fn settle<const BY_CAST: bool>(skb: *mut __sk_buff, bytes: &impl Bytes, is_outgoing: bool) -> Option<()> {
    let (board, mut headers) = (board()?, Headers::zeroed());
    let word = headers::parse_plain_datagram(bytes, &mut headers)?;
    if is_outgoing && word & IS_ANSWER == 0 && board.switches.get() & HOOKED_EARLIER == 0 {
        note_query::<BY_CAST>(skb, board, &headers, word)
    } else if !is_outgoing && word & IS_ANSWER != 0 && board.switches.get() & switch::EVERY_QUERY == 0 {
        note_answer(&headers, word)
    } else {
        None
    }
}

/// Under each of these a tracepoint has seen the query.
const HOOKED_EARLIER: u32 = switch::TRACING | switch::ONWARD | switch::BALANCER;

#[inline(always)]
fn conntrack_of<const BY_CAST: bool>(skb: *mut __sk_buff) -> Option<Conntrack> {
    if layout(Field::SkbConntrack) == ABSENT || (BY_CAST && layout(Field::CanCast) != 1) {
        return None;
    }
    Some(Conntrack(match BY_CAST {
        true => Typed::cast(skb as u64, Field::SkbType).load(Field::SkbConntrack),
        false => Typed(skb.cast()).get(Field::SkbConntrack),
    }))
}

#[inline(always)]
fn note_query<const BY_CAST: bool>(
    skb: *mut __sk_buff,
    board: &Board,
    headers: &Headers,
    word: u32,
) -> Option<()> {
    let (conntrack, mut original) = (conntrack_of::<BY_CAST>(skb)?, [headers.source, headers.destination]);
    let status = if conntrack.has_entry() { conntrack.read_ipv4::<BY_CAST>(&mut original) } else { 0 };
    let [client, dialled] = &original;
    let (place, packed) = Board::resolver_at(dialled);
    // A query that still waits under its port from before SNAT must be moved.
    if board.resolvers[blurred_index(place as u32) % RESOLVERS].get() != packed
        || (client.port != headers.source.port && Slot::is_waited_for(key(word, client.port)))
    {
        return None;
    }
    let (key, now) = (key(word, headers.source.port), now());
    let mut slot = Slot::free_for(key)?;
    quotas::note_asked(client, now)?;
    let request = &mut *slot.request;
    let ingress;
    // SAFETY: it is the program's context, and these fields are open to both kinds of program.
    (request.device, request.mark, ingress) =
        unsafe { ((*skb).ifindex, (*skb).mark, (*skb).ingress_ifindex) };
    let flags = IN_NODE | LEFT | if ingress == 0 { 0 } else { FROM_POD };
    (request.started, request.flags, request.rcode, request.status) = (now, flags, 0, status);
    (request.namespace, request.outer[0].protocol) = (0, 0);
    set(&mut request.client, client);
    set(&mut request.way.dialled, dialled);
    set(&mut request.way.endpoint, &headers.destination);
    set(&mut request.source, &headers.source);
    slot.occupy(key);
    filter::give_role(headers.destination.port, PortUse::DNS);
    Some(())
}

#[inline(always)]
fn note_answer(headers: &Headers, word: u32) -> Option<()> {
    let (mut slot, rcode) = (Slot::find(key(word, headers.destination.port))?, word & 0xf);
    if !slot.is_waiting()
        || slot.is_overdue()
        || slot.request.flags & !FROM_POD != IN_NODE | LEFT
        || is_error(rcode)
    {
        return None;
    }
    (slot.request.flags, slot.request.rcode) = (slot.request.flags | ANSWERED, rcode as u16);
    slots::count_answer(&slot.request.way, slot.request, rcode, true);
    quotas::note_answered(&slot.request.client);
    slot.free();
    Some(())
}
