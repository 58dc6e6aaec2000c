//! Reads from the API what NetworkPolicies need to judge one request: two pods, their namespaces and those policies.

use std::{
    collections::HashSet,
    net::IpAddr,
    sync::{Mutex, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow, ensure};
use probe_model::{
    event::{self, CLUSTER_THREAD},
    lookup::{Answer, PoliciesFor, PolicyEnd},
};
use probe_policy::{
    Cluster, EndpointSlice, Judgement, Party, Pod, Policy, Protocol, Request, Service, judge,
};
use tokio::time::timeout;

use super::api::{Access, Api};

/// A drop is held for 2.5 s before it is reported, so this delays no finding.
const DEADLINE: Duration = Duration::from_secs(2);
/// What was read serves this long, so that many failing pods do not load the API server. So does a failure to read.
const KEPT_FOR: Duration = Duration::from_secs(10);
/// "Allowed" would blame the dataplane, so it rests only on what was just read.
const FRESH: Duration = Duration::from_secs(1);
const MAX_OBJECTS: u32 = 5000;

/// Fills a [`Cluster`] with the objects that are asked for, each once.
#[derive(Default)]
pub struct PolicyReader {
    pub cluster: Cluster,
    searched: HashSet<IpAddr>,
}

impl PolicyReader {
    /// `id` is `NAMESPACE/NAME`. Says whether there is such a pod.
    pub async fn pod(&mut self, api: &Api, id: &str) -> Result<bool> {
        let (namespace, name) = id.split_once('/').context("a pod is named NAMESPACE/NAME")?;
        if !self.cluster.pods.contains_key(id) {
            let pod: Option<Pod> = api.get(&format!("/api/v1/namespaces/{namespace}/pods"), name).await?;
            self.keep(api, pod).await?;
        }
        Ok(self.cluster.pods.contains_key(id))
    }

    /// The API finds a pod only by its primary address.
    pub async fn pod_at(&mut self, api: &Api, address: IpAddr) -> Result<()> {
        if !self.searched.contains(&address) {
            let pods: Vec<Pod> = api.with_field("/api/v1/pods", &format!("status.podIP={address}")).await?;
            self.keep(api, pods.into_iter().find(|pod| pod.owns(address))).await?;
            self.searched.insert(address);
        }
        Ok(())
    }

    /// With its backends.
    pub async fn service(&mut self, api: &Api, id: &str) -> Result<()> {
        let (namespace, name) = id.split_once('/').context("a Service is named NAMESPACE/NAME")?;
        let service: Option<Service> =
            api.get(&format!("/api/v1/namespaces/{namespace}/services"), name).await?;
        let Some(service) = service else { return Ok(()) };
        if service.selector().is_empty() {
            let path = format!("/apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices");
            for slice in
                api.labelled::<EndpointSlice>(&path, &format!("kubernetes.io/service-name={name}")).await?
            {
                for address in slice.addresses() {
                    self.pod_at(api, address).await?;
                }
                self.cluster.slices.insert(slice.metadata.id(), slice);
            }
        } else {
            let (path, mut pods) = (format!("/api/v1/namespaces/{namespace}/pods"), Vec::new());
            let is_whole =
                api.list_where(&path, Some(&service.selector()), MAX_OBJECTS, |pod| pods.push(pod)).await?;
            ensure!(is_whole, "the Service {id} selects over {MAX_OBJECTS} pods");
            self.keep(api, pods).await?;
        }
        self.cluster.services.insert(id.to_owned(), service);
        Ok(())
    }

    /// API servers before 1.31 cannot search by this field, and the address is then taken as it is.
    pub async fn service_at(&mut self, api: &Api, address: IpAddr) -> Result<()> {
        let found = api.with_field::<Service>("/api/v1/services", &format!("spec.clusterIP={address}")).await;
        match found.as_deref() {
            Ok([service, ..]) => self.service(api, &service.metadata.id()).await?,
            Ok([]) => {}
            Err(error) => tracing::warn!("cannot tell whether {address} is a ClusterIP: {error}"),
        }
        Ok(())
    }

    async fn keep(&mut self, api: &Api, pods: impl IntoIterator<Item = Pod>) -> Result<()> {
        for pod in pods {
            self.namespace(api, &pod.metadata.namespace).await?;
            self.cluster.pods.insert(pod.metadata.id(), pod);
        }
        Ok(())
    }

    async fn namespace(&mut self, api: &Api, name: &str) -> Result<()> {
        if self.cluster.namespaces.contains_key(name) {
            return Ok(());
        }
        let namespace = api
            .get("/api/v1/namespaces", name)
            .await?
            .with_context(|| format!("the API has no namespace {name}"))?;
        let path = format!("/apis/networking.k8s.io/v1/namespaces/{name}/networkpolicies");
        let keep = |policy: Policy| _ = self.cluster.policies.insert(policy.metadata.id(), policy);
        ensure!(api.list(&path, MAX_OBJECTS, keep).await?, "{name} has over {MAX_OBJECTS} of them");
        self.cluster.namespaces.insert(name.to_owned(), namespace);
        Ok(())
    }

    fn party(&self, end: &PolicyEnd) -> Party<'_> {
        let named = end.name.as_ref().and_then(|name| self.cluster.pods.get(name));
        named.map_or_else(|| self.cluster.party_at(end.address), |pod| Party::Pod(pod, Some(end.address)))
    }

    async fn end(&mut self, api: &Api, end: &PolicyEnd) -> Result<()> {
        match &end.name {
            Some(name) if self.pod(api, name).await? => Ok(()),
            _ => self.pod_at(api, end.address).await,
        }
    }

    fn judgement(&self, PoliciesFor { from, to, protocol, port }: &PoliciesFor) -> Judgement {
        let protocol = if *protocol == event::Protocol::Tcp { Protocol::Tcp } else { Protocol::Udp };
        judge(&self.cluster, Request { from: self.party(from), to: self.party(to), port: *port, protocol })
    }

    /// An end that is not on this node is looked for only if a policy isolates the other.
    async fn judge(&mut self, api: &Api, question: &PoliciesFor) -> Result<Judgement> {
        let (local, far): (Vec<_>, Vec<_>) =
            [&question.from, &question.to].into_iter().partition(|end| end.is_local_pod);
        let mut is_primary_family = true;
        for end in local {
            self.end(api, end).await?;
            let Party::Pod(pod, _) = self.party(end) else {
                return Err(anyhow!("the API has no pod at {}", end.address));
            };
            is_primary_family &=
                pod.addresses().next().is_none_or(|first| first.is_ipv4() == end.address.is_ipv4());
        }
        let first = self.judgement(question);
        for end in far
            .into_iter()
            .filter(|_| !(first.egress.isolated_by.is_empty() && first.ingress.isolated_by.is_empty()))
        {
            self.end(api, end).await?;
            let is_known = is_primary_family || matches!(self.party(end), Party::Pod(..));
            ensure!(is_known, "the API cannot say whether {} is a pod's second address", end.address);
        }
        Ok(self.judgement(question))
    }
}

