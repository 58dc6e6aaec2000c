//! Writes a recording as it goes, so that a killed run leaves all but its last moment.

use std::{
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Context, Result};
use probe_model::{exchange::Input, recording::Header};
use serde::Serialize;

use super::MAX_BYTES;

pub struct Recorder {
    /// `None` once writing has failed. Tracing goes on without it.
    file: Option<File>,
    pending: Vec<u8>,
    written: u64,
}

impl Recorder {
    pub fn create(path: &Path, header: &Header) -> Result<Self> {
        let start = || {
            let mut recorder = Self {
                file: Some(if path == "-" {
                    io::stdout().as_fd().try_clone_to_owned()?.into()
                } else {
                    File::create(path)?
                }),
                pending: Vec::new(),
                written: 0,
            };
            recorder.push(header);
            recorder.write().map(|()| recorder)
        };
        start().with_context(|| format!("cannot record to {}", path.display()))
    }

    pub fn record(&mut self, input: &Input) {
        self.push(input);
    }

    fn push(&mut self, value: &impl Serialize) {
        if self.file.is_some() && serde_json::to_writer(&mut self.pending, value).is_ok() {
            self.pending.push(b'\n');
        }
    }

    pub fn flush(&mut self) {
        if let Err(error) = self.write() {
            tracing::warn!("the recording stops here, and can be replayed up to this point: {error}");
            self.file = None;
        }
    }

    fn write(&mut self) -> io::Result<()> {
        let (pending, Some(file)) = (std::mem::take(&mut self.pending), &mut self.file) else {
            return Ok(());
        };
        self.written += pending.len() as u64;
        // Windows may double its size on the way to a bug report, and it must still be read.
        if self.written > MAX_BYTES / 3 {
            return Err(io::Error::other(format!("it has reached {} MiB", (MAX_BYTES / 3) >> 20)));
        }
        file.write_all(&pending)
    }
}
