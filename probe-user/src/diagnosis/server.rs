//! The packets arrive, or did for a while: refusals, proxies, stalls and servers that say nothing.

use std::net::{IpAddr, SocketAddr};

use super::{Inquiry, Ruling, Verdict, first_of};
use crate::{
    catalog::Cause,
    engine::facts::Pending,
    model::{
        event::{IcmpError, Namespace},
        finding::{Diagnosis, Outcome},
        firewall::Action,
        story::{Sighting, Symptom},
        target::TargetKind,
    },
};

/// No IPv6 link is narrower, and few IPv4 paths are.
const SAFE_MTU: u32 = 1280;
/// Less than this cannot be a full-size segment.
const LARGE_SEGMENT: u32 = 1000;

impl Inquiry<'_> {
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
            Some((namespace, to)) if story.target.kind == TargetKind::Imds && story.departure.is_none() => {
                let walks = self.nat_walks(namespace)?;
                let mut rules = walks.iter().flat_map(|walk| {
                    let redirects =
                        walk.endings.iter().filter(|ending| matches!(ending.action, Action::Dnat(_)));
                    redirects.filter_map(|ending| Some((&walk.base, ending.rule.as_ref()?)))
                });
                let only = rules.next().filter(|_| rules.next().is_none());
                Ok(Diagnosis::observed(Cause::ImdsRedirectDead)
                    .detail("endpoint", to.to_string())
                    .proof(format!("a NAT rule sends {} to {to}", story.target.address))
                    .proof(proof)
                    .commands(only.and_then(|(base, rule)| base.deletion(rule))))
            }
            _ => {
                first_of!(self.stale_entry());
                let endpoint = story.endpoint();
                let translated = (endpoint != story.target.address)
                    .then(|| format!("{} was translated to {endpoint}", story.target.address));
                let diagnosis = Diagnosis::observed(Cause::ConnectionRefused)
                    .detail("endpoint", endpoint.to_string())
                    .proofs(translated)
                    .proof(proof);
                Ok(if story.target.cluster_ip { self.list_endpoints(diagnosis) } else { diagnosis })
            }
        }
    }

    pub(super) fn icmp(&self, from: IpAddr, error: IcmpError) -> Result<Diagnosis, Pending> {
        first_of!(self.empty_virtual_server(), self.stale_entry());
        if let (Some(departure), Some(network)) = (&self.story.departure, self.network(self.node())?) {
            first_of!(self.not_translated(departure, network));
        }
        let proof = |meaning| format!("{from} answered with ICMP {meaning}");
        match error {
            IcmpError::Refused => self.refused(proof("port unreachable or prohibited")),
            IcmpError::TimeExceeded => {
                Ok(Diagnosis::observed(Cause::Misrouted).proof(proof("time exceeded: the route is a loop")))
            }
            _ => Ok(Diagnosis::observed(Cause::NoRoute).proof(proof("unreachable"))),
        }
    }

    pub(super) fn sidecar_blocked(
        &self,
        namespace: Namespace,
        proxy: Option<SocketAddr>,
        proof: &str,
    ) -> Result<Diagnosis, Pending> {
        let story = self.story;
        let exempt = self.exempt(namespace, |walk| {
            walk.endings.iter().any(|ending| matches!(ending.action, Action::Dnat(_)))
        })?;
        Ok(Diagnosis::observed(Cause::SidecarBlocked)
            .detail("proxy", proxy.map(|proxy| proxy.to_string()))
            .proof(format!(
                "a NAT rule in the pod sends {} to {}",
                story.target.address,
                proxy.map_or("a proxy".to_owned(), |proxy| proxy.to_string())
            ))
            .proof(proof)
            .commands(exempt))
    }

    /// If a local proxy took the connection: its onward leg is judged instead, or else it is to blame.
    pub(super) fn behind_proxy(&self, what_happened: &str) -> Result<Option<Verdict>, Pending> {
        let story = self.story;
        let Some((namespace, proxy)) = story.redirect().filter(|_| story.departure.is_none()) else {
            return Ok(None);
        };
        let in_pod = story.place.attachment_of(namespace).is_some();
        if !in_pod && story.target.kind != TargetKind::Imds {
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
        let is_watched = story.target.kind == TargetKind::Imds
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
        let diagnosis = match *symptom {
            Symptom::HungUp { reset: true } => self.refused(format!("{endpoint} accepted the connection, then reset it without an answer"))?,
            Symptom::HungUp { .. } if story.asked.is_none() => return Ok(Verdict::Harmless(Outcome::Ok)),
            Symptom::HungUp { .. } => Diagnosis::observed(Cause::ServerSilent).proof(format!("{endpoint} took the request, and closed without sending a byte")),
            Symptom::Gap(bytes) if bytes >= LARGE_SEGMENT => Diagnosis::inferred(Cause::MtuBlackhole)
                .detail("missing_bytes", bytes)
                .proof(format!("{bytes} bytes from {endpoint} never reached the node, while smaller packets after them did"))
                .commands(self.clamp(None)),
            Symptom::Unacknowledged { bytes, .. } if bytes >= LARGE_SEGMENT && is_young => Diagnosis::inferred(Cause::MtuBlackhole)
                .proof(format!("{endpoint} completed the handshake, but never acknowledged the first {bytes} bytes"))
                .commands(self.clamp(None)),
            Symptom::Unacknowledged { bytes, idle } => {
                first_of!(self.wiring(self.node()));
                let what = if bytes == 0 { "a keepalive".to_owned() } else { format!("{bytes} bytes, sent more than once,") };
                Diagnosis::inferred(Cause::ConnectionStalled)
                    .detail("idle_seconds", idle.as_secs())
                    .proof(format!("{what} went to {endpoint} and got no acknowledgement"))
                    .proof(format!("the connection had been idle for {} s before that", idle.as_secs()))
                    .command(self.run_in(story.place.namespace, &format!("ss -K sport = :{} dport = :{}", story.tuple.source.port(), story.tuple.destination.port())))
            }
            Symptom::Mute if story.target.kind == TargetKind::Imds && self.is_foreign_metadata() => return Ok(Verdict::Harmless(Outcome::Ok)),
            Symptom::Mute => Diagnosis::observed(Cause::ServerSilent).proof(format!("{endpoint} acknowledged the request, and sent no byte")),
            _ => return Ok(Verdict::Undecided),
        };
        Ok(diagnosis.into())
    }

    pub(super) fn unfilled(&self) -> Diagnosis {
        let proof = "the end of the reply reached the socket, but a part before it never did, and the node dropped nothing";
        // Untraced, the endpoint that the clamp needs may be unknown.
        Diagnosis::inferred(Cause::MtuBlackhole)
            .proof(proof)
            .commands(self.clamp(None).into_iter().filter(|_| self.story.departure.is_some()))
    }

    /// Makes both ends of new connections to this endpoint use segments that fit `mtu`.
    pub(super) fn clamp(&self, mtu: Option<u32>) -> Vec<String> {
        let (story, tool) = (self.story, self.iptables());
        let size =
            mtu.unwrap_or(SAFE_MTU).saturating_sub(if story.target.address.is_ipv4() { 40 } else { 60 });
        let rule = |chain, side| {
            format!(
                "{tool} -t mangle -I {chain} -{side} {} -p tcp --tcp-flags SYN SYN -j TCPMSS --set-mss {size}",
                story.endpoint().ip()
            )
        };
        vec![rule("POSTROUTING", 'd'), rule("PREROUTING", 's')]
    }

    pub(super) fn dns_error(&self, rcode: u8) -> Diagnosis {
        let name = if rcode == 2 { "SERVFAIL" } else { "REFUSED" };
        Diagnosis::observed(Cause::DnsServerError)
            .detail("rcode", rcode)
            .proof(format!("{} answered {name}", self.story.endpoint()))
            .command("kubectl -n kube-system logs -l k8s-app=kube-dns")
    }
}
