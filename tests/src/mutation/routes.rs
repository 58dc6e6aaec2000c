//! Mutations of addresses, routes, policy rules and IPsec policies.

use super::{Change, Edit, Stage, mutations};
use crate::lab::{
    Target,
    rules::{Rule, family},
};

mutations!(
    a_pod_has_no_default_route,
    the_node_has_no_route_to_a_pod,
    a_route_discards_the_servers_address,
    a_route_has_a_gateway_that_is_not_there,
    a_route_points_to_loopback,
    a_policy_rule_refuses_the_port,
    the_node_has_the_servers_address_too,
    forwarding_is_off,
    a_pod_sends_with_too_low_a_ttl,
    an_ipsec_policy_blocks_it,
    a_route_sets_a_hop_limit,
    a_throw_route_ends_the_search,
    a_mark_picks_a_table_that_discards,
    a_rule_picks_a_table_with_a_dead_gateway,
    the_main_table_is_never_asked,
    a_local_route_takes_the_servers_address,
    a_nexthop_object_discards_it,
    a_route_gives_a_source_that_nobody_routes,
    a_pod_has_lost_its_address,
    the_server_discards_its_way_back,
    an_ipsec_policy_demands_keys_that_are_not_there,
    the_route_to_one_pod_leads_to_the_other,
    the_uplink_has_lost_its_address,
    a_pods_default_route_points_to_loopback,
    a_policy_rule_jumps_past_the_main_table,
    a_policy_rule_refuses_the_clients_user,
    a_policy_rule_suppresses_the_route,
    the_server_expects_its_client_by_another_device,
    an_ipsec_policy_refuses_what_comes_in,
    ipsec_blocks_by_default,
    a_pod_takes_the_server_for_its_neighbour,
    the_local_table_is_never_asked,
    a_vpn_whose_daemon_has_died_takes_it,
    an_idle_bridge_has_the_servers_subnet,
    a_policy_rule_discards_the_clients_ports,
    a_rule_sets_a_tos_that_picks_a_table,
    a_route_leads_into_a_tunnel_without_a_peer,
    a_pod_has_too_short_a_prefix,
    the_server_has_another_address_now,
    the_server_has_its_clients_address_too,
    every_hop_of_a_multipath_route_is_dead,
    a_route_takes_the_server_for_a_broadcast_address,
    a_route_has_a_gateway_of_the_other_family,
    a_policy_rule_refuses_what_comes_in_by_the_uplink,
    a_pods_gateway_is_the_other_pod,
    a_pods_address_is_still_tentative,
    a_route_has_too_small_an_mtu,
    a_wrong_prefix_makes_the_server_a_broadcast_address,
    a_route_of_a_lower_metric_wins,
    an_inverted_policy_rule_discards_it,
    a_policy_rule_sends_replies_out_of_the_uplink,
    the_servers_mark_makes_its_client_local,
    the_server_demands_ipsec,
    the_node_has_a_pods_address_too,
    the_servers_route_back_has_a_hop_limit,
);

fn a_pod_has_no_default_route(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod()?, "$IP route del default", &["no route"])
}

fn the_node_has_no_route_to_a_pod(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod().filter(|_| stage.is_routed())?;
    let prefix =
        if stage.is_bridged() { "$POD_RANGE/$POD_BITS".to_owned() } else { stage.address(pod).to_string() };
    Change::script("node", format!("ip route del {prefix}"), &["route", &stage.address(pod).to_string()])
}

fn a_route_discards_the_servers_address(stage: &mut Stage) -> Option<Change> {
    let kind = stage.pick(&["blackhole", "unreachable", "prohibit"]);
    Change::script("node", format!("ip route replace {kind} {}", stage.server.ip()), &[kind])
}

fn a_route_has_a_gateway_that_is_not_there(stage: &mut Stage) -> Option<Change> {
    let gateway = stage.nobody().to_string();
    Change::script(
        "node",
        format!("ip route replace {} via {gateway}", stage.server.ip()),
        &[&format!("via {gateway}")],
    )
}

