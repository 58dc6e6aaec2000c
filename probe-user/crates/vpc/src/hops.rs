//! What a VPC decided for a request and its reply, with the rule that made each decision.

use std::net::IpAddr;

use ipnet::IpNet;

use crate::{acls::AclEntry, calls::Call, groups::Peer, packet::Packet, routes::Chosen};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Walk {
    /// It goes on past a block, as if that were lifted, wherever the way is known.
    pub hops: Vec<Hop>,
    pub unread: Vec<Unread>,
    pub end: End,
}

/// Where the request's way ends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum End {
    /// At this interface, where it has this source.
    Interface(String, IpAddr),
    /// It goes out with this source.
    Internet(IpAddr),
    /// At the resolver or another service that no group or ACL filters.
    Amazon,
    /// At a route that leads nowhere, or at something unread.
    #[default]
    Short,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    Request,
    Reply,
}

/// As an interface or a subnet sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    pub fn id(self) -> &'static str {
        ["ingress", "egress"][self as usize]
    }

    /// The address of the other end.
    pub fn peer(self, packet: Packet) -> IpAddr {
        if self == Self::Ingress { packet.source } else { packet.destination }
    }

    /// The address of this end.
    pub fn own(self, packet: Packet) -> IpAddr {
        self.peer(packet.reversed())
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Hop {
    pub leg: Leg,
    pub packet: Packet,
    pub what: Decided,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Decided {
    /// The source/destination check.
    Check {
        interface: String,
        direction: Direction,
        verdict: CheckVerdict,
    },
    Groups {
        interface: String,
        direction: Direction,
        groups: Vec<String>,
        verdict: GroupVerdict,
    },
    Acl {
        acl: String,
        subnet: String,
        direction: Direction,
        verdict: AclVerdict,
    },
    Route {
        table: String,
        subnet: String,
        is_main: bool,
        route: Option<Chosen>,
        verdict: RouteVerdict,
    },
    /// A NAT or internet gateway gives it this source.
    Translated {
        gateway: String,
        source: IpAddr,
    },
    /// This interface has the destination, and is attached to nothing.
    Detached(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CheckVerdict {
    /// The interface has the address.
    Own,
    Off,
    Discards {
        /// The interface that has the address.
        holder: Option<String>,
        /// A route, of the VPC or of the node, means this interface to carry the address.
        is_routed: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum GroupVerdict {
    Allows {
        group: String,
        peer: Peer,
    },
    /// With the peers that do have a rule for this port, and the narrowest rule that would do.
    Lacks {
        others: Vec<Peer>,
        group: String,
        peer: Peer,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AclVerdict {
    Allows(AclEntry),
    Denies(AclEntry),
    /// No rule matches. One for `peer` would do, with a number above `last_number`.
    FallsThrough {
        peer: IpNet,
        last_number: u16,
    },
    /// The packet's port is unknown, and this many of those that it may have are denied.
    DeniesSome(u32),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum RouteVerdict {
    Forwards,
    NoRoute,
    /// The route's target is gone.
    Blackhole,
    /// It leads to an internet gateway, which drops what has a private source.
    NoPublicAddress,
    /// It leads to a NAT gateway that the packet has already passed.
    Loop,
    /// It does not take the reply back the way that the request came.
    Astray,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unread {
    /// The call failed, or its answer lacks what the packet meets.
    Call(Call),
    /// EC2 does not list this instance in any VPC.
    Instance(String),
    /// The interface by which the request left.
    Sender,
    /// The interface that has this address of the VPC.
    Holder(IpAddr),
    /// What lies behind this gateway, peer or interface.
    Beyond(String),
    Group(String),
    /// Whether the other end is in this group.
    Members(String),
    /// The client's port, as this ACL sees it.
    Port(String),
    /// The outer header of a tunnel that the node did not show.
    Tunnel,
}

impl Decided {
    /// `kind` in a trail.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Check { .. } | Self::Detached(_) => "interface",
            Self::Groups { .. } => "group",
            Self::Acl { .. } => "acl",
            Self::Route { .. } => "route",
            Self::Translated { .. } => "gateway",
        }
    }
}

impl Hop {
    pub fn blocks(&self) -> bool {
        match &self.what {
            Decided::Check { verdict, .. } => matches!(verdict, CheckVerdict::Discards { .. }),
            Decided::Groups { verdict, .. } => matches!(verdict, GroupVerdict::Lacks { .. }),
            Decided::Acl { verdict, .. } => {
                matches!(verdict, AclVerdict::Denies(_) | AclVerdict::FallsThrough { .. })
            }
            Decided::Route { verdict, .. } => *verdict != RouteVerdict::Forwards,
            Decided::Translated { .. } | Decided::Detached(_) => false,
        }
    }
}
