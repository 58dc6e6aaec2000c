//! What a workstation does with Nodes and pods: it finds them, makes and deletes its own, and runs commands in them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, anyhow, ensure};
use http_body_util::{BodyExt, Limited};
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use kube::{
    api::{AttachParams, AttachedProcess, DeleteParams, PostParams},
    core::Request,
};
use probe_model::{
    cluster::{Metadata, Node},
    text::listed,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::api::{Api, Failure};

/// Where the chart is installed unless the user says otherwise.
pub const USUAL_NAMESPACE: &str = "kube-system";
const MAX_OBJECTS: u32 = 50_000;
const MAX_PAGE_BYTES: usize = 16 << 20;

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub node_name: String,
    host_network: bool,
    containers: Vec<Value>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub phase: String,
    pub message: String,
    pub container_statuses: Vec<Value>,
}

/// Why probe cannot run on this Node.
pub fn why_unfit(node: &Node) -> Option<&'static str> {
    let label = |key| node.metadata.labels.get(key).map(String::as_str);
    if label("kubernetes.io/os").is_some_and(|system| system != "linux") {
        return Some("it does not run Linux");
    }
    (label("eks.amazonaws.com/compute-type") == Some("fargate"))
        .then_some("it is on Fargate, which allows no privileged pod")
}

fn pods_of(namespace: &str) -> String {
    format!("/api/v1/namespaces/{namespace}/pods")
}

impl Pod {
    pub fn title(&self) -> String {
        format!("{}/{}", self.metadata.namespace, self.metadata.name)
    }

    pub fn is_running(&self) -> bool {
        self.metadata.deletion_timestamp.is_none()
            && self
                .status
                .container_statuses
                .iter()
                .any(|own| own["name"] == "probe" && own["state"]["running"].is_object())
    }
}

/// The server's own words for a refusal are lost in the upgrade to a WebSocket.
fn upgrade_failed(error: kube::Error, what: &str) -> anyhow::Error {
    match error {
        kube::Error::UpgradeConnection(kube::client::UpgradeConnectionError::ProtocolSwitch(status))
            if status == 403 =>
        {
            anyhow!("forbidden: {what} takes both `get` and `create` there")
        }
        other => anyhow!("cannot use {what}; the API server may not reach the kubelet ({other})"),
    }
}

impl Api {
    pub fn default_namespace(&self) -> &str {
        self.client.default_namespace()
    }

    pub fn whole_pod_name(&self, name: &str, namespace: Option<&str>) -> String {
        if name.contains('/') {
            name.to_owned()
        } else {
            format!("{}/{name}", namespace.unwrap_or(self.default_namespace()))
        }
    }

    /// Each name, with why probe cannot run there.
    pub async fn nodes(&self, labels: Option<&str>) -> Result<Vec<(String, Option<&'static str>)>> {
        let mut names = Vec::new();
        let take = |node: Node| names.push((node.metadata.name.clone(), why_unfit(&node)));
        let is_whole = self.list_where("/api/v1/nodes", labels, MAX_OBJECTS, take).await;
        ensure!(is_whole.context("cannot list the Nodes")?, "there are over {MAX_OBJECTS} Nodes");
        Ok(names)
    }

    pub async fn pod(&self, namespace: &str, name: &str) -> Result<Option<Pod>, Failure> {
        self.get(&pods_of(namespace), name).await
    }

    pub async fn each_pod(
        &self,
        namespace: Option<&str>,
        labels: Option<&str>,
        each: impl FnMut(Pod),
    ) -> Result<(), Failure> {
        let path = namespace.map_or("/api/v1/pods".to_owned(), pods_of);
        let is_whole = self.list_where(&path, labels, MAX_OBJECTS, each).await?;
        is_whole.then_some(()).ok_or_else(|| Failure::Other(format!("there are over {MAX_OBJECTS} pods")))
    }

