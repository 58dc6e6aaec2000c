//! The runs whose output docs/guide.md shows. `cargo test` holds the guide to their recordings.

use std::fs;

use anyhow::Result;
use nix::sys::signal::Signal;

use super::{DEFAULT_LINK, ROUTED, Scenario, daemon::daemon_finds, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Db},
};

pub const ALL: &[Scenario] = &[
    scenario!(guide_one_pod, ROUTED).once(),
    scenario!(guide_old_image, ROUTED).once(),
    scenario!(guide_new_image, ROUTED).once(),
    scenario!(guide_at_night, ROUTED).once(),
];

fn shop_runs_on(lab: &mut Lab, node: &str) -> Result<()> {
    lab.probe_flags.push(format!("--node-name={node}"));
    lab.kubelet_knows("shop_web-0", lab.client.ip).map(drop)
}

fn guide_one_pod(lab: &mut Lab) -> Result<()> {
    shop_runs_on(lab, "node-a")?;
    lab.servers.database("vpc", lab.address(Db))?;
    lab.node("$IPTABLES -A FORWARD -p tcp --dport 5432 -m comment --comment 'audit: no direct SQL' -j DROP")?;
    let target = format!("--target=db={}", lab.address(Db));
    lab.check(&["--pod=shop/web-0", &target])?.expect(1, &["firewall-drop"])
}

fn guide_old_image(lab: &mut Lab) -> Result<()> {
    shop_runs_on(lab, "node-a")?;
    lab.host_file("etc/os-release", "ID=ubuntu\nVERSION_ID=\"20.04\"\n")?;
    lab.check(&["--min-pods=1"])?.expect(0, &[])
}

fn guide_new_image(lab: &mut Lab) -> Result<()> {
    shop_runs_on(lab, "node-b")?;
    lab.host_file(DEFAULT_LINK.0, DEFAULT_LINK.1)?;
    lab.node("ip link set $LINK address 02:5e:11:22:33:44")?;
    lab.check(&["--min-pods=1"])?.expect(1, &["veth-mac-stale"; 3])
}

fn guide_at_night(lab: &mut Lab) -> Result<()> {
    shop_runs_on(lab, "node-a")?;
    let mut daemon = lab.start_probe(&["daemon", "--record=/run/kept"])?;
    lab.node("sysctl -qw $FORWARDING=0")?;
    daemon_finds(lab, &mut daemon, Api, "forwarding-disabled")?;
    daemon.stop(Signal::SIGINT)?;
    let recording = lab.node("zcat /run/kept/*")? + "\n";
    crate::recordings::next_file("trace")?.map(|file| fs::write(file, recording)).transpose()?;
    Ok(())
}
