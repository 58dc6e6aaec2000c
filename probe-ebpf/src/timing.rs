//! Where the time of a request goes, under `--slow`.

use bytemuck::{Pod, Zeroable};

use crate::{
    Endpoint,
    records::{Caller, Head},
    requests::{Destination, LATENCY_BOUNDS},
};

/// The indices of [`Timed::spent`].
pub mod stage {
    /// The search list was gone through.
    pub const LOOKUPS: usize = 0;
    /// A lost packet waited to be sent again.
    pub const RESEND: usize = 1;
    /// It sat in a qdisc.
    pub const QUEUE: usize = 2;
    /// It sat in the listener's queue.
    pub const ACCEPT: usize = 3;
    /// The server left it unread.
    pub const UNREAD: usize = 4;
    /// The server had it all.
    pub const SERVER: usize = 5;
    /// It was on its way.
    pub const NETWORK: usize = 6;
    /// The sum of the others.
    pub const TOTAL: usize = 7;
}

/// In [`Timed::flags`]: it includes its connection's handshake.
pub const HANDSHAKE: u32 = 1;
/// In [`Timed::flags`]: the client has sent data that is not answered yet.
pub const ASKED: u32 = 1 << 1;
/// In [`Timed::flags`]: the caller's namespace is that of whichever task was running.
pub const BY_TASK: u32 = 1 << 2;

/// The present request of a connection, or a look-up. It is reported if it was slow. Spans are in microseconds.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Timed {
    /// Its time is that of the answer.
    pub caller: Caller,
    /// Its server's side, if that is on this kernel; else zeros.
    pub served: Served,
    /// `CLOCK_MONOTONIC`, like the next two.
    pub started: u64,
    /// When its first byte was sent.
    pub asked: u64,
    /// Up to when [`Timed::spent`] accounts for it.
    pub since: u64,
    /// How many requests its histogram has had.
    pub requests: u64,
    /// By [`stage`].
    pub spent: [u32; 8],
    /// Its histogram.
    pub key: HistogramKey,
    /// Where it last sat in a qdisc.
    pub queue: Queue,
    /// [`HANDSHAKE`] and its like.
    pub flags: u32,
    /// The end of what the client had written when it was last answered.
    pub quiet_seq: u32,
    /// The sequence number of the answer's first byte; or the id and the port of the first query.
    pub answer_seq: u32,
    /// The connection's least.
    pub round_trip: u32,
    /// Packets that were sent again.
    pub resends: u32,
    /// The DNS queries that it took.
    pub queries: u16,
    /// Those that were answered NXDOMAIN.
    pub misses: u16,
}

/// A wait in a qdisc.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Queue {
    /// How long.
    pub micros: u32,
    /// The inode of the device's namespace.
    pub namespace: u32,
    /// The device's index.
    pub device: u32,
}

/// The server's side of the present request of a connection.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Served {
    /// The namespace of its socket. Its time is that of the answer.
    pub head: Head,
    /// When the request began to arrive, or 0.
    pub arrived: u64,
    /// When the connection was accepted, or 0 if that was not seen.
    pub accepted: u64,
    /// When the server last read.
    pub read: u64,
    /// The kernel address of the reader's group in the scheduler: never shown or stored.
    pub group: u64,
    /// For how many nanoseconds that group had been throttled when the request arrived.
    pub throttled_before: u64,
    /// The name of the process that reads.
    pub process: [u8; 16],
    /// Its own end.
    pub local: Endpoint,
    /// The client's initial sequence number.
    pub first_seq: u32,
    /// The sequence number of the answer's first byte.
    pub answer_seq: u32,
    /// The microseconds in the stages accept, unread and server.
    pub spent: [u32; 3],
    /// The microseconds for which its group was throttled meanwhile, summed over CPUs.
    pub throttled: u32,
    /// Unused.
    pub padding: u32,
}

/// The key of the `HISTOGRAMS` map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct HistogramKey {
    /// That of the client; 0 for a look-up, whose client's address stands in place of the endpoint's.
    pub namespace: u32,
    /// As in the `COUNTS` map, but without an endpoint.
    pub destination: Destination,
}

/// The requests that spent any time in one stage: by [`LATENCY_BOUNDS`], and then the sum of their microseconds.
pub type Row = [u64; LATENCY_BOUNDS.len() + 2];
/// The value of the `HISTOGRAMS` map, by [`stage`].
pub type Histogram = [Row; 8];
