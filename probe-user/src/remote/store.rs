//! Keeps a node's recording as it arrives, so that nothing is lost if the link or the workstation fails.

use std::{
    collections::HashSet,
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    time::SystemTime,
};

use anyhow::{Context, Result, ensure};
use probe_model::{exchange::Input, recording::Conclusion};
use tempfile::TempDir;

use crate::{
    protocol::encode,
    recording::{MAX_WRITTEN, Source},
};

pub struct Folders {
    /// The report is made from these copies, since `--record` may name a pipe or a full disk.
    scratch: TempDir,
    record: Option<PathBuf>,
    is_folder: bool,
    names: HashSet<String>,
}

impl Folders {
    pub fn new(record: Option<PathBuf>, has_several_nodes: bool) -> Result<Self> {
        let is_folder = has_several_nodes || record.as_ref().is_some_and(|path| path.is_dir());
        if let Some(path) = record.as_ref().filter(|path| is_folder || !path.exists()) {
            let folder = if is_folder { path } else { path.parent().unwrap_or(path) }.join(".");
            let made = if is_folder { fs::create_dir_all(path) } else { Ok(()) };
            made.and_then(|()| tempfile::tempfile_in(folder))
                .with_context(|| format!("cannot record to {}", path.display()))?;
        }
        let scratch = tempfile::tempdir().context("cannot make a folder for the recordings")?;
        Ok(Self { scratch, record, is_folder, names: HashSet::new() })
    }

    pub fn store_for(&mut self, node: &str) -> Store {
        let mut name = node.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.@".contains(c), "_");
        while !self.names.insert(name.clone()) {
            name.push('_');
        }
        let file = format!("{name}.jsonl");
        let kept =
            self.record.as_ref().map(|path| if self.is_folder { path.join(&file) } else { path.clone() });
        let scratch = self.scratch.path().join(format!("{}.jsonl", self.names.len()));
        Store {
            scratch: Copy::at(scratch),
            kept: kept.map(Copy::at),
            saved: Ok(()),
            bytes: 0,
            last_heard: SystemTime::now(),
        }
    }
}

/// Its file is made when there is something to write, so that an unreachable node overwrites nothing.
struct Copy {
    path: PathBuf,
    file: Option<File>,
}

impl Copy {
    fn at(path: PathBuf) -> Self {
        Self { path, file: None }
    }

    fn append(&mut self, lines: &str) -> Result<()> {
        let mut write = |path: &Path| {
            let file = self.file.take().map_or_else(|| File::create(path), Ok)?;
            self.file.insert(file).write_all(lines.as_bytes())
        };
        write(&self.path).with_context(|| format!("cannot record to {}", self.path.display()))
    }
}

pub struct Store {
    scratch: Copy,
    kept: Option<Copy>,
    /// Whether `kept` is whole.
    saved: Result<()>,
    bytes: u64,
    last_heard: SystemTime,
}

impl Store {
    pub fn append(&mut self, lines: &str) -> Result<()> {
        ensure!(self.bytes + lines.len() as u64 <= MAX_WRITTEN, "it has reached {} MiB", MAX_WRITTEN >> 20);
        self.write(lines)?;
        (self.bytes, self.last_heard) = (self.bytes + lines.len() as u64, SystemTime::now());
        Ok(())
    }

    fn write(&mut self, lines: &str) -> Result<()> {
        if let (Some(kept), Ok(())) = (&mut self.kept, &self.saved) {
            self.saved = kept.append(lines);
        }
        self.scratch.append(lines)
    }

    /// Gives the recording or why there is none, and whether the user's copy was written. `ending` is the node's run's.
    pub fn close(mut self, ending: Result<()>) -> (Result<Source, String>, Result<()>) {
        let why = ending.err().map(|error| format!("{error:#}"));
        if self.bytes == 0 {
            return (Err(why.unwrap_or_else(|| "it sent no recording".to_owned())), self.saved);
        }
        if let Some(why) = why {
            let time = humantime::format_rfc3339_seconds(self.last_heard);
            let blind_spots = vec![format!(
                "The recording broke off at {time}, and shows nothing after that: {}.",
                why.trim_end_matches('.')
            )];
            let conclusion = Input::Concluded(Box::new(Conclusion {
                blind_spots,
                broke_off: true,
                ..Conclusion::default()
            }));
            if encode(&conclusion).map_err(Into::into).and_then(|line| self.write(&line)).is_err() {
                self.saved = self.saved.and(Err(anyhow::anyhow!("{why}")));
            }
        }
        (Ok(Source::File(self.scratch.path)), self.saved)
    }
}
