//! One test for each rule that AWS documents.

use super::*;

#[test]
fn groups_keep_state_and_any_rule_of_any_will_do() {
    let mut cloud = Cloud::new();
    cloud.set("sg-node", "IpPermissions", json!([])).set("sg-db", "IpPermissionsEgress", json!([]));
    cloud.says(NODE, DATABASE, &[]);
    cloud.set(
        "sg-db",
        "IpPermissions",
        json!([rule("udp", 5432, 5432, "sg-node"), rule("tcp", 0, 5431, "sg-node")]),
    );
    cloud.says(NODE, DATABASE, &["Request: sg-db lacks ingress sg-node"]);
    cloud.add("eni-db", "Groups", json!({ "GroupId": "sg-pod" })).says(NODE, DATABASE, &[]);
}

#[test]
fn a_group_that_cannot_be_seen_may_allow_it() {
    let mut cloud = Cloud::new();
    cloud.set("sg-db", "IpPermissions", json!([])).add("eni-db", "Groups", json!({ "GroupId": "sg-shared" }));
    cloud.says(NODE, DATABASE, &["Group(sg-shared)"]);
}

#[test]
fn a_delegated_prefix_is_its_interfaces_own_in_both_families() {
    let mut cloud = Cloud::new();
    cloud.set("sg-db", "IpPermissions", json!([rule("6", 5432, 5432, "sg-node")]));
    cloud.set("eni-node", "Ipv4Prefixes", json!([{ "Ipv4Prefix": "192.0.2.64/28" }]));
    cloud.set("eni-node", "Ipv6Prefixes", json!([{ "Ipv6Prefix": "2001:db8:0:0:7::/80" }]));
    cloud.set("eni-db", "Ipv6Prefixes", json!([{ "Ipv6Prefix": "2001:db8:0:2:9::/80" }]));
    cloud.says("192.0.2.79:40000", DATABASE, &[]);
    cloud.says("[2001:db8:0:0:7::1]:40000", "[2001:db8:0:2:9::1]:5432", &[]);
    assert_eq!(cloud.outcome(&request("192.0.2.80:40000", DATABASE))[0], "Request: check of eni-node");
}

#[test]
fn only_a_branchs_own_groups_count() {
    let mut cloud = Cloud::new();
    let mut branch = interface("pod", "subnet-nodes", "192.0.2.30");
    (branch["InterfaceType"], branch["Attachment"]) = (json!("branch"), json!({}));
    cloud.0["NetworkInterfaces"].as_array_mut().unwrap().push(branch);
    cloud.set("eni-node", "InterfaceType", json!("trunk")).set("sg-pod", "IpPermissionsEgress", json!([]));
    for mac in [Some("pod"), Some("node"), None] {
        let departure = Departure { mac: mac.map(str::to_owned), ..request("192.0.2.30:40000", DATABASE) };
        assert_eq!(cloud.outcome(&departure), ["Request: sg-pod lacks egress sg-db"]);
    }
}

#[test]
fn an_acl_applies_only_between_subnets_and_keeps_no_state() {
    let mut cloud = Cloud::new();
    cloud.add("acl-nodes", "Entries", entry(false, 9, "deny", "6", (32768, 60999), "192.0.2.0/24"));
    cloud.says(NODE, "192.0.2.20:53", &[]);
    cloud.says(NODE, DATABASE, &["Reply: acl-nodes ingress 9"]);
}

#[test]
fn a_rule_of_one_family_says_nothing_of_the_other() {
    let mut cloud = Cloud::new();
    cloud.set("eni-node", "Ipv6Addresses", json!([{ "Ipv6Address": "2001:db8::a" }]));
    cloud.set("eni-db", "Ipv6Addresses", json!([{ "Ipv6Address": "2001:db8:0:2::b" }]));
    cloud.object("acl-data")["Entries"].as_array_mut().unwrap().remove(1);
    cloud.says(NODE, DATABASE, &[]);
    cloud.says("[2001:db8::a]:40000", "[2001:db8:0:2::b]:5432", &["Request: acl-data ingress *"]);
}

#[test]
fn nothing_filters_amazons_resolver() {
    let mut cloud = Cloud::new();
    cloud.set("sg-node", "IpPermissionsEgress", json!([]));
    for service in ["192.0.2.2:53", "169.254.169.253:53"] {
        cloud.says(NODE, service, &[]);
        assert_eq!(cloud.walk(&request(NODE, service)).end, End::Amazon);
    }
    cloud.says(
        NODE,
        "192.0.2.194:53",
        &["Request: sg-node lacks egress 192.0.2.192/26", "Holder(192.0.2.194)"],
    );
}

