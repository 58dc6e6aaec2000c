//! Takes a request through a VPC, and its reply back.
//!
//! `way` finds the stretches that the request travels. `filters` then applies what stands at the ends of each.

mod filters;
mod way;

use std::{collections::BTreeSet, net::IpAddr};

use ipnet::IpNet;

use crate::{
    calls::{Answers, Call, Output},
    hops::{Decided, Hop, Leg, Unread, Walk},
    interfaces::{Interface, Interfaces, Subnet},
    packet::{Departure, Packet},
    routes::NatGateway,
};

/// With the seven other calls that a walk may make, that is a dozen.
const MAX_PREFIX_LISTS: usize = 5;

/// One end of a stretch.
#[derive(Clone, Copy)]
enum Stop<'a> {
    Interface(&'a Interface),
    Nat(&'a NatGateway),
    /// An interface that cannot be seen, or whose route cannot, and which may be in this subnet.
    Hidden(&'a str),
    Internet,
    /// A peer, a transit gateway or the like; or where a route that ends the way would have led.
    Elsewhere,
}

impl<'a> Stop<'a> {
    fn subnet(self) -> Option<&'a str> {
        match self {
            Self::Interface(interface) => Some(&interface.subnet_id),
            Self::Nat(gateway) => gateway.subnet_id.as_deref(),
            Self::Hidden(subnet) => Some(subnet),
            Self::Internet | Self::Elsewhere => None,
        }
    }
}

/// A part of the way on which the packet keeps its addresses.
#[derive(Clone)]
struct Stretch<'a> {
    from: Stop<'a>,
    to: Stop<'a>,
    packet: Packet,
    /// The route that was looked up at `from`.
    route: Option<Decided>,
    /// The translation at `to`.
    translation: Option<Decided>,
    /// The node's own route gave the frame straight to `to`.
    is_direct: bool,
}

struct Walker<'a> {
    answers: &'a Answers,
    vpc: &'a str,
    subnets: &'a [Subnet],
    interfaces: &'a Interfaces,
    wanted: BTreeSet<Call>,
    prefix_lists: BTreeSet<String>,
    walk: Walk,
}

/// The error has the calls to make first. They do not depend on each other.
pub fn walk(answers: &Answers, instance: &str, departure: &Departure) -> Result<Walk, BTreeSet<Call>> {
    let mut wanted = BTreeSet::new();
    let walked = Walker::start(answers, instance, &mut wanted).map(|mut walker| {
        walker.there_and_back(instance, departure);
        wanted.append(&mut walker.wanted);
        walker.walk
    });
    let walk = walked.unwrap_or_else(|unread| Walk { unread: vec![unread], ..Walk::default() });
    if wanted.is_empty() { Ok(walk) } else { Err(wanted) }
}

impl<'a> Walker<'a> {
    fn start(answers: &'a Answers, instance: &str, wanted: &mut BTreeSet<Call>) -> Result<Self, Unread> {
        let mut read = |call| answers.get(&call, wanted).ok_or(Unread::Call(call));
        let listed = read(Call::Instance(instance.to_owned()))?.instance(instance);
        let vpc = listed.and_then(|listed| listed.vpc_id.as_deref()).filter(|vpc| !vpc.is_empty());
        let vpc = vpc.ok_or_else(|| Unread::Instance(instance.to_owned()))?;
        // Nearly every walk needs all five, so they are asked for at once.
        let [subnets, interfaces, ..] =
            [Call::Subnets, Call::Interfaces, Call::Groups, Call::Acls, Call::RouteTables]
                .map(|call| read(call(vpc.to_owned())));
        Ok(Self {
            answers,
            vpc,
            subnets: subnets?.subnets.as_deref().unwrap_or_default(),
            interfaces: interfaces?.network_interfaces.as_ref().ok_or(Unread::Sender)?,
            wanted: BTreeSet::new(),
            prefix_lists: BTreeSet::new(),
            walk: Walk::default(),
        })
    }

    fn there_and_back(&mut self, instance: &str, departure: &Departure) {
        let Some(sender) = self.interfaces.sender(instance, departure) else {
            return self.miss(Unread::Sender);
        };
        let way = self.way(sender, departure);
        if way.is_empty() {
            return self.check_source(sender, departure.packet);
        }
        way.iter().for_each(|stretch| self.pass(stretch, Leg::Request, true));
        if way.iter().any(Stretch::is_dead_end) {
            return;
        }
        // A UDP tunnel answers from a port of its own choice to the tunnel's port, which is a new flow to a group.
        let Packet { source_port, destination_port, .. } = departure.packet;
        let is_new_flow = departure.is_tunnel && source_port != destination_port;
        for stretch in way.iter().rev() {
            let mut packet = stretch.packet.reversed();
            if is_new_flow {
                (packet.source_port, packet.destination_port) = (None, destination_port);
            }
            let (back, arrives) = self.way_back(stretch, packet);
            self.pass(&back, Leg::Reply, is_new_flow);
            if !arrives {
                break;
            }
        }
    }

    fn note(&mut self, leg: Leg, packet: Packet, what: Decided) {
        self.walk.hops.push(Hop { leg, packet, what });
    }

    fn miss(&mut self, unread: Unread) {
        if !self.walk.unread.contains(&unread) {
            self.walk.unread.push(unread);
        }
    }

    /// What `pick` finds in the answer to a call about the VPC. If that is nothing, the call is unread.
    fn read<T>(&mut self, call: fn(String) -> Call, pick: impl FnOnce(&'a Output) -> Option<T>) -> Option<T> {
        let call = call(self.vpc.to_owned());
        let found = self.answers.get(&call, &mut self.wanted).and_then(pick);
        if found.is_none() {
            self.miss(Unread::Call(call));
        }
        found
    }

    /// The list's longest range that holds `address`.
    fn in_prefix_list(&mut self, list: &str, address: IpAddr) -> Result<Option<IpNet>, Unread> {
        if self.prefix_lists.len() < MAX_PREFIX_LISTS {
            self.prefix_lists.insert(list.to_owned());
        }
        let call = Call::PrefixList(list.to_owned());
        let output =
            self.prefix_lists.contains(list).then(|| self.answers.get(&call, &mut self.wanted)).flatten();
        let ranges = output.ok_or(Unread::Call(call))?.entries.iter().flatten().map(|entry| entry.cidr);
        Ok(ranges.filter(|range| range.contains(&address)).max_by_key(IpNet::prefix_len))
    }

    fn subnet_with(&self, address: IpAddr) -> Option<&'a Subnet> {
        self.subnets.iter().find(|subnet| subnet.range_with(address).is_some())
    }
}
