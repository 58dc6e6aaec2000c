//! What stands in a recording for the connections that worked, whose events it leaves out.

use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::{
    event::{Fate, Namespace},
    finding::Outcome,
    target::TargetName,
    time::Time,
};

/// How much of a flow was seen, and so what follows from what it did not show.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Sight {
    /// Every device that a request crossed.
    Traced,
    /// Only its socket, its drops and the uplinks.
    Partial,
    /// Events were lost during its life.
    Lossy,
}

/// A flow's events are recorded only once it is in trouble. This is what else had happened to it by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FlowNote {
    /// Its packets up to this time are missing.
    Skipped(Time),
    /// It is among the totals, under this outcome.
    Counted(Outcome),
    /// So is its IMDS request that ends at this sequence number.
    Audited(u32),
    Sight(Sight),
}

/// What one connection showed that may explain the failure of another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Precedent {
    /// The request had left by `device`.
    EndpointAnswered {
        target: SocketAddr,
        endpoint: SocketAddr,
        device: Option<u32>,
    },
    HostAnswered {
        endpoint: SocketAddr,
    },
    /// Something beyond an uplink answered a pod's own address.
    PodsAreRouted {
        is_ipv4: bool,
    },
    /// A DNS query to another address than a target's failed.
    OnwardFailure {
        source: IpAddr,
        destination: SocketAddr,
        fate: Fate,
    },
    Hops {
        namespace: Namespace,
        ip: IpAddr,
        hops: u8,
    },
    ImdsAnswered {
        namespace: Namespace,
        ip: IpAddr,
        process: Option<String>,
    },
    ServedWithoutToken {
        namespace: Namespace,
        ip: IpAddr,
    },
    /// A request went to the target without being redirected.
    SentDirectly {
        namespace: Namespace,
        target: SocketAddr,
    },
    Worked(Success),
}

/// A request that got its answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Success {
    pub namespace: Namespace,
    pub ip: IpAddr,
    pub target: SocketAddr,
    pub endpoint: SocketAddr,
}

/// Since the totals before.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Totals {
    pub connections: Vec<(Kind, u64)>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub imds_v1: Vec<(ImdsV1Client, u64)>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token_ttl: Option<u8>,
    /// The requests that were timed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub timed: Vec<(TargetName, u64)>,
}

/// The connections that are counted together.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Kind {
    pub target: TargetName,
    pub outcome: Outcome,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_inbound: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImdsV1Client {
    pub namespace: Namespace,
    pub ip: IpAddr,
    pub pod: Option<String>,
    pub process: Option<String>,
}
