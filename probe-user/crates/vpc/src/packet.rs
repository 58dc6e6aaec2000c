//! A packet, as far as a VPC looks into it.

use std::{fmt, net::IpAddr, ops::RangeInclusive};

use serde::Deserialize;

/// What a client or a NAT gateway may pick as its port.
pub const EPHEMERAL_PORTS: RangeInclusive<u16> = 1024..=65535;

/// An IP protocol's number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Protocol(pub u8);

impl Protocol {
    pub const IPV4_IN_IP: Self = Self(4);
    pub const TCP: Self = Self(6);
    pub const UDP: Self = Self(17);
    pub const IPV6_IN_IP: Self = Self(41);

    pub fn has_ports(self) -> bool {
        self == Self::TCP || self == Self::UDP
    }
}

/// As `aws` takes it.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::TCP => f.write_str("tcp"),
            Self::UDP => f.write_str("udp"),
            Self(number) => write!(f, "{number}"),
        }
    }
}

/// The protocols of a rule: `-1` for all, a name or a number.
#[derive(Clone, Debug, Deserialize)]
pub struct Protocols(String);

impl Protocols {
    pub fn are_all(&self) -> bool {
        self.0 == "-1"
    }

    pub fn cover(&self, protocol: Protocol) -> bool {
        self.are_all() || self.0 == protocol.to_string() || self.0.parse() == Ok(protocol.0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet {
    pub protocol: Protocol,
    pub source: IpAddr,
    pub destination: IpAddr,
    /// `None` if it is not known, or if the protocol has no ports.
    pub source_port: Option<u16>,
    pub destination_port: Option<u16>,
}

impl Packet {
    pub(crate) fn reversed(self) -> Self {
        Self {
            protocol: self.protocol,
            source: self.destination,
            destination: self.source,
            source_port: self.destination_port,
            destination_port: self.source_port,
        }
    }

    /// The destination ports that it may have. No rule looks at the source port.
    pub(crate) fn ports(self) -> RangeInclusive<u16> {
        match self.destination_port {
            Some(port) => port..=port,
            None if self.protocol.has_ports() => EPHEMERAL_PORTS,
            None => 0..=0,
        }
    }
}

/// A request, as it left its instance.
#[derive(Clone, Debug)]
pub struct Departure {
    pub packet: Packet,
    /// That of the device that it left by, in lower case.
    pub mac: Option<String>,
    /// The gateway that the instance's own route gave it.
    pub next_hop: Option<IpAddr>,
    /// `packet` is a tunnel's outer header.
    pub is_tunnel: bool,
}
