//! What stays in the kernel while requests work: those that await an answer, and counts of those that got one.

use bytemuck::{Pod, Zeroable};

use crate::Endpoint;

/// How many requests can wait at once.
pub const SLOTS: u32 = 4096;
/// The upper ends of the buckets of [`Counts::latencies`], in microseconds. One more bucket takes the rest.
pub const LATENCY_BOUNDS: [u32; 8] = [1000, 5000, 25_000, 100_000, 250_000, 500_000, 1_000_000, 2_000_000];

/// In [`Request::flags`]: its packets are reported too.
pub const FOLLOWED: u16 = 1;
/// In [`Request::flags`]: it was seen in the node's namespace.
pub const IN_NODE: u16 = 1 << 1;
/// In [`Request::flags`]: it left the node by [`Request::device`].
pub const LEFT: u16 = 1 << 2;
/// In [`Request::flags`]: it is not for a target, and may be a resolver's own.
pub const ONWARD: u16 = 1 << 3;
/// In [`Request::flags`]: an answer reached the node.
pub const ANSWERED: u16 = 1 << 4;
/// In [`Request::flags`]: the node dropped it.
pub const DROPPED: u16 = 1 << 5;
/// In [`Request::flags`]: it came in from another node, which only a shared kernel shows beforehand.
pub const FOREIGN: u16 = 1 << 6;
/// In [`Request::flags`]: some fragments of its answer came, and not all.
pub const PARTIAL: u16 = 1 << 7;
/// In [`Request::flags`]: the client sent it again after it was [`OVERDUE`], so an answer may be to that.
pub const RESENT: u16 = 1 << 8;
/// In [`Request::flags`]: it came into the node by a device.
pub const FROM_POD: u16 = 1 << 9;
/// In [`Request::flags`]: it is a SYN from outside, under `--inbound`.
pub const INBOUND: u16 = 1 << 10;

/// In place of a slot's time: userspace is to take it at its next sweep.
pub const HANDED_OVER: u64 = 1;
/// In place of a slot's time: userspace has reported it as silent, and wants to hear of an answer.
pub const OVERDUE: u64 = 2;

/// A DNS query, or a SYN to a range or from outside.
#[repr(C, align(8))]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Request {
    /// `CLOCK_MONOTONIC`.
    pub started: u64,
    /// The initial sequence number; or the DNS id, and below it the source port.
    pub key: u32,
    /// [`FOLLOWED`] and its like.
    pub flags: u16,
    /// The rcode of the answer.
    pub rcode: u16,
    /// The namespace of its socket, or 0 if it was first seen later.
    pub namespace: u32,
    /// The node's device that it was last handed to, or 0.
    pub device: u32,
    /// Its firewall mark there.
    pub mark: u32,
    /// The `IPS_*` bits of its conntrack entry there, or 0 if it had none.
    pub status: u32,
    /// The exit that it came in by, if it is [`INBOUND`].
    pub arrived_by: u32,
    /// Its TTL there.
    pub arrived_ttl: u32,
    /// Its source before NAT.
    pub client: Endpoint,
    /// What the client asked for, and where the request was last seen heading.
    pub destination: Destination,
    /// Its source when it was last seen.
    pub source: Endpoint,
    /// The source and the destination of a tunnel's header. The protocol is 0 if there was none.
    pub outer: [Endpoint; 2],
}

/// The key of the `COUNTS` map. For a range, the second is zeros but for its port, which is the prefix length.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Destination {
    /// The target's address.
    pub dialled: Endpoint,
    /// The server behind it.
    pub endpoint: Endpoint,
}

impl Destination {
    /// That of all inbound connections, and the value of the pods' ranges.
    pub const INBOUND: Self = Self {
        dialled: Endpoint { address: [0; 4], port: 0, protocol: crate::TCP as u16 },
        endpoint: Endpoint { address: [0; 4], port: u8::MAX as u16, protocol: 0 },
    };

    /// No prefix is that long.
    #[inline(always)]
    pub fn is_inbound(&self) -> bool {
        self.endpoint.protocol == 0 && self.endpoint.port == Self::INBOUND.endpoint.port
    }
}

/// The value of the `COUNTS` map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Counts {
    /// By rcode, up to REFUSED, and then all others. A connection that is accepted counts as NOERROR.
    pub answers: [u64; 7],
    /// The answers, by [`LATENCY_BOUNDS`].
    pub latencies: [u64; 9],
    /// The sum of their latencies.
    pub nanoseconds: u64,
    /// Requests that worked and were not reported.
    pub unfollowed: u64,
    /// Those of them that were pods'.
    pub of_pods: u64,
    /// Queries that the node dropped.
    pub dropped: u64,
    /// Requests that found no slot, so that their fate is unknown.
    pub untracked: u64,
    /// When the latest answer came.
    pub last_answer: u64,
}

/// The key of the `RANGES` trie. Port 0 stands for every port.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct RangeKey {
    /// In host order. All its bits belong to the prefix.
    pub port: u32,
    /// As in [`Endpoint`].
    pub address: [u32; 4],
}
