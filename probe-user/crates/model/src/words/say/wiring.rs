//! Veths, bridges, tunnels and tc.

use std::net::{IpAddr, SocketAddr};

use crate::{
    event::Packet,
    trail::{Program, Queue},
    words::{Cause, Sentence},
};

sentences! {
    both_have(client: &Sentence, rival: &Sentence, address: IpAddr) =>
        "{client} and {rival} both have {address}";
    request_goes_to_the_twin() => "Two pods on this node have the server's address, and the request goes to one where nothing listens.";
    delivered_to(packet: &Packet, rival: &Sentence) => "the {} was delivered to {rival}", packet.noun();
    translated_to_itself(target: SocketAddr, heading: SocketAddr) =>
        "{target} was translated to {heading}, which is the client itself";
    source_unchanged() => "no rule changes its source";
    pod_behind(pod: Option<&str>, veth: &str) => "{} behind {veth}", pod.unwrap_or("the pod");

    // Summaries
    veth_is_down() => "The host end of the pod's veth is down.";
    veth_is_off_its_bridge() => "The host end of the pod's veth is off its bridge.";
    xdp_drops(program: &Program) => "An XDP program on {} drops the packet.", program.device;

    // Advice
    mend_hairpin_for_now() =>
        "{} The steps repair this one pod until it is recreated.", Cause::HairpinBroken.text().fix;
    put_back_on_bridge() =>
        "Put the veth back on the bridge. If a network manager took it off, tell that to leave veths alone.";
}

pub fn look_at_queue(queue: &Queue) -> Sentence {
    Sentence(match queue.qdiscs.iter().any(|qdisc| qdisc.kind == "tbf") {
        true => "tbf limits the rate, and drops what exceeds its queue or is larger than its burst. If the CNI's \
                 bandwidth plugin made it, see the pod's kubernetes.io/ingress-bandwidth and egress-bandwidth annotations.",
        false => "The device's queue is full, or is set to drop. Its statistics show the limits.",
    }.to_owned())
}
