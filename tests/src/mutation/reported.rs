//! Mutations that rebuild public bug reports. Each must quote what its reporter found at last.

use super::{Change, Stage, mutations, netfilter::by_iptables};
use crate::lab::{
    Target, Variant, Wiring,
    rules::{Backend, family},
};

mutations!(
    the_reverse_path_check_ignores_a_vpns_mark,
    a_firewalls_own_reverse_path_check_meets_a_vpn,
    an_accept_skips_the_notrack_of_one_direction,
    a_dhcp_client_gives_a_veth_a_link_local_range,
    imds_is_asked_from_a_link_local_address,
    a_host_port_takes_every_request_to_its_number,
    a_metadata_proxy_leaves_its_rule_behind,
    a_pod_answers_arp_only_within_its_subnet,
    a_vpns_mark_has_the_kubelets_drop_bit,
    docker_guards_the_address_of_a_container,
    a_vpns_firewall_lets_no_container_out,
    the_kubelets_rule_has_lost_its_match,
    a_load_balancers_address_is_the_api_servers,
    a_host_port_takes_a_cluster_ip_that_is_local,
    a_distros_rpfilter_rule_drops_a_pods_packets,
    the_cni_removes_a_pods_ipv6_route,
    kube_proxys_ipset_has_the_nodes_own_address,
    a_vpn_in_the_servers_pod_takes_its_replies,
    a_security_agents_queue_loses_the_answers,
    kube_proxy_forwards_only_what_it_has_marked,
    a_connection_manager_routes_everything_into_a_veth,
    a_blocks_blackhole_covers_another_nodes_pod,
    bird_discards_the_services_range,
    a_proxys_tunnel_takes_all_that_is_forwarded,
    the_node_remembers_the_former_pod_of_an_address,
    a_vpn_rejects_all_other_dns,
    libvirt_rejects_what_leaves_its_bridge,
    a_kill_switch_in_the_pod_admits_only_its_vpn,
    cloud_init_routes_the_nodes_address_by_its_uplink,
    the_default_route_is_in_a_table_that_no_rule_asks,
    a_compose_network_overlaps_the_vpc,
    flannel_leaves_its_chain_empty,
    masquerading_picks_the_address_of_a_point_to_point_link,
    a_mark_sends_a_service_request_by_the_wrong_eni,
    multus_takes_the_route_to_the_services,
    multus_takes_the_servers_replies,
    an_init_container_meets_the_meshs_rules_before_its_proxy,
    dockers_policy_overrules_another_tables_accept,
    a_later_chain_accepts_only_what_was_translated,
    the_bridge_keeps_the_nodes_former_range,
    networkd_turns_forwarding_off_on_the_uplink,
    only_some_devices_forward,
    docker0_has_the_bridges_address,
    a_local_proxy_takes_every_containers_web_requests,
    a_published_port_53_hides_the_resolvers_rule,
    a_chaos_experiment_leaves_its_partition_in_the_pod,
    a_pods_block_of_the_metadata_address_takes_its_dns,
);

/// Everything goes into a tunnel, but for what has the mark 0x80000, and what is for the pod.
const VPN: &str = "ip link add vpn0 up type bridge; $IP route add default dev vpn0 table 52
    ip route add $POD dev $(ip route get $POD | grep -o 'dev [^ ]*' | cut -c5-) table 52
    $IP rule add pref 5210 fwmark 0x80000 lookup main; $IP rule add pref 5270 lookup 52
    $IPTABLES -t mangle -A PREROUTING -j CONNMARK --set-mark 0x80000
    $IPTABLES -t mangle -A PREROUTING -j CONNMARK --restore-mark";

fn leaves_from_a_pod(stage: &mut Stage) -> bool {
    stage.is_cold = false;
    stage.has_pod() && !stage.is_local
}

/// tailscale/tailscale, pull request 19537.
fn the_reverse_path_check_ignores_a_vpns_mark(stage: &mut Stage) -> Option<Change> {
    let script = format!("{VPN}; sysctl -qw net.ipv4.conf.all.rp_filter=1");
    Change::script("node", script, &["rp_filter", "src_valid_mark"])
        .filter(|_| leaves_from_a_pod(stage) && !stage.variant.ipv6)
}

