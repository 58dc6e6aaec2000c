//! What rules test of a packet: its ends, and its conntrack entry.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};
/// TCP's flag.
pub const SYN: u8 = 0x02;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub fn name(self) -> &'static str {
        if self == Self::Tcp { "tcp" } else { "udp" }
    }

    pub fn number(self) -> u8 {
        if self == Self::Tcp { 6 } else { 17 }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Tuple {
    pub source: SocketAddr,
    pub destination: SocketAddr,
}

impl Tuple {
    pub fn reversed(self) -> Self {
        Self { source: self.destination, destination: self.source }
    }
}

impl std::fmt::Display for Tuple {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} -> {}", self.source, self.destination)
    }
}

/// A conntrack entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Entry {
    pub original: Tuple,
    pub reply: Tuple,
    /// The `IPS_*` bits.
    pub status: u32,
}

impl Entry {
    pub const SEEN_REPLY: u32 = 1 << 1;
    pub const CONFIRMED: u32 = 1 << 3;

    pub fn has(&self, status: u32) -> bool {
        self.status & status != 0
    }

    pub fn dnat(&self) -> Option<SocketAddr> {
        (self.reply.source != self.original.destination).then_some(self.reply.source)
    }

    pub fn snat(&self) -> Option<SocketAddr> {
        (self.reply.destination != self.original.source).then_some(self.reply.destination)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tracking {
    /// The hook that saw the packet cannot tell.
    Unknown,
    /// Conntrack did not run, or called the packet INVALID.
    Absent,
    Untracked,
    Entry(Entry),
}

impl Tracking {
    pub fn entry(&self) -> Option<&Entry> {
        if let Self::Entry(entry) = self { Some(entry) } else { None }
    }
}

pub fn ip_from(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

pub fn octets(address: IpAddr) -> Vec<u8> {
    match address {
        IpAddr::V4(address) => address.octets().into(),
        IpAddr::V6(address) => address.octets().into(),
    }
}
