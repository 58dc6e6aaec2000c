//! What earlier connections showed, for the rules that need more than one.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use probe_model::{
    digest::Precedent,
    event::{Fate, Namespace},
    lookup::Counters,
    time::Time,
};

use crate::{history::History, recent::Recent};

const MAX_SAMPLES: usize = 16;
const KEPT_FOR: Duration = Duration::from_secs(3600);

const LOSSES_KEPT_FOR: Duration = Duration::from_secs(600);

pub type ClientKey = (Namespace, IpAddr);

pub fn client_key(history: &History) -> ClientKey {
    (history.place().namespace, history.tuple.source.ip())
}

#[derive(Default)]
pub struct Memory {
    /// By target and endpoint: when it last answered, and by which device the request had left.
    pub answered: Recent<(SocketAddr, SocketAddr), Option<u32>>,
    /// By target and endpoint: since when it has been silent.
    pub failing: Recent<(SocketAddr, SocketAddr), Time>,
    /// The endpoints that have left a request of the host's own unanswered.
    pub host_unanswered: Recent<SocketAddr>,
    /// By client and target: how many single losses have been made up for of late.
    pub lone_losses: Recent<(ClientKey, SocketAddr), u8>,
    /// By whether it is IPv4: something beyond an uplink answered a pod's own address.
    pub pods_are_routed: [bool; 2],
    pub hops: Recent<ClientKey, u8>,
    pub lost_imds_reply: Recent<ClientKey>,
    /// IMDS answered a request of theirs that had no token with 200.
    pub served_without_token: Recent<ClientKey>,
    /// By its source: the latest DNS query to another address than a target's that failed.
    pub onward_failures: Recent<IpAddr, (SocketAddr, Fate)>,
    pub imds_success: Recent<(ClientKey, Option<String>)>,
    /// By namespace and target: when a request last went there without being redirected.
    pub direct_request: Recent<(Namespace, SocketAddr)>,
    /// A metadata service that has no tokens answered.
    pub foreign_metadata: bool,
    counters: VecDeque<(Time, Counters)>,
}

impl Memory {
    pub fn sample(&mut self, now: Time, counters: Counters) {
        // In a burst of look-ups the older samples are the useful ones.
        if self.counters.back().is_some_and(|(at, _)| now.since(*at) < Duration::from_secs(1)) {
            return;
        }
        if self.counters.len() >= MAX_SAMPLES {
            self.counters.pop_front();
        }
        self.counters.push_back((now, counters));
    }

    pub fn note_silence(&mut self, history: &History, now: Time) {
        let key = (history.target.address, history.endpoint());
        if self.answered.get(&key).is_none_or(|(at, _)| at < history.started) {
            let since =
                self.failing.get(&key).map_or(history.started, |(_, since)| history.started.min(*since));
            self.failing.insert(key, now, since);
        }
        if history.place().is_node() {
            self.host_unanswered.insert(key.1, now, ());
        }
    }

    /// A recording may give it late, or twice.
    pub fn learn(&mut self, precedent: &Precedent, at: Time) {
        match *precedent {
            Precedent::EndpointAnswered { target, endpoint, device } => {
                self.note_endpoint_alive((target, endpoint), at, device)
            }
            Precedent::HostAnswered { endpoint } => {
                if self.host_unanswered.get(&endpoint).is_some_and(|(silent, _)| silent <= at) {
                    self.host_unanswered.remove(&endpoint);
                }
            }
            Precedent::PodsAreRouted { is_ipv4 } => self.pods_are_routed[usize::from(is_ipv4)] = true,
            Precedent::OnwardFailure { source, destination, fate } => {
                self.onward_failures.insert(source, at, (destination, fate))
            }
            Precedent::Hops { namespace, ip, hops } => self.hops.insert((namespace, ip), at, hops),
            Precedent::ImdsAnswered { namespace, ip, ref process } => {
                self.imds_success.insert(((namespace, ip), process.clone()), at, ())
            }
            Precedent::ServedWithoutToken { namespace, ip } => {
                self.served_without_token.insert((namespace, ip), at, ())
            }
            Precedent::SentDirectly { namespace, target } => {
                self.direct_request.insert((namespace, target), at, ())
            }
            Precedent::Worked(_) => {}
        }
    }

    fn note_endpoint_alive(&mut self, key: (SocketAddr, SocketAddr), at: Time, device: Option<u32>) {
        let known = self.answered.get(&key).map(|(last, device)| (last, *device));
        if known.is_none_or(|(last, _)| last < at) {
            self.answered.insert(key, at, device.or(known.and_then(|(_, device)| device)));
        }
        if self.failing.get(&key).is_some_and(|(_, since)| *since < at) {
            self.failing.remove(&key);
        }
    }

    /// Counts a loss that the next packet made up for, and says whether such losses have become a habit.
    pub fn note_lone_loss(&mut self, history: &History, now: Time) -> bool {
        const HABIT: u8 = 3;
        let key = (client_key(history), history.target.address);
        let count =
            self.lone_losses.within(&key, now, LOSSES_KEPT_FOR).map_or(1, |count| count.saturating_add(1));
        self.lone_losses.insert(key, now, count);
        count >= HABIT
    }

    /// The node's counters as they stood before `time`.
    pub fn counters_before(&self, time: Time) -> Option<&Counters> {
        // A sample is read a little later than the engine's time says. The first precedes every flow.
        const MARGIN: Duration = Duration::from_millis(500);
        self.counters
            .iter()
            .rfind(|(at, _)| *at + MARGIN <= time)
            .or(self.counters.front())
            .map(|(_, counters)| counters)
    }

    pub fn forget(&mut self, namespace: Namespace) {
        self.served_without_token.forget(|(place, _)| *place == namespace);
        self.hops.forget(|(place, _)| *place == namespace);
        self.lost_imds_reply.forget(|(place, _)| *place == namespace);
    }

    pub fn expire(&mut self, now: Time) {
        self.answered.expire(now, KEPT_FOR);
        self.failing.expire(now, LOSSES_KEPT_FOR);
        self.host_unanswered.expire(now, LOSSES_KEPT_FOR);
        self.lone_losses.expire(now, LOSSES_KEPT_FOR);
        self.served_without_token.expire(now, KEPT_FOR);
        self.onward_failures.expire(now, LOSSES_KEPT_FOR);
        self.hops.expire(now, KEPT_FOR);
        self.lost_imds_reply.expire(now, KEPT_FOR);
        self.imds_success.expire(now, KEPT_FOR);
        self.direct_request.expire(now, KEPT_FOR);
    }
}
