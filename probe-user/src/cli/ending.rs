//! How a command ends: signals, and its summary.

use std::time::Duration;

use anyhow::{Context, Result};
use probe_model::finding::Outcome;
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::sleep,
};

use super::{
    Found,
    cues::{self, Cue},
};
use crate::report::Report;

/// After a signal, a reader of stdout that has stalled is not waited for any longer.
const LAST_WORDS: Duration = Duration::from_secs(3);

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    pub received: bool,
}

impl Signals {
    pub fn new() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            received: false,
        })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            () = cues::until(Cue::Stop) => {}
        }
        self.received = true;
    }

    pub async fn unless_received<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        if self.received {
            return None;
        }
        tokio::select! {
            done = work => Some(done),
            () = self.next() => None,
        }
    }
}

pub async fn summarise(report: Report, watched: Duration, mut signals: Signals) -> Result<Found> {
    let found = report.tally.findings + report.tally.with_outcome(Outcome::Undiagnosed) > 0;
    let impatience = async {
        if !signals.received {
            signals.next().await;
        }
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        written = report.summarise(watched).close() => written.context("the results were not written")?,
        () = impatience => {}
    }
    Ok(found)
}
