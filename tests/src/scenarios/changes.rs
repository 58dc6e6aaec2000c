//! Who changed the node, and when.

use anyhow::{Result, ensure};
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::Value;

use super::{ROUTED, Scenario, scenario};
use crate::lab::{
    Finding, Lab, Target::Api, Wiring, cgroups::Cgroups, processes::eventually, rules::Backend,
};

pub const ALL: &[Scenario] = &[
    scenario!(a_deleted_route_is_put_back_as_it_was, ROUTED).on_oldest_kernel(),
    scenario!(a_flushed_accept_is_blamed_and_not_the_old_policy, ROUTED),
    scenario!(flushed_service_rules_are_blamed_on_who_flushed_them, ROUTED),
    scenario!(a_change_in_a_pod_names_its_unit_and_stays_text, ROUTED).once().not_in_guests(),
    scenario!(a_change_is_found_behind_later_ones_that_were_needed, ROUTED).once(),
    scenario!(a_sysctl_without_a_notice_has_a_span_of_time, &[Wiring::Bridged]).once(),
    scenario!(churn_does_not_push_out_a_deletion, ROUTED).once().not_in_guests(),
    scenario!(nobody_is_blamed_across_a_gap, ROUTED).once().not_in_guests(),
];

/// The request fails, and the running trace says why.
fn fails(lab: &mut Lab, cause: &str) -> Result<Finding> {
    lab.bystander_changes_things()?;
    lab.fails(Api)?;
    lab.finds(Api, cause)
}

/// iptables-legacy tells nobody of its changes.
fn rules_changed_by<'a>(lab: &Lab, finding: &'a Finding, parent: &str) -> Result<&'a Finding> {
    match lab.variant.backend {
        Backend::IptablesLegacy => {
            finding.has("/changed/process", Value::Null)?.mentions("at some time after")
        }
        _ => finding.has("/changed/parent", parent),
    }
}

/// The variant's own, or for nftables that which shares its backend.
fn iptables(lab: &Lab) -> &'static str {
    if lab.variant.backend == Backend::IptablesLegacy { "${IPTABLES%-nft}-legacy" } else { "$IPTABLES" }
}

fn a_deleted_route_is_put_back_as_it_was(lab: &mut Lab) -> Result<()> {
    lab.node("$IP route del $POD; $IP route add $POD dev $LINK metric 7 mtu 1400")?;
    lab.trace()?;
    lab.sh_as("route-janitor", "node", "$IP route del $POD")?;
    let mut latecomer = lab.start_probe(&["trace"])?;
    let finding = fails(lab, "misrouted")?;
    finding
        .has("/changed/process", "ip")?
        .has("/changed/parent", "route-janitor")?
        .mentions("keep route-janitor")?;
    ensure!(finding.node_script().contains("metric 7 mtu 1400"), "{}", finding.node_script());
    Finding(latecomer.next_finding()?)
        .has("/changed", Value::Null)?
        .mentions("no change to this since it started")?;
    lab.cure(&finding, Api)
}

fn a_flushed_accept_is_blamed_and_not_the_old_policy(lab: &mut Lab) -> Result<()> {
    let tool = iptables(lab);
    lab.node(&format!(
        "{tool} -N CNI-FORWARD; {tool} -A FORWARD -j CNI-FORWARD; {tool} -A CNI-FORWARD -j ACCEPT"
    ))?;
    lab.trace()?;
    lab.sh_as("installer", "node", &format!("{tool} -P FORWARD DROP"))?;
    lab.sh_as("fw-reload", "node", &format!("{tool} -F CNI-FORWARD"))?;
    lab.sh_as("allow-office", "node", &format!("{tool} -A CNI-FORWARD -p udp --dport 9 -j ACCEPT"))?;
    let finding = fails(lab, "firewall-drop")?;
    // Between two comparisons, the order of the changes is not known.
    let what = if lab.variant.backend == Backend::IptablesLegacy {
        "(iptables-legacy"
    } else {
        "`-j ACCEPT` was deleted from CNI-FORWARD"
    };
    rules_changed_by(lab, &finding, "fw-reload")?.mentions(what).map(drop)
}

