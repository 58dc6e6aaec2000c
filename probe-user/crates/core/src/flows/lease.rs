//! Decides when the daemon turns per-packet tracing on. Each such period is a lease.

use std::{net::SocketAddr, time::Duration};

use probe_model::time::Time;

use crate::{
    history::History,
    memory::{ClientKey, client_key},
    recent::Recent,
};

/// Long enough for a SYN's retransmission, or for a client's next try.
const LEASE: Duration = Duration::from_secs(3);
const BACK_OFF: Duration = Duration::from_secs(60);
/// Longer than a crash loop's back-off.
const SUSPECT_FOR: Duration = Duration::from_secs(600);
/// Per-packet tracing is on for at most one part in this many of the time.
const PAID_OFF_IN: u32 = 10;
/// Limits a burst of tracing to a tenth of this. Flows that have not yet failed may use half of it.
const MOST_OWED: Duration = Duration::from_secs(300);

type Key = (ClientKey, SocketAddr);

fn key(history: &History) -> Key {
    (client_key(history), history.target.address)
}

#[derive(Default)]
pub struct Lease {
    until: Time,
    paid_off: Time,
    held: bool,
    explained: Recent<Key>,
    doubted: Recent<Key>,
    /// These clients failed while tracing was off, so their next connection is traced from its start.
    suspects: Recent<Key>,
}

impl Lease {
    /// Says whether the budget allowed it.
    fn prolong(&mut self, history: &History, now: Time, most_owed: Duration) -> bool {
        let is_granted = self.paid_off.since(now) < most_owed
            && self.explained.within(&key(history), now, BACK_OFF).is_none();
        if is_granted {
            let added = (now + LEASE).since(self.until.max(now));
            (self.until, self.paid_off) = (now + LEASE, self.paid_off.max(now) + added * PAID_OFF_IN);
        }
        is_granted
    }

    /// The connection may yet recover, as most do, so a client gets one lease a minute for that.
    pub fn doubt(&mut self, history: &History, now: Time) {
        if self.doubted.within(&key(history), now, BACK_OFF).is_none()
            && self.prolong(history, now, MOST_OWED / 2)
        {
            self.doubted.insert(key(history), now, ());
        }
    }

    /// The client has given up, and may try again at once.
    pub fn suspect(&mut self, history: &History, now: Time) {
        self.prolong(history, now, MOST_OWED);
    }

    pub fn missed(&mut self, history: &History, now: Time) {
        self.suspects.insert(key(history), now, ());
        self.suspect(history, now);
    }

    pub fn connecting(&mut self, history: &History, now: Time) {
        if self.suspects.within(&key(history), now, SUSPECT_FOR).is_some() {
            self.suspect(history, now);
        }
    }

    /// Repeats do not prolong the back-off, so a lasting fault is looked at afresh once a minute.
    pub fn explained(&mut self, history: &History, now: Time) {
        if self.explained.within(&key(history), now, BACK_OFF).is_none() {
            self.explained.insert(key(history), now, ());
        }
    }

    /// A fault that shows without the hooks needs none for as long as it keeps showing.
    pub fn explained_untraced(&mut self, history: &History, now: Time) {
        self.explained.insert(key(history), now, ());
    }

    pub fn cleared(&mut self, history: &History) {
        let client = key(history);
        if self.suspects.get(&client).is_some() {
            self.suspects.forget(|other| *other == client);
        }
    }

    pub fn is_held(&self) -> bool {
        self.held
    }

    /// The new state, if it changes now.
    pub fn update(&mut self, now: Time) -> Option<bool> {
        let wanted = now < self.until;
        (std::mem::replace(&mut self.held, wanted) != wanted).then_some(wanted)
    }
}
