//! Blames: the culprit is where the packet died, or the earlier decision that sent it there.
//!
//! An unusual decision spoils some aspect of the packet, and each way of dying depends on some aspects. Where the
//! two meet, the earlier decision is to blame.

use probe_model::{
    event::IcmpError,
    network::TcFilter,
    path::Zone,
    trail::{
        Decided, Decision, DeviceState, Leg, ListenerState, Martian, RuleAct, RuleEffect, Switching,
        TtlSource,
    },
};
use probe_netfilter::chains::{Act, Action};

use super::context::{explains, is_first_route, redirects, refused_frame};
use crate::{
    history::{History, Symptom},
    memory::Memory,
    trail::{End, Observation},
};

/// No system sends with less by default.
const LEAST_USUAL_TTL: u8 = 32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Aspect {
    Destination,
    Source,
    Ttl,
    /// Its conntrack entry, and so its NAT.
    Tracking,
    /// The MAC that its frame is addressed to, and the port that a bridge has for that.
    Frame,
    /// The device that has it.
    Custody,
    /// Any other header.
    Header,
}

use Aspect::*;

/// Which decisions are to blame. Each number is an index into the trail's decisions.
pub struct Blame {
    /// The last decision that the packet met.
    pub death: Option<usize>,
    /// The earlier one that doomed it, or what stopped the ARP or ND exchange that it waited for.
    pub turn: Option<usize>,
    /// Ordinary ones without which the death makes no sense, such as the NAT rule that chose the endpoint.
    pub context: Vec<usize>,
}

impl Blame {
    pub fn of(trail: &Observation, history: &History, symptom: &Symptom, memory: &Memory) -> Self {
        let decisions = &trail.decisions;
        // Whoever refused it has received it, so only its address can be wrong.
        let is_refused = matches!(symptom, Symptom::Refused | Symptom::Icmp(_, IcmpError::Refused));
        let left = decisions
            .iter()
            .position(|decision| matches!(decision.what, Decided::Left(_)) && decision.leg == Leg::Request);
        let death = match trail.end {
            _ if is_refused && left.is_some() => left,
            End::Stopped(index) => Some(index),
            End::Answered => None,
            _ => decisions.len().checked_sub(1),
        };
        let Some(death) = death else { return Self { death, turn: None, context: Vec::new() } };
        let (dead, earlier) = (&decisions[death], &decisions[..death]);
        let fatal = match (symptom, &dead.what) {
            (_, Decided::Left(_)) if is_refused && !is_untranslated(trail, history) => vec![Destination],
            (Symptom::Icmp(_, IcmpError::TimeExceeded), Decided::Left(_)) => vec![Ttl],
            _ => depends_on(dead, trail, history, memory),
        };
        let spoils = |aspect: Aspect| {
            let is_spoiler = |index: &usize| {
                let outlasts_its_leg = matches!(aspect, Source | Tracking);
                (earlier[*index].leg == dead.leg || outlasts_its_leg)
                    && spoilt_by(*index, decisions, history).contains(&aspect)
            };
            // These are set anew on the way, so the latest counts.
            let is_renewed = matches!(aspect, Ttl | Frame);
            let since = earlier
                .iter()
                .rposition(|decision| {
                    aspect == Frame
                        && matches!(
                            decision.what,
                            Decided::NextHop(_) | Decided::Redirected(_) | Decided::Entered(..)
                        )
                })
                .unwrap_or(0);
            if is_renewed { (since..death).rfind(is_spoiler) } else { (0..death).find(is_spoiler) }
        };
        let unplugged = earlier.iter().position(|decision| matches!(&decision.what, Decided::Device(device) if matches!(device.state, DeviceState::OffBridge(_) | DeviceState::InBridge(..) | DeviceState::SharesMac(_) | DeviceState::Tentative(_))));
        let turn = unplugged
            // Wherever it was redirected to, its frame was not addressed for there.
            .or_else(|| spoils(Custody).filter(|_| fatal.contains(&Custody) && fatal.contains(&Frame)))
            .or_else(|| fatal.iter().filter_map(|aspect| spoils(*aspect)).min())
            .or_else(|| obstacle(decisions, death));
        // The model walks on through a queue, in which the packet has stayed.
        let has_not_arrived = trail.end == End::Unanswered
            && matches!(symptom, Symptom::Silence)
            && history.is_traced()
            && !history.requests().any(|stop| stop.namespace == dead.namespace);
        let holder =
            turn.filter(|_| trail.end == End::Vanished).or(spoils(Custody).filter(|_| has_not_arrived));
        if let Some(queue) = holder.filter(|holder| matches!(decisions[*holder].what, Decided::Queue(_))) {
            return Self { death: Some(queue), turn: Some(queue), context: Vec::new() };
        }
        let context = (0..death).filter(|index| explains(*index, death, decisions)).collect();
        Self { death: Some(death), turn, context }
    }