/// Answers the engine's questions about policies.
pub struct Policies {
    access: Access,
    cache: Mutex<Cache>,
}

struct Cache {
    since: Instant,
    reader: PolicyReader,
    /// Why the API server could not be reached.
    failure: Option<String>,
}

impl Cache {
    fn new() -> Self {
        Self { since: Instant::now(), reader: PolicyReader::default(), failure: None }
    }
}

impl Policies {
    pub fn new(access: Access) -> Self {
        Self { access, cache: Mutex::new(Cache::new()) }
    }

    /// It works on a thread whose name the tracer knows, so that its connections are not traced.
    pub fn judge(&self, question: &PoliciesFor) -> Answer {
        let judged = thread::scope(|scope| {
            let work = thread::Builder::new()
                .name(CLUSTER_THREAD.to_owned())
                .spawn_scoped(scope, || self.read(question))?;
            work.join().map_err(|_| anyhow!("the Kubernetes client ended"))?
        });
        judged.map_or_else(
            |error| Answer::Unknown(format!("{error:#}")),
            |judged| Answer::PoliciesFor(Box::new(judged)),
        )
    }

    fn read(&self, question: &PoliciesFor) -> Result<Judgement> {
        let cache = &mut *self.cache.lock().unwrap_or_else(PoisonError::into_inner);
        if cache.since.elapsed() > KEPT_FOR {
            *cache = Cache::new();
        }
        if let Some(why) = &cache.failure {
            return Err(anyhow!("{why}"));
        }
        let read = async {
            let api = Api::connect(&self.access).await?;
            let (age, judged) = (cache.since.elapsed(), cache.reader.judge(&api, question).await?);
            if judged.allows() && age > FRESH {
                *cache = Cache::new();
                return cache.reader.judge(&api, question).await;
            }
            Ok(judged)
        };
        let Ok(judged) = super::runtime()?.block_on(async { timeout(DEADLINE, read).await }) else {
            let why = "the API server does not answer in time";
            *cache = Cache { failure: Some(why.to_owned()), ..Cache::new() };
            return Err(anyhow!(why));
        };
        judged
    }
}
