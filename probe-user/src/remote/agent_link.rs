//! The workstation's end of the [protocol](crate::protocol), with one node.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::StreamExt;
use serde::Serialize;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    time::{Instant, interval, sleep_until, timeout},
};
use tokio_util::codec::{FramedRead, LinesCodec};

use super::{
    barrier::{Participant, Stage},
    store::Store,
};
use crate::{
    plan::{Plan, Work},
    protocol::{FromNode, HEARTBEAT, Hello, ToNode, encode},
};

/// A node gets this long to connect, to take the binary, or to load the programs.
pub const TIME_TO_START: Duration = Duration::from_secs(180);
pub const LONGEST_CHECK: Duration = Duration::from_secs(600);
const TIME_TO_END: Duration = Duration::from_secs(60);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const MAX_FRAME_BYTES: usize = 64 << 20;

/// The agent's output ended before its last frame. Its stderr may say why.
#[derive(Debug, thiserror::Error)]
pub enum Closed {
    #[error("it ended without a word")]
    BeforeHello,
    #[error("the connection was lost")]
    Later,
}

pub struct AgentLink<'a, R, W> {
    node: &'a str,
    participant: &'a Participant<'a>,
    frames: FramedRead<R, LinesCodec>,
    input: W,
}

impl<'a, R: AsyncRead + Unpin, W: AsyncWrite + Unpin> AgentLink<'a, R, W> {
    pub fn new(node: &'a str, participant: &'a Participant<'a>, output: R, input: W) -> Self {
        Self {
            node,
            participant,
            frames: FramedRead::new(output, LinesCodec::new_with_max_length(MAX_FRAME_BYTES)),
            input,
        }
    }

    /// A node that has gone is noticed by its output, after what it still sent has been read.
    async fn send(&mut self, frame: &impl Serialize) -> Result<()> {
        let line = encode(frame)?;
        let write = async {
            self.input.write_all(line.as_bytes()).await?;
            self.input.flush().await
        };
        timeout(LONGEST_SILENCE, write).await.map(drop).context("the connection hangs")
    }

    pub async fn greet(&mut self) -> Result<()> {
        self.send(&Hello::ours()).await?;
        let line = self.frames.next().await.and_then(Result::ok).ok_or(Closed::BeforeHello)?;
        let theirs: Hello = serde_json::from_str(&line).ok().context("what answers there is not probe")?;
        theirs.mismatch().map_or(Ok(()), |mismatch| bail!("its probe {mismatch}; give both the same release"))
    }

    /// Whatever the result, `store` has what arrived.
    pub async fn run(mut self, plan: Plan, work: Work, store: &mut Store) -> Result<()> {
        let (participant, barrier) = (self.participant, self.participant.barrier);
        let names_failures = matches!(work, Work::Trace(_));
        let time_to_work = match work {
            Work::Trace(duration) => duration.map(|duration| duration + TIME_TO_END),
            Work::Check(_) => Some(LONGEST_CHECK),
        };
        self.send(&ToNode::Start(Box::new(plan), work)).await?;
        let (mut said_go, mut said_finish, mut said_stop, mut is_ready) = (false, false, false, false);
        let (mut heard, mut heartbeat) = (Instant::now(), interval(HEARTBEAT));
        // The deadline covers only what this node must send. The others have deadlines of their own.
        let mut due = Some((heard + TIME_TO_START, "probe did not start there"));
        loop {
            tokio::select! {
                biased;
                () = barrier.until_interrupted(2) => bail!("the run was interrupted twice"),
                () = barrier.until_interrupted(1), if !said_finish && !said_stop => {
                    if !is_ready {
                        bail!("the run was interrupted before it got there");
                    }
                    (said_finish, due) = (true, Some((Instant::now() + 2 * TIME_TO_END, "it did not end when it was told to")));
                    self.send(&ToNode::Finish).await?;
                }
                () = participant.until_all(Stage::Recording), if !said_go && !said_finish => {
                    (said_go, due) = (true, time_to_work.map(|span| (Instant::now() + span, "it did not finish")));
                    self.send(&ToNode::Go(barrier.run)).await?;
                }
                () = participant.until_all(Stage::Done), if !said_stop => {
                    (said_stop, due) = (true, Some((Instant::now() + TIME_TO_END, "it did not end when it was told to")));
                    self.send(&ToNode::Stop).await?;
                }
                _ = heartbeat.tick() => self.send(&ToNode::Alive).await?,
                line = self.frames.next() => {
                    heard = Instant::now();
                    let line = line.and_then(Result::ok).ok_or(Closed::Later)?;
                    // A frame that does not parse was cut.
                    match serde_json::from_str(&line).map_err(|_| Closed::Later)? {
                        FromNode::Recorded(lines) => store.append(&lines)?,
                        FromNode::Ready => {
                            (is_ready, due) = (true, None);
                            participant.reach(Stage::Recording);
                        }
                        FromNode::Finding(words) if names_failures => barrier.tell(self.node, &words),
                        FromNode::Done => {
                            due = None;
                            participant.reach(Stage::Done);
                        }
                        FromNode::Ended(failure) => return failure.map_or(Ok(()), |why| Err(anyhow!(why))),
                        FromNode::Finding(_) | FromNode::Alive => {}
                    }
                }
                () = sleep_until(heard + LONGEST_SILENCE) => bail!("nothing came from it for {} s", LONGEST_SILENCE.as_secs()),
                () = sleep_until(due.map_or(heard, |(at, _)| at)), if due.is_some() => bail!(due.map_or("", |(_, why)| why)),
            }
        }
    }
}
