//! Tells which addresses lie in a range target.

use aya_ebpf::{
    macros::map,
    maps::{LpmTrie, lpm_trie::Key},
};
use probe_ebpf::{
    Endpoint, records,
    requests::{Destination, RangeKey},
    watched,
};

use super::{
    clients::{Match, client_end},
    quotas::may_show_failure,
    targets,
};
use crate::read::{
    config::{watches_inbound, watches_ranges},
    headers::{ACK, SYN},
    seen::{Seen, site},
};

/// The protocol of a value is 0 where a part is left out, as loopback is.
#[map]
static RANGES: LpmTrie<RangeKey, Destination> = LpmTrie::with_max_entries(8192, 0);

#[inline(always)]
pub fn range_of(end: &Endpoint) -> Option<&'static Destination> {
    let find = |port| {
        RANGES.get(Key::new(8 * size_of::<RangeKey>() as u32, RangeKey { port, address: end.address }))
    };
    find(end.port.into()).or_else(|| find(0)).filter(|destination| destination.dialled.protocol != 0)
}

#[inline(never)]
pub fn covers(end: &Endpoint) -> bool {
    range_of(end).is_some() && targets::target(end) & (watched::DIALLED | watched::BALANCED) == 0
}

/// Whether it is a pod's of this node, under `--inbound`.
#[inline(always)]
pub fn is_pods(end: &Endpoint) -> bool {
    range_of(end).is_some_and(Destination::is_inbound)
}

/// Recognises the drop of a SYN or a SYN-ACK that no other test has.
#[inline(always)]
pub fn by_dropped_handshake(seen: &mut Seen) -> Option<Match> {
    if !watches_ranges() || seen.headers.control & SYN == 0 {
        return None;
    }
    let reply = seen.headers.control & ACK != 0;
    // Only clients on the node are watched.
    if !reply && seen.is_at(site::FROM_OUTSIDE) {
        return None;
    }
    seen.read_original();
    seen.flags |= records::UNFOLLOWED;
    let is_covered =
        covers(if reply && !seen.conntrack.has_entry() { &seen.headers.source } else { &seen.original[1] });
    // It may be a scanner's, for which there was no slot.
    let has_quota = || !watches_inbound() || may_show_failure(client_end(&seen.headers, reply.into()));
    (is_covered && has_quota()).then_some(Match { reply, by_target: true })
}
