//! Takes the requests that the kernel found slow to findings: one for each client, target and largest stage.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use probe_model::{
    diagnosis::Diagnosis,
    event::{Connect, Namespace, Process, Protocol},
    exchange::{Effect, LONGEST_DNS_WAIT, Mode},
    expectation::pod_matches,
    finding::{Finding, Outcome},
    node::Place,
    target::TargetName,
    time::Time,
    timing::{Aim, Served, Stage, Timed, Timings, Whose},
    words::{Fault, say},
};

use super::{
    Engine,
    cases::{CaseId, Progress},
    flow::Flow,
};
use crate::{
    explain::{Verdict, slow::SlowRequest},
    facts::Pending,
    history::History,
    recent::Recent,
};

/// A connection may yet claim a look-up, and a drop on the way needs a moment for its diagnosis.
const HELD_FOR: Duration = Duration::from_millis(100);
/// Many slow requests share one reading of the node.
const STATE_LASTS: Duration = Duration::from_secs(3);
const MAX_HELD: usize = 4096;

struct Held {
    timed: Timed,
    history: History,
    loss: Option<CaseId>,
    taken: Time,
}

/// A client and its target. A look-up has many ports, and so has 0.
type Loser = (SocketAddr, SocketAddr);

fn loser(history: &History) -> Loser {
    let port = if history.protocol == Protocol::Tcp { history.tuple.source.port() } else { 0 };
    ((history.tuple.source.ip(), port).into(), history.target.address)
}

#[derive(Default)]
pub struct Slow {
    held: VecDeque<Held>,
    /// The case of each client's latest drop, and whether that was of a reply.
    losses: Recent<Loser, (CaseId, bool)>,
    /// How many there were of each kind, and the worst.
    kinds: Recent<(Namespace, IpAddr, SocketAddr, Stage), (u64, Diagnosis)>,
}

impl Slow {
    pub fn is_busy(&self) -> bool {
        !self.held.is_empty()
    }

    pub fn note_loss(&mut self, flow: &Flow) {
        if let (Some(loss), Some(case)) = (&flow.loss, flow.case) {
            self.losses.insert(loser(&flow.history), loss.sighting.at, (case, loss.sighting.packet.reply));
        }
    }

    pub fn carry(&mut self, ended: Time) {
        self.held.retain(|held| held.timed.ended != ended);
    }

    pub fn expire(&mut self, now: Time, kinds_after: Option<Duration>) {
        self.losses.expire(now, Duration::from_secs(60));
        kinds_after.into_iter().for_each(|span| self.kinds.expire(now, span));
    }
}

impl Engine {
    fn is_wanted_pod(&self, place: &Place) -> bool {
        self.settings.pod.as_deref().is_none_or(|glob| pod_matches(glob, place.pod.as_deref()))
    }

    /// A resolver asks again within that time, and the look-up is then one slow request and no failure.
    pub(super) fn may_turn_out_slow(&self, history: &History) -> bool {
        self.settings.slow.is_some()
            && history.protocol == Protocol::Udp
            && !(history.process.is_check || history.has_far_client() || self.finishing)
            && self.now.since(history.started) < LONGEST_DNS_WAIT
    }

    /// Gives what a recording may keep of it.
    pub(super) fn take_timed(&mut self, timed: &Timed) -> Result<Option<Timed>, Pending> {
        let is_lookup = timed.connect.protocol == Protocol::Udp;
        let place = match is_lookup {
            true => self.scope.owner(timed.connect.tuple.source.ip(), self.now)?,
            false => self.scope.place(timed.namespace, self.now)?,
        };
        let Some(place) = place else { return Ok(None) };
        let mut timed = timed.clone();
        if place.namespace != timed.namespace {
            let process = Process { is_check: timed.connect.process.is_check, ..Process::default() };
            (timed.namespace, timed.connect) = (place.namespace, Connect { process, ..timed.connect });
        }
        if let Some(served) = timed.served.take() {
            let server = self.scope.place(served.namespace, self.now)?;
            timed.served = server.map(|place| Served { pod: place.pod.clone(), ..served });
        }
        if let Some((namespace, _)) = timed.queue
            && self.scope.place(namespace, self.now)?.is_none()
        {
            // Where nodes share a kernel, the qdisc may be another's.
            timed.budget.shift(Stage::Queue, Stage::Network, u32::MAX);
            timed.queue = None;
        }
        let history = self.history(timed.started, place, &timed.connect)?;
        let Some(history) = history.filter(|history| self.is_wanted(history)) else { return Ok(None) };
        self.now = self.now.max(timed.ended);
        if self.slow.held.len() >= MAX_HELD {
            self.count_lost(1);
            return Ok(None);
        }
        self.relieve_flows(&history, &timed);
        let kept = timed.clone();
        let loss = self.slow.losses.get(&loser(&history)).filter(|(at, _)| *at >= timed.started);
        // Only the drop shows that it was the server that had to send again.
        if let Some((at, (_, true))) = loss {
            let mut lost =
                (timed.ended.since(at).as_micros() as u32).saturating_sub(timed.budget[Stage::Resend]);
            for stage in [Stage::Server, Stage::Network].into_iter().filter(|_| timed.resends == 0) {
                lost = timed.budget.shift(stage, Stage::Resend, lost);
            }
        }
        self.slow.held.push_back(Held {
            loss: loss.map(|(_, (case, _))| *case),
            timed,
            history,
            taken: self.now,
        });
        Ok(Some(kept))
    }

