//! When a node was recording the requests that came in. It proves nothing of any other time.

use std::{collections::BTreeMap, net::SocketAddr, time::Duration};

use probe_model::{exchange::Input, recording::Milestone, time::Time};

/// Later ones are joined to the last.
const MAX_GAPS: usize = 4096;

#[derive(Default)]
pub struct Coverage {
    /// How long a request that gets no answer may wait before it is written.
    delay: Duration,
    pub first: Option<Time>,
    pub now: Time,
    is_finished: bool,
    /// From when to when each was watched.
    served: BTreeMap<SocketAddr, (Time, Option<Time>)>,
    /// When events were lost or left out.
    gaps: Vec<(Time, Time)>,
    /// The run of several nodes that it was part of, and when that began here.
    go: Option<(u64, Time)>,
    done: Option<Time>,
    /// It went on until all nodes of its run were done.
    outlasted_the_run: bool,
}

impl Coverage {
    pub fn new(timeout: Duration) -> Self {
        Self { delay: timeout.saturating_add(Duration::from_millis(250)), ..Self::default() }
    }

    pub fn hear(&mut self, input: &Input) {
        match *input {
            Input::Tick(at) | Input::Finish(at) => {
                (self.first, self.now) = (self.first.or(Some(at)), self.now.max(at));
                self.is_finished |= matches!(input, Input::Finish(_));
            }
            Input::LostOf { at, .. } => self.note_gap(self.now.min(at), at),
            Input::Unlisted { since, until } => self.note_gap(since, until),
            Input::Reached(Milestone::Go(run), at) => self.go = Some((run, at)),
            Input::Reached(Milestone::Done, at) => self.done = Some(at),
            Input::Reached(Milestone::Stop, _) => self.outlasted_the_run = true,
            Input::Targets(ref targets) => {
                let served = || targets.iter().flat_map(|target| &target.served);
                for (_, (_, until)) in
                    self.served.iter_mut().filter(|(known, _)| !served().any(|address| address == *known))
                {
                    until.get_or_insert(self.now);
                }
                served().for_each(|address| _ = self.served.entry(*address).or_insert((self.now, None)));
            }
            _ => {}
        }
    }

    pub fn note_gap(&mut self, since: Time, until: Time) {
        let is_full = self.gaps.len() >= MAX_GAPS;
        match self.gaps.last_mut() {
            Some(last) if is_full || since <= last.1 => *last = (last.0.min(since), last.1.max(until)),
            _ => self.gaps.push((since, until)),
        }
    }

    pub fn addresses(&self) -> impl Iterator<Item = &SocketAddr> {
        self.served.keys()
    }

    /// Whether a request for `address` would be in the recording, at whichever time of this span it came.
    pub fn has(&self, address: SocketAddr, (first, last): (Time, Time)) -> bool {
        let is_written = if self.is_finished { last <= self.now } else { last + self.delay <= self.now };
        self.served
            .get(&address)
            .is_some_and(|(since, until)| *since <= first && until.is_none_or(|until| last <= until))
            && is_written
            && !self.gaps.iter().any(|(since, until)| *since <= last && first <= *until)
    }

    /// A span of `far` that holds the moment `at` of this node, if their run says so. That needs no clock.
    pub fn span_by_run(&self, at: Time, travel: Duration, far: &Self) -> Option<(Time, Time)> {
        let ((run, go), (far_run, _)) = (self.go?, far.go?);
        let is_within = run == far_run && go <= at && at + travel <= self.done?;
        (is_within && far.outlasted_the_run).then_some((far.first?, far.now))
    }
}