/// firewalld/firewalld, issue 603.
fn a_firewalls_own_reverse_path_check_meets_a_vpn(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "{VPN}; nft 'add table inet wall; add chain inet wall early {{ type filter hook prerouting priority -290; }}
            add rule inet wall early meta l4proto icmpv6 accept
            add rule inet wall early fib saddr . iif oif missing drop comment \"{}\"'",
        stage.tag
    );
    Change::script("node", script, &[&stage.tag]).filter(|_| leaves_from_a_pod(stage) && stage.variant.ipv6)
}

/// kubernetes-sigs/node-local-dns, issue 13.
fn an_accept_skips_the_notrack_of_one_direction(stage: &mut Stage) -> Option<Change> {
    let (server, tag) = (stage.server.ip(), &stage.tag);
    let script = format!(
        "$IPTABLES -t raw -A PREROUTING -d {server} -j NOTRACK
        $IPTABLES -t raw -A PREROUTING -s {server} -j NOTRACK -m comment --comment {tag}
        $IPTABLES -A FORWARD -m conntrack --ctstate INVALID -j DROP
        $IPTABLES -t raw -I PREROUTING -d {server} -j ACCEPT -m comment --comment {tag}"
    );
    Change::script("node", script, &[tag])
        .filter(|_| stage.has_pod() && stage.is_local && !stage.is_service())
}

/// serokell/serokell.nix, pull request 42.
fn a_dhcp_client_gives_a_veth_a_link_local_range(stage: &mut Stage) -> Option<Change> {
    let script = format!("ip address add {}/25 dev $LINK", stage.at.service(177));
    Change::script("node", script, &[&stage.link("pod"), "203.0.113.128/25"])
        .filter(|_| stage.has_pod() && stage.target == Target::Imds && !stage.variant.ipv6)
}

/// coreos/ignition, issue 118.
fn imds_is_asked_from_a_link_local_address(stage: &mut Stage) -> Option<Change> {
    let own = stage.at.service(177).to_string();
    Change::script(
        "node",
        format!("ip address add {own}/25 dev ens5"),
        &[&own, "203.0.113.128/25", "remove that address"],
    )
    .filter(|_| !stage.has_pod() && stage.target == Target::Imds && !stage.variant.ipv6)
}

/// rancher/rke2, issue 7819.
fn a_host_port_takes_every_request_to_its_number(stage: &mut Stage) -> Option<Change> {
    let family = family(stage.at.node);
    let script = format!(
        "nft 'add table {family} cni_hostport; add chain {family} cni_hostport prerouting {{ type nat hook prerouting priority -101; }}
            add rule {family} cni_hostport prerouting tcp dport 443 dnat to {} comment \"{}\"'",
        stage.at.pod(40), stage.tag
    );
    Change::script("node", script, &[&stage.tag]).filter(|_| stage.has_pod() && stage.target == Target::Api)
}

/// jtblin/kube2iam, issue 370.
fn a_metadata_proxy_leaves_its_rule_behind(stage: &mut Stage) -> Option<Change> {
    let script =
        "iptables-legacy -t nat -A PREROUTING -d $IMDS -i eni+ -p tcp --dport 80 -j DNAT --to $NODE:8181";
    Change::script("node", script, &["8181", "rule"]).filter(|_| {
        stage.variant.wiring == Wiring::Routed && stage.target == Target::Imds && !stage.variant.ipv6
    })
}

/// harvester/harvester, issue 6316.
fn a_pod_answers_arp_only_within_its_subnet(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = true;
    Change::script(stage.some_pod()?, "sysctl -qw net.ipv4.conf.all.arp_ignore=2", &["arp_ignore"])
        .filter(|_| !stage.is_bridged() && !stage.variant.ipv6)
}

