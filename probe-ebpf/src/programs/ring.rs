//! The way out to userspace, and the count of what did not fit.

use aya_ebpf::{
    macros::map,
    maps::{PerCpuArray, RingBuf},
};
use bytemuck::Pod;
use probe_ebpf::{layout::Field, records::Head};

use crate::kernel::{Pointer, now, zero};

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(2 << 20, 0);

#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(1, 0);

/// Lets `fill` write a zeroed record in place: most are too large for the eBPF stack.
#[inline(always)]
pub fn report<T: Pod>(fill: impl FnOnce(&mut T)) {
    let Some(mut slot) = EVENTS.reserve::<T>(0) else {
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
