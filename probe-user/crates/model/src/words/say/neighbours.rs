//! ARP and neighbour discovery.

use crate::{
    host::sysctl_name,
    network::Route,
    trail::{NextHop, Switched, Unanswered},
};

sentences! {
    no_pod_on_bridge(route: &Route) =>
        "{} is routed to that bridge, and no pod of this node has the address", route.destination;
    exchange_should_work(hop: &NextHop) =>
        "a device on this node has {}, and no state that was read stops the question or its answer", hop.address;
    neighbour_table_full(key: &str, limit: Option<i64>) =>
        "no neighbour entry could be made: the table is full{}",
        limit.map(|limit| format!(" ({} is {limit})", sysctl_name(key))).unwrap_or_default();

    // Summaries
    next_hop_is_gone(switched: &Switched) =>
        "The next hop's last known MAC is on no port of {}.", switched.bridge.name;

    // Advice
    capture_the_exchange(hop: &NextHop) =>
        "Capture ARP and ICMPv6 on {} and on the device that has {}, to see which message is lost.", hop.link.name, hop.address;
    route_needs_a_gateway(route: &Route, hop: &NextHop) =>
        "The route to {} has no gateway, so {} is sought on {}, where it is not. Correct that route, or the prefix of \
         the address that made it.", route.destination, hop.address, hop.link.name;
    raise_neighbour_limit() =>
        "Raise gc_thresh3, which all pods of the node share, and keep it so in /etc/sysctl.d.";
    correct_endpoint_or_prefix(route: &Route) =>
        "If that pod is gone, correct the endpoint. If it runs on another node, {} is too wide for the \
         bridge: each node needs a range of its own, and a route to the others'.", route.destination;
    lower_arp_ignore(needed: i64) =>
        "Lower arp_ignore to {needed}. The larger of `all` and the interface's own counts.";
    turn_proxy_arp_on() => "Turn proxy ARP on for the pod's veth.";
    pin_gateway(refusal: &Unanswered) =>
        "The pod relies on {} to answer for its gateway {}. The step gives this one pod the answer.",
        refusal.link.name, refusal.address;
    let_discovery_through() => "Let ARP and neighbour discovery through in whatever manages that chain.";
}
