//! The command lines and environments of processes.

use std::{collections::BTreeMap, fs::File, io::Read};

const MAX_PROCESS_FILE_BYTES: u64 = 2 << 20;

pub(super) fn nul_separated(process: u32, file: &str) -> Vec<String> {
    let mut bytes = Vec::new();
    // A process that has gone or is not ours to read simply has nothing.
    _ = File::open(format!("/proc/{process}/{file}"))
        .map(|file| file.take(MAX_PROCESS_FILE_BYTES).read_to_end(&mut bytes));
    bytes.split(|byte| *byte == 0).map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// Environments hold secrets: no value may be shown or stored, other than an address parsed from one.
pub fn environment(process: u32) -> BTreeMap<String, String> {
    let pairs = nul_separated(process, "environ");
    pairs
        .iter()
        .filter_map(|pair| pair.split_once('='))
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}
