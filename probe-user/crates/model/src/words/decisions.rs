//! Each decision of a trail, in one line that quotes its state as the state's own tool prints it.

use std::fmt;

use probe_netfilter::chains::Act;

use super::say;
use crate::{
    event::{Packet, Point, Protocol},
    host::sysctl_name,
    network::{MAIN_TABLE, NeighbourState, Qdisc, Route, RouteKind, SourcePorts, table_name},
    path::Zone,
    text::{counted, listed},
    trail::*,
};

impl fmt::Display for Decision {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (place, noun) = (self.zone, self.leg.noun());
        f.write_str(&match &self.what {
            Decided::Sent(sent) => sent_words(sent, noun, place),
            Decided::ConnectFailed(to, Some(errno)) => format!("connect to {to} failed at once: {errno}"),
            Decided::ConnectFailed(to, None) => format!("connect to {to} failed at once"),
            Decided::Ports(ports) => ports_words(ports, place),
            Decided::Ipsec(policy) => {
                let effect = match policy.demands {
                    Some((peer, id)) if !policy.blocks => format!("demands an association with {peer} (reqid {id})"),
                    _ => "blocks it".to_owned(),
                };
                format!("the IPsec policy `{policy}` {place} {effect}")
            }
            Decided::Rule(act) => rule_words(act, noun, place),
            Decided::Verdict(Verdict { hook, suspects }) => match &suspects[..] {
                [] => format!("the {noun} was dropped in netfilter's {} hook {place}", hook.id()),
                [(base, ending)] if self.leg == Leg::Discovery => format!("a rule {place} drops the {noun}: {}", say::rule(base, ending)),
                [(base, ending)] => say::rule(base, ending).to_string(),
                several => format!("one of {} rules in netfilter's {} hook {place} dropped it", several.len(), hook.id()),
            },
            Decided::Conntrack(tracked) => conntrack_words(tracked, place),
            Decided::Bypass(Bypass { bridge, key, setting }) => {
                let why = setting.map_or("br_netfilter is not loaded".to_owned(), |value| format!("{} is {value}", sysctl_name(key)));
                format!("the bridge {bridge} switches the reply past conntrack: {why}")
            }
            Decided::Balanced(service, Some(endpoint)) => format!("IPVS sends {service} to {endpoint}"),
            Decided::Balanced(service, None) => format!("the IPVS service {service} has no destination"),
            Decided::Route(routing) => routing_words(routing, place),
            Decided::NotForwarded { key, .. } => format!("{} is 0 {place}", sysctl_name(key)),
            Decided::ReversePath(filter) => format!(
                "it came from {} by {}, where rp_filter is {} (and {} for `all`); for the way back, {}{}",
                filter.back.destination, filter.ingress.name, filter.own_value, filter.all_value, routing_words(&filter.back, place),
                if filter.ignores_mark { "; its mark would pick a route that fits, but src_valid_mark is 0" } else { "" }
            ),
            Decided::Martian(Martian::Loopback { address, interface }) if address.is_ipv6() => format!(
                "{address} is the loopback address, which may never come in by {interface} {place}"
            ),
            Decided::Martian(Martian::Loopback { address, interface }) => format!(
                "{address} is a loopback address, which may not come in by {interface} {place} while its route_localnet is 0"
            ),
            Decided::Martian(Martian::OwnSource { address, owner }) => format!(
                "its source {address} is also an address of {owner} {place}, and may not come from outside"
            ),
            Decided::Martian(Martian::LocalWayBack { back, by_mark }) => format!(
                "its source is refused as a local address: {}{}",
                routing_words(back, place),
                by_mark.as_ref().map(|key| format!(", and its mark counts there since {} is 1", sysctl_name(key))).unwrap_or_default()
            ),
            Decided::Martian(Martian::LinkLocalSource(address)) => format!(
                "its source {address} is {}, and is not forwarded {place}: the sender has no usable address of a wider scope",
                if address.is_unspecified() { "no address" } else { "link-local" }
            ),
            Decided::Expired(ttl) => format!("the {noun} has a TTL of {ttl} {place}, and cannot be forwarded"),
            Decided::Looped(device) => format!("the {noun} comes back by {device} {place}, and goes round in a loop"),
            Decided::EarlyDemux(key) => format!(
                "{} is 1 {place}: early demux gives the {noun} its socket before it is routed, and a packet with a socket is not forwarded",
                sysctl_name(key)
            ),
            Decided::NextHop(hop) => next_hop_words(hop, place),
            Decided::Unanswered(unanswered) => refusal_words(unanswered, place),
            Decided::Device(device) => device_words(device, noun, place),
            Decided::Switched(switched) => switching_words(switched),
            Decided::Queue(Queue { device, qdiscs }) => format!(
                "the queueing discipline of {device} {place} is {}", listed(&qdiscs.iter().map(qdisc_words).collect::<Vec<_>>())
            ),
            Decided::Program(Program { device, xdp: Some(id), .. }) => format!("{device} {place} has the XDP program {id}"),
            Decided::Program(Program { device, filters, .. }) if filters.is_empty() => format!("tc dropped it on {device} {place}, and lists no filter there now"),
            Decided::Program(Program { device, filters, .. }) => format!("tc on {device} {place}: {}", listed(filters)),
            Decided::Translated(translated) => translation_words(translated, noun, place),
            Decided::Redirected(Redirected { by, from, to, is_into_pod, is_seen }) => {
                let (who, whither) = (say::program_of(*by), if *is_into_pod { "into the pod behind" } else { "to" });
                let premise = if *is_seen { "" } else { "no device of the node sent it on and none dropped it, so " };
                format!("{premise}{who} on {from} hands the {noun} straight {whither} {to}, past netfilter")
            }
            Decided::Entered(dataplane, device) => format!("the {noun} enters {} at {device} {place}", dataplane.profile().title),
            Decided::Listener(listener) => listener_words(listener, noun, place),
            Decided::Dropped(packet) | Decided::Unseen(packet) if let Some(site) = packet.drop_site() => say::dropped(packet, site, place).to_string(),
            Decided::Dropped(packet) | Decided::Unseen(packet) => unseen_words(packet, noun, place),
            Decided::Left(left) if self.leg == Leg::Discovery => format!("the {noun} leaves by {}", left.link.name),
            Decided::Left(left) => format!("the {noun} left by {} as {}", left.link.name, left.tuple),
            Decided::Vanished => format!("the {noun} went no further {place}, and no drop was seen"),
        })
    }
}

