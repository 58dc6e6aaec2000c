//! Observes: rebuilds each decision that the kernel made for a request and its reply. It knows nothing of causes.
//!
//! A model of the kernel takes the packet from its socket through each namespace, reading the node's state as it
//! goes. Every step is checked against what the hooks showed. Where the two disagree the packet is right: the
//! model notes that something unseen acted, and goes on from where the packet was seen next.
//!
//! A step of a remedy is rehearsed by the same walk, over the changed state and with no packet to follow.

mod bridge;
mod conntrack;
pub mod fib;
mod ip;
mod link;
mod marks;
mod nat;
mod neighbour;
mod netfilter;
mod programs;
mod sightings;
mod socket;
pub mod stage;
mod state;
pub mod verdict;

use std::{collections::HashMap, net::IpAddr};

use probe_model::{
    dataplane::Dataplane,
    event::{Namespace, Packet, Protocol, Tracking, Tuple},
    lookup::{Lookup, PodBehind, PodsAt, RulesFor},
    network::{Link, Mac, Network},
    node::{Exit, Place},
    path::Zone,
    step::Change,
    time::Time,
    trail::{Decided, Decision, Leg},
};
use probe_netfilter::chains::Discovery;

use self::{conntrack::Tracker, sightings::Sightings, stage::Stage, state::State};
use crate::{
    facts::{Facts, Pending},
    history::{History, Symptom},
};

/// More devices than any packet crosses on one node.
const MAX_HOPS: usize = 48;
const USUAL_TTL: u8 = 64;

/// A failed request, and what is known of its node.
#[derive(Clone, Copy)]
pub struct Evidence<'a> {
    pub history: &'a History,
    pub symptom: &'a Symptom,
    pub node: Namespace,
    pub exits: &'a [Exit],
    pub dataplane: Option<Dataplane>,
    pub facts: &'a Facts,
    /// Only answers from this time on count.
    pub since: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    /// At the decision with this index.
    Stopped(usize),
    /// The last decision sent it out of the node, and nothing came back in.
    Left,
    /// The server has it, and was not seen to answer.
    Unanswered,
    /// The hooks would have shown it go on, and did not.
    Vanished,
    /// The reply got to the client, or left for a far one.
    Answered,
    /// The model could not follow it any further.
    Unknown,
}

pub struct Observation {
    pub decisions: Vec<Decision>,
    pub end: End,
    /// The kernel reported the drop at which it ends.
    pub is_witnessed: bool,
    /// The look-ups that failed, and why.
    pub unread: Vec<(Lookup, String)>,
    /// Some of the state was never recorded.
    pub has_gaps: bool,
    /// The other pods that it came to, with their names.
    pub pods: Vec<Place>,
    /// The packet at each netfilter hook.
    pub subjects: Vec<RulesFor>,
}

/// The packet as it is at the present step.
#[derive(Clone)]
struct PacketState {
    leg: Leg,
    discovery: Option<Discovery>,
    tuple: Tuple,
    ttl: u8,
    mark: Option<u32>,
    tracking: Tracking,
    /// Whom its frame is for, and the MAC if that is known.
    next_hop: IpAddr,
    mac: Option<Mac>,
    /// The bridge port that it came in by, while it stays on that bridge.
    from_port: Option<u32>,
    /// IPVS has taken it, so it skips the forward hook.
    is_balanced: bool,
    /// The eBPF programs that it has met since it was last seen, if those may have redirected it.
    met: Option<programs::Met>,
}

/// The next step, in the walker's namespace.
#[derive(Clone, Copy)]
enum Next {
    Send,
    Transmit(u32),
    /// The rest of a transmission, from where the hook shows it.
    Queue(u32),
    Receive(u32),
}

enum Halt {
    End(End),
    /// The model and the packet have parted, or the state is not known.
    Lost,
}

type Step<T = ()> = Result<T, Halt>;

