//! Measures probe beside its peers, in one run, and prints the tables of docs/performance.md.

mod any;
mod cost;
mod flags;
mod fleet;
mod footprint;
mod journal;
mod policy;
mod traffic;
mod turns;
mod watchers;

use anyhow::{Result, bail};

use crate::{
    lab::{Lab, Variant, Wiring, rules::Backend},
    seal::Sealed,
};

/// Each gets a lab of its own.
pub const NAMES: [&str; 13] = [
    "bench-crowd",
    "bench-fleet",
    "bench-cost",
    "bench-any",
    "bench-flags",
    "bench-start",
    "bench-pods",
    "bench-services",
    "bench-connections",
    "bench-policy",
    "bench-churn",
    "bench-sync",
    "bench-hour",
];
/// fentry, kprobes and pwru, which hooks the whole kernel.
pub const IN_GUEST: &str = "bench-pwru";

pub fn run(name: &str, sealed: Sealed) -> Result<()> {
    let lab = &mut Lab::healthy(
        sealed,
        Variant { wiring: Wiring::Routed, ipv6: false, backend: Backend::IptablesNft },
    )?;
    lab.node("mount -t tracefs none /sys/kernel/tracing; mount -t debugfs none /sys/kernel/debug || true")?;
    match name {
        "bench-cost" => cost::measure(lab),
        "bench-any" => any::measure(lab),
        "bench-policy" => policy::measure(),
        "bench-churn" => journal::while_pods_come_and_go(lab),
        "bench-sync" => journal::beside_kube_proxy(lab),
        "bench-flags" => flags::measure(lab),
        "bench-fleet" => fleet::measure(lab),
        "bench-start" => footprint::start_and_exit(lab, watchers::Watcher::Bpftrace),
        IN_GUEST => {
            std::fs::write("/etc/passwd", "root:x:0:0::/:/bin/sh\n")?;
            cost::measure_in_guest(lab)?;
            footprint::start_and_exit(lab, watchers::Watcher::Pwru)
        }
        "bench-crowd" => footprint::on_a_crowded_node(lab),
        "bench-hour" => footprint::after_an_hour(lab),
        "bench-pods" => footprint::by_pods(lab),
        "bench-services" => footprint::by_services(lab),
        "bench-connections" => footprint::by_connections(lab),
        _ => bail!("there is no benchmark {name}"),
    }
}

fn judge(what: &str, figure: f64, most: f64) {
    println!("{} {what}: {figure:.3}, at most {most:.3}", if figure <= most { "met   " } else { "MISSED" });
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    values[values.len() / 2]
}
