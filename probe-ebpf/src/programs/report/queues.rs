//! Measures how long a client's packets wait in qdiscs. A packet that finds its qdisc empty passes neither hook.

use aya_ebpf::{macros::map, maps::Array};
use probe_ebpf::{Endpoint, records::Headers, timing::Queue};

use super::budgets::micros;
use crate::read::{kernel::now, seen::Seen};

const INDEX_BITS: u32 = 12;
/// No qdisc holds a packet this long, so its last one was dropped.
const STALE_NS: u64 = 10_000_000_000;

/// One direction of a connection, as its packets have it at the qdisc.
#[repr(C)]
struct Backlog {
    tag: u32,
    /// The sequence numbers up to which its packets have entered, and left.
    entered: u32,
    left: u32,
    /// Since when it waits, or 0.
    since: u64,
}

#[repr(C)]
struct Waited {
    tag: u32,
    queue: Queue,
}

/// Both are indexed by a hash. Where two collide, the older one's wait counts as the network's. The loader sets the sizes.
#[map]
static BACKLOGS: Array<Backlog> = Array::with_max_entries(1, 0);
#[map]
static WAITS: Array<Waited> = Array::with_max_entries(1, 0);

#[inline(always)]
fn tag(address: u32, ports: u32) -> u32 {
    (u32::from_be(address).wrapping_mul(0x85eb_ca6b) ^ ports).wrapping_mul(0x9e37_79b9)
}

/// With its tag, and the sequence number of the packet's end.
#[inline(always)]
fn backlog(headers: &Headers) -> Option<(&'static mut Backlog, u32, u32)> {
    let ports = u32::from(headers.source.port) << 16 | u32::from(headers.destination.port);
    let tag = tag(headers.source.folded() ^ headers.destination.folded(), ports);
    // SAFETY: map values stay valid while we run. Races between CPUs can only miss a wait.
    let backlog = unsafe { &mut *BACKLOGS.get_ptr_mut(tag >> (32 - INDEX_BITS))? };
    Some((backlog, tag, headers.seq.wrapping_add(headers.length).wrapping_sub(headers.header_length)))
}

#[inline(always)]
fn waited(client: &Endpoint) -> Option<(&'static mut Waited, u32)> {
    let tag = tag(client.folded(), client.port.into());
    // SAFETY: as in `backlog`.
    Some((unsafe { &mut *WAITS.get_ptr_mut(tag >> (32 - INDEX_BITS))? }, tag))
}

#[inline(always)]
fn is_before(one: u32, other: u32) -> bool {
    (one.wrapping_sub(other) as i32) < 0
}

#[inline(never)]
pub fn entered(seen: &Seen) {
    let Some((backlog, tag, end)) = backlog(&seen.headers) else { return };
    let now = now();
    if backlog.tag != tag
        || !is_before(backlog.left, backlog.entered)
        || now.wrapping_sub(backlog.since) > STALE_NS
    {
        *backlog = Backlog { tag, entered: end, left: seen.headers.seq, since: now };
    } else if is_before(backlog.entered, end) {
        backlog.entered = end;
    }
}

#[inline(never)]
pub fn left(seen: &Seen, client: &Endpoint) {
    let Some((backlog, _, end)) = backlog(&seen.headers).filter(|(backlog, tag, _)| backlog.tag == *tag)
    else {
        return;
    };
    let (now, since) = (now(), backlog.since);
    (backlog.left, backlog.since) = (end, if is_before(end, backlog.entered) { now } else { 0 });
    if let Some((waited, tag)) = waited(client).filter(|_| since != 0) {
        let before = if waited.tag == tag { waited.queue.micros } else { 0 };
        let micros = before.saturating_add(micros(since, now));
        *waited = Waited { tag, queue: Queue { micros, namespace: seen.namespace, device: seen.device } };
    }
}

/// Adds to `queue` what the client's packets have waited since this was last called.
#[inline(always)]
pub fn collect(client: &Endpoint, queue: &mut Queue) {
    if let Some((waited, _)) =
        waited(client).filter(|(waited, tag)| waited.tag == *tag && waited.queue.micros != 0)
    {
        *queue = Queue { micros: queue.micros.saturating_add(waited.queue.micros), ..waited.queue };
        waited.queue.micros = 0;
    }
}
