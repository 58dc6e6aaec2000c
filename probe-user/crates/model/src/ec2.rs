//! What `--aws` takes from the node's diagnosis, and what it adds.

use std::net::SocketAddr;

use probe_vpc::{Departure, Leg, Walk};

use crate::node::Instance;

/// What EC2's API could say more about.
#[derive(Clone, Debug)]
pub struct Lead {
    pub instance: Instance,
    /// Where the request was going, after any DNAT.
    pub endpoint: SocketAddr,
    /// `None` for a hop limit, and for a tunnel whose outer header was not seen.
    pub departure: Option<Departure>,
    /// The half that was lost, where the other node has shown that.
    pub lost: Option<Leg>,
}

/// The way through the VPC, as a trail goes on.
#[derive(Clone, Debug)]
pub struct VpcTrail {
    pub walk: Walk,
    /// An index into its hops.
    pub culprit: Option<usize>,
}
