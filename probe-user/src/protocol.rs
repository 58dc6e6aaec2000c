//! What a workstation and a node's `probe agent` say to each other, over the agent's stdin and stdout.
//!
//! A frame is one line of JSON. Each side begins with its `Hello`, whose form never changes.
//!
//! ```text
//! workstation   Hello  Start               Go            [Finish]        Stop
//! node          Hello         Recorded...  Ready  ...    Done       ...  Recorded...  Ended
//! ```

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::plan::{Plan, Work};

/// Raise it with any change to a frame, and with the recordings' format, since the workstation replays them.
const VERSION: u32 = 1;
/// Each side sends something at least this often.
pub const HEARTBEAT: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
pub struct Hello {
    probe_protocol: u32,
    release: String,
}

impl Hello {
    pub fn ours() -> Self {
        Self { probe_protocol: VERSION, release: env!("CARGO_PKG_VERSION").to_owned() }
    }

    /// Says why the other side, which sent this, cannot be worked with.
    pub fn mismatch(&self) -> Option<String> {
        let Self { probe_protocol: theirs, release } = self;
        (*theirs != VERSION).then(|| {
            format!(
                "is release {release} with protocol {theirs}, and this one is {} with protocol {VERSION}",
                Self::ours().release
            )
        })
    }
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToNode {
    Start(Box<Plan>, Work),
    /// The requests may start. With the run's id if all its nodes are recording.
    Go(Option<u64>),
    /// End this node's own part early, and go on recording for the others.
    Finish,
    /// Every node is done, so end the recording. The end of stdin does that too, but proves nothing of the others.
    Stop,
    Alive,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FromNode {
    /// Whole lines of the recording.
    Recorded(String),
    /// Its hooks are live.
    Ready,
    /// A failure, in a few words. What explains it has been sent before.
    Finding(String),
    /// Its own part is over.
    Done,
    /// The node has ended. It says why if its recording is missing or incomplete.
    Ended(Option<String>),
    Alive,
}

pub fn encode(frame: &impl Serialize) -> std::io::Result<String> {
    Ok(serde_json::to_string(frame)? + "\n")
}
