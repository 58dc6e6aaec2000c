//! Reads the node's state. Nothing here changes it.

mod allowances;
mod answer;
mod conntrack;
mod dataplane;
pub mod discovery;
mod ethtool;
pub mod exits;
pub mod host;
pub mod inbound;
mod ipsec;
mod ipvs;
pub mod journal;
pub mod kubelet;
mod modules;
pub mod namespaces;
mod netlink;
pub mod network;
pub mod pods;
pub mod processes;
pub mod resolv_conf;
pub mod root;
pub mod ruleset;
pub mod service_maps;
pub mod services;
pub mod snapshot;
mod sockets;
mod tc;
pub mod topology;

pub use answer::Node;
