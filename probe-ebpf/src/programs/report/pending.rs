//! Hands a packet to whichever table keeps account of its request.

use probe_ebpf::records;

use super::{
    arrivals::{self, arrival},
    handshakes, queries,
};
use crate::read::{
    config::{watches_inbound, watches_ranges},
    headers::SYN,
    seen::Seen,
    verifier::{barrier, hide_bounds},
};

/// Updates the packet's request in the kernel, and says whether the packet then needs no report.
#[inline(always)]
pub fn is_settled_in_kernel(seen: &mut Seen) -> bool {
    let is_settled = match seen.flags & (records::DNS | records::QUOTED) {
        records::DNS => queries::note(seen),
        0 if watches_ranges() && seen.headers.control & SYN != 0 => {
            let what = if watches_inbound() { hide_bounds(arrivals::note(seen)) } else { arrival::NONE };
            if what == arrival::NONE {
                handshakes::note_handshake(seen);
            }
            what == arrival::MUTED
        }
        _ => false,
    };
    barrier();
    is_settled
}
