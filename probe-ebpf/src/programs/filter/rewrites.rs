//! Follows a request through NAT that an eBPF dataplane does, which leaves no conntrack entry to go by.

use aya_ebpf::{
    macros::map,
    maps::{LruHashMap, PerCpuArray},
};
use probe_ebpf::shared::switch;

use super::clients::{Match, first_seq};
use crate::read::{config::is_on, seen::Seen};

/// The initial sequence numbers of the latest SYNs to a target.
#[map]
static SYNS: LruHashMap<u32, u8> = LruHashMap::with_max_entries(1024, 0);
/// The key of the DNS query that this CPU saw last.
#[map]
static LAST_QUERY: PerCpuArray<u32> = PerCpuArray::with_max_entries(1, 0);

/// Recognises a SYN whose two ends have both been rewritten.
#[inline(never)]
pub fn is_known_syn(seen: &Seen) -> bool {
    let seq = first_seq(&seen.headers);
    seq != 0 && is_on(switch::PROGRAMS) && SYNS.get_ptr(seq).is_some()
}

#[inline(always)]
pub fn by_first_seq(seen: &Seen) -> Option<Match> {
    is_known_syn(seen).then_some(Match { reply: false, by_target: true })
}

#[inline(never)]
pub fn note_syn(seen: &Seen) {
    let seq = first_seq(&seen.headers);
    if seq != 0 && is_on(switch::PROGRAMS) {
        // The map evicts rather than fills, so there is no failure to handle.
        _ = SYNS.insert(seq, 0, 0);
    }
}

/// A packet goes from its socket to the uplink on one CPU, so the query before this one is usually itself.
#[inline(always)]
pub fn swap_last_query(key: u32) -> u32 {
    // SAFETY: the pointer is to this CPU's own value.
    LAST_QUERY.get_ptr_mut(0).map_or(key, |last| unsafe { last.replace(key) })
}
