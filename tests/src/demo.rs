//! Four real failures and a slow request: first the client's own error, then probe's answer.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::sys::signal::Signal;

use crate::{
    lab::{
        Lab, Target, Variant, Wiring,
        far_node::RECORDINGS,
        probe::{Probe, binary},
        rules::Backend,
    },
    scenarios::DEFAULT_LINK,
    seal::Sealed,
};

pub const NAMES: [&str; 5] = ["hop-limit", "stale-mac", "no-dnat", "second-node", "slow"];

pub fn show(name: &str, sealed: Sealed) -> Result<()> {
    let mut lab =
        Lab::healthy(sealed, Variant { wiring: Wiring::Routed, ipv6: false, backend: Backend::IptablesNft })?;
    lab.kubelet_knows("kube-system_ebs-csi-node-ssq8p", lab.client.ip)?;
    lab.habit(&["--name=aws-ebs-csi"]);
    let (title, target) = match name {
        "hop-limit" => {
            lab.servers.behaviour().hop_limit = 1;
            ("1/5: the instance's hop limit is 1", Target::Imds)
        }
        "stale-mac" => {
            lab.host_file(DEFAULT_LINK.0, DEFAULT_LINK.1)?;
            lab.node("ip link set $LINK address 02:5e:11:22:33:44")?;
            ("2/5: the veth's MAC changed after the CNI had pinned it", Target::Api)
        }
        "no-dnat" => ("3/5: a script flushes kube-proxy's rules", Target::Api),
        "second-node" => return show_two_nodes(&mut lab),
        "slow" => return show_slow(&mut lab),
        _ => bail!("there is no scenario {name}"),
    };
    let mut probe = Probe::start(&mut lab.probe_command(&["trace"])?)?;
    ensure!(probe.next_line()?.is_some(), "probe did not start: {}", probe.wait()?.log);
    if name == "no-dnat" {
        lab.sh_as("fw-cleanup", "node", "$IPTABLES -t nat -F PREROUTING")?;
    }
    println!("\n=== {title} ===\n\nThe pod's log says:\n\n    {}\n\n$ probe trace", lab.fails(target)?);
    while probe.next_line()?.is_some_and(|line| !line.starts_with("FAIL")) {}
    let transcript = probe.stop(Signal::SIGINT)?;
    print!("{}", transcript.text);
    ensure!(transcript.status == Some(1), "probe found nothing: {}", transcript.log);
    Ok(())
}

fn show_two_nodes(lab: &mut Lab) -> Result<()> {
    lab.serve_from_far_node()?;
    lab.sh("far", "$IPTABLES -P FORWARD DROP")?;
    lab.record_both(true, || {
        let error = lab.fails(Target::Dns)?;
        println!("\n=== 4/5: the node of the DNS server drops what it should forward ===\n");
        println!("The pod's log says:\n\n    {error}\n\n$ probe replay node-a.jsonl node-b.jsonl");
        Ok(())
    })?;
    let status = std::process::Command::new(binary()?).arg("replay").args(RECORDINGS).status()?;
    ensure!(status.code() == Some(1), "probe found nothing");
    Ok(())
}

fn show_slow(lab: &mut Lab) -> Result<()> {
    lab.node("$IPTABLES -A FORWARD -p tcp --syn -m statistic --mode nth --every 2 --packet 0 -j DROP")?;
    lab.servers.behaviour().delay = Duration::from_millis(300);
    lab.habit(&["--name=aws-ebs-csi", "--patience=3000"]);
    let mut probe = Probe::start(&mut lab.probe_command(&["trace", "--slow=500ms"])?)?;
    ensure!(probe.next_line()?.is_some(), "probe did not start: {}", probe.wait()?.log);
    println!(
        "\n=== 5/5: a rule drops every second SYN ===\n\nThe pod's log says nothing.\n\n$ probe trace --slow 500ms"
    );
    lab.works(Target::Api)?;
    while probe.next_line()?.is_some_and(|line| !line.starts_with("SLOW")) {}
    print!("{}", probe.stop(Signal::SIGINT)?.text);
    Ok(())
}
