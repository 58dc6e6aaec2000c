//! Helpers that keep the code in a shape which the verifier checks quickly, also on Linux 5.10.

use bytemuck::Zeroable;
use core::{arch::asm, mem::MaybeUninit, ptr};
use probe_ebpf::Endpoint;

/// Always zero. It could be written, so the verifier cannot know that.
#[unsafe(no_mangle)]
static mut UNKNOWN_ZERO: usize = 0;

/// Makes the verifier forget what it knows of `value`. Otherwise it checks all that follows once for each
/// range that the value can have, which takes seconds.
#[inline(always)]
pub fn hide_bounds(value: u32) -> u32 {
    value ^ unknown_zero() as u32
}

/// Does the same for an index, in 64 bits. Old verifiers lose the bounds of a 32-bit value that is spilled to the
/// stack.
#[inline(always)]
pub fn hide_index_bounds(value: u32) -> usize {
    let mut index = value as usize ^ unknown_zero();
    // SAFETY: it changes nothing. It keeps the compiler from moving a mask to where the verifier loses it.
    unsafe { asm!("{0} = {0}", inout(reg) index, options(nomem, nostack, pure)) };
    index
}

#[inline(always)]
fn unknown_zero() -> usize {
    // SAFETY: the pointer is to a static, which nothing writes.
    unsafe { ptr::read_volatile(&raw const UNKNOWN_ZERO) }
}

/// All ones for zero, and zero for any other 16-bit `value`.
#[inline(always)]
pub fn mask_if_zero(value: u32) -> u32 {
    hide_bounds((hide_bounds(value.wrapping_sub(1)) as i32 >> 31) as u32)
}

/// Copies whole words. Between two maps, a plain assignment would become a byte-wise `memmove`.
#[inline(always)]
pub fn set(end: &mut Endpoint, value: &Endpoint) {
    let (to, from): (&mut [u32; 5], &[u32; 5]) =
        (bytemuck::must_cast_mut(end), bytemuck::must_cast_ref(value));
    for (to, from) in to.iter_mut().zip(from) {
        // SAFETY: a reference is valid to write.
        unsafe { ptr::write_volatile(to, *from) };
    }
}

/// Reads whole words at any alignment, which both architectures allow. `read_unaligned` would go byte by byte.
///
/// # Safety
///
/// A `T`'s bytes at `start` must be readable.
#[inline(always)]
pub unsafe fn read_words<T: bytemuck::Pod>(start: *const u8) -> T {
    let mut value = T::zeroed();
    for (index, bytes) in bytemuck::bytes_of_mut(&mut value).chunks_mut(4).enumerate() {
        let at = start.wrapping_add(4 * index);
        if let Ok(bytes) = <&mut [u8; 4]>::try_from(&mut *bytes) {
            let word: u64;
            // SAFETY: the caller vouches for these four bytes.
            unsafe {
                asm!("{0} = *(u32 *)({1} + 0)", lateout(reg) word, in(reg) at, options(nostack, readonly, pure))
            };
            *bytes = (word as u32).to_ne_bytes();
        } else {
            // SAFETY: and for these.
            unsafe { ptr::copy_nonoverlapping(at, bytes.as_mut_ptr(), bytes.len()) };
        }
    }
    value
}

/// Clears a value in a map.
#[inline(always)]
pub fn clear<T: bytemuck::Pod>(value: &mut T) {
    // SAFETY: it is only written, and with what a `Pod` allows.
    zero(unsafe { &mut *ptr::from_mut(value).cast::<MaybeUninit<T>>() });
}

/// Adds to a count that all CPUs share.
#[inline(always)]
pub fn add_atomically(count: *mut u64, rise: u64) {
    // SAFETY: the verifier checks that it points into a map's value, and is aligned.
    unsafe { asm!("lock *(u64 *)({0} + 0) += {1}", in(reg) count, in(reg) rise, options(nostack)) };
}

/// Fills `place` with zeros. A plain assignment would become a byte-wise `memset`.
#[inline(always)]
pub fn zero<T: Zeroable>(place: &mut MaybeUninit<T>) -> &mut T {
    const { assert!(align_of::<T>() == 8) };
    for word in 0..size_of::<T>() / 8 {
        // SAFETY: within `place`, and aligned as asserted.
        unsafe { ptr::write_volatile(place.as_mut_ptr().cast::<u64>().add(word), 0) };
    }
    // SAFETY: all of it was just zeroed, which `Zeroable` allows.
    unsafe { place.assume_init_mut() }
}

/// A compiler barrier. Fields in a map are read again after it, so the verifier's paths merge here.
#[inline(always)]
pub fn barrier() {
    // SAFETY: it has no instruction.
    unsafe { asm!("", options(nostack, preserves_flags)) };
}
