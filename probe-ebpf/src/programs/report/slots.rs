//! The table of requests that await an answer, and the counts of those that got one.
//!
//! It has no locks. If two CPUs take one slot at once, one request goes uncounted.

use aya_ebpf::{
    bindings::BPF_NOEXIST,
    macros::map,
    maps::{Array, PerCpuHashMap},
};
use probe_ebpf::{
    records,
    requests::{self, Counts, Destination, LATENCY_BOUNDS, Request, SLOTS},
    shared::{SharedMemory, Volatile},
};

use super::ring;
use crate::read::{
    config::shared,
    kernel::now,
    seen::{Seen, site},
    verifier::{hide_bounds, hide_index_bounds, set},
};

/// While few requests wait, they use only these slots, which stay in the processor's cache.
const HOT_SLOTS: usize = 64;

#[map]
static REQUESTS: Array<Request> = Array::with_max_entries(SLOTS, 0);
#[map]
static COUNTS: PerCpuHashMap<Destination, Counts> = PerCpuHashMap::with_max_entries(256, 0);
static NO_COUNTS: Counts = bytemuck::zeroed();

pub struct Slot {
    pub request: &'static mut Request,
    waiting_since: &'static Volatile<u64>,
    key: &'static Volatile<u32>,
}

/// The three slots that a key may be in. It is never in more than one.
#[inline(always)]
fn indexes(key: u32) -> [usize; 3] {
    let hash = hide_index_bounds(key.wrapping_mul(0x9e37_79b9) >> 16);
    [hash % HOT_SLOTS, hash / 16 % SLOTS as usize, (hash / 16 % SLOTS as usize) ^ 1]
}

impl Slot {
    #[inline(always)]
    fn at(shared: &'static SharedMemory, index: usize) -> Option<Self> {
        let index = hide_index_bounds(index as u32) % SLOTS as usize;
        // SAFETY: map values stay valid while we run, any bits make a valid request, and no program holds two slots.
        let request = unsafe { &mut *REQUESTS.get_ptr_mut(index as u32)? };
        Some(Self { request, waiting_since: &shared.waiting_since[index], key: &shared.keys[index] })
    }

    /// The slot that has this key, or had it last.
    #[inline(always)]
    pub fn find(key: u32) -> Option<Self> {
        let shared = shared()?;
        let index = indexes(key).into_iter().find(|index| shared.keys[*index].get() == key)?;
        Self::at(shared, index)
    }

    /// A slot that is free for `key`.
    #[inline(always)]
    pub fn free_for(key: u32) -> Option<Self> {
        let (shared, indexes) = (shared()?, indexes(key));
        let own = indexes.into_iter().find(|index| shared.keys[*index].get() == key);
        let index =
            own.or_else(|| indexes.into_iter().find(|index| shared.waiting_since[*index].get() == 0))?;
        Self::at(shared, index).filter(|slot| !slot.is_waiting())
    }

    /// Moves its request to the slot of another key, if one is free.
    #[inline(always)]
    pub fn move_to(mut self, key: u32) {
        self.free();
        let request: *const Request = self.request;
        if let Some(mut new) = Self::free_for(key) {
            if !core::ptr::eq(request, new.request) {
                // SAFETY: it is another slot than `new`, and stays valid while we run.
                *new.request = unsafe { *request };
            }
            new.occupy(key);
        }
    }

    #[inline(always)]
    pub fn occupy(&mut self, key: u32) {
        self.request.key = key;
        self.key.set(key);
        self.waiting_since.set(self.request.started);
    }

    #[inline(always)]
    pub fn is_waiting(&self) -> bool {
        self.waiting_since.get() != 0
    }

    #[inline(always)]
    pub fn has(&self, flag: u16) -> bool {
        self.request.flags & flag != 0
    }

    #[inline(always)]
    pub fn free(&mut self) {
        self.waiting_since.set(0);
    }

    /// Makes userspace take it at its next sweep.
    #[inline(always)]
    pub fn hand_over(&mut self) {
        self.waiting_since.set(requests::HANDED_OVER);
    }

