//! What the eBPF programs and userspace share: the records in the ring, the keys of the maps, and the
//! list of kernel fields whose offsets userspace must supply.
#![no_std]

pub mod layout;
pub mod notice;
pub mod records;
pub mod requests;
pub mod shared;
pub mod timing;
pub mod token;

use bytemuck::{Pod, Zeroable};

/// IP protocol number of TCP.
pub const TCP: u8 = 6;
/// IP protocol number of UDP.
pub const UDP: u8 = 17;
/// The name of the threads that make the requests of `probe check`.
pub const CHECK_THREAD: &str = "probe-check";
/// The names of the programs that go on tcx, for ingress and for egress. They never drop a packet.
pub const TCX_PROGRAMS: [&str; 2] = ["probe_ingress", "probe_egress"];
/// A busy connection reports only so many packets in each window; see [`records::BUSY`].
pub const BUSY_WINDOW_NS: u64 = 250_000_000;

/// One end of a connection, and the key of the `TARGETS` map.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Endpoint {
    /// In network order. An IPv4 address is mapped into `::ffff:0:0/96`.
    pub address: [u32; 4],
    /// In host order.
    pub port: u16,
    /// The IP protocol number.
    pub protocol: u16,
}

impl Endpoint {
    /// The address in one word. That of an IPv4 address is the same, whether it is mapped or stands first.
    #[inline(always)]
    pub fn folded(&self) -> u32 {
        self.address[0] ^ self.address[3]
    }
}

/// The bits of a value of the `TARGETS` map.
pub mod watched {
    /// Clients ask for this address.
    pub const DIALLED: u8 = 1;
    /// Its methods and status codes may be read.
    pub const HTTP: u8 = 1 << 1;
    /// The server is on this node, so requests that come in for it count too.
    pub const SERVED: u8 = 1 << 2;
    /// A socket load balancer has put it in a target's place.
    pub const BALANCED: u8 = 1 << 3;
}

/// The value of the `PORTS` map, which lets most packets go after two array reads.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PortUse {
    /// [`PortUse::TARGET`] and its like.
    pub roles: u32,
    /// Until when, in the kernel's coarse seconds, some client may be using this port.
    pub client_until: u32,
}

impl PortUse {
    /// Some target listens on this port.
    pub const TARGET: u32 = 1;
    /// VXLAN or Geneve is carried on this UDP port.
    pub const TUNNEL: u32 = 2;
    /// Some resolver listens on this UDP port.
    pub const DNS: u32 = 4;
    /// A socket load balancer has sent a target's client to this port.
    pub const BALANCED: u32 = 8;
    /// It is a node port, a host port or a load balancer's.
    pub const PUBLISHED: u32 = 16;
    /// Some target is served on this node at this port.
    pub const SERVED: u32 = 32;
}
