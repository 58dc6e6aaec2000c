//! Diagnoses under way. Flows that fail alike share one, so a flood costs no more look-ups than a trickle.

use std::{
    collections::{BTreeMap, HashMap},
    mem::{Discriminant, discriminant},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use probe_model::{
    event::{DropSite, Namespace},
    exchange::Mode,
    lookup::Lookup,
    time::Time,
};

use crate::{
    explain::Verdict,
    history::{History, Symptom},
};

const SHARED_FOR: Duration = Duration::from_secs(1);
/// The daemon shares a diagnosis this much longer for each other one, so that all are made anew at a steady rate.
const SHARED_PER_CASE: Duration = Duration::from_millis(300);
const SHARED_AT_MOST: Duration = Duration::from_secs(30);
const KEPT_FOR: Duration = Duration::from_secs(15);
const MAX_CASES: usize = 4096;

pub type CaseId = u64;

/// Everything about a failure that could change its cause.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CaseKey {
    client: (Namespace, IpAddr),
    target: SocketAddr,
    endpoint: SocketAddr,
    left_as: Option<(u32, IpAddr)>,
    symptom: Discriminant<Symptom>,
    code: u32,
    drop: Option<(Namespace, u32, bool, Arc<DropSite>)>,
    traced: bool,
    hops: Option<u8>,
    /// An old conntrack entry, or a proxy's onward leg, belongs to one socket and not to its neighbours.
    port: Option<u16>,
}

impl CaseKey {
    pub fn of(history: &History, symptom: &Symptom) -> Self {
        let personal = matches!(symptom, Symptom::HttpStatus(401))
            || history.redirect().is_some_and(|(place, _)| history.place().attachment_of(place).is_some());
        Self {
            client: (history.place().namespace, history.tuple.source.ip()),
            target: history.target.address,
            // A program may translate a packet and drop it before any device shows it.
            endpoint: match symptom {
                Symptom::Dropped(at, _) if !at.packet.reply => at.packet.tuple.destination,
                _ => history.endpoint(),
            },
            left_as: history
                .departure
                .as_ref()
                .map(|left| (left.sighting.packet.device, left.sighting.packet.tuple.source.ip())),
            symptom: discriminant(symptom),
            code: match *symptom {
                Symptom::ConnectFailed(errno) => errno as u32,
                Symptom::HttpStatus(status) => status.into(),
                Symptom::DnsError(rcode) => rcode.into(),
                // How long an answer took decides whether its client had cancelled or given up.
                Symptom::Dropped(ref at, _)
                    if let Some(rcode) = at.packet.rcode().filter(|_| at.packet.reply) =>
                {
                    (at.at.since(history.started).as_millis() as u32 / 50) << 4 | u32::from(rcode)
                }
                _ => 0,
            },
            drop: match symptom {
                Symptom::Dropped(at, site) => {
                    Some((at.namespace, at.packet.device, at.packet.reply, site.clone()))
                }
                _ => None,
            },
            traced: history.is_traced(),
            hops: history.hops(),
            port: personal.then_some(history.tuple.source.port()),
        }
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly every case is decided")]
pub enum Progress {
    Runnable,
    Awaiting(Vec<Lookup>),
    Decided(Verdict),
}

pub struct Case {
    pub history: History,
    pub symptom: Symptom,
    pub opened: Time,
    pub progress: Progress,
}

#[derive(Default)]
pub struct Cases {
    pub all: BTreeMap<CaseId, Case>,
    by_likeness: HashMap<CaseKey, CaseId>,
    next: CaseId,
}

impl Cases {
    /// `None` if there is no room.
    pub fn join_or_open(
        &mut self,
        history: &History,
        symptom: &Symptom,
        now: Time,
        mode: Mode,
    ) -> Option<CaseId> {
        let case_key = CaseKey::of(history, symptom);
        let is_fresh = |id: &&CaseId| {
            self.all.get(id).is_some_and(|case| {
                let may_last =
                    mode == Mode::Daemon && !matches!(case.progress, Progress::Decided(Verdict::Undecided));
                now.since(case.opened) < if may_last { self.shared_among_many() } else { SHARED_FOR }
            })
        };
        if let Some(id) = self.by_likeness.get(&case_key).filter(is_fresh) {
            return Some(*id);
        }
        if self.all.len() >= MAX_CASES {
            self.all
                .first_entry()
                .filter(|oldest| matches!(oldest.get().progress, Progress::Decided(_)))?
                .remove();
        }
        self.next += 1;
        let case = Case {
            history: history.clone(),
            symptom: symptom.clone(),
            opened: now,
            progress: Progress::Runnable,
        };
        self.all.insert(self.next, case);
        self.by_likeness.insert(case_key, self.next);
        Some(self.next)
    }

    fn shared_among_many(&self) -> Duration {
        (SHARED_PER_CASE * self.by_likeness.len() as u32).clamp(SHARED_FOR, SHARED_AT_MOST)
    }

    pub fn wake(&mut self, answered: &Lookup) {
        for case in self.all.values_mut() {
            if let Progress::Awaiting(lookups) = &mut case.progress {
                lookups.retain(|lookup| lookup != answered);
                if lookups.is_empty() {
                    case.progress = Progress::Runnable;
                }
            }
        }
    }

    /// Keeps a new pod from joining the case of a dead one that had its namespace's inode and its address.
    pub fn forget(&mut self, namespace: Namespace) {
        self.by_likeness.retain(|case_key, _| case_key.client.0 != namespace);
    }

    pub fn oldest_undecided(&self) -> Option<Time> {
        self.all.values().find(|case| !matches!(case.progress, Progress::Decided(_))).map(|case| case.opened)
    }

    pub fn expire(&mut self, now: Time) {
        let kept_for = KEPT_FOR + self.shared_among_many();
        self.all.retain(|_, case| {
            now.since(case.opened) < kept_for || !matches!(case.progress, Progress::Decided(_))
        });
        self.by_likeness.retain(|_, id| self.all.contains_key(id));
    }
}
