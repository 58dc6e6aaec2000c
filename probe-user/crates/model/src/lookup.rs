//! The questions that the engine may ask about the node. The driver answers them, and a recording
//! keeps the answers.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use probe_netfilter::{
    chains::{Subject, Walk},
    edits::Fate,
    kube_proxy::Service,
};
use probe_policy::Judgement;
use serde::{Deserialize, Serialize};

use crate::{
    dataplane::Dataplane,
    event::{self, Namespace, Protocol, Tuple},
    host::{ModuleState, Networking, Quote, Topic},
    journal::{Entry, Extract, RuleEntry, Scope},
    network::{BoundSocket, ForwardingEntry, IpsecPolicy, Mac, Network, Qdisc, Route, SourcePorts, TcFilter},
    node::Place,
};

/// Ties a question to the type of its answer.
pub trait Question: Into<Lookup> {
    type Answer;

    fn extract(answer: &Answer) -> Option<&Self::Answer>;
}

macro_rules! questions {
    ($($(#[$doc:meta])* $name:ident { $($(#[$attribute:meta])* $field:ident: $type:ty),* } -> $answer:ty;)*) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
            pub struct $name { $($(#[$attribute])* pub $field: $type),* }

            impl From<$name> for Lookup {
                fn from(question: $name) -> Self {
                    Self::$name(question)
                }
            }

            impl Question for $name {
                type Answer = $answer;

                fn extract(answer: &Answer) -> Option<&$answer> {
                    if let Answer::$name(value) = answer { Some(value) } else { None }
                }
            }
        )*

        #[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Lookup { $($name($name),)* }

        #[derive(Clone, Debug, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Answer {
            $($name($answer),)*
            /// There is no such thing.
            #[serde(rename = "nothing")]
            Absent,
            /// It could not be read, for this reason.
            Unknown(String),
            /// A recording lacks the answer, so nothing may be concluded from its absence.
            Unrecorded,
        }
    };
}

questions! {
    /// Absent if the namespace is not the node's.
    PlaceOf { namespace: Namespace } -> Place;
    /// The node's namespace that has this address.
    OwnerOf { address: IpAddr } -> Place;
    PodNamed { uid: String } -> String;
    NetworkOf { namespace: Namespace } -> Network;
    /// Nothing asks this. Recordings of formats 1 to 3 hold its answers.
    RouteFor { namespace: Namespace, source: Option<IpAddr>, destination: IpAddr, ingress: u32, mark: u32 }
        -> Result<Route, i32>;
    /// `key` is a path below `/proc/sys`.
    Sysctl { namespace: Namespace, key: String } -> i64;
    CountersOf { namespace: Namespace } -> Counters;
    /// The base chains at the subject's hook, in the order in which they run.
    RulesFor { namespace: Namespace, subject: Box<Subject> } -> Vec<Walk>;
    /// The original tuple of the conntrack entry that has this tuple.
    HolderOf { namespace: Namespace, protocol: Protocol, tuple: Tuple } -> Tuple;
    /// That entry itself.
    EntryOf { namespace: Namespace, protocol: Protocol, tuple: Tuple } -> event::Entry;
    /// What the node's conntrack table shows to have worked.
    PrecedentsFor { target: SocketAddr, source: IpAddr } -> Precedents;
    TcFilters { namespace: Namespace, device: u32 } -> Vec<TcFilter>;
    HostSetting { topic: Topic } -> Quote;
    ModuleNamed { name: String } -> ModuleState;
    DataplaneNow {} -> Networking;
    /// Whether a device on the node offloads the checksums of what it sends.
    ChecksumOffload { device: String } -> bool;
    /// The destinations of an IPVS service on the node.
    VirtualServer { protocol: Protocol, address: SocketAddr } -> Vec<SocketAddr>;
    /// Every pod of the node that has this address.
    PodsAt { address: IpAddr } -> Vec<Place>;
    /// The local addresses of the sockets that wait for clients.
    ListenersIn { namespace: Namespace, protocol: Protocol } -> Vec<SocketAddr>;
    /// The netfilter queues that have a listener, and how many packets await its verdict.
    QueuesIn { namespace: Namespace } -> Vec<(u16, u32)>;
    IpsecPolicies { namespace: Namespace } -> Vec<IpsecPolicy>;
    /// A device's queueing disciplines, the root first.
    QdiscsOf { namespace: Namespace, device: u32 } -> Vec<Qdisc>;
    /// The pod at the other end of this veth of the node.
    PodBehind { device: u32 } -> Place;
    BridgeEntry { namespace: Namespace, bridge: u32, mac: Mac } -> ForwardingEntry;
    SocketsOn { namespace: Namespace, protocol: Protocol, port: u16 } -> Vec<BoundSocket>;
    /// The name of a process that has this socket.
    ProcessWith { namespace: Namespace, inode: u64 } -> String;
    SourcePortsFor { namespace: Namespace, protocol: Protocol, destination: SocketAddr } -> SourcePorts;
    /// The namespace's counters of what its sockets refused, where they are not 0.
    SocketErrorsIn { namespace: Namespace } -> BTreeMap<String, u64>;
    /// Where kube-proxy's rules serve this Service.
    ClusterIpsOf {
        #[serde(alias = "kind", deserialize_with = "crate::target::service_or_built_in")]
        service: Service
    } -> Vec<SocketAddr>;
    /// Whether kube-proxy runs. Absent where no kubelet runs as a process of its own either.
    ProxyProcess {} -> bool;
    /// The addresses in the EndpointSlices of this Service, from the API server.
    EndpointsOf {
        #[serde(alias = "kind", deserialize_with = "crate::target::service_or_built_in")]
        service: Service,
        /// Absent too unless the Service has this ClusterIP.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        at: Option<IpAddr>
    } -> Vec<IpAddr>;
    /// The backends in an eBPF dataplane's maps. Absent if those have no such Service.
    MappedBackends { dataplane: Dataplane, protocol: Protocol, address: SocketAddr } -> Vec<SocketAddr>;
    /// The `ndots` of the pod's resolv.conf, and the number of its search domains.
    SearchListOf { namespace: Namespace } -> (u32, u32);
    /// The latest changes that bear on these addresses and devices. Absent where no journal is kept.
    ChangesTo { scope: Scope, addresses: Vec<IpAddr>, devices: Vec<u32> } -> Extract<Entry>;
    /// The change that gave a packet this fate. Absent where the journal cannot tell.
    RuleChangeFor { namespace: Namespace, scope: Scope, subject: Box<Subject>, fate: Fate } -> Extract<RuleEntry>;
    /// What the cluster's NetworkPolicies say of a request, from the API server.
    PoliciesFor { from: PolicyEnd, to: PolicyEnd, protocol: Protocol, port: u16 } -> Box<Judgement>;
}

/// One end of a request that is put to the policies.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PolicyEnd {
    pub address: IpAddr,
    pub is_local_pod: bool,
    /// `NAMESPACE/NAME`, if the node knows it.
    pub name: Option<String>,
}

impl Lookup {
    /// Events wait for these, so they must not queue behind the reading of a large ruleset.
    pub fn is_urgent(&self) -> bool {
        matches!(self, Self::PlaceOf(_) | Self::OwnerOf(_) | Self::PodNamed(_))
    }

    /// The first format of recordings that may hold its answer.
    pub fn first_format(&self) -> u32 {
        match self {
            Self::MappedBackends(_)
            | Self::PoliciesFor(_)
            | Self::EndpointsOf(EndpointsOf { at: Some(_), .. }) => 6,
            Self::ChangesTo(_) | Self::RuleChangeFor(_) => 7,
            _ => 1,
        }
    }

    /// What is being read, for a person.
    pub fn subject(&self) -> &'static str {
        use Lookup::*;
        match self {
            PlaceOf(_) | OwnerOf(_) | PodNamed(_) | PodsAt(_) | PodBehind(_) => {
                "the pods' network namespaces"
            }
            NetworkOf(_) | RouteFor(_) | BridgeEntry(_) => "links and routes",
            Sysctl(_) => "a sysctl",
            CountersOf(_) | HolderOf(_) | EntryOf(_) | PrecedentsFor(_) => "conntrack",
            RulesFor(_) | ClusterIpsOf(_) | DataplaneNow(_) | QueuesIn(_) => "the netfilter rules",
            TcFilters(_) | QdiscsOf(_) | ChecksumOffload(_) => "a device's settings",
            HostSetting(_) | ModuleNamed(_) => "the host's files",
            VirtualServer(_) => "the IPVS table",
            ListenersIn(_) | SocketsOn(_) | SourcePortsFor(_) | SocketErrorsIn(_) => "the sockets",
            IpsecPolicies(_) => "the IPsec policies",
            ProxyProcess(_) | ProcessWith(_) => "the node's processes",
            EndpointsOf(_) => "the Service's EndpointSlices",
            SearchListOf(_) => "the pod's resolv.conf",
            MappedBackends(_) => "the dataplane's maps",
            ChangesTo(_) | RuleChangeFor(_) => "the journal of changes",
            PoliciesFor(_) => "the NetworkPolicies",
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counters {
    pub conntrack: Option<ConntrackCounters>,
    /// ENA's `*_allowance_exceeded`, summed over the uplinks. Only a rise means anything.
    pub allowances: BTreeMap<String, u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct ConntrackCounters {
    pub entries: u64,
    pub limit: u64,
    pub invalid: u64,
    pub drop: u64,
    pub insert_failed: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Precedents {
    /// Something beyond an uplink has answered or called a pod at its own address.
    pub source_answered: bool,
}
