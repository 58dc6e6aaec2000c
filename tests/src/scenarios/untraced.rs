//! `probe check` on a kernel without BTF: it names what the node's state proves, and guesses nothing.

use anyhow::{Result, ensure};

use super::{PODS, ROUTED, Scenario, scenario, wiring::change_mac};
use crate::lab::{
    Finding, Lab,
    Target::{self, Api, Imds},
    Wiring,
};

pub const ALL: &[Scenario] = &[
    scenario!(without_ebpf_the_nodes_state_still_tells, PODS),
    scenario!(without_ebpf_a_drop_is_left_undiagnosed, ROUTED).once(),
];

fn hide_btf(lab: &Lab) -> Result<()> {
    lab.node("mount -t tmpfs none /sys/kernel/btf").map(drop)
}

fn proves(lab: &Lab, target: Target, cause: &str) -> Result<Finding> {
    let transcript = lab.check(&[])?;
    let found = transcript
        .of_type("finding")
        .into_iter()
        .find(|line| line["target"] == target.id() && line["client"]["ip"] == lab.client.ip.to_string());
    ensure!(
        transcript.status == Some(1) && found.as_ref().is_some_and(|found| found["cause"] == cause),
        "wanted {cause}:\n{}",
        transcript.text
    );
    Ok(Finding(found.unwrap_or_default()))
}

fn without_ebpf_the_nodes_state_still_tells(lab: &mut Lab) -> Result<()> {
    hide_btf(lab)?;
    let healthy = lab.check(&[])?;
    healthy.expect(0, &[])?;
    ensure!(
        healthy.log.contains("no BTF") && healthy.text.contains("Without eBPF"),
        "it should say what it cannot see: {healthy:#?}"
    );

    let needed = if lab.variant.wiring == Wiring::Nested { 3 } else { 2 };
    lab.servers.behaviour().hop_limit = needed - 1;
    ensure!(
        proves(lab, Imds, "imds-hop-limit")?.script("/commands")?.ends_with(&format!("limit {needed}")),
        "wrong limit"
    );
    lab.services(None, None)?;
    proves(lab, Api, "service-not-translated")?;
    lab.api_endpoint(lab.at.api_server())?;
    lab.node("sysctl -qw $FORWARDING=0")?;
    lab.node(&proves(lab, Api, "forwarding-disabled")?.script("/commands")?)?;
    change_mac(lab)?;
    lab.node(&proves(lab, Imds, "veth-mac-stale")?.script("/commands")?)?;
    lab.node("ip link set $LINK down")?;
    proves(lab, Api, "veth-down")?.script("/commands").map(drop)
}

fn without_ebpf_a_drop_is_left_undiagnosed(lab: &mut Lab) -> Result<()> {
    hide_btf(lab)?;
    lab.drop_by_default("forward")?;
    let transcript = lab.check(&[])?;
    transcript.expect(1, &[])?;
    ensure!(
        transcript.of_type("result").iter().filter(|result| result["outcome"] == "undiagnosed").count() == 3,
        "{}",
        transcript.text
    );
    Ok(())
}
