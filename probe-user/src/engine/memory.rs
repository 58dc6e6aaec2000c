//! What earlier connections showed, for the rules that need more than one.

use std::{
    collections::VecDeque,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use super::recent::Recent;
use crate::model::{event::Namespace, lookup::Counters, story::Story, time::Time};

const MAX_SAMPLES: usize = 16;
const KEPT_FOR: Duration = Duration::from_secs(3600);

pub type ClientKey = (Namespace, IpAddr);

pub fn client_key(story: &Story) -> ClientKey {
    (story.place.namespace, story.tuple.source.ip())
}

#[derive(Default)]
pub struct Memory {
    /// By target and endpoint: when it last answered.
    pub answered: Recent<(SocketAddr, SocketAddr)>,
    /// By whether it is IPv4: something beyond an uplink answered a pod's own address.
    pub pods_are_routed: [bool; 2],
    pub hops: Recent<ClientKey, u8>,
    pub lost_imds_reply: Recent<ClientKey>,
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
        self.hops.forget(|(own, _)| *own == namespace);
        self.lost_imds_reply.forget(|(own, _)| *own == namespace);
    }

    pub fn expire(&mut self, now: Time) {
        self.answered.expire(now, KEPT_FOR);
        self.hops.expire(now, KEPT_FOR);
        self.lost_imds_reply.expire(now, KEPT_FOR);
        self.imds_success.expire(now, KEPT_FOR);
        self.direct_request.expire(now, KEPT_FOR);
    }
}