    pub fn culprit(&self) -> Option<usize> {
        self.turn.or(self.death)
    }
}

/// What stopped the ARP or ND exchange that follows `waiting`, or else a filter that may have.
fn obstacle(decisions: &[Decision], waiting: usize) -> Option<usize> {
    let mut exchange = (waiting + 1..decisions.len()).filter(|index| decisions[*index].leg == Leg::Discovery);
    let stops = |index: &usize| match &decisions[*index].what {
        Decided::Device(device) => !matches!(device.state, DeviceState::Sends | DeviceState::Receives),
        Decided::Switched(switched) => !matches!(switched.how, Switching::Forwards { .. }),
        Decided::Queue(queue) => {
            queue.qdiscs.iter().any(|qdisc| qdisc.limit == Some(0) || qdisc.kind == "blackhole")
        }
        Decided::Left(_) | Decided::Program(_) | Decided::Rule(_) | Decided::NextHop(_) => false,
        _ => true,
    };
    let may_stop = |index: &usize| match &decisions[*index].what {
        Decided::Program(program) => {
            program.xdp.is_none() && program.filters.iter().any(TcFilter::is_classic)
        }
        Decided::Queue(queue) => {
            queue.qdiscs.iter().any(|qdisc| qdisc.backlog > 0 || (qdisc.kind == "tbf" && qdisc.drops > 0))
        }
        Decided::Rule(rule) => {
            // ND demands a hop limit of 255.
            matches!(
                rule.effect,
                RuleEffect::Act(Act::Field | Act::Forward | Act::Address { .. } | Act::Ttl(_))
            )
        }
        _ => false,
    };
    // A silent host beyond the node is far likelier than a filter that takes ARP.
    let is_local = !exchange.clone().any(|index| matches!(decisions[index].what, Decided::Left(_)));
    let is_plain = |index: &usize| {
        is_local
            || !matches!(&decisions[*index].what, Decided::Program(program) if program.filters.iter().all(|filter| filter.description.contains('[')))
    };
    let Some(stop) = exchange.clone().rfind(stops) else {
        return exchange.find(|index| may_stop(index) && is_plain(index));
    };
    let is_misaddressed = refused_frame(&decisions[stop]).is_some()
        || matches!(&decisions[stop].what, Decided::Switched(switched) if matches!(switched.how, Switching::NoHairpin | Switching::NoSuchMac));
    exchange
        .rfind(|index| is_misaddressed && matches!(decisions[*index].what, Decided::NextHop(_)))
        .or(Some(stop))
}

