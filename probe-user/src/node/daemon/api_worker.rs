//! The daemon's thread for the API server. It examines its Node now and then, and posts findings as Events.

use std::{collections::HashSet, time::Duration};

use anyhow::Result;
use probe_linux::node::root::HostRoot;
use probe_model::{finding::Finding, text::printable};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::{
    condition::{self, Fault},
    events::{self, EventLimiter, Notice},
};
use crate::cluster::{self, Api, Request, not_checked};

/// This is shorter than the time for which a finding stays active.
const EXAMINE_EVERY: Duration = Duration::from_secs(300);
pub const RETRY_AFTER: Duration = Duration::from_secs(60);

/// `None` means "not checked".
type Examined = Option<Vec<Finding>>;

/// With `faults`, it keeps the Node's condition too.
pub fn start(
    request: Request,
    host: HostRoot,
    faults: Option<watch::Receiver<Option<Fault>>>,
) -> Result<(mpsc::Receiver<Examined>, EventLimiter)> {
    let ((examined, examinations), (limiter, notices)) = (mpsc::channel(1), EventLimiter::new());
    cluster::spawn(async move || attend(&request, &host, &examined, notices, faults).await)?;
    Ok((examinations, limiter))
}

async fn attend(
    request: &Request,
    host: &HostRoot,
    examined: &mpsc::Sender<Examined>,
    notices: mpsc::Receiver<Notice>,
    faults: Option<watch::Receiver<Option<Fault>>>,
) {
    let mut said = HashSet::new();
    // Errors differ in their details from one try to the next, so each topic is raised only once.
    let mut say = |note: String| {
        if said.insert(note.split(':').next().map(str::to_owned)) {
            tracing::warn!("{}", printable(&note));
        }
    };
    let api = loop {
        match Api::connect(&request.access).await {
            Ok(api) => break api,
            Err(error) => say(not_checked(&error)),
        }
        // The kubelet writes its kubeconfig only once it has registered.
        if request.access.kubeconfig.is_none() {
            return;
        }
        sleep(RETRY_AFTER).await;
    };
    let given = request.machine.as_ref().map(|identify| identify()).filter(|machine| machine.is_named);
    let (node, own_node) = watch::channel(given.map(|machine| machine.name));
    let examining = async {
        loop {
            let examination = request.examine(&api).await.map_err(|error| say(not_checked(&error))).ok();
            let pause = if examination.is_some() { EXAMINE_EVERY } else { RETRY_AFTER };
            let findings = examination.map(|examination| {
                examination.notes.into_iter().for_each(&mut say);
                node.send_replace(examination.own_node);
                examination.findings
            });
            if examined.send(findings).await.is_err() {
                break;
            }
            sleep(pause).await;
        }
    };
    tokio::join!(
        examining,
        events::post_all(&api, host, &own_node, notices),
        condition::keep(&api, own_node.clone(), faults)
    );
}
