//! DNS queries by endpoint. The kernel has counted them into buckets already, which no histogram of the
//! `prometheus` crate takes.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use probe_model::{
    counts::{ANSWERS, Counts, LATENCY_BOUNDS},
    target::TargetName,
};
use prometheus::proto::{Bucket, Counter, Histogram, LabelPair, Metric, MetricFamily, MetricType};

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
            metric.set_histogram(histogram(counts));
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
        let family = |(name, help, kind, metrics): (&str, &str, _, _)| {
            let mut family = MetricFamily::default();
            family.set_name(name.to_owned());
            family.set_help(help.to_owned());
            family.set_field_type(kind);
            family.set_metric(metrics);
            family
        };
        families.into_iter().filter(|_| !self.0.is_empty()).map(family).collect()
    }
}

fn labelled(labels: &[(&str, &str)]) -> Metric {
    let pair = |(name, value): &(&str, &str)| {
        let mut pair = LabelPair::default();
        pair.set_name((*name).to_owned());
        pair.set_value((*value).to_owned());
        pair
    };
    Metric::from_label(labels.iter().map(pair).collect())
}

fn histogram(counts: &Counts) -> Histogram {
    let bucket = |(index, bound): (usize, f64)| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound(bound);
        bucket.set_cumulative_count(counts.latencies[..=index].iter().sum());
        bucket
    };
    let mut histogram = Histogram::default();
    histogram.set_bucket(LATENCY_BOUNDS.into_iter().enumerate().map(bucket).collect());
    histogram.set_sample_count(counts.latencies.iter().sum());
    histogram.set_sample_sum(counts.nanoseconds as f64 / 1e9);
    histogram
}
