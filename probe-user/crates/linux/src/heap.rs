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

/// Unmaps the pages of the program's own file, most of which only its start needed. They stay in the page
/// cache, as the first that the kernel may reclaim, and those still in use come back by themselves.
pub fn release_code() {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let (start, end) = (&raw const __executable_start, &raw const etext);
    // SAFETY: the linker puts only read-only segments between these, and nothing has written to them.
    unsafe {
        nix::libc::madvise(start.cast_mut().cast(), end.addr() - start.addr(), nix::libc::MADV_DONTNEED)
    };
}
