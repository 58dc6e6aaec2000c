//! The objects that a question is answered from, and how it finds its two ends among them.

use std::{collections::BTreeMap, fmt, net::IpAddr};

use crate::{
    objects::{EndpointSlice, Namespace, Pod, PortRef, Protocol, Service},
    policy::Policy,
    selector::Labels,
};

/// The API server gives each namespace its own name under this label.
pub const NAME_LABEL: &str = "kubernetes.io/metadata.name";

/// Each map but the first is keyed by `NAMESPACE/NAME`, so an object that is given again replaces the first.
#[derive(Default)]
pub struct Cluster {
    pub namespaces: BTreeMap<String, Namespace>,
    pub pods: BTreeMap<String, Pod>,
    pub policies: BTreeMap<String, Policy>,
    pub services: BTreeMap<String, Service>,
    pub slices: BTreeMap<String, EndpointSlice>,
}

/// One end of a request.
#[derive(Clone, Copy)]
pub enum Party<'a> {
    /// With the address that it uses, where that is known and need not be its primary one.
    Pod(&'a Pod, Option<IpAddr>),
    Address(IpAddr),
}

impl<'a> Party<'a> {
    /// To policies, a pod on the host's network is only its node's address.
    pub(crate) fn pod(self) -> Option<&'a Pod> {
        if let Self::Pod(pod, _) = self { Some(pod).filter(|pod| !pod.is_on_host_network()) } else { None }
    }

    /// The address by which it speaks to `other`. A pod in a manifest has none.
    pub(crate) fn address_towards(self, other: Self) -> Option<IpAddr> {
        let fits = |own: &IpAddr| match other {
            Self::Address(theirs) | Self::Pod(_, Some(theirs)) => theirs.is_ipv4() == own.is_ipv4(),
            Self::Pod(..) => true,
        };
        match self {
            Self::Address(own) | Self::Pod(_, Some(own)) => Some(own),
            Self::Pod(pod, None) => pod.addresses().find(fits),
        }
    }
}

impl fmt::Display for Party<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pod(pod, _) => f.write_str(&pod.metadata.id()),
            Self::Address(address) => address.fmt(f),
        }
    }
}

fn within<'a, T>(
    objects: &'a BTreeMap<String, T>,
    namespace: &str,
) -> impl Iterator<Item = &'a T> + use<'a, T> {
    // `0` is the character after `/`.
    objects.range(format!("{namespace}/")..format!("{namespace}0")).map(|(_, object)| object)
}

impl Cluster {
    /// A pod's address stands for the pod.
    pub fn party_at(&self, address: IpAddr) -> Party<'_> {
        let pod = self.pods.values().find(|pod| pod.owns(address));
        pod.map_or(Party::Address(address), |pod| Party::Pod(pod, Some(address)))
    }

    pub(crate) fn policies_in(&self, namespace: &str) -> impl Iterator<Item = &Policy> + use<'_> {
        within(&self.policies, namespace)
    }

    pub(crate) fn labels_of(&self, namespace: &str) -> Labels {
        let mut labels =
            self.namespaces.get(namespace).map(|own| own.metadata.labels.clone()).unwrap_or_default();
        labels.insert(NAME_LABEL.to_owned(), namespace.to_owned());
        labels
    }

    /// Where `service` sends a request to its `port`: each backend, with the port there. Policies see only that.
    pub fn backends(
        &self,
        service: &Service,
        port: u16,
        protocol: Protocol,
    ) -> Result<Vec<(Party<'_>, u16)>, String> {
        let (name, spec) = (service.metadata.id(), &service.spec);
        let own = spec
            .ports
            .iter()
            .find(|own| (own.port, own.protocol.unwrap_or_default()) == (Some(port), protocol));
        let own = own.ok_or_else(|| {
            let ports = spec
                .ports
                .iter()
                .filter_map(|own| Some(format!("{} {}", own.protocol.unwrap_or_default(), own.port?)));
            format!(
                "the Service {name} has no {protocol} port {port}; it has [{}]",
                Vec::from_iter(ports).join(", ")
            )
        })?;
        let is_selected = |pod: &&Pod| {
            !pod.has_finished()
                && spec.selector.iter().all(|(key, value)| pod.metadata.labels.get(key) == Some(value))
        };
        let with_port = |pod| match &own.target_port {
            Some(PortRef::Name(name)) => Some((Party::Pod(pod, None), pod.port_named(name, protocol)?)),
            Some(PortRef::Number(number @ 1..)) => Some((Party::Pod(pod, None), *number)),
            _ => Some((Party::Pod(pod, None), port)),
        };
        let backends: Vec<_> = if spec.selector.is_empty() {
            self.listed_backends(service, own.name.as_deref().unwrap_or_default())
        } else {
            within(&self.pods, &service.metadata.namespace)
                .filter(is_selected)
                .filter_map(with_port)
                .collect()
        };
        if backends.is_empty() {
            Err(format!("the Service {name} has no backend for port {port}"))
        } else {
            Ok(backends)
        }
    }

    fn listed_backends(&self, service: &Service, port_name: &str) -> Vec<(Party<'_>, u16)> {
        let is_its = |slice: &&EndpointSlice| {
            slice.metadata.labels.get("kubernetes.io/service-name") == Some(&service.metadata.name)
        };
        let mut backends = Vec::new();
        for slice in within(&self.slices, &service.metadata.namespace).filter(is_its) {
            let port = slice.ports.iter().find(|port| port.name.as_deref().unwrap_or_default() == port_name);
            backends
                .extend(slice.addresses().filter_map(|address| Some((self.party_at(address), port?.port?))));
        }
        backends
    }
}
