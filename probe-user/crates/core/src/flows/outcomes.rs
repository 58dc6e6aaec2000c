//! Ends flows, counts each once, and keeps what it showed as evidence for the others.

use std::time::Duration;

use probe_model::{
    digest::{FlowNote, Kind, Precedent, Success},
    event::{Namespace, Protocol},
    exchange::{Effect, Mode},
    finding::{Connection, Finding, Outcome},
    passage::Passage,
    target::Dialect,
    time::Time,
    words::Cause,
};

use super::{
    Engine,
    cases::Progress,
    flow::{Flow, Stage},
    passage::{crossing, passage},
    review::{Clock, Review, review},
    table::FlowId,
};
use crate::{explain::path, history::History, memory::client_key};

impl Engine {
    /// An idle connection gives way to a new one. If it stalls later, it is taken up as one under way.
    pub(super) fn make_room(&mut self, namespace: Namespace) {
        if let Some(id) = self.flows.idlest_if_full(namespace) {
            if !self.settle(id) {
                self.count_working(id);
            }
            self.flows.remove(id);
        }
    }

    /// A flow that works stays in the table, since it may yet stall.
    pub(super) fn rest(&mut self, id: FlowId) {
        self.flows.awake.remove(&id);
        let Some(flow) = self.flows.get(id) else { return };
        (flow.case, flow.minor_loss) = (None, None);
        if flow.history.protocol == Protocol::Udp || flow.history.has_far_client() || self.finishing {
            self.conclude_working(id);
        } else if flow.history.answered.is_some() {
            self.count_working(id);
        }
    }

    /// Untraced, an answer shows only at the close, and a watch may stay open for hours.
    pub(super) fn count_long_lived(&mut self) {
        const LONG: Duration = Duration::from_secs(30);
        let now = self.now;
        let lasting = |flow: &Flow| {
            !flow.is_counted()
                && flow.failure.is_none()
                && flow.history.established.is_some_and(|at| now.since(at) > LONG)
        };
        let ids: Vec<FlowId> =
            self.flows.unfinished().filter(|(_, flow)| lasting(flow)).map(|(id, _)| id).collect();
        for id in ids {
            if !self.flows.awake.contains(&id) {
                self.count_working(id);
            }
        }
    }

    fn count_working(&mut self, id: FlowId) {
        let outcome = match self.flows.peek(id) {
            // A proxy shakes hands at once, and its own connection is judged.
            Some(Flow { history, .. })
                if history.target.dialect == Dialect::Tcp && history.is_taken_by_proxy() =>
            {
                Outcome::Proxied
            }
            Some(flow) if flow.stage == Stage::Slow => Outcome::Slow,
            _ => Outcome::Ok,
        };
        self.count(id, outcome, None);
    }

    pub(super) fn conclude_working(&mut self, id: FlowId) {
        self.count_working(id);
        self.flows.finish(id);
    }

    pub(super) fn conclude(&mut self, id: FlowId, outcome: Outcome, finding: Option<Finding>) {
        self.count(id, outcome, finding);
        self.flows.finish(id);
    }

    fn count(&mut self, id: FlowId, outcome: Outcome, finding: Option<Finding>) {
        let started = self.flows.peek(id).and_then(|flow| self.time_of_day(flow.history.started));
        let cause = finding.as_ref().map(|finding| finding.diagnosis.cause());
        let Some(flow) = self.flows.get(id) else { return };
        let is_news = !flow.is_counted() || cause.is_some() || outcome == Outcome::Undiagnosed;
        if !flow.is_done() {
            flow.stage = Stage::Counted;
        }
        // The kernel counts the daemon's DNS queries. It follows those that work only now and then.
        let is_sampled = self.settings.mode == Mode::Daemon
            && flow.history.protocol == Protocol::Udp
            && cause.is_none()
            && outcome != Outcome::Undiagnosed;
        if !is_news {
            return;
        }

        let (node, has_failed) =
            (self.settings.namespace, cause.is_some() || outcome == Outcome::Undiagnosed);
        let connection = Connection {
            replaces: flow.counted_as.replace(outcome),
            started,
            passage: self
                .settings
                .passages
                .then(|| Box::new(Passage { finding, ..passage(flow, has_failed, node, &self.exits) })),
            ..connection(flow, outcome, cause, self.settings.paths.then_some(node))
        };
        if let Some(retention) = self.retention.as_mut().filter(|_| flow.record_state.is_held()) {
            flow.record_state.note(FlowNote::Counted(outcome));
            let (history, Connection { client, address, endpoint, .. }) = (&flow.history, &connection);
            if !is_sampled {
                let kind = Kind { target: connection.target.clone(), outcome, is_inbound: client.is_remote };
                retention.count(kind, flow.count);
            }
            if !is_sampled && !client.is_remote && matches!(outcome, Outcome::Ok | Outcome::Slow) {
                let success = Success {
                    namespace: client.namespace,
                    ip: client.ip,
                    target: *address,
                    endpoint: *endpoint,
                };
                retention.note_precedent(Precedent::Worked(success), history.started);
            }
            if self.settings.mode != Mode::Daemon && self.settings.pod.is_none() {
                retention.list_crossing(history, || crossing(flow, node, &self.exits));
            }
        }
        if outcome == Outcome::Ok {
            self.lease.cleared(&flow.history);
        }
        for (precedent, at) in precedents(flow, outcome, node, self.now) {
            if let Precedent::Hops { hops, .. } = precedent {
                self.effects.push(Effect::HopLimitNeeded(hops.saturating_add(1)));
            }
            self.learn(precedent, at);
        }
        if !is_sampled {
            self.effects.push(Effect::Connection(Box::new(connection)));
        }
    }

