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
    watchers::{
        LOCAL_RESOLVER,
        Watcher::{
            self, BesideBalancer, BesideResolver, Bpftrace, Daemon, DaemonOnKprobes, Tcpdump, Trace, Verbose,
        },
    },
};
use crate::lab::{
    Lab,
    Target::{self, Api, Imds},
};

/// Each with the most that the daemon, the daemon with a per-packet hook, and `trace` may add, as ratios to tcpdump.
const LOADS: [(Load, [f64; 3]); 5] = [
    (Load::RoundTrip, [0.5, 1.0, 1.0]),
    (Load::Https, [0.5, 1.0, 1.0]),
    (Load::Query, [1.0, 1.5, 2.0]),
    (Load::Connection, [1.0, 1.0, 2.0]),
    (Load::Drop, [1.0, 1.0, 2.0]),
];
/// The last two add so much that few turns show it.
const WATCHERS: [Watcher; 7] = [Tcpdump, Daemon, BesideResolver, BesideBalancer, Trace, Verbose, Bpftrace];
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
    let row = |((load, ..), Cost { bare, added }): (&(Load, _), Cost)| {
        let shares: Vec<_> = added.iter().map(|share| format!("{:+.1}%", 100.0 * share)).collect();
        println!("| {load:?} | {:.1} µs | {} |", bare / 1000.0, shares.join(" | "));
        std::array::from_fn(|column| added[column] / added[0])
    };
    Ok(LOADS.iter().zip(costs).map(row).collect())
}

pub fn measure(lab: &mut Lab) -> Result<()> {
    let traffic = Traffic::new(lab)?;
    lab.routed_pod("resolver", lab.at.pod(LOCAL_RESOLVER))?;
    let watchers =
        WATCHERS.map(|watcher| (watcher, if matches!(watcher, Verbose | Bpftrace) { 5 } else { 50 }));
    let ratios = compare(lab, &traffic, watchers)?;
    for ((load, [plain, hooked, trace]), ratios) in LOADS.iter().zip(&ratios) {
        for ((watcher, ratio), most) in
            WATCHERS.iter().zip(ratios).skip(1).zip([plain, hooked, hooked, trace])
        {
            judge(&format!("{watcher:?} / tcpdump, {load:?}"), *ratio, *most);
        }
    }
    // The quietest batches would hide the leases, so their share of the time is charged at their own cost.
    let [_, resting, .., leased, _] = ratios[1];
    lab.vpc(
        "$IPTABLES -A INPUT -p tcp --dport 6443 --syn -m statistic --mode nth --every 4 --packet 0 -j DROP",
    )?;
    lab.servers.behaviour().hop_limit = 1;
    for (what, target, patience) in [("loses every fourth SYN", Api, 5000), ("meets hop limit 1", Imds, 500)]
    {
        lab.habit(&[&format!("--patience={patience}")]);
        let share = share_under_lease(lab, target)?;
        println!("While a pod {what}, the daemon traces packets {:.1}% of the time", 100.0 * share);
        judge("Daemon / tcpdump, Https meanwhile", share * leased + (1.0 - share) * resting, 0.5);
    }
    Ok(())
}

/// The guest's clock counts instructions, so a microsecond there is a thousand of them.
pub fn measure_in_guest(lab: &Lab) -> Result<()> {
    lab.routed_pod("resolver", lab.at.pod(LOCAL_RESOLVER))?;
    let watchers = [Tcpdump, Daemon, DaemonOnKprobes, BesideResolver, BesideBalancer, Trace];
    compare(lab, &Traffic::new(lab)?, watchers.map(|watcher| (watcher, 1))).map(drop)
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
