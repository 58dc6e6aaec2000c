//! Runs probe on other machines. Each only records; the diagnosis is made here, from all the recordings.

mod agent_link;
mod barrier;
mod binaries;
mod channel;
mod node_run;
mod pod;
mod sites;
mod store;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};

use self::{barrier::Barrier, binaries::Binaries, node_run::NodeRun, sites::Sites, store::Folders};
use crate::{
    cluster::{Access, Policies},
    fleet,
    plan::{Plan, Results, Work},
    report::ending::Found,
    signals::Signals,
};

/// The nodes that the user named.
pub struct Machines {
    pub ssh: Vec<String>,
    pub nodes: Vec<String>,
    pub selector: Option<String>,
    pub all_nodes: bool,
}

impl Machines {
    fn names_nodes(&self) -> bool {
        self.all_nodes || !self.nodes.is_empty() || self.selector.is_some()
    }

    pub fn has_only_ssh(&self) -> bool {
        !self.ssh.is_empty() && !self.names_nodes()
    }
}

pub struct Job {
    pub plan: Plan,
    pub work: Work,
    pub machines: Machines,
    pub access: Access,
    /// The namespace of a `--pod` that names none.
    pub namespace: Option<String>,
    /// The namespace that the user named for probe's own pods.
    pub probe_namespace: Option<String>,
    pub image: String,
    pub binaries: Vec<PathBuf>,
    pub parallel: usize,
}

pub async fn run(job: Job, Results { format, record, min_pods, asks_aws }: Results) -> Result<Found> {
    let (binaries, mut signals) = (Binaries::new(&job.binaries)?, Signals::new()?);
    ensure!(
        record.as_deref() != Some("-".as_ref()),
        "from a workstation, --record takes a file, or a folder for several nodes"
    );
    let sites = signals.unless_received(Sites::find(&job)).await.context("interrupted")??;
    let (count, parallel) = (sites.all.len(), job.parallel);
    ensure!(
        count <= parallel || job.work != Work::Trace(None),
        "only {parallel} of these {count} nodes would be traced until Ctrl-C; give --duration, or raise --parallel"
    );
    let mut folders = Folders::new(record, count > 1 || !sites.left_out.is_empty())?;
    let barrier = Barrier::new(count, count <= parallel)?;
    let node_runs = stream::iter(&sites.all).map(|site| {
        let node_run = NodeRun { job: &job, sites: &sites, site, binaries: &binaries, barrier: &barrier };
        node_run.make(folders.store_for(&site.name))
    });
    let mut node_runs = Box::pin(node_runs.buffer_unordered(parallel).collect::<Vec<_>>());
    let mut visited = loop {
        tokio::select! {
            visited = &mut node_runs => break visited,
            // Each node's run still collects its recording, and deletes its pod.
            () = signals.next() => barrier.interrupt(),
        }
    };
    barrier.end().await;
    visited.sort_by(|(one, _), (other, _)| one.label.cmp(&other.label));
    let (members, saved): (_, Vec<Result<()>>) = visited.into_iter().unzip();
    let notes = sites.left_out.clone();
    let policies = job.access.has_credentials().then(|| Policies::new(job.access.clone()));
    let options = fleet::Options {
        format,
        verbose: job.plan.verbose,
        pcap: None,
        are_live: true,
        min_pods,
        notes,
        policies,
        asks_aws,
    };
    let found = fleet::show(members, &options).await;
    saved.into_iter().collect::<Result<()>>().and(found)
}
