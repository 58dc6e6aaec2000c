//! Reads what the cluster's causes rest on, and no more: a healthy node costs one or two GETs.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use probe_core::diagnose_cluster;
use probe_model::{
    cluster::{Census, Coverage, Node, NodeClaim, Pod},
    words::Cause,
};
use serde::de::DeserializeOwned;

use super::{
    Machine,
    api::{Api, Failure},
};

const NODES: &str = "/api/v1/nodes";
const CLAIMS: [&str; 2] = ["/apis/karpenter.sh/v1/nodeclaims", "/apis/karpenter.sh/v1beta1/nodeclaims"];
const SYSTEM_PODS: &str = "/api/v1/namespaces/kube-system/pods";
/// Ten times the nodes that Kubernetes supports.
const MAX_OBJECTS: u32 = 50_000;
/// Every node of a large cluster may ask at once. Pods come by name, and cloud controllers' sort early.
const MAX_SYSTEM_PODS: u32 = 300;

/// Also gives a note for each part that could not be read.
pub async fn take(api: &Api, machine: Option<&Machine>) -> Result<(Census, Vec<String>)> {
    let (coverage, nodes) = match machine {
        Some(machine) => own_node(api, machine).await?,
        None => (Coverage::Cluster, all(api, NODES).await?),
    };
    let mut notes = Vec::new();
    let has_karpenter = nodes.iter().any(Node::is_karpenters);
    let claims = match coverage {
        Coverage::Cluster => Some(claims(api, None).await),
        _ if has_karpenter => Some(claims(api, nodes[0].claim_name()).await),
        _ => None,
    };
    let claims = match claims {
        Some(Err(Failure::NotFound)) if !has_karpenter => None,
        claims => claims.and_then(|claims| {
            claims.map_err(|error| notes.push(format!("NodeClaims were not checked: {error}"))).ok()
        }),
    };
    let (server, at) = (api.server.clone(), SystemTime::now());
    let mut census = Census { server, at, coverage, nodes, claims, cloud_controllers: None };
    if diagnose_cluster(&census).iter().any(|diagnosis| diagnosis.cause() == Cause::NodeUninitialized) {
        match cloud_controllers(api).await {
            Ok(pods) => census.cloud_controllers = pods,
            Err(error) => notes.push(format!("The cloud controller was not checked: {error}")),
        }
    }
    Ok((census, notes))
}

async fn each<T: DeserializeOwned>(api: &Api, path: &str, take: impl FnMut(T)) -> Result<(), Failure> {
    let is_whole = api.list(path, MAX_OBJECTS, take).await?;
    is_whole.then_some(()).ok_or_else(|| Failure::Other(format!("{path} has over {MAX_OBJECTS} objects")))
}

async fn all<T: DeserializeOwned>(api: &Api, path: &str) -> Result<Vec<T>, Failure> {
    let mut objects = Vec::new();
    each(api, path, |object| objects.push(object)).await.map(|()| objects)
}

async fn own_node(api: &Api, machine: &Machine) -> Result<(Coverage, Vec<Node>)> {
    let name = machine.name.to_lowercase();
    if let Some(node) = api.get(NODES, &name).await? {
        return Ok((Coverage::ThisNode, vec![node]));
    }
    let (likeness, mut nodes, mut best) = (|node: &Node| machine.likeness(node), 0, None::<Node>);
    let consider = |node: Node| {
        nodes += 1;
        if node.metadata.name == name || likeness(&node) > best.as_ref().map_or(0, likeness) {
            best = Some(node);
        }
    };
    each(api, NODES, consider).await?;
    ensure!(best.is_some() || !machine.is_booting(), "this machine has just booted, and has no Node yet");
    Ok(best.map_or((Coverage::Unregistered { name, nodes }, Vec::new()), |node| {
        (Coverage::ThisNode, vec![node])
    }))
}

/// The claim called `name` if it exists, or else all.
async fn claims(api: &Api, name: Option<&str>) -> Result<Vec<NodeClaim>, Failure> {
    for path in CLAIMS {
        if let Some(name) = name
            && let Some(claim) = api.get(path, name).await?
        {
            return Ok(vec![claim]);
        }
        match all(api, path).await {
            Err(Failure::NotFound) => {}
            claims => return claims,
        }
    }
    Err(Failure::NotFound)
}

/// `None` if there is none among those that were read, but there are more.
async fn cloud_controllers(api: &Api) -> Result<Option<Vec<Pod>>, Failure> {
    let mut pods = Vec::new();
    let keep = |pod: Pod| pods.extend(pod.metadata.name.contains("cloud-controller").then_some(pod));
    let is_whole = api.list(SYSTEM_PODS, MAX_SYSTEM_PODS, keep).await?;
    Ok((is_whole || !pods.is_empty()).then_some(pods))
}
