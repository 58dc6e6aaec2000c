//! The node, and where a namespace stands in it.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::{event::Namespace, host::Networking};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Cloud {
    Aws,
    Gcp,
    Azure,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeInfo {
    pub name: Option<String>,
    pub distro: String,
    pub distro_version: String,
    pub kernel: String,
    pub arch: String,
    pub cloud: Option<Cloud>,
    #[serde(flatten)]
    pub networking: Networking,
}

impl NodeInfo {
    pub const UNKNOWN_DISTRO: &str = "unknown";

    pub fn title(&self) -> String {
        format!("{} {}", self.distro, self.distro_version).trim_end().to_owned()
    }
}

/// Who makes this cluster's nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Provisioner {
    Kops,
    Karpenter,
    Eksctl,
    ManagedNodeGroup,
    /// EKS Auto Mode, whose instances' settings cannot be changed.
    AutoMode,
}

/// The EC2 instance, as far as the node's own files tell. IMDS is never asked.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Instance {
    pub id: Option<String>,
    pub region: Option<String>,
    pub provisioner: Option<Provisioner>,
}

/// A device by which packets leave the node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub index: u32,
    pub name: String,
    pub tunnel: bool,
}

/// The pair of devices by which a namespace hangs off its parent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    pub namespace: Namespace,
    /// A path that `nsenter --net` takes on the host.
    pub handle: String,
    pub device: u32,
    pub parent: Namespace,
    pub parent_device: u32,
    /// A macvlan or ipvlan of the parent's device: its packets skip the parent's routes and rules.
    #[serde(default)]
    pub shared: bool,
}

/// A namespace that belongs to the node.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Place {
    pub namespace: Namespace,
    /// From this namespace out to the node; empty for the node itself.
    pub attachments: Vec<Attachment>,
    /// `NAMESPACE/NAME`.
    pub pod: Option<String>,
    pub addresses: Vec<IpAddr>,
}

impl Place {
    pub fn is_node(&self) -> bool {
        self.attachments.is_empty()
    }

    pub fn attachment_of(&self, namespace: Namespace) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.namespace == namespace)
    }
}

/// A kernel hook, and why it is missing if it is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct HookStatus {
    pub name: String,
    pub available: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}
