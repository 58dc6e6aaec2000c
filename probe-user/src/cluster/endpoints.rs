//! A Service's endpoints, read only when one that the node uses has failed.

use std::{net::IpAddr, time::Duration};

use anyhow::{Context, Result};
use probe_linux::kernel::CLUSTER_THREAD;
use probe_model::lookup::Answer;
use probe_netfilter::kube_proxy::Service;
use serde::Deserialize;
use tokio::{runtime::Runtime, time::timeout};

use super::{Access, api::Api};

/// A finding waits for this.
const DEADLINE: Duration = Duration::from_millis(500);

#[derive(Deserialize)]
struct Slice {
    endpoints: Option<Vec<Endpoint>>,
}

#[derive(Deserialize)]
struct Endpoint {
    addresses: Vec<IpAddr>,
}

/// Belongs to a thread called [`CLUSTER_THREAD`].
pub struct Endpoints {
    access: Access,
    runtime: Runtime,
}

impl Endpoints {
    pub fn new(access: Access) -> std::io::Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().thread_name(CLUSTER_THREAD).build()?;
        Ok(Self { access, runtime })
    }

    pub fn of(&self, service: &Service) -> Answer {
        let read = async {
            timeout(DEADLINE, self.read(service)).await.context("the API server is slow to answer")?
        };
        match self.runtime.block_on(read) {
            Ok(Some(addresses)) => Answer::EndpointsOf(addresses),
            Ok(None) => Answer::Absent,
            Err(error) => Answer::Unknown(format!("{error:#}")),
        }
    }

    async fn read(&self, service: &Service) -> Result<Option<Vec<IpAddr>>> {
        let (namespace, names) = (&service.namespace, service.names().join(","));
        let path = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
        let labels = format!("kubernetes.io/service-name in ({names})");
        let slices: Vec<Slice> = Api::connect(&self.access).await?.labelled(&path, &labels).await?;
        let has_service = !slices.is_empty();
        let endpoints = slices.into_iter().flat_map(|slice| slice.endpoints).flatten();
        Ok(has_service.then(|| endpoints.flat_map(|endpoint| endpoint.addresses).collect()))
    }
}
