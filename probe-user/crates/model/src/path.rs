//! The way that a packet took.

use std::{net::SocketAddr, sync::Arc};

use crate::event::DropSite;

/// What a namespace is to the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Zone {
    Node,
    Pod,
    /// A namespace within its pod.
    Container,
    OtherPod,
    /// The pod of its server.
    Server,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Hop {
    /// The zone and the TTL are given where they change.
    Device {
        zone: Option<Zone>,
        /// Stands in for the zone.
        pod: Option<String>,
        name: String,
        ttl: Option<u8>,
    },
    /// `undone` is for a reply.
    Dnat {
        to: SocketAddr,
        undone: bool,
    },
    Snat {
        to: SocketAddr,
        undone: bool,
    },
    /// From here on, the way is that in another node.
    Node(String),
    End(End),
}

/// How the way of a packet that failed ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Dropped(Arc<DropSite>),
    LeftTheNode,
    /// It reached the client with this source, which the client had not asked.
    StillFrom(SocketAddr),
    Unanswered,
    NeverReached(String),
}
