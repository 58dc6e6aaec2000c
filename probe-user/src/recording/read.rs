//! Reads a recording, also after a trip through a bug tracker: gzipped, with CRLF, or as UTF-16.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, IsTerminal, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use probe_model::{
    exchange::Input,
    recording::{FORMAT, Header},
};

use super::{MAX_BYTES, MAX_LINE_BYTES};

const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: &[u8] = b"PK\x03\x04";
const MAX_HEADER_BYTES: u64 = 1 << 20;
const USUAL_LINE_BYTES: usize = 1000;
const BUFFER_BYTES: usize = 64 << 10;

pub struct Recording {
    pub header: Header,
    pub(super) path: PathBuf,
    lines: Lines,
}

struct Lines {
    reader: Box<dyn BufRead>,
    number: usize,
    bytes: u64,
}

impl Lines {
    /// The next line that is not blank, and whether it is whole. A cut gzip stream ends like a cut file.
    fn next(&mut self, limit: u64) -> Result<Option<(Vec<u8>, bool)>> {
        const MOST_BLANK_LINES: usize = 64;
        for _ in 0..MOST_BLANK_LINES {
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
            // A recording that was pasted into a bug report keeps its Markdown fence.
            if !line.trim_ascii().is_empty() && !line.starts_with(b"```") {
                let is_whole = line.ends_with(b"\n");
                return Ok(Some((line, is_whole)));
            }
        }
        bail!("line {} is one of many blank ones, so this is not a probe recording", self.number)
    }
}

impl Recording {
    pub fn open(path: &Path) -> Result<Self> {
        Self::read_file(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn read_file(path: &Path) -> Result<Self> {
        if path == "-" {
            ensure!(!io::stdin().is_terminal(), "stdin is a terminal; pipe a recording into it");
            return Self::read(io::stdin(), "stdin".as_ref());
        }
        let file = File::open(path)?;
        ensure!(
            file.metadata()?.len() <= MAX_BYTES,
            "it is larger than {} MiB, which probe never writes",
            MAX_BYTES >> 20
        );
        Self::read(file, path)
    }

    pub(super) fn read(source: impl Read + 'static, path: &Path) -> Result<Self> {
        let mut raw = BufReader::new(source);
        ensure!(!raw.fill_buf()?.starts_with(ZIP), "it is a zip archive; unpack it first");
        let plain: Box<dyn Read> = if raw.fill_buf()?.starts_with(GZIP) {
            Box::new(MultiGzDecoder::new(raw))
        } else {
            Box::new(raw)
        };
        let text = DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(plain);
        let mut lines =
            Lines { reader: Box::new(BufReader::with_capacity(BUFFER_BYTES, text)), number: 0, bytes: 0 };
        let (first, _) = lines.next(MAX_HEADER_BYTES)?.context("it is empty")?;
        let value: serde_json::Value = serde_json::from_slice(&first).unwrap_or_default();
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
            None if first.starts_with(b"{\"probe_recording\"") => {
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
