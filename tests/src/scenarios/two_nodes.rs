//! A client on one node and its server on another: inbound requests, and recordings that are joined.

use std::fs;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;
use serde_json::Value;

use super::{PODS, ROUTED, Scenario, recordings::offline, scenario};
use crate::lab::{
    Finding, Lab,
    Target::{self, Db, Dns},
    far_node::{FAR_ROOT, RECORDINGS},
    processes::contains_all,
    rules::Rule,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_fault_on_the_servers_node_is_one_finding_there, PODS),
    scenario!(a_closed_tunnel_port_is_found_on_the_node_or_between, ROUTED).once(),
    scenario!(a_loss_between_nodes_has_a_direction_whatever_the_clocks_say, ROUTED).once(),
    scenario!(a_node_that_was_not_recording_proves_nothing, ROUTED).once(),
    scenario!(real_botocore_accepts_the_step_for_reachability_analyzer, ROUTED).not_in_guests(),
    scenario!(real_tshark_reads_a_failing_flow, ROUTED).not_in_guests(),
];

/// The only finding of both recordings, which must not depend on their order.
fn joined(cause: &str) -> Result<Finding> {
    let [near, far] = RECORDINGS;
    let mut findings = Vec::new();
    for [first, second] in [[near, far], [far, near]] {
        let replayed = offline(&["replay", first, second, "--output=json"])?;
        replayed.expect(1, &[cause])?;
        findings.extend(replayed.of_type("finding"));
    }
    ensure!(findings[0] == findings[1], "the order matters: {findings:#?}");
    Ok(Finding(findings.remove(0)))
}

fn fails_with(lab: &Lab, target: Target, cause: &str) -> Result<Finding> {
    lab.record_both(true, || lab.fails(target).map(drop))?;
    let finding = joined(cause)?;
    finding.has("/client/ip", lab.client.ip.to_string())?.has("/target", target.id())?;
    Ok(finding)
}

fn a_fault_on_the_servers_node_is_one_finding_there(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.record_both(false, || lab.works(Db).and_then(|()| lab.works(Dns)))?.expect(0, &[])?;
    offline(&["replay", RECORDINGS[0], RECORDINGS[1], "--output=json"])?.expect(0, &[])?;

    lab.rule("far", &Rule::new("filter", "forward").to(lab.database).drop())?;
    let alone = lab.record_both(true, || lab.fails(Db).map(drop))?;
    alone.expect(1, &["firewall-drop"])?;
    // It arrived masqueraded.
    Finding(alone.of_type("finding").remove(0)).has("/client/ip", lab.at.node.to_string())?;
    joined("firewall-drop")?.has("/node", "node-b")?.has("/client/ip", lab.client.ip.to_string())?;

    lab.sh("far", "ip link set eni-server address 02:5e:11:22:33:44")?;
    fails_with(lab, Dns, "veth-mac-stale")?
        .has("/node", "node-b")?
        .detail("interface", "eni-server")
        .map(drop)
}

fn a_closed_tunnel_port_is_found_on_the_node_or_between(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.tunnel_to_far_node()?;
    lab.sh("far", "$IPTABLES -A INPUT -p udp --dport 8472 -j DROP")?;
    fails_with(lab, Dns, "firewall-drop")?.has("/node", "node-b")?.detail("hook", "input")?;
    lab.vpc("$IPTABLES -A FORWARD -p udp --dport 8472 -j DROP")?;
    fails_with(lab, Db, "lost-between-nodes")?
        .detail("tunnel_port", 8472)?
        .detail("to_node", "node-b")
        .map(drop)
}

/// Makes the far recording that of another machine, whose clocks are both five minutes ahead.
fn skew_far_clock() -> Result<()> {
    const AHEAD_NS: u64 = 300_000_000_000;
    let skew = |line: &str| {
        let mut line: Value = serde_json::from_str(line)?;
        for pointer in ["/tick", "/finish", "/event/at"] {
            if let Some(time) = line.pointer_mut(pointer) {
                *time = (time.as_u64().unwrap_or(0) + AHEAD_NS).into();
            }
        }
        if let Some(clock) = line.pointer_mut("/ready/clock") {
            *clock = serde_json::json!({ "boot_id": "another" });
        }
        Ok(format!("{line}\n"))
    };
    let lines: Result<String> = fs::read_to_string(RECORDINGS[1])?.lines().map(skew).collect();
    Ok(fs::write(RECORDINGS[1], lines?)?)
}

