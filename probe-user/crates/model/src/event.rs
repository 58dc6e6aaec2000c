//! What the kernel showed, with its addresses and numbers turned into names.

use std::{net::SocketAddr, ops::Range, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{dataplane::DropNote, network::Mac, time::Time};

pub use probe_netfilter::packet::{Entry, Protocol, Tracking, Tuple};

/// A network namespace, by its inode.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Namespace(pub u32);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub at: Time,
    pub namespace: Namespace,
    pub what: What,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum What {
    Connect(Connect),
    Packet(Packet),
    Socket(Socket),
    #[serde(rename = "kept")]
    Stored(Stored),
}

impl Event {
    /// Marks a DNS packet as `check`'s if it has the id that `id_for` gives its client's port.
    pub fn mark_if_checks(&mut self, id_for: impl Fn(u16) -> u16) {
        let (client, packet) = match &mut self.what {
            What::Stored(stored) => (stored.tuple.source, &mut stored.packet),
            What::Packet(packet) => {
                (packet.tracking.entry().map_or(packet.as_request(), |entry| entry.original).source, packet)
            }
            What::Connect(_) | What::Socket(_) => return,
        };
        packet.by_check = packet.dns_id().is_some_and(|id| id == id_for(client.port()));
    }
}

/// A request that the kernel stored, and reported only once it looked wrong. The event has the time at which it was
/// sent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stored {
    /// From the client to what it asked for.
    pub tuple: Tuple,
    /// As it was last seen: in the node, or else as it left its socket.
    pub packet: Packet,
    /// The event's namespace is its socket's. Otherwise only its address tells whose it is.
    pub seen_at_socket: bool,
    pub fate: Fate,
    pub role: Role,
    /// How many like it this stands for; 0 if it only introduces other records.
    pub count: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Fate {
    Silent,
    /// With the rcode, for DNS.
    Answered(u8),
    Dropped,
    /// Some fragments of the answer came, and not all.
    Partial,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Unfollowed,
    /// It was reported before, so it is only to be counted.
    #[serde(rename = "followed")]
    Known,
    /// It was reported as silent, and has been answered since.
    Late,
    /// It was not for a target, and may be a resolver's own.
    Onward,
    /// It came from outside, by the packet's `ingress`, and was dropped or sent again.
    Inbound,
}

/// The tracer leaves out the connections of our threads with this name, which are no workload's.
pub const CLUSTER_THREAD: &str = "probe-cluster";

/// A packet, somewhere in the node.
#[derive(Clone, Debug)]
pub struct Sighting {
    pub at: Time,
    pub namespace: Namespace,
    pub packet: Packet,
}

/// Tells apart the sockets that exist at one time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketId(pub u32);

/// A process addressed a target.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Connect {
    pub protocol: Protocol,
    pub dialled: SocketAddr,
    /// The socket's own view. Under a socket load balancer its destination is not `dialled`.
    pub tuple: Tuple,
    /// Where functions cannot be hooked this is unknown, and the source port may be 0.
    pub first_seq: Option<u32>,
    /// Given where `first_seq` is not.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub socket: Option<SocketId>,
    /// The errno, if `connect` failed before any packet.
    pub error: Option<i32>,
    #[serde(default)]
    pub handshake: Handshake,
    pub process: Process,
}

/// Where a TCP connection stands when its caller is reported.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Handshake {
    #[default]
    Begins,
    /// Under Fast Open, it may begin only with the first write.
    Deferred,
    Over,
    /// It is over, and the kernel has counted the connection as working.
    Counted,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Process {
    pub name: Option<String>,
    pub pod_uid: Option<String>,
    /// One of the requests of `probe check`.
    pub is_check: bool,
    /// probe itself, talking to the API server.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_probe: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SocketChange {
    Established,
    Retransmitted,
    PeerClosed,
    Closed,
}

