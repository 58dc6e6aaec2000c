//! `probe daemon`.

mod api_worker;
mod condition;
mod cut_off;
mod events;
mod http;
mod metrics;

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use hyper::StatusCode;
use nix::sys::socket::{setsockopt, sockopt::Ipv6V6Only};
use probe_linux::node::topology::Topology;
use probe_model::{
    exchange::{Effect, Mode},
    finding::Finding,
    text::printable,
};
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::mpsc,
    task::spawn_blocking,
    time::sleep,
};

use self::{cut_off::CutOff, http::Page, metrics::Metrics};
use super::session::{self, Recipient, Session};
use crate::{
    cluster::Access,
    plan::{Daemon, Plan},
    report::ending::Found,
};

/// The node's counters are read every few seconds, through the same loop and threads as everything else.
const STUCK_AFTER: Duration = Duration::from_secs(60);

const LOOK_FOR_UNSEEN_PODS: Duration = Duration::from_secs(60);
/// The daemon reports itself blind for this long after a failed look-up or lost events.
const BLIND_FOR: Duration = Duration::from_secs(60);

/// `[::]` means every address, also where IPv6 is turned off or kept apart from IPv4.
async fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    if !(address.is_ipv6() && address.ip().is_unspecified()) {
        return TcpListener::bind(address).await;
    }
    let Ok(socket) = TcpSocket::new_v6() else {
        return TcpListener::bind((Ipv4Addr::UNSPECIFIED, address.port())).await;
    };
    setsockopt(&socket, Ipv6V6Only, &false)?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(1024)
}

struct State {
    metrics: Metrics,
    last_reading: Instant,
    traced: bool,
    has_targets: bool,
    unseen_pods: Option<String>,
    /// What was last missed, and when.
    missed: Option<(Instant, String)>,
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(PoisonError::into_inner)
}

impl State {
    fn blind_spot(&self) -> Option<&str> {
        let missed = self.missed.as_ref().filter(|(at, _)| at.elapsed() < BLIND_FOR);
        self.unseen_pods.as_deref().or(missed.map(|(_, why)| why.as_str()))
    }

    fn page(&self, path: &str, client: IpAddr) -> Page {
        let unwell = |why: &str| Page::text(StatusCode::SERVICE_UNAVAILABLE, why);
        self.metrics.note_blind(self.blind_spot().is_some());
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
            "/readyz" if let Some(why) = self.blind_spot() => unwell(&printable(why)),
            "/healthz" | "/readyz" => Page::text(StatusCode::OK, "ok"),
            _ => Page::text(StatusCode::NOT_FOUND, "there are /metrics, /findings, /healthz and /readyz"),
        }
    }
}

pub async fn run(plan: Plan, access: Access, daemon: Daemon) -> Result<Found> {
    let Daemon { format, listen, record_dir, posts_events, sets_condition } = daemon;
    let mut listeners = Vec::new();
    for address in listen {
        let advice = || format!("cannot listen on {address}; choose another address with --listen");
        listeners.push(bind(address).await.with_context(advice)?);
    }
    let request = super::machine::request(access, &plan);
    let inventory = session::survey(&plan, Mode::Daemon, &request.access)?;
    let mut session = Session::start(
        &plan,
        &inventory,
        Mode::Daemon,
        Recipient::DaemonLog(format, record_dir),
        request.access.clone(),
    )
    .await?;
    let metrics =
        Metrics::new(plan.targets.others.iter().map(|spec| spec.name.clone()), plan.targets.inbound)?;
    metrics.describe(&session.ready);
    let state = State {
        metrics,
        last_reading: Instant::now(),
        traced: session.traced,
        has_targets: !inventory.targets.is_empty() || plan.targets.inbound,
        unseen_pods: None,
        missed: None,
    };
    let state = Arc::new(Mutex::new(state));
    let (node, host) = (inventory.node, inventory.host.clone());
    let look_for_unseen_pods = move || Topology::new(node, host.clone()).blind_spot();
    let (looked, mut unseen_pods) = mpsc::channel(1);
    let first = spawn_blocking(look_for_unseen_pods.clone()).await?;
    lock(&state).unseen_pods.clone_from(&first);
    looked.send(first).await?;
    tokio::spawn(async move {
        loop {
            sleep(LOOK_FOR_UNSEEN_PODS).await;
            let Ok(unseen) = spawn_blocking(look_for_unseen_pods.clone()).await else { break };
            _ = looked.send(unseen).await;
        }
    });
    for listener in listeners {
        let state = state.clone();
        tokio::spawn(http::serve(listener, move |path, client| lock(&state).page(path, client)));
    }
    let (mut cut_off, (fault, faults)) = (CutOff::default(), tokio::sync::watch::channel(None));
    let (mut examinations, mut limiter) =
        api_worker::start(request, inventory.host.clone(), sets_condition.then_some(faults))?;
    let mut standing: Vec<Finding> = Vec::new();
    let mut scenes = inventory.follow(session.driver.rewired.clone())?;
    loop {
        let effects = tokio::select! {
            effects = session.driver.next() => effects,
            Some(examined) = examinations.recv() => {
                lock(&state).metrics.note_cluster_checked(examined.is_some());
                examined.map(|found| as_effects(found, &mut standing)).unwrap_or_default()
            }
            Some(unseen) = unseen_pods.recv() => {
                unseen.iter().for_each(|why| session.report.take(&Effect::Blind(why.clone())));
                lock(&state).unseen_pods = unseen;
                continue;
            }
            Some(inventory) = scenes.recv() => {
                session.adopt(inventory);
                let mut state = lock(&state);
                state.metrics.describe(&session.ready);
                state.has_targets = !session.ready.targets.is_empty() || plan.targets.inbound;
                continue;
            }
            () = session.signals.next() => break,
        };
        let mut state = lock(&state);
        for effect in &effects {
            match effect {
                Effect::Counters(_) => state.last_reading = Instant::now(),
                Effect::Blind(why) => state.missed = Some((Instant::now(), why.clone())),
                Effect::Lost(1..) => {
                    state.missed = Some((Instant::now(), "events were lost in the last minute".to_owned()))
                }
                Effect::Finding { finding, .. } if posts_events => limiter.announce(finding),
                _ => {}
            }
            state.metrics.take(effect);
            session.report.take(effect);
            cut_off.take(effect);
        }
        CutOff::TARGETS
            .iter()
            .for_each(|vital| state.metrics.note_cut_off(&vital.name, cut_off.is_cut_off(&vital.name)));
        fault.send_if_modified(|known| std::mem::replace(known, cut_off.fault()) != *known);
    }
    session.end().await.map(|_| false)
}

/// What the last examination of the cluster found too is a repeat.
fn as_effects(found: Vec<Finding>, standing: &mut Vec<Finding>) -> Vec<Effect> {
    let before = std::mem::replace(standing, found);
    let effect = |finding: &Finding| {
        Effect::finding(finding.clone(), before.iter().any(|known| known.is_repeated_by(finding)))
    };
    standing.iter().map(effect).collect()
}