impl Leg {
    pub fn noun(self) -> &'static str {
        ["request", "reply", "ARP or ND message"][self as usize]
    }
}

fn sent_words(Sent { tuple, ttl, ttl_from }: &Sent, noun: &str, place: Zone) -> String {
    let ttl = match ttl_from {
        TtlSource::Sysctl(key) => format!(" with TTL {ttl}, from {}", sysctl_name(key)),
        TtlSource::Route => format!(" with TTL {ttl}, from its route's hoplimit"),
        TtlSource::Socket => {
            format!(" with TTL {ttl}, which is not the default there: the socket sets its own (IP_TTL)")
        }
        TtlSource::Unknown => String::new(),
    };
    format!("a socket {place} sends the {noun} {tuple}{ttl}")
}

fn translation_words(Translated { by, from, to }: &Translated, noun: &str, place: Zone) -> String {
    let (asked, endpoint) = (from.destination, to.destination);
    match *by {
        Translator::SocketBalancer => format!("a socket load balancer sends {asked} to {endpoint}"),
        Translator::Proxy => format!("a proxy {place} connects to {endpoint}, for an endpoint of {asked}"),
        Translator::Program(dataplane) => {
            let changes = [
                (asked != endpoint)
                    .then(|| format!("changes the {noun}'s destination from {asked} to {endpoint}")),
                (from.source != to.source).then(|| format!("changes the {noun}'s source to {}", to.source)),
            ];
            format!(
                "{} {place} {}",
                say::program_of(dataplane),
                Vec::from_iter(changes.into_iter().flatten()).join(", and ")
            )
        }
    }
}