    pub(super) fn close_flows_of(&mut self, namespace: Namespace) {
        let clock = Clock::new(&self.settings, self.now, true);
        let flows = self.flows.unfinished().filter(|(_, flow)| flow.history.place().namespace == namespace);
        for (id, review) in flows.map(|(id, flow)| (id, review(flow, &clock))).collect::<Vec<_>>() {
            match review {
                _ if self.flows.peek(id).is_some_and(|flow| flow.failure.is_some()) => {}
                Review::Failing { symptom, .. } => {
                    let decided = self.flows.get(id).and_then(|flow| self.cases.all.get(&flow.case?));
                    match decided.map(|case| &case.progress) {
                        Some(Progress::Decided(_)) => self.publish(id, &symptom),
                        _ => self.conclude(id, Outcome::Abandoned, None),
                    }
                }
                Review::Working | Review::Over(Outcome::Ok) => self.conclude_working(id),
                Review::Over(outcome) => self.conclude(id, outcome, None),
                Review::Waiting => self.conclude(id, Outcome::Abandoned, None),
            }
            self.settle(id);
        }
        self.cases.forget(namespace);
    }
}

/// What a flow that has ended so shows about the others.
fn precedents(flow: &Flow, outcome: Outcome, node: Namespace, now: Time) -> Vec<(Precedent, Time)> {
    let (history, mut found) = (&flow.history, Vec::new());
    let ((namespace, ip), target, endpoint) =
        (client_key(history), history.target.address, history.endpoint());
    // Only a flow that was seen on the wire shows which endpoint answered, and to what address.
    let was_followed = (history.departure.is_some() || endpoint != target) && !history.is_taken_by_proxy();
    if let Some(at) = history.established.or(history.answered).filter(|_| flow.is_whole() && was_followed) {
        let device = history.departure.as_ref().map(|left| left.sighting.packet.device);
        found.push((Precedent::EndpointAnswered { target, endpoint, device }, at));
        found.extend(history.place().is_node().then_some((Precedent::HostAnswered { endpoint }, now)));
        found.extend(
            left_as_pod(history, node).then_some((Precedent::PodsAreRouted { is_ipv4: ip.is_ipv4() }, at)),
        );
    }
    let hops = history.hops().filter(|_| history.target.is_metadata());
    found.extend(hops.map(|hops| (Precedent::Hops { namespace, ip, hops }, now)));
    if outcome == Outcome::Ok && history.status == Some(200) {
        found.push((
            Precedent::ImdsAnswered { namespace, ip, process: history.process.name.clone() },
            flow.last_seen,
        ));
    }
    found
}

/// Whether a pod's request left by an uplink with no SNAT on the node.
fn left_as_pod(history: &History, node: Namespace) -> bool {
    let departure = history.departure.as_ref().filter(|departure| {
        !departure.tunnel && history.place().attachments.last().is_some_and(|veth| !veth.shared)
    });
    departure.is_some_and(|departure| {
        history.source_on_entering(node) == departure.sighting.packet.tuple.source.ip()
    })
}

fn connection(flow: &Flow, outcome: Outcome, cause: Option<Cause>, paths: Option<Namespace>) -> Connection {
    let history = &flow.history;

    let path = |reply| paths.map(|node| path::one_way(history, reply, node, None)).unwrap_or_default();
    Connection {
        target: history.target.name.clone(),
        address: history.target.address,
        client: history.client(),
        endpoint: history.endpoint(),
        by_check: history.process.is_check,
        count: flow.count,
        outcome,
        replaces: None,
        cause,
        started: None,
        latency: history
            .established
            .or(history.answered)
            .filter(|_| flow.is_whole())
            .map(|at| at.since(history.started)),
        protocol: history.protocol,
        method: history.method,
        status: history.status,
        request_path: path(false),
        reply_path: path(true),
        passage: None,
    }
}
