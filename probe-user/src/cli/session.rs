//! What the live commands share: their flags, their start and their end.

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, ensure};
use probe_linux::{
    kernel,
    node::{namespaces, root::HostRoot, snapshot},
};
use probe_model::{
    event::Namespace,
    exchange::{Mode, Settings},
    expectation::{Expectation, pod_glob},
    finding::Outcome,
    node::{HookStatus, NodeInfo},
    recording::{Header, Ready},
    target::{BuiltIn, Target},
};
use tokio::{
    signal::unix::{Signal, SignalKind, signal},
    time::{Instant, sleep},
};

use super::{Found, targets::TargetFlags};
use crate::{
    cluster::{Access, Machine},
    driver::Driver,
    recording::Recorder,
    report::{Format, Report},
};

/// After a signal, a reader of stdout that has stalled is not waited for any longer.
const LAST_WORDS: Duration = Duration::from_secs(3);

#[derive(clap::Args)]
pub struct Flags {
    #[command(flatten)]
    pub targets: TargetFlags,
    /// Results go to stdout, and logs to stderr
    #[arg(long, env = "PROBE_OUTPUT", value_enum, default_value_t)]
    pub output: Format,
    /// Only this pod; globs are allowed
    #[arg(long, env = "PROBE_POD", value_name = "NAMESPACE/NAME", value_parser = pod_glob)]
    pub pod: Option<String>,
    /// Silence that counts as a failure
    #[arg(long, env = "PROBE_TIMEOUT", value_name = "DURATION", default_value = "1s", value_parser = timeout)]
    pub timeout: Duration,
    /// What is blocked on purpose: it is shown as expected, and does not make the exit status 1
    #[arg(long, env = "PROBE_EXPECT", value_name = "CAUSE[:TARGET[:POD]]", value_delimiter = ',')]
    pub expect: Vec<Expectation>,
    /// This machine's Node [default: as the kubelet names it, or the host name]
    #[arg(long, env = "PROBE_NODE_NAME", value_name = "NAME")]
    pub node_name: Option<String>,
    /// Where the host's files are
    #[arg(long, env = "PROBE_HOST_ROOT", value_name = "DIR", default_value = "/")]
    pub host_root: PathBuf,
    /// Print every connection, with its path, TTLs and NAT
    #[arg(short, long, env = "PROBE_VERBOSE", value_parser = clap::builder::FalseyValueParser::new())]
    pub verbose: bool,
}

#[derive(clap::Args)]
pub struct RecordFlag {
    /// Keep what `replay` and `diff` need. It holds no payload, environment or secret
    #[arg(long, env = "PROBE_RECORD", value_name = "FILE")]
    pub record: Option<PathBuf>,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    let span = humantime::parse_duration(text)
        .map_err(|error| format!("{error}; write it like 500ms, 30s or 5m"))?;
    if span.is_zero() || span.as_secs() > u64::from(u32::MAX) {
        Err("it must be more than zero, and less than a century".to_owned())
    } else {
        Ok(span)
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    let allowed = Duration::from_millis(50)..=Duration::from_secs(60);
    duration(text).and_then(|span| {
        if allowed.contains(&span) { Ok(span) } else { Err("it must be between 50ms and 60s".to_owned()) }
    })
}

pub struct Signals {
    interrupt: Signal,
    terminate: Signal,
    received: bool,
}

impl Signals {
    pub fn new() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            received: false,
        })
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
        }
        self.received = true;
    }

    pub async fn unless_received<T>(&mut self, work: impl Future<Output = T>) -> Option<T> {
        if self.received {
            return None;
        }
        tokio::select! {
            done = work => Some(done),
            () = self.next() => None,
        }
    }
}

/// The node, and what is to be watched on it.
pub struct Scene {
    pub host: HostRoot,
    pub node: Namespace,
    pub targets: Vec<Target>,
}

impl Scene {
    pub fn survey(flags: &Flags) -> Result<Self> {
        kernel::require_root()?;
        ensure!(flags.host_root.is_dir(), "--host-root {} is not a folder", flags.host_root.display());
        let (host, node) = (
            HostRoot::new(&flags.host_root),
            namespaces::current().context("cannot read /proc; is it mounted?")?,
        );
        Ok(Self { targets: flags.targets.resolve(&host, node)?, host, node })
    }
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
        record: Option<&Path>,
        access: Option<Access>,
    ) -> Result<Self> {
        let signals = Signals::new()?;
        let (kernel, hooks) = match kernel::load(scene.node) {
            Ok((hooks, events)) => {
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
        let missing = flags.targets.missing(&scene.targets);
        for BuiltIn { name, .. } in &missing {
            tracing::warn!(
                "{}: no address was found, so it is not watched; give one with --{}",
                name.title(),
                name.id()
            );
        }
        ensure!(
            !scene.targets.is_empty() || (mode == Mode::Daemon && !missing.is_empty()),
            "there is no target; give --imds, --api or --dns"
        );
        let name = Some(Machine { given_name: flags.node_name.clone() }.name());
        let ready = Ready {
            time: Some(SystemTime::now()),
            node: NodeInfo { name, ..scene.host.identify() },
            targets: scene.targets.clone(),
            hooks,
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
        };
        let header =
            || Header::new(settings.clone(), ready.clone(), snapshot::take(&scene.host, &ready.node));
        let (recorder, traced) =
            (record.map(|path| Recorder::create(path, &header())).transpose()?, kernel.is_some());
        let driver = Driver::start(settings, &scene.host, &scene.targets, kernel, recorder, access).await?;
        let mut report = Report::new(flags.output, mode, flags.verbose)?;
        report.ready(&ready);
        Ok(Self { driver, report, signals, ready, started: Instant::now(), traced })
    }

    /// Judges what is pending, then summarises.
    pub async fn end(mut self) -> Result<Found> {
        self.driver.finish().await.iter().for_each(|effect| self.report.take(effect));
        summarise(self.report, self.started.elapsed(), self.signals).await
    }
}

pub async fn summarise(report: Report, watched: Duration, mut signals: Signals) -> Result<Found> {
    let found = report.tally.findings + report.tally.with_outcome(Outcome::Undiagnosed) > 0;
    let impatience = async {
        if !signals.received {
            signals.next().await;
        }
        sleep(LAST_WORDS).await;
    };
    tokio::select! {
        written = report.summarise(watched).close() => written.context("the results were not written")?,
        () = impatience => {}
    }
    Ok(found)
}
