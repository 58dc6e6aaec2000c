//! How one request passed one node: what another node's recording is matched against.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{
    event::{Protocol, Sighting, Tuple},
    finding::Finding,
    path::Hop,
    time::Time,
};

/// What stays the same from node to node, through NAT and tunnels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RequestId {
    FirstSeq(u32),
    /// With the ends that it had between the nodes.
    Query(u16, Tuple),
}

#[derive(Clone, Debug)]
pub struct Passage {
    pub started: Time,
    pub protocol: Protocol,
    /// With the ends that its client gave it.
    pub id: Option<RequestId>,
    /// `None` if it neither left this node nor came into it.
    pub crossing: Option<Crossing>,
    pub is_lossless: bool,
    pub request_path: Vec<Hop>,
    pub reply_path: Vec<Hop>,
    /// Of one that failed: the first packet at each device, and the one that was dropped.
    pub packets: Vec<Sighting>,
    pub finding: Option<Finding>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Crossing {
    pub id: RequestId,
    /// The request's ends, as it left or arrived.
    pub tuple: Tuple,
    /// The device by which this node sent its part: the request, or the reply to one that came in.
    pub sent_by: Option<String>,
    /// Where a tunnel took that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tunnel_peer: Option<SocketAddr>,
}
