//! A Service's ports and endpoints, where the node's rules do not tell or may be wrong.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use probe_model::{
    event::Protocol,
    lookup::{Answer, EndpointsOf},
    target::Service,
};
use serde::Deserialize;
use tokio::{runtime::Runtime, time::timeout};

use super::api::{Access, Api};
use crate::plan::ServicePort;

/// A finding waits for this call, so its deadline is short.
const DEADLINE: Duration = Duration::from_secs(1);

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

    /// The endpoints behind the port with this name, in one address family.
    fn ready(&self, name: &str, is_ipv4: bool) -> impl Iterator<Item = SocketAddr> {
        let port = self.ports.iter().flatten().find(|port| port.name == name).map(|port| port.port);
        let ready = self.endpoints().filter(|endpoint| endpoint.conditions.ready != Some(false));
        let ips =
            ready.filter_map(|endpoint| endpoint.addresses.first()).filter(move |ip| ip.is_ipv4() == is_ipv4);
        ips.filter_map(move |ip| Some(SocketAddr::new(*ip, port?)))
    }
}

impl Api {
    pub async fn slices(&self, service: &Service) -> Result<Vec<Slice>> {
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{}/endpointslices", service.namespace);
        Ok(self
            .labelled(&path, &format!("kubernetes.io/service-name in ({})", service.names().join(",")))
            .await?)
    }

    /// Their endpoints are those in `slices`.
    pub async fn ports(&self, service: &Service, slices: &[Slice]) -> Result<Vec<ServicePort>> {
        let path = format!("/api/v1/namespaces/{}/services", service.namespace);
        let mut found = None;
        for name in service.names() {
            found = self.get::<Object>(&path, name).await?;
            if found.is_some() {
                break;
            }
        }
        let Some(Object { spec }) = found else { bail!("the API has no such Service") };
        let mut ports = Vec::new();
        for ip in spec.cluster_ips.iter().filter_map(|ip| ip.parse::<IpAddr>().ok()) {
            for Port { name, port, protocol } in &spec.ports {
                let known = [Protocol::Tcp, Protocol::Udp]
                    .into_iter()
                    .find(|known| known.name().eq_ignore_ascii_case(protocol));
                ports.extend(known.map(|protocol| ServicePort {
                    service: service.clone(),
                    name: name.clone(),
                    protocol,
                    address: (ip, *port).into(),
                    endpoints: slices.iter().flat_map(|slice| slice.ready(name, ip.is_ipv4())).collect(),
                }));
            }
        }
        ensure!(
            !ports.is_empty(),
            "it has no ClusterIP; give its host name and port to `probe check`, or a pod's address"
        );
        Ok(ports)
    }
}

/// This must stay on a thread whose name the tracer knows, so that its connections are not traced.
pub struct Endpoints {
    access: Access,
    runtime: Runtime,
}

impl Endpoints {
    pub fn new(access: Access) -> std::io::Result<Self> {
        Ok(Self { access, runtime: super::runtime()? })
    }

    pub fn of(&self, EndpointsOf { service, at }: &EndpointsOf) -> Answer {
        let slices = async {
            let api = Api::connect(&self.access).await?;
            if let Some(address) = at
                && !api.ports(service, &[]).await?.iter().any(|port| port.address.ip() == *address)
            {
                return Ok(Vec::new());
            }
            api.slices(service).await
        };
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
        self.runtime.block_on(async {
            let api = Api::connect(&self.access).await?;
            let slices =
                api.slices(service).await.inspect_err(|error| tracing::debug!("no endpoints: {error:#}"));
            api.ports(service, &slices.unwrap_or_default()).await
        })
    }
}
