//! Memory, processor time, start and exit, and how they grow.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{judge, median, watchers::Watcher};
use crate::{
    lab::{
        Lab,
        Target::{self, Api},
    },
    scenarios::bad_days,
};

pub fn start_and_exit(lab: &Lab, peer: Watcher) -> Result<()> {
    let rounds = if peer == Watcher::Pwru { 1 } else { 7 };
    let mut medians = Vec::new();
    for watcher in [Watcher::Trace, peer] {
        let mut samples = Vec::new();
        for _ in 0..rounds {
            let running = watcher.start(lab)?;
            let (start, peak) = (running.time_to_ready.as_secs_f64(), running.usage().peak_mib()?);
            samples.push([start, running.stop()?.as_secs_f64(), peak]);
        }
        let [start, exit, peak] =
            [0, 1, 2].map(|index| median(samples.iter().map(|own| own[index]).collect()));
        println!("{watcher:?}: ready after {start:.2} s, exits in {exit:.2} s, peak with maps {peak:.0} MiB");
        medians.push((start, exit));
    }
    println!(
        "Trace / {peer:?}: start {:.2}, exit {:.2}",
        medians[0].0 / medians[1].0,
        medians[0].1 / medians[1].1
    );
    if peer != Watcher::Pwru {
        judge("seconds to start", medians[0].0, 0.5);
    }
    Ok(())
}

/// `measure` gives seconds and MiB.
fn tenfold(what: &str, few: u32, mut measure: impl FnMut(u32) -> Result<(f64, f64)>) -> Result<()> {
    let (small, large) = (measure(few)?, measure(10 * few)?);
    for (count, (seconds, memory)) in [(few, small), (10 * few, large)] {
        println!("{count} {what}: {seconds:.3} s, {memory:.1} MiB");
    }
    judge(&format!("growth in time, 10 times the {what}"), large.0 / small.0, 10.0);
    judge(&format!("growth in memory, 10 times the {what}"), large.1 / small.1, 10.0);
    Ok(())
}

/// The least time and the most memory.
fn least_of_five(mut measure: impl FnMut() -> Result<(f64, f64)>) -> Result<(f64, f64)> {
    (0..5).try_fold((f64::MAX, 0.0), |(least, most), _| {
        measure().map(|(seconds, memory)| (seconds.min(least), memory.max(most)))
    })
}

/// The wall time of `check`, and the daemon's resident memory once every pod has used every target.
pub fn by_pods(lab: &Lab) -> Result<()> {
    let (daemon, mut pods) = (Watcher::Daemon.start(lab)?, 1);
    tenfold("pods", 11, |count| {
        while pods < count {
            pods += 1;
            let pod = lab.routed_pod(&format!("pod{pods}"), lab.at.pod(10 + pods as u8))?;
            lab.kubelet_knows(&format!("shop_web-{pods}"), pod.ip)?;
            Target::ALL.iter().try_for_each(|target| lab.works_for(&pod, *target))?;
        }
        let started = Instant::now();
        lab.check(&[])?.expect(0, &[])?;
        Ok((started.elapsed().as_secs_f64(), daemon.usage().resident_mib()?))
    })
}

/// The daemon's memory after an hour among 110 pods. Each uses every target once a minute, and one is blocked.
pub fn after_an_hour(lab: &mut Lab) -> Result<()> {
    const MINUTE: Duration = Duration::from_secs(60);
    let (pods, daemon) = (lab.crowd(109)?, Watcher::Daemon.start(lab)?);
    lab.node("$IPTABLES -A FORWARD -s $POD -j DROP")?;
    for minute in 1..=60 {
        let started = Instant::now();
        for target in Target::ALL {
            lab.fails(target)?;
            pods.iter().try_for_each(|pod| lab.request(pod, target).map(drop))?;
        }
        sleep(MINUTE.saturating_sub(started.elapsed()));
        let usage = daemon.usage();
        println!(
            "Minute {minute}: {:.1} MiB resident, {:.1} MiB in the kernel",
            usage.resident_mib()?,
            usage.kernel_mib()?
        );
    }
    judge("the daemon's resident MiB", daemon.usage().resident_mib()?, 32.0);
    judge("the daemon's resident MiB at its peak", daemon.usage().most_resident_mib()?, 48.0);
    let before = daemon.usage().processor_time()?;
    sleep(MINUTE);
    let used = daemon.usage().processor_time()?.saturating_sub(before);
    println!("Idle, it takes {:.2}% of a core", 100.0 * used.div_duration_f64(MINUTE));
    Ok(())
}

/// The processor time and the memory that it takes to name the rule behind them.
pub fn by_services(lab: &Lab) -> Result<()> {
    tenfold("Services", 1000, |count| {
        lab.drop_the_api_behind_services(count as u16)?;
        least_of_five(|| {
            let mut trace = lab.start_probe(&["trace"])?;
            let before = trace.usage().processor_time()?;
            lab.fails(Api)?;
            trace.next_finding()?;
            let taken = ((trace.usage().processor_time()? - before).as_secs_f64(), trace.usage().peak_mib()?);
            trace.stop(Signal::SIGINT).map(|_| taken)
        })
    })
}

/// The daemon's processor time and peak memory in a flood of refused connections.
pub fn by_connections(lab: &Lab) -> Result<()> {
    lab.api_endpoint(lab.at.spare_server())?;
    tenfold("connections", 10_000, |count| {
        least_of_five(|| {
            let daemon = Watcher::Daemon.start(lab)?;
            let flood = |count: u32| {
                lab.refusals(&lab.client, count.into())().map(|_| sleep(Duration::from_millis(300)))
            };
            // Otherwise only the larger flood would fill the table of flows, and pay for evictions.
            flood(20_000)?;
            let before = daemon.usage().processor_time()?;
            // The same total for both sizes, since a short sample finds a quiet moment more easily.
            let repeats = 100_000 / count;
            (0..repeats).try_for_each(|_| flood(count))?;
            Ok((
                ((daemon.usage().processor_time()? - before) / repeats).as_secs_f64(),
                daemon.usage().peak_mib()?,
            ))
        })
    })
}

/// 250 pods and 10,000 Services: `check` while all is well, and then the daemon while 100 pods' DNS is dropped.
pub fn on_a_crowded_node(lab: &mut Lab) -> Result<()> {
    const SPAN: Duration = Duration::from_secs(40);
    let pods = lab.crowd(249)?;
    lab.drop_the_api_behind_services(10_000)?;
    lab.node("$IPTABLES -D KUBE-SERVICES -p tcp --dport 6443 -j DROP")?;
    lab.probe_flags[0] = "--imds=none".to_owned();
    let started = Instant::now();
    lab.check(&[])?.expect(0, &[])?;
    judge("seconds to check 250 pods, without IMDS", started.elapsed().as_secs_f64(), 5.0);

    let daemon = Watcher::Daemon.start(lab)?;
    let queries = bad_days::blocked_queries(lab, &pods[..100], SPAN + Duration::from_secs(10))?;
    sleep(Duration::from_secs(10));
    let before = daemon.usage().processor_time()?;
    queries.join().ok();
    let used = daemon.usage().processor_time()?.saturating_sub(before);
    judge("the daemon's per cent of a core, 100 pods without DNS", 100.0 * used.div_duration_f64(SPAN), 5.0);
    Ok(())
}
