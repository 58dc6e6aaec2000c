//! One node's part in a run: get probe there, and bring its recording back.

use std::{cell::RefCell, collections::VecDeque, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use probe_model::cluster::Node;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    time::timeout,
};

use super::{
    Job,
    agent_link::{AgentLink, Closed, LONGEST_CHECK, TIME_TO_START},
    barrier::{Barrier, Participant, Stage},
    binaries::Binaries,
    channel::{Channel, Reader},
    pod,
    sites::{Site, Sites},
    store::Store,
};
use crate::{
    cluster::{Api, Failure, Pod, why_unfit},
    fleet::Member,
    plan::{Plan, Work},
};

/// A trace without a duration ends after this long in a short-lived pod.
const LONGEST_TRACE: Duration = Duration::from_secs(3600);
const MAX_STDERR_BYTES: u64 = 128 << 20;
/// Once the agent has ended, the command gets this long to remove its binary and give its status.
const LAST_WORDS: Duration = Duration::from_secs(2);

#[derive(Clone, Copy)]
pub struct NodeRun<'a> {
    pub job: &'a Job,
    pub sites: &'a Sites,
    pub site: &'a Site,
    pub binaries: &'a Binaries,
    pub barrier: &'a Barrier,
}

impl NodeRun<'_> {
    /// Also says whether the copy for `--record` was written.
    pub async fn make(self, mut store: Store) -> (Member, Result<()>) {
        let participant = self.barrier.join();
        let ending = match self.sites.api.as_ref().filter(|_| !self.site.is_ssh) {
            Some(api) => self.by_api(api, &participant, &mut store).await,
            None => {
                self.converse(async { Channel::by_ssh(&self.site.name) }, false, &participant, &mut store)
                    .await
            }
        };
        participant.reach(Stage::Ended);
        let (recording, saved) = store.close(ending);
        (Member { label: Some(self.site.name.clone()), recording }, saved)
    }

    async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.barrier.until_interrupted(1) => bail!("the run was interrupted before it got there"),
            result = work => result,
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.unless_interrupted(async { timeout(TIME_TO_START, work).await.context("it does not answer")? })
            .await
    }

    async fn by_api(&self, api: &Api, participant: &Participant<'_>, store: &mut Store) -> Result<()> {
        let node = &self.site.name;
        if let Some(daemon) = self.sites.daemons.iter().find(|daemon| daemon.spec.node_name == *node) {
            self.barrier.tell(node, &format!("using the pod {}", daemon.title()));
            return self.converse(Channel::in_pod(api, daemon, true), true, participant, store).await;
        }
        self.unless_interrupted(require_node(api, node)).await?;
        let lifetime = match self.job.work {
            Work::Check(_) => LONGEST_CHECK,
            Work::Trace(duration) => duration.unwrap_or(LONGEST_TRACE),
        };
        let (namespace, image) = (&self.sites.namespace_for_pods, &self.job.image);
        // This is never cut short, or a pod might be left that nobody knows of.
        let made: Pod = api
            .create_pod(namespace, &pod::manifest(node, image, lifetime + TIME_TO_START))
            .await
            .with_context(|| {
                format!("cannot create a pod in {namespace}, which --probe-namespace changes")
            })?;
        self.barrier.tell(node, &format!("created the privileged pod {} from {image}", made.title()));
        let work = async {
            self.unless_interrupted(pod::until_running(api, &made)).await?;
            self.converse(Channel::in_pod(api, &made, false), false, participant, store).await
        };
        let result = work.await;
        participant.reach(Stage::Done);
        match pod::delete(api, &made).await {
            Ok(()) | Err(Failure::NotFound) => self.barrier.tell(node, &format!("deleted {}", made.title())),
            Err(error) => self
                .barrier
                .tell(node, &format!("cannot delete {}, which ends at its deadline: {error}", made.title())),
        }
        result
    }

    fn request(&self) -> (Plan, Work) {
        // The report of several nodes lists no connections, so theirs need not be recorded.
        let verbose = self.sites.plan.verbose && self.sites.all.len() == 1;
        let (site, plan) = (self.site, Plan { verbose, ..self.sites.plan.clone() });
        let plan = match site.is_ssh {
            true => Plan { node_name: None, ..plan },
            false => {
                Plan { node_name: Some(site.name.clone()), host_root: Some(pod::HOST_ROOT.into()), ..plan }
            }
        };
        match self.job.work {
            _ if !site.is_witness => (plan, self.job.work.clone()),
            Work::Check(_) => (Plan { pod: None, ..plan }, Work::Trace(Some(Duration::ZERO))),
            Work::Trace(_) => (Plan { pod: None, ..plan }, self.job.work.clone()),
        }
    }

    async fn converse(
        &self,
        open: impl Future<Output = Result<Channel>>,
        has_probe: bool,
        participant: &Participant<'_>,
        store: &mut Store,
    ) -> Result<()> {
        let Channel { mut streams, errors, status } = self.in_time(open).await?;
        let complaints = RefCell::new(VecDeque::new());
        let mut listening = Box::pin(async {
            listen(errors, &complaints).await;
            status.await
        });
        let mut working = Box::pin(async {
            if !has_probe {
                self.in_time(streams.send_probe(self.binaries)).await?;
            }
            let mut agent_link =
                AgentLink::new(&self.site.name, participant, &mut streams.output, &mut streams.input);
            self.in_time(agent_link.greet()).await?;
            let (plan, work) = self.request();
            agent_link.run(plan, work, store).await
        });
        let (result, status) = tokio::select! {
            status = &mut listening => (working.await, status),
            result = &mut working => {
                let is_given_up = result.as_ref().is_err_and(|error| !error.is::<Closed>());
                let patience = if is_given_up { Duration::ZERO } else { LAST_WORDS };
                (result, timeout(patience, listening).await.ok().flatten())
            }
        };
        let said = Vec::from_iter(complaints.take().into_iter().chain(status)).join(" ");
        result.map_err(|error| match error.downcast_ref() {
            Some(Closed::BeforeHello) if has_probe => anyhow!(
                "the probe of its DaemonSet did not answer. If it is older than this one, upgrade the chart. {said}"
            ),
            Some(Closed::BeforeHello) if !said.is_empty() => anyhow!(said),
            Some(Closed::Later) if !said.is_empty() => anyhow!("{error} ({said})"),
            _ => error,
        })
    }
}

