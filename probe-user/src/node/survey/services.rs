//! The addresses of a Service: from kube-proxy's rules, or else from the API.

use std::net::SocketAddr;

use anyhow::{Context, Result, bail, ensure};
use probe_linux::node::services::Services;
use probe_model::{
    exchange::Mode,
    host::ProxyMode,
    target::{Service, Source, Target},
    text::listed,
};
use probe_netfilter::kube_proxy::ServicePort;

use super::Inventory;
use crate::{cluster::Endpoints, plan};

fn as_in_rules(
    plan::ServicePort { service, name, protocol, address, .. }: &plan::ServicePort,
) -> ServicePort {
    ServicePort {
        service: service.clone(),
        name: name.clone(),
        protocol: Some(*protocol),
        address: *address,
        is_cluster_ip: true,
    }
}

fn endpoints_of(target: &Target, ports: &[plan::ServicePort]) -> Vec<SocketAddr> {
    let own = ports.iter().find(|port| (port.address, port.protocol) == (target.address, target.protocol()));
    own.map(|port| port.endpoints.clone()).unwrap_or_default()
}

impl Inventory {
    /// Gives `like` each of the Service's addresses that have this `port`.
    pub(super) fn service(
        &self,
        like: &Target,
        service: &Service,
        port: Option<&str>,
        rules: &mut Services,
    ) -> Result<Vec<Target>> {
        let mut ports: Vec<ServicePort> =
            rules.ports().iter().filter(|known| known.service == *service).cloned().collect();
        let source = if ports.is_empty() { "the API" } else { "kube-proxy's rules" };
        if ports.is_empty() {
            ports.extend(
                self.wanted.service_ports.iter().filter(|known| known.service == *service).map(as_in_rules),
            );
        }
        if ports.is_empty() {
            let namesakes = rules
                .ports()
                .iter()
                .map(|known| &known.service)
                .filter(|known| known.name == service.name || known.namespace == service.namespace);
            let mut similar: Vec<String> =
                namesakes.map(|known| format!("svc/{}/{}", known.namespace, known.name)).collect();
            similar.sort_unstable();
            similar.dedup();
            let hint = if similar.is_empty() {
                "write it like svc/shop/cart".to_owned()
            } else {
                format!("the rules have {}", listed(&similar))
            };
            let unknown = || {
                format!(
                    "kube-proxy's rules on this node do not name the Service {}/{} ({hint})",
                    service.namespace, service.name
                )
            };
            ensure!(
                self.access.has_credentials(),
                "{}. Give --kubeconfig, to ask the API, or its ClusterIP and port",
                unknown()
            );
            ports.extend(
                Endpoints::new(self.access.clone())?
                    .ports(service)
                    .with_context(unknown)?
                    .iter()
                    .map(as_in_rules),
            );
        }
        let fits = |known: &&ServicePort| {
            known.protocol.is_none_or(|protocol| protocol == like.protocol())
                && port.is_none_or(|port| port == known.name || port == known.address.port().to_string())
        };
        let target = |known: &ServicePort| Target {
            address: known.address,
            source: Source::Found(source.to_owned()),
            cluster_ip: true,
            service: Some(service.clone()),
            ..like.clone()
        };
        let targets: Vec<Target> = ports.iter().filter(fits).map(target).collect();
        if targets.is_empty() {
            let spelt = |known: &ServicePort| {
                let scheme = if known.protocol.is_some_and(|protocol| protocol.name() == "udp") {
                    "dns://"
                } else {
                    ""
                };
                format!("{scheme}svc/{}/{}:{}", service.namespace, service.name, known.address.port())
            };
            bail!(
                "the Service has no such {} port; it has {}",
                like.protocol().name().to_uppercase(),
                listed(&Vec::from_iter(ports.iter().map(spelt)))
            );
        }
        Ok(targets)
    }

    /// For a dataplane whose backends cannot be read. The daemon asks the API only for those of the user's targets.
    pub(super) fn add_endpoints_of_balancer(&self, target: &mut Target) {
        if target.endpoints.is_empty() {
            target.endpoints = endpoints_of(target, &self.wanted.service_ports);
        }
        let is_wanted = matches!(self.info.networking.proxy_mode, ProxyMode::Ebpf | ProxyMode::Ovs)
            && (self.mode != Mode::Daemon || target.name.built_in().is_none())
            && target.cluster_ip
            && target.endpoints.is_empty()
            && self.access.has_credentials();
        let Some(service) = target.service.as_ref().filter(|_| is_wanted) else { return };
        let read = || -> Result<Vec<SocketAddr>> {
            Ok(endpoints_of(target, &Endpoints::new(self.access.clone())?.ports(service)?))
        };
        target.endpoints = read()
            .inspect_err(|error| tracing::debug!("no endpoints of {target}: {error:#}"))
            .unwrap_or_default();
    }
}
