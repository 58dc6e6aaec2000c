//! Works out what Kubernetes NetworkPolicies say of one request, and why.
//!
//! It does no I/O, and knows nothing of dataplanes. The objects deserialize from the API's own JSON, and get the
//! defaults and refusals that the API server would give them.
#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "the fields have the names of the Kubernetes API")]

mod admit;
mod cluster;
mod judge;
mod objects;
mod policy;
mod selector;
#[cfg(test)]
mod tests;

pub use self::{
    cluster::{Cluster, Party},
    judge::{Judgement, Miss, Nearest, Request, Side, judge},
    objects::{EndpointSlice, Metadata, Namespace, Pod, Protocol, Service, Workload},
    policy::Policy,
};
