//! One node's part in a run: get probe there, start it, and bring its recording back.

use std::{
    cell::RefCell,
    collections::VecDeque,
    fs::File,
    io::Write,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use probe_model::cluster::Node;
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt},
    time::{sleep, timeout},
};

use super::{
    Job, Verb,
    binaries::Binaries,
    channel::{Channel, Reader, say},
    chorus::{Chorus, Stage, Voice},
    pod,
    sites::{Site, Tour},
};
use crate::{
    cli::cues,
    cluster::{Api, Failure, Pod},
    fleet::Member,
};

/// To connect, send the binary and load the programs.
const TIME_TO_START: Duration = Duration::from_secs(180);
const LONGEST_CHECK: Duration = Duration::from_secs(600);
/// Of a trace in a short-lived pod that has no duration.
const LONGEST_TRACE: Duration = Duration::from_secs(3600);
const TIME_TO_END: Duration = Duration::from_secs(30);
const MAX_BYTES: u64 = 128 << 20;

#[derive(Clone, Copy)]
pub struct Visit<'a> {
    pub job: &'a Job<'a>,
    pub tour: &'a Tour,
    pub site: &'a Site,
    pub binaries: &'a Binaries,
    pub chorus: &'a Chorus,
}

impl Visit<'_> {
    pub async fn make(self, file: PathBuf) -> Member {
        let voice = self.chorus.voice();
        let result = match self.tour.api.as_ref().filter(|_| !self.site.is_ssh) {
            Some(api) => self.by_api(api, &voice, &file).await,
            None => self.converse(async { Channel::by_ssh(&self.site.name) }, false, &voice, &file).await,
        };
        voice.reach(Stage::Ended);
        Member {
            label: Some(self.site.name.clone()),
            recording: result.map(|()| file).map_err(|error| format!("{error:#}")),
        }
    }

    async fn unless_interrupted<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.chorus.until_interrupted() => bail!("the run was interrupted before it got there"),
            result = work => result,
        }
    }

    async fn in_time<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        self.unless_interrupted(async { timeout(TIME_TO_START, work).await.context("it does not answer")? })
            .await
    }

    async fn by_api(&self, api: &Api, voice: &Voice<'_>, file: &Path) -> Result<()> {
        let node = &self.site.name;
        if let Some(daemon) = self.tour.daemons.iter().find(|daemon| daemon.spec.node_name == *node) {
            self.chorus.tell(node, &format!("using the pod {}", daemon.title()));
            return self.converse(Channel::in_pod(api, daemon, true), true, voice, file).await;
        }
        self.unless_interrupted(require_node(api, node)).await?;
        let lifetime = match self.job.verb {
            Verb::Check => LONGEST_CHECK,
            Verb::Trace(duration) => duration.unwrap_or(LONGEST_TRACE),
        };
        let (namespace, image) = (
            self.job.kubernetes.namespace.as_deref().unwrap_or(api.default_namespace()),
            &self.job.remote.image,
        );
        // This is never cut short, or a pod might be left that nobody knows of.
        let made: Pod = api
            .create_pod(namespace, &pod::manifest(node, image, lifetime + TIME_TO_START))
            .await
            .context("cannot create a pod")?;
        self.chorus.tell(node, &format!("created the privileged pod {} from {image}", made.title()));
        let work = async {
            self.unless_interrupted(pod::until_running(api, &made)).await?;
            self.converse(Channel::in_pod(api, &made, false), false, voice, file).await
        };
        let result = work.await;
        match api.delete_pod(&made).await {
            Ok(()) | Err(Failure::NotFound) => self.chorus.tell(node, &format!("deleted {}", made.title())),
            Err(error) => self
                .chorus
                .tell(node, &format!("cannot delete {}, which ends at its deadline: {error}", made.title())),
        }
        result
    }

    fn arguments(&self) -> Vec<String> {
        let (site, is_check) = (self.site, self.job.verb == Verb::Check && !self.site.is_witness);
        let flags = self.job.invocation.portable_flags.iter().filter(|flag| {
            (is_check || !flag.starts_with("--resolve="))
                && (site.is_ssh || !flag.starts_with("--host-root="))
        });
        let in_pod = [format!("--node-name={}", site.name), "--host-root=/host".to_owned()]
            .into_iter()
            .filter(|_| !site.is_ssh);
        let pod = self.tour.pod.iter().filter(|_| !site.is_witness).map(|pod| format!("--pod={pod}"));
        let fixed =
            [if is_check { "check" } else { "trace" }, "--record=-", "--output=json"].map(str::to_owned);
        fixed.into_iter().chain(flags.cloned()).chain(in_pod).chain(pod).collect()
    }

    async fn converse(
        &self,
        open: impl Future<Output = Result<(Channel, Reader)>>,
        has_probe: bool,
        voice: &Voice<'_>,
        file: &Path,
    ) -> Result<()> {
        let (mut channel, errors) = self.in_time(open).await?;
        let complaints = RefCell::new(VecDeque::new());
        let listening = self.listen(errors, voice, &complaints);
        tokio::pin!(listening);
        let working = async {
            let has_started = (has_probe || self.in_time(channel.send_probe(self.binaries)).await?)
                && channel.say(&serde_json::to_string(&self.arguments())?).await.is_ok();
            Ok::<_, anyhow::Error>(has_started && self.collect(&mut channel, voice, file).await?)
        };
        tokio::pin!(working);
        let is_whole = tokio::select! {
            () = &mut listening => working.await?,
            is_whole = &mut working => {
                let is_whole = is_whole?;
                _ = timeout(Duration::from_secs(2), listening).await;
                is_whole
            }
        };
        let said = Vec::from(complaints.take()).join(" ");
        match () {
            () if is_whole => Ok(()),
            () if said.contains("unrecognized subcommand") => {
                bail!("the probe of its DaemonSet is too old for this; upgrade the chart")
            }
            () if said.is_empty() => bail!("it ended without a word"),
            () => Err(anyhow!(said)),
        }
    }

    /// Follows the node's own report, and keeps the last of what else it says.
    async fn listen(&self, errors: Reader, voice: &Voice<'_>, complaints: &RefCell<VecDeque<String>>) {
        const MOST_KEPT: usize = 6;
        let mut lines = errors.take(MAX_BYTES).split(b'\n');
        while let Ok(Some(line)) = lines.next_segment().await {
            let (report, text) =
                (serde_json::from_slice(&line).unwrap_or(Value::Null), String::from_utf8_lossy(&line));
            let word = |value: &Value| value.as_str().unwrap_or_default().to_owned();
            match report["type"].as_str() {
                _ if text == cues::DONE => voice.reach(Stage::Done),
                Some("ready") => voice.reach(Stage::Recording),
                Some("finding") if self.job.verb != Verb::Check => {
                    let client =
                        report["client"]["pod"].as_str().map_or(word(&report["client"]["ip"]), str::to_owned);
                    self.chorus.tell(
                        &self.site.name,
                        &format!("{client} -> {}: {}", word(&report["target"]), word(&report["cause"])),
                    );
                }
                Some(_) => {}
                None if text.trim().is_empty() || text.trim_start().starts_with("WARN") => {}
                None => {
                    let mut kept = complaints.borrow_mut();
                    kept.push_back(text.trim().trim_start_matches("probe: ").chars().take(300).collect());
                    if kept.len() > MOST_KEPT {
                        kept.pop_front();
                    }
                }
            }
        }
    }

    /// Gives the cues, and stores the recording. Says whether there is one.
    async fn collect(
        &self,
        Channel { input, output, .. }: &mut Channel,
        voice: &Voice<'_>,
        file: &Path,
    ) -> Result<bool> {
        let conduct = async {
            let in_step = async {
                // Another node may have its pod to start, and its binary to get.
                timeout(3 * TIME_TO_START, voice.until_all(Stage::Recording))
                    .await
                    .context("probe did not start there")?;
                say(input, cues::GO).await?;
                match self.job.verb {
                    Verb::Trace(duration) => sleep(duration.unwrap_or(Duration::MAX)).await,
                    Verb::Check if !self.site.is_witness => {
                        return timeout(LONGEST_CHECK, voice.until_all(Stage::Done))
                            .await
                            .context("it did not finish");
                    }
                    Verb::Check => {}
                }
                voice.reach(Stage::Done);
                voice.until_all(Stage::Done).await;
                Ok(())
            };
            let outcome = self.unless_interrupted(in_step).await;
            _ = say(input, cues::STOP).await;
            sleep(TIME_TO_END).await;
            outcome.err().unwrap_or(anyhow!("it did not end when it was told to"))
        };
        let store = async {
            let (mut kept, mut recording, mut tail) =
                (File::create(file)?, output.take(MAX_BYTES), Vec::new());
            while let chunk @ [_, ..] = recording.fill_buf().await? {
                kept.write_all(chunk)?;
                let (length, start) =
                    (chunk.len(), chunk[..chunk.len() - 1].iter().rposition(|byte| *byte == b'\n'));
                if start.is_some() || tail.ends_with(b"\n") {
                    tail.clear();
                }
                tail.extend(&chunk[start.map_or(0, |start| start + 1)..]);
                recording.consume(length);
            }
            ensure!(
                tail.is_empty() || tail.starts_with(br#"{"concluded""#),
                "its recording broke off; the connection may have been lost"
            );
            Ok(!tail.is_empty())
        };
        tokio::select! {
            stored = store => stored,
            error = conduct => Err(error),
        }
    }
}

/// Spares the wait for a pod that cannot start. Who may not read Nodes finds out by trying.
async fn require_node(api: &Api, name: &str) -> Result<()> {
    let node = match api.get::<Node>("/api/v1/nodes", name).await {
        Err(Failure::Refused(_)) => return Ok(()),
        node => node?.context("there is no such Node")?,
    };
    let label = |key| node.metadata.labels.get(key).map(String::as_str);
    ensure!(label("kubernetes.io/os").is_none_or(|system| system == "linux"), "it does not run Linux");
    ensure!(
        label("eks.amazonaws.com/compute-type") != Some("fargate"),
        "it is on Fargate, which allows no such pod"
    );
    let is_silent = node
        .status
        .conditions
        .iter()
        .any(|condition| condition.kind == "Ready" && condition.status == "Unknown");
    ensure!(!is_silent, "its kubelet has stopped reporting; try --ssh");
    Ok(())
}
