//! What holds for any VPC.

use proptest::{collection::vec, prelude::*, sample::select};

use super::*;
use crate::acls::Acl;

const RANGES: &[&str] =
    &["0.0.0.0/0", "192.0.2.0/25", "192.0.2.192/26", "192.0.2.10/32", "203.0.113.0/24", "::/0"];

fn ports() -> impl Strategy<Value = (u16, u16)> {
    let port = || select(&[0, 443, 1024, 5432, 32768, 40000, 65535][..]);
    (port(), port()).prop_map(|(one, other)| (one.min(other), one.max(other)))
}

fn entries() -> impl Strategy<Value = Vec<Value>> {
    let one = (
        any::<bool>(),
        select(&["allow", "allow", "deny"][..]),
        select(&["-1", "6", "17"][..]),
        ports(),
        select(RANGES),
    );
    // No two have one number, and as text they sort otherwise.
    let numbered = |(index, (egress, action, protocol, ports, range))| {
        entry(egress, 7 * (index as u16 + 1), action, protocol, ports, range)
    };
    vec(one, 0..16)
        .prop_map(move |all| all.into_iter().enumerate().map(numbered).collect::<Vec<_>>())
        .prop_shuffle()
}

fn rules() -> impl Strategy<Value = Vec<Value>> {
    let lists =
        &["sg-node", "sg-db", "sg-theirs", "pl-1", "pl-2", "pl-3", "pl-4", "pl-5", "pl-6", "pl-7"][..];
    let one = (select(&["-1", "tcp", "udp"][..]), ports(), prop_oneof![select(RANGES), select(lists)]);
    vec(one.prop_map(|(protocol, (from, to), peer)| rule(protocol, from.into(), to.into(), peer)), 0..10)
}

fn clouds() -> impl Strategy<Value = Value> {
    let targets = &["nat-1", "igw-1", "tgw-1", "eni-peer", "eni-node"][..];
    let routes =
        vec((select(&["0.0.0.0/0", "203.0.113.0/24", "198.51.100.0/25", "pl-1"][..]), select(targets)), 0..3);
    (vec(entries(), 3), rules(), rules(), routes).prop_map(|(acls, egress, ingress, mut routes)| {
        let mut cloud = Cloud::new();
        for (acl, entries) in ["acl-nodes", "acl-public", "acl-data"].into_iter().zip(acls) {
            cloud.set(acl, "Entries", entries.into());
        }
        routes.sort_unstable();
        routes.dedup_by_key(|(destination, _)| *destination);
        routes.into_iter().for_each(|(destination, target)| {
            _ = cloud.add("rtb-main", "Routes", route(destination, target))
        });
        cloud.set("sg-node", "IpPermissionsEgress", egress.into()).set(
            "sg-db",
            "IpPermissions",
            ingress.into(),
        );
        cloud.0
    })
}

fn requests() -> impl Strategy<Value = Departure> {
    let (sources, destinations) = (
        &[NODE, POD, "198.51.100.7:40000"][..],
        &[DATABASE, OUTSIDE, "192.0.2.20:443", "192.0.2.210:443"][..],
    );
    (select(sources), select(destinations)).prop_map(|(source, destination)| request(source, destination))
}

