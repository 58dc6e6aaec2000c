//! Faults on the devices between the client and the uplink.

use anyhow::Result;

use super::{EVERYWHERE, PODS, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Imds},
    Wiring,
};

pub const ALL: &[Scenario] = &[
    scenario!(the_veths_mac_changes, PODS).recorded_on_oldest_kernel(),
    scenario!(the_veth_is_down, PODS).recorded_on_oldest_kernel(),
    scenario!(a_tc_filter_drops_requests, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(a_tc_filter_drops_replies, EVERYWHERE),
    scenario!(a_queue_drops_everything, EVERYWHERE).on_oldest_kernel(),
    scenario!(stacked_faults_are_named_one_by_one, ROUTED),
];

/// A classic BPF program that returns TC_ACT_SHOT.
const SHOT: &str = "protocol all bpf bytecode '1,6 0 0 2' da";

pub fn change_mac(lab: &Lab) -> Result<()> {
    if lab.variant.wiring == Wiring::Bridged {
        lab.sh("pod", "ip neigh replace $POD_GATEWAY lladdr 02:00:00:00:0c:01 dev eth0 nud permanent")?;
        lab.node("ip link set cni0 address 02:5e:11:22:33:44")
    } else {
        lab.node("ip link set $LINK address 02:5e:11:22:33:44")
    }
    .map(drop)
}

fn the_veths_mac_changes(lab: &mut Lab) -> Result<()> {
    change_mac(lab)?;
    // br_netfilter readdresses a frame that it has translated, so on a bridge only IMDS breaks.
    let target = if lab.variant.wiring == Wiring::Bridged { Imds } else { Api };
    let finding = lab.explains(target, "veth-mac-stale")?;
    finding.detail("interface", lab.client.link.as_str())?.mentions("02:5e:11:22:33:44")?;
    lab.cure(&finding, target)
}

fn the_veth_is_down(lab: &mut Lab) -> Result<()> {
    lab.node("ip link set $LINK down")?;
    let finding = lab.explains(Api, "veth-down")?;
    finding.detail("interface", lab.client.link.as_str())?;
    lab.node(&finding.script("/commands")?)?;
    lab.await_carrier("node", &lab.client.link)?;
    lab.await_carrier("pod", "eth0")?;
    lab.sh("pod", "ip neigh flush dev eth0")?;
    lab.cured(Api)
}

pub fn tc_drop(lab: &mut Lab, link: &str, direction: &str) -> Result<()> {
    // The neighbours must be known and stay so, or their own packets would be the first to die.
    for namespace in ["node", "vpc", lab.client.namespace.trim_end_matches("-inner")] {
        lab.sh(namespace, "echo 600 | tee /proc/sys/net/ipv?/neigh/*/delay_first_probe_time")?;
    }
    lab.works(Api)?;
    lab.node(&format!("tc qdisc add dev {link} clsact; tc filter add dev {link} {direction} pref 7 {SHOT}"))?;
    let finding = lab.explains(Api, "tc-drop")?;
    finding.detail("interface", link)?.mentions(&format!("{direction} pref 7 bpf"))?;
    anyhow::ensure!(finding.mentions("probe_ingress").is_err(), "a daemon's program is blamed");
    lab.node(&format!("tc filter del dev {link} {direction} pref 7"))?;
    lab.cured(Api)
}

fn a_tc_filter_drops_requests(lab: &mut Lab) -> Result<()> {
    if lab.is_host() {
        tc_drop(lab, "ens5", "egress")
    } else {
        tc_drop(lab, &lab.client.link.clone(), "ingress")
    }
}

fn a_tc_filter_drops_replies(lab: &mut Lab) -> Result<()> {
    if lab.is_host() {
        tc_drop(lab, "ens5", "ingress")
    } else {
        tc_drop(lab, &lab.client.link.clone(), "egress")
    }
}

fn a_queue_drops_everything(lab: &mut Lab) -> Result<()> {
    lab.works(Api)?;
    lab.node("tc qdisc add dev ens5 root pfifo limit 0")?;
    lab.explains(Api, "tc-drop")?.detail("interface", "ens5")?.detail("qdisc", "pfifo")?;
    lab.node("tc qdisc del dev ens5 root")?;
    lab.cured(Api)
}

fn stacked_faults_are_named_one_by_one(lab: &mut Lab) -> Result<()> {
    lab.passive_only = true;
    change_mac(lab)?;
    lab.node("sysctl -qw $FORWARDING=0")?;
    lab.drop_by_default("forward")?;
    lab.flush("node", "nat", "postrouting")?;
    let mend_mac = "ip -n pod neigh replace $POD_GATEWAY lladdr 02:5e:11:22:33:44 dev eth0 nud permanent";
    // A step that would not cure the request is not given, and the proof names the next fault instead.
    for (cause, next, mend) in [
        ("veth-mac-stale", "is 0 on the node", mend_mac),
        ("forwarding-disabled", "is drop", "sysctl -qw $FORWARDING=1"),
    ] {
        let finding = lab.explains(Api, cause)?;
        finding
            .mentions("would still not get through")?
            .mentions(next)?
            .has("/commands", serde_json::json!([]))?;
        lab.node(mend)?;
    }
    for cause in ["firewall-drop", "snat-missing"] {
        let finding = lab.explains(Api, cause)?;
        lab.node(&finding.script("/commands")?)?;
    }
    lab.cured(Api)
}
