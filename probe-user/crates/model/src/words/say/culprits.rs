//! What is said of any decision that is to blame.

use crate::{
    network::RouteKind,
    path::Zone,
    trail::{Decided, Decision, Device, DeviceState, Leg, ListenerState, Martian, RuleEffect, TtlSource},
    words::{Cause, Sentence},
};

sentences! {
    decision(decision: &Decision) => "{decision}";
    would_have_met(rule: &Sentence) => "without that rule it would have met {rule}";
    even_so(obstacle: &Decision) => "with that fixed, the packet would still not get through: {obstacle}";
    skips_netfilter(unseen: &Decision) => "it has no conntrack entry, so no NAT rule would reach it: {unseen}";

    // Summaries
    reset_after_tampering(rule: &Decision) =>
        "The connection is reset at once, and the likely reason is a netfilter rule {}.", rule.zone;
    discovery_dies(obstacle: &Decision) =>
        "The next hop's MAC cannot be resolved, because {} {} stops the ARP or ND exchange.",
        subject(obstacle), obstacle.zone;

    // Advice
    no_step_cures(cause: Cause) =>
        "{} No step is given, since this alone would not cure it: the proof says what else is in the way.",
        cause.text().fix;
}

pub fn device(device: &Device, zone: Zone) -> Sentence {
    let what = Decided::Device(Box::new(device.clone()));
    decision(&Decision { namespace: Default::default(), zone, leg: Leg::Request, what })
}

fn subject(culprit: &Decision) -> &'static str {
    match &culprit.what {
        Decided::Rule(act) if act.base.is_dormant => "a dormant NAT table",
        Decided::Rule(_) | Decided::Verdict(_) => "a netfilter rule",
        Decided::Sent(sent) if sent.ttl_from == TtlSource::Route => "a route's hop limit",
        Decided::Sent(_) | Decided::Listener(_) => "a socket",
        Decided::Conntrack(_) => "conntrack's time-out",
        Decided::NextHop(hop) if hop.link.flags.no_arp => "a device with ARP off",
        Decided::NextHop(_) => "a fixed neighbour entry",
        Decided::Unanswered(_) => "a setting of ARP or ND",
        Decided::Route(routing) if routing.kind() == Some(RouteKind::Local) => "a local route",
        Decided::Route(_) => "a route",
        Decided::Device(_) => "a device",
        Decided::Switched(_) => "a bridge",
        Decided::Queue(_) => "a queueing discipline",
        Decided::Program(program) if program.has_ebpf() => "an eBPF program",
        Decided::Program(_) => "a tc filter",
        _ => "routing",
    }
}

/// What tells this culprit from any other, and stays the same from one request to the next.
pub fn culprit_in_short(culprit: &Decision) -> Sentence {
    Sentence(match &culprit.what {
        Decided::Rule(act) => super::rule_at(&act.base, &act.rule).0,
        Decided::Sent(sent) if culprit.leg == Leg::Reply && sent.ttl >= 32 => {
            format!("source {}", sent.tuple.source.ip())
        }
        Decided::Sent(sent) => format!("TTL {}", sent.ttl),
        Decided::Conntrack(tracked) => {
            tracked.timeout.as_ref().map(|(key, _)| crate::host::sysctl_name(key)).unwrap_or_default()
        }
        Decided::NextHop(hop) => format!("{} dev {}", hop.address, hop.link.name),
        Decided::Device(device) => device.link.name.clone(),
        Decided::Switched(switched) => switched.port.as_ref().unwrap_or(&switched.bridge).name.clone(),
        Decided::Queue(queue) => queue.device.clone(),
        Decided::Program(program) => program.device.clone(),
        Decided::Entered(_, device) => device.clone(),
        Decided::Listener(listener) => listener.tuple.destination.ip().to_string(),
        Decided::Martian(
            Martian::Loopback { address, .. }
            | Martian::OwnSource { address, .. }
            | Martian::LinkLocalSource(address),
        ) => address.to_string(),
        Decided::Martian(Martian::LocalWayBack { back, .. }) => back.destination.to_string(),
        Decided::Route(routing) => routing.destination.to_string(),
        Decided::EarlyDemux(key) => crate::host::sysctl_name(key),
        other => other.kind().to_owned(),
    })
}