    #[inline(always)]
    pub fn is_overdue(&self) -> bool {
        self.waiting_since.get() == requests::OVERDUE
    }

    #[inline(always)]
    pub fn start(&mut self, key: u32, seen: &Seen, started: u64) {
        let request = &mut *self.request;
        (request.started, request.flags, request.rcode) = (started, 0, 0);
        request.namespace = if seen.is_at(site::AT_SOCKET) { seen.namespace } else { 0 };
        (request.device, request.status, request.outer[0].protocol) = (0, 0, 0);
        set(&mut request.source, &seen.headers.source);
        set(&mut request.destination.endpoint, &seen.headers.destination);
        set(&mut request.client, &seen.original[0]);
        set(&mut request.destination.dialled, &seen.original[1]);
        self.occupy(key);
    }
}

#[inline(never)]
pub fn report(request: &Request) {
    ring::report(&request.client, |record: &mut records::Stored| {
        record.head.kind = records::kind::STORED;
        record.request = *request;
    });
}

/// Notes where in the node the request is now. It needs [`Seen::read_original`] first.
#[inline(always)]
pub fn advance(request: &mut Request, seen: &Seen) {
    if seen.flags & records::TUNNELLED != 0 {
        set(&mut request.outer[0], &seen.outer.source);
        set(&mut request.outer[1], &seen.outer.destination);
    } else if request.flags & requests::LEFT == 0 || is_past_the_exits_programs(request, seen) {
        set(&mut request.source, &seen.headers.source);
        set(&mut request.destination.endpoint, &seen.headers.destination);
        (request.device, request.mark) = (seen.device, seen.mark);
        request.status = seen.status;
        // Whatever the node has not sent itself is a pod's.
        request.flags |= if seen.ingress == 0 { 0 } else { requests::FROM_POD };
        request.flags |= requests::IN_NODE | if seen.is_at(site::LEAVING) { requests::LEFT } else { 0 };
    }
}

/// Our tcx program runs first, and the tracepoint after another's SNAT.
#[inline(always)]
fn is_past_the_exits_programs(request: &Request, seen: &Seen) -> bool {
    seen.device == request.device && !seen.is_at(site::AT_EXIT)
}

/// `None` while the map is full.
#[inline(always)]
pub fn counts(destination: &Destination) -> Option<&'static mut Counts> {
    let shared = shared()?;
    // Reading first keeps the cache line shared between CPUs.
    if shared.has_counted.get() == 0 {
        shared.has_counted.set(1);
    }
    let counts = COUNTS.get_ptr_mut(destination).or_else(|| {
        #[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit the stack")]
        let _ = COUNTS.insert(destination, &NO_COUNTS, BPF_NOEXIST.into());
        COUNTS.get_ptr_mut(destination)
    });
    // SAFETY: it is this CPU's own value, and stays valid while we run.
    counts.map(|counts| unsafe { &mut *counts })
}

/// The index among `LATENCY_BOUNDS`.
#[inline(always)]
pub fn bucket(nanoseconds: u64) -> usize {
    let exceeds = |bound: u32| ((u64::from(bound) * 1000).wrapping_sub(nanoseconds) >> 63) as u32;
    hide_index_bounds(match exceeds(LATENCY_BOUNDS[0]) {
        0 => 0,
        _ => LATENCY_BOUNDS.into_iter().map(|bound| hide_bounds(exceeds(bound))).sum::<u32>(),
    })
}

#[inline(always)]
pub fn count_answer(destination: &Destination, request: &Request, rcode: u32, is_unfollowed: bool) {
    let Some(counts) = counts(destination) else { return };
    let now = now();
    let nanoseconds = now.wrapping_sub(request.started);
    if let Some(count) = counts.latencies.get_mut(bucket(nanoseconds)) {
        *count += 1;
    }
    counts.answers[hide_index_bounds(rcode).min(6)] += 1;
    counts.nanoseconds += nanoseconds;
    counts.unfollowed += u64::from(is_unfollowed);
    counts.of_pods += u64::from(is_unfollowed) & u64::from(request.flags / requests::FROM_POD);
    counts.last_answer = now;
}
