//! Gives any bytes to each parser, and what comes out to whatever uses it. Nothing may panic or hang.
//!
//! The seeded property tests and the fuzz targets both call these.

pub use crate::{
    kernel::fuzz::{btf, records},
    node::{host::fuzz::host_files, ruleset::fuzz::ruleset},
    recording::fuzz::recording,
};

#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Mostly small numbers, which parsers take for kinds, lengths and flags.
#[cfg(test)]
pub(crate) fn plausible_bytes(most: usize) -> impl proptest::strategy::Strategy<Value = Vec<u8>> {
    use proptest::prelude::*;
    prop::collection::vec(prop_oneof![4 => Just(0), 3 => 0..20_u8, 1 => any::<u8>()], 0..most)
}
