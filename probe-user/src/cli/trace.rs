//! `probe trace`.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{interval, sleep};

use super::{
    Found,
    session::{Flags, RecordFlag, Scene, Session, duration},
};
use crate::{
    engine::Mode,
    model::{finding::Outcome, text::counted},
    report::Tally,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    #[command(flatten)]
    record: RecordFlag,
    /// Stop after this long [default: at Ctrl-C]
    #[arg(long, env = "PROBE_DURATION", value_parser = duration)]
    duration: Option<Duration>,
}

pub async fn run(Arguments { flags, record, duration }: Arguments) -> Result<Found> {
    let mut session =
        Session::start(&flags, &Scene::survey(&flags)?, Mode::Trace, record.record.as_deref()).await?;
    let mut end = Box::pin(sleep(duration.unwrap_or(Duration::MAX)));
    let mut redraw = interval(Duration::from_millis(500));
    while session.report.is_heard() {
        tokio::select! {
            effects = session.driver.next() => effects.iter().for_each(|effect| session.report.take(effect)),
            _ = redraw.tick() => session.report.status(&status(&session.report.tally, session.started.elapsed())),
            () = session.signals.next() => break,
            () = &mut end => break,
        }
    }
    Ok(session.end().await)
}

fn status(tally: &Tally, watched: Duration) -> String {
    let targets = tally.outcomes.iter().map(|(target, counts)| {
        format!(
            ", {} {}/{} ok",
            target.id(),
            counts.get(&Outcome::Ok).unwrap_or(&0),
            counts.values().sum::<u64>()
        )
    });
    format!(
        "watching for {} s{}; {}. Ctrl-C ends.",
        watched.as_secs(),
        targets.collect::<String>(),
        counted(tally.findings, "finding")
    )
}
