//! A fault at each stage of the path, and what must hold for all of them.

mod scene;

use std::sync::Arc;

use probe_model::{
    diagnosis::Diagnosis,
    errno::Errno,
    network::{Mac, Neighbour, NeighbourState, Route, RouteKind},
    target::{Dialect, Service, Target, TargetName},
    time::Time,
    words::Cause,
};
use proptest::prelude::*;

use self::scene::Scene;
use super::Verdict;
use crate::{
    fixtures::*,
    history::{Sight, Symptom},
};

fn diagnosis(scene: &Scene) -> Option<Diagnosis> {
    if let Verdict::Found(diagnosis) = scene.verdict(|_| false) { Some(diagnosis) } else { None }
}

fn commands(scene: &Scene) -> Vec<String> {
    diagnosis(scene).unwrap().steps.into_iter().map(|step| step.run).collect()
}

fn unroutable(reason: Option<&str>) -> Scene {
    Scene::dropped(reason, "ip_error")
}

/// In the order of the path.
fn faults() -> Vec<(Cause, Scene)> {
    let failed =
        Neighbour { device: UPLINK, address: ENDPOINT.ip(), mac: None, state: NeighbourState::Failed };
    let blackhole = Route { kind: RouteKind::Blackhole, ..route("192.0.2.20/32", 0, None) };
    let forwarding_off = |scene: &mut Scene| _ = scene.sysctls.insert("net/ipv4/conf/eni1/forwarding", 0);
    let other = (CLUSTER_IP, (ENDPOINT.ip(), 6444).into());
    vec![
        (
            Cause::NoRoute,
            Scene::new().with(|scene| {
                scene.pod.routes.clear();
                scene.history.stops.clear();
                scene.symptom = Symptom::ConnectFailed(Errno::ENETUNREACH.0);
            }),
        ),
        (Cause::VethDown, Scene::new().with(|scene| scene.node.links[1].up = false)),
        (Cause::VethMacStale, Scene::new().with(|scene| scene.node.links[1].mac = Some(Mac([6; 6])))),
        (
            Cause::RpFilter,
            Scene::dropped(Some("IP_RPFILTER"), "ip_rcv_finish_core").with(|scene| {
                scene.node.routes.pop();
                scene.sysctls.insert("net/ipv4/conf/all/rp_filter", 1);
            }),
        ),
        (Cause::ForwardingDisabled, unroutable(Some("IP_INADDRERRORS")).with(forwarding_off)),
        // Before 5.17 the two share a location, and there is no reason.
        (Cause::ForwardingDisabled, unroutable(None).with(forwarding_off)),
        (Cause::NoRoute, unroutable(None).with(|scene| scene.node.routes.push(blackhole))),
        (Cause::FirewallDrop, Scene::filtered(None)),
        (Cause::FirewallDrop, Scene::filtered(Some("no way out"))),
        (Cause::ServiceNoEndpoints, Scene::filtered(Some("default/kubernetes:https has no endpoints"))),
        (
            Cause::NeighbourUnresolved,
            Scene::dropped(Some("NEIGH_FAILED"), "arp_error_report")
                .with(|scene| scene.node.neighbours.push(failed)),
        ),
        (Cause::ServiceNotTranslated, Scene::left_as(NODE_IP, CLUSTER_IP)),
        (Cause::SnatMissing, Scene::left_as(POD_IP, ENDPOINT)),
        (
            Cause::Misrouted,
            Scene::left_as(NODE_IP, ENDPOINT).with(|scene| {
                scene.node.links.push(link(9, "tun0", "tun", None));
                scene.node.routes = vec![route("128.0.0.0/1", 9, None), scene.node.routes[0].clone()];
                scene.history.departure.as_mut().unwrap().sighting.packet.device = 9;
            }),
        ),
        (Cause::NoReply, Scene::left_as(NODE_IP, ENDPOINT)),
        (
            Cause::EndpointDead,
            Scene::left_as(NODE_IP, ENDPOINT)
                .with(|scene| scene.memory.answered.insert(other, Time(2), None)),
        ),
        (
            Cause::ConnectionRefused,
            Scene::left_as(NODE_IP, ENDPOINT).with(|scene| scene.symptom = Symptom::Refused),
        ),
        (Cause::KernelDrop, Scene::dropped(Some("CPU_BACKLOG"), "enqueue_to_backlog")),
        (Cause::UnexplainedDrop, Scene::dropped(Some("A_REASON_OF_THE_FUTURE"), "somewhere")),
    ]
}

