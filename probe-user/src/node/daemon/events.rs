//! Turns findings into Events on the Pod and the Node, so that `kubectl describe` shows the answer.

use std::{
    collections::HashMap,
    time::{Duration, Instant, SystemTime},
};

use probe_linux::node::{pods, root::HostRoot};
use probe_model::{
    finding::Finding,
    target::TargetName,
    text::printable,
    words::{Cause, Fault},
};
use serde_json::{Value, json};
use tokio::{
    sync::{mpsc, watch},
    time::sleep,
};

use super::api_worker::RETRY_AFTER;
use crate::{
    cluster::{Api, Failure},
    report::{card::change_line, json},
};

/// The API server keeps an Event for an hour.
const REPEAT_AFTER: Duration = Duration::from_secs(900);
/// After a burst of this many, one Event goes out in each `PACE`.
const BURST: u32 = 25;
const PACE: Duration = Duration::from_secs(30);
const MAX_QUEUED: usize = 64;
const MAX_REMEMBERED: usize = 1024;
const MOST_TRIES: usize = 10;
const MAX_MESSAGE_BYTES: usize = 1024;

/// An Event that waits to be posted: on a pod, or else on the Node.
pub struct Notice {
    pod: Option<String>,
    cause: Cause,
    message: String,
    at: SystemTime,
}

/// Lets each cause and target through once in a while for each pod, and for the Node.
pub struct EventLimiter {
    notices: mpsc::Sender<Notice>,
    announced: HashMap<(Cause, TargetName, Option<String>), Instant>,
}

impl EventLimiter {
    pub(super) fn new() -> (Self, mpsc::Receiver<Notice>) {
        let (notices, queue) = mpsc::channel(MAX_QUEUED);
        (Self { notices, announced: HashMap::new() }, queue)
    }

    /// What finds no room is tried again at the finding's next repeat.
    pub fn announce(&mut self, finding: &Finding) {
        let cause = finding.diagnosis.cause();
        if finding.expected || cause == Cause::NodeNotRegistered {
            return;
        }
        let pod = finding.pod().map(str::to_owned);
        for pod in [None].into_iter().chain(pod.map(Some)) {
            let key = (cause, finding.target.clone(), pod.clone());
            if self.announced.get(&key).is_some_and(|at| at.elapsed() < REPEAT_AFTER) {
                continue;
            }
            let Ok(room) = self.notices.try_reserve() else { return };
            self.announced.retain(|_, at| at.elapsed() < REPEAT_AFTER);
            if self.announced.len() < MAX_REMEMBERED {
                self.announced.insert(key, Instant::now());
                let message = message(finding, pod.is_none());
                room.send(Notice { pod, cause, message, at: SystemTime::now() });
            }
        }
    }
}

/// Evidence quotes the node's rules and files, which a pod's owner is not shown.
fn message(finding: &Finding, for_node: bool) -> String {
    let (diagnosis, text) = (&finding.diagnosis, finding.diagnosis.cause().text());
    let mut parts = vec![format!("{} ({}): {}", text.id, finding.subject(), diagnosis.summary())];
    if let Fault::ImdsHopLimit(fault) = &diagnosis.fault {
        parts.push(format!("It needs hop limit {}.", fault.needed_hop_limit));
    }
    parts.extend(diagnosis.changed.as_deref().map(json::changed).and_then(|mut changed| {
        if !for_node {
            changed["what"] = "the Node's Event says what".into();
        }
        Some(format!("Changed {}.", change_line(&changed)?))
    }));
    parts.extend(diagnosis.origin.as_ref().map(|origin| origin.summary()));
    parts
        .extend(diagnosis.evidence.iter().filter(|_| for_node).take(2).map(|line| format!("Proof: {line}.")));
    parts.push(format!("Fix: {}", if for_node { diagnosis.fix() } else { text.fix.to_owned() }));
    let mut message = printable(&parts.join(" ")).into_owned();
    message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
    message
}

/// `imds-hop-limit` becomes `ImdsHopLimit`.
pub fn reason(cause: Cause) -> String {
    cause.id().split('-').map(|word| word[..1].to_uppercase() + &word[1..]).collect()
}

/// The Event and its namespace. `None` if what it is about is gone.
fn event(notice: &Notice, host: &HostRoot, node: Option<&str>) -> Option<(String, Value)> {
    // `kubectl describe` finds Events by UID. The kubelet too gives a Node's name for that.
    let (namespace, object) = match &notice.pod {
        Some(pod) => {
            let ((namespace, name), uid) = (pod.split_once('/')?, pods::uid_of_name(host, pod)?);
            (
                namespace,
                json!({ "kind": "Pod", "apiVersion": "v1", "namespace": namespace, "name": name, "uid": uid }),
            )
        }
        None => ("default", json!({ "kind": "Node", "name": node?, "uid": node? })),
    };
    let at = humantime::format_rfc3339_seconds(notice.at).to_string();
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": { "generateName": "probe-", "namespace": namespace },
        "involvedObject": object,
        "type": "Warning",
        "reason": reason(notice.cause),
        "message": notice.message,
        "source": { "component": "probe", "host": node },
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    });
    Some((namespace.to_owned(), event))
}

pub async fn post_all(
    api: &Api,
    host: &HostRoot,
    node: &watch::Receiver<Option<String>>,
    mut notices: mpsc::Receiver<Notice>,
) {
    let (mut paid_until, mut has_complained) = (Instant::now(), false);
    while let Some(notice) = notices.recv().await {
        let Some((namespace, event)) = event(&notice, host, node.borrow().as_deref()) else { continue };
        paid_until = paid_until.max(Instant::now()) + PACE;
        sleep(paid_until.duration_since(Instant::now()).saturating_sub(PACE * BURST)).await;
        for _ in 0..MOST_TRIES {
            let Err(error) = api.create(&format!("/api/v1/namespaces/{namespace}/events"), &event).await
            else {
                break;
            };
            if !std::mem::replace(&mut has_complained, true) {
                tracing::warn!("cannot post Events: {}", printable(&error.to_string()));
            }
            if matches!(error, Failure::NotFound | Failure::Refused(_)) {
                break;
            }
            sleep(RETRY_AFTER).await;
        }
    }
}
