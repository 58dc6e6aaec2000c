//! Links, addresses, neighbours, routes and rules of the namespace that this thread is in.

use std::{
    collections::HashSet,
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
};

use ipnet::IpNet;
use nix::{libc, sys::socket::SockProtocol};
use probe_model::network::{
    ForwardingEntry, Link, LinkFlags, Mac, Neighbour, NeighbourState, Network, PolicyRule, Route, RouteKind,
    RouteOptions,
};
use probe_model::target::is_link_local;
use probe_netfilter::{
    decode::bytes::{Attributes, attribute, native},
    packet::{ip_from, octets},
};

use super::netlink::{IFADDRMSG, IFINFOMSG, Netlink, RTMSG, family};

/// The most objects of each kind. IPVS puts every ClusterIP on one device, so addresses can be many.
const MAX_OBJECTS: usize = 65_536;

const IFLA_VXLAN_PORT: u16 = 15;
const IFLA_GENEVE_PORT: u16 = 5;
const RTA_VIA: u16 = 18;
const RTA_PREF: u16 = 20;
const RTA_MARK: u16 = 16;
const RTM_F_LOOKUP_TABLE: u32 = 0x1000;
const FRA_DST: u16 = 1;
const FRA_SRC: u16 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const FRA_FWMARK: u16 = 10;
const FRA_SUPPRESS_IFGROUP: u16 = 13;
const FRA_SUPPRESS_PREFIXLEN: u16 = 14;
const FRA_TABLE: u16 = 15;
const FRA_FWMASK: u16 = 16;
const FRA_OIFNAME: u16 = 17;
const FRA_GOTO: u16 = 4;
const FRA_IP_PROTO: u16 = 22;
const FRA_SPORT_RANGE: u16 = 23;
const FRA_DPORT_RANGE: u16 = 24;
const FRA_UID_RANGE: u16 = 20;
/// The tunnel id, the VRF, the DSCP and the flow label.
const FRA_OTHER_TESTS: [u16; 4] = [12, 19, 25, 26];
const FIB_RULE_INVERT: u32 = 2;
const IFLA_BRPORT_MODE: u16 = 4;
const IFLA_BRPORT_STATE: u16 = 1;
const IFLA_BRPORT_UNICAST_FLOOD: u16 = 9;
const IFLA_BRPORT_PROXYARP: u16 = 10;
const IFLA_BRPORT_MCAST_FLOOD: u16 = 27;
const IFLA_BRPORT_BCAST_FLOOD: u16 = 30;
const IFLA_BRPORT_ISOLATED: u16 = 33;
const IFLA_BRPORT_LOCKED: u16 = 39;
const BR_STATE_FORWARDING: u64 = 3;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BR_NF_CALL_IPTABLES: u16 = 36;
const IFLA_XDP_PROG_ID: u16 = 4;
const IFLA_MACVLAN_MODE: u16 = 1;
const MACVLAN_MODE_PASSTHRU: u32 = 8;
const NDA_MASTER: u16 = 9;
const RTAX_MTU: u16 = 2;
const RTAX_HOPLIMIT: u16 = 10;

