//! Mutations of devices, neighbours, bridges and tc.

use super::{Change, Stage, mutations};
use crate::lab::Target;

mutations!(
    the_node_pins_a_wrong_mac,
    a_pod_pins_a_wrong_mac,
    a_device_has_arp_off,
    a_veth_is_down,
    a_bridge_port_is_blocked,
    the_bridge_has_a_mac_on_the_wrong_port,
    a_queue_takes_nothing,
    a_pods_own_device_is_down,
    the_uplink_is_down,
    the_bridge_is_down,
    both_ports_are_isolated,
    a_device_ignores_arp,
    a_filter_drops_it,
    a_filter_redirects_it,
    a_shaper_holds_it,
    a_device_has_too_small_an_mtu,
    a_device_has_ipv6_off,
    a_veth_is_put_into_a_bridge,
    a_device_never_asks_for_a_mac,
    a_pod_has_its_gateways_mac,
    two_pods_have_one_mac,
    a_pods_mac_has_changed,
    a_bridge_port_is_locked,
    a_bridge_port_gets_no_floods,
    the_uplink_is_put_into_a_bridge,
    the_uplinks_cable_is_pulled,
    the_node_has_learnt_a_wrong_mac,
    the_bridge_runs_stp,
    a_classs_queue_takes_nothing,
    a_filter_redirects_it_to_a_device_that_is_down,
    the_bridge_hides_replies_from_conntrack,
    a_pod_pins_the_broadcast_mac,
    a_macvlan_takes_all_that_the_uplink_receives,
    a_pod_has_ipv6_off,
    a_pods_device_has_a_tiny_mtu,
    a_filter_sends_it_back,
    the_bridge_has_another_mac_now,
    a_veth_has_left_its_bridge,
    the_node_pins_another_pods_mac,
    the_bridge_filters_arp_by_its_routes,
    a_filter_passes_it_to_a_shaper_that_takes_nothing,
    a_shapers_bucket_is_smaller_than_any_packet,
    the_bridges_own_queue_takes_nothing,
    a_veth_is_renamed,
    a_filter_of_a_shared_block_drops_it,
);

const WRONG_MAC: &str = "02:00:00:00:ba:d0";

fn the_node_pins_a_wrong_mac(stage: &mut Stage) -> Option<Change> {
    let (address, device) = match stage.some_pod() {
        Some(pod) if stage.is_local || stage.pick(&[true, false]) => (stage.address(pod), stage.device(pod)),
        _ => (stage.next_hop(), "ens5".to_owned()),
    };
    Change::script(
        "node",
        format!("ip neigh replace {address} lladdr {WRONG_MAC} dev {device} nud permanent"),
        &[WRONG_MAC],
    )
}

fn a_pod_pins_a_wrong_mac(stage: &mut Stage) -> Option<Change> {
    Change::script(
        stage.some_pod()?,
        format!("ip neigh replace $POD_GATEWAY lladdr {WRONG_MAC} dev eth0 nud permanent"),
        &[WRONG_MAC],
    )
}

fn a_device_has_arp_off(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    stage.is_cold = true;
    Change::script(namespace, format!("ip link set {device} arp off"), &[&device, "noarp|arp off"])
}

fn a_veth_is_down(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod))?;
    Change::script("node", format!("ip link set {link} down"), &[&link, "down"])
}

fn a_bridge_port_is_blocked(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod)).filter(|_| stage.is_bridged())?;
    Change::script("node", format!("bridge link set dev {link} state 0"), &[&link, "disabled"])
}

fn the_bridge_has_a_mac_on_the_wrong_port(stage: &mut Stage) -> Option<Change> {
    let script = "mac=$(ip -n server -br link show eth0 | awk '{ print $3 }'); bridge link set dev veth-server learning off
        bridge fdb replace $mac dev veth-pod master static";
    Change::script("node", script, &["static", "veth-pod"]).filter(|_| stage.is_bridged() && stage.is_local)
}

