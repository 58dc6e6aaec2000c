//! Runs probe on other machines. Each only records; the diagnosis is made here, from all the recordings.

mod binaries;
mod channel;
mod chorus;
mod pod;
mod sites;
mod visit;

use std::{fs, path::Path, time::Duration};

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, stream};

use self::{binaries::Binaries, chorus::Chorus, sites::Tour, visit::Visit};
use crate::{
    cli::{
        Found, Invocation,
        cluster::ClusterFlags,
        ending::Signals,
        flags::{Flags, RecordFlag},
        remote::RemoteFlags,
    },
    fleet::{self, Member},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Check,
    /// For so long, or until Ctrl-C.
    Trace(Option<Duration>),
}

pub struct Job<'a> {
    pub verb: Verb,
    pub flags: &'a Flags,
    pub record: &'a RecordFlag,
    pub remote: &'a RemoteFlags,
    pub kubernetes: &'a ClusterFlags,
    pub invocation: &'a Invocation,
}

pub async fn run(job: Job<'_>) -> Result<Found> {
    let (binaries, mut signals) = (Binaries::new(&job.remote.binary)?, Signals::new()?);
    let record = job.record.record.as_deref();
    ensure!(
        record != Some("-".as_ref()),
        "from a workstation, --record takes a file, or a folder for several nodes"
    );
    let tour = signals.unless_received(Tour::plan(&job)).await.context("interrupted")??;
    let (count, parallel) = (tour.sites.len(), usize::from(job.remote.parallel));
    let ran_together = count <= parallel;
    ensure!(
        ran_together || job.verb != Verb::Trace(None),
        "only {parallel} of these {count} nodes would be traced until Ctrl-C; give --duration, or raise --parallel"
    );
    if let Some(folder) = record.filter(|_| count > 1) {
        fs::create_dir_all(folder).with_context(|| format!("cannot record in {}", folder.display()))?;
    }
    let (scratch, chorus) = (
        tempfile::tempdir().context("cannot make a folder for the recordings")?,
        Chorus::new(count, ran_together)?,
    );
    let visit = |(index, site)| {
        let file = scratch.path().join(format!("{index}.jsonl"));
        Visit { job: &job, tour: &tour, site, binaries: &binaries, chorus: &chorus }.make(file)
    };
    let visits = stream::iter(tour.sites.iter().enumerate())
        .map(visit)
        .buffer_unordered(parallel)
        .collect::<Vec<Member>>();
    tokio::pin!(visits);
    let mut members = loop {
        tokio::select! {
            members = &mut visits => break members,
            // Each visit still collects its recording, and deletes its pod.
            () = signals.next() => chorus.interrupt(),
        }
    };
    chorus.end().await;
    members.sort_by(|a, b| a.label.cmp(&b.label));
    record.map(|path| keep(&members, path)).transpose()?;
    // Traces that have a duration end one by one.
    let ran_together = ran_together && !(signals.received && job.verb == Verb::Check);
    let options = fleet::Options {
        format: job.flags.output,
        verbose: job.flags.verbose,
        pcap: None,
        are_live: true,
        ran_together,
    };
    fleet::show(members, &options).await
}

fn keep(members: &[Member], path: &Path) -> Result<()> {
    for Member { label, recording } in members {
        let (Some(label), Ok(file)) = (label, recording) else { continue };
        let name = label.replace(|c: char| !c.is_ascii_alphanumeric() && !"-_.@".contains(c), "_");
        let kept = if members.len() > 1 { path.join(format!("{name}.jsonl")) } else { path.to_owned() };
        fs::copy(file, &kept).with_context(|| format!("cannot record to {}", kept.display()))?;
    }
    Ok(())
}
