//! The time of requests by stage, under `--slow`.

use std::collections::BTreeMap;

use probe_model::{
    target::TargetName,
    timing::{Histogram, Stage},
};
use prometheus::proto::{MetricFamily, MetricType};

use super::families::{family, histogram, labelled};

#[derive(Default)]
pub struct Requests(BTreeMap<TargetName, Histogram>);

impl Requests {
    pub fn add(&mut self, target: &TargetName, rise: &Histogram) {
        for (total, rise) in self.0.entry(target.clone()).or_default().0.iter_mut().zip(&rise.0) {
            total.buckets.iter_mut().zip(rise.buckets).for_each(|(total, rise)| *total += rise);
            total.micros += rise.micros;
        }
    }

    pub fn families(&self) -> Vec<MetricFamily> {
        let mut metrics = Vec::new();
        for (target, rows) in &self.0 {
            for (stage, row) in Stage::ALL.map(Stage::id).into_iter().chain(["total"]).zip(&rows.0) {
                let metric = metrics.push_mut(labelled(&[("stage", stage), ("target", target.id())]));
                metric.set_histogram(histogram(&row.buckets, row.micros as f64 / 1e6));
            }
        }
        let help = "The time of requests that worked, in each stage that they had, and in total.";
        Vec::from_iter(
            (!metrics.is_empty())
                .then(|| family("probe_request_duration_seconds", help, MetricType::HISTOGRAM, metrics)),
        )
    }
}
