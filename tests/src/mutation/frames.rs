//! Mutations of ARP, bridges and tc that use their rarer settings.

use super::{Change, Stage, mutations, netfilter::table};
use crate::lab::Target;

mutations!(
    a_qdisc_is_a_black_hole,
    a_bridge_port_is_left_to_proxy_arp,
    a_rule_picks_a_class_that_takes_nothing,
    a_device_leaves_arp_to_a_daemon,
    the_uplinks_mac_has_changed,
    the_bridge_takes_a_pods_mac_for_its_own,
    the_bridge_has_lost_its_address,
    the_bridge_is_deleted,
    a_control_plane_has_taught_a_wrong_mac,
    a_pod_has_lost_its_gateways_mac,
    the_uplink_is_renamed,
    the_uplink_has_moved_to_another_namespace,
    ebtables_drops_arp,
    a_devices_own_chain_drops_arp,
    arptables_drops_by_default,
    a_filter_drops_only_arp,
    a_filter_hands_the_reply_to_the_wrong_pod,
    a_second_bridge_has_the_pods_subnet,
    a_queue_drops_from_its_head,
    the_node_pins_a_multicast_mac,
    the_bridge_has_arp_off,
    a_rule_drops_the_arp_that_the_bridge_forwards,
    ebtables_drops_one_port,
    a_filter_of_the_bridge_itself_drops_it,
    a_classs_rate_is_next_to_nothing,
    the_nodes_end_of_a_veth_has_another_mac,
    the_containers_link_is_down,
);

fn a_qdisc_is_a_black_hole(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    Change::script(
        namespace,
        format!("tc qdisc replace dev {device} root blackhole"),
        &["blackhole", &device],
    )
}

fn a_bridge_port_is_left_to_proxy_arp(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let link = Some(stage.link("server")).filter(|_| stage.is_bridged() && !stage.is_service())?;
    Change::script(
        "node",
        format!("ip link set {link} type bridge_slave proxy_arp on"),
        &[&link, "proxy_arp"],
    )
    .filter(|_| stage.is_local)
}

fn a_rule_picks_a_class_that_takes_nothing(stage: &mut Stage) -> Option<Change> {
    let before = "tc qdisc replace dev ens5 root handle 1: htb default 1
        for class in 1 2; do tc class add dev ens5 parent 1: classid 1:$class htb rate 1gbit quantum 1500; done
        tc qdisc add dev ens5 parent 1:2 pfifo limit 0";
    let script = format!(
        "{before}; $IPTABLES -t mangle -I POSTROUTING -p {} -j CLASSIFY --set-class 1:2",
        stage.protocol()
    );
    Change::script("node", script, &["pfifo limit 0", "ens5"]).filter(|_| !stage.is_local)
}

fn a_device_leaves_arp_to_a_daemon(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let family = if stage.variant.ipv6 { 6 } else { 4 };
    let script = format!("sysctl -qw net.ipv{family}.neigh.ens5.app_solicit=20");
    Change::script("node", script, &["app_solicit"]).filter(|_| !stage.is_local)
}

fn the_uplinks_mac_has_changed(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = false;
    // The router does not learn the new one.
    let script = "old=$(ip -br link show ens5 | awk '{ print $3 }')
        ip -n vpc neigh replace $NODE lladdr $old dev up0 nud permanent; ip link set ens5 address 02:00:00:00:ba:d4";
    Change::script("node", script, &["02:00:00:00:ba:d4", "ens5"])
        .filter(|_| !stage.is_local && !stage.variant.ipv6)
}

fn the_bridge_takes_a_pods_mac_for_its_own(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod().filter(|_| stage.is_bridged())?;
    let script = format!(
        "bridge fdb replace $(ip -n {pod} -br link show eth0 | awk '{{ print $3 }}') dev veth-{pod} master permanent"
    );
    Change::script("node", script, &["fdb"]).filter(|_| stage.is_local && !stage.is_service())
}

fn the_bridge_has_lost_its_address(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip address del $POD_GATEWAY/$POD_BITS dev cni0", &["cni0"])
        .filter(|_| stage.is_bridged())
}

fn the_bridge_is_deleted(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip link del cni0", &["veth-pod"]).filter(|_| stage.is_bridged())
}

fn a_control_plane_has_taught_a_wrong_mac(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip neigh replace {} lladdr 02:00:00:00:ba:d6 dev ens5 nud noarp extern_learn",
        stage.next_hop()
    );
    stage.is_cold = false;
    Change::script("node", script, &["02:00:00:00:ba:d6"]).filter(|_| !stage.is_local)
}

fn a_pod_has_lost_its_gateways_mac(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod().filter(|_| !stage.is_bridged())?;
    Change::script(
        pod,
        "ip neigh del $POD_GATEWAY dev eth0",
        &[&stage.at.pod(1).to_string(), "proxy_arp|no device"],
    )
}

fn the_uplink_is_renamed(stage: &mut Stage) -> Option<Change> {
    let script = "ip link set ens5 down; ip link set ens5 name eth9; ip link set eth9 up";
    Change::script("node", script, &["no route|eth9"]).filter(|_| stage.target == Target::Imds)
}

