//! What NetworkPolicies need of the other objects. All else in them is ignored.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use serde::{Deserialize, Deserializer, Serialize};

use crate::selector::Labels;

/// To the API server, a field that is null is one that is left out.
pub fn or_default<'de, D: Deserializer<'de>, T: Default + Deserialize<'de>>(input: D) -> Result<T, D::Error> {
    Ok(Option::deserialize(input)?.unwrap_or_default())
}

/// A label whose value is null has the empty value.
pub fn labels<'de, D: Deserializer<'de>>(input: D) -> Result<Labels, D::Error> {
    let labels: BTreeMap<String, Option<String>> = or_default(input)?;
    Ok(labels.into_iter().map(|(key, value)| (key, value.unwrap_or_default())).collect())
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["TCP", "UDP", "SCTP"][*self as usize])
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "a port number up to 65535, or a port's name")]
pub enum PortRef {
    Number(u16),
    Name(String),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Metadata {
    #[serde(deserialize_with = "or_default")]
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    pub namespace: String,
    #[serde(deserialize_with = "labels")]
    pub labels: Labels,
}

impl Metadata {
    /// `NAMESPACE/NAME`.
    pub fn id(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Namespace {
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Pod {
    #[serde(deserialize_with = "or_default")]
    pub metadata: Metadata,
    #[serde(deserialize_with = "or_default")]
    spec: PodSpec,
    #[serde(deserialize_with = "or_default")]
    status: PodStatus,
    /// It stands for all replicas of a workload, so a request to it from itself is one between two pods.
    #[serde(skip)]
    pub(crate) is_template: bool,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    host_network: Option<bool>,
    node_name: Option<String>,
    containers: Option<Vec<Container>>,
    init_containers: Option<Vec<Container>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Container {
    ports: Option<Vec<ContainerPort>>,
    restart_policy: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ContainerPort {
    name: Option<String>,
    container_port: u16,
    protocol: Option<Protocol>,
}

#[derive(Clone, Debug, Default, Deserialize)]
struct PodStatus {
    phase: Option<String>,
    #[serde(rename = "podIP")]
    pod_ip: Option<String>,
    #[serde(rename = "podIPs")]
    pod_ips: Option<Vec<Address>>,
    #[serde(rename = "hostIP")]
    host_ip: Option<String>,
    #[serde(rename = "hostIPs")]
    host_ips: Option<Vec<Address>>,
}

#[derive(Clone, Debug, Deserialize)]
struct Address {
    ip: String,
}

fn addresses<'a>(first: &'a Option<String>, all: &'a Option<Vec<Address>>) -> impl Iterator<Item = IpAddr> {
    first.iter().chain(all.iter().flatten().map(|address| &address.ip)).filter_map(|ip| ip.parse().ok())
}

impl Pod {
    /// The primary one comes first.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        addresses(&self.status.pod_ip, &self.status.pod_ips)
    }

    pub fn is_on_host_network(&self) -> bool {
        self.spec.host_network == Some(true)
    }

    /// A pod that has finished keeps its address in the API, while another may have it by now.
    pub fn has_finished(&self) -> bool {
        matches!(self.status.phase.as_deref(), Some("Succeeded" | "Failed"))
    }

    pub fn owns(&self, address: IpAddr) -> bool {
        !self.has_finished() && !self.is_on_host_network() && self.addresses().any(|own| own == address)
    }

    pub(crate) fn has_node_address(&self, address: IpAddr) -> bool {
        addresses(&self.status.host_ip, &self.status.host_ips).any(|own| own == address)
    }

    pub(crate) fn shares_a_node_with(&self, other: &Self) -> bool {
        self.spec.node_name.is_some() && self.spec.node_name == other.spec.node_name
    }

    /// Of the init containers, only sidecars go on serving.
    pub(crate) fn port_named(&self, name: &str, protocol: Protocol) -> Option<u16> {
        let is_sidecar = |container: &&Container| container.restart_policy.as_deref() == Some("Always");
        let sidecars = self.spec.init_containers.iter().flatten().filter(is_sidecar);
        let mut ports =
            self.spec.containers.iter().flatten().chain(sidecars).flat_map(|own| own.ports.iter().flatten());
        ports
            .find(|port| port.name.as_deref() == Some(name) && port.protocol.unwrap_or_default() == protocol)
            .map(|port| port.container_port)
    }
}

/// A Deployment, a CronJob or their like. A repository has these where a cluster has pods.
#[derive(Deserialize)]
pub struct Workload {
    pub metadata: Metadata,
    spec: WorkloadSpec,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WorkloadSpec {
    #[serde(default)]
    template: Pod,
    job_template: Option<Box<JobTemplate>>,
}

#[derive(Deserialize)]
struct JobTemplate {
    spec: WorkloadSpec,
}

impl Workload {
    /// The pod that it would make, under the workload's own name.
    pub fn into_pod(self) -> Pod {
        let mut pod = self.spec.job_template.map_or(self.spec.template, |job| job.spec.template);
        pod.metadata = Metadata { labels: pod.metadata.labels, ..self.metadata };
        Pod { is_template: true, ..pod }
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct Service {
    pub metadata: Metadata,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) spec: ServiceSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ServiceSpec {
    #[serde(deserialize_with = "labels")]
    pub selector: Labels,
    #[serde(deserialize_with = "or_default")]
    pub ports: Vec<ServicePort>,
    #[serde(rename = "clusterIP")]
    cluster_ip: Option<String>,
    #[serde(rename = "clusterIPs")]
    cluster_ips: Option<Vec<String>>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ServicePort {
    pub name: Option<String>,
    pub port: Option<u16>,
    pub protocol: Option<Protocol>,
    pub target_port: Option<PortRef>,
}

impl Service {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.spec
            .cluster_ip
            .iter()
            .chain(self.spec.cluster_ips.iter().flatten())
            .any(|ip| ip.parse() == Ok(address))
    }

    /// As `kubectl --selector` takes it. Empty if its EndpointSlices are made by hand.
    pub fn selector(&self) -> String {
        Vec::from_iter(self.spec.selector.iter().map(|(key, value)| format!("{key}={value}"))).join(",")
    }
}

#[derive(Clone, Debug, Deserialize)]
pub struct EndpointSlice {
    pub metadata: Metadata,
    #[serde(default, deserialize_with = "or_default")]
    pub(crate) ports: Vec<ServicePort>,
    #[serde(default, deserialize_with = "or_default")]
    endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Deserialize)]
struct Endpoint {
    addresses: Vec<String>,
}

impl EndpointSlice {
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.endpoints.iter().filter_map(|endpoint| endpoint.addresses.first()?.parse().ok())
    }
}