/// kubernetes/kubernetes, issue 113659.
fn a_vpns_mark_has_the_kubelets_drop_bit(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "$IPTABLES -N KUBE-FIREWALL; $IPTABLES -I OUTPUT -j KUBE-FIREWALL
        $IPTABLES -A KUBE-FIREWALL -m mark --mark 0x8000/0x8000 -j DROP -m comment --comment 'kubernetes firewall for dropping marked packets'
        $IPTABLES -t mangle -A OUTPUT -p {} -j MARK --set-mark 0xca6c -m comment --comment {}",
        stage.protocol(), stage.tag
    );
    Change::script("node", script, &["kube-firewall", &stage.tag]).filter(|_| !stage.has_pod())
}

/// moby/moby, issue 51015.
fn docker_guards_the_address_of_a_container(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "$IPTABLES -t raw -A PREROUTING -d {} ! -i {} -j DROP",
        stage.server.ip(),
        stage.link("server")
    );
    Change::script("node", script, &["rule", "raw", "prerouting"])
        .filter(|_| stage.has_pod() && stage.is_local && !stage.is_service() && !stage.is_bridged())
}

/// tailscale/tailscale, issue 12070.
fn a_vpns_firewall_lets_no_container_out(stage: &mut Stage) -> Option<Change> {
    let before = "$IPTABLES -N ts-forward; $IPTABLES -I FORWARD -j ts-forward; $IPTABLES -A ts-forward -m mark --mark 0x40000/0xff0000 -j ACCEPT";
    by_iptables(stage, before, "-A ts-forward -o ens5 -m conntrack ! --ctstate RELATED,ESTABLISHED -j DROP")
        .filter(|_| stage.has_pod() && !stage.is_local)
}

/// kubernetes/kubernetes, issue 114549.
fn the_kubelets_rule_has_lost_its_match(stage: &mut Stage) -> Option<Change> {
    let script = "$IPTABLES -N KUBE-FIREWALL; $IPTABLES -I OUTPUT -j KUBE-FIREWALL; $IPTABLES -I INPUT -j KUBE-FIREWALL
        $IPTABLES -A KUBE-FIREWALL -j DROP -m comment --comment 'kubernetes firewall for dropping marked packets'";
    Change::script("node", script, &["of kube-firewall"]).filter(|_| !stage.has_pod())
}

/// k3s-io/k3s, issue 5000.
fn a_load_balancers_address_is_the_api_servers(stage: &mut Stage) -> Option<Change> {
    Change::script(
        "node",
        "ip link add kube-ipvs0 type bridge; ip address add $SERVER dev kube-ipvs0",
        &["kube-ipvs0"],
    )
    .filter(|_| stage.target == Target::Api && !stage.variant.ipv6)
}

/// cloudnativelabs/kube-router, issue 612.
fn a_host_port_takes_a_cluster_ip_that_is_local(stage: &mut Stage) -> Option<Change> {
    let rule = format!(
        "-t nat -I PREROUTING -m addrtype --dst-type LOCAL -p tcp --dport 443 -j DNAT --to {}",
        stage.at.pod(40)
    );
    by_iptables(stage, "ip address add $API dev lo", &rule).filter(|_| {
        stage.has_pod() && stage.target == Target::Api && stage.variant.backend == Backend::IptablesNft
    })
}

/// rkt/rkt, issue 1931. The report does not say why the route back differed.
fn a_distros_rpfilter_rule_drops_a_pods_packets(stage: &mut Stage) -> Option<Change> {
    by_iptables(stage, "ip route del $POD", "-t raw -A PREROUTING -m rpfilter --invert -j DROP")
        .filter(|_| stage.has_pod() && !stage.is_bridged() && !stage.variant.ipv6)
}

/// projectcalico/calico, issue 2876.
fn the_cni_removes_a_pods_ipv6_route(stage: &mut Stage) -> Option<Change> {
    let server = stage.server.ip().to_string();
    Change::script("node", format!("ip route del {server}"), &["route", &server, "eni-server"])
        .filter(|_| stage.variant.ipv6 && stage.is_local && !stage.is_bridged())
}

/// k3s-io/k3s, issue 7183.
fn kube_proxys_ipset_has_the_nodes_own_address(stage: &mut Stage) -> Option<Change> {
    let script = "ipset create KUBE-IPVS-IPS hash:ip; ipset add KUBE-IPVS-IPS $SERVER; ip address add $SERVER dev lo
        iptables-nft -N KUBE-IPVS-FILTER; iptables-nft -I INPUT -j KUBE-IPVS-FILTER
        iptables-nft -A KUBE-IPVS-FILTER -m conntrack --ctstate NEW -m set --match-set KUBE-IPVS-IPS dst -j REJECT";
    Change::script("node", script, &["kube-ipvs-ips"])
        .filter(|_| stage.target == Target::Api && !stage.variant.ipv6)
}

