//! The Kubernetes API. It is optional, since it may be the very thing that cannot be reached.
//!
//! Nothing is watched: a few objects are read now and then, and Events are created.

mod api;
mod census;
mod endpoints;
mod machine;
mod pods;
mod policies;
mod transport;

use std::{collections::HashSet, thread};

use anyhow::{Context, Result};
use probe_core::diagnose_cluster;
use probe_model::{
    cluster::Coverage, diagnosis::Diagnosis, event::CLUSTER_THREAD, expectation::Expectation,
    finding::Finding, target::TargetName,
};
use tokio::sync::oneshot;

pub use self::{
    api::{Access, Api, Failure, resolve_without_plugins},
    endpoints::{Endpoints, Slice},
    machine::Machine,
    pods::{Pod, USUAL_NAMESPACE, why_unfit},
    policies::{Policies, PolicyReader},
    transport::without_empty_items,
};

pub struct Examination {
    pub findings: Vec<Finding>,
    /// How many Nodes were examined.
    pub nodes: usize,
    /// What could not be read, and why.
    pub notes: Vec<String>,
    /// This machine's Node.
    pub own_node: Option<String>,
}

/// What is to be examined.
pub struct Request {
    pub access: Access,
    /// `None` for every Node.
    pub machine: Option<Box<dyn Fn() -> Machine + Send>>,
    pub expectations: Vec<Expectation>,
}

impl Request {
    pub async fn examine(&self, api: &Api) -> Result<Examination> {
        let machine = self.machine.as_ref().map(|identify| identify());
        let (mut census, mut notes) = census::take(api, machine.as_ref()).await?;
        let mut found = diagnose_cluster(&census);
        // Nodes and NodeClaims are read one after the other, so one that came or went looks unpaired once.
        if census.claims.is_some() && !found.is_empty() {
            let key = |diagnosis: &Diagnosis| (diagnosis.cause(), diagnosis.object());
            let first: HashSet<_> = found.iter().map(key).collect();
            (census, notes) = census::take(api, machine.as_ref()).await?;
            found = diagnose_cluster(&census);
            found.retain(|diagnosis| first.contains(&key(diagnosis)));
        }

        let finding = |diagnosis: Diagnosis| Finding {
            expected: self
                .expectations
                .iter()
                .any(|expectation| expectation.covers(diagnosis.cause(), &TargetName::CLUSTER, None)),
            time: Some(census.at),
            node: diagnosis.node().map(str::to_owned),
            diagnosis,
            target: TargetName::CLUSTER,
            address: None,
            client: None,
            path: Vec::new(),
        };
        let own_node = census.nodes.first().filter(|_| matches!(census.coverage, Coverage::ThisNode));
        Ok(Examination {
            findings: found.into_iter().map(finding).collect(),
            nodes: census.nodes.len(),
            notes,
            own_node: own_node.map(|node| node.metadata.name.clone()),
        })
    }

    /// Starts at once, and goes on while the caller does other things.
    pub fn once(self) -> impl Future<Output = Result<Examination>> {
        let (done, result) = oneshot::channel();
        let started = spawn(async move || {
            let examined = async { self.examine(&Api::connect(&self.access).await?).await };
            _ = done.send(examined.await);
        });
        async {
            started?;
            result.await.context("the Kubernetes client ended")?
        }
    }
}

pub fn not_checked(error: &anyhow::Error) -> String {
    format!("The cluster was not checked: {error:#}")
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().thread_name(CLUSTER_THREAD).build()
}

/// A runtime of its own keeps the client's sockets on threads that the tracer knows by name.
pub fn spawn(work: impl AsyncFnOnce() + Send + 'static) -> Result<()> {
    let runtime = runtime()?;
    thread::Builder::new().name(CLUSTER_THREAD.to_owned()).spawn(move || runtime.block_on(work()))?;
    Ok(())
}
