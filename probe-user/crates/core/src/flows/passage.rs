//! What of a flow another node's recording can be matched against.

use probe_model::{
    event::{Namespace, Point, Protocol, Tuple},
    node::Exit,
    passage::{Crossing, Passage, RequestId},
};

use super::flow::Flow;
use crate::{
    explain::path,
    history::{History, Sighting, Symptom},
};

pub fn passage(flow: &Flow, has_failed: bool, node: Namespace, exits: &[Exit]) -> Passage {
    let history = &flow.history;
    let path = |reply| {
        if has_failed || history.has_far_client() {
            path::one_way(history, reply, node, None)
        } else {
            Vec::new()
        }
    };
    let dropped = flow
        .loss
        .as_ref()
        .filter(|loss| matches!(loss.symptom, Symptom::Dropped(..)))
        .map(|loss| &loss.sighting);
    Passage {
        started: history.started,
        protocol: history.protocol,
        id: id(flow, history.tuple),
        crossing: crossing(flow, node, exits),
        is_lossless: history.is_lossless(),
        request_path: path(false),
        reply_path: path(true),
        packets: history.stops.iter().chain(dropped).filter(|_| has_failed).cloned().collect(),
        finding: None,
    }
}

pub fn crossing(flow: &Flow, node: Namespace, exits: &[Exit]) -> Option<Crossing> {
    let history = &flow.history;
    let is_sent_out = |stop: &&Sighting| {
        (stop.namespace, &stop.packet.point, stop.packet.reply)
            == (node, &Point::Transmit, history.has_far_client())
            && exits.iter().any(|exit| exit.index == stop.packet.device)
    };
    let sent = history.stops.iter().find(is_sent_out);
    let tuple = if history.has_far_client() { as_it_arrived(history, node) } else { sent?.packet.tuple };
    Some(Crossing {
        id: id(flow, tuple)?,
        tuple,
        sent_by: sent.map(|sent| sent.packet.device_name.clone()),
        tunnel_peer: history
            .stops
            .iter()
            .filter(is_sent_out)
            .find_map(|stop| stop.packet.tunnel())
            .map(|outer| outer.destination),
    })
}

fn id(flow: &Flow, tuple: Tuple) -> Option<RequestId> {
    match flow.history.protocol {
        Protocol::Tcp => flow.first_seq.map(RequestId::FirstSeq),
        Protocol::Udp => flow.dns_id.map(|id| RequestId::Query(id, tuple)),
    }
}

fn as_it_arrived(history: &History, node: Namespace) -> Tuple {
    history.entry_in(node).map_or(history.tuple, |entry| entry.original)
}
