//! Gives the later fragments of a UDP datagram the ports and the DNS header of its first, and tells when all
//! of them have come.

use aya_ebpf::{macros::map, maps::LruHashMap};
use probe_ebpf::records::{self, fragment};

use super::{
    kernel::now,
    seen::{Seen, site},
};

#[repr(C)]
struct Datagram {
    /// In about seconds.
    seen_at: u32,
    /// Both addresses, folded.
    addresses: u32,
    ports: [u16; 2],
    dns: u32,
    /// 0 where a later fragment came first.
    has_start: u32,
    /// A bit for each fragment that has come, by its offset. No link is so narrow that two share one.
    come: u32,
    bytes: u32,
    /// Known once its last fragment has come.
    length: u32,
}

/// A DNS answer is far shorter than 32 of these.
const BYTES_PER_BIT: u32 = 512;
const UDP_HEADER: u32 = 8;

/// By the datagram's id, which NAT and reassembly both keep.
#[map]
static DATAGRAMS: LruHashMap<u32, Datagram> = LruHashMap::with_max_entries(1024, 0);

/// `None` for a later fragment whose first was not seen. `is_tracked` says that NAT may have changed its addresses.
#[inline(never)]
pub fn complete(seen: &mut Seen, is_tracked: bool) -> Option<()> {
    let headers = &mut seen.headers;
    let (id, is_first) = (headers.fragment >> 16, headers.fragment & fragment::OFFSET == 0);
    let (offset, payload) =
        (headers.fragment & fragment::OFFSET, headers.length.wrapping_sub(headers.header_length));
    let this = Datagram {
        seen_at: (now() >> 30) as u32,
        addresses: headers.source.folded() ^ headers.destination.folded(),
        ports: [headers.source.port, headers.destination.port],
        dns: seen.dns,
        has_start: is_first.into(),
        come: 1,
        bytes: payload.wrapping_add(UDP_HEADER),
        length: u32::MAX,
    };
    // SAFETY: map values stay valid while we run. One that is evicted meanwhile gives another datagram's ports.
    let known = DATAGRAMS.get_ptr_mut(id).map(|known| unsafe { &mut *known }).filter(|known| {
        this.seen_at.wrapping_sub(known.seen_at) <= 1 && (is_tracked || known.addresses == this.addresses)
    });
    match known {
        // Its other parts have passed unnamed, so nothing may follow from their absence.
        Some(known) if known.has_start == 0 => headers.fragment = 0,
        Some(known) if !is_first => {
            [headers.source.port, headers.destination.port] = known.ports;
            (seen.dns, seen.flags) = (known.dns, seen.flags | records::DNS);
            let bit = 1 << (offset / BYTES_PER_BIT % 32);
            if known.come & bit == 0 {
                (known.come, known.bytes) = (known.come | bit, known.bytes.wrapping_add(payload));
            }
            if headers.fragment & fragment::MORE == 0 {
                known.length = offset.wrapping_add(payload);
            }
            seen.lacks_fragments = (known.bytes < known.length).into();
            return Some(());
        }
        // This one has not passed, so it will be missed.
        None if !is_first && seen.site & site::DROP != 0 => {}
        // The map evicts rather than fills, so there is no failure to handle.
        _ => (_, seen.lacks_fragments) = (DATAGRAMS.insert(id, this, 0), 1),
    }
    is_first.then_some(())
}