/// What the hooks show when a decision stops a packet.
#[derive(Clone, Copy)]
enum Signature {
    /// A drop at one of these stages.
    Drop(&'static [Stage]),
    /// The same, or nothing at all.
    DropOrNothing(&'static [Stage]),
}

struct Walker<'a> {
    history: &'a History,
    symptom: &'a Symptom,
    node: Namespace,
    exits: &'a [Exit],
    dataplane: Option<Dataplane>,
    state: &'a State<'a>,
    seen: Sightings<'a>,
    namespace: Namespace,
    packet: PacketState,
    trackers: HashMap<Namespace, Tracker>,
    markings: Vec<marks::Marking>,
    pods: Vec<&'a Place>,
    visited: Vec<(Namespace, u32, Leg, Tuple)>,
    decisions: Vec<Decision>,
    is_witnessed: bool,
}

/// What happened to the request.
pub fn observe(evidence: Evidence) -> Result<Observation, Pending> {
    walk(evidence, None)
}

/// What would happen to a request like it after `changes`.
pub fn rehearse(evidence: Evidence, changes: &[(Namespace, Change)]) -> Result<Observation, Pending> {
    walk(evidence, Some(changes))
}

fn walk(evidence: Evidence, changes: Option<&[(Namespace, Change)]>) -> Result<Observation, Pending> {
    let Evidence { history, symptom, node, exits, dataplane, .. } = evidence;
    let state = State::new(evidence, changes.unwrap_or_default());
    let seen = if changes.is_some() { Sightings::none(history) } else { Sightings::of(history, symptom) };
    let tuple = seen.request_tuple();
    let mut walker = Walker {
        history,
        symptom,
        node,
        exits,
        dataplane,
        state: &state,
        seen,
        namespace: history.place().namespace,
        packet: PacketState::new(Leg::Request, tuple),
        trackers: HashMap::new(),
        markings: Vec::new(),
        pods: Vec::new(),
        visited: Vec::new(),
        decisions: Vec::new(),
        is_witnessed: false,
    };
    let end = walker.round_trip();
    let Walker { mut decisions, is_witnessed, pods, .. } = walker;
    let server = decisions
        .iter()
        .rfind(|decision| matches!(decision.what, Decided::Listener(_)) && decision.leg == Leg::Request)
        .map(|decision| decision.namespace);
    for decision in decisions
        .iter_mut()
        .filter(|decision| decision.zone == Zone::OtherPod && Some(decision.namespace) == server)
    {
        decision.zone = Zone::Server;
    }
    let pods = pods.into_iter().cloned().collect();
    Ok(Observation {
        subjects: state.subjects.take(),
        decisions,
        end,
        is_witnessed,
        pods,
        has_gaps: state.has_gaps.get(),
        unread: state.finish()?,
    })
}

impl PacketState {
    fn new(leg: Leg, tuple: Tuple) -> Self {
        Self {
            leg,
            discovery: None,
            tuple,
            ttl: USUAL_TTL,
            mark: Some(0),
            tracking: Tracking::Unknown,
            next_hop: tuple.destination.ip(),
            mac: None,
            from_port: None,
            is_balanced: false,
            met: None,
        }
    }

    fn source(&self) -> IpAddr {
        self.tuple.source.ip()
    }

    fn destination(&self) -> IpAddr {
        self.tuple.destination.ip()
    }

