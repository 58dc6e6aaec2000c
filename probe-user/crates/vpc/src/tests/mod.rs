//! A VPC whose answers are written from EC2's API reference, and what the tests ask of it.

mod properties;
mod rules;

use std::{collections::BTreeSet, net::SocketAddr, sync::Arc};

use serde_json::{Value, json};

use crate::*;

const NODE: &str = "192.0.2.10:40000";
const POD: &str = "192.0.2.11:40000";
const DATABASE: &str = "192.0.2.200:5432";
const OUTSIDE: &str = "203.0.113.9:443";

/// Every list at once, which answers any call. All is open, and only `subnet-public` has a way out.
struct Cloud(Value);

fn interface(name: &str, subnet: &str, address: &str) -> Value {
    json!({
        "NetworkInterfaceId": format!("eni-{name}"), "SubnetId": subnet, "PrivateIpAddress": address, "Status": "in-use",
        "MacAddress": name, "SourceDestCheck": true, "Groups": [{ "GroupId": format!("sg-{name}") }],
        "Attachment": { "InstanceId": format!("i-{name}") },
    })
}

/// `peer` is a range, a group or a prefix list.
fn rule(protocol: &str, from: i32, to: i32, peer: &str) -> Value {
    let (list, key) = match &peer[..2] {
        "sg" => ("UserIdGroupPairs", "GroupId"),
        "pl" => ("PrefixListIds", "PrefixListId"),
        _ if peer.contains(':') => ("Ipv6Ranges", "CidrIpv6"),
        _ => ("IpRanges", "CidrIp"),
    };
    json!({ "IpProtocol": protocol, "FromPort": from, "ToPort": to, list: [{ key: peer }] })
}

fn entry(
    egress: bool,
    number: u16,
    action: &str,
    protocol: &str,
    (from, to): (u16, u16),
    range: &str,
) -> Value {
    let family = if range.contains(':') { "Ipv6CidrBlock" } else { "CidrBlock" };
    json!({
        "Egress": egress, "RuleNumber": number, "RuleAction": action, "Protocol": protocol,
        "PortRange": { "From": from, "To": to }, family: range,
    })
}

fn route(destination: &str, target: &str) -> Value {
    let family = match &destination[..2] {
        "pl" => "DestinationPrefixListId",
        _ if destination.contains(':') => "DestinationIpv6CidrBlock",
        _ => "DestinationCidrBlock",
    };
    let kind = match &target[..3] {
        "nat" => "NatGatewayId",
        "eni" => "NetworkInterfaceId",
        "tgw" => "TransitGatewayId",
        "pcx" => "VpcPeeringConnectionId",
        "eig" => "EgressOnlyInternetGatewayId",
        _ => "GatewayId",
    };
    let origin = if target == "local" { "CreateRouteTable" } else { "CreateRoute" };
    json!({ family: destination, kind: target, "State": "active", "Origin": origin })
}

fn request(source: &str, destination: &str) -> Departure {
    let [source, destination] = [source, destination].map(|end| end.parse::<SocketAddr>().unwrap());
    let packet = Packet {
        protocol: Protocol::TCP,
        source: source.ip(),
        destination: destination.ip(),
        source_port: Some(source.port()),
        destination_port: Some(destination.port()),
    };
    Departure { packet, mac: Some("node".to_owned()), next_hop: None, is_tunnel: false }
}

