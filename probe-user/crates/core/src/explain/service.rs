//! How a ClusterIP becomes an endpoint, or fails to.

use std::net::SocketAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::Tracking,
    host::Topic,
    lookup::{ClusterIpsOf, EndpointsOf, HostSetting, ProxyProcess, VirtualServer},
    network::Network,
    step::Step,
    target::{BuiltIn, is_link_local},
    text::shell_word,
    words::{Fault, fault, say},
};
use probe_netfilter::{
    chains::{Ending, Walk},
    kube_proxy::Service,
};

use super::{Inquiry, Ruling, first_of};
use crate::{facts::Pending, story::Departure};

fn is_kube_proxys(walk: &Walk) -> bool {
    walk.base.table == "kube-proxy" || walk.jumps.iter().any(|chain| chain == "KUBE-SERVICES")
}

impl Inquiry<'_> {
    pub(super) fn not_translated(&self, departure: &Departure, network: &Network) -> Ruling {
        let (left, target) = (&departure.sighting.packet, &self.story.target);
        let is_real_host = network.uplinks().any(|link| network.is_on_link(link, target.address.ip()))
            || self.memory.answered.get(&(target.address, target.address)).is_some();
        if left.tuple.destination != target.address || is_real_host {
            return Ok(None);
        }
        let proof = say::left_untranslated(left, target.address);
        if let Some(diagnosis) = self.dns_elsewhere()? {
            return Ok(Some(diagnosis.proof(proof)));
        }
        if !target.cluster_ip {
            return Ok(None);
        }
        let diagnosis = Diagnosis::observed(fault::ServiceNotTranslated::new()).proof(proof);
        if self.skips_the_node() {
            return Ok(Some(diagnosis.proof(say::skips_nat(left)).advise(say::add_cluster_interface())));
        }
        let why = match self.unless_unknown(self.todays_endpoints())?.flatten() {
            Some(endpoints) if endpoints.is_empty() => Some(say::no_rule_translates()),
            Some(_) if left.tracking == Tracking::Untracked => Some(say::notrack_prevents_nat()),
            _ => None,
        };
        Ok(Some(diagnosis.proofs(why).step(self.list_node_pods())))
    }

    /// Whether the target is taken for the cluster's DNS, while kube-proxy serves that at another address.
    fn dns_elsewhere(&self) -> Ruling {
        let (target, address) = (&self.story.target, self.story.target.address.ip());
        if target.name != BuiltIn::DNS.name || is_link_local(address) {
            return Ok(None);
        }
        let served = self.cluster_ips()?;
        let Some(right) =
            served.iter().map(SocketAddr::ip).min_by_key(|served| served.is_ipv4() != address.is_ipv4())
        else {
            return Ok(None);
        };
        let setting = self.try_ask(HostSetting { topic: Topic::ClusterDns })?;
        let is_kubelets = setting
            .is_some_and(|quote| quote.value.split(',').any(|word| word.trim().parse() == Ok(address)));
        if served.iter().any(|served| served.ip() == address)
            || !(is_kubelets || target.cluster_ip)
            || self.todays_endpoints()?.is_none_or(|endpoints| !endpoints.is_empty())
        {
            return Ok(None);
        }
        let advice = match setting {
            Some(_) if !is_kubelets => say::recreate_pod_for_dns(right),
            _ => say::set_cluster_dns(right),
        };
        Ok(Some(
            Diagnosis::observed(fault::DnsAddressWrong::new(right))
                .proof(say::dns_served_elsewhere(right, target.address))
                .proofs(setting.map(say::quoted))
                .advise(advice),
        ))
    }

    /// What kube-proxy means by its drop, if each of the possible `endings` is one.
    pub(super) fn kube_proxys_drop<'e>(&self, endings: impl Iterator<Item = &'e Ending> + Clone) -> Ruling {
        let all = |test: fn(&Ending) -> bool| endings.clone().all(test);
        let named = endings.clone().find_map(|ending| Service::in_comment(ending.comment()));
        let list_endpoints =
            |diagnosis| list_endpoints_of(self.story.target.service.as_ref().or(named.as_ref()), diagnosis);
        if all(|ending| ending.comment().ends_with("has no local endpoints")) {
            return Ok(Some(list_endpoints(
                Diagnosis::observed(fault::ServiceNoEndpoints::new()).advise(say::run_local_endpoint()),
            )));
        }
        if all(|ending| {
            ending.comment().ends_with("has no endpoints")
                || ending.via.iter().any(|step| step == "@no-endpoint-services")
        }) {
            return Ok(Some(list_endpoints(Diagnosis::observed(fault::ServiceNoEndpoints::new()))));
        }
        if !all(|ending| {
            ending.via.iter().any(|chain| matches!(chain.as_str(), "cluster-ips-check" | "KUBE-IPVS-FILTER"))
        }) {
            return Ok(None);
        }
        first_of!(self.dns_elsewhere());
        let (address, protocol) = (self.story.target.address, self.story.protocol);
        let meaning = match all(|ending| ending.comment().contains("unallocated")) {
            true => say::no_such_service(address),
            false => say::no_such_port(address, protocol),
        };
        Ok(Some(
            Diagnosis::observed(fault::ServiceNotTranslated::new())
                .proof(meaning)
                .advise(say::correct_service_address())
                .step(Step::on_workstation("kubectl get services -A")),
        ))
    }

    /// Whether the endpoint that `failure` is about came from rules that are out of date.
    pub(super) fn stale_rules(&self, failure: &Diagnosis) -> Ruling {
        let target = &self.story.target;
        let dead = match failure.fault {
            Fault::NoReply(fault::NoReply { endpoint, .. })
            | Fault::EndpointDead(fault::EndpointDead { endpoint }) => Some(endpoint),
            Fault::ConnectionRefused(fault::ConnectionRefused { endpoint })
            | Fault::NeighbourUnresolved(fault::NeighbourUnresolved { endpoint, .. })
            | Fault::NoRoute(fault::NoRoute { endpoint }) => endpoint,
            _ => None,
        };
        let Some(endpoint) =
            dead.filter(|dead| *dead != target.address && !target.is_metadata() && !self.story.is_inbound)
        else {
            return Ok(None);
        };
        let translations = |walk: &Walk| -> Vec<SocketAddr> {
            walk.endings.iter().filter_map(|ending| self.translation(ending.action).flatten()).collect()
        };
        let walks: Vec<&Walk> =
            self.nat_walks(self.node())?.into_iter().filter(|walk| is_kube_proxys(walk)).collect();
        let used = walks.iter().find(|walk| translations(walk).contains(&endpoint));
        let in_ipvs = self.ask(VirtualServer { protocol: self.story.protocol, address: target.address })?;
        if used.is_none() && !in_ipvs.is_some_and(|all| all.contains(&endpoint)) {
            return Ok(None);
        }
        let fault = fault::ServiceRulesStale::new(endpoint);
        let stale = |diagnosis: Diagnosis, proof| {
            Ok(Some(diagnosis.proof(proof).proofs(failure.evidence.clone()).step(self.list_node_pods())))
        };
        let is_known = self.cluster_ips()?.contains(&target.address);
        let service = target.service.clone().filter(|_| is_known);
        let slices = service.map(|service| self.try_ask(EndpointsOf { service })).transpose()?.flatten();
        if let Some(addresses) = slices {
            let proof = say::slices_lack(addresses, endpoint);
            return if addresses.contains(&endpoint.ip()) {
                Ok(None)
            } else {
                stale(Diagnosis::observed(fault), proof)
            };
        }
        let disagrees = |other: &&&Walk| {
            other.complete && !translations(other).is_empty() && !translations(other).contains(&endpoint)
        };
        if let Some((used, other)) = used.zip(walks.iter().find(disagrees)) {
            let proof = say::backends_disagree(&used.base, endpoint, &other.base, &translations(other));
            return stale(Diagnosis::inferred(fault.backend(used.base.backend)), proof);
        }
        if self.try_ask(ProxyProcess {})? != Some(&false) {
            return Ok(None);
        }
        let proof = say::kube_proxy_not_running(endpoint);
        stale(Diagnosis::inferred(fault), proof)
    }

    /// Where kube-proxy is known to serve the target's Service.
    fn cluster_ips(&self) -> Result<&[SocketAddr], Pending> {
        let Some(service) = self.story.target.service.clone() else { return Ok(&[]) };
        Ok(self.try_ask(ClusterIpsOf { service })?.map_or(&[], Vec::as_slice))
    }

    pub(super) fn list_node_pods(&self) -> Step {
        Step::on_workstation(format!(
            "kubectl get pods -A -o wide --field-selector spec.nodeName={}",
            self.node_name()
        ))
    }

    pub(super) fn empty_virtual_server(&self) -> Ruling {
        let address = self.story.target.address;
        let destinations = self.ask(VirtualServer { protocol: self.story.protocol, address })?;
        let proof = say::ipvs_service_empty(address);
        Ok(destinations
            .filter(|all| all.is_empty())
            .map(|_| self.list_endpoints(Diagnosis::observed(fault::ServiceNoEndpoints::new()).proof(proof))))
    }

    pub(super) fn list_endpoints(&self, diagnosis: Diagnosis) -> Diagnosis {
        list_endpoints_of(self.story.target.service.as_ref(), diagnosis)
    }
}

fn list_endpoints_of(service: Option<&Service>, diagnosis: Diagnosis) -> Diagnosis {
    let Some(Service { namespace, name }) = service else { return diagnosis };
    let (namespace, name) = (shell_word(namespace), shell_word(name));
    let command = format!("kubectl -n {namespace} get endpointslices -l kubernetes.io/service-name={name}");
    diagnosis.step(Step::on_workstation(command))
}