    fn is_ipv4(&self) -> bool {
        self.tuple.destination.is_ipv4()
    }
}

impl<'a> Walker<'a> {
    fn round_trip(&mut self) -> End {
        let start = if self.history.has_far_client() { self.arrive(None) } else { Some(Next::Send) };
        let end = self.travel(start);
        let asked = self.decisions.len();
        let left_by = match self.decisions.last().map(|decision| &decision.what) {
            Some(Decided::Left(left)) => Some(left.link.index),
            _ => None,
        };
        let is_answered = self.seen.turn_to_reply();
        let (asked_end, is_imagined) = (end, self.seen.is_blind());
        let end = match end {
            End::Stopped(_) => return end,
            End::Unanswered if is_answered || self.seen.may_be_silent() => self.reply(|_| Some(Next::Send)),
            _ if is_answered || (end == End::Left && is_imagined) => {
                self.reply(|walker| walker.arrive(left_by))
            }
            _ => return self.at_the_drop().unwrap_or(end),
        };
        match end {
            End::Stopped(_) => end,
            _ if let Some(end) = self.at_the_drop() => end,
            End::Left if self.history.has_far_client() => End::Answered,
            _ if is_answered || self.seen.is_rehearsal() => end,
            // Nothing shows that there ever was a reply.
            _ => {
                self.decisions.truncate(asked);
                asked_end
            }
        }
    }

    fn reply(&mut self, start: impl FnOnce(&mut Self) -> Option<Next>) -> End {
        self.packet = PacketState::new(Leg::Reply, self.packet.tuple.reversed());
        let start = start(self);
        self.travel(start)
    }

    fn travel(&mut self, start: Option<Next>) -> End {
        let mut next = start;
        for _ in 0..MAX_HOPS {
            let step = match next {
                Some(Next::Send) => self.send(),
                Some(Next::Transmit(device)) => self.link(device).and_then(|link| self.transmit(link)),
                Some(Next::Queue(device)) => self.link(device).and_then(|link| self.hand_over(link)),
                Some(Next::Receive(device)) => self.link(device).and_then(|link| self.receive(link)),
                None => Err(Halt::Lost),
            };
            let step = match step {
                Err(Halt::Lost) => self.resume().unwrap_or(Err(Halt::End(End::Unknown))),
                step => step,
            };
            next = match step {
                Ok(next) => Some(next),
                Err(Halt::End(end)) => return end,
                Err(Halt::Lost) => None,
            };
        }
        End::Unknown
    }

    fn note(&mut self, what: Decided) {
        let zone = match self.history.zone(self.namespace, self.node) {
            Zone::OtherPod
                if self.pods.iter().any(|pod| {
                    pod.namespace == self.namespace && pod.addresses.contains(&self.history.endpoint().ip())
                }) =>
            {
                Zone::Server
            }
            zone => zone,
        };
        self.decisions.push(Decision { namespace: self.namespace, zone, leg: self.packet.leg, what });
    }

    fn end_with(&mut self, what: Decided) -> Halt {
        self.note(what);
        Halt::End(End::Stopped(self.decisions.len() - 1))
    }

    /// Whether the packet bears out a decision that would stop it here.
    fn believes(&self, signature: Signature) -> bool {
        let (Signature::Drop(stages) | Signature::DropOrNothing(stages)) = signature;
        self.packet.discovery.is_some()
            || self.dropped_at(stages).is_some()
            || self.seen.allows_a_stop(matches!(signature, Signature::DropOrNothing(_)))
    }

    /// The state says that `what` stops the packet. It does, unless the packet was seen to do otherwise.
    fn stop(&mut self, what: Decided, signature: Signature) -> Halt {
        let (Signature::Drop(stages) | Signature::DropOrNothing(stages)) = signature;
        if !self.believes(signature) {
            return Halt::Lost;
        }
        self.is_witnessed |= self.dropped_at(stages).is_some();
        self.end_with(what)
    }

    /// The packet, if the kernel dropped it in this namespace, at a place that fits one of `stages`.
    fn dropped_at(&self, stages: &[Stage]) -> Option<&'a Packet> {
        let at = self
            .seen
            .dropped()
            .filter(|at| at.namespace == self.namespace && self.packet.discovery.is_none())?;
        let site = at.packet.drop_site()?;
        stages.iter().any(|stage| stage.fits(site)).then_some(&at.packet)
    }

