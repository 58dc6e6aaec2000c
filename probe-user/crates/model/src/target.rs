//! What the pods are trying to reach. A target is data, and rules ask what it is like, not which one it is.

use std::{
    borrow::Cow,
    cmp::Ordering,
    fmt,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::{
    event::{Namespace, Protocol},
    text::printable,
};

pub use probe_netfilter::kube_proxy::Service;

/// What is spoken to a target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Dialect {
    /// Nothing is known beyond the handshake.
    #[default]
    Tcp,
    Tls,
    /// A cloud's metadata service: plain HTTP, whose methods and status codes are read.
    Metadata,
    Dns,
}

/// A target that has a flag of its own, and is found without it.
#[derive(Debug, PartialEq, Eq)]
pub struct BuiltIn {
    pub name: TargetName,
    title: &'static str,
    pub dialect: Dialect,
    service: Option<(&'static str, &'static str)>,
}

impl BuiltIn {
    pub const IMDS: &Self =
        &Self { name: TargetName::fixed("imds"), title: "IMDS", dialect: Dialect::Metadata, service: None };
    pub const API: &Self = &Self {
        name: TargetName::fixed("api"),
        title: "Kubernetes API",
        dialect: Dialect::Tls,
        service: Some(("default", "kubernetes")),
    };
    pub const DNS: &Self = &Self {
        name: TargetName::fixed("dns"),
        title: "DNS",
        dialect: Dialect::Dns,
        service: Some(("kube-system", "kube-dns")),
    };
    /// The EKS Pod Identity agent, which runs on each node.
    pub const POD_IDENTITY: &Self = &Self {
        name: TargetName::fixed("pod-identity"),
        title: "Pod Identity",
        dialect: Dialect::Tcp,
        service: None,
    };
    pub const ALL: [&Self; 4] = [Self::IMDS, Self::API, Self::DNS, Self::POD_IDENTITY];
    /// Those that every node should have.
    pub const USUAL: [&Self; 3] = [Self::IMDS, Self::API, Self::DNS];

    pub fn service(&self) -> Option<Service> {
        self.service.map(|(namespace, name)| Service::new(namespace, name))
    }

    pub fn at(&self, address: SocketAddr, source: Source) -> Target {
        Target { service: self.service(), ..Target::new(self.name.clone(), address, source, self.dialect) }
    }
}

/// `target` in findings, metrics and `--expect`. All the addresses of one target share it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TargetName(Cow<'static, str>);

impl TargetName {
    /// Not an address: what the API server knows about nodes.
    pub const CLUSTER: Self = Self::fixed("cluster");

    /// Not an address either: whatever connects to the node's pods and node ports.
    pub const INBOUND: Self = Self::fixed("inbound");

    const fn fixed(name: &'static str) -> Self {
        Self(Cow::Borrowed(name))
    }

    pub fn new(name: &str) -> Self {
        Self(Cow::Owned(name.to_owned()))
    }

    pub fn id(&self) -> &str {
        &self.0
    }

    pub fn built_in(&self) -> Option<&'static BuiltIn> {
        BuiltIn::ALL.into_iter().find(|known| known.name == *self)
    }

    pub fn title(&self) -> Cow<'_, str> {
        match self.built_in() {
            Some(known) => known.title.into(),
            None if *self == Self::CLUSTER => "the cluster".into(),
            None => printable(self.id()),
        }
    }
}

/// The built-in ones come first, in their own order.
impl Ord for TargetName {
    fn cmp(&self, other: &Self) -> Ordering {
        let rank = |name: &Self| BuiltIn::ALL.iter().take_while(|known| known.name != *name).count();
        (rank(self), self.id()).cmp(&(rank(other), other.id()))
    }
}

impl PartialOrd for TargetName {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

/// Where a target's address came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// The flag's name.
    Flag(String),
    /// Nobody said that it exists here, so it may be "not offered".
    Default,
    /// Only the pods that name it ask it.
    PodsResolver,
    /// Where on the node it was found.
    Found(String),
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Flag(flag) => write!(f, "from --{flag}"),
            Self::Default => f.write_str("default"),
            Self::PodsResolver => f.write_str("from a pod's resolv.conf"),
            Self::Found(place) => write!(f, "from {}", printable(place)),
        }
    }
}

