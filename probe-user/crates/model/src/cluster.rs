//! The few fields of Kubernetes objects that the cluster's causes rest on, named as the API names them.

use std::{collections::BTreeMap, time::SystemTime};

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub labels: BTreeMap<String, String>,
    pub creation_timestamp: Option<String>,
    pub deletion_timestamp: Option<String>,
    pub owner_references: Vec<Owner>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Owner {
    pub kind: String,
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Node {
    pub metadata: Metadata,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub taints: Vec<Taint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Taint {
    pub key: String,
    pub time_added: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeStatus {
    pub addresses: Vec<NodeAddress>,
    pub node_info: NodeSystem,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeAddress {
    pub address: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSystem {
    #[serde(rename = "bootID")]
    pub boot_id: String,
}

impl Node {
    pub fn has_label(&self, key: &str) -> bool {
        self.metadata.labels.contains_key(key)
    }

    pub fn is_karpenters(&self) -> bool {
        self.has_label("karpenter.sh/nodepool") || self.claim_name().is_some()
    }

    pub fn claim_name(&self) -> Option<&str> {
        let owners = &self.metadata.owner_references;
        owners.iter().find(|owner| owner.kind == "NodeClaim").map(|owner| owner.name.as_str())
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeClaim {
    pub metadata: Metadata,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    #[serde(rename = "providerID")]
    pub provider_id: String,
    pub node_name: String,
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub last_transition_time: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub metadata: Metadata,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub container_statuses: Vec<Container>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Container {
    pub state: ContainerState,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ContainerState {
    pub waiting: Option<Waiting>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Waiting {
    pub reason: String,
}

/// Which Nodes were looked for.
#[derive(Clone, Debug)]
pub enum Coverage {
    Cluster,
    ThisNode,
    /// None of the cluster's `nodes` is this machine, which goes by `name`.
    Unregistered {
        name: String,
        nodes: usize,
    },
}

/// What the API server said at one moment. `None` is what could not be read.
#[derive(Clone, Debug)]
pub struct Census {
    pub server: String,
    pub at: SystemTime,
    pub coverage: Coverage,
    pub nodes: Vec<Node>,
    pub claims: Option<Vec<NodeClaim>>,
    pub cloud_controllers: Option<Vec<Pod>>,
}
