//! Finds a Service's ClusterIP in the rules that kube-proxy writes.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use serde::{Deserialize, Serialize};

use crate::{
    chains::{BaseChain, Family},
    describe::address_side,
    packet::{Protocol, ip_from},
    rule::{Comparison, Field, Rule, RuleSource, Step, Test, Verdict},
};

/// Whether kube-proxy writes this chain, in either of its modes.
pub fn owns(table: &str, chain: &str) -> bool {
    table == "kube-proxy" || chain.starts_with("KUBE-")
}

/// A Kubernetes Service.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Service {
    pub namespace: String,
    pub name: String,
}

impl Service {
    pub fn new(namespace: &str, name: &str) -> Self {
        Self { namespace: namespace.to_owned(), name: name.to_owned() }
    }

    /// From a comment such as `shop/cart:http has no endpoints`.
    pub fn in_comment(comment: &str) -> Option<Self> {
        Some(port_in_comment(comment)?.0)
    }

    /// Its own name, and those that some distributions give it instead.
    pub fn names(&self) -> Vec<&str> {
        let is_dns = *self == Self::new("kube-system", "kube-dns");
        if is_dns { vec!["kube-dns", "coredns", "rke2-coredns-rke2-coredns"] } else { vec![&self.name] }
    }

    /// How comments and chain names tell it. Large clusters leave comments out, and a chain is then known by
    /// the hash of the Service's port.
    fn signs(&self) -> Vec<String> {
        let known: &[&str] = match (self.namespace.as_str(), self.name.as_str()) {
            ("default", "kubernetes") => {
                &["default/kubernetes:https", "default/kubernetes/tcp/https", "KUBE-SVC-NPX46M4PTMTKRN6Y"]
            }
            // Its other ports are TCP's and the metrics'.
            ("kube-system", "kube-dns") => &[
                "kube-system/kube-dns:dns ",
                "kube-system/kube-dns/udp/dns",
                "KUBE-SVC-TCOU7JCQXEZGVUNU",
                "kube-system/coredns:dns ",
                "kube-system/rke2-coredns-rke2-coredns:udp-53",
            ],
            (namespace, name) => {
                return [(' ', ':'), (' ', ' '), ('-', '/')]
                    .map(|(before, after)| format!("{before}{namespace}/{name}{after}"))
                    .into();
            }
        };
        known.iter().map(|sign| (*sign).to_owned()).collect()
    }
}

/// One address and port of a Service.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub service: Service,
    /// Empty if it has none.
    pub name: String,
    pub protocol: Option<Protocol>,
    pub address: SocketAddr,
    /// Otherwise it may be an external address. Rules for Services without endpoints do not tell.
    pub is_cluster_ip: bool,
}

/// A rule or a map's element: its comment, the chain that it leads to, and what it tests.
struct Dispatch<'a> {
    comment: &'a str,
    chain: &'a str,
    protocol: Option<Protocol>,
    address: SocketAddr,
}

fn each_dispatch(source: &mut impl RuleSource, mut take: impl FnMut(Dispatch)) {
    let mut take = |comment: &Option<String>,
                    verdict: Option<&Verdict>,
                    tested: Option<(Option<u8>, SocketAddr)>| {
        let chain = if let Some(Verdict::Jump(chain) | Verdict::Goto(chain)) = verdict { chain } else { "" };
        let Some((number, address)) = tested else { return };
        let protocol =
            [Protocol::Tcp, Protocol::Udp].into_iter().find(|protocol| Some(protocol.number()) == number);
        take(Dispatch { comment: comment.as_deref().unwrap_or_default(), chain, protocol, address });
    };
    for base in &tables(source) {
        if base.table == "kube-proxy" {
            for map in ["service-ips", "no-endpoint-services"] {
                for element in source.set(base, map).unwrap_or_default().iter() {
                    take(&element.comment, element.verdict.as_ref(), element.key.as_deref().and_then(in_key));
                }
            }
        } else if matches!(base.table.as_str(), "nat" | "filter") {
            for rule in source.chain(base, "KUBE-SERVICES").unwrap_or_default().iter() {
                let verdict =
                    if let Some(Step::Verdict(verdict)) = rule.steps.last() { Some(verdict) } else { None };
                take(&rule.comment, verdict, in_rule(rule, base.family == Family::Ip));
            }
        }
    }
}

pub fn services(source: &mut impl RuleSource, service: &Service) -> Vec<SocketAddr> {
    let (signs, mut found) = (service.signs(), Vec::new());
    each_dispatch(source, |Dispatch { comment, chain, address, .. }| {
        let is_ours =
            [comment, chain].iter().any(|text| signs.iter().any(|sign| format!(" {text} ").contains(sign)));
        found.extend(is_ours.then_some(address));
    });
    found.sort_unstable();
    found.dedup();
    found
}

