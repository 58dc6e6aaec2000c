//! The memory that userspace maps, and so reads and writes without a system call.

use core::cell::UnsafeCell;

use crate::{
    Endpoint,
    requests::{SLOTS, Way},
};

/// How many ways can be counted without a hash map.
pub const LANES: usize = 64;
/// How many resolvers can be recognised without one.
pub const RESOLVERS: usize = 16;

/// The bits of [`Board::switches`].
pub mod switch {
    /// Packets are reported at each device.
    pub const TRACING: u32 = 1;
    /// Every DNS query is reported, however many a client sends.
    pub const EVERY_QUERY: u32 = 1 << 1;
    /// A resolver may be on this node, so queries to other addresses may be its own.
    pub const ONWARD: u32 = 1 << 2;
    /// The hooks that see where a datagram was meant to go are attached.
    pub const BALANCER: u32 = 1 << 3;
}

/// The only value of the `BOARD` map.
#[repr(C)]
pub struct Board {
    /// See [`switch`].
    pub switches: Shared<u32>,
    /// The inode of the node's network namespace.
    pub node: Shared<u32>,
    /// The kernel sets this when it loses a record, and userspace clears it.
    pub has_lost: Shared<u32>,
    /// The same for a change in any count.
    pub has_counted: Shared<u32>,
    /// IPv4 resolvers that are targets, by [`Board::resolver_at`]. One whose place is taken is only in `TARGETS`.
    pub resolvers: [Shared<u64>; RESOLVERS],
    /// The IPv4 ways that are counted in `LANE_COUNTS`, by [`Board::lane_of`]. Only userspace writes them.
    pub lanes: [[Shared<u64>; 2]; LANES],
    /// A bit for each watched end, by [`Board::place_of`]. It dismisses other hosts' port 443.
    pub ends: [Shared<u32>; 2048],
    /// For each slot of `REQUESTS`: since when it waits, or 0 if it is free.
    pub waiting_since: [Shared<u64>; SLOTS as usize],
    /// And its key, which is quicker to search here.
    pub keys: [Shared<u32>; SLOTS as usize],
}

/// A word that other CPUs and userspace change at any time. BPF has no atomic load or store before Linux 6.15, but
/// makes each aligned access in one piece.
#[repr(transparent)]
pub struct Shared<T>(UnsafeCell<T>);

// SAFETY: it exists only in the kernel, where such accesses race as `READ_ONCE` and `WRITE_ONCE` do.
unsafe impl<T: Copy> Sync for Shared<T> {}

impl<T: Copy> Shared<T> {
    /// Its value now.
    #[inline(always)]
    pub fn get(&self) -> T {
        // SAFETY: the pointer is valid and aligned, and no reference to the value is ever made.
        unsafe { self.0.get().read_volatile() }
    }

    /// Of two CPUs that set it at once, one wins.
    #[inline(always)]
    pub fn set(&self, value: T) {
        // SAFETY: as in `get`.
        unsafe { self.0.get().write_volatile(value) }
    }
}

#[inline(always)]
fn hash(address: u32, port: u16) -> usize {
    ((u32::from_be(address) ^ u32::from(port) << 16).wrapping_mul(0x9e37_79b9) >> 16) as usize
}

/// With its protocol, not even the address and port of `any` look like an empty place.
#[inline(always)]
fn packed(end: &Endpoint) -> u64 {
    u64::from(end.protocol) << 48 | u64::from(end.folded()) << 16 | u64::from(end.port)
}

impl Board {
    /// The word and the bit in `ends` for a folded address and a port.
    #[inline(always)]
    pub fn place_of(address: u32, port: u16) -> (usize, u32) {
        let hash = hash(address, port);
        (hash >> 5, 1 << (hash & 31))
    }

    /// An index into `resolvers`, and what stands there for `end`.
    #[inline(always)]
    pub fn resolver_at(end: &Endpoint) -> (usize, u64) {
        (hash(end.folded(), end.port) / (0x1_0000 / RESOLVERS), packed(end))
    }

    /// An index into `lanes`, and what stands there for `way`.
    #[inline(always)]
    pub fn lane_of(Way { dialled, endpoint }: &Way) -> (usize, [u64; 2]) {
        (hash(endpoint.folded(), endpoint.port) / (0x1_0000 / LANES), [packed(dialled), packed(endpoint)])
    }
}
