//! Reads a recording, also after a trip through a bug tracker: gzipped, with CRLF, or as UTF-16.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    os::unix::fs::FileTypeExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use probe_model::{
    exchange::Input,
    recording::{FORMAT, Header},
};

use super::{MAX_BYTES, MAX_LINE_BYTES};

/// How each recording begins. In a string its quotes would be escaped.
const START: &str = r#"{"probe_recording""#;
const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: &[u8] = b"PK\x03\x04";
const MAX_HEADER_BYTES: u64 = 1 << 20;
const USUAL_LINE_BYTES: usize = 1000;
const BUFFER_BYTES: usize = 64 << 10;

/// A file, which `cat` may have made of several recordings.
#[derive(Clone)]
pub enum Source {
    File(PathBuf),
    /// A pipe can be read only once, so it is kept.
    Piped(PathBuf, Arc<[u8]>),
}

impl Source {
    pub fn new(path: PathBuf) -> Result<Self> {
        let (name, pipe): (_, io::Result<Box<dyn Read>>) = if path == Path::new("-") {
            ensure!(!io::stdin().is_terminal(), "stdin is a terminal; pipe a recording into it");
            ("stdin".into(), Ok(Box::new(io::stdin())))
        } else if path.metadata().is_ok_and(|about| about.file_type().is_fifo()) {
            (path.clone(), File::open(path).map(|file| Box::new(file) as _))
        } else {
            return Ok(Self::File(path));
        };
        let mut bytes = Vec::new();
        pipe.and_then(|pipe| pipe.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", name.display()))?;
        ensure!(
            bytes.len() as u64 <= MAX_BYTES,
            "{} has more than {} MiB, which probe never writes",
            name.display(),
            MAX_BYTES >> 20
        );
        Ok(Self::Piped(name, bytes.into()))
    }

    pub fn path(&self) -> &Path {
        let (Self::File(path) | Self::Piped(path, _)) = self;
        path
    }

    /// Its first recording.
    pub fn open(&self) -> Result<Recording> {
        let open = || match self {
            Self::Piped(_, bytes) => Recording::read(io::Cursor::new(bytes.clone()), self.path()),
            Self::File(path) => {
                let file = File::open(path)?;
                ensure!(
                    file.metadata()?.len() <= MAX_BYTES,
                    "it is larger than {} MiB, which probe never writes",
                    MAX_BYTES >> 20
                );
                Recording::read(file, path)
            }
        };
        open().with_context(|| format!("cannot read {}", self.path().display()))
    }

    /// Damage is left for the replay to report, after what precedes it.
    pub fn has_several(&self) -> Result<bool> {
        let mut lines = self.open()?.lines;
        while let Ok(Some(_)) = lines.next(MAX_LINE_BYTES) {}
        Ok(lines.next_header.is_some())
    }
}

pub struct Recording {
    pub header: Header,
    pub(super) path: PathBuf,
    lines: Lines,
}

struct Lines {
    reader: Box<dyn BufRead>,
    number: usize,
    bytes: u64,
    has_begun: bool,
    /// The first line of a further recording. No line is given beyond it.
    next_header: Option<Vec<u8>>,
}

impl Lines {
    /// The next line that is not blank, and whether it is whole. A cut gzip stream ends like a cut file.
    fn next(&mut self, limit: u64) -> Result<Option<(Vec<u8>, bool)>> {
        const MOST_BLANK_LINES: usize = 64;
        for _ in 0..MOST_BLANK_LINES {
            if self.next_header.is_some() {
                return Ok(None);
            }
            let mut line = Vec::with_capacity(USUAL_LINE_BYTES);
            match self.reader.by_ref().take(limit).read_until(b'\n', &mut line) {
                Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    return Err(error).context("it is damaged");
                }
                _ if line.is_empty() => return Ok(None),
                _ => (self.number, self.bytes) = (self.number + 1, self.bytes + line.len() as u64),
            }
            ensure!(
                (line.len() as u64) < limit,
                "line {} is longer than {} MiB, so this is not a probe recording",
                self.number,
                limit >> 20
            );
            ensure!(
                self.bytes <= MAX_BYTES,
                "it unpacks to more than {} MiB, which probe never writes",
                MAX_BYTES >> 20
            );
            // It may follow a line that was cut, or have a byte-order mark of its own.
            if let Some(start) = memchr::memmem::find(&line, START.as_bytes()).filter(|_| self.has_begun) {
                self.next_header = Some(line.split_off(start));
            }
            // A recording that was pasted into a bug report keeps its Markdown fence.
            if !line.trim_ascii().is_empty() && !line.starts_with(b"```") {
                self.has_begun = true;
                let is_whole = line.ends_with(b"\n");
                return Ok(Some((line, is_whole)));
            }
        }
        bail!("line {} is one of many blank ones, so this is not a probe recording", self.number)
    }
}