#[test]
fn a_blackhole_wins_over_a_wider_route() {
    let mut cloud = Cloud::new();
    cloud.says(NODE, OUTSIDE, &["Request: rtb-main NoRoute"]);
    cloud.add("rtb-main", "Routes", route("0.0.0.0/0", "nat-1")).says(NODE, OUTSIDE, &[]);
    let mut gone = route("203.0.113.0/24", "pcx-1");
    gone["State"] = json!("blackhole");
    cloud.add("rtb-main", "Routes", gone).says(NODE, OUTSIDE, &["Request: rtb-main Blackhole"]);
}

#[test]
fn of_equal_routes_a_plain_one_beats_a_lists_and_that_a_propagated_one() {
    let mut cloud = Cloud::new();
    let propagated = |range| json!({ "DestinationCidrBlock": range, "GatewayId": "vgw-1", "Origin": "EnableVgwRoutePropagation" });
    cloud.add("rtb-main", "Routes", propagated("192.0.2.192/26")).says(NODE, DATABASE, &[]);
    cloud.add("rtb-main", "Routes", propagated("203.0.113.0/24")).says(NODE, OUTSIDE, &["Beyond(vgw-1)"]);
    cloud.add("rtb-main", "Routes", route("pl-1", "vpce-1")).says(NODE, OUTSIDE, &["Beyond(vpce-1)"]);
    cloud.add("rtb-main", "Routes", route("203.0.113.0/24", "tgw-1")).says(NODE, OUTSIDE, &["Beyond(tgw-1)"]);
}

#[test]
fn a_peers_group_may_hold_the_far_end_and_our_own_cannot() {
    let mut cloud = Cloud::new();
    cloud.add("rtb-main", "Routes", route("203.0.113.0/24", "pcx-1"));
    cloud.set("sg-node", "IpPermissionsEgress", json!([rule("-1", -1, -1, "sg-db")]));
    cloud.says(NODE, OUTSIDE, &["Request: sg-node lacks egress 203.0.113.9/32", "Beyond(pcx-1)"]);
    cloud.add("sg-node", "IpPermissionsEgress", rule("-1", -1, -1, "sg-theirs"));
    cloud.says(NODE, OUTSIDE, &["Beyond(pcx-1)", "Members(sg-theirs)"]);
}

#[test]
fn an_internet_gateway_needs_a_public_address_for_that_very_source() {
    let mut cloud = Cloud::new();
    cloud.add("rtb-main", "Routes", route("0.0.0.0/0", "igw-1"));
    cloud.set("eni-node", "Association", json!({ "PublicIp": "198.51.100.10" })).says(NODE, OUTSIDE, &[]);
    cloud.says(POD, OUTSIDE, &["Request: rtb-main NoPublicAddress"]);
}

#[test]
fn a_nat_gateway_needs_a_public_subnet_and_address() {
    let mut cloud = Cloud::new();
    cloud.add("rtb-main", "Routes", route("0.0.0.0/0", "nat-1"));
    cloud.set("nat-1", "NatGatewayAddresses", json!([{ "PrivateIp": "192.0.2.130" }]));
    cloud.says(NODE, OUTSIDE, &["Request: rtb-public NoPublicAddress"]);
    cloud.set("rtb-public", "Associations", json!([])).says(NODE, OUTSIDE, &["Request: rtb-main Loop"]);
}

#[test]
fn an_acl_that_denies_only_some_of_a_gateways_ports_is_not_blamed() {
    let mut cloud = Cloud::new();
    cloud.add("rtb-main", "Routes", route("0.0.0.0/0", "nat-1"));
    cloud.add("acl-public", "Entries", entry(false, 10, "deny", "6", (3389, 3389), "0.0.0.0/0"));
    cloud.says(NODE, OUTSIDE, &["Port(acl-public)"]);
    cloud.add("acl-public", "Entries", entry(false, 11, "deny", "6", (1024, 65535), "203.0.113.0/24"));
    cloud.says(NODE, OUTSIDE, &["Reply: acl-public ingress 11"]);
}

