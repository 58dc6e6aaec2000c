//! Writes down the way that a packet took.

use probe_model::{
    event::{Namespace, Packet, Point, Tuple},
    finding::Server,
    path::{End, Hop, Zone},
};

use crate::history::{History, Sighting, Symptom};

pub fn one_way(history: &History, reply: bool, node: Namespace, server: Option<&Server>) -> Vec<Hop> {
    hops(history, history.stops.iter().filter(|stop| stop.packet.reply == reply), node, server)
}

/// The way of the packet that shows the symptom, and how it ended.
pub fn to_symptom(
    history: &History,
    symptom: &Symptom,
    node: Namespace,
    server: Option<&Server>,
) -> Vec<Hop> {
    let (last, ending) = match symptom {
        Symptom::Dropped(sighting, site) => (sighting, End::Dropped(site.clone())),
        Symptom::ReplyLeft(sighting) => (sighting, End::LeftTheNode),
        Symptom::WrongSource(sighting) => (sighting, End::StillFrom(sighting.packet.tuple.source)),
        Symptom::ConnectFailed(_) => return Vec::new(),
        _ => {
            let mut hops = one_way(history, false, node, server);
            hops.extend(
                (matches!(symptom, Symptom::Silence) && !hops.is_empty())
                    .then_some(Hop::End(End::Unanswered)),
            );
            return hops;
        }
    };
    let fatal = &last.packet;
    let mut stops: Vec<Sighting> =
        history.stops.iter().filter(|stop| stop.packet.reply == fatal.reply).cloned().collect();
    // The stops are those of the first packet at each device. One that was sent later may have got further.
    stops.retain(|stop| stop.at <= last.at);
    let reached =
        stops.iter().position(|stop| (stop.namespace, stop.packet.device) == (last.namespace, fatal.device));
    stops.truncate(reached.map_or(stops.len(), |index| index + 1));
    if let (true, Some(arrived), Some(first)) =
        (fatal.reply && fatal.payload > 0, history.arrived_ttl, stops.first())
    {
        let lower_by = first.packet.ttl.saturating_sub(arrived);
        stops.iter_mut().for_each(|stop| stop.packet.ttl = stop.packet.ttl.saturating_sub(lower_by));
    }
    let mut hops = hops(history, stops.iter().chain([&**last]), node, server);
    hops.push(Hop::End(ending));
    hops
}

fn hops<'a>(
    history: &History,
    stops: impl Iterator<Item = &'a Sighting>,
    node: Namespace,
    server: Option<&Server>,
) -> Vec<Hop> {
    let (mut hops, mut previous) = (Vec::new(), None::<&Sighting>);
    for stop in stops {
        let packet = &stop.packet;
        let before = previous.map(|previous| &previous.packet);
        // The client's own namespace may have translated the request before any device saw it.
        let is_clients = !history.has_far_client() && stop.namespace == history.place().namespace;
        let former =
            before.map(Packet::as_request).or((!packet.reply && is_clients).then_some(history.tuple));
        hops.extend(former.into_iter().flat_map(|former| translations(former, packet)));
        let moved = previous.is_none_or(|previous| previous.namespace != stop.namespace);
        let is_same_device = !moved && before.is_some_and(|before| before.device == packet.device);
        if !(is_same_device || matches!(packet.point, Point::Drop(_)) && packet.device == 0 && !moved) {
            // The kernel stores no TTL for a request that it only counts.
            let server = server.filter(|server| {
                server.namespace == stop.namespace
                    && !matches!(history.zone(stop.namespace, node), Zone::Node | Zone::Pod)
            });
            let has_ttl = packet.reply || packet.ttl != 0;
            hops.push(Hop::Device {
                zone: moved.then(|| {
                    if server.is_some() { Zone::Server } else { history.zone(stop.namespace, node) }
                }),
                pod: server.and_then(|server| server.pod.clone()).filter(|_| moved),
                name: packet.device_name.clone(),
                ttl: (has_ttl && before.is_none_or(|before| before.ttl != packet.ttl)).then_some(packet.ttl),
            });
        }
        previous = Some(stop);
    }
    hops
}

fn translations(old: Tuple, after: &Packet) -> impl Iterator<Item = Hop> {
    let (new, undone) = (after.as_request(), after.reply);
    let dnat = (old.destination != new.destination).then_some(Hop::Dnat { to: new.destination, undone });
    dnat.into_iter().chain((old.source != new.source).then_some(Hop::Snat { to: new.source, undone }))
}
