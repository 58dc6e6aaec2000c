//! The packets arrive, or did for a while: refusals, proxies, stalls and servers that say nothing.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    diagnosis::Diagnosis,
    event::{IcmpError, Namespace},
    finding::Outcome,
    lookup::{ListenersIn, PodsAt},
    step::Step,
    words::{Sentence, fault, say},
};
use probe_netfilter::chains::Action;

use super::{Inquiry, Ruling, Verdict, first_of};
use crate::{
    facts::Pending,
    story::{Sighting, Symptom},
};

/// Less than this cannot be a full-size segment.
const LARGE_SEGMENT: u32 = 1000;

impl Inquiry<'_> {
    pub(super) fn late_answer(&self, reply: &Sighting) -> Option<Diagnosis> {
        let (delay, endpoint) = (reply.at.since(self.story.started), self.story.endpoint());
        let (seconds, rcode) = ((delay.as_secs_f64() * 10.0).round() / 10.0, reply.packet.rcode());
        (delay >= self.settings.timeout).then(|| {
            Diagnosis::observed(fault::AnswerLate { endpoint, delay_seconds: seconds, rcode })
                .proof(say::answered_late(endpoint, rcode, seconds))
                .steps(rcode.and(self.resolver_log()))
        })
    }

    /// What does listen where `endpoint` is, if that is on this node and nothing takes its port.
    fn listeners_at(&self, endpoint: SocketAddr) -> Result<Option<&[SocketAddr]>, Pending> {
        let is_nodes = self.network(self.node())?.is_some_and(|node| node.owner_of(endpoint.ip()).is_some());
        let namespace = match () {
            () if is_nodes => Some(self.node()),
            () if self.story.departure.is_some() => None,
            () => self
                .try_ask(PodsAt { address: endpoint.ip() })?
                .and_then(|pods| Some(pods.first()?.namespace)),
        };
        let Some(namespace) = namespace else { return Ok(None) };
        let takes_it = |listener: &SocketAddr| {
            *listener == endpoint || (listener.ip().is_unspecified() && listener.port() == endpoint.port())
        };
        let listeners = self.try_ask(ListenersIn { namespace, protocol: self.story.protocol })?;
        Ok(listeners.map(Vec::as_slice).filter(|all| !all.iter().any(takes_it)))
    }

    fn with_listeners(&self, diagnosis: Diagnosis, endpoint: SocketAddr) -> Result<Diagnosis, Pending> {
        let Some(listeners) = self.listeners_at(endpoint)? else { return Ok(diagnosis) };
        let protocol = self.story.protocol;
        let same_port: Vec<_> =
            listeners.iter().copied().filter(|listener| listener.port() == endpoint.port()).collect();
        Ok(match (same_port.is_empty(), listeners.is_empty()) {
            (false, _) => diagnosis
                .proof(say::open_only_at(endpoint, &same_port))
                .advise(say::listen_there_too(endpoint)),
            (_, false) => {
                let advice =
                    if self.story.target.cluster_ip { say::correct_target_port } else { say::correct_port };
                diagnosis.proof(say::what_listens(protocol, listeners)).advise(advice())
            }
            _ => diagnosis.proof(say::nothing_listens(protocol)),
        })
    }

    pub(super) fn list_agents(&self) -> Step {
        Step::on_workstation(format!(
            "kubectl -n kube-system get pods -l app.kubernetes.io/name=eks-pod-identity-agent --field-selector spec.nodeName={}",
            self.node_name()
        ))
    }

    pub(super) fn no_socket(&self, at: &Sighting) -> Ruling {
        let packet = &at.packet;
        if !packet.reply {
            return self.refused(say::nothing_listens_at(packet, self.zone(at.namespace))).map(Some);
        }
        if at.namespace == self.story.place.namespace && packet.tuple.source != self.story.tuple.destination {
            return Ok(Some(self.invalid(at)?.map_or_else(|| self.wrong_source(at), Ok)?));
        }
        first_of!(self.address_is_hosts(at));
        let proof = say::reset_untranslated(self.zone(at.namespace));
        Ok(self.invalid(at)?.map(|invalid| invalid.proof(proof)))
    }

    pub(super) fn refused(&self, proof: Sentence) -> Result<Diagnosis, Pending> {
        let story = self.story;
        match story.redirect() {
            Some((namespace, to)) if story.place.attachment_of(namespace).is_some() => {
                self.sidecar_blocked(namespace, Some(to), proof)
            }
            Some((namespace, to)) if story.target.is_metadata() && story.departure.is_none() => {
                let walks = self.nat_walks(namespace)?;
                let mut rules = walks.iter().flat_map(|walk| {
                    let redirects =
                        walk.endings.iter().filter(|ending| matches!(ending.action, Action::Dnat(_)));
                    redirects.map(|ending| (&walk.base, ending))
                });
                let only = rules.next().filter(|_| rules.next().is_none());
                Ok(Diagnosis::observed(fault::ImdsRedirectDead::new(to))
                    .proof(say::nat_sends(story.target.address, to))
                    .proofs(only.map(|(base, ending)| say::rule(base, ending)))
                    .proof(proof)
                    .steps(only.and_then(|(base, ending)| self.list_chain(namespace, base, ending)))
                    .deliberate())
            }
            _ => {
                first_of!(self.stale_entry());
                let endpoint = story.endpoint();
                let translated = (endpoint != story.target.address && !story.is_inbound)
                    .then(|| say::translated(story.target.address, endpoint));
                // Where no hook showed the packet in the node, neither did one show its DNAT.
                let was_followed = story.departure.is_some() || story.entry_in(self.node()).is_some();
                let is_known = was_followed || endpoint != story.target.address || !story.target.cluster_ip;
                let fault = fault::ConnectionRefused { endpoint: is_known.then_some(endpoint) };
                let diagnosis = Diagnosis::observed(fault).proofs(translated).proof(proof);
                let is_service = story.target.cluster_ip || endpoint != story.target.address;
                let diagnosis =
                    self.with_listeners(diagnosis.advise((!is_service).then(say::start_server)), endpoint)?;
                Ok(match () {
                    () if story.target.is_agent() => {
                        diagnosis.advise(say::start_agent()).step(self.list_agents())
                    }
                    () if story.target.cluster_ip => self.list_endpoints(diagnosis),
                    () => diagnosis,
                })
            }
        }
    }

    pub(super) fn icmp(&self, from: IpAddr, error: IcmpError) -> Result<Diagnosis, Pending> {
        first_of!(self.empty_virtual_server(), self.stale_entry());
        if let (Some(departure), Some(network)) = (&self.story.departure, self.network(self.node())?) {
            let left = &departure.sighting.packet;
            first_of!(self.not_translated(departure, network));
            if let Some(used) = network.link(left.device).filter(|_| !self.skips_the_node()) {
                first_of!(self.pod_sought_on(left.tuple.destination.ip(), used, left.mark));
            }
        }
        let proof = say::icmp_answered(from, error);
        match error {
            IcmpError::Refused => self.refused(proof),
            IcmpError::TimeExceeded => Ok(Diagnosis::observed(fault::Misrouted::new()).proof(proof)),
            _ => Ok(Diagnosis::observed(fault::NoRoute::new().endpoint(self.story.endpoint()))
                .proof(proof)
                .advise(say::check_routers_routes(from))),
        }
    }

    pub(super) fn sidecar_blocked(
        &self,
        namespace: Namespace,
        proxy: Option<SocketAddr>,
        proof: Sentence,
    ) -> Result<Diagnosis, Pending> {
        let story = self.story;

        Ok(Diagnosis::observed(fault::SidecarBlocked { proxy })
            .proof(say::pods_nat_sends(story.target.address, proxy))
            .proof(proof)
            .step(self.look(namespace, "ss -lntp")))
    }

    /// If a local proxy took the connection: its onward leg is judged instead, or else it is to blame.
    pub(super) fn behind_proxy(&self, proof: Sentence) -> Result<Option<Verdict>, Pending> {
        let story = self.story;
        let Some((namespace, proxy)) = story.redirect().filter(|_| story.departure.is_none()) else {
            return Ok(None);
        };
        let in_pod = story.place.attachment_of(namespace).is_some();
        if !in_pod && !story.target.is_metadata() {
            return Ok(None);
        }
        let onward = self.memory.direct_request.get(&(namespace, story.target.address));
        if onward.is_some_and(|(at, ())| at >= story.started) {
            return Ok(Some(Verdict::Harmless(Outcome::Proxied)));
        }

        in_pod.then(|| self.sidecar_blocked(namespace, Some(proxy), proof).map(Verdict::Found)).transpose()
    }

    /// An established connection that went no further.
    pub(super) fn stuck(&self, symptom: &Symptom) -> Result<Verdict, Pending> {
        let (story, endpoint) = (self.story, self.story.endpoint());
        let hung_up = matches!(symptom, Symptom::HungUp { .. });
        // All that IMDS sends shows at the uplink, also while the per-packet hooks are off.
        let is_watched = story.target.is_metadata()
            && story.replies().any(|stop| {
                stop.packet.tuple.source == story.target.address && stop.namespace == self.node()
            });
        if !(story.is_traced() || (is_watched && story.is_lossless() && matches!(symptom, Symptom::Mute))) {
            return Ok(Verdict::Undecided);
        }
        if let Some(verdict) =
            self.behind_proxy(if hung_up { say::proxy_hung_up() } else { say::proxy_mute() })?
        {
            return Ok(verdict);
        }
        let is_young =
            story.answered.is_none() && story.requests().any(|stop| stop.packet.first_seq().is_some());
        let silent = |proof| Diagnosis::observed(fault::ServerSilent::new()).proof(proof);
        let too_big = |missing_bytes, proof| {
            Ok(Diagnosis::inferred(fault::MtuBlackhole { missing_bytes })
                .proof(proof)
                .steps(self.clamp(None)?))
        };
        let diagnosis = match *symptom {
            Symptom::HungUp { reset: true } => self.refused(say::reset_after_accepting(endpoint))?,
            Symptom::HungUp { .. } if story.asked.is_none() => return Ok(Verdict::Harmless(Outcome::Ok)),
            Symptom::HungUp { .. } => silent(say::closed_without_answer(endpoint)),
            Symptom::Gap(bytes) if bytes >= LARGE_SEGMENT => {
                let proof = say::bytes_missing(bytes, endpoint);
                too_big(Some(bytes), proof)?
            }
            Symptom::Unacknowledged { bytes, .. } if bytes >= LARGE_SEGMENT && is_young => {
                too_big(None, say::first_bytes_unacknowledged(endpoint, bytes))?
            }
            Symptom::Unacknowledged { bytes, idle } => self.stalled(bytes, idle.as_secs())?,
            Symptom::Mute if story.target.is_metadata() && self.is_foreign_metadata() => {
                return Ok(Verdict::Harmless(Outcome::Ok));
            }
            Symptom::Mute => silent(say::acknowledged_only(endpoint)),
            _ => return Ok(Verdict::Undecided),
        };
        Ok(diagnosis.into())
    }

    fn stalled(&self, bytes: u32, idle_seconds: u64) -> Result<Diagnosis, Pending> {
        first_of!(self.wiring(self.node()));

        Ok(Diagnosis::inferred(fault::ConnectionStalled { idle_seconds })
            .proof(say::unacknowledged(bytes, self.story.endpoint()))
            .proofs((idle_seconds > 0).then(|| say::was_idle(idle_seconds))))
    }
}
