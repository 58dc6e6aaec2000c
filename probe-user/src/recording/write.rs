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

/// Windows may double its size on the way to a bug report, and it must still be read.
pub const MAX_WRITTEN: u64 = MAX_BYTES / 3;

pub struct Recorder {
    /// Where the lines go, or why writing has failed. Tracing goes on either way.
    sink: io::Result<Box<dyn Write>>,
    pending: Vec<u8>,
    written: u64,
}

impl Recorder {
    pub fn create(path: &Path, header: &Header) -> Result<Self> {
        let open = || {
            if path == "-" {
                Ok(io::stdout().as_fd().try_clone_to_owned()?.into())
            } else {
                File::create(path)
            }
        };
        open()
            .and_then(|file| Self::start(Box::new(file), header))
            .with_context(|| format!("cannot record to {}", path.display()))
    }

    /// `sink` is given whole lines.
    pub fn start(sink: Box<dyn Write>, header: &Header) -> io::Result<Self> {
        let mut recorder = Self { sink: Ok(sink), pending: Vec::new(), written: 0 };
        recorder.push(header);
        recorder.write().map(|()| recorder)
    }

    pub fn record(&mut self, input: &Input) {
        self.push(input);
    }

    fn push(&mut self, value: &impl Serialize) {
        if self.sink.is_ok() && serde_json::to_writer(&mut self.pending, value).is_ok() {
            self.pending.push(b'\n');
        }
    }

    pub fn flush(&mut self) {
        if let Err(error) = self.write() {
            tracing::warn!("the recording stops here, and can be replayed up to this point: {error}");
            self.sink = Err(error);
        }
    }

    /// Why it has stopped.
    pub fn failure(&self) -> Option<&io::Error> {
        self.sink.as_ref().err()
    }

    fn write(&mut self) -> io::Result<()> {
        let (pending, Ok(sink)) = (std::mem::take(&mut self.pending), &mut self.sink) else {
            return Ok(());
        };
        self.written += pending.len() as u64;
        if self.written > MAX_WRITTEN {
            return Err(io::Error::other(format!("it has reached {} MiB", MAX_WRITTEN >> 20)));
        }
        sink.write_all(&pending)
    }
}
