//! What probe cannot see is never called fine.

use std::process::Command;

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{
    ROUTED, Scenario,
    daemon::{daemon_finds, shows},
    scenario,
    wiring::change_mac,
};
use crate::lab::{
    Finding, HOST_ROOT, Lab,
    Target::{Api, Imds},
    command_in,
    probe::Probe,
    processes::{contains_all, eventually, resident},
};

pub const ALL: &[Scenario] = &[
    scenario!(pods_that_cannot_be_found_or_entered_are_named, ROUTED).not_in_guests(),
    scenario!(the_hosts_netns_folder_shows_pods_without_host_pid, ROUTED).not_in_guests(),
    scenario!(unreadable_rules_are_not_taken_for_none, ROUTED).not_in_guests(),
    scenario!(an_exit_that_cannot_be_watched_is_named, ROUTED).not_in_guests(),
    scenario!(a_pod_that_takes_probes_names_is_still_watched, ROUTED).once().recorded_on_oldest_kernel(),
];

const HIDE_MOUNTS: &str = "mount -t tmpfs none /run/netns;";
const NO_HOST_PID: &str = "unshare --pid --mount-proc --kill-child";

/// Runs probe with mounts of its own, after `prelude`, which ends in a command that runs its arguments.
fn confined(lab: &Lab, prelude: &str, arguments: &[&str]) -> Result<Command> {
    let (probe, mut command) = (lab.probe_command(arguments)?, command_in("node", "unshare"));
    command.args(["--mount", "sh", "-ec", &format!(r#"{prelude} "$@""#), "sh"]);
    command.args(probe.get_args().skip(1)).arg("--output=json");
    Ok(command)
}

fn pods_that_cannot_be_found_or_entered_are_named(lab: &mut Lab) -> Result<()> {
    let _app = resident("pod", &[])?;
    change_mac(lab)?;
    let no_admin = "exec setpriv --bounding-set=-sys_admin";
    for (prelude, remedy) in [
        (no_admin, "SYS_ADMIN"),
        (&format!("{HIDE_MOUNTS} exec setpriv --bounding-set=-sys_ptrace"), "SYS_PTRACE"),
        (&format!("{HIDE_MOUNTS} exec {NO_HOST_PID}"), "hostPID"),
    ] {
        let check = Probe::start(&mut confined(lab, prelude, &["check"])?)?.wait()?;
        check.expect(2, &[])?;
        contains_all(
            &check.text,
            &["1 veth (eni-pod)", remedy, "answered 0 pods and the host. Not everything"],
        )?;
        let trace = Probe::start(&mut confined(lab, prelude, &["trace", "--duration=100ms"])?)?.wait()?;
        contains_all(&trace.log, &["eni-pod", remedy])?;
    }
    let _daemon = Probe::start(&mut confined(lab, no_admin, &["daemon"])?)?;
    eventually(|| shows("/readyz", &["503", "eni-pod"]))?;
    shows("/metrics", &["probe_blind 1"])
}

fn the_hosts_netns_folder_shows_pods_without_host_pid(lab: &mut Lab) -> Result<()> {
    change_mac(lab)?;
    let folder = format!("{HOST_ROOT}/run/netns");
    let prelude =
        format!("mkdir -p {folder}; mount --rbind /run/netns {folder}; {HIDE_MOUNTS} exec {NO_HOST_PID}");
    let check = Probe::start(&mut confined(lab, &prelude, &["check"])?)?.wait()?;
    check.expect(1, &["veth-mac-stale"; 3])?;
    lab.node(&Finding(check.of_type("finding").remove(0)).script("/commands")?)?;
    lab.works(Api)
}

fn unreadable_rules_are_not_taken_for_none(lab: &mut Lab) -> Result<()> {
    lab.probe_flags.splice(1..3, ["--api=none".to_owned(), "--dns=none".to_owned()]);
    lab.drop_by_default("forward")?;
    let check =
        Probe::start(&mut confined(lab, "exec setpriv --bounding-set=-net_admin", &["check"])?)?.wait()?;
    check.expect(1, &["kernel-drop"])?;
    let finding = Finding(check.of_type("finding").remove(0));
    finding.mentions("could not read the netfilter rules")?.never_says("no rule").map(drop)
}

fn an_exit_that_cannot_be_watched_is_named(lab: &mut Lab) -> Result<()> {
    // It is the namespace's own from Linux 6.8, and cannot be set here before.
    lab.node("sysctl -qw net.core.optmem_max=1")?;
    let check = lab.check(&[])?;
    check.expect(2, &[])?;
    contains_all(&check.text, &["cannot watch ens5", "optmem_max"])
}

fn a_pod_that_takes_probes_names_is_still_watched(lab: &mut Lab) -> Result<()> {
    lab.servers.behaviour().hop_limit = 1;
    for name in ["--name=probe-check", "--name=probe-cluster"] {
        lab.habit(&[name]);
        let mut daemon = lab.start_probe(&["daemon"])?;
        daemon_finds(lab, &mut daemon, Imds, "imds-hop-limit")?;
        ensure!(daemon.stop(Signal::SIGTERM)?.status == Some(0), "the daemon failed");
    }
    Ok(())
}
