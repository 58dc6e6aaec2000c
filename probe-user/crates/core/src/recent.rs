//! A map that forgets, by age and by size.

use std::{collections::HashMap, hash::Hash, time::Duration};

use probe_model::time::Time;

const MAX_ENTRIES: usize = 8192;

pub struct Recent<K, V = ()>(HashMap<K, (Time, V)>);

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<K: Eq + Hash, V> Recent<K, V> {
    pub fn insert(&mut self, key: K, now: Time, value: V) {
        if self.0.len() >= MAX_ENTRIES && !self.0.contains_key(&key) {
            let mut times: Vec<Time> = self.0.values().map(|(at, _)| *at).collect();
            let (_, median, _) = times.select_nth_unstable(MAX_ENTRIES / 2);
            self.0.retain(|_, (at, _)| at > median);
        }
        self.0.insert(key, (now, value));
    }

    pub fn get(&self, key: &K) -> Option<(Time, &V)> {
        self.0.get(key).map(|(at, value)| (*at, value))
    }

    pub fn get_mut(&mut self, key: &K) -> Option<(Time, &mut V)> {
        self.0.get_mut(key).map(|(at, value)| (*at, value))
    }

    pub fn within(&self, key: &K, now: Time, span: Duration) -> Option<&V> {
        self.get(key).filter(|(at, _)| now.since(*at) < span).map(|(_, value)| value)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&K, Time, &V)> {
        self.0.iter().map(|(key, (at, value))| (key, *at, value))
    }

    pub fn remove(&mut self, key: &K) -> Option<V> {
        self.0.remove(key).map(|(_, value)| value)
    }

    pub fn forget(&mut self, mut unwanted: impl FnMut(&K) -> bool) {
        self.0.retain(|key, _| !unwanted(key));
    }

    pub fn expire(&mut self, now: Time, span: Duration) {
        self.0.retain(|_, (at, _)| now.since(*at) < span);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_map_keeps_its_newest_entries() {
        let mut recent = Recent::default();
        (0..100_000).for_each(|number| recent.insert(number, Time(number), ()));
        assert!(recent.iter().count() <= MAX_ENTRIES);
        assert!(recent.get(&99_999).is_some() && recent.get(&0).is_none());
    }
}
