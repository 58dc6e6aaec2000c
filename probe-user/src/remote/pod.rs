//! The short-lived pod on a node that has no daemon.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::cluster::{Api, Failure, Pod};

/// Where this pod has the host's files, as the DaemonSet's does.
pub const HOST_ROOT: &str = "/host";
const TIME_TO_START: Duration = Duration::from_secs(120);

/// It needs no pod network, no DNS and no token, so it starts where those are broken.
pub fn manifest(node: &str, image: &str, lifetime: Duration) -> Value {
    let seconds = (lifetime + TIME_TO_START).as_secs();
    json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "generateName": "probe-visit-",
            "labels": { "app.kubernetes.io/name": "probe-visit", "sidecar.istio.io/inject": "false" },
        },
        "spec": {
            "nodeName": node,
            "hostNetwork": true,
            "hostPID": true,
            "dnsPolicy": "Default",
            "restartPolicy": "Never",
            "activeDeadlineSeconds": seconds,
            "terminationGracePeriodSeconds": 0,
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            "tolerations": [{ "operator": "Exists" }],
            "containers": [{
                "name": "probe",
                "image": image,
                "imagePullPolicy": "IfNotPresent",
                "command": ["sleep", seconds.to_string()],
                "securityContext": { "privileged": true, "runAsUser": 0 },
                "volumeMounts": [
                    { "name": "host", "mountPath": HOST_ROOT, "readOnly": true, "mountPropagation": "HostToContainer" },
                    { "name": "tmp", "mountPath": "/tmp" },
                ],
            }],
            "volumes": [{ "name": "host", "hostPath": { "path": "/" } }, { "name": "tmp", "emptyDir": {} }],
        },
    })
}

/// A privileged pod must not stay because a busy API server was slow to take one connection.
pub async fn delete(api: &Api, pod: &Pod) -> Result<(), Failure> {
    const TRIES: usize = 5;
    for _ in 1..TRIES {
        match api.delete_pod(pod).await {
            Err(Failure::Unreachable { .. } | Failure::Other(_)) => sleep(Duration::from_secs(1)).await,
            ending => return ending,
        }
    }
    api.delete_pod(pod).await
}

pub async fn until_running(api: &Api, Pod { metadata, .. }: &Pod) -> Result<()> {
    let started = Instant::now();
    loop {
        let pod = api.pod(&metadata.namespace, &metadata.name).await?.context("its pod was deleted")?;
        let state = pod.status.container_statuses.first().map(|own| &own["state"]);
        let trouble = state
            .map(|state| if state["waiting"].is_object() { &state["waiting"] } else { &state["terminated"] });
        let [reason, message] = ["reason", "message"]
            .map(|key| trouble.and_then(|trouble| trouble[key].as_str()).unwrap_or_default());
        match () {
            () if pod.is_running() => return Ok(()),
            () if reason.contains("Image") => {
                bail!("its image cannot be had ({reason}: {message}); give another with --image")
            }
            () if pod.status.phase == "Failed" || reason.ends_with("Error") => {
                bail!("its pod did not start: {reason} {message}{}", pod.status.message)
            }
            () if started.elapsed() > TIME_TO_START => {
                bail!("its kubelet did not start the pod in {} s", TIME_TO_START.as_secs())
            }
            () => {
                sleep((started.elapsed() / 4).clamp(Duration::from_millis(200), Duration::from_secs(2))).await
            }
        }
    }
}