/// The aspects of the packet that could have made it die so.
fn depends_on(dead: &Decision, trail: &Observation, history: &History, memory: &Memory) -> Vec<Aspect> {
    let is_reply = dead.leg == Leg::Reply;
    let is_hairpin = trail.decisions.iter().any(|decision| matches!(&decision.what, Decided::Rule(rule) if matches!(rule.effect, RuleEffect::Dnat { to, .. } if to.ip() == history.source_on_entering(decision.namespace))));
    let by_address = if is_reply { vec![Tracking, Source, Destination] } else { vec![Destination] };
    match &dead.what {
        Decided::Listener(listener) => match &listener.state {
            ListenerState::NoSocket | ListenerState::BoundTo(..) | ListenerState::Unasked(_) => {
                [by_address, vec![Custody]].concat()
            }
            ListenerState::Refuses(reason) if reason == "TCP_MINTTL" => vec![Ttl],
            ListenerState::Full => vec![],
            _ => vec![Header],
        },
        Decided::Expired(_) => vec![Ttl],
        Decided::Route(_) | Decided::NotForwarded { .. } if is_untranslated(trail, history) => {
            vec![Destination, Tracking]
        }
        Decided::Route(_) | Decided::NextHop(_) | Decided::NotForwarded { .. } => by_address,
        Decided::ReversePath(_) | Decided::Martian(Martian::OwnSource { .. }) if is_reply => {
            vec![Source, Tracking, Custody]
        }
        Decided::Martian(Martian::OwnSource { .. }) if is_hairpin => vec![Destination, Source, Custody],
        Decided::Switched(switched) if is_hairpin && switched.how == Switching::NoHairpin => {
            vec![Destination]
        }
        Decided::ReversePath(_) | Decided::Martian(Martian::OwnSource { .. }) => vec![Source, Custody],
        Decided::Device(device) if matches!(device.state, DeviceState::OtherHost(_)) => {
            vec![Frame, Custody, Header]
        }
        Decided::Switched(switched)
            if matches!(
                switched.how,
                Switching::NoSuchMac | Switching::NoHairpin | Switching::NoFlood(_)
            ) =>
        {
            vec![Frame]
        }
        Decided::Left(_) if is_reply => vec![Tracking, Source, Destination, Custody],
        Decided::Left(left) => {
            let has_own_source = left.tuple.source.ip() == history.tuple.source.ip()
                && !left.link.addresses.iter().any(|subnet| subnet.contains(&left.tuple.source.ip()));
            let has_served = memory
                .answered
                .iter()
                .any(|(_, at, device)| *device == Some(left.link.index) && at > history.started);
            let maybe = [
                (Tracking, is_untranslated(trail, history) || has_own_source),
                (Ttl, left.next_hop.is_some()),
                // Overlays and trunk interfaces set their neighbours by hand.
                (
                    Frame,
                    !left.link.is_tunnel()
                        && !left.link.shares_a_device()
                        && !has_served
                        && !is_untranslated(trail, history),
                ),
            ];
            maybe
                .into_iter()
                .filter(|(_, holds)| *holds)
                .map(|(aspect, _)| aspect)
                .chain([Destination, Source, Custody, Header])
                .collect()
        }
        Decided::Looped(_) => vec![Custody],
        Decided::Dropped(packet) if packet.tuple.destination.ip().is_multicast() => vec![Destination],
        Decided::Dropped(_) | Decided::Vanished => vec![Custody, Header],
        _ if trail.end == End::Unknown => vec![Custody],
        _ => vec![],
    }
}

fn is_untranslated(trail: &Observation, history: &History) -> bool {
    let is_dnat = |decision: &Decision| match &decision.what {
        Decided::Conntrack(tracked) => tracked.entry.dnat().is_some(),
        Decided::Entered(..) => true,
        other => other.new_destination().is_some(),
    };
    history.target.cluster_ip
        && history.tuple.destination == history.target.address
        && !trail.decisions.iter().any(is_dnat)
}