fn a_queue_takes_nothing(stage: &mut Stage) -> Option<Change> {
    let ((namespace, device), kind) = (stage.some_device(), stage.pick(&["pfifo", "bfifo"]));
    Change::script(namespace, format!("tc qdisc replace dev {device} root {kind} limit 0"), &[kind, &device])
}

fn a_pods_own_device_is_down(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod()?, "ip link set eth0 down", &["eth0|veth-server", "down|no carrier"])
}

fn the_uplink_is_down(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip link set ens5 down", &["ens5", "down"]).filter(|_| !stage.is_local)
}

fn the_bridge_is_down(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip link set cni0 down", &["cni0", "down"]).filter(|_| stage.is_bridged())
}

fn both_ports_are_isolated(stage: &mut Stage) -> Option<Change> {
    let script = "for port in veth-pod veth-server; do bridge link set dev $port isolated on; done";
    Change::script("node", script, &["isolated"]).filter(|_| stage.is_bridged() && stage.is_local)
}

fn a_device_ignores_arp(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let namespace = stage.some_pod().filter(|_| !stage.variant.ipv6)?;
    Change::script(
        stage.pick(&[namespace, "node"]),
        "sysctl -qw net.ipv4.conf.all.arp_ignore=8",
        &["arp_ignore"],
    )
}

fn filter(stage: &mut Stage, action: &str, marks: &[&str]) -> Option<Change> {
    let ((namespace, device), direction) = (stage.some_device(), stage.pick(&["ingress", "egress"]));
    let protocol = stage.pick(&["all", if stage.variant.ipv6 { "ipv6" } else { "ip" }]);
    let script = format!(
        "tc qdisc add dev {device} clsact; tc filter add dev {device} {direction} pref 73 protocol {protocol} {action}"
    );
    Change::script(namespace, script, &[&[device.as_str(), "pref 73"], marks].concat())
}

fn a_filter_drops_it(stage: &mut Stage) -> Option<Change> {
    filter(stage, "bpf da bytecode '1,6 0 0 2'", &[])
}

fn a_filter_redirects_it(stage: &mut Stage) -> Option<Change> {
    filter(stage, "u32 match u32 0 0 action mirred egress redirect dev lo", &["redirect"])
}

fn a_shaper_holds_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    Change::script(
        namespace,
        format!("tc qdisc replace dev {device} root tbf rate 80bit burst 100 limit 9000"),
        &["tbf", &device],
    )
}

fn a_device_has_too_small_an_mtu(stage: &mut Stage) -> Option<Change> {
    let script = "ip link set $LINK mtu 1280; for tool in iptables-nft ip6tables-nft; do $tool -I OUTPUT -p icmp -j DROP; done
        ip6tables-nft -I OUTPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP";
    Change::script("node", script, &["1280"]).filter(|_| stage.has_pod() && stage.target == Target::Api)
}

fn a_device_has_ipv6_off(stage: &mut Stage) -> Option<Change> {
    let device = stage.some_pod().map(|pod| stage.device(pod)).filter(|_| stage.variant.ipv6)?;
    Change::script("node", format!("sysctl -qw net.ipv6.conf.{device}.disable_ipv6=1"), &["disable_ipv6"])
}

fn a_veth_is_put_into_a_bridge(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod))?;
    Change::script(
        "node",
        format!("ip link add br-other up type bridge; ip link set {link} master br-other"),
        &[&link, "br-other"],
    )
}

fn a_device_never_asks_for_a_mac(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let ((namespace, device), family) = (stage.some_device(), if stage.variant.ipv6 { 6 } else { 4 });
    Change::script(
        namespace,
        format!("sysctl -qw net.ipv{family}.neigh.{device}.mcast_solicit=0"),
        &["mcast_solicit"],
    )
}

