//! Mutations of the route look-up that use its rarer features.

use std::net::IpAddr;

use super::{
    Change, Edit, Stage, mutations,
    sockets::{Flaw, flawed},
};
use crate::lab::Target;

mutations!(
    a_route_for_one_source_discards_it,
    a_route_takes_the_server_for_a_multicast_group,
    a_nexthop_group_has_only_dead_gateways,
    a_route_for_one_tos_discards_it,
    an_address_has_the_server_as_its_peer,
    a_pods_second_network_takes_the_range,
    a_pods_route_to_the_client_has_a_dead_gateway_on_link,
    a_route_takes_the_server_for_an_anycast_address,
    a_policy_rule_suppresses_a_group_of_devices,
    ipv6_has_an_mtu_of_its_own,
    a_clients_own_mark_picks_a_table_that_discards,
    a_tunnels_peer_is_dead,
    a_tunnels_peer_is_routed_into_the_tunnel,
    a_route_leads_into_a_macvlan_of_an_idle_bridge,
    a_route_takes_a_far_server_for_a_neighbour_of_a_pod,
    a_pods_own_table_is_empty,
    the_route_to_a_pod_has_a_dead_gateway,
    the_route_to_the_server_leads_back_to_the_client,
    the_servers_mark_picks_a_table_that_discards,
    a_pods_gateway_is_a_link_local_address_of_nobody,
    a_pod_prohibits_the_services_range,
    forwarding_is_off_for_the_servers_replies,
    the_containers_subnet_covers_the_services,
);

fn a_route_for_one_source_discards_it(stage: &mut Stage) -> Option<Change> {
    let script = format!("ip route add prohibit {} from $POD", stage.server.ip());
    Change::script("node", script, &["prohibit", &format!("from {}", stage.address("pod"))])
        .filter(|_| stage.variant.ipv6 && stage.has_pod())
}

fn a_route_takes_the_server_for_a_multicast_group(stage: &mut Stage) -> Option<Change> {
    let route = format!("multicast {}", stage.server.ip());
    Change::script("node", format!("ip route replace {route} dev ens5"), &[&route])
        .filter(|_| !stage.variant.ipv6)
}

fn a_nexthop_group_has_only_dead_gateways(stage: &mut Stage) -> Option<Change> {
    let (first, second) = (stage.nobody(), stage.at.vpc(97));
    let script = format!(
        "ip nexthop add id 1 via {first} dev ens5; ip nexthop add id 2 via {second} dev ens5; ip nexthop add id 3 group 1/2
        ip route replace {} nhid 3",
        stage.server.ip()
    );
    Change::script("node", script, &[&format!("via {first}|via {second}")])
}

fn a_route_for_one_tos_discards_it(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip route add prohibit {} tos 0x10; iptables-nft -t mangle -I PREROUTING -j TOS --set-tos 0x10",
        stage.server.ip()
    );
    Change::script("node", script, &["prohibit", "tos 0x10"])
        .filter(|_| stage.has_pod() && !stage.variant.ipv6)
}

fn an_address_has_the_server_as_its_peer(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip link add ppp9 up type bridge; ip address add {} peer {} dev ppp9",
        stage.at.vpc(230),
        stage.server.ip()
    );
    Change::script("node", script, &["ppp9"]).filter(|_| !stage.is_local)
}

fn a_pods_second_network_takes_the_range(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip link add net1 up type veth peer name net2; ip link set net2 up; ip address add {}/$POD_BITS dev net1",
        stage.at.service(77)
    );
    Change::script("pod", script, &["net1"]).filter(|_| stage.has_pod() && stage.is_service())
}

fn a_pods_route_to_the_client_has_a_dead_gateway_on_link(stage: &mut Stage) -> Option<Change> {
    let gateway = stage.at.pod(99);
    Change::script(
        "server",
        format!("ip route add $POD via {gateway} dev eth0 onlink"),
        &[&format!("via {gateway}")],
    )
    .filter(|_| stage.is_local)
}

fn a_route_takes_the_server_for_an_anycast_address(stage: &mut Stage) -> Option<Change> {
    let route = format!("anycast {}", stage.server.ip());
    Change::script("node", format!("ip route add {route} dev ens5"), &[&route]).filter(|_| !stage.is_local)
}

fn a_policy_rule_suppresses_a_group_of_devices(stage: &mut Stage) -> Option<Change> {
    let script = "$IP rule add pref 77 lookup main suppress_ifgroup 0; $IP rule del pref 32766";
    Change::script(stage.some_pod()?, script, &["suppress_ifgroup"])
}

fn ipv6_has_an_mtu_of_its_own(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "sysctl -qw net.ipv6.conf.{}.mtu=1280; ip6tables-nft -I OUTPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP",
        stage.device("pod")
    );
    Change::script("node", script, &["1280"])
        .filter(|_| stage.has_pod() && stage.variant.ipv6 && stage.target == Target::Api)
}