/// tailscale/tailscale, issue 15815.
fn a_vpn_in_the_servers_pod_takes_its_replies(stage: &mut Stage) -> Option<Change> {
    let script = "ip tuntap add tailscale0 mode tun; ip link set tailscale0 up; $IP route add default dev tailscale0 table 52; $IP rule add pref 5270 lookup 52";
    Change::script("server", script, &["dev tailscale0", "5270"])
        .filter(|_| stage.is_local && !stage.is_udp())
}

/// kubernetes/dns, issue 648.
fn a_security_agents_queue_loses_the_answers(stage: &mut Stage) -> Option<Change> {
    by_iptables(stage, "", "-t mangle -I PREROUTING -p udp --sport 53 -j NFQUEUE --queue-num 2")
        .filter(|_| stage.is_udp())
}

/// kubernetes/kubernetes, issue 108718.
fn kube_proxy_forwards_only_what_it_has_marked(stage: &mut Stage) -> Option<Change> {
    let script = "$IPTABLES -N KUBE-FORWARD; $IPTABLES -A FORWARD -j KUBE-FORWARD; $IPTABLES -A KUBE-FORWARD -m mark --mark 0x4000/0x4000 -j ACCEPT
        $IPTABLES -A KUBE-FORWARD -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT; $IPTABLES -P FORWARD DROP";
    Change::script("node", script, &["policy of forward"])
        .filter(|_| stage.has_pod() && stage.is_local && !stage.is_service() && !stage.is_bridged())
}

/// moby/moby, issue 49653.
fn a_connection_manager_routes_everything_into_a_veth(stage: &mut Stage) -> Option<Change> {
    let script = "ip route del default; ip route add default via $GATEWAY metric 10; ip route add default dev $LINK scope link";
    Change::script("node", script, &[&format!("default dev {}", stage.link("pod"))])
        .filter(|_| stage.has_pod() && stage.target == Target::Imds && !stage.variant.ipv6)
}

/// projectcalico/calico, issue 3246.
fn a_blocks_blackhole_covers_another_nodes_pod(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip route add blackhole 192.0.2.16/28 proto bird", &["blackhole 192.0.2.16/28"])
        .filter(|_| stage.target == Target::Db && !stage.is_local && !stage.variant.ipv6)
}

/// projectcalico/calico, issue 2457.
fn bird_discards_the_services_range(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "ip route add blackhole $SERVICE_RANGE/$POD_BITS proto bird", &["blackhole"])
        .filter(|_| !stage.has_pod() && stage.target == Target::Api)
}

/// Dreamacro/clash, issue 2733.
fn a_proxys_tunnel_takes_all_that_is_forwarded(stage: &mut Stage) -> Option<Change> {
    let script = "ip tuntap add utun mode tun; ip link set utun up; $IP route add default dev utun table 86
        $IP rule add pref 9500 not dport 53 lookup main suppress_prefixlength 0; $IP rule add pref 9510 not iif lo lookup 86";
    Change::script("node", script, &["utun", "9510"])
        .filter(|_| stage.has_pod() && stage.is_udp() && !stage.is_local)
}

/// containernetworking/plugins, issue 858.
fn the_node_remembers_the_former_pod_of_an_address(stage: &mut Stage) -> Option<Change> {
    stage.is_cold = false;
    let script =
        format!("ip neigh replace {} dev cni0 lladdr 02:00:00:00:ba:d9 nud stale", stage.server.ip());
    Change::script("node", script, &["02:00:00:00:ba:d9"])
        .filter(|_| stage.is_bridged() && stage.is_local && stage.is_service())
}

