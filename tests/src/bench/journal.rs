//! What the journal of changes costs beside kube-proxy and a CNI.

use std::{
    fs,
    thread::sleep,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use serde_json::json;

use super::{judge, median, watchers::Watcher::Daemon};
use crate::lab::{
    Lab,
    kubernetes::{NODE_NAME, endpoints, node},
    processes::http_get,
};

const SERVICES: u32 = 10_000;
const CLIENTS: u32 = 8;
const TURNS: usize = 3;
const LONGEST_SYNC: Duration = Duration::from_secs(300);
const PODS_PER_SECOND: u32 = 10;
const CHURN_SECONDS: u32 = 15;

pub fn while_pods_come_and_go(lab: &Lab) -> Result<()> {
    let daemon = Daemon.start(lab)?;
    let (usage, started) = (daemon.usage(), Instant::now());
    let (all_before, own_before) = (usage.processor_time()?, usage.thread_time("probe-journal")?);
    let pods = PODS_PER_SECOND * CHURN_SECONDS;
    for count in 0..pods {
        sleep((Duration::from_secs(1) * count / PODS_PER_SECOND).saturating_sub(started.elapsed()));
        lab.node(&format!(
            "ip netns add churn; ip link add churn{count} up type veth peer name eth0 netns churn
            ip route add 10.0.0.{count} dev churn{count}; ip rule add to 10.0.0.{count} lookup main priority 512
            printf 'link set eth0 up\\naddress add 10.0.0.{count} dev eth0\\nroute add default dev eth0\\n' | ip -n churn -batch -
            ip rule del priority 512; ip netns del churn"
        ))?;
    }
    let share = |used: Duration| 100.0 * used.div_duration_f64(started.elapsed());
    println!("{:.1} pods a second", f64::from(pods) / started.elapsed().as_secs_f64());
    println!("The whole daemon takes {:.2}% of a core", share(usage.processor_time()? - all_before));
    judge("the journal's % of a core", share(usage.thread_time("probe-journal")? - own_before), 1.0);
    Ok(())
}

pub fn beside_kube_proxy(lab: &Lab) -> Result<()> {
    let _control_plane = lab.control_plane()?;
    lab.submit("create", &[node(NODE_NAME, lab.at.node)])?;
    let range = json!({ "apiVersion": "networking.k8s.io/v1", "kind": "ServiceCIDR", "metadata": { "name": "wide" }, "spec": { "cidrs": ["10.96.0.0/16"] } });
    lab.submit("create", &[range])?;
    let ports = json!([{ "name": "http", "port": 80 }]);
    // In one go it would take longer than a script may.
    const ROUNDS: u32 = 4;
    for part in 0..CLIENTS * ROUNDS {
        let objects = (part..SERVICES).step_by((CLIENTS * ROUNDS) as usize).flat_map(|number| {
            let (name, ip) =
                (format!("s{number}"), format!("10.96.{}.{}", 1 + number / 250, 1 + number % 250));
            let (metadata, spec) =
                (json!({ "namespace": "default", "name": name }), json!({ "clusterIP": ip, "ports": ports }));
            [
                json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec }),
                endpoints("default", &name, &ports, &[lab.at.vpc(20)]),
            ]
        });
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": Vec::from_iter(objects) });
        fs::write(format!("/run/kube/services-{}-{part}.json", part % ROUNDS), list.to_string())?;
    }
    for round in 0..ROUNDS {
        lab.kube(&format!(
            "ls /run/kube/services-{round}-* | xargs -P 0 -n 1 kubectl create --validate=false -f >/dev/null"
        ))?;
    }
    for mode in ["nftables", "iptables"] {
        let mut ratios = Vec::new();
        for _ in 0..TURNS {
            let (bare, daemon) = (full_sync(lab, mode)?, Daemon.start(lab)?);
            let watched = full_sync(lab, mode)?;
            daemon.stop()?;
            println!("A full sync in {mode} mode takes {bare:.2} s, and {watched:.2} s beside the daemon");
            ratios.push(watched / bare);
        }
        judge(&format!("with the daemon / without, in {mode} mode"), median(ratios), 1.1);
    }
    Ok(())
}

/// The seconds of kube-proxy's first, by its own metric.
fn full_sync(lab: &Lab, mode: &str) -> Result<f64> {
    const METRIC: &str = r#"kubeproxy_sync_full_proxy_rules_duration_seconds_sum{ip_family="IPv4"}"#;
    lab.node("nft flush ruleset")?;
    let (_proxy, started) = (lab.kube_proxy(mode)?, Instant::now());
    let seconds = || {
        sleep(Duration::from_millis(500));
        let page = http_get("node", "127.0.0.1:10249".parse().ok()?, "/metrics").ok()?;
        page.lines().find_map(|line| line.strip_prefix(METRIC)?.trim().parse().ok())
    };
    std::iter::repeat_with(seconds)
        .take_while(|_| started.elapsed() < LONGEST_SYNC)
        .flatten()
        .next()
        .context("kube-proxy did not sync")
}
