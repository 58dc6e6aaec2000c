//! Finds a Service's ClusterIP in the rules that kube-proxy writes.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use crate::{
    chains::{BaseChain, Family},
    describe::address_side,
    packet::ip_from,
    rule::{Comparison, Field, Rule, RuleSource, Step, Test, Verdict},
};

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

pub fn services(source: &mut impl RuleSource, service: &Service) -> Vec<SocketAddr> {
    let signs = service.signs();
    let is_ours = |comment: &Option<String>, verdict: Option<&Verdict>| {
        let chain = verdict.and_then(|verdict| {
            if let Verdict::Jump(chain) | Verdict::Goto(chain) = verdict { Some(chain) } else { None }
        });
        comment.iter().chain(chain).any(|text| signs.iter().any(|sign| format!(" {text} ").contains(sign)))
    };
    let mut tables: Vec<BaseChain> = source.base_chains().to_vec();
    tables.dedup_by(|a, b| (a.backend, a.family, &a.table) == (b.backend, b.family, &b.table));
    let mut found = Vec::new();
    for base in &tables {
        if base.table == "kube-proxy" {
            for map in ["service-ips", "no-endpoint-services"] {
                let elements = source.set(base, map).unwrap_or_default();
                let ours =
                    elements.iter().filter(|element| is_ours(&element.comment, element.verdict.as_ref()));
                found.extend(ours.filter_map(|element| in_key(element.key.as_ref()?)));
            }
        } else if matches!(base.table.as_str(), "nat" | "filter") {
            let rules = source.chain(base, "KUBE-SERVICES").unwrap_or_default();
            let verdict = |rule: &Rule| {
                if let Some(Step::Verdict(verdict)) = rule.steps.last() {
                    Some(verdict.clone())
                } else {
                    None
                }
            };
            let ours = rules.iter().filter(|rule| is_ours(&rule.comment, verdict(rule).as_ref()));
            found.extend(ours.filter_map(|rule| in_rule(rule, base.family == Family::Ip)));
        }
    }
    found.sort_unstable();
    found.dedup();
    found
}

/// A key is `address . protocol . port`, each padded to four bytes.
fn in_key(key: &[u8]) -> Option<SocketAddr> {
    let (address, [_, _, _, _, high, low, _, _]) = key.split_last_chunk()?;
    Some(SocketAddr::new(ip_from(address)?, u16::from_be_bytes([*high, *low])))
}

fn in_rule(rule: &Rule, ipv4: bool) -> Option<SocketAddr> {
    let (mut address, mut port, mut loaded) = (None, None, None);
    for step in &rule.steps {
        match (step, loaded) {
            (Step::Load { field, .. }, _) => loaded = Some(field),
            (Step::Compare { comparison: Comparison::Equal, value, .. }, Some(field)) => {
                if address_side(field, ipv4) == Some(false) {
                    address = ip_from(value);
                } else if *field == (Field::Transport { offset: 2, length: 2 }) {
                    port = value.first_chunk().copied().map(u16::from_be_bytes);
                }
            }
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
    Some(SocketAddr::new(address?, port?))
}
