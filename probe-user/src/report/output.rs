//! Writes to stdout from a thread of its own, so that a reader that stalls cannot stall the tracing.

use std::{
    io::{self, IsTerminal, Write},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering},
        mpsc::{Receiver, Sender, channel},
    },
    thread,
};

use tokio::sync::oneshot;

const MAX_QUEUED_BYTES: usize = 8 << 20;
const CLEAR_LINE: &str = "\r\x1b[2K";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stream {
    Stdout,
    /// Used while the recording goes to stdout.
    Stderr,
    /// On a node that a workstation runs, which makes the report itself.
    Nowhere,
}

enum Item {
    Lines(String),
    Status(String),
    End(oneshot::Sender<io::Result<()>>),
}

#[derive(Default)]
struct Shared {
    queued: AtomicUsize,
    closed: AtomicBool,
}

pub struct Output {
    items: Sender<Item>,
    shared: Arc<Shared>,
    has_terminal: bool,
    /// Wait for room in the queue, rather than leave lines out.
    pub patient: bool,
}

// The thread runs until it is told to end, so sends do not fail before that.
impl Output {
    pub fn start(stream: Stream) -> io::Result<Self> {
        let ((items, queue), shared) = (channel(), Arc::<Shared>::default());
        let for_writer = shared.clone();
        thread::Builder::new()
            .name("probe-output".to_owned())
            .spawn(move || write_all(queue, stream, &for_writer))?;
        let has_terminal =
            io::stderr().is_terminal() && std::env::var_os("TERM").is_none_or(|name| name != "dumb");
        Ok(Self { items, shared, has_terminal, patient: false })
    }

    /// False if the queue is full, and the lines were left out.
    pub fn print(&self, lines: String) -> bool {
        let has_room = || self.shared.queued.load(Ordering::Relaxed) < MAX_QUEUED_BYTES;
        while self.patient && !has_room() {
            thread::sleep(std::time::Duration::from_millis(10));
        }
        let has_room = has_room();
        if has_room {
            self.queue(lines);
        }
        has_room
    }

    pub fn print_last(self, lines: String) -> Self {
        self.queue(lines);
        self
    }

    /// Queues the lines, however full the queue is.
    pub fn queue(&self, lines: String) {
        self.shared.queued.fetch_add(lines.len(), Ordering::Relaxed);
        _ = self.items.send(Item::Lines(lines));
    }

    pub fn status(&self, line: &str) {
        if self.has_terminal && self.shared.queued.load(Ordering::Relaxed) == 0 {
            self.shared.queued.fetch_add(line.len(), Ordering::Relaxed);
            _ = self.items.send(Item::Status(line.to_owned()));
        }
    }

    /// Writes what is queued and clears the status line. Nothing is written afterwards.
    pub async fn settle(&self) {
        let (done, written) = oneshot::channel();
        _ = self.items.send(Item::End(done));
        _ = written.await;
    }

    pub fn is_open(&self) -> bool {
        !self.shared.closed.load(Ordering::Relaxed)
    }

    /// Waits until everything has been written. A reader that stops early, such as `head`, is no error.
    pub async fn close(self) -> io::Result<()> {
        let (done, written) = oneshot::channel();
        _ = self.items.send(Item::End(done));
        written.await.unwrap_or(Ok(()))
    }
}

fn write_all(queue: Receiver<Item>, stream: Stream, shared: &Shared) {
    let mut out: Box<dyn Write> = match stream {
        Stream::Stdout => Box::new(io::stdout()),
        Stream::Stderr => Box::new(io::stderr()),
        Stream::Nowhere => Box::new(io::sink()),
    };
    let (mut showing_status, mut result) = (false, Ok(()));
    for item in queue {
        // A terminal that cannot show the status line is no reason to stop.
        if std::mem::take(&mut showing_status) {
            _ = write!(io::stderr(), "{CLEAR_LINE}");
        }
        match &item {
            Item::Lines(lines) => {
                if let Err(error) = out.write_all(lines.as_bytes()).and_then(|()| out.flush())
                    && !shared.closed.swap(true, Ordering::Relaxed)
                    && error.kind() != io::ErrorKind::BrokenPipe
                {
                    tracing::error!("cannot write to stdout: {error}");
                    result = Err(error);
                }
            }
            // Without wrapping, a narrow terminal still has only one line to clear.
            Item::Status(line) => showing_status = write!(io::stderr(), "\x1b[?7l{line}\x1b[?7h").is_ok(),
            Item::End(_) => {}
        }
        match item {
            Item::Lines(text) | Item::Status(text) => {
                _ = shared.queued.fetch_sub(text.len(), Ordering::Relaxed)
            }
            Item::End(done) => return done.send(result).unwrap_or_default(),
        }
    }
}
