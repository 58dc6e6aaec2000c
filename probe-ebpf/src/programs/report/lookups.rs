//! Times look-ups: all the queries for one name, through its search list and any that are sent again.
//!
//! Each try may have a new socket, id and thread, so the client's address and the name's first label join them.

use aya_ebpf::{macros::map, maps::Array};
use bytemuck::{Pod, Zeroable};
use probe_ebpf::{
    Endpoint,
    layout::Field,
    records::{Head, kind},
    requests::Destination,
    timing::{BY_TASK, Timed, stage},
};

use super::{
    budgets::{self, micros, shift},
    queues, ring,
};
use crate::read::{
    kernel::{Pointer, now},
    seen::Seen,
    task::current_task,
    verifier::{barrier, clear, set},
};

// In microseconds.
/// The A and the AAAA query leave together.
const SAME_ROUND: u32 = 5_000;
/// A resolver library goes on to the next name at once, and so does its caller to `connect`.
const NEXT_NAME: u32 = 50_000;
const NEXT_CONNECT: u32 = 10_000;
/// No library asks again sooner, and the common ones do so by then.
const LEAST_PATIENCE: u32 = 200_000;
const MOST_PATIENCE: u32 = 6_000_000;
/// More than any search list takes.
const MOST_QUERIES: u16 = 64;
const NXDOMAIN: u32 = 3;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Lookup {
    timed: Timed,
    /// The kernel address of the process that asks.
    process: u64,
    round_started: u64,
    /// The ids and ports of the queries that await an answer, and of those that they repeat.
    pending: [u32; 2],
    repeated: [u32; 2],
    /// The microseconds before it last asked again.
    last_wait: u32,
    tag: u32,
    has_answer: u64,
}

/// The last look-up of a process.
#[repr(C)]
struct Finished {
    process: u64,
    started: u64,
    ended: u64,
    spent: [u32; 8],
    queries: [u16; 2],
    resends: u32,
    was_slow: u32,
}

/// Both are indexed by a hash. The loader sets the sizes.
#[map]
static LOOKUPS: Array<Lookup> = Array::with_max_entries(1, 0);
#[map]
static FINISHED: Array<Finished> = Array::with_max_entries(1, 0);

/// With its tag, and the query's id and port.
#[inline(always)]
fn lookup(seen: &Seen, client: &Endpoint) -> Option<(&'static mut Lookup, u32, u32)> {
    let tag = (u32::from_be(client.folded()) ^ seen.label).wrapping_mul(0x9e37_79b9);
    // SAFETY: map values stay valid while we run. Races between CPUs can only cut a look-up short.
    let lookup = unsafe { &mut *LOOKUPS.get_ptr_mut(tag >> 22)? };
    Some((lookup, tag, seen.dns & 0xffff_0000 | u32::from(client.port)))
}

#[inline(always)]
fn finished(process: u64) -> Option<&'static mut Finished> {
    // SAFETY: as in `lookup`.
    FINISHED
        .get_ptr_mut(((process >> 6) as u32).wrapping_mul(0x9e37_79b9) >> 22)
        .map(|last| unsafe { &mut *last })
}

/// A query usually gets this far on its sender's CPU, before that returns to the sender.
#[inline(always)]
fn current_process() -> u64 {
    current_task().get(Field::TaskLeader)
}

#[inline(never)]
pub fn asked(seen: &Seen, client: &Endpoint, dialled: &Endpoint) {
    let Some((lookup, tag, key)) = lookup(seen, client) else { return };
    let now = now();
    let (waited, is_waiting) = (micros(lookup.timed.since, now), lookup.pending != [0; 2]);
    let is_known = lookup.pending[0] == key || lookup.pending[1] == key;
    match (lookup.tag == tag, is_waiting) {
        (false, true) if waited < MOST_PATIENCE => return budgets::note_untimed(),
        (true, true) if waited < LEAST_PATIENCE => {
            if !is_known && lookup.pending[1] == 0 && micros(lookup.round_started, now) < SAME_ROUND {
                lookup.pending[1] = key;
                lookup.timed.queries += 1;
            }
            return;
        }
        (true, true) if is_known || (waited < MOST_PATIENCE && lookup.process == current_process()) => {
            (lookup.repeated, lookup.last_wait) = (lookup.pending, waited);
            lookup.timed.spent[stage::RESEND] += waited;
            lookup.timed.resends += 1;
        }
        // Another process asks for the same name.
        (true, true) if waited < MOST_PATIENCE => return,
        (true, false)
            if waited < NEXT_NAME && lookup.has_answer == 0 && lookup.timed.queries < MOST_QUERIES =>
        {
            lookup.timed.spent[stage::LOOKUPS] += waited
        }
        _ => {
            begin(lookup, client, dialled);
            (lookup.tag, lookup.timed.answer_seq, lookup.timed.started) = (tag, key, now);
        }
    }
    barrier();
    (lookup.pending, lookup.round_started, lookup.timed.since) = ([key, 0], now, now);
    lookup.timed.queries += 1;
}

