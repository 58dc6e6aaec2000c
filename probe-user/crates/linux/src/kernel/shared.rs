//! The memory that is shared with the programs.

use std::{
    num::NonZero,
    os::fd::AsFd,
    ptr::NonNull,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed},
};

use anyhow::{Context, Result, bail};
use aya::{Ebpf, maps::Map};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use probe_ebpf::{Endpoint, requests::SLOTS, shared};

/// [`shared::SharedMemory`] with atomics, since the kernel writes it while we read.
#[repr(C)]
pub struct Fields {
    switches: AtomicU32,
    pub node: AtomicU32,
    pub has_lost: AtomicU32,
    pub has_counted: AtomicU32,
    pub untimed: AtomicU32,
    pub has_timed: AtomicU32,
    ends: [AtomicU32; 2048],
    pub waiting_since: [AtomicU64; SLOTS as usize],
    keys: [AtomicU32; SLOTS as usize],
}

const SIZE: NonZero<usize> = NonZero::new(size_of::<shared::SharedMemory>()).unwrap();
const _: () = assert!(size_of::<Fields>() == SIZE.get());

pub struct SharedMemory(NonNull<Fields>);

// SAFETY: the memory belongs to no thread, and all of it is atomic.
unsafe impl Send for SharedMemory {}
// SAFETY: as above.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    pub fn map(ebpf: &Ebpf) -> Result<Self> {
        let Map::Array(map) = ebpf.map("SHARED").context("no SHARED map")? else {
            bail!("SHARED is no array")
        };
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping replaces none, and the kernel checks its size against the map's.
        Ok(Self(unsafe { mmap(None, SIZE, access, MapFlags::MAP_SHARED, map.fd().as_fd(), 0) }?.cast()))
    }

    pub fn switch(&self, bit: u32, is_on: bool) {
        if is_on {
            self.switches.fetch_or(bit, Relaxed)
        } else {
            self.switches.fetch_and(!bit, Relaxed)
        };
    }

    /// Bits are never cleared: one too many costs only time.
    pub fn mark(&self, end: &Endpoint) {
        let (word, bit) = shared::SharedMemory::bit_of(end.folded(), end.port);
        self.ends[word].fetch_or(bit, Relaxed);
    }
}

impl std::ops::Deref for SharedMemory {
    type Target = Fields;

    fn deref(&self) -> &Fields {
        // SAFETY: the mapping is page-aligned and lasts as long as `self`, and any bits make valid atomics.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives `self`.
        _ = unsafe { munmap(self.0.cast(), SIZE.get()) };
    }
}
