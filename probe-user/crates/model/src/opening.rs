//! What a remedy opens in a firewall.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::step::placeholder;

/// A range of addresses. Where none is known, there is only the one address that was seen.
#[derive(Clone, Copy)]
pub enum Range {
    Known(IpNet),
    Only(IpAddr),
}

impl Range {
    pub fn for_now(self) -> String {
        match self {
            Self::Known(range) => range.to_string(),
            Self::Only(address) => address.to_string(),
        }
    }

    /// An address passes from pod to pod, so nothing that lasts may hold one.
    pub fn for_good(self) -> String {
        match self {
            Self::Known(range) => range.to_string(),
            Self::Only(_) => placeholder("pod-range"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Opening {
    /// Whatever conntrack knows to belong to a connection that was allowed.
    Replies,
    Forwarding(Range),
    /// One port of the node's pods, for clients on other nodes.
    ToPods {
        pods: Range,
        protocol: &'static str,
        port: u16,
    },
    /// One port of the node. Port 0 stands for IP-in-IP.
    Inbound {
        from: Range,
        protocol: &'static str,
        port: u16,
    },
    Outbound {
        to: IpNet,
        protocol: &'static str,
        port: u16,
    },
}
