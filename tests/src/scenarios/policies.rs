//! Network policies: likenesses of Calico's, kube-router's, kindnet's and Cilium's rules, which cannot run here.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::Value;

use super::{BRIDGED, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Dns, Imds},
    queues::Listener,
    servers::Resolver,
};

pub const ALL: &[Scenario] = &[
    scenario!(calicos_policy_is_named_and_its_other_drops_are_not_blamed_on_one, ROUTED).not_in_guests(),
    scenario!(the_servers_ingress_policy_drops, ROUTED).not_in_guests(),
    scenario!(kube_routers_policy_is_named, BRIDGED).not_in_guests(),
    scenario!(each_kind_of_ipset_is_read_in_both_backends, ROUTED).not_in_guests(),
    scenario!(a_queues_listener_drops_or_dies_or_hangs, ROUTED).not_in_guests(),
    scenario!(a_transparent_proxy_is_gone, ROUTED).not_in_guests(),
];

/// Loads rules into the filter table, and makes the chains that they append to. `note:WORDS;` is a comment.
fn load(lab: &Lab, tool: &str, rules: &str) -> Result<()> {
    let lines: Vec<&str> = rules.lines().map(str::trim).filter(|line| !line.is_empty()).collect();
    let chains = lines.iter().filter_map(|line| line.split(' ').next()).filter(|chain| chain.contains('-'));
    let heads: String =
        std::collections::BTreeSet::from_iter(chains).iter().map(|chain| format!(":{chain} -\n")).collect();
    let body: String = lines.iter().map(|line| format!("-A {line}\n")).collect();
    let body = body.replace("note:", "-m comment --comment \"").replace(';', "\"");
    lab.node(&format!("{tool}-restore <<END\n*filter\n{heads}{body}COMMIT\nEND")).map(drop)
}

/// One endpoint's chain in one direction, with the policy chain `policy`.
fn calico_endpoint(chain: &str, policy: &str) -> String {
    format!(
        "{chain} -m conntrack --ctstate ESTABLISHED -j ACCEPT
        {chain} -j MARK --set-xmark 0/0x30000
        {chain} -m mark --mark 0/0x20000 -j {policy}
        {chain} -m mark --mark 0x10000/0x10000 -j RETURN
        {chain} note:cali:Zx1; note:Drop if no policies passed packet; -m mark --mark 0/0x20000 -j DROP
        {chain} note:cali:Zx2; note:Drop if no profiles matched; -j DROP\n"
    )
}

fn calicos_policy_is_named_and_its_other_drops_are_not_blamed_on_one(lab: &mut Lab) -> Result<()> {
    lab.node(
        "ipset create cali40-dns hash:net; ipset add cali40-dns $RESOLVER; ipset create cali40-meta hash:ip",
    )?;
    let rules = calico_endpoint("cali-fw-pod", "cali-po-a")
        + "FORWARD -i eni+ -j cali-from-wl-dispatch
        cali-from-wl-dispatch -i eni-pod -g cali-fw-pod
        cali-from-wl-dispatch note:cali:Zx3; note:Unknown interface; -j DROP
        cali-po-a note:Policy shop/knp.default.dns-only egress; -m set --match-set cali40-meta dst -j DROP
        cali-po-a -m set --match-set cali40-dns dst -j MARK --set-xmark 0x10000/0x10000";
    load(lab, "iptables-nft", &rules)?;
    lab.node("ipset add cali40-meta $IMDS")?;
    lab.works(Dns)?;
    for (target, chain) in [(Api, "cali-fw-pod"), (Imds, "cali-po-a")] {
        let finding = lab.explains(target, "firewall-drop")?;
        finding
            .detail("rule_chain", chain)?
            .detail("network_policy", "shop/dns-only")?
            .detail("direction", "egress")?;
        lab.stays_blocked(
            finding.has("/origin/id", "network-policy")?.mentions("--namespace=shop")?,
            target,
        )?;
    }
    lab.client = lab.routed_pod("new", lab.at.pod(8))?;
    let finding = lab.explains(Api, "firewall-drop")?;
    finding
        .has("/origin", Value::Null)?
        .detail("comment", "cali:Zx3; Unknown interface")?
        .mentions("calico-node")?;
    lab.stays_blocked(&finding, Api)
}

