//! Works out what an AWS VPC does with one request and its reply, from what EC2's API says of that VPC.
//!
//! It does no I/O. [`walk`] names the calls whose answers it lacks, and is run again once they are in. What a call
//! did not tell is [`Unread`], and never counts as allowed or as absent.
#![forbid(unsafe_code)]
#![expect(missing_docs, reason = "the fields have the names of EC2's API")]

mod acls;
mod calls;
mod groups;
mod hops;
mod interfaces;
mod launch;
mod packet;
mod routes;
#[cfg(test)]
mod tests;
mod walk;

pub use self::{
    acls::{AclEntry, DEFAULT_RULE},
    calls::{Answers, Call, Output},
    groups::Peer,
    hops::{
        AclVerdict, CheckVerdict, Decided, Direction, End, GroupVerdict, Hop, Leg, RouteVerdict, Unread, Walk,
    },
    launch::{Instance, MetadataOptions, TemplateVersion},
    packet::{Departure, EPHEMERAL_PORTS, Packet, Protocol},
    routes::Chosen,
    walk::walk,
};
