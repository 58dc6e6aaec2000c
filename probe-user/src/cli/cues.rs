//! A workstation starts and stops its nodes together, by lines on their stdin.

use std::{io::BufRead, sync::OnceLock};

use anyhow::{Context, Result};
use tokio::sync::watch;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cue {
    Wait,
    /// Every node records, so the requests may start.
    Go,
    /// Also given by the end of stdin, as when the workstation vanishes.
    Stop,
}

pub const GO: &str = "go";
pub const STOP: &str = "stop";
/// A node says this on stderr when its own requests are over.
pub const DONE: &str = r#"{"type":"done"}"#;

static CUES: OnceLock<watch::Receiver<Cue>> = OnceLock::new();

/// The first line is the command, as a JSON array, so that no shell reads it.
pub fn listen() -> Result<Vec<String>> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let arguments =
        serde_json::from_str(&line).context("`probe agent` is for a workstation's probe to call")?;
    let (sender, receiver) = watch::channel(Cue::Wait);
    _ = CUES.set(receiver);
    std::thread::Builder::new().spawn(move || {
        let lines = std::io::stdin().lock().lines().map_while(Result::ok);
        lines.take_while(|line| line == GO).for_each(|_| _ = sender.send(Cue::Go));
        _ = sender.send(Cue::Stop);
    })?;
    Ok(arguments)
}

pub fn are_given() -> bool {
    CUES.get().is_some()
}

/// Never returns where there are no cues.
pub async fn until(wanted: Cue) {
    match CUES.get() {
        Some(cues) => _ = cues.clone().wait_for(|cue| *cue >= wanted).await,
        None => std::future::pending().await,
    }
}
