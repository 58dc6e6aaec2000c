//! A request is counted once, under its last outcome, and `ok` means that the client got its answer.

use std::{
    io::Write,
    net::{SocketAddr, UdpSocket},
    process::Stdio,
    thread::sleep,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use super::{EVERYWHERE, PODS, ROUTED, Scenario, daemon::shows, scenario};
use crate::lab::{
    Finding, Lab,
    Target::{Api, Dns},
    probe::Probe,
    processes::eventually,
    rules::Rule,
    scaled,
    servers::Resolver,
    within,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_late_answer_withdraws_its_finding, ROUTED).once(),
    scenario!(a_late_answer_raises_no_alert, ROUTED).once(),
    scenario!(a_query_that_is_sent_again_was_lost, ROUTED).not_in_guests(),
    scenario!(a_connection_that_gets_through_in_the_end_is_slow, ROUTED).not_in_guests(),
    scenario!(the_summary_says_when_a_fault_is_over, ROUTED).once(),
    scenario!(an_answer_loses_its_later_fragments_outside, EVERYWHERE).on_oldest_kernel(),
    scenario!(the_daemon_sees_that_a_middle_fragment_is_missing, ROUTED),
    scenario!(the_node_drops_the_later_fragments, PODS),
    scenario!(a_gateway_resets_a_connection_that_idled, EVERYWHERE),
    scenario!(a_pod_is_deleted_before_its_rule, PODS),
];

const SLOW_ANSWER: Duration = Duration::from_secs(3);

fn next_note(probe: &mut Probe) -> Result<Value> {
    probe.next_where(|line| line["type"] == "note")
}

fn a_late_answer_withdraws_its_finding(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--patience=5000"]);
    lab.servers.behaviour().delay = SLOW_ANSWER;
    lab.trace()?;
    lab.works(Dns)?;
    lab.finds(Dns, "no-reply")?;
    let note = next_note(lab.trace()?)?;
    ensure!(note["withdraws"]["cause"] == "no-reply", "{note}");
    let transcript = lab.stop_trace()?;
    let summary = transcript.summary()?;
    let is_slow = summary["targets"]["dns"] == json!({ "slow": 1 }) && summary["counts"] == json!([]);
    ensure!(is_slow && transcript.status == Some(0), "{transcript:#?}");
    Ok(())
}

fn queries(lab: &Lab, outcome: &str, count: u32) -> String {
    format!("{{outcome=\"{outcome}\",resolver=\"{}\",target=\"dns\"}} {count}\n", lab.at.resolver())
}