/// Every port of every Service that the rules name.
pub fn service_ports(source: &mut impl RuleSource) -> Vec<ServicePort> {
    let mut found = Vec::new();
    each_dispatch(source, |Dispatch { comment, chain, protocol, address }| {
        let is_cluster_ip = comment.ends_with(" cluster IP") || chain.starts_with("service-");
        let named = port_in_chain(chain).or_else(|| port_in_comment(comment));
        let is_external = chain.starts_with("external-") || (comment.ends_with(" IP") && !is_cluster_ip);
        if let Some((service, name)) = named.filter(|_| !is_external) {
            found.push(ServicePort { service, name: name.to_owned(), protocol, address, is_cluster_ip });
        }
    });
    found
}

/// `NAMESPACE/NAME[:PORT] ...`
fn port_in_comment(comment: &str) -> Option<(Service, &str)> {
    let (namespace, rest) = comment.split(' ').next()?.split_once('/')?;
    let (name, port) = rest.split_once(':').unwrap_or((rest, ""));
    Some((Service::new(namespace, name), port))
}

/// `service-HASH-NAMESPACE/NAME/PROTOCOL/PORT`
fn port_in_chain(chain: &str) -> Option<(Service, &str)> {
    let mut parts = chain.strip_prefix("service-")?.split_once('-')?.1.split('/');
    Some((Service::new(parts.next()?, parts.next()?), parts.nth(1).unwrap_or_default()))
}

/// A key is `address . protocol . port`, each padded to four bytes.
fn in_key(key: &[u8]) -> Option<(Option<u8>, SocketAddr)> {
    let (address, [protocol, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    Some((Some(*protocol), SocketAddr::new(ip_from(address)?, u16::from_be_bytes([*high, *low]))))
}

/// The ports of node ports, load balancers and host ports, also where those have no endpoint.
pub fn published_ports(source: &mut impl RuleSource) -> BTreeSet<u16> {
    const CHAINS: [&str; 4] = ["KUBE-NODEPORTS", "KUBE-EXTERNAL-SERVICES", "CNI-HOSTPORT-DNAT", "DOCKER"];
    let mut ports = BTreeSet::new();
    for base in &tables(source) {
        if base.table == "kube-proxy" {
            for map in ["service-nodeports", "no-endpoint-nodeports", "no-endpoint-services"] {
                let port =
                    |key: &[u8]| key.last_chunk().map(|[high, low, _, _]| u16::from_be_bytes([*high, *low]));
                ports.extend(
                    source
                        .set(base, map)
                        .unwrap_or_default()
                        .iter()
                        .filter_map(|element| port(element.key.as_deref()?)),
                );
            }
        } else if matches!(base.table.as_str(), "nat" | "filter") {
            for chain in CHAINS {
                ports.extend(
                    source
                        .chain(base, chain)
                        .unwrap_or_default()
                        .iter()
                        .filter_map(|rule| tested(rule, base.family == Family::Ip).2),
                );
            }
        }
    }
    ports
}

fn tables(source: &mut impl RuleSource) -> Vec<BaseChain> {
    let mut tables = source.base_chains().to_vec();
    tables.dedup_by(|a, b| (a.backend, a.family, &a.table) == (b.backend, b.family, &b.table));
    tables
}

fn in_rule(rule: &Rule, ipv4: bool) -> Option<(Option<u8>, SocketAddr)> {
    let (protocol, address, port) = tested(rule, ipv4);
    Some((protocol, SocketAddr::new(address?, port?)))
}

/// The protocol and the destination that a rule asks for.
fn tested(rule: &Rule, ipv4: bool) -> (Option<u8>, Option<IpAddr>, Option<u16>) {
    let (mut address, mut port, mut protocol, mut loaded) = (None, None, None, None);
    for step in &rule.steps {
        match (step, loaded) {
            (Step::Load { field, .. }, _) => loaded = Some(field),
            (Step::Compare { comparison: Comparison::Equal, value, .. }, Some(field)) => {
                if address_side(field, ipv4) == Some(false) {
                    address = ip_from(value);
                } else if *field == (Field::Transport { offset: 2, length: 2 }) {
                    port = value.first_chunk().copied().map(u16::from_be_bytes);
                } else if matches!(field, Field::Protocol | Field::Network { length: 1, .. }) {
                    protocol = value.first().copied();
                }
            }
            (Step::Test { test: Test::Protocol(number), inverted: false }, _) => protocol = Some(*number),
            (
                Step::Test { test: Test::Address { source: false, address: tested, .. }, inverted: false },
                _,
            ) => address = ip_from(tested),
            (Step::Test { test: Test::Ports { source: false, ranges, .. }, inverted: false }, _) => {
                port = ranges.first().map(|range| range.0)
            }
            _ => {}
        }
    }
    (protocol, address, port)
}