/// The aspects that this decision sets in an unusual way.
fn spoilt_by(index: usize, decisions: &[Decision], history: &History) -> &'static [Aspect] {
    let (decision, later) = (&decisions[index], &decisions[index + 1..]);
    let only_if = |holds: bool, aspects: &'static [Aspect]| if holds { aspects } else { &[] };
    match &decision.what {
        Decided::Rule(rule) if rule.base.is_dormant => {
            let is_translated = |other: &Decision| matches!(&other.what, Decided::Rule(other) if other.base.hook == rule.base.hook && matches!(other.effect, RuleEffect::Dnat { .. } | RuleEffect::Snat { .. }));
            let is_balanced = |other: &Decision| {
                matches!(other.what, Decided::Balanced(..)) || other.what.new_destination().is_some()
            };
            let mut here = decisions.iter().filter(|other| other.namespace == decision.namespace);
            let aspect: &[Aspect] = if rule.base.hook.is_entrance() { &[Destination] } else { &[Source] };
            only_if(!here.any(|other| is_translated(other) || is_balanced(other)), aspect)
        }
        Decided::Rule(rule) => spoilt_by_rule(rule, history),
        Decided::Sent(sent) if sent.ttl < LEAST_USUAL_TTL && sent.ttl_from != TtlSource::Unknown => &[Ttl],
        Decided::Sent(sent) => {
            let asked = decisions[..index].iter().rev().find_map(|earlier| {
                if let Decided::Listener(listener) = &earlier.what {
                    Some(listener.tuple.destination)
                } else {
                    None
                }
            });
            only_if(asked.is_some_and(|asked| asked != sent.tuple.source), &[Source])
        }
        Decided::Conntrack(tracked) => only_if(tracked.has_expired(), &[Tracking]),
        Decided::Bypass(_) => &[Tracking],
        Decided::Route(routing) if routing.is_local() => only_if(
            !routing.is_owned || (decision.leg, decision.zone) == (Leg::Reply, Zone::Server),
            &[Destination],
        ),
        Decided::Route(routing) if routing.is_to_loopback => &[Destination],
        Decided::Route(routing) => {
            let gave_it = routing.route.as_ref().and_then(|route| route.options.source)
                == Some(history.tuple.source.ip());
            let is_tunnelled = later.iter().any(|next| {
                next.namespace == decision.namespace
                    && matches!(&next.what, Decided::Left(left) if left.link.is_tunnel())
            });
            only_if(
                is_first_route(index, decisions)
                    && decision.zone != Zone::Node
                    && routing.borrows_source
                    && gave_it
                    && !is_tunnelled,
                &[Source],
            )
        }
        Decided::NextHop(hop) => {
            let pinned = hop.entry.as_ref().and_then(|entry| entry.pinned());
            let was_rewritten = later.iter().filter_map(refused_frame).any(|(_, mac)| Some(mac) != pinned);
            only_if(hop.link.flags.no_arp || (pinned.is_some() && !was_rewritten), &[Frame])
        }
        Decided::Switched(switched) => only_if(
            matches!(switched.how, Switching::Forwards { is_static: true } | Switching::Keeps),
            &[Frame],
        ),
        Decided::Queue(queue) => only_if(queue.holds_back(), &[Custody]),
        // Which packets a filter takes is not worked out, so this one must have been seen to go astray.
        Decided::Program(program) => {
            let went_astray = later.iter().any(|next| {
                matches!(
                    next.what,
                    Decided::Unseen(_) | Decided::Vanished | Decided::Dropped(_) | Decided::Looped(_)
                ) || (next.namespace == decision.namespace
                    && refused_frame(next).is_some_and(|(link, _)| link.name != program.device))
            });
            only_if(went_astray && redirects(decision), &[Custody])
        }
        _ => &[],
    }
}

fn spoilt_by_rule(rule: &RuleAct, history: &History) -> &'static [Aspect] {
    let hides_dnat = rule.hides.as_ref().is_some_and(|(_, hidden)| matches!(hidden.action, Action::Dnat(_)));
    match rule.effect {
        _ if rule.is_kube_proxys() && matches!(rule.effect, RuleEffect::Dnat { .. }) => &[],
        RuleEffect::Dnat { from, to }
            if hides_dnat
                || to.ip().is_multicast()
                || history.target.is_metadata()
                || from.ip() == to.ip() =>
        {
            &[Destination]
        }
        RuleEffect::Accept if hides_dnat => &[Destination],
        RuleEffect::Snat { is_own: false, .. } => &[Source],
        RuleEffect::Act(Act::Notrack | Act::Zone(None | Some(1..))) => &[Tracking],
        RuleEffect::Act(Act::Ttl(None | Some(..LEAST_USUAL_TTL))) => &[Ttl],
        RuleEffect::Act(Act::Address { source: true, .. } | Act::Port { source: true, .. }) => {
            &[Source, Tracking]
        }
        RuleEffect::Act(Act::Address { .. } | Act::Port { .. }) => &[Destination, Tracking],
        RuleEffect::Act(Act::Field) => &[Header],
        RuleEffect::Act(Act::Forward) => &[Custody],
        _ => &[],
    }
}
