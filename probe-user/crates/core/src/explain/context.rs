//! Picks the ordinary decisions that a reader needs beside the culprit.

use probe_model::{
    network::{Link, Mac},
    path::Zone,
    trail::{Decided, Decision, DeviceState, Leg, ListenerState, RuleEffect},
};
use probe_netfilter::chains::Act;

pub fn is_first_route(index: usize, decisions: &[Decision]) -> bool {
    decisions[..index].iter().all(|earlier| matches!(earlier.what, Decided::Translated(_)))
}

/// The device that refused a frame, and the MAC that the frame was addressed to.
pub fn refused_frame(decision: &Decision) -> Option<(&Link, Mac)> {
    let Decided::Device(device) = &decision.what else { return None };
    if let DeviceState::OtherHost(mac) = device.state { Some((&device.link, mac)) } else { None }
}

pub fn redirects(decision: &Decision) -> bool {
    match &decision.what {
        Decided::Program(program) => program.filters.iter().any(|filter| filter.redirects),
        Decided::Rule(rule) => rule.effect == RuleEffect::Act(Act::Forward),
        _ => false,
    }
}

/// Whether a reader needs the decision at `index` to make sense of that at `death`.
pub fn explains(index: usize, death: usize, decisions: &[Decision]) -> bool {
    let (decision, dead) = (&decisions[index], &decisions[death]);
    let is_latest = |is_like: fn(&Decided) -> bool| {
        decisions[..death].iter().rposition(|other| is_like(&other.what) && other.leg == dead.leg)
            == Some(index)
    };
    let is_route = |what: &Decided| matches!(what, Decided::Route(_));
    let is_astray = matches!(
        dead.what,
        Decided::Left(_)
            | Decided::NextHop(_)
            | Decided::Looped(_)
            | Decided::NotForwarded { .. }
            | Decided::Route(_)
            | Decided::Martian(_)
            | Decided::Switched(_)
            | Decided::Vanished
    );
    let is_refused = matches!(&dead.what, Decided::Listener(listener) if !matches!(listener.state, ListenerState::Full | ListenerState::Takes | ListenerState::Unknown));
    let tests_the_mark = |later: &Decision| match &later.what {
        Decided::Route(routing) => routing.rule.as_ref().is_some_and(|rule| rule.mark.is_some()),
        Decided::Verdict(verdict) => {
            verdict.suspects.iter().flat_map(|(_, ending)| &ending.rule).any(|rule| rule.tests_the_mark())
        }
        _ => false,
    };
    match &decision.what {
        Decided::ConnectFailed(..) => true,
        Decided::Translated(_) | Decided::Redirected(_) => decision.leg == dead.leg,
        Decided::Unseen(_) => !decisions[..index].last().is_some_and(redirects),
        Decided::Route(routing) if matches!(dead.what, Decided::Expired(_)) => {
            routing.route.as_ref().is_some_and(|route| route.options.hop_limit.is_some())
        }
        Decided::Route(routing)
            if routing.borrows_source
                && is_first_route(index, decisions)
                && matches!(dead.what, Decided::Left(_)) =>
        {
            true
        }
        Decided::Route(routing) => match &dead.what {
            Decided::Listener(_) => {
                is_refused && decision.zone == Zone::Node && is_latest(is_route) && routing.is_local()
            }
            // A pod that does not forward got what was not meant for it.
            Decided::NotForwarded { .. } => {
                matches!(dead.zone, Zone::OtherPod | Zone::Server) && is_latest(is_route)
            }
            Decided::Looped(_) => decision.leg == dead.leg && index + 16 > death,
            Decided::Device(device) => device.link.is_tunnel() && is_latest(is_route),
            Decided::Left(_)
            | Decided::NextHop(_)
            | Decided::Vanished
            | Decided::EarlyDemux(_)
            | Decided::Dropped(_) => is_latest(is_route),
            _ => false,
        },
        Decided::NextHop(_) => {
            (refused_frame(dead).is_some()
                || matches!(&dead.what, Decided::Left(left) if !left.link.is_tunnel() && dead.namespace == decision.namespace))
                && is_latest(|what| matches!(what, Decided::NextHop(_)))
        }
        Decided::Device(device) => device.state == DeviceState::NoCarrier,
        Decided::Conntrack(tracked) => !tracked.is_found || tracked.has_expired(),
        Decided::Program(_) | Decided::Ipsec(_) | Decided::Switched(_) => {
            matches!(dead.what, Decided::Vanished | Decided::Dropped(_))
                && decision.namespace == dead.namespace
        }
        Decided::Rule(rule) => match rule.effect {
            RuleEffect::Dnat { .. } => (is_astray || is_refused) && dead.leg == Leg::Request,
            RuleEffect::Snat { to, .. } => {
                // Masquerading takes the device's address, whichever source the route prefers.
                let route = decisions[..index].iter().rev().find_map(|earlier| match &earlier.what {
                    Decided::Route(routing) => routing.route.as_ref(),
                    _ => None,
                });
                let is_against_the_route =
                    route.and_then(|route| route.options.source).is_some_and(|source| source != to);
                matches!(&dead.what, Decided::Left(left) if dead.leg == Leg::Request && dead.namespace == decision.namespace
                    && (is_against_the_route || !left.link.addresses.iter().any(|own| own.addr() == to)))
            }
            RuleEffect::Accept => matches!(dead.what, Decided::Left(_)) && dead.leg == Leg::Request,
            RuleEffect::Act(Act::Mark) if rule.hides.is_some() => true,
            RuleEffect::Act(Act::Mark) => decisions[index..=death].iter().any(|later| {
                (later.namespace, later.leg) == (decision.namespace, decision.leg) && tests_the_mark(later)
            }),
            RuleEffect::Act(Act::Notrack | Act::Zone(Some(1..))) => {
                matches!(dead.what, Decided::Verdict(_)) && decision.namespace == dead.namespace
            }
            RuleEffect::Act(Act::Address { .. } | Act::Port { .. } | Act::Field | Act::Ttl(_)) => {
                matches!(dead.what, Decided::Verdict(_) | Decided::Dropped(_) | Decided::Martian(_))
            }
            _ => false,
        },
        _ => false,
    }
}
