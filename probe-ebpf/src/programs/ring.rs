//! The way out to userspace, and the count of what did not fit.

use aya_ebpf::{
    bindings::BPF_RB_AVAIL_DATA,
    macros::map,
    maps::{Array, PerCpuArray, RingBuf},
};
use bytemuck::Pod;
use probe_ebpf::{Endpoint, layout::Field, records::Head};

use crate::kernel::{Pointer, now, zero};

const RING_BYTES: u32 = 2 << 20;
/// Once the ring is half full, each client gets only so many records in about 130 ms.
const FAIR_SHARE: u32 = 128;
const SHARE_WINDOW_SHIFT: u32 = 27;
const SHARE_BITS: u32 = 10;

#[repr(C)]
struct Share {
    window: u32,
    records: u32,
}

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(RING_BYTES, 0);

/// By a hash of the client's address.
#[map]
static SHARES: Array<Share> = Array::with_max_entries(1 << SHARE_BITS, 0);

#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Keeps room in the ring for the other clients while one floods it.
#[inline(never)]
fn has_had_its_share(client: &Endpoint) -> bool {
    if EVENTS.query(BPF_RB_AVAIL_DATA.into()) < u64::from(RING_BYTES / 2) {
        return false;
    }
    let hash =
        u32::from_be(client.address[2] ^ client.address[3]).wrapping_mul(0x9e37_79b9) >> (32 - SHARE_BITS);
    // SAFETY: map values stay valid while we run. Races between CPUs only blur a count.
    let Some(share) = SHARES.get_ptr_mut(hash).map(|share| unsafe { &mut *share }) else { return false };
    let window = (now() >> SHARE_WINDOW_SHIFT) as u32;
    share.records = if share.window == window { share.records + 1 } else { 1 };
    share.window = window;
    share.records > FAIR_SHARE
}

/// Lets `fill` write a zeroed record in place: most are too large for the eBPF stack.
#[inline(always)]
pub fn report<T: Pod>(client: &Endpoint, fill: impl FnOnce(&mut T)) {
    let slot = if has_had_its_share(client) { None } else { EVENTS.reserve::<T>(0) };
    let Some(mut slot) = slot else {
        if let Some(lost) = LOST.get_ptr_mut(0) {
            // SAFETY: the pointer is to this CPU's own value.
            unsafe { *lost += 1 };
        }
        return;
    };
    fill(zero(&mut slot));
    slot.submit(0);
}

#[inline(always)]
pub fn stamp(head: &mut Head, kind: u32, net: Pointer) {
    head.kind = kind;
    head.nanoseconds = now();
    head.namespace = net.get(Field::NetInode);
    head.namespace_salt = u64::from(net.get::<u32>(Field::NetSalt));
}
