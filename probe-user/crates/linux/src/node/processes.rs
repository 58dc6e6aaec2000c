//! The command lines, environments and sockets of processes.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
};

use probe_model::event::Namespace;

use super::namespaces::all_processes;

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

/// The name of the first process in `namespace` that has the socket with this inode open.
pub(super) fn with_socket(namespace: Namespace, inode: u64) -> Option<String> {
    // A listener is opened early, so it has a low number.
    const FILES_OF_EACH: usize = 256;
    const MOST_FILES: usize = 32_768;
    let (wanted, inside) = (format!("socket:[{inode}]"), u64::from(namespace.0));
    let members = all_processes().filter(|process| {
        fs::metadata(format!("/proc/{process}/ns/net")).is_ok_and(|file| file.ino() == inside)
    });
    let files = |process| {
        fs::read_dir(format!("/proc/{process}/fd"))
            .into_iter()
            .flatten()
            .flatten()
            .take(FILES_OF_EACH)
            .map(move |file| (process, file))
    };
    let (process, _) = members
        .flat_map(files)
        .take(MOST_FILES)
        .find(|(_, file)| fs::read_link(file.path()).is_ok_and(|target| target == Path::new(&wanted)))?;
    Some(nul_separated(process, "comm").concat().trim_end_matches('\n').to_owned())
}
