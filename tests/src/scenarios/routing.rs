//! Forwarding, routes, policy rules, neighbours and MTU.

use std::net::SocketAddr;

use anyhow::Result;

use super::{BRIDGED, EVERYWHERE, PODS, ROUTED, Scenario, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Dns, Imds},
    Wiring,
};

pub const ALL: &[Scenario] = &[
    scenario!(forwarding_is_off, PODS).recorded_on_oldest_kernel(),
    scenario!(forwarding_is_off_only_for_replies, PODS).ipv4_only(),
    scenario!(forwarding_is_off_inside_the_pod, &[Wiring::Nested]).once(),
    scenario!(a_strict_reverse_path_filter_drops_replies, EVERYWHERE).recorded_on_oldest_kernel().ipv4_only(),
    scenario!(a_blackhole_route_covers_the_endpoint, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(the_client_has_no_route, EVERYWHERE),
    scenario!(a_request_leaves_by_the_wrong_uplink, &[Wiring::Routed, Wiring::Nested])
        .recorded_on_oldest_kernel(),
    scenario!(a_reply_is_routed_back_out, PODS),
    scenario!(the_host_claims_the_pods_address, ROUTED).once(),
    scenario!(the_endpoint_does_not_answer_arp, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(a_local_pod_is_sought_on_the_uplink, ROUTED),
    scenario!(the_pod_does_not_answer_arp, BRIDGED).once(),
    scenario!(path_mtu_discovery_works_until_its_icmp_is_dropped, PODS),
    scenario!(full_size_replies_vanish_on_the_way, EVERYWHERE).recorded_on_oldest_kernel(),
    scenario!(the_ends_of_a_veth_differ_in_mtu, ROUTED).once(),
];

fn forwarding_is_off(lab: &mut Lab) -> Result<()> {
    lab.node("sysctl -qw $FORWARDING=0")?;
    let finding = lab.explains(Api, "forwarding-disabled")?;
    finding
        .detail("interface", if lab.variant.wiring == Wiring::Bridged { "cni0" } else { &lab.client.link })?;
    if lab.variant.ipv6 {
        finding.has("/commands/0", "sysctl -w net.ipv6.conf.ens5.accept_ra=2")?;
    }
    lab.cure(&finding, Api)
}

fn forwarding_is_off_only_for_replies(lab: &mut Lab) -> Result<()> {
    lab.node("sysctl -qw net.ipv4.conf.ens5.forwarding=0")?;
    let finding = lab.explains(Imds, "forwarding-disabled")?;
    lab.cure(finding.detail("interface", "ens5")?, Imds)
}

fn forwarding_is_off_inside_the_pod(lab: &mut Lab) -> Result<()> {
    lab.sh("pod", "sysctl -qw $FORWARDING=0")?;
    let finding = lab.explains(Api, "forwarding-disabled")?;
    lab.cure(finding.detail("interface", "docker0")?, Api)
}

pub fn reply_by_second_uplink(lab: &Lab) -> Result<()> {
    lab.second_uplink()?;
    lab.vpc("ip route add $NODE via $NODE2; ip neigh add $NODE2 lladdr 02:00:00:00:00:06 dev up1")?;
    lab.node("sysctl -qw net.ipv4.conf.ens6.rp_filter=1").map(drop)
}

fn a_strict_reverse_path_filter_drops_replies(lab: &mut Lab) -> Result<()> {
    reply_by_second_uplink(lab)?;
    let finding = lab.explains(Api, "rp-filter")?;
    lab.cure(finding.detail("interface", "ens6")?, Api)
}

fn a_blackhole_route_covers_the_endpoint(lab: &mut Lab) -> Result<()> {
    lab.node("ip route add blackhole $SERVER")?;
    let finding = lab.explains(Api, "no-route")?;
    lab.stays_blocked(&finding, Api)?;
    lab.node("ip route del blackhole $SERVER")?;
    lab.cured(Api)
}

fn the_client_has_no_route(lab: &mut Lab) -> Result<()> {
    lab.sh(&lab.client.namespace, "ip route add unreachable $IMDS")?;
    let finding = lab.explains(Imds, "no-route")?;
    lab.stays_blocked(finding.mentions("failed at once")?, Imds)?;
    lab.sh(
        &lab.client.namespace,
        "ip route del unreachable $IMDS; $IP rule add to $IMDS prohibit priority 9",
    )?;
    lab.explains(Imds, "no-route")?.mentions("9: from all to").map(drop)
}

/// A pod with an address of the second ENI and no rule for it. The VPC checks sources, as AWS does.
pub fn lose_the_policy_rule(lab: &mut Lab) -> Result<()> {
    lab.second_uplink()?;
    lab.client = lab.pod("second", lab.at.vpc(150))?;
    lab.vpc("ip route add $POD via $NODE2; $IPTABLES -t raw -A PREROUTING -i up0 -s $POD -j DROP").map(drop)
}

fn a_request_leaves_by_the_wrong_uplink(lab: &mut Lab) -> Result<()> {
    // The first client would have the same address inside its own pod.
    lab.node("ip link del $LINK")?;
    lose_the_policy_rule(lab)?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(&finding, Api)
}

fn a_reply_is_routed_back_out(lab: &mut Lab) -> Result<()> {
    lab.node(
        "ip route add default via $GATEWAY table 30200; $IP rule add iif ens5 lookup 30200 priority 30200",
    )?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(&finding, Api)
}

fn the_host_claims_the_pods_address(lab: &mut Lab) -> Result<()> {
    lab.node("ip address add $POD dev ens5")?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(&finding, Api)
}

fn the_endpoint_does_not_answer_arp(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.at.vpc(99), 6443);
    lab.api_endpoint(endpoint)?;
    lab.explains(Api, "neighbour-unresolved")?.mentions(&endpoint.ip().to_string())?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.cured(Api)
}

fn a_local_pod_is_sought_on_the_uplink(lab: &mut Lab) -> Result<()> {
    for (name, address) in [("near", lab.at.vpc(78)), ("far", lab.at.pod(53))] {
        let endpoint = SocketAddr::new(lab.routed_pod(name, address)?.ip, 53);
        lab.servers.dns(name, endpoint, crate::lab::servers::Resolver::Answers)?;
        lab.dns_endpoint(endpoint)?;
        lab.node(&format!(
            "ip route del {address}
             sysctl -qw net.ipv4.neigh.ens5.retrans_time_ms=100 net.ipv6.neigh.ens5.retrans_time_ms=100"
        ))?;
        let finding = lab.explains(Dns, "misrouted")?;
        lab.cure(finding.mentions(&format!("behind eni-{name}, but it was sought on ens5"))?, Dns)?;
    }
    Ok(())
}

fn the_pod_does_not_answer_arp(lab: &mut Lab) -> Result<()> {
    lab.sh("pod", "ip neigh add $POD_GATEWAY lladdr 02:00:00:00:0c:01 dev eth0; sysctl -qw net.ipv4.conf.eth0.arp_ignore=8")?;
    lab.explains(Dns, "neighbour-unresolved")?.detail("neighbour", lab.client.ip.to_string()).map(drop)
}

fn path_mtu_discovery_works_until_its_icmp_is_dropped(lab: &mut Lab) -> Result<()> {
    let link = if lab.variant.wiring == Wiring::Bridged { "cni0" } else { "$LINK" };
    lab.node(&format!("ip link set {link} mtu 1300"))?;
    lab.trace()?;
    lab.works(Api)?;
    lab.stays_silent(1)?;
    lab.vpc("$IP route flush cache; ip tcp_metrics flush all; $IPTABLES -A INPUT -m conntrack --ctstate RELATED -j DROP")?;
    let finding = lab.explains(Api, "mtu-blackhole")?;
    lab.cure(finding.mentions("MTU of 1300")?, Api)
}

pub fn put_the_api_behind_a_narrow_link(lab: &Lab) -> Result<()> {
    let (router, endpoint) = (lab.at.vpc(225), SocketAddr::new(lab.at.vpc(226), 6443));
    lab.namespace("far")?;
    lab.vpc(&format!(
        "ip link add far0 type veth peer name eth0 netns far; ip address add {router}/$SMALL_BITS dev far0; ip link set far0 up
        sysctl -qw $FORWARDING=1; $IPTABLES -A FORWARD -m length --length 1300:65535 -j DROP"
    ))?;
    lab.sh("far", &format!("ip address add {}/$SMALL_BITS dev eth0; ip link set eth0 gso_max_segs 1 up; ip route add default via {router}", endpoint.ip()))?;
    lab.await_carrier("far", "eth0")?;
    lab.await_carrier("vpc", "far0")?;
    lab.servers.api("far", endpoint)?;
    lab.api_endpoint(endpoint)
}

fn full_size_replies_vanish_on_the_way(lab: &mut Lab) -> Result<()> {
    put_the_api_behind_a_narrow_link(lab)?;
    let finding = lab.explains(Api, "mtu-blackhole")?;
    lab.cure(&finding, Api)
}

fn the_ends_of_a_veth_differ_in_mtu(lab: &mut Lab) -> Result<()> {
    lab.vpc("ip link set up0 gso_max_segs 1")?;
    lab.sh("pod", "ip link set eth0 mtu 1300; ip route change default via $POD_GATEWAY advmss 1460")?;
    let finding = lab.explains(Api, "mtu-blackhole")?;
    lab.cure(finding.mentions("MTU of 1300")?, Api)
}