#[test]
fn nat64_goes_on_as_ipv4() {
    let mut cloud = Cloud::new();
    cloud.set("eni-node", "Ipv6Addresses", json!([{ "Ipv6Address": "2001:db8::a" }]));
    cloud.add("rtb-main", "Routes", route("64:ff9b::/96", "nat-1")).add(
        "rtb-main",
        "Routes",
        route("::/0", "eigw-1"),
    );
    cloud.add("acl-public", "Entries", entry(true, 10, "deny", "-1", (0, 0), "203.0.113.9/32"));
    cloud.says("[2001:db8::a]:40000", "[2001:db8:f::1]:443", &[]);
    cloud.says("[2001:db8::a]:40000", "[64:ff9b::203.0.113.9]:443", &["Request: acl-public egress 10"]);
}

#[test]
fn a_public_address_in_the_same_vpc_sees_a_public_source() {
    let mut cloud = Cloud::new();
    cloud.add("rtb-main", "Routes", route("0.0.0.0/0", "nat-1"));
    cloud.set("eni-db", "Association", json!({ "PublicIp": "198.51.100.5" }));
    cloud.set("sg-db", "IpPermissions", json!([rule("tcp", 5432, 5432, "sg-node")]));
    cloud.says(
        NODE,
        "198.51.100.5:5432",
        &["Request: sg-db lacks ingress 198.51.100.200/32", "Reply: rtb-main Astray"],
    );
}

#[test]
fn a_routed_pod_range_needs_the_check_off_a_route_back_and_a_rule_by_range() {
    let (mut cloud, pod) = (Cloud::new(), "198.51.100.7:40000");
    cloud.says(pod, DATABASE, &["Request: check of eni-node", "Reply: rtb-main NoRoute"]);
    cloud.set("eni-node", "SourceDestCheck", json!(false)).add(
        "rtb-main",
        "Routes",
        route("198.51.100.0/25", "eni-node"),
    );
    cloud.says(pod, DATABASE, &[]);
    cloud.set("sg-db", "IpPermissions", json!([rule("-1", -1, -1, "sg-node")]));
    cloud.says(pod, DATABASE, &["Request: sg-db lacks ingress 198.51.100.0/25"]);
}

#[test]
fn a_frame_for_a_neighbours_pod_needs_no_route_of_the_vpc() {
    let mut cloud = Cloud::new();
    let direct = Departure {
        next_hop: "192.0.2.20".parse().ok(),
        ..request("198.51.100.7:40000", "198.51.100.130:53")
    };
    cloud.set("eni-node", "SourceDestCheck", json!(false));
    assert_eq!(cloud.outcome(&direct), ["Request: check of eni-peer", "Beyond(eni-peer)"]);
}

#[test]
fn a_udp_tunnels_reply_is_a_new_flow_and_ip_in_ips_is_not() {
    let mut cloud = Cloud::new();
    cloud.set("sg-node", "IpPermissions", json!([]));
    let mut tunnel = Departure { mac: None, is_tunnel: true, ..request(NODE, "192.0.2.20:8472") };
    tunnel.packet.protocol = Protocol::UDP;
    assert_eq!(cloud.outcome(&tunnel), ["Reply: sg-node lacks ingress sg-peer"]);
    tunnel.packet =
        Packet { protocol: Protocol::IPV4_IN_IP, source_port: None, destination_port: None, ..tunnel.packet };
    assert_eq!(cloud.outcome(&tunnel), [""; 0]);
    cloud.set("sg-peer", "IpPermissions", json!([rule("tcp", 0, 65535, "sg-node")]));
    assert_eq!(cloud.outcome(&tunnel), ["Request: sg-peer lacks ingress sg-node"]);
}

#[test]
fn a_load_balancer_without_groups_filters_nothing_and_hides_its_targets() {
    let mut cloud = Cloud::new();
    cloud.set("eni-db", "Groups", json!([])).set("eni-db", "InterfaceType", json!("network_load_balancer"));
    cloud.says(NODE, DATABASE, &["Beyond(eni-db)"]);
}

#[test]
fn a_part_of_a_list_is_no_answer() {
    let call = Call::Groups("vpc-1".to_owned());
    for json in [r#"{"SecurityGroups":[],"NextToken":"a"}"#, "{}", "", "SECURITYGROUPS\tsg-1"] {
        assert!(Output::parse(&call, json.as_bytes()).is_err(), "{json}");
    }
}
