//! Writes down the way that a packet took.

use probe_model::{
    event::{Namespace, Packet, Point, Tuple},
    node::Place,
};

use crate::story::{Sighting, Story, Symptom};

pub fn label(client: &Place, namespace: Namespace, node: Namespace) -> &'static str {
    match client.attachment_of(namespace) {
        _ if namespace == node => "node",
        Some(attachment) if attachment.parent == node => "pod",
        Some(_) => "container",
        None => "other pod",
    }
}

pub fn one_way(story: &Story, reply: bool, node: Namespace) -> Vec<String> {
    steps(story, story.stops.iter().filter(|stop| stop.packet.reply == reply), node)
}

/// The way of the packet that shows the symptom, and how it ended.
pub fn to_symptom(story: &Story, symptom: &Symptom, node: Namespace) -> Vec<String> {
    let (last, ending) = match symptom {
        Symptom::Dropped(sighting, site) => (sighting, site.to_string()),
        Symptom::ReplyLeft(sighting) => (sighting, "leaves the node".to_owned()),
        Symptom::WrongSource(sighting) => (sighting, format!("still from {}", sighting.packet.tuple.source)),
        Symptom::ConnectFailed(_) => return Vec::new(),
        _ => {
            let mut steps = one_way(story, false, node);
            steps.extend(
                (matches!(symptom, Symptom::Silence) && !steps.is_empty()).then(|| "X no answer".to_owned()),
            );
            return steps;
        }
    };
    let fatal = &last.packet;
    let mut stops: Vec<Sighting> =
        story.stops.iter().filter(|stop| stop.packet.reply == fatal.reply).cloned().collect();
    // The stops are those of the first packet each way, which may have got further than this one.
    let reached =
        stops.iter().position(|stop| (stop.namespace, stop.packet.device) == (last.namespace, fatal.device));
    stops.truncate(reached.map_or(stops.len(), |index| index + 1));
    if let (true, Some(arrived), Some(first)) =
        (fatal.reply && fatal.payload > 0, story.arrived_ttl, stops.first())
    {
        let lower_by = first.packet.ttl.saturating_sub(arrived);
        stops.iter_mut().for_each(|stop| stop.packet.ttl = stop.packet.ttl.saturating_sub(lower_by));
    }
    let mut steps = steps(story, stops.iter().chain([&**last]), node);
    steps.push(format!("X {ending}"));
    steps
}

fn steps<'a>(story: &Story, stops: impl Iterator<Item = &'a Sighting>, node: Namespace) -> Vec<String> {
    let (mut steps, mut previous) = (Vec::new(), None::<&Sighting>);
    for stop in stops {
        let packet = &stop.packet;
        let before = previous.map(|previous| &previous.packet);
        // The client's own namespace may have translated the request before any device saw it.
        let former = before
            .map(Packet::as_request)
            .or((!packet.reply && stop.namespace == story.place.namespace).then_some(story.tuple));
        steps.extend(former.into_iter().flat_map(|former| translations(former, packet)));
        let moved = previous.is_none_or(|previous| previous.namespace != stop.namespace);
        let is_same_device = !moved && before.is_some_and(|before| before.device == packet.device);
        if !(is_same_device || matches!(packet.point, Point::Drop(_)) && packet.device == 0 && !moved) {
            let place = if moved { label(&story.place, stop.namespace, node) } else { "" };
            let ttl = if before.is_some_and(|before| before.ttl == packet.ttl) {
                String::new()
            } else {
                format!("(ttl {})", packet.ttl)
            };
            let words: Vec<&str> =
                [place, &packet.device_name, &ttl].into_iter().filter(|word| !word.is_empty()).collect();
            steps.push(words.join(" "));
        }
        previous = Some(stop);
    }
    steps
}

fn translations(old: Tuple, after: &Packet) -> impl Iterator<Item = String> {
    let new = after.as_request();
    let undo = if after.reply { "un-" } else { "" };
    let dnat = (old.destination != new.destination).then(|| format!("{undo}DNAT {}", new.destination));
    dnat.into_iter().chain((old.source != new.source).then(|| format!("{undo}SNAT {}", new.source)))
}
