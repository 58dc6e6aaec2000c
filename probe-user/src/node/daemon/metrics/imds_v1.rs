//! Counts the requests without a token by client, with a bounded set of labels.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use probe_model::{finding::Client, text::printable};
use prometheus::IntCounterVec;

const MAX_CLIENTS: usize = 256;
/// This limit keeps one pod from taking all the labels by renaming its process.
const MAX_PER_POD: usize = 16;
/// A client that has been quiet for this long has been scraped, so a new one may take its label.
const KEPT_FOR: Duration = Duration::from_secs(60);

/// A namespace, a pod and a process.
type Labels = [String; 3];

pub struct Clients {
    counter: IntCounterVec,
    last_asked: HashMap<Labels, Instant>,
}

impl Clients {
    pub fn new(counter: IntCounterVec) -> Self {
        Self { counter, last_asked: HashMap::new() }
    }

    pub fn add(&mut self, client: &Client, count: u64, now: Instant) {
        let (namespace, pod) = client.pod.as_deref().and_then(|pod| pod.split_once('/')).unwrap_or_default();
        let labels = [namespace, pod, client.process.as_deref().unwrap_or_default()]
            .map(|label| printable(label).into_owned());
        if self.last_asked.contains_key(&labels) || self.make_room_for(&labels, now) {
            self.counter.with_label_values(&labels).inc_by(count);
            self.last_asked.insert(labels, now);
        } else {
            self.counter.with_label_values(&["", "", "(others)"]).inc_by(count);
        }
    }

    /// The client that has been quiet longest gives way: one of the same pod, if that has its share.
    fn make_room_for(&mut self, labels: &Labels, now: Instant) -> bool {
        let is_of_the_pod = |known: &Labels| !labels[1].is_empty() && known[..2] == labels[..2];
        let has_its_share =
            self.last_asked.keys().filter(|known| is_of_the_pod(known)).count() >= MAX_PER_POD;
        if !has_its_share && self.last_asked.len() < MAX_CLIENTS {
            return true;
        }
        let rivals = self.last_asked.iter().filter(|(known, _)| !has_its_share || is_of_the_pod(known));
        let quietest = rivals.min_by_key(|(_, asked)| **asked).filter(|(_, asked)| now - **asked >= KEPT_FOR);
        let Some(quietest) = quietest.map(|(known, _)| known.clone()) else { return false };
        self.last_asked.remove(&quietest);
        self.counter.remove_label_values(&quietest).is_ok()
    }
}

#[cfg(test)]
mod tests {
    use probe_model::node::Place;
    use prometheus::{Opts, core::Collector};

    use super::*;

    #[test]
    fn neither_pods_that_have_gone_nor_one_with_many_names_keep_a_new_client_unnamed() {
        let counter =
            IntCounterVec::new(Opts::new("requests", "Requests."), &["namespace", "pod", "process"]).unwrap();
        let (mut clients, start) = (Clients::new(counter.clone()), Instant::now());
        let mut is_named = |pod: usize, process: usize, seconds| {
            let place = Place { pod: Some(format!("shop/{pod}")), ..Place::default() };
            let client =
                Client { process: Some(process.to_string()), ..Client::at(&place, [198, 51, 100, 7].into()) };
            let others = || counter.with_label_values(&["", "", "(others)"]).get();
            let before = others();
            clients.add(&client, 1, start + Duration::from_secs(seconds));
            others() == before
        };
        assert_eq!((0..300).filter(|process| is_named(0, *process, 0)).count(), MAX_PER_POD);
        assert_eq!((1..300).filter(|pod| is_named(*pod, 0, 1)).count(), MAX_CLIENTS - MAX_PER_POD);
        assert!(!is_named(300, 0, 59) && is_named(300, 0, 60));
        assert_eq!(counter.collect()[0].get_metric().len(), MAX_CLIENTS + 1);
    }
}