fn a_clients_own_mark_picks_a_table_that_discards(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "$IP route add unreachable default table 78; $IP rule add pref 78 fwmark 0x78 lookup 78
        nft 'add table inet extra; add chain inet extra own {{ type route hook output priority -150; }}
            add rule inet extra own meta l4proto {} meta mark set 0x78 comment \"{}\"'",
        stage.protocol(),
        stage.tag
    );
    Change::script(stage.client(), script, &["unreachable", &stage.tag])
}

fn into_a_tunnel(stage: &Stage, remote: IpAddr, more: &str, marks: &[&str]) -> Option<Change> {
    let server = stage.server.ip();
    let script = format!(
        "ip link add vx9 up type vxlan id 9 dstport 4789 remote {remote}; ip route replace {server} dev vx9
        ip neigh add {server} lladdr 02:00:00:00:0f:02 dev vx9; {more}"
    );
    Change::script("node", script, marks).filter(|_| !stage.is_local)
}

fn a_tunnels_peer_is_dead(stage: &mut Stage) -> Option<Change> {
    into_a_tunnel(stage, stage.nobody(), "", &["4789"])
}

fn a_tunnels_peer_is_routed_into_the_tunnel(stage: &mut Stage) -> Option<Change> {
    into_a_tunnel(stage, stage.nobody(), &format!("ip route add {} dev vx9", stage.nobody()), &["vx9"])
}

fn a_route_leads_into_a_macvlan_of_an_idle_bridge(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip link add br9 up type bridge; ip link add mv9 link br9 up type macvlan; ip route replace {} dev mv9",
        stage.server.ip()
    );
    Change::script("node", script, &["dev mv9"])
}

fn a_route_takes_a_far_server_for_a_neighbour_of_a_pod(stage: &mut Stage) -> Option<Change> {
    let script = format!("ip route add {} dev $LINK scope host", stage.server.ip());
    Change::script("node", script, &[&format!("dev {}", stage.link("pod"))])
        .filter(|_| stage.has_pod() && !stage.is_local && !stage.is_bridged())
}

fn a_pods_own_table_is_empty(stage: &mut Stage) -> Option<Change> {
    let script = "$IP rule add pref 79 from $POD lookup 79; $IP rule add pref 80 from $POD unreachable";
    Change::script("node", script, &["80:"]).filter(|_| stage.has_pod() && stage.is_routed())
}

fn the_route_to_a_pod_has_a_dead_gateway(stage: &mut Stage) -> Option<Change> {
    let (pod, gateway) = (stage.some_pod().filter(|_| stage.is_routed())?, stage.at.pod(99));
    let script =
        format!("ip route replace {} via {gateway} dev {} onlink", stage.address(pod), stage.device(pod));
    Change::script("node", script, &[&format!("via {gateway}")])
}

fn the_route_to_the_server_leads_back_to_the_client(stage: &mut Stage) -> Option<Change> {
    let script =
        format!("ip route replace {} via $POD dev {} onlink", stage.server.ip(), stage.device("pod"));
    Change::script("node", script, &[&format!("via {}", stage.address("pod"))])
        .filter(|_| stage.client() == "pod" && !stage.is_local)
}

fn the_servers_mark_picks_a_table_that_discards(stage: &mut Stage) -> Option<Change> {
    let mut change = flawed(stage, Flaw::Marked(0x83), &["blackhole", "fwmark"])?;
    let script = "$IP route add blackhole default table 83; $IP rule add pref 83 fwmark 0x83 lookup 83";
    change.edits.insert(0, Edit::Script("server", script.to_owned()));
    Some(change)
}

fn a_pods_gateway_is_a_link_local_address_of_nobody(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod()?, "ip -6 route replace default via fe80::99 dev eth0", &["fe80::99"])
        .filter(|_| stage.variant.ipv6 && stage.is_routed())
}

fn a_pod_prohibits_the_services_range(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.client(), "ip route add prohibit $SERVICE_RANGE/$POD_BITS", &["prohibit"])
        .filter(|_| stage.is_service())
}

fn forwarding_is_off_for_the_servers_replies(stage: &mut Stage) -> Option<Change> {
    const KEY: &str = "net.ipv4.conf.eni-server.forwarding";
    Change::script("node", format!("sysctl -qw {KEY}=0"), &[KEY])
        .filter(|_| stage.has_pod() && stage.is_local && !stage.is_bridged() && !stage.variant.ipv6)
}

fn the_containers_subnet_covers_the_services(stage: &mut Stage) -> Option<Change> {
    let script = format!("ip address add {}/$POD_BITS dev docker0", stage.at.service(77));
    Change::script("pod", script, &["dev docker0"])
        .filter(|_| stage.client() == "pod-inner" && stage.is_service())
}
