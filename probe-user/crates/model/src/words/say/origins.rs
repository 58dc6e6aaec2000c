//! The host's files and its kernel.

use crate::{
    host::Quote,
    network::{Link, PolicyRule},
};

sentences! {
    policy_rule_missing(missing: &str) => "the rule `{missing}` is missing";
    kernel_is(kernel: &str) => "the kernel is {kernel}";
    no_service_proxy() =>
        "there is no KUBE-SERVICES chain in either backend, no kube-proxy table, no IPVS service and no eBPF \
         replacement";
    checksum_offloaded(link: &Link) => "the packet was NATed, and {} has tx-checksumming on", link.name;
    nested(depth: usize) => "the client is {depth} network namespaces deep";
    cilium_routes_again() => "the CNI is Cilium, which routes the reply once more";
    quoted(quote: &Quote) => "{quote}";
    ip_rule(rule: &PolicyRule) => "ip rule {rule}";
    bridged_nat_lacks(module: &str, kernel: &str) => "NAT on a bridge needs {}", missing(module, kernel);
    masquerading_lacks(module: &str, kernel: &str) =>
        "masquerading with iptables needs {}", missing(module, kernel);
    iptables_mode_lacks(module: &str, kernel: &str) =>
        "kube-proxy's iptables mode needs {}", missing(module, kernel);

    // Advice
    add_vxlan_link_file() =>
        "Add a .link file with Driver=vxlan and MACAddressPolicy=none that sorts before the one in force, so \
         that it does not happen again at the next boot.";
}

fn missing(module: &str, kernel: &str) -> String {
    format!("{module}, which is neither loaded nor in /lib/modules/{kernel}/modules.dep or modules.builtin")
}