/// mullvad/mullvadvpn-app, issue 3733.
fn a_vpn_rejects_all_other_dns(stage: &mut Stage) -> Option<Change> {
    let script = "nft 'add table inet mullvad; add chain inet mullvad forward { type filter hook forward priority 0; policy drop; }
        add rule inet mullvad forward oifname wg-mullvad udp dport 53 accept; add rule inet mullvad forward udp dport 53 reject
        add rule inet mullvad forward accept'";
    Change::script("node", script, &["mullvad", "rule 2"]).filter(|_| stage.has_pod() && stage.is_udp())
}

/// openshift/assisted-test-infra, pull request 1747.
fn libvirt_rejects_what_leaves_its_bridge(stage: &mut Stage) -> Option<Change> {
    let script = "$IPTABLES -N LIBVIRT_FWO; $IPTABLES -I FORWARD -j LIBVIRT_FWO; $IPTABLES -A LIBVIRT_FWO -i cni0 -j REJECT";
    Change::script("node", script, &["of libvirt_fwo"]).filter(|_| stage.is_bridged() && !stage.is_local)
}

/// wfg/docker-openvpn-client, issue 66.
fn a_kill_switch_in_the_pod_admits_only_its_vpn(stage: &mut Stage) -> Option<Change> {
    let script = "nft 'add table inet killswitch; add chain inet killswitch outgoing { type filter hook output priority 0; policy drop; }
        add rule inet killswitch outgoing ct state established,related accept; add rule inet killswitch outgoing oifname eth0 udp dport 148 accept'";
    Change::script("pod", script, &["killswitch", "policy of outgoing"])
        .filter(|_| stage.client() == "pod" && !stage.variant.ipv6)
}

/// deckhouse/deckhouse, pull request 16625.
fn cloud_init_routes_the_nodes_address_by_its_uplink(stage: &mut Stage) -> Option<Change> {
    let script = "ip route add default via $GATEWAY table 101; $IP rule add pref 3100 from $NODE lookup 101";
    Change::script("node", script, &["lookup 101"])
        .filter(|_| !stage.has_pod() && stage.is_local && stage.is_service())
}

/// canonical/cloud-init, issue 3690.
fn the_default_route_is_in_a_table_that_no_rule_asks(stage: &mut Stage) -> Option<Change> {
    Change::script("node", "$IP route del default; ip route add default via $GATEWAY table 1", &["no route"])
        .filter(|_| stage.target == Target::Imds)
}

/// shuttle-hq/shuttle, pull request 1254.
fn a_compose_network_overlaps_the_vpc(stage: &mut Stage) -> Option<Change> {
    let script =
        "ip link add br-3f2a up type bridge; ip link add veth3f2a up master br-3f2a type veth peer name other
        ip link set other up; ip address add 192.0.2.49/28 dev br-3f2a";
    Change::script("node", script, &["br-3f2a", "192.0.2.48/28"])
        .filter(|_| stage.is_udp() && !stage.is_local && !stage.variant.ipv6)
}

/// k3s-io/k3s, issue 7096.
fn flannel_leaves_its_chain_empty(stage: &mut Stage) -> Option<Change> {
    let script = "$IPTABLES -t nat -F POSTROUTING; $IPTABLES -t nat -N FLANNEL-POSTRTG
        $IPTABLES -t nat -A POSTROUTING -m comment --comment 'flanneld masq' -j FLANNEL-POSTRTG";
    Change::script("node", script, &["masquerad"])
        .filter(|_| stage.has_pod() && !stage.is_local && stage.variant.backend == Backend::IptablesNft)
}

/// aws/amazon-vpc-cni-k8s, issue 3800.
fn a_mark_sends_a_service_request_by_the_wrong_eni(stage: &mut Stage) -> Option<Change> {
    let script = "ip link add ens6 type veth peer name up1 netns vpc; ip -n vpc link set up1 up
        ip -n vpc address add 198.51.100.129/24 dev up1; ip address add 198.51.100.140/24 dev ens6; ip link set ens6 up
        ip -n vpc route add $POD via 198.51.100.140; ip netns exec vpc sysctl -qw net.ipv4.conf.all.rp_filter=1
        ip route add default via 198.51.100.129 table 2; $IPTABLES -t nat -F POSTROUTING
        ip rule add pref 512 to $POD lookup main; ip rule add pref 1024 fwmark 0x80/0x80 lookup main
        ip rule add pref 1536 from $POD lookup 2
        $IPTABLES -t mangle -A PREROUTING -i eni+ ! -d 192.0.2.0/24 -j CONNMARK --set-xmark 0x80/0x80
        $IPTABLES -t mangle -A PREROUTING -i eni+ -j CONNMARK --restore-mark --mask 0x80";
    Change::script("node", script, &["fwmark 0x80", "belongs to ens6"]).filter(|_| {
        let Variant { wiring, ipv6, backend } = stage.variant;
        (wiring, ipv6, backend, stage.target) == (Wiring::Routed, false, Backend::IptablesNft, Target::Api)
    })
}