pub fn dump<T>(kind: u16, header: &[u8], parse: impl FnMut(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    Netlink::open(SockProtocol::NetlinkRoute)?.dump(kind, header, MAX_OBJECTS, parse)
}

/// Reads the links, without their addresses.
pub fn links() -> io::Result<Vec<Link>> {
    dump(libc::RTM_GETLINK, &[0; IFINFOMSG], link)
}

/// Links, addresses and routes: enough to tell how a namespace is wired.
pub fn wiring() -> io::Result<Network> {
    let mut links = links()?;
    links.sort_unstable_by_key(|link| link.index);
    for (index, address, flags) in dump(libc::RTM_GETADDR, &[0; IFADDRMSG], address)? {
        if let Ok(position) = links.binary_search_by_key(&index, |link| link.index) {
            let (link, own) = (
                &mut links[position],
                Some(address.addr()).filter(|own| own.is_ipv6() && !is_link_local(*own)),
            );
            let is_tentative =
                flags & (libc::IFA_F_TENTATIVE | libc::IFA_F_OPTIMISTIC) == libc::IFA_F_TENTATIVE;
            link.addresses.push(address);
            link.flags.tentative.extend(own.filter(|_| is_tentative));
            link.flags.deprecated.extend(own.filter(|_| flags & libc::IFA_F_DEPRECATED != 0));
        }
    }
    // The addresses tell the local routes that the kernel makes for them, and IPVS has thousands.
    let is_implied = |message: &[u8]| {
        matches!(message, [_, _, _, _, _, libc::RTPROT_KERNEL, _, libc::RTN_LOCAL | libc::RTN_ANYCAST, ..])
    };
    let mut local = HashSet::new();
    let routes = dump(libc::RTM_GETROUTE, &[0; RTMSG], |message| {
        if message.get(7) == Some(&libc::RTN_LOCAL) {
            local.extend(Attributes::after(message, RTMSG).ip(libc::RTA_DST));
        }
        (!is_implied(message)).then(|| routes(message))
    })?;
    for link in links.iter_mut().filter(|link| link.up && !link.loopback && !link.flags.no_carrier) {
        let own = link.addresses.iter().map(IpNet::addr).filter(|own| !is_link_local(*own));
        link.flags.unrouted =
            own.filter(|own| !local.contains(own) && !link.flags.tentative.contains(own)).collect();
    }
    let matters = |route: &Route| {
        route.kind != RouteKind::Other
            && !(route.kind == RouteKind::Multicast && route.destination.addr().is_multicast())
            && !(route.kind == RouteKind::Broadcast && route.destination.addr().is_loopback())
    };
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

/// The entry that `bridge` has for a MAC.
pub fn forwarding_entry(bridge: u32, wanted: Mac) -> io::Result<Option<ForwardingEntry>> {
    let mut header = [0; RTMSG];
    header[0] = libc::AF_BRIDGE as u8;
    let entries = dump(libc::RTM_GETNEIGH, &header, |message| {
        let attributes = Attributes::after(message, RTMSG);
        let state = u16::from_ne_bytes(*message.get(8..)?.first_chunk()?);
        (attributes.native(NDA_MASTER) == Some(bridge)
            && attributes.get(libc::NDA_LLADDR).and_then(mac) == Some(wanted))
        .then_some(ForwardingEntry {
            port: native(message, 4)?,
            is_local: state & libc::NUD_PERMANENT != 0,
            is_static: state & (libc::NUD_NOARP | libc::NUD_PERMANENT) != 0,
        })
    })?;
    Ok(entries.first().copied())
}

fn mac(bytes: &[u8]) -> Option<Mac> {
    bytes.try_into().ok().map(Mac)
}

pub(super) fn link(message: &[u8]) -> Option<Link> {
    let (attributes, flags) = (Attributes::after(message, IFINFOMSG), native(message, 8)? as i32);
    let info = attributes.nested(libc::IFLA_LINKINFO);
    let kind = info.text(libc::IFLA_INFO_KIND).unwrap_or_default();
    let port_attribute = [("vxlan", IFLA_VXLAN_PORT), ("geneve", IFLA_GENEVE_PORT)]
        .into_iter()
        .find(|(tunnel, _)| *tunnel == kind);
    let port = match info.text(libc::IFLA_INFO_SLAVE_KIND).as_deref() {
        Some("bridge") => info.nested(libc::IFLA_INFO_SLAVE_DATA),
        // A bridge's own notice of its port.
        _ if i32::from(message[0]) == libc::AF_BRIDGE => attributes.nested(libc::IFLA_PROTINFO),
        _ => Attributes::default(),
    };
    let of_port = |id| port.big(id);
    let bridge_has = |id| kind == "bridge" && info.nested(libc::IFLA_INFO_DATA).big(id) == Some(1);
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
        hairpin: of_port(IFLA_BRPORT_MODE).map(|mode| mode == 1),
        flags: LinkFlags {
            no_carrier: flags & libc::IFF_UP != 0 && flags & libc::IFF_LOWER_UP == 0,
            no_arp: flags & libc::IFF_NOARP != 0,
            group: attributes.native(libc::IFLA_GROUP).unwrap_or(0),
            xdp: attributes.nested(libc::IFLA_XDP).native(IFLA_XDP_PROG_ID),
            port_state: of_port(IFLA_BRPORT_STATE)
                .filter(|state| *state != BR_STATE_FORWARDING)
                .map(|state| state as u8),
            isolated: of_port(IFLA_BRPORT_ISOLATED) == Some(1),
            no_flood: of_port(IFLA_BRPORT_UNICAST_FLOOD) == Some(0),
            no_multicast_flood: of_port(IFLA_BRPORT_MCAST_FLOOD) == Some(0),
            no_broadcast_flood: of_port(IFLA_BRPORT_BCAST_FLOOD) == Some(0),
            proxy_arp: of_port(IFLA_BRPORT_PROXYARP) == Some(1),
            locked: of_port(IFLA_BRPORT_LOCKED) == Some(1),
            tentative: Vec::new(),
            deprecated: Vec::new(),
            unrouted: Vec::new(),
            takes_all: kind == "macvlan"
                && info.nested(libc::IFLA_INFO_DATA).native(IFLA_MACVLAN_MODE) == Some(MACVLAN_MODE_PASSTHRU),
            filters_vlans: bridge_has(IFLA_BR_VLAN_FILTERING),
            calls_netfilter: bridge_has(IFLA_BR_NF_CALL_IPTABLES),
        },
        kind,
    })
}

