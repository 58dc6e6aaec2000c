//! Faults that people have reported in public, rebuilt small. Each ends with the cure that its reporter found.

use std::net::SocketAddr;

use anyhow::Result;
use serde_json::Value;

use super::{BRIDGED, HOST, PODS, ROUTED, Scenario, likenesses::overlay, origins::DEFAULT_LINK, scenario};
use crate::lab::{
    Finding, Lab,
    Target::{Api, Dns, Imds},
    servers::Resolver,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_vpns_table_takes_the_pods_replies, ROUTED).not_in_guests(),
    scenario!(a_vpns_default_route_takes_the_requests, HOST).not_in_guests(),
    scenario!(a_vpn_inside_the_pod_takes_the_requests, ROUTED).not_in_guests(),
    scenario!(two_pods_have_one_address, ROUTED).recorded_on_oldest_kernel(),
    scenario!(an_ipv6_node_has_no_route_to_the_services, HOST),
    scenario!(abandoned_legacy_rules_send_dns_to_a_pod_that_is_gone, BRIDGED).once(),
    scenario!(the_kubelet_has_the_wrong_cluster_dns, ROUTED).once(),
    scenario!(udev_rewrites_the_tunnels_mac, BRIDGED).once().recorded_on_oldest_kernel(),
    scenario!(the_cloud_discards_unwrapped_pod_addresses, ROUTED).once(),
    scenario!(only_root_may_ask_the_resolver, HOST).once(),
    scenario!(an_ipsec_policy_outlives_its_keys, BRIDGED).once().recorded_on_oldest_kernel(),
    scenario!(imds_is_sought_by_the_second_nic, HOST).once(),
    scenario!(a_pod_is_sent_to_itself_without_snat, ROUTED).ipv4_only().recorded_on_oldest_kernel(),
    scenario!(proxy_arp_does_not_answer_for_the_gateway, ROUTED).once(),
    scenario!(a_cloud_images_last_rule_rejects_the_local_api_server, PODS),
    scenario!(dockers_idle_bridge_overlaps_the_api_servers_subnet, ROUTED).once(),
    scenario!(the_bridges_prefix_covers_another_nodes_pods, BRIDGED).once(),
    scenario!(the_nodes_pod_range_covers_the_api_server, HOST).once(),
    scenario!(the_pod_pool_covers_the_nodes_and_so_is_not_masqueraded, ROUTED).once(),
    scenario!(a_network_manager_takes_the_veth_off_its_bridge, BRIDGED).once(),
];

pub fn api_server_on_the_node(lab: &Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.at.node, 6443);
    lab.servers.api("node", endpoint)?;
    lab.api_endpoint(endpoint)
}

/// The resolver is a pod of another node, which the VPC plays.
fn resolver_on_a_peer(lab: &Lab) -> Result<SocketAddr> {
    let endpoint = SocketAddr::new(lab.at.pod(153), 53);
    lab.vpc(&format!("ip address add {} dev lo; ip route add $POD_RANGE/25 via $NODE", endpoint.ip()))?;
    lab.servers.dns("vpc", endpoint, Resolver::Answers)?;
    lab.dns_endpoint(endpoint)?;
    lab.node("$IPTABLES -t nat -I POSTROUTING -d $POD_RANGE/24 -j RETURN")?;
    Ok(endpoint)
}

const ROUTE_TO_PEER: &str = "ip route add 198.51.100.128/25 via $SPARE";

fn a_vpns_table_takes_the_pods_replies(lab: &mut Lab) -> Result<()> {
    api_server_on_the_node(lab)?;
    let _vpn = lab.dead_vpn("node")?;
    lab.node(
        "ip rule add priority 5270 lookup 52; ip route add default dev vpn0 table 52
        for kept in 192.0.2.0/25 $SERVICE_RANGE/24; do ip route add throw $kept table 52; done",
    )?;
    // The second SYN reaches a server that has answered the first, which is no refusal.
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.habit(&["--patience=5000"]);
    lab.fails(Api)?;
    Finding(daemon.next_finding()?).has("/cause", "misrouted")?;
    lab.habit(&[]);
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(finding.detail("table", 52)?.mentions("5270: from all lookup 52")?, Api)
}

