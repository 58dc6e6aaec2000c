//! The packets arrive, or did for a while: refusals, proxies, stalls and servers that say nothing.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    diagnosis::Diagnosis,
    event::{IcmpError, Namespace, Protocol},
    finding::Outcome,
    lookup::{ListenersIn, PodsAt},
    step::Step,
    target::BuiltIn,
    trail::{Decided, Decision, Leg, Listener, ListenerState, RuleAct, RuleEffect},
    words::{Cause, Sentence, fault, say},
};
use probe_netfilter::chains::Action;

use super::{Diagnoser, Verdict, first_of};
use crate::{
    facts::Pending,
    history::{Sighting, Symptom},
};

/// A segment that is shorter than this cannot be full-size.
const LARGE_SEGMENT: u32 = 1000;

impl Diagnoser<'_> {
    pub(super) fn late_answer(&self, reply: &Sighting) -> Option<Diagnosis> {
        let (delay, endpoint) = (reply.at.since(self.history.started), self.history.endpoint());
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
            () if self.history.departure.is_some() => None,
            () => self
                .try_ask(PodsAt { address: endpoint.ip() })?
                .and_then(|pods| Some(pods.first()?.namespace)),
        };
        let Some(namespace) = namespace else { return Ok(None) };
        let takes_it = |listener: &SocketAddr| {
            *listener == endpoint || (listener.ip().is_unspecified() && listener.port() == endpoint.port())
        };
        let listeners = self.try_ask(ListenersIn { namespace, protocol: self.history.protocol })?;
        // The trail knows which families a socket takes.
        let has_none = self.last(|decision| {
            if let Decided::Listener(listener) = &decision.what { Some(&listener.state) } else { None }
        }) == Some(&ListenerState::NoSocket);
        Ok(listeners.map(Vec::as_slice).filter(|all| has_none || !all.iter().any(takes_it)))
    }

    fn with_listeners(&self, diagnosis: Diagnosis, endpoint: SocketAddr) -> Result<Diagnosis, Pending> {
        let Some(listeners) = self.listeners_at(endpoint)? else { return Ok(diagnosis) };
        let protocol = self.history.protocol;
        let same_port: Vec<_> =
            listeners.iter().copied().filter(|listener| listener.port() == endpoint.port()).collect();
        Ok(match (same_port.is_empty(), listeners.is_empty()) {
            (false, _) => diagnosis
                .proof(say::open_only_at(endpoint, &same_port))
                .advise(say::listen_there_too(endpoint)),
            (_, false) => {
                let advice = match self.translating_rule() {
                    Some((_, rule)) if rule.is_kube_proxys() => say::correct_target_port(rule),
                    _ if endpoint != self.history.target.address => say::correct_translated_port(),
                    _ => say::correct_port(),
                };
                diagnosis.proof(say::what_listens(protocol, listeners)).advise(advice)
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

    /// The packet got to its namespace, and no socket took it.
    pub(super) fn not_taken(&self, at: &Decision, listener: &Listener) -> Result<Diagnosis, Pending> {
        let endpoint = listener.tuple.destination;
        match &listener.state {
            ListenerState::Full if self.history.protocol == Protocol::Tcp && at.leg == Leg::Request => {
                let (queued, options) = (
                    listener.socket.as_ref().map(|socket| socket.queued),
                    listener.socket.as_ref().and_then(|socket| socket.options),
                );
                let diagnosis = Diagnosis::observed(fault::AcceptQueueFull {
                    endpoint,
                    queued,
                    limit: options.map(|options| options.limit),
                })
                .step(self.look(at.namespace, "ss -lntp"));
                Ok(if options.is_some() || self.trail.is_witnessed {
                    diagnosis
                } else {
                    diagnosis.only_inferred()
                })
            }
            ListenerState::Full | ListenerState::Refuses(_) if let Some(by_reason) = self.by_reason() => {
                Ok(by_reason)
            }
            ListenerState::NoSocket | ListenerState::BoundTo(..) if at.leg == Leg::Request => {
                first_of!(self.address_is_hosts(at.namespace, endpoint.ip()));
                if at.namespace != self.node() {
                    first_of!(self.duplicate_server(at.namespace, endpoint.ip()));
                }
                let diagnosis = self.refused(say::decision(at))?;
                Ok(if matches!(listener.state, ListenerState::BoundTo(..)) {
                    diagnosis.advise(say::unbind_from_device(listener))
                } else {
                    diagnosis
                })
            }
            ListenerState::Unasked(_)
                if let Some(reply) = self.dropped().or(self.history.replies().next_back()) =>
            {
                self.wrong_source(reply)
            }
            ListenerState::NoSocket => {
                first_of!(self.address_is_hosts(at.namespace, endpoint.ip()));
                first_of!(
                    self.invalid_reply()
                        .map(|found| found.map(|invalid| invalid.proof(say::reset_untranslated(at.zone))))
                );
                self.by_reason().map_or_else(|| self.path_broken(at, at), Ok)
            }
            _ => self.path_broken(at, at),
        }
    }

    /// The rule that chose the endpoint, if a rule did.
    fn translating_rule(&self) -> Option<(&Decision, &RuleAct)> {
        self.last(|decision| match &decision.what {
            Decided::Rule(rule) if matches!(rule.effect, RuleEffect::Dnat { .. }) => {
                Some((decision, rule.as_ref()))
            }
            _ => None,
        })
    }

    fn stays_in(&self, namespace: Namespace, to: SocketAddr) -> Result<bool, Pending> {
        Ok(to.ip().is_loopback()
            || self.network(namespace)?.is_some_and(|network| network.owner_of(to.ip()).is_some()))
    }

    pub(super) fn refused(&self, proof: Sentence) -> Result<Diagnosis, Pending> {
        let history = self.history;
        match history.redirect() {
            Some((namespace, to))
                if history.place().attachment_of(namespace).is_some() && self.stays_in(namespace, to)? =>
            {
                self.sidecar_blocked(namespace, Some(to), proof)
            }
            Some((namespace, to)) if history.target.is_metadata() && history.departure.is_none() => {
                let walks = self.nat_walks(namespace)?;
                let mut rules = walks.iter().flat_map(|walk| {
                    let redirects =
                        walk.endings.iter().filter(|ending| matches!(ending.action, Action::Dnat(_)));
                    redirects.map(|ending| (&walk.base, ending))
                });
                let only = rules.next().filter(|_| rules.next().is_none());
                Ok(Diagnosis::observed(fault::ImdsRedirectDead::new(to))
                    .proofs(
                        self.translating_rule().is_none().then(|| say::nat_sends(history.target.address, to)),
                    )
                    .proofs(
                        only.filter(|_| self.translating_rule().is_none())
                            .map(|(base, ending)| say::rule(base, ending)),
                    )
                    .proof(proof)
                    .steps(only.and_then(|(base, ending)| self.list_chain(namespace, base, ending)))
                    .deliberate())
            }
            _ => {
                first_of!(self.stale_entry());
                let reached = self.last(|decision| match &decision.what {
                    Decided::Listener(listener) if decision.leg == Leg::Request && history.is_traced() => {
                        Some(listener.tuple.destination)
                    }
                    _ => None,
                });
                let endpoint = reached.unwrap_or(history.endpoint());
                let rule = self.translating_rule();
                let is_in_trail =
                    rule.is_some() || self.last(|decision| decision.what.new_destination()).is_some();
                let translated =
                    (endpoint != history.target.address && !history.has_far_client() && !is_in_trail)
                        .then(|| say::translated(history.target.address, endpoint));
                // Where no hook showed the packet in the node, neither did one show its DNAT.
                let was_followed = history.departure.is_some() || history.entry_in(self.node()).is_some();
                let is_known =
                    was_followed || endpoint != history.target.address || !history.target.cluster_ip;
                let fault = fault::ConnectionRefused { endpoint: is_known.then_some(endpoint) };
                let diagnosis = Diagnosis::observed(fault).proofs(translated).proof(proof);
                let is_service = history.target.cluster_ip || endpoint != history.target.address;
                let diagnosis =
                    self.with_listeners(diagnosis.advise((!is_service).then(say::start_server)), endpoint)?;
                let is_nodes =
                    self.network(self.node())?.is_some_and(|node| node.owner_of(endpoint.ip()).is_some());
                Ok(match () {
                    () if let Some((at, rule)) =
                        rule.filter(|(_, rule)| !rule.is_kube_proxys() && rule.hides.is_some()) =>
                    {
                        let hidden = rule
                            .hides
                            .as_ref()
                            .map(|(base, ending)| say::would_have_met(&say::rule(base, ending)));
                        diagnosis.proofs(hidden).advise(say::undo(at, true)).steps(self.list_chain_named(
                            at.namespace,
                            &rule.base,
                            &rule.rule.chain,
                        ))
                    }
                    () if let Some((at, _)) = rule.filter(|(_, rule)| matches!(rule.effect, RuleEffect::Dnat { from, to } if from.ip() == to.ip() && !is_nodes)) => {
                        diagnosis.advise(say::undo(at, true))
                    }
                    () if is_nodes && is_service && history.target.name == BuiltIn::API.name => {
                        self.list_endpoints(diagnosis.advise(say::api_advertises_own_address(endpoint)))
                    }
                    () if history.target.is_agent() => {
                        diagnosis.advise(say::start_agent()).step(self.list_agents())
                    }
                    () if history.target.cluster_ip => self.list_endpoints(diagnosis),
                    () => diagnosis,
                })
            }
        }
    }

    pub(super) fn icmp(&self, from: IpAddr, error: IcmpError) -> Result<Diagnosis, Pending> {
        first_of!(
            self.empty_virtual_server(),
            self.stale_entry(),
            self.by_another_interface(),
            self.not_translated(None)
        );
        if let (Some(departure), Some(network)) = (&self.history.departure, self.network(self.node())?) {
            let left = &departure.sighting.packet;
            if let Some(used) = network.link(left.device).filter(|_| !self.skips_the_node()) {
                first_of!(self.pod_sought_on(left.tuple.destination.ip(), used, left.mark));
            }
        }
        let proof = say::icmp_answered(from, error);
        match error {
            IcmpError::Refused => self.refused(proof),
            IcmpError::TimeExceeded => Ok(Diagnosis::inferred(fault::Misrouted::new())
                .summed_up(say::ttl_runs_out_beyond())
                .proof(proof)
                .advise(say::look_for_a_loop(from))),
            _ => Ok(Diagnosis::observed(fault::NoRoute::new().endpoint(self.history.endpoint()))
                .summed_up(say::router_cannot_reach())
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
        let history = self.history;

        Ok(Diagnosis::observed(fault::SidecarBlocked { proxy })
            .proof(say::pods_nat_sends(history.target.address, proxy))
            .proof(proof)
            .step(self.look(namespace, "ss -lntp")))
    }

    /// If a local proxy took the connection: its onward leg is judged instead, or else it is to blame.
    pub(super) fn behind_proxy(&self, proof: Sentence) -> Result<Option<Verdict>, Pending> {
        let history = self.history;
        let Some((namespace, proxy)) = history.redirect().filter(|_| history.departure.is_none()) else {
            return Ok(None);
        };
        let in_pod = history.place().attachment_of(namespace).is_some();
        if !in_pod && !history.target.is_metadata() {
            return Ok(None);
        }
        let onward = self.memory.direct_request.get(&(namespace, history.target.address));
        if onward.is_some_and(|(at, ())| at >= history.started) {
            return Ok(Some(Verdict::Harmless(Outcome::Proxied)));
        }

        in_pod.then(|| self.sidecar_blocked(namespace, Some(proxy), proof).map(Verdict::Found)).transpose()
    }

    /// An established connection that went no further.
    pub(super) fn stuck(&self, symptom: &Symptom) -> Result<Verdict, Pending> {
        let (history, endpoint) = (self.history, self.history.endpoint());
        if let Symptom::Reset { idle } = *symptom {
            let idle_seconds = idle.as_secs_f64().round() as u64;
            return Ok(Diagnosis::observed(fault::ConnectionReset { endpoint, idle_seconds })
                .proof(say::reset_after_idling(endpoint, idle.as_secs_f64()))
                .into());
        }
        let hung_up = matches!(symptom, Symptom::HungUp { .. });
        // All that IMDS sends shows at the uplink, also while the per-packet hooks are off.
        let is_watched = history.target.is_metadata()
            && history.replies().any(|stop| {
                stop.packet.tuple.source == history.target.address && stop.namespace == self.node()
            });
        if !(history.is_traced() || (is_watched && history.is_lossless() && matches!(symptom, Symptom::Mute)))
        {
            return Ok(Verdict::Undecided);
        }
        if let Some(verdict) =
            self.behind_proxy(if hung_up { say::proxy_hung_up() } else { say::proxy_mute() })?
        {
            return Ok(verdict);
        }
        let is_young =
            history.answered.is_none() && history.requests().any(|stop| stop.packet.first_seq().is_some());
        let silent = |proof| Diagnosis::observed(fault::ServerSilent::new()).proof(proof);
        let too_big = |missing_bytes, proof| {
            Ok(Diagnosis::inferred(fault::MtuBlackhole { missing_bytes })
                .proof(proof)
                .steps(self.clamp(None)?))
        };
        let diagnosis = match *symptom {
            Symptom::HungUp { reset: true } => match self.refused(say::reset_after_accepting(endpoint))? {
                refusal if refusal.cause() == Cause::ConnectionRefused => {
                    refusal.advise(say::ask_why_it_resets(endpoint))
                }
                by_a_proxy => by_a_proxy,
            },
            Symptom::HungUp { .. } if history.asked.is_none() => return Ok(Verdict::Harmless(Outcome::Ok)),
            Symptom::HungUp { .. } => silent(say::closed_without_answer(endpoint)),
            Symptom::Gap(bytes) if bytes >= LARGE_SEGMENT => {
                let proof = say::bytes_missing(bytes, endpoint);
                too_big(Some(bytes), proof)?
            }
            Symptom::Unacknowledged { bytes, .. } if bytes >= LARGE_SEGMENT && is_young => {
                too_big(None, say::first_bytes_unacknowledged(endpoint, bytes))?
            }
            Symptom::Unacknowledged { bytes, idle } => self.stalled(bytes, idle.as_secs()),
            Symptom::Mute if history.target.is_metadata() && self.is_foreign_metadata() => {
                return Ok(Verdict::Harmless(Outcome::Ok));
            }
            Symptom::Mute => {
                let is_backed_up = |decision: &&Decision| matches!(&decision.what, Decided::Listener(listener) if listener.socket.as_ref().is_some_and(|socket| socket.queued > 0));
                silent(say::acknowledged_only(endpoint))
                    .proofs(self.trail.decisions.iter().find(is_backed_up).map(say::decision))
            }
            _ => return Ok(Verdict::Undecided),
        };
        Ok(diagnosis.into())
    }

    fn stalled(&self, bytes: u32, idle_seconds: u64) -> Diagnosis {
        let shaper = self.last(|decision| {
            matches!(&decision.what, Decided::Queue(queue) if queue.holds_back()).then_some(decision)
        });
        Diagnosis::inferred(fault::ConnectionStalled { idle_seconds })
            .proofs(shaper.map(say::decision))
            .proof(say::unacknowledged(bytes, self.history.endpoint()))
            .proofs((idle_seconds > 0).then(|| say::was_idle(idle_seconds)))
    }
}