#[inline(never)]
fn begin(lookup: &mut Lookup, client: &Endpoint, dialled: &Endpoint) {
    clear(lookup);
    let (timed, task) = (&mut lookup.timed, current_task());
    lookup.process = current_process();
    Pointer(lookup.process).at(Field::TaskName).read_text(&mut timed.caller.process);
    ring::stamp(&mut timed.caller.head, 0, task.follow(Field::TaskNamespaces).follow(Field::NamespacesNet));
    timed.flags = BY_TASK;
    set(&mut timed.caller.local, client);
    set(&mut timed.caller.dialled, dialled);
    set(&mut timed.caller.remote, dialled);
    let Destination { dialled: target, endpoint: whose } = &mut timed.key.destination;
    set(target, dialled);
    set(whose, client);
    whose.port = 0;
}

/// `has_left` says whether its resolver is beyond the node.
#[inline(never)]
pub fn answered(seen: &Seen, client: &Endpoint, has_left: bool) {
    let Some((lookup, _, key)) = lookup(seen, client).filter(|(lookup, tag, _)| lookup.tag == *tag) else {
        return;
    };
    let holds = |keys: [u32; 2]| keys[0] == key || keys[1] == key;
    let now = now();
    let mut waited = micros(lookup.timed.since, now);
    // An answer that comes soon after a query was sent again is to that. Any other shows that nothing was lost.
    if holds(lookup.repeated) && (!holds(lookup.pending) || waited > lookup.last_wait / 4) {
        lookup.timed.spent[stage::RESEND] -= lookup.last_wait;
        lookup.timed.resends -= 1;
        (lookup.pending, waited) = (lookup.repeated, waited + lookup.last_wait);
    }
    barrier();
    if !holds(lookup.pending) {
        return;
    }
    (lookup.pending, lookup.repeated) = (lookup.pending.map(|own| if own == key { 0 } else { own }), [0; 2]);
    let (timed, rcode) = (&mut lookup.timed, seen.dns & 0xf);
    timed.since = now;
    timed.spent[stage::NETWORK] += waited;
    if rcode == NXDOMAIN {
        timed.misses += 1;
        shift(timed, stage::NETWORK, stage::LOOKUPS, waited);
    } else if !has_left {
        shift(timed, stage::NETWORK, stage::SERVER, waited);
    }
    lookup.has_answer |= u64::from(rcode == 0);
    queues::collect(client, &mut timed.queue);
    if lookup.has_answer != 0 && lookup.pending == [0; 2] {
        finish(lookup, now);
    }
}

#[inline(always)]
fn finish(Lookup { timed, process, .. }: &mut Lookup, now: u64) {
    let was_slow = budgets::finish(timed, now).into();
    if let Some(last) = finished(*process) {
        (last.process, last.started, last.ended, last.was_slow) = (*process, timed.started, now, was_slow);
        (last.queries, last.resends) = ([timed.queries, timed.misses], timed.resends);
        Pointer::to(&timed.spent).read_into(&mut last.spent);
    }
}

/// Makes a look-up that the current process has just ended the start of its request.
#[inline(never)]
pub fn carry(timed: &mut Timed) {
    let process = current_process();
    let Some(last) = finished(process)
        .filter(|last| last.process == process && micros(last.ended, timed.started) < NEXT_CONNECT)
    else {
        return;
    };
    (last.process, timed.started, timed.resends) = (0, last.started, last.resends);
    [timed.queries, timed.misses] = last.queries;
    Pointer::to(&last.spent).read_into(&mut timed.spent);
    if last.was_slow != 0 {
        ring::report(&timed.caller.local, |head: &mut Head| {
            (head.kind, head.nanoseconds) = (kind::CARRIED, last.ended)
        });
    }
}
