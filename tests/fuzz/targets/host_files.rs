//! `cargo xtask fuzz host_files`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| probe_user::fuzz::host_files(bytes));
