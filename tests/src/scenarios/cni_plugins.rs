//! Pods that the CNI project's own plugins have wired.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::{Value, json};

use super::{HOST, Scenario, scenario, wiring::change_mac};
use crate::lab::{
    Lab,
    Target::{self, Api, Dns, Imds},
    Wiring,
    servers::Resolver,
};

pub const ALL: &[Scenario] = &[
    scenario!(the_real_bridge_plugin_leaves_hairpin_off, HOST).not_in_guests(),
    scenario!(the_real_ptp_plugin_meets_a_hardened_arp_ignore, HOST).not_in_guests(),
    scenario!(the_real_macvlan_plugin_makes_pods_too, HOST).not_in_guests(),
    scenario!(the_real_portmap_plugin_sends_to_a_port_that_nobody_has, HOST).not_in_guests(),
    scenario!(the_real_bandwidth_plugin_drops_what_exceeds_its_burst, HOST).not_in_guests(),
    scenario!(the_real_firewall_plugin_accepts_until_its_admin_chain_drops, HOST).not_in_guests(),
];

pub fn wire(lab: &mut Lab, plugin: &str, chained: &[Value]) -> Result<()> {
    lab.variant.wiring = Wiring::Bridged;
    lab.client = lab.cni_pod_with("pod", &[&[lab.cni_config(plugin)], chained].concat())?;
    Ok(())
}

fn is_healthy(lab: &mut Lab) -> Result<()> {
    lab.trace()?;
    Target::ALL.into_iter().try_for_each(|target| lab.works(target))?;
    lab.stays_silent(4).map(drop)
}

fn the_real_bridge_plugin_leaves_hairpin_off(lab: &mut Lab) -> Result<()> {
    wire(lab, "bridge", &[])?;
    is_healthy(lab)?;
    let endpoint = SocketAddr::new(lab.client.ip, 53);
    lab.node("sysctl -qw net.bridge.bridge-nf-call-iptables=1")?;
    lab.servers.dns("pod", endpoint, Resolver::Answers)?;
    lab.dns_endpoint(endpoint)?;
    let finding = lab.explains(Dns, "hairpin-broken")?;
    lab.cure(finding.mentions("hairpin mode is off")?, Dns)
}

/// kubernetes-sigs/kind, issue 3880.
fn the_real_ptp_plugin_meets_a_hardened_arp_ignore(lab: &mut Lab) -> Result<()> {
    wire(lab, "ptp", &[])?;
    is_healthy(lab)?;
    lab.host_file("etc/sysctl.d/90-harden.conf", "net.ipv4.conf.all.arp_ignore = 2\n")?;
    lab.node("sysctl -qw net.ipv4.conf.all.arp_ignore=2")?;
    // An ARP request of the node's own would tell the pod its gateway's MAC.
    lab.node("ip neigh change $POD dev $LINK nud permanent")?;
    lab.sh("pod", "ip neigh flush dev eth0; sysctl -qw net.ipv4.neigh.eth0.retrans_time_ms=100")?;
    let finding = lab.explains(Api, "neighbour-unresolved")?;
    finding.has("/origin/id", "sysctl-override")?.mentions("arp_ignore is 2")?.never_says("gc_thresh")?;
    lab.cure(&finding, Api)
}

fn the_real_macvlan_plugin_makes_pods_too(lab: &mut Lab) -> Result<()> {
    let macvlan = |address: &str, routes: Value| {
        let ipam = json!({ "type": "static", "addresses": [{ "address": address }], "routes": routes });
        json!({ "type": "macvlan", "master": "ens5", "ipam": ipam })
    };
    lab.variant.wiring = Wiring::Routed;
    let default = json!([{ "dst": "0.0.0.0/0", "gw": lab.at.vpc(1) }]);
    lab.client = lab.cni_pod_with("bare", &[macvlan("192.0.2.90/25", default)])?;
    lab.trace()?;
    lab.works(Imds)?;
    lab.stays_silent(2)?;
    lab.explains(Api, "service-not-translated")?.mentions("directly on ens5")?.has("/origin", Value::Null)?;
    // As Multus adds it to a pod that has the cluster's network too.
    lab.client = lab.routed_pod("pod", lab.at.pod(7))?;
    lab.cni_add("pod", "net1", &macvlan("192.0.2.200/28", json!([])), Value::Null)?;
    change_mac(lab)?;
    let finding = lab.explains(Api, "veth-mac-stale")?;
    lab.cure(&finding, Api)
}

fn the_real_portmap_plugin_sends_to_a_port_that_nobody_has(lab: &mut Lab) -> Result<()> {
    wire(lab, "ptp", &[])?;
    let mapping = json!({ "portMappings": [{ "hostPort": 53, "containerPort": 53, "protocol": "udp" }] });
    let server = lab.cni_pod_with(
        "dns",
        &[lab.cni_config("ptp"), json!({ "type": "portmap", "runtimeConfig": mapping })],
    )?;
    lab.at.dns = lab.at.node;
    lab.probe_flags[2] = format!("--dns={}", lab.at.node);

    lab.servers.dns("dns", SocketAddr::new(server.ip, 1053), Resolver::Answers)?;
    lab.explains(Dns, "connection-refused")?.mentions(&format!("for UDP is {}:1053", server.ip))?;
    lab.servers.dns("dns", "127.0.0.1:53".parse()?, Resolver::Answers)?;
    lab.explains(Dns, "connection-refused")?.mentions("only at 127.0.0.1:53")?;
    lab.servers.dns("dns", SocketAddr::new(server.ip, 53), Resolver::Answers)?;
    lab.cured(Dns)
}

fn the_real_bandwidth_plugin_drops_what_exceeds_its_burst(lab: &mut Lab) -> Result<()> {
    let limits = json!({ "bandwidth": { "ingressRate": 80_000_000, "ingressBurst": 8000 } });
    wire(lab, "ptp", &[json!({ "type": "bandwidth", "runtimeConfig": limits })])?;
    lab.works(Dns)?;
    let finding = lab.explains(Api, "tc-drop")?;
    lab.stays_blocked(finding.detail("qdisc", "tbf")?.mentions("ingress-bandwidth")?, Api)
}

fn the_real_firewall_plugin_accepts_until_its_admin_chain_drops(lab: &mut Lab) -> Result<()> {
    lab.drop_by_default("forward")?;
    wire(lab, "bridge", &[json!({ "type": "firewall", "backend": "iptables" })])?;
    is_healthy(lab)?;
    lab.node("$IPTABLES -A CNI-ADMIN -d $IMDS -j DROP")?;
    let finding = lab.explains(Imds, "firewall-drop")?;
    lab.stays_blocked(finding.detail("rule_chain", "CNI-ADMIN")?, Imds)
}