fn a_vpns_default_route_takes_the_requests(lab: &mut Lab) -> Result<()> {
    let _vpn = lab.dead_vpn("node")?;
    lab.node(
        "ip rule add priority 100 not fwmark 51820 lookup 51820; ip route add default dev vpn0 table 51820",
    )?;
    lab.client.ip = lab.at.vpc(250);
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(finding.detail("interface", "vpn0")?.mentions("100: not from all fwmark 0xca6c")?, Api)
}

fn a_vpn_inside_the_pod_takes_the_requests(lab: &mut Lab) -> Result<()> {
    let _vpn = lab.dead_vpn("pod")?;
    lab.sh("pod", "ip route add 0.0.0.0/1 dev vpn0 src $POD; ip route add 128.0.0.0/1 dev vpn0 src $POD")?;
    let finding = lab.explains(Dns, "misrouted")?;
    lab.cure(finding.mentions("tunnel vpn0 in the pod")?, Dns)
}

/// aws/amazon-vpc-cni-k8s, issue 711.
fn two_pods_have_one_address(lab: &mut Lab) -> Result<()> {
    lab.routed_pod("newer", lab.client.ip)?;
    lab.passive_only = true;
    let finding = lab.explains(Api, "address-duplicate")?;
    lab.only_looks(finding.mentions("eni-pod and the pod behind eni-newer")?, Api)?;
    lab.node("ip link del eni-newer; ip route replace $POD dev $LINK")?;
    lab.cured(Api)
}

fn an_ipv6_node_has_no_route_to_the_services(lab: &mut Lab) -> Result<()> {
    lab.node("$IP route del default")?;
    lab.explains(Api, "no-route")?.mentions(&format!("no route to {}", lab.at.api))?;
    lab.node("ip route add default via $GATEWAY")?;
    lab.cured(Api)
}

/// kubernetes/kubernetes, issue 109811.
fn abandoned_legacy_rules_send_dns_to_a_pod_that_is_gone(lab: &mut Lab) -> Result<()> {
    lab.kube_proxy_likeness("iptables-nft", lab.at.resolver())?;
    lab.kube_proxy_likeness("iptables-legacy", SocketAddr::new(lab.at.pod(40), 53))?;
    let finding = lab.explains(Dns, "service-rules-stale")?;
    lab.only_looks(finding.detail("backend", "iptables-legacy")?, Dns)?;
    lab.stop_trace()?;
    lab.node("iptables-legacy -t nat -F")?;
    lab.check(&[])?.expect(0, &[])
}