    fn network(&self) -> Step<&'a Network> {
        self.state.network(self.namespace).ok_or(Halt::Lost)
    }

    fn link(&self, device: u32) -> Step<&'a Link> {
        self.network()?.link(device).ok_or(Halt::Lost)
    }

    fn sysctl(&self, key: &str) -> Option<i64> {
        self.state.sysctl(self.namespace, key)
    }

    /// A setting of IPv4 as `link` has it and as `all` has it, with their keys, the larger first.
    fn device_settings(&self, link: &Link, name: &str) -> Vec<(String, i64)> {
        let keys = [link.name.as_str(), "all"].map(|scope| format!("net/ipv4/conf/{scope}/{name}"));
        let mut values: Vec<_> =
            keys.into_iter().filter_map(|key| self.sysctl(&key).map(|value| (key, value))).collect();
        values.sort_by_key(|(_, value)| -value);
        values
    }

    /// The value in force, which is the larger of those two.
    fn device_setting(&self, link: &Link, name: &str) -> i64 {
        self.device_settings(link, name).first().map_or(0, |(_, value)| *value)
    }

    /// Each pair of devices that is known to join two namespaces.
    fn attachments(&self) -> impl Iterator<Item = &'a probe_model::node::Attachment> {
        [self.history.place().as_ref()]
            .into_iter()
            .chain(self.pods.iter().copied())
            .flat_map(|place| &place.attachments)
    }

    /// The namespace and the device at the other end of `link`.
    fn peer_of(&mut self, link: &Link) -> Option<(Namespace, u32)> {
        let here = (self.namespace, link.index);
        let known = |walker: &Self| {
            walker.attachments().find_map(|veth| {
                let (inner, outer) = ((veth.namespace, veth.device), (veth.parent, veth.parent_device));
                if here == inner { Some(outer) } else { (here == outer && !veth.shared).then_some(inner) }
            })
        };
        if link.peer_namespace.is_none()
            && link.is_pair()
            && let Some(peer) = link.peer
        {
            return Some((self.namespace, peer));
        }
        if known(self).is_none() && self.namespace == self.node && link.is_pair() {
            self.pods_at(self.packet.next_hop);
            if known(self).is_none() {
                self.pods.extend(self.state.get(PodBehind { device: link.index }));
            }
        }
        known(self).or_else(|| self.further_pair(link))
    }

    /// A pod may have a second pair to the node, as one for IPv4 beside its IPv6 one.
    fn further_pair(&self, link: &Link) -> Option<(Namespace, u32)> {
        let pod = self.history.place().attachments.last()?.namespace;
        let other = if self.namespace == pod {
            self.node
        } else {
            Some(pod).filter(|_| self.namespace == self.node)?
        };
        let peer = self.state.network(other)?.link(link.peer.filter(|_| link.is_pair())?)?;
        let outer = if other == self.node { peer } else { link };
        let first =
            self.state.network(self.node)?.link(self.history.place().attachments.last()?.parent_device)?;
        (peer.peer == Some(link.index) && outer.peer_namespace == first.peer_namespace)
            .then_some((other, peer.index))
    }

    /// The devices of this namespace that lead to a pod with `address`. `None` if that is not known.
    fn pods_at(&mut self, address: IpAddr) -> Option<Vec<u32>> {
        let own = self.history.place().attachments.iter().find(|veth| veth.parent == self.namespace);
        if let Some(veth) = own.filter(|_| address == self.history.source_on_entering(self.namespace)) {
            return Some(vec![veth.parent_device]);
        }
        if self.network().is_ok_and(|network| network.owner_of(address).is_some()) {
            return Some(Vec::new());
        }
        let pods =
            if self.namespace == self.node { self.state.get(PodsAt { address })?.as_slice() } else { &[] };
        self.pods.extend(pods);
        Some(
            pods.iter()
                .flat_map(|pod| &pod.attachments)
                .filter(|veth| !veth.shared)
                .map(|veth| veth.parent_device)
                .collect(),
        )
    }

    fn is_tcp(&self) -> bool {
        self.history.protocol == Protocol::Tcp
    }
}