/// One address of a target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Written", into = "Written")]
pub struct Target {
    pub name: TargetName,
    pub address: SocketAddr,
    pub source: Source,
    pub dialect: Dialect,
    /// It works only if the node translates it.
    pub cluster_ip: bool,
    /// The Service that it stands for.
    pub service: Option<Service>,
    /// It stands for every address in there. Its port is then 0, if it stands for every port too.
    pub range: Option<Range>,
    /// Where the node sends its clients, as far as that is known.
    pub endpoints: Vec<SocketAddr>,
    /// Those of its address and its endpoints that are on this node.
    pub served: Vec<SocketAddr>,
    /// The pods whose own NAT rules may hand its connections to a proxy, as a mesh's do.
    pub proxied_in: Vec<Namespace>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Range {
    pub addresses: IpNet,
    /// What is known to lie in the Service range.
    pub cluster_ips: Option<IpNet>,
}

impl Target {
    pub fn new(name: TargetName, address: SocketAddr, source: Source, dialect: Dialect) -> Self {
        let (endpoints, served, proxied_in) = Default::default();
        Self {
            name,
            address,
            source,
            dialect,
            cluster_ip: false,
            service: None,
            range: None,
            endpoints,
            served,
            proxied_in,
        }
    }

    /// What `--inbound` makes of one address that was asked.
    pub fn inbound(address: SocketAddr) -> Self {
        let range = Some(Range { addresses: address.ip().into(), cluster_ips: None });
        Self {
            range,
            ..Self::new(TargetName::INBOUND, address, Source::Flag("inbound".to_owned()), Dialect::Tcp)
        }
    }

    pub fn is_inbound(&self) -> bool {
        matches!(&self.source, Source::Flag(flag) if flag == "inbound")
    }

    /// Where a mesh's proxy connects in its place: to an endpoint's own port, or to that of the proxy beside it.
    pub fn onward_addresses(&self) -> impl Iterator<Item = SocketAddr> {
        const ISTIO_HBONE: u16 = 15008;
        const LINKERD_INBOUND: u16 = 4143;
        let endpoints = self.endpoints.iter().filter(|_| !self.proxied_in.is_empty());
        endpoints.flat_map(|endpoint| {
            [endpoint.port(), ISTIO_HBONE, LINKERD_INBOUND].map(|port| (endpoint.ip(), port).into())
        })
    }

    /// How closely its range fits `address`: a port counts for more than any prefix.
    pub fn fit(&self, address: SocketAddr) -> Option<(bool, u8)> {
        let (range, port) = (self.range.as_ref()?.addresses, self.address.port());
        (range.contains(&address.ip()) && [0, address.port()].contains(&port))
            .then(|| (port != 0, range.prefix_len()))
    }

    /// One address of its range.
    pub fn narrowed_to(&self, address: SocketAddr) -> Self {
        let cluster_ips = self.range.as_ref().and_then(|range| range.cluster_ips);
        Self {
            address,
            cluster_ip: cluster_ips.is_some_and(|range| range.contains(&address.ip())),
            ..self.clone()
        }
    }

    /// The address or the range, as it is typed.
    pub fn place(&self) -> String {
        match (&self.range, self.address.port()) {
            (None, _) => self.address.to_string(),
            (Some(range), 0) => range.addresses.to_string(),
            (Some(range), port) => format!("{}:{port}", range.addresses),
        }
    }

    pub fn protocol(&self) -> Protocol {
        if self.is_resolver() { Protocol::Udp } else { Protocol::Tcp }
    }

    /// Its server is an agent on each node, at an address of the node's own.
    pub fn is_agent(&self) -> bool {
        self.name == BuiltIn::POD_IDENTITY.name
    }