fn a_route_points_to_loopback(stage: &mut Stage) -> Option<Change> {
    Change::script("node", format!("ip route replace {} dev lo", stage.server.ip()), &["dev lo"])
}

fn a_policy_rule_refuses_the_port(stage: &mut Stage) -> Option<Change> {
    let (protocol, port) = (stage.protocol(), stage.server.port());
    Change::script(
        "node",
        format!("$IP rule add pref 731 ipproto {protocol} dport {port} unreachable"),
        &["731"],
    )
}

fn the_node_has_the_servers_address_too(stage: &mut Stage) -> Option<Change> {
    Change::script("node", format!("ip address add {} dev lo", stage.server.ip()), &["on lo|dev lo"])
}

fn forwarding_is_off(stage: &mut Stage) -> Option<Change> {
    let device = if stage.variant.ipv6 {
        "all".to_owned()
    } else {
        stage.pick(&[stage.device("pod"), "ens5".to_owned()])
    };
    let key = format!("net.ipv{}.conf.{device}.forwarding", if stage.variant.ipv6 { 6 } else { 4 });
    Change::script("node", format!("sysctl -qw {key}=0"), &[&key]).filter(|_| stage.has_pod())
}

fn a_pod_sends_with_too_low_a_ttl(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod().map(|pod| if pod == "pod" { stage.client() } else { pod })?;
    let key = if stage.variant.ipv6 { "net.ipv6.conf.eth0.hop_limit" } else { "net.ipv4.ip_default_ttl" };
    Change::script(pod, format!("sysctl -qw {key}=1"), &[key])
}

fn an_ipsec_policy_blocks_it(stage: &mut Stage) -> Option<Change> {
    Change::script(
        stage.client(),
        format!("ip xfrm policy add dst {} dir out action block", stage.asked.ip()),
        &["ipsec"],
    )
}

fn a_route_sets_a_hop_limit(stage: &mut Stage) -> Option<Change> {
    let script = "$IP route change $($IP route show default | cut -d' ' -f1-5) hoplimit 1";
    Change::script(stage.client(), script, &["hoplimit"]).filter(|_| stage.has_pod())
}

fn a_throw_route_ends_the_search(stage: &mut Stage) -> Option<Change> {
    Change::script("node", format!("ip route replace throw {}", stage.server.ip()), &["throw"])
}

fn a_mark_picks_a_table_that_discards(stage: &mut Stage) -> Option<Change> {
    let script = "$IP route add blackhole default table 61; $IP rule add pref 61 fwmark 0x61 lookup 61";
    let mut change =
        Change::script("node", script, &["blackhole", "fwmark", &stage.tag]).filter(|_| stage.has_pod())?;
    let rule = Rule::new("mangle", "prerouting")
        .to(stage.asked)
        .with("-j MARK --set-mark 0x61", "meta mark set 0x61");
    change.edits.push(Edit::Rule("node", rule.comment(&stage.tag)));
    Some(change)
}

fn a_rule_picks_a_table_with_a_dead_gateway(stage: &mut Stage) -> Option<Change> {
    let (gateway, input) =
        (stage.nobody(), if stage.has_pod() { stage.device("pod") } else { "lo".to_owned() });
    let script =
        format!("ip route add default via {gateway} table 62; $IP rule add pref 62 iif {input} lookup 62");
    Change::script("node", script, &[&format!("via {gateway}"), "lookup 62|table 62"])
}

fn the_main_table_is_never_asked(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod().unwrap_or("node"), "$IP rule del pref 32766", &["rule", "main"])
}

fn a_local_route_takes_the_servers_address(stage: &mut Stage) -> Option<Change> {
    let server = stage.server.ip();
    Change::script("node", format!("ip route add local {server} dev lo"), &[&format!("local {server}")])
}

fn a_nexthop_object_discards_it(stage: &mut Stage) -> Option<Change> {
    let script = format!("$IP nexthop add id 7 blackhole; ip route replace {} nhid 7", stage.server.ip());
    Change::script("node", script, &["blackhole"])
}