impl Cloud {
    fn new() -> Self {
        let subnets =
            [("nodes", "192.0.2.0/25", 0), ("public", "192.0.2.128/26", 1), ("data", "192.0.2.192/26", 2)];
        let open = [rule("-1", -1, -1, "0.0.0.0/0"), rule("-1", -1, -1, "::/0")];
        let entries = [false, true].map(|egress| {
            [
                (100, "allow", "0.0.0.0/0"),
                (101, "allow", "::/0"),
                (32767, "deny", "0.0.0.0/0"),
                (32768, "deny", "::/0"),
            ]
            .map(|(number, action, range)| entry(egress, number, action, "-1", (0, 0), range))
        });
        let local = [route("192.0.2.0/24", "local"), route("2001:db8::/56", "local")];
        let mut cloud = Self(json!({
            "Reservations": [{ "Instances": [{ "InstanceId": "i-node", "VpcId": "vpc-1" }] }],
            "Vpcs": [{ "CidrBlock": "192.0.2.0/24" }],
            "Subnets": subnets.map(|(name, range, index)| json!({
                "SubnetId": format!("subnet-{name}"), "CidrBlock": range,
                "Ipv6CidrBlockAssociationSet": [{ "Ipv6CidrBlock": format!("2001:db8:0:{index}::/64") }],
            })),
            "NetworkInterfaces": [
                interface("node", "subnet-nodes", "192.0.2.10"),
                interface("peer", "subnet-nodes", "192.0.2.20"),
                interface("db", "subnet-data", "192.0.2.200"),
            ],
            "SecurityGroups": (["node", "peer", "db", "pod"].map(|name| {
                json!({ "GroupId": format!("sg-{name}"), "IpPermissions": open, "IpPermissionsEgress": open })
            })),
            "NetworkAcls": subnets.map(|(name, ..)| json!({
                "NetworkAclId": format!("acl-{name}"), "Associations": [{ "SubnetId": format!("subnet-{name}") }],
                "Entries": entries.concat(),
            })),
            "RouteTables": [
                { "RouteTableId": "rtb-main", "Associations": [{ "Main": true }], "Routes": local },
                { "RouteTableId": "rtb-public", "Associations": [{ "Main": false, "SubnetId": "subnet-public" }], "Routes": local },
            ],
            "NatGateways": [{
                "NatGatewayId": "nat-1", "SubnetId": "subnet-public", "State": "available",
                "NatGatewayAddresses": [{ "PrivateIp": "192.0.2.130", "PublicIp": "198.51.100.200", "IsPrimary": true }],
            }],
            "Entries": [{ "Cidr": "203.0.113.0/24" }],
        }));
        cloud.set("eni-node", "PrivateIpAddresses", json!([{ "PrivateIpAddress": "192.0.2.11" }]));
        cloud.add("rtb-public", "Routes", route("0.0.0.0/0", "igw-1"));
        cloud
    }

    fn object(&mut self, id: &str) -> &mut Value {
        let (list, key) = match &id[..2] {
            "en" => ("NetworkInterfaces", "NetworkInterfaceId"),
            "sg" => ("SecurityGroups", "GroupId"),
            "ac" => ("NetworkAcls", "NetworkAclId"),
            "rt" => ("RouteTables", "RouteTableId"),
            _ => ("NatGateways", "NatGatewayId"),
        };
        self.0[list].as_array_mut().unwrap().iter_mut().find(|object| object[key] == id).unwrap()
    }

    fn set(&mut self, id: &str, field: &str, value: Value) -> &mut Self {
        self.object(id)[field] = value;
        self
    }

    fn add(&mut self, id: &str, field: &str, value: Value) -> &mut Self {
        self.object(id)[field].as_array_mut().unwrap().push(value);
        self
    }

    /// Also gives the calls that were made.
    fn walk_without(
        &self,
        departure: &Departure,
        is_refused: impl Fn(&Call) -> bool,
    ) -> (Walk, BTreeSet<Call>) {
        let (mut answers, mut made, json) = (Answers::default(), BTreeSet::new(), self.0.to_string());
        let output = Arc::new(Output::parse(&Call::Vpc(String::new()), json.as_bytes()).unwrap());
        loop {
            match walk(&answers, "i-node", departure) {
                Ok(walk) => return (walk, made),
                Err(calls) => calls.into_iter().for_each(|call| {
                    assert!(made.insert(call.clone()), "{call:?} is asked for again");
                    answers.insert(call.clone(), (!is_refused(&call)).then(|| output.clone()));
                }),
            }
        }
    }

    fn walk(&self, departure: &Departure) -> Walk {
        self.walk_without(departure, |_| false).0
    }

    /// The blocks, and then what is unread.
    fn outcome(&self, departure: &Departure) -> Vec<String> {
        let walk = self.walk(departure);
        [blocks(&walk), walk.unread.iter().map(|unread| format!("{unread:?}").replace('"', "")).collect()]
            .concat()
    }

    fn says(&self, source: &str, destination: &str, wanted: &[&str]) {
        assert_eq!(self.outcome(&request(source, destination)), wanted);
    }
}

fn blocks(walk: &Walk) -> Vec<String> {
    let words = |hop: &Hop| match &hop.what {
        Decided::Check { interface, .. } => format!("check of {interface}"),
        Decided::Groups { direction, verdict: GroupVerdict::Lacks { group, peer, .. }, .. } => {
            format!("{group} lacks {} {peer}", direction.id())
        }
        Decided::Acl { acl, direction, verdict: AclVerdict::Denies(entry), .. } => {
            format!("{acl} {} {}", direction.id(), entry.number)
        }
        Decided::Acl { acl, direction, .. } => format!("{acl} {} *", direction.id()),
        Decided::Route { table, verdict, .. } => format!("{table} {verdict:?}"),
        other => panic!("{other:?} is no block"),
    };
    walk.hops.iter().filter(|hop| hop.blocks()).map(|hop| format!("{:?}: {}", hop.leg, words(hop))).collect()
}
