//! Which machines a run goes to, and what only the API can tell them.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use probe_model::{expectation::pod_matches, text::printable};

use super::Job;
use crate::{
    cluster::{Api, Pod, Slice, USUAL_NAMESPACE},
    plan::{Plan, spec::Where},
};

const MAX_SITES: usize = 5000;

pub struct Site {
    /// ssh's destination, or the Node.
    pub name: String,
    pub is_ssh: bool,
    /// It hosts an endpoint of a target. It records traffic, and sends no requests.
    pub is_witness: bool,
}

#[derive(Default)]
pub struct Sites {
    pub all: Vec<Site>,
    /// Says of each Node that a selector matched and probe cannot run on, why not.
    pub left_out: Vec<String>,
    /// The API client, if any site is a Node.
    pub api: Option<Api>,
    pub daemons: Vec<Pod>,
    /// Where a Node without a daemon gets its privileged pod.
    pub namespace_for_pods: String,
    /// The job's plan, with its pod's namespace and its Services' addresses filled in.
    pub plan: Plan,
}

impl Sites {
    pub async fn find(job: &Job) -> Result<Self> {
        let hosts = BTreeSet::from_iter(&job.machines.ssh).into_iter().map(|name| Site {
            name: name.clone(),
            is_ssh: true,
            is_witness: false,
        });
        let mut sites = Self { all: hosts.collect(), plan: job.plan.clone(), ..Self::default() };
        if job.machines.has_only_ssh() {
            job.plan.require_whole_pod_name()?;
            let names_a_service =
                job.plan.targets.others.iter().any(|spec| matches!(spec.place, Where::Service { .. }));
            if names_a_service && job.access.has_credentials() {
                sites.resolve_services(&Api::connect(&job.access).await?).await;
            }
        } else {
            ensure!(
                job.machines.names_nodes() || job.plan.pod.is_some(),
                "say where to run: --pod, --node, --selector, --all-nodes or --ssh"
            );
            sites.add_nodes(job).await?;
        }
        ensure!(
            sites.all.len() <= MAX_SITES,
            "that is {} nodes, and the limit is {MAX_SITES}",
            sites.all.len()
        );
        Ok(sites)
    }

    async fn add_nodes(&mut self, job: &Job) -> Result<()> {
        let api = Api::connect(&job.access).await?;
        self.plan.pod = self.plan.pod.take().map(|pod| api.whole_pod_name(&pod, job.namespace.as_deref()));
        let nodes = self.choose_nodes(&api, job).await?;
        let (witnesses, room) = (
            &self.resolve_services(&api).await - &nodes,
            job.parallel.saturating_sub(nodes.len() + self.all.len()),
        );
        if witnesses.len() > room {
            tracing::warn!(
                "only {room} of the {} nodes with endpoints record too; --parallel raises that",
                witnesses.len()
            );
        }
        let site = |is_witness| move |name| Site { name, is_ssh: false, is_witness };
        self.all.extend(
            nodes.into_iter().map(site(false)).chain(witnesses.into_iter().take(room).map(site(true))),
        );
        // A user who may not list pods may still be allowed to make one.
        let daemons = api.daemons(job.probe_namespace.as_deref()).await;
        self.daemons =
            daemons.inspect_err(|error| tracing::debug!("no daemons: {error}")).unwrap_or_default();
        if self.daemons.is_empty()
            && let Some(choice) = api.daemons_elsewhere().await
        {
            tracing::warn!("{}", printable(&choice));
        }
        // With --pod, the context's namespace is likely a tenant's.
        let usual = if self.plan.pod.is_some() { USUAL_NAMESPACE } else { api.default_namespace() };
        self.namespace_for_pods = job.probe_namespace.as_deref().unwrap_or(usual).to_owned();
        self.api = Some(api);
        Ok(())
    }

    async fn choose_nodes(&mut self, api: &Api, Job { machines, .. }: &Job) -> Result<BTreeSet<String>> {
        let mut nodes = BTreeSet::from_iter(machines.nodes.clone());
        if machines.all_nodes || machines.selector.is_some() {
            for (name, unfit) in api.nodes(machines.selector.as_deref()).await? {
                match unfit {
                    Some(why) => self.left_out.push(format!("{name} was left out: {why}.")),
                    None => _ = nodes.insert(name),
                }
            }
            ensure!(
                !nodes.is_empty() || self.left_out.is_empty(),
                "probe can run on none of them. {}",
                self.left_out[0]
            );
            ensure!(!nodes.is_empty(), "no Node matches; `kubectl get nodes --show-labels` lists them");
        }
        if let Some(glob) = &self.plan.pod {
            let theirs = nodes_of(api, glob).await.with_context(|| format!("cannot find the pod {glob}"))?;
            nodes = if nodes.is_empty() { theirs } else { &nodes & &theirs };
            ensure!(
                !nodes.is_empty(),
                "no pod {glob} runs on {}",
                if machines.names_nodes() { "those nodes" } else { "any node" }
            );
        }
        Ok(nodes)
    }

    /// Gives the nodes of their endpoints. What cannot be read here, a node may still find in its rules.
    async fn resolve_services(&mut self, api: &Api) -> BTreeSet<String> {
        let (targets, mut nodes) = (&mut self.plan.targets, BTreeSet::new());
        for spec in &targets.others {
            let Where::Service { service, .. } = &spec.place else { continue };
            let complain = |what, error: &anyhow::Error| {
                tracing::warn!("cannot read {what}{}: {error:#}", spec.name.title())
            };
            let slices = api
                .slices(service)
                .await
                .inspect_err(|error| complain("the endpoints of ", error))
                .unwrap_or_default();
            nodes.extend(
                slices.iter().flat_map(Slice::endpoints).filter_map(|endpoint| endpoint.node_name.clone()),
            );
            if !targets.service_ports.iter().any(|known| known.service == *service) {
                let ports = api.ports(service, &slices).await.inspect_err(|error| complain("", error));
                targets.service_ports.extend(ports.unwrap_or_default());
            }
        }
        nodes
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
