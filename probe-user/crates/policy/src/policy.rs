//! A NetworkPolicy, as the API server would store it.
//!
//! An unknown field is refused, as kubectl refuses it: ignoring a misspelt selector would allow too much.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de::Error};

use crate::{
    objects::{Metadata, PortRef, Protocol, or_default},
    selector::Selector,
};

#[derive(Clone, Debug, Deserialize)]
pub struct Policy {
    pub metadata: Metadata,
    #[serde(default, deserialize_with = "or_default")]
    spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
struct Spec {
    #[serde(deserialize_with = "or_default")]
    pod_selector: Selector,
    #[serde(deserialize_with = "or_default")]
    policy_types: Vec<PolicyType>,
    #[serde(deserialize_with = "rules::<IngressRule, _>")]
    ingress: Vec<Rule>,
    #[serde(deserialize_with = "rules::<EgressRule, _>")]
    egress: Vec<Rule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum PolicyType {
    Ingress,
    Egress,
}

/// An empty list of peers or of ports stands for all.
#[derive(Clone, Debug, Default)]
pub struct Rule {
    pub peers: Vec<Peer>,
    pub ports: Vec<Port>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct IngressRule {
    from: Option<Vec<Peer>>,
    ports: Option<Vec<Port>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EgressRule {
    to: Option<Vec<Peer>>,
    ports: Option<Vec<Port>>,
}

impl From<IngressRule> for Rule {
    fn from(IngressRule { from, ports }: IngressRule) -> Self {
        Self { peers: from.unwrap_or_default(), ports: ports.unwrap_or_default() }
    }
}

impl From<EgressRule> for Rule {
    fn from(EgressRule { to, ports }: EgressRule) -> Self {
        IngressRule { from: to, ports }.into()
    }
}

/// A bare dash is an empty rule, which allows everything.
fn rules<'de, R: Deserialize<'de> + Into<Rule>, D: Deserializer<'de>>(
    input: D,
) -> Result<Vec<Rule>, D::Error> {
    let rules: Vec<Option<R>> = or_default(input)?;
    Ok(rules.into_iter().map(|rule| rule.map(Into::into).unwrap_or_default()).collect())
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPeer")]
pub enum Peer {
    Block(Block),
    /// Without a selector of namespaces, it means the policy's own.
    Pods {
        namespaces: Option<Selector>,
        pods: Selector,
    },
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RawPeer {
    ip_block: Option<Block>,
    namespace_selector: Option<Selector>,
    pod_selector: Option<Selector>,
}

impl TryFrom<RawPeer> for Peer {
    type Error = &'static str;

    fn try_from(raw: RawPeer) -> Result<Self, Self::Error> {
        match (raw.ip_block, raw.namespace_selector, raw.pod_selector) {
            (None, None, None) => {
                Err("a peer needs an ipBlock, a namespaceSelector or a podSelector; {} selects all")
            }
            (Some(block), None, None) => Ok(Self::Block(block)),
            (Some(_), ..) => Err("a peer with an ipBlock may not have a selector too"),
            (None, namespaces, pods) => Ok(Self::Pods { namespaces, pods: pods.unwrap_or_default() }),
        }
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Block {
    pub cidr: Cidr,
    #[serde(default, deserialize_with = "or_default")]
    pub except: Vec<Cidr>,
}

#[derive(Clone, Copy, Debug)]
pub struct Cidr(pub IpNet);

impl Cidr {
    pub fn holds(self, address: IpAddr) -> bool {
        self.0.contains(&address)
    }
}

impl<'de> Deserialize<'de> for Cidr {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        text.parse()
            .map(Self)
            .map_err(|_| D::Error::custom(format!("`{text}` is no CIDR, such as 192.0.2.0/24")))
    }
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "RawPort")]
pub struct Port {
    pub protocol: Protocol,
    pub numbers: Numbers,
}

#[derive(Clone, Debug)]
pub enum Numbers {
    All,
    Range(u16, u16),
    /// The server's pod says which number that is.
    Named(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct RawPort {
    protocol: Option<Protocol>,
    port: Option<PortRef>,
    end_port: Option<u16>,
}

impl TryFrom<RawPort> for Port {
    type Error = String;

    fn try_from(raw: RawPort) -> Result<Self, String> {
        let numbers = match (raw.port, raw.end_port) {
            (None, None) => Numbers::All,
            (Some(PortRef::Number(0)), _) => return Err("a port is from 1 to 65535".to_owned()),
            (Some(PortRef::Number(port)), None) => Numbers::Range(port, port),
            (Some(PortRef::Number(port)), Some(end)) if port <= end => Numbers::Range(port, end),
            (Some(PortRef::Name(name)), None) if name.contains(|c: char| c.is_ascii_lowercase()) => {
                Numbers::Named(name)
            }
            (Some(PortRef::Name(name)), None) => {
                return Err(format!("`{name}` is no port's name; write a number without quotes"));
            }
            (_, Some(_)) => return Err("endPort needs a port that is a number, and not above it".to_owned()),
        };
        Ok(Self { protocol: raw.protocol.unwrap_or_default(), numbers })
    }
}

impl Policy {
    pub(crate) fn pod_selector(&self) -> &Selector {
        &self.spec.pod_selector
    }

    /// `None` if it does not isolate its pods in this direction.
    pub(crate) fn rules(&self, direction: PolicyType) -> Option<&[Rule]> {
        let Spec { policy_types, ingress, egress, .. } = &self.spec;
        let (rules, by_default) =
            if direction == PolicyType::Ingress { (ingress, true) } else { (egress, !egress.is_empty()) };
        let applies = if policy_types.is_empty() { by_default } else { policy_types.contains(&direction) };
        applies.then_some(rules)
    }
}
