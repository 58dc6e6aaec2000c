//! Services, NAT and conntrack.

use std::net::{IpAddr, SocketAddr};

use probe_netfilter::chains::BaseChain;

use crate::{
    event::{Entry, Packet, Protocol, Tuple},
    host::sysctl_name,
    network::Link,
    text::listed,
    trail::Bypass,
    words::Sentence,
};

sentences! {
    table_full(entries: u64, limit: u64, drop: u64) =>
        "the table has {entries} of {limit} entries, and conntrack's drop counter rose by {drop}";
    reply_tuple_taken(entry: &Entry, holder: &Tuple) =>
        "its reply tuple {} is taken by {holder}", entry.reply;
    insert_failed_rose(rise: u64) => "no rule drops it, and conntrack's insert_failed rose by {rise}";
    invalid_rose(packet: &Packet, rise: u64) =>
        "the {} has no conntrack entry, and the invalid counter rose by {rise}", packet.noun();
    snat_did_not_happen(rule: &Sentence) => "no rule drops it, but it came to this one and got no new source: {rule}";
    give_snat_an_address(packet: &Packet) =>
        "Source NAT drops a packet for which it has no address or no free port. See that {} has an address of global scope.",
        packet.device_name;
    reply_untracked() => "the reply was exempt from conntrack (NOTRACK) and the request was not, so conntrack saw only half of the handshake";
    request_untracked() => "the request was exempt from conntrack (NOTRACK), so only its reply was seen";
    came_from_stranger(packet: &Packet, asked: SocketAddr) =>
        "the {} came from {}, but the client asked {asked}", packet.noun(), packet.tuple.source;
    skips_nat(left: &Packet) =>
        "the pod's interface sits directly on {}, so the node's NAT never sees it", left.device_name;
    no_rule_translates() => "no NAT rule on the node translates it, in either backend";
    notrack_prevents_nat() => "a rule would translate it, but a NOTRACK rule exempts it from NAT";
    dns_served_elsewhere(right: IpAddr, target: SocketAddr) =>
        "kube-proxy serves the cluster's DNS at {right}, and translates nothing at {target}";
    no_such_service(address: SocketAddr) => "kube-proxy knows no Service at {}", address.ip();
    no_such_port(address: SocketAddr, protocol: Protocol) =>
        "the Service at {} has no {} port {}", address.ip(), protocol.name(), address.port();
    slices_lack(addresses: &[IpAddr], endpoint: SocketAddr) =>
        "the Service's EndpointSlices have {}, and not {}", listed(addresses), endpoint.ip();
    kube_proxy_not_running(endpoint: SocketAddr) =>
        "kube-proxy's rules send it to {endpoint}, but of the two only the kubelet runs on this node";
    ipvs_service_empty(address: SocketAddr) => "the IPVS service {address} has no destination";
    entry_pins(entry: &Entry) =>
        "the unanswered entry for {} {}",
        entry.original, entry.dnat().map_or("leaves it untranslated".to_owned(), |to| format!("sends it to {to}"));
    todays_endpoints(endpoints: &[SocketAddr]) => "today's rules would send it to {}", listed(endpoints);
    translated(target: SocketAddr, endpoint: SocketAddr) => "{target} was translated to {endpoint}";
    backends_disagree(used: &BaseChain, endpoint: SocketAddr, other: &BaseChain, theirs: &[SocketAddr]) =>
        "kube-proxy's rules in {} send it to {endpoint}, but those in {} to {}",
        tool_of(used), tool_of(other), listed(theirs);

    endpoint_is_local(endpoint: SocketAddr) =>
        "kube-proxy's own rules for the ClusterIP name {endpoint}, and a pod of this node has that address";
    pod_is_gone(endpoint: SocketAddr) => "{} was a pod of this node, and no pod has that address now", endpoint.ip();
    rule_is_gone(endpoint: SocketAddr) => "the node's rules have stopped giving {endpoint} since";

    container_unknown_to_node(address: IpAddr, link: &Link) =>
        "it reached the node with the container's own address {address}, which the node does not route to {}", link.name;

    // Summaries
    container_keeps_its_address() => "The pod passes on its container's request with an address that leads nowhere.";
    knows_no_local_endpoint() => "kube-proxy knows no endpoint of the Service on this node, and the Service wants one.";
    endpoint_went_first() =>
        "An endpoint went away while the node still sent the Service's traffic to it, as in a rolling update.";
    answered_from_elsewhere() => "The reply comes from another address than the one that the client asked.";

    // Advice
    masquerade_in_the_pod() => "Masquerade the container's range in the pod, as Docker does unless its iptables option is off.";
    show_bridge_to_conntrack(bypass: &Bypass) =>
        "{} {}, and keep it so at boot. Traffic within every bridge of the node then meets the FORWARD chain, so \
         see first that it is accepted there.",
        if bypass.setting.is_none() { "Load br_netfilter and turn on" } else { "Turn on" }, sysctl_name(bypass.key);
    answer_from_the_asked_address() => "Make the server answer from the address that it was asked at.";
    correct_node_name(endpoint: SocketAddr) =>
        "kube-proxy does not take {endpoint} for local. That happens when its name for this node is not the \
         Node's: compare its --hostname-override with the kubelet's.";
    outlive_the_rule() =>
        "If a pod was being replaced, keep it serving for some seconds after it is told to stop, with a preStop \
         hook, so that every node has dropped its rule by then. If this goes on, the node's rules are not updated.";
    add_cluster_interface() =>
        "Give the pod an interface on the cluster's own network too, and route the Service range by it.";
    recreate_pod_for_dns(right: IpAddr) =>
        "The kubelet does not give this address out now. Recreate the pod, or set its dnsConfig to {right}.";
    set_cluster_dns(right: IpAddr) =>
        "Set the kubelet's clusterDNS to {right}, restart the kubelet and recreate the pods. Correct \
         whatever bootstraps new nodes too.";
    run_local_endpoint() =>
        "The Service's traffic policy is Local, and kube-proxy knows no ready pod of it on this node. Run one \
         here, or set the policy to Cluster.";
    correct_service_address() =>
        "Correct the address or port that the client uses. If the Service has it, kube-proxy is behind: read \
         its log.";
}

fn tool_of(base: &BaseChain) -> String {
    base.iptables_tool().unwrap_or_else(|| format!("the nft table {}", base.table))
}