    /// Its flows are slow. A query that a later one has stood in for is over.
    fn relieve_flows(&mut self, history: &History, timed: &Timed) {
        let own = |id: &&u64| {
            self.flows.peek(**id).is_some_and(|flow| {
                loser(&flow.history) == loser(history)
                    && flow.history.started <= timed.ended
                    && flow.last_seen >= timed.started
            })
        };
        for id in Vec::from_iter(self.flows.awake.iter().filter(own).copied()) {
            let Some(flow) = self.flows.get(id) else { continue };
            let was_unanswered =
                flow.history.answered.is_none() && flow.failure.is_none() && flow.rejection.is_none();
            if history.protocol == Protocol::Tcp {
                flow.slow_down();
            } else if was_unanswered
                && timed.resends > 0
                && timed.ended.since(flow.history.started) >= timed.budget.of(Stage::Resend) / timed.resends
            {
                self.conclude(id, Outcome::Slow, None);
            }
        }
    }

    pub(super) fn take_served(&mut self, served: &Served) -> Result<Option<Served>, Pending> {
        let place = self.scope.place(served.namespace, self.now)?;
        let place = place.filter(|place| self.settings.mode != Mode::Daemon && self.is_wanted_pod(place));
        let served = place.map(|place| Served { pod: place.pod.clone(), ..served.clone() });
        self.effects.extend(served.clone().map(|served| Effect::Served(Box::new(served))));
        Ok(served)
    }

    pub(super) fn take_timings(
        &mut self,
        Timings { client, target, histogram }: &Timings,
    ) -> Result<(), Pending> {
        let place = match *client {
            Whose::Namespace(namespace) => self.scope.place(namespace, self.now)?,
            Whose::Address(address) => self.scope.owner(address, self.now)?,
        };
        let target = match *target {
            Aim::Address(address) => self.target(address, Protocol::Tcp).map(|target| target.name.clone()),
            Aim::Range(address, prefix_length) => {
                self.range(address, prefix_length).map(|target| target.name.clone())
            }
            Aim::Inbound => Some(TargetName::INBOUND),
        };
        if let Some(target) = target.filter(|_| place.is_some_and(|place| self.is_wanted_pod(&place))) {
            let requests = histogram.requests();
            self.retention.iter_mut().for_each(|retention| retention.count_timed(target.clone(), requests));
            self.effects.push(Effect::Timed {
                target,
                requests,
                histogram: Some(Box::new(histogram.clone())),
            });
        }
        Ok(())
    }

    pub(super) fn review_slow(&mut self) {
        let is_due = |held: &mut Held, now: Time, finishing| finishing || now.since(held.taken) >= HELD_FOR;
        while let Some(held) = self.slow.held.pop_front_if(|held| is_due(held, self.now, self.finishing)) {
            self.retention.iter_mut().for_each(|retention| retention.needs_tick = true);
            match self.diagnose_slow(&held) {
                Ok(diagnosis) => self.report_slow(&held, diagnosis),
                Err(pending) => {
                    self.slow.held.push_front(held);
                    return self.ask(pending);
                }
            }
        }
    }

    fn diagnose_slow(&self, Held { timed, history, loss, taken }: &Held) -> Result<Diagnosis, Pending> {
        let (loss, is_unexplained) =
            match loss.and_then(|case| self.cases.all.get(&case)).map(|case| &case.progress) {
                Some(Progress::Decided(Verdict::Found(diagnosis))) => (Some(diagnosis), false),
                Some(Progress::Awaiting(_) | Progress::Runnable) => return Err(Pending(Vec::new())),
                _ => (None, loss.is_some()),
            };
        let since = Time(taken.0.saturating_sub(STATE_LASTS.as_nanos() as u64));
        let (client, node) = (history.place().namespace, self.settings.namespace);
        let mut diagnosis =
            SlowRequest { timed, client, node, loss, facts: &self.facts, since }.diagnose()?;
        diagnosis.evidence.retain(|line| !is_unexplained || *line != say::loss_unseen());
        Ok(diagnosis)
    }

    fn report_slow(&mut self, Held { timed, history, .. }: &Held, diagnosis: Diagnosis) {
        let (client, address) = (history.client(), history.target.address);
        let key = (client.namespace, client.ip, address, timed.budget.largest());
        let (count, worst) = self.slow.kinds.remove(&key).unwrap_or((0, diagnosis.clone()));
        let is_worse = worst.timed.as_ref().is_none_or(|worst| timed.budget.total() > worst.budget.total());
        let mut worst = if is_worse { diagnosis } else { worst };
        if let Fault::Slow(slow) = &mut worst.fault {
            (slow.slow_requests, slow.requests) = (count + 1, timed.requests.max(count + 1));
        }
        self.slow.kinds.insert(key, self.now, (count + 1, worst.clone()));
        let finding = self.finding(worst, history.target.name.clone(), client, timed.ended);
        self.count_finding(&Finding { address: Some(address), ..finding });
    }
}
