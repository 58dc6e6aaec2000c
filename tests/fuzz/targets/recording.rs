//! `cargo xtask fuzz recording`.
#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| probe_user::fuzz::recording(bytes));
