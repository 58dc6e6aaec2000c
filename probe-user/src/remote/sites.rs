//! Which machines a run goes to.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use probe_model::expectation::pod_matches;

use super::Job;
use crate::{
    cli::spec::Where,
    cluster::{Api, Pod, Slice},
};

const MAX_SITES: usize = 5000;

pub struct Site {
    /// ssh's destination, or the Node.
    pub name: String,
    pub is_ssh: bool,
    /// It has an endpoint of a target, and only records.
    pub is_witness: bool,
}

#[derive(Default)]
pub struct Tour {
    pub sites: Vec<Site>,
    /// Wherever a site is a Node.
    pub api: Option<Api>,
    pub daemons: Vec<Pod>,
    /// `--pod`, with its namespace.
    pub pod: Option<String>,
}

impl Tour {
    pub async fn plan(job: &Job<'_>) -> Result<Self> {
        let hosts = BTreeSet::from_iter(&job.remote.ssh).into_iter().map(|name| Site {
            name: name.clone(),
            is_ssh: true,
            is_witness: false,
        });
        let mut tour = Self { sites: hosts.collect(), pod: job.flags.pod.clone(), ..Self::default() };
        if job.remote.names_kubernetes_nodes() || tour.sites.is_empty() {
            ensure!(
                job.remote.names_nodes() || tour.pod.is_some(),
                "say where to run: --pod, --node, --selector, --all-nodes or --ssh"
            );
            tour.add_nodes(job).await?;
        } else {
            job.flags.require_whole_pod_name()?;
        }
        ensure!(
            tour.sites.len() <= MAX_SITES,
            "that is {} nodes, and the limit is {MAX_SITES}",
            tour.sites.len()
        );
        Ok(tour)
    }

    async fn add_nodes(&mut self, Job { flags, remote, kubernetes, .. }: &Job<'_>) -> Result<()> {
        let (api, namespace) =
            (Api::connect(&kubernetes.access_as_kubectl()).await?, kubernetes.namespace.as_deref());
        self.pod = self.pod.take().map(|pod| api.whole_pod_name(&pod, namespace));
        let mut nodes = BTreeSet::from_iter(remote.nodes.node.clone());
        if remote.all_nodes || remote.nodes.selector.is_some() {
            nodes.extend(api.node_names(remote.nodes.selector.as_deref()).await?);
            ensure!(!nodes.is_empty(), "no Node matches; `kubectl get nodes --show-labels` lists them");
        }
        if let Some(glob) = &self.pod {
            let theirs = nodes_of(&api, glob).await.with_context(|| format!("cannot find the pod {glob}"))?;
            nodes = if nodes.is_empty() { theirs } else { &nodes & &theirs };
            ensure!(
                !nodes.is_empty(),
                "no pod {glob} runs on {}",
                if remote.names_nodes() { "those nodes" } else { "any node" }
            );
        }
        let mut witnesses = BTreeSet::new();
        for spec in &flags.targets.others {
            let Where::Service { service, .. } = &spec.place else { continue };
            match api.slices(service).await {
                Ok(slices) => witnesses.extend(
                    slices
                        .iter()
                        .flat_map(Slice::endpoints)
                        .filter_map(|endpoint| endpoint.node_name.clone()),
                ),
                Err(error) => {
                    tracing::warn!("the nodes behind {} do not record: {error:#}", spec.name.title())
                }
            }
        }
        let (witnesses, room) = (
            &witnesses - &nodes,
            usize::from(remote.parallel).saturating_sub(nodes.len() + self.sites.len()),
        );
        if witnesses.len() > room {
            tracing::warn!(
                "only {room} of the {} nodes with endpoints record too; --parallel raises that",
                witnesses.len()
            );
        }
        let site = |is_witness| move |name| Site { name, is_ssh: false, is_witness };
        self.sites.extend(
            nodes.into_iter().map(site(false)).chain(witnesses.into_iter().take(room).map(site(true))),
        );
        // Who may not list pods may still be allowed to make one.
        self.daemons = api
            .daemons(namespace)
            .await
            .inspect_err(|error| tracing::debug!("no daemons: {error}"))
            .unwrap_or_default();
        self.api = Some(api);
        Ok(())
    }
}

async fn nodes_of(api: &Api, glob: &str) -> Result<BTreeSet<String>> {
    let (namespace, name) = glob.split_once('/').unwrap_or_default();
    let is_plain = |part: &str| part.chars().all(|c| c.is_ascii_alphanumeric() || "-.".contains(c));
    let mut nodes = BTreeSet::new();
    let mut take = |pod: Pod| {
        nodes.extend(
            (pod_matches(glob, Some(&pod.title())) && !pod.spec.node_name.is_empty())
                .then_some(pod.spec.node_name),
        )
    };
    if is_plain(namespace) && is_plain(name) {
        api.pod(namespace, name).await?.into_iter().for_each(&mut take);
    } else {
        api.each_pod(Some(namespace).filter(|namespace| is_plain(namespace)), None, take).await?;
    }
    Ok(nodes)
}
