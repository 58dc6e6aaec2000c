//! Conntrack's counters and entries, in the namespace that this thread is in.

use std::{
    fs, io,
    net::{IpAddr, SocketAddr},
};

use nix::sys::socket::SockProtocol;

use super::{
    netlink::{Attributes, NESTED, Netlink, attribute, family},
    network,
};
use crate::model::{
    event::{Entry, Protocol, Tuple},
    lookup::{ConntrackCounters, Precedents},
    network::octets,
};

const CT_GET: u16 = 1 << 8 | 1;
const CT_GET_STATS_CPU: u16 = 1 << 8 | 4;

const CTA_TUPLE_ORIG: u16 = 1;
const CTA_TUPLE_REPLY: u16 = 2;
const CTA_STATUS: u16 = 3;
const CTA_TIMEOUT: u16 = 7;
const CTA_TUPLE_IP: u16 = 1;
const CTA_TUPLE_PROTO: u16 = 2;
const CTA_STATS_INVALID: u16 = 4;
const CTA_STATS_INSERT_FAILED: u16 = 9;
const CTA_STATS_DROP: u16 = 10;

/// Reading a larger table would take longer than a finding may.
const MAX_ENTRIES: usize = 32_768;
/// An entry with longer to live is an established one, whose peer may have died days ago.
const RECENT_SECONDS: u64 = 180;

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
    let summed = netlink.dump(CT_GET_STATS_CPU, &[0; 4], usize::MAX, |message| {
        let count = |kind| Attributes::after(message, 4).big(kind).unwrap_or(0);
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

/// The original tuple of the entry that has `tuple` in either direction.
pub fn holder(protocol: Protocol, tuple: Tuple) -> io::Result<Tuple> {
    let (source, destination) = (tuple.source, tuple.destination);
    let first = if source.is_ipv4() { 1 } else { 3 };
    let addresses =
        [attribute(first, &octets(source.ip())), attribute(first + 1, &octets(destination.ip()))].concat();
    let ports = [
        attribute(1, &[protocol.number()]),
        attribute(2, &source.port().to_be_bytes()),
        attribute(3, &destination.port().to_be_bytes()),
    ];
    let key =
        [attribute(CTA_TUPLE_IP | NESTED, &addresses), attribute(CTA_TUPLE_PROTO | NESTED, &ports.concat())];
    let request =
        [vec![family(source.ip()), 0, 0, 0], attribute(CTA_TUPLE_REPLY | NESTED, &key.concat())].concat();
    let reply = open()?.0.get(CT_GET, &request)?;
    entry(&reply).map(|(entry, _)| entry.original).ok_or(io::ErrorKind::InvalidData.into())
}

/// The entries that have been answered, each with whether that was lately.
pub fn answered() -> io::Result<Vec<(Entry, bool)>> {
    open()?.0.dump(CT_GET, &[0; 4], MAX_ENTRIES, |message| {
        entry(message).filter(|(entry, _)| entry.has(Entry::SEEN_REPLY))
    })
}

pub fn precedents(
    answered: &[(Entry, bool)],
    target: SocketAddr,
    source: IpAddr,
    uplinks: &[u32],
) -> Precedents {
    const MAX_ROUTES_ASKED: usize = 64;
    let lately = answered.iter().filter(|(entry, recent)| *recent && entry.original.destination == target);
    let mut endpoints: Vec<SocketAddr> = lately.map(|(entry, _)| entry.reply.source).collect();
    endpoints.sort_unstable();
    endpoints.dedup();
    let untranslated =
        answered.iter().filter(|(entry, _)| entry.original.source.ip() == source && entry.snat().is_none());
    let source_answered = untranslated.take(MAX_ROUTES_ASKED).any(|(entry, _)| {
        let route = network::route_for(None, entry.reply.source.ip(), 0, 0).ok().and_then(Result::ok);
        route.and_then(|route| route.device).is_some_and(|device| uplinks.contains(&device))
    });
    Precedents { endpoints, source_answered }
}

fn entry(message: &[u8]) -> Option<(Entry, bool)> {
    let attributes = Attributes::after(message, 4);
    let tuple = |kind| {
        let (addresses, ports) =
            (attributes.nested(kind).nested(CTA_TUPLE_IP), attributes.nested(kind).nested(CTA_TUPLE_PROTO));
        let end = |v4, port| {
            Some(SocketAddr::new(addresses.ip(v4).or(addresses.ip(v4 + 2))?, ports.big(port)? as u16))
        };
        Some(Tuple { source: end(1, 2)?, destination: end(2, 3)? })
    };
    let entry = Entry {
        original: tuple(CTA_TUPLE_ORIG)?,
        reply: tuple(CTA_TUPLE_REPLY)?,
        status: attributes.big(CTA_STATUS)? as u32,
    };
    Some((entry, attributes.big(CTA_TIMEOUT)? <= RECENT_SECONDS))
}
