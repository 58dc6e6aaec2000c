//! What the engine is given, and what it gives back.

use std::{
    net::{IpAddr, SocketAddr},
    time::{Duration, SystemTime},
};

use serde::{Deserialize, Serialize};

use crate::{
    counts::{Counted, Counts},
    dataplane::Dataplane,
    digest::{FlowNote, Kind, Precedent, Success, Totals},
    event::{Event, Namespace, Tuple},
    expectation::Expectation,
    finding::{Client, Connection, Finding},
    host::Reply,
    lookup::{Answer, Counters, Lookup},
    node::{Exit, Instance, NodeInfo},
    passage::Crossing,
    recording::{Conclusion, Milestone},
    target::{Target, TargetName},
    time::Time,
    timing::{Histogram, Served, Timed, Timings},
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
    /// Requests that take this long are findings.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub slow: Option<Duration>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub inbound: bool,
    /// Give each connection's path, and not only each finding's.
    #[serde(skip)]
    pub paths: bool,
    /// Give each connection's [`Passage`](crate::passage::Passage).
    #[serde(skip)]
    pub passages: bool,
}

impl Settings {
    /// Silence has no witness, so it is held like a drop: a late answer makes it merely slow.
    pub fn silence_hold(&self) -> Duration {
        self.timeout.max(SILENCE_HOLD.min(self.timeout.saturating_mul(2)))
    }
}

/// Shorter than a drop is held, since silence is examined only afterwards, which may mean reading a large ruleset.
pub const SILENCE_HOLD: Duration = Duration::from_secs(2);
/// How long a DNS query's answer is awaited. The common resolvers give up or ask again after 5 s.
pub const LONGEST_DNS_WAIT: Duration = Duration::from_secs(6);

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
    /// Records were lost until `at`: only these clients', or else anyone's.
    LostOf {
        at: Time,
        count: u64,
        clients: Option<Vec<IpAddr>>,
    },
    Counted(Counted),
    Timed(Box<Timed>),
    /// A server on this node kept a client elsewhere waiting.
    Served(Box<Served>),
    /// The slow look-up that ended then is part of a connection's first request, which has its own record.
    Carried(Time),
    Timings(Box<Timings>),
    /// So many requests were not timed, since a table in the kernel was full.
    Untimed(u64),
    /// A link or a route of the node has changed.
    Rewired,
    /// `check` looked a target's name up for the client at `tuple`'s source, and its resolver knew no address.
    NameUnknown {
        at: Time,
        namespace: Namespace,
        tuple: Tuple,
        target: TargetName,
        name: String,
    },
    Answer(Box<Lookup>, Answer),
    /// Whether the per-packet hooks are attached.
    Tracing(bool),
    Targets(Vec<Target>),
    Exits(Vec<Exit>),
    /// The one that the node's devices show.
    Dataplane(Option<Dataplane>),
    /// No program could be put on this exit.
    Unwatched {
        exit: String,
        reason: String,
    },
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
    /// The time, as events that a recording leaves out had advanced it.
    Now(Time),
    /// About the flow of the last event.
    Note(FlowNote),
    Precedent(Time, Precedent),
    Totals(Totals),
    /// A request that worked came into the node, or left it. Only a join reads it, like the next two.
    Crossed {
        at: Time,
        is_inbound: bool,
        crossing: Crossing,
    },
    /// Requests came in from `since` to `until` that were too many to list.
    Unlisted {
        since: Time,
        until: Time,
    },
    Reached(Milestone, Time),
    /// The run's conclusion, for the replay's report. The engine ignores it.
    Concluded(Box<Conclusion>),
    /// Judge what is pending: no more events will come.
    Finish(Time),
}

#[derive(Clone, Debug)]
pub enum Effect {
    Lookup(Lookup),
    /// Attach the per-packet hooks, or detach them.
    Lease(bool),
    /// Silence that the client is still waiting out. It is shown now, and counts only if a `Finding` follows.
    Announced(Box<Finding>),
    Finding {
        finding: Box<Finding>,
        repeat: bool,
        is_announced: bool,
    },
    /// A request got its answer after its finding was shown.
    Answered {
        finding: Box<Finding>,
        after: Duration,
        /// The finding was only announced, and is wrong. Otherwise packets were really lost.
        is_withdrawn: bool,
    },
    Connection(Box<Connection>),
    Drop {
        target: TargetName,
        reason: String,
    },
    /// `endpoint` is given for DNS queries.
    Counted {
        target: TargetName,
        endpoint: Option<SocketAddr>,
        counts: Box<Counts>,
    },
    /// So many requests were timed. A recording has no histogram of them.
    Timed {
        target: TargetName,
        requests: u64,
        histogram: Option<Box<Histogram>>,
    },
    Untimed(u64),
    /// Only a join uses it.
    Served(Box<Served>),
    /// Connections that a recording has only counted.
    Total(Kind, u64),
    /// A counted connection that worked, and when it began.
    Worked(Success, SystemTime),
    /// IMDS answered so many requests of this client that bore no token.
    Tokenless(Client, u64),
    TokenTtl(u8),
    HopLimitNeeded(u8),
    Counters(Counters),
    /// Events that the ring or a table had no room for.
    Lost(u64),
    /// Something could not be read, so failures may go unexplained.
    Blind(String),
}

impl Effect {
    /// One that was not announced before.
    pub fn finding(finding: Finding, repeat: bool) -> Self {
        Self::Finding { finding: Box::new(finding), repeat, is_announced: false }
    }

    pub fn unwatched(exit: &str, reason: &str) -> Self {
        Self::Blind(format!("probe cannot watch {exit}, so replies may go unseen: {reason}."))
    }

    pub fn unread(lookup: &Lookup, reason: &str) -> Self {
        Self::Blind(format!("probe could not read {}: {reason}.", lookup.subject()))
    }
}