fn ports_words(ports: &SourcePorts, place: Zone) -> String {
    let SourcePorts { range: (first, last), reserved, usable, taken } = ports;
    let reserved = if reserved.is_empty() {
        String::new()
    } else {
        format!(" and ip_local_reserved_ports is {reserved}")
    };
    format!(
        "net.ipv4.ip_local_port_range is {first} {last}{reserved} {place}: that leaves {usable} source ports, and sockets hold {taken} of them"
    )
}

fn rule_words(act: &RuleAct, noun: &str, place: Zone) -> String {
    let side = |source| if source { "source" } else { "destination" };
    let effect = match act.effect {
        RuleEffect::Dnat { from, to } => format!("sends {from} to {to}"),
        RuleEffect::Snat { to, is_own: true } => format!("gives the {noun} the source {to}"),
        RuleEffect::Snat { to, .. } => {
            format!("gives the {noun} the source {to}, and {to} is no address of the {}", place.noun())
        }
        RuleEffect::Accept | RuleEffect::Act(Act::Return) => {
            format!("keeps the {noun} from the rest of its NAT chain")
        }
        RuleEffect::Act(Act::Mark) if let Some((base, ending)) = &act.hides => {
            format!("changes the {noun}'s mark, so that it misses another ({})", say::rule(base, ending))
        }
        RuleEffect::Act(Act::Mark) => format!("marks the {noun}"),
        RuleEffect::Act(Act::Notrack) => format!("exempts the {noun} from conntrack and NAT (NOTRACK)"),
        RuleEffect::Act(Act::Zone(_)) => format!("picks the {noun}'s conntrack zone"),
        RuleEffect::Act(Act::Ttl(_)) => format!("changes the {noun}'s TTL"),
        RuleEffect::Act(Act::Address { source, .. }) => {
            format!("rewrites the {noun}'s {} address", side(source))
        }
        RuleEffect::Act(Act::Port { source, .. }) => format!("rewrites the {noun}'s {} port", side(source)),
        RuleEffect::Act(Act::Forward) => format!("sends the {noun} out of a device of its own choice"),
        RuleEffect::Act(Act::Synproxy) => "answers the SYN in the server's place".to_owned(),
        RuleEffect::Act(Act::Dormant) => format!("would translate the {noun}, but its table is dormant"),
        RuleEffect::Act(Act::Field | Act::Other) => format!("changes the {noun}'s headers"),
    };
    let doubt = if act.is_certain { "" } else { ", if it matched" };
    format!("a rule {place} {effect}{doubt}: {}", say::rule_at(&act.base, &act.rule))
}

fn conntrack_words(tracked: &Tracked, place: Zone) -> String {
    let Tracked { entry, age, .. } = tracked;
    let lasts = tracked
        .timeout
        .as_ref()
        .map(|(key, seconds)| format!("; it is {age} s old, and {} is {seconds}", sysctl_name(key)));
    let verb = if tracked.is_found { "has" } else { "does not match the reply to" };
    format!(
        "conntrack {place} {verb} the entry {}, which expects {}{}",
        entry.original,
        entry.reply,
        lasts.unwrap_or_default()
    )
}