/// With `is_seen`, the packet was seen to die of it.
pub fn broken_by(culprit: &Decision, is_seen: bool) -> Sentence {
    let (subject, place, noun) = (subject(culprit), culprit.zone, culprit.leg.noun());
    let effect = match &culprit.what {
        _ if !is_seen => {
            return Sentence(format!("Nothing comes back, and the likely reason is {subject} {place}."));
        }
        Decided::Martian(Martian::Loopback { .. }) => {
            "refuses a packet with a loopback address that comes from outside".to_owned()
        }
        Decided::Martian(Martian::LinkLocalSource(address)) if address.is_unspecified() => {
            "refuses a packet without a source".to_owned()
        }
        Decided::Martian(Martian::LinkLocalSource(_)) => {
            "refuses to forward a packet with a link-local source".to_owned()
        }
        Decided::Martian(Martian::LocalWayBack { .. }) => {
            format!("takes the {noun}'s source for a local address")
        }
        Decided::Route(routing) if routing.is_local() || routing.is_to_loopback => {
            format!("keeps the {noun} from leaving")
        }
        Decided::Route(_) => format!("gives the {noun} a source that its reply does not find"),
        Decided::Device(device) if matches!(device.state, DeviceState::SharesMac(_)) => {
            "shares its MAC with another".to_owned()
        }
        Decided::Device(device) if matches!(device.state, DeviceState::Tentative(_)) => {
            "cannot use its IPv6 address".to_owned()
        }
        Decided::Device(device) if matches!(device.state, DeviceState::NoLocalRoute(_)) => {
            "has an address without a local route".to_owned()
        }
        Decided::Device(device) if matches!(device.state, DeviceState::Covered(_)) => {
            "loses its frames to a macvlan".to_owned()
        }
        Decided::Device(device) if device.state == DeviceState::Ipv6Off => "has IPv6 turned off".to_owned(),
        Decided::Device(device) if matches!(device.state, DeviceState::InBridge(..)) => {
            "is in a bridge that its route does not use".to_owned()
        }
        Decided::Martian(_) => {
            "refuses a packet that comes from outside with one of its own addresses".to_owned()
        }
        Decided::EarlyDemux(_) => {
            "refuses to forward the reply, which early demux has given a socket".to_owned()
        }
        Decided::Device(device) if device.state == DeviceState::Down => "is down".to_owned(),
        Decided::Device(device) if device.state == DeviceState::NoCarrier => "has no carrier".to_owned(),
        Decided::Sent(sent) if sent.ttl < 32 => format!("gives the {noun} too low a TTL"),
        Decided::Sent(_) => "answers from another address than the one that was asked".to_owned(),
        Decided::Conntrack(_) => "ends the flow's entry before its reply comes".to_owned(),
        Decided::Rule(act) if act.base.is_dormant => format!("leaves the {noun} untranslated"),
        Decided::Rule(_) => format!("changes the {noun} so that the exchange fails"),
        Decided::NextHop(_) => format!("sends the {noun} to the wrong MAC"),
        Decided::Program(_) => format!("sends the {noun} to another device"),
        _ => format!("stops the {noun}"),
    };
    Sentence(format!("{} {place} {effect}.", super::capitalised(subject)))
}