fn flushed_service_rules_are_blamed_on_who_flushed_them(lab: &mut Lab) -> Result<()> {
    lab.trace()?;
    let flush = if lab.variant.backend == Backend::Nftables {
        "nft flush ruleset".to_owned()
    } else {
        format!("{} -t nat -F", iptables(lab))
    };
    lab.sh_as("cleanup", "node", &flush)?;
    let finding = fails(lab, "service-not-translated")?;
    rules_changed_by(lab, &finding, "cleanup")?.mentions("was deleted from").map(drop)
}

fn a_change_in_a_pod_names_its_unit_and_stays_text(lab: &mut Lab) -> Result<()> {
    let cgroups = Cgroups::new(None)?;
    let procs = cgroups.make("harden.service")?.replace("--cgroup=", "");
    let mut daemon = lab.start_probe(&["daemon"])?;
    lab.client = lab.pod("late", lab.at.pod(8))?;
    let script = format!("echo 0 >{procs}; printf '\\033[2J$(id)' >/proc/self/comm; $IP route del default");
    lab.sh_as("agent", "late", &script)?;
    lab.fails(Api)?;
    Finding(daemon.next_finding()?)
        .has("/changed/owner", "harden.service")?
        .has("/changed/parent", "\x1b[2J$(id)")?;
    let transcript = daemon.stop(Signal::SIGTERM)?;
    ensure!(!transcript.text.contains('\x1b'), "{}", transcript.text);
    // No dead pod's namespace is pinned, or its veth would stay.
    lab.trace()?;
    lab.node("ip netns del late")?;
    eventually(|| lab.node("! ip link show $LINK")).map(drop)
}

fn a_change_is_found_behind_later_ones_that_were_needed(lab: &mut Lab) -> Result<()> {
    lab.node("ip route del $POD")?;
    lab.trace()?;
    lab.sh_as("link-policy", "node", "ip link set $LINK address 02:5e:11:22:33:44")?;
    lab.sh_as("cni", "node", "ip route add $POD dev $LINK")?;
    fails(lab, "veth-mac-stale")?.has("/changed/parent", "link-policy")?;
    lab.sh_as("vpn", "pod", "ip rule add to $API prohibit")?;
    lab.sh_as("cni", "pod", "ip neigh replace $POD_GATEWAY dev eth0 lladdr 02:5e:11:22:33:44 nud permanent")?;
    fails(lab, "no-route")?.has("/changed/parent", "vpn").map(drop)
}

fn a_sysctl_without_a_notice_has_a_span_of_time(lab: &mut Lab) -> Result<()> {
    lab.trace()?;
    lab.node("sysctl -qw net.ipv4.conf.all.arp_ignore=8 net.ipv4.ip_default_ttl=63")?;
    lab.sh("pod", "ip neigh flush all")?;
    lab.fails(Api)?;
    let finding = Finding(lab.trace()?.next_finding()?);
    finding
        .has("/changed/process", Value::Null)?
        .mentions("arp_ignore was changed from 0 to 8 on the node, at some time after")
        .map(drop)
}

fn churn_does_not_push_out_a_deletion(lab: &mut Lab) -> Result<()> {
    lab.trace()?;
    lab.sh_as("route-janitor", "node", "ip route del $POD")?;
    let before = lab.trace()?.usage().resident_mib()?;
    let batch = "for b in $(seq 250); do echo route add blackhole 10.$a.$b.0/24; echo route del blackhole 10.$a.$b.0/24; done";
    lab.sh_as("cni", "node", &format!("for a in $(seq 60); do {batch} | ip -batch -; sleep 0.1; done"))?;
    let grown = lab.trace()?.usage().resident_mib()? - before;
    ensure!(grown < 4.0, "it grew by {grown:.1} MiB");
    fails(lab, "misrouted")?.has("/changed/parent", "route-janitor").map(drop)
}

fn nobody_is_blamed_across_a_gap(lab: &mut Lab) -> Result<()> {
    let trace = Pid::from_raw(lab.trace()?.usage().0 as i32);
    kill(trace, Signal::SIGSTOP)?;
    lab.sh_as("route-janitor", "node", "ip route del $POD")?;
    lab.node("for a in $(seq 40); do for b in $(seq 250); do echo route add blackhole 10.$a.$b.0/24; done; done | ip -batch -")?;
    kill(trace, Signal::SIGCONT)?;
    fails(lab, "misrouted")?.has("/changed", Value::Null)?.mentions("has a gap").map(drop)
}
