//! Keeps the daemon's latest inputs, and writes them out around each new finding.

use std::{
    collections::{HashMap, VecDeque},
    fs::{self, File},
    io::{self, Write},
    mem::{Discriminant, discriminant},
    path::{Path, PathBuf},
    sync::mpsc::{SyncSender, sync_channel},
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use flate2::{Compression, write::GzEncoder};
use probe_linux::kernel;
use probe_model::{exchange::Input, lookup::Lookup, recording::Header, words::Cause};

/// An excerpt reaches back this far, which is longer than any failure is held.
const BEFORE: Duration = Duration::from_secs(30);
/// Findings that come together share a file.
const AFTER: Duration = Duration::from_secs(1);
/// The most bytes of the latest inputs. As many again are kept of the answers from before them.
const MAX_HELD_BYTES: usize = 2 << 20;
const MAX_FOLDER_BYTES: u64 = 64 << 20;
const MAX_FILES: usize = 1024;
const PREFIX: &str = "probe-";
const SUFFIX: &str = ".jsonl.gz";

/// For how long a line of the recording stays relevant.
enum Validity {
    No,
    UntilItsLike(Discriminant<Input>),
    AsAnswer(Box<Lookup>),
}

type NamedText = (String, Vec<u8>);

pub struct Excerpts {
    header: Vec<u8>,
    latest: VecDeque<(Instant, Validity, Vec<u8>)>,
    latest_bytes: usize,
    state: Vec<(Discriminant<Input>, Vec<u8>)>,
    answers: HashMap<Box<Lookup>, (Instant, Vec<u8>)>,
    due: Option<(Instant, String)>,
    writer: Option<(SyncSender<NamedText>, std::thread::JoinHandle<()>)>,
}

fn line(value: &impl serde::Serialize) -> Vec<u8> {
    serde_json::to_vec(value).map(|text| [text, vec![b'\n']].concat()).unwrap_or_default()
}

impl Excerpts {
    pub fn create(folder: &Path, header: Header) -> Result<Self> {
        ensure!(folder != "-", "the daemon records to a folder; `probe trace --record -` writes to stdout");
        let (folder, (files, queue)) = (folder.to_owned(), sync_channel::<NamedText>(1));
        fs::create_dir_all(&folder)
            .and_then(|()| tempfile::tempfile_in(&folder))
            .with_context(|| format!("cannot record in {}", folder.display()))?;
        let writer = std::thread::Builder::new().name("probe-excerpts".to_owned()).spawn(move || {
            for (name, text) in queue {
                if let Err(error) = write(&folder, &name, &text) {
                    tracing::warn!("cannot write {name}: {error}");
                }
            }
        })?;
        let (latest, latest_bytes, state, answers, due) = Default::default();
        Ok(Self {
            header: line(&Header { is_excerpt: true, ..header }),
            latest,
            latest_bytes,
            state,
            answers,
            due,
            writer: Some((files, writer)),
        })
    }

    pub fn record(&mut self, input: &Input) {
        let lasts = match input {
            Input::Answer(lookup, _) => Validity::AsAnswer(lookup.clone()),
            Input::Booted(_)
            | Input::Targets(_)
            | Input::Exits(_)
            | Input::Dataplane(_)
            | Input::Tracing(_) => Validity::UntilItsLike(discriminant(input)),
            _ => Validity::No,
        };
        let text = line(input);
        self.latest_bytes += text.len();
        self.latest.push_back((Instant::now(), lasts, text));
        // A flood must not push a finding's own events out before they are written.
        if self.latest_bytes > MAX_HELD_BYTES {
            self.write_out();
        }
        while let Some((at, lasts, text)) =
            self.latest.pop_front_if(|(at, ..)| at.elapsed() > BEFORE || self.latest_bytes > MAX_HELD_BYTES)
        {
            self.latest_bytes -= text.len();
            match lasts {
                Validity::No => {}
                Validity::UntilItsLike(kind) => {
                    self.state.retain(|(known, _)| *known != kind);
                    self.state.push((kind, text));
                }
                Validity::AsAnswer(lookup) => self.keep_answer(lookup, at, text),
            }
        }
    }

    fn keep_answer(&mut self, lookup: Box<Lookup>, at: Instant, text: Vec<u8>) {
        const KEPT_FOR: Duration = Duration::from_secs(120);
        self.answers.retain(|_, (at, _)| at.elapsed() < KEPT_FOR);
        if self.answers.values().map(|(_, text)| text.len()).sum::<usize>() < MAX_HELD_BYTES {
            self.answers.insert(lookup, (at, text));
        }
    }

    pub fn note_finding(&mut self, cause: Cause) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string().replace(':', "");
        self.due.get_or_insert((Instant::now() + AFTER, format!("{PREFIX}{time}-{}{SUFFIX}", cause.id())));
    }

    pub fn flush(&mut self) {
        if self.due.as_ref().is_some_and(|(due, _)| Instant::now() >= *due) {
            self.write_out();
        }
    }

    fn write_out(&mut self) {
        let (Some((_, name)), Some((files, _))) = (self.due.take(), &self.writer) else { return };
        let earlier =
            self.state.iter().map(|(_, text)| text).chain(self.answers.values().map(|(_, text)| text));
        let lines =
            [&self.header].into_iter().chain(earlier).chain(self.latest.iter().map(|(.., text)| text));
        let text = lines.flatten().copied().chain(line(&Input::Finish(kernel::now()))).collect();
        if files.try_send((name, text)).is_err() {
            tracing::warn!("a finding was not recorded, since the disk is slow");
        }
    }
}

impl Drop for Excerpts {
    fn drop(&mut self) {
        self.write_out();
        if let Some((files, writer)) = self.writer.take() {
            drop(files);
            _ = writer.join();
        }
    }
}

/// Makes room first, and only among its own files. Their names sort by time.
fn write(folder: &Path, name: &str, text: &[u8]) -> io::Result<()> {
    let mut packed = GzEncoder::new(Vec::new(), Compression::fast());
    packed.write_all(text)?;
    let packed = packed.finish()?;
    let is_ours = |name: &str| {
        name.strip_prefix(PREFIX)
            .is_some_and(|rest| rest.starts_with('2') && rest.contains("Z-") && rest.ends_with(SUFFIX))
    };
    let ours =
        fs::read_dir(folder)?.flatten().filter(|entry| entry.file_name().to_str().is_some_and(is_ours));
    let mut files: Vec<(PathBuf, u64)> =
        ours.filter_map(|entry| Some((entry.path(), entry.metadata().ok()?.len()))).collect();
    files.sort_unstable();
    let mut total = packed.len() as u64;
    for (count, (path, size)) in files.iter().rev().enumerate() {
        total += size;
        if total > MAX_FOLDER_BYTES || count + 1 >= MAX_FILES {
            fs::remove_file(path)?;
        }
    }
    File::create_new(folder.join(name))?.write_all(&packed)
}
