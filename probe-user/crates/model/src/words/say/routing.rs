//! Routes that lead nowhere, and MTUs.

use std::net::{IpAddr, SocketAddr};

use crate::{
    network::{Link, Route, SourcePorts},
    path::Zone,
    trail::{ReversePath, Routing},
    words::decisions::routing_words,
};

sentences! {
    hole_in_reply() =>
        "the end of the reply reached the socket, but a part before it never did, and the node dropped \
         nothing";
    first_fragment_only(endpoint: SocketAddr) =>
        "the first fragment of the answer from {endpoint} came, not all of the rest did, and no drop was seen";
    tests_the_way_back(back: &Routing, place: Zone) =>
        "that rule tests the route back to the sender, and {}", routing_words(back, place);
    connect_hook_refused() =>
        "there is a route, so a connect hook refused it, as a socket load balancer does";
    lacks_address(destination: IpAddr, place: Zone) => "no device {place} has the address {destination}";
    has_no_address(place: Zone) => "no device {place} has an address of that family to send from";
    device_has_no_address(link: &Link, place: Zone) => "{} {place} has no address of that family", link.name;
    has_lost_its_address(link: &Link, like: IpAddr) =>
        "the node has no default route, and {} is up without an IPv{} address", link.name, if like.is_ipv4() { 4 } else { 6 };
    leads_nowhere(link: &Link) => "{} is no uplink and leads to no pod, and the packet went no further", link.name;

    // Summaries
    connect_fails() => "`connect` fails before any packet is sent.";
    routed_in_a_loop() => "A route sends the packet round in a loop.";
    went_into_wrong_pod() => "The packet goes into a pod that does not have its destination address.";
    too_big_for_a_link() => "The packet is larger than the MTU of a link on its way.";
    ttl_runs_out_beyond() => "The packet's TTL runs out at a router.";
    router_cannot_reach() => "A router reports that it cannot reach the destination.";

    // Advice
    ask_why_it_discards(routing: &Routing) =>
        "Somebody put that there to discard what goes to {}. Find out why before you remove it.", routing.destination;
    look_the_table_up(routing: &Routing) =>
        "Make a policy rule lead to the table that has the route to {}, and stop whatever changes the rules.", routing.destination;
    make_the_way_symmetric(back: &Routing) =>
        "That rule drops it as forged. Route {} by the interface that it comes in by, or change the rule in whatever \
         wrote it.", back.destination;
    count_source_ports() =>
        "That error usually means that no source port or address is free. Count the client's sockets with `ss -s`, \
         and compare them with net.ipv4.ip_local_port_range in its namespace.";
    unreserve_ports(ports: &SourcePorts) =>
        "Every port from {} to {} is reserved. Reserve fewer, or widen the range.", ports.range.0, ports.range.1;
    see_cgroup_programs() =>
        "A BPF program on the client's cgroup or a security module may have refused it. See `bpftool cgroup tree` \
         and the audit log.";
    trace_the_errno() => "The client's own log has the error. `probe trace -v` sees it too.";
    turn_rp_filter_off(filter: &ReversePath) =>
        "Restore the route or `ip rule` back to the sender. Loose mode would not help, so the step turns the \
         filter off on {}, which then takes any source address.", filter.ingress.name;
    restore_route_back(filter: &ReversePath) =>
        "Restore the route or `ip rule` back to {}. Loose mode would not help, and the filter cannot \
         be turned off for one interface while `all` has it on.", filter.back.destination;
    correct_endpoint_in_block(route: &Route) =>
        "{} holds the client's address too, so it may be this node's own block of pod addresses, where such a \
         route belongs. No pod here was found with the destination's address, so check the endpoint.", route.destination;
    restore_address(link: &Link) =>
        "If {} is the uplink, it lost its routes with its address, as when a DHCP lease runs out. See the network \
         manager's log.", link.name;
    restore_pod_route(link: &Link) => "Restore the route to the pod by {}, or recreate the pod.", link.name;
    restore_route_in(place: Zone) => "Restore the missing route {place}, or recreate that pod.";
    correct_the_route() => "Correct that route, and stop whatever made it.";
    raise_the_mtu() => "Give every link on the way the same MTU.";
    look_for_a_loop(router: IpAddr) => "Look for a routing loop at {router}, with `traceroute` from this node.";
}
