//! How a ClusterIP becomes an endpoint, or fails to.

use std::net::SocketAddr;

use probe_model::{
    diagnosis::Diagnosis,
    event::{Protocol, Tracking},
    host::Topic,
    lookup::{ClusterIpsOf, EndpointsOf, HostSetting, PodsAt, ProxyProcess, VirtualServer},
    step::Step,
    target::{BuiltIn, is_link_local},
    text::shell_word,
    trail::{Decision, RuleAct},
    words::{Cause, Fault, fault, say},
};
use probe_netfilter::{
    chains::{Action, Ending, Hook, Walk},
    kube_proxy::Service,
};

use super::{Diagnoser, MaybeDiagnosis, first_of};
use crate::facts::Pending;

fn is_kube_proxys(walk: &Walk) -> bool {
    walk.base.table == "kube-proxy" || walk.jumps.iter().any(|chain| chain == "KUBE-SERVICES")
}

impl Diagnoser<'_> {
    /// Whether the target's address means nothing beyond this node.
    pub(super) fn needs_translation(&self) -> Result<bool, Pending> {
        Ok(self.history.target.cluster_ip && !self.is_real_host()?)
    }

    fn is_real_host(&self) -> Result<bool, Pending> {
        let address = self.history.target.address;
        let is_near = self
            .network(self.node())?
            .is_some_and(|network| network.uplinks().any(|link| network.is_on_link(link, address.ip())));
        Ok(is_near || self.memory.answered.get(&(address, address)).is_some())
    }

    /// A request that left still addressed to its ClusterIP. `kept_by` is a rule that kept it from NAT.
    pub(super) fn not_translated(&self, kept_by: Option<(&Decision, &RuleAct)>) -> MaybeDiagnosis {
        let target = &self.history.target;
        let left = self.history.departure.as_ref().map(|departure| &departure.sighting.packet);
        let Some(left) = left.filter(|left| left.tuple.destination == target.address) else {
            return Ok(None);
        };
        if self.is_real_host()? {
            return Ok(None);
        }
        let diagnosis = Diagnosis::observed(fault::ServiceNotTranslated::new());
        if let Some((decision, rule)) = kept_by.filter(|_| target.cluster_ip) {
            let hidden =
                rule.hides.as_ref().map(|(base, ending)| say::would_have_met(&say::rule(base, ending)));
            let listing = self.list_chain_named(decision.namespace, &rule.base, &rule.rule.chain);
            return Ok(Some(
                diagnosis.proofs(hidden).advise(say::undo(decision, true)).steps(listing).deliberate(),
            ));
        }
        first_of!(self.dns_elsewhere());
        if !target.cluster_ip {
            return Ok(None);
        }
        if self.skips_the_node() {
            return Ok(Some(diagnosis.proof(say::skips_nat(left)).advise(say::add_cluster_interface())));
        }
        let why = match self.unless_unknown(self.todays_endpoints())?.flatten() {
            _ if !self.netfilter_serves_it() => None,
            Some(endpoints) if endpoints.is_empty() => Some(say::no_rule_translates()),
            Some(_) if left.tracking == Tracking::Untracked => Some(say::notrack_prevents_nat()),
            _ => None,
        };
        Ok(Some(diagnosis.proofs(why).step(self.list_node_pods())))
    }

    pub(super) fn no_endpoints(&self) -> Diagnosis {
        self.list_endpoints(Diagnosis::observed(fault::ServiceNoEndpoints::new()))
    }

    /// An endpoint that kube-proxy's own rules give for `service`, and that a pod of this node has.
    fn local_endpoint(&self, service: Option<Service>) -> Result<Option<SocketAddr>, Pending> {
        let cluster_ips =
            service.map(|service| self.try_ask(ClusterIpsOf { service })).transpose()?.flatten();
        let Some(address) = cluster_ips
            .into_iter()
            .flatten()
            .find(|address| address.is_ipv4() == self.history.target.address.is_ipv4())
        else {
            return Ok(None);
        };
        let walks = self
            .unless_unknown(self.walks_for(self.node(), Hook::Prerouting, *address, *address))?
            .unwrap_or_default();
        for endpoint in walks
            .iter()
            .flat_map(|walk| &walk.endings)
            .filter_map(|ending| self.translation(ending.action).flatten())
        {
            if self.try_ask(PodsAt { address: endpoint.ip() })?.is_some_and(|pods| !pods.is_empty()) {
                return Ok(Some(endpoint));
            }
        }
        Ok(None)
    }

    /// Whether the endpoint has gone under a request that was on its way to it, as in a rolling update.
    fn endpoint_gone(&self, failure: &Diagnosis) -> MaybeDiagnosis {
        let (history, target) = (self.history, self.history.target.address);
        let is_unanswered = matches!(
            failure.cause(),
            Cause::ConnectionStalled
                | Cause::ConntrackStale
                | Cause::NoReply
                | Cause::EndpointDead
                | Cause::NeighbourUnresolved
                | Cause::NoRoute
                | Cause::SnatMissing
                | Cause::Misrouted
                | Cause::ServerSilent
        );
        let Some(endpoint) = self.heading().filter(|to| {
            is_unanswered
                && *to != target
                && !history.by_proxy
                && !history.has_far_client()
                && !history.target.is_metadata()
        }) else {
            return Ok(None);
        };
        let has_left =
            self.todays_endpoints()?.is_some_and(|today| !today.is_empty() && !today.contains(&endpoint));
        let answered_here =
            self.memory.answered.get(&(target, endpoint)).is_some_and(|(_, device)| device.is_none())
                && history.protocol == Protocol::Tcp;
        let was_here = answered_here
            || (history.established.is_some()
                && history.departure.is_none()
                && history.replies().next().is_some())
            || history.target.served.contains(&endpoint);
        let is_nodes = self.network(self.node())?.is_some_and(|node| node.owner_of(endpoint.ip()).is_some());
        let pod_is_gone = was_here
            && !is_nodes
            && !matches!(failure.cause(), Cause::ServerSilent)
            && self.try_ask(PodsAt { address: endpoint.ip() })?.is_some_and(Vec::is_empty);
        // A UDP socket keeps its entry for as long as it asks, which is a fault of its own.
        let is_its_own_entry = history.protocol == Protocol::Tcp;
        let is_gone = if has_left { is_its_own_entry } else { pod_is_gone && self.trail.pods.is_empty() };
        Ok(is_gone.then(|| {
            Diagnosis::inferred(fault::ServiceRulesStale::new(endpoint))
                .summed_up(say::endpoint_went_first())
                .proof(say::translated(target, endpoint))
                .proofs(pod_is_gone.then(|| say::pod_is_gone(endpoint)))
                .proofs(has_left.then(|| say::rule_is_gone(endpoint)))
                .advise(say::outlive_the_rule())
        }))
    }

    /// Whether the target is taken for the cluster's DNS, while kube-proxy serves that at another address.
    fn dns_elsewhere(&self) -> MaybeDiagnosis {
        let (target, address) = (&self.history.target, self.history.target.address.ip());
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
    pub(super) fn kube_proxys_drop<'e>(
        &self,
        endings: impl Iterator<Item = &'e Ending> + Clone,
    ) -> MaybeDiagnosis {
        let all = |test: fn(&Ending) -> bool| endings.clone().all(test);
        let named = endings.clone().find_map(|ending| Service::in_comment(ending.comment()));
        let list_endpoints =
            |diagnosis| list_endpoints_of(self.history.target.service.as_ref().or(named.as_ref()), diagnosis);
        // In nftables mode, one map rejects for a Service without endpoints and drops for one without local ones.
        if all(|ending| {
            ending.comment().ends_with("has no local endpoints")
                || (ending.action == Action::Drop
                    && ending.via.last().is_some_and(|step| step == "@no-endpoint-services"))
        }) {
            let local = self.local_endpoint(named.clone())?;
            let diagnosis = Diagnosis::observed(fault::ServiceNoEndpoints::new())
                .summed_up(say::knows_no_local_endpoint())
                .proofs(local.map(say::endpoint_is_local));
            return Ok(Some(list_endpoints(
                diagnosis.advise(local.map_or_else(say::run_local_endpoint, say::correct_node_name)),
            )));
        }
        if all(|ending| {
            ending.comment().ends_with("has no endpoints")
                || ending.via.iter().any(|step| step == "@no-endpoint-services")
        }) {
            return Ok(Some(list_endpoints(Diagnosis::observed(fault::ServiceNoEndpoints::new()))));
        }
        // What was translated has met its Service.
        let is_translated = self.dropped().is_some_and(|at| {
            at.packet.tuple.destination != self.history.target.address && !self.history.has_far_client()
        });
        if is_translated
            || !all(|ending| {
                ending
                    .via
                    .iter()
                    .any(|chain| matches!(chain.as_str(), "cluster-ips-check" | "KUBE-IPVS-FILTER"))
            })
        {
            return Ok(None);
        }
        first_of!(self.dns_elsewhere());
        let (address, protocol) = (self.history.target.address, self.history.protocol);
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
    pub(super) fn stale_rules(&self, failure: &Diagnosis) -> MaybeDiagnosis {
        first_of!(self.if_known(self.endpoint_gone(failure)));
        let target = &self.history.target;
        let dead = match failure.fault {
            Fault::NoReply(fault::NoReply { endpoint, .. })
            | Fault::EndpointDead(fault::EndpointDead { endpoint }) => Some(endpoint),
            Fault::ConnectionRefused(fault::ConnectionRefused { endpoint })
            | Fault::NeighbourUnresolved(fault::NeighbourUnresolved { endpoint, .. })
            | Fault::NoRoute(fault::NoRoute { endpoint }) => endpoint,
            _ => None,
        };
        let Some(endpoint) = dead.filter(|dead| {
            *dead != target.address
                && !target.is_metadata()
                && !self.history.has_far_client()
                && !self.history.by_proxy
        }) else {
            return Ok(None);
        };
        if !self.netfilter_serves_it() {
            return self.stale_backend(failure, endpoint);
        }
        let translations = |walk: &Walk| -> Vec<SocketAddr> {
            walk.endings.iter().filter_map(|ending| self.translation(ending.action).flatten()).collect()
        };
        let walks: Vec<&Walk> =
            self.nat_walks(self.node())?.into_iter().filter(|walk| is_kube_proxys(walk)).collect();
        let used = walks.iter().find(|walk| translations(walk).contains(&endpoint));
        let in_ipvs = self.ask(VirtualServer { protocol: self.history.protocol, address: target.address })?;
        if used.is_none() && !in_ipvs.is_some_and(|all| all.contains(&endpoint)) {
            return Ok(None);
        }
        let fault = fault::ServiceRulesStale::new(endpoint);
        let stale = |diagnosis: Diagnosis, proof| {
            Ok(Some(diagnosis.proof(proof).proofs(failure.evidence.clone()).step(self.list_node_pods())))
        };
        let is_known = self.cluster_ips()?.contains(&target.address);
        let service = target.service.clone().filter(|_| is_known);
        let slices =
            service.map(|service| self.try_ask(EndpointsOf { service, at: None })).transpose()?.flatten();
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
        let Some(service) = self.history.target.service.clone() else { return Ok(&[]) };
        Ok(self.try_ask(ClusterIpsOf { service })?.map_or(&[], Vec::as_slice))
    }

    pub(super) fn list_node_pods(&self) -> Step {
        Step::on_workstation(format!(
            "kubectl get pods -A -o wide --field-selector spec.nodeName={}",
            self.node_name()
        ))
    }

    pub(super) fn empty_virtual_server(&self) -> MaybeDiagnosis {
        let address = self.history.target.address;
        let destinations = self.ask(VirtualServer { protocol: self.history.protocol, address })?;
        Ok(destinations
            .filter(|all| all.is_empty())
            .map(|_| self.no_endpoints().proof(say::ipvs_service_empty(address))))
    }

    pub(super) fn list_endpoints(&self, diagnosis: Diagnosis) -> Diagnosis {
        list_endpoints_of(self.history.target.service.as_ref(), diagnosis)
    }
}

fn list_endpoints_of(service: Option<&Service>, diagnosis: Diagnosis) -> Diagnosis {
    let Some(Service { namespace, name }) = service else { return diagnosis };
    let (namespace, name) = (shell_word(namespace), shell_word(name));
    let command = format!("kubectl -n {namespace} get endpointslices -l kubernetes.io/service-name={name}");
    diagnosis.step(Step::on_workstation(command))
}
