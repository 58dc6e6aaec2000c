//! What the kernel counts by itself: DNS queries, and connections to a range.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::time::Time;

/// By rcode. The last takes all the others.
pub const ANSWERS: [&str; 7] = ["noerror", "formerr", "servfail", "nxdomain", "notimp", "refused", "other"];
/// The upper ends of the buckets of [`Counts::latencies`], in seconds. One more bucket takes the rest.
pub const LATENCY_BOUNDS: [f64; 8] = [0.001, 0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.0];

/// Since the last reading.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    pub answers: [u64; ANSWERS.len()],
    pub latencies: [u64; LATENCY_BOUNDS.len() + 1],
    pub nanoseconds: u64,
    /// Those that worked, and have no flow.
    pub unfollowed: u64,
    /// Those of them that were pods', and not the host's.
    pub of_pods: u64,
    pub silent: u64,
    pub dropped: u64,
    /// There was no room to await their answers.
    pub untracked: u64,
    pub last_answer: Time,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Counted {
    Queries {
        dialled: SocketAddr,
        endpoint: SocketAddr,
        counts: Counts,
    },
    Inbound(Counts),
    /// To the target that has this address and this prefix length.
    Connections {
        address: SocketAddr,
        prefix_length: u8,
        counts: Counts,
    },
}
