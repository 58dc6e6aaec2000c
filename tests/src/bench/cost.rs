//! What each watcher adds to traffic that it is not watching.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    judge,
    traffic::{Load, Traffic},
    watchers::Watcher::{self, Bpftrace, Daemon, Tcpdump, Trace, Verbose},
};
use crate::lab::{Lab, Target::Imds};

const ROUNDS: usize = 40;
const LOADS: [Load; 3] = [Load::RoundTrip, Load::Connection, Load::Drop];
const WATCHERS: [Option<Watcher>; 6] =
    [None, Some(Daemon), Some(Trace), Some(Tcpdump), Some(Verbose), Some(Bpftrace)];
/// Two of the daemon's back-offs.
const FAILING_FOR: Duration = Duration::from_secs(120);

pub fn measure(lab: &mut Lab) -> Result<()> {
    let traffic = Traffic::new(lab)?;
    let mut least = [[f64::MAX; WATCHERS.len()]; LOADS.len()];
    for _ in 0..ROUNDS {
        for (column, watcher) in WATCHERS.into_iter().enumerate() {
            let running = watcher.map(|watcher| watcher.start(lab)).transpose()?;
            for (row, load) in LOADS.into_iter().enumerate() {
                least[row][column] = least[row][column].min(traffic.time(load)?);
            }
            running.map(|running| running.stop()).transpose()?;
        }
    }
    println!("| Load | No watcher | daemon | trace | tcpdump | trace -v | bpftrace |");
    for (load, [bare, watched @ ..]) in LOADS.iter().zip(least) {
        let shares = watched.map(|time| format!("{:+.1}%", 100.0 * (time / bare - 1.0)));
        println!("| {load:?} | {:.2} µs | {} |", bare / 1000.0, shares.join(" | "));
    }
    let beside_tcpdump = |row: [f64; 6], time: f64| (time - row[0]) / (row[3] - row[0]);
    let [trips, connections, drops] = least;
    judge("daemon / tcpdump, round trips", beside_tcpdump(trips, trips[1]), 0.2);
    judge("trace / tcpdump, round trips", beside_tcpdump(trips, trips[2]), 1.0);
    judge("daemon / tcpdump, connections", beside_tcpdump(connections, connections[1]), 1.0);
    judge("daemon / tcpdump, drops", beside_tcpdump(drops, drops[1]), 1.0);

    // The quietest batches would hide the leases, so their share of the time is charged at their own cost.
    let (leased, between) = while_a_pod_fails(lab, &traffic)?;
    println!("While a pod fails, the daemon traces packets {:.1}% of the time", 100.0 * leased);
    let mean = leased * trips[4] + (1.0 - leased) * trips[1].max(between);
    judge("daemon / tcpdump, round trips while a pod fails", beside_tcpdump(trips, mean), 1.0 / 3.0);
    Ok(())
}

/// The share of the time under a lease, and the time of a round trip otherwise.
fn while_a_pod_fails(lab: &Lab, traffic: &Traffic) -> Result<(f64, f64)> {
    lab.servers.behaviour().hop_limit = 1;
    let (daemon, mut client) = (Daemon.start(lab)?, lab.client_command(&lab.client, Imds)?);
    let (usage, is_over, started) = (daemon.usage(), AtomicBool::new(false), Instant::now());
    let standing = usage.ebpf_ids("link")?.len();
    thread::scope(|scope| {
        scope.spawn(|| {
            std::iter::repeat_with(|| client.output())
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .count()
        });
        let (mut samples, mut leased, mut least) = (0, 0, f64::MAX);
        let mut sample = || {
            while started.elapsed() < FAILING_FOR {
                least = least.min(traffic.time(Load::RoundTrip)?);
                (samples, leased) =
                    (samples + 1, leased + u32::from(usage.ebpf_ids("link")?.len() > standing));
            }
            Ok((f64::from(leased) / f64::from(samples), least))
        };
        let result = sample();
        is_over.store(true, Ordering::Relaxed);
        result
    })
}
