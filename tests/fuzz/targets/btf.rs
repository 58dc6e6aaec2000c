//! `cargo xtask fuzz btf`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| probe_user::fuzz::btf(bytes));
