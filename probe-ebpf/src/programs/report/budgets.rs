//! Ends a timed request: counts it, and reports it if it was slow.

use aya_ebpf::{bindings::BPF_NOEXIST, macros::map, maps::HashMap};
use probe_ebpf::{
    layout::Field,
    records::kind,
    timing::{Histogram, HistogramKey, Row, Timed, stage},
};

use super::{ring, slots::bucket};
use crate::read::{
    config::shared,
    kernel::{Pointer, layout},
    verifier::{add_atomically, barrier, hide_bounds},
};

/// The loader sets the size.
#[map]
static HISTOGRAMS: HashMap<HistogramKey, Histogram> = HashMap::with_max_entries(1, 0);
static EMPTY: Histogram = bytemuck::zeroed();

/// At most nine minutes, so that seven such spans add up in 32 bits.
#[inline(always)]
pub fn micros(from: u64, until: u64) -> u32 {
    hide_bounds((until.saturating_sub(from) / 1000).min(1 << 29) as u32)
}

/// Moves up to `most` microseconds from one stage to another, and gives what is left of `most`.
#[inline(always)]
pub fn shift(timed: &mut Timed, from: usize, to: usize, most: u32) -> u32 {
    let moved = hide_bounds(timed.spent[from].min(most));
    timed.spent[from] -= moved;
    timed.spent[to] += moved;
    barrier();
    most - moved
}

#[inline(never)]
pub fn note_untimed() {
    if let Some(shared) = shared() {
        shared.untimed.set(shared.untimed.get().wrapping_add(1));
    }
}

#[inline(never)]
fn observe(row: &mut Row, micros: u32) {
    let [buckets @ .., sum] = row;
    if let Some(count) = buckets.get_mut(bucket(u64::from(micros) * 1000)) {
        add_atomically(count, 1);
    }
    add_atomically(sum, micros.into());
}

#[inline(never)]
#[expect(clippy::needless_borrows_for_generic_args, reason = "a copy would not fit the stack")]
fn count(timed: &mut Timed) {
    let histogram = HISTOGRAMS.get_ptr_mut(&timed.key).or_else(|| {
        _ = HISTOGRAMS.insert(&timed.key, &EMPTY, BPF_NOEXIST.into());
        HISTOGRAMS.get_ptr_mut(&timed.key)
    });
    // SAFETY: map values stay valid while we run, and this one changes only by atomic additions.
    let Some(histogram) = histogram.map(|histogram| unsafe { &mut *histogram }) else {
        return note_untimed();
    };
    for (index, row) in histogram.iter_mut().enumerate() {
        if timed.spent[index] != 0 || index == stage::TOTAL {
            observe(row, timed.spent[index]);
        }
        barrier();
    }
    let [buckets @ .., _] = &histogram[stage::TOTAL];
    timed.requests = buckets.iter().sum();
    // Reading first keeps the cache line shared between CPUs.
    if let Some(shared) = shared().filter(|shared| shared.has_timed.get() == 0) {
        shared.has_timed.set(1);
    }
}

/// Says whether it was slow.
#[inline(always)]
pub fn finish(timed: &mut Timed, now: u64) -> bool {
    // The client took a wait in a qdisc for one of these.
    let mut queued = timed.queue.micros;
    for from in [stage::NETWORK, stage::SERVER, stage::RESEND] {
        queued = shift(timed, from, stage::QUEUE, queued);
    }
    timed.spent[stage::TOTAL] =
        timed.spent[..stage::TOTAL].iter().fold(0, |sum, part| sum.wrapping_add(*part));
    count(timed);
    let is_slow = timed.spent[stage::TOTAL] >= layout(Field::SlowMicros);
    if is_slow {
        (timed.caller.head.kind, timed.caller.head.nanoseconds) = (kind::SLOW, now);
        report(timed);
    }
    is_slow
}

#[inline(never)]
fn report(timed: &Timed) {
    ring::report(&timed.caller.local, |record: &mut Timed| Pointer::to(timed).read_into(record));
}
