//! Feeds the engine and carries out its look-ups and leases, for every live command.

mod workers;

use std::{
    future::pending,
    io,
    os::fd::AsRawFd,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, UNIX_EPOCH},
};

use anyhow::{Context, Result, anyhow};
use probe_core::Engine;
use probe_linux::{
    heap,
    kernel::{self, Depth, Events, Hooks},
    node::{exits::Changes, journal::Journal},
    requests::dns::check_query_id,
};
use probe_model::{
    event::Protocol,
    exchange::{Effect, Input, Mode, Settings},
    recording::{Conclusion, Milestone},
    target::Target,
    time::Time,
};
use tokio::{
    io::{Interest, unix::AsyncFd},
    sync::mpsc,
    time::{Instant, sleep_until, timeout},
};

use self::workers::{HookCommand, Workers};
use super::{excerpts::Excerpts, survey::Inventory};
use crate::{cluster::Access, recording::Recorder};

const BUSY_TICK: Duration = Duration::from_millis(25);
const IDLE_TICK: Duration = Duration::from_secs(5);
/// The kernel's tables of requests are polled, since a change there wakes nobody.
const SWEEP: Duration = Duration::from_millis(250);
/// The first record after a reading costs its packet a wake-up, so readings are at least this far apart.
const BATCH: Duration = Duration::from_millis(3);
/// Bounds how long a flood can keep signals and answers waiting.
const RECORDS_PER_TURN: usize = 1024;
/// Pod churn changes links and routes all the time, and each change would cost a dump.
const EXITS_REFRESH: Duration = Duration::from_millis(250);
const LONGEST_FINISH: Duration = Duration::from_secs(10);

pub enum Recording {
    None,
    Whole(Recorder),
    Excerpts(Box<Excerpts>),
}

impl Recording {
    fn record(&mut self, input: &Input) {
        match self {
            Self::None => {}
            Self::Whole(recorder) => recorder.record(input),
            Self::Excerpts(excerpts) => excerpts.record(input),
        }
    }

    fn flush(&mut self) {
        match self {
            Self::None => {}
            Self::Whole(recorder) => recorder.flush(),
            Self::Excerpts(excerpts) => excerpts.flush(),
        }
    }
}

pub struct Driver {
    engine: Engine,
    events: Option<AsyncFd<Events>>,
    changes: AsyncFd<Changes>,
    workers: Workers,
    recorder: Recording,
    inbox: mpsc::UnboundedReceiver<Input>,
    last_tick: Instant,
    booted: Duration,
    refresh_exits: Option<Instant>,
    effects: Vec<Effect>,
    last_sweep: Instant,
    last_drain: Instant,
    /// The time-out, and how long silence is held.
    patience: (Duration, Duration),
    /// The ring held more than one turn takes.
    is_behind: bool,
    /// Set when the node's links change, for whoever follows the targets.
    pub rewired: Arc<AtomicBool>,
}

fn watch_readable<T: AsRawFd>(source: T) -> io::Result<AsyncFd<T>> {
    // SAFETY: both sources own their one descriptor, and neither replaces or closes it while it lives.
    Ok(unsafe { AsyncFd::register_with_interest(source, Interest::READABLE) }?)
}

