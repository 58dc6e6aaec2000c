//! Gives freed memory back. glibc would keep the tens of megabytes that BTF or a large ruleset took.

pub fn release() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and touches only memory that is free.
    unsafe {
        nix::libc::malloc_trim(0)
    };
}