fn a_pod_has_its_gateways_mac(stage: &mut Stage) -> Option<Change> {
    const GATEWAYS: &str = "02:00:00:00:0c:01";
    Change::script(stage.some_pod()?, format!("ip link set eth0 address {GATEWAYS}"), &[GATEWAYS])
        .filter(|_| stage.is_bridged())
}

fn two_pods_have_one_mac(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let script = format!("for pod in pod server; do ip -n $pod link set eth0 address {WRONG_MAC}; done");
    Change::script("node", script, &[WRONG_MAC]).filter(|_| stage.is_local && stage.is_bridged())
}

fn a_pods_mac_has_changed(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = false;
    Change::script("server", format!("ip link set eth0 address {WRONG_MAC}"), &[WRONG_MAC])
        .filter(|_| stage.is_local && stage.is_bridged())
}

fn a_bridge_port_is_locked(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod)).filter(|_| stage.is_bridged())?;
    let script = format!(
        "bridge link set dev {link} locked on learning off; ip link set {link} type bridge_slave fdb_flush"
    );
    Change::script("node", script, &[&link, "locked"])
}

fn a_bridge_port_gets_no_floods(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let script = "bridge link set dev veth-server flood off mcast_flood off bcast_flood off";
    Change::script("node", script, &["veth-server", "flood"]).filter(|_| stage.is_bridged() && stage.is_local)
}

fn the_uplink_is_put_into_a_bridge(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    Change::script("node", "ip link add br-lan up type bridge; ip link set ens5 master br-lan", &["br-lan"])
        .filter(|_| !stage.is_local)
}

fn the_uplinks_cable_is_pulled(stage: &mut Stage) -> Option<Change> {
    Change::script("vpc", "ip link set up0 down", &["ens5", "carrier"]).filter(|_| !stage.is_local)
}

fn the_node_has_learnt_a_wrong_mac(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = false;
    let pod = stage.some_pod()?;
    let script = format!(
        "ip neigh replace {} lladdr {WRONG_MAC} dev {} nud reachable",
        stage.address(pod),
        stage.device(pod)
    );
    Change::script("node", script, &[WRONG_MAC])
}

fn the_bridge_runs_stp(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod)).filter(|_| stage.is_bridged())?;
    let script = format!(
        "ip link set cni0 type bridge stp_state 1; ip link set {link} nomaster; ip link set {link} master cni0"
    );
    Change::script("node", script, &[&link, "listening|learning|blocking"])
}

fn a_classs_queue_takes_nothing(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let script = format!(
        "tc qdisc replace dev {device} root handle 1: htb default 1; tc class add dev {device} parent 1: classid 1:1 htb rate 1gbit
        tc qdisc add dev {device} parent 1:1 pfifo limit 0"
    );
    Change::script(namespace, script, &["pfifo limit 0", &device])
}

fn a_filter_redirects_it_to_a_device_that_is_down(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let script = format!(
        "ip link add tap9 type bridge; tc qdisc add dev {device} ingress
        tc filter add dev {device} ingress protocol all u32 match u32 0 0 action mirred egress redirect dev tap9"
    );
    Change::script(namespace, script, &["tap9", &device])
}

fn the_bridge_hides_replies_from_conntrack(stage: &mut Stage) -> Option<Change> {
    let key = format!("net.bridge.bridge-nf-call-{}tables", if stage.variant.ipv6 { "ip6" } else { "ip" });
    Change::script("node", format!("sysctl -qw {key}=0"), &[&key])
        .filter(|_| stage.is_bridged() && stage.is_local && stage.is_service())
}

fn a_pod_pins_the_broadcast_mac(stage: &mut Stage) -> Option<Change> {
    let script = "ip neigh replace $POD_GATEWAY lladdr ff:ff:ff:ff:ff:ff dev eth0 nud permanent";
    Change::script(stage.some_pod()?, script, &["ff:ff:ff:ff:ff:ff"])
}

