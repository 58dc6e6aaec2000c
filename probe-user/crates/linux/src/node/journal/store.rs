//! Keeps the last change to each thing, within a bound.

use std::{
    collections::{BTreeMap, HashMap},
    time::SystemTime,
};

use probe_model::journal::{Actor, Scope, Stamp};

/// A namespace, the device that a thing goes with or else 0, and the thing's name.
pub type Key = (Scope, u32, String);

/// What an entry's names take on the heap, roughly.
const NAMES_BYTES: usize = 256;

pub struct Kept<T> {
    pub stamp: Stamp,
    pub change: T,
    /// Tells the order of changes with one time.
    number: u64,
    bytes: usize,
}

pub struct Store<T> {
    entries: BTreeMap<Key, Kept<T>>,
    most_bytes: usize,
    bytes: usize,
    count: u64,
    /// Nothing since has been lost or pushed out.
    pub since: SystemTime,
    pub has_gap: bool,
}

/// A program is the same each time that it is run.
fn program(stamp: &Stamp) -> Option<(&str, &str, Option<&str>)> {
    stamp
        .actor
        .as_ref()
        .map(|Actor { process, parent, owner, .. }| (process.as_str(), parent.as_str(), owner.as_deref()))
}

impl<T> Store<T> {
    pub fn new(most_bytes: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            most_bytes,
            bytes: 0,
            count: 0,
            since: SystemTime::now(),
            has_gap: false,
        }
    }

    /// `bytes` is what `change` has on the heap.
    pub fn insert(&mut self, key: Key, stamp: Stamp, change: T, bytes: usize) {
        self.remove(&key);
        // The map's nodes may be half empty.
        let bytes = bytes + key.2.len() + 2 * size_of::<Kept<T>>() + NAMES_BYTES;
        (self.bytes, self.count) = (self.bytes + bytes, self.count + 1);
        self.entries.insert(key, Kept { stamp, change, number: self.count, bytes });
        while self.bytes > self.most_bytes {
            self.make_room();
        }
    }

    pub fn remove(&mut self, key: &Key) -> Option<Kept<T>> {
        self.entries.remove(key).inspect(|kept| self.bytes -= kept.bytes)
    }

    /// The program that takes the most room loses its older half, so churn pushes out only its own.
    fn make_room(&mut self) {
        let mut shares: HashMap<_, (usize, Vec<u64>)> = HashMap::new();
        for kept in self.entries.values() {
            let (bytes, numbers) = shares.entry(program(&kept.stamp)).or_default();
            *bytes += kept.bytes;
            numbers.push(kept.number);
        }
        let (_, mut older) = shares.into_values().max().unwrap_or_default();
        older.sort_unstable();
        older.truncate(older.len().div_ceil(2));
        let mut latest = self.since;
        self.retain(|_, kept| {
            let is_older = older.binary_search(&kept.number).is_ok();
            latest = if is_older { latest.max(kept.stamp.time) } else { latest };
            !is_older
        });
        self.note_omission(latest);
    }

    /// It lacks changes until then, but only to other things than those that it has.
    pub fn note_omission(&mut self, until: SystemTime) {
        (self.since, self.has_gap) = (until, true);
    }

    pub fn retain(&mut self, mut keeps: impl FnMut(&Key, &Kept<T>) -> bool) {
        self.bytes -= self
            .entries
            .extract_if(.., |key, kept| !keeps(key, kept))
            .map(|(_, kept)| kept.bytes)
            .sum::<usize>();
    }

    /// Forgets what went with a device, or with `None` a whole namespace.
    pub fn forget(&mut self, scope: Scope, device: Option<u32>) {
        let gone = self.entries.extract_if(range(scope, device), |_, _| true);
        self.bytes -= gone.map(|(_, kept)| kept.bytes).sum::<usize>();
    }

    /// What was lost may have changed any of these things again, so nobody is blamed for them any more.
    pub fn note_loss(&mut self) {
        *self = Self { has_gap: true, ..Self::new(self.most_bytes) };
    }

    /// With their devices, from the latest backwards.
    pub fn latest(&self, scope: Scope) -> Vec<(u32, &Kept<T>)> {
        let mut all: Vec<_> =
            self.entries.range(range(scope, None)).map(|((_, device, _), kept)| (*device, kept)).collect();
        all.sort_unstable_by_key(|(_, kept)| std::cmp::Reverse(kept.number));
        all
    }
}

/// The keys of one device, or of all.
pub fn range(scope: Scope, device: Option<u32>) -> std::ops::Range<Key> {
    (scope, device.unwrap_or(0), String::new())
        ..(scope, device.map_or(u32::MAX, |device| device.saturating_add(1)), String::new())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by(parent: &str, pid: u32) -> Stamp {
        let actor = Actor { process: "ip".into(), pid, parent: parent.into(), owner: None };
        Stamp { time: SystemTime::now(), after: None, actor: Some(actor) }
    }

    #[test]
    fn churn_pushes_out_only_its_own() {
        let mut store = Store::new(64 << 10);
        store.insert((None, 0, "route".into()), by("janitor", 1), 0, 0);
        for count in 2..20_000 {
            store.insert(
                (None, 0, count.to_string()),
                by(["cni", "agent"][count as usize % 2], count),
                count,
                0,
            );
            assert!(store.bytes <= store.most_bytes);
        }
        let kept: Vec<u32> = store.latest(None).iter().map(|(_, kept)| kept.change).collect();
        assert_eq!((kept.first(), kept.last(), store.has_gap), (Some(&19_999), Some(&0), true));
    }

    #[test]
    fn what_went_with_a_device_or_a_namespace_goes_with_it() {
        let mut store = Store::new(64 << 10);
        for (scope, device) in [(None, 0), (None, 7), (None, 8), (Some(1), 7)] {
            store.insert((scope, device, "route".into()), by("cni", 1), (), 0);
        }
        store.forget(None, Some(7));
        assert_eq!(store.latest(None).iter().map(|(device, _)| *device).collect::<Vec<_>>(), [8, 0]);
        assert_eq!(store.latest(Some(1)).len(), 1);
        [None, Some(1)].into_iter().for_each(|scope| store.forget(scope, None));
        assert_eq!((store.bytes, store.has_gap), (0, false));
    }
}
