//! The Kubernetes API. It is optional, since it may be the very thing that cannot be reached.
//!
//! Nothing is watched: a few objects are read now and then, and Events are created.

mod api;
mod census;
mod endpoints;
mod events;
mod machine;

use std::{collections::HashSet, thread, time::Duration};

use anyhow::{Context, Result};
use probe_core::diagnose_cluster;
use probe_linux::{kernel::CLUSTER_THREAD, node::root::HostRoot};
use probe_model::{
    cluster::Coverage, diagnosis::Diagnosis, expectation::Expectation, finding::Finding, target::TargetName,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::sleep,
};

use self::{api::Api, events::Notice};

pub use self::{api::Access, endpoints::Endpoints, events::Announcer, machine::Machine};

/// Shorter than the time for which a finding stays active.
const EXAMINE_EVERY: Duration = Duration::from_secs(300);
const RETRY_AFTER: Duration = Duration::from_secs(60);

pub struct Examination {
    pub findings: Vec<Finding>,
    /// How many Nodes were examined.
    pub nodes: usize,
    /// What could not be read, and why.
    pub notes: Vec<String>,
    /// This machine's Node.
    own_node: Option<String>,
}

/// What is to be examined.
pub struct Request {
    pub access: Access,
    /// `None` for every Node.
    pub machine: Option<Machine>,
    pub expectations: Vec<Expectation>,
}

impl Request {
    async fn examine(&self, api: &Api) -> Result<Examination> {
        let (mut census, mut notes) = census::take(api, self.machine.as_ref()).await?;
        let mut found = diagnose_cluster(&census);
        // Nodes and NodeClaims are read one after the other, so one that came or went looks unpaired once.
        if census.claims.is_some() && !found.is_empty() {
            let key = |diagnosis: &Diagnosis| (diagnosis.cause(), diagnosis.object());
            let first: HashSet<_> = found.iter().map(key).collect();
            (census, notes) = census::take(api, self.machine.as_ref()).await?;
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

    /// Examines now and then, and posts the Events that the announcer lets through. `None` means "not checked".
    pub fn for_good(self, host: HostRoot) -> Result<(mpsc::Receiver<Option<Vec<Finding>>>, Announcer)> {
        let ((examined, examinations), (announcer, notices)) = (mpsc::channel(1), Announcer::new());
        spawn(async move || self.attend(&host, &examined, notices).await)?;
        Ok((examinations, announcer))
    }

    async fn attend(
        &self,
        host: &HostRoot,
        examined: &mpsc::Sender<Option<Vec<Finding>>>,
        notices: mpsc::Receiver<Notice>,
    ) {
        let mut said = HashSet::new();
        // Errors differ in their details from one try to the next, so each topic is raised only once.
        let mut say = |note: String| {
            if said.insert(note.split(':').next().map(str::to_owned)) {
                tracing::warn!("{}", probe_model::text::printable(&note));
            }
        };
        let api = loop {
            match Api::connect(&self.access).await {
                Ok(api) => break api,
                Err(error) => say(not_checked(&error)),
            }
            // The kubelet writes its kubeconfig only once it has registered.
            if self.access.kubeconfig.is_none() {
                return;
            }
            sleep(RETRY_AFTER).await;
        };
        let given = self.machine.as_ref().and_then(|machine| machine.given_name.clone());
        let (node, own_node) = tokio::sync::watch::channel(given);
        let examining = async {
            loop {
                let examination = self.examine(&api).await.map_err(|error| say(not_checked(&error))).ok();
                let pause = if examination.is_some() { EXAMINE_EVERY } else { RETRY_AFTER };
                let findings = examination.map(|examination| {
                    examination.notes.into_iter().for_each(&mut say);
                    node.send_replace(examination.own_node);
                    examination.findings
                });
                if examined.send(findings).await.is_err() {
                    break;
                }
                sleep(pause).await;
            }
        };
        tokio::join!(examining, events::post_all(&api, host, &own_node, notices));
    }
}

pub fn not_checked(error: &anyhow::Error) -> String {
    format!("The cluster was not checked: {error:#}")
}

/// A runtime of its own keeps the client's sockets on threads that the tracer knows by name.
fn spawn(work: impl AsyncFnOnce() + Send + 'static) -> Result<()> {
    let runtime =
        tokio::runtime::Builder::new_current_thread().enable_all().thread_name(CLUSTER_THREAD).build()?;
    thread::Builder::new().name(CLUSTER_THREAD.to_owned()).spawn(move || runtime.block_on(work()))?;
    Ok(())
}
