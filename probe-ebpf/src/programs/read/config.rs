//! What userspace has configured: the switches in shared memory, and what each port is used for.

use aya_ebpf::{bindings::BPF_F_MMAPABLE, macros::map, maps::Array};
use probe_ebpf::{PortUse, layout::Field, shared::SharedMemory};

use super::kernel::layout;

#[map]
static SHARED: Array<SharedMemory> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
pub fn shared() -> Option<&'static SharedMemory> {
    SHARED.get(0)
}

#[inline(always)]
pub fn is_on(switch: u32) -> bool {
    shared().is_some_and(|shared| shared.switches.get() & switch != 0)
}

/// This is a constant, so without a range target the verifier skips all the code for ranges.
#[inline(always)]
pub fn watches_ranges() -> bool {
    layout(Field::HasRanges) == 1
}

/// A constant too.
#[inline(always)]
pub fn watches_inbound() -> bool {
    layout(Field::HasInbound) == 1
}

/// A constant too.
#[inline(always)]
pub fn times_requests() -> bool {
    layout(Field::SlowMicros) != 0
}

#[map]
pub static PORTS: Array<PortUse> = Array::with_max_entries(1 << 16, 0);

#[inline(always)]
pub fn port_has(port: u16, role: u32) -> bool {
    PORTS.get(u32::from(port)).is_some_and(|used| used.roles & role != 0)
}

#[inline(always)]
pub fn port_had_client(port: u16) -> bool {
    PORTS.get(u32::from(port)).is_some_and(|used| used.client_until != 0)
}

#[inline(always)]
pub fn give_role(port: u16, role: u32) {
    // SAFETY: map values stay valid while we run, and bits are only ever added.
    let port = PORTS.get_ptr_mut(u32::from(port)).map(|port| unsafe { &mut *port });
    // Reading first keeps the cache line shared between CPUs.
    if let Some(port) = port.filter(|port| port.roles & role != role) {
        port.roles |= role;
    }
}

#[inline(always)]
pub fn keep_port(port: u16, until: u32) {
    if let Some(port) = PORTS.get_ptr_mut(u32::from(port)) {
        // SAFETY: map values stay valid while we run. A race between CPUs only shortens a deadline.
        unsafe { (*port).client_until = (*port).client_until.max(until) };
    }
}
