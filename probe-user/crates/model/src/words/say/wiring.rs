//! Veths, bridges, tunnels and tc.

use std::net::{IpAddr, SocketAddr};

use crate::{
    event::Packet,
    network::{Link, Mac, TcFilter},
    path::Zone,
    text::listed,
    words::Sentence,
};

sentences! {
    frame_addressed_to(mac: Mac) => "its frame was addressed to {mac}";
    tc_filter(name: &str, filter: &TcFilter) => "on {name}: {}", String::from(filter.clone());
    tbf_limits_rate() =>
        "tbf limits the rate, and drops what exceeds its queue or is larger than its burst. The CNI's \
         bandwidth plugin sets it from the pod's kubernetes.io/ingress-bandwidth and egress-bandwidth \
         annotations.";
    qdisc_is(name: &str, kinds: &[String]) => "the queueing discipline of {name} is {}", listed(kinds);
    both_have(client: &Sentence, rival: &Sentence, address: IpAddr) =>
        "{client} and {rival} both have {address}";
    delivered_to(packet: &Packet, rival: &Sentence) => "the {} was delivered to {rival}", packet.noun();
    translated_to_itself(target: SocketAddr, heading: SocketAddr) =>
        "{target} was translated to {heading}, which is the client itself";
    hairpin_off(port: &Link) =>
        "hairpin mode is off on {}, so the bridge sends nothing back out of it", port.name;
    source_unchanged() => "no rule changes its source";
    off_bridge(host_end: &Link, bridge: &Link) =>
        "{} is no port of {}, to which the pod's subnet is routed", host_end.name, bridge.name;
    peer_has_old_mac(addressee: Mac, link: &Link, actual: Mac) =>
        "frames from the peer are addressed to {addressee}, but {} is {actual}", link.name;
    veth_down(host_end: &Link, place: Zone, pod_end: &Link) =>
        "{} is down {place}, so {} has no carrier", host_end.name, pod_end.name;
    pod_has_old_mac(pinned: Mac, receiver: &Link, actual: Mac) =>
        "frames are addressed to {pinned}, but {} is {actual}", receiver.name;
    neighbour_pinned(gateway: IpAddr, device: &str) =>
        "the permanent neighbour entry for {gateway} on {device} holds the old address";
    pod_behind(pod: Option<&str>, veth: &str) => "{} behind {veth}", pod.unwrap_or("the pod");

    // Advice
    device_queue_full() => "The device's queue is full, or is set to drop. Its statistics show the limits.";
    put_back_on_bridge() =>
        "Put the veth back on the bridge, and tell the node's network manager to leave veths alone.";
}
