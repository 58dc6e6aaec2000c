//! What `--slow` and `--inbound` cost, on traffic that they watch and that is healthy.

use std::time::Duration;

use anyhow::Result;

use super::{
    judge,
    traffic::{Load, Traffic},
    turns::{self, Cost},
    watchers::Watcher::{
        self, Inbound, Range, Slow, SlowRange, Tcpdump, TcpdumpOfHandshakes, TcpdumpOfServers,
    },
};
use crate::lab::{Lab, processes::http_get};

const TURNS: usize = 30;
const PER_SECOND: u32 = 5000;
const WATCHERS: [Watcher; 7] =
    [Tcpdump, TcpdumpOfHandshakes, TcpdumpOfServers, Range, Slow, SlowRange, Inbound];
/// Each with the most that a flag may add, as a ratio to tcpdump.
const LOADS: [(Load, f64); 4] =
    [(Load::Https, 1.0), (Load::Query, 1.5), (Load::Connection, 2.0), (Load::Arrival, 2.0)];

pub fn measure(lab: &Lab) -> Result<()> {
    let traffic = Traffic::new(lab)?;
    let costs =
        turns::take(lab, &traffic, &WATCHERS.map(|watcher| (watcher, TURNS)), &LOADS.map(|(load, _)| load))?;
    for ((load, most), Cost { bare, added }) in LOADS.into_iter().zip(costs) {
        let shares = added.iter().map(|share| format!("{:+.1}%", 100.0 * share)).collect::<Vec<_>>();
        println!("{load:?}, {:.1} µs: {WATCHERS:?} add {}", bare / 1000.0, shares.join(", "));
        for (watcher, own) in WATCHERS.iter().zip(&added).skip(4) {
            // Each is set against a filter that shows what it watches. An arrival is for none of those servers.
            let peer = if *watcher == Inbound || matches!(load, Load::Arrival) { added[1] } else { added[2] };
            judge(&format!("{watcher:?} / tcpdump, {load:?}"), own / peer, most);
        }
    }
    for (watcher, load) in [(Slow, Load::Connection), (SlowRange, Load::Connection), (Inbound, Load::Arrival)]
    {
        let running = watcher.start(lab)?;
        traffic.pace(load, PER_SECOND, Duration::from_secs(10))?;
        let page = http_get("node", "127.0.0.1:9654".parse()?, "/metrics")?;
        let value =
            |name| page.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap_or(0.0);
        let lost = value("probe_events_lost_total ") + value("probe_requests_untimed_total ");
        judge(&format!("{watcher:?}, events lost at {PER_SECOND} connections a second"), lost, 0.0);
        let usage = running.usage();
        judge(&format!("{watcher:?}, MiB resident"), usage.resident_mib()?, 32.0);
        judge(&format!("{watcher:?}, MiB resident at its peak"), usage.most_resident_mib()?, 48.0);
        println!("{watcher:?} has {:.1} MiB of eBPF maps and programs", usage.kernel_mib()?);
        running.stop()?;
    }
    Ok(())
}
