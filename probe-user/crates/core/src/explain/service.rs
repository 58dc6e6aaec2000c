//! How a ClusterIP becomes an endpoint, or fails to.

use std::net::SocketAddr;

use probe_model::{
    event::Tracking,
    finding::Diagnosis,
    host::Topic,
    lookup::{ClusterIpsOf, EndpointsOf, HostSetting, ProxyProcess, VirtualServer},
    network::Network,
    step::Step,
    target::is_link_local,
    text::{listed, shell_word},
    words::Cause,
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

fn tool_of(walk: &Walk) -> String {
    walk.base.iptables_tool().unwrap_or_else(|| format!("the nft table {}", walk.base.table))
}

impl Inquiry<'_> {
    pub(super) fn not_translated(&self, departure: &Departure, network: &Network) -> Ruling {
        let (left, target) = (&departure.sighting.packet, &self.story.target);
        let is_real_host = network.uplinks().any(|link| network.is_on_link(link, target.address.ip()))
            || self.memory.answered.get(&(target.address, target.address)).is_some();
        if left.tuple.destination != target.address || is_real_host {
            return Ok(None);
        }
        let proof = format!(
            "the {} left by {} still addressed to {}, and that did not answer",
            left.noun(),
            left.device_name,
            target.address
        );
        if let Some(diagnosis) = self.dns_elsewhere()? {
            return Ok(Some(diagnosis.proof(proof)));
        }
        if !target.cluster_ip {
            return Ok(None);
        }
        let diagnosis = Diagnosis::observed(Cause::ServiceNotTranslated).proof(proof);
        if self.skips_the_node() {
            return Ok(Some(
                diagnosis
                    .proof(format!("the pod's interface sits directly on {}, so the node's NAT never sees it", left.device_name))
                    .advise("Give the pod an interface on the cluster's own network too, and route the Service range by it."),
            ));
        }
        let why = match self.unless_unknown(self.todays_endpoints())?.flatten() {
            Some(endpoints) if endpoints.is_empty() => {
                Some("no NAT rule on the node translates it, in either backend")
            }
            Some(_) if left.tracking == Tracking::Untracked => {
                Some("a rule would translate it, but a NOTRACK rule exempts it from NAT")
            }
            _ => None,
        };
        Ok(Some(diagnosis.proofs(why.map(str::to_owned)).step(self.list_node_pods())))
    }

    /// Whether the target is taken for the cluster's DNS, while kube-proxy serves that at another address.
    fn dns_elsewhere(&self) -> Ruling {
        let (target, address) = (&self.story.target, self.story.target.address.ip());
        if !target.is_resolver() || is_link_local(address) {
            return Ok(None);
        }
        let served = self.cluster_ips()?;
        let Some(right) =
            served.iter().map(SocketAddr::ip).min_by_key(|own| own.is_ipv4() != address.is_ipv4())
        else {
            return Ok(None);
        };
        let setting = self.try_ask(HostSetting { topic: Topic::ClusterDns })?;
        let is_kubelets =
            setting.is_some_and(|own| own.value.split(',').any(|word| word.trim().parse() == Ok(address)));
        if served.iter().any(|own| own.ip() == address)
            || !(is_kubelets || target.cluster_ip)
            || self.todays_endpoints()?.is_none_or(|endpoints| !endpoints.is_empty())
        {
            return Ok(None);
        }
        let advice = match setting {
            Some(_) if !is_kubelets => {
                format!(
                    "The kubelet does not give this address out now. Recreate the pod, or set its dnsConfig to {right}."
                )
            }
            _ => format!(
                "Set the kubelet's clusterDNS to {right}, restart the kubelet and recreate the pods. Correct whatever \
                 bootstraps new nodes too."
            ),
        };
        Ok(Some(
            Diagnosis::observed(Cause::DnsAddressWrong)
                .detail("cluster_dns", right.to_string())
                .proof(format!(
                    "kube-proxy serves the cluster's DNS at {right}, and translates nothing at {}",
                    target.address
                ))
                .proofs(setting.map(ToString::to_string))
                .advise(advice),
        ))
    }

    /// What kube-proxy means by its drop, if each of the possible `endings` is one.
    pub(super) fn kube_proxys_drop<'e>(&self, endings: impl Iterator<Item = &'e Ending> + Clone) -> Ruling {
        let all = |test: fn(&Ending) -> bool| endings.clone().all(test);
        if all(|own| own.comment().ends_with("has no local endpoints")) {
            return Ok(Some(self.list_endpoints(Diagnosis::observed(Cause::ServiceNoEndpoints).advise(
                "The Service's traffic policy is Local, and none of its ready pods is on this node. Run one here, or \
                 set the policy to Cluster.",
            ))));
        }
        if all(|own| {
            own.comment().ends_with("has no endpoints")
                || own.via.iter().any(|step| step == "@no-endpoint-services")
        }) {
            return Ok(Some(self.list_endpoints(Diagnosis::observed(Cause::ServiceNoEndpoints))));
        }
        if !all(|own| {
            own.via.iter().any(|chain| matches!(chain.as_str(), "cluster-ips-check" | "KUBE-IPVS-FILTER"))
        }) {
            return Ok(None);
        }
        first_of!(self.dns_elsewhere());
        let address = self.story.target.address;
        let meaning = match all(|own| own.comment().contains("unallocated")) {
            true => format!("kube-proxy knows no Service at {}", address.ip()),
            false => format!(
                "the Service at {} has no {} port {}",
                address.ip(),
                self.story.protocol.name(),
                address.port()
            ),
        };
        Ok(Some(
            Diagnosis::observed(Cause::ServiceNotTranslated)
                .proof(meaning)
                .advise("Correct the address or port that the client uses. If the Service has it, kube-proxy is behind: read its log.")
                .step(Step::on_workstation("kubectl get services -A")),
        ))
    }

    /// Whether the endpoint that `failure` is about came from rules that are out of date.
    pub(super) fn stale_rules(&self, failure: &Diagnosis) -> Ruling {
        use Cause::*;
        let target = &self.story.target;
        let endpoint = failure.text_detail("endpoint").and_then(|text| text.parse::<SocketAddr>().ok());
        let is_dead = matches!(
            failure.cause,
            NoReply | EndpointDead | NeighbourUnresolved | NoRoute | ConnectionRefused
        );
        let Some(endpoint) =
            endpoint.filter(|own| is_dead && *own != target.address && !target.is_metadata())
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
        let stale = |diagnosis: Diagnosis, proof: String| {
            let diagnosis = diagnosis.detail("endpoint", endpoint.to_string()).proof(proof);
            Ok(Some(diagnosis.proofs(failure.evidence.clone()).step(self.list_node_pods())))
        };
        let is_known = self.cluster_ips()?.contains(&target.address);
        let service = target.service.clone().filter(|_| is_known);
        let slices = service.map(|service| self.try_ask(EndpointsOf { service })).transpose()?.flatten();
        if let Some(addresses) = slices {
            let proof =
                format!("the Service's EndpointSlices have {}, and not {}", listed(addresses), endpoint.ip());
            return if addresses.contains(&endpoint.ip()) {
                Ok(None)
            } else {
                stale(Diagnosis::observed(ServiceRulesStale), proof)
            };
        }
        let disagrees = |other: &&&Walk| {
            other.complete && !translations(other).is_empty() && !translations(other).contains(&endpoint)
        };
        if let Some((used, other)) = used.zip(walks.iter().find(disagrees)) {
            let proof = format!(
                "kube-proxy's rules in {} send it to {endpoint}, but those in {} to {}",
                tool_of(used),
                tool_of(other),
                listed(&translations(other))
            );
            return stale(
                Diagnosis::inferred(ServiceRulesStale).detail("backend", used.base.backend.id()),
                proof,
            );
        }
        if self.try_ask(ProxyProcess {})? != Some(&false) {
            return Ok(None);
        }
        let proof = format!(
            "kube-proxy's rules send it to {endpoint}, but of the two only the kubelet runs on this node"
        );
        stale(Diagnosis::inferred(ServiceRulesStale), proof)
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
        let proof = format!("the IPVS service {address} has no destination");
        Ok(destinations
            .filter(|all| all.is_empty())
            .map(|_| self.list_endpoints(Diagnosis::observed(Cause::ServiceNoEndpoints).proof(proof))))
    }

    pub(super) fn list_endpoints(&self, diagnosis: Diagnosis) -> Diagnosis {
        let Some(Service { namespace, name }) = &self.story.target.service else { return diagnosis };
        let (namespace, name) = (shell_word(namespace), shell_word(name));
        let command =
            format!("kubectl -n {namespace} get endpointslices -l kubernetes.io/service-name={name}");
        diagnosis.step(Step::on_workstation(command))
    }
}
