//! Conntrack's counters and entries, in the namespace that this thread is in.

use std::{
    collections::HashMap,
    fs, io,
    net::{IpAddr, SocketAddr},
};

use nix::sys::socket::SockProtocol;
use probe_model::{
    event::{Entry, Protocol, Tuple},
    lookup::{ConntrackCounters, Precedents},
    network::{Network, RouteKind},
};
use probe_netfilter::{
    decode::bytes::{Attributes, NESTED, attribute},
    packet::octets,
};

use super::{
    netlink::{Netlink, family},
    network,
};
use crate::node::netlink::NFGENMSG;

const CT_GET: u16 = 1 << 8 | 1;
const CT_GET_STATS_CPU: u16 = 1 << 8 | 4;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;

const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
/// The attribute numbers of the source and the destination.
const CTA_IP_V4: [u16; 2] = [1, 2];
const CTA_IP_V6: [u16; 2] = [3, 4];
const CTA_PROTO_NUM: u16 = 1;
const CTA_PROTO_PORTS: [u16; 2] = [2, 3];
const CTA_STATS_INVALID: u16 = 4;
const CTA_STATS_INSERT_FAILED: u16 = 9;
const CTA_STATS_DROP: u16 = 10;

/// Reading a larger table would take longer than a finding may.
const MAX_ENTRIES: usize = 32_768;

pub fn sysctl(key: &str) -> io::Result<i64> {
    fs::read_to_string(format!("/proc/sys/{key}"))?.trim().parse().map_err(io::Error::other)
}

/// Fails where conntrack is not loaded, without asking anything that would load it.
fn open() -> io::Result<(Netlink, u64)> {
    let entries = sysctl("net/netfilter/nf_conntrack_count")?;
    Ok((Netlink::open(SockProtocol::NetlinkNetFilter)?, entries as u64))
}

pub fn counters() -> io::Result<ConntrackCounters> {
    let (netlink, entries) = open()?;
    let limit = sysctl("net/netfilter/nf_conntrack_max")? as u64;
    let mut total = ConntrackCounters { entries, limit, ..ConntrackCounters::default() };
    let summed = netlink.dump(CT_GET_STATS_CPU, &[0; NFGENMSG], usize::MAX, |message| {
        let count = |kind| Attributes::after(message, NFGENMSG).big(kind).unwrap_or(0);
        total.invalid += count(CTA_STATS_INVALID);
        total.insert_failed += count(CTA_STATS_INSERT_FAILED);
        total.drop += count(CTA_STATS_DROP);
        None::<()>
    });
    if let Err(error) = summed {
        tracing::debug!("cannot read conntrack's statistics: {error}");
    }
    Ok(total)
}

/// The entry that has `tuple` in either direction.
pub fn holder(protocol: Protocol, tuple: Tuple) -> io::Result<Entry> {
    let (source, destination) = (tuple.source, tuple.destination);
    let kinds = if source.is_ipv4() { CTA_IP_V4 } else { CTA_IP_V6 };
    let addresses =
        [attribute(kinds[0], &octets(source.ip())), attribute(kinds[1], &octets(destination.ip()))].concat();
    let ports = [
        attribute(CTA_PROTO_NUM, &[protocol.number()]),
        attribute(CTA_PROTO_PORTS[0], &source.port().to_be_bytes()),
        attribute(CTA_PROTO_PORTS[1], &destination.port().to_be_bytes()),
    ];
    let key =
        [attribute(CTA_TUPLE_IP | NESTED, &addresses), attribute(CTA_TUPLE_PROTO | NESTED, &ports.concat())];
    let request =
        [vec![family(source.ip()), 0, 0, 0], attribute(CTA_TUPLE_REPLY | NESTED, &key.concat())].concat();
    let reply = open()?.0.get(CT_GET, &request)?;
    entry(&reply).ok_or(io::ErrorKind::InvalidData.into())
}

/// Also says whether the whole table was read.
pub fn answered() -> io::Result<(Vec<Entry>, bool)> {
    open()?.0.sample(CT_GET, &[0; NFGENMSG], MAX_ENTRIES, |message| {
        entry(message).filter(|entry| entry.has(Entry::SEEN_REPLY))
    })
}

/// Whether the network beyond the uplinks has shown that it knows the way to pods of the family of `source`.
pub fn precedents(answered: &[Entry], source: IpAddr, node: &Network) -> Precedents {
    const MAX_ROUTES_ASKED: usize = 1024;
    let uplinks: Vec<u32> = node.uplinks().map(|link| link.index).collect();
    let mut links = HashMap::new();
    let mut link_to = |address: IpAddr| {
        let has_room = links.len() < MAX_ROUTES_ASKED;
        let route = || {
            network::route_for(None, address, 0, 0)
                .ok()?
                .ok()
                .filter(|route| route.kind == RouteKind::Unicast)
        };
        *links.entry(address).or_insert_with(|| node.link(has_room.then(route)??.device?))
    };
    let mut proves = |pod: IpAddr, peer: IpAddr| {
        pod.is_ipv4() == source.is_ipv4()
            && link_to(pod).is_some_and(|link| !uplinks.contains(&link.index) && !link.is_tunnel())
            && !node.uplinks().any(|link| node.is_on_link(link, pod))
            && link_to(peer).is_some_and(|link| uplinks.contains(&link.index) && !link.is_tunnel())
    };
    let source_answered = answered.iter().any(|entry| {
        let (client, server) = (entry.original.source.ip(), entry.reply.source.ip());
        (entry.snat().is_none() && proves(client, server))
            || (entry.dnat().is_none() && proves(server, client))
    });
    Precedents { source_answered }
}

fn entry(message: &[u8]) -> Option<Entry> {
    let attributes = Attributes::after(message, NFGENMSG);
    let tuple = |kind| {
        let (addresses, ports) =
            (attributes.nested(kind).nested(CTA_TUPLE_IP), attributes.nested(kind).nested(CTA_TUPLE_PROTO));
        let end = |side: usize| {
            Some(SocketAddr::new(
                addresses.ip(CTA_IP_V4[side]).or(addresses.ip(CTA_IP_V6[side]))?,
                ports.big(CTA_PROTO_PORTS[side])? as u16,
            ))
        };
        Some(Tuple { source: end(0)?, destination: end(1)? })
    };
    Some(Entry {
        original: tuple(CTA_TUPLE_ORIG)?,
        reply: tuple(CTA_TUPLE_REPLY)?,
        status: attributes.big(CTA_STATUS)? as u32,
    })
}