    pub fn is_metadata(&self) -> bool {
        self.dialect == Dialect::Metadata
    }

    pub fn is_resolver(&self) -> bool {
        self.dialect == Dialect::Dns
    }

    pub fn is_default(&self) -> bool {
        self.source == Source::Default
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.name.title(), self.place())
    }
}

/// A target in JSON and in recordings. What follows from a built-in one's name is left out.
#[derive(Serialize, Deserialize)]
struct Written {
    target: TargetName,
    address: SocketAddr,
    source: String,
    default: bool,
    cluster_ip: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    dialect: Option<Dialect>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    service: Option<Service>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    range: Option<Range>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    endpoints: Vec<SocketAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    served: Vec<SocketAddr>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    proxied_in: Vec<Namespace>,
}

impl From<Target> for Written {
    fn from(target: Target) -> Self {
        let is_custom = target.name.built_in().is_none();
        Self {
            source: target.source.to_string(),
            default: target.is_default(),
            dialect: is_custom.then_some(target.dialect),
            service: target.service.filter(|_| is_custom),
            target: target.name,
            address: target.address,
            cluster_ip: target.cluster_ip,
            range: target.range,
            endpoints: target.endpoints,
            served: target.served,
            proxied_in: target.proxied_in,
        }
    }
}

impl From<Written> for Target {
    fn from(written: Written) -> Self {
        let (known, place) = (written.target.built_in(), written.source.trim_start_matches("from "));
        Self {
            source: match place.strip_prefix("--") {
                _ if written.default => Source::Default,
                _ if written.source == Source::PodsResolver.to_string() => Source::PodsResolver,
                Some(flag) => Source::Flag(printable(flag).into_owned()),
                None => Source::Found(place.to_owned()),
            },
            dialect: written.dialect.or(known.map(|known| known.dialect)).unwrap_or_default(),
            service: written.service.or_else(|| known?.service()),
            name: written.target,
            address: written.address,
            cluster_ip: written.cluster_ip,
            range: written.range,
            endpoints: written.endpoints,
            served: written.served,
            proxied_in: written.proxied_in,
        }
    }
}

/// Recordings may name a Service by its built-in target.
pub(crate) fn service_or_built_in<'de, D: Deserializer<'de>>(input: D) -> Result<Service, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged)]
    enum Either {
        Service(Service),
        BuiltIn(TargetName),
    }
    match Either::deserialize(input)? {
        Either::Service(service) => Ok(service),
        Either::BuiltIn(name) => {
            name.built_in().and_then(BuiltIn::service).ok_or(D::Error::custom("no Service"))
        }
    }
}

pub fn is_link_local(address: IpAddr) -> bool {
    match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json, to_value};

    use super::*;

    #[test]
    fn a_built_in_target_is_written_with_the_fields_of_format_1() {
        let written = json!({
            "target": "dns", "address": "203.0.113.10:53", "source": "from --dns", "default": false, "cluster_ip": true,
        });
        let target: Target = from_value(written.clone()).unwrap();
        assert_eq!((target.dialect, &target.service), (Dialect::Dns, &BuiltIn::DNS.service()));
        assert_eq!(to_value(target).unwrap(), written);
    }

    #[test]
    fn any_target_is_read_back_as_it_was() {
        for source in
            [Source::Default, Source::PodsResolver, Source::Flag("a".into()), Source::Found("b".into())]
        {
            let target = Target {
                name: TargetName::new("cart"),
                service: Some(Service::new("shop", "cart")),
                ..BuiltIn::API.at("203.0.113.7:443".parse().unwrap(), source)
            };
            assert_eq!(from_value::<Target>(to_value(&target).unwrap()).unwrap(), target);
        }
    }

    #[test]
    fn built_in_targets_sort_first() {
        let mut names = ["cluster", "dns", "cart", "imds", "api"].map(TargetName::new);
        names.sort();
        assert_eq!(names.each_ref().map(TargetName::id), ["imds", "api", "dns", "cart", "cluster"]);
    }
}
