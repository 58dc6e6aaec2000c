//! The records in the ring. None has room for payload.

use bytemuck::{Pod, Zeroable};

use crate::{Endpoint, requests::Request};

/// Values of [`Head::kind`].
pub mod kind {
    /// A [`Packet`](super::Packet) handed to a device.
    pub const TRANSMIT: u32 = 1;
    /// A [`Packet`](super::Packet) received from a device.
    pub const RECEIVE: u32 = 2;
    /// A [`Packet`](super::Packet) that the filter on an uplink saw arrive.
    pub const UPLINK_IN: u32 = 3;
    /// A [`Packet`](super::Packet) that the filter on an uplink saw leave.
    pub const UPLINK_OUT: u32 = 4;
    /// A [`Dropped`](super::Dropped).
    pub const DROP: u32 = 5;
    /// A [`Caller`](super::Caller) whose socket got its addresses.
    pub const CONNECT: u32 = 6;
    /// A [`Caller`](super::Caller) whose `connect` failed before any packet.
    pub const CONNECT_FAILED: u32 = 7;
    /// A [`Socket`](super::Socket) that changed state.
    pub const STATE: u32 = 8;
    /// A [`Socket`](super::Socket) that retransmitted.
    pub const RETRANSMIT: u32 = 9;
    /// A [`Stored`](super::Stored).
    pub const STORED: u32 = 10;
    /// A [`Caller`](super::Caller) whose connection to a range had worked so far. If the kernel has counted it, it has
    /// its `first_seq`.
    pub const CONNECTED: u32 = 11;
    /// A [`Caller`](super::Caller) whose socket got its addresses, and may send no SYN before its first write.
    pub const CONNECT_DEFERRED: u32 = 12;
    /// A [`Timed`](crate::timing::Timed) that was slow.
    pub const SLOW: u32 = 13;
    /// A [`Served`](crate::timing::Served) that was slow, and whose client is elsewhere.
    pub const SERVED: u32 = 14;
    /// A [`Head`](super::Head) with the time of a slow look-up that has become part of a connection's first request.
    pub const CARRIED: u32 = 15;
}

/// In [`Packet::flags`]: it travels from the target to the client.
pub const REPLY: u32 = 1;
/// In [`Packet::flags`]: the last report of this connection until the busy window ends.
pub const BUSY: u32 = 1 << 1;
/// In [`Packet::flags`]: a TCP keepalive.
pub const KEEPALIVE: u32 = 1 << 2;
/// In [`Packet::flags`]: [`Packet::dns_id`] and [`Packet::code`] hold a DNS header's id and rcode.
pub const DNS: u32 = 1 << 3;
/// In [`Packet::flags`]: [`Packet::entry`] is filled in.
pub const TRACKED: u32 = 1 << 4;
/// In [`Packet::flags`]: exempt from conntrack, which differs from INVALID.
pub const UNTRACKED: u32 = 1 << 5;
/// In [`Packet::flags`]: [`Packet::outer`] is a tunnel's header.
pub const TUNNELLED: u32 = 1 << 6;
/// In [`Packet::flags`]: [`Packet::outer`] is an ICMP error that quotes the packet.
pub const QUOTED: u32 = 1 << 7;
/// In [`Packet::flags`]: it still belongs to the open socket that sent it, in that socket's namespace.
pub const OWN_SOCKET: u32 = 1 << 8;
/// In [`Packet::flags`]: part of an IMDS request that has the token's header.
pub const TOKEN: u32 = 1 << 9;
/// In [`Packet::flags`]: part of an IMDS request that was searched to its end for that header, and lacks it.
pub const NO_TOKEN: u32 = 1 << 10;
/// In [`Packet::flags`]: the earlier packets of its request were not reported.
pub const UNFOLLOWED: u32 = 1 << 11;

/// Values of [`Packet::code`] in an HTTP request.
pub mod method {
    /// `GET`.
    pub const GET: u16 = 1;
    /// `PUT`.
    pub const PUT: u16 = 2;
}

/// The parts of [`Headers::fragment`]. The high half has the low half of the datagram's id.
pub mod fragment {
    /// More fragments follow.
    pub const MORE: u32 = 1;
    /// Where it starts in its datagram, in bytes.
    pub const OFFSET: u32 = 0xfff8;
}

/// The start of every record.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Head {
    /// One of [`kind`].
    pub kind: u32,
    /// The inode of the network namespace; 0 from the uplink filter, which runs in the node's.
    pub namespace: u32,
    /// Tells apart namespaces that had the same inode. A kernel secret: never shown or stored.
    pub namespace_salt: u64,
    /// `CLOCK_MONOTONIC`.
    pub nanoseconds: u64,
}

