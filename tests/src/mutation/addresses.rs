//! Mutations of addresses, and of the sockets that are bound to them.

use std::net::SocketAddr;

use super::{
    Change, Edit, Stage, mutations,
    sockets::{Flaw, flawed},
};
use crate::lab::Wiring;

mutations!(
    a_pods_address_is_deprecated,
    the_server_demands_an_md5_signature,
    a_newer_pod_has_the_servers_address,
    a_pods_address_has_the_scope_host,
    the_uplinks_address_has_the_scope_link,
    a_pods_local_route_is_gone,
    a_pod_has_the_nodes_address_too,
    the_uplink_has_ipv6_off,
    a_pods_lease_has_run_out,
    the_server_listens_on_its_second_address,
);

fn a_pods_address_is_deprecated(stage: &mut Stage) -> Option<Change> {
    let other = stage.at.vpc(230).to_string();
    let script = format!(
        "ip address add {other} dev eth0
        ip address change $(ip -o address show dev eth0 to $POD | awk '{{ print $4 }}') dev eth0 preferred_lft 0"
    );
    Change::script("pod", script, &[&other, "deprecated"]).filter(|_| stage.variant.ipv6 && stage.has_pod())
}

fn the_server_demands_an_md5_signature(stage: &mut Stage) -> Option<Change> {
    let client = if stage.has_pod() { stage.address("pod") } else { stage.at.node };
    flawed(stage, Flaw::SignedBy(client), &["md5"]).filter(|_| !stage.is_udp())
}

fn a_newer_pod_has_the_servers_address(stage: &mut Stage) -> Option<Change> {
    let server = stage.server.ip();
    let script = format!(
        "ip netns add twin; ip link add eni-twin up address 02:00:00:00:0c:02 type veth peer name eth0 netns twin
        ip -n twin link set eth0 up; ip -n twin address add {server} dev eth0 $([ $ONE = 32 ] || echo nodad); ip -n twin route add $POD_GATEWAY dev eth0
        ip -n twin route add default via $POD_GATEWAY; ip -n twin neigh add $POD_GATEWAY lladdr 02:00:00:00:0c:02 dev eth0
        ip route replace {server} dev eni-twin; sleep 2");
    Change::script("node", script, &["eni-twin"]).filter(|_| stage.is_local && !stage.is_bridged())
}

fn a_pods_address_has_the_scope_host(stage: &mut Stage) -> Option<Change> {
    let script = "gateway=$(ip neigh show $POD_GATEWAY | awk '{ print $5 }'); ip address del $POD/32 dev eth0; ip address add $POD dev eth0 scope host
        ip route add $POD_GATEWAY dev eth0; ip route add default via $POD_GATEWAY; ip neigh replace $POD_GATEWAY lladdr $gateway dev eth0";
    Change::script("pod", script, &["scope|no usable address"])
        .filter(|_| stage.variant.wiring == Wiring::Routed && !stage.variant.ipv6)
}

fn the_uplinks_address_has_the_scope_link(stage: &mut Stage) -> Option<Change> {
    let script = "ip address del $NODE/$VPC_BITS dev ens5; ip address add $NODE/$VPC_BITS dev ens5 scope link; ip route add default via $GATEWAY";
    Change::script("node", script, &["ens5", "address"])
        .filter(|_| stage.variant.wiring == Wiring::Routed && !stage.is_local && !stage.variant.ipv6)
}

fn a_pods_local_route_is_gone(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod()?;
    Change::script(
        pod,
        format!("ip route del local {} dev eth0 table local", stage.address(pod)),
        &["table `local` has no route|no usable address"],
    )
}

fn a_pod_has_the_nodes_address_too(stage: &mut Stage) -> Option<Change> {
    Change::script("server", "ip address add $NODE dev lo", &["of lo|dev lo|on lo"])
        .filter(|_| stage.is_local && !stage.has_pod() && !stage.is_bridged())
}

fn the_uplink_has_ipv6_off(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "sysctl -qw net.ipv6.conf.ens5.disable_ipv6=1", &["disable_ipv6"])
        .filter(|_| stage.variant.ipv6 && !stage.is_local)
}

fn a_pods_lease_has_run_out(stage: &mut Stage) -> Option<Change> {
    let script = "ip address change $(ip -o address show dev eth0 to $POD | awk '{ print $4 }') dev eth0 valid_lft 1 preferred_lft 1; sleep 2.5";
    Change::script("pod", script, &["no address|no usable address"]).filter(|_| stage.client() == "pod")
}

fn the_server_listens_on_its_second_address(stage: &mut Stage) -> Option<Change> {
    let other = SocketAddr::new(stage.at.pod(91), stage.server.port());
    let mut change = flawed(stage, Flaw::At(other), &[&other.to_string()])?;
    change
        .edits
        .insert(0, Edit::Script("server", format!("ip address add {} dev lo; sleep 0.1", other.ip())));
    Some(change)
}