impl Recording {
    pub(super) fn read(source: impl Read + 'static, path: &Path) -> Result<Self> {
        let mut raw = BufReader::new(source);
        ensure!(!raw.fill_buf()?.starts_with(ZIP), "it is a zip archive; unpack it first");
        let plain: Box<dyn Read> = if raw.fill_buf()?.starts_with(GZIP) {
            Box::new(MultiGzDecoder::new(raw))
        } else {
            Box::new(raw)
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        let mut lines = Lines {
            reader: Box::new(BufReader::with_capacity(BUFFER_BYTES, text)),
            number: 0,
            bytes: 0,
            has_begun: false,
            next_header: None,
        };
        let (first, _) = lines.next(MAX_HEADER_BYTES)?.context("it is empty")?;
        Self::with_header(&first, path, lines)
    }

    /// The recording that follows this one in its file, once this one has been read.
    pub(super) fn into_next(mut self) -> Result<Option<Self>> {
        let Some(first) = self.lines.next_header.take() else { return Ok(None) };
        let number = self.lines.number;
        Self::with_header(&first, &self.path, self.lines)
            .map(Some)
            .with_context(|| format!("cannot read the recording at line {number} of {}", self.path.display()))
    }

    fn with_header(first: &[u8], path: &Path, lines: Lines) -> Result<Self> {
        let value: serde_json::Value = serde_json::from_slice(first).unwrap_or_default();
        match value["probe_recording"].as_u64() {
            Some(format) if format > FORMAT.into() => {
                bail!("it has format {format}, and this probe reads up to {FORMAT}; use a newer probe")
            }
            Some(_) => Ok(Self {
                header: serde_json::from_value(value).context("its first line is damaged")?,
                path: path.to_owned(),
                lines,
            }),
            None if value["type"] == "ready" => {
                bail!("it is probe's JSON output; a recording is made with --record FILE")
            }
            None if first.starts_with(START.as_bytes()) => {
                bail!("it is cut short or damaged within its first line")
            }
            None => bail!("it is not a probe recording; one is made with `probe trace --record FILE`"),
        }
    }

    pub(super) fn next_input(&mut self) -> Result<Option<Input>> {
        let Some((line, is_whole)) = self.lines.next(MAX_LINE_BYTES)? else { return Ok(None) };
        let number = self.lines.number;
        // Checking the whole line is quicker than checking each of its strings.
        match str::from_utf8(&line).map_err(serde::de::Error::custom).and_then(serde_json::from_str) {
            // Before format 5, the engine knew `check`'s queries by an id that anybody could give one.
            Ok(Input::Event(mut event)) if self.header.probe_recording < 5 => {
                event.mark_if_checks(|port| !port);
                Ok(Some(Input::Event(event)))
            }
            Ok(input) => Ok(Some(input)),
            Err(_) if !is_whole => Ok(None),
            // An editor ends a cut line, and a bug report closes its fence after it.
            Err(_) if is_cut(&line) && self.lines.next(MAX_LINE_BYTES)?.is_none() => Ok(None),
            Err(error) => bail!("line {number} is damaged: {error}"),
        }
    }
}

/// Whether the line is the beginning of a record.
fn is_cut(line: &[u8]) -> bool {
    let line = line.trim_ascii_end();
    let line = line.strip_suffix(b"```").unwrap_or(line);
    serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err_and(|error| error.is_eof())
}
