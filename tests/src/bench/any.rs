//! What `trace --target any` costs on a node that opens many connections, all of which work.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::{
    traffic::{Load, Traffic},
    turns::{self, Cost},
    watchers::Watcher::{self, Any, TcpdumpOfHandshakes},
};
use crate::lab::Lab;

const TURNS: usize = 50;
const PER_SECOND: u32 = 5000;
const PACED_FOR: Duration = Duration::from_secs(10);
const WATCHERS: [Watcher; 2] = [Any, TcpdumpOfHandshakes];

pub fn measure(lab: &Lab) -> Result<()> {
    let traffic = Traffic::new(lab)?;
    let costs = turns::take(lab, &traffic, &WATCHERS.map(|watcher| (watcher, TURNS)), &[Load::Connection])?;
    let Cost { bare, added } = &costs[0];
    for (watcher, added) in WATCHERS.into_iter().zip(added) {
        let running = watcher.start(lab)?;
        let (before, started) = (running.usage().processor_time()?, Instant::now());
        traffic.pace(Load::Connection, PER_SECOND, PACED_FOR)?;
        let share = (running.usage().processor_time()? - before).div_duration_f64(started.elapsed());
        println!(
            "{watcher:?}: {:+.1}% on a connection of {:.1} µs; its process takes {:.2}% of a core at {PER_SECOND} a second",
            100.0 * added,
            bare / 1000.0,
            100.0 * share
        );
        running.stop()?;
    }
    Ok(())
}
