//! How a command ends: with its summary, and whether it found something.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use probe_model::{finding::Outcome, text::counted};
use tokio::time::sleep;

use super::Report;
use crate::signals::Signals;

/// After a signal, a reader of stdout that has stalled is not waited for any longer.
const LAST_WORDS: Duration = Duration::from_secs(3);

/// Whether something was found.
pub type Found = bool;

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

pub fn require_pods(asked: usize, min_pods: usize) -> Result<()> {
    ensure!(
        asked >= min_pods,
        "the check asked from {}, and --min-pods is {min_pods}",
        counted(asked, "pod")
    );
    Ok(())
}