/// The network and transport headers of a packet.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Headers {
    /// The sender.
    pub source: Endpoint,
    /// The receiver.
    pub destination: Endpoint,
    /// TCP's sequence number.
    pub seq: u32,
    /// TCP's acknowledgement number.
    pub ack: u32,
    /// Bytes from the IP header on.
    pub length: u32,
    /// Bytes of IP and transport headers.
    pub header_length: u32,
    /// TTL or hop limit.
    pub ttl: u16,
    /// TCP's flags, or ICMP's type (high byte) and code.
    pub control: u16,
    /// Where the IP header starts, counted from the outermost one.
    pub offset: u32,
    /// 0 for a whole packet. For a fragment: see [`fragment`].
    pub fragment: u32,
}

/// A conntrack entry.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Entry {
    /// Source and destination of the original tuple, then of the reply tuple.
    pub ends: [Endpoint; 4],
    /// The `IPS_*` bits.
    pub status: u32,
    /// The packet's `enum ip_conntrack_info`.
    pub info: u32,
}

/// A packet to or from a target.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Packet {
    /// Kind, namespace and time.
    pub head: Head,
    /// The connection's own headers.
    pub headers: Headers,
    /// What wraps them, if [`TUNNELLED`] or [`QUOTED`].
    pub outer: Headers,
    /// Its conntrack entry, if [`TRACKED`].
    pub entry: Entry,
    /// The name of the device that it is on.
    pub device_name: [u8; 16],
    /// The index of that device, or 0.
    pub device: u32,
    /// The index of the device that it came in by, or 0.
    pub ingress: u32,
    /// The index of the device that its route points to, or 0.
    pub routed_to: u32,
    /// The firewall mark.
    pub mark: u32,
    /// [`REPLY`] and its like.
    pub flags: u32,
    /// How long its socket has heard nothing, in jiffies.
    pub idle_jiffies: u32,
    /// The id of a DNS message.
    pub dns_id: u16,
    /// A DNS rcode, an HTTP status or a [`method`]; 0 if none.
    pub code: u16,
    /// The low half of [`Caller::sock`], if [`OWN_SOCKET`].
    pub sock: u32,
}

/// A packet that the kernel freed as a drop.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Dropped {
    /// The packet.
    pub packet: Packet,
    /// The address of the code that dropped it.
    pub location: u64,
    /// Return addresses, innermost first. They tell which netfilter hook was running.
    pub stack: [u64; 14],
    /// The frame's destination MAC, in the first six bytes.
    pub frame_destination: [u8; 8],
    /// An `enum skb_drop_reason`, or 0 on kernels that have none.
    pub reason: u64,
    /// The five words that a tc program may leave in `skb->cb`, and a sixth. Other code keeps addresses there.
    pub control: [u32; 6],
}

/// A process that addressed a target.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Caller {
    /// Kind, namespace and time.
    pub head: Head,
    /// The socket's kernel address: never shown or stored.
    pub sock: u64,
    /// What the process asked for.
    pub dialled: Endpoint,
    /// The socket's own end. Its port is 0 if the hook ran before one was chosen.
    pub local: Endpoint,
    /// The socket's other end: not `dialled` under a socket load balancer.
    pub remote: Endpoint,
    /// TCP's initial sequence number.
    pub first_seq: u32,
    /// The errno of a failed `connect`.
    pub error: u32,
    /// The process's id, if it is in probe's own PID namespace; else 0.
    pub process_id: u32,
    /// The name of the process.
    pub process: [u8; 16],
    /// The name of the thread.
    pub thread: [u8; 16],
    /// The name of the nearest cgroup that may be a pod's; read now, since the process may not last.
    pub cgroup: [u8; 112],
}

/// The state of a client's TCP socket.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Socket {
    /// Kind, namespace and time.
    pub head: Head,
    /// As in [`Caller::sock`].
    pub sock: u64,
    /// The socket's own end.
    pub local: Endpoint,
    /// The other end.
    pub remote: Endpoint,
    /// Bytes of data sent.
    pub bytes_sent: u64,
    /// Bytes received in order; a FIN counts as one.
    pub bytes_received: u64,
    /// The first sequence number that is not acknowledged.
    pub unacked: u32,
    /// The next sequence number to send.
    pub send_next: u32,
    /// The next sequence number expected.
    pub receive_next: u32,
    /// The pending errno.
    pub error: u16,
    /// The bytes that a closed window keeps it from sending, up to this type's limit.
    pub held_back: u16,
    /// How long it has heard nothing, in jiffies.
    pub idle_jiffies: u32,
    /// The `TCP_*` state that it leaves.
    pub old_state: u8,
    /// The `TCP_*` state that it enters.
    pub new_state: u8,
    /// `sk_shutdown`: 3 once it is closed in both directions.
    pub shutdown: u8,
    /// 1 if data waits behind a hole.
    pub out_of_order: u8,
}

/// A stored request that now looks wrong.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Stored {
    /// Only its kind is set.
    pub head: Head,
    /// It has the namespace and the time.
    pub request: Request,
}
