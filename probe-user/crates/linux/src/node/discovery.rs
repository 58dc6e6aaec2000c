//! Finds the ClusterIPs of the API and of DNS, without the API server.

use std::{
    collections::BTreeMap,
    fs,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

use probe_model::target::BuiltIn;
use probe_netfilter::kube_proxy::services;

use super::{
    kubelet::Kubelet, pods, processes::environment, resolv_conf::ResolvConf, root::HostRoot,
    ruleset::Ruleset, topology::Topology,
};

/// Where the EKS Pod Identity agent listens, on a device of the node.
const AGENT: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(169, 254, 170, 23)),
    IpAddr::V6(Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x23)),
];

pub struct Found {
    pub address: SocketAddr,
    pub source: &'static str,
}

fn from(source: &'static str, addresses: impl IntoIterator<Item = SocketAddr>) -> Option<Vec<Found>> {
    let found: Vec<Found> = addresses.into_iter().map(|address| Found { address, source }).collect();
    (!found.is_empty()).then_some(found)
}

/// Asks each source in turn, until one knows. Pods come last, since they can say what they like.
pub fn discover(target: &BuiltIn, host: &HostRoot, topology: &Topology, ruleset: &mut Ruleset) -> Vec<Found> {
    let (index, node) = (&topology.index, topology.node);
    let pods: Vec<&[u32]> = index
        .all()
        .into_iter()
        .filter(|namespace| *namespace != node)
        .map(|namespace| index.processes(namespace))
        .collect();
    let rules = || from("kube-proxy's rules", services(ruleset, &target.service()?));
    let found = if target == BuiltIn::POD_IDENTITY {
        let agent = AGENT.map(|ip| SocketAddr::new(ip, 80));
        let named = |process: &u32| agent_in(&environment(*process));
        from(
            "the node's addresses",
            agent.into_iter().filter(|agent| topology.own().owner_of(agent.ip()).is_some()),
        )
        .or_else(|| from("the pods' environments", pods.iter().find_map(|pod| pod.iter().find_map(named))))
    } else if target == BuiltIn::API {
        let own = std::env::vars_os()
            .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
        let in_pods = || {
            commonest(
                pods.iter().filter_map(|pod| pod.iter().find_map(|process| api_in(&environment(*process)))),
            )
        };
        from("the environment", api_in(&own.collect()))
            .or_else(rules)
            .or_else(|| from("the pods' environments", in_pods()))
    } else {
        let in_pods = || commonest(pods.iter().filter_map(|pod| cluster_resolver(pod)));
        let listed = Kubelet::find(host).setting("--cluster-dns", "clusterDNS").unwrap_or_default().value;
        let configured =
            listed.split(',').filter_map(|ip| Some(SocketAddr::new(ip.trim().parse().ok()?, 53)));
        from("the kubelet's config", configured)
            .or_else(rules)
            .or_else(|| from("the pods' resolv.conf", in_pods()))
    };
    found.unwrap_or_default()
}

/// A few pods, such as a CNI's, are told the API server's real address instead.
fn commonest(addresses: impl Iterator<Item = SocketAddr>) -> Option<SocketAddr> {
    let mut counts = BTreeMap::new();
    addresses.for_each(|address| *counts.entry(address).or_insert(0) += 1);
    counts.into_iter().max_by_key(|(_, count)| *count).map(|(address, _)| address)
}

fn api_in(environment: &BTreeMap<String, String>) -> Option<SocketAddr> {
    // The first survives where a pod overrides the second with the server's real address.
    let linked = environment.get("KUBERNETES_PORT").and_then(|url| url.strip_prefix("tcp://")?.parse().ok());
    linked.or_else(|| {
        let port =
            environment.get("KUBERNETES_SERVICE_PORT").and_then(|port| port.parse().ok()).unwrap_or(443);
        Some(SocketAddr::new(environment.get("KUBERNETES_SERVICE_HOST")?.parse().ok()?, port))
    })
}

/// Other credential helpers use the variable too, so only the agent's own addresses count.
fn agent_in(environment: &BTreeMap<String, String>) -> Option<SocketAddr> {
    let host =
        environment.get("AWS_CONTAINER_CREDENTIALS_FULL_URI")?.strip_prefix("http://")?.split('/').next()?;
    let ip =
        host.trim_end_matches(":80").trim_matches(['[', ']']).parse().ok().filter(|ip| AGENT.contains(ip))?;
    Some(SocketAddr::new(ip, 80))
}

/// The resolv.conf that these processes of one pod read, unless it is the host's.
pub fn resolv_conf(processes: &[u32]) -> Option<ResolvConf> {
    let host = fs::read_to_string("/proc/1/root/etc/resolv.conf").ok();
    processes.iter().find_map(|process| {
        let text = HostRoot::new(format!("/proc/{process}/root").as_ref()).read("etc/resolv.conf")?;
        // A process that merely entered the namespace still sees the host's file.
        (pods::uid_of_process(*process).is_some() || host.as_ref() != Some(&text))
            .then(|| ResolvConf::parse(&text))
    })
}

/// A stub resolver on the pod's own loopback is no target.
fn first_nameserver(config: &ResolvConf) -> Option<SocketAddr> {
    config.nameserver().filter(|server| !server.ip().is_loopback())
}

/// The resolver that these processes of one pod ask first.
pub fn resolver(processes: &[u32]) -> Option<SocketAddr> {
    first_nameserver(&resolv_conf(processes)?)
}

/// The cluster's domain, if these processes of one pod search it.
pub fn cluster_domain(processes: &[u32]) -> Option<String> {
    resolv_conf(processes)?.cluster_domain()
}

fn cluster_resolver(processes: &[u32]) -> Option<SocketAddr> {
    first_nameserver(&resolv_conf(processes).filter(|config| config.cluster_domain().is_some())?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_overrides_the_api_host_still_tells_the_cluster_ip() {
        let pairs = [("KUBERNETES_SERVICE_HOST", "192.0.2.20"), ("KUBERNETES_PORT", "tcp://203.0.113.1:443")];
        let environment = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        assert_eq!(api_in(&environment), "203.0.113.1:443".parse().ok());
    }
}
