//! The memory that userspace maps, and so reads and writes without a system call.

use core::cell::UnsafeCell;

use crate::requests::SLOTS;

/// The bits of [`SharedMemory::switches`].
pub mod switch {
    /// Packets are reported at each device.
    pub const TRACING: u32 = 1;
    /// Every DNS query is reported, however many a client sends.
    pub const EVERY_QUERY: u32 = 1 << 1;
    /// A resolver may be on this node, so queries to other addresses may be its own.
    pub const ONWARD: u32 = 1 << 2;
    /// The hooks that see where a datagram was meant to go are attached.
    pub const BALANCER: u32 = 1 << 3;
    /// Somebody else's tc programs are loaded. They may rewrite and redirect packets past conntrack.
    pub const PROGRAMS: u32 = 1 << 4;
}

/// The only value of the `SHARED` map.
#[repr(C)]
pub struct SharedMemory {
    /// See [`switch`].
    pub switches: Volatile<u32>,
    /// The inode of the node's network namespace.
    pub node: Volatile<u32>,
    /// The kernel sets this when it loses a record, and userspace clears it.
    pub has_lost: Volatile<u32>,
    /// The kernel sets this when any count changes, and userspace clears it.
    pub has_counted: Volatile<u32>,
    /// How many requests were not timed, since a table was full. Userspace takes the count.
    pub untimed: Volatile<u32>,
    /// The kernel sets this when a histogram changes, and userspace clears it.
    pub has_timed: Volatile<u32>,
    /// A bit for each watched end, by [`SharedMemory::bit_of`]. It dismisses other hosts' port 443.
    pub ends: [Volatile<u32>; 2048],
    /// For each slot of `REQUESTS`: since when it waits, or 0 if it is free.
    pub waiting_since: [Volatile<u64>; SLOTS as usize],
    /// The key of each slot. It is quicker to search here than in `REQUESTS`.
    pub keys: [Volatile<u32>; SLOTS as usize],
}

/// A word that other CPUs and userspace change at any time. BPF has no atomic load or store before Linux 6.15, but
/// makes each aligned access in one piece.
#[repr(transparent)]
pub struct Volatile<T>(UnsafeCell<T>);

// SAFETY: it exists only in the kernel, where such accesses race as `READ_ONCE` and `WRITE_ONCE` do.
unsafe impl<T: Copy> Sync for Volatile<T> {}

impl<T: Copy> Volatile<T> {
    /// Its value now.
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer is valid and aligned, and no reference to the value is ever made.
        unsafe { self.0.get().read_volatile() }
    }

    /// Stores `value`. If two CPUs store at once, one wins.
    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }
}

impl SharedMemory {
    /// The word and the bit in `ends` for a folded address and a port.
    #[inline(always)]
    pub fn bit_of(address: u32, port: u16) -> (usize, u32) {
        let hash = ((u32::from_be(address) ^ u32::from(port) << 16).wrapping_mul(0x9e37_79b9) >> 16) as usize;
        (hash >> 5, 1 << (hash & 31))
    }
}
