//! Routes that lead nowhere, MTUs and IPsec.

use std::net::{IpAddr, SocketAddr};

use crate::{
    errno::Errno,
    event::Packet,
    host::sysctl_name,
    network::{IpsecPolicy, Link, PolicyRule, Route, table_name},
    path::Zone,
};

sentences! {
    exceeds_mtu(packet: &Packet, link: &Link) =>
        "it has {} bytes, and {} has an MTU of {}", packet.length, link.name, link.mtu;
    hole_in_reply() =>
        "the end of the reply reached the socket, but a part before it never did, and the node dropped \
         nothing";
    connect_failed(target: SocketAddr, errno: Errno) => "connect to {target} failed at once: {errno}";
    connect_hook_refused() =>
        "there is a route, so a connect hook refused it, as a socket load balancer does";
    went_into_another_pod(destination: IpAddr) =>
        "it went into another pod, which does not have the address {destination}";
    sysctl_is_off(key: &str, place: Zone) => "{} is 0 {place}", sysctl_name(key);
    rp_filter_is(own_value: i64, ingress: &Link, all_value: i64) =>
        "rp_filter is {own_value} for {} and {all_value} for all", ingress.name;
    route_discards(place: Zone, kind: &str, route: &Route) =>
        "the route {place} is `{kind} {} table {}`", route.destination, table_name(route.table);
    policy_rule_discards(rule: &PolicyRule, place: Zone) => "the policy rule `{rule}` {place} fits it";
    no_route_covers(place: Zone, destination: IpAddr) => "no route {place} covers {destination}";
    route_unused(destination: IpAddr, tables: &[u32]) =>
        "a route to {destination} is in table {}, but was not used for it",
        tables.iter().copied().map(table_name).collect::<Vec<_>>().join(" and ");
    ipsec_policy(policy: &IpsecPolicy, place: Zone) =>
        "the policy `{policy}` {place} {}", ipsec_effect(policy);
    no_route_back(source: IpAddr, ingress: &Link) =>
        "it came from {source} by {}, but there is no route back", ingress.name;
    rules_pick_another_way_back(source: IpAddr, ingress: &Link) =>
        "it came from {source} by {}, but the policy rules pick another way back for it", ingress.name;
    route_back_uses(source: IpAddr, ingress: &Link, device: &str) =>
        "it came from {source} by {}, but the route back uses {device}", ingress.name;

    // Advice
    ask_why_it_discards() => "Somebody put that there to discard such packets. Find out why before you remove it.";
    count_source_ports() =>
        "No source port is free for this destination. Count the client's sockets with `ss -s`, and compare \
         them with net.ipv4.ip_local_port_range in its namespace.";
    see_cgroup_programs() =>
        "A BPF program on the client's cgroup or a security module refused it. See `bpftool cgroup tree` and \
         the audit log.";
    turn_rp_filter_off(ingress: &Link) =>
        "Restore the route or `ip rule` back to the sender. Loose mode would not help, so the step turns the \
         filter off on {}, which then takes any source address.", ingress.name;
    restore_route_back() =>
        "Restore the route or `ip rule` back to the sender. Loose mode would not help, and the filter cannot \
         be turned off for one interface while `all` has it on.";
    correct_endpoint_in_block() =>
        "That route covers this node's own block of pod addresses, and belongs there. No pod here has the \
         destination's address, so correct the endpoint.";
    restore_pod_route() => "Restore the route to the pod, or recreate the pod.";
}

fn ipsec_effect(policy: &IpsecPolicy) -> String {
    match policy.demands {
        Some((peer, id)) if !policy.blocks => format!("demands an association with {peer} (reqid {id})"),
        _ => "blocks it".to_owned(),
    }
}
