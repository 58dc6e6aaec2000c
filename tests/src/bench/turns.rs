//! Times traffic with a watcher, between two timings without it. A shared machine's speed drifts by more than
//! the watchers add, so only neighbours in time are compared.

use anyhow::Result;

use super::{
    median,
    traffic::{Load, Traffic},
    watchers::Watcher,
};
use crate::lab::Lab;

pub struct Cost {
    /// Nanoseconds without a watcher.
    pub bare: f64,
    /// The share of that which each watcher adds.
    pub added: Vec<f64>,
}

/// The medians, by load. Each watcher comes with how many turns it gets, which are spread over the run.
pub fn take(
    lab: &Lab,
    traffic: &Traffic,
    watchers: &[(Watcher, usize)],
    loads: &[Load],
) -> Result<Vec<Cost>> {
    let time_all = || loads.iter().map(|load| traffic.time(*load)).collect::<Result<Vec<f64>>>();
    let rounds = watchers.iter().map(|(_, turns)| *turns).max().unwrap_or_default();
    let mut samples = vec![(Vec::new(), vec![Vec::new(); watchers.len()]); loads.len()];
    let mut before = time_all()?;
    for round in 0..rounds {
        for (column, (watcher, turns)) in watchers.iter().enumerate() {
            if round % (rounds / turns) != 0 {
                continue;
            }
            let running = watcher.start(lab)?;
            let watched = time_all()?;
            running.stop()?;
            let after = time_all()?;
            for (row, (bare, added)) in samples.iter_mut().enumerate() {
                bare.push(after[row]);
                added[column].push(watched[row] / before[row].midpoint(after[row]) - 1.0);
            }
            before = after;
        }
    }
    let medians = |(bare, added): (_, Vec<_>)| Cost {
        bare: median(bare),
        added: added.into_iter().map(median).collect(),
    };
    Ok(samples.into_iter().map(medians).collect())
}
