//! `probe daemon`.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hyper::StatusCode;
use tokio::{net::TcpListener, sync::mpsc, task::spawn_blocking, time::sleep};

use super::{
    Found,
    session::{Flags, Scene, Session},
    targets::TargetFlags,
};
use crate::{
    engine::{Effect, Mode},
    model::{node::NodeInfo, target::Target},
    report::{
        Format,
        http::{self, Page},
        metrics::Metrics,
    },
};

/// The node's counters are read every few seconds, through the same loop and threads as everything else.
const STUCK_AFTER: Duration = Duration::from_secs(60);
/// On a new node the daemon may start before kube-proxy and the pods that tell the targets.
const SURVEY_WHILE_BLIND: Duration = Duration::from_secs(10);
const SURVEY: Duration = Duration::from_secs(300);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    flags: Flags,
    /// Where to serve /metrics, /healthz, /readyz and, to loopback clients only, /findings
    #[arg(long, env = "PROBE_LISTEN", value_name = "ADDR:PORT", default_value = "127.0.0.1:9654")]
    listen: SocketAddr,
}

impl Arguments {
    pub fn logs_json(&self) -> bool {
        self.flags.output == Format::Json
    }
}

struct State {
    metrics: Metrics,
    last_reading: Instant,
    traced: bool,
    has_targets: bool,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn page(&self, path: &str, client: IpAddr) -> Page {
        let unwell = |why| Page::text(StatusCode::SERVICE_UNAVAILABLE, why);
        match path {
            "/metrics" => match self.metrics.exposition() {
                Ok(body) => Page { status: StatusCode::OK, content_type: prometheus::TEXT_FORMAT, body },
                Err(error) => Page::text(StatusCode::INTERNAL_SERVER_ERROR, &error.to_string()),
            },
            "/findings" if client.is_loopback() => Page {
                status: StatusCode::OK,
                content_type: "application/x-ndjson",
                body: self.metrics.recent_findings(),
            },
            "/findings" => Page::text(
                StatusCode::FORBIDDEN,
                "findings quote the node's rules and files, so only loopback clients get them",
            ),
            "/healthz" | "/readyz" if self.last_reading.elapsed() > STUCK_AFTER => {
                unwell("the node's state has not been read for a minute")
            }
            "/readyz" if !self.traced => unwell("the eBPF programs could not be loaded; the log says why"),
            "/readyz" if !self.has_targets => unwell("no target is known yet"),
            "/healthz" | "/readyz" => Page::text(StatusCode::OK, "ok"),
            _ => Page::text(StatusCode::NOT_FOUND, "there are /metrics, /findings, /healthz and /readyz"),
        }
    }
}

pub async fn run(Arguments { flags, listen }: Arguments) -> Result<Found> {
    let listener = TcpListener::bind(listen)
        .await
        .with_context(|| format!("cannot listen on {listen}; choose another address with --listen"))?;
    let scene = Scene::survey(&flags)?;
    let mut session = Session::start(&flags, &scene, Mode::Daemon, None).await?;
    let metrics = Metrics::new()?;
    metrics.describe(&session.ready);
    let state = State {
        metrics,
        last_reading: Instant::now(),
        traced: session.traced,
        has_targets: !scene.targets.is_empty(),
    };
    let state = Arc::new(Mutex::new(state));
    let shared = state.clone();
    tokio::spawn(http::serve(listener, move |path, client| lock(&shared).page(path, client)));
    let (surveyed, mut surveys) = mpsc::channel(1);
    tokio::spawn(keep_surveying(flags.targets.clone(), scene, surveyed));
    loop {
        tokio::select! {
            effects = session.driver.next() => {
                let mut state = lock(&state);
                for effect in &effects {
                    if matches!(effect, Effect::Counters(_)) {
                        state.last_reading = Instant::now();
                    }
                    state.metrics.take(effect);
                    session.report.take(effect);
                }
            }
            Some((node, targets)) = surveys.recv() => {
                for target in targets.iter().filter(|target| !session.ready.targets.iter().any(|known| known.address == target.address)) {
                    tracing::info!(source = target.source, "now watching {target}");
                }
                session.driver.watch(&targets);
                (session.ready.node, session.ready.targets) = (node, targets);
                let mut state = lock(&state);
                state.metrics.describe(&session.ready);
                state.has_targets = !session.ready.targets.is_empty();
            }
            () = session.signals.next() => break,
        }
    }
    session.end().await;
    Ok(false)
}

async fn keep_surveying(
    flags: TargetFlags,
    mut scene: Scene,
    surveyed: mpsc::Sender<(NodeInfo, Vec<Target>)>,
) -> Option<()> {
    loop {
        sleep(if flags.missing(&scene.targets).is_empty() { SURVEY } else { SURVEY_WHILE_BLIND }).await;
        let (own_flags, host, namespace) = (flags.clone(), scene.host.clone(), scene.node);
        let (node, found) = spawn_blocking(move || {
            (host.identify(), own_flags.resolve(&host, namespace).unwrap_or_default())
        })
        .await
        .ok()?;
        // A target is not forgotten when its source goes: vanished rules are just what is to be explained.
        scene.targets.retain(|known| !found.iter().any(|target| target.kind == known.kind));
        scene.targets.extend(found);
        surveyed.send((node, scene.targets.clone())).await.ok()?;
    }
}
