//! Where the time of a request went, under `--slow`.

use std::{
    net::{IpAddr, SocketAddr},
    ops::{Index, IndexMut},
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{
    counts::LATENCY_BOUNDS,
    event::{Connect, Namespace},
    time::Time,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Stage {
    Lookups,
    Resend,
    Queue,
    Accept,
    Unread,
    Server,
    Network,
}

impl Stage {
    pub const ALL: [Self; 7] =
        [Self::Lookups, Self::Resend, Self::Queue, Self::Accept, Self::Unread, Self::Server, Self::Network];

    pub fn id(self) -> &'static str {
        ["lookups", "resend", "queue", "accept", "unread", "server", "network"][self as usize]
    }
}

/// Microseconds, by stage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Budget(pub [u32; Stage::ALL.len()]);

/// One line of a budget, as it is shown.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Share {
    pub stage: Stage,
    pub ms: f64,
}

impl Index<Stage> for Budget {
    type Output = u32;

    fn index(&self, stage: Stage) -> &u32 {
        &self.0[stage as usize]
    }
}

impl IndexMut<Stage> for Budget {
    fn index_mut(&mut self, stage: Stage) -> &mut u32 {
        &mut self.0[stage as usize]
    }
}

impl Budget {
    pub fn of(&self, stage: Stage) -> Duration {
        Duration::from_micros(self[stage].into())
    }

    pub fn total(&self) -> Duration {
        Stage::ALL.into_iter().map(|stage| self.of(stage)).sum()
    }

    pub fn largest(&self) -> Stage {
        Stage::ALL.into_iter().max_by_key(|stage| self[*stage]).unwrap_or(Stage::Network)
    }

    /// Whether the stage has a tenth of the whole.
    pub fn matters(&self, stage: Stage) -> bool {
        self[stage] > 0 && self.of(stage) * 10 >= self.total()
    }

    pub fn shares(&self) -> Vec<Share> {
        let spent = Stage::ALL.into_iter().filter(|stage| self[*stage] > 0);
        spent.map(|stage| Share { stage, ms: f64::from(self[stage]) / 1000.0 }).collect()
    }

    /// Moves up to `most`, and gives what is left of that.
    pub fn shift(&mut self, from: Stage, to: Stage, most: u32) -> u32 {
        let moved = self[from].min(most);
        self[from] -= moved;
        self[to] = self[to].saturating_add(moved);
        most - moved
    }
}

/// A request that worked, and was slow.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timed {
    pub started: Time,
    pub ended: Time,
    /// That of its socket. For a look-up it is that of the task which ran, and which may not be its client.
    pub namespace: Namespace,
    pub connect: Connect,
    pub budget: Budget,
    /// It was only a handshake, since the client asked nothing.
    pub is_handshake: bool,
    /// The sequence number of the answer's first byte; or the id and the port of the first query.
    pub answer_seq: u32,
    pub round_trip_micros: u32,
    pub resends: u32,
    /// The DNS queries that it took, and those of them that got NXDOMAIN.
    pub queries: u16,
    pub misses: u16,
    /// The device in whose qdisc it last sat.
    pub queue: Option<(Namespace, u32)>,
    pub served: Option<Served>,
    /// How many requests of its client to its target have been timed.
    pub requests: u64,
}

/// A server's side of a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Served {
    pub namespace: Namespace,
    pub address: SocketAddr,
    /// Unknown until it has read.
    pub process: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pod: Option<String>,
    /// These two tell the request, on either node.
    pub first_seq: u32,
    pub answer_seq: u32,
    /// It has only the server's own stages.
    pub budget: Budget,
    /// For how long the process's cgroup was throttled meanwhile, summed over CPUs.
    pub throttled_micros: u32,
}

/// The requests of one client to one target, since the last reading.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Timings {
    pub client: Whose,
    pub target: Aim,
    pub histogram: Histogram,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Whose {
    Namespace(Namespace),
    Address(IpAddr),
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Aim {
    Address(SocketAddr),
    /// With its prefix length.
    Range(SocketAddr, u8),
    Inbound,
}

/// By stage, and then for the whole.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram(pub [Row; Stage::ALL.len() + 1]);

/// The requests that spent any time in a stage.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub buckets: [u64; LATENCY_BOUNDS.len() + 1],
    pub micros: u64,
}

impl Histogram {
    pub fn requests(&self) -> u64 {
        self.0[Stage::ALL.len()].buckets.iter().fold(0, |sum, count| sum.saturating_add(*count))
    }
}

/// A span as people say it.
pub fn span(span: Duration) -> String {
    match span.as_secs_f64() {
        seconds @ 0.9995.. => format!("{seconds:.1} s"),
        seconds @ 0.00995.. => format!("{:.0} ms", seconds * 1000.0),
        seconds => format!("{:.1} ms", seconds * 1000.0),
    }
}
