//! Puts one request to the policies of both of its ends.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    admit,
    cluster::{Cluster, Party},
    objects::{Pod, Protocol},
    policy::{Block, Numbers, Peer, PolicyType, Port, Rule},
    selector::{Labels, Selector},
};

/// A new connection, as it is after any Service's translation.
#[derive(Clone, Copy)]
pub struct Request<'a> {
    pub from: Party<'a>,
    pub to: Party<'a>,
    pub port: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Judgement {
    /// A pod's `NAMESPACE/NAME`, or else an address.
    pub from: String,
    pub to: String,
    pub port: u16,
    pub protocol: Protocol,
    /// What the client's policies say.
    pub egress: Side,
    /// What the server's policies say.
    pub ingress: Side,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Side {
    /// The policies that select the pod, in this direction.
    pub isolated_by: Vec<String>,
    pub allowed_by: Vec<String>,
    /// Only an `ipBlock` allows it, and the other end is a pod. Dataplanes differ on whether that counts.
    pub is_pod_by_block: bool,
    /// Given if it is denied, and its policies have any rule.
    pub nearest: Option<Nearest>,
    /// Given if it is denied: a rule that would admit this request, as one line of YAML.
    pub admitting_rule: Option<String>,
}

/// The rule that comes closest to allowing a request.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Nearest {
    pub policy: String,
    /// Each with its place in the policy, such as `spec.ingress[0].from[1]`.
    pub misses: Vec<(String, Miss)>,
}

/// Why a part of a rule does not match.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Miss {
    /// It selects pods, and the other end is none.
    NoPod,
    /// It has no `namespaceSelector`, so it selects only in this namespace.
    OtherNamespace(String),
    /// `has` is the namespace's own value of that label. `beside_pods` says that the item has a `podSelector` that fits.
    NamespaceLabel {
        wants: String,
        has: Option<String>,
        beside_pods: bool,
    },
    PodLabel {
        wants: String,
        has: Option<String>,
    },
    OutsideBlock(IpNet, IpAddr),
    Excepted(IpNet, IpAddr),
    /// The pod has no address yet, so the block cannot be said to hold it.
    NoAddress(IpNet),
    Ports(Protocol, Option<(u16, u16)>),
    /// With the number that the server gives that name.
    NamedPort(Protocol, String, Option<u16>),
}

impl Side {
    pub fn allows(&self) -> bool {
        self.isolated_by.is_empty() || !self.allowed_by.is_empty()
    }
}

impl Judgement {
    pub fn allows(&self) -> bool {
        self.egress.allows() && self.ingress.allows()
    }
}

pub fn judge(cluster: &Cluster, request: Request) -> Judgement {
    let Request { from, to, port, protocol } = request;
    // No policy keeps a pod from itself, or its own node from it.
    let is_loopback =
        from.pod().zip(to.pod()).is_some_and(|(from, to)| std::ptr::eq(from, to) && !from.is_template);
    let is_from_its_node = |server: &&Pod| match from {
        Party::Pod(client, _) => client.is_on_host_network() && client.shares_a_node_with(server),
        Party::Address(address) => server.has_node_address(address),
    };
    let side = |pod: Option<&Pod>, direction| {
        pod.filter(|_| !is_loopback)
            .map(|pod| Question::new(cluster, request, direction).put_to(pod))
            .unwrap_or_default()
    };
    Judgement {
        from: from.to_string(),
        to: to.to_string(),
        port,
        protocol,
        egress: side(from.pod(), PolicyType::Egress),
        ingress: side(to.pod().filter(|server| !is_from_its_node(server)), PolicyType::Ingress),
    }
}

/// A request, as the policies of one end see it.
struct Question<'a> {
    cluster: &'a Cluster,
    request: Request<'a>,
    direction: PolicyType,
    /// The other end: its pod, its address, and its namespace's labels.
    pod: Option<&'a Pod>,
    address: Option<IpAddr>,
    namespace_labels: Labels,
}

/// The items of one list that do not match: the index of the nearest, and why it does not. `None` if one matches.
type Unmatched = Option<(usize, Vec<Miss>)>;

fn unmatched<T>(items: &[T], misses: impl Fn(&T) -> Vec<Miss>) -> Unmatched {
    items
        .iter()
        .map(misses)
        .enumerate()
        .min_by_key(|(_, misses)| distance(misses))
        .filter(|(_, misses)| !misses.is_empty())
}

/// A part that was plainly written for other traffic is further off than one that is wrong in a detail.
fn distance(misses: &[Miss]) -> usize {
    let weight = |miss: &Miss| match miss {
        Miss::Excepted(..) | Miss::NamespaceLabel { beside_pods: true, .. } | Miss::OtherNamespace(_) => 2,
        Miss::Ports(..) | Miss::NamedPort(..) | Miss::NamespaceLabel { .. } | Miss::PodLabel { .. } => 3,
        Miss::OutsideBlock(..) | Miss::NoAddress(_) => 4,
        Miss::NoPod => 8,
    };
    misses.iter().map(weight).sum()
}

