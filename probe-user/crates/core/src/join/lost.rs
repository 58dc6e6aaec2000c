//! A packet that left one node and never reached the other.

use std::sync::Arc;

use probe_model::{
    diagnosis::Diagnosis,
    ec2::Lead,
    event::{Protocol, Tuple},
    finding::Finding,
    network::Route,
    passage::Crossing,
    path::{Hop, Zone},
    step::{Step, placeholder},
    text::{shell_word, stable_hash},
    trail::{Decided, Decision},
    words::{fault, say},
};
use probe_vpc::Leg;

use super::{
    never_reaches,
    side::{Arrival, Failure, Side},
};

pub fn request(failure: &Failure, near: &Side, far: &Side) -> Failure {
    let Some((passage, crossing)) = failure.crossing() else { return failure.clone() };
    let mut diagnosis = lost(("request", passage.protocol, crossing.tuple), crossing, near, far);
    diagnosis.ec2 = lead(failure, Leg::Request);
    if let Some(Finding { diagnosis: alone, .. }) = &failure.finding {
        let is_last_route =
            |decision: &&Decision| matches!(decision.what, Decided::Route(_)) && decision.zone == Zone::Node;
        let route = alone.trail.decisions.iter().rfind(is_last_route);
        diagnosis.evidence.splice(0..0, route.map(say::decision));
        diagnosis.trail = alone.trail.clone();
        // Only a router that knows the other node's pods can deliver what the default route gives it.
        let is_by_default = |route: &Decision| matches!(&route.what, Decided::Route(routing) if routing.route.as_ref().is_some_and(Route::is_default));
        if let Some(route) = route.filter(|route| is_by_default(route) && crossing.tunnel_peer.is_none()) {
            diagnosis.advice = Some(say::route_to_the_other_node(
                route,
                crossing.tuple.destination.ip(),
                &near.name,
                &far.name,
            ));
        }
    }
    failure.explained_by(
        near,
        diagnosis,
        &near.name,
        [failure.way_out(near), vec![never_reaches(far)]].concat(),
    )
}

pub fn reply(failure: &Failure, near: &Side, arrival: &Arrival, far: &Side) -> Failure {
    let (Some((passage, _)), crossing) = (failure.crossing(), &arrival.crossing) else {
        return failure.clone();
    };
    let mut diagnosis = lost(("reply", passage.protocol, crossing.tuple.reversed()), crossing, far, near);
    diagnosis.ec2 = lead(failure, Leg::Reply);
    diagnosis.evidence.insert(0, say::request_arrived(&far.name));
    diagnosis.advice.get_or_insert_with(say::let_replies_through);
    let path = [
        failure.way_out(near),
        vec![Hop::Node(far.name.clone())],
        far.path_of(arrival),
        vec![never_reaches(near)],
    ];
    failure.explained_by(near, diagnosis, &far.name, path.concat())
}

fn lead(failure: &Failure, lost: Leg) -> Option<Arc<Lead>> {
    let alone = failure.finding.as_ref()?.diagnosis.ec2.as_deref()?;
    Some(Arc::new(Lead { lost: Some(lost), ..alone.clone() }))
}

fn lost(
    (noun, protocol, tuple): (&str, Protocol, Tuple),
    crossing: &Crossing,
    from: &Side,
    to: &Side,
) -> Diagnosis {
    let tunnel_port = crossing.tunnel_peer.map(|peer| peer.port());
    let fault = fault::LostBetweenNodes {
        tunnel_port,
        ..fault::LostBetweenNodes::new(&from.name, &to.name, crossing.tuple.destination)
    };
    let analysis = match crossing.tunnel_peer {
        // Reachability Analyzer knows only TCP and UDP, over IPv4.
        Some(peer) => (peer.port() != 0 && peer.is_ipv4()).then(|| {
            format!("--destination-ip {} --protocol udp --destination-port {}", peer.ip(), peer.port())
        }),
        None => tuple.source.is_ipv4().then(|| {
            let (source, destination) = (tuple.source.ip(), tuple.destination);
            format!(
                "--source-ip {source} --destination-ip {} --protocol {} --destination-port {}",
                destination.ip(),
                protocol.name(),
                destination.port()
            )
        }),
    };
    Diagnosis::inferred(fault)
        .proof(say::left_node(noun, tuple, &from.name, crossing.sent_by.as_deref().unwrap_or_default()))
        .proofs(crossing.tunnel_peer.map(say::tunnelled))
        .proof(say::never_arrived(&to.name))
        .advise(tunnel_port.map(|port| say::open_outer_port(&from.name, &to.name, port)))
        .steps(
            analysis
                .filter(|_| from.is_aws && to.is_aws)
                .map(|packet| ask_reachability_analyzer(from, to, &packet)),
        )
}

/// The token makes a second run find the first one's path and analysis, rather than pay for another.
fn ask_reachability_analyzer(from: &Side, to: &Side, packet: &str) -> Step {
    let word = |value: &Option<String>, name| {
        value.as_deref().map_or(placeholder(name), |value| shell_word(value).into_owned())
    };
    let pair = format!(
        "--source {} --destination {} {packet}",
        word(&from.instance.id, "instance-id"),
        word(&to.instance.id, "instance-id")
    );
    let token = stable_hash(&format!("{pair} {}", from.booted.unwrap_or_default().as_secs()));
    let common =
        format!("--region {} --client-token probe-{:016x}", word(&from.instance.region, "region"), token);
    Step::on_workstation(format!(
        "aws ec2 create-network-insights-path {common} {pair} --query NetworkInsightsPath.NetworkInsightsPathId --output text | \
         xargs aws ec2 start-network-insights-analysis {common} --network-insights-path-id"
    ))
    .lasting()
}