/// awslabs/amazon-eks-ami, issue 636.
fn the_kubelet_has_the_wrong_cluster_dns(lab: &mut Lab) -> Result<()> {
    const DROP_IN: &str = "etc/kubernetes/kubelet/config.json.d/40-bootstrap.conf";
    lab.kube_proxy_likeness("iptables-nft", lab.at.resolver())?;
    let (right, wrong) = (lab.at.dns, lab.at.service(138));
    lab.host_file("etc/kubernetes/kubelet/config.json", &format!(r#"{{"clusterDNS": ["{right}"]}}"#))?;
    lab.host_file(DROP_IN, &format!(r#"{{"clusterDNS": ["{wrong}"]}}"#))?;
    lab.probe_flags.truncate(2);
    lab.at.dns = wrong;
    lab.explains(Dns, "dns-address-wrong")?.detail("cluster_dns", right.to_string())?.mentions(DROP_IN)?;
    lab.host_file(DROP_IN, "{}")?;
    lab.check(&[])?.expect(0, &[])
}

/// flannel-io/flannel, issue 1155.
fn udev_rewrites_the_tunnels_mac(lab: &mut Lab) -> Result<()> {
    let set_mac = |mac| {
        format!(
            "ip link set flannel.1 address {mac}; ip neigh replace 192.0.2.226 lladdr 02:00:00:00:0f:02 dev flannel.1"
        )
    };
    overlay(lab)?;
    lab.host_file(DEFAULT_LINK.0, DEFAULT_LINK.1)?;
    lab.node(&set_mac("02:5e:11:22:33:44"))?;
    let finding = lab.explains(Dns, "tunnel-mac-stale")?;
    lab.only_looks(finding.has("/origin/id", "udev-mac-policy")?.mentions("Driver=vxlan")?, Dns)?;
    lab.node(&set_mac("02:00:00:00:0f:01"))?;
    lab.cured(Dns)
}

fn the_cloud_discards_unwrapped_pod_addresses(lab: &mut Lab) -> Result<()> {
    resolver_on_a_peer(lab)?;
    lab.node(ROUTE_TO_PEER)?;
    lab.vpc("$IPTABLES -t raw -A PREROUTING -s $POD_RANGE/24 -j DROP")?;
    lab.explains(Dns, "no-reply")?.mentions("source/destination check")?.never_says("MASQUERADE")?;
    lab.vpc("$IPTABLES -t raw -F")?;
    lab.cured(Dns)
}

fn only_root_may_ask_the_resolver(lab: &mut Lab) -> Result<()> {
    // The lab's client is root, so here the favoured user is another.
    lab.node(
        "iptables-legacy -t security -A OUTPUT -d $RESOLVER -m owner --uid-owner 1 -j ACCEPT
        iptables-legacy -t security -A OUTPUT -d $RESOLVER -m conntrack --ctstate NEW,INVALID -j DROP",
    )?;
    let finding = lab.explains(Dns, "firewall-drop")?;
    lab.stays_blocked(finding.detail("table", "security")?.mentions("rule 2 of OUTPUT")?, Dns)
}

/// k3s-io/k3s, issue 2808.
fn an_ipsec_policy_outlives_its_keys(lab: &mut Lab) -> Result<()> {
    resolver_on_a_peer(lab)?;
    lab.node(&format!(
        "{ROUTE_TO_PEER}; ip xfrm policy add src $POD_RANGE/25 dst 198.51.100.128/25 dir out \
        tmpl src $NODE dst $SPARE proto esp reqid 11 mode tunnel"
    ))?;
    let finding = lab.explains(Dns, "xfrm-drop")?;
    finding
        .detail("policy", "src 198.51.100.0/25 dst 198.51.100.128/25 dir out")?
        .mentions("192.0.2.21 (reqid 11)")?;
    lab.stays_blocked(&finding, Dns)?;
    lab.node("ip xfrm policy flush")?;
    lab.cured(Dns)
}

fn imds_is_sought_by_the_second_nic(lab: &mut Lab) -> Result<()> {
    lab.second_uplink()?;
    lab.node("ip route replace default via $GATEWAY2; ip route add default via $GATEWAY metric 200")?;
    lab.vpc("$IPTABLES -A INPUT -i up1 -d $IMDS -j DROP")?;
    lab.client.ip = lab.at.vpc(140);
    let finding = lab.explains(Imds, "misrouted")?;
    lab.cure(finding.detail("interface", "ens6")?.mentions("primary")?.never_says("security group")?, Imds)
}

/// cloudnativelabs/kube-router, issue 189.
fn a_pod_is_sent_to_itself_without_snat(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.client.ip, 53);
    lab.servers.dns("pod", endpoint, Resolver::Answers)?;
    lab.dns_endpoint(endpoint)?;
    let finding = lab.explains(Dns, "hairpin-broken")?;
    lab.cure(&finding, Dns)
}

/// As Calico wires a pod: nobody has its gateway's address.
fn proxy_arp_does_not_answer_for_the_gateway(lab: &mut Lab) -> Result<()> {
    lab.node("sysctl -qw net.ipv4.neigh.$LINK.proxy_delay=0")?;
    lab.sh("pod", "ip neigh del $POD_GATEWAY dev eth0; sysctl -qw net.ipv4.neigh.eth0.retrans_time_ms=100")?;
    let finding = lab.explains(Api, "neighbour-unresolved")?;
    lab.cure(finding.mentions("proxy_arp is 0")?.never_says("gc_thresh")?, Api)?;
    lab.node("ip route add unreachable $POD_GATEWAY")?;
    lab.sh("pod", "ip neigh flush dev eth0")?;
    let finding = lab.explains(Api, "neighbour-unresolved")?;
    lab.cure(finding.mentions("which proxy ARP needs")?, Api)
}

/// canonical/microk8s, issue 1692.
fn a_cloud_images_last_rule_rejects_the_local_api_server(lab: &mut Lab) -> Result<()> {
    use crate::lab::rules::Rule;
    api_server_on_the_node(lab)?;
    lab.host_file(
        "etc/cni/net.d/10-lab.conf",
        &format!(r#"{{"ipam": {{"subnet": "{}/120"}}}}"#, lab.at.pod(0)),
    )?;
    lab.rule("node", &Rule::new("filter", "input").reject())?;
    lab.rule(
        "node",
        &Rule::new("filter", "input").with("-p icmpv6 -j ACCEPT", "meta l4proto ipv6-icmp accept"),
    )?;
    lab.rule("node", &Rule::new("filter", "input").with("-i ens5 -j ACCEPT", "iifname ens5 accept"))?;
    let finding = lab.explains(Api, "firewall-drop")?;
    lab.cure(finding.mentions("rule 3 of")?.mentions("TCP port 6443 of this node")?, Api)
}

/// aws/amazon-vpc-cni-k8s, issue 137.
fn dockers_idle_bridge_overlaps_the_api_servers_subnet(lab: &mut Lab) -> Result<()> {
    let endpoint = SocketAddr::new(lab.at.vpc(230), 6443);
    lab.vpc(&format!("ip address add {} dev lo", endpoint.ip()))?;
    lab.servers.api("vpc", endpoint)?;
    lab.api_endpoint(endpoint)?;
    lab.node(
        "ip link add docker0 type bridge; ip address add 192.0.2.225/28 dev docker0; ip link set docker0 up",
    )?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(finding.detail("interface", "docker0")?.mentions("192.0.2.224/28")?, Api)
}

/// flannel-io/flannel, issue 1345.
fn the_bridges_prefix_covers_another_nodes_pods(lab: &mut Lab) -> Result<()> {
    resolver_on_a_peer(lab)?;
    let finding = lab.explains(Dns, "neighbour-unresolved")?;
    finding.mentions("198.51.100.0/24")?.mentions("no pod of this node has")?.mentions("another node")?;
    lab.stop_trace()?;
    lab.node(ROUTE_TO_PEER)?;
    lab.check(&[])?.expect(0, &[])
}

/// kubernetes-sigs/provider-aws-test-infra, pull request 576.
fn the_nodes_pod_range_covers_the_api_server(lab: &mut Lab) -> Result<()> {
    lab.node(
        "ip link add cilium_host arp off type veth peer name cilium_net; ip link set cilium_net arp off up
        ip address add 192.0.2.30/32 dev cilium_host; ip link set cilium_host up
        ip route add 192.0.2.16/28 dev cilium_host src $NODE",
    )?;
    let finding = lab.explains(Api, "misrouted")?;
    lab.cure(finding.detail("interface", "cilium_host")?.mentions("192.0.2.16/28")?, Api)
}

/// projectcalico/calico, issue 2638.
fn the_pod_pool_covers_the_nodes_and_so_is_not_masqueraded(lab: &mut Lab) -> Result<()> {
    lab.client = lab.routed_pod("pooled", lab.at.vpc(200))?;
    lab.node("$IPTABLES -t nat -A POSTROUTING -s 192.0.2.0/24 ! -d 192.0.2.0/24 -j MASQUERADE")?;
    let finding = lab.explains(Api, "snat-missing")?;
    lab.cure(finding.mentions("overlaps")?.has("/origin", Value::Null)?, Api)
}

/// openshift/origin, issue 14092.
fn a_network_manager_takes_the_veth_off_its_bridge(lab: &mut Lab) -> Result<()> {
    lab.bystanders.push(lab.bridged_pod("other", lab.at.pod(8))?);
    lab.sh("pod", "sysctl -qw net.ipv4.neigh.eth0.retrans_time_ms=100")?;
    lab.node("ip link set $LINK nomaster")?;
    let finding = lab.explains(Api, "veth-down")?;
    lab.cure(finding.mentions("is no port of the bridge cni0")?, Api)
}