fn the_servers_ingress_policy_drops(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.routed_pod("dns", lab.at.pod(53))?.ip, 53);
    lab.servers.dns("dns", endpoint, Resolver::Answers)?;
    lab.dns_endpoint(endpoint)?;
    lab.kubelet_knows("kube-system_coredns-0", endpoint.ip())?;
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let rules = calico_endpoint("cali-tw-dns", "cali-pi-a")
        + "FORWARD -o eni-dns -j cali-tw-dns
        cali-pi-a -s $NODE -j MARK --set-xmark 0x10000/0x10000";
    load(lab, "iptables-legacy", &rules)?;
    let finding = lab.explains(Dns, "firewall-drop")?;
    lab.stays_blocked(finding.detail("direction", "ingress")?.mentions("--namespace=kube-system")?, Dns)
}

fn kube_routers_policy_is_named(lab: &mut Lab) -> Result<()> {
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    load(
        lab,
        "iptables-nft",
        "FORWARD -d $POD -j KUBE-POD-FW-A
        FORWARD -s $POD -j KUBE-POD-FW-A
        KUBE-POD-FW-A -m conntrack --ctstate ESTABLISHED -j ACCEPT
        KUBE-POD-FW-A -d $POD note:run through nw policy web-in; -j KUBE-NWPLCY-B
        KUBE-POD-FW-A -s $POD note:run through nw policy dns-only; -j KUBE-NWPLCY-B
        KUBE-POD-FW-A -m mark ! --mark 0x10000/0x10000 -j REJECT
        KUBE-NWPLCY-B -d $RESOLVER -j MARK --set-xmark 0x10000/0x10000",
    )?;
    lab.works(Dns)?;
    let finding = lab.explains(Api, "firewall-drop")?;
    finding.detail("network_policy", "shop/dns-only")?.detail("direction", "egress")?.never_says("web-in")?;
    lab.stays_blocked(&finding, Api)
}

/// Both rules have counted, so only the sets can tell which one it is.
fn each_kind_of_ipset_is_read_in_both_backends(lab: &mut Lab) -> Result<()> {
    lab.passive_only = true;
    for (tool, kind, sides, [resolver, server]) in [
        ("iptables-nft", "hash:ip,port", "dst,dst", ["$RESOLVER,udp:53", "$SERVER,tcp:6443"]),
        ("iptables-legacy", "hash:ip", "dst", ["$RESOLVER", "$SERVER"]),
        ("iptables-nft", "hash:net", "dst", ["$RESOLVER/30", "$SERVER/30"]),
    ] {
        lab.node(&format!(
            "ipset create one {kind}; ipset add one {resolver}; ipset create two {kind}; ipset add two {server}
            for set in one two; do {tool} -A FORWARD -m set --match-set $set {sides} -j DROP; done"
        ))?;
        lab.fails(Dns)?;
        lab.explains(Api, "firewall-drop")?.detail("rule", format!("{sides} ipset two drop"))?;
        lab.stop_trace()?;
        crate::lab::processes::eventually(|| lab.node(&format!("{tool} -F FORWARD; ipset destroy")))?;
    }
    Ok(())
}

fn a_queues_listener_drops_or_dies_or_hangs(lab: &mut Lab) -> Result<()> {
    const TABLE: &str = "kindnet-network-policies";
    lab.node(&format!(
        "nft 'add table inet {TABLE} {{
            chain ask {{ }}
            chain postrouting {{ type filter hook postrouting priority 95; tcp dport 6443 ct state new goto ask; }}
        }}'"
    ))?;
    let use_queue = |lab: &Lab, number| {
        lab.node(&format!("nft flush chain inet {TABLE} ask"))?;
        lab.queue_at_end_of(TABLE, "ask", number)
    };
    use_queue(lab, 101)?;
    lab.explains(Api, "firewall-drop")?
        .mentions("nothing listens on that queue")?
        .has("/origin", Value::Null)?;
    let hanging = lab.listen_on_queue(101, Listener::Hangs)?;
    lab.explains(Api, "firewall-drop")?.detail("queue", 101)?.mentions("without a verdict")?;
    lab.stop_trace()?;
    drop(hanging);
    lab.listen_on_queue(101, Listener::Drops)?;
    let finding = lab.explains(Api, "firewall-drop")?;
    lab.stays_blocked(finding.detail("table", TABLE)?.has("/origin/id", "network-policy")?, Api)?;
    lab.listen_on_queue(102, Listener::Accepts)?;
    use_queue(lab, 102)?;
    lab.cured(Api)
}

fn a_transparent_proxy_is_gone(lab: &mut Lab) -> Result<()> {
    lab.node("$IPTABLES -t mangle -A PREROUTING -i eni+ -p udp --dport 53 -j TPROXY --on-port 42133")?;
    let finding = lab.explains(Dns, "firewall-drop")?;
    lab.only_looks(finding.detail("table", "mangle")?.mentions("transparent proxy")?, Dns)
}
