//! Faults in an eBPF dataplane or in Open vSwitch, and advice in their own terms.

use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use probe_model::{
    dataplane::{Dataplane, DropNote, Services},
    diagnosis::Diagnosis,
    event::{Packet, Point, Protocol},
    lookup::{EndpointsOf, MappedBackends},
    network::Direction,
    step::Step,
    trail::{Decided, Decision, Leg, Program, Translator},
    words::{Cause, fault, say},
};

use super::{
    Diagnoser, MaybeDiagnosis,
    policies::{PolicyClaim, Word},
};
use crate::{facts::Pending, trail::End};

/// Whether it may be another node's pod, to which nothing is masqueraded.
fn may_be_a_pods(address: IpAddr, pod: IpAddr) -> bool {
    let is_private = match address {
        IpAddr::V4(address) => address.is_private() || address.octets()[0] == 100,
        IpAddr::V6(address) => address.is_unique_local(),
    };
    is_private
        || IpNet::new(pod, if pod.is_ipv4() { 16 } else { 48 }).is_ok_and(|near| near.contains(&address))
}

impl<'a> Diagnoser<'a> {
    /// `Some` if the request went past the node's netfilter, with the dataplane that took it if that is known.
    pub(super) fn bypass(&self) -> Option<Option<Dataplane>> {
        self.last(|decision| match &decision.what {
            Decided::Redirected(redirected) => Some(redirected.by),
            Decided::Entered(dataplane, _) => Some(Some(*dataplane)),
            _ => None,
        })
    }

    /// Who implements the target's Service for this client. `None` for a program that is not known.
    fn service_owner(&self) -> Option<Dataplane> {
        let translator = self.last(|decision| match &decision.what {
            Decided::Translated(translated)
                if decision.leg == Leg::Request && translated.by != Translator::Proxy =>
            {
                decision.what.new_destination().map(|_| translated.by)
            }
            _ => None,
        });
        let has_kube_proxy = self.settings.node.networking.proxy_mode.is_kube_proxys();
        let by_netfilter = self.history.entry_in(self.node()).is_some_and(|entry| entry.dnat().is_some());
        match (translator, self.bypass(), self.evidence.dataplane) {
            (Some(Translator::Program(dataplane)), ..) => dataplane,
            (Some(_), _, dataplane) => dataplane,
            (None, Some(dataplane), _) if !by_netfilter => dataplane,
            (None, _, Some(dataplane)) if !has_kube_proxy && !by_netfilter => Some(dataplane),
            _ => Some(Dataplane::KubeProxy),
        }
    }

    pub(super) fn netfilter_serves_it(&self) -> bool {
        self.service_owner().is_some_and(|owner| owner.profile().services == Services::Netfilter)
    }

