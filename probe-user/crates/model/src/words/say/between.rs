//! What the recordings of two nodes show together.

use std::net::{IpAddr, SocketAddr};

use crate::{event::Tuple, trail::Decision};

sentences! {
    left_node(noun: &str, tuple: Tuple, node: &str, device: &str) => "the {noun} {tuple} left {node} by {device}";
    request_arrived(node: &str) => "the request reached {node}, and was answered there";
    never_arrived(node: &str) => "{node} was recording then and lost no event, and it never arrived there";
    sent_from(node: &str) => "the client is on {node}, which passed the request on";
    peer_not_recording(endpoint: SocketAddr, node: &str) =>
        "{endpoint} is on {node}, but nothing shows that it was recording all of that moment";

    // Advice
    open_outer_port(from: &str, to: &str, port: u16) =>
        "Let {} through from {from} to {to}, in the security groups, the network ACLs and any firewall between them.",
        if port == 0 { "IP-in-IP (protocol 4)".to_owned() } else { format!("UDP port {port}") };
    route_to_the_other_node(_default_route: &Decision, endpoint: IpAddr, from: &str, to: &str) =>
        "{from} sends {endpoint} by its default route. If the CNI routes straight to {to}, that route is missing: \
         restart the CNI's agent on {from}. If not, check the routes and the firewalls between the two.";
    let_replies_through() =>
        "Requests pass and replies do not. A network ACL keeps no state, so it must admit the client's ports too. The \
         way back may also lack a route to the client's address, or meet a source/destination check.";
}