fn a_late_answer_raises_no_alert(lab: &mut Lab) -> Result<()> {
    let other = lab.routed_pod("other", lab.at.pod(8))?;
    lab.habit(&["--patience=5000"]);
    // A guest's time-out is longer, and the wait for a late answer is not.
    lab.servers.behaviour().delay = SLOW_ANSWER + scaled(Duration::from_millis(400));
    let mut daemon = lab.start_probe(&["daemon"])?;
    for client in [&lab.client, &other] {
        lab.works_for(client, Dns)?;
        ensure!(
            next_note(&mut daemon)?["withdraws"]["client"]["ip"] == client.ip.to_string(),
            "{}",
            daemon.text
        );
    }
    let calm = [r#"probe_pods_cut_off{target="dns"} 0"#, r#"{cause="no-reply",target="dns"} 0"#];
    eventually(|| {
        shows("/metrics", &[&queries(lab, "noerror", 2), &queries(lab, "silent", 0), calm[0], calm[1]])
    })?;

    lab.habit(&[]);
    lab.security_group(lab.at.resolver().ip(), true)?;
    [&lab.client, &other].into_iter().try_for_each(|client| lab.request(client, Dns).map(drop))?;
    eventually(|| shows("/metrics", &[r#"probe_pods_cut_off{target="dns"} 1"#, &queries(lab, "silent", 2)]))
}

/// As musl does after 2.5 s, from the same port and with the same id.
fn a_query_that_is_sent_again_was_lost(lab: &mut Lab) -> Result<()> {
    const QUERY: &[u8] = b"\x12\x34\x01\0\0\0\0\0\0\0\0\0";
    for verb in ["trace", "daemon"] {
        let (mut probe, socket) =
            (lab.start_probe(&[verb])?, within("pod", || Ok(UdpSocket::bind("0.0.0.0:0")?))?);
        lab.security_group(lab.at.resolver().ip(), true)?;
        socket.send_to(QUERY, lab.address(Dns))?;
        Finding(probe.next_finding()?).has("/cause", "no-reply")?;
        lab.security_group(lab.at.resolver().ip(), false)?;
        if verb == "daemon" {
            // The sweep that brings this count also marks the first query as overdue.
            lab.works(Dns)?;
            eventually(|| shows("/metrics", &[&queries(lab, "noerror", 1)]))?;
        }
        socket.send_to(QUERY, lab.address(Dns))?;
        socket.recv(&mut [0; 512])?;
        if verb == "daemon" {
            eventually(|| shows("/metrics", &[&queries(lab, "silent", 1), &queries(lab, "noerror", 2)]))?;
        }
        let transcript = probe.stop(Signal::SIGINT)?;
        ensure!(
            transcript.summary()?["findings"] == 1 && transcript.of_type("note").is_empty(),
            "{}",
            transcript.text
        );
    }
    Ok(())
}

fn a_connection_that_gets_through_in_the_end_is_slow(lab: &mut Lab) -> Result<()> {
    lab.habit(&["--patience=20000"]);
    lab.rule("node", &Rule::new("filter", "forward").to(lab.at.api_server()).drop())?;
    lab.trace()?;
    let mut client = lab.client_command(&lab.client, Api)?.stdin(Stdio::null()).spawn()?;
    lab.finds(Api, "firewall-drop")?;
    lab.flush("node", "filter", "forward")?;
    ensure!(client.wait()?.success(), "the client gave up");
    Finding(next_note(lab.trace()?)?).has("/withdraws", Value::Null)?.mentions("got through after")?;
    let summary = lab.stop_trace()?.summary()?;
    ensure!(summary["targets"]["api"] == json!({ "slow": 1 }) && summary["findings"] == 1, "{summary}");
    Ok(())
}

fn the_summary_says_when_a_fault_is_over(lab: &mut Lab) -> Result<()> {
    lab.drop_by_default("forward")?;
    lab.trace()?;
    for target in [Api, Dns] {
        lab.fails(target)?;
        lab.finds(target, "firewall-drop")?;
    }
    lab.node("$IPTABLES -P FORWARD ACCEPT")?;
    lab.works(Api)?;
    let summary = lab.stop_trace()?.summary()?;
    let (over, open) = (&summary["counts"][0], &summary["counts"][1]);
    let is_in_order =
        over["first_seen"].is_string() && over["last_seen"].as_str() <= over["worked_since"].as_str();
    ensure!(is_in_order && open["last_seen"].is_string() && open["worked_since"].is_null(), "{summary}");
    Ok(())
}

/// Its last fragment holds a single byte.
fn start_wordy_resolver(lab: &mut Lab) -> Result<SocketAddr> {
    let (endpoint, per_fragment) =
        (SocketAddr::new(lab.at.spare_server().ip(), 53), if lab.variant.ipv6 { 1448 } else { 1480 });
    lab.servers.dns("vpc", endpoint, Resolver::Padded(2 * per_fragment - 7))?;
    lab.dns_endpoint(endpoint)?;
    lab.trace()?;
    lab.works(Dns)?;
    lab.stays_silent(1).map(|_| endpoint)
}

/// A classic BPF program that drops every fragment but a first.
fn drop_later_fragments(lab: &Lab, namespace: &str, device: &str) -> Result<()> {
    let program = match lab.variant.ipv6 {
        true => "6,48 0 0 20,21 0 3 44,40 0 0 56,69 0 1 65528,6 0 0 2,6 0 0 0",
        false => "4,40 0 0 20,69 0 1 8191,6 0 0 2,6 0 0 0",
    };
    filter(lab, namespace, device, program)
}

fn filter(lab: &Lab, namespace: &str, device: &str, program: &str) -> Result<()> {
    let protocol = if lab.variant.ipv6 { "ipv6" } else { "ip" };
    let script = format!(
        "tc qdisc add dev {device} clsact; tc filter add dev {device} egress protocol {protocol} bpf da bytecode '{program}'"
    );
    lab.sh(namespace, &script).map(drop)
}

fn an_answer_loses_its_later_fragments_outside(lab: &mut Lab) -> Result<()> {
    let endpoint = start_wordy_resolver(lab)?;
    drop_later_fragments(lab, "vpc", "up0")?;
    lab.explains(Dns, "fragment-lost")?.detail("endpoint", endpoint.to_string())?;
    lab.stop_trace()?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.fails(Dns)?;
    Finding(daemon.next_finding()?).has("/cause", "fragment-lost").map(drop)
}

fn the_daemon_sees_that_a_middle_fragment_is_missing(lab: &mut Lab) -> Result<()> {
    start_wordy_resolver(lab)?;
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.works(Dns)?;
    eventually(|| shows("/metrics", &[r#"probe_dns_queries_total{outcome="noerror""#]))?;
    // Each drops the fragment whose offset is that of the second.
    let program = match lab.variant.ipv6 {
        true => "7,48 0 0 20,21 0 4 44,40 0 0 56,84 0 0 65528,21 0 1 1448,6 0 0 2,6 0 0 0",
        false => "5,40 0 0 20,84 0 0 8191,21 0 1 185,6 0 0 2,6 0 0 0",
    };
    filter(lab, "vpc", "up0", program)?;
    lab.fails(Dns)?;
    Finding(daemon.next_finding()?).has("/cause", "fragment-lost")?;
    daemon.stop(Signal::SIGTERM)?.expect(0, &["fragment-lost"])
}

fn the_node_drops_the_later_fragments(lab: &mut Lab) -> Result<()> {
    start_wordy_resolver(lab)?;
    drop_later_fragments(lab, "node", &lab.client.link)?;
    lab.explains(Dns, "tc-drop")?
        .mentions("fragment of the reply")?
        .detail("interface", lab.client.link.as_str())
        .map(drop)
}

fn a_gateway_resets_a_connection_that_idled(lab: &mut Lab) -> Result<()> {
    lab.trace()?;
    let mut watch = lab.watch_api(&lab.client)?;
    // Shorter than the client's keepalive interval.
    sleep(Duration::from_secs(1));
    lab.vpc("$IPTABLES -I INPUT -p tcp --tcp-flags PSH PSH -j REJECT --reject-with tcp-reset")?;
    writeln!(watch.stdin.as_ref().context("no stdin")?)?;
    ensure!(!watch.wait()?.success(), "the request worked");
    lab.finds(Api, "connection-reset")?
        .detail("endpoint", lab.at.api_server().to_string())?
        .mentions("had been idle for")?;
    let summary = lab.stop_trace()?.summary()?;
    ensure!(summary["targets"]["api"] == json!({ "failed": 1 }), "{summary}");
    Ok(())
}

fn a_pod_is_deleted_before_its_rule(lab: &mut Lab) -> Result<()> {
    let add_pod =
        if lab.variant.wiring == crate::lab::Wiring::Bridged { Lab::bridged_pod } else { Lab::routed_pod };
    let old = add_pod(lab, "old", lab.at.pod(9))?;
    let endpoint = SocketAddr::new(old.ip, 6443);
    lab.servers.api("old", endpoint)?;
    lab.api_endpoint(endpoint)?;
    lab.habit(&["--patience=1500"]);
    lab.trace()?;
    let mut watch = lab.watch_api(&lab.client)?;
    lab.node(&format!("ip link del {}", old.link))?;
    writeln!(watch.stdin.as_ref().context("no stdin")?)?;
    lab.fails(Api)?;
    watch.wait()?;
    lab.finds(Api, "service-rules-stale")?
        .mentions("rolling update")?
        .detail("endpoint", endpoint.to_string())?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.works(Api)?;
    lab.stop_trace()?.expect(1, &["service-rules-stale"])
}