/// A client's TCP socket, when something happened to it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Socket {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub id: Option<SocketId>,
    pub change: SocketChange,
    pub tuple: Tuple,
    pub error: Option<i32>,
    pub was_connecting: bool,
    /// The client had not closed it yet. A closed socket goes on retransmitting for minutes.
    #[serde(default)]
    pub was_open: bool,
    pub has_sent: bool,
    pub has_received: bool,
    pub unacked: u32,
    pub send_next: u32,
    pub receive_next: u32,
    pub out_of_order: bool,
    /// The bytes that a closed window keeps it from sending.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held_back: Option<u16>,
    pub idle_ms: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Point {
    Transmit,
    Receive,
    Drop(Arc<DropSite>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct DropSite {
    /// An `skb_drop_reason` without its prefix. Kernels before 5.17 give none.
    pub reason: Option<String>,
    /// The function that dropped it.
    pub location: Option<String>,
    /// The functions on the stack, innermost first. Those outside the network code have no name.
    pub callers: Vec<String>,
    pub frame_destination: Option<Mac>,
    /// It means something only where Cilium's program made the drop.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<DropNote>,
}

impl DropSite {
    pub fn reason_is(&self, names: &[&str]) -> bool {
        self.reason.as_deref().is_some_and(|reason| names.contains(&reason))
    }

    pub fn location_is(&self, names: &[&str]) -> bool {
        self.location.as_deref().is_some_and(|location| names.contains(&location))
    }
}

impl std::fmt::Display for DropSite {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match (&self.location, &self.reason) {
            (Some(location), Some(reason)) => write!(f, "dropped in {location} ({reason})"),
            (Some(location), None) => write!(f, "dropped in {location}"),
            (None, Some(reason)) => write!(f, "dropped ({reason})"),
            (None, None) => write!(f, "dropped"),
        }
    }
}

/// Another packet around this one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Wrapper {
    /// The ports are 0 for IP-in-IP.
    Tunnel(Tuple),
    Icmp {
        from: std::net::IpAddr,
        error: IcmpError,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum IcmpError {
    Unreachable,
    Refused,
    TooBig,
    TimeExceeded,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Get,
    /// As for a token.
    Put,
}

/// All that is kept of payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Get,
    Put,
    Status(u16),
    Dns { id: u16, rcode: u8 },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Packet {
    pub point: Point,
    pub protocol: Protocol,
    pub tuple: Tuple,
    pub reply: bool,
    pub ttl: u8,
    pub seq: u32,
    pub ack: u32,
    pub tcp_flags: u8,
    /// Bytes from the IP header on.
    pub length: u32,
    pub payload: u32,
    pub device: u32,
    pub device_name: String,
    pub ingress: u32,
    pub routed_to: u32,
    pub mark: u32,
    pub tracking: Tracking,
    pub wrapper: Option<Wrapper>,
    pub message: Option<Message>,
    /// Whether this part of an IMDS request bears a token, where the hook can tell.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<bool>,
    /// It is still with the open socket that sent it.
    pub own_socket: bool,
    /// That socket, for a SYN.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub socket: Option<SocketId>,
    pub keepalive: bool,
    /// How long that socket had heard nothing.
    pub idle_ms: u64,
    /// The kernel will skip this connection's packets for a moment.
    pub busy: bool,
    /// The earlier packets of its request were not reported.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub unfollowed: bool,
    /// It is a query of `check`, as its id shows.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub by_check: bool,
    /// It is a part of a datagram. A later part has the ports and the message of the first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fragment: Option<Fragment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fragment {
    /// In bytes.
    pub offset: u16,
    pub is_last: bool,
}

impl Packet {
    /// For how long the kernel skips the packets of a `busy` connection.
    pub const BUSY_FOR: Duration = Duration::from_millis(250);
    /// A request that is known by little more than its ends. A TTL of 0 stands for none.
    pub fn bare(protocol: Protocol, tuple: Tuple) -> Self {
        Self {
            point: Point::Transmit,
            protocol,
            tuple,
            reply: false,
            ttl: 0,
            seq: 0,
            ack: 0,
            tcp_flags: if protocol == Protocol::Tcp { Self::SYN } else { 0 },
            length: 0,
            payload: 0,
            device: 0,
            device_name: String::new(),
            ingress: 0,
            routed_to: 0,
            mark: 0,
            tracking: Tracking::Unknown,
            wrapper: None,
            message: None,
            token: None,
            own_socket: false,
            socket: None,
            keepalive: false,
            idle_ms: 0,
            busy: false,
            unfollowed: false,
            by_check: false,
            fragment: None,
        }
    }

    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    pub fn has(&self, flag: u8) -> bool {
        self.tcp_flags & flag != 0
    }

    /// The tuple with the client first, whichever way the packet travels.
    pub fn as_request(&self) -> Tuple {
        if self.reply { self.tuple.reversed() } else { self.tuple }
    }

    pub fn end_seq(&self) -> u32 {
        self.seq.wrapping_add(self.payload)
    }

    /// The client's initial sequence number, if this packet belongs to the handshake or refuses it.
    pub fn first_seq(&self) -> Option<u32> {
        if !self.reply {
            return self.has(Self::SYN).then_some(self.seq);
        }
        (self.has(Self::SYN | Self::RST) && self.has(Self::ACK)).then(|| self.ack.wrapping_sub(1))
    }

    pub fn dns_id(&self) -> Option<u16> {
        if let Some(Message::Dns { id, .. }) = self.message { Some(id) } else { None }
    }

    pub fn rcode(&self) -> Option<u8> {
        if let Some(Message::Dns { rcode, .. }) = self.message { Some(rcode) } else { None }
    }

    pub fn drop_site(&self) -> Option<&DropSite> {
        if let Point::Drop(site) = &self.point { Some(site) } else { None }
    }

    pub fn tunnel(&self) -> Option<Tuple> {
        if let Some(Wrapper::Tunnel(outer)) = self.wrapper { Some(outer) } else { None }
    }

    /// The bytes of its datagram that a fragment holds, counted from the UDP header.
    pub fn fragment_span(&self) -> Option<Range<u32>> {
        const UDP_HEADER: u32 = 8;
        let start = u32::from(self.fragment?.offset);
        Some(start..self.payload.saturating_add(if start == 0 { UDP_HEADER } else { start }))
    }

    pub fn noun(&self) -> &'static str {
        if self.fragment.is_some() {
            return if self.reply { "fragment of the reply" } else { "fragment of the query" };
        }
        match (self.reply, self.has(Self::SYN), self.protocol) {
            (false, true, _) => "SYN",
            (true, true, _) => "SYN-ACK",
            (false, _, Protocol::Udp) => "query",
            (false, ..) => "request",
            (true, ..) => "reply",
        }
    }
}
