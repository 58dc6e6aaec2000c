//! A Service's ports and endpoints, where the node's rules do not tell or may be wrong.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use probe_model::{event::Protocol, lookup::Answer, target::Service};
use probe_netfilter::kube_proxy::ServicePort;
use serde::Deserialize;
use tokio::{runtime::Runtime, time::timeout};

use super::api::{Access, Api};

/// A finding waits for this.
const DEADLINE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
pub struct Slice {
    endpoints: Option<Vec<Endpoint>>,
    ports: Option<Vec<Port>>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Endpoint {
    addresses: Vec<IpAddr>,
    #[serde(default)]
    conditions: Conditions,
    pub node_name: Option<String>,
}

#[derive(Default, Deserialize)]
struct Conditions {
    ready: Option<bool>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Port {
    name: String,
    port: u16,
    protocol: String,
}

#[derive(Deserialize)]
struct Object {
    spec: Spec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Spec {
    #[serde(rename = "clusterIPs")]
    cluster_ips: Vec<String>,
    ports: Vec<Port>,
}

impl Slice {
    pub fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        self.endpoints.iter().flatten()
    }
}

impl Api {
    pub async fn slices(&self, service: &Service) -> Result<Vec<Slice>> {
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", service.namespace);
        Ok(self
            .labelled(&path, &format!("kubernetes.io/service-name in ({})", service.names().join(",")))
            .await?)
    }

    async fn ports(&self, service: &Service) -> Result<Vec<ServicePort>> {
        let path = format!("/api/v1/namespaces/{}/services", service.namespace);
        let Some(Object { spec }) = self.get(&path, &service.name).await? else {
            bail!("the API has no such Service either")
        };
        let mut ports = Vec::new();
        for ip in spec.cluster_ips.iter().filter_map(|ip| ip.parse::<IpAddr>().ok()) {
            for Port { name, port, protocol } in &spec.ports {
                let protocol = [Protocol::Tcp, Protocol::Udp]
                    .into_iter()
                    .find(|known| known.name().eq_ignore_ascii_case(protocol));
                let port = ServicePort {
                    service: service.clone(),
                    name: name.clone(),
                    protocol,
                    address: (ip, *port).into(),
                    is_cluster_ip: true,
                };
                ports.extend(protocol.map(|_| port));
            }
        }
        ensure!(
            !ports.is_empty(),
            "it has no ClusterIP; give its host name and port to `probe check`, or a pod's address"
        );
        Ok(ports)
    }
}

/// Belongs to a thread that the tracer knows as ours.
pub struct Endpoints {
    access: Access,
    runtime: Runtime,
}

impl Endpoints {
    pub fn new(access: Access) -> std::io::Result<Self> {
        Ok(Self { access, runtime: super::runtime()? })
    }

    pub fn of(&self, service: &Service) -> Answer {
        let slices = async { Api::connect(&self.access).await?.slices(service).await };
        match self
            .runtime
            .block_on(async { timeout(DEADLINE, slices).await.context("the API server is slow to answer")? })
        {
            Ok(slices) if slices.is_empty() => Answer::Absent,
            Ok(slices) => Answer::EndpointsOf(
                slices
                    .iter()
                    .flat_map(Slice::endpoints)
                    .flat_map(|endpoint| endpoint.addresses.clone())
                    .collect(),
            ),
            Err(error) => Answer::Unknown(format!("{error:#}")),
        }
    }

    pub fn ports(&self, service: &Service) -> Result<Vec<ServicePort>> {
        self.runtime.block_on(async { Api::connect(&self.access).await?.ports(service).await })
    }

    /// The ready endpoints of one of the Service's addresses.
    pub fn behind(
        &self,
        service: &Service,
        protocol: Protocol,
        address: SocketAddr,
    ) -> Result<Vec<SocketAddr>> {
        let ports = self.ports(service)?;
        let own = ports
            .iter()
            .find(|port| port.address == address && port.protocol == Some(protocol))
            .context("no such port")?;
        let mut found = Vec::new();
        for slice in
            self.runtime.block_on(async { Api::connect(&self.access).await?.slices(service).await })?
        {
            let Some(port) = slice.ports.iter().flatten().find(|port| port.name == own.name) else {
                continue;
            };
            let ready = slice.endpoints().filter(|endpoint| endpoint.conditions.ready != Some(false));
            let ips = ready
                .filter_map(|endpoint| endpoint.addresses.first())
                .filter(|ip| ip.is_ipv4() == address.is_ipv4());
            found.extend(ips.map(|ip| SocketAddr::new(*ip, port.port)));
        }
        Ok(found)
    }
}
