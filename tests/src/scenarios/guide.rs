//! The runs whose output docs/guide.md shows. `cargo test` holds the guide to their recordings.

use std::{fs, net::SocketAddr};

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::{DEFAULT_LINK, ROUTED, Scenario, daemon::daemon_finds, scenario};
use crate::lab::{
    Lab,
    Target::{Api, Db},
    tardy::{Delays, Tardy, ask, connect},
};

pub const ALL: &[Scenario] = &[
    scenario!(guide_one_pod, ROUTED).once(),
    scenario!(guide_old_image, ROUTED).once(),
    scenario!(guide_new_image, ROUTED).once(),
    scenario!(guide_at_night, ROUTED).once(),
    scenario!(guide_slow, ROUTED).once(),
    scenario!(guide_inbound, ROUTED).once(),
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
    lab.sh_as("cis-harden", "node", "sysctl -qw $FORWARDING=0")?;
    daemon_finds(lab, &mut daemon, Api, "forwarding-disabled")?;
    daemon.stop(Signal::SIGINT)?;
    let recording = lab.node("zcat /run/kept/*")? + "\n";
    crate::recordings::next_file("trace")?.map(|file| fs::write(file, recording)).transpose()?;
    Ok(())
}

fn guide_slow(lab: &mut Lab) -> Result<()> {
    shop_runs_on(lab, "node-a")?;
    let cart = SocketAddr::new(lab.routed_pod("cart", lab.at.pod(9))?.ip, 8080);
    lab.kubelet_knows("shop_cart-0", cart.ip())?;
    Tardy::start("cart", cart)?.set(Delays { accept: 1200, read: 0, answer: 300 });
    let mut trace = lab.start_probe(&["trace", "--slow=500ms", &format!("--target=cart={cart}")])?;
    ask(&connect("pod", cart)?, 100)?;
    trace.next_finding()?;
    trace.stop(Signal::SIGINT)?.expect(1, &["slow"])
}

fn guide_inbound(lab: &mut Lab) -> Result<()> {
    shop_runs_on(lab, "node-a")?;
    Tardy::start("pod", "127.0.0.1:8081".parse()?)?;
    let mut trace = lab.start_probe(&["trace", "--inbound", "--pod=shop/web-0"])?;
    ensure!(connect("node", SocketAddr::new(lab.client.ip, 8081)).is_err(), "it listens on loopback only");
    trace.next_finding()?;
    trace.stop(Signal::SIGINT)?.expect(1, &["connection-refused"])
}