pub fn undo(culprit: &Decision, is_seen: bool) -> Sentence {
    let advice = match &culprit.what {
        Decided::Rule(act) if matches!(act.effect, RuleEffect::Snat { .. }) => {
            "Make that rule give an address that leads back here, in whatever wrote it."
        }
        Decided::Rule(act) if act.base.is_dormant => {
            "If that table is meant to work, take its flag `dormant` off, and find out what set it."
        }
        Decided::Rule(_) => {
            "If that rule is not meant for this traffic, narrow it or remove it in whatever wrote it."
        }
        Decided::Sent(sent) if sent.ttl < 32 => {
            "Raise the TTL where it is set. Each namespace and each router on the way takes one off."
        }
        Decided::Sent(_) => {
            "Bind the server to the address that clients ask, or make it answer from there (IP_PKTINFO). One that is bound \
             to all addresses answers from whichever its route back gives."
        }
        Decided::Conntrack(_) => "Raise that time-out, and find out what lowered it.",
        Decided::NextHop(hop) if hop.link.flags.no_arp => {
            "Turn ARP on for that device, unless something else is meant to set its neighbours."
        }
        Decided::NextHop(_) => {
            "Compare that MAC with the next hop's real one. Correct the entry, or delete it so that the kernel asks."
        }
        Decided::Martian(Martian::Loopback { address, .. }) if address.is_ipv6() => {
            "Send it to a real address of the node instead, and have the server listen there."
        }
        Decided::Martian(Martian::Loopback { .. }) => {
            "Send it to a real address of the node instead, and have the server listen there. Turning route_localnet on \
             would also work, and would open every service on the loopback addresses to the neighbours."
        }
        Decided::Martian(Martian::LinkLocalSource(address)) if address.is_unspecified() => {
            "Give the sender an address of global scope; for a pod, recreate it."
        }
        Decided::Martian(Martian::LinkLocalSource(_)) => {
            "Give the sender its IPv6 address back; for a pod, recreate it."
        }
        Decided::Martian(Martian::LocalWayBack { by_mark: Some(_), .. }) => {
            "Turn src_valid_mark off there, or keep that policy rule from matching on the way back. A new namespace \
             inherits the setting from the node, where a VPN may have turned it on."
        }
        Decided::Martian(Martian::LocalWayBack { .. }) => {
            "Narrow that local route, so that it leaves out the sender."
        }
        Decided::Route(routing) if routing.is_to_loopback => {
            "Point that route at the device that leads to the destination."
        }
        Decided::Route(routing) if routing.kind() == Some(RouteKind::Broadcast) => {
            "Correct the prefix of the address that made that route, or remove the route."
        }
        Decided::Route(routing) if routing.is_local() && routing.is_owned => {
            "That address is the client's too. Only one of the two may have it."
        }
        Decided::Route(routing) if routing.is_local() => {
            "If nothing here is meant to serve that address, remove that route."
        }
        Decided::Route(_) => "Make that route give a source address that is routed back here.",
        Decided::Device(device) if matches!(device.state, DeviceState::SharesMac(_)) => {
            "Give that device a MAC of its own."
        }
        Decided::Device(device) if matches!(device.state, DeviceState::Tentative(_)) => {
            "Duplicate address detection has not passed. If `ip address` says dadfailed, something else on the link has that address."
        }
        Decided::Device(device) if matches!(device.state, DeviceState::NoLocalRoute(_)) => {
            "Put that route back, or for a pod recreate it. Find out what flushes the table `local`."
        }
        Decided::Device(device) if matches!(device.state, DeviceState::Covered(_)) => {
            "Give that macvlan another mode, or a device of its own."
        }
        Decided::Switched(_) => "Put that setting of the bridge back, and stop whatever changes it.",
        Decided::Unanswered(_) => "Put that setting back, and stop whatever changes it.",
        Decided::Listener(listener) if matches!(listener.state, ListenerState::ConnectedTo(_)) => {
            "A UDP server must not call `connect` on the socket that it serves on."
        }
        Decided::Device(device) if device.state == DeviceState::Ipv6Off => {
            "Undo that, and restore the addresses and routes that it lost; for a pod's, recreate the pod."
        }
        Decided::Device(device)
            if matches!(device.state, DeviceState::InBridge(..) | DeviceState::OffBridge(_)) =>
        {
            "Make the route and the bridge agree. Either the device was moved, or the route was, as when a second \
             device gets the same subnet."
        }
        Decided::Martian(_) => "Find the NAT rule or the duplicate address that gave it that source.",
        Decided::EarlyDemux(_) => {
            "Turn early demux off on this node. That costs a little on every packet that it receives."
        }
        Decided::Device(device) if device.state == DeviceState::NoCarrier => {
            "See what is at the other end of that link: it is down or unplugged."
        }
        Decided::Device(device) if device.state == DeviceState::Down => {
            "Bring that device up, with the routes that it has lost, and stop whatever takes it down."
        }
        Decided::Queue(_) => "That queue holds packets back. Compare its rate with what is sent through it.",
        _ => Cause::PathBroken.text().fix,
    };
    Sentence(format!(
        "{advice}{}",
        if is_seen { "" } else { " If it is as it should be, the packet is lost further on." }
    ))
}
