//! Writes records to the ring buffer, and counts those that did not fit.

use aya_ebpf::{
    bindings::{BPF_RB_AVAIL_DATA, BPF_RB_RING_SIZE},
    macros::map,
    maps::{Array, HashMap, PerCpuArray, RingBuf},
};
use bytemuck::Pod;
use probe_ebpf::{Endpoint, layout::Field, records::Head};

use crate::{
    filter::clients,
    read::{
        config::shared,
        kernel::{Pointer, now},
        verifier::zero,
    },
};

/// Once the ring is half full, each client gets only so many records in about 130 ms.
const FAIR_SHARE: u32 = 128;
const SHARE_WINDOW_SHIFT: u32 = 27;
const SHARE_BITS: u32 = 10;

#[repr(C)]
struct Share {
    window: u32,
    records: u32,
}

/// The loader sets the size.
#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(4096, 0);

/// Indexed by a hash of the client's address.
#[map]
static SHARES: Array<Share> = Array::with_max_entries(1 << SHARE_BITS, 0);

/// All the records that were lost, and then those whose client is not in `LOST_BY`.
#[map]
static LOST: PerCpuArray<[u64; 2]> = PerCpuArray::with_max_entries(1, 0);
/// The addresses of the clients that have lost records. Userspace takes them out.
#[map]
static LOST_BY: HashMap<[u32; 4], u8> = HashMap::with_max_entries(1024, 0);

/// Keeps room in the ring for the other clients while one floods it.
#[inline(never)]
fn has_had_its_share(client: &Endpoint) -> bool {
    if EVENTS.query(BPF_RB_AVAIL_DATA.into()) < EVENTS.query(BPF_RB_RING_SIZE.into()) / 2 {
        return false;
    }
    let origin = clients::origin(client);
    let hash = u32::from_be(origin[2] ^ origin[3]).wrapping_mul(0x9e37_79b9) >> (32 - SHARE_BITS);
    // SAFETY: map values stay valid while we run. Races between CPUs can only miscount.
    let Some(share) = SHARES.get_ptr_mut(hash).map(|share| unsafe { &mut *share }) else { return false };
    let window = (now() >> SHARE_WINDOW_SHIFT) as u32;
    share.records = if share.window == window { share.records + 1 } else { 1 };
    share.window = window;
    share.records > FAIR_SHARE
}

#[inline(never)]
fn note_loss(client: &Endpoint) {
    let origin = clients::origin(client);
    let is_named = LOST_BY.get_ptr(origin).is_some() || LOST_BY.insert(origin, 1, 0).is_ok();
    // SAFETY: the pointer is to this CPU's own value.
    let lost = LOST.get_ptr_mut(0).map(|lost| unsafe { &mut *lost });
    if let (Some([all, unnamed]), Some(shared)) = (lost, shared()) {
        (*all, *unnamed) = (*all + 1, *unnamed + u64::from(!is_named));
        shared.has_lost.set(1);
    }
}

/// Lets `fill` write a zeroed record in place: most are too large for the eBPF stack.
#[inline(always)]
pub fn report<T: Pod>(client: &Endpoint, fill: impl FnOnce(&mut T)) {
    let slot = if has_had_its_share(client) { None } else { EVENTS.reserve::<T>(0) };
    let Some(mut slot) = slot else { return note_loss(client) };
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
