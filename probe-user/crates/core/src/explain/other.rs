//! A culprit that has no cause of its own. It is still named, with its place.

use probe_model::{
    diagnosis::Diagnosis,
    text::shell_word,
    trail::{Decided, Decision, DeviceState, Leg, TtlSource},
    words::{drop_reason, fault, say},
};

use super::{Diagnoser, Verdict};
use crate::{
    facts::Pending,
    trail::{End, stage::Stage},
};

const USUAL_TTL: i64 = 64;
/// The kernel's own defaults, by how the key ends.
const USUAL_TIMEOUTS: [(&str, i64); 4] =
    [("udp_timeout", 30), ("syn_sent", 120), ("syn_recv", 60), ("established", 432_000)];

impl Diagnoser<'_> {
    /// `culprit` doomed the packet, which then died at `dead`. They may be the same.
    pub(super) fn path_broken(&self, culprit: &Decision, dead: &Decision) -> Result<Diagnosis, Pending> {
        let fault = fault::PathBroken::new(
            culprit.what.kind(),
            culprit.zone.id(),
            say::culprit_in_short(culprit).to_string(),
        );
        let is_seen = matches!(self.trail.end, End::Stopped(_))
            || (dead.leg == Leg::Reply && self.trail.end == End::Left);
        let mut diagnosis = Diagnosis::observed(fault)
            .summed_up(say::broken_by(culprit, is_seen))
            .advise(say::undo(culprit, is_seen));
        if !is_seen || matches!(culprit.what, Decided::Program(_)) {
            diagnosis = diagnosis.only_inferred();
        }
        let namespace = culprit.namespace;
        let look = |command: String| Some(self.look(namespace, &command));
        let look = match &culprit.what {
            Decided::Sent(sent)
                if let TtlSource::Sysctl(key) = &sent.ttl_from
                    && matches!(dead.what, Decided::Expired(_)) =>
            {
                return self.needing_sysctl(diagnosis, namespace, key, USUAL_TTL);
            }
            Decided::Conntrack(tracked)
                if let Some((key, 0)) = &tracked.timeout
                    && let Some((_, usual)) = USUAL_TIMEOUTS.iter().find(|(end, _)| key.ends_with(end)) =>
            {
                return self.needing_sysctl(diagnosis, namespace, key, *usual);
            }
            Decided::EarlyDemux(key) => return self.needing_sysctl(diagnosis, namespace, key, 0),
            Decided::Rule(act) => {
                let hidden =
                    act.hides.as_ref().map(|(base, ending)| say::would_have_met(&say::rule(base, ending)));
                return Ok(diagnosis
                    .proofs(hidden)
                    .steps(self.list_chain_named(namespace, &act.base, &act.rule.chain))
                    .deliberate());
            }
            Decided::NextHop(hop) => {
                match (&dead.what, hop.entry.as_ref().and_then(|entry| entry.pinned())) {
                    (Decided::Device(device), Some(old))
                        if let (DeviceState::OtherHost(_), Some(actual)) =
                            (&device.state, device.link.mac)
                            && self.has_address(dead, hop.address)? =>
                    {
                        Some(self.pin(namespace, hop, actual, Some(old)))
                    }
                    (_, Some(_)) => {
                        look(format!("ip neigh show {} dev {}", hop.address, shell_word(&hop.link.name)))
                    }
                    _ => look(format!("ip link show {}", shell_word(&hop.link.name))),
                }
            }
            Decided::Device(device) if matches!(device.state, DeviceState::Tentative(_)) => {
                look(format!("ip address show dev {}", shell_word(&device.link.name)))
            }
            Decided::Device(device) => look(format!("ip -d link show {}", shell_word(&device.link.name))),
            Decided::Switched(switched) => switched
                .port
                .as_ref()
                .and_then(|port| look(format!("bridge -d link show dev {}", shell_word(&port.name)))),
            Decided::Queue(queue) => look(format!("tc -s qdisc show dev {}", shell_word(&queue.device))),
            Decided::Program(program) => return Ok(diagnosis.steps(self.list_programs(culprit, program))),
            Decided::Sent(sent) if sent.ttl_from == TtlSource::Route => {
                look(format!("{} route show table all", self.ip()))
            }
            Decided::Route(routing) => {
                look(format!("{} route show table all match {}", self.ip(), routing.destination))
            }
            Decided::Sent(_) | Decided::Listener(_) => {
                look(format!("ss -anp{}", &self.history.protocol.name()[..1]))
            }
            _ => None,
        };
        Ok(diagnosis.steps(look))
    }

    /// The server's answer passed a hook, was not dropped, and never got to the client's socket.
    pub(super) fn undelivered(&self) -> Result<Verdict, Pending> {
        let holding = self.last(|decision| match &decision.what {
            Decided::Queue(queue) if decision.leg == Leg::Reply && queue.holds_back() => Some(decision),
            _ => None,
        });
        let Some(queue) = holding else { return Ok(Verdict::Undecided) };
        Ok(self.path_broken(queue, queue)?.proofs([say::decision(queue), say::answer_undelivered()]).into())
    }

    fn has_address(&self, receiver: &Decision, address: std::net::IpAddr) -> Result<bool, Pending> {
        Ok(self.network(receiver.namespace)?.is_some_and(|network| network.owner_of(address).is_some()))
    }

    /// All that the kernel's own reason says.
    pub(super) fn by_reason(&self) -> Option<Diagnosis> {
        let at = self.dropped()?;
        let site = at.packet.drop_site()?;
        let known = site
            .reason
            .as_deref()
            .or(Stage::Netfilter.fits(site).then_some("NETFILTER_DROP"))
            .and_then(drop_reason);
        let (reason, location) = (site.reason.clone(), site.location.clone());
        let fate = say::dropped(&at.packet, site, self.zone(at.namespace));
        Some(match known {
            Some(known) => Diagnosis::observed(fault::KernelDrop { reason, location })
                .proof(fate)
                .proof(say::reason_means(&known))
                .advise(say::advice_for(&known)),
            None => Diagnosis::observed(fault::UnexplainedDrop { reason, location }).proof(fate),
        })
    }
}
