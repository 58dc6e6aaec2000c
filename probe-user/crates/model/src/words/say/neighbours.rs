//! ARP and neighbour discovery.

use std::net::{IpAddr, SocketAddr};

use crate::{
    host::sysctl_name,
    network::{Link, Route},
    path::Zone,
    words::Sentence,
};

sentences! {
    no_pod_on_bridge(route: &Route) =>
        "{} is routed to that bridge, and no pod of this node has the address", route.destination;
    nat_sends_there(target: SocketAddr, rule: &Sentence) => "a NAT rule sends {target} there: {rule}";
    nobody_has_address(place: Zone) => "no device {place} has that address";
    nobody_has_gateway(place: Zone) => "that is the pod's gateway, and no device {place} has the address";
    proxy_arp_off(key: &str) => "{} is 0, so nothing answers in its place", sysctl_name(key);
    proxy_arp_lacks_route(gateway: IpAddr) =>
        "proxy ARP needs a route to {gateway} by another device, and there is none";
    neighbour_table_full(key: &str, limit: Option<i64>) =>
        "no neighbour entry could be made: the table is full{}",
        limit.map(|limit| format!(" ({} is {limit})", sysctl_name(key))).unwrap_or_default();
    neighbour_silent(hop: IpAddr, link: &Link, place: Zone) =>
        "{hop} does not answer {} on {} {place}",
        if hop.is_ipv4() { "ARP" } else { "neighbour discovery" }, link.name;
    arp_only_for_own_addresses(key: &str, value: i64, place: Zone, link: &Link) =>
        "{} is {value} {place}, so it answers only for the addresses of {} itself",
        sysctl_name(key), link.name;
    arp_only_in_subnet(key: &str, value: i64, place: Zone) =>
        "{} is {value} {place}, so it answers only askers in the gateway's own subnet", sysctl_name(key);
    arp_never(key: &str, value: i64, place: Zone) =>
        "{} is {value} {place}, so it never answers", sysctl_name(key);

    // Advice
    raise_neighbour_limit() =>
        "Raise gc_thresh3, which all pods of the node share, and keep it so in /etc/sysctl.d.";
    correct_endpoint_or_prefix() =>
        "If that pod is gone, correct the endpoint. If it runs on another node, the bridge's prefix is too \
         wide: each node needs a range of its own, and a route to the others'.";
    lower_arp_ignore(needed: i64) =>
        "Lower arp_ignore to {needed}. The larger of `all` and the interface's own counts.";
    check_pods_gateway(link: &Link) =>
        "That is the pod's own gateway. See that {} has the address, that the pod's address is routed to it, \
         and that no bridge or ARP rule drops the question.", link.name;
    turn_proxy_arp_on() => "Turn proxy ARP on for the pod's veth.";
    pin_gateway() =>
        "The CNI relies on the node to answer for that address, which any default route allows. The step \
         gives this one pod the answer.";
}
