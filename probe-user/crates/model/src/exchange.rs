//! What the engine is given, and what it gives back.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{
    event::{Event, Namespace, Tuple},
    expectation::Expectation,
    finding::{Connection, Finding},
    host::Reply,
    lookup::{Answer, Counters, Lookup},
    node::{Exit, Instance, NodeInfo},
    target::{Target, TargetName},
    time::Time,
};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Trace,
    Check,
    Daemon,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub mode: Mode,
    pub node: NodeInfo,
    pub namespace: Namespace,
    pub timeout: Duration,
    pub expectations: Vec<Expectation>,
    pub pod: Option<String>,
    /// Without that hook, a flow starts at its first packet.
    pub sees_connect: bool,
    /// Whether packets say if they bear a token. Those in recordings of format 1 do not.
    pub sees_tokens: bool,
    pub instance: Instance,
    /// Give each connection's path, and not only each finding's.
    #[serde(skip)]
    pub paths: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[expect(clippy::large_enum_variant, reason = "nearly every input is an event, which a box would only slow")]
pub enum Input {
    Event(Event),
    /// Every event up to this time has been given.
    Tick(Time),
    /// The time since 1970 at which the events' clock read zero.
    Booted(Duration),
    Lost(u64),
    Answer(Box<Lookup>, Answer),
    /// Whether the per-packet hooks are attached.
    Tracing(bool),
    Targets(Vec<Target>),
    Exits(Vec<Exit>),
    /// This inode now stands for another namespace.
    Replaced(Namespace),
    /// `check` met a metadata service that has no tokens.
    ForeignMetadata,
    /// How a request of `check` ended, where no hook could see it.
    Attempt {
        at: Time,
        namespace: Namespace,
        tuple: Tuple,
        reply: Reply,
    },
    /// Judge what is pending: no more events will come.
    Finish(Time),
}

#[derive(Debug)]
pub enum Effect {
    Lookup(Lookup),
    /// Attach the per-packet hooks, or detach them.
    Lease(bool),
    Finding {
        finding: Box<Finding>,
        repeat: bool,
    },
    Connection(Box<Connection>),
    Drop {
        target: TargetName,
        reason: String,
    },
    TokenTtl(u8),
    HopLimitNeeded(u8),
    Counters(Counters),
    /// Events that the ring or a table had no room for.
    Lost(u64),
    /// Something could not be read, so failures may go unexplained.
    Blind(String),
}

impl Effect {
    pub fn unread(lookup: &Lookup, reason: &str) -> Self {
        Self::Blind(format!("probe could not read {}: {reason}.", lookup.subject()))
    }
}