/// As `ip route` prints it.
pub fn route_listing(route: &Route, device: Option<&str>) -> String {
    let kind = match route.kind {
        RouteKind::Local => Some("local"),
        RouteKind::Broadcast => Some("broadcast"),
        RouteKind::Throw => Some("throw"),
        RouteKind::Anycast => Some("anycast"),
        RouteKind::Multicast => Some("multicast"),
        kind => kind.discard_word(),
    };
    let destination = match route.destination.prefix_len() {
        0 => "default".to_owned(),
        _ if route.is_for_one_address() => route.destination.addr().to_string(),
        _ => route.destination.to_string(),
    };
    let options = &route.options;
    let words = [
        kind.map(str::to_owned),
        Some(destination),
        options.from.map(|from| format!("from {from}")),
        options.tos.map(|tos| format!("tos {tos:#x}")),
        route.gateway.map(|gateway| format!("via {gateway}")),
        device.filter(|_| route.kind.discard_word().is_none()).map(|name| format!("dev {name}")),
        (route.table != MAIN_TABLE).then(|| format!("table {}", table_name(route.table))),
        options.source.map(|source| format!("src {source}")),
        (options.metric != 0).then(|| format!("metric {}", options.metric)),
        options.mtu.map(|mtu| format!("mtu {mtu}")),
        options.hop_limit.map(|limit| format!("hoplimit {limit}")),
        (options.preference != 0)
            .then(|| format!("pref {}", if options.preference > 0 { "high" } else { "low" })),
    ];
    words.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

pub(super) fn routing_words(routing: &Routing, place: Zone) -> String {
    let (destination, rule) = (routing.destination, routing.rule.as_ref().filter(|rule| !rule.is_stock()));
    let by_rule = rule.map(|rule| format!(", by the rule `{rule}`")).unwrap_or_default();
    match (&routing.route, rule) {
        (Some(route), _) => {
            let listing = route_listing(route, routing.device.as_deref());
            match route.kind {
                RouteKind::Local if routing.is_owned && place == Zone::Node => {
                    format!("{destination} is the node's own address, by the route `{listing}`{by_rule}")
                }
                RouteKind::Local if routing.is_owned => {
                    format!("{destination} is a local address {place}, by the route `{listing}`{by_rule}")
                }
                RouteKind::Local => format!(
                    "no device {place} has {destination}, but the route `{listing}`{by_rule} takes it for a local address"
                ),
                RouteKind::Broadcast => {
                    format!("{destination} is a broadcast address {place}, by the route `{listing}`{by_rule}")
                }
                _ if route.options.is_multipath => {
                    format!(
                        "the route to {destination} {place} has several next hops, one of them `{listing}`{by_rule}"
                    )
                }
                _ => format!("the route to {destination} {place} is `{listing}`{by_rule}"),
            }
        }
        (None, Some(rule)) => format!("the policy rule `{rule}` {place} discards what goes to {destination}"),
        (None, None) => {
            let why = match (&routing.passed_over, &routing.unused_tables[..]) {
                (Some(PassedOver::Rule(rule)), _) => format!(", since the rule `{rule}` passes over one"),
                (Some(PassedOver::Throw(route)), _) => {
                    format!(", since `{}` ends the search in its table", route_listing(route, None))
                }
                (None, []) => String::new(),
                (None, tables) => format!(
                    ": table {} has one, but no policy rule looks it up for this packet",
                    tables.iter().copied().map(table_name).collect::<Vec<_>>().join(" and ")
                ),
            };
            format!("there is no route to {destination} {place}{why}")
        }
    }
}

fn next_hop_words(NextHop { address, link, entry }: &NextHop, place: Zone) -> String {
    let name = &link.name;
    match entry.as_ref().map(|entry| (entry.state, entry.mac)) {
        Some((state @ (NeighbourState::Permanent | NeighbourState::Noarp), Some(mac))) => {
            let state = if state == NeighbourState::Noarp { "NOARP" } else { "PERMANENT" };
            format!(
                "the neighbour entry {place} is `{address} dev {name} lladdr {mac} {state}`, which the kernel never checks"
            )
        }
        Some((NeighbourState::Incomplete | NeighbourState::Failed, _)) => {
            format!(
                "{address} does not answer {} on {name} {place}",
                if address.is_ipv4() { "ARP" } else { "neighbour discovery" }
            )
        }
        _ if link.flags.no_arp => {
            format!("{name} {place} has NOARP set, so it never asks for the MAC of {address}")
        }
        Some((_, Some(mac))) => format!("the neighbour {address} on {name} {place} is at {mac}"),
        _ => format!("{name} {place} has no neighbour entry for {address} now"),
    }
}

fn refusal_words(Unanswered { address, link, why }: &Unanswered, place: Zone) -> String {
    let name = &link.name;
    match why {
        Refusal::NotOwned if link.is_bridge() => {
            format!("no pod or device on the bridge {name} has {address}")
        }
        Refusal::NotOwned => {
            format!("the question reaches {name} {place}, and no device there has {address}")
        }
        Refusal::NoArp => format!("{name} {place} has NOARP set, so it does not answer"),
        Refusal::Ignores { keys, .. } => {
            let (key, value) = keys.first().cloned().unwrap_or_default();
            let whom = match value {
                1 => format!("answers only for the addresses of {name} itself"),
                2 => format!(
                    "answers only for the addresses of {name} itself, and only askers in their subnet"
                ),
                _ => "never answers".to_owned(),
            };
            format!("{} is {value} {place}, so it {whom}", sysctl_name(&key))
        }
        Refusal::Filters(key) => {
            format!("{} is 1 {place}, and the route back to the asker does not use {name}", sysctl_name(key))
        }
        Refusal::NoProxy { key, is_on, has_route } => {
            let off = (!is_on).then(|| format!("{} is 0", sysctl_name(key)));
            let no_route = (!has_route)
                .then(|| format!("there is no route to {address} by another device, which proxy ARP needs"));
            format!(
                "no device {place} has {address}, and nothing answers in its place: {}",
                off.into_iter().chain(no_route).collect::<Vec<_>>().join(", and ")
            )
        }
        Refusal::AsksDaemon(key, times) => format!(
            "{} is {times} {place}, so {name} asks a daemon that often before it asks the link",
            sysctl_name(key)
        ),
        Refusal::NeverAsks(key) => format!("{} is 0 {place}, so {name} never asks", sysctl_name(key)),
    }
}

fn device_words(Device { link, state }: &Device, noun: &str, place: Zone) -> String {
    let (name, mac) = (&link.name, link.mac.map(|mac| mac.to_string()).unwrap_or_default());
    match state {
        DeviceState::Sends => {
            format!("{name} {place} sends the {noun}; it is up, with an MTU of {}", link.mtu)
        }
        DeviceState::Receives => format!("{name} {place} receives the {noun}"),
        DeviceState::Down => format!("{name} is down {place}"),
        DeviceState::NoCarrier => format!("{name} {place} is up, and has no carrier (NO-CARRIER)"),
        DeviceState::OffBridge(bridge) => {
            format!("{name} is no port of the bridge {bridge}, to which its pod's subnet is routed")
        }
        DeviceState::InBridge(bridge, routed) => {
            format!(
                "{name} is a port of the bridge {bridge}, which gets all that it receives, but the route uses {routed}"
            )
        }
        DeviceState::SharesMac(other) => {
            format!("{name} {place} has the MAC {mac}, which its bridge has at {other} too")
        }
        DeviceState::Ipv6Off if link.is_too_narrow_for_ipv6() => {
            format!("{name} {place} has an MTU of {}, and IPv6 needs 1280", link.mtu)
        }
        DeviceState::Ipv6Off => format!("{} is 1 {place}", sysctl_name(&link.ipv6_switch())),
        DeviceState::Tentative(address) => {
            format!("the address {address} of {name} {place} is tentative, and cannot be used")
        }
        DeviceState::NoLocalRoute(address) => {
            format!("{name} {place} has the address {address}, but the table `local` has no route for that")
        }
        DeviceState::Covered(macvlan) => {
            format!("{macvlan} is a macvlan in passthru mode, and takes all that {name} {place} receives")
        }
        DeviceState::TooBig { length, mtu, by_route } => {
            let way = if *by_route { "route" } else { "way" };
            format!("it has {length} bytes, and the {way} by {name} {place} has an MTU of {mtu}")
        }
        DeviceState::OtherHost(addressee) => {
            format!("frames are addressed to {addressee}, but {name} {place} is {mac}")
        }
    }
}

fn switching_words(Switched { bridge, mac, port, how }: &Switched) -> String {
    let (port, mac) = (
        port.as_ref().map_or("", |port| &port.name),
        mac.map_or("the frame".to_owned(), |mac| mac.to_string()),
    );
    let bridge = format!(
        "the bridge {}{}",
        bridge.name,
        if bridge.flags.filters_vlans { " (vlan_filtering 1)" } else { "" }
    );
    match how {
        Switching::Forwards { is_static: true } => {
            format!("{bridge} has the static forwarding entry (fdb) `{mac} dev {port}`")
        }
        Switching::Keeps => format!(
            "{bridge} takes the frame itself, by its forwarding entry (fdb) `{mac} dev {port} permanent`"
        ),
        Switching::Forwards { .. } => format!("{bridge} sends {mac} to {port}"),
        Switching::Blocked(state) => {
            let state = ["disabled", "listening", "learning", "forwarding", "blocking"]
                .get(usize::from(*state))
                .unwrap_or(&"unknown");
            format!("the port {port} of {bridge} is in the state {state}, and does not forward")
        }
        Switching::Isolated(other) => format!("the ports {other} and {port} of {bridge} are both isolated"),
        Switching::NoHairpin => {
            format!("hairpin mode is off on {port}, so {bridge} sends nothing back out of it")
        }
        Switching::NoFlood(flag) => {
            format!("{bridge} has no forwarding entry (fdb) for {mac}, and its port {port} has {flag}")
        }
        Switching::Locked => {
            format!("the port {port} of {bridge} is locked, and has no forwarding entry (fdb) for the sender")
        }
        Switching::NoSuchMac => {
            format!("frames are addressed to {mac}, and no device on {bridge} has that MAC")
        }
    }
}

pub(super) fn qdisc_words(qdisc: &Qdisc) -> String {
    let limit = qdisc.limit.map(|limit| format!(" limit {limit}")).unwrap_or_default();
    let counts = (qdisc.drops > 0 || qdisc.backlog > 0)
        .then(|| format!(" (dropped {}, backlog {}p)", qdisc.drops, qdisc.backlog));
    format!("{}{limit}{}", qdisc.kind, counts.unwrap_or_default())
}

fn listener_words(listener: &Listener, noun: &str, place: Zone) -> String {
    let (to, from) = (listener.tuple.destination, listener.tuple.source);
    let socket =
        format!("the socket at {} {place}", listener.socket.as_ref().map_or(to, |socket| socket.address));
    let fill = listener.socket.as_ref().map(|socket| match socket.options {
        Some(options) => format!(": it holds {} with a limit of {}", socket.queued, options.limit),
        None => format!(": it holds {}", socket.queued),
    });
    let words = match &listener.state {
        ListenerState::Unknown if listener.socket.is_none() => format!("the {noun} reaches {to} {place}"),
        ListenerState::Takes | ListenerState::Unknown => {
            match listener.socket.as_ref().map_or(0, |socket| socket.queued) {
                0 => format!("{socket} takes the {noun}"),
                bytes if listener.protocol == Protocol::Udp => {
                    format!("{socket} takes the {noun}, and its receive buffer holds {bytes} bytes unread")
                }
                count => format!(
                    "{socket} takes the {noun}, and its accept queue holds {}",
                    counted(count, "connection")
                ),
            }
        }
        ListenerState::NoSocket if noun == Leg::Request.noun() => format!("nothing listens at {to} {place}"),
        ListenerState::NoSocket => format!("the {noun} {} finds no socket {place}", listener.tuple),
        ListenerState::BoundTo(own, used) => {
            format!("{socket} is bound to the device {own}, and the {noun} came in by {used}")
        }
        ListenerState::Full if listener.protocol == Protocol::Tcp => {
            format!("the accept queue of {socket} is full{}", fill.unwrap_or_default())
        }
        ListenerState::Full => format!("the receive buffer of {socket} is full{}", fill.unwrap_or_default()),
        ListenerState::Refuses(reason) => format!("{socket} refuses the {noun} ({reason})"),
        ListenerState::ConnectedTo(peer) => {
            format!("{socket} is connected to {peer}, and takes nothing from {from}")
        }
        ListenerState::Unasked(asked) => format!("the {noun} came from {from}, but the client asked {asked}"),
    };
    let errors: Vec<String> = listener.errors.iter().map(|(name, count)| format!("{name} {count}")).collect();
    if errors.is_empty() {
        words
    } else {
        format!("{words}; so far that namespace has counted {}", listed(&errors))
    }
}

fn unseen_words(packet: &Packet, noun: &str, place: Zone) -> String {
    let verb = if packet.point == Point::Receive { "arrived at" } else { "was sent by" };
    format!(
        "the {noun} {verb} {} {place} as {}, which the state that was read does not explain: something unseen acted",
        packet.device_name, packet.tuple
    )
}
