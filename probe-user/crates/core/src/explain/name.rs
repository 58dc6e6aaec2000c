//! Names: gives the decision that is to blame its cause. Each kind of decision has a module that does so.

use probe_model::{
    diagnosis::Diagnosis,
    event::{IcmpError, Packet, Protocol},
    finding::Outcome,
    trail::{Decided, Decision, DeviceState, Leg, ListenerState, Martian, RuleEffect, Switching},
    words::{fault, say},
};
use probe_netfilter::chains::Act;

use super::{Diagnoser, MaybeDiagnosis, Verdict, blame::Blame, first_of};
use crate::{
    facts::Pending,
    history::{Sighting, Symptom},
    trail::{
        End,
        stage::{Stage, is_unawaited},
    },
};

/// A rule that rewrites a field which TCP relies on, such as a sequence number, or that shakes hands itself.
fn tampers(decision: &Decision) -> Option<&Decision> {
    matches!(&decision.what, Decided::Rule(rule) if rule.is_certain && matches!(rule.effect, RuleEffect::Act(Act::Field | Act::Synproxy))).then_some(decision)
}

impl<'a> Diagnoser<'a> {
    pub(super) fn decision(&self, index: Option<usize>) -> Option<&'a Decision> {
        self.trail.decisions.get(index?)
    }

    /// The drop, if the kernel reported one.
    pub(super) fn dropped(&self) -> Option<&'a Sighting> {
        if let Symptom::Dropped(at, _) = self.evidence.symptom { Some(at) } else { None }
    }

    pub(super) fn name(&self, blame: &Blame) -> Result<Verdict, Pending> {
        let (history, symptom) = (self.history, self.evidence.symptom);
        match symptom {
            Symptom::HttpStatus(status) => return Ok(self.http_status(*status)),
            Symptom::DnsError(rcode) => return Ok(self.dns_error(*rcode)?.into()),
            Symptom::ReplyLeft(at) if history.has_far_client() => {
                return Ok(self.reply_by_another_exit(&at.packet).into());
            }
            Symptom::Unfilled => return Ok(self.unfilled()?.into()),
            Symptom::Undelivered => return self.undelivered(),
            Symptom::Fragmentary => return Ok(self.fragment_lost().into()),
            Symptom::HungUp { reset: true } if let Some(rule) = self.last(tampers) => {
                let diagnosis =
                    self.path_broken(rule, rule)?.only_inferred().summed_up(say::reset_after_tampering(rule));
                return Ok(diagnosis.proofs([say::decision(rule), say::reset_after_handshake()]).into());
            }
            Symptom::WindowClosed(bytes) => return Ok(self.window_closed(*bytes)?.into()),
            Symptom::HungUp { .. } | Symptom::Mute | Symptom::Gap(_) | Symptom::Reset { .. } => {
                return self.stuck(symptom);
            }
            Symptom::Dropped(at, _)
                if is_unawaited(at, history)
                    && (history.protocol == Protocol::Udp
                        || at.at.since(history.started) >= self.settings.timeout) =>
            {
                return Ok(self
                    .late_answer(at)
                    .map_or(Verdict::Harmless(Outcome::Abandoned), Verdict::Found));
            }
            _ => {}
        }
        if let Some(dead) = self.decision(blame.death).filter(|dead| self.is_proven(dead, blame)) {
            let overrides = |turn: &Decision| matches!(&turn.what, Decided::Rule(rule) if rule.hides.is_some() && rule.effect != RuleEffect::Accept);
            if !self.decision(blame.turn).is_some_and(overrides) {
                first_of!(self.if_known(self.wrong_endpoint(dead)));
            }
            if let Some(turn) = self.decision(blame.turn) {
                return self.name_turn(turn, dead);
            }
            if matches!(self.trail.end, End::Stopped(_)) {
                return self.name_stop(dead);
            }
        }
        match symptom {
            Symptom::Untraced(reply) => self.untraced(reply),
            Symptom::ReplyLeft(at) => self.reply_left(at),
            Symptom::WrongSource(at) => Ok(self.wrong_source(at)?.into()),
            Symptom::Refused => Ok(self.refused(say::reset_answered())?.into()),
            // Only the path shows whether the router was asked for the ClusterIP itself.
            Symptom::Icmp(..) if !history.is_traced() && history.target.cluster_ip => Ok(Verdict::Undecided),
            Symptom::Icmp(from, error) => Ok(self.icmp(*from, *error)?.into()),
            Symptom::Silence => self.silence(),
            _ => self.stuck(symptom),
        }
    }

    fn window_closed(&self, bytes: u16) -> Result<Diagnosis, Pending> {
        let proof = say::held_back_by_window(bytes);
        Ok(match self.last(tampers) {
            Some(rule) => self
                .path_broken(rule, rule)?
                .summed_up(say::window_never_opens())
                .proofs([say::decision(rule), proof]),
            None => Diagnosis::observed(fault::ServerSilent::new())
                .summed_up(say::window_never_opens())
                .advise(say::see_who_shook_hands(self.history.endpoint()))
                .proof(proof),
        })
    }

    /// Where no hook followed the packet, only what stops every packet alike is sure to have stopped this one.
    fn is_proven(&self, dead: &Decision, blame: &Blame) -> bool {
        let is_followed = self.history.is_traced() && !matches!(self.evidence.symptom, Symptom::Untraced(_));
        let stops_all = |decision: &Decision| {
            matches!(
                decision.what,
                Decided::Device(_)
                    | Decided::Switched(_)
                    | Decided::NotForwarded { .. }
                    | Decided::Balanced(..)
            )
        };
        let has_no_way_out =
            matches!(dead.what, Decided::Route(_)) && dead.namespace == self.history.place().namespace;
        let is_stopped = matches!(self.trail.end, End::Stopped(_));
        // What got an answer has not been spoilt on its way out.
        let was_answered = matches!(self.evidence.symptom, Symptom::Unacknowledged { .. }) && !is_stopped;
        self.trail.is_witnessed
            || (is_followed && !was_answered)
            || (is_stopped
                && (has_no_way_out || stops_all(dead) || self.decision(blame.turn).is_some_and(stops_all)))
    }

    /// A packet that was heading for the wrong place dies in many ways, none of which is the point.
    fn wrong_endpoint(&self, dead: &Decision) -> MaybeDiagnosis {
        if dead.leg == Leg::Reply {
            let at = self
                .dropped()
                .filter(|at| !self.is_on_the_way(at.namespace))
                .or(self.history.replies().next_back());
            return at.map_or(Ok(None), |at| self.duplicate_address(at));
        }
        if matches!(
            dead.what,
            Decided::Verdict(_)
                | Decided::Program(_)
                | Decided::Entered(..)
                | Decided::Device(_)
                | Decided::ConnectFailed(..)
                | Decided::Ports(_)
        ) {
            return Ok(None);
        }
        first_of!(self.if_known(self.stale_entry()));
        let heading = self.dropped().map_or(self.history.endpoint(), |at| at.packet.tuple.destination);
        let is_hairpin = match &dead.what {
            Decided::Switched(switched) => switched.how == Switching::NoHairpin,
            _ => self.dropped().is_some_and(|at| at.packet.tuple.source.ip() == heading.ip()),
        };
        // A socket that is itself addressed to its own pod needs no NAT.
        let is_hairpin = is_hairpin && self.history.tuple.destination != heading && self.bypass().is_none();
        if is_hairpin { self.hairpin(dead.namespace, heading) } else { Ok(None) }
    }

    /// `turn` doomed the packet, which then died at `dead`.
    fn name_turn(&self, turn: &Decision, dead: &Decision) -> Result<Verdict, Pending> {
        if turn.leg == Leg::Discovery {
            return self.discovery_stopped(turn, dead);
        }
        match (&turn.what, &dead.what) {
            (Decided::Device(device), _) => return Ok(self.device_fault(turn, device)?.into()),
            (Decided::NextHop(hop), _) => {
                first_of!(self.stale_mac(turn, hop));
                if turn.namespace == self.node() && turn.leg == Leg::Request {
                    first_of!(self.if_known(self.sent_inwards()));
                }
            }
            (Decided::Bypass(bypass), _) => return Ok(self.bridged_past_conntrack(bypass)?.into()),
            (Decided::Rule(rule), _)
                if matches!(rule.effect, RuleEffect::Dnat { .. })
                    && matches!(
                        self.evidence.symptom,
                        Symptom::Refused | Symptom::Icmp(_, IcmpError::Refused)
                    ) =>
            {
                let proof = match *self.evidence.symptom {
                    Symptom::Icmp(from, error) => say::icmp_answered(from, error),
                    _ => say::reset_answered(),
                };
                return Ok(self.refused(proof)?.into());
            }
            (Decided::Rule(rule), Decided::Listener(listener))
                if matches!(rule.effect, RuleEffect::Dnat { .. })
                    && listener.state == ListenerState::NoSocket =>
            {
                return Ok(self.refused(say::decision(dead))?.into());
            }
            (Decided::Rule(rule), Decided::Left(_))
                if dead.leg == Leg::Request
                    && matches!(rule.effect, RuleEffect::Accept | RuleEffect::Act(Act::Notrack)) =>
            {
                first_of!(self.not_translated(Some((turn, rule))));
            }
            (Decided::Rule(rule), _) if rule.effect == RuleEffect::Act(Act::Notrack) => {
                first_of!(self.invalid_reply())
            }
            _ => {}
        }
        Ok(self.path_broken(turn, dead)?.into())
    }

    /// The packet died of `dead` itself.
    pub(super) fn name_stop(&self, dead: &Decision) -> Result<Verdict, Pending> {
        let dropped = self.dropped().filter(|_| dead.leg != Leg::Discovery);
        let is_token_reply =
            |packet: &Packet| packet.ttl <= 1 && packet.reply && self.history.target.is_metadata();
        if let (Some(at), Decided::Expired(_) | Decided::Program(_) | Decided::Dropped(_)) =
            (dropped.filter(|at| is_token_reply(&at.packet)), &dead.what)
            && (!matches!(dead.what, Decided::Dropped(_))
                || at.packet.drop_site().is_some_and(|site| Stage::Forward.fits(site)))
        {
            return self.hop_limit(at);
        }
        if dead.leg == Leg::Request
            && dead.namespace == self.node()
            && matches!(
                dead.what,
                Decided::Dropped(_) | Decided::Switched(_) | Decided::Queue(_) | Decided::Device(_)
            )
        {
            first_of!(self.if_known(self.sent_inwards()));
        }
        let diagnosis = match &dead.what {
            Decided::ConnectFailed(_, errno) => self.connect_refused(*errno)?,
            Decided::Ports(ports) => self.ports_exhausted(dead, ports),
            Decided::Ipsec(policy) => self.ipsec(dead, policy),
            Decided::Verdict(verdict) => match dropped {
                Some(at) => self.netfilter(at)?,
                None => self.rule_in_the_way(dead, verdict),
            },
            Decided::Balanced(..) => self.no_endpoints(),
            Decided::Route(routing) if routing.is_local() => self.path_broken(dead, dead)?,
            Decided::Route(routing) => self.no_route(dead, routing)?,
            Decided::NotForwarded { interface, key } => self.not_forwarded(dead, interface, key)?,
            Decided::ReversePath(filter) => self.reverse_path(dead, filter)?,
            Decided::Martian(Martian::OwnSource { address, .. })
                if let Some(claimed) = self.address_is_hosts(dead.namespace, *address)? =>
            {
                claimed
            }
            Decided::Looped(_) => self.looped(),
            Decided::NextHop(hop) => self.unresolved(dead, hop)?,
            Decided::Device(device) => match device.state {
                DeviceState::TooBig { mtu, .. } => self.too_big(Some(mtu))?,
                _ => self.device_fault(dead, device)?,
            },
            Decided::Switched(switched) if switched.how == Switching::NoSuchMac => {
                self.nobody_on_bridge(switched)?
            }
            Decided::Queue(queue) => self.qdisc(dead, queue),
            Decided::Program(program) => self.program_drop(dead, program)?,
            Decided::Entered(dataplane, _) => self.open_vswitch_drop(dead, *dataplane)?,
            Decided::Listener(listener) => self.not_taken(dead, listener)?,
            Decided::Dropped(packet)
                if packet.drop_site().is_some_and(|site| site.reason_is(&["PKT_TOO_BIG"])) =>
            {
                self.too_big(None)?
            }
            Decided::Dropped(_) | Decided::Expired(_) if let Some(by_reason) = self.by_reason() => by_reason,
            _ => self.path_broken(dead, dead)?,
        };
        Ok(diagnosis.into())
    }

    /// The latest decision that `pick` takes.
    pub(super) fn last<T>(&self, pick: impl Fn(&'a Decision) -> Option<T>) -> Option<T> {
        self.trail.decisions.iter().rev().filter(|decision| decision.leg != Leg::Discovery).find_map(pick)
    }
}
