//! Routes that lead the wrong way.

use std::net::IpAddr;

use crate::{
    event::Packet,
    network::{Link, Route},
    path::Zone,
};

sentences! {
    came_by_another(arrived_by: &str, reply: &Packet) =>
        "the request came in by {arrived_by}, but the reply left by {} from {}", reply.device_name, reply.tuple.source.ip();
    client_asked_again() => "the client sent its SYN again, and never acknowledged that reply";
    reply_takes_another_exit() => "The reply leaves the node by another device than the request came in by, and does not reach the client.";
    send_replies_back() =>
        "Networks drop a packet whose source is not its interface's. Route replies by the device that their connection came \
         in by: mark such connections, and look that mark up ahead of the route above. The VPC CNI does so if \
         AWS_VPC_CNI_NODE_PORT_SUPPORT is on.";
    first_uplink(first: &Link) =>
        "{} is the node's first uplink, and so probably its primary interface", first.name;
    in_uplinks_subnet(uplink: &Link) =>
        "no pod of this node has that address, and it is in the subnet of {} too", uplink.name;
    metadata_is_outside() =>
        "no pod of this node has that address, and the metadata service is outside the node";
    bridge_is_empty(link: &Link) =>
        "no pod of this node has that address, and nothing is attached to {}", link.name;
    routed_inwards(route: &Route, destination: IpAddr, link: &Link) =>
        "the route to {} takes {destination} to {}, which has no default route", route.destination, link.name;
    went_into_tunnel(packet: &Packet, destination: IpAddr, tunnel: &Link, place: Zone) =>
        "the {} for {destination} went into the tunnel {} {place}, and nothing came back",
        packet.noun(), tunnel.name;
    address_is_nodes_too(address: IpAddr, owner: &Link) =>
        "the pod's address {address} is also an address of the node's {}", owner.name;
    main_table_lacks_pod(address: IpAddr, link: &Link) =>
        "the main table does not route {address} to {}", link.name;
    reply_went_out(packet: &Packet, address: IpAddr) =>
        "the {} for {address} went out of {} instead of to the client", packet.noun(), packet.device_name;
    left_by_another_uplink(source: IpAddr, owner: &str, used: &Link) =>
        "{source} belongs to {owner}, but the request left by {} and nothing came back", used.name;
    sought_elsewhere(address: IpAddr, pod: Option<&str>, link: &Link, used: &Link) =>
        "{address} is {} on this node, behind {}, but it was sought on {}",
        pod.unwrap_or("a pod"), link.name, used.name;

    not_by_cluster_interface(name: &str) =>
        "{name} is a further interface of the pod, which skips the node's routes and NAT";

    // Summaries
    node_claims_pods_address() => "The node has a pod's address as one of its own, so that pod's packets go astray.";

    // Advice
    route_by_cluster_interface() =>
        "Route the Service range and the metadata address by the pod's first interface, or keep its second \
         network from taking the default route.";
    route_metadata_by_primary() =>
        "Some clouds serve metadata only on the primary interface, to its own address. Route it there.";
    move_overlapping_range() =>
        "A range of this node overlaps the network outside. Move it, in the settings of whatever owns the \
         device, such as Docker or the CNI. The step routes this one address past it.";
    keep_out_of_tunnel() =>
        "Keep the cluster's ranges and the metadata address out of the tunnel, in the settings of the VPN \
         that owns it. Any steps send only this destination around it.";
    give_address_to_one() =>
        "Only one of the two may have the address. If the node needs it, recreate the pod instead.";
    keep_pods_in_main_table() =>
        "The step sends this one pod's packets through the main table. For all pods, keep the pod and \
         Service ranges out of that table, in whatever owns it; a VPN has a setting for local networks.";
    give_each_a_table() =>
        "Both devices have their routes in one table. Give each a table, and a rule for its addresses.";
}