fn a_macvlan_takes_all_that_the_uplink_receives(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    Change::script("node", "ip link add mv9 link ens5 up type macvlan mode passthru", &["mv9"])
        .filter(|_| !stage.is_local)
}

fn a_pod_has_ipv6_off(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod()?, "sysctl -qw net.ipv6.conf.all.disable_ipv6=1", &["disable_ipv6"])
        .filter(|_| stage.variant.ipv6)
}

fn a_pods_device_has_a_tiny_mtu(stage: &mut Stage) -> Option<Change> {
    // A server that loses its IPv6 address to this leaves no sign of which port on a bridge it was.
    let pod = stage.some_pod().filter(|pod| *pod == "pod" || !(stage.is_bridged() && stage.variant.ipv6))?;
    Change::script(
        pod,
        format!("ip link set eth0 mtu {}", if stage.variant.ipv6 { 1200 } else { 68 }),
        &["mtu of 68|mtu of 1200"],
    )
}

fn a_filter_sends_it_back(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let script = format!(
        "tc qdisc add dev {device} clsact
        tc filter add dev {device} ingress pref 74 protocol all u32 match u32 0 0 action mirred egress redirect dev {device}"
    );
    Change::script(namespace, script, &[&device, "pref 74"])
}

fn the_bridge_has_another_mac_now(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = false;
    Change::script("node", format!("ip link set cni0 address {WRONG_MAC}"), &["02:00:00:00:0c:01"])
        .filter(|_| stage.is_bridged())
}

fn a_veth_has_left_its_bridge(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod)).filter(|_| stage.is_bridged())?;
    Change::script("node", format!("ip link set {link} nomaster"), &[&link, "no port"])
}

fn the_node_pins_another_pods_mac(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip neigh replace {} dev cni0 nud permanent lladdr $(ip -n pod -br link show eth0 | awk '{{ print $3 }}')",
        stage.address("server")
    );
    Change::script("node", script, &["permanent"])
        .filter(|_| stage.is_bridged() && stage.is_local && stage.is_service())
}

fn the_bridge_filters_arp_by_its_routes(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    let script = "sysctl -qw net.ipv4.conf.cni0.arp_filter=1; ip route add $POD dev ens5";
    Change::script("node", script, &["arp_filter|dev ens5"])
        .filter(|_| stage.is_bridged() && !stage.variant.ipv6)
}

fn a_filter_passes_it_to_a_shaper_that_takes_nothing(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let script = format!(
        "ip link add ifb9 up type ifb; tc qdisc add dev ifb9 root pfifo limit 0; tc qdisc add dev {device} ingress
        tc filter add dev {device} ingress protocol all u32 match u32 0 0 action mirred egress redirect dev ifb9"
    );
    Change::script(namespace, script, &["ifb9", "pfifo"])
}

fn a_shapers_bucket_is_smaller_than_any_packet(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    Change::script(
        namespace,
        format!("tc qdisc replace dev {device} root tbf rate 1mbit burst 20 limit 9000"),
        &["tbf", &device],
    )
}

fn the_bridges_own_queue_takes_nothing(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "tc qdisc replace dev cni0 root pfifo limit 0", &["cni0", "pfifo"])
        .filter(|_| stage.is_bridged())
}

fn a_veth_is_renamed(stage: &mut Stage) -> Option<Change> {
    let link = stage.some_pod().map(|pod| stage.link(pod)).filter(|_| !stage.is_bridged())?;
    let script = format!("ip link set {link} down; ip link set {link} name other9; ip link set other9 up");
    Change::script("node", script, &["other9", "route"])
}

fn a_filter_of_a_shared_block_drops_it(stage: &mut Stage) -> Option<Change> {
    let (namespace, device) = stage.some_device();
    let script = format!(
        "tc qdisc add dev {device} ingress_block 9 clsact; tc filter add block 9 pref 75 bpf da bytecode '1,6 0 0 2'"
    );
    Change::script(namespace, script, &[&device, "pref 75"])
}
