//! The sockets of a namespace.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

/// A TCP listener, or any UDP socket.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BoundSocket {
    pub address: SocketAddr,
    /// A connected UDP socket takes only what comes from there.
    pub peer: Option<SocketAddr>,
    pub inode: u64,
    /// Connections that wait to be accepted, or bytes that wait to be read.
    pub queued: u32,
    /// Known only where the kernel has `sock_diag` loaded.
    pub options: Option<SocketOptions>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct SocketOptions {
    /// Of `queued`.
    pub limit: u32,
    pub device: Option<u32>,
    pub only_ipv6: bool,
    /// `SO_MARK`.
    #[serde(default, skip_serializing_if = "super::is_default")]
    pub mark: u32,
}

impl BoundSocket {
    /// Whether its address takes what is sent to `destination`.
    pub fn covers(&self, destination: SocketAddr) -> bool {
        let has_family = self.address.is_ipv4() == destination.is_ipv4()
            || (self.address.is_ipv6() && !self.options.is_some_and(|options| options.only_ipv6));
        self.address.port() == destination.port()
            && (self.address.ip() == destination.ip() || (self.address.ip().is_unspecified() && has_family))
    }

    pub fn is_full(&self) -> bool {
        self.options.is_some_and(|options| self.queued > options.limit)
    }
}

/// What `connect` has to choose a source port from, for one destination.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SourcePorts {
    pub range: (u16, u16),
    /// As `ip_local_reserved_ports` has them.
    pub reserved: String,
    /// Of the range: those that are not reserved, and those of them that sockets hold.
    pub usable: u32,
    pub taken: u32,
}

impl SourcePorts {
    pub fn is_exhausted(&self) -> bool {
        self.taken >= self.usable
    }
}
