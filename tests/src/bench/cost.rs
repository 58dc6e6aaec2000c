//! What each watcher adds to a node's traffic.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;

use super::{
    judge,
    traffic::{Load, Traffic},
    turns::{self, Cost},
    watchers::Watcher::{self, Bpftrace, Daemon, DaemonOnKprobes, Floor, Tcpdump, Trace, Verbose},
};
use crate::lab::{
    Lab,
    Target::{self, Api, Imds},
};

/// With the most that the daemon and `trace` should add, as ratios to tcpdump.
const LOADS: [(Load, f64, Option<f64>); 5] = [
    (Load::RoundTrip, 0.25, Some(1.0)),
    (Load::Https, 0.25, Some(1.0)),
    (Load::Query, 0.5, Some(2.0)),
    (Load::Connection, 0.5, None),
    (Load::Drop, 0.5, None),
];
/// One of the daemon's back-offs.
const FAILING_FOR: Duration = Duration::from_secs(60);

/// Prints a table. Gives, by load, what each watcher adds as a ratio to the first.
fn compare<const N: usize>(
    lab: &Lab,
    traffic: &Traffic,
    watchers: [(Watcher, usize); N],
) -> Result<Vec<[f64; N]>> {
    let costs = turns::take(lab, traffic, &watchers, &LOADS.map(|(load, ..)| load))?;
    println!("| Load | No watcher | {} |", watchers.map(|(watcher, _)| format!("{watcher:?}")).join(" | "));
    let row = |((load, ..), Cost { bare, added }): (&(Load, _, _), Cost)| {
        let shares: Vec<_> = added.iter().map(|share| format!("{:+.1}%", 100.0 * share)).collect();
        println!("| {load:?} | {:.1} µs | {} |", bare / 1000.0, shares.join(" | "));
        std::array::from_fn(|column| added[column] / added[0])
    };
    Ok(LOADS.iter().zip(costs).map(row).collect())
}

pub fn measure(lab: &mut Lab) -> Result<()> {
    let traffic = Traffic::new(lab)?;
    // What adds much shows in few turns.
    let watchers = [(Tcpdump, 100), (Daemon, 100), (Trace, 50), (Verbose, 10), (Floor, 100), (Bpftrace, 10)];
    let ratios = compare(lab, &traffic, watchers)?;
    for ((load, for_daemon, for_trace), [_, daemon, trace, ..]) in LOADS.iter().zip(&ratios) {
        judge(&format!("daemon / tcpdump, {load:?}"), *daemon, *for_daemon);
        for_trace.inspect(|most| judge(&format!("trace / tcpdump, {load:?}"), *trace, *most));
    }
    // The quietest batches would hide the leases, so their share of the time is charged at their own cost.
    let [_, resting, _, leased, ..] = ratios[1];
    lab.vpc(
        "$IPTABLES -A INPUT -p tcp --dport 6443 --syn -m statistic --mode nth --every 4 --packet 0 -j DROP",
    )?;
    lab.servers.behaviour().hop_limit = 1;
    for (what, target, patience) in [("loses every fourth SYN", Api, 5000), ("meets hop limit 1", Imds, 500)]
    {
        lab.habit(&[&format!("--patience={patience}")]);
        let share = share_under_lease(lab, target)?;
        println!("While a pod {what}, the daemon traces packets {:.1}% of the time", 100.0 * share);
        judge("daemon / tcpdump, Https meanwhile", share * leased + (1.0 - share) * resting, 0.25);
    }
    Ok(())
}

/// The guest's clock counts instructions, so a microsecond there is a thousand of them.
pub fn measure_in_guest(lab: &Lab) -> Result<()> {
    compare(lab, &Traffic::new(lab)?, [Tcpdump, Daemon, DaemonOnKprobes, Trace].map(|watcher| (watcher, 3)))
        .map(drop)
}

/// While the client asks `target` without pause.
fn share_under_lease(lab: &Lab, target: Target) -> Result<f64> {
    let (daemon, mut client) = (Daemon.start(lab)?, lab.client_command(&lab.client, target)?);
    let (usage, is_over, started) = (daemon.usage(), AtomicBool::new(false), Instant::now());
    thread::scope(|scope| {
        scope.spawn(|| {
            std::iter::repeat_with(|| client.output())
                .take_while(|_| !is_over.load(Ordering::Relaxed))
                .count()
        });
        let sample = || {
            thread::sleep(Duration::from_millis(50));
            (started.elapsed() < FAILING_FOR).then(|| usage.traces_packets())
        };
        let samples: Result<Vec<bool>> = std::iter::from_fn(sample).collect();
        is_over.store(true, Ordering::Relaxed);
        samples.map(|all| all.iter().filter(|held| **held).count() as f64 / all.len() as f64)
    })
}