fn a_route_gives_a_source_that_nobody_routes(stage: &mut Stage) -> Option<Change> {
    let source = stage.at.vpc(230).to_string();
    let script = format!(
        "ip address add {source} dev lo; ip route replace {0} $(ip route get {0} | grep -o 'via [^ ]*\\|dev [^ ]*') src {source}",
        stage.asked.ip()
    );
    Change::script(stage.client(), script, &[&format!("src {source}")])
        .filter(|_| stage.client() != "pod-inner")
}

fn a_pod_has_lost_its_address(stage: &mut Stage) -> Option<Change> {
    Change::script(
        stage.some_pod()?,
        "$IP address flush dev eth0 scope global",
        &["no address|no usable address|no device|no pod or device"],
    )
}

fn the_server_discards_its_way_back(stage: &mut Stage) -> Option<Change> {
    Change::script("server", "ip route add blackhole $POD", &["blackhole"]).filter(|_| stage.is_local)
}

fn an_ipsec_policy_demands_keys_that_are_not_there(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip xfrm policy add dst {} dir out tmpl src $NODE dst $GATEWAY proto esp mode tunnel",
        stage.server.ip()
    );
    Change::script("node", script, &["ipsec"])
}

fn the_route_to_one_pod_leads_to_the_other(stage: &mut Stage) -> Option<Change> {
    let (lost, other) = stage.pick(&[("pod", "server"), ("server", "pod")]);
    let route = format!("{} dev {}", stage.address(lost), stage.link(other));
    Change::script("node", format!("ip route replace {route}"), &[&route])
        .filter(|_| stage.is_local && stage.has_pod() && !stage.is_bridged())
}

fn the_uplink_has_lost_its_address(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip address del $NODE/$VPC_BITS dev ens5", &["ens5", "address"])
        .filter(|_| !stage.is_local)
}

fn a_pods_default_route_points_to_loopback(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod()?, "$IP route replace default dev lo", &["default dev lo"])
}

fn a_policy_rule_jumps_past_the_main_table(stage: &mut Stage) -> Option<Change> {
    let script = "$IP rule add pref 40000 lookup 63; $IP rule add pref 63 goto 40000";
    Change::script(stage.some_pod().unwrap_or("node"), script, &["goto 40000"])
}

fn a_policy_rule_refuses_the_clients_user(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.client(), "$IP rule add pref 64 uidrange 0-0 prohibit", &["uidrange"])
}

fn a_policy_rule_suppresses_the_route(stage: &mut Stage) -> Option<Change> {
    let script = "$IP rule add pref 65 lookup main suppress_prefixlength 0; $IP rule del pref 32766";
    Change::script(stage.some_pod()?, script, &["suppress_prefixlength"])
}

fn the_server_expects_its_client_by_another_device(stage: &mut Stage) -> Option<Change> {
    let script = "ip link add side up type bridge; ip route add $POD dev side";
    Change::script("server", script, &["dev side"]).filter(|_| stage.is_local)
}

fn an_ipsec_policy_refuses_what_comes_in(stage: &mut Stage) -> Option<Change> {
    let direction = if stage.has_pod() { "fwd" } else { "in" };
    Change::script(
        "node",
        format!("ip xfrm policy add src {} dir {direction} action block", stage.server.ip()),
        &["ipsec"],
    )
}

fn ipsec_blocks_by_default(stage: &mut Stage) -> Option<Change> {
    let direction = stage.pick(&["in", "out"]);
    Change::script(stage.client(), format!("ip xfrm policy setdefault {direction} block"), &["ipsec"])
}

fn a_pod_takes_the_server_for_its_neighbour(stage: &mut Stage) -> Option<Change> {
    let route = format!("{} dev eth0", stage.asked.ip());
    Change::script(stage.client(), format!("ip route add {route}"), &[&route]).filter(|_| stage.has_pod())
}

fn the_local_table_is_never_asked(stage: &mut Stage) -> Option<Change> {
    Change::script(stage.some_pod().unwrap_or("node"), "$IP rule del pref 0", &["table local|local table"])
}