fn a_loss_between_nodes_has_a_direction_whatever_the_clocks_say(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    for (device, from, to) in [("up1", "node-b", "node-a"), ("up0", "node-a", "node-b")] {
        lab.record_both(true, || {
            lab.works(Dns)?;
            std::thread::sleep(std::time::Duration::from_secs(1));
            lab.vpc(&format!("$IPTABLES -A FORWARD -i {device} -p tcp -j DROP"))?;
            lab.fails(Db).map(drop)
        })?;
        skew_far_clock()?;
        joined("lost-between-nodes")?
            .detail("from_node", from)?
            .detail("to_node", to)?
            .never_says("aws ec2")?;
    }
    Ok(())
}

fn a_node_that_was_not_recording_proves_nothing(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.record_far_node()?.stop(Signal::SIGINT)?;
    lab.vpc("$IPTABLES -A FORWARD -j DROP")?;
    let mut near = lab.start_probe(&["trace", "--record", RECORDINGS[0]])?;
    lab.fails(Db)?;
    near.next_finding()?;
    near.stop(Signal::SIGINT)?;
    joined("no-reply")?.has("/node", "node-a")?.mentions("node-b").map(drop)
}

/// Stands in for the AWS CLI, whose flags are botocore's parameters. It sends nothing.
const AWS: &str = r#"#!/usr/bin/python3
import sys, botocore.session, botocore.validate
_, service, command, *words = sys.argv
camel = lambda name: name.strip("-").title().replace("-", "")
flags = {camel(name): value for name, value in zip(words[::2], words[1::2], strict=True)}
operation = botocore.session.get_session().get_service_model(service).operation_model(camel(command))
region, query, _ = (flags.pop(name, "") for name in ("Region", "Query", "Output"))
members, result = operation.input_shape.members, operation.output_shape
typed = {name: int(value) if members[name].type_name == "integer" else value for name, value in flags.items()}
botocore.validate.validate_parameters(typed, operation.input_shape)
assert all(value in (members[name].metadata.get("enum") or [value]) for name, value in flags.items())
for name in filter(None, query.split(".")):
    result = result.members[name]
print("nip-1" if query else (region, typed))
print(typed, file=open("/tmp/asked", "a"))
"#;

fn real_botocore_accepts_the_step_for_reachability_analyzer(lab: &mut Lab) -> Result<()> {
    lab.boot("bookworm", &["/tmp/aws"])?;
    lab.host_file("tmp/aws", AWS)?;
    let config = |id| format!("providerID: aws:///eu-west-1b/i-0123456789abcde{id}\n");
    lab.host_file("var/lib/kubelet/kubelet.conf", &config("0a"))?;
    lab.serve_from_far_node()?;
    lab.node(&format!("chmod +x /run/host/tmp/aws; mkdir -p {FAR_ROOT}/var/lib/kubelet"))?;
    fs::write(format!("{FAR_ROOT}/var/lib/kubelet/kubelet.conf"), config("0b"))?;
    lab.vpc("$IPTABLES -A FORWARD -j DROP")?;
    let finding = fails_with(lab, Db, "lost-between-nodes")?;
    let started = lab.node(&finding.has("/steps/0/on", "workstation")?.script("/commands")?)?;
    contains_all(&started, &["eu-west-1", "'NetworkInsightsPathId': 'nip-1'"])?;
    let pair = [
        "'Source': 'i-0123456789abcde0a'",
        "'Destination': 'i-0123456789abcde0b'",
        "'DestinationPort': 5432",
    ];
    contains_all(&fs::read_to_string("/run/host/tmp/asked")?, &pair)
}

fn real_tshark_reads_a_failing_flow(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.rule("far", &Rule::new("filter", "forward").to(lab.database).drop())?;
    fails_with(lab, Db, "firewall-drop")?;
    let fields = "-e frame.interface_name -e ip.src -e tcp.dstport -e tcp.flags.syn -e frame.comment";
    let read = lab.node(&format!(
        "{} replay {} --pcap /run/flow.pcapng >&2 || HOME=/run tshark -n -r /run/flow.pcapng -T fields {fields}",
        crate::lab::probe::binary()?.display(),
        RECORDINGS.join(" ")
    ))?;
    ensure!(
        read.lines().all(|line| line.contains("\t5432\t") && line.contains("rebuilt by probe")),
        "{read}"
    );
    let (pod, node) = (format!("eth0\t{}", lab.client.ip), format!("ens5\t{}", lab.at.node));
    contains_all(&read, &[&pod, &node, "node-a", "node-b", "DROP: ", "cause: firewall-drop"])
}
