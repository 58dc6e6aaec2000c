//! Conntrack and NAT in one namespace.

use std::net::SocketAddr;

use probe_model::{
    event::{Entry, Tracking, Tuple},
    network::Direction,
    step::Change,
    trail::{Decided, Leg, Tracked},
};
use probe_netfilter::chains::Hook;

use super::{Walker, stage::Stage};
use crate::history::Symptom;

/// The flow's entry in one namespace.
#[derive(Clone, Copy)]
pub struct Tracker {
    pub entry: Entry,
    /// The kernel showed these translations, so no rule is needed to work them out.
    pub knows_destination: bool,
    pub knows_source: bool,
    pub zone: u16,
}

/// What the chains before conntrack have said of a packet.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Template {
    #[default]
    None,
    Notrack,
    Zone(u16),
}

impl Template {
    fn zone(self) -> u16 {
        if let Self::Zone(zone) = self { zone } else { 0 }
    }
}

impl Walker<'_> {
    /// The entry that the request was seen with here.
    fn seen_entry(&self, arrived: Tuple) -> Option<Entry> {
        let dropped = if let Symptom::Dropped(at, _) = self.symptom { Some(at.as_ref()) } else { None };
        let here = self
            .history
            .requests()
            .chain(dropped)
            .filter(|at| at.namespace == self.namespace && at.packet.wrapper.is_none());
        let entries =
            here.filter_map(|at| at.packet.tracking.entry()).chain(self.history.entry_in(self.namespace));
        entries
            .filter(|entry| {
                entry.original.destination == arrived.destination
                    && entry.original.source.ip() == arrived.source.ip()
            })
            .min_by_key(|entry| entry.snat().is_none())
            .copied()
    }

    fn new_tracker(&self, arrived: Tuple, zone: u16) -> Tracker {
        let is_forgotten =
            self.state.changes(self.namespace).any(|change| matches!(change, Change::ForgetEntry));
        let fresh = Entry { original: arrived, reply: arrived.reversed(), status: 0 };
        let status = if self.seen.is_first_exchange() { 0 } else { Entry::CONFIRMED | Entry::SEEN_REPLY };
        let (entry, knows_destination, knows_source) =
            match self.seen_entry(arrived).filter(|_| !is_forgotten) {
                // A rehearsal keeps to the endpoint that failed.
                Some(seen) if self.seen.is_rehearsal() => (
                    Entry { reply: Tuple { source: seen.reply.source, ..fresh.reply }, ..fresh },
                    seen.dnat().is_some(),
                    false,
                ),
                Some(seen) => (seen, true, true),
                None => (fresh, false, false),
            };
        Tracker { entry: Entry { status, ..entry }, knows_destination, knows_source, zone }
    }

    /// Gives the packet its entry, as it arrives with these ends.
    pub(super) fn track(&mut self, arrived: Tuple, template: Template) {
        // What is dropped before the prerouting hook has not met conntrack.
        let is_early = self.seen.devices_ahead(self.namespace).is_empty()
            && self.dropped_at(&[Stage::Frame, Stage::Program(Direction::Ingress)]).is_some();
        let seen = self.seen.next_in(self.namespace).filter(|_| !is_early).map(|next| next.tracking);
        self.packet.tuple = arrived;
        self.packet.tracking = if template == Template::Notrack || seen == Some(Tracking::Untracked) {
            if self.packet.leg == Leg::Request {
                self.trackers.remove(&self.namespace);
            }
            Tracking::Untracked
        } else if self.packet.leg == Leg::Request {
            // What a namespace sends to itself comes in with the entry that it went out with.
            let own = self
                .trackers
                .get(&self.namespace)
                .filter(|own| own.entry.reply.reversed() == arrived && own.entry.original != arrived)
                .copied();
            let tracker = own.unwrap_or_else(|| self.new_tracker(arrived, template.zone()));
            self.trackers.insert(self.namespace, tracker);
            Tracking::Entry(tracker.entry)
        } else {
            let is_its = |tracker: &&Tracker| match seen {
                Some(Tracking::Absent)
                    if self.is_tcp()
                        && (tracker.entry.dnat().or(tracker.entry.snat()).is_some()
                            || self.is_seen_tracking()) =>
                {
                    false
                }
                Some(Tracking::Entry(entry)) => {
                    entry.original.destination == tracker.entry.original.destination
                }
                _ => {
                    [tracker.entry.reply, tracker.entry.original.reversed()].contains(&arrived)
                        && tracker.zone == template.zone()
                        && !self.tracked(tracker.entry, true).has_expired()
                }
            };
            match self.trackers.get(&self.namespace).filter(is_its) {
                Some(tracker) => {
                    Tracking::Entry(Entry { status: Entry::CONFIRMED | Entry::SEEN_REPLY, ..tracker.entry })
                }
                None if self.is_tcp() => Tracking::Absent,
                // To conntrack it is a new flow, which no NAT rule is meant for.
                None => Tracking::Unknown,
            }
        };
    }

    fn is_seen_tracking(&self) -> bool {
        self.trackers.get(&self.namespace).is_some_and(|tracker| tracker.knows_source)
    }

    pub(super) fn has_translated(&self) -> bool {
        self.trackers
            .get(&self.namespace)
            .is_some_and(|tracker| tracker.entry.dnat().or(tracker.entry.snat()).is_some())
    }

    /// Rewrites the packet as its entry says, where `hook` does that.
    pub(super) fn translate(&mut self, hook: Hook) {
        let Some(entry) = self.packet.tracking.entry() else { return };
        let wanted = if self.packet.leg == Leg::Reply { entry.original } else { entry.reply }.reversed();
        match hook {
            Hook::Prerouting | Hook::Output => self.packet.tuple.destination = wanted.destination,
            Hook::Postrouting | Hook::Input => self.packet.tuple.source = wanted.source,
            _ => {}
        }
    }

    /// A NAT rule has chosen this for the first packet.
    pub(super) fn set_translation(&mut self, hook: Hook, to: SocketAddr) {
        let Some(tracker) = self.trackers.get_mut(&self.namespace) else { return };
        if hook.is_entrance() {
            (tracker.entry.reply.source, tracker.knows_destination) = (to, true);
        } else {
            tracker.entry.reply.destination = to;
        }
        self.packet.tracking = Tracking::Entry(tracker.entry);
        self.translate(hook);
    }

    fn tracked(&self, entry: Entry, is_found: bool) -> Tracked {
        let names: &[&str] = match () {
            () if !self.is_tcp() => &["udp_timeout"],
            () if self.seen.is_first_exchange() => &["tcp_timeout_syn_sent"],
            () => &["tcp_timeout_established", "tcp_timeout_syn_recv"],
        };
        let keys = names.iter().map(|name| format!("net/netfilter/nf_conntrack_{name}"));
        let mut timeouts = keys.filter_map(|key| self.sysctl(&key).map(|seconds| (key, seconds)));
        let usual = timeouts.next();
        let age = match self.symptom {
            _ if self.seen.is_rehearsal() => 0,
            Symptom::Unacknowledged { idle, .. } | Symptom::Reset { idle } => idle.as_secs(),
            _ if self.seen.is_first_exchange() => self
                .history
                .replies()
                .next()
                .map_or(0, |reply| reply.at.since(self.history.started).as_secs()),
            _ => 0,
        };
        Tracked { entry, is_found, timeout: timeouts.find(|(_, seconds)| *seconds == 0).or(usual), age }
    }

    /// A namespace with no rule that needs conntrack runs none, so only an entry that is known to exist is noted.
    pub(super) fn note_tracking(&mut self) {
        let is_known = self.is_seen_tracking() || self.has_translated();
        let Some(tracker) = self.trackers.get(&self.namespace).filter(|_| is_known) else { return };
        let is_found = self.packet.tracking.entry().is_some();
        if self.packet.leg == Leg::Request || !is_found {
            self.note(Decided::Conntrack(self.tracked(tracker.entry, is_found)));
        }
    }
}
