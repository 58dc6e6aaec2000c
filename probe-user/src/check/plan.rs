//! Who asks what.

use std::{
    fs::File,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Result, ensure};
use probe_linux::node::{
    discovery, kubelet::Kubelet, namespaces::Index, pods, processes, root::HostRoot, topology::Topology,
};
use probe_model::{
    event::Namespace,
    expectation::pod_matches,
    finding::Client,
    node::Place,
    target::{Source, Target},
};

use super::proxy;

/// A network namespace to ask from.
pub struct Asker {
    pub place: Place,
    processes: Vec<u32>,
    resolver: Option<SocketAddr>,
    /// The cluster's domain, if its own resolv.conf searches that.
    domain: Option<String>,
    index: Arc<Index>,
}

impl Asker {
    /// `None` if it has gone.
    pub fn open(&self) -> Option<File> {
        self.index.open_known(self.place.namespace).map(|(_, file)| file)
    }

    pub fn address_for(&self, target: SocketAddr) -> Option<IpAddr> {
        self.place.addresses.iter().copied().find(|address| address.is_ipv4() == target.is_ipv4())
    }

    pub fn client(&self, ip: IpAddr) -> Client {
        Client {
            ip,
            pod: self.place.pod.clone(),
            process: None,
            namespace: self.place.namespace,
            host_network: self.place.is_node(),
        }
    }

    pub fn asks(&self, target: &Target) -> bool {
        let own_resolver = self
            .resolver
            .map_or(target.source != Source::PodsResolver, |resolver| resolver == target.address);
        self.address_for(target.address).is_some() && (!target.is_resolver() || own_resolver)
    }
}

pub struct Plan {
    pub askers: Vec<Arc<Asker>>,
    /// It finds out whether a default address exists here, also when `--pod` leaves it out.
    pub host: Arc<Asker>,
    /// Which pods could not be found or entered.
    pub blind_spot: Option<String>,
    /// The domain that the pods search at each of their resolvers.
    domains: Vec<(SocketAddr, String)>,
    cluster_domain: String,
}

impl Plan {
    pub fn survey(node: Namespace, host: &HostRoot, pod: Option<&str>, own_resolvers: bool) -> Result<Self> {
        let mut topology = Topology::new(node, host.clone());
        let (blind_spot, places) = (topology.blind_spot(), topology.places());
        let (index, mut askers, mut domains) = (Arc::new(topology.index), Vec::new(), Vec::new());
        for mut place in places {
            let processes =
                if place.is_node() { Vec::new() } else { index.processes(place.namespace).to_vec() };
            if let (true, Some(glob)) = (place.is_node(), pod) {
                place.pod =
                    pods::on_host_network(host).into_iter().find(|name| pod_matches(glob, Some(name)));
            }
            let (resolver, domain) = (discovery::resolver(&processes), discovery::cluster_domain(&processes));
            domains.extend(resolver.zip(domain.clone()));
            let resolver = resolver.filter(|_| own_resolvers);
            askers.push(Arc::new(Asker { place, processes, resolver, domain, index: index.clone() }));
        }
        let configured =
            Kubelet::find(host).setting("--cluster-domain", "clusterDomain").map(|quote| quote.value);
        let cluster_domain =
            configured.filter(|domain| !domain.is_empty()).or_else(|| Some(domains.first()?.1.clone()));
        let host = askers[0].clone();
        if let Some(glob) = pod {
            askers.retain(|asker| pod_matches(glob, asker.place.pod.as_deref()));
            ensure!(
                !askers.is_empty(),
                "no pod on this node matches --pod {glob}; without the flag, all are listed. {}",
                blind_spot.unwrap_or_default()
            );
        }
        askers.sort_by_key(|asker| {
            (
                !asker.place.is_node(),
                asker.place.pod.clone(),
                asker.place.attachments.len(),
                asker.place.addresses.clone(),
            )
        });
        let cluster_domain = cluster_domain.unwrap_or_else(|| "cluster.local".to_owned());
        Ok(Self { askers, host, blind_spot, domains, cluster_domain })
    }

    /// The name that `asker` asks this resolver for. One that is not the cluster's gets the root, which all know.
    pub fn name_for(&self, asker: &Asker, resolver: &Target) -> String {
        let searched =
            self.domains.iter().find(|(searcher, _)| *searcher == resolver.address).map(|(_, domain)| domain);
        let is_discovered = matches!(resolver.source, Source::Found(_));
        let is_clusters = searched.is_some() || resolver.cluster_ip || is_discovered;
        let domain = asker.domain.as_ref().or(searched).unwrap_or(&self.cluster_domain);
        if is_clusters { format!("kubernetes.default.svc.{domain}") } else { String::new() }
    }

    pub fn resolvers(&self) -> impl Iterator<Item = SocketAddr> {
        self.askers.iter().filter_map(|asker| asker.resolver)
    }

    pub fn asks(&self, target: &Target) -> bool {
        self.askers.iter().any(|asker| asker.asks(target))
    }

    /// What no request of ours can show.
    pub fn notes(&self, targets: &[Target], traced: bool) -> Vec<String> {
        let proxied = self.askers.iter().filter_map(|asker| {
            let bypass = asker
                .processes
                .iter()
                .find_map(|process| proxy::caught(&processes::environment(*process), targets))?;
            Some(format!("{} {bypass}", asker.client(*asker.place.addresses.first()?)))
        });
        let has_address =
            |target: &Target| self.askers.iter().any(|asker| asker.address_for(target.address).is_some());
        let unasked = targets.iter().filter(|target| !target.is_default() && !has_address(target));
        let unasked = unasked
            .map(|target| format!("{target} was not asked: no client here has an address of that family."));
        let limit = "These requests come from each pod's network namespace, but not from its cgroup or user. Policy that is \
                     attached to those shows only in the pod's own traffic: use `probe trace`.";
        let blind = "Without eBPF no packet was seen. Only what the node's state proves is named; drops by firewalls, \
                     conntrack, routes and tc, and anything beyond the node, show as undiagnosed.";
        proxied.chain(unasked).chain([limit.to_owned()]).chain((!traced).then(|| blind.to_owned())).collect()
    }
}
