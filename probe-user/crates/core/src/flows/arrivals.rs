//! Under `--inbound`: the connections from outside that the kernel saw dropped or sent again, and the scans among them.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc, time::Duration};

use probe_model::{
    event::{Fate, Packet, Point, Protocol, Stored, Tuple},
    node::Place,
    target::Target,
    time::Time,
    words::Cause,
};

use super::{
    Engine,
    cases::{Case, Progress},
    flow::{Flow, Seen},
};
use crate::{
    explain::Verdict,
    facts::Pending,
    history::{Ends, History, Sight, Sighting},
};

/// A client that asks for so many ports where nothing listens is scanning.
const SCANNED_PORTS: usize = 3;
/// A scan has shown itself by then.
const SCAN_SHOWS_IN: Duration = Duration::from_secs(1);
pub const SCANNER_IGNORED_FOR: Duration = Duration::from_secs(600);

fn found_a_closed_port(case: &Case) -> bool {
    let is_translated = case.history.tuple.destination != case.history.target.address;
    match &case.progress {
        Progress::Decided(Verdict::Found(diagnosis)) if !is_translated && !case.history.place().is_node() => {
            diagnosis.cause() == Cause::ConnectionRefused
                || diagnosis.server.as_ref().is_none_or(|server| server.process.is_none())
        }
        Progress::Decided(Verdict::Harmless(_)) => true,
        _ => false,
    }
}

impl Engine {
    pub(super) fn take_arrival(
        &mut self,
        at: Time,
        node: Arc<Place>,
        stored: &Stored,
    ) -> Result<(), Pending> {
        let (last, source) = (&stored.packet, stored.tuple.source);
        if self.flows.of_first_seq(last.seq).is_some() || self.scanners.get(&source.ip()).is_some() {
            return Ok(());
        }
        let destination = last.tuple.destination;
        let server = self.scope.owner(destination.ip(), self.now)?.unwrap_or(node);
        let target = Arc::new(Target::inbound(stored.tuple.destination));
        let history = History {
            pod: server.pod.clone(),
            ends: Ends::Inbound { server: server.clone() },
            // What lay between the exit and a drop was not reported. A SYN that is sent again is.
            sight: if self.tracing && stored.fate != Fate::Dropped { Sight::Traced } else { Sight::Partial },
            ..History::new(target, Protocol::Tcp, Tuple { source, destination }, server, at)
        };
        let started =
            self.start(Flow { first_seq: Some(last.seq), ..Flow::new(history, Seen::FromItsStart) });
        let exit = self.exits.iter().find(|exit| exit.index == last.ingress);
        let packet = Packet {
            point: Point::Receive,
            seq: last.seq,
            ttl: last.ttl,
            device: last.ingress,
            device_name: exit.map(|exit| exit.name.clone()).unwrap_or_default(),
            ..Packet::bare(Protocol::Tcp, stored.tuple)
        };
        if let Some(flow) = started.and_then(|id| self.flows.get(id)).filter(|flow| !flow.is_done()) {
            flow.on_packet(Sighting { at, namespace: self.settings.namespace, packet }, exit);
        }
        Ok(())
    }

    pub(super) fn may_turn_out_a_scan(&self, history: &History) -> bool {
        history.is_from_outside() && !self.finishing && self.now.since(history.started) < SCAN_SHOWS_IN
    }

    /// Such a client is ignored from then on.
    pub(super) fn is_scanning(&mut self, client: IpAddr) -> bool {
        let its_own =
            |case: &&Case| case.history.is_from_outside() && case.history.tuple.source.ip() == client;
        let closed = self.cases.all.values().filter(its_own).filter(|case| found_a_closed_port(case));
        if self.scanners.get(&client).is_none()
            && BTreeSet::from_iter(closed.map(|case| case.history.target.address)).len() >= SCANNED_PORTS
        {
            self.scanners.insert(client, self.now, ());
        }
        self.scanners.get(&client).is_some()
    }
}
