//! Finds the clients of a `check`, and the requests that each one makes.

use std::{
    collections::HashSet,
    fs::File,
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::{Result, ensure};
use probe_linux::{
    node::{
        discovery, kubelet::Kubelet, namespaces::Index, pods, processes, resolv_conf::ResolvConf,
        root::HostRoot, topology::Topology,
    },
    requests::dns::Setup,
};
use probe_model::{
    event::Namespace,
    expectation::pod_matches,
    finding::Client,
    node::Place,
    target::{BuiltIn, Source, Target},
};

use super::{
    proxy,
    task::{Request, Task},
};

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
    /// Its namespace, unless that is the node's own.
    pub fn enter(&self) -> Option<io::Result<File>> {
        let open = || self.index.open_known(self.place.namespace).map(|(_, file)| file);
        (!self.place.is_node()).then(|| open().ok_or(io::Error::other("it has gone")))
    }

    pub fn has_vanished(&self) -> bool {
        self.enter().is_some_and(|file| file.is_err())
    }

    pub fn address_for(&self, target: SocketAddr) -> Option<IpAddr> {
        self.place.addresses.iter().copied().find(|address| address.is_ipv4() == target.is_ipv4())
    }

    pub fn client(&self, ip: IpAddr) -> Client {
        Client::at(&self.place, ip)
    }

    pub fn asks(&self, target: &Target) -> bool {
        let own_resolver = self
            .resolver
            .map_or(target.source != Source::PodsResolver, |resolver| resolver == target.address);
        target.range.is_none()
            && self.address_for(target.address).is_some()
            && (target.name != BuiltIn::DNS.name || own_resolver)
    }
}

pub struct Clients {
    pub askers: Vec<Arc<Asker>>,
    /// It finds out whether a default address exists here, also when `--pod` leaves it out.
    pub host: Arc<Asker>,
    /// Which pods could not be found or entered.
    pub blind_spot: Option<String>,
    /// The domain that the pods search at each of their resolvers.
    domains: Vec<(SocketAddr, String)>,
    cluster_domain: String,
    root: HostRoot,
}

impl Clients {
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
        let (root, host) = (host.clone(), askers[0].clone());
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
        Ok(Self { askers, host, blind_spot, domains, cluster_domain, root })
    }

    /// The files that `asker` looks names up by.
    pub fn setup_of(&self, asker: &Asker) -> Setup {
        let own = |path| {
            asker
                .processes
                .iter()
                .find_map(|process| HostRoot::new(format!("/proc/{process}/root").as_ref()).read(path))
        };
        let (resolv_conf, hosts) = match discovery::resolv_conf(&asker.processes) {
            Some(resolv_conf) => (Some(resolv_conf), own("etc/hosts")),
            None => (
                self.root.read("etc/resolv.conf").as_deref().map(ResolvConf::parse),
                self.root.read("etc/hosts"),
            ),
        };
        let families =
            [false, true].map(|is_six| asker.place.addresses.iter().any(|ip| ip.is_ipv6() == is_six));
        Setup { resolv_conf: resolv_conf.unwrap_or_default(), hosts: hosts.unwrap_or_default(), families }
    }

    /// One for each client and each address that it would ask. The host and one pod meet every endpoint.
    pub fn tasks(&self, targets: &[Target]) -> Vec<Task> {
        let host_left_out = !self.askers.iter().any(|asker| asker.place.is_node());
        let defaults = targets
            .iter()
            .filter(|target| target.is_default() && host_left_out)
            .map(|target| (&self.host, target));
        let pairs = defaults
            .chain(self.askers.iter().flat_map(|asker| targets.iter().map(move |target| (asker, target))));
        let mut scouted = HashSet::new();
        let task = |(asker, target): (&Arc<Asker>, &Target)| {
            let name = if target.is_resolver() { self.name_for(asker, target) } else { String::new() };
            let is_scout = scouted.insert((target.address, asker.place.is_node()));
            Task { is_scout, ..Task::new(asker, target, vec![Request::Plain(name, target.is_resolver())]) }
        };
        pairs
            .filter(|(asker, target)| asker.asks(target) && (!target.is_default() || self.host.asks(target)))
            .map(task)
            .collect()
    }

    /// The name that `asker` asks this resolver for. One that is not the cluster's gets the root, which all know.
    fn name_for(&self, asker: &Asker, resolver: &Target) -> String {
        let searched =
            self.domains.iter().find(|(searcher, _)| *searcher == resolver.address).map(|(_, domain)| domain);
        let is_discovered = matches!(resolver.source, Source::Found(_));
        let is_clusters = searched.is_some()
            || (resolver.service == BuiltIn::DNS.service() && (resolver.cluster_ip || is_discovered));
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
        let unasked = targets
            .iter()
            .filter(|target| !target.is_default() && target.range.is_none() && !has_address(target));
        let ranges = targets.iter().find(|target| target.range.is_some()).map(|target| {
            format!(
                "{} is a range, so it was only watched. `probe trace` does that for longer.",
                target.name.title()
            )
        });
        let unasked = unasked
            .map(|target| format!("{target} was not asked: no client here has an address of that family."));
        let limit = "These requests come from each pod's network namespace, but not from its cgroup or user. Policy that is \
                     attached to those shows only in the pod's own traffic: use `probe trace`.";
        let blind = "Without eBPF no packet was seen. Only what the node's state proves is named; drops by firewalls, \
                     conntrack, routes and tc, and anything beyond the node, show as undiagnosed.";
        proxied
            .chain(unasked)
            .chain(ranges)
            .chain([limit.to_owned()])
            .chain((!traced).then(|| blind.to_owned()))
            .collect()
    }
}