    /// The running pods of probe's DaemonSet. Whoever can make pods in a namespace can pass for it there, so only the
    /// namespace that the user named is trusted, or else the chart's.
    pub async fn daemons(&self, named: Option<&str>) -> Result<Vec<Pod>, Failure> {
        let found = self.daemons_in(Some(named.unwrap_or(USUAL_NAMESPACE))).await?;
        if found.is_empty() && named.is_some() {
            return Ok(self.daemons_in(Some(USUAL_NAMESPACE)).await.unwrap_or_default());
        }
        Ok(found)
    }

    /// Asks the user to choose, if pods in other namespaces claim to be the daemon.
    pub async fn daemons_elsewhere(&self) -> Option<String> {
        let namespaces = BTreeSet::from_iter(
            self.daemons_in(None).await.ok()?.into_iter().map(|pod| pod.metadata.namespace),
        );
        (!namespaces.is_empty()).then(|| {
            format!(
                "pods in {} have the label of probe's daemon, which anybody can give a pod. To use those of a namespace \
                 that you trust, name it with --probe-namespace",
                listed(&Vec::from_iter(namespaces))
            )
        })
    }

    async fn daemons_in(&self, namespace: Option<&str>) -> Result<Vec<Pod>, Failure> {
        let mut pods = Vec::new();
        let keep = |pod: Pod| {
            let is_daemon = pod.spec.host_network
                && pod.metadata.owner_references.iter().any(|owner| owner.kind == "DaemonSet");
            pods.extend((is_daemon && pod.is_running()).then_some(pod));
        };
        self.each_pod(namespace, Some("app.kubernetes.io/name=probe"), keep).await.map(|()| pods)
    }

    pub async fn create_pod(&self, namespace: &str, pod: &Value) -> Result<Pod, Failure> {
        self.send(
            Request::new(pods_of(namespace)).create(&PostParams::default(), pod.to_string().into_bytes()),
        )
        .await
    }

    pub async fn delete_pod(&self, Pod { metadata, .. }: &Pod) -> Result<(), Failure> {
        let at_once = DeleteParams::default().grace_period(0);
        self.send::<IgnoredAny>(Request::new(pods_of(&metadata.namespace)).delete(&metadata.name, &at_once))
            .await
            .map(drop)
    }

    fn beside(&self, pod: &Pod) -> kube::Api<k8s_openapi::api::core::v1::Pod> {
        kube::Api::namespaced(self.client.clone(), &pod.metadata.namespace)
    }

    pub async fn exec(&self, pod: &Pod, command: &[&str]) -> Result<AttachedProcess> {
        const BUFFER: usize = 256 << 10;
        let streams = AttachParams::default()
            .container("probe")
            .stdin(true)
            .max_stdin_buf_size(BUFFER)
            .max_stdout_buf_size(BUFFER);
        self.beside(pod)
            .exec(&pod.metadata.name, command.iter().copied(), &streams)
            .await
            .map_err(|error| upgrade_failed(error, "pods/exec"))
    }

    /// A page of a daemon, as a client on its own node gets it.
    pub async fn page(&self, daemon: &Pod, path: &str) -> Result<String> {
        let port = daemon
            .spec
            .containers
            .iter()
            .find_map(|container| container["ports"][0]["containerPort"].as_u64())
            .context("its pod has no port")? as u16;
        let mut forwarder = self
            .beside(daemon)
            .portforward(&daemon.metadata.name, &[port])
            .await
            .map_err(|error| upgrade_failed(error, "pods/portforward"))?;
        let stream = forwarder.take_stream(port).context("the port was not forwarded")?;
        let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = hyper::Request::get(path).header("host", "localhost").body(String::new())?;
        let response = sender.send_request(request).await.context("its port does not answer")?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        let body = Limited::new(response.into_body(), MAX_PAGE_BYTES).collect().await;
        Ok(String::from_utf8(body.map_err(anyhow::Error::from_boxed)?.to_bytes().into())?)
    }
}
