//! What the live commands share: their start and their end.

use std::{future::pending, path::PathBuf, time::SystemTime};

use anyhow::{Context, Result, ensure};
use probe_linux::{
    heap, kernel,
    node::{namespaces, root::HostRoot, snapshot},
};
use probe_model::{
    exchange::{Effect, Mode, Settings},
    node::{HookStatus, NodeInfo},
    recording::{Conclusion, Header, Milestone, Ready},
    target::Target,
    text::printable,
};
use tokio::time::Instant;

use super::{
    driver::{Driver, Recording},
    excerpts::Excerpts,
    link::{Instructions, Link},
    survey::Inventory,
};
use crate::{
    aws::Aws,
    cluster::Access,
    plan::{Plan, Results},
    protocol::FromNode,
    recording::Recorder,
    report::{
        Format, Report,
        ending::{Found, summarise},
        output::Stream,
    },
    signals::Signals,
};

pub fn survey(plan: &Plan, mode: Mode, access: &Access) -> Result<Inventory> {
    kernel::require_root()?;
    heap::keep_small();
    ensure!(plan.host_root().is_dir(), "--host-root {} is not a folder", plan.host_root().display());
    let node = namespaces::current().context("cannot read /proc; is it mounted?")?;
    Inventory::survey(&plan.targets, mode, HostRoot::new(plan.host_root()), node, access.clone())
}

/// Who gets the results.
pub enum Recipient {
    User(Results),
    /// The daemon's log, with the folder for excerpts.
    DaemonLog(Format, Option<PathBuf>),
    /// It gets the recording, and makes the report itself.
    Workstation(Link),
}

pub struct Session {
    pub driver: Driver,
    pub report: Report,
    pub signals: Signals,
    pub ready: Ready,
    pub started: Instant,
    /// Whether the eBPF programs could be loaded.
    pub traced: bool,
    pub link: Option<Link>,
}

impl Session {
    /// Loads the programs, and prints that they are ready.
    pub async fn start(
        plan: &Plan,
        inventory: &Inventory,
        mode: Mode,
        recipient: Recipient,
        access: Access,
    ) -> Result<Self> {
        let signals = Signals::new()?;
        let ranges = inventory.targets.iter().any(|target| target.range.is_some());
        let wanted = kernel::Wanted { ranges, inbound: plan.targets.inbound, slow: plan.slow };
        let (kernel, hooks) = match kernel::load(inventory.node, mode, wanted) {
            Ok((mut hooks, events)) => {
                hooks.is_for_every_query = mode == Mode::Check || (mode == Mode::Trace && plan.verbose);
                let status = hooks.status().to_vec();
                (Some((hooks, events)), status)
            }
            Err(error) if mode == Mode::Trace => {
                return Err(error.into());
            }
            Err(error) => (
                None,
                vec![HookStatus { name: "ebpf".to_owned(), available: false, note: Some(error.to_string()) }],
            ),
        };
        for (name, why) in &inventory.missing {
            tracing::warn!("{}: {}", name.title(), printable(why));
        }
        ensure!(
            !inventory.targets.is_empty()
                || !plan.targets.others.is_empty()
                || plan.targets.inbound
                || (mode == Mode::Daemon && !inventory.missing.is_empty()),
            "there is no target; give --imds, --api, --dns or --target"
        );
        let name = Some(super::machine::name(plan));
        let ready = Ready {
            time: Some(SystemTime::now()),
            node: NodeInfo { name, ..inventory.info.clone() },
            targets: inventory.targets.clone(),
            hooks,
            clock: super::machine::clock(),
        };
        for hook in ready.hooks.iter().filter(|hook| !hook.available) {
            tracing::warn!("{} is not available: {}", hook.name, hook.note.as_deref().unwrap_or_default());
        }
        let settings = Settings {
            mode,
            node: ready.node.clone(),
            namespace: inventory.node,
            timeout: plan.timeout(),
            expectations: plan.expect.clone(),
            pod: plan.pod.clone(),
            sees_connect: ready.hooks.iter().any(|hook| hook.name == "connect" && hook.available),
            sees_tokens: true,
            instance: inventory.host.instance(),
            slow: plan.slow,
            inbound: plan.targets.inbound,
            paths: plan.verbose,
            passages: false,
        };
        let header =
            || Header::new(settings.clone(), ready.clone(), snapshot::take(&inventory.host, &ready.node));
        let asks_aws = matches!(recipient, Recipient::User(Results { asks_aws: true, .. }));
        let (recorder, stream, format, link) = match recipient {
            Recipient::User(Results { format, record: None, .. }) | Recipient::DaemonLog(format, None) => {
                (Recording::None, Stream::Stdout, format, None)
            }
            Recipient::User(Results { format, record: Some(path), .. }) => {
                let stream = if path.as_os_str() == "-" { Stream::Stderr } else { Stream::Stdout };
                (Recording::Whole(Recorder::create(&path, &header())?), stream, format, None)
            }
            Recipient::DaemonLog(format, Some(folder)) => (
                Recording::Excerpts(Box::new(Excerpts::create(&folder, header())?)),
                Stream::Stdout,
                format,
                None,
            ),
            Recipient::Workstation(link) => {
                let recorder = Recorder::start(Box::new(link.clone()), &header())?;
                (Recording::Whole(recorder), Stream::Nowhere, Format::Json, Some(link))
            }
        };
        let traced = kernel.is_some();
        let driver = Driver::start(settings.clone(), inventory, kernel, recorder, access).await?;
        let mut report = Report::to(stream, format, mode, plan.verbose)?;
        if asks_aws {
            report.ask(Aws::new(false));
        }
        report.tally.take_settings(&settings, &ready.targets);
        report.ready(&ready);
        heap::release();
        Ok(Self { driver, report, signals, ready, started: Instant::now(), traced, link })
    }

