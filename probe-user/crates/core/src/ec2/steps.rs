//! The commands that open a VPC for one kind of request.

use probe_model::{ec2::Lead, step::Step};
use probe_vpc::{
    AclVerdict, CheckVerdict, DEFAULT_RULE, Decided, Departure, Direction, EPHEMERAL_PORTS, GroupVerdict,
    Hop, Leg, Packet, Peer, Walk,
};

use super::aws;

/// A step for each block, or none at all: with one block left, the others would be opened for nothing.
pub fn cure(walk: &Walk, lead: &Lead, departure: &Departure) -> Vec<Step> {
    let blocks = Vec::from_iter(walk.hops.iter().filter(|hop| hop.blocks()));
    let step = |(index, hop): (usize, &&Hop)| match &hop.what {
        Decided::Groups { direction, verdict: GroupVerdict::Lacks { group, peer, .. }, .. } => {
            Some(group_rule(lead, group, *direction, hop.packet, peer))
        }
        Decided::Acl { acl, direction, verdict: AclVerdict::FallsThrough { peer, last_number }, .. } => {
            // Two subnets may share the ACL, and then each of its new rules needs a number of its own.
            let number = last_number + 1 + index as u16;
            let rule = [
                "--network-acl-id",
                acl,
                &format!("--{}", direction.id()),
                "--rule-number",
                &number.to_string(),
            ];
            let range =
                [if peer.addr().is_ipv4() { "--cidr-block" } else { "--ipv6-cidr-block" }, &peer.to_string()];
            (number < DEFAULT_RULE).then(|| acl_rule(lead, &rule, &range, hop, departure))
        }
        Decided::Check { interface, verdict: CheckVerdict::Discards { is_routed: true, .. }, .. } => {
            let set = |flag| {
                aws(
                    lead,
                    "ec2 modify-network-interface-attribute",
                    &["--network-interface-id", interface, flag],
                )
            };
            Some(Step::on_workstation(set("--no-source-dest-check")).undone_by(set("--source-dest-check")))
        }
        _ => None,
    };
    let mut distinct = Vec::new();
    for step in blocks.iter().enumerate().map(step).collect::<Option<Vec<_>>>().unwrap_or_default() {
        distinct.extend((!distinct.contains(&step)).then(|| step.lasting()));
    }
    distinct
}

fn group_rule(lead: &Lead, group: &str, direction: Direction, packet: Packet, peer: &Peer) -> Step {
    let ports =
        packet.destination_port.map(|port| format!("FromPort={port},ToPort={port},")).unwrap_or_default();
    let (list, key) = match peer {
        Peer::Group(_) => ("UserIdGroupPairs", "GroupId"),
        Peer::PrefixList(_) => ("PrefixListIds", "PrefixListId"),
        Peer::Range(range) if range.addr().is_ipv4() => ("IpRanges", "CidrIp"),
        Peer::Range(_) => ("Ipv6Ranges", "CidrIpv6"),
    };
    let rule = format!("IpProtocol={},{ports}{list}=[{{{key}={peer}}}]", packet.protocol);
    let run = |verb| {
        let command = format!("ec2 {verb}-security-group-{}", direction.id());
        aws(lead, &command, &["--group-id", group, "--ip-permissions", &rule])
    };
    Step::on_workstation(run("authorize")).undone_by(run("revoke"))
}

/// Whether its port is one that the client picks anew each time.
pub fn is_to_client_port(Hop { leg, packet, .. }: &Hop, departure: &Departure) -> bool {
    *leg == Leg::Reply && packet.protocol.has_ports() && !departure.is_tunnel
}

fn acl_rule(lead: &Lead, rule: &[&str], range: &[&str], hop: &Hop, departure: &Departure) -> Step {
    let ports = match hop.packet.destination_port {
        // A masquerade keeps a port below 1024 among those, so such a one is added.
        port if is_to_client_port(hop, departure) => {
            Some((port.unwrap_or(u16::MAX).min(*EPHEMERAL_PORTS.start()), *EPHEMERAL_PORTS.end()))
        }
        port => port.map(|port| (port, port)),
    };
    let (protocol, ports) =
        (hop.packet.protocol.0.to_string(), ports.map(|(from, to)| format!("From={from},To={to}")));
    let ports = Vec::from_iter(ports.iter().flat_map(|ports| ["--port-range", ports]));
    let create = [rule, &["--rule-action", "allow", "--protocol", &protocol], &ports, range].concat();
    Step::on_workstation(aws(lead, "ec2 create-network-acl-entry", &create)).undone_by(aws(
        lead,
        "ec2 delete-network-acl-entry",
        rule,
    ))
}
