//! The packets arrive, or did for a while: refusals, proxies, stalls and servers that say nothing.

use std::net::{IpAddr, SocketAddr};

use probe_model::{
    event::{IcmpError, Namespace, Protocol},
    finding::{Diagnosis, Outcome},
    lookup::{ListenersIn, PodsAt},
    step::Step,
    text::listed,
    words::Cause,
};
use probe_netfilter::chains::Action;

use super::{Inquiry, Ruling, Verdict, firewall::describe, first_of};
use crate::{
    facts::Pending,
    story::{Sighting, Symptom},
};

/// Less than this cannot be a full-size segment.
const LARGE_SEGMENT: u32 = 1000;

pub fn rcode_name(rcode: u8) -> String {
    const NAMES: [&str; 6] = ["NOERROR", "FORMERR", "SERVFAIL", "NXDOMAIN", "NOTIMP", "REFUSED"];
    NAMES.get(usize::from(rcode)).map_or(format!("rcode {rcode}"), |name| (*name).to_owned())
}

impl Inquiry<'_> {
    /// The verdict on an answer that found the client's socket closed, if `at` is one.
    pub(super) fn answer_unawaited(&self, at: &Sighting) -> Option<Verdict> {
        let (story, packet) = (self.story, &at.packet);
        let is_own = at.namespace == story.place.namespace && packet.tuple == story.tuple.reversed();
        if !is_own || packet.protocol != Protocol::Udp {
            return None;
        }
        Some(self.late_answer(at).map_or(Verdict::Harmless(Outcome::Abandoned), Verdict::Found))
    }

    pub(super) fn late_answer(&self, reply: &Sighting) -> Option<Diagnosis> {
        let (delay, endpoint) = (reply.at.since(self.story.started), self.story.endpoint());
        let (seconds, rcode) = ((delay.as_secs_f64() * 10.0).round() / 10.0, reply.packet.rcode());
        let what = rcode.map_or(String::new(), |rcode| format!(" {}", rcode_name(rcode)));
        let diagnosis = Diagnosis::observed(Cause::AnswerLate)
            .detail("endpoint", endpoint.to_string())
            .detail("delay_seconds", seconds)
            .proof(format!(
                "{endpoint} answered{what} after {seconds} s, and by then the client had closed its socket"
            ));
        (delay >= self.settings.timeout).then(|| match rcode {
            Some(rcode) => diagnosis.detail("rcode", rcode).steps(self.resolver_log()),
            None => diagnosis,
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
        let takes_it = |own: &SocketAddr| {
            *own == endpoint || (own.ip().is_unspecified() && own.port() == endpoint.port())
        };
        let listeners = self.try_ask(ListenersIn { namespace, protocol: self.story.protocol })?;
        Ok(listeners.map(Vec::as_slice).filter(|all| !all.iter().any(takes_it)))
    }

    fn with_listeners(&self, diagnosis: Diagnosis, endpoint: SocketAddr) -> Result<Diagnosis, Pending> {
        let Some(listeners) = self.listeners_at(endpoint)? else { return Ok(diagnosis) };
        let protocol = self.story.protocol.name().to_uppercase();
        let same_port: Vec<_> = listeners.iter().filter(|own| own.port() == endpoint.port()).collect();
        Ok(match (same_port.is_empty(), listeners.is_empty()) {
        (false, _) => diagnosis
            .proof(format!("port {} is open there only at {}", endpoint.port(), listed(&same_port)))
            .advise(format!("Make the server listen on {} too, or on all addresses.", endpoint.ip())),
        (_, false) => diagnosis
            .proof(format!("what listens there for {protocol} is {}", listed(listeners)))
            .advise("If one of those is the server, correct the Service's targetPort. If not, start the server."),
        _ => diagnosis.proof(format!("nothing listens there for {protocol} on any port")),
    })
    }

    fn resolver_log(&self) -> Option<Step> {
        self.story
            .target
            .cluster_ip
            .then(|| Step::on_workstation("kubectl -n kube-system logs -l k8s-app=kube-dns"))
    }
    pub(super) fn no_socket(&self, at: &Sighting) -> Ruling {
        let packet = &at.packet;
        if !packet.reply {
            return self
                .refused(format!(
                    "nothing listens at {} {}",
                    packet.tuple.destination,
                    self.whereabouts(at.namespace)
                ))
                .map(Some);
        }
        if at.namespace == self.story.place.namespace && packet.tuple.source != self.story.tuple.destination {
            return Ok(Some(self.invalid(at)?.map_or_else(|| self.wrong_source(at), Ok)?));
        }
        first_of!(self.address_is_hosts(at));
        let proof = format!(
            "it was not translated back, so it found no socket {} and was reset",
            self.whereabouts(at.namespace)
        );
        Ok(self.invalid(at)?.map(|invalid| invalid.proof(proof)))
    }

    pub(super) fn refused(&self, proof: String) -> Result<Diagnosis, Pending> {
        let story = self.story;
        match story.redirect() {
            Some((namespace, to)) if story.place.attachment_of(namespace).is_some() => {
                self.sidecar_blocked(namespace, Some(to), &proof)
            }
            Some((namespace, to)) if story.target.is_metadata() && story.departure.is_none() => {
                let walks = self.nat_walks(namespace)?;
                let mut rules = walks.iter().flat_map(|walk| {
                    let redirects =
                        walk.endings.iter().filter(|ending| matches!(ending.action, Action::Dnat(_)));
                    redirects.map(|ending| (&walk.base, ending))
                });
                let only = rules.next().filter(|_| rules.next().is_none());
                Ok(Diagnosis::observed(Cause::ImdsRedirectDead)
                    .detail("endpoint", to.to_string())
                    .proof(format!("a NAT rule sends {} to {to}", story.target.address))
                    .proofs(only.map(|(base, ending)| describe(base, ending)))
                    .proof(proof)
                    .steps(only.and_then(|(base, ending)| self.list_chain(namespace, base, ending)))
                    .deliberate())
            }
            _ => {
                first_of!(self.stale_entry());
                let endpoint = story.endpoint();
                let translated = (endpoint != story.target.address)
                    .then(|| format!("{} was translated to {endpoint}", story.target.address));
                let mut diagnosis =
                    Diagnosis::observed(Cause::ConnectionRefused).proofs(translated).proof(proof);
                // Where no hook showed the packet in the node, neither did one show its DNAT.
                let was_followed = story.departure.is_some() || story.entry_in(self.node()).is_some();
                if was_followed || endpoint != story.target.address || !story.target.cluster_ip {
                    diagnosis = diagnosis.detail("endpoint", endpoint.to_string());
                }
                let diagnosis = self.with_listeners(diagnosis, endpoint)?;
                Ok(if story.target.cluster_ip { self.list_endpoints(diagnosis) } else { diagnosis })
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
        let proof = |meaning| format!("{from} answered with ICMP {meaning}");
        match error {
            IcmpError::Refused => self.refused(proof("port unreachable or prohibited")),
            IcmpError::TimeExceeded => {
                Ok(Diagnosis::observed(Cause::Misrouted).proof(proof("time exceeded: the route is a loop")))
            }
            _ => Ok(Diagnosis::observed(Cause::NoRoute)
                .detail("endpoint", self.story.endpoint().to_string())
                .proof(proof("unreachable"))
                .advise(format!(
                    "{from} has no way to the destination, or the destination is down. Check its routes."
                ))),
        }
    }

    pub(super) fn sidecar_blocked(
        &self,
        namespace: Namespace,
        proxy: Option<SocketAddr>,
        proof: &str,
    ) -> Result<Diagnosis, Pending> {
        let story = self.story;

        Ok(Diagnosis::observed(Cause::SidecarBlocked)
            .detail("proxy", proxy.map(|proxy| proxy.to_string()))
            .proof(format!(
                "a NAT rule in the pod sends {} to {}",
                story.target.address,
                proxy.map_or("a proxy".to_owned(), |proxy| proxy.to_string())
            ))
            .proof(proof)
            .step(self.look(namespace, "ss -lntp")))
    }

    /// If a local proxy took the connection: its onward leg is judged instead, or else it is to blame.
    pub(super) fn behind_proxy(&self, what_happened: &str) -> Result<Option<Verdict>, Pending> {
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
        let proof = format!("{what_happened}, and the proxy did not connect onward");
        in_pod.then(|| self.sidecar_blocked(namespace, Some(proxy), &proof).map(Verdict::Found)).transpose()
    }

    /// An established connection that went no further.
    pub(super) fn stuck(&self, symptom: &Symptom) -> Result<Verdict, Pending> {
        let (story, endpoint) = (self.story, self.story.endpoint());
        let what_happened = if matches!(symptom, Symptom::HungUp { .. }) {
            "it hung up without an answer"
        } else {
            "it did not answer"
        };
        // All that IMDS sends shows at the uplink, also while the per-packet hooks are off.
        let is_watched = story.target.is_metadata()
            && story.replies().any(|stop| {
                stop.packet.tuple.source == story.target.address && stop.namespace == self.node()
            });
        if !(story.traced || (is_watched && story.lossless && matches!(symptom, Symptom::Mute))) {
            return Ok(Verdict::Undecided);
        }
        if let Some(verdict) = self.behind_proxy(what_happened)? {
            return Ok(verdict);
        }
        let is_young =
            story.answered.is_none() && story.requests().any(|stop| stop.packet.first_seq().is_some());
        let silent = |how: &str| Diagnosis::observed(Cause::ServerSilent).proof(format!("{endpoint} {how}"));
        let too_big = |proof: String| {
            Ok(Diagnosis::inferred(Cause::MtuBlackhole).proof(proof).steps(self.clamp(None)?))
        };
        let diagnosis = match *symptom {
            Symptom::HungUp { reset: true } => {
                self.refused(format!("{endpoint} accepted the connection, then reset it without an answer"))?
            }
            Symptom::HungUp { .. } if story.asked.is_none() => return Ok(Verdict::Harmless(Outcome::Ok)),
            Symptom::HungUp { .. } => silent("took the request, and closed without sending a byte"),
            Symptom::Gap(bytes) if bytes >= LARGE_SEGMENT => {
                let proof =
                    format!("{bytes} bytes from {endpoint} never reached the node, and later ones did");
                too_big(proof)?.detail("missing_bytes", bytes)
            }
            Symptom::Unacknowledged { bytes, .. } if bytes >= LARGE_SEGMENT && is_young => {
                too_big(format!("{endpoint} shook hands, but never acknowledged the first {bytes} bytes"))?
            }
            Symptom::Unacknowledged { bytes, idle } => self.stalled(bytes, idle.as_secs())?,
            Symptom::Mute if story.target.is_metadata() && self.is_foreign_metadata() => {
                return Ok(Verdict::Harmless(Outcome::Ok));
            }
            Symptom::Mute => silent("acknowledged the request, and sent no byte"),
            _ => return Ok(Verdict::Undecided),
        };
        Ok(diagnosis.into())
    }

    fn stalled(&self, bytes: u32, idle_seconds: u64) -> Result<Diagnosis, Pending> {
        first_of!(self.wiring(self.node()));
        let what = match bytes {
            0 => "keepalives or data".to_owned(),
            _ => format!("{bytes} bytes"),
        };
        Ok(Diagnosis::inferred(Cause::ConnectionStalled)
            .detail("idle_seconds", idle_seconds)
            .proof(format!(
                "{what} went to {} more than once, and got no acknowledgement",
                self.story.endpoint()
            ))
            .proof(format!("the connection had been idle for {idle_seconds} s before that")))
    }

    pub(super) fn dns_error(&self, rcode: u8) -> Diagnosis {
        Diagnosis::observed(Cause::DnsServerError)
            .detail("rcode", rcode)
            .proof(format!("{} answered {}", self.story.endpoint(), rcode_name(rcode)))
            .steps(self.resolver_log())
    }
}
