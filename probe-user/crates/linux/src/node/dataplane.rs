//! Detects the CNI, the proxy mode and the iptables backend.

use probe_model::{
    dataplane::Dataplane,
    host::{Networking, ProxyMode},
};
use probe_netfilter::rule::RuleSource;

use super::{ipvs, network, root::HostRoot, ruleset::Ruleset};

/// Devices that give a CNI away where its configuration is not at the usual place.
const DEVICES: [(&str, &str); 8] = [
    ("ovn-k8s-", "ovn-kubernetes"),
    ("cilium_", "cilium"),
    ("cali", "calico"),
    ("flannel", "flannel"),
    ("antrea", "antrea"),
    ("weave", "weave-net"),
    ("eni", "aws-cni"),
    ("cni0", "bridge"),
];

pub fn detect(host: &HostRoot, ruleset: &mut Ruleset) -> Networking {
    let links = network::links().unwrap_or_default();
    let bases = ruleset.base_chains();
    let has_device = |prefix: &str| links.iter().any(|link| link.name.starts_with(prefix));
    let mut nat_chains = bases.iter().filter(|base| base.table == "nat" && base.hook.is_entrance());
    let proxy_mode = if ipvs::table()
        .is_ok_and(|table| table.lines().any(|line| line.starts_with("TCP") || line.starts_with("UDP")))
    {
        ProxyMode::Ipvs
    } else if bases.iter().any(|base| base.table == "kube-proxy") {
        ProxyMode::Nftables
    } else if nat_chains.any(|base| {
        ruleset
            .chain(base, &base.name)
            .is_some_and(|rules| rules.iter().any(|rule| rule.jumps().any(|chain| chain == "KUBE-SERVICES")))
    }) {
        ProxyMode::Iptables
    } else {
        match Dataplane::of_node(&links) {
            Some(dataplane) if dataplane.redirects() => ProxyMode::Ebpf,
            Some(_) => ProxyMode::Ovs,
            None => ProxyMode::None,
        }
    };
    let by_device =
        || DEVICES.iter().find(|(prefix, _)| has_device(prefix)).map(|(_, name)| (*name).to_owned());
    Networking {
        cni: configured_cni(host).or_else(by_device).unwrap_or_else(|| "unknown".to_owned()),
        proxy_mode,
        iptables_backends: bases
            .iter()
            .filter(|base| base.iptables_tool().is_some())
            .map(|base| base.backend)
            .collect(),
    }
}

/// The first plugin makes the interface.
fn configured_cni(host: &HostRoot) -> Option<String> {
    let (_, config) = host.cni_config()?;
    let kind = config["plugins"][0]["type"].as_str().or(config["type"].as_str())?;
    Some(kind.replace("cilium-cni", "cilium").chars().take(64).collect())
}