impl Driver {
    /// When this returns, the hooks are live.
    pub async fn start(
        settings: Settings,
        inventory: &Inventory,
        kernel: Option<(Hooks, Events)>,
        recorder: Recording,
        access: Access,
    ) -> Result<Self> {
        let changes = Changes::subscribe().context("cannot watch the node's links")?;
        let (mut hooks, events) = kernel.unzip();
        let start_journal = |hooks: &mut Hooks| {
            anyhow::Ok(Journal::start(settings.namespace, inventory.host.clone(), hooks.authors()?)?)
        };
        let journal =
            hooks.as_mut().filter(|_| settings.mode != Mode::Check).map(start_journal).and_then(|started| {
                started
                    .inspect_err(|error| {
                        tracing::warn!("findings will not say what changed: {}", error.root_cause())
                    })
                    .ok()
            });
        let (outbox, inbox) = mpsc::unbounded_channel();
        let mut driver = Self {
            workers: Workers::start(settings.namespace, &inventory.host, hooks, journal, access, outbox)?,
            events: events.map(watch_readable).transpose()?,
            changes: watch_readable(changes)?,
            engine: match recorder {
                Recording::None => Engine::new(settings.clone()),
                _ => Engine::recording(settings.clone()),
            },
            inbox,
            recorder,
            last_tick: Instant::now(),
            booted: Duration::ZERO,
            refresh_exits: None,
            effects: Vec::new(),
            last_sweep: Instant::now(),
            last_drain: Instant::now(),
            patience: (settings.timeout, settings.silence_hold()),
            is_behind: false,
            rewired: Arc::default(),
        };
        driver.follow_the_clock();
        driver.feed(Input::Tick(kernel::now()));
        driver.workers.command(HookCommand::RefreshExits);
        driver.workers.command(HookCommand::Trace(match settings.mode {
            Mode::Daemon => Depth::Nothing,
            Mode::Trace if !settings.paths => Depth::Paths,
            Mode::Trace | Mode::Check => Depth::Everything,
        }));
        // Targets come last, so that no connection is seen only in part.
        driver.watch_inbound(inventory);
        driver.watch(&inventory.targets);
        // The first look-up is the baseline of the node's counters, which must precede every connection.
        let (mut has_targets, mut has_baseline) = (false, false);
        while !(has_targets && has_baseline) {
            let input = driver.inbox.recv().await.context("a worker thread ended")?;
            has_targets |= matches!(input, Input::Targets(_));
            has_baseline |= matches!(input, Input::Answer(..));
            driver.feed(input);
        }
        heap::release();
        Ok(driver)
    }

    /// The wall clock is often stepped soon after a boot.
    fn follow_the_clock(&mut self) {
        let booted =
            UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(kernel::now().since(Time::default()));
        if booted.abs_diff(self.booted) > Duration::from_millis(500) {
            self.booted = booted;
            self.feed(Input::Booted(booted));
        }
    }

    pub fn watch(&mut self, targets: &[Target]) {
        self.workers.command(HookCommand::Watch(targets.to_vec()));
    }

    pub fn watch_inbound(&mut self, inventory: &Inventory) {
        inventory
            .published
            .iter()
            .for_each(|published| self.workers.command(HookCommand::WatchInbound(published.clone())));
    }

    /// Returns once the kernel watches them.
    pub async fn watch_now(&mut self, targets: &[Target]) {
        self.watch(targets);
        while let Some(input) = self.inbox.recv().await {
            let is_done = matches!(input, Input::Targets(_));
            self.feed(input);
            if is_done {
                break;
            }
        }
    }

    /// Whether all that the kernel has reported has been taken in.
    pub fn has_caught_up(&mut self) -> bool {
        self.drain().is_some() && !self.engine.has_backlog()
    }

    pub fn feed(&mut self, mut input: Input) {
        match &mut input {
            Input::Event(event) => event.mark_if_checks(check_query_id),
            Input::Timed(timed) if timed.connect.protocol == Protocol::Udp => {
                timed.connect.process.is_check =
                    (timed.answer_seq >> 16) as u16 == check_query_id(timed.answer_seq as u16)
            }
            _ => {}
        }
        let effects = self.engine.step(input);
        self.engine.take_records().iter().for_each(|input| self.recorder.record(input));
        for effect in effects {
            if let (
                Effect::Announced(finding) | Effect::Finding { finding, repeat: false, is_announced: false },
                Recording::Excerpts(excerpts),
            ) = (&effect, &mut self.recorder)
            {
                excerpts.note_finding(finding.diagnosis.cause());
            }
            match effect {
                Effect::Lookup(lookup) => self.workers.look_up(lookup),
                Effect::Lease(true) => self.workers.command(HookCommand::Trace(Depth::Everything)),
                Effect::Lease(false) => self.workers.command(HookCommand::Trace(Depth::Nothing)),
                news => self.effects.push(news),
            }
        }
    }