fn a_vpn_whose_daemon_has_died_takes_it(stage: &mut Stage) -> Option<Change> {
    let script = "ip tuntap add tun9 mode tun; ip link set tun9 up; $IP route add default dev tun9 table 66
        $IP rule add pref 66 not fwmark 0x66 lookup 66; $IP rule add pref 65 lookup main suppress_prefixlength 0";
    Change::script(stage.pick(&["node", stage.client()]), script, &["tun9"])
}

fn an_idle_bridge_has_the_servers_subnet(stage: &mut Stage) -> Option<Change> {
    let near = stage.at.vpc(if stage.is_udp() { 52 } else { 22 });
    let script = format!(
        "ip link add docker9 up type bridge; ip address add {near}/{} dev docker9",
        if stage.variant.ipv6 { 125 } else { 29 }
    );
    Change::script("node", script, &["docker9"]).filter(|_| !stage.is_local && stage.target != Target::Imds)
}

fn a_policy_rule_discards_the_clients_ports(stage: &mut Stage) -> Option<Change> {
    let side = stage.pick(&["sport", "dport"]);
    Change::script("node", format!("$IP rule add pref 67 {side} 32768-60999 blackhole"), &["67:"])
}

fn a_rule_sets_a_tos_that_picks_a_table(stage: &mut Stage) -> Option<Change> {
    let script = "$IP route add unreachable default table 68; $IP rule add pref 68 tos 0x10 lookup 68";
    let mut change = Change::script("node", script, &["unreachable", "68"]).filter(|_| stage.has_pod())?;
    let nft = format!("{} dscp set 4", family(stage.at.node));
    change.edits.push(Edit::Rule(
        "node",
        Rule::new("mangle", "prerouting").to(stage.asked).with("-j DSCP --set-dscp 4", nft),
    ));
    Some(change)
}

fn a_route_leads_into_a_tunnel_without_a_peer(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip link add vx9 up type vxlan id 9 dstport 4789; ip route replace {} dev vx9",
        stage.server.ip()
    );
    Change::script("node", script, &["dev vx9"])
}

fn a_pod_has_too_short_a_prefix(stage: &mut Stage) -> Option<Change> {
    let (length, prefix) = if stage.variant.ipv6 { (32, "2001:db8::/32") } else { (4, "192.0.0.0/4") };
    Change::script("pod", format!("ip address add {}/{length} dev eth0", stage.at.pod(70)), &[prefix])
        .filter(|_| stage.has_pod())
}

fn the_server_has_another_address_now(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip address add {} dev eth0; ip address del $(ip -o address show dev eth0 to {} | awk '{{ print $4 }}') dev eth0",
        stage.at.pod(90),
        stage.server.ip()
    );
    Change::script("server", script, &[&stage.server.ip().to_string(), "no device|no pod"])
        .filter(|_| stage.is_local)
}

fn the_server_has_its_clients_address_too(stage: &mut Stage) -> Option<Change> {
    Change::script("server", "ip address add $POD dev lo", &["of lo|dev lo"]).filter(|_| stage.is_local)
}

fn every_hop_of_a_multipath_route_is_dead(stage: &mut Stage) -> Option<Change> {
    let (first, second) = (stage.nobody(), stage.at.vpc(97));
    let script = format!("ip route replace {} nexthop via {first} nexthop via {second}", stage.server.ip());
    Change::script("node", script, &[&format!("via {first}|via {second}")])
}

fn a_route_takes_the_server_for_a_broadcast_address(stage: &mut Stage) -> Option<Change> {
    let route = format!("broadcast {}", stage.server.ip());
    Change::script("node", format!("ip route add {route} dev ens5"), &[&route])
        .filter(|_| !stage.variant.ipv6)
}

fn a_route_has_a_gateway_of_the_other_family(stage: &mut Stage) -> Option<Change> {
    let script = format!("ip route replace {} via inet6 fe80::99 dev ens5", stage.server.ip());
    Change::script("node", script, &["fe80::99"]).filter(|_| !stage.variant.ipv6)
}

fn a_policy_rule_refuses_what_comes_in_by_the_uplink(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "$IP rule add pref 69 iif ens5 prohibit", &["69:"])
        .filter(|_| stage.has_pod() && !stage.is_local)
}

