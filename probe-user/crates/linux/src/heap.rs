//! Gives memory back.

/// glibc would keep the tens of megabytes that BTF or a large ruleset took.
pub fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0)
    };
}

/// Lets all threads share one heap, of which `release` can give more back. They seldom work at once.
/// Large blocks stay out of it: glibc would raise that threshold, and then keep each size of a growing table.
pub fn keep_small() {
    #[cfg(target_env = "gnu")]
    // SAFETY: they only set numbers.
    unsafe {
        nix::libc::mallopt(nix::libc::M_ARENA_MAX, 1);
        nix::libc::mallopt(nix::libc::M_MMAP_THRESHOLD, 256 << 10)
    };
}
