//! The Node's condition, for whatever repairs or replaces nodes.

use std::time::SystemTime;

use probe_model::{cluster::Node, target::TargetName, text::printable, words::Cause};
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use super::{api_worker::RETRY_AFTER, events::reason};
use crate::cluster::{Api, Failure};

const TYPE: &str = "ProbeNetworkFault";

/// A fault that cuts off every pod of this node.
#[derive(Clone, PartialEq, Eq)]
pub struct Fault {
    pub target: TargetName,
    pub cause: Cause,
}

async fn set(api: &Api, node: &str, fault: Option<&Fault>) -> Result<(), Failure> {
    let (status, reason, message) = match fault {
        Some(Fault { target, cause }) => (
            "True",
            reason(*cause),
            format!("No pod reaches {}. {} ({})", target.title(), cause.text().summary, cause.id()),
        ),
        None => (
            "False",
            "NoFaultSeen".to_owned(),
            "probe sees no fault of this node that cuts its pods off.".to_owned(),
        ),
    };
    let now = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
    let present: Option<Node> = api.get("/api/v1/nodes", node).await?;
    let same = present
        .into_iter()
        .flat_map(|node| node.status.conditions)
        .find(|known| known.kind == TYPE && known.status == status);
    let since = same.and_then(|known| known.last_transition_time).unwrap_or(now.clone());
    let condition = json!({
        "type": TYPE, "status": status, "reason": reason, "message": message,
        "lastHeartbeatTime": now, "lastTransitionTime": since,
    });
    api.patch_status("/api/v1/nodes", node, &json!({ "status": { "conditions": [condition] } })).await
}

pub async fn keep(
    api: &Api,
    mut node: watch::Receiver<Option<String>>,
    faults: Option<watch::Receiver<Option<Fault>>>,
) -> Option<()> {
    let (mut faults, mut has_complained) = (faults?, false);
    loop {
        let name = node.wait_for(Option::is_some).await.ok()?.clone()?;
        let fault = faults.borrow_and_update().clone();
        match set(api, &name, fault.as_ref()).await {
            Ok(()) => faults.changed().await.ok()?,
            Err(error) => {
                if !std::mem::replace(&mut has_complained, true) {
                    tracing::warn!("cannot set the Node's condition: {}", printable(&error.to_string()));
                }
                sleep(RETRY_AFTER).await;
            }
        }
    }
}