#[test]
fn each_stage_names_its_fault() {
    for (index, (cause, scene)) in faults().into_iter().enumerate() {
        assert_eq!(diagnosis(&scene).map(|found| found.cause()), Some(cause), "fault {index}");
    }
}

#[test]
fn another_service_gets_the_same_causes_and_its_own_name_in_the_steps() {
    for (cause, mut scene) in faults() {
        let (name, service) = (TargetName::new("cart"), Some(Service::new("shop", "cart")));
        scene.history.target =
            Arc::new(Target { name, service, dialect: Dialect::Tcp, ..(*scene.history.target).clone() });
        assert_eq!(diagnosis(&scene).map(|found| found.cause()), Some(cause));
        if cause == Cause::EndpointDead {
            assert_eq!(
                commands(&scene),
                ["kubectl -n shop get endpointslices -l kubernetes.io/service-name=cart"]
            );
        }
    }
}

#[test]
fn what_the_packet_got_past_is_not_blamed() {
    let scene = Scene::filtered(None).with(|scene| scene.node.links[1].mac = Some(Mac([6; 6])));
    assert_eq!(diagnosis(&scene).map(|found| found.cause()), Some(Cause::FirewallDrop));
}

#[test]
fn a_step_is_withheld_where_a_second_fault_is_in_the_way() {
    let scene = Scene::filtered(None).with(|scene| _ = scene.node.routes.pop());
    let found =
        diagnosis(&scene.with(|scene| _ = scene.sysctls.insert("net/ipv4/conf/ens5/forwarding", 0))).unwrap();
    assert_eq!((found.cause(), found.steps.len()), (Cause::FirewallDrop, 0));
    assert!(
        found.evidence.iter().any(|line| line.to_string().contains("still not get through")),
        "{found:?}"
    );
}

#[test]
fn silence_proves_nothing_unless_the_flow_was_traced() {
    for sight in [Sight::Partial, Sight::Lossy] {
        assert!(
            diagnosis(&Scene::left_as(NODE_IP, ENDPOINT).with(|scene| scene.history.sight = sight)).is_none()
        );
    }
}

#[test]
fn an_answer_from_before_the_failure_does_not_show_an_endpoint_alive() {
    let mut scene = Scene::left_as(NODE_IP, ENDPOINT);
    scene.memory.answered.insert((CLUSTER_IP, (ENDPOINT.ip(), 6444).into()), Time(0), None);
    assert_eq!(diagnosis(&scene).map(|found| found.cause()), Some(Cause::NoReply));
}

#[test]
fn a_default_is_opened_and_a_rule_that_was_meant_is_only_shown() {
    assert!(commands(&Scene::filtered(None))[0].ends_with("-A FORWARD -s 198.51.100.7 -j ACCEPT"));
    assert_eq!(commands(&Scene::filtered(Some("no way out"))), ["iptables-nft -t filter -S FORWARD"]);
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(100))]

    #[test]
    fn what_cannot_be_read_never_leads_to_another_culprit(unreadable in prop::collection::hash_set(0..16_usize, 1..3)) {
        for (cause, scene) in faults() {
            if let Verdict::Found(found) = scene.verdict(|number| unreadable.contains(&number)) {
                let says_only_what_was_seen = [Cause::KernelDrop, Cause::UnexplainedDrop, Cause::NoReply];
                prop_assert!(found.cause() == cause || says_only_what_was_seen.contains(&found.cause()), "{found:?}");
            }
        }
    }
}