impl<'a> Question<'a> {
    fn new(cluster: &'a Cluster, request: Request<'a>, direction: PolicyType) -> Self {
        let (own, other) = if direction == PolicyType::Egress {
            (request.from, request.to)
        } else {
            (request.to, request.from)
        };
        let namespace_labels =
            other.pod().map(|pod| cluster.labels_of(&pod.metadata.namespace)).unwrap_or_default();
        Self {
            cluster,
            request,
            direction,
            pod: other.pod(),
            address: other.address_towards(own),
            namespace_labels,
        }
    }

    fn put_to(&self, pod: &Pod) -> Side {
        let (namespace, mut side) = (&pod.metadata.namespace, Side::default());
        let (mut least, mut is_by_selector) = (usize::MAX, false);
        for policy in self.cluster.policies_in(namespace) {
            let rules =
                policy.rules(self.direction).filter(|_| policy.pod_selector().selects(&pod.metadata.labels));
            let Some(rules) = rules else { continue };
            let (name, mut allows) = (policy.metadata.id(), false);
            for (index, rule) in rules.iter().enumerate() {
                let peers = unmatched(&rule.peers, |peer| self.peer_misses(peer, namespace));
                let ports = unmatched(&rule.ports, |port| Vec::from_iter(self.port_miss(port)));
                match [&peers, &ports].into_iter().flatten().map(|(_, misses)| distance(misses)).sum() {
                    0 => {
                        (allows, is_by_selector) =
                            (true, is_by_selector || self.needs_no_block(rule, namespace))
                    }
                    far if far < least => {
                        (least, side.nearest) = (far, Some(self.nearest(&name, index, peers, ports)))
                    }
                    _ => {}
                }
            }
            side.allowed_by.extend(allows.then(|| name.clone()));
            side.isolated_by.push(name);
        }
        if side.allows() {
            side.nearest = None;
            side.is_pod_by_block = !side.allowed_by.is_empty() && !is_by_selector && self.pod.is_some();
        } else {
            side.admitting_rule = admit::rule(self.request, self.direction, namespace);
        }
        side
    }

    fn needs_no_block(&self, rule: &Rule, namespace: &str) -> bool {
        let selects = |peer| !matches!(peer, &Peer::Block(_)) && self.peer_misses(peer, namespace).is_empty();
        rule.peers.is_empty() || rule.peers.iter().any(selects)
    }

    fn nearest(&self, policy: &str, rule: usize, peers: Unmatched, ports: Unmatched) -> Nearest {
        let (list, peers_key) =
            if self.direction == PolicyType::Egress { ("egress", "to") } else { ("ingress", "from") };
        let mut misses = Vec::new();
        for (key, part) in [(peers_key, peers), ("ports", ports)] {
            let Some((item, own)) = part else { continue };
            misses.extend(own.into_iter().map(|miss| (format!("spec.{list}[{rule}].{key}[{item}]"), miss)));
        }
        Nearest { policy: policy.to_owned(), misses }
    }

    fn peer_misses(&self, peer: &Peer, namespace: &str) -> Vec<Miss> {
        let (namespaces, pods, pod) = match (peer, self.pod) {
            (Peer::Block(block), _) => return Vec::from_iter(self.block_miss(block)),
            (_, None) => return vec![Miss::NoPod],
            (Peer::Pods { namespaces, pods }, Some(pod)) => (namespaces, pods, pod),
        };
        let first_unmet = |selector: &Selector, labels: &Labels| {
            selector.unmet(labels).next().map(|term| (term.to_string(), labels.get(&term.key).cloned()))
        };
        let by_pod =
            first_unmet(pods, &pod.metadata.labels).map(|(wants, has)| Miss::PodLabel { wants, has });
        let beside_pods = by_pod.is_none() && !pods.selects(&Labels::new());
        let by_namespace = match namespaces {
            None => (pod.metadata.namespace != namespace).then(|| Miss::OtherNamespace(namespace.to_owned())),
            Some(selector) => first_unmet(selector, &self.namespace_labels)
                .map(|(wants, has)| Miss::NamespaceLabel { wants, has, beside_pods }),
        };
        by_namespace.into_iter().chain(by_pod).collect()
    }

    fn block_miss(&self, Block { cidr, except }: &Block) -> Option<Miss> {
        match self.address {
            None if cidr.0.prefix_len() == 0 && except.is_empty() => None,
            None => Some(Miss::NoAddress(cidr.0)),
            Some(address) if !cidr.holds(address) => Some(Miss::OutsideBlock(cidr.0, address)),
            Some(address) => {
                except.iter().find(|hole| hole.holds(address)).map(|hole| Miss::Excepted(hole.0, address))
            }
        }
    }

    fn port_miss(&self, Port { protocol, numbers }: &Port) -> Option<Miss> {
        let Request { to, port, .. } = self.request;
        let (fits, miss) = match numbers {
            Numbers::All => (true, Miss::Ports(*protocol, None)),
            &Numbers::Range(first, last) => {
                ((first..=last).contains(&port), Miss::Ports(*protocol, Some((first, last))))
            }
            Numbers::Named(name) => {
                let number = to.pod().and_then(|server| server.port_named(name, *protocol));
                (number == Some(port), Miss::NamedPort(*protocol, name.clone(), number))
            }
        };
        (!fits || *protocol != self.request.protocol).then_some(miss)
    }
}