/// kubernetes/kubernetes, pull request 75893.
fn masquerading_picks_the_address_of_a_point_to_point_link(stage: &mut Stage) -> Option<Change> {
    let own = stage.at.vpc(201).to_string();
    let script = format!(
        "ip address add {own}/31 dev ens5; ip address del $NODE/$VPC_BITS dev ens5; ip address add $NODE dev lo
        ip route replace default via $GATEWAY dev ens5 onlink src $NODE"
    );
    Change::script("node", script, &[&own, "masquerad"])
        .filter(|_| stage.has_pod() && stage.target == Target::Api && !stage.variant.ipv6)
}

/// Gives `pod` a second network on the uplink, with the default route.
fn second_network_by_default(stage: &Stage, pod: &str) -> Option<Change> {
    let script = format!(
        "ip link add net1 link ens5 netns {pod} type macvlan mode bridge; ip -n {pod} link set net1 up
        ip -n {pod} address add {}/$VPC_BITS dev net1; ip -n {pod} route replace default via $GATEWAY dev net1",
        stage.at.vpc(90)
    );
    Change::script("node", script, &["dev net1"])
}

/// k3s-io/k3s, issue 11574.
fn multus_takes_the_route_to_the_services(stage: &mut Stage) -> Option<Change> {
    second_network_by_default(stage, "pod").filter(|_| stage.client() == "pod" && stage.is_udp())
}

/// k8snetworkplumbingwg/multus-cni, issue 847.
fn multus_takes_the_servers_replies(stage: &mut Stage) -> Option<Change> {
    second_network_by_default(stage, "server")
        .filter(|_| stage.variant.wiring == Wiring::Routed && stage.is_local && !stage.is_udp())
}

/// istio/istio, issue 27382.
fn an_init_container_meets_the_meshs_rules_before_its_proxy(stage: &mut Stage) -> Option<Change> {
    let script = "nat=\"$IPTABLES -t nat\"; $nat -N ISTIO_OUTPUT; $nat -N ISTIO_REDIRECT; $nat -A OUTPUT -p tcp -j ISTIO_OUTPUT
        $nat -A ISTIO_OUTPUT -m owner --uid-owner 1337 -j RETURN; $nat -A ISTIO_OUTPUT -j ISTIO_REDIRECT
        $nat -A ISTIO_REDIRECT -p tcp -j REDIRECT --to-ports 15001";
    Change::script("pod", script, &["istio_redirect", "--to-ports 15001"])
        .filter(|_| stage.client() == "pod" && stage.target == Target::Api)
}

/// canonical/lxd, issue 8716.
fn dockers_policy_overrules_another_tables_accept(stage: &mut Stage) -> Option<Change> {
    let script =
        "nft 'add table inet lxd; add chain inet lxd fwd.cni0 { type filter hook forward priority -1; }
        add rule inet lxd fwd.cni0 oifname cni0 accept; add rule inet lxd fwd.cni0 iifname cni0 accept'
        $IPTABLES -P FORWARD DROP";
    Change::script("node", script, &["policy of forward"]).filter(|_| stage.is_bridged() && !stage.is_local)
}

/// containers/netavark, issue 977.
fn a_later_chain_accepts_only_what_was_translated(stage: &mut Stage) -> Option<Change> {
    let script = "nft 'add table inet wall; add chain inet wall late { type filter hook forward priority 1; policy drop; }
        add rule inet wall late ct status dnat accept'";
    Change::script("node", script, &["wall", "policy of late"])
        .filter(|_| stage.has_pod() && !stage.is_local && !stage.is_service())
}