    /// Waits for news. Nothing is lost if the future is dropped.
    pub async fn next(&mut self) -> Vec<Effect> {
        while self.effects.is_empty() {
            let tick = (self.last_tick + self.tick_length()).min(self.last_sweep + SWEEP);
            let ring = async {
                // The ring wakes only a reader that had caught up, so one that has not comes back by itself.
                match &self.events {
                    Some(_) if self.is_behind => tokio::task::yield_now().await,
                    Some(events) => {
                        let ready = events.readable().await;
                        sleep_until(self.last_drain + BATCH).await;
                        _ = ready.map(|mut ready| ready.clear_ready());
                    }
                    None => pending().await,
                }
            };
            tokio::select! {
                Some(input) = self.inbox.recv() => self.feed(input),
                _ = ring => {}
                () = sleep_until(tick) => {}
                Ok(mut ready) = self.changes.readable(), if self.refresh_exits.is_none() => {
                    ready.clear_ready();
                    self.refresh_exits = Some(Instant::now() + EXITS_REFRESH);
                }
                () = sleep_until(self.refresh_exits.unwrap_or(tick)), if self.refresh_exits.is_some() => {
                    self.refresh_exits = None;
                    self.changes.get_ref().clear();
                    self.workers.command(HookCommand::RefreshExits);
                    self.rewired.store(true, Ordering::Relaxed);
                    self.feed(Input::Rewired);
                }
            }
            self.drain();
        }
        std::mem::take(&mut self.effects)
    }

    fn tick_length(&self) -> Duration {
        if self.engine.wants_ticks() { BUSY_TICK } else { IDLE_TICK }
    }

    /// Gives the engine what the ring holds. If that empties it: the time up to which all was given.
    fn drain(&mut self) -> Option<Time> {
        while let Ok(input) = self.inbox.try_recv() {
            self.feed(input);
        }
        let (now, mut inputs) = (kernel::now(), Vec::new());
        let emptied =
            self.events.as_mut().is_none_or(|events| events.get_mut().drain(RECORDS_PER_TURN, &mut inputs));
        self.is_behind = !emptied;
        if !inputs.is_empty() {
            self.last_drain = Instant::now();
        }
        if self.last_sweep.elapsed() >= SWEEP {
            self.last_sweep = Instant::now();
            let (timeout, hold) = self.patience;
            self.events.iter_mut().for_each(|events| events.get_mut().sweep(now, timeout, hold, &mut inputs));
        }
        if self.last_tick.elapsed() >= if inputs.is_empty() { self.tick_length() } else { BUSY_TICK } {
            self.last_tick = Instant::now();
            self.follow_the_clock();
            // While records are waiting, the engine's time is that of the latest one that it has seen.
            inputs.push(Input::Tick(if emptied { now } else { Time::default() }));
        }
        inputs.into_iter().for_each(|input| self.feed(input));
        self.recorder.flush();
        emptied.then_some(now)
    }

    /// Judges what is pending.
    pub async fn finish(&mut self) -> Vec<Effect> {
        const MOST_TURNS: usize = 16;
        let now = (0..MOST_TURNS).find_map(|_| self.drain()).unwrap_or_default();
        let (mut last, (patience, _)) = (Vec::new(), self.patience);
        self.events.iter_mut().for_each(|events| events.get_mut().sweep_all(now, patience, &mut last));
        last.into_iter().for_each(|input| self.feed(input));
        self.feed(Input::Finish(now));
        let settle = async {
            while !self.engine.is_settled() {
                let Some(input) = self.inbox.recv().await else { break };
                self.feed(input);
            }
        };
        if timeout(LONGEST_FINISH, settle).await.is_err() {
            tracing::warn!("the node did not answer in time; some connections were not judged");
        }
        self.recorder.flush();
        std::mem::take(&mut self.effects)
    }

    pub fn note(&mut self, milestone: Milestone) {
        self.feed(Input::Reached(milestone, kernel::now()));
    }

    pub fn recording_failure(&self) -> Option<&io::Error> {
        if let Recording::Whole(recorder) = &self.recorder { recorder.failure() } else { None }
    }

    /// Ends the recording with what the engine does not know. Fails if that is not whole.
    pub fn conclude(mut self, conclusion: &Conclusion) -> Result<()> {
        self.recorder.record(&Input::Concluded(Box::new(conclusion.clone())));
        self.recorder.flush();
        self.recording_failure().map_or(Ok(()), |error| Err(anyhow!("the recording is not whole: {error}")))
    }
}