/// With its device and its flags.
pub(super) fn address(message: &[u8]) -> Option<(u32, IpNet, u32)> {
    let attributes = Attributes::after(message, IFADDRMSG);
    let local = attributes.ip(libc::IFA_LOCAL).or(attributes.ip(libc::IFA_ADDRESS))?;
    Some((native(message, 4)?, IpNet::new(local, message[1]).ok()?, message[2].into()))
}

pub(super) fn neighbour(message: &[u8]) -> Option<Neighbour> {
    let attributes = Attributes::after(message, RTMSG);
    let state = match u16::from_ne_bytes(*message.get(8..)?.first_chunk()?) {
        libc::NUD_NOARP
            if attributes
                .get(libc::NDA_LLADDR)
                .and_then(mac)
                .is_some_and(|mac| mac != Mac::default() && !mac.is_group()) =>
        {
            NeighbourState::Noarp
        }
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
pub(super) fn routes(message: &[u8]) -> Vec<Route> {
    let attributes = Attributes::after(message, RTMSG);
    let Some(&[family, length, from_length, tos, table, _, _, kind]) =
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
    let metrics = attributes.nested(libc::RTA_METRICS);
    let options = RouteOptions {
        metric: attributes.native(libc::RTA_PRIORITY).unwrap_or(0),
        source: attributes.ip(libc::RTA_PREFSRC),
        mtu: metrics.native(RTAX_MTU),
        hop_limit: metrics.native(RTAX_HOPLIMIT).map(|limit| limit as u8),
        from: attributes.ip(libc::RTA_SRC).and_then(|from| IpNet::new(from, from_length).ok()),
        tos: Some(tos).filter(|tos| *tos != 0),
        preference: match attributes.big(RTA_PREF) {
            Some(1) => 1,
            Some(3) => -1,
            _ => 0,
        },
        is_multipath: attributes.get(libc::RTA_MULTIPATH).is_some(),
    };
    let route = |device, hop: Attributes| {
        let gateway = hop.ip(libc::RTA_GATEWAY).or_else(|| ip_from(hop.get(RTA_VIA)?.get(2..)?));
        Route { destination, kind, table, device, gateway, options: options.clone() }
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
        libc::RTN_BROADCAST => RouteKind::Broadcast,
        libc::RTN_BLACKHOLE => RouteKind::Blackhole,
        libc::RTN_UNREACHABLE => RouteKind::Unreachable,
        libc::RTN_PROHIBIT => RouteKind::Prohibit,
        libc::RTN_ANYCAST => RouteKind::Anycast,
        libc::RTN_THROW => RouteKind::Throw,
        libc::RTN_MULTICAST => RouteKind::Multicast,
        _ => RouteKind::Other,
    }
}

pub(super) fn rule(message: &[u8]) -> Option<PolicyRule> {
    let (attributes, &[family, to_length, from_length, tos, table, _, _, action]) =
        (Attributes::after(message, RTMSG), message.first_chunk()?);
    let prefix = |kind, length| IpNet::new(attributes.ip(kind)?, length).ok();
    let ports = |kind| {
        let &[a, b, c, d] = attributes.get(kind)?.first_chunk()?;
        Some((u16::from_ne_bytes([a, b]), u16::from_ne_bytes([c, d])))
    };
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
        suppresses_group: attributes.native(FRA_SUPPRESS_IFGROUP).filter(|group| *group != u32::MAX),
        protocol: attributes.big(FRA_IP_PROTO).map(|number| number as u8),
        source_ports: ports(FRA_SPORT_RANGE),
        destination_ports: ports(FRA_DPORT_RANGE),
        users: attributes.get(FRA_UID_RANGE).and_then(|range| native(range, 0).zip(native(range, 4))),
        goto: attributes.native(FRA_GOTO),
        tests_more: tos != 0 || FRA_OTHER_TESTS.iter().any(|kind| attributes.get(*kind).is_some()),
    })
}
