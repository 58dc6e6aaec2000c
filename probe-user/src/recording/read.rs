//! Reads a recording, also after a trip through a bug tracker: gzipped, with CRLF, or as UTF-16.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;
use probe_core::Engine;
use probe_model::{
    exchange::{Effect, Input, Settings},
    lookup::{Answer, Lookup},
    recording::{FORMAT, Header},
    time::Time,
};

use super::{MAX_BYTES, MAX_LINE_BYTES};

const GZIP: &[u8] = b"\x1f\x8b";
const ZIP: &[u8] = b"PK\x03\x04";
const MAX_HEADER_BYTES: u64 = 1 << 20;
/// The probe that made a recording of format 1 asked less. What it left open for this long, it never asked.
const NEVER_ASKED_AFTER: Duration = Duration::from_secs(5);

pub struct Recording {
    pub header: Header,
    path: PathBuf,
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
            let mut line = Vec::new();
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
        let mut lines = Lines { reader: Box::new(BufReader::new(text)), number: 0, bytes: 0 };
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

    fn next_input(&mut self) -> Result<Option<Input>> {
        let Some((line, is_whole)) = self.lines.next(MAX_LINE_BYTES)? else { return Ok(None) };
        let number = self.lines.number;
        match serde_json::from_slice(&line) {
            Ok(input) => Ok(Some(input)),
            Err(_) if !is_whole => Ok(None),
            // An editor ends a cut line, and a bug report closes its fence after it.
            Err(_) if is_cut(&line) && self.lines.next(MAX_LINE_BYTES)?.is_none() => Ok(None),
            Err(error) => bail!("line {number} is damaged: {error}"),
        }
    }

    /// Gives each effect to `take`, and says how long the recorded run was.
    pub fn replay(mut self, paths: bool, mut take: impl FnMut(&Effect)) -> Result<Duration> {
        let mut engine = Engine::new(Settings { paths, ..self.header.settings.clone() });
        let (mut unanswered, mut span, mut finished) = (Vec::new(), None::<(Time, Time)>, false);
        let is_format_1 = self.header.probe_recording == 1;
        let mut step = |input, now: Time, unanswered: &mut Vec<(Time, Lookup)>| {
            let mut next = Some(input);
            while let Some(input) = next {
                if let Input::Answer(lookup, _) = &input {
                    unanswered.retain(|(_, other)| other != &**lookup);
                }
                for effect in engine.step(input) {
                    take(&effect);
                    unanswered.extend(if let Effect::Lookup(lookup) = effect {
                        Some((now, lookup))
                    } else {
                        None
                    });
                }
                let was_never_asked = |(asked, lookup): &&(Time, Lookup)| {
                    is_format_1 && (lookup.is_newer_than_format_1() || now.since(*asked) > NEVER_ASKED_AFTER)
                };
                next = unanswered
                    .iter()
                    .find(was_never_asked)
                    .map(|(_, lookup)| Input::Answer(Box::new(lookup.clone()), Answer::Unrecorded));
            }
        };
        while let Some(input) =
            self.next_input().with_context(|| format!("cannot read {}", self.path.display()))?
        {
            if let Input::Tick(at) | Input::Finish(at) = input {
                span = Some(span.map_or((at, at), |(first, last)| (first, last.max(at))));
            }
            finished |= matches!(input, Input::Finish(_));
            step(input, span.unwrap_or_default().1, &mut unanswered);
        }
        let (first, last) = span.unwrap_or_default();
        if !finished {
            tracing::warn!("{} ends early; it is replayed up to its last whole record", self.path.display());
            step(Input::Finish(last), last, &mut unanswered);
        }
        // The run was killed before these were answered, or an older probe did not ask them.
        while let Some((_, lookup)) = unanswered.pop() {
            step(Input::Answer(Box::new(lookup), Answer::Unrecorded), last, &mut unanswered);
        }
        Ok(last.since(first))
    }
}

/// Whether the line is the beginning of a record.
fn is_cut(line: &[u8]) -> bool {
    let line = line.trim_ascii_end();
    let line = line.strip_suffix(b"```").unwrap_or(line);
    serde_json::from_slice::<serde::de::IgnoredAny>(line).is_err_and(|error| error.is_eof())
}