fn the_uplink_has_moved_to_another_namespace(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip netns add other; ip link set ens5 netns other", &["no route"])
        .filter(|_| !stage.is_local)
}

fn ebtables_drops_arp(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let chain = stage.pick(&["INPUT", "OUTPUT"]);
    Change::script("node", format!("ebtables-nft -A {chain} -p ARP -j DROP"), &[&format!("of {chain}")])
        .filter(|_| stage.is_bridged() && !stage.is_local && !stage.variant.ipv6)
}

fn a_devices_own_chain_drops_arp(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let (namespace, device) = stage.some_device();
    table(stage, namespace, "netdev", &format!("ingress device {device}"), "ether type arp drop")
        .filter(|_| !stage.variant.ipv6)
}

fn arptables_drops_by_default(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let chain = stage.pick(&["INPUT", "OUTPUT"]);
    Change::script("node", format!("arptables-nft -P {chain} DROP"), &["arp", &format!("policy of {chain}")])
        .filter(|_| !stage.variant.ipv6)
}

fn a_filter_drops_only_arp(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let (namespace, device) = stage.some_device();
    let script = format!(
        "tc qdisc add dev {device} clsact; tc filter add dev {device} ingress pref 81 protocol arp bpf da bytecode '1,6 0 0 2'"
    );
    Change::script(namespace, script, &[&device, "pref 81"]).filter(|_| !stage.variant.ipv6)
}

fn a_filter_hands_the_reply_to_the_wrong_pod(stage: &mut Stage) -> Option<Change> {
    let (own, other) = (stage.link("pod"), stage.link("server"));
    let script = format!(
        "tc qdisc add dev {own} clsact; tc filter add dev {own} egress pref 82 protocol all u32 match u32 0 0 action mirred egress redirect dev {other}"
    );
    Change::script("node", script, &[&own, "pref 82"])
        .filter(|_| stage.has_pod() && stage.is_local && !stage.is_bridged())
}

fn a_second_bridge_has_the_pods_subnet(stage: &mut Stage) -> Option<Change> {
    let script = "ip link add br9 up type bridge; ip route del $POD_RANGE/$POD_BITS dev cni0
        ip route add $POD_RANGE/$POD_BITS dev cni0 metric 900; ip route add $POD_RANGE/$POD_BITS dev br9 metric 5";
    Change::script("node", script, &["br9"]).filter(|_| stage.is_bridged() && !stage.is_local)
}

fn a_queue_drops_from_its_head(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    Change::script(
        namespace,
        format!("tc qdisc replace dev {device} root pfifo_head_drop limit 0"),
        &["pfifo_head_drop", &device],
    )
}

fn the_node_pins_a_multicast_mac(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod().filter(|_| stage.is_routed() && !stage.is_udp())?;
    let script = format!(
        "ip neigh replace {} lladdr 01:00:5e:00:00:09 dev {} nud permanent",
        stage.address(pod),
        stage.device(pod)
    );
    Change::script("node", script, &["01:00:5e:00:00:09"])
}

fn the_bridge_has_arp_off(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    Change::script("node", "ip link set cni0 arp off", &["cni0", "noarp|arp off"])
        .filter(|_| stage.is_bridged() && !stage.is_local)
}

fn a_rule_drops_the_arp_that_the_bridge_forwards(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    table(stage, "node", "bridge", "forward", "arp operation request drop")
        .filter(|_| stage.is_bridged() && stage.is_local && !stage.variant.ipv6)
}

fn ebtables_drops_one_port(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ebtables-nft -t nat -A PREROUTING -p IPv4 --ip-proto {} --ip-dport {} -j DROP",
        stage.protocol(),
        stage.asked.port()
    );
    Change::script("node", script, &["bridge nat", "rule 1"])
        .filter(|_| stage.is_bridged() && !stage.variant.ipv6)
}

fn a_filter_of_the_bridge_itself_drops_it(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "tc qdisc add dev cni0 clsact; tc filter add dev cni0 {} pref 85 bpf da bytecode '1,6 0 0 2'",
        stage.pick(&["ingress", "egress"])
    );
    Change::script("node", script, &["cni0", "pref 85"]).filter(|_| stage.is_bridged() && !stage.is_local)
}

fn a_classs_rate_is_next_to_nothing(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let script = format!(
        "tc qdisc replace dev {device} root handle 1: htb default 1; tc class add dev {device} parent 1: classid 1:1 htb rate 8bit burst 1 cburst 1 quantum 1500"
    );
    Change::script(namespace, script, &["htb", &device]).filter(|_| !stage.is_udp())
}

fn the_nodes_end_of_a_veth_has_another_mac(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod)).filter(|_| !stage.is_bridged())?;
    Change::script(
        "node",
        format!("ip link set {link} address 02:00:00:00:ba:d8"),
        &[&link, "02:00:00:00:ba:d8"],
    )
}

fn the_containers_link_is_down(stage: &mut Stage) -> Option<Change> {
    Change::script("pod", "ip link set docker0 down", &["docker0", "down"])
        .filter(|_| stage.client() == "pod-inner" && !stage.variant.ipv6)
}