    /// Watches what a later survey has found.
    pub fn adopt(&mut self, inventory: Inventory) {
        let is_known =
            |target: &&Target| self.ready.targets.iter().any(|known| known.address == target.address);
        for target in inventory.targets.iter().filter(|target| !is_known(target)) {
            tracing::info!(source = %target.source, "now watching {target}");
        }
        self.driver.watch_inbound(&inventory);
        self.driver.watch(&inventory.targets);
        self.ready.node = NodeInfo { name: self.ready.node.name.take(), ..inventory.info };
        self.ready.targets = inventory.targets;
    }

    pub fn take(&mut self, effects: &[Effect]) {
        for effect in effects {
            self.report.take(effect);
            self.link.iter().for_each(|link| link.announce(effect));
        }
    }

    /// Whether anybody still gets what is found. A workstation gets nothing but the recording.
    pub fn is_heard(&self) -> bool {
        self.report.is_heard() && (self.link.is_none() || self.driver.recording_failure().is_none())
    }

    /// Waits until all nodes of a workstation's run are recording.
    pub async fn wait_for_go(&mut self) {
        if let Some(Instructions { run: Some(run), .. }) = self
            .say_and_watch(&FromNode::Ready, |instructions| instructions.may_go || instructions.must_finish)
            .await
        {
            self.driver.note(Milestone::Go(run));
        }
    }

    /// Waits until all nodes are done, since they may be asking a server on this one.
    pub async fn wait_for_the_others(&mut self) {
        if self.link.is_some() {
            self.driver.note(Milestone::Done);
        }
        if self
            .say_and_watch(&FromNode::Done, |_| false)
            .await
            .is_some_and(|instructions| instructions.are_all_done)
        {
            self.driver.note(Milestone::Stop);
        }
    }

    /// `None` at once if there is no workstation, or after a signal.
    async fn say_and_watch(
        &mut self,
        frame: &FromNode,
        has_come: fn(&Instructions) -> bool,
    ) -> Option<Instructions> {
        let link = self.link.clone()?;
        link.send(frame);
        while !self.signals.received && self.is_heard() {
            tokio::select! {
                effects = self.driver.next() => self.take(&effects),
                instructions = link.until(has_come) => return Some(instructions),
                () = self.signals.next() => {}
            }
        }
        None
    }

    /// Judges what is pending, then summarises.
    pub async fn end(mut self) -> Result<Found> {
        let last = self.driver.finish().await;
        self.take(&last);
        self.report.await_revisions(&mut self.signals, &mut []).await;
        let conclusion =
            Conclusion { blind_spots: self.report.tally.blind_spots.clone(), ..Conclusion::default() };
        self.conclude(&conclusion).await
    }

    pub async fn conclude(self, conclusion: &Conclusion) -> Result<Found> {
        let recorded = self.driver.conclude(conclusion);
        let found = summarise(self.report, self.started.elapsed(), self.signals).await?;
        recorded.map(|()| found)
    }
}

/// Waits until a signal or the workstation ends this node's own part.
pub async fn until_interrupted(signals: &mut Signals, link: Option<&Link>) {
    let told = async {
        match link {
            Some(link) => link.until(|instructions| instructions.must_finish).await,
            None => pending().await,
        }
    };
    if !signals.received {
        tokio::select! {
            () = signals.next() => {}
            _ = told => {}
        }
    }
}
