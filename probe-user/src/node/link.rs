//! The node's end of the [protocol](crate::protocol).

use std::{
    io::{self, BufRead, IsTerminal, Read},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use probe_model::{exchange::Effect, finding::Finding};
use serde::de::DeserializeOwned;
use tokio::{sync::watch, time::timeout};

use crate::{
    plan::{Plan, Work},
    protocol::{FromNode, HEARTBEAT, Hello, ToNode, encode},
    report::output::{Output, Stream},
};

const MAX_FRAME_BYTES: u64 = 16 << 20;
/// A workstation that says nothing for so long has gone, although its connection may stay open for hours.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);

/// What the workstation has said so far.
#[derive(Clone, Copy, Default)]
pub struct Instructions {
    pub may_go: bool,
    /// Given with `may_go`, if all nodes of the run were recording by then.
    pub run: Option<u64>,
    pub must_finish: bool,
    pub must_stop: bool,
    /// Otherwise `must_stop` means that the workstation has gone.
    pub are_all_done: bool,
}

#[derive(Clone)]
pub struct Link {
    output: Arc<Output>,
    instructions: watch::Receiver<Instructions>,
}

fn read<T: DeserializeOwned>() -> Option<T> {
    let mut line = String::new();
    io::stdin().lock().take(MAX_FRAME_BYTES).read_line(&mut line).ok()?;
    serde_json::from_str(&line).ok()
}

impl Link {
    pub fn accept() -> Result<(Self, Plan, Work)> {
        ensure!(!io::stdin().is_terminal(), "`probe agent` is for a workstation's probe to call");
        let theirs: Hello =
            read().context("the workstation's probe is older than this node's; upgrade it")?;
        // Written at once, since an error would end the process before a queue was empty.
        io::Write::write_all(&mut io::stdout(), encode(&Hello::ours())?.as_bytes())?;
        if let Some(mismatch) = theirs.mismatch() {
            bail!("the workstation's probe {mismatch}");
        }
        let Some(ToNode::Start(plan, work)) = read() else { bail!("the workstation sent no plan") };
        let (sender, instructions) = watch::channel(Instructions::default());
        let link = Self { output: Arc::new(Output::start(Stream::Stdout)?), instructions };
        let ((frames, heard), heart) = (mpsc::sync_channel(1), link.clone());
        thread::Builder::new()
            .spawn(move || std::iter::from_fn(read).try_for_each(|frame| frames.send(frame)))?;
        thread::Builder::new().spawn(move || follow(&heard, &sender))?;
        thread::Builder::new().spawn(move || {
            loop {
                thread::sleep(HEARTBEAT);
                heart.send(&FromNode::Alive);
            }
        })?;
        Ok((link, *plan, work))
    }

    /// False if too much is waiting to be sent.
    pub fn send(&self, frame: &FromNode) -> bool {
        encode(frame).is_ok_and(|line| self.output.print(line))
    }

    /// Names a new failure, so that the user need not wait for the report.
    pub fn announce(&self, effect: &Effect) {
        if let Effect::Announced(finding) | Effect::Finding { finding, repeat: false, is_announced: false } =
            effect
        {
            let Finding { client, target, diagnosis, .. } = &**finding;
            let who =
                client.as_ref().map(|client| client.pod.clone().unwrap_or_else(|| client.ip.to_string()));
            self.send(&FromNode::Finding(format!(
                "{} -> {}: {}",
                who.unwrap_or_default(),
                target.id(),
                diagnosis.cause().id()
            )));
        }
    }

    pub async fn until(&self, has_come: impl Fn(&Instructions) -> bool) -> Instructions {
        let mut instructions = self.instructions.clone();
        _ = instructions.wait_for(|instructions| has_come(instructions) || instructions.must_stop).await;
        *instructions.borrow()
    }

    pub async fn end(&self, failure: Option<String>) {
        if let Ok(line) = encode(&FromNode::Ended(failure)) {
            self.output.queue(line);
        }
        _ = timeout(LONGEST_SILENCE, self.output.settle()).await;
    }
}

fn follow(frames: &mpsc::Receiver<ToNode>, instructions: &watch::Sender<Instructions>) {
    while let Ok(frame) = frames.recv_timeout(LONGEST_SILENCE) {
        instructions.send_modify(|instructions| match frame {
            ToNode::Go(run) => (instructions.may_go, instructions.run) = (true, run),
            ToNode::Finish => instructions.must_finish = true,
            ToNode::Stop => (instructions.must_stop, instructions.are_all_done) = (true, true),
            ToNode::Start(..) | ToNode::Alive => {}
        });
    }
    instructions.send_modify(|instructions| instructions.must_stop = true);
}

/// Sends what is written as frames of the recording.
impl io::Write for Link {
    fn write(&mut self, lines: &[u8]) -> io::Result<usize> {
        let is_sent = self.send(&FromNode::Recorded(String::from_utf8_lossy(lines).into_owned()));
        is_sent
            .then_some(lines.len())
            .ok_or_else(|| io::Error::other("the link to the workstation is too slow"))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
