//! `probe daemon`: the same findings, through metrics, at less cost.

use std::{
    net::{SocketAddr, TcpStream},
    time::Duration,
};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{
    PODS, ROUTED, Scenario, command_line::refuses, routing::put_the_api_behind_a_narrow_link, scenario,
    wiring::tc_drop,
};
use crate::lab::{
    Finding, Lab,
    Target::{self, Api, Dns, Imds},
    Wiring,
    probe::Probe,
    processes::{contains_all, eventually, http_get, resident},
    rules::Rule,
    scaled, within,
};

pub const ALL: &[Scenario] = &[
    scenario!(the_daemon_counts_a_hop_limit, PODS).on_oldest_kernel(),
    scenario!(the_daemon_explains_failures_by_their_second_try, PODS),
    scenario!(a_resting_daemon_sees_refusals_and_spares_tc_filters, ROUTED).on_oldest_kernel(),
    scenario!(the_daemon_ignores_the_requests_of_a_check, ROUTED).once(),
    scenario!(the_daemon_finds_a_target_that_appears_later, ROUTED).once(),
    scenario!(idle_http_clients_cannot_starve_the_daemon, ROUTED).once(),
    scenario!(the_daemon_stays_up_without_ebpf, ROUTED).once(),
];

const LOOPBACK: &str = "127.0.0.1:9654";

pub fn shows(path: &str, wanted: &[&str]) -> Result<()> {
    contains_all(&http_get("node", LOOPBACK.parse()?, path)?, wanted)
}

/// Asks twice, with an SDK's pause in between, since the daemon may need a second try.
pub fn daemon_finds(lab: &Lab, daemon: &mut Probe, target: Target, cause: &str) -> Result<Finding> {
    lab.fails(target)?;
    std::thread::sleep(scaled(Duration::from_millis(200)));
    lab.fails(target)?;
    let finding = Finding(daemon.next_finding()?);
    finding.has("/cause", cause)?.has("/client/ip", lab.client.ip.to_string())?;
    Ok(finding)
}

fn the_daemon_counts_a_hop_limit(lab: &mut Lab) -> Result<()> {
    let needed = if lab.variant.wiring == Wiring::Nested { 3 } else { 2 };
    lab.kubelet_knows("shop_web-0", lab.client.ip)?;
    let mut daemon = lab.start_probe(&["daemon", "-v"])?;
    let counter = r#"probe_findings_total{cause="imds-hop-limit",target="imds"}"#;
    shows(
        "/metrics",
        &[&format!("{counter} 0"), r#"probe_target_known{target="api"} 1"#, r#"distro="debian""#],
    )?;
    shows("/readyz", &["200 OK"])?;
    lab.works(Api)?;
    daemon.next_where(|line| line["outcome"] == "ok")?;
    lab.servers.behaviour().hop_limit = 1;
    daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit")?.detail("needed_hop_limit", needed)?;
    let active = r#"probe_finding_active{cause="imds-hop-limit",client_namespace="shop",client_pod="web-0""#;
    shows(
        "/metrics",
        &[
            active,
            "probe_imds_token_reply_ttl 1",
            &format!("probe_imds_hops_needed {needed}"),
            r#"probe_connections_total{outcome="ok",target="api"} 1"#,
        ],
    )?;
    shows("/findings", &[r#""cause":"imds-hop-limit""#])?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &["imds-hop-limit"])
}

fn the_daemon_explains_failures_by_their_second_try(lab: &mut Lab) -> Result<()> {
    put_the_api_behind_a_narrow_link(lab)?;
    let mut daemon = lab.start_probe(&["daemon", "-v"])?;
    daemon_finds(lab, &mut daemon, Api, "mtu-blackhole")?;
    // It would not trace this client and target again for a minute.
    daemon.stop(Signal::SIGTERM)?;
    let mut daemon = lab.start_probe(&["daemon", "-v"])?;
    lab.services(None, Some(lab.at.resolver()))?;
    daemon_finds(lab, &mut daemon, Api, "service-not-translated")?;
    lab.rule("node", &Rule::new("filter", "forward").to(lab.address(Imds)).drop())?;
    daemon_finds(lab, &mut daemon, Imds, "firewall-drop")?;
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.resolver()).drop())?;
    daemon_finds(lab, &mut daemon, Dns, "firewall-drop").map(drop)
}

fn a_resting_daemon_sees_refusals_and_spares_tc_filters(lab: &mut Lab) -> Result<()> {
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.servers.behaviour().refusal = Some("403 Forbidden");
    lab.fails(Imds)?;
    Finding(daemon.next_finding()?).has("/cause", "imds-refused")?.detail("status", 403)?;
    tc_drop(lab, "ens5", "ingress")
}

fn the_daemon_ignores_the_requests_of_a_check(lab: &mut Lab) -> Result<()> {
    lab.drop_by_default("forward")?;
    let daemon = lab.start_probe(&["daemon"])?;
    lab.check(&[])?.expect(1, &["firewall-drop"; 3])?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])
}

fn the_daemon_finds_a_target_that_appears_later(lab: &mut Lab) -> Result<()> {
    lab.probe_flags = vec!["--imds=none".into(), "--dns=none".into()];
    let mut daemon = lab.start_probe(&["daemon"])?;
    shows("/readyz", &["503", "no target"])?;
    let _app = resident("pod", &[("KUBERNETES_SERVICE_HOST", &lab.at.api.to_string())])?;
    eventually(|| shows("/readyz", &["200 OK"]))?;
    lab.drop_by_default("forward")?;
    daemon_finds(lab, &mut daemon, Api, "firewall-drop")?;
    Ok(())
}

fn idle_http_clients_cannot_starve_the_daemon(lab: &mut Lab) -> Result<()> {
    let _daemon = lab.start_probe(&["daemon", "--listen=0.0.0.0:9654"])?;
    let _idle = within("node", || {
        Ok((0..200).map(|_| TcpStream::connect(LOOPBACK)).collect::<Result<Vec<_>, _>>()?)
    })?;
    shows("/healthz", &["200 OK"])?;
    let from_vpc = |path| http_get("vpc", SocketAddr::new(lab.at.node, 9654), path);
    ensure!(
        from_vpc("/metrics")?.contains("200 OK") && from_vpc("/findings")?.contains("403"),
        "only /findings is for loopback clients"
    );
    refuses(&mut lab.probe_command(&["daemon"])?, "choose another address with --listen")
}

fn the_daemon_stays_up_without_ebpf(lab: &mut Lab) -> Result<()> {
    lab.node("mount -t tmpfs none /sys/kernel/btf")?;
    let daemon = lab.start_probe(&["daemon"])?;
    shows("/healthz", &["200 OK"])?;
    shows("/readyz", &["503", "eBPF"])?;
    shows("/metrics", &[r#"probe_hook_available{hook="ebpf"} 0"#])?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &[])
}