fn a_pods_gateway_is_the_other_pod(stage: &mut Stage) -> Option<Change> {
    let route = format!("via {}", stage.address("server"));
    Change::script("pod", format!("$IP route replace default {route}"), &[&route])
        .filter(|_| stage.is_bridged() && stage.is_local && stage.is_service())
}

fn a_pods_address_is_still_tentative(stage: &mut Stage) -> Option<Change> {
    let pod = stage.some_pod().filter(|_| stage.variant.ipv6)?;
    let script = format!(
        "own=$(ip -o address show dev eth0 to {} | awk '{{ print $4 }}'); sysctl -qw net.ipv6.conf.eth0.accept_dad=1
        sysctl -qw net.ipv6.conf.eth0.dad_transmits=600; ip address del $own dev eth0; ip address add $own dev eth0",
        stage.address(pod)
    );
    Change::script(pod, script, &["tentative"])
}

fn a_route_has_too_small_an_mtu(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip route replace $POD dev {} mtu lock 1280; iptables-nft -I OUTPUT -p icmp -j DROP
        ip6tables-nft -I OUTPUT -p icmpv6 --icmpv6-type packet-too-big -j DROP",
        stage.device("pod")
    );
    Change::script("node", script, &["1280", "route"])
        .filter(|_| stage.has_pod() && stage.target == Target::Api)
}

fn a_wrong_prefix_makes_the_server_a_broadcast_address(stage: &mut Stage) -> Option<Change> {
    let (server, own) = (stage.server.ip(), stage.at.vpc(97));
    Change::script(
        "node",
        format!("ip address add {own}/32 broadcast {server} dev ens5"),
        &[&format!("broadcast {server}")],
    )
    .filter(|_| !stage.variant.ipv6)
}

fn a_route_of_a_lower_metric_wins(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "old=$($IP route show default | cut -d' ' -f1-5); $IP route del default; $IP route add $old metric 900
        $IP route add default via {} dev eth0 onlink metric 50",
        stage.at.pod(99)
    );
    Change::script(stage.some_pod()?, script, &["metric 50"])
}

fn an_inverted_policy_rule_discards_it(stage: &mut Stage) -> Option<Change> {
    let script = format!("$IP rule add pref 70 not to {} unreachable", stage.at.vpc(97));
    Change::script(stage.some_pod().unwrap_or("node"), script, &["70:", "not"])
}

fn a_policy_rule_sends_replies_out_of_the_uplink(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip route add default via $GATEWAY table 71; $IP rule add pref 71 from {} lookup 71",
        stage.server.ip()
    );
    Change::script("node", script, &["71"]).filter(|_| stage.has_pod() && stage.is_routed())
}

fn the_servers_mark_makes_its_client_local(stage: &mut Stage) -> Option<Change> {
    let script = "iptables-nft -t mangle -A PREROUTING -j MARK --set-mark 1; ip rule add fwmark 1 lookup 72
        ip route add local default dev lo table 72; sysctl -qw net.ipv4.conf.all.src_valid_mark=1";
    Change::script("server", script, &["src_valid_mark"]).filter(|_| stage.is_local && !stage.variant.ipv6)
}

fn the_server_demands_ipsec(stage: &mut Stage) -> Option<Change> {
    let script = format!("ip xfrm policy add dst {} dir in tmpl proto esp mode transport", stage.server.ip());
    Change::script("server", script, &["ipsec"]).filter(|_| stage.is_local)
}

fn the_node_has_a_pods_address_too(stage: &mut Stage) -> Option<Change> {
    let address = stage.some_pod().map(|pod| stage.address(pod)).filter(|_| stage.is_routed())?;
    Change::script("node", format!("ip address add {address} dev ens5"), &[&address.to_string(), "ens5"])
}

fn the_servers_route_back_has_a_hop_limit(stage: &mut Stage) -> Option<Change> {
    let script = "$IP route change $($IP route show default | cut -d' ' -f1-5) hoplimit 1";
    Change::script("server", script, &["hoplimit"]).filter(|_| stage.is_local && stage.has_pod())
}
