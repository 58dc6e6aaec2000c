//! Keeps a scenario's recordings, which `cargo test` replays without root.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::Result;
use flate2::{Compression, write::GzEncoder};

use crate::lab::probe::binary;

/// Tells a sealed lab the folder to keep them in.
pub const VARIABLE: &str = "LAB_RECORDINGS";
const SCRATCH: &str = "/run/recordings";
const MOST_KEPT: usize = 3;
/// More is a flood, whose replay would take seconds.
const MAX_BYTES: u64 = 600 << 10;

/// Where the next run of probe is to record, if recordings are wanted.
pub fn next_file(verb: &str) -> Result<Option<PathBuf>> {
    if std::env::var_os(VARIABLE).is_none() {
        return Ok(None);
    }
    fs::create_dir_all(SCRATCH)?;
    Ok(Some(Path::new(SCRATCH).join(format!("{:03}.{verb}", fs::read_dir(SCRATCH)?.count()))))
}

fn shows_a_failure(file: &Path) -> bool {
    let replay = |probe| Command::new(probe).arg("replay").arg(file).stdout(Stdio::null()).status().ok();
    binary().ok().and_then(replay).is_some_and(|status| status.code() == Some(1))
}

/// Keeps the traces that show a failure; else the checks that do; else the first run, which must stay silent.
pub fn keep(scenario: &str) -> Result<()> {
    let (Some(folder), Ok(files)) = (std::env::var_os(VARIABLE), fs::read_dir(SCRATCH)) else {
        return Ok(());
    };
    let is_small = |file: &fs::DirEntry| file.metadata().is_ok_and(|about| about.len() < MAX_BYTES);
    let mut files: Vec<PathBuf> = files.flatten().filter(is_small).map(|file| file.path()).collect();
    files.sort_unstable();
    let (traces, checks): (Vec<_>, Vec<_>) = files
        .iter()
        .filter(|file| shows_a_failure(file))
        .partition(|file| file.extension().is_some_and(|verb| verb == "trace"));
    let chosen = [traces, checks, Vec::from_iter(files.first())].into_iter().find(|some| !some.is_empty());
    for (index, file) in chosen.into_iter().flatten().take(MOST_KEPT).enumerate() {
        let suffix = if index == 0 { String::new() } else { format!("-{}", index + 1) };
        let kept = fs::File::create(Path::new(&folder).join(format!("{scenario}{suffix}.jsonl.gz")))?;
        let mut encoder = GzEncoder::new(kept, Compression::best());
        encoder.write_all(&fs::read(file)?)?;
        encoder.finish()?;
    }
    Ok(())
}

/// A guest has no way out but its console.
pub fn print(folder: &Path) -> Result<()> {
    for file in fs::read_dir(folder)?.flatten() {
        let hex: String = fs::read(file.path())?.iter().map(|byte| format!("{byte:02x}")).collect();
        println!("recording {} {hex}", file.file_name().display());
    }
    Ok(())
}
