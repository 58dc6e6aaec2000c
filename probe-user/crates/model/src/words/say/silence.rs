//! Where a packet was last seen.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use crate::{
    event::{DropSite, Packet},
    finding::Finding,
    lookup::Lookup,
    network::Link,
    node::Cloud,
    path::Zone,
    words::{DropReason, Sentence},
};

sentences! {
    reached_in_vain(heading: SocketAddr, place: Zone) =>
        "the request reached {heading} {place}, and nothing came back";
    nothing_followed() => "no reply came, no drop was seen, and probe lost no event";
    answer_undelivered() => "the server's answer was seen on its way, and had not reached the client's socket when that was closed";
    exempt_from_masquerading(endpoint: SocketAddr, rule: &Sentence) =>
        "a range that is exempt from masquerading overlaps {}: {rule}", endpoint.ip();
    source_unknown_outside(source: IpAddr) =>
        "{source} is in no uplink's subnet, and no reply to a pod's own address has been seen";
    counter_rose(name: &str, rise: u64) => "{name} rose by {rise} meanwhile";
    endpoint_silent(target: SocketAddr, endpoint: SocketAddr) =>
        "{target} was translated to {endpoint}, which did not answer";
    other_endpoint_answers(other: &SocketAddr) =>
        "{other}, behind the same Service, has answered since this began";
    proxy_refused(status: u16) => "it answered {status}, and did not connect onward";
    ttl_seen_by_host() =>
        "that TTL was seen on the host's own token reply; this client connected, and got no answer";
    untranslated_and_unanswered(target: SocketAddr) =>
        "no NAT rule on the node translates {target}, in either backend, and the request got no answer";
    got_through_later() => "a retransmission got through later";
    withdrawn(finding: &Finding, after: Duration) =>
        "{} was answered after {:.1} s, so the finding {} is withdrawn.",
        finding.subject(), after.as_secs_f64(), finding.diagnosis.cause().id();
    overcome(finding: &Finding, after: Duration) =>
        "{} got through after {:.1} s. The finding {} is why it was slow.",
        finding.subject(), after.as_secs_f64(), finding.diagnosis.cause().id();
    dropped(packet: &Packet, site: &DropSite, place: Zone) =>
        "the {} {}{} was {site} {place}",
        packet.noun(), packet.tuple, packet.tunnel().map(|outer| format!(", inside {outer},")).unwrap_or_default();
    reason_means(reason: &DropReason) => "that means that {}", reason.meaning;
    advice_for(reason: &DropReason) => "{}", reason.advice;
    unread(lookup: &Lookup, reason: &str) => "probe could not read {}: {reason}", lookup.subject();
    tunnelled(peer: SocketAddr) =>
        "it went through a tunnel to {} over {}, which must be open both ways",
        peer.ip(), if peer.port() == 0 { "IP-in-IP".to_owned() } else { format!("UDP port {}", peer.port()) };
    proxy_silent() => "nothing answered there, and the proxy did not connect onward";
    proxy_hung_up() => "it hung up without an answer, and the proxy did not connect onward";
    proxy_mute() => "it did not answer, and the proxy did not connect onward";

    source_is_another_devices(left: &Packet, owner: &Link) =>
        "its source {} is an address of {}, and not of {}", left.tuple.source.ip(), owner.name, left.device_name;

    routes_another_address(source: IpAddr, routed: IpAddr, link: &Link) =>
        "the pod has both {source} and {routed}, and the node routes only {routed} to {}", link.name;
    is_deprecated(address: IpAddr) => "{address} is deprecated there (preferred_lft 0), so the kernel picks another source";
    source_is_a_further_address(left: &Packet, first: IpAddr) =>
        "its source {} is a further address of {}, whose subnet covers the metadata service; it also has {first}",
        left.tuple.source.ip(), left.device_name;

    nobody_has_the_gateway(gateway: IpAddr, link: &Link) =>
        "no device or pod on the node has the pod's gateway {gateway}, and the pod's link ends at {}, which {}", link.name,
        if link.is_bridge() { "has no route to it" } else { "is in no bridge" };

    wrapped_unseen(tunnel: &Link, port: u16) =>
        "no packet to UDP port {port} that wraps it was seen to leave, after it entered {}", tunnel.name;

    // Summaries
    ends_in_a_tunnel() => "The request enters a tunnel, and nothing comes back.";
    leaves_from_link_local() => "The request leaves with a link-local source, since its pod has no usable address of a wider scope.";
    gateway_is_gone() => "The pod's gateway is no address of the node.";
    pod_sends_from_stray_address() => "The pod sends from an address that the node does not route back to it.";
    leaves_as_the_service() => "The request leaves with the ClusterIP as its source, so its reply cannot come back here.";

    // Advice
    see_the_way_to_the_peer(tunnel: &Link) =>
        "See that {} has a forwarding entry for the other node, and that this node has a route and a neighbour for that. \
         If its packets are encrypted on their way, they may have left: run probe on the other node.", tunnel.name;
    restore_ipv6_address() => "Give the pod its IPv6 address back, or recreate it.";
    restore_gateway(gateway: IpAddr) =>
        "Have the CNI set its bridge up again, with the address {gateway}, and recreate the pods. Find out what removed that.";
    send_from(routed: IpAddr, source: IpAddr) =>
        "Make the pod send from {routed}, or have whatever gave it {source} add a route to that on the node.";
    ask_metadata_from(first: IpAddr) =>
        "A cloud discards a source that it has not assigned. Remove that address, which a DHCP client may have \
         made up, or give the metadata service a route with `src {first}`.";
    masquerade_the_service() =>
        "Restore the rule that masquerades the node's own requests to Services. Under kube-proxy it is in \
         KUBE-POSTROUTING, so see what flushes that.";
    see_the_way_back(left: &Packet, owner: &Link) =>
        "See first that {} accepts {}, the address of {}, and has a route back to it. If not, give the request \
         another source. If so, the node cannot see where it was lost.",
        left.tuple.destination.ip(), left.tuple.source.ip(), owner.name;
    look_beyond(left: &Packet, cloud: Option<Cloud>) =>
        "The node cannot see where it was lost. Check the {} between {} and {}, and that the peer is up.",
        match cloud {
            Some(Cloud::Aws) => "security groups, network ACLs and routes (--aws reads them)",
            Some(_) => "cloud's firewall rules and routes",
            None => "firewalls (on a cloud, its security groups and network ACLs) and routes",
        },
        left.tuple.source.ip(), left.tuple.destination.ip();
    check_metadata_service() =>
        "Security groups and network ACLs do not apply to the metadata service. See that this machine has \
         one at this address, and that it is turned on; on EC2, its IPv6 endpoint has a switch of its own.";
    open_tunnel_both_ways() =>
        "Check that security groups, network ACLs and the other node's firewall let the tunnel through both \
         ways, and run probe on that node.";
    route_or_let_through(left: &Packet) =>
        "If {} is another node's pod, this node has no route of its own to that node, which some CNIs need. {}",
        left.tuple.destination.ip(), let_pod_addresses_through();
    let_pod_addresses_through() =>
        "It has a pod's address, unwrapped, which a cloud discards unless told otherwise. On EC2, turn the \
         source/destination check off on both nodes, or use an overlay. Security groups and network ACLs \
         must admit the pod range too.";
}