/// Without the rule that would lift it, which may be less exact when less is known.
fn places(walk: &Walk) -> Vec<String> {
    blocks(walk).iter().map(|block| block.split(' ').take(4).collect::<Vec<_>>().join(" ")).collect()
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn an_acl_decides_a_range_of_ports_as_it_does_each(entries in entries(), (port, _) in ports()) {
        let mut sorted = entries.clone();
        sorted.sort_by_key(|entry| entry["RuleNumber"].as_u64());
        sorted.retain(|entry| {
            entry["Egress"] == true && entry["Protocol"] != "17" && ["0.0.0.0/0", "203.0.113.0/24"].iter().any(|range| entry["CidrBlock"] == *range)
        });
        let sorted = Vec::from_iter(sorted.iter().map(|entry| {
            let end = |name| entry["PortRange"][name].as_u64().unwrap() as u16;
            (if entry["Protocol"] == "-1" { 0..=65535 } else { end("From")..=end("To") }, entry["RuleAction"] == "allow")
        }));
        let allows = |port: &u16| sorted.iter().find(|(ports, _)| ports.contains(port)).is_some_and(|(_, allows)| *allows);
        let acl: Acl = serde_json::from_value(json!({ "NetworkAclId": "", "Associations": [], "Entries": entries })).unwrap();
        let allowed = |destination_port| -> u32 {
            let shares = acl.decide(Packet { destination_port, ..request(NODE, OUTSIDE).packet }, Direction::Egress);
            shares.into_iter().filter(|(_, entry)| entry.as_ref().is_some_and(|entry| entry.allows)).map(|(count, _)| count).sum()
        };
        prop_assert_eq!(allowed(Some(port)), u32::from(allows(&port)));
        prop_assert_eq!(allowed(None) as usize, EPHEMERAL_PORTS.filter(allows).count());
    }

    #[test]
    fn a_walk_makes_a_dozen_calls_at_most(cloud in clouds(), departure in requests()) {
        prop_assert!(Cloud(cloud).walk_without(&departure, |_| false).1.len() <= 12);
    }

    #[test]
    fn a_refused_call_invents_no_block_and_hides_none_in_silence(cloud in clouds(), departure in requests(), pick: prop::sample::Index) {
        let cloud = Cloud(cloud);
        let (sighted, calls) = cloud.walk_without(&departure, |_| false);
        let refused = calls.iter().nth(pick.index(calls.len()));
        let blind = cloud.walk_without(&departure, |call| Some(call) == refused).0;
        let (all, some) = (places(&sighted), places(&blind));
        // Where the reply's way ends early, the sighted walk never comes to what it would meet last.
let ends_early = !sighted.unread.is_empty() || all.iter().any(|block| block.contains("rtb-"));
let is_real = |block: &String| all.contains(block) || (ends_early && block.starts_with("Reply"));
prop_assert!(some.iter().all(is_real), "{some:?} and {all:?} without {refused:?}");
        prop_assert!(some == all || !blind.unread.is_empty());
    }

    #[test]
    fn the_order_of_a_list_does_not_matter(cloud in clouds(), departure in requests()) {
        fn reverse(value: &mut Value) {
            if let Value::Array(items) = value {
                items.reverse();
                items.iter_mut().for_each(reverse);
            }
            value.as_object_mut().into_iter().flatten().for_each(|(_, field)| reverse(field));
        }
        let mut reversed = cloud.clone();
        reverse(&mut reversed);
        prop_assert_eq!(Cloud(cloud).walk(&departure).hops, Cloud(reversed).walk(&departure).hops);
    }

    #[test]
    fn the_rule_that_is_offered_lifts_its_block_and_adds_none(cloud in clouds(), departure in requests()) {
        let mut cloud = Cloud(cloud);
        let before = cloud.walk(&departure);
        let Some(Hop { packet, what, .. }) = before.hops.iter().find(|hop| hop.blocks()) else { return Ok(()) };
        let (from, to) = packet.ports().into_inner();
        match what {
            Decided::Groups { direction, verdict: GroupVerdict::Lacks { group, peer, .. }, .. } => {
                let field = ["IpPermissions", "IpPermissionsEgress"][*direction as usize];
                cloud.add(group, field, rule("tcp", from.into(), to.into(), &peer.to_string()))
            }
            Decided::Acl { acl, direction, verdict: AclVerdict::FallsThrough { peer, last_number }, .. } => {
                let is_egress = *direction == Direction::Egress;
                cloud.add(acl, "Entries", entry(is_egress, last_number + 1, "allow", "6", (from, to), &peer.to_string()))
            }
            _ => return Ok(()),
        };
        let (before, after) = (blocks(&before), blocks(&cloud.walk(&departure)));
        prop_assert!(after.len() < before.len() && after.iter().all(|block| before.contains(block)), "{before:?} became {after:?}");
    }
}
