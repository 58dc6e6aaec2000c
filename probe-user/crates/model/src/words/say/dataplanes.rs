//! What eBPF dataplanes and Open vSwitch do with a packet.

use std::net::SocketAddr;

use super::{capitalised, firewall::whose};
use crate::{
    dataplane::{Dataplane, DropNote},
    event::Packet,
    network::Direction,
    text::listed,
};

const UPGRADING: &str =
    "If its agent on this node is starting or being upgraded, wait. Otherwise read that agent's log.";
const READ_LOG: &str = "Read the log of its agent on this node.";
/// Cilium's reasons for a drop: the number, its meaning, and what to do.
const REASONS: [(u8, &str, &str); 17] = [
    (
        132,
        "the source address is not the pod's own",
        "Make the pod send from its own address, or masquerade inside it what it forwards.",
    ),
    (133, "no policy allows it", ""),
    (134, "the packet is malformed", READ_LOG),
    (137, "its conntrack does not know the protocol", READ_LOG),
    (140, "a program that it calls is missing", UPGRADING),
    (
        151,
        "it has no endpoint or route for the destination",
        "If the address was a pod's, that pod is gone: correct whatever still names it.",
    ),
    (
        155,
        "its conntrack table took no new entry",
        "See whether its conntrack maps are full, and raise bpf-ct-global-tcp-max or bpf-ct-global-any-max.",
    ),
    (157, "it does not take fragments", "Turn its fragment tracking on, or keep datagrams below the MTU."),
    (158, "the Service has no backend", ""),
    (160, "it knows no tunnel endpoint for the destination", UPGRADING),
    (
        167,
        "it found no source port for masquerading",
        "See whether its NAT map is full, and what opens so many connections to one address.",
    ),
    (
        169,
        "the kernel has no route or neighbour for the destination",
        "Look at the node's route to that address, and at its next hop.",
    ),
    (181, "a policy denies it explicitly", ""),
    (196, "its TTL has run out", "Raise the TTL where it is set."),
    (202, "the host's own programs are not loaded yet", UPGRADING),
    (203, "the pod's policy program is not loaded yet", UPGRADING),
    (
        204,
        "no egress gateway is available",
        "See that a node matches the gateway of the CiliumEgressGatewayPolicy.",
    ),
];

fn known_reason(note: DropNote) -> Option<(&'static str, &'static str)> {
    REASONS.iter().find(|(number, ..)| *number == note.reason).map(|(_, meaning, advice)| (*meaning, *advice))
}

fn title(dataplane: Dataplane) -> &'static str {
    dataplane.profile().title
}

pub(in crate::words) fn program_of(dataplane: Option<Dataplane>) -> String {
    dataplane.map_or("an eBPF program".to_owned(), |dataplane| format!("a program of {}", title(dataplane)))
}

sentences! {
    dataplanes_reason(note: DropNote) =>
        "Cilium gave the reason {}{}", note.reason, known_reason(note).map(|(meaning, _)| format!(": {meaning}")).unwrap_or_default();
    in_dataplanes_maps(dataplane: Dataplane, target: SocketAddr, backends: &[SocketAddr]) =>
        "the maps of {} have {} for {target}", title(dataplane), if backends.is_empty() { "no backend".to_owned() } else { listed(backends) };
    not_in_dataplanes_maps(dataplane: Dataplane, target: SocketAddr) =>
        "the maps of {} have no Service at {target}", title(dataplane);
    nothing_seen_past_it() => "no hook showed it after that, and no drop was seen";

    // Summaries
    dataplane_drops(dataplane: Dataplane, note: Option<DropNote>) =>
        "{} drops the packet{}.",
        capitalised(title(dataplane)), note.and_then(known_reason).map(|(meaning, _)| format!(", because {meaning}")).unwrap_or_default();
    lost_in(dataplane: Option<Dataplane>, device: &str) =>
        "Nothing comes back, and the request was last seen entering {} at {device}.", dataplane.map_or("an eBPF program", title);
    backend_is_stale(dataplane: Option<Dataplane>) =>
        "{} sends the Service's traffic to an endpoint that the Service no longer has.",
        capitalised(dataplane.map_or("an eBPF program", title));

    // Advice
    advice_for_note(note: DropNote) =>
        "{}", known_reason(note).map_or("`cilium-dbg monitor --type drop` in its agent's pod names that reason.", |(_, advice)| advice);
    blocked_by_policy(dropped: &Packet, direction: Option<Direction>) =>
        "It is blocked by {}, which is changed in the cluster and not on the node.", whose(direction, dropped.reply);
    see_own_policies(dataplane: Option<Dataplane>) =>
        "Look for the reason among the cluster's admin policies, and among the kinds of policy that {} has of its own.",
        dataplane.map_or("the dataplane", title);
    ask_the_dataplane(dataplane: Option<Dataplane>) =>
        "probe cannot see what {} did with it. The commands below show its own view.", dataplane.map_or("that program", title);
    may_be_policy(dataplane: Dataplane) =>
        "{} gave no reason. The usual one is a network policy, which is changed in the cluster and not on the node.",
        capitalised(title(dataplane));
    restart_agent_for_backends(dataplane: Option<Dataplane>) =>
        "The agent of {} on this node has not followed the Service. Read its log, see that it reaches the API server, \
         and restart it.", dataplane.map_or("that dataplane", title);
    masquerade_in(dataplane: Option<Dataplane>) =>
        "This packet does not pass netfilter, so only {} can masquerade it{}. Or route the pod range in the network outside.",
        dataplane.map_or("the program that redirects it", title),
        dataplane.and_then(|known| known.profile().masquerading).map(|settings| format!(": see {settings}")).unwrap_or_default();
    lower_mtu_in(dataplane: Option<Dataplane>) =>
        "Set the MTU of {} to the path's, or let ICMP \"fragmentation needed\" and \"packet too big\" through. These \
         packets do not pass netfilter, so no rule can clamp them.", dataplane.map_or("the CNI", title);
}
