//! What the live commands share: their flags, their start and their end.

use std::{path::Path, time::SystemTime};

use anyhow::{Context, Result, ensure};
use probe_linux::{
    heap, kernel,
    node::{namespaces, root::HostRoot, snapshot},
};
use probe_model::{
    exchange::{Mode, Settings},
    node::{HookStatus, NodeInfo},
    recording::{Conclusion, Header, Ready},
    target::Target,
    text::printable,
};
use tokio::time::Instant;

use super::{driver::Recording, excerpts::Excerpts};
use crate::{
    cli::{
        Found,
        ending::{Signals, summarise},
        flags::Flags,
    },
    cluster::Access,
    node::{driver::Driver, survey::Scene},
    recording::Recorder,
    report::{Report, output::Stream},
};

pub fn survey(flags: &Flags, mode: Mode, access: &Access) -> Result<Scene> {
    kernel::require_root()?;
    heap::keep_small();
    ensure!(flags.host_root.is_dir(), "--host-root {} is not a folder", flags.host_root.display());
    let node = namespaces::current().context("cannot read /proc; is it mounted?")?;
    Scene::survey(&flags.targets, mode, HostRoot::new(&flags.host_root), node, access.clone())
}

#[derive(Clone, Copy)]
pub enum Record<'a> {
    Whole(&'a Path),
    Excerpts(&'a Path),
}

pub struct Session {
    pub driver: Driver,
    pub report: Report,
    pub signals: Signals,
    pub ready: Ready,
    pub started: Instant,
    /// Whether the eBPF programs could be loaded.
    pub traced: bool,
}

impl Session {
    /// Loads the programs, and prints that they are ready.
    pub async fn start(
        flags: &Flags,
        scene: &Scene,
        mode: Mode,
        record: Option<Record<'_>>,
        access: Access,
    ) -> Result<Self> {
        let signals = Signals::new()?;
        let (kernel, hooks) =
            match kernel::load(scene.node, mode, scene.targets.iter().any(|target| target.range.is_some())) {
                Ok((mut hooks, events)) => {
                    hooks.is_for_every_query = mode == Mode::Check || (mode == Mode::Trace && flags.verbose);
                    let status = hooks.status().to_vec();
                    (Some((hooks, events)), status)
                }
                Err(error) if mode == Mode::Trace => {
                    return Err(error.into());
                }
                Err(error) => (
                    None,
                    vec![HookStatus {
                        name: "ebpf".to_owned(),
                        available: false,
                        note: Some(error.to_string()),
                    }],
                ),
            };
        for (name, why) in &scene.missing {
            tracing::warn!("{}: {}", name.title(), printable(why));
        }
        ensure!(
            !scene.targets.is_empty()
                || !flags.targets.others.is_empty()
                || (mode == Mode::Daemon && !scene.missing.is_empty()),
            "there is no target; give --imds, --api, --dns or --target"
        );
        let name = Some(super::machine::name(flags));
        let ready = Ready {
            time: Some(SystemTime::now()),
            node: NodeInfo { name, ..scene.info.clone() },
            targets: scene.targets.clone(),
            hooks,
            clock: super::machine::clock(),
        };
        for hook in ready.hooks.iter().filter(|hook| !hook.available) {
            tracing::warn!("{} is not available: {}", hook.name, hook.note.as_deref().unwrap_or_default());
        }
        let settings = Settings {
            mode,
            node: ready.node.clone(),
            namespace: scene.node,
            timeout: flags.timeout,
            expectations: flags.expect.clone(),
            pod: flags.pod.clone(),
            sees_connect: ready.hooks.iter().any(|hook| hook.name == "connect" && hook.available),
            sees_tokens: true,
            instance: scene.host.instance(),
            paths: flags.verbose,
            passages: false,
        };
        let header =
            || Header::new(settings.clone(), ready.clone(), snapshot::take(&scene.host, &ready.node));
        let recorder = match record {
            None => Recording::None,
            Some(Record::Whole(path)) => Recording::Whole(Recorder::create(path, &header())?),
            Some(Record::Excerpts(folder)) => {
                Recording::Excerpts(Box::new(Excerpts::create(folder, header())?))
            }
        };
        let stream = if matches!(record, Some(Record::Whole(path)) if path == "-") {
            Stream::Stderr
        } else {
            Stream::Stdout
        };
        let traced = kernel.is_some();
        let driver = Driver::start(settings, &scene.host, &scene.targets, kernel, recorder, access).await?;
        let mut report = Report::to(stream, flags.output, mode, flags.verbose)?;
        report.ready(&ready);
        heap::release_code();
        Ok(Self { driver, report, signals, ready, started: Instant::now(), traced })
    }

    /// Watches what a later survey has found.
    pub fn adopt(&mut self, scene: Scene) {
        let is_known =
            |target: &&Target| self.ready.targets.iter().any(|known| known.address == target.address);
        for target in scene.targets.iter().filter(|target| !is_known(target)) {
            tracing::info!(source = %target.source, "now watching {target}");
        }
        self.driver.watch(&scene.targets);
        self.ready.node = NodeInfo { name: self.ready.node.name.take(), ..scene.info };
        self.ready.targets = scene.targets;
    }

    /// Judges what is pending, then summarises.
    pub async fn end(mut self) -> Result<Found> {
        self.driver.finish().await.iter().for_each(|effect| self.report.take(effect));
        self.driver.conclude(&Conclusion {
            blind_spots: self.report.tally.blind_spots.clone(),
            ..Conclusion::default()
        });
        summarise(self.report, self.started.elapsed(), self.signals).await
    }
}