    /// The outer `None` is unknown, and the inner one a Service that the maps lack.
    pub(super) fn mapped_backends(&self) -> Result<Option<Option<&'a Vec<SocketAddr>>>, Pending> {
        let (protocol, address) = (self.history.protocol, self.history.target.address);
        match self.service_owner().filter(|owner| owner.redirects()) {
            Some(dataplane) => self.unless_unknown(self.ask(MappedBackends { dataplane, protocol, address })),
            None => Ok(None),
        }
    }

    /// Runs one of the dataplane's own commands where its agent is.
    fn ask_agent(&self, dataplane: Dataplane, command: Option<&str>) -> Option<Step> {
        let Some((label, container)) = dataplane.profile().agent else { return command.map(Step::on_node) };
        Some(Step::on_workstation(format!(
            "kubectl get pods -A -l {label} --field-selector spec.nodeName={} --no-headers | \
             while read -r ns pod rest; do kubectl -n \"$ns\" exec \"$pod\" -c {container} -- {}; done",
            self.node_name(),
            command?
        )))
    }

    fn show_state(&self, dataplane: Dataplane) -> Option<Step> {
        self.ask_agent(dataplane, dataplane.profile().show_state)
    }

    /// What Cilium left in the packet that it dropped.
    fn drop_note(&self, program: &Program) -> Option<DropNote> {
        self.dropped()?.packet.drop_site()?.note.filter(|_| program.dataplane() == Some(Dataplane::Cilium))
    }

    pub(super) fn program_drop(&self, at: &Decision, program: &Program) -> Result<Diagnosis, Pending> {
        let mut diagnosis = self.tc(at, program);
        let Some(dropped) = self
            .dropped()
            .filter(|_| program.has_ebpf() && at.leg != Leg::Discovery && at.namespace == self.node())
        else {
            return Ok(diagnosis);
        };
        let (dataplane, note) = (program.dataplane(), self.drop_note(program));
        let mut claim = PolicyClaim { side: None, word: Word::None, consulted: &[] };
        if let Some(known) = dataplane {
            diagnosis.enforcement.dataplane = dataplane;
            diagnosis.steps = Vec::from_iter(self.show_state(known));
            diagnosis =
                diagnosis.summed_up(say::dataplane_drops(known, note)).advise(say::may_be_policy(known));
            let is_on_a_pods = self.veths().any(|veth| veth.parent_device == dropped.packet.device);
            let is_from_the_pod = program.filters.iter().all(|filter| filter.direction == Direction::Ingress);
            claim.side = (known.profile().enforces_in_place && is_on_a_pods).then_some(if is_from_the_pod {
                Direction::Egress
            } else {
                Direction::Ingress
            });
        }
        let Some(note) = note else {
            let is_untranslated = dropped.packet.tuple.destination == self.history.target.address;
            if is_untranslated && self.mapped_backends()?.flatten().is_some_and(Vec::is_empty) {
                return Ok(self.no_endpoints());
            }
            return self.with_policies(diagnosis, claim);
        };
        let diagnosis = match note.reason {
            DropNote::NO_BACKEND => return Ok(self.no_endpoints().proof(say::dataplanes_reason(note))),
            _ => diagnosis.proof(say::dataplanes_reason(note)),
        };
        if !note.is_by_policy() {
            return Ok(Diagnosis { deliberate: false, ..diagnosis }.advise(say::advice_for_note(note)));
        }
        let mut diagnosis = diagnosis.advise(say::blocked_by_policy(&dropped.packet, note.direction()));
        diagnosis.enforcement.direction = note.direction();
        let word = if note.reason == DropNote::EXPLICIT_DENY { Word::ExplicitDeny } else { Word::Policy };
        let diagnosis =
            if word == Word::ExplicitDeny { self.by_another_policy(diagnosis) } else { diagnosis };
        self.with_policies(diagnosis, PolicyClaim { side: note.direction(), word, ..claim })
    }

    pub(super) fn open_vswitch_drop(
        &self,
        at: &Decision,
        dataplane: Dataplane,
    ) -> Result<Diagnosis, Pending> {
        let mut diagnosis = self
            .path_broken(at, at)?
            .summed_up(say::dataplane_drops(dataplane, None))
            .advise(say::ask_the_dataplane(Some(dataplane)))
            .steps(self.show_state(dataplane));
        diagnosis.enforcement.dataplane = Some(dataplane);
        self.with_policies(diagnosis, PolicyClaim { side: None, word: Word::None, consulted: &[] })
    }

    /// The index of the decision by which the request entered a dataplane, if it was never seen after that.
    pub(super) fn dataplanes_entry(&self) -> Option<usize> {
        let decisions = &self.trail.decisions;
        let may_take_it = |decision: &Decision| match &decision.what {
            Decided::Program(program) => {
                program.has_ebpf() && program.dataplane().is_none_or(Dataplane::redirects)
            }
            other => matches!(other, Decided::Entered(..)),
        };
        let was_sent_on = self
            .history
            .requests()
            .any(|stop| stop.namespace == self.node() && stop.packet.point == Point::Transmit);
        let on_node = |decision: &Decision| decision.leg == Leg::Request && decision.namespace == self.node();
        match decisions.iter().position(|decision| on_node(decision) && may_take_it(decision)) {
            Some(first) if !was_sent_on => Some(first),
            _ => decisions
                .len()
                .checked_sub(1)
                .filter(|last| matches!(decisions[*last].what, Decided::Entered(..))),
        }
    }

    pub(super) fn lost_in_dataplane(&self) -> MaybeDiagnosis {
        let is_lost = self.trail.end == End::Vanished && self.history.replies().next().is_none();
        let Some(entry) = self.decision(self.dataplanes_entry().filter(|_| is_lost)) else { return Ok(None) };
        let (dataplane, device) = match &entry.what {
            Decided::Program(program) => (program.dataplane(), &program.device),
            Decided::Entered(dataplane, device) => (Some(*dataplane), device),
            _ => return Ok(None),
        };
        // A program that is not known may answer a query by itself, unseen.
        if dataplane.is_none() && self.history.protocol == Protocol::Udp {
            return Ok(None);
        }
        let mut diagnosis = self.path_broken(entry, entry)?.only_inferred();
        if let Some(known) = dataplane {
            diagnosis.steps = Vec::from_iter(self.show_state(known));
        }
        diagnosis.enforcement.dataplane = dataplane;
        let diagnosis =
            diagnosis.summed_up(say::lost_in(dataplane, device)).advise(say::ask_the_dataplane(dataplane));
        Ok(Some(diagnosis.proof(say::nothing_seen_past_it())))
    }

    /// `left` has its pod's own address. Such a dataplane keeps to itself which ranges it leaves so on purpose.
    pub(super) fn unmasqueraded_by(
        &self,
        dataplane: Option<Dataplane>,
        left: &Packet,
        is_on_link: bool,
    ) -> Option<Diagnosis> {
        let source = left.tuple.source.ip();
        let is_outside = self.history.target.is_metadata()
            || is_on_link
            || !may_be_a_pods(left.tuple.destination.ip(), source);
        is_outside.then(|| {
            Diagnosis::inferred(fault::SnatMissing::new(&left.device_name))
                .proof(say::source_unknown_outside(source))
                .advise(say::masquerade_in(dataplane))
        })
    }

    /// Whether the EndpointSlices lack the backend that an eBPF dataplane chose.
    pub(super) fn stale_backend(&self, failure: &Diagnosis, endpoint: SocketAddr) -> MaybeDiagnosis {
        let target = &self.history.target;
        // A redirect policy sends a resolver's Service to a cache on the node.
        let may_be_redirected = target.is_resolver() && self.history.departure.is_none();
        let Some(service) = target.service.clone().filter(|_| !may_be_redirected) else { return Ok(None) };
        let slices = self.try_ask(EndpointsOf { service, at: Some(target.address.ip()) })?;
        Ok(slices.filter(|addresses| !addresses.contains(&endpoint.ip())).map(|addresses| {
            Diagnosis::observed(fault::ServiceRulesStale::new(endpoint))
                .summed_up(say::backend_is_stale(self.service_owner()))
                .proof(say::slices_lack(addresses, endpoint))
                .proofs(failure.evidence.clone())
                .advise(say::restart_agent_for_backends(self.service_owner()))
        }))
    }

    /// Adds the dataplane's reason and its own view to whatever cause was named.
    pub(super) fn in_dataplanes_terms(&self, mut diagnosis: Diagnosis) -> Result<Diagnosis, Pending> {
        if let End::Stopped(index) = self.trail.end
            && let Decided::Program(program) = &self.trail.decisions[index].what
        {
            diagnosis.enforcement.dataplane = program.dataplane();
            diagnosis.enforcement.reason = self.drop_note(program).map(|note| note.reason);
        }
        match (diagnosis.cause(), self.bypass(), self.service_owner()) {
            (Cause::MtuBlackhole, Some(dataplane), _) if diagnosis.advice.is_none() => {
                Ok(diagnosis.advise(say::lower_mtu_in(dataplane)))
            }
            (
                Cause::ServiceNotTranslated | Cause::ServiceNoEndpoints | Cause::ServiceRulesStale,
                _,
                Some(owner),
            ) => {
                let target = self.history.target.address;
                let mapped = self.mapped_backends()?.map(|backends| match backends {
                    Some(backends) => say::in_dataplanes_maps(owner, target, backends),
                    None => say::not_in_dataplanes_maps(owner, target),
                });
                Ok(diagnosis.proofs(mapped).steps(self.ask_agent(owner, owner.profile().show_services)))
            }
            _ => Ok(diagnosis),
        }
    }
}
