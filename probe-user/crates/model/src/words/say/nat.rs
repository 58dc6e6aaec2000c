//! Services, NAT and conntrack.

use std::net::{IpAddr, SocketAddr};

use probe_netfilter::chains::BaseChain;

use crate::{
    event::{Entry, Packet, Protocol, Tuple},
    host::sysctl_name,
    text::listed,
};

sentences! {
    table_full(entries: u64, limit: u64, drop: u64) =>
        "the table has {entries} of {limit} entries, and conntrack's drop counter rose by {drop}";
    reply_tuple_taken(entry: &Entry, holder: &Tuple) =>
        "its reply tuple {} is taken by {holder}", entry.reply;
    insert_failed_rose(rise: u64) => "no rule drops it, and conntrack's insert_failed rose by {rise}";
    invalid_rose(packet: &Packet, rise: u64) =>
        "the {} has no conntrack entry, and the invalid counter rose by {rise}", packet.noun();
    request_untracked() => "the request was exempt from conntrack (NOTRACK), so only its reply was seen";
    came_from_stranger(packet: &Packet, asked: SocketAddr) =>
        "the {} came from {}, but the client asked {asked}", packet.noun(), packet.tuple.source;
    left_untranslated(left: &Packet, target: SocketAddr) =>
        "the {} left by {} still addressed to {target}, and that did not answer", left.noun(), left.device_name;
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
    br_netfilter_not_loaded() => "br_netfilter is not loaded";
    sysctl_is(key: &str, value: i64) => "{} is {value}", sysctl_name(key);
    translated(target: SocketAddr, endpoint: SocketAddr) => "{target} was translated to {endpoint}";
    backends_disagree(used: &BaseChain, endpoint: SocketAddr, other: &BaseChain, theirs: &[SocketAddr]) =>
        "kube-proxy's rules in {} send it to {endpoint}, but those in {} to {}",
        tool_of(used), tool_of(other), listed(theirs);

    // Advice
    load_br_netfilter() =>
        "Load br_netfilter and turn its sysctl on, and keep both in /etc/modules-load.d and /etc/sysctl.d. \
         Traffic within every bridge of the node then meets the FORWARD chain, so see first that it is \
         accepted there.";
    add_cluster_interface() =>
        "Give the pod an interface on the cluster's own network too, and route the Service range by it.";
    recreate_pod_for_dns(right: IpAddr) =>
        "The kubelet does not give this address out now. Recreate the pod, or set its dnsConfig to {right}.";
    set_cluster_dns(right: IpAddr) =>
        "Set the kubelet's clusterDNS to {right}, restart the kubelet and recreate the pods. Correct \
         whatever bootstraps new nodes too.";
    run_local_endpoint() =>
        "The Service's traffic policy is Local, and none of its ready pods is on this node. Run one here, or \
         set the policy to Cluster.";
    correct_service_address() =>
        "Correct the address or port that the client uses. If the Service has it, kube-proxy is behind: read \
         its log.";
}

fn tool_of(base: &BaseChain) -> String {
    base.iptables_tool().unwrap_or_else(|| format!("the nft table {}", base.table))
}
