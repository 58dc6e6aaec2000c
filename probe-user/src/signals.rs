//! What ends a run early.

use std::{future::pending, sync::LazyLock};

use anyhow::Result;
use nix::sys::signal::{SigHandler, Signal::SIGHUP};
use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    /// `None` under `nohup`.
    hangup: Option<Signal>,
    pub received: bool,
}

/// Whether the process was started with SIGHUP ignored.
fn ignores_hangups() -> bool {
    static IGNORES: LazyLock<bool> = LazyLock::new(|| {
        // SAFETY: it installs no handler, and the one that it replaces is only looked at.
        let before = unsafe { nix::sys::signal::signal(SIGHUP, SigHandler::SigIgn) };
        matches!(before, Ok(SigHandler::SigIgn))
    });
    *IGNORES
}

impl Signals {
    pub fn new() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!ignores_hangups()).then(|| signal(SignalKind::hangup())).transpose()?,
            received: false,
        })
    }

    pub async fn next(&mut self) {
        let hangup = async {
            match &mut self.hangup {
                Some(hangup) => hangup.recv().await,
                None => pending().await,
            }
        };
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            _ = hangup => {}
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
