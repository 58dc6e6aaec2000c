//! DNS queries by endpoint.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use probe_model::{
    counts::{ANSWERS, Counts},
    target::TargetName,
};
use prometheus::proto::{Counter, MetricFamily, MetricType};

use super::families::{family, histogram, labelled};

/// The rest share the label `other`.
const MAX_ENDPOINTS: usize = 32;
/// Resolvers are pods, which come and go.
const KEPT_FOR: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Queries(BTreeMap<(TargetName, Option<SocketAddr>), (Counts, Instant)>);

impl Queries {
    pub fn add(&mut self, target: &TargetName, endpoint: SocketAddr, rise: &Counts) {
        self.0.retain(|_, (_, at)| at.elapsed() < KEPT_FOR);
        let has_room = self.0.len() < MAX_ENDPOINTS || self.0.contains_key(&(target.clone(), Some(endpoint)));
        let (total, at) = self
            .0
            .entry((target.clone(), has_room.then_some(endpoint)))
            .or_insert((Counts::default(), Instant::now()));
        *at = Instant::now();
        total.answers.iter_mut().zip(rise.answers).for_each(|(total, rise)| *total += rise);
        total.latencies.iter_mut().zip(rise.latencies).for_each(|(total, rise)| *total += rise);
        total.nanoseconds += rise.nanoseconds;
        total.silent += rise.silent;
        total.dropped += rise.dropped;
        total.untracked += rise.untracked;
    }

    pub fn families(&self) -> Vec<MetricFamily> {
        let (mut counters, mut histograms) = (Vec::new(), Vec::new());
        for ((target, endpoint), (counts, _)) in &self.0 {
            let endpoint = endpoint.map_or("other".to_owned(), |endpoint| endpoint.to_string());
            let unanswered =
                [("silent", counts.silent), ("dropped", counts.dropped), ("untracked", counts.untracked)];
            // Not `endpoint`: the Prometheus operator gives every series a label of that name.
            for (outcome, count) in ANSWERS.into_iter().zip(counts.answers).chain(unanswered) {
                let (mut counter, mut metric) = (
                    Counter::default(),
                    labelled(&[("outcome", outcome), ("resolver", &endpoint), ("target", target.id())]),
                );
                counter.set_value(count as f64);
                metric.set_counter(counter);
                counters.push(metric);
            }
            let mut metric = labelled(&[("resolver", &endpoint), ("target", target.id())]);
            metric.set_histogram(histogram(&counts.latencies, counts.nanoseconds as f64 / 1e9));
            histograms.push(metric);
        }
        let families = [
            (
                "probe_dns_queries_total",
                "DNS queries over UDP, by their rcode or by why they got none.",
                MetricType::COUNTER,
                counters,
            ),
            ("probe_dns_duration_seconds", "From a query to its answer.", MetricType::HISTOGRAM, histograms),
        ];
        families
            .into_iter()
            .filter(|_| !self.0.is_empty())
            .map(|(name, help, kind, metrics)| family(name, help, kind, metrics))
            .collect()
    }
}
