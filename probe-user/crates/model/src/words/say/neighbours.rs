//! ARP and neighbour discovery.

use crate::{
    host::sysctl_name,
    network::Route,
    trail::{Switched, Unanswered},
};

sentences! {
    no_pod_on_bridge(route: &Route) =>
        "{} is routed to that bridge, and no pod of this node has the address", route.destination;
    neighbour_table_full(key: &str, limit: Option<i64>) =>
        "no neighbour entry could be made: the table is full{}",
        limit.map(|limit| format!(" ({} is {limit})", sysctl_name(key))).unwrap_or_default();

    // Summaries
    next_hop_is_gone(switched: &Switched) =>
        "The next hop's last known MAC is on no port of {}.", switched.bridge.name;

    // Advice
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
