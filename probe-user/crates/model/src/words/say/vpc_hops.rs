//! Each decision of a VPC, in one line that quotes the rule which made it.

use std::net::{IpAddr, SocketAddr};

use probe_vpc::{
    AclEntry, AclVerdict, CheckVerdict, Chosen, Decided, Direction, EPHEMERAL_PORTS, GroupVerdict, Hop, Leg,
    Packet, RouteVerdict,
};

use crate::{text::listed, words::Sentence};

pub fn hop(Hop { leg, packet, what }: &Hop) -> Sentence {
    let noun = leg_noun(*leg);
    Sentence(match what {
        Decided::Check { interface, direction, verdict } => {
            check_words(interface, direction.own(*packet), verdict)
        }
        Decided::Groups { interface, direction, groups, verdict } => {
            let (bound, port, side) = (bound(*direction), port_words(*packet), side(*direction));
            match verdict {
                GroupVerdict::Allows { group, peer } => {
                    format!(
                        "{group} on {interface} allows the {noun}: it has an {bound} rule for {port} {side} {peer}"
                    )
                }
                GroupVerdict::Lacks { others, .. } => format!(
                    "{interface} is in {}, where no {bound} rule allows {port} {side} {}{}",
                    listed(groups),
                    direction.peer(*packet),
                    if others.is_empty() {
                        String::new()
                    } else {
                        format!("; that is open only {side} {}", listed(others))
                    }
                ),
            }
        }
        Decided::Acl { acl, subnet, direction, verdict } => {
            let (bound, what) = (bound(*direction), format!("the {noun} {}", packet_words(*packet)));
            let quoted = |entry| entry_words(entry, *packet, *direction);
            match verdict {
                AclVerdict::Allows(entry) => {
                    format!("{acl} of {subnet} allows the {noun}: {bound} {}", quoted(entry))
                }
                AclVerdict::Denies(entry) => {
                    format!("{acl} of {subnet} denies {what}: {bound} {}", quoted(entry))
                }
                AclVerdict::FallsThrough { .. } => {
                    format!(
                        "{acl} of {subnet} has no {bound} rule for {what}, so its last rule, *, denies it"
                    )
                }
                AclVerdict::DeniesSome(count) => format!(
                    "{acl} of {subnet} denies {bound} {count} of the {} ports that {what} may have",
                    EPHEMERAL_PORTS.len()
                ),
            }
        }
        Decided::Route { table, subnet, is_main, route, verdict } => {
            let whose = if *is_main {
                format!("the main table, which {subnet} uses")
            } else {
                format!("the table of {subnet}")
            };
            format!("{table}, {whose}, {}", route_words(route.as_ref(), verdict, noun, *packet))
        }
        Decided::Translated { gateway, source } => {
            format!("{gateway} changes the {noun}'s source to {source}")
        }
        Decided::Detached(interface) => {
            format!("{} is an address of {interface}, which is attached to nothing", packet.destination)
        }
    })
}

pub(super) fn leg_noun(leg: Leg) -> &'static str {
    ["request", "reply"][leg as usize]
}

/// As the console has it.
fn bound(direction: Direction) -> &'static str {
    ["inbound", "outbound"][direction as usize]
}

fn side(direction: Direction) -> &'static str {
    ["from", "to"][direction as usize]
}

fn protocol_words(packet: Packet) -> String {
    format!("{}{}", if packet.protocol.has_ports() { "" } else { "protocol " }, packet.protocol)
}

fn port_words(packet: Packet) -> String {
    protocol_words(packet) + &packet.destination_port.map(|port| format!(" {port}")).unwrap_or_default()
}

fn packet_words(packet: Packet) -> String {
    let end = |ip: IpAddr, port: Option<u16>| {
        port.map_or(ip.to_string(), |port| SocketAddr::new(ip, port).to_string())
    };
    let (source, destination) =
        (end(packet.source, packet.source_port), end(packet.destination, packet.destination_port));
    format!("{} {source} -> {destination}", protocol_words(packet))
}

fn check_words(interface: &str, address: IpAddr, verdict: &CheckVerdict) -> String {
    match verdict {
        CheckVerdict::Own => format!("{address} is an address of {interface}"),
        CheckVerdict::Off => {
            format!("{address} is no address of {interface}, whose source/destination check is off")
        }
        CheckVerdict::Discards { holder: None, .. } => {
            format!("{address} is no address of {interface}, whose source/destination check is on")
        }
        CheckVerdict::Discards { holder: Some(holder), .. } => {
            format!(
                "{address} is an address of {holder} and not of {interface}, whose source/destination check is on"
            )
        }
    }
}

fn entry_words(entry: &AclEntry, packet: Packet, direction: Direction) -> String {
    let what = match entry.ports.clone().map(|ports| ports.into_inner()) {
        _ if entry.is_for_all_protocols => "all traffic".to_owned(),
        Some((first, last)) if first == last => format!("{} {first}", packet.protocol),
        Some((first, last)) => format!("{} {first}-{last}", packet.protocol),
        None => protocol_words(packet),
    };
    let action = if entry.allows { "allow" } else { "deny" };
    format!("rule {} is `{action} {what} {} {}`", entry.number, side(direction), entry.range)
}

fn route_words(route: Option<&Chosen>, verdict: &RouteVerdict, noun: &str, packet: Packet) -> String {
    let Some(Chosen { range, prefix_list, target, .. }) = route else {
        return format!("has no route for the {noun} to {}", packet.destination);
    };
    let range = prefix_list.as_ref().map_or(range.to_string(), |list| format!("{list} ({range})"));
    let remark = match verdict {
        RouteVerdict::Forwards | RouteVerdict::NoRoute => String::new(),
        RouteVerdict::Blackhole => ", which is a blackhole: that target is gone".to_owned(),
        RouteVerdict::NoPublicAddress => {
            format!(", and no public address stands for its source {}", packet.source)
        }
        RouteVerdict::Loop => ", a NAT gateway that it has already passed".to_owned(),
        RouteVerdict::Astray => format!(", which is not the way back to {}", packet.destination),
    };
    format!("sends the {noun} by the route `{range} -> {target}`{remark}")
}