/// Keeps the last of what ssh, sudo, a shell or a crash has to say.
async fn listen(errors: Reader, complaints: &RefCell<VecDeque<String>>) {
    const MOST_KEPT: usize = 6;
    let mut lines = errors.take(MAX_STDERR_BYTES).split(b'\n');
    while let Ok(Some(line)) = lines.next_segment().await {
        let (text, mut kept) = (String::from_utf8_lossy(&line), complaints.borrow_mut());
        // The agent's log says nothing that its recording does not.
        if !text.trim().is_empty()
            && !["WARN", "INFO"].iter().any(|level| text.trim_start().starts_with(level))
        {
            kept.push_back(text.trim().trim_start_matches("probe: ").chars().take(300).collect());
        }
        if kept.len() > MOST_KEPT {
            kept.pop_front();
        }
    }
}

/// Spares the wait for a pod that cannot start. Who may not read Nodes finds out by trying.
async fn require_node(api: &Api, name: &str) -> Result<()> {
    let node = match api.get::<Node>("/api/v1/nodes", name).await {
        Err(Failure::Refused(_)) => return Ok(()),
        node => node?.context("there is no such Node")?,
    };
    if let Some(why) = why_unfit(&node) {
        bail!(why);
    }
    let is_silent = node
        .status
        .conditions
        .iter()
        .any(|condition| condition.kind == "Ready" && condition.status == "Unknown");
    ensure!(!is_silent, "its kubelet has stopped reporting; try --ssh");
    Ok(())
}
