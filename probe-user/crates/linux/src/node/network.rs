//! Links, addresses, neighbours, routes and rules of the namespace that this thread is in.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use nix::{libc, sys::socket::SockProtocol};
use probe_model::network::{Link, Mac, Neighbour, NeighbourState, Network, PolicyRule, Route, RouteKind};
use probe_netfilter::{
    decode::bytes::{Attributes, attribute, native},
    packet::{ip_from, octets},
};

use super::netlink::{Netlink, family};
use crate::node::netlink::{IFADDRMSG, IFINFOMSG, RTMSG};

/// Of each kind of object. IPVS puts every ClusterIP on one device, so addresses can be many.
const MAX_OBJECTS: usize = 65_536;

const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_GENEVE_PORT: u16 = 5;
const RTA_VIA: u16 = 18;
const RTA_MARK: u16 = 16;
const RTM_F_LOOKUP_TABLE: u32 = 0x1000;
const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_OIFNAME: u16 = 17;
/// The tunnel id, the VRF, the user, the protocol and the two ports.
const FRA_OTHER_TESTS: [u16; 6] = [12, 19, 20, 22, 23, 24];
const FIB_RULE_INVERT: u32 = 2;
const IFLA_BRPORT_MODE: u16 = 4;

pub fn dump<T>(kind: u16, header: &[u8], parse: impl FnMut(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    Netlink::open(SockProtocol::NetlinkRoute)?.dump(kind, header, MAX_OBJECTS, parse)
}

/// Without their addresses.
pub fn links() -> io::Result<Vec<Link>> {
    dump(libc::RTM_GETLINK, &[0; IFINFOMSG], link)
}

/// Links, addresses and routes: enough to tell how a namespace is wired.
pub fn wiring() -> io::Result<Network> {
    let mut links = links()?;
    links.sort_unstable_by_key(|link| link.index);
    for (index, address) in dump(libc::RTM_GETADDR, &[0; IFADDRMSG], address)? {
        if let Ok(position) = links.binary_search_by_key(&index, |link| link.index) {
            links[position].addresses.push(address);
        }
    }
    let routes = dump(libc::RTM_GETROUTE, &[0; RTMSG], |message| Some(routes(message)))?;
    let matters = |route: &Route| route.kind == RouteKind::Unicast || route.kind.discard_word().is_some();
    Ok(Network {
        links,
        routes: routes.into_iter().flatten().filter(matters).collect(),
        ..Network::default()
    })
}

pub fn read() -> io::Result<Network> {
    Ok(Network {
        neighbours: dump(libc::RTM_GETNEIGH, &[0; RTMSG], neighbour)?,
        rules: match dump(libc::RTM_GETRULE, &[0; RTMSG], rule) {
            // A kernel that was built without policy routing.
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => Vec::new(),
            rules => rules?,
        },
        ..wiring()?
    })
}

/// Asks the kernel, as `ip route get` does. The inner error is its answer.
pub fn route_for(
    source: Option<IpAddr>,
    destination: IpAddr,
    ingress: u32,
    mark: u32,
) -> io::Result<Result<Route, i32>> {
    let bits = octets(destination).len() as u8 * 8;
    let mut request = vec![family(destination), bits, if source.is_some() { bits } else { 0 }, 0, 0, 0, 0, 0];
    request.extend(if destination.is_ipv4() { RTM_F_LOOKUP_TABLE } else { 0 }.to_ne_bytes());
    request.extend(attribute(libc::RTA_DST, &octets(destination)));
    request.extend(source.map(|source| attribute(libc::RTA_SRC, &octets(source))).unwrap_or_default());
    request.extend(attribute(RTA_MARK, &mark.to_ne_bytes()));
    if ingress != 0 {
        request.extend(attribute(libc::RTA_IIF, &ingress.to_ne_bytes()));
    }
    match Netlink::open(SockProtocol::NetlinkRoute)?.get(libc::RTM_GETROUTE, &request) {
        Ok(reply) => routes(&reply).pop().map(Ok).ok_or(io::ErrorKind::InvalidData.into()),
        Err(error) => error.raw_os_error().map(Err).ok_or(error),
    }
}

fn mac(bytes: &[u8]) -> Option<Mac> {
    bytes.try_into().ok().map(Mac)
}

fn link(message: &[u8]) -> Option<Link> {
    let (attributes, flags) = (Attributes::after(message, IFINFOMSG), native(message, 8)? as i32);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
    let port_attribute = [("vxlan", IFLA_VXLAN_PORT), ("geneve", IFLA_GENEVE_PORT)]
        .into_iter()
        .find(|(tunnel, _)| *tunnel == kind);
    Some(Link {
        index: native(message, 4)?,
        name: attributes.text(libc::IFLA_IFNAME)?,
        mac: attributes.get(libc::IFLA_ADDRESS).and_then(mac),
        up: flags & libc::IFF_UP != 0,
        loopback: flags & libc::IFF_LOOPBACK != 0,
        mtu: attributes.native(libc::IFLA_MTU)?,
        master: attributes.native(libc::IFLA_MASTER),
        peer: attributes.native(libc::IFLA_LINK).filter(|index| *index != 0),
        peer_namespace: attributes.native(libc::IFLA_LINK_NETNSID).map(|id| id as i32),
        tunnel_port: port_attribute
            .and_then(|(_, id)| info.nested(libc::IFLA_INFO_DATA).big(id))
            .map(|port| port as u16),
        addresses: Vec::new(),
        hairpin: (info.text(libc::IFLA_INFO_SLAVE_KIND).as_deref() == Some("bridge"))
            .then(|| info.nested(libc::IFLA_INFO_SLAVE_DATA).big(IFLA_BRPORT_MODE) == Some(1)),
        kind,
    })
}

fn address(message: &[u8]) -> Option<(u32, IpNet)> {
    let attributes = Attributes::after(message, IFADDRMSG);
    let local = attributes.ip(libc::IFA_LOCAL).or(attributes.ip(libc::IFA_ADDRESS))?;
    Some((native(message, 4)?, IpNet::new(local, message[1]).ok()?))
}

fn neighbour(message: &[u8]) -> Option<Neighbour> {
    let attributes = Attributes::after(message, RTMSG);
    let state = match u16::from_ne_bytes(*message.get(8..)?.first_chunk()?) {
        libc::NUD_NOARP | libc::NUD_NONE => return None,
        libc::NUD_INCOMPLETE => NeighbourState::Incomplete,
        libc::NUD_FAILED => NeighbourState::Failed,
        libc::NUD_PERMANENT => NeighbourState::Permanent,
        _ => NeighbourState::Resolved,
    };
    let (device, address) = (native(message, 4)?, attributes.ip(libc::NDA_DST)?);
    is_ip(message[0]).then(|| Neighbour {
        device,
        address,
        mac: attributes.get(libc::NDA_LLADDR).and_then(mac),
        state,
    })
}

fn is_ip(family: u8) -> bool {
    matches!(i32::from(family), libc::AF_INET | libc::AF_INET6)
}

/// One route for each next hop.
fn routes(message: &[u8]) -> Vec<Route> {
    let attributes = Attributes::after(message, RTMSG);
    let Some(&[family, length, _, _, table, _, _, kind]) =
        message.first_chunk().filter(|header| is_ip(header[0]))
    else {
        return Vec::new();
    };
    let any = if i32::from(family) == libc::AF_INET {
        Ipv4Addr::UNSPECIFIED.into()
    } else {
        Ipv6Addr::UNSPECIFIED.into()
    };
    let Ok(destination) = IpNet::new(attributes.ip(libc::RTA_DST).unwrap_or(any), length) else {
        return Vec::new();
    };
    let kind = route_kind(kind);
    let table = attributes.native(libc::RTA_TABLE).unwrap_or(table.into());
    let route = |device, hop: Attributes| {
        let gateway = hop.ip(libc::RTA_GATEWAY).or_else(|| ip_from(hop.get(RTA_VIA)?.get(2..)?));
        Route { destination, kind, table, device, gateway }
    };
    match attributes.get(libc::RTA_MULTIPATH) {
        // A next hop is framed like an attribute, and its value starts with the device.
        Some(hops) => {
            Attributes(hops).map(|(_, hop)| route(native(hop, 0), Attributes::after(hop, 4))).collect()
        }
        None => vec![route(attributes.native(libc::RTA_OIF), attributes)],
    }
}

/// A rule's actions that discard have the same numbers.
fn route_kind(number: u8) -> RouteKind {
    match number {
        libc::RTN_UNICAST => RouteKind::Unicast,
        libc::RTN_LOCAL => RouteKind::Local,
        libc::RTN_BLACKHOLE => RouteKind::Blackhole,
        libc::RTN_UNREACHABLE => RouteKind::Unreachable,
        libc::RTN_PROHIBIT => RouteKind::Prohibit,
        _ => RouteKind::Other,
    }
}

fn rule(message: &[u8]) -> Option<PolicyRule> {
    let (attributes, &[family, to_length, from_length, tos, table, _, _, action]) =
        (Attributes::after(message, RTMSG), message.first_chunk()?);
    let prefix = |kind, length| IpNet::new(attributes.ip(kind)?, length).ok();
    is_ip(family).then(|| PolicyRule {
        ipv6: i32::from(family) == libc::AF_INET6,
        priority: attributes.native(FRA_PRIORITY).unwrap_or(0),
        from: prefix(FRA_SRC, from_length),
        to: prefix(FRA_DST, to_length),
        table: attributes.native(FRA_TABLE).unwrap_or(table.into()),
        mark: attributes.native(FRA_FWMASK).map(|mask| (attributes.native(FRA_FWMARK).unwrap_or(0), mask)),
        input: attributes.text(FRA_IIFNAME),
        output: attributes.text(FRA_OIFNAME),
        inverted: native(message, 8).is_some_and(|flags| flags & FIB_RULE_INVERT != 0),
        discards: Some(route_kind(action)).filter(|kind| kind.discard_word().is_some()),
        suppresses: attributes.native(FRA_SUPPRESS_PREFIXLEN).filter(|length| *length != u32::MAX),
        tests_more: tos != 0 || FRA_OTHER_TESTS.iter().any(|kind| attributes.get(*kind).is_some()),
    })
}