/// cloudnativelabs/kube-router, issue 496.
fn the_bridge_keeps_the_nodes_former_range(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ip address del $POD_GATEWAY/$POD_BITS dev cni0; ip address add {}/$SMALL_BITS dev cni0",
        stage.at.vpc(225)
    );
    stage.is_cold = true;
    Change::script("node", script, &[&stage.at.pod(1).to_string(), "cni0"])
        .filter(|_| stage.is_bridged() && !stage.is_local)
}

/// systemd/systemd, issue 468.
fn networkd_turns_forwarding_off_on_the_uplink(stage: &mut Stage) -> Option<Change> {
    let key = "net.ipv4.conf.ens5.forwarding";
    Change::script("node", format!("sysctl -qw {key}=0"), &[key])
        .filter(|_| stage.has_pod() && !stage.is_local && !stage.variant.ipv6)
}

/// cilium/cilium, issue 8476.
fn only_some_devices_forward(stage: &mut Stage) -> Option<Change> {
    let script = "sysctl -qw net.ipv4.ip_forward=0 net.ipv4.conf.ens5.forwarding=1";
    Change::script("node", script, &["ip_forward|forwarding is 0"])
        .filter(|_| stage.variant.wiring == Wiring::Routed && stage.is_local && !stage.variant.ipv6)
}

/// flannel-io/flannel, issue 1013.
fn docker0_has_the_bridges_address(stage: &mut Stage) -> Option<Change> {
    let script = "ip link add docker0 up type bridge; ip address add $POD_GATEWAY/$POD_BITS dev docker0
        ip route del $POD_RANGE/$POD_BITS dev cni0; ip route append $POD_RANGE/$POD_BITS dev cni0";
    Change::script("node", script, &["dev docker0"])
        .filter(|_| stage.is_bridged() && stage.target == Target::Api && !stage.variant.ipv6)
}

/// ysbaddaden/prax, issue 102.
fn a_local_proxy_takes_every_containers_web_requests(stage: &mut Stage) -> Option<Change> {
    let script = "$IPTABLES -t nat -A PREROUTING -p tcp --dport 80 -j REDIRECT --to-ports 20559";
    Change::script("node", script, &["--to-ports 20559"])
        .filter(|_| stage.is_bridged() && stage.target == Target::Imds && !stage.variant.ipv6)
}

/// containers/netavark, issue 1079.
fn a_published_port_53_hides_the_resolvers_rule(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "nat=\"$IPTABLES -t nat\"; $nat -N NETAVARK-DN; $nat -I PREROUTING -p udp --dport 53 -j NETAVARK-DN
        $nat -A NETAVARK-DN -j DNAT --to-destination {}",
        stage.at.pod(40)
    );
    Change::script("node", script, &["of netavark-dn"])
        .filter(|_| stage.is_bridged() && stage.is_udp() && stage.variant.backend == Backend::IptablesNft)
}

/// chaos-mesh/chaos-mesh, issue 1884.
fn a_chaos_experiment_leaves_its_partition_in_the_pod(stage: &mut Stage) -> Option<Change> {
    let script = format!(
        "ipset create test_tgt hash:net; ipset add test_tgt {}; iptables-legacy -N CHAOS-INPUT; iptables-legacy -N INPUT/test_
        iptables-legacy -A INPUT -j CHAOS-INPUT; iptables-legacy -A CHAOS-INPUT -j INPUT/test_
        iptables-legacy -A INPUT/test_ -m set --match-set test_tgt src -j DROP",
        stage.asked.ip()
    );
    Change::script("pod", script, &["input/test_", "test_tgt"])
        .filter(|_| stage.client() == "pod" && !stage.variant.ipv6)
}

/// openshift/sdn, pull request 12.
fn a_pods_block_of_the_metadata_address_takes_its_dns(stage: &mut Stage) -> Option<Change> {
    Change::script("pod", "$IPTABLES -A OUTPUT -d $DNS -j REJECT", &["rule 1 of output", "in the pod"])
        .filter(|_| stage.client() == "pod" && stage.is_udp())
}
