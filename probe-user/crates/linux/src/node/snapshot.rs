//! The settings by which two nodes may differ. Nothing that varies from pod to pod is in here.

use std::collections::BTreeMap;

use probe_model::{
    host::{MODULES, ModuleState, Topic, sysctl_name},
    node::NodeInfo,
    text::counted,
};
use probe_netfilter::rule::RuleSource;

use super::{conntrack::sysctl, network, root::HostRoot, ruleset::Ruleset};

const SYSCTLS: [&str; 9] = [
    "net/ipv4/ip_forward",
    "net/ipv6/conf/all/forwarding",
    "net/ipv4/conf/all/rp_filter",
    "net/ipv4/conf/default/rp_filter",
    "net/bridge/bridge-nf-call-iptables",
    "net/bridge/bridge-nf-call-ip6tables",
    "net/netfilter/nf_conntrack_max",
    "net/netfilter/nf_conntrack_tcp_be_liberal",
    "net/ipv4/neigh/default/gc_thresh3",
];
const MAX_BASE_CHAINS: usize = 64;

pub fn take(host: &HostRoot, node: &NodeInfo) -> BTreeMap<String, String> {
    let mut facts = BTreeMap::new();
    let mut note =
        |name: &str, value: Option<String>| facts.extend(value.map(|value| (name.to_owned(), value)));
    let backends: Vec<&str> = node.networking.iptables_backends.iter().map(|backend| backend.id()).collect();
    let identity = [
        node.title(),
        node.kernel.clone(),
        node.arch.clone(),
        node.networking.cni.clone(),
        node.networking.proxy_mode.id().to_owned(),
        backends.join(" and "),
    ];
    for (name, value) in ["distro", "kernel", "architecture", "CNI", "proxy mode", "iptables backend"]
        .into_iter()
        .zip(identity)
    {
        note(name, Some(value));
    }
    for key in SYSCTLS {
        note(&sysctl_name(key), sysctl(key).ok().map(|value| value.to_string()));
        note(
            &format!("{} in files", sysctl_name(key)),
            host.setting(&Topic::Sysctl(vec![key.to_owned()]))
                .map(|quote| format!("{} ({})", quote.value, quote.path)),
        );
    }
    let veth = || "eni0".to_owned();
    note(
        "udev MACAddressPolicy for veths",
        host.setting(&Topic::MacPolicy { name: veth(), mac: None })
            .map(|quote| format!("{} ({})", quote.value, quote.path)),
    );
    for (name, topic) in [
        ("cloud-ifupdown takes veths", Topic::Ifupdown(veth())),
        ("networkd removes foreign rules", Topic::ForeignRules),
        ("amazon-ec2-net-utils", Topic::Ec2NetUtils),
        ("firewall ufw", Topic::Ufw),
    ] {
        note(name, host.setting(&topic).map(|_| "yes".to_owned()));
    }
    for name in MODULES {
        // Whether one happens to be loaded is no difference.
        let state = host.module_state(&node.kernel, name).filter(|state| *state == ModuleState::Missing);
        note(&format!("module {name}"), state.map(|_| "missing".to_owned()));
    }
    let network = network::read().unwrap_or_default();
    for (index, link) in network.uplinks().enumerate() {
        note(&format!("uplink {} MTU", index + 1), Some(link.mtu.to_string()));
        for setting in ["rp_filter", "forwarding"] {
            note(
                &format!("uplink {} {setting}", index + 1),
                sysctl(&format!("net/ipv4/conf/{}/{setting}", link.name)).ok().map(|value| value.to_string()),
            );
        }
    }
    let mut priorities: Vec<u32> = network.rules.iter().map(|rule| rule.priority).collect();
    priorities.sort_unstable();
    priorities.dedup();
    note("ip rule priorities", Some(priorities.iter().map(u32::to_string).collect::<Vec<_>>().join(" ")));
    let mut ruleset = Ruleset::default();
    for base in ruleset.base_chains().iter().filter(|base| !base.is_dormant).take(MAX_BASE_CHAINS) {
        let rules = ruleset.chain(base, &base.name).unwrap_or_default();
        let name = format!(
            "{} {} {} {} {}",
            if base.nat { "NAT" } else { "firewall" },
            base.backend.id(),
            base.family.id(),
            base.table,
            base.name
        );
        let policy = if base.drops_by_default { "drop" } else { "accept" };
        note(
            &name,
            (base.drops_by_default || !rules.is_empty())
                .then(|| format!("policy {policy}, {}", counted(rules.len(), "rule"))),
        );
    }
    facts
}
